"""The Jacobian of a target's parameters with respect to its working coordinates."""

import numpy as np

from marglik.model.density_target import DensityTarget
from marglik.model.distribution_target import DistributionTarget
from marglik.model.priors.distributions import sum_per_point
from marglik.model.target import Target
from marglik.numerics.arrays import Array, Indices, as_array
from marglik.results.layout import Layout

_DIFFERENCE_STEP = 1e-4
_CHUNK_VALUES = 2**20


@np.errstate(all="ignore")
def compute_jacobians(target: Target, points: Array) -> Array:
    """d parameters / d points by central differences, shape (n, layout.size, ndim)."""
    steps = _DIFFERENCE_STEP * np.maximum(1.0, np.abs(points) / 100)
    shifts = steps[:, :, None] * np.eye(target.ndim)
    up, down = (
        target.to_parameters((points[:, None] + shift).reshape(-1, target.ndim))
        for shift in (shifts, -shifts)
    )
    return as_array((up - down).reshape(len(points), target.ndim, -1).mT / (2 * steps[:, None]))


def find_free_columns(target: Target, point: Array) -> Indices:
    """Return the first columns that determine the rest, such as all but the last of a simplex."""
    if target.layout.size == target.ndim:
        return np.arange(target.ndim)
    rows = compute_jacobians(target, point[None])[0]
    sizes = np.linalg.norm(rows, axis=1)
    free: list[int] = []
    for column, row in enumerate(rows):
        if len(free) < target.ndim and (size := np.linalg.norm(row)) > 1e-5 * sizes[column]:
            free.append(column)
            rows[column + 1 :] -= np.outer(rows[column + 1 :] @ row, row) / size**2
    return np.array(free, dtype=np.intp)


@np.errstate(all="ignore")
def compute_log_jacobian(target: Target, points: Array, free: Indices) -> Array:
    """log |d free parameters / d points|."""
    if isinstance(target, DensityTarget):
        return target.log_base(points)
    if isinstance(target, DistributionTarget):
        return _compute_block_log_jacobian(target, points)
    n_parts = 1 + len(points) * target.ndim * target.layout.size // _CHUNK_VALUES
    parts = np.array_split(points, min(n_parts, len(points)))
    return np.concatenate(
        [np.linalg.slogdet(compute_jacobians(target, p)[:, free])[1] for p in parts]
    )


def _compute_block_log_jacobian(target: DistributionTarget, points: Array) -> Array:
    parts = Layout.from_shapes({block.name: block.point_shape for block in target.blocks}).unpack(
        points
    )
    values: dict[str, Array] = {}
    result = np.zeros(len(points))
    for block in target.blocks:
        part = parts[block.name]
        values[block.name] = block_values = block.constrain(part, values)
        for rows, transform in block.iter_transforms(values, len(points)):
            result[rows] += sum_per_point(transform.log_jacobian(part[rows], block_values[rows]))
    return result
