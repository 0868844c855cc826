"""Distances between a fitted distribution and the empirical distribution."""

from dataclasses import dataclass, replace

import numpy as np

from marglik.families.family import Family
from marglik.families.summaries.observations import Observations, concatenate_observations
from marglik.numerics.arrays import Array, as_array

_MAX_CELLS = 10_000


@dataclass(frozen=True, slots=True)
class GoodnessOfFit:
    """Distances from the empirical distribution, with p-values if they were simulated."""

    statistics: dict[str, float]
    p_values: dict[str, float]
    n: float


@dataclass(frozen=True, slots=True)
class EmpiricalDistribution:
    """An empirical distribution: `mass` lies in (low, high], or at low if that is high."""

    low: Array
    high: Array
    mass: Array


def estimate_empirical_distribution(sample: Observations) -> EmpiricalDistribution:
    if sample.upper is None:
        values, index = np.unique(sample.values, return_inverse=True)
        return EmpiricalDistribution(
            values, values, as_array(np.bincount(index, sample.counts) / sample.n)
        )
    if not sample.censoring_counts["left"] + sample.censoring_counts["interval"]:
        return _estimate_kaplan_meier(sample)
    return _estimate_turnbull(subsample_for_turnbull(sample))


def subsample_for_turnbull(sample: Observations) -> Observations:
    """All the rows, or a subsample if there are too many for Turnbull's algorithm."""
    if (
        sample.upper is None
        or not sample.censoring_counts["left"] + sample.censoring_counts["interval"]
    ):
        return sample
    low, high, counts = sample.intervals
    distinct = concatenate_observations([sample.exact, Observations(low, counts, high)])
    if len(distinct) <= _MAX_CELLS:
        return distinct
    rows = np.random.default_rng(0).choice(len(distinct), _MAX_CELLS, p=distinct.counts / sample.n)
    return replace(distinct.take(rows), weights=None)


def _estimate_kaplan_meier(sample: Observations) -> EmpiricalDistribution:
    """Kaplan and Meier's (1958) estimate. `scipy.stats.ecdf` takes no weights."""
    times, index = np.unique(sample.values, return_inverse=True)
    failures = np.bincount(index, sample.counts * (sample.values == sample.upper))
    at_risk = np.cumsum(np.bincount(index, sample.counts)[::-1])[::-1]
    surviving = np.cumprod(1 - failures / at_risk)
    mass = np.append(-np.diff(surviving, prepend=1.0), surviving[-1])
    low, high = np.append(times, times[-1]), np.append(times, np.inf)
    return EmpiricalDistribution(low[mass > 0], high[mass > 0], mass[mass > 0])


def _estimate_turnbull(sample: Observations) -> EmpiricalDistribution:
    """The nonparametric maximum-likelihood estimate, by the EM algorithm (Turnbull 1976)."""
    assert sample.upper is not None
    # An exact value is an interval that opens just below it.
    exact = sample.values == sample.upper
    lower_ends = np.where(exact, np.nextafter(sample.values, -np.inf), sample.values)
    breakpoints = np.unique(np.concatenate([lower_ends, sample.upper]))
    # Mass can lie only between a lower end and an upper end with no other end between them.
    innermost = np.isin(breakpoints[:-1], lower_ends) & np.isin(breakpoints[1:], sample.upper)
    low, high = breakpoints[:-1][innermost], breakpoints[1:][innermost]
    first, last = (
        np.searchsorted(low, lower_ends),
        np.searchsorted(high, sample.upper, side="right"),
    )
    mass, fractions = np.full(len(low), 1 / len(low)), sample.counts / sample.counts.sum()
    for _ in range(2000):
        cumulative = np.append(0, np.cumsum(mass))
        ratios = fractions / (cumulative[last] - cumulative[first])
        changes = np.bincount(first, ratios, len(low) + 1) - np.bincount(last, ratios, len(low) + 1)
        previous, mass = mass, mass * np.cumsum(changes)[:-1]
        if np.abs(mass - previous).sum() < 1e-9:
            break
    return EmpiricalDistribution(np.where(np.nextafter(low, np.inf) == high, high, low), high, mass)


@np.errstate(all="ignore")
def compute_distances(family: Family, theta: Array, sample: Observations) -> dict[str, float]:
    """Kolmogorov-Smirnov, and for exact data Cramér-von Mises and Anderson-Darling."""
    data = estimate_empirical_distribution(sample)
    after = np.minimum(np.cumsum(data.mass), 1.0)
    before = after - data.mass
    log_below, log_above = family.compute_log_tails(data.high, *theta)
    below = np.exp(log_below)
    just_before = np.where(data.low == data.high, data.low - family.discrete, data.low)
    earlier = (
        below
        if (just_before == data.high).all()
        else np.exp(family.compute_log_tails(just_before, *theta)[0])
    )
    distances = {"ks": float(max(np.abs(after - below).max(), np.abs(before - earlier).max()))}
    if sample.upper is not None:
        return distances
    # The integral of (empirical − fitted)² over the fitted distribution, piece by piece.
    levels, breakpoints = np.append(0, after), np.concatenate([[0], below, [1]])
    if family.discrete:
        # A count's probability is spread evenly over its step, in the data and in the fit.
        gaps = np.column_stack([before - earlier, after - below]).ravel()
        gaps, breakpoints = (
            np.pad(gaps, 1),
            np.concatenate([[0], np.ravel([earlier, below], "F"), [1]]),
        )
        squares = (gaps[:-1] ** 2 + gaps[:-1] * gaps[1:] + gaps[1:] ** 2) / 3
        return distances | {"cvm": float(sample.n * squares @ np.diff(breakpoints))}
    distances["cvm"] = float(
        sample.n * ((breakpoints[1:] - levels) ** 3 - (breakpoints[:-1] - levels) ** 3).sum() / 3
    )
    terms = (after + before) * log_below + (2 - after - before) * log_above
    return distances | {"ad": float(-sample.n * (1 + data.mass @ terms))}
