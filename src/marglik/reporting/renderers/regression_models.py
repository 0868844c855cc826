"""The renderers of the classes in `marglik.regression_models`."""

RENDERERS = {
    "Anova": {
        "figure": "plots.anova:plot_anova",
        "tables": "text.anova:render_anova_tables",
        "coefficients": "text.anova:render_effects",
        "json_fields": "text.anova:get_anova_json_fields",
        "page_labels": "text.anova:get_anova_labels",
    },
}
