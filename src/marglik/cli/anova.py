"""`marglik anova`."""

from typing import Annotated

import typer

from marglik.cli import options
from marglik.cli.comparison_output import output_comparison
from marglik.cli.flags import make_option

Formula = Annotated[
    str, typer.Argument(metavar="FORMULA", help="Such as 'RT ~ shape * color + (1|ID)'.")
]
Data = Annotated[list[str], make_option("--data", "TABLE", "The table; - is stdin.")]
Matched = Annotated[
    bool, make_option("--matched", None, "Compute inclusion Bayes factors over matched models.")
]
Nuisance = Annotated[
    list[str] | None, make_option("--nuisance", "TERM", "Keep it in every model; repeatable.")
]
PostHoc = Annotated[
    list[str] | None,
    make_option("--post-hoc", "FACTOR", "Compare its levels in pairs; repeatable."),
]
Scale = Annotated[float, make_option("--scale", "X", "The prior scale of fixed factors.")]
Wide = Annotated[
    list[str] | None,
    make_option("--wide", "COLUMN,...", "The response columns of a wide table; repeatable."),
]
Within = Annotated[
    list[str] | None,
    make_option("--within", "FACTOR,...", "Names for the factors that --wide columns differ in."),
]


def run_command(
    *,
    formula: Formula,
    data: Data,
    matched: Matched = False,
    nuisance: Nuisance = None,
    post_hoc: PostHoc = None,
    scale: Scale = 0.5,
    wide: Wide = None,
    within: Within = None,
    sensitivity: options.SensitivityFlag = False,
    seed: options.Seed = None,
    reading: options.ReadOptions,
    as_json: options.Json = False,
    plot: options.Plot = None,
    report: options.Report = None,
) -> None:
    """Compute the Bayes factors of a factorial, repeated-measures or mixed design."""
    import marglik as ml

    options.require_distinct_paths([plot, report], inputs=data)
    result = ml.run_anova(
        formula,
        data,
        matched,
        seed,
        nuisance=nuisance or (),
        post_hoc=post_hoc or (),
        scale=scale,
        wide=_split_names(wide or []),
        within=_split_names(within or []),
        table_options=reading,
    )
    sensitivity_result = None
    try:
        sensitivity_result = ml.sensitivity(result, rng=result.seed) if sensitivity else None
    finally:  # print the ANOVA even if the sensitivity analysis fails
        output_comparison(result, sensitivity_result, as_json, plot, report)


def _split_names(values: list[str]) -> list[str]:
    """Split a single value at commas. A repeated flag allows names that contain commas."""
    return [name.strip() for name in values[0].split(",")] if len(values) == 1 else values
