"""A problem with an exact answer, in the forms that marglik and its peers take."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special, stats

import marglik as ml
from marglik.numerics.arrays import Array

Sampler = Callable[[int, np.random.Generator], Array]


@dataclass(frozen=True)
class Problem:
    """`log_likelihood` and `transform` take (n, d); `sample` gives exact posterior draws."""

    log_likelihood: Callable[[Array], Array]
    prior: list[Any]
    transform: Callable[[Array], Array]
    log_z: float
    sample: Sampler

    @property
    def ndim(self) -> int:
        return len(self.prior)

    def model(self) -> ml.Model:
        return ml.Model(self.log_likelihood, self.prior, vectorized=True)


def box_prior(half_width: float, d: int) -> tuple[list[Any], Callable[[Array], Array]]:
    return [stats.uniform(-half_width, 2 * half_width)] * d, lambda u: half_width * (2 * u - 1)


def normal_prior(sd: float, d: int) -> tuple[list[Any], Callable[[Array], Array]]:
    return [stats.norm(0, sd)] * d, lambda u: sd * special.ndtri(u)


def log_normal(x: Array, sd: Array | float = 1.0) -> Array:
    """The log density of independent centred normals, summed over the last axis."""
    return np.sum(-0.5 * (x / sd) ** 2 - np.log(sd) - 0.5 * np.log(2 * np.pi), axis=-1)


def sample_rotation(d: int, rng: np.random.Generator) -> Array:
    return stats.ortho_group.rvs(d, random_state=rng) if d > 1 else np.eye(1)
