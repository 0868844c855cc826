"""A Metropolis kernel for a population: pCN, differential evolution, and moves along axes."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from marglik.numerics.arrays import Array, Indices, Mask
from marglik.proposals.mixture import Mixture
from marglik.runtime.evaluations import Evaluations
from marglik.sampling.pcn import Evaluate, apply_metropolis_rule, propose_pcn
from marglik.sampling.prior_marginals import DRAW_COUNT, PriorMarginals
from marglik.sampling.reparameterization import shift_periodic
from marglik.sampling.symmetry import Symmetry
from marglik.sampling.transformed_target import TransformedTarget

# The probabilities of pCN, differential evolution, a redraw from the prior, and an axis jump.
_SMOOTH_PROBABILITIES = (0.8, 0.1, 0.05, 0.05)
_RUGGED_PROBABILITIES = (0.4, 0.35, 0.2, 0.05)
_TARGET_ACCEPTANCE = 0.33


@dataclass(frozen=True, slots=True)
class PopulationKernel:
    """What the moves need to know about a target, and the adapted pCN step size."""

    marginals: PriorMarginals
    scale: Array
    periodic_axes: Indices
    component_axes: Mask  # (component count, d): axes that are redrawn together
    is_rugged: bool
    step_size: float = 0.7

    @classmethod
    def from_target(
        cls,
        target: TransformedTarget,
        symmetry: Symmetry | None,
        rng: np.random.Generator,
        *,
        is_rugged: bool,
    ) -> PopulationKernel:
        transform = target.reparameterization
        non_probit_axes = np.append(transform.linear_axes, transform.asinh.axes)
        periodic_axes = np.setdiff1d(target.evaluator.target.periodic_axes, non_probit_axes)
        components = (
            symmetry.find_component_axes() if symmetry else np.empty((0, target.ndim), bool)
        )
        marginals = PriorMarginals.from_draws(target.sample_prior(DRAW_COUNT, rng))
        return cls(marginals, target.scale, periodic_axes.astype(np.intp), components, is_rugged)

    def _propose_differences(
        self, points: Array, population: Array, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        """Differential evolution on random subspaces (Vrugt et al., 2009)."""
        count, ndim = points.shape
        is_moved = rng.random((count, ndim)) < rng.choice([1 / ndim, 0.35, 1, 1], (count, 1))
        is_moved[np.arange(count), rng.integers(ndim, size=count)] = True
        factors = 1.7 / np.sqrt(2 * is_moved.sum(axis=1))
        factors *= 10 ** np.minimum(rng.uniform(-1.5, 1, count), 0)
        # A whole difference jumps between modes.
        factors = np.where(rng.random(count) < 0.1, 1, factors)[:, None] * is_moved
        first, second = population[rng.integers(len(population), size=(2, count))]
        proposed, axes = points + factors * (first - second), self.periodic_axes
        differences = (special.ndtr(first[:, axes]) - special.ndtr(second[:, axes]) + 0.5) % 1 - 0.5
        proposed[:, axes] = shift_periodic(points[:, axes], factors[:, axes] * differences)
        return proposed, (proposed[:, axes] ** 2 - points[:, axes] ** 2).sum(axis=1) / 2

    def _propose_redraws(self, points: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        """Redraw one axis, or one whole component, from the prior's marginals."""
        count, ndim = points.shape
        is_redrawn = np.arange(ndim) == rng.integers(ndim, size=(count, 1))
        if len(self.component_axes):
            components = self.component_axes[rng.integers(len(self.component_axes), size=count)]
            is_redrawn = np.where(rng.random((count, 1)) < 0.6, components, is_redrawn)
        (rows, axes), proposed = np.nonzero(is_redrawn), points.copy()
        proposed[rows, axes] = self.marginals.compute_quantiles(axes, rng.random(len(axes)))
        before, after = (
            self.marginals.compute_log_density(axes, p[rows, axes]) for p in (points, proposed)
        )
        return proposed, np.bincount(rows, before - after, count)

    def _propose_axis_jumps(self, points: Array, rng: np.random.Generator) -> Array:
        """Jump along one axis, on any scale from the prior's down to a thousandth of it."""
        count, ndim = points.shape
        is_moved = np.arange(ndim) == rng.integers(ndim, size=(count, 1))
        lengths = rng.standard_normal((count, 1)) * 10 ** rng.uniform(-3, 0, (count, 1))
        return np.asarray(points + is_moved * lengths * self.scale)

    @np.errstate(all="ignore")
    def move(
        self,
        evaluate: Evaluate,
        particles: Evaluations,
        reference: Mixture,
        rng: np.random.Generator,
        inverse_temperature: float = 1.0,
    ) -> tuple[Evaluations, PopulationKernel, float]:
        """Move each particle once.

        Returns the particles, the kernel with an adapted step size, and the approximate decrease
        of the particles' autocorrelation.
        """
        probabilities = _RUGGED_PROBABILITIES if self.is_rugged else _SMOOTH_PROBABILITIES
        count, current = len(particles), particles.points
        boundaries = (np.cumsum(probabilities)[:-1] * count).astype(np.intp)
        pcn, differences, redraws, jumps = np.split(rng.permutation(count), boundaries)
        points, log_hastings = np.empty_like(current), np.zeros(count)
        points[pcn], log_hastings[pcn], sizes = propose_pcn(
            reference, current[pcn], self.step_size, rng
        )
        points[differences], log_hastings[differences] = self._propose_differences(
            current[differences], current, rng
        )
        points[redraws], log_hastings[redraws] = self._propose_redraws(current[redraws], rng)
        points[jumps] = self._propose_axis_jumps(current[jumps], rng)
        particles, is_accepted = apply_metropolis_rule(
            particles, evaluate(points), log_hastings, inverse_temperature, rng
        )
        step_size = self.step_size * np.exp(2 * (is_accepted[pcn].mean() - _TARGET_ACCEPTANCE))
        decorrelation = float(is_accepted[pcn] @ (1 - np.sqrt(1 - sizes**2))) / count
        return particles, replace(self, step_size=float(np.clip(step_size, 1e-4, 2))), decorrelation
