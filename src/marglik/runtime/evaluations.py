"""The record of evaluated points."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from marglik.numerics.arrays import Array, Indices, Mask


@dataclass(frozen=True, slots=True)
class Evaluations:
    """Points with their log prior and log-likelihood."""

    points: Array
    log_prior: Array
    log_likelihood: Array

    @property
    def log_density(self) -> Array:
        return self.log_prior + self.log_likelihood

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, rows: Indices | Mask | slice) -> Evaluations:
        return Evaluations(self.points[rows], self.log_prior[rows], self.log_likelihood[rows])

    @staticmethod
    def concatenate(parts: Sequence[Evaluations]) -> Evaluations:
        return Evaluations(
            np.concatenate([part.points for part in parts]),
            np.concatenate([part.log_prior for part in parts]),
            np.concatenate([part.log_likelihood for part in parts]),
        )
