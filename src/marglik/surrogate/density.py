"""The surrogate density: the exact prior times a regression model of the likelihood."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import special

from marglik.numerics.arrays import Array, Indices, as_array
from marglik.proposals.noise import compute_squared_norms
from marglik.surrogate.features import FeatureMap, count_quadratic_terms, select_feature_map
from marglik.surrogate.gaussian_process import (
    INITIAL_HYPERPARAMETERS,
    KernelExpansion,
    Regression,
    fit_classifier,
    fit_regression,
)
from marglik.surrogate.history import EvaluationHistory

MAX_TRAINING_POINTS = 600
_CHUNK_SIZE = 256  # rows whose kernel matrix fits in the processor's cache
_MIN_SUPPORT_PROBABILITY = 0.01


def _compute_known_term(history: EvaluationHistory, points: Array, log_prior: Array) -> Array:
    """Return the part of the log density that needs no regression."""
    target = history.evaluator.target
    if target.has_prior:
        return log_prior
    # A reference density is no factor of the posterior, but a bounded axis's Jacobian is.
    log_jacobian = -0.5 * compute_squared_norms(points[:, list(target.interval_axes)])
    return np.where(log_prior > -np.inf, log_jacobian, -np.inf)


@dataclass(frozen=True, slots=True)
class SurrogateDensity:
    """An approximation to the unnormalized posterior that costs no likelihood evaluation."""

    history: EvaluationHistory
    feature_map: FeatureMap
    regression: Regression
    offset: float
    max_log_density: float
    # The log odds that the likelihood is not negligible, where the regression misses a cutoff.
    support: KernelExpansion | None = None

    @np.errstate(all="ignore")
    def predict(self, points: Array) -> tuple[Array, Array]:
        """Return a conservative and an optimistic log density at `points`, shape (n, d).

        The first is the prediction, lowered where that is an extrapolation. The second is an upper
        confidence bound within a larger trust region, which guides exploration.
        """
        features = self.feature_map.transform(points)
        chunks = np.array_split(features, len(points) // _CHUNK_SIZE + 1)
        mean, sd = np.concatenate([self.regression.predict(chunk) for chunk in chunks], axis=1)
        mean += self.offset - 0.5 * compute_squared_norms(features)
        mean += _compute_known_term(self.history, points, self.history.compute_log_prior(points))
        conservative = np.minimum(mean, self.max_log_density) - 2 * np.maximum(sd - 1, 0)
        optimistic = np.minimum(mean + np.minimum(sd, 3), self.max_log_density)
        optimistic -= np.maximum(sd - 3, 0)
        bounds = np.stack([conservative, optimistic])
        if self.support is not None:
            log_odds = np.concatenate([self.support.predict(chunk) for chunk in chunks])
            bounds += np.log(np.maximum(special.expit(log_odds), _MIN_SUPPORT_PROBABILITY))
        conservative, optimistic = np.where(np.isfinite(bounds), bounds, -np.inf)
        return conservative, optimistic


def _select_distinct_rows(points: Array, rows: Indices, reference: Array) -> Indices:
    """Keep one of each group of `rows` that are as close as finite differences are."""
    factor = np.linalg.qr(reference - reference.mean(axis=0), mode="r") / np.sqrt(len(reference))
    cells = np.round(np.linalg.solve(factor.T, points[rows].T).T / 0.1)
    return rows[np.sort(np.unique(cells, axis=0, return_index=True)[1])]


def fit_surrogate(
    history: EvaluationHistory, reference: Array, previous: SurrogateDensity | None
) -> SurrogateDensity:
    """Fit the evaluations near the mode. `reference`, shape (n, d), roughly covers the posterior.

    The searches for warps and hyperparameters start from those of `previous`.
    """
    target, evaluations = history.evaluator.target, history.evaluations
    d, max_log_density = target.ndim, float(evaluations.log_density.max())
    deficits, max_deficit = max_log_density - evaluations.log_density, 20.0 + 3 * d
    rows = np.argsort(deficits, kind="stable")[: np.isfinite(deficits).sum()]
    if not target.noisy:
        rows = _select_distinct_rows(evaluations.points, rows, reference)
    rows = rows[: max((deficits[rows] < max_deficit).sum(), count_quadratic_terms(d) + d)]
    # Even spacing in rank keeps the tails represented.
    rows = rows[np.linspace(0, len(rows) - 1, min(len(rows), MAX_TRAINING_POINTS)).astype(np.intp)]
    training = evaluations[rows]
    values = training.log_density - _compute_known_term(
        history, training.points, training.log_prior
    )
    offset = float(values[0])
    # Low points need less accuracy, and may not distort the fit near the mode.
    noise_shape = np.minimum(deficits[rows] / (4 + d), 1e6) ** 4
    feature_map = select_feature_map(
        target,
        reference,
        training.points,
        values - offset,
        (1 + 10 * noise_shape) ** -0.5,
        previous.feature_map.warps if previous else None,
    )
    features = feature_map.transform(training.points)
    regression = fit_regression(
        features,
        values - offset + 0.5 * compute_squared_norms(features),
        noise_shape,
        previous.regression.hyperparameters if previous else as_array(INITIAL_HYPERPARAMETERS),
    )
    surrogate = SurrogateDensity(
        history, feature_map, regression, offset, max_log_density + 2 + d / 2
    )
    negligible = evaluations.points[deficits > max(max_deficit, deficits[rows[-1]])]
    negligible = negligible[-MAX_TRAINING_POINTS:]
    if len(negligible):
        predicted = surrogate.predict(negligible)[1]
        if len(missed := negligible[predicted > max_log_density - max_deficit / 2]):
            features = np.vstack([features, feature_map.transform(missed)])
            support = fit_classifier(features, np.arange(len(features)) < len(rows))
            return replace(surrogate, support=support)
    return surrogate
