"""A proposal for a posterior concentrated on a thin, curved surface.

No fitted density follows a surface a hundred thousand times thinner than it is wide. So one axis
is drawn from its conditional Laplace approximation, found by Newton's method for each draw of
the other axes. That proposal's density is exact whether or not Newton's method converges.
"""

from dataclasses import dataclass, replace

import numpy as np

from marglik.numerics.arrays import Array
from marglik.numerics.derivatives import find_step_scales
from marglik.numerics.weights import compute_kish_ess, normalize_log_weights
from marglik.proposals.affine import Affine, fit_affine
from marglik.proposals.mixture import Mixture
from marglik.proposals.noise import compute_student_log_density
from marglik.proposals.student_mixture import (
    add_student_tails,
    fit_student_mixture,
    make_student_component,
)
from marglik.runtime.evaluations import Evaluations
from marglik.sampling.transformed_target import TransformedTarget

_MAX_RELATIVE_WIDTH = 0.005  # conditional over marginal
_MAX_ITERATIONS = 12
_CONDITIONAL_DOF = 8.0
_BATCH_SIZE = 2048
_ROUND_COUNT = 4
_TAIL_FRACTION = 0.3


@dataclass(frozen=True, slots=True)
class RidgeProposal:
    """A mixture for the other axes, and a conditional Student t for `axis`."""

    target: TransformedTarget
    axis: int
    start: float  # of Newton's method
    width: float  # a typical conditional sd
    max_log_likelihood: float
    marginal: Mixture

    @np.errstate(all="ignore")
    def locate_ridge(self, others: Array) -> tuple[Array, Array]:
        """Return the conditional mode and sd of `axis` for each row of `others`."""
        points = np.insert(others, self.axis, self.start, axis=1)
        widths, rows = np.full(len(points), self.width), np.arange(len(points))
        offsets = np.array([-1.0, 0.0, 1.0])[:, None, None] * np.eye(points.shape[1])[self.axis]
        max_step = self.target.scale[self.axis]
        for _ in range(_MAX_ITERATIONS):
            probes = points[rows] + offsets * widths[rows, None]
            values = self.target(probes.reshape(-1, points.shape[1])).log_likelihood
            down, middle, up = values.reshape(3, -1)
            gradient, curvature = (up - down) / 2, 2 * middle - up - down
            deficit = self.max_log_likelihood - middle
            # Far away, solving for the root of the deficit converges where the curvature misleads.
            is_near = (deficit < 10) & (curvature > 0)
            steps = np.where(is_near, gradient / curvature, 2 * deficit / gradient)
            points[rows, self.axis] += np.clip(
                np.nan_to_num(steps * widths[rows]), -max_step, max_step
            )
            widths[rows] = np.where(
                is_near, np.minimum(widths[rows] / np.sqrt(curvature), max_step), widths[rows]
            )
            rows = rows[np.isfinite(steps) & ~(is_near & (deficit < 3))]
            if not rows.size:
                break
        return points[:, self.axis], widths

    def compute_log_density(self, points: Array, ridge: tuple[Array, Array] | None = None) -> Array:
        others = np.delete(points, self.axis, axis=1)
        centers, widths = ridge or self.locate_ridge(others)
        noise = (points[:, self.axis] - centers) / widths
        conditional = compute_student_log_density(noise**2, 1, _CONDITIONAL_DOF) - np.log(widths)
        return conditional + add_student_tails(self.marginal, _TAIL_FRACTION).log_density(others)

    def draw(self, count: int, rng: np.random.Generator) -> tuple[Evaluations, Array]:
        """Return evaluated draws and their log importance weights."""
        others = add_student_tails(self.marginal, _TAIL_FRACTION).sample(count, rng)
        centers, widths = ridge = self.locate_ridge(others)
        values = centers + widths * rng.standard_t(_CONDITIONAL_DOF, count)
        draws = self.target(np.insert(others, self.axis, values, axis=1))
        return draws, draws.log_density - self.compute_log_density(draws.points, ridge)


def fit_ridge_proposal(
    target: TransformedTarget, particles: Evaluations, rng: np.random.Generator
) -> RidgeProposal | None:
    """Return a proposal if `particles` lie on a thin surface that crosses some axis only once."""
    spreads, evaluate = particles.points.std(axis=0), target.compute_log_density
    trial = particles[rng.permutation(len(particles))[:256]]
    steps = np.diag(1e-3 * spreads)
    relative_widths = 1e-3 * np.median(
        [
            find_step_scales(evaluate, trial.points[row], trial.log_density[row], steps, 0.5, 1e3)
            for row in range(5)
        ],
        axis=0,
    )
    for axis in np.argsort(relative_widths)[:3]:
        if target.ndim < 2 or relative_widths[axis] > _MAX_RELATIVE_WIDTH:
            break
        others = np.delete(particles.points, axis, axis=1)
        guess = Affine(others.mean(axis=0), np.diag(np.delete(spreads, axis)))
        normal = fit_affine(others, np.ones(len(others)), guess)
        proposal = RidgeProposal(
            target,
            int(axis),
            float(np.median(particles.points[:, axis])),
            float(relative_widths[axis] * spreads[axis]),
            float(particles.log_likelihood.max()),
            Mixture.from_masses([make_student_component(normal)]),
        )
        centers, widths = proposal.locate_ridge(np.delete(trial.points, axis, axis=1))
        if (np.abs(trial.points[:, axis] - centers) < 6 * widths).all():
            return _adapt_marginal(proposal, rng)
    return None


def _adapt_marginal(proposal: RidgeProposal, rng: np.random.Generator) -> RidgeProposal:
    for _ in range(_ROUND_COUNT):
        draws, log_weights = proposal.draw(_BATCH_SIZE, rng)
        weights = normalize_log_weights(log_weights)
        if not 20 < compute_kish_ess(weights) < 0.6 * _BATCH_SIZE:
            break
        others, weights = (
            np.delete(draws.points, proposal.axis, axis=1)[weights > 0],
            weights[weights > 0],
        )
        marginal = fit_student_mixture(
            proposal.marginal, others, weights, np.log(_BATCH_SIZE * weights), 6, 24, rng
        )
        proposal = replace(proposal, marginal=marginal)
    return proposal
