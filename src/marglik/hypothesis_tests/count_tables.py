"""A `CountTable` from an array of counts, or from the columns of a table."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from marglik.conjugate.validation import COUNT, InvalidValueError
from marglik.errors import InputError
from marglik.hypothesis_tests.contingency import MAX_CELLS, CountTable
from marglik.numerics.arrays import Array, Indices, freeze_array
from marglik.regression_models.variables import encode_factor
from marglik.tables.stream import format_missing_rows_note
from marglik.tables.table import Table


def validate_counts(counts: ArrayLike) -> CountTable:
    """Validate an array, or a pandas cross-tabulation, whose labels are kept."""
    values = COUNT("counts", counts)
    _validate_shape(values.shape)
    is_frame = hasattr(counts, "index") and hasattr(counts, "columns")
    rows, columns = (
        tuple(map(str, getattr(counts, axis) if is_frame else range(1, size + 1)))
        for axis, size in zip(("index", "columns"), values.shape, strict=True)
    )
    _reject_margins(values)
    return CountTable(freeze_array(values), rows, columns)


def cross_tabulate(
    table: Table, rows: str, columns: str, weights: str | None
) -> tuple[CountTable, list[str]]:
    """Count the rows of `table` by two factors. Also returns a note on incomplete rows."""
    names = [table.resolve_name(name) for name in (rows, columns, weights) if name is not None]
    if len(set(names)) < len(names):
        raise InputError(f"rows, columns and weights must be different columns; they are {names}.")
    present = np.flatnonzero(~np.any([table.get_missing_mask(name) for name in names], axis=0))
    first, second = (encode_factor(name, table, present) for name in names[:2])
    shape = len(first.levels), len(second.levels)
    _validate_shape(shape, f"{names[0]!r} by {names[1]!r}")
    increments = None if weights is None else _read_counts(table, weights, present)
    cells = first.codes * shape[1] + second.codes
    counts = np.bincount(cells, increments, shape[0] * shape[1]).reshape(shape)
    missing_count = len(table) - len(present)
    notes = [format_missing_rows_note(missing_count, len(present))] * (missing_count > 0)
    variables = names[0], names[1]
    return CountTable(freeze_array(counts), first.levels, second.levels, variables), notes


def read_count_columns(table: Table, rows: str | None, columns: Sequence[str]) -> CountTable:
    """Read a table that is already cross-tabulated, with row labels in the column `rows`."""
    names = tuple(table.resolve_name(name) for name in columns)
    if len(set(names)) < len(names):
        raise InputError(f"columns repeats a column: {', '.join(names)}. Name each once.")
    _validate_shape((len(table), len(names)))
    counts = np.column_stack([_read_counts(table, name, np.arange(len(table))) for name in names])
    _reject_margins(counts)
    labels = range(1, len(table) + 1) if rows is None else table.get_text(rows).tolist()
    return CountTable(freeze_array(counts), tuple(map(str, labels)), names)


def _read_counts(table: Table, name: str, rows: Indices) -> Array:
    try:
        return COUNT(name, table.get_numbers(name)[rows])
    except InvalidValueError as error:
        location = table.describe_row(int(rows[error.index[0]]))
        reason = error.reason.replace("is nan", "is missing")
        raise InputError(f"At {location}, the count in {name!r} {reason}") from error


def _validate_shape(shape: tuple[int, ...], name: str = "counts") -> None:
    if len(shape) != 2 or min(shape) < 2 or shape[0] * shape[1] > MAX_CELLS:
        raise InputError(
            f"{name} has shape {shape}; a contingency table needs at least 2 rows and 2 columns, "
            f"and at most {MAX_CELLS:,} cells."
        )


def _reject_margins(counts: Array) -> None:
    has_totals = all((axis[-1] == axis[:-1].sum(axis=0)).all() for axis in (counts, counts.T))
    if min(counts.shape) > 2 and counts.any() and has_totals:
        raise InputError(
            "The last row and the last column of counts are the totals of the others. Remove "
            "them; if they are data, reorder the rows."
        )
