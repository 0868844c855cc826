"""A family conditioned on a known range, outside which values are never observed."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from marglik.errors import InputError
from marglik.families.family import REAL, Family, Range, TruncationLike
from marglik.families.likelihood import compute_log_interval_probability
from marglik.families.summaries.summary import Summary
from marglik.numerics.arrays import Array, FloatOrArray, as_array, validate_real_array
from marglik.numerics.tabulated_density import TabulatedDensity
from marglik.type_aliases import JsonObject, ScipyDistribution

if TYPE_CHECKING:
    from marglik.families.symbolic.symbolic_family import SymbolicFamily

# Below this probability of the range, the base family's quantile function is too inaccurate.
_MIN_INVERTIBLE_MASS = 1e-6
_MAX_COUNT_RANGE = 2**20


def validate_truncation(truncation: TruncationLike) -> Range | None:
    """Return (low, high), with None as an infinite end; None if nothing is truncated."""
    if truncation is None:
        return None
    try:
        if isinstance(truncation, str):
            raise TypeError
        low, high = (
            default if end is None else validate_real_array(end, "truncation", "biufOU").item()
            for end, default in zip(truncation, REAL, strict=True)
        )
    except TypeError, ValueError:
        low = high = math.nan
    if not low < high:
        raise InputError(
            f"truncation is {truncation!r}; expected (low, high) with low < high, such as "
            "(4, None) or --truncation 4,inf."
        )
    return None if (low, high) == REAL else (low, high)


def truncate_family(family: Family, truncation: TruncationLike) -> Family:
    """Return `family` with this truncation, or unchanged if there is none."""
    bounds = validate_truncation(truncation)
    return family if bounds is None else TruncatedFamily(family.untruncated, bounds)


class TruncatedFamily(Family):
    """The density f(x | θ) / P(low ≤ X ≤ high | θ) on [low, high] (Cohen 1991).

    The divisor does not involve the data, so the base family's statistics remain sufficient.
    """

    truncation: Range

    def __init__(self, base: Family, truncation: Range) -> None:
        self._base, self.truncation, self.name = base, truncation, f"truncated {base.name}"
        self.parameters, self.constants, self.notes = base.parameters, base.constants, base.notes
        self.discrete, self.is_unimodal = base.discrete, base.is_unimodal
        self.statistics, self.extremes, self.carrier = base.statistics, base.extremes, base.carrier
        low, high = truncation
        if self.discrete:
            low, high = float(np.ceil(low)), float(np.floor(high))
        self.domain = max(low, base.domain[0]), min(high, base.domain[1])
        self.closed_ends = (
            base.closed_ends[0] or low > base.domain[0],
            base.closed_ends[1] or high < base.domain[1],
        )
        # The range as the half-open interval (low, high], which distribution functions measure.
        self._low, self._high = low - self.discrete, high

    @property
    def untruncated(self) -> Family:
        return self._base

    @property
    def specification(self) -> JsonObject:
        ends = [end if math.isfinite(end) else None for end in self.truncation]
        return {"truncated": self._base.specification, "truncation": ends}

    def __reduce__(self) -> tuple[object, ...]:
        return TruncatedFamily, (self._base, self.truncation)

    def to_symbolic(self) -> "SymbolicFamily":
        raise InputError(f"{self.name} has no formula. Use its `untruncated` family.")

    @np.errstate(all="ignore")
    def _compute_log_mass(self, *theta: FloatOrArray) -> Array:
        """log P(low ≤ X ≤ high) under the base family, in the broadcast shape of `theta`."""
        arrays = np.broadcast_arrays(*theta)
        if not arrays[0].size:
            return as_array(arrays[0])
        columns = (as_array(array).reshape(-1, 1) for array in arrays)
        low, high = np.array([[self._low], [self._high]])
        log_mass = compute_log_interval_probability(self._base, low, high, *columns)
        return log_mass.reshape(arrays[0].shape)

    def get_support(self, *theta: FloatOrArray) -> tuple[FloatOrArray, FloatOrArray]:
        low, high = self._base.get_support(*theta)
        return np.maximum(low, self.domain[0]), np.minimum(high, self.domain[1])

    @np.errstate(all="ignore")
    def log_density(self, x: FloatOrArray, *theta: FloatOrArray) -> FloatOrArray:
        values = self._base.log_density(x, *theta) - self._compute_log_mass(*theta)
        return np.where((x >= self.domain[0]) & (x <= self.domain[1]), values, -np.inf)

    def reduced_log_likelihood(self, summary: Summary, *theta: FloatOrArray) -> FloatOrArray:
        return self._base.reduced_log_likelihood(summary, *theta) - self._compute_log_mass(*theta)

    @np.errstate(all="ignore")
    def compute_log_tails(
        self, x: Array, *theta: FloatOrArray
    ) -> tuple[FloatOrArray, FloatOrArray]:
        x = np.clip(np.floor(x) if self.discrete else x, self._low, self._high)
        low, high = np.full(len(x), self._low), np.full(len(x), self._high)
        log_mass = self._compute_log_mass(*theta)

        def compute_log_fraction(start: Array, stop: Array) -> Array:
            value = compute_log_interval_probability(self._base, start, stop, *theta) - log_mass
            # An interval outside the base family's support gives NaN.
            return np.where(start < stop, np.minimum(np.fmax(value, -np.inf), 0.0), -np.inf)

        return compute_log_fraction(low, x), compute_log_fraction(x, high)

    @np.errstate(all="ignore")
    def compute_quantile(self, level: FloatOrArray, *theta: float) -> FloatOrArray:
        mass = np.exp(log_mass := self._compute_log_mass(*theta))
        if not np.isfinite(log_mass):
            return np.full(np.shape(level), np.nan)
        if mass < _MIN_INVERTIBLE_MASS:
            return self._tabulate_density(*theta).compute_quantile(level)
        below = np.exp(self._base.compute_log_tails(np.array([self._low]), *theta)[0])[0]
        base_level = np.minimum(below + mass * as_array(level), 1 - 2**-53)
        return np.clip(self._base.compute_quantile(base_level, *theta), *self.domain)

    def sample(self, n: int, rng: np.random.Generator, *theta: float) -> Array:
        batches = np.array_split(rng.random(n), 1 + n // 2**16)
        return np.concatenate([self.compute_quantile(levels, *theta) for levels in batches])

    def compute_quadrature_nodes(self, *theta: float) -> tuple[Array, Array]:
        if (
            self.discrete
            and (mass := np.exp(self._compute_log_mass(*theta))) > _MIN_INVERTIBLE_MASS
        ):
            x, weights = self._base.compute_quadrature_nodes(*theta)
            is_inside = self.is_in_domain(x)
            return x[is_inside], weights[is_inside] / mass
        return self._tabulate_density(*theta).nodes

    def _tabulate_density(self, *theta: float) -> TabulatedDensity:
        low, high = map(float, self.get_support(*theta))
        log_mass = self._compute_log_mass(*theta)
        if self.discrete and math.isinf(low):
            low = high - _MAX_COUNT_RANGE

        def compute_log_density(x: Array) -> FloatOrArray:
            return self._base.log_density(np.round(x) if self.discrete else x, *theta) - log_mass

        return TabulatedDensity(compute_log_density, low, high, discrete=self.discrete)

    def freeze_distribution(self, *theta: float) -> ScipyDistribution:
        from marglik.families.frozen_distribution import make_frozen_distribution

        return make_frozen_distribution(
            self,
            as_array(theta),
            lambda x: np.exp(as_array(self.compute_log_tails(x, *theta))),
            lambda level: as_array(self.compute_quantile(level, *theta)),
        )

    def get_canonical_parameters(self, *theta: FloatOrArray) -> Sequence[FloatOrArray] | None:
        return self._base.get_canonical_parameters(*theta)

    def get_start_points(
        self, data_scales: Mapping[str, float]
    ) -> Sequence[Sequence[float]] | None:
        return self._base.get_start_points(data_scales)

    def validate_density(self, *theta: float) -> None:
        self._base.validate_density(*theta)
