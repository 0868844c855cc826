"""The renderers of the classes in `marglik.comparison`."""

RENDERERS = {
    "Comparison": {
        "blocks": "text.comparison:render_comparison",
        "report": "html.result_pages:write_comparison_page",
        "table": "text.comparison:build_models_table",
        "columns": "text.comparison:build_models_columns",
        # A subclass may replace any of the following. Each takes the comparison alone.
        "figure": "plots.comparison:plot_comparison",
        "conclusion": "text.comparison:format_conclusion",  # -> str
        "tables": "text.comparison:render_comparison_tables",  # -> list[Block]
        "coefficients": "text.comparison:render_coefficients",  # -> list[Block]
        "json_fields": "text.comparison:get_extra_json_fields",  # -> dict
        "page_labels": "html.result_pages:get_comparison_labels",  # -> (title, caption)
    },
    "Sensitivity": {
        "blocks": "text.sensitivity:render_sensitivity",
        "figure": "plots.comparison:plot_sensitivity",
    },
}
