"""An `Anova` as tables, and as fields for JSON."""

from marglik.comparison.result import LogBayesFactor
from marglik.regression_models.anova import Anova, Effect, PairwiseTest
from marglik.reporting.blocks import Block, TextTable
from marglik.reporting.text.bayes_factors import format_bayes_factor
from marglik.reporting.text.comparison import render_comparison_tables
from marglik.reporting.text.numbers import format_exponential, format_number, format_rounded

MAX_SHOWN_EFFECTS = 40


def render_anova_tables(result: Anova) -> list[Block]:
    scope = "matched models" if result.matched else "all models"
    return [
        *render_comparison_tables(result),
        f"The inclusion Bayes factors are over {scope}.",
        *(_build_post_hoc_table(name, tests) for name, tests in result.post_hoc.items() if tests),
    ]


def render_effects(result: Anova) -> list[Block]:
    effects = list_effects(result)
    rows = [
        [term, label, *_format_effect(effect)]
        for term, label, effect in effects[:MAX_SHOWN_EFFECTS]
    ]
    hidden_count = len(effects) - len(rows)
    return [
        TextTable(["term", "level", "mean", "95% interval"], rows, "Model-averaged effects", "<<"),
        f"{hidden_count:,} more effects are in `effects` and the JSON." if hidden_count else "",
    ]


def list_effects(result: Anova) -> list[tuple[str, str, Effect]]:
    """Return (term, label, effect) for each effect. A single slope has an empty label."""
    return [
        (term, "" if len(effects) == 1 else label, effect)
        for term, effects in result.effects.items()
        for label, effect in effects.items()
    ]


def get_anova_json_fields(result: Anova) -> dict[str, object]:
    return {"matched": result.matched, "effects": result.effects, "post_hoc": result.post_hoc}


def get_anova_labels(result: Anova) -> tuple[str, str]:
    return "Bayesian ANOVA", "Inclusion probabilities, and model-averaged effects."


def _format_effect(effect: Effect) -> list[str]:
    low, high = (format_rounded(value, effect.sd) for value in effect.interval)
    return [format_rounded(effect.mean, effect.sd), f"{low} to {high}"]


def _build_post_hoc_table(factor: str, tests: tuple[PairwiseTest, ...]) -> TextTable:
    rows = [
        [
            " − ".join(test.levels),
            *_format_effect(test.difference),
            format_bayes_factor(LogBayesFactor(test.log_bayes_factor, test.se)),
            format_number(test.prior_odds, 3),
            format_exponential(test.log_posterior_odds, 3),
        ]
        for test in tests
    ]
    header = [
        "levels",
        "difference",
        "95% interval",
        "Bayes factor",
        "prior odds",
        "posterior odds",
    ]
    return TextTable(header, rows, f"Post hoc comparisons of {factor}")
