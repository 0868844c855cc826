"""Normal densities fitted to the moments, log densities or gradients of draws.

Where the posterior is normal these fits are exact, while sample moments have sampling error.
"""

import numpy as np
from scipy import linalg

from marglik.numerics.arrays import Array
from marglik.proposals.affine import Affine, fit_affine

# A full quadratic has d²/2 terms, and fitting them takes time as the square of that.
MAX_FULL_NDIM = 50
ROWS_PER_TERM = 1.15
_EXTRA_ROWS = 500
_MAX_KERNEL_ROWS = 3000


def fit_to_moments(points: Array, weights: Array) -> list[Affine]:
    """Return normals with diagonal, shrunk and full sample covariances."""
    (n, d), center = points.shape, weights @ points
    centered = (points - center) * np.sqrt(weights)[:, None]
    sds = np.linalg.norm(centered, axis=0)
    axes = Affine(center, np.diag(np.where(sds > 0, sds, 1.0)))
    if n < 2 * d + 4:
        return [axes, fit_affine(points, weights, axes)]
    # The QR factor keeps a thin ridge that a covariance would lose to rounding.
    root = linalg.qr(centered, mode="r")[0][:d].T * np.sqrt(n / (n - d / 2))
    full = [Affine(center, root)] if np.diag(root).all() else []
    return [axes, fit_affine(points, weights, axes), *full]


def fit_to_log_densities(
    frame: Affine, points: Array, log_density: Array
) -> tuple[Affine, float] | None:
    """Return the least-squares normal for `log_density`, and the log mass that it implies.

    With too few points for every cross term, only the widths along the axes of `frame` change.
    """
    n, d = points.shape
    first, second = np.triu_indices(d) if _is_overdetermined(n, d) else (np.arange(d),) * 2
    n_terms = len(first) + d + 1
    if n < ROWS_PER_TERM * (n_terms + 3):
        return None
    step = max(1, int(n / (ROWS_PER_TERM * n_terms + _EXTRA_ROWS)))
    whitened, shifted_log_density = (
        frame.whiten(points[::step]),
        log_density[::step] - log_density.max(),
    )
    terms = np.hstack(
        [np.ones((len(whitened), 1)), whitened, whitened[:, first] * whitened[:, second]]
    )
    try:
        fitted = linalg.cho_solve(linalg.cho_factor(terms.T @ terms), terms.T @ shifted_log_density)
        precision = np.zeros((d, d))
        precision[first, second] = -fitted[d + 1 :]
        normal, log_density_gain = _build_normal(frame, fitted[1 : d + 1], precision + precision.T)
    except linalg.LinAlgError, ValueError:
        return None
    return normal, float(log_density.max() + fitted[0] + log_density_gain + normal.log_determinant)


def fit_minimum_norm_update(frame: Affine, points: Array, log_density: Array) -> Affine | None:
    """Return the minimum-norm change to `frame` that fits an underdetermined `log_density`."""
    n, d = points.shape
    if _is_overdetermined(n, d) or d * d > 20 * min(n, _MAX_KERNEL_ROWS):
        return None
    step = -(-n // _MAX_KERNEL_ROWS)
    whitened = frame.whiten(points[::step])
    errors = log_density[::step] + np.square(whitened).sum(axis=1) / 2
    # The covariance of those errors, if each of the frame's moments has an error of equal variance.
    products = whitened @ whitened.T
    kernel = products**2 / 2 + products + d * d
    kernel[np.diag_indices_from(kernel)] *= 1.01
    try:
        dual_coefficients = linalg.cho_solve(linalg.cho_factor(kernel), errors - errors.mean())
        return _build_normal(
            frame,
            dual_coefficients @ whitened,
            np.eye(d) - (whitened.T * dual_coefficients) @ whitened,
        )[0]
    except linalg.LinAlgError, ValueError:
        return None


def _is_overdetermined(n: int, d: int) -> bool:
    return d <= MAX_FULL_NDIM and n >= ROWS_PER_TERM * (d * (d + 3) / 2 + 4)


def _build_normal(frame: Affine, gradient: Array, precision: Array) -> tuple[Affine, float]:
    """Return the normal with these derivatives at `frame.center`, and its log density gain."""
    factor = linalg.solve_triangular(linalg.cholesky(precision), np.eye(len(gradient)))
    whitened_mean = gradient @ factor
    return Affine(frame.from_noise(factor @ whitened_mean), frame.factor @ factor), float(
        whitened_mean @ whitened_mean / 2
    )


def fit_to_gradients(frame: Affine, points: Array, gradients: Array) -> list[Affine]:
    """Fit the geometric mean of the points' covariance and the gradients' inverse covariance.

    The first normal is diagonal in `frame`. With enough points, a second has a full covariance.
    """
    n, d = points.shape
    whitened, whitened_gradients = frame.whiten(points), gradients @ frame.factor
    if not (np.isfinite(whitened_gradients).all() and whitened_gradients.std(axis=0).all()):
        return []
    factors = [np.diag(np.sqrt(whitened.std(axis=0) / whitened_gradients.std(axis=0)))]
    if n > ROWS_PER_TERM * d:
        try:
            root = linalg.cholesky(np.atleast_2d(np.cov(whitened.T)), lower=True)
            values, vectors = linalg.eigh(np.atleast_2d(np.cov((whitened_gradients @ root).T)))
            factors += [root @ vectors * values**-0.25] if values[0] > 0 else []
        except linalg.LinAlgError:
            pass
    centers = (whitened.mean(axis=0) + f @ (whitened_gradients.mean(axis=0) @ f) for f in factors)
    pairs = zip(centers, factors, strict=True)
    return [Affine(frame.from_noise(center), frame.factor @ f) for center, f in pairs]
