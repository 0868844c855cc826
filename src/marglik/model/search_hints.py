"""Convert the user's `start` and `exchangeable` arguments to points and columns of a target."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from marglik.errors import InputError
from marglik.model.target import Target
from marglik.numerics.arrays import Array, Indices, as_array
from marglik.results.layout import Layout

type StartPoints = ArrayLike | Mapping[str, ArrayLike] | Sequence[Mapping[str, ArrayLike]]
type Exchangeable = str | Sequence[str] | Sequence[Sequence[str | int]]
MAX_START_COUNT = 1000


def _index_columns(layout: Layout) -> dict[str, Indices]:
    """Map each parameter's name, and each element's label, to its columns."""
    arrays = layout.unpack(np.arange(float(layout.size)))
    by_label = {label: np.array(index) for index, label in enumerate(layout.labels)}
    return by_label | {name: columns.astype(np.intp) for name, columns in arrays.items()}


def _get_columns(index: Mapping[str, Indices], name: str, argument: str) -> Indices:
    if name not in index:
        known = ", ".join(list(index)[:12])
        raise InputError(f"`{argument}` names {name!r}, which is not a parameter. Use: {known}.")
    return index[name]


def _pack_named_point(layout: Layout, point: Mapping[str, ArrayLike]) -> Array:
    row, index = np.full(layout.size, np.nan), _index_columns(layout)
    for name, value in point.items():
        row[_get_columns(index, name, "start")] = value
    if (missing := np.flatnonzero(np.isnan(row))).size:
        raise InputError(f"`start` has no value for {layout.labels[missing[0]]}. Add one.")
    return row


def convert_start_points(target: Target, start: StartPoints) -> Array:
    """Return `start` in the target's coordinates, shape (n, ndim)."""
    layout = target.layout
    points: object = [start] if isinstance(start, Mapping) else start
    try:
        if isinstance(points, Sequence):
            points = [_pack_named_point(layout, p) if isinstance(p, Mapping) else p for p in points]
        rows = np.atleast_2d(as_array(points))
    except InputError:
        raise
    except (TypeError, ValueError) as error:
        raise InputError(f"`start` must hold one number for each parameter ({error}).") from error
    rows = rows.reshape(-1, 1) if layout.size == 1 else rows
    if rows.shape[1:] != (layout.size,) or not 0 < len(rows) <= MAX_START_COUNT:
        raise InputError(
            f"`start` has shape {rows.shape}. Pass 1 to {MAX_START_COUNT} points of {layout.size} "
            "values each, as an array or as dicts by name."
        )
    result = target.from_parameters(rows)
    if (invalid := np.flatnonzero(~np.isfinite(result).all(axis=1))).size:
        raise InputError(
            f"`start` has {layout.format_point(rows[invalid[0]])}, which is not strictly inside "
            "the prior's support. Move it inside."
        )
    return result


def convert_exchangeable(layout: Layout, exchangeable: Exchangeable) -> Indices:
    """Return the columns of the declared components, shape (component count, width)."""
    index = _index_columns(layout) | {str(i): np.array(i) for i in range(layout.size)}
    items = [exchangeable] if isinstance(exchangeable, str) else exchangeable
    try:
        if all(isinstance(item, str) for item in items):
            arrays = [_get_columns(index, str(name), "exchangeable") for name in items]
            columns = np.hstack([array.reshape(len(array), -1) for array in arrays])
        else:
            columns = np.array([
                np.hstack([_get_columns(index, str(name), "exchangeable").ravel() for name in item])
                for item in items
            ])  # fmt: skip
    except InputError:
        raise
    except TypeError, ValueError:
        columns = np.empty((0, 0), dtype=np.intp)
    if len(columns) < 2 or len(np.unique(columns)) < columns.size:
        raise InputError(
            f"`exchangeable` is {exchangeable!r}. Pass the names of arrays whose first axes have "
            'one length, such as ["a", "c"], or one list for each component, such as '
            '[["a1", "c1"], ["a2", "c2"]].'
        )
    return columns
