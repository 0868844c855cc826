"""Approximations of the prior's marginal distributions, from its draws."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from marglik.numerics.arrays import HALF_LOG_2PI, Array, Indices, as_array

DRAW_COUNT = 2049
_DRAWS_PER_SEGMENT = 32
_TAIL_RANKS = (2, 8)


@dataclass(frozen=True, slots=True)
class PriorMarginals:
    """Each axis as a piecewise-linear function of a standard normal variable.

    The end segments are extrapolated, so the tails beyond the draws are covered too.
    """

    probits: Array  # (knot count,)
    knots: Array  # (d, knot count)

    @classmethod
    def from_draws(cls, draws: Array) -> PriorMarginals:
        count = len(draws)
        lower = np.append(_TAIL_RANKS, np.arange(0, count // 2, _DRAWS_PER_SEGMENT)[1:])
        ranks = np.unique([*lower, count // 2, *(count + 1 - lower)])
        knots = np.sort(draws, axis=0)[ranks - 1].T
        return cls(special.ndtri(ranks / (count + 1)), np.ascontiguousarray(knots))

    def compute_quantiles(self, axes: Indices, levels: Array) -> Array:
        """Return the quantile of each of `axes` at the corresponding element of `levels`."""
        probits = special.ndtri(levels)
        segments = np.searchsorted(self.probits[1:-1], probits)
        moves = (probits - self.probits[segments]) * self._compute_slopes(axes, segments)
        return as_array(self.knots[axes, segments] + moves)

    def make_grid(self, axis: int, size: int, rng: np.random.Generator) -> Array:
        """Return `size` increasing quantiles of one axis, at evenly spaced levels."""
        return self.compute_quantiles(np.full(size, axis), (np.arange(size) + rng.random()) / size)

    @np.errstate(all="ignore")
    def compute_log_density(self, axes: Indices, values: Array) -> Array:
        segments = (self.knots[axes, 1:-1] < values[:, None]).sum(axis=1)
        slopes = self._compute_slopes(axes, segments)
        probits = self.probits[segments] + (values - self.knots[axes, segments]) / slopes
        return as_array(-0.5 * probits**2 - HALF_LOG_2PI - np.log(slopes))

    def _compute_slopes(self, axes: Indices, segments: Indices) -> Array:
        widths = self.knots[axes, segments + 1] - self.knots[axes, segments]
        return as_array(widths / np.diff(self.probits)[segments])
