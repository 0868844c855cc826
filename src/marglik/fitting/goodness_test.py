"""A goodness-of-fit p-value at a bounded cost, by a sequential parametric bootstrap.

Simulation stops once enough distances exceed the observed one (Besag and Clifford 1991), so an
adequate fit costs a few dozen refits, and only a poor one costs the maximum.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from marglik.errors import InputError
from marglik.families.summaries.observations import Observations, validate_observations
from marglik.families.summaries.summary import summarize_observations
from marglik.fitting.goodness import compute_distances, estimate_empirical_distribution
from marglik.fitting.maximum_likelihood import fit_maximum_likelihood
from marglik.numerics.arrays import Array, as_array

if TYPE_CHECKING:
    from marglik.fitting.fit import Fit

MAX_VALUES = 5000  # a larger sample is tested on a random subsample of this size
SIGNIFICANCE_LEVEL = 0.05
_EXCEEDANCE_COUNT = 20


@dataclass(frozen=True, slots=True)
class GoodnessTest:
    """The test of one fit.

    Attributes
    ----------
    statistic : str
        "ad" (Anderson-Darling), "cvm" (Cramér-von Mises) or "ks" (Kolmogorov-Smirnov).
    distance, p_value : float
    n : float
        The number of values tested.
    n_simulations : int
    """

    statistic: str
    distance: float
    p_value: float
    n: float
    n_simulations: int

    @property
    def rejected(self) -> bool:
        """Whether `p_value` is at most 0.05."""
        return self.p_value <= SIGNIFICANCE_LEVEL


def run_goodness_test(fit: "Fit", rng: np.random.Generator) -> GoodnessTest:
    """Test a maximum-likelihood fit. Raises `InputError` where no p-value can be simulated."""
    family, sample, theta = fit.family, fit.rows, fit.estimate.theta

    def refit(rows: Observations) -> Array:
        return fit_maximum_likelihood(
            summarize_observations(rows, family), fit.fixed, initial_estimate=theta
        ).theta

    if sample.n > MAX_VALUES:
        sample = _draw_subsample(sample, rng)
    if sample.n != fit.n:
        theta = refit(sample)
    apply_censoring = _build_censoring(sample, rng)
    observed = compute_distances(family, theta, sample)
    choices = ("cvm", "ks") if fit.has_value_at_endpoint else ("ad", "cvm", "ks")
    statistic = next(key for key in choices if key in observed)
    has_direct_solution = "named" in family.specification and not fit.fixed and sample.upper is None
    simulation_count = exceedance_count = 0
    max_count = 999 if has_direct_solution else 199
    for _ in range(max_count):
        try:
            simulated = apply_censoring(family.sample(int(sample.n), rng, *theta))
            distance = compute_distances(family, refit(simulated), simulated)[statistic]
        except InputError:  # the test is conditional on an estimate existing
            continue
        simulation_count += 1
        exceedance_count += not distance < observed[statistic] - 1e-12
        if exceedance_count == _EXCEEDANCE_COUNT:
            p_value = exceedance_count / simulation_count
            break
    else:
        if simulation_count < 1 / SIGNIFICANCE_LEVEL:
            raise InputError(
                f"Only {simulation_count} of {max_count} simulated samples had an estimate."
            )
        p_value = (exceedance_count + 1) / (simulation_count + 1)
    return GoodnessTest(statistic, observed[statistic], p_value, sample.n, simulation_count)


def _draw_subsample(sample: Observations, rng: np.random.Generator) -> Observations:
    """`MAX_VALUES` of the observations, without replacement."""
    rows = rng.choice(int(sample.n), MAX_VALUES, replace=False)
    if sample.weights is not None:
        rows = np.searchsorted(np.cumsum(sample.weights), rows, side="right")
    upper = None if sample.upper is None else sample.upper[rows]
    return validate_observations(Observations(sample.values[rows], None, upper))


def _build_censoring(
    sample: Observations, rng: np.random.Generator
) -> Callable[[Array], Observations]:
    """A function that censors simulated values as `sample` was censored."""
    if sample.upper is None:
        return Observations
    type_counts, (low, high, _) = sample.censoring_counts, sample.intervals
    if not type_counts["exact"] and (high[:-1] <= low[1:]).all():  # disjoint bins
        bin_edges = np.unique(np.concatenate([[-math.inf, math.inf], low, high]))

        def assign_bins(x: Array) -> Observations:
            bins, counts = np.unique(np.searchsorted(bin_edges, x), return_counts=True)
            return Observations(bin_edges[bins - 1], as_array(counts), bin_edges[bins])

        return assign_bins
    if type_counts["interval"] or (type_counts["left"] and type_counts["right"]):
        raise InputError("The censoring is of several kinds, so it cannot be simulated.")
    # The Kaplan-Meier estimate of the censoring limits; left censoring is its mirror image.
    sign = 1 if type_counts["right"] else -1
    times = sign * sample.impute_censored().values
    is_exact = sample.values == sample.upper
    limits = estimate_empirical_distribution(
        Observations(times, sample.weights, np.where(is_exact, math.inf, times))
    )

    def apply_limits(x: Array) -> Observations:
        limit = sign * rng.choice(limits.high, len(x), p=limits.mass)
        if sign > 0:
            return validate_observations(
                Observations(np.minimum(x, limit), None, np.where(x > limit, math.inf, x))
            )
        return validate_observations(
            Observations(np.where(x > limit, x, -math.inf), None, np.maximum(x, limit))
        )

    return apply_limits
