"""Arrow readers for Parquet files and for blocks of regular delimited text."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from marglik.errors import InputError
from marglik.tables.blocks import MAX_LABEL_CELLS, RowBlock, TableFile
from marglik.tables.cells import CellParser, Column, factorize_cells
from marglik.tables.column_parser import ColumnParser
from marglik.tables.grid import Grid
from marglik.tables.header import create_cell_parser
from marglik.tables.options import TableOptions
from marglik.tables.summary_labels import find_summary_labels

if TYPE_CHECKING:
    import pyarrow as pa

_BATCH_CELLS = 2**18
_MAX_CODE_COUNT = 50
_FORMAT_SAMPLE_SIZE = 20_000
_LAST_LABEL_COUNT = 20
# Labels that begin a run of summary rows in the middle of a long file.
_SLOW_PATH_MARKERS = ("total", "sum", "gesamt", "mean", "average", "avg", "median", "mittelwert")


def open_parquet(file: BinaryIO, options: TableOptions) -> TableFile:
    import pyarrow as pa
    import pyarrow.parquet as pq

    corruption_message = "It is a corrupt or truncated Parquet file ({}). Write it again."
    try:
        # Buffered reads keep memory bounded however large a row group is.
        parquet = pq.ParquetFile(
            file, buffer_size=2**20, pre_buffer=False, page_checksum_verification=True
        )
    except (pa.ArrowException, OSError) as error:
        raise InputError(corruption_message.format(error)) from error
    schema = parquet.schema_arrow

    row_count, notes = parquet.metadata.num_rows, list[str]()
    # Parquet restores only string dictionaries, so pandas records its other categoricals.
    pandas_columns = (schema.pandas_metadata or {}).get("columns", ())
    categorical = {
        c.get("field_name") for c in pandas_columns if c.get("pandas_type") == "categorical"
    }
    label_names = [field.name for field in schema if _is_text_type(field.type)]
    if options.keep_totals:
        label_names = []
    is_small = row_count * len(label_names) <= MAX_LABEL_CELLS

    def convert_array(array: pa.Array, j: int) -> Column:
        name, cell_parser = schema.names[j], create_cell_parser(options, schema.names, j)
        is_factor = pa.types.is_dictionary(array.type) or name in categorical
        if pa.types.is_dictionary(array.type):
            array = array.dictionary_decode()
        if is_numeric_type(array.type):
            return replace(convert_arrow_array(array, cell_parser), is_factor=is_factor)
        cells = _list_cells(array)
        return mark_numeric_codes(
            parse_typed_text(cells, name, cell_parser, options.decimal, notes, is_factor)
        )

    def iter_blocks(column_indices: Sequence[int]) -> Iterator[RowBlock]:
        distinct, row = (
            list(dict.fromkeys([*(schema.names[j] for j in column_indices), *label_names])),
            1,
        )
        size = max(_BATCH_CELLS // len(distinct), 4096)
        try:
            for batch in parquet.iter_batches(size, columns=distinct, use_threads=False):
                columns = [convert_array(batch.column(schema.names[j]), j) for j in column_indices]
                texts: Iterator[pa.Array] = map(batch.column, label_names)
                labels = [
                    _list_cells(text) for text in texts if is_small or may_label_summaries(text)
                ]
                lines = range(row, row + len(batch))
                yield RowBlock(lines, columns, labels, is_last=lines.stop > row_count)
                row = lines.stop
        except (pa.ArrowException, OSError, KeyError) as error:
            raise InputError(corruption_message.format(error)) from error

    numeric = [
        is_numeric_type(field.type) and not field.name.startswith("__index_level_")
        for field in schema
    ]
    return TableFile(tuple(schema.names), tuple(numeric), iter_blocks, notes=notes, is_edited=False)


def may_label_summaries(values: object) -> bool:
    """Screen a long text column for summary labels, without converting it to Python strings."""
    import pyarrow as pa
    import pyarrow.compute as pc

    try:
        is_stream = hasattr(values, "__arrow_c_stream__")
        array = pa.chunked_array(values) if is_stream else pa.array(values, from_pandas=True)
        text = array.cast(pa.large_string())
    except pa.ArrowException:  # mixed types, as in a label below numbers
        return True
    pattern = rf"(?:{'|'.join(_SLOW_PATH_MARKERS)})(?:s|me)?\b"
    has_marker = pc.any(pc.match_substring_regex(text, pattern, ignore_case=True)).as_py()
    return bool(has_marker or find_summary_labels(_list_cells(text[-_LAST_LABEL_COUNT:])))


def parse_typed_text(
    cells: Sequence[str],
    name: str,
    cell_parser: CellParser,
    decimal: str | None,
    notes: list[str],
    is_factor: bool,
) -> Column:
    """Parse a column that a frame or a Parquet file stores as text or as a categorical."""
    if is_factor:
        return cell_parser.convert_levels(cells)
    parser = ColumnParser(cells[:_FORMAT_SAMPLE_SIZE], cell_parser, decimal, None)
    notes += [note for note in parser.describe_affix(name) if note not in notes]
    texts, codes = factorize_cells(cells)
    return parser.parse_cells(texts, keep_spellings=True)[codes]


def mark_numeric_codes(column: Column) -> Column:
    """Make a string column a factor if it repeats a few numeric codes, such as "1", "2", "3"."""
    if column.is_factor or column.affix or column.strings is not None:
        return column
    level_count = len(set(column.text.tolist()) - {""})
    return replace(column, is_factor=level_count <= min(_MAX_CODE_COUNT, len(column.values) / 2))


def convert_arrow_array(array: pa.Array, cell_parser: CellParser) -> Column:
    """Convert an Arrow array of a numeric type; nulls become NaN."""
    import pyarrow as pa

    if not (pa.types.is_floating(array.type) or pa.types.is_integer(array.type)):
        array = array.cast(pa.float64())
    # Read the buffers directly: `to_numpy` imports pandas, which takes longer than a small job.
    validity, data = array.buffers()
    start, stop = array.offset, array.offset + len(array)
    kind = "f" if pa.types.is_floating(array.type) else str(array.type)[0]
    values = np.frombuffer(data, f"{kind}{array.type.bit_width // 8}", stop)[start:]
    column = cell_parser.convert_numbers(values)
    if not array.null_count:
        return column
    present = np.unpackbits(np.frombuffer(validity, np.uint8), bitorder="little")[start:stop]
    return Column(np.where(present, column.values, np.nan))


def read_regular_text(
    text: str, separator: str, grid: Grid, column_indices: Sequence[int], lines: range
) -> RowBlock | None:
    """Parse `text` with Arrow; return `None` unless each line is a full row of plain numbers."""
    import pyarrow as pa
    from pyarrow import csv

    if "#" in text or _has_summary_label(text, grid):
        return None
    parsers = {j: grid.get_parser(j) for j in column_indices}
    types = {str(j): _choose_arrow_type(grid, j, separator) for j in column_indices}
    marks = {parsers[j].decimal_mark for j in column_indices if types[str(j)] == pa.float64()}
    if "," in marks and len(marks) > 1:
        return None
    try:
        table = csv.read_csv(
            pa.py_buffer(text.encode()),
            csv.ReadOptions(
                column_names=[str(j) for j in range(len(grid.header.names))],
                block_size=4 * len(text),
                use_threads=False,
            ),
            csv.ParseOptions(delimiter=separator, newlines_in_values=True),
            csv.ConvertOptions(
                column_types=types,
                include_columns=list(types),
                # Two consecutive spaces do not delimit an empty cell.
                null_values=["NA"] if separator == " " else ["", "NA"],
                decimal_point="," if "," in marks else ".",
            ),
        )
    except pa.ArrowException:
        return None
    if len(table) != len(lines) or (separator == " " and ("  " in text or "\n " in text)):
        return None
    columns = []
    for j in column_indices:
        array = table.column(str(j)).combine_chunks()
        if is_numeric_type(array.type):
            columns.append(convert_arrow_array(array, parsers[j].cell_parser))
            continue
        distinct = parsers[j].parse_cells(array.dictionary.to_pylist(), grid.keep_spellings)
        if grid.header.numeric[j] and distinct.strings is not None:
            return None  # a repeated header, or a summary label
        columns.append(
            distinct[convert_arrow_array(array.indices, CellParser()).values.astype(np.intp)]
        )
    return RowBlock(lines, columns)


def _choose_arrow_type(grid: Grid, j: int, separator: str) -> pa.DataType:
    """Return the type that Arrow can parse column j as, with no loss of information."""
    import pyarrow as pa

    parser = grid.get_parser(j)
    needs_spellings = parser.affix or (grid.keep_spellings and parser.may_be_factor)
    is_undecided = parser.decimal_mark is None and parser.has_points and separator == ";"
    if needs_spellings or is_undecided or not grid.header.numeric[j]:
        return pa.dictionary(pa.int32(), pa.string())
    # After integers alone, 1.200 may be 1200: as int64 it fails, and is examined cell by cell.
    return pa.int64() if parser.decimal_mark is None and not parser.has_points else pa.float64()


def _has_summary_label(text: str, grid: Grid) -> bool:
    if not any(letter in text for letter in "mMtTvV"):  # each label has one; numbers have none
        return False
    lowered = text.lower()
    return any(
        label in lowered and re.search(rf"{label}(?:s|me)?\b", lowered)
        for label in _SLOW_PATH_MARKERS
        if not any(label in level for level in grid.level_labels)
    )


def _list_cells(array: pa.Array) -> list[str]:
    return ["" if cell is None else str(cell) for cell in array.to_pylist()]


def _is_text_type(kind: pa.DataType) -> bool:
    from pyarrow import types

    predicates = (types.is_string, types.is_large_string, types.is_string_view, types.is_dictionary)
    return any(predicate(kind) for predicate in predicates)


def is_numeric_type(kind: pa.DataType) -> bool:
    from pyarrow import types

    predicates = (types.is_floating, types.is_integer, types.is_decimal, types.is_boolean)
    return any(predicate(kind) for predicate in predicates)
