"""Plot an ANOVA's inclusion probabilities and model-averaged effects."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from marglik.regression_models.anova import Anova
from marglik.reporting.plots.comparison import BLUE, FIGURE_WIDTH, GRAY
from marglik.reporting.plots.figure import create_figure, escape_mathtext
from marglik.reporting.text.anova import MAX_SHOWN_EFFECTS, list_effects


def plot_anova(result: Anova) -> Figure:
    effects = list_effects(result)[1 : MAX_SHOWN_EFFECTS + 1]  # without the intercept
    heights = [0.7 + 0.24 * len(result.inclusion), 0.7 + 0.2 * len(effects)]
    figure = create_figure(FIGURE_WIDTH, sum(heights) + 0.5)
    upper, lower = figure.subplots(2, height_ratios=np.array(heights) - 0.5)

    positions = _label_rows(upper, list(result.inclusion))
    posterior, prior = np.array([(x.probability, x.prior) for x in result.inclusion.values()]).T
    upper.barh(positions, posterior, 0.6, color=BLUE, label="posterior")
    upper.plot(prior, positions, "D", color="white", markeredgecolor="black", label="prior")
    upper.set(xlim=(0, 1), xlabel="inclusion probability")
    figure.legend(loc="outside upper right", ncols=2, frameon=False, fontsize=9)

    positions = _label_rows(lower, [f"{term} {label}" for term, label, _ in effects])
    means, lows, highs = np.array([(x.mean, *x.interval) for _, _, x in effects]).T
    lower.axvline(0, color=GRAY, linestyle="--", linewidth=0.8)
    lower.hlines(positions, lows, highs, color=BLUE)
    lower.plot(means, positions, "o", color=BLUE, markersize=4)
    lower.set_xlabel("model-averaged effect, 95% interval")
    return figure


def _label_rows(axes: Axes, labels: list[str]) -> list[int]:
    """Label one row for each of `labels`, from the top, and return the rows' positions."""
    positions = list(range(len(labels)))
    shortened = [label if len(label) <= 40 else f"{label[:39]}…" for label in labels]
    axes.set_yticks(positions, list(map(escape_mathtext, shortened)), fontsize=9)
    axes.set_ylim(len(labels) - 0.4, -0.6)
    axes.spines[["top", "right"]].set_visible(False)
    return positions
