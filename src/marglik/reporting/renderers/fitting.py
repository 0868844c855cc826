"""The renderers of the classes in `marglik.fitting`."""

RENDERERS = {
    "Fit": {
        "blocks": "text.fit:render_fit",
        "table": "text.fit:build_fit_table",
        "columns": "text.fit:collect_fit_columns",
        "figure": "plots.fit:plot_fit",
        "report": "html.fit_pages:write_fit_report",
    },
    "Ranking": {
        "blocks": "text.fit:render_ranking",
        "table": "text.fit:build_ranking_table",
        "columns": "text.fit:collect_ranking_columns",
        "figure": "plots.fit:plot_ranking",
        "report": "html.fit_pages:write_ranking_report",
    },
    "Groups": {"blocks": "text.fit:render_groups"},
}
