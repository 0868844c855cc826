"""The base class of targets built from a user's Python functions."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from marglik.errors import InputError
from marglik.model.likelihood import Likelihood
from marglik.model.target import Target
from marglik.numerics.arrays import Array, Indices
from marglik.results.layout import Layout

MAX_NDIM = 5000
# Of central differences, in working coordinates.
DIFFERENCE_STEP = 1e-6
_MAX_DIFFERENCE_VALUES = 2**17
Periodic = Sequence[str | int]


class FunctionTarget(Target):
    """A target whose likelihood is a user's function of `to_parameters(points)`."""

    def __init__(self, likelihood: Likelihood, layout: Layout, ndim: int) -> None:
        self.likelihood, self.layout, self.ndim = likelihood, layout, validate_ndim(ndim)
        likelihood.prepare(layout)
        self.vectorized, self.has_gradient = likelihood.is_batched, likelihood.is_differentiable
        self.noisy = likelihood.noisy

    def get_user_functions(self) -> dict[str, Callable[..., object]]:
        functions = {"likelihood": self.likelihood.function}
        if self.likelihood.constants:
            # A digest covers the arguments of a partial.
            functions["constants"] = partial(dict, self.likelihood.constants)
        return functions

    @property
    def derived_layout(self) -> Layout | None:
        return self.likelihood.derived_layout

    @derived_layout.setter
    def derived_layout(self, layout: Layout | None) -> None:
        self.likelihood.derived_layout = layout

    @np.errstate(all="ignore")
    def sample_auxiliary(self, rows: Array) -> Array:
        return self.likelihood.evaluate_derived(rows[:, :-1], self.layout)

    # Exploration visits extreme values deliberately; the evaluator validates the results.
    @np.errstate(all="ignore")
    def log_likelihood(self, points: Array) -> Array:
        return self.likelihood.evaluate(self.to_parameters(points), self.layout)

    def estimate_rounding_error(self, points: Array) -> float:
        if not self.likelihood.has_rounding_error:
            return 0.0
        return self.likelihood.estimate_rounding_error(self.to_parameters(points), self.layout)

    def log_base(self, points: Array) -> Array:
        """Return the part of the log density that is not the user's function."""
        return self.log_prior(points)

    @np.errstate(all="ignore")
    def gradient(self, points: Array) -> Array:
        parameter_gradient = self.likelihood.evaluate_gradient(
            self.to_parameters(points), self.layout
        )
        return self.pull_back_gradient(points, parameter_gradient)

    def pull_back_gradient(self, points: Array, parameter_gradient: Array) -> Array:
        """Return the gradient of the log density, given that of the user's function."""
        return self.difference_axes(points, parameter_gradient, np.arange(self.ndim))

    def difference_axes(self, points: Array, parameter_gradient: Array, axes: Indices) -> Array:
        """Return the columns `axes` of `pull_back_gradient`, at O(ndim) operations for each."""
        gradient = np.empty(len(points) * len(axes))
        batch_size = max(1, _MAX_DIFFERENCE_VALUES // self.ndim)
        for start in range(0, gradient.size, batch_size):
            indices = np.arange(start, min(start + batch_size, gradient.size))
            rows, columns = np.divmod(indices, len(axes))
            shifts = np.zeros((len(rows), self.ndim))
            shifts[np.arange(len(rows)), axes[columns]] = DIFFERENCE_STEP
            # Both sides share one call, since SciPy takes 1 ms to build a conditional prior.
            sides = np.vstack([points[rows] + shifts, points[rows] - shifts])
            differences = np.subtract(*np.split(self.to_parameters(sides), 2))
            changes = np.subtract(*np.split(self.log_base(sides), 2))
            gradient[indices] = np.vecdot(differences, parameter_gradient[rows]) + changes
        return gradient.reshape(len(points), len(axes)) / (2 * DIFFERENCE_STEP)


def validate_ndim(ndim: int) -> int:
    if not isinstance(ndim, int | np.integer) or not 0 <= ndim <= MAX_NDIM:
        raise InputError(
            f"The model has {ndim!r} parameters; ndim must be an integer from 0 to {MAX_NDIM}."
        )
    return int(ndim)


def make_flat_layout(size: int, names: Sequence[str] | None) -> Layout:
    """Return the layout of one array of parameters, optionally with `names`."""
    if names is None:
        return Layout.from_size(size)
    if isinstance(names, str) or len(names) != size or len(set(names)) != size:
        raise InputError(f"names must be a list of {size} different names, not {names!r}.")
    return Layout.from_shapes(dict.fromkeys(map(str, names), ()))


def resolve_periodic_columns(periodic: Periodic, layout: Layout) -> list[int]:
    """Return the columns for a list of names, labels and indices."""
    by_name = layout.unpack(np.arange(layout.size, dtype=float))
    columns: list[int] = []
    for item in [periodic] if isinstance(periodic, str | int) else periodic:
        if isinstance(item, str) and item in by_name:
            columns += by_name[item].astype(int).ravel().tolist()
        elif isinstance(item, str) and item in layout.labels:
            columns.append(layout.labels.index(item))
        elif isinstance(item, int | np.integer) and -layout.size <= item < layout.size:
            columns.append(int(item) % layout.size)
        else:
            raise InputError(
                f"periodic names {item!r}, which is not a parameter. Use one of "
                f"{', '.join(layout.names)}, or an index below {layout.size}."
            )
    return columns


def validate_periodic_axes(axes: Sequence[int], interval_axes: Sequence[int]) -> tuple[int, ...]:
    if not set(axes) <= set(interval_axes):
        raise InputError(
            "A periodic parameter needs a prior or bounds that span one period, such as "
            "stats.uniform(0, 2 * np.pi)."
        )
    return tuple(sorted(set(axes)))
