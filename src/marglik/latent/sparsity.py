"""Detect the sparsity pattern of the Hessian from differences of gradients, by group testing.

A probe perturbs a random group of axes. Where a component of the gradient does not change, that
row of the Hessian is zero in every column of the group.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from marglik.numerics.arrays import Array, Indices, Mask
from marglik.runtime.evaluator import Evaluator

_GROUP_COUNT = 32
_MAX_ROUNDS = 16
# Up to this dimension, one probe for each axis costs less than the rounds of group tests.
_MAX_DIRECT_NDIM = 160
# A row that changes in this fraction of the groups has more than 40 entries.
_DENSE_FRACTION = 0.75
_REPEAT_COUNT = 5
_MIN_RELATIVE_CHANGE = 1e-11
_DECAYED_RATIO = 1e-6
_MAX_INCIDENTAL_COUNT = 20
_UNPACKED_ROW_COUNT = 64
_ISOLATION_POINT_COUNT = 3
_ISOLATION_GROUP_COUNT = 8
_MAX_ISOLATION_ROUNDS = 8
_MAX_ISOLATED_COUNT = 16
_SCREENED_POINT_COUNT = 256


@dataclass(frozen=True, slots=True)
class SparsityPattern:
    """The dense rows of a symmetric matrix, and the off-diagonal entries among the other rows."""

    is_dense: Mask
    adjacency: sparse.csr_array


def detect_sparsity(
    evaluator: Evaluator, point: Array, steps: Array, rng: np.random.Generator
) -> SparsityPattern | None:
    """Return the pattern near `point`, or None if a gradient within `steps` of it is not finite."""
    ndim = len(point)
    is_direct = ndim <= _MAX_DIRECT_NDIM
    is_dense = np.zeros(ndim, dtype=bool)
    # One bit for each entry that may be nonzero: 3 MB for 5,000 axes.
    candidates = np.full((ndim, -(-ndim // 8)), 255, dtype=np.uint8)
    entry_counts: list[int] = []
    for round_index in range(1 if is_direct else _MAX_ROUNDS):
        groups = np.arange(ndim) if is_direct else rng.permutation(ndim) % _GROUP_COUNT
        shifts = np.where(is_dense, 0.0, steps * rng.uniform(0.5, 1, ndim))
        if (changes := _probe_groups(evaluator, point, shifts, groups)) is None:
            return None
        has_changed = changes > 0
        if round_index == 0:
            # Later rounds leave these axes fixed, since each would change every row.
            is_dense = _find_decaying_rows(changes)
            is_dense |= (has_changed.mean(axis=0) > _DENSE_FRACTION) & (not is_direct)
        candidates &= np.packbits(has_changed & ~is_dense, axis=1)[groups]
        entry_counts.append(int(np.bitwise_count(candidates).sum()))
        if is_dense.all() or entry_counts[-3:] == entry_counts[-1:] * 3:
            break
    return SparsityPattern(is_dense, _unpack_adjacency(candidates))


def find_intermittent_axes(
    evaluator: Evaluator, point: Array, steps: Array, rng: np.random.Generator
) -> Mask:
    """Return the few axes that are isolated near `point`, if they are not throughout their prior.

    The position of a narrow feature has no effect between the data. Its row of the Hessian is
    then empty, like that of a group with no data.
    """
    is_isolated = np.zeros(len(point), dtype=bool)
    for center in rng.normal(point, steps, (_ISOLATION_POINT_COUNT, len(point))):
        is_isolated |= _find_isolated_axes(evaluator, center, steps, rng)
    if not 0 < is_isolated.sum() <= _MAX_ISOLATED_COUNT:
        return np.zeros_like(is_isolated)
    draws = evaluator.target.sample_prior(_SCREENED_POINT_COUNT, rng)
    # Some stay fixed, to show a dependence of one isolated axis on another.
    is_redrawn = is_isolated & (rng.random(draws.shape) < 0.8)
    points = np.vstack([point, np.where(is_redrawn, draws, point)])
    log_density, gradients = evaluator.evaluate_with_gradient(points)
    has_changed = ~(is_redrawn | np.isclose(gradients[1:], gradients[0], rtol=1e-4, atol=1e-4))
    return np.asarray(is_isolated & has_changed[log_density[1:] > -np.inf].any())


def _find_isolated_axes(
    evaluator: Evaluator, point: Array, steps: Array, rng: np.random.Generator
) -> Mask:
    """Return the axes whose component of the gradient depends on no other axis."""
    is_isolated = np.ones(len(point), dtype=bool)
    for _ in range(_MAX_ISOLATION_ROUNDS):
        groups = rng.permutation(len(point)) % _ISOLATION_GROUP_COUNT
        if (changes := _probe_groups(evaluator, point, steps, groups)) is None:
            return np.zeros_like(is_isolated)
        changes[groups, np.arange(len(point))] = 0
        if not (is_isolated := is_isolated & ~changes.any(axis=0)).any():
            break
    return is_isolated


def _probe_groups(
    evaluator: Evaluator, point: Array, shifts: Array, groups: Indices
) -> Array | None:
    """Return each group's change of the gradient, shape (groups, ndim); zero if within rounding."""
    probes = np.tile(point, (int(groups.max()) + 1 + _REPEAT_COUNT, 1))
    probes[groups, np.arange(len(point))] += shifts
    gradients = evaluator.gradient(probes)
    if not np.isfinite(gradients).all():
        return None
    changes = np.abs(gradients - gradients[-1])
    magnitudes = np.abs(gradients[-1]) + np.median(changes, axis=0) + 1e-300
    # Rounding may depend on the index in the batch, which the repeats of `point` measure.
    noise = float((changes[-_REPEAT_COUNT:] / magnitudes).max())
    changes = changes[:-_REPEAT_COUNT]
    return np.where(changes > max(_MIN_RELATIVE_CHANGE, 10 * noise) * magnitudes, changes, 0.0)


def _find_decaying_rows(changes: Array) -> Mask:
    """Return the rows whose entries fade into rounding error, as under a covariance kernel.

    Their zeros are not structural: at a longer length scale the whole row is nonzero.
    """
    is_tiny = (changes > 0) & (changes < _DECAYED_RATIO * changes.max(axis=0))
    counts = is_tiny.sum(axis=0)
    is_decaying = (counts > 0) & (counts >= 0.1 * np.count_nonzero(changes, axis=0))
    # A few such entries are a matter of units.
    return np.asarray(is_decaying & (counts[is_decaying].sum() > _MAX_INCIDENTAL_COUNT))


def _unpack_adjacency(candidates: NDArray[np.uint8]) -> sparse.csr_array:
    """Return the off-diagonal entries that are candidates in both triangles."""
    ndim = len(candidates)
    blocks = [
        sparse.csr_array(np.unpackbits(rows, axis=1, count=ndim))
        for rows in np.array_split(candidates, ndim // _UNPACKED_ROW_COUNT + 1)
    ]
    matrix = sparse.vstack(blocks, format="csr")
    upper = sparse.triu(matrix.multiply(matrix.T), k=1)
    return sparse.csr_array(upper + upper.T, dtype=np.int32)
