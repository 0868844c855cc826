"""The conclusion, table and JSON fields of a t test."""

import math

from marglik.reporting.blocks import Block, TextTable
from marglik.reporting.text.hypothesis_tests import (
    build_bayes_factor_rows,
    build_estimate_rows,
    describe_evidence,
    describe_point_hypotheses,
)
from marglik.reporting.text.numbers import format_number
from marglik.t_test.result import TTest


def format_ttest_conclusion(test: TTest) -> str:
    quantity, mu = test.sample.quantity, test.sample.mu
    if test.null_interval is None:
        return describe_point_hypotheses(test, quantity, mu)
    side = {"two-sided": "outside", "greater": "above", "less": "below"}[test.alternative]
    low, high = test.null_interval
    return (
        f"{describe_evidence(test)} The null is that {quantity} is {mu:.10g} + δ standard "
        f"deviations, with δ from {low:.10g} to {high:.10g}; the alternative, that δ is {side} "
        "that interval."
    )


def get_ttest_labels(test: TTest) -> tuple[str, str]:
    return "Bayesian t test", "The effect size, in standard deviations."


def render_ttest_tables(test: TTest) -> list[Block]:
    sample = test.sample
    statistic = "Welch's t" if sample.unequal else "t"
    rows = [
        *build_bayes_factor_rows(test),
        ["Pairs" if sample.design == "paired" else "n", " and ".join(map(str, sample.sizes))],
        [f"{statistic}, with {round(sample.df, 1):,} degrees of freedom", format_number(sample.t)],
    ]
    if len(sample.means) == 2:
        sds = ("undefined" if math.isnan(sd) else format_number(sd, 6) for sd in sample.sds)
        rows += [
            ["Group means", " and ".join(format_number(mean, 6) for mean in sample.means)],
            ["Group standard deviations", " and ".join(sds)],
        ]
    if sample.difference is not None and sample.variance is not None:
        name = {"paired": "Variance of the differences", "two samples": "Pooled variance"}
        rows += [
            [
                "Mean" if sample.design == "one sample" else "Mean difference",
                format_number(sample.difference, 6),
            ],
        ]
        if not sample.unequal:
            rows.append([name.get(sample.design, "Variance"), format_number(sample.variance, 6)])
    rows += build_estimate_rows(test.effect_size, "Effect size", "observed (Cohen's d)")
    variances = {True: " with one variance", False: " with unequal variances", None: ""}
    design = sample.design + variances[test.equal_variances]
    return [TextTable(["quantity", "value"], rows, f"t test, {design}")]


def serialize_ttest(test: TTest) -> dict[str, object]:
    names = ("design", "quantity", "t", "df", "sizes", "mu", "difference", "variance")
    return {
        **{name: getattr(test.sample, name) for name in names},
        "means": test.sample.means,
        "sds": test.sample.sds,
        "equal_variances": test.equal_variances,
        "alternative": test.alternative,
        "scale": test.scale,
        "null_interval": test.null_interval,
        "prior_location": test.hypotheses.prior.location,
        "prior_df": test.hypotheses.prior.df,
        "effect_size": test.effect_size,
    }
