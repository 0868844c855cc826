"""The flags and the output that the commands of the hypothesis tests share."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from marglik.cli.comparison_output import output_comparison
from marglik.cli.flags import make_option

if TYPE_CHECKING:
    from marglik.hypothesis_tests.result import HypothesisTest

Tables = Annotated[
    list[str] | None,
    typer.Argument(metavar="TABLE", help="A file, a glob, or - for stdin.", show_default=False),
]
Alternative = Annotated[str, make_option("--alternative", "SIDE", "two-sided, greater or less.")]
CauchyScale = Annotated[
    float,
    make_option(
        "--scale",
        "X",
        "The scale of the effect size's prior; 0.7071 by default.",
        show_default=False,
    ),
]


def output_test(
    test: "HypothesisTest", sensitivity: bool, as_json: bool, plot: Path | None, report: Path | None
) -> None:
    import marglik as ml

    output_comparison(test, ml.sensitivity(test) if sensitivity else None, as_json, plot, report)
