"""One fit or ranking for each group of a table's rows."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from marglik.errors import InputError
from marglik.families.summaries.row_reader import DataSelection, RowReader
from marglik.results.display import DisplayMixin
from marglik.results.records import describe_data_source

MAX_GROUPS = 10_000


@dataclass(frozen=True, eq=False, repr=False)
class Groups[Result: DisplayMixin](DisplayMixin, Mapping[str, Result]):
    """A mapping from each group's label to its result, in order of first appearance.

    Attributes
    ----------
    group_by : str
        The name of the column of labels.
    excluded : dict
        For each group that could not be fitted, the reason.
    notes : tuple of str
        Which rows of the table were left out.
    """

    group_by: str
    results: Mapping[str, Result]
    excluded: Mapping[str, str]
    notes: tuple[str, ...]
    source: str = ""

    def __getitem__(self, label: str) -> Result:
        return self.results[label]

    def __iter__(self) -> Iterator[str]:
        return iter(self.results)

    def __len__(self) -> int:
        return len(self.results)


def fit_groups[Result: DisplayMixin](
    data: object, group_by: str, options: Mapping[str, object], fit_group: Callable[..., Result]
) -> Groups[Result]:
    """Call `fit_group(rows, **options)` for each level of the column `group_by`."""
    from marglik.tables.cells import factorize_cells
    from marglik.tables.table import as_table

    if not isinstance(group_by, str):
        raise InputError("group_by must be the name of one column of a table.")
    selection = DataSelection.parse(options)
    values_name = selection.lower or selection.column
    used = [values_name, selection.upper, selection.weights, selection.status, group_by]
    names = [name for name in used if isinstance(name, str)] if values_name else None
    table = as_table(data, selection.table_options, columns=names)
    group_by = table.resolve_name(group_by)
    if table.resolve_name(values_name) == group_by:
        raise InputError(f"{group_by!r} holds the values, so group_by must name another column.")
    if selection.status is not None:
        # each failure label must occur in some group
        list(RowReader(table, selection, discrete=False))
    labels, index = factorize_cells(table.get_levels(group_by).tolist())
    if len(labels) > MAX_GROUPS:
        raise InputError(
            f"{group_by!r} has {len(labels):,} distinct values; group_by takes {MAX_GROUPS:,}."
        )
    rows = np.split(np.argsort(index, kind="stable"), np.cumsum(np.bincount(index))[:-1])
    results, excluded, notes = {}, {}, list(table.notes)
    for group, label in enumerate(labels):
        if not label:
            count = len(rows[group])
            notes.append(f"Left out {count:,} row{'s' * (count != 1)} with no {group_by!r}.")
            continue
        try:
            results[label] = fit_group(table.take(rows[group]), is_subset=True, **options)
        except InputError as error:
            excluded[label] = str(error)
    if not results:
        reason = next(iter(excluded.values()), "The column is empty.")
        raise InputError(f"No group of {group_by!r} could be fitted. {reason}")
    return Groups(group_by, results, excluded, tuple(notes), describe_data_source(data))
