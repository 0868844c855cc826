"""A proposal: a mixture of transports of one kind of noise."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from marglik.numerics.arrays import Array, Indices
from marglik.numerics.weights import logsumexp
from marglik.proposals.affine import Affine, AffineStack, Transport
from marglik.proposals.noise import WIDE_DOF, DefensiveNoise, Noise

# With at least this many normal components, matrix products replace the loop over them.
_MIN_STACK_SIZE = 5


@dataclass(frozen=True, eq=False)
class Mixture:
    """A normalised density on Rᵈ that can be sampled."""

    components: tuple[Transport, ...]
    weights: Array
    noise: Noise = field(default_factory=DefensiveNoise)

    @classmethod
    def from_masses(
        cls, components: Sequence[Transport], masses: Sequence[float] | Array = (1.0,)
    ) -> Mixture:
        # No weight reaches zero, so a known mode is never lost.
        weights = np.maximum(np.divide(masses, np.sum(masses)), 1e-12)
        return cls(tuple(components), weights / weights.sum())

    @property
    def ndim(self) -> int:
        return len(self.components[0].frame.center)

    @cached_property
    def dofs(self) -> Array:
        return np.array([component.dof for component in self.components])

    @cached_property
    def _stack(self) -> AffineStack | None:
        normals = [component for component in self.components if isinstance(component, Affine)]
        if not len(normals) == len(self.components) >= max(_MIN_STACK_SIZE, self.ndim // 3):
            return None
        stack = AffineStack.from_components(normals)
        return stack if stack.is_well_conditioned else None

    def to_noise(self, points: Array, labels: Indices) -> Array:
        """Map each point to the noise of the component given by its label."""
        if self._stack is not None:
            return self._stack.to_noise(points, labels)
        noise = np.empty_like(points)
        for label in np.unique(labels):
            noise[labels == label] = self.components[label].to_noise(points[labels == label])[0]
        return noise

    def from_noise(self, noise: Array, labels: Indices) -> Array:
        """Invert `to_noise`."""
        if self._stack is not None:
            return self._stack.from_noise(noise, labels)
        points = np.empty_like(noise)
        for label in np.unique(labels):
            points[labels == label] = self.components[label].from_noise(noise[labels == label])
        return points

    def add_defensive_noise(self, fraction: float) -> Mixture:
        """Move `fraction` of the draws to the tails, and half as many evenly to the components."""
        weights = (1 - fraction / 2) * self.weights + fraction / 2 / len(self.components)
        return replace(self, weights=weights, noise=DefensiveNoise(fraction))

    def add_defensive_components(self, fraction: float) -> Mixture:
        """Add defensive noise, and a broad Student t around each transport map.

        A map's own tails follow its curve, which beyond the last draw is an extrapolation.
        """
        defensive = self.add_defensive_noise(fraction)
        map_indices = [
            k for k, component in enumerate(self.components) if not isinstance(component, Affine)
        ]
        frames = [self.components[k].frame for k in map_indices]
        components = [
            *self.components,
            *(Affine(f.center, 1.2 * f.factor, WIDE_DOF) for f in frames),
        ]
        weights = np.append(defensive.weights, 0.25 * fraction * defensive.weights[map_indices])
        return Mixture(tuple(components), weights / weights.sum(), defensive.noise)

    @np.errstate(all="ignore")
    def sample(self, n: int, rng: np.random.Generator) -> Array:
        """Independent draws. One beyond the range of floating point is not finite."""
        labels = rng.choice(len(self.components), n, p=self.weights)
        return self.from_noise(self.noise.sample(self.dofs[labels], self.ndim, rng), labels)

    @np.errstate(all="ignore")
    def compute_component_log_densities(self, points: Array) -> Array:
        """Return log(weight × density) of each component, shape (k, n)."""
        if self._stack is not None and self.noise.is_spherical:
            # Single precision is three times as fast, and errs by under 1e-5 in a log density.
            squared_radii = self._stack.compute_squared_radii(points)
            terms = self.noise.compute_radial_log_density(
                squared_radii, self.ndim, self.dofs[:, None]
            )
            terms += (np.log(self.weights) - self._stack.log_volumes)[:, None].astype(terms.dtype)
            return np.fmax(terms, -np.inf, out=terms)
        terms = np.empty((len(self.components), len(points)))
        for row, component in zip(terms, self.components, strict=True):
            noise, log_jacobian = component.to_noise(points)
            row[:] = self.noise.log_density(noise, component.dof) + log_jacobian
        return np.where(np.isfinite(terms), terms + np.log(self.weights)[:, None], -np.inf)

    def log_density(self, points: Array) -> Array:
        chunks = np.array_split(points, len(points) * len(self.components) // 2**17 + 1)
        return np.concatenate(
            [logsumexp(self.compute_component_log_densities(chunk)) for chunk in chunks],
            dtype=float,
        )

    def compute_responsibilities(self, points: Array) -> Array:
        """Return the probability that each component drew each point, shape (k, n)."""
        terms = np.maximum(self.compute_component_log_densities(points), -1e15)
        densities = np.exp(np.maximum(terms - terms.max(axis=0), -70 if self._stack else -np.inf))
        return np.asarray(densities / densities.sum(axis=0))
