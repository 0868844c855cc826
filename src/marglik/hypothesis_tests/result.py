"""The result that every test returns: a comparison of the models "alternative" and "null"."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from marglik.comparison.result import Comparison
from marglik.numerics.arrays import Array
from marglik.results.evidence import Evidence
from marglik.results.records import DataRecord, Provenance

EVEN_ODDS = {"alternative": 0.5, "null": 0.5}


@dataclass(frozen=True, slots=True)
class ParameterEstimate:
    """A parameter's sample value, and its posterior median and central 95% interval.

    The posterior is that of the untruncated prior, whatever the side of the test.
    """

    observed: float
    median: float
    interval: tuple[float, float]


@dataclass(frozen=True, slots=True, eq=False)
class PosteriorTable:
    """The posterior and prior densities of θ on `grid`, each of shape (m,).

    The reported parameter is the increasing function `transform` of θ, with the derivative
    `jacobian`.
    """

    name: str
    observed: float
    grid: Array
    density: Array
    prior_density: Callable[[Array], Array]
    transform: Callable[[Array], Array] = np.positive
    jacobian: Callable[[Array], Array] = np.ones_like

    def compute_quantiles(self, probabilities: list[float]) -> Array:
        """Return quantiles of θ."""
        mass = np.cumsum(np.diff(self.grid) * (self.density[1:] + self.density[:-1]) / 2)
        return np.asarray(np.interp(probabilities, mass, self.grid[1:]))

    def compute_estimate(self) -> ParameterEstimate:
        low, median, high = self.transform(self.compute_quantiles([0.025, 0.5, 0.975])).tolist()
        return ParameterEstimate(self.observed, median, (low, high))


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class HypothesisTest(Comparison, ABC):
    """A `Comparison` of the models "alternative" and "null", at even prior odds.

    Attributes
    ----------
    scale : float
        The scale of the alternative's prior.
    alternative : {"two-sided", "greater", "less"}
        The side of the null that the alternative's prior covers.
    """

    scale: float
    alternative: str

    @property
    def null_model(self) -> str:
        """The name of the model that Bayes factors are relative to."""
        return "null"

    @cached_property
    def estimate(self) -> ParameterEstimate | None:
        """The tested parameter's estimate; None if the test has no scalar parameter."""
        return self.posterior_table.compute_estimate() if self.posterior_table else None

    @cached_property
    def posterior_table(self) -> PosteriorTable | None:
        """The tested parameter's tabulated posterior, from which `estimate` is computed."""
        return self._tabulate_posterior()

    def with_scale(self, scale: float) -> Self:
        """Repeat the test with another prior scale.

        Parameters
        ----------
        scale : float
            The new scale. For a contingency table, the concentration is 1 / scale².

        Returns
        -------
        HypothesisTest
            The same test of the same data.

        Raises
        ------
        InputError
            If `scale` is out of range.

        Examples
        --------
        >>> import marglik as ml
        >>> ml.ttest(t=2.3, n=40).with_scale(1).scale
        1.0
        """
        return self._repeat_with_scale(scale)

    @abstractmethod
    def _repeat_with_scale(self, scale: float) -> Self: ...

    @abstractmethod
    def _tabulate_posterior(self) -> PosteriorTable | None: ...


def build_results(
    provenance: Provenance, parameter: str, models: Mapping[str, tuple[float, float, str]]
) -> dict[str, Evidence]:
    """Build each model's `Evidence` from (log Z, its error, the prior on `parameter`)."""
    return {
        name: Evidence(
            log_z,
            error,
            method="quadrature" if error else "exact",
            provenance=replace(provenance, priors=((parameter, prior), *provenance.priors)),
        )
        for name, (log_z, error, prior) in models.items()
    }


def make_statistics_record(measure: str, n: float, *statistics: object) -> DataRecord:
    """Identify data by their ordered `statistics`, which are Python numbers, strings or lists."""
    digest = hashlib.sha256(repr(statistics).encode()).hexdigest()
    return DataRecord(digest[:8], measure, float(n))
