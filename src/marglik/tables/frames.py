"""Columns of data frames, dicts and structured arrays."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from marglik.errors import InputError
from marglik.tables.arrow_reader import (
    convert_arrow_array,
    is_numeric_type,
    mark_numeric_codes,
    parse_typed_text,
)
from marglik.tables.cells import CellParser, Column

_FRAME_LIBRARIES = ("pandas", "polars")


@dataclass(frozen=True, slots=True)
class Frame:
    """A table in memory. `load_columns(indices)` evaluates only those columns."""

    names: tuple[str, ...]
    is_text: tuple[bool, ...]  # which columns may hold row labels
    load_columns: Callable[[Sequence[int]], list[Any]]
    row_labels: Sequence[str] | None = None  # a pandas index of text


def open_frame(data: Any) -> Frame:
    """Wrap a dict of columns, a structured array, or any frame that Narwhals supports."""
    fields = getattr(getattr(data, "dtype", None), "names", None)
    if keys := list(data if isinstance(data, Mapping) else fields or ()):
        return Frame(
            tuple(map(str, keys)),
            tuple(_is_text(data[key]) for key in keys),
            lambda indices: [data[keys[j]] for j in indices],
        )
    import narwhals as nw

    try:
        frame = nw.from_native(data, pass_through=True)
        if frame is data and hasattr(data, "column_names"):  # an Arrow record batch
            frame = nw.from_arrow(data, backend="pyarrow")
    except nw.exceptions.DuplicateError as error:
        raise InputError(f"The table repeats a column name. Rename all but one. {error}") from None
    if not isinstance(frame, nw.DataFrame | nw.LazyFrame) or not (schema := frame.collect_schema()):
        raise InputError(
            f"A {type(data).__name__} with no named columns is not a table. Pass a file path, "
            "a data frame, or a dict of columns."
        )
    keys = list(schema)

    def load_columns(indices: Sequence[int]) -> list[Any]:
        names = [keys[j] for j in indices]
        eager = frame.select(names).collect() if isinstance(frame, nw.LazyFrame) else frame
        return [eager.get_column(name).to_native() for name in names]

    index = nw.maybe_get_index(frame)
    return Frame(
        tuple(map(str, keys)),
        tuple(kind in (nw.String, nw.Object, nw.Categorical, nw.Enum) for kind in schema.values()),
        load_columns,
        list(map(str, index)) if index is not None and index.dtype.kind == "O" else None,
    )


def get_library_name(data: object) -> str:
    return type(data).__module__.partition(".")[0]


def convert_column(
    data: Any, name: str, cell_parser: CellParser, decimal: str | None, notes: list[str]
) -> Column:
    """Convert a list, an array or a series. Only a series needs Narwhals, so arrays load fast."""
    values, is_factor = _extract_values(data, name)
    types = set(map(type, values)) - {type(None)} if values.dtype.kind == "O" else set()
    if types and types <= {int, float, Decimal}:
        values = values.astype(np.float64)
    if values.dtype.kind in "fiub":
        return replace(cell_parser.convert_numbers(values), is_factor=is_factor)
    is_string = values.dtype.kind in "UT" or types == {str}
    column = parse_typed_text(_format_cells(values), name, cell_parser, decimal, notes, is_factor)
    return mark_numeric_codes(column) if is_string else column


def extract_cells(data: Any, name: str) -> list[str]:
    """Return a column's cells as text, with "" for a null."""
    return _format_cells(_extract_values(data, name)[0])


def _is_text(data: object) -> bool:
    if isinstance(data, list | tuple):
        return bool(data) and (isinstance(data[0], str) or isinstance(data[-1], str))
    return getattr(getattr(data, "dtype", None), "kind", None) in ("O", "U", "T")


def _format_cells(values: NDArray[np.generic]) -> list[str]:
    cells: Any = values if values.dtype.kind in "mM" else values.tolist()
    if (values.dtype.kind == "U" or set(map(type, cells)) == {str}) and "NaT" not in cells:
        return cast("list[str]", cells)
    return ["" if cell is None or (text := str(cell)) == "NaT" else text for cell in cells]


def _extract_values(data: Any, name: str) -> tuple[Any, bool]:
    """Return a 1-D array with NaN or `None` for nulls, and whether the type is categorical."""
    library = get_library_name(data)
    if library == "pyarrow":
        import pyarrow as pa

        array = data.combine_chunks() if isinstance(data, pa.ChunkedArray) else data
        is_factor = pa.types.is_dictionary(array.type)
        array = array.dictionary_decode() if is_factor else array
        if pa.types.is_floating(array.type):
            return array.to_numpy(zero_copy_only=False), is_factor
        if is_numeric_type(array.type):
            return convert_arrow_array(array, CellParser()).values, is_factor
        return np.fromiter(array.to_pylist(), object, len(array)), is_factor
    if library in _FRAME_LIBRARIES and len(getattr(data, "shape", ())) == 1:
        import narwhals as nw

        if library == "pandas":
            import pandas as pd

            data = pd.Series(data, copy=False)  # an Index or a Categorical is not a Series
        series = nw.from_native(data, series_only=True)
        if series.dtype.is_numeric() or series.dtype == nw.Boolean:
            numbers = series if series.dtype == nw.Float32 else series.cast(nw.Float64)
            return numbers.to_numpy(), False
        values = np.fromiter(series.to_list(), object, len(series))
        values[series.is_null().to_numpy()] = None
        return values, series.dtype in (nw.Categorical, nw.Enum)
    values = np.asarray(data)
    if values.ndim != 1:
        raise InputError(f"{name!r} has shape {values.shape}; pass one value for each row.")
    if np.ma.isMaskedArray(data):
        null: Any = np.nan if values.dtype.kind in "fiub" else None
        values = np.where(np.ma.getmaskarray(data), null, values)
    return values, False
