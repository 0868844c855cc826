"""Evaluated points with importance weights."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from marglik.numerics.arrays import Array, Indices, Mask
from marglik.numerics.weights import logsumexp, normalize_log_weights


@dataclass(frozen=True, eq=False)
class WeightedSample:
    """Points, the log density to fit (up to a constant), and the proposal's log density."""

    points: Array
    log_density: Array
    log_proposal: Array

    @classmethod
    def from_posterior(cls, points: Array, log_density: Array) -> WeightedSample:
        return cls(points, log_density, log_density)

    @cached_property
    def weights(self) -> Array:
        return normalize_log_weights(self.log_density - self.log_proposal)

    @cached_property
    def log_total_weight(self) -> float:
        return float(logsumexp(self.log_density - self.log_proposal))

    @cached_property
    def mean_log_density(self) -> float:
        has_weight = self.weights > 0
        return float(self.weights[has_weight] @ self.log_density[has_weight])

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, rows: Indices | Mask | slice) -> WeightedSample:
        return WeightedSample(self.points[rows], self.log_density[rows], self.log_proposal[rows])

    def truncate_weights(self, size: float) -> WeightedSample:
        """Truncate the largest weights (Ionides, 2008) to reach the effective sample `size`."""
        log_weights = self.log_density - self.log_proposal
        ranked = -np.sort(-log_weights[np.isfinite(log_weights)])
        # With the first k truncated to the k-th: the sums of the rest, and of their squares.
        k = np.arange(len(ranked))
        tail_sums = np.exp(np.logaddexp.accumulate(ranked[::-1])[::-1] - ranked)
        squares = np.exp(np.logaddexp.accumulate(2 * ranked[::-1])[::-1] - 2 * ranked)
        sufficient_ranks = np.flatnonzero(
            (k + tail_sums) ** 2 / (k + squares) >= min(size, len(ranked) / 2)
        )
        cap = ranked[sufficient_ranks[0] if sufficient_ranks.size else -1]
        log_proposal = np.maximum(self.log_proposal, self.log_density - cap)
        return WeightedSample(self.points, self.log_density, log_proposal)
