"""Priors on one real parameter, and the mean of a likelihood under their truncations."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from marglik.errors import InputError
from marglik.hypothesis_tests.quadrature import (
    Anchor,
    Integral,
    Interval,
    LogFunction,
    integrate_log_function,
)
from marglik.numerics.arrays import Array, as_array

type Region = tuple[Interval, ...]

ALTERNATIVE_SIGNS = {"two-sided": 0, "greater": 1, "less": -1}


def validate_alternative(alternative: object) -> str:
    """Return the key of `ALTERNATIVE_SIGNS`, also for R's spelling "two.sided"."""
    name = str(alternative).lower().replace(".", "-").replace("_", "-")
    if name not in ALTERNATIVE_SIGNS:
        raise InputError(
            f"The alternative is {name!r}; choose from {', '.join(ALTERNATIVE_SIGNS)}."
        )
    return name


def get_alternative_region(alternative: str, null: Interval = (0.0, 0.0)) -> Region:
    """Return the non-empty intervals outside `null` on the side or sides of `alternative`."""
    below, above = (-math.inf, null[0]), (null[1], math.inf)
    sides = {"two-sided": (below, above), "greater": (above,), "less": (below,)}[alternative]
    return tuple((low, high) for low, high in sides if low < high)


def describe_truncation(alternative: str, low: float, high: float) -> str:
    """Return the suffix of a prior's description, for a null from `low` to `high`."""
    outside = f", outside [{low:.10g}, {high:.10g}] only" * (low < high)
    one_sided = {"greater": f", above {high:.10g} only", "less": f", below {low:.10g} only"}
    return one_sided.get(alternative, outside)


class ScalarPrior(ABC):
    """A proper, unimodal prior on the real line. Subclasses are hashable."""

    @property
    @abstractmethod
    def anchor(self) -> Anchor: ...

    @abstractmethod
    def compute_log_kernel(self, values: Array) -> Array:
        """Return the log density up to a constant."""

    def compute_density(self, values: Array) -> Array:
        log_mass = _integrate_prior(self, ((-math.inf, math.inf),)).log_value
        return as_array(np.exp(self.compute_log_kernel(values) - log_mass))

    def compute_log_mean(
        self, log_likelihood: LogFunction, anchor: Anchor, region: Region
    ) -> tuple[float, float]:
        """Return the log mean likelihood under this prior truncated to `region`, and its error."""
        joint = integrate_log_function(
            lambda values: log_likelihood(values) + self.compute_log_kernel(values),
            [anchor, self.anchor],
            region,
        )
        mass = _integrate_prior(self, region)
        return joint.log_value - mass.log_value, joint.error + mass.error


@lru_cache(maxsize=32)
def _integrate_prior(prior: ScalarPrior, region: Region) -> Integral:
    return integrate_log_function(prior.compute_log_kernel, [prior.anchor], region)


@dataclass(frozen=True, slots=True)
class StudentPrior(ScalarPrior):
    """Student's t: Cauchy for `df` = 1, and normal for `df` = inf."""

    scale: float
    location: float = 0.0
    df: float = 1.0

    @property
    def anchor(self) -> Anchor:
        return self.location, self.scale

    def compute_log_kernel(self, values: Array) -> Array:
        squares = ((values - self.location) / self.scale) ** 2
        if math.isinf(self.df):
            return -squares / 2
        return as_array(-(self.df + 1) / 2 * np.log1p(squares / self.df))

    def describe(self) -> str:
        name = {1: "Cauchy(", math.inf: "normal("}.get(self.df, f"t(df {self.df:g}; ")
        return f"{name}{self.location:.4g}, {self.scale:.4g})"


@dataclass(frozen=True, slots=True)
class SechPrior(ScalarPrior):
    """The density ∝ sech(θ / width)^power: logistic for `power` = 2."""

    width: float
    power: float

    @property
    def anchor(self) -> Anchor:
        return 0.0, self.width / math.sqrt(self.power)

    def compute_log_kernel(self, values: Array) -> Array:
        return -self.power * compute_log_cosh(values / self.width)


def compute_log_cosh(values: Array) -> Array:
    """Return log cosh, to full relative precision near 0 and without overflow."""
    magnitude = np.abs(values)
    clipped = np.minimum(magnitude, 20)
    return as_array(np.log1p(2 * np.sinh(clipped / 2) ** 2) + (magnitude - clipped))
