"""Partition the axes into global parameters and latent variables, and order the latter.

Given the globals, the latent variables' Hessian is a band with a dense border. The partition
affects only the variance of the estimate, since every weight uses the model's own density.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import reverse_cuthill_mckee

from marglik.latent.sparsity import SparsityPattern
from marglik.model.target import Target
from marglik.numerics.arrays import Array, Indices, Mask
from marglik.runtime.evaluator import Evaluator

MAX_GLOBAL_COUNT = 40
# More constrained values than this in one array are latent variables, not hyperparameters.
_MAX_CONSTRAINED_COUNT = 16
# Up to this many dense rows are all global. More of them may be a crossed random effect.
_MAX_UNTESTED_DENSE_COUNT = 3
_MAX_UNDECLARED_DENSE_COUNT = 10  # where no axis is known to be global
_PROBE_BATCH_SIZE = 64


@dataclass(frozen=True, eq=False)
class Structure:
    """The global axes, and the latent axes in the order of the band and then the border."""

    global_axes: Indices
    latent_axes: Indices
    # The lower triangle of the band, diagonal included, as indices into `latent_axes`.
    entry_rows: Indices
    entry_columns: Indices
    # One for each axis of the band. Axes of one color share no row, so one probe serves them all.
    colors: Indices

    @property
    def band_size(self) -> int:
        return len(self.colors)

    @property
    def border_size(self) -> int:
        return len(self.latent_axes) - self.band_size

    @cached_property
    def bandwidth(self) -> int:
        """The number of subdiagonals."""
        return int((self.entry_rows - self.entry_columns).max(initial=0))

    @cached_property
    def color_count(self) -> int:
        return int(self.colors.max(initial=-1)) + 1

    @property
    def probe_count(self) -> int:
        """The number of gradients that one Hessian costs."""
        return self.color_count + self.border_size

    @property
    def is_dense(self) -> bool:
        return self.probe_count > len(self.latent_axes) / 2

    @property
    def factor_size(self) -> int:
        """The number of values in one Cholesky factor."""
        return self.band_size * (self.bandwidth + 1) + self.border_size * len(self.latent_axes)

    def diagonalize(self, border_size: int) -> Structure:
        """Return the structure whose band is diagonal, and whose last rows are the border."""
        indices = np.arange(len(self.latent_axes) - border_size)
        return replace(self, entry_rows=indices, entry_columns=indices, colors=0 * indices)


def find_structure(
    evaluator: Evaluator,
    pattern: SparsityPattern,
    point: Array,
    steps: Array,
    rng: np.random.Generator,
    is_required: Mask | bool = False,
) -> Structure:
    """Choose the global axes, and order and color the others.

    `steps` are small displacements from `point`, at which the density is finite. The axes
    `is_required` are global whatever the pattern.
    """
    is_global = _find_declared_axes(evaluator.target, point, steps)
    is_dense = _find_dense_rows(pattern, is_global)
    candidates = np.flatnonzero(is_dense & ~is_global)
    limit = _MAX_UNTESTED_DENSE_COUNT if is_global.any() else _MAX_UNDECLARED_DENSE_COUNT
    if len(candidates) > limit:
        candidates = _select_nonlinear_axes(evaluator, candidates, is_global, point, steps, rng)
    is_global[candidates] = True
    is_global |= is_required
    band_axes = np.flatnonzero(~(is_global | is_dense))
    adjacency = pattern.adjacency[band_axes][:, band_axes]
    if adjacency.nnz:
        order = reverse_cuthill_mckee(adjacency, symmetric_mode=True)
        band_axes, adjacency = band_axes[order], adjacency[order][:, order]
    entries = adjacency + sparse.eye_array(len(band_axes), dtype=np.int32)
    rows, columns = sparse.tril(entries).nonzero()
    structure = Structure(
        np.flatnonzero(is_global),
        np.concatenate([band_axes, np.flatnonzero(is_dense & ~is_global)]),
        rows.astype(np.intp),
        columns.astype(np.intp),
        _color_columns(entries),
    )
    # The few zeros of a nearly dense Hessian are small entries that other globals make large.
    return (
        structure.diagonalize(len(structure.latent_axes) - 1) if structure.is_dense else structure
    )


def _find_declared_axes(target: Target, point: Array, steps: Array) -> Mask:
    """Return the axes of the scalars beside large arrays, and those of the few constrained values.

    The scale of a small group of effects has a sparse row, and must be global nevertheless.
    """
    if not target.has_explicit_inverse:
        return np.zeros(target.ndim, dtype=bool)
    below, center, above = target.to_parameters(point + np.outer([-1, 0, 1], steps))
    is_curved = np.abs(below + above - 2 * center) > 1e-8 * np.abs(above - below) + 1e-14 * np.abs(
        center
    )
    sizes = np.array([int(np.prod(shape)) for shape in target.layout.shapes])
    arrays = np.repeat(np.arange(len(sizes)), sizes)
    is_constrained = is_curved & (np.bincount(arrays, is_curved) <= _MAX_CONSTRAINED_COUNT)[arrays]
    masks = np.array([sizes[arrays] == 1, is_constrained])
    # Columns and axes differ where a parameter is a simplex or a correlation matrix.
    moved = target.from_parameters(np.where(masks, above, center))
    axes = ~(np.abs(moved - point) < 0.01 * steps)
    axes &= axes.sum(axis=1, keepdims=True) <= min(MAX_GLOBAL_COUNT, target.ndim / 3)
    return np.asarray(axes.any(axis=0))


def _find_dense_rows(pattern: SparsityPattern, is_global: Mask) -> Mask:
    """Remove rows in order of degree, as far as minimizes the gradients that a Hessian costs."""
    adjacency, is_dense = pattern.adjacency, pattern.is_dense.copy()
    is_kept = ~(is_dense | is_global)
    degrees = np.where(is_kept, adjacency @ is_kept.astype(np.int32), -1)
    removed: list[int] = []
    best_count, best_cost = 0, np.inf
    while len(removed) < best_cost:
        axis = int(degrees.argmax())
        # A color costs more than a row of the border, since it widens the band too.
        if (cost := len(removed) + 1.5 * (degrees[axis] + 1)) < best_cost:
            best_count, best_cost = len(removed), cost
        removed.append(axis)
        degrees[adjacency.indices[adjacency.indptr[axis] : adjacency.indptr[axis + 1]]] -= 1
        degrees[axis] = -1
    is_dense[removed[:best_count]] = True
    return is_dense


@np.errstate(all="ignore")
def _select_nonlinear_axes(
    evaluator: Evaluator,
    axes: Indices,
    is_global: Mask,
    point: Array,
    steps: Array,
    rng: np.random.Generator,
) -> Indices:
    """Return those of `axes` that change the latent Hessian far more than most of them do."""
    direction = 0.1 * steps * rng.choice([-1.0, 1.0], len(point))

    def score_axes(axes: Indices, is_latent: Mask) -> Array:
        def multiply_hessian(points: Array) -> Array:
            displaced = evaluator.gradient(points + direction * is_latent)
            return (displaced - evaluator.gradient(points))[:, is_latent]

        [reference], scores = multiply_hessian(point[None]), []
        for batch in np.array_split(axes, len(axes) // _PROBE_BATCH_SIZE + 1):
            products = multiply_hessian(point + steps * (batch[:, None] == np.arange(len(point))))
            changes = np.abs(products - reference) / (np.abs(products) + np.abs(reference))
            scores.append(np.nan_to_num(changes).mean(axis=1))
        return np.concatenate(scores)

    def find_outliers(scores: Array) -> Mask:
        return np.asarray(scores > max(5 * np.quantile(scores, 0.25), 1e-5))

    scores, is_latent = score_axes(axes, ~is_global), ~is_global
    # Every latent variable changes its cross terms with the globals, which can hide one of those.
    # So the likely globals are left out of the Hessian, and all the axes are scored again.
    is_latent[axes[find_outliers(scores) | (scores > np.quantile(scores, 0.75))]] = False
    selected = axes[find_outliers(score_axes(axes, is_latent))]
    return selected if len(selected) <= _MAX_CONSTRAINED_COUNT else selected[:0]


def _color_columns(entries: sparse.csr_array) -> Indices:
    """Color greedily, with one entry of a color in a row: Curtis, Powell and Reid (1974)."""
    conflicts = sparse.csr_array(entries @ entries)
    neighbors, starts = conflicts.indices.tolist(), conflicts.indptr.tolist()
    colors = [-1] * entries.shape[0]
    for column in range(len(colors)):
        used = {colors[other] for other in neighbors[starts[column] : starts[column + 1]]}
        colors[column] = min(set(range(len(used) + 1)) - used)
    return np.array(colors, dtype=np.intp)
