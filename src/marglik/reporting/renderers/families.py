"""The renderers of the classes in `marglik.families`."""

RENDERERS = {
    "Derivation": {
        "text": "text.formulas:format_derivation",
        "latex": "text.formulas:format_derivation_latex",
    },
    "Factorization": {"text": "text.formulas:format_factorization"},
}
