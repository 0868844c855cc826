"""The data of a t test in row order, for the Bayes factor as the rows accumulate."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from marglik.numerics.arrays import Array, Indices


@dataclass(frozen=True, slots=True, eq=False)
class OrderedData:
    """One or two groups with no missing values, and the row index of each value."""

    groups: list[Array]
    row_indices: list[Indices]
    max_magnitude: float

    def iterate_prefixes(self, max_count: int) -> Iterator[list[Array]]:
        """Yield the groups up to each of at most `max_count` evenly spaced rows, and the last."""
        rows = np.unique(np.concatenate(self.row_indices))
        rows = rows[rows >= max(indices.min() for indices in self.row_indices)]
        selected = np.linspace(len(rows) - 1, 0, min(max_count, len(rows))).round().astype(int)
        for last_row in rows[selected[::-1]]:
            pairs = zip(self.groups, self.row_indices, strict=True)
            yield [group[indices <= last_row] for group, indices in pairs]
