"""Raw observations: exact or censored, with optional frequency weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from marglik.errors import InputError
from marglik.numerics.arrays import Array, Indices, Mask, as_array


def describe_index(index: int) -> str:
    return f"position {index}"


@dataclass(frozen=True, eq=False)
class Observations:
    """Rows of data. With `upper`, a row says that values < X ≤ upper, or X = values if equal."""

    values: Array
    weights: Array | None = None
    upper: Array | None = None
    describe_row: Callable[[int], str] = field(default=describe_index, repr=False)

    def __len__(self) -> int:
        return len(self.values)

    def __reduce__(self) -> tuple[type[Observations], tuple[Array, Array | None, Array | None]]:
        return Observations, (self.values, self.weights, self.upper)  # without describe_row

    @cached_property
    def n(self) -> float:
        return float(len(self) if self.weights is None else self.weights.sum())

    @property
    def counts(self) -> Array:
        return np.ones(len(self)) if self.weights is None else self.weights

    def take(self, rows: slice | Mask | Indices) -> Observations:
        """Select rows; `describe_row` still gives their original location."""
        size, describe_row = len(self), self.describe_row
        return Observations(
            self.values[rows],
            None if self.weights is None else self.weights[rows],
            None if self.upper is None else self.upper[rows],
            lambda i: describe_row(int(np.arange(size)[rows][i])),
        )

    def copy(self) -> Observations:
        """Copy the arrays, and drop the reference to the reader."""
        return concatenate_observations([self])

    @cached_property
    def exact(self) -> Observations:
        if self.upper is None:
            return Observations(self.values, self.weights)
        rows = self.take(self.values == self.upper)
        return Observations(rows.values, rows.weights)

    @cached_property
    def intervals(self) -> tuple[Array, Array, Array]:
        """The distinct censored rows: lower ends, upper ends and counts."""
        if self.upper is None:
            return np.empty(0), np.empty(0), np.empty(0)
        censored = self.values != self.upper
        ends = np.empty(int(censored.sum()), dtype=complex)  # sorts as pairs, and quickly
        ends.real, ends.imag = self.values[censored], self.upper[censored]
        distinct, index = np.unique(ends, return_inverse=True)
        counts = as_array(np.bincount(index, self.counts[censored]))
        return distinct.real.copy(), distinct.imag.copy(), counts

    @cached_property
    def censoring_counts(self) -> dict[str, float]:
        """The number of observations of each censoring type."""
        low, high, counts = self.intervals
        return {
            "exact": self.exact.n,
            "left": float(counts[np.isinf(low)].sum()),
            "right": float(counts[np.isinf(high)].sum()),
            "interval": float(counts[np.isfinite(low) & np.isfinite(high)].sum()),
        }

    def impute_censored(self) -> Observations:
        """Replace each interval by its midpoint or its finite end, for start points."""
        if self.upper is None:
            return self
        low = np.where(np.isinf(self.values), self.upper, self.values)
        high = np.where(np.isinf(self.upper), self.values, self.upper)
        return Observations(low / 2 + high / 2, self.weights)

    def compute_quantiles(self, levels: Sequence[float]) -> Array:
        return as_array(
            np.quantile(self.values, levels, weights=self.weights, method="inverted_cdf")
        )

    def aggregate_duplicates(self) -> Observations:
        """Convert exact integers to distinct values with counts."""
        low = self.values.min()
        if self.values.max() - low > 4 * len(self) + 1000:
            distinct, index = np.unique(self.values, return_inverse=True)
            return Observations(distinct, as_array(np.bincount(index, self.weights)))
        counts = np.bincount((self.values - low).astype(np.intp), self.weights)
        present = np.flatnonzero(counts)
        return Observations(present + low, as_array(counts[present]))

    def reject_rows(self, is_invalid: Mask, problem: str) -> None:
        """Raise if any row is marked, naming the first."""
        if is_invalid.any():
            row = int(np.argmax(is_invalid))
            value = f"value {self.values[row]:.15g}"
            if self.upper is not None and self.upper[row] != self.values[row]:
                value = f"interval ({self.values[row]:.15g}, {self.upper[row]:.15g}]"
            raise InputError(f"The {value} at {self.describe_row(row)} {problem}")


def concatenate_observations(samples: Sequence[Observations]) -> Observations:
    weights = upper = None
    if any(s.weights is not None for s in samples):
        weights = np.concatenate([s.counts for s in samples])
    if any(s.upper is not None for s in samples):
        upper = np.concatenate([s.values if s.upper is None else s.upper for s in samples])
    return Observations(np.concatenate([s.values for s in samples]), weights, upper)


def validate_observations(sample: Observations) -> Observations:
    """Raise `InputError` for invalid weights or intervals, and drop rows of weight zero."""
    if sample.upper is not None:
        sample.reject_rows(
            ~(sample.values <= sample.upper),
            "ends before it starts. Check that lower and upper are not swapped.",
        )
        sample.reject_rows(
            np.isinf(sample.values) & np.isinf(sample.upper),
            "has no finite end, so it carries no information. Remove the row.",
        )
        if (sample.values == sample.upper).all():
            sample = Observations(sample.values, sample.weights, None, sample.describe_row)
    if sample.weights is None:
        return sample
    sample.reject_rows(
        ~np.isfinite(sample.weights)
        | (sample.weights < 0)
        | (sample.weights != np.floor(sample.weights)),
        "has a weight that is not a count. Weights are frequencies: non-negative "
        "integers. Proportions or survey weights would give wrong standard errors.",
    )
    return sample if sample.weights.all() else sample.take(sample.weights > 0)
