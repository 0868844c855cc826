"""A likelihood as a function of its free parameters, in unconstrained coordinates."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from marglik.families.likelihood import compute_log_likelihood
from marglik.families.summaries.summary import Summary
from marglik.fitting.subsampling import bin_observations, thin_observations
from marglik.model.transforms import BoundsTransform
from marglik.numerics.arrays import Array, as_array

SUBSAMPLE_ROWS = 2000


class Objective:
    """The log-likelihood divided by `size`, the number of informative observations.

    Its curvature is therefore of order one under any censoring. Points are unconstrained.
    """

    def __init__(self, summary: Summary, fixed: Mapping[str, float]) -> None:
        self.summary, self.family, self.fixed = summary, summary.family, dict(fixed)
        parameters = self.family.parameters
        self.free = [i for i, name in enumerate(parameters) if name not in fixed]
        self.names = [name for name in parameters if name not in fixed]
        self._template = np.array([fixed.get(name, np.nan) for name in parameters])
        self.bounds = BoundsTransform(
            *np.reshape([parameters[name] for name in self.names], (-1, 2)).T
        )
        self.bounded = ~self.bounds.is_unbounded
        self.is_cheap = summary.sample is None or len(summary.sample) <= 2 * SUBSAMPLE_ROWS
        self.size = summary.n
        if summary.sample is not None and summary.censored:
            # The most frequent censoring type or bin adds little information per row.
            type_counts, (_, _, counts) = summary.sample.censoring_counts, summary.sample.intervals
            self.size = max(
                summary.n - max(type_counts["left"], type_counts["right"], counts.max()), 1.0
            )

    def __call__(self, points: Array) -> Array:
        return compute_log_likelihood(self.summary, self.to_parameters(points)) / self.size

    def evaluate_point(self, point: Array) -> float:
        return float(self(point[None])[0])

    def to_parameters(self, points: Array) -> Array:
        """All the parameters, the fixed ones included."""
        theta = np.empty((*points.shape[:-1], len(self._template)))
        theta[...] = self._template
        theta[..., self.free] = self.bounds.constrain(points)
        return theta

    def from_parameters(self, theta: ArrayLike) -> Array:
        return self.bounds.unconstrain(as_array(theta)[..., self.free])

    def compute_jacobian_diagonal(self, point: Array) -> Array:
        """d parameter / d coordinate, for each free parameter."""
        values = self.bounds.constrain(point)
        size = np.where(
            self.bounds.is_interval, np.exp(self.bounds.log_jacobian(point, values)), 1.0
        )
        end = np.where(np.isfinite(self.bounds.low), self.bounds.low, self.bounds.high)
        return np.where(self.bounded & ~self.bounds.is_interval, values - end, size)

    def get_perturbation(self, value: float) -> float:
        """A finite-difference step for a parameter, well above its rounding error."""
        return 1e-7 * (abs(value) or self.summary.maximum - self.summary.minimum)

    def compute_support_sensitivity(self, theta: Array) -> Array:
        """For each free parameter, the sign of its effect on each end of the support."""
        ends, effects = as_array(self.family.get_support(*theta)), []
        for index in self.free:
            perturbed = theta.copy()
            perturbed[index] += self.get_perturbation(theta[index])
            shifted = as_array(self.family.get_support(*perturbed))
            effects.append((shifted > ends) * 1.0 - (shifted < ends))
        return np.reshape(effects, (-1, 2))

    def fix_parameters(self, fixed: Mapping[str, float]) -> Objective:
        return Objective(self.summary, {**self.fixed, **fixed})

    def bin_data(self, size: int) -> Objective:
        """The objective on about `size` bins, a closer approximation than `thin_data`."""
        sample = self.summary.sample
        if sample is None or len(sample) <= 4 * size or self.family.discrete:
            return self
        return Objective(replace(self.summary, sample=bin_observations(sample, size)), self.fixed)

    def thin_data(self, size: int = SUBSAMPLE_ROWS) -> Objective:
        """The objective on a weighted subsample of about `size` rows."""
        sample = self.summary.sample
        if sample is None or len(sample) <= 2 * size:
            return self
        return Objective(replace(self.summary, sample=thin_observations(sample, size)), self.fixed)
