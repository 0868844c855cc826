"""The parametric bootstrap."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np

from marglik.errors import InputError
from marglik.families.summaries.observations import Observations, validate_observations
from marglik.families.summaries.summary import summarize_observations
from marglik.fitting.maximum_likelihood import fit_maximum_likelihood
from marglik.fitting.moments import fit_moments
from marglik.numerics.arrays import Array, as_array

if TYPE_CHECKING:
    from marglik.fitting.fit import Fit

MAX_SIMULATED_VALUES = 10**9


def validate_resample_count(fit: "Fit", count: int) -> int:
    if count < 1:
        raise InputError(f"{count} resamples are too few. Use about 1,000.")
    if count > 10**6 or count * fit.n > MAX_SIMULATED_VALUES or fit.n > 5e7:
        raise InputError(
            f"{count:,} resamples of {fit.n:,.0f} values are too many to simulate. Use fewer, "
            "or use the profile interval."
        )
    return count


def iter_refits(
    fit: "Fit", count: int, rng: np.random.Generator
) -> Iterator[tuple[Observations, Array]]:
    """Simulated samples, each with its estimate, which is NaN where none exists."""
    family, theta, n = fit.family, fit.estimate.theta, int(fit.n)
    for _ in range(count):
        if fit.summary.censored:
            rows = fit.rows
            weights = as_array(rng.multinomial(n, rows.counts / n))
            sample = validate_observations(Observations(rows.values, weights, rows.upper))
        else:
            sample = Observations(family.sample(n, rng, *theta))
        try:
            summary = summarize_observations(sample, family)
            if fit.method == "mle":
                estimate = fit_maximum_likelihood(summary, fit.fixed, initial_estimate=theta).theta
            else:
                estimate = fit_moments(summary, fit.fixed, sample, initial_estimate=theta).theta
        except InputError:
            estimate = np.full(len(theta), np.nan)
        yield sample, estimate


def compute_percentile_interval(values: Array, level: float) -> Array:
    """The central range of bootstrap estimates, by column.

    A resample with no estimate diverged in an unknown direction, so it counts in both tails.
    """
    tail = (1 - level) / 2
    failed = np.isnan(values).reshape(len(values), -1).any(axis=1)
    if failed.mean() >= tail or (len(values) + 1) * tail < 1:
        raise InputError(
            f"Of {len(values)} resamples, {failed.sum()} had no estimate; a {level:.0%} interval "
            "needs more resamples or fewer failures. Use the profile interval."
        )
    inner = (tail - failed.mean()) / (1 - failed.mean())
    return as_array(np.quantile(values[~failed], [inner, 1 - inner], axis=0, method="weibull"))


def compute_basic_intervals(
    fit: "Fit", draws: Mapping[str, Array], level: float
) -> list[tuple[float, float]]:
    """The basic bootstrap interval, on the scale where each parameter is unbounded."""
    f = fit.objective
    points = f.from_parameters(np.column_stack(list(draws.values())))
    ends = f.bounds.constrain(
        2 * f.from_parameters(fit.estimate.theta) - compute_percentile_interval(points, level)
    )
    return [(low, high) for low, high in np.sort(ends, axis=0).T.tolist()]
