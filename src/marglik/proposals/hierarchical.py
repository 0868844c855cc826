"""A transport for large hierarchies: axes are independent normals given a few hyperparameters.

Each axis needs only a few coefficients, so 1,000 axes can be fitted from 1,000 draws.
"""

from dataclasses import dataclass

import numpy as np

from marglik.numerics.arrays import Array, Indices, as_array
from marglik.proposals.affine import NORMAL_DOF, Affine, fit_affine

MAX_HYPER_AXES = 12
# Hyperparameter noise is clipped to this magnitude, so that heavy tails do not compound.
MAX_HYPER_NOISE = 5.0


@dataclass(frozen=True, eq=False)
class HierarchicalMap:
    """Each other axis has a location quadratic in `hyper_axes`, and a log scale linear in them."""

    frame: Affine  # diagonal
    hyper_axes: Indices
    hyper_frame: Affine
    locations: Array
    log_scales: Array
    dof: float = NORMAL_DOF

    def _compute_location_and_log_scale(self, hyper_noise: Array) -> tuple[Array, Array]:
        features = _build_quadratic_features(hyper_noise)
        return features @ self.locations, features[:, : len(self.log_scales)] @ self.log_scales

    def to_noise(self, points: Array) -> tuple[Array, Array]:
        whitened = (points - self.frame.center) / np.diag(self.frame.factor)
        hyper_noise = self.hyper_frame.whiten(whitened[:, self.hyper_axes])
        location, log_scale = self._compute_location_and_log_scale(hyper_noise)
        noise = (whitened - location) * np.exp(-log_scale)
        noise[:, self.hyper_axes] = hyper_noise
        return noise, -log_scale.sum(
            axis=1
        ) - self.hyper_frame.log_determinant - self.frame.log_determinant

    def from_noise(self, noise: Array) -> Array:
        location, log_scale = self._compute_location_and_log_scale(noise[:, self.hyper_axes])
        whitened = location + noise * np.exp(log_scale)
        whitened[:, self.hyper_axes] = self.hyper_frame.from_noise(noise[:, self.hyper_axes])
        return as_array(self.frame.center + whitened * np.diag(self.frame.factor))


def fit_hierarchical_maps(points: Array, weights: Array) -> list[HierarchicalMap]:
    """Return a list of one map, or an empty list if no hyperparameter axis is detected."""
    center = weights @ points
    sds = np.sqrt(weights @ (points - center) ** 2)
    if not sds.all():
        return []
    whitened = (points - center) / sds
    hyper_axes = _find_hyper_axes(whitened, weights)
    if not len(hyper_axes):
        return []
    identity = Affine(np.zeros(len(hyper_axes)), np.eye(len(hyper_axes)))
    hyper_frame = fit_affine(whitened[:, hyper_axes], weights, identity)
    features = _build_quadratic_features(hyper_frame.whiten(whitened[:, hyper_axes]))
    linear = features[:, : len(hyper_axes) + 1]
    locations = _fit_shrinkage_regression(features, whitened, weights)
    squares = np.square(whitened - features @ locations) + 1e-12
    log_scales = np.zeros((linear.shape[1], points.shape[1]))
    log_scales[0] = np.log(weights @ squares) / 2
    for _ in range(4):
        # Fisher scoring, with each draw's influence bounded.
        fitted = linear @ log_scales
        working = fitted + np.minimum(squares * np.exp(-2 * fitted) - 1, 30) / 2
        log_scales = _fit_shrinkage_regression(linear, working, weights)
    log_scales[:, hyper_axes] = 0
    return [
        HierarchicalMap(
            Affine(center, np.diag(sds)), hyper_axes, hyper_frame, locations, log_scales
        )
    ]


def _find_hyper_axes(whitened: Array, weights: Array) -> Indices:
    """Greedily select the axes that best predict the other axes' locations and scales."""
    noise = weights @ weights
    residuals, hyper_axes = whitened.copy(), list[int]()
    for _ in range(min(MAX_HYPER_AXES, len(whitened) // 30)):
        standard = residuals / np.sqrt(weights @ residuals**2 + 1e-12)
        sizes = np.abs(standard) - weights @ np.abs(standard)
        weighted = (weights[:, None] * standard).T
        explained = np.square(weighted @ standard) + np.square(weighted @ sizes / 0.6)
        np.fill_diagonal(explained, 0)
        gains = np.sum(explained, axis=1)
        gains[hyper_axes] = 0
        # Autocorrelation raises every axis's total alike, so the median estimates the null gain.
        null_gain = max(np.median(gains), 2 * noise * len(gains))
        best = int(np.argmax(gains))
        if gains[best] < null_gain * (1 + 5 / np.sqrt(len(gains))):
            break
        hyper_axes.append(best)
        residuals -= np.outer(standard[:, best], (weights * standard[:, best]) @ residuals)
    return np.array(hyper_axes, dtype=np.intp)


def _build_quadratic_features(hyper_noise: Array) -> Array:
    clipped = np.clip(hyper_noise, -MAX_HYPER_NOISE, MAX_HYPER_NOISE)
    first, second = np.triu_indices(min(clipped.shape[1], 4))
    products = clipped[:, first] * clipped[:, second] - (first == second)
    return np.hstack([np.ones((len(clipped), 1)), clipped, products])


def _fit_shrinkage_regression(features: Array, responses: Array, weights: Array) -> Array:
    """Least squares, with each term's coefficients shrunk toward their median over the responses.

    Units of one hierarchy have similar coefficients, so most of their variation is sampling noise.
    """
    inverse = np.linalg.pinv((features.T * weights) @ features, hermitian=True)
    fitted = inverse @ (features.T * weights) @ responses
    residual = weights @ np.square(responses - features @ fitted)
    noise = np.outer(np.diag(inverse), residual) * (weights @ weights)
    medians = np.median(fitted, axis=1, keepdims=True)
    squares = np.square(fitted - medians)
    # An outlying coefficient is not shrunk, and its contribution to the variance is bounded.
    is_outlier = squares > 16 * noise
    signal = np.maximum(
        np.where(is_outlier, 16 * noise, squares - noise).mean(axis=1, keepdims=True), 0
    )
    shrinkage_factors = np.where(is_outlier, 1.0, signal / (signal + noise + 1e-300))
    return as_array(medians + shrinkage_factors * (fitted - medians))
