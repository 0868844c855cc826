"""Plots of a t test: the effect size, and the Bayes factor as the data accumulate."""

import math

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from marglik.reporting.plots.comparison import BLUE, FIGURE_WIDTH, GRAY, add_axes
from marglik.reporting.plots.figure import create_figure, save_figure
from marglik.reporting.plots.hypothesis_tests import plot_parameter
from marglik.reporting.text.numbers import format_exponential
from marglik.storage.atomic import PathLike
from marglik.t_test.result import TTest

_LOG_10 = math.log(10)


def plot_effect_size(test: TTest) -> Figure:
    return plot_parameter(test, test.null_interval)


def plot_sequential(test: TTest, path: PathLike | None) -> Figure:
    sizes, log_factors = test.compute_sequential()
    figure = create_figure(FIGURE_WIDTH, 3.6)
    axes = add_axes(figure)
    # Logarithms on a linear axis, since the Bayes factor can overflow.
    axes.plot(sizes, log_factors / _LOG_10, color=BLUE, marker="." if len(sizes) <= 60 else "")
    bound = math.log10(3)
    axes.axhspan(
        -bound, bound, color=GRAY, alpha=0.15, linewidth=0, label="1/3 to 3: weak evidence"
    )
    axes.axhline(0, color=GRAY, linewidth=0.8)
    low, high = axes.get_ylim()
    axes.set_ylim(min(low, -1.05), max(high, 1.05))
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(6, integer=True))
    axes.yaxis.set_major_formatter(lambda power, _: format_exponential(power * _LOG_10, 3))
    unit = "pairs" if test.sample.design == "paired" else "observations"
    axes.set(xlabel=f"{unit}, in row order", ylabel="Bayes factor, alternative : null")
    figure.legend(loc="outside lower center", frameon=False, fontsize=9)
    return save_figure(figure, path)
