"""Columns of numbers from tables of any length, in bounded memory."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from marglik.errors import InputError
from marglik.numerics.arrays import Array, Indices
from marglik.tables.blocks import RowBlock, TableFile
from marglik.tables.cells import StringArray, format_non_numeric_message
from marglik.tables.header import create_cell_parser, find_column
from marglik.tables.missing_codes import MissingCodeDetector
from marglik.tables.options import TableOptions
from marglik.tables.sources import TableSource, read_blocks


@dataclass(frozen=True, slots=True)
class Chunk:
    """Consecutive rows, as one array per selected column. The arrays may be read-only."""

    values: tuple[Array, ...]
    text: tuple[StringArray, ...]
    _line_numbers: Indices | range
    _location_template: str

    def describe_row(self, i: int) -> str:
        """Return the location of row `i` of this chunk, for error messages."""
        return self._location_template.format(self._line_numbers[i])


class ColumnStream:
    """One pass over some columns; `None` selects a table's only numeric column.

    The columns in `text` are returned as strings.
    Rows with a missing value are counted and, unless `keep_missing`, dropped. The counts and
    `notes` are complete once the pass has ended.
    """

    def __init__(
        self,
        source: TableSource,
        columns: Sequence[str | None] = (None,),
        options: TableOptions | None = None,
        *,
        text: Sequence[str] = (),
        keep_missing: bool = False,
    ) -> None:
        self._source, self._columns = source, (*columns, *text)
        self._numeric_count, self._keep_missing = len(columns), keep_missing
        self._options = options or TableOptions()
        self.names: tuple[str, ...] = ()
        self.notes: tuple[str, ...] = ()
        self.n_rows = self.n_missing = 0

    def __iter__(self) -> Iterator[Chunk]:
        notes: list[str] = []
        self.n_rows = self.n_missing = 0
        for location_template, block in self._read_checked_blocks(notes):
            # A minimum is NaN if any value is, and costs less than a mask.
            if len(block.line_numbers) and any(np.isnan(c.values.min()) for c in block.columns):
                missing = np.any([column.is_missing for column in block.columns], axis=0)
                self.n_missing += int(missing.sum())
                block = block if self._keep_missing else block[~missing]
            self.n_rows += len(block.line_numbers)
            if len(block.line_numbers):
                values = tuple(column.values for column in block.columns[: self._numeric_count])
                text = tuple(column.text for column in block.columns[self._numeric_count :])
                yield Chunk(values, text, block.line_numbers, location_template)
        if not self.n_rows:
            listed = ", ".join(map(repr, self.names))
            raise InputError(f"No row has a value in {listed} ({self.n_missing:,} are missing).")
        if self.n_missing and not self._keep_missing:
            notes.append(format_missing_rows_note(self.n_missing, self.n_rows))
        self.notes = tuple(notes)

    def _read_checked_blocks(self, notes: list[str]) -> Iterator[tuple[str, RowBlock]]:
        """Yield each block after reading the next, so that a code raises before the last block."""
        self._detectors: list[MissingCodeDetector] = []
        has_text = len(self._columns) > self._numeric_count
        pending = None
        for location_template, block in read_blocks(
            self._source, self._options, self._select_columns, notes, has_text
        ):
            self._reject_non_numeric(block, location_template)
            chunk = Chunk((), (), block.line_numbers, location_template)
            for detector, column in zip(self._detectors, block.columns, strict=False):
                detector.add_values(column.values, chunk.describe_row)
            if pending:
                yield pending
            pending = location_template, block
        for detector, name in zip(self._detectors, self.names, strict=False):
            if message := detector.describe_code(name):
                raise InputError(message)
        if pending:
            yield pending

    def _select_columns(self, file: TableFile) -> list[int]:
        # Later files must have the columns selected in the first file.
        requested_names = self.names or self._columns
        column_indices = [find_column(file.names, name, file.numeric) for name in requested_names]
        self.names = self.names or tuple(file.names[j] for j in column_indices)
        self._detectors = self._detectors or [
            MissingCodeDetector(create_cell_parser(self._options, file.names, j).kept_numbers)
            for j in column_indices[: self._numeric_count]
        ]
        return column_indices

    def _reject_non_numeric(self, block: RowBlock, location_template: str) -> None:
        for name, column in zip(self.names[: self._numeric_count], block.columns, strict=False):
            if column.strings is not None and column.is_string.any():
                i = int(column.is_string.argmax())
                location = location_template.format(block.line_numbers[i])
                raise InputError(
                    format_non_numeric_message(column.strings[i], name, location, column.affix)
                )


def format_missing_rows_note(n_missing: int, n_used: int) -> str:
    rows = "1 row" if n_missing == 1 else f"{n_missing:,} rows"
    return f"Left out {rows} with a missing value; {n_used:,} used."
