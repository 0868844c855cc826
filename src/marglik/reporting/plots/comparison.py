"""Plots of a comparison, and of its sensitivity to the priors."""

import math
import textwrap
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from marglik.comparison.result import Comparison
from marglik.comparison.sensitivity import Sensitivity
from marglik.reporting.blocks import escape_control_characters
from marglik.reporting.plots.figure import create_figure, escape_mathtext
from marglik.reporting.text.comparison import MAX_SHOWN_MODELS
from marglik.reporting.text.numbers import format_exponential
from marglik.reporting.text.sensitivity import select_tracked_models
from marglik.results.evidence import Evidence

BLUE, GRAY = "#2563a8", "#7b8794"
FIGURE_WIDTH = 5.6  # narrow enough to read on a phone


def plot_comparison(comparison: Comparison) -> Figure:
    """Plot the inclusion probabilities if there are any, or else the model probabilities."""
    if comparison.inclusion:
        bars = {term: (x.probability, x.se, x.prior) for term, x in comparison.inclusion.items()}
        return _plot_bars(bars, "probability that the term belongs")
    posterior, errors = comparison.probabilities, comparison.probability_errors
    names, prior = comparison.ranking[:MAX_SHOWN_MODELS], comparison.model_probabilities
    return _plot_bars(
        {n: (posterior[n], errors[n], prior[n]) for n in names}, "probability of the model"
    )


def plot_sensitivity(result: Sensitivity) -> Figure:
    figure = create_figure(FIGURE_WIDTH, 3.9)
    axes = add_axes(figure)
    if isinstance(result.baseline, Evidence):
        curves = {"": [(z.log_z, z.se) for z in result.values()]}
        axes.axhline(result.baseline.log_z, color=GRAY, linestyle="--", linewidth=0.8)
        axes.ticklabel_format(axis="y", useOffset=False)
        axes.set_ylabel("log Z, ± 2 errors")
    else:
        names, reference = select_tracked_models(result.baseline)
        factors = {
            n: [other.log_bayes_factor(n, reference) for other in result.values()] for n in names
        }
        curves = {
            name: [(f.value / math.log(10), f.se / math.log(10)) for f in row]
            for name, row in factors.items()
        }
        axes.yaxis.set_major_formatter(lambda power, _: format_exponential(power * math.log(10), 2))
        axes.set_ylabel("Bayes factor")
        axes.set_title(_wrap_label(f"relative to {reference}", 55), fontsize=10)
    x = np.log(list(result.widths.values())) if result.widths else np.arange(len(result))
    handles: list[Any] = []
    for points in curves.values():
        values, errors = np.array(points).T
        style = "o-" if result.widths else "o"
        handles.append(axes.errorbar(x, values, 2 * errors, fmt=style, markersize=4, capsize=2))
    axes.set_xticks(x, [_wrap_label(text, 14) for text in result])
    axes.set_xlabel("width of the priors" if result.widths else "prior")
    if isinstance(result.baseline, Comparison):
        _mark_even_odds(axes)
        labels = [_wrap_label(name, 55) for name in curves]
        figure.legend(handles, labels, loc="outside lower center", frameon=False, fontsize=9)
        figure.set_figheight(3.7 + 0.2 * sum(text.count("\n") + 1 for text in labels))
    return figure


def _mark_even_odds(axes: Axes) -> None:
    low, high = axes.get_ylim()
    if low < 2 and high > -2:
        axes.axhline(0, color=GRAY, linestyle="--", linewidth=0.8)
        low, high = axes.get_ylim()
    # Ticks at round Bayes factors, where the range is too short for powers of ten.
    if high - low < 3:
        steps = np.log10([1, 3] if high - low > 1.2 else [1, 1.5, 2, 3, 5, 7])
        ticks = (np.arange(math.floor(low), math.ceil(high) + 1)[:, None] + steps).ravel()
        if len(ticks := ticks[(low <= ticks) & (ticks <= high)]) > 1:
            axes.set_yticks(ticks)
    else:
        axes.yaxis.get_major_locator().set_params(integer=True, nbins=6)  # type: ignore[call-arg]


def _plot_bars(bars: dict[str, tuple[float, float, float]], axis_label: str) -> Figure:
    names = [_wrap_label(name, 28) for name in bars]
    lines = max(name.count("\n") for name in names) + 1
    figure = create_figure(FIGURE_WIDTH, 1.2 + len(bars) * (0.14 + 0.17 * lines))
    axes = add_axes(figure)
    posterior, errors, prior = np.array(list(bars.values())).T
    y = -np.arange(len(bars))
    axes.barh(y, posterior, 0.6, xerr=2 * errors, color=BLUE, label="after the data, ± 2 errors")
    axes.plot(prior, y, "D", color="white", markeredgecolor="black", markersize=5, label="before")
    axes.set_yticks(y, names)
    axes.set(xlim=(0, 1), xlabel=axis_label)
    figure.legend(loc="outside lower center", ncols=2, frameon=False, fontsize=9)
    return figure


def add_axes(figure: Figure) -> Axes:
    axes = figure.add_subplot()
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _wrap_label(text: str, width: int) -> str:
    return escape_mathtext(
        textwrap.fill(escape_control_characters(text), width, max_lines=3, placeholder=" …")
    )
