"""QR factorization of a centred design, which removes units, origins and correlations."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from marglik.errors import InputError
from marglik.numerics.arrays import Array, as_array
from marglik.regression_models.design_matrix import DesignMatrix, Matrix

if TYPE_CHECKING:
    from scipy.sparse import csc_array

# A column is collinear if its residual on the preceding columns has a smaller relative norm.
COLLINEARITY_TOLERANCE = 1e-7
EXACT_FIT_MESSAGE = (
    "The predictors give the response exactly, so its evidence is infinite. Remove the column "
    "that the response was computed from."
)


@dataclass(frozen=True, slots=True)
class FactoredDesign:
    """Columns as `means + Q @ r_factor * norms`, for some Q with orthonormal columns."""

    means: Array
    norms: Array
    r_factor: Array

    def to_coefficients(self, mean_fit: Array, coordinates: Array) -> Array:
        """Intercepts and slopes, from the fitted value at the means and coordinates in Q."""
        p = coordinates.shape[1]
        slopes = np.linalg.solve(self.r_factor[:p, :p], coordinates.T).T / self.norms[:p]
        return np.column_stack([mean_fit - slopes @ self.means[:p], slopes])

    def from_coefficients(self, coefficients: Array) -> tuple[Array, Array]:
        """Invert `to_coefficients`."""
        slopes, p = coefficients[:, 1:], coefficients.shape[1] - 1
        coordinates = (slopes * self.norms[:p]) @ self.r_factor[:p, :p].T
        return coefficients[:, 0] + slopes @ self.means[:p], coordinates

    def standardize(self, matrix: Matrix, row_count: int) -> tuple[Matrix, Array]:
        """Columns and a transform such that [1, columns] @ transform has uncorrelated columns of
        unit variance. Dense columns absorb the transform; sparse ones are returned unchanged."""
        inverse = np.linalg.inv(self.r_factor) * math.sqrt(row_count)
        transform = np.eye(len(inverse) + 1)
        if isinstance(matrix, np.ndarray):
            return (matrix - self.means) / self.norms @ inverse, transform
        transform[1:, 1:] = inverse / self.norms[:, None]
        transform[0, 1:] = -self.means @ transform[1:, 1:]
        return matrix, transform


def factorize_design(design: DesignMatrix, response: Array | None = None) -> FactoredDesign:
    """Factor the design, with any response as a last column; name any collinear columns."""
    matrix, labels = design.matrix, np.array([*map(repr, design.names), "The response"], object)
    if isinstance(matrix, np.ndarray):
        columns = matrix if response is None else np.column_stack([matrix, response])
        unit, means, norms = normalize_columns(columns, labels)
        r_factor = as_array(np.linalg.qr(unit, mode="r"))
    else:
        means, norms, r_factor = _factorize_sparse(matrix, response, labels)
    for j in np.flatnonzero(
        np.abs(np.diag(r_factor))[: len(design.names)] < COLLINEARITY_TOLERANCE
    ):
        weights = np.linalg.solve(r_factor[:j, :j], r_factor[:j, j])
        others = ", ".join(repr(design.names[i]) for i in np.flatnonzero(np.abs(weights) > 1e-5))
        raise InputError(
            f"The column {design.names[j]!r} is collinear with {others}: it adds nothing to them "
            "and the intercept. Remove one of these terms."
        )
    return FactoredDesign(means, norms, r_factor)


def normalize_columns(matrix: Array, labels: NDArray[np.object_]) -> tuple[Array, Array, Array]:
    """Return the centred columns scaled to unit norm, their means and their norms."""
    means = matrix.mean(axis=0)
    unit = matrix - means
    unit -= unit.mean(axis=0)  # corrects the rounding error of the first mean
    max_abs = np.abs(unit).max(axis=0)
    for j in np.flatnonzero(max_abs <= 4e-16 * np.abs(means)):
        raise InputError(
            f"{labels[j]} has the same value in every row used, so its effect is not "
            "identified. Remove it; in an interaction, a combination of levels may have no rows."
        )
    unit /= max_abs  # squares of very large or small values would overflow or underflow
    norms = np.linalg.norm(unit, axis=0)
    unit /= norms
    return unit, means, norms * max_abs


def _factorize_sparse(
    matrix: "csc_array", response: Array | None, labels: NDArray[np.object_]
) -> tuple[Array, Array, Array]:
    """Return means, norms and R. Only columns that are mostly nonzero are made dense."""
    from marglik.regression_models.sparse_qr import compute_sparse_r_factor

    row_count, column_count = matrix.shape
    nonzero_counts = np.diff(matrix.indptr)
    for j in np.flatnonzero(nonzero_counts == 0):
        normalize_columns(np.zeros((1, 1)), labels[j : j + 1])  # raises: the column is constant
    # Centring a column that is mostly zero cancels no digits.
    is_sparse = 2 * nonzero_counts <= row_count
    sparse_indices, dense_indices = np.flatnonzero(is_sparse), np.flatnonzero(~is_sparse)
    dense = matrix[:, dense_indices].toarray()
    if response is not None:
        dense, dense_indices = (
            np.column_stack([dense, response]),
            np.append(dense_indices, column_count),
        )
    unit, dense_means, dense_norms = normalize_columns(dense, labels[dense_indices])
    sparse = matrix[:, sparse_indices]
    max_abs = np.maximum.reduceat(np.abs(sparse.data), sparse.indptr[:-1])
    sparse.data /= max_abs.repeat(nonzero_counts[is_sparse])
    means = sparse.sum(axis=0) / row_count
    norms = np.sqrt(sparse.power(2).sum(axis=0) - row_count * means**2)
    sparse.data /= norms.repeat(nonzero_counts[is_sparse])
    r_factor = compute_sparse_r_factor(sparse, means / norms, unit)
    order = np.argsort(np.concatenate([sparse_indices, dense_indices]))
    return (
        np.concatenate([means * max_abs, dense_means])[order],
        np.concatenate([norms * max_abs, dense_norms])[order],
        as_array(np.linalg.qr(r_factor[:, order], mode="r")),
    )
