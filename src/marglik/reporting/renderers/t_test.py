"""The renderers of the classes in `marglik.t_test`."""

RENDERERS = {
    "TTest": {
        "conclusion": "text.ttest:format_ttest_conclusion",
        "tables": "text.ttest:render_ttest_tables",
        "json_fields": "text.ttest:serialize_ttest",
        "page_labels": "text.ttest:get_ttest_labels",
        "figure": "plots.ttest:plot_effect_size",
        "sequential_plot": "plots.ttest:plot_sequential",
    },
}
