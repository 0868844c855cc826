"""Every evaluation of a run, kept as training data for the surrogate."""

from dataclasses import replace

import numpy as np
from scipy import special

from marglik.numerics.arrays import Array, as_array
from marglik.runtime.evaluations import Evaluations
from marglik.runtime.evaluator import Evaluator
from marglik.sampling.reparameterization import Reparameterization
from marglik.sampling.transformed_target import TransformedTarget

# The prior's floor is lowered when the best point's log prior comes this close to it.
_LOG_PRIOR_MARGIN = 80.0


class EvaluationHistory:
    """Evaluates a target, and records the results in the coordinates of `target`."""

    def __init__(self, evaluator: Evaluator, rng: np.random.Generator) -> None:
        self.evaluator = evaluator
        self.target = TransformedTarget.from_prior(evaluator, rng)
        self.evaluations = Evaluations(np.empty((0, self.target.ndim)), np.empty(0), np.empty(0))

    def evaluate(self, points: Array) -> Array:
        """Return the log density at `points`, shape (n, d), and record it."""
        return self.record(self.target(points))

    def record(self, evaluations: Evaluations) -> Array:
        """Add `evaluations` to the history, and return their log density."""
        self.evaluations = Evaluations.concatenate([self.evaluations, evaluations])
        if len(evaluations):
            best = self.get_best()
            if best.log_prior[0] < self.target.min_log_prior + _LOG_PRIOR_MARGIN:
                self.target = self.target.extend_to(best.points)
        return evaluations.log_density

    def get_best(self) -> Evaluations:
        """Return the row with the highest log density."""
        return self.evaluations[self.evaluations.log_density.argmax(keepdims=True)]

    def compute_log_prior(self, points: Array) -> Array:
        """Return the log prior, which costs no evaluation of the likelihood."""
        inner, log_derivatives = self.target.reparameterization.to_target(points)
        log_prior = self.evaluator.target.log_prior(inner) + log_derivatives.sum(axis=1)
        return as_array(np.nan_to_num(log_prior, nan=-np.inf, neginf=-np.inf))

    def center_periodic_axes(self, points: Array) -> Array:
        """Move each periodic axis's cut opposite `points`, and return their new coordinates."""
        axes = np.array(self.evaluator.target.periodic_axes, dtype=np.intp)
        if not axes.size:
            return points
        inner = self.target.to_target(points)
        phases = np.exp(2j * np.pi * (special.ndtr(inner[:, axes]) - 0.5))
        shifts = np.angle(phases.mean(axis=0)) / (2 * np.pi)
        exported = self.target.export_evaluations(self.evaluations)
        reparameterization = Reparameterization(shifted_axes=axes, shifts=shifts)
        self.target = replace(self.target, reparameterization=reparameterization)
        self.evaluations = self.target.import_evaluations(exported)
        return reparameterization.from_target(inner)
