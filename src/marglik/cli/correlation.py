"""`marglik correlation`."""

from typing import Annotated

from marglik.cli import options
from marglik.cli.flags import make_option, parse_count
from marglik.cli.hypothesis_tests import Alternative, Tables, output_test
from marglik.errors import InputError

Columns = Annotated[list[str] | None, make_option("--column", "NAME", "A variable; pass it twice.")]
Scale = Annotated[
    float,
    make_option("--scale", "X", "The beta prior's scale; 1/3 by default.", show_default=False),
]
Correlation = Annotated[
    float | None, make_option("--r", "X", "A reported correlation, in place of a table.")
]
PairCount = Annotated[
    int | None, make_option("--n", "N", "Its number of pairs.", parser=parse_count)
]


def run_command(
    *,
    tables: Tables = None,
    column: Columns = None,
    scale: Scale = 1 / 3,
    alternative: Alternative = "two-sided",
    r: Correlation = None,
    n: PairCount = None,
    sensitivity: options.SensitivityFlag = False,
    reading: options.ReadOptions,
    as_json: options.Json = False,
    plot: options.Plot = None,
    report: options.Report = None,
) -> None:
    """Compute the Bayes factor of a Pearson correlation."""
    import marglik as ml

    if len(column or []) != 2 * bool(tables) or (not tables and r is None):
        raise InputError("Pass a table with --column twice, or else --r and --n.")
    options.require_distinct_paths([plot, report], inputs=tables or [])
    x, y = column or (None, None)
    result = ml.run_correlation_test(
        x, y, scale, alternative, r=r, n=n, data=tables or None, table_options=reading
    )
    output_test(result, sensitivity, as_json, plot, report)
