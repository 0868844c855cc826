"""The renderers of the classes in `marglik.conjugate`."""

RENDERERS = {
    "ConjugateModel": {
        "variance_plot": "plots.variance:plot_variance",
        "ratio_plot": "plots.variance:plot_ratio",
        "posteriors_plot": "plots.posterior:plot_posteriors",
    },
    "Simulation": {
        "blocks": "text.variance:render_simulation",
        "figure": "plots.variance:plot_running",
    },
}
