"""`marglik meta-analysis`."""

import re
from typing import Annotated

from marglik.cli import options
from marglik.cli.flags import make_option
from marglik.cli.hypothesis_tests import Alternative, CauchyScale, Tables, output_test
from marglik.cli.number_lists import parse_number_list
from marglik.errors import InputError

Statistics = Annotated[
    list[str], make_option("--t", "LIST|NAME", "Each study's t statistic, or their column.")
]
Sizes = Annotated[
    list[str],
    make_option(
        "--n", "LIST|NAME", "Each study's size, as 40 or 20+22 for two samples; or 1 or 2 columns."
    ),
]


def run_command(
    *,
    tables: Tables = None,
    t: Statistics,
    n: Sizes,
    scale: CauchyScale = 2**-0.5,
    alternative: Alternative = "two-sided",
    sensitivity: options.SensitivityFlag = False,
    reading: options.ReadOptions,
    as_json: options.Json = False,
    plot: options.Plot = None,
    report: options.Report = None,
) -> None:
    """Compute the Bayes factor of an effect common to several t tests."""
    import marglik as ml

    options.require_distinct_paths([plot, report], inputs=tables or [])
    if not tables:
        result = ml.run_meta_analysis(
            parse_number_list("--t", t), _parse_sizes(n), scale, alternative
        )
    elif len(t) == 1:
        result = ml.run_meta_analysis(
            t[0], n, scale, alternative, data=tables, table_options=reading
        )
    else:
        raise InputError("With a table, pass --t once, with the name of a column.")
    output_test(result, sensitivity, as_json, plot, report)


def _parse_sizes(texts: list[str]) -> list[list[int]]:
    studies = re.split(r"[,;\s]+", re.sub(r"\s*\+\s*", "+", ",".join(texts)).strip(",; "))
    for study in studies:
        if not re.fullmatch(r"[1-9][0-9]{0,10}(\+[1-9][0-9]{0,10})?", study):
            raise InputError(f"--n has the item {study!r}. Pass sizes such as 40,20+22.")
    return [list(map(int, study.split("+"))) for study in studies]
