"""`marglik proportion`."""

from typing import Annotated

from marglik.cli import options
from marglik.cli.flags import make_option, parse_count
from marglik.cli.hypothesis_tests import Alternative, output_test


def run_command(
    *,
    successes: Annotated[int, make_option("--successes", "N", "The count.", parser=parse_count)],
    trials: Annotated[int, make_option("--trials", "N", "Its trials.", parser=parse_count)],
    p: Annotated[float, make_option("--p", "P", "The probability under the null.")] = 0.5,
    scale: Annotated[float, make_option("--scale", "X", "The logistic prior's scale.")] = 0.5,
    alternative: Alternative = "two-sided",
    sensitivity: options.SensitivityFlag = False,
    as_json: options.Json = False,
    plot: options.Plot = None,
    report: options.Report = None,
) -> None:
    """Compute the Bayes factor of a binomial proportion."""
    import marglik as ml

    options.require_distinct_paths([plot, report], inputs=[])
    result = ml.run_proportion_test(successes, trials, p, scale, alternative)
    output_test(result, sensitivity, as_json, plot, report)
