"""The triangular factor of a centred sparse matrix, without forming the dense matrix."""

from typing import TYPE_CHECKING

import numpy as np
from scipy import linalg

from marglik.numerics.arrays import Array, as_array

if TYPE_CHECKING:
    from scipy.sparse import csc_array

# Cross-products lose this factor of precision; beyond it the slower blocked QR takes over.
_MAX_GRAM_CONDITION = 1e7
_BLOCK_CELLS = 2**22


def compute_sparse_r_factor(sparse: "csc_array", means: Array, dense: Array) -> Array:
    """R of the QR factorization of [sparse − means, dense], whose columns are centred and of
    unit length.

    The sparse block comes from its cross-products, which are grouped sums. The dense block is
    projected off it explicitly, twice, so a close fit has an accurate residual (the
    corrected seminormal equations; Björck, 1987).
    """
    row_count, column_count = sparse.shape
    gram = (sparse.T @ sparse).toarray() - row_count * np.outer(means, means)
    eigenvalues = np.linalg.eigvalsh(gram)
    if eigenvalues[0] * _MAX_GRAM_CONDITION < eigenvalues[-1]:
        return _compute_blocked_r_factor(sparse, means, dense)
    upper = linalg.cholesky(gram)
    residuals, slopes = dense.copy(), np.zeros((column_count, dense.shape[1]))
    for _ in range(2):
        products = sparse.T @ residuals - np.outer(means, residuals.sum(axis=0))
        correction = linalg.cho_solve((upper, False), products)
        residuals -= sparse @ correction - means @ correction
        slopes += correction
    residual_factor = np.linalg.qr(residuals, mode="r")
    return np.block(
        [[upper, upper @ slopes], [np.zeros((len(residual_factor), column_count)), residual_factor]]
    )


def _compute_blocked_r_factor(sparse: "csc_array", means: Array, dense: Array) -> Array:
    """Householder QR, one block of rows at a time."""
    by_row, column_count = sparse.tocsr(), sparse.shape[1] + dense.shape[1]
    r_factor, block_rows = (
        np.empty((0, column_count)),
        max(_BLOCK_CELLS // column_count, column_count),
    )
    for start in range(0, len(dense), block_rows):
        rows = slice(start, start + block_rows)
        block = np.block([[r_factor], [by_row[rows].toarray() - means, dense[rows]]])
        r_factor = as_array(np.linalg.qr(block, mode="r"))
    return r_factor
