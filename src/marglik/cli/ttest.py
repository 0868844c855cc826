"""`marglik ttest`."""

from pathlib import Path
from typing import Annotated, get_args

from marglik.cli import options
from marglik.cli.flags import make_option
from marglik.cli.hypothesis_tests import Alternative, CauchyScale, Tables, output_test
from marglik.errors import InputError

Columns = Annotated[
    list[str] | None,
    make_option("--column", "NAME", "The values. Pass it twice for first minus second."),
]
By = Annotated[str | None, make_option("--by", "NAME", "In a long table, each row's group.")]
Levels = Annotated[
    tuple[str, str] | None, make_option("--levels", "A B", "The groups to take: A minus B.")
]
Subject = Annotated[
    str | None, make_option("--subject", "NAME", "In a long table, what pairs rows.")
]
Paired = Annotated[bool, make_option("--paired", None, "Test the differences within pairs.")]
Mu = Annotated[float, make_option("--mu", "X", "The mean or difference under the null.")]
NullInterval = Annotated[
    tuple[float, float] | None,
    make_option("--null-interval", "LOW HIGH", "The effect sizes that make up the null."),
]
PriorLocation = Annotated[
    float, make_option("--prior-location", "X", "The location of the prior on the effect size.")
]
PriorDf = Annotated[
    float, make_option("--prior-df", "X", "Its degrees of freedom: 1 is Cauchy, inf is normal.")
]
SequentialPlot = Annotated[
    Path | None,
    make_option(
        "--sequential-plot",
        "FILE",
        "Plot the Bayes factor as the rows accumulate.",
        callback=get_args(options.Plot)[1].callback,
    ),
]
EqualVariances = Annotated[
    bool | None,
    make_option(
        "--equal-variances/--no-equal-variances",
        None,
        "Whether two samples share one variance; by default chosen from the data.",
        show_default=False,
    ),
]
TStatistic = Annotated[
    float | None, make_option("--t", "X", "A reported t statistic, in place of a table.")
]
SampleSizes = Annotated[
    list[int] | None, make_option("--n", "N", "Its sample size; twice for two samples.")
]


def run_command(
    *,
    tables: Tables = None,
    column: Columns = None,
    by: By = None,
    levels: Levels = None,
    subject: Subject = None,
    paired: Paired = False,
    mu: Mu = 0.0,
    scale: CauchyScale = 2**-0.5,
    alternative: Alternative = "two-sided",
    equal_variances: EqualVariances = None,
    null_interval: NullInterval = None,
    prior_location: PriorLocation = 0.0,
    prior_df: PriorDf = 1.0,
    t: TStatistic = None,
    n: SampleSizes = None,
    sensitivity: options.SensitivityFlag = False,
    reading: options.ReadOptions,
    as_json: options.Json = False,
    plot: options.Plot = None,
    sequential_plot: SequentialPlot = None,
    report: options.Report = None,
) -> None:
    """Compute the Bayes factor of a t test: one sample, paired or two samples."""
    import marglik as ml

    if not tables and t is None:
        raise InputError("Pass a table, or a reported statistic as --t and --n.")
    if sequential_plot and not tables:
        raise InputError("--sequential-plot needs a table; --t and --n have no row order.")
    if column and len(column) > 2:
        raise InputError(f"A t test takes one or two columns, not {len(column)}.")
    options.require_distinct_paths([plot, sequential_plot, report], inputs=tables or [])
    x, y = [*(column or []), None, None][:2]
    result = ml.ttest(
        x,
        y,
        paired,
        mu,
        scale,
        alternative,
        equal_variances=equal_variances,
        null_interval=null_interval,
        prior_location=prior_location,
        prior_df=prior_df,
        t=t,
        n=n,
        data=tables or None,
        table_options=reading,
        by=by,
        levels=levels,
        subject=subject,
    )
    output_test(result, sensitivity, as_json, plot, report)
    if sequential_plot is not None:
        result.plot_sequential(sequential_plot)
