"""Sufficient statistics of a linear model whose largest factor forms independent blocks.

Let W hold the dense columns and the response, and let block s have the columns Z_s = Q_s R_s. With
D the diagonal matrix of g's and V = I + Z D Zᵀ,

    Wᵀ V⁻¹ W = residualᵀ residual + Σ_s C_sᵀ (I + R_s D R_sᵀ)⁻¹ C_s,  where C_s = Q_sᵀ W_s.

Every summand is positive, so a close fit causes no cancellation. Blocks with equal R_s are pooled,
so the size of the statistics of a balanced design is independent of the number of blocks.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from marglik.numerics.arrays import Array, Indices, as_array
from marglik.regression_models.mixed.components import Blocks, build_columns, count_columns

_CHUNK_CELLS = 2**20
_ZERO_TOLERANCE = 1e-11  # relative to the largest entry of any Z_sᵀ Z_s


@dataclass(frozen=True, slots=True, eq=False)
class BlockStatistics:
    """The pooled blocks, of width q, for m dense columns."""

    kernels: Array  # (members, q, q, blocks): R_s D R_sᵀ is their sum, weighted by the g's
    projections: Array  # (m, q, blocks): C_s
    multiplicities: Array  # (blocks,): the weight of each log determinant
    rank: int  # of Z
    # Before pooling: Z_sᵀ Z_s, shape (levels, q, q), and Z_sᵀ W_s, shape (levels, q, m).
    grams: Array
    products: Array


def compute_statistics(
    build_dense: Callable[[Indices], Array], row_count: int, blocks: Blocks | None
) -> tuple[Array, BlockStatistics | None]:
    """Return the R factor of the dense columns' residuals on the blocks, and the blocks' part.

    `build_dense` returns W at the given rows. It is called in chunks, to bound the memory.
    """
    column_count = build_dense(np.arange(1)).shape[1]
    chunk_size = max(_CHUNK_CELLS // column_count, column_count)
    chunks = np.split(np.arange(row_count), range(chunk_size, row_count, chunk_size))
    build_residuals, statistics = build_dense, None
    if blocks is not None:
        build_residuals, statistics = _project_on_blocks(build_dense, chunks, blocks)
    r_factor = np.zeros((column_count, column_count))
    for rows in chunks:
        r_factor = as_array(np.linalg.qr(np.vstack([r_factor, build_residuals(rows)]), mode="r"))
    return r_factor, statistics


def _project_on_blocks(
    build_dense: Callable[[Indices], Array], chunks: list[Indices], blocks: Blocks
) -> tuple[Callable[[Indices], Array], BlockStatistics]:
    """Return a function for the residuals of W on Z at given rows, and the statistics."""
    from scipy.sparse import csr_array

    widths = [count_columns(codings) for codings in blocks.members.values()]
    width, level_count = sum(widths), int(blocks.codes.max()) + 1

    def build_block_columns(rows: Indices) -> tuple[Array, csr_array]:
        local = np.hstack([build_columns(codings, rows) for codings in blocks.members.values()])
        columns = blocks.codes[rows, None] * width + np.arange(width)
        parts = local.ravel(), columns.ravel(), width * np.arange(len(rows) + 1)
        return local, csr_array(parts, shape=(len(rows), level_count * width))

    def multiply_chunk(rows: Indices) -> Array:
        local, sparse = build_block_columns(rows)
        return as_array(sparse.T @ np.hstack([local, build_dense(rows)]))

    sums = as_array(sum(map(multiply_chunk, chunks))).reshape(level_count, width, -1)
    owners = np.tile(np.repeat(np.arange(len(widths)), widths), (level_count, 1))
    coefficients, statistics = _factorize_blocks(sums[..., :width], sums[..., width:], owners)

    def build_residuals(rows: Indices) -> Array:
        return as_array(build_dense(rows) - build_block_columns(rows)[1] @ coefficients)

    return build_residuals, statistics


def _factorize_blocks(
    level_grams: Array, level_products: Array, owners: Indices
) -> tuple[Array, BlockStatistics]:
    """Return the least-squares coefficients of W on Z, shape (levels · q, m), and the statistics.

    `owners`, shape (levels, q), gives the member that each column belongs to.
    """
    grams, products, scale = level_grams, level_products, level_grams.max()
    column_count = products.shape[2]
    if np.abs(np.triu(grams, 1)).max() <= 1e-14 * scale:  # each column is a block of its own
        grams = np.diagonal(grams, axis1=1, axis2=2).reshape(-1, 1, 1)
        products, owners = products.reshape(-1, 1, column_count), owners.reshape(-1, 1)
    keys = np.hstack([np.round(grams / scale, 12).reshape(len(grams), -1), owners])
    _, first, patterns, counts = np.unique(
        keys, axis=0, return_index=True, return_inverse=True, return_counts=True
    )
    eigenvalues, eigenvectors = np.linalg.eigh(grams[first])
    is_positive = eigenvalues > _ZERO_TOLERANCE * scale
    roots = np.sqrt(np.where(is_positive, eigenvalues, 1.0))[..., None]
    basis = eigenvectors.mT * is_positive[..., None]
    inverse_factors = (basis / roots)[patterns]
    projections = inverse_factors @ products
    coefficients = (inverse_factors.mT @ projections).reshape(-1, column_count)

    # Only the cross-products of a pattern's C_s matter, and their R factor has the same ones.
    size = projections[0].size
    is_pooled = counts > size
    kept_projections = [projections[~is_pooled[patterns]]]
    kept_patterns = [patterns[~is_pooled[patterns]]]
    for pattern in np.flatnonzero(is_pooled):
        pooled = np.linalg.qr(projections[patterns == pattern].reshape(-1, size), mode="r")
        kept_projections.append(as_array(pooled).reshape(size, -1, column_count))
        kept_patterns.append(np.full(size, pattern))
    kept = np.concatenate(kept_patterns)
    factors = (basis * roots)[kept]
    is_owner = owners[first][kept] == np.arange(owners.max() + 1)[:, None, None]
    return coefficients, BlockStatistics(
        kernels=np.einsum("uia,kua,uja->kiju", factors, is_owner, factors),
        projections=np.concatenate(kept_projections).T,
        multiplicities=np.maximum(counts / size, 1)[kept],
        rank=int(is_positive.sum(axis=1) @ counts),
        grams=level_grams,
        products=level_products,
    )
