"""Tests of a family, from the distribution of the sample given its sufficient statistic T.

That distribution does not depend on the parameters, so Monte Carlo p-values are exact (Lindqvist
and Taraldsen 2005).
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from scipy import special

from marglik.errors import InputError
from marglik.families.summaries.observations import Observations, concatenate_observations
from marglik.families.summaries.summary import Summary, summarize_observations
from marglik.numerics.arrays import Array, as_array
from marglik.runtime.seeds import SeedLike

if TYPE_CHECKING:
    from marglik.families.family import Family

MAX_VALUES = 10**6
MAX_SIMULATED_VALUES = 10**9
_MAX_BATCH_VALUES = 2**20

DESCRIPTIONS = {
    "bernoulli": "Given t ones in n trials, each arrangement has probability 1/C(n, t).",
    "poisson": "Given their total t, the n counts are multinomial, with equal probabilities 1/n.",
    "normal": "Given their mean and variance, the values are uniform on a sphere.",
    "exponential": "Given their total, the values are uniform on the simplex with that total.",
}


@dataclass(frozen=True, slots=True)
class ConditionalTest:
    """One feature of the sample against its distribution given T. The p-value is two-sided."""

    name: str
    aspect: str  # "order" or "fit"
    observed: float
    expected: float
    p_value: float


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Conditional:
    """The distribution of a sample given its sufficient statistic."""

    summary: Summary
    values: Array

    @property
    def description(self) -> str:
        return DESCRIPTIONS[self.summary.family.name]

    @property
    def log_probability(self) -> float:
        """Of the sample observed; for continuous families, a density on the surface of equal T."""
        n, t = self.summary.n, self.summary.sum
        match self.summary.family.name:
            case "bernoulli":
                return float(np.log1p(n) + special.betaln(t + 1, n - t + 1))
            case "poisson":
                return float(special.gammaln(t + 1) - t * np.log(n) + self.summary.log_h)
            case "exponential":
                return float(special.gammaln(n) - (n - 1) * np.log(t) - np.log(n) / 2)
        log_area = np.log(2) + (n - 1) / 2 * np.log(np.pi) - special.gammaln((n - 1) / 2)
        return float(-log_area - (n - 2) / 2 * np.log(n * self.summary.variance))

    @property
    def probability(self) -> float:
        return float(np.exp(self.log_probability))

    def sample(self, n_draws: int = 1, rng: SeedLike = None) -> Array:
        """Draw samples that have the observed sufficient statistic.

        Parameters
        ----------
        n_draws : int
            The number of samples.
        rng : int or numpy.random.Generator, optional
            The seed of the simulation.

        Returns
        -------
        ndarray of shape (n_draws, n)
            One sample per row.

        Raises
        ------
        InputError
            Unless 0 < n_draws·n ≤ 10⁸.

        Examples
        --------
        >>> import marglik as ml
        >>> ml.Family.named("poisson").conditional([3, 1, 4]).sample(2, rng=0).sum(axis=1)
        array([8., 8.])
        """
        rng, shape = np.random.default_rng(rng), (n_draws, len(self.values))
        if not 0 < n_draws * shape[1] <= MAX_SIMULATED_VALUES // 10:
            max_count = MAX_SIMULATED_VALUES // 10 // shape[1]
            raise InputError(f"n_draws is {n_draws:,}; expected 1 to {max_count:,}.")
        match self.summary.family.name:
            case "bernoulli":
                return as_array(rng.permuted(np.broadcast_to(self.values, shape), axis=1))
            case "poisson":
                probabilities = np.full(shape[1], 1 / shape[1])
                return as_array(rng.multinomial(int(self.summary.sum), probabilities, n_draws))
            case "exponential":
                spacings = rng.standard_exponential(shape)
                return as_array(spacings * (self.summary.sum / spacings.sum(axis=1, keepdims=True)))
        z = _standardize_samples(rng.standard_normal(shape))
        return as_array(self.summary.mean + np.sqrt(self.summary.variance) * z)

    def test(self, n_draws: int = 1999, rng: SeedLike = None) -> dict[str, ConditionalTest]:
        """Test the order of the values (runs, trend) and their distribution (dispersion, ...).

        Parameters
        ----------
        n_draws : int
            The number of simulated samples.
        rng : int or numpy.random.Generator, optional
            The seed of the simulation.

        Returns
        -------
        dict of str to ConditionalTest
            The tests by name, with two-sided p-values.

        Raises
        ------
        InputError
            Unless 0 < n_draws·n ≤ 10⁹.

        Examples
        --------
        >>> import marglik as ml
        >>> conditional = ml.Family.named("bernoulli").conditional([1] * 8 + [0] * 12)
        >>> conditional.test(rng=0)["runs"].p_value < 0.01
        True
        """
        rng, n = np.random.default_rng(rng), len(self.values)
        if not 0 < n_draws * n <= MAX_SIMULATED_VALUES:
            raise InputError(f"n_draws must be between 1 and {MAX_SIMULATED_VALUES // n:,}.")
        features = _FEATURES_BY_FAMILY[self.summary.family.name]
        sizes = np.diff([*range(0, n_draws, max(1, _MAX_BATCH_VALUES // n)), n_draws])
        batches = (self.sample(size, rng) for size in sizes)
        simulated = np.hstack([[f(batch) for _, f in features.values()] for batch in batches])
        tests = {}
        for (name, (aspect, feature)), null in zip(features.items(), simulated, strict=True):
            observed = float(feature(self.values[None])[0])
            tolerance = 1e-9 * (1 + abs(observed))
            tail = min((null <= observed + tolerance).sum(), (null >= observed - tolerance).sum())
            p_value = min(1.0, 2 * (1 + int(tail)) / (1 + n_draws))
            tests[name] = ConditionalTest(name, aspect, observed, float(null.mean()), p_value)
        return tests

    def __repr__(self) -> str:
        return f"Conditional({self.description} Log probability {self.log_probability:.6g}.)"


def build_conditional(family: Family, rows: Iterable[Observations]) -> Conditional:
    if family.specification.get("named") not in DESCRIPTIONS:
        raise InputError(f"Conditional checks are known for {', '.join(DESCRIPTIONS)}; use one.")
    chunks, size = [], 0
    for chunk in rows:
        if chunk.weights is not None or chunk.upper is not None:
            raise InputError("Conditional checks need exact values in order, without weights.")
        summarize_observations(chunk, family)  # names the row of a value outside the support
        chunks.append(chunk.copy())
        if (size := size + len(chunk)) > MAX_VALUES:
            raise InputError(f"Conditional checks take up to {MAX_VALUES:,} values. Pass a subset.")
    if size < 3:
        raise InputError(f"There are {size} values, and conditional checks need at least three.")
    sample = concatenate_observations(chunks)
    summary = summarize_observations(sample, family)
    if summary.minimum == summary.maximum and (not family.discrete or summary.maximum == 0):
        raise InputError(f"Every value is {summary.minimum:g}, which leaves nothing to test.")
    return Conditional(summary, sample.values)


def _standardize_samples(samples: Array) -> Array:
    deviations = samples - samples.mean(axis=1, keepdims=True)
    sd = deviations.std(axis=1, keepdims=True)
    return as_array(deviations / np.where(sd > 0, sd, 1))


def _count_runs(samples: Array) -> Array:
    """The number of runs above, and not above, the mean."""
    above = samples > samples.mean(axis=1, keepdims=True)
    return as_array(1 + (above[:, 1:] != above[:, :-1]).sum(axis=1))


def _compute_trend(samples: Array) -> Array:
    """The correlation of the values with their indices."""
    positions = _standardize_samples(np.arange(samples.shape[1], dtype=float)[None])[0]
    return as_array(_standardize_samples(samples) @ positions / len(positions))


def _compute_block_dispersion(samples: Array) -> Array:
    """The variance of the means of √n consecutive values, over what independence would give."""
    size = max(2, int(np.sqrt(samples.shape[1])))
    used_count = samples.shape[1] // size * size
    blocks = (
        _standardize_samples(samples)[:, :used_count].reshape(len(samples), -1, size).mean(axis=2)
    )
    return as_array(size * (blocks**2).mean(axis=1))


def _compute_standardized_moment(samples: Array, order: int) -> Array:
    z = _standardize_samples(samples)
    return as_array((z * z * z ** (order - 2)).mean(axis=1))


_Feature = tuple[str, Callable[[Array], Array]]
_ORDER_FEATURES: dict[str, _Feature] = {
    "runs": ("order", _count_runs),
    "trend": ("order", _compute_trend),
}
_FEATURES_BY_FAMILY: dict[str, dict[str, _Feature]] = {
    "bernoulli": _ORDER_FEATURES | {"dispersion": ("order", _compute_block_dispersion)},
    "poisson": _ORDER_FEATURES
    | {
        "dispersion": ("fit", lambda s: s.var(axis=1, ddof=1) / s.mean(axis=1)),
        "zeros": ("fit", lambda s: as_array((s == 0).sum(axis=1))),
    },
    "exponential": _ORDER_FEATURES
    | {"dispersion": ("fit", lambda s: s.var(axis=1, ddof=1) / s.mean(axis=1) ** 2)},
    "normal": _ORDER_FEATURES
    | {
        "dispersion": ("order", _compute_block_dispersion),
        "skewness": ("fit", lambda s: _compute_standardized_moment(s, 3)),
        "kurtosis": ("fit", lambda s: _compute_standardized_moment(s, 4)),
    },
}
