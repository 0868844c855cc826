"""Alternate between fitting the surrogate and evaluating the model where the surrogate has mass."""

import numpy as np

from marglik.numerics.arrays import Array
from marglik.numerics.weights import compute_kish_ess
from marglik.proposals.mixture import Mixture
from marglik.surrogate.density import SurrogateDensity, fit_surrogate
from marglik.surrogate.features import count_quadratic_terms
from marglik.surrogate.history import EvaluationHistory
from marglik.surrogate.two_phase import (
    Pool,
    TwoPhaseSample,
    draw_pool,
    evaluate_subsample,
    refit_mixture,
)

_ADAPTATION_POOL_SIZE = 1500
_MAX_ADAPTATION_STEPS = 4
_MIN_FRONTIER_SD = 0.3
_MAX_FRONTIER_CANDIDATES = 300


class Refinement:
    """A surrogate and a proposal for it, which improve as `history` grows."""

    def __init__(
        self, history: EvaluationHistory, mixture: Mixture, rng: np.random.Generator
    ) -> None:
        self.history, self.mixture, self._rng = history, mixture, rng
        self.pilot_count = 0
        self.log_mass_change = np.inf  # of the surrogate, in the last round
        self._reference: Array = mixture.sample(500, rng)
        self._fill_initial_design()
        self.surrogate: SurrogateDensity = fit_surrogate(history, self._reference, None)
        self.pool = self._adapt_mixture()

    def _fill_initial_design(self) -> None:
        """Evaluate draws from the mixture until the bulk has enough points to fit a quadratic."""
        d, log_density = self.mixture.ndim, self.history.evaluations.log_density
        n_required = count_quadratic_terms(d) + d + 4
        deficits = log_density.max() - log_density
        # The optimizer's points are clustered, so several count as one.
        n_known = int(((deficits > 0.5) & (deficits < d + 3)).sum()) // 3
        size = min(n_required - n_known, self.history.evaluator.remaining_evaluations // 3)
        if size > 0:
            self.history.evaluate(self._reference[:size])

    def _adapt_mixture(self) -> Pool:
        """Fit the mixture to the surrogate, and return the last pool."""
        for step in range(_MAX_ADAPTATION_STEPS):
            pool = self.draw_pool(_ADAPTATION_POOL_SIZE)
            self.mixture, self._reference = refit_mixture(self.mixture, pool, self._rng)
            if step and compute_kish_ess(pool.tempered.weights) > 0.3 * _ADAPTATION_POOL_SIZE:
                break
        return pool

    def draw_pool(self, size: int) -> Pool:
        """Return a new importance sample of the surrogate."""
        return draw_pool(self.surrogate, self.mixture, size, self._rng)

    def refit(self) -> None:
        """Update the surrogate and the mixture with the evaluations made since the last fit."""
        self.surrogate = fit_surrogate(self.history, self._reference, self.surrogate)
        self.pool = self._adapt_mixture()

    def _select_frontier_points(self, pool: Pool, max_count: int) -> Array:
        """Choose uncertain points of possibly high density, each given the earlier choices."""
        sample = pool.optimistic
        rows = np.flatnonzero(
            (sample.log_density > pool.conservative.log_density + _MIN_FRONTIER_SD)
            & (
                sample.log_density
                > pool.conservative.mean_log_density - 5 - np.sqrt(self.mixture.ndim)
            )
        )
        rows = rows[
            np.argsort(-pool.tempered.weights[rows], kind="stable")[:_MAX_FRONTIER_CANDIDATES]
        ]
        if not rows.size:
            return sample.points[rows]
        features = self.surrogate.feature_map.transform(sample.points[rows])
        covariance = self.surrogate.regression.predict_covariance(features)
        importance, chosen = np.exp((sample.log_density[rows] - sample.log_density.max()) / 2), []
        for _ in range(max_count):
            variances = covariance.diagonal()
            scores = importance * np.where(variances > _MIN_FRONTIER_SD**2, variances, 0)
            if not scores.max() > 0:
                break
            chosen.append(index := int(scores.argmax()))
            covariance = covariance - np.outer(
                covariance[index], covariance[index] / variances[index]
            )
        return sample.points[rows[chosen]]

    def run_round(self, size: int) -> TwoPhaseSample:
        """Evaluate `size` points and refit. Return their random part, which tests the old fit."""
        frontier = self._select_frontier_points(self.pool, size // 2)
        if len(frontier):
            self.history.evaluate(frontier)
        pilot = evaluate_subsample(self.surrogate, self.pool, size - len(frontier), self._rng)
        self.pilot_count += len(pilot.log_weights)
        log_mass = self.pool.conservative.log_total_weight
        self.refit()
        self.log_mass_change = self.pool.conservative.log_total_weight - log_mass
        return pilot
