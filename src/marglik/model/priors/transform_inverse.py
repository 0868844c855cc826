"""Numerical inversion of a prior transform, to map draws back to the unit cube.

SciPy's root finders solve one multivariate system per call, and here there is one per draw.
"""

from collections.abc import Callable

import numpy as np

from marglik.errors import InputError
from marglik.numerics.arrays import Array, as_array

_MAX_ITERATIONS = 60
_PROBE_COUNT = 40
_GRID = np.linspace(-7.5, 7.5, 301)
_MAX_PROBIT = 8.0
_DIFFERENCE_STEP = 1e-4
# Relative residuals: at which iteration stops, and which is accepted of draws rounded in a file.
_CONVERGED_RESIDUAL, _MAX_RESIDUAL = 1e-12, 1e-5


@np.errstate(all="ignore")
def invert_transform(transform: Callable[[Array], Array], ndim: int, parameters: Array) -> Array:
    """Return the points (n, ndim) that `transform` maps to `parameters` (n, k), or NaN rows.

    Points are probits of the unit cube. Raises `InputError` if `transform` is not one-to-one on
    a sample of the prior, since draws would then cover only one of their preimages.
    """
    probes = np.random.default_rng(0).standard_normal((_PROBE_COUNT, ndim))
    images = transform(probes)
    spread = np.subtract(*np.quantile(images, [0.75, 0.25], axis=0))
    values = np.vstack([images, parameters])
    # Residuals are relative to the prior's spread, to the value if that is smaller (as under a
    # log-uniform prior), and never to less than floating point resolves.
    floor = np.where((images > 0).all(axis=0), 1e-300, spread)
    scales = np.minimum(np.abs(values) + floor, spread) + 1e-3 * np.abs(values) + 1e-300
    columns = _find_separable_columns(transform, probes[:3])
    points = np.zeros((len(values), ndim))
    if columns is not None:
        table = transform(np.repeat(_GRID[:, None], ndim, axis=1))
        for axis, column in enumerate(columns):
            order = np.argsort(table[:, column])
            points[:, axis] = np.interp(values[:, column], table[order, column], _GRID[order])
    head = slice(_PROBE_COUNT)
    recovered = _solve_newton(transform, values[head], scales[head], points[head], columns)
    if not (np.abs(recovered - probes) < 1e-3).all():
        raise InputError(
            "The prior transform could not be inverted, so draws cannot be mapped to the unit "
            "cube. It must be continuous and one-to-one, with no sorting or rounding. Pass the "
            "prior as distributions, or pass the model without draws."
        )
    tail = slice(_PROBE_COUNT, None)
    return _solve_newton(transform, values[tail], scales[tail], points[tail], columns)


def _find_separable_columns(transform: Callable[[Array], Array], probes: Array) -> list[int] | None:
    """Return, for each axis, a parameter that depends on it alone; `None` if an axis has none."""
    images = transform(probes)
    shifts = 0.5 * np.eye(probes.shape[1])
    depends = np.array([(transform(probes + shift) != images).any(axis=0) for shift in shifts])
    is_exclusive = depends & (depends.sum(axis=0) == 1)
    return is_exclusive.argmax(axis=1).tolist() if is_exclusive.any(axis=1).all() else None


def _solve_newton(
    transform: Callable[[Array], Array],
    values: Array,
    scales: Array,
    points: Array,
    columns: list[int] | None,
) -> Array:
    """Run Newton's method on all rows at once, halving a row's step if its residual grows."""
    points = np.nan_to_num(points)
    images = transform(points)
    used = slice(None) if columns is None else columns

    def measure_residual(images: Array, rows: np.typing.NDArray[np.intp]) -> Array:
        return as_array(np.linalg.norm(((images - values[rows]) / scales[rows])[:, used], axis=1))

    rows, step_sizes = np.arange(len(points)), np.ones(len(points))
    residuals = measure_residual(images, rows)
    for _ in range(_MAX_ITERATIONS):
        # A rounded draw's residual stalls above the tolerance.
        min_step_sizes = np.where(residuals < _MAX_RESIDUAL, 0.3, 1e-3)
        rows = np.flatnonzero((residuals > _CONVERGED_RESIDUAL) & (step_sizes > min_step_sizes))
        if not rows.size:
            break
        start, errors = points[rows], values[rows] - images[rows]
        # In the upper tail, cumulative probabilities are too coarse for a small step.
        deltas = np.where(start > 4, -1e-2, _DIFFERENCE_STEP)
        if columns is not None:
            derivatives = (transform(start + deltas) - images[rows])[:, columns] / deltas
            steps = errors[:, columns] / derivatives
        else:
            differences = [
                transform(start + deltas * e) - images[rows] for e in np.eye(len(start.T))
            ]
            jacobians = np.stack(differences, axis=2) / deltas[:, None] / scales[rows, :, None]
            inverses = np.linalg.pinv(np.nan_to_num(jacobians, posinf=0, neginf=0))
            steps = np.einsum("nij,nj->ni", inverses, errors / scales[rows])
        steps = np.nan_to_num(steps, posinf=0, neginf=0)
        steps *= (step_sizes[rows] / np.maximum(np.abs(steps).max(axis=1), 1))[:, None]
        trial = np.clip(start + steps, -_MAX_PROBIT, _MAX_PROBIT)
        trial_images = transform(trial)
        trial_residuals = measure_residual(trial_images, rows)
        is_better = trial_residuals < residuals[rows]
        step_sizes[rows] = np.where(
            is_better, np.minimum(2 * step_sizes[rows], 1), step_sizes[rows] / 2
        )
        better = rows[is_better]
        points[better], images[better] = trial[is_better], trial_images[is_better]
        residuals[better] = trial_residuals[is_better]
    return np.where((residuals <= _MAX_RESIDUAL)[:, None], points, np.nan)
