"""The conclusions, tables and JSON fields of the tests of a null against an alternative."""

import math

from marglik.hypothesis_tests.contingency import SAMPLING_PLANS, ContingencyTest
from marglik.hypothesis_tests.parameter_test import ParameterTest
from marglik.hypothesis_tests.result import HypothesisTest, ParameterEstimate
from marglik.reporting.blocks import Block, TextTable
from marglik.reporting.text.bayes_factors import (
    describe_evidence_strength,
    format_bayes_factor,
    format_log_value,
    format_probability,
)

MAX_SHOWN_LEVELS = 12
_RELATIONS = {"two-sided": "is not", "greater": "is above", "less": "is below"}


def describe_evidence(test: HypothesisTest) -> str:
    factor = test.log_bayes_factor("alternative", "null")
    return describe_evidence_strength(factor, "the alternative", "the null")


def describe_point_hypotheses(test: HypothesisTest, quantity: str, null_value: float) -> str:
    return (
        f"{describe_evidence(test)} The alternative is that {quantity} "
        f"{_RELATIONS[test.alternative]} {null_value:.10g}; the null, that it is {null_value:.10g}."
    )


def build_bayes_factor_rows(test: HypothesisTest) -> list[list[str]]:
    factor = test.log_bayes_factor("alternative", "null")
    return [
        ["Bayes factor, alternative : null", format_bayes_factor(factor)],
        ["null : alternative", format_bayes_factor(test.log_bayes_factor("null", "alternative"))],
        ["log Bayes factor", format_log_value(factor.value, factor.se)],
        [
            "Probability of the alternative, from even odds",
            format_probability(test.probabilities["alternative"], 0.0),
        ],
    ]


def build_estimate_rows(
    estimate: ParameterEstimate | None, name: str, observed_label: str = "observed"
) -> list[list[str]]:
    if estimate is None:
        return []
    low, high = estimate.interval
    spec = f"z.{max(3, 2 - math.floor(math.log10(max(high - low, 1e-15))))}f"
    observed = f"{estimate.observed:{spec}}" if math.isfinite(estimate.observed) else "undefined"
    return [
        [f"{name}, {observed_label}", observed],
        [f"{name}, posterior median", f"{estimate.median:{spec}}"],
        ["95% interval, under the two-sided prior", f"{low:{spec}} to {high:{spec}}"],
    ]


def format_parameter_conclusion(test: ParameterTest) -> str:
    return describe_point_hypotheses(test, test.model.quantity, test.model.null_value)


def get_parameter_labels(test: ParameterTest) -> tuple[str, str]:
    return f"Bayesian {test.model.title}", f"The prior and posterior of the {test.model.parameter}."


def render_parameter_tables(test: ParameterTest) -> list[Block]:
    rows = [
        *build_bayes_factor_rows(test),
        *([name, f"{count:,}"] for name, count in test.model.get_sizes().items()),
        *build_estimate_rows(test.estimate, test.model.parameter.capitalize()),
    ]
    return [TextTable(["quantity", "value"], rows, test.model.title.capitalize())]


def serialize_parameter_test(test: ParameterTest) -> dict[str, object]:
    return {
        "quantity": test.model.quantity,
        **test.statistics,
        "null_value": test.model.null_value,
        "alternative": test.alternative,
        "scale": test.scale,
        "estimate": test.estimate,
    }


def format_contingency_conclusion(test: ContingencyTest) -> str:
    table = test.table
    if test.alternative == "two-sided":
        return (
            f"{describe_evidence(test)} The alternative is that {' and '.join(table.variables)} "
            "are dependent; the null, that they are independent."
        )
    first, second = table.row_labels
    return (
        f"{describe_evidence(test)} The alternative is that column “{table.column_labels[0]}” is "
        f"{'more' if test.alternative == 'greater' else 'less'} probable in row “{first}” than in "
        f"row “{second}”; the null, that it is equally probable."
    )


def get_contingency_labels(test: ContingencyTest) -> tuple[str, str]:
    caption = (
        "The prior and posterior of the log odds ratio."
        if test.estimate
        else "Pearson residuals: (observed − expected) / √expected, under independence."
    )
    return "Bayesian contingency test", caption


def render_contingency_tables(test: ContingencyTest) -> list[Block]:
    table, limit = test.table, MAX_SHOWN_LEVELS
    rows = [
        *build_bayes_factor_rows(test),
        ["Total count", f"{test.counts.sum():,.0f}"],
        *build_estimate_rows(test.estimate, "Log odds ratio"),
    ]
    title = f"Contingency test, {test.sampling} sampling ({SAMPLING_PLANS[test.sampling]})"
    counts = [
        [label, *(f"{count:,.0f}" for count in row[:limit])]
        for label, row in zip(table.row_labels[:limit], test.counts, strict=False)
    ]
    shape = "{:,} rows and {:,} columns".format(*test.counts.shape)
    suffix = f": the first {limit} of {shape}" * (max(test.counts.shape) > limit)
    return [
        TextTable(["quantity", "value"], rows, title),
        TextTable(["", *table.column_labels[:limit]], counts, f"Counts{suffix}"),
    ]


def serialize_contingency_test(test: ContingencyTest) -> dict[str, object]:
    return {
        "counts": test.counts.astype(int).tolist(),
        "row_labels": test.table.row_labels,
        "column_labels": test.table.column_labels,
        "sampling": test.sampling,
        "alternative": test.alternative,
        "concentration": test.concentration,
        "estimate": test.estimate,
    }
