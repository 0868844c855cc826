"""`marglik contingency`."""

from typing import Annotated

from marglik.cli import options
from marglik.cli.flags import make_option
from marglik.cli.hypothesis_tests import Alternative, Tables, output_test
from marglik.cli.number_lists import parse_number_list
from marglik.errors import InputError

Counts = Annotated[
    list[str] | None,
    make_option("--counts", "LIST", "A row of counts, such as 12,7; once for each row."),
]
Rows = Annotated[str | None, make_option("--rows", "NAME", "The factor of the rows.")]
Columns = Annotated[
    list[str] | None,
    make_option("--columns", "NAME", "The factor of the columns; if repeated, columns of counts."),
]
Weights = Annotated[str | None, make_option("--weights", "NAME", "The count of each table row.")]
Sampling = Annotated[
    str, make_option("--sampling", "PLAN", "joint, poisson, rows, columns or hypergeometric.")
]
Concentration = Annotated[
    float, make_option("--concentration", "X", "The prior's shape in each cell.")
]


def run_command(
    *,
    tables: Tables = None,
    counts: Counts = None,
    rows: Rows = None,
    columns: Columns = None,
    weights: Weights = None,
    sampling: Sampling = "joint",
    alternative: Alternative = "two-sided",
    concentration: Concentration = 1.0,
    sensitivity: options.SensitivityFlag = False,
    reading: options.ReadOptions,
    as_json: options.Json = False,
    plot: options.Plot = None,
    report: options.Report = None,
) -> None:
    """Compute the Bayes factor of a contingency table or an A/B test."""
    import marglik as ml

    if not counts and not (tables and columns and (rows or len(columns) > 1)):
        raise InputError("Pass a table with --rows and --columns, or --counts once for each row.")
    options.require_distinct_paths([plot, report], inputs=tables or [])
    texts = [row for text in counts or [] for row in text.strip("; ").split(";")]
    result = ml.run_contingency_test(
        [parse_number_list("--counts", [text]) for text in texts] or None,
        sampling,
        alternative=alternative,
        concentration=concentration,
        data=tables or None,
        rows=rows,
        columns=columns or None,
        weights=weights,
        table_options=reading,
    )
    output_test(result, sensitivity, as_json, plot, report)
