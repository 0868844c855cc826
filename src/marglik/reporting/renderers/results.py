"""The renderers of the classes in `marglik.results`."""

RENDERERS = {
    "Evidence": {
        "blocks": "text.evidence:render_evidence",
        "figure": "plots.evidence:plot_evidence",
        "report": "html.result_pages:write_evidence_page",
    },
    "DrawsSummary": {"blocks": "text.draws:render_draws_summary"},
}
