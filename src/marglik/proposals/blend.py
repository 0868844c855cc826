"""The proposal of the default method: a weighted sum of densities."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from marglik.numerics.arrays import Array
from marglik.numerics.weights import logsumexp


class Density(Protocol):
    """A normalized density that can be sampled."""

    def sample(self, count: int, rng: np.random.Generator, /) -> Array: ...

    def log_density(self, points: Array, /) -> Array: ...


@dataclass(frozen=True, slots=True, eq=False)
class Blend:
    """A normalized density whose `terms` may be of different kinds."""

    terms: tuple[Density, ...]
    weights: tuple[float, ...] = (1.0,)

    def sample(self, count: int, rng: np.random.Generator) -> Array:
        """Return independent draws, in random order."""
        if len(self.terms) == 1:
            return self.terms[0].sample(count, rng)
        counts = rng.multinomial(count, self.weights)
        draws = [term.sample(n, rng) for term, n in zip(self.terms, counts, strict=True)]
        return rng.permutation(np.vstack(draws))

    def compute_log_density(self, points: Array) -> Array:
        values = np.array([term.log_density(points) for term in self.terms])
        return logsumexp(values + np.log(self.weights)[:, None])
