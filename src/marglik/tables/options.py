"""The options of the table reader."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from marglik.errors import InputError


@dataclass(frozen=True, slots=True)
class TableOptions:
    """Options that override the automatic detection of a table's format.

    Parameters
    ----------
    sheet : str, optional
        The name or one-based index of a workbook sheet.
    missing : sequence of str or dict, optional
        Additional missing-value codes: "999" for all columns, "age=999" for one, or a dict from
        column names to codes.
    decimal : {".", ","}, optional
        The decimal mark. By default it is detected.
    encoding : str, optional
        The text encoding. By default UTF-8, UTF-16, UTF-32 or cp1252 is detected.
    header_row : int, optional
        The one-based line number of the header, or 0 if there is none.
    keep_totals : bool
        Whether to read summary rows, such as totals and means, as data.
    keep_values : sequence of str or dict, optional
        Values to read as data, such as "income=9999" or "region=NA", in the format of `missing`.
    skip_rows : int, optional
        The number of rows to skip below the header. By default, survey question rows.

    Raises
    ------
    InputError
        If `decimal` is another string, or `header_row` or `skip_rows` is negative.

    Examples
    --------
    >>> import marglik as ml
    >>> ml.TableOptions(missing={"age": [999]}).missing
    ('age=999',)
    """

    sheet: str | None = None
    missing: tuple[str, ...] = ()
    decimal: str | None = None
    encoding: str | None = None
    header_row: int | None = None
    keep_totals: bool = False
    keep_values: tuple[str, ...] = ()
    skip_rows: int | None = None

    def __post_init__(self) -> None:
        for name in ("missing", "keep_values"):
            object.__setattr__(self, name, _normalize_codes(getattr(self, name)))
        if self.decimal not in (None, ".", ","):
            raise InputError(f"The decimal mark is {self.decimal!r}; pass '.' or ','.")
        if self.header_row is not None and self.header_row < 0:
            raise InputError(f"header_row is {self.header_row}; pass a line number, or 0 for none.")
        if self.skip_rows is not None and self.skip_rows < 0:
            raise InputError(f"skip_rows is {self.skip_rows}; pass a row count of 0 or more.")


def split_code(code: str) -> tuple[str | None, str]:
    """Split "age=999" into the column name and the value. "999" and "<=5" have no column."""
    match = re.fullmatch(r"(.*[^<>=])=(.+)", code)
    return (match[1].strip(), match[2].strip()) if match else (None, code.strip())


def _normalize_codes(codes: object) -> tuple[str, ...]:
    if isinstance(codes, Mapping):
        return tuple(f"{name}={code}" for name in codes for code in _normalize_codes(codes[name]))
    if isinstance(codes, Iterable) and not isinstance(codes, str):
        return tuple(map(str, codes))
    return () if codes is None else (str(codes),)
