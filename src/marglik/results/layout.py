"""The mapping between named, possibly array-valued parameters and the columns of a matrix."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import product

import numpy as np
from numpy.typing import ArrayLike

from marglik.numerics.arrays import Array, as_array

type Coordinate = str | int | float


@dataclass(frozen=True, slots=True)
class Layout:
    """Parameter names and shapes. Arrays take consecutive columns, in row-major order."""

    names: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]
    # Dimension names by parameter, and labels by dimension. Neither affects the column order.
    dims: Mapping[str, tuple[str, ...]] = field(default_factory=dict, compare=False)
    coords: Mapping[str, tuple[Coordinate, ...]] = field(default_factory=dict, compare=False)

    @classmethod
    def from_shapes(cls, shapes: Mapping[str, tuple[int, ...]]) -> Layout:
        return cls(tuple(shapes), tuple(tuple(shape) for shape in shapes.values()))

    @classmethod
    def from_size(cls, size: int) -> Layout:
        """Return the layout of `size` unnamed parameters: x[0], x[1], …"""
        return cls(("x",), ((size,),))

    @property
    def size(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes)

    @property
    def labels(self) -> tuple[str, ...]:
        """One label for each column, such as `mu`, `theta[3]` or, with `coords`, `theta[north]`."""
        return self._format_labels(self.coords)

    @property
    def index_labels(self) -> tuple[str, ...]:
        """`labels` with zero-based indices in place of coordinates."""
        return self._format_labels({})

    def _format_labels(self, coords: Mapping[str, Sequence[Coordinate]]) -> tuple[str, ...]:
        labels: list[str] = []
        for name, shape in zip(self.names, self.shapes, strict=True):
            dims = self.dims.get(name, ("",) * len(shape))
            axes = [coords.get(dim, range(size)) for dim, size in zip(dims, shape, strict=True)]
            labels += (
                f"{name}[{','.join(map(str, index))}]" if shape else name
                for index in product(*axes)
            )
        return tuple(labels)

    def assign_coordinates(
        self,
        dims: Mapping[str, Sequence[str | None]],
        coords: Mapping[str, Iterable[object] | None],
    ) -> Layout:
        """Return this layout with dimension names and coordinate labels.

        Parameters
        ----------
        dims : mapping
            Dimension names by parameter, one for each axis; `None` for an unnamed axis. An
            entry for another parameter, or with another number of axes, is ignored.
        coords : mapping
            Labels by dimension name. A dimension keeps its indices if its labels are `None`,
            contain duplicates or differ in number from the axis length.
        """
        dimension_names: dict[str, tuple[str, ...]] = {}
        sizes: dict[str, int] = {}
        for name, shape in zip(self.names, self.shapes, strict=True):
            if not shape or len(dims.get(name, ())) != len(shape):
                continue
            axes: list[str] = []
            for axis, (dim, size) in enumerate(zip(dims[name], shape, strict=True)):
                is_valid = dim is not None and sizes.setdefault(dim, size) == size
                axes.append(str(dim) if is_valid else f"{name}_dim_{axis}")
            dimension_names[name] = tuple(axes)
        labels = {}
        for dim, size in sizes.items():
            if (coordinates := coords.get(dim)) is not None:
                values = tuple(map(_convert_coordinate, coordinates))
                if len(values) == len(set(map(str, values))) == size:
                    labels[str(dim)] = values
        return replace(self, dims=dimension_names, coords=labels)

    def unpack(self, values: Array) -> dict[str, Array]:
        """Split columns (..., size) into one array (..., *shape) for each name."""
        parts, start = {}, 0
        for name, shape in zip(self.names, self.shapes, strict=True):
            stop = start + math.prod(shape)
            parts[name] = values[..., start:stop].reshape(values.shape[:-1] + shape)
            start = stop
        return parts

    def pack(self, parts: Mapping[str, ArrayLike], n: int) -> Array:
        """Join one array (n, *shape) for each name into columns (n, size)."""
        columns = [
            as_array(parts[name]).reshape(n, math.prod(shape))
            for name, shape in zip(self.names, self.shapes, strict=True)
        ]
        return np.hstack([np.empty((n, 0)), *columns])

    def format_point(self, row: Array, max_items: int = 12) -> str:
        """Format the first `max_items` values of `row`, for error messages."""
        pairs = [f"{label}={value:.8g}" for label, value in zip(self.labels, row, strict=True)]
        return ", ".join(pairs[:max_items] + ["…"] * (len(pairs) > max_items)) or "(no parameters)"


def _convert_coordinate(value: object) -> Coordinate:
    """Return `value` as a JSON scalar: a built-in number, or else its text."""
    if isinstance(value, np.integer | np.floating) and not isinstance(value, np.timedelta64):
        return int(value) if isinstance(value, np.integer) else float(str(value))
    return value if isinstance(value, int | float) else str(value)
