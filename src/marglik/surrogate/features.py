"""Coordinates in which a log-likelihood is close to quadratic."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import linalg, special

from marglik.model.target import Target
from marglik.numerics.arrays import Array, as_array
from marglik.proposals.affine import Affine

Warp = Callable[[Array, float], Array]  # of one coordinate's values and their center
_MIN_RESIDUAL_REDUCTION = 0.8
_MAX_FEATURE = 1e4  # keeps the kernel matrices finite


def _shift(values: Array, center: float) -> Array:
    return values - center


def _invert_probit(values: Array, center: float) -> Array:
    # Measuring from the nearer bound keeps the differences precise.
    return as_array(special.ndtr(values if center < 0 else -values))


def _compute_log_position(values: Array, center: float) -> Array:
    return as_array(special.log_ndtr(values))


def _compute_log_complement(values: Array, center: float) -> Array:
    return as_array(special.log_ndtr(-values))


def _make_exponential_warp(rate: float) -> Warp:
    return lambda values, center: np.expm1(np.minimum(rate * (values - center), 20))


_INTERVAL_WARPS = (_invert_probit, _compute_log_position, _compute_log_complement)
_LINE_WARPS = (_shift, _make_exponential_warp(1.0), _make_exponential_warp(-0.6))


def count_quadratic_terms(ndim: int) -> int:
    return (ndim + 1) * (ndim + 2) // 2


@dataclass(frozen=True, slots=True)
class FeatureMap:
    """A monotonic warp of each coordinate, followed by whitening."""

    warps: tuple[Warp, ...]
    centers: Array
    frame: Affine

    @classmethod
    def from_reference(cls, warps: tuple[Warp, ...], reference: Array) -> FeatureMap:
        """Return the map that gives `reference`, shape (n, d), zero mean and unit covariance."""
        centers = np.median(reference, axis=0)
        warped = _apply_warps(warps, centers, reference)
        mean, sds = warped.mean(axis=0), warped.std(axis=0) + 1e-300
        standardized = (warped - mean) / sds
        correlation = standardized.T @ standardized / len(warped) + 1e-12 * np.eye(len(warps))
        return cls(warps, centers, Affine(mean, sds[:, None] * np.linalg.cholesky(correlation)))

    def transform(self, points: Array) -> Array:
        features = self.frame.whiten(_apply_warps(self.warps, self.centers, points))
        return np.clip(features, -_MAX_FEATURE, _MAX_FEATURE)


def _apply_warps(warps: tuple[Warp, ...], centers: Array, points: Array) -> Array:
    columns = zip(warps, points.T, centers, strict=True)
    return np.column_stack([warp(column, center) for warp, column, center in columns])


def _compute_quadratic_residual(features: Array, values: Array, weights: Array) -> float:
    """Return the weighted residual sum of squares of the best quadratic in `features`."""
    homogeneous = np.column_stack([features, np.ones(len(features))])
    rows, columns = np.triu_indices(homogeneous.shape[1])
    design = homogeneous[:, rows] * (homogeneous * weights[:, None])[:, columns]
    design /= np.linalg.norm(design, axis=0) + 1e-300
    factor = linalg.cho_factor(design.T @ design + 1e-10 * np.eye(len(rows)))
    residuals = values * weights - design @ linalg.cho_solve(factor, design.T @ (values * weights))
    return float(residuals @ residuals)


def select_feature_map(
    target: Target,
    reference: Array,
    points: Array,
    values: Array,
    weights: Array,
    warps: tuple[Warp, ...] | None,
) -> FeatureMap:
    """Choose each coordinate's warp in turn, by the fit of a quadratic to `values` at `points`.

    The search starts from `warps`. By default, bounded axes return to the parameter's own scale,
    where a posterior that meets a bound is smooth.
    """
    is_interval = np.isin(np.arange(target.ndim), target.interval_axes)
    warps = warps or tuple(_invert_probit if flag else _shift for flag in is_interval)
    best = FeatureMap.from_reference(warps, reference)
    if len(points) < 1.2 * count_quadratic_terms(target.ndim) + 4:
        return best
    residual = _compute_quadratic_residual(best.transform(points), values, weights)
    # An exponential is constant in one tail, where only a prior makes the density integrable.
    line_warps = _LINE_WARPS if target.has_prior else (_shift,)
    options = [_INTERVAL_WARPS if flag else line_warps for flag in is_interval]
    # A ridge on which a product is constant straightens only if every factor is logarithmic.
    changes: list[dict[int, Warp]] = [dict.fromkeys(target.interval_axes, _compute_log_position)]
    changes += [{axis: warp} for axis in range(target.ndim) for warp in options[axis]]
    for change in changes:
        trial_warps = tuple(change.get(axis, warp) for axis, warp in enumerate(best.warps))
        if trial_warps != best.warps:
            trial = FeatureMap.from_reference(trial_warps, reference)
            loss = _compute_quadratic_residual(trial.transform(points), values, weights)
            if loss < _MIN_RESIDUAL_REDUCTION * residual:
                best, residual = trial, loss
    return best
