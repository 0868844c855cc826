"""Plots of an `Evidence`: its posterior, its weights' tail, and its running estimate."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from marglik.errors import InputError
from marglik.numerics.arrays import Array
from marglik.numerics.weights import compute_kish_ess, normalize_log_weights
from marglik.reporting.plots.corner import COLORS, draw_corner, select_columns
from marglik.reporting.plots.figure import create_figure
from marglik.reporting.text.numbers import format_with_error
from marglik.results.evidence import Evidence

PLOT_KINDS = ("corner", "weights", "running")
MAX_PLOTTED_POINTS = 400
PANEL_WIDTH = 4.6


def list_available_plots(result: Evidence) -> list[str]:
    """Return the kinds of plot for which `result` has the draws or weights."""
    weights = result.log_weights
    has_weights = weights is not None and len(weights) > 1 and bool(np.isfinite(weights.max()))
    return ["corner"] * bool(result.draws and result.draws.names) + [*PLOT_KINDS[1:]] * has_weights


def plot_evidence(
    result: Evidence, kind: str | None = None, parameters: Sequence[str] | None = None
) -> Figure:
    """Return the plot of `kind`, or by default all available plots side by side."""
    kinds = list_available_plots(result)
    if kind is not None and kind not in PLOT_KINDS:
        raise InputError(f"kind is {kind!r}; choose from {', '.join(PLOT_KINDS)}.")
    if not kinds or kind not in (None, *kinds):
        raise InputError(
            f"This result (method {result.method}) has no {kind or 'draws or weights to'} plot. "
            "The method 'importance' gives both posterior draws and weights."
        )
    kinds = [kind] if kind else kinds
    panels = [draw for name, draw in _PANELS.items() if name in kinds]
    if result.draws is None or "corner" not in kinds:
        figure = create_figure(1.2 * PANEL_WIDTH * len(panels), 4)
        panel_axes = list(figure.subplots(1, len(panels), squeeze=False)[0])
    else:
        columns = select_columns(result.draws, parameters)
        side = max(5.6, 1.3 * len(columns))
        figure = create_figure(side + PANEL_WIDTH * bool(panels), side)
        if not panels:
            draw_corner(figure, result.draws, columns)
            return figure
        grid = figure.add_gridspec(1, 2, width_ratios=[side, PANEL_WIDTH])
        left, right = figure.add_subfigure(grid[0]), figure.add_subfigure(grid[1])
        draw_corner(left, result.draws, columns)
        panel_axes = list(right.subplots(len(panels), 1))
    for draw, axes in zip(panels, panel_axes, strict=True):
        draw(axes, result)
    return figure


def compute_running_estimate(log_weights: Array) -> tuple[Array, Array]:
    """Return log Z and its standard error after each draw, both of shape (n,)."""
    n = np.arange(1, len(log_weights) + 1)
    log_total = np.logaddexp.accumulate(log_weights)
    log_squares = np.logaddexp.accumulate(2 * (log_weights - log_weights.max()))
    with np.errstate(invalid="ignore", divide="ignore"):
        excess = n * np.exp(log_squares - 2 * (log_total - log_weights.max())) - 1
        return log_total - np.log(n), np.sqrt(np.maximum(excess, 0) / (n - 1))


def _draw_running(axes: Axes, result: Evidence) -> None:
    assert result.log_weights is not None
    total = len(result.log_weights)
    n = np.unique(np.linspace(max(2, total // 50), total, MAX_PLOTTED_POINTS).astype(int))
    log_z, se = (series[n - 1] for series in compute_running_estimate(result.log_weights))
    # Weights of infinite variance have no error bar to draw.
    if np.isfinite(result.se):
        axes.fill_between(n, log_z - 2 * se, log_z + 2 * se, color=COLORS[0], label="± 2 errors")
    axes.plot(n, log_z, color=COLORS[1])
    axes.axhline(result.log_z, color="black", linestyle="--", linewidth=0.8, label="result")
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.xaxis.get_major_locator().set_params(nbins=5)  # type: ignore[call-arg]
    suffix = "" if result.reliable else " (not reliable)"
    title = f"log Z = {format_with_error(result.log_z, result.se)}{suffix}"
    axes.set(xlabel="draws", ylabel="running log Z", title=title)
    axes.legend(frameon=False, fontsize=8)


def _draw_tail(axes: Axes, result: Evidence) -> None:
    assert result.log_weights is not None
    weights = normalize_log_weights(result.log_weights)
    total = len(weights)
    largest = total * np.sort(weights[weights > 0])[::-1]
    ranks = np.unique(np.geomspace(1, (len(largest) + 1) // 2, MAX_PLOTTED_POINTS).astype(int))
    fractions, tail_weights = ranks / total, largest[ranks - 1]
    axes.loglog(fractions, tail_weights, ".", color=COLORS[1], markersize=4)
    # A tail that rises as fast as this line has infinite variance.
    start = min(np.searchsorted(ranks, 3 * np.sqrt(total)), len(ranks) - 1)
    reference_line = tail_weights[start] * np.sqrt(fractions[start] / fractions[: start + 1])
    axes.loglog(
        fractions[: start + 1], reference_line, "k--", linewidth=0.8, label="infinite variance"
    )
    axes.invert_xaxis()
    axes.set(
        xlabel="fraction of draws with a weight as large",
        ylabel="weight / mean weight",
        title=f"Weights' tail: {compute_kish_ess(weights):,.0f} effective of {total:,}",
    )
    axes.legend(frameon=False, fontsize=8)


_PANELS = {"weights": _draw_tail, "running": _draw_running}
