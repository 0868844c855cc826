"""Stack a wide table, with one column for each condition, into a long one."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from marglik.errors import InputError
from marglik.numerics.arrays import as_array
from marglik.tables.cells import Column
from marglik.tables.table import Table

ROW_COLUMN = "row"
_SEPARATORS = re.compile(r"[_\s]+")
_OTHER_SEPARATORS = re.compile(r"[-_.:/\s]+")


def stack_columns(table: Table, wide: Sequence[str], within: Sequence[str], response: str) -> Table:
    """Return a table with a row for each cell of the `wide` columns.

    Its columns are `response`, the `within` factors, the other columns of `table`, and "row",
    which numbers the original rows, unless `table` has a column of that name.
    """
    stacked = list(dict.fromkeys(map(table.resolve_name, wide)))
    if len(stacked) < max(len(wide), 2) or not within:
        raise InputError(
            "A wide table needs `wide`, two or more distinct response columns, and `within`, the "
            "names of the factors that distinguish them."
        )
    kept = [name for name in table.names if name not in stacked]
    existing = {name.casefold() for name in kept}
    for name in (response, *within):
        if name.casefold() in existing:
            raise InputError(
                f"The name {name!r} is already in use. The response and each `within` factor of a "
                "wide table need a new name."
            )
        existing.add(name.casefold())
    levels = _split_column_names(stacked, within)
    values = as_array(np.column_stack([table.get_numbers(name) for name in stacked])).ravel()
    rows = np.arange(len(table)).repeat(len(stacked))
    long_table = table.take(rows)
    columns = {name: long_table.get_column(name) for name in kept} | {response: Column(values)}
    for name, factor_levels in zip(within, zip(*levels, strict=True), strict=True):
        strings = np.tile(np.array(factor_levels, dtype=object), len(table))
        columns[name] = Column(np.full(len(rows), np.nan), strings, is_factor=True)
    if ROW_COLUMN not in existing:
        columns[ROW_COLUMN] = Column(as_array(rows + 1), is_factor=True)
    note = f"The columns {', '.join(stacked)} were stacked as {response}, by {', '.join(within)}."
    return replace(
        long_table,
        names=tuple(columns),
        columns=tuple(columns.values()),
        notes=(*table.notes, note),
    )


def _split_column_names(names: Sequence[str], within: Sequence[str]) -> list[list[str]]:
    """Return each column's level of each factor: the parts of its name that vary."""
    if len(within) == 1:
        return [[name] for name in names]
    for separators in (_SEPARATORS, _OTHER_SEPARATORS):
        parts = [separators.split(name.casefold()) for name in names]
        if len(set(map(len, parts))) == 1:
            varying = [
                index for index, row in enumerate(zip(*parts, strict=True)) if len(set(row)) > 1
            ]
            if len(varying) == len(within):
                return [[row[index] for index in varying] for row in parts]
    raise InputError(
        f"The names {', '.join(names[:8])} do not split into levels of the {len(within)} `within` "
        f"factors. Name each column {'_'.join(f'<{name}>' for name in within)}."
    )
