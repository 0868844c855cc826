"""Plots of the tested parameter, and of a contingency table's residuals."""

import numpy as np
from matplotlib.figure import Figure

from marglik.hypothesis_tests.contingency import ContingencyTest
from marglik.hypothesis_tests.quadrature import Interval
from marglik.hypothesis_tests.result import HypothesisTest
from marglik.reporting.blocks import escape_control_characters
from marglik.reporting.plots.comparison import BLUE, FIGURE_WIDTH, GRAY, add_axes
from marglik.reporting.plots.figure import create_figure, escape_mathtext

_MAX_LABELED_LEVELS = 20
_MAX_NULL_DISTANCE = 20  # in interval widths; a more distant null would compress the posterior


def plot_parameter(test: HypothesisTest, null_interval: Interval | None = None) -> Figure:
    """Plot the prior and the posterior of the tested parameter."""
    table = test.posterior_table
    assert table is not None
    low, high = table.compute_quantiles([0.025, 0.975]).tolist()
    width = high - low
    included = [low, high, *[0.0] * (abs(low) < _MAX_NULL_DISTANCE * width)]
    limits = min(included) - 0.6 * width, max(included) + 0.6 * width
    theta = np.union1d(np.linspace(*limits, 300), np.linspace(low, high, 200))
    x, jacobian = table.transform(theta), table.jacobian(theta)
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        posterior = np.interp(theta, table.grid, table.density, 0, 0) / jacobian
        prior = table.prior_density(theta) / jacobian
    inside = (low <= theta) & (theta <= high)

    figure = create_figure(FIGURE_WIDTH, 3.6)
    axes = add_axes(figure)
    axes.plot(x, posterior, color=BLUE, label="posterior")
    axes.fill_between(x[inside], posterior[inside], color=BLUE, alpha=0.2, label="95% interval")
    axes.plot(x, prior, "--", color=GRAY, label="two-sided prior")
    axes.set_xlim(axes.get_xlim())
    if null_interval is None:
        axes.axvline(float(table.transform(np.zeros(1))[0]), color="black", linewidth=0.6)
    else:
        span = np.clip(null_interval, *axes.get_xlim())
        axes.axvspan(span[0], span[1], color=GRAY, alpha=0.15, linewidth=0, label="null")
    axes.set(xlabel=table.name, ylabel="density", ylim=(0, None))
    axes.locator_params(axis="x", nbins=6)
    figure.legend(loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    return figure


def plot_contingency(test: ContingencyTest) -> Figure:
    """Plot the log odds ratio where it is estimated, and otherwise the Pearson residuals."""
    if test.estimate is not None:
        return plot_parameter(test)
    counts = test.counts
    expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()
    residuals = (counts - expected) / np.sqrt(np.where(expected > 0, expected, 1))
    limit = max(float(np.abs(residuals).max()), 3)
    figure = create_figure(FIGURE_WIDTH, 4)
    axes = figure.add_subplot()
    image = axes.imshow(residuals, cmap="RdBu_r", vmin=-limit, vmax=limit, aspect="auto")
    figure.colorbar(image, label="Pearson residual")
    for axis, labels in (
        (axes.yaxis, test.table.row_labels),
        (axes.xaxis, test.table.column_labels),
    ):
        if len(labels) <= _MAX_LABELED_LEVELS:
            texts = [escape_mathtext(escape_control_characters(label[:20])) for label in labels]
            axis.set_ticks(range(len(labels)), texts)
    if sum(map(len, test.table.column_labels)) > 40:
        axes.tick_params(axis="x", labelrotation=90)
    return figure
