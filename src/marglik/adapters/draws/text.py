"""A fast reader of the numeric rows and `#` comments that samplers write."""

import codecs
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from marglik.adapters.draws.sampler_output import require_size_within_limit
from marglik.errors import InputError
from marglik.numerics.arrays import Array

ENCODING = "utf-8-sig"
MAX_LINE_BYTES = 2**26
MAX_SIDECAR_BYTES = 2**20
_BLOCK_BYTES = 2**22
_THREAD_COUNT = 2
# A spreadsheet's error values also start with "#", but stand where a number should.
_COMMENT = re.compile(rb"#(?!N/A\b|(?:DIV/0|NULL|NUM|REF|VALUE)!|NAME\?)[^\n]*")
_NONBLANK_LINE = re.compile(rb'[^\s,"][^\n]*')
# Blank rows, trailing separators, and the opening quote that a spreadsheet puts before a comment.
_PADDING = re.compile(rb'(?<![ \t,])[ \t,]+$|^"$', re.MULTILINE)
# Fortran omits the E of a three-digit exponent.
_FORTRAN_EXPONENT = re.compile(rb"(?<=\d)(?=[+-]\d{3})")


@dataclass(frozen=True, slots=True)
class NumericText:
    """The contents of a chain's file."""

    comments: list[str]  # without the first "#"
    labels: list[str]  # empty without `has_header`
    rows: Array  # (n, k)


def read_numeric_text(
    path: Path, *, has_header: bool = False, is_csv: bool = False, allow_empty: bool = False
) -> NumericText:
    """Parse rows separated by whitespace, or by commas if `is_csv`."""
    import pyarrow as pa

    comments: list[str] = []
    labels: list[str] = []

    def iter_row_blocks() -> Iterator[bytes]:
        for block in _iter_blocks(path):
            if b"#" in block:
                comments.extend(match[1:].decode() for match in _COMMENT.findall(block))
                block = _COMMENT.sub(b"", block)
            if has_header and not labels and (header := _NONBLANK_LINE.search(block)):
                words = header[0].decode().rstrip(", ").split("," if is_csv else None)
                labels.extend(word.strip('" ') for word in words)
                block = block[header.end() :]
            if _NONBLANK_LINE.search(block):
                yield block

    def parse_rows(block: bytes) -> Array:
        try:
            return _parse_block(block, is_csv)
        except pa.ArrowInvalid:
            # Rewriting costs more than parsing, so only irregular blocks are rewritten.
            return _parse_block(_FORTRAN_EXPONENT.sub(b"E", _PADDING.sub(b"", block)), is_csv)

    # NumPy and Arrow release the GIL, so one block is prepared while another is parsed.
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        try:
            blocks = list(pool.map(parse_rows, iter_row_blocks(), buffersize=2 * _THREAD_COUNT))
        except pa.ArrowInvalid as error:
            raise _make_parse_error(path, str(error)[:200]) from error
    if len({block.shape[1] for block in blocks}) > 1:
        raise _make_parse_error(path, "the number of columns changes")
    if not blocks and not allow_empty:
        raise InputError(f"{path} holds no draws. Let the sampler run for longer.")
    return NumericText(comments, labels, np.concatenate(blocks) if blocks else np.empty((0, 0)))


def require_column_count(rows: Array, expected: int, path: Path) -> None:
    if rows.shape[1] != expected:
        raise InputError(f"{path} has {rows.shape[1]} columns, but its names imply {expected}.")


def read_sidecar_file(path: Path) -> str:
    """Read a small file that names a chain's columns or records its settings."""
    if path.stat().st_size > MAX_SIDECAR_BYTES:
        raise InputError(f"{path} is over 1 MiB, the limit for a file that describes a chain.")
    return path.read_text(ENCODING)


def _iter_blocks(path: Path) -> Iterator[bytes]:
    """Yield blocks of complete lines, each terminated by a line feed."""
    require_size_within_limit(path.stat().st_size // 8, path.name)
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            if len(rest := file.readline(MAX_LINE_BYTES)) == MAX_LINE_BYTES:
                raise InputError(f"{path} has a line of over {len(rest):,} bytes, the limit.")
            block = b"".join([block.removeprefix(codecs.BOM_UTF8), rest, b"\n"])
            yield block.replace(b"\r", b"\n")


def _parse_block(block: bytes, is_csv: bool) -> Array:
    import pyarrow as pa
    from pyarrow import csv

    first_row = match[0] if (match := _NONBLANK_LINE.search(block)) else b""
    column_count = first_row.count(b",") + 1 if is_csv else len(first_row.split())
    names = [str(index) for index in range(column_count)]
    # A trailing blank becomes an empty last field.
    padding = [] if is_csv or not first_row[-1:].isspace() else ["padding"]
    table = csv.read_csv(
        pa.BufferReader(block if is_csv else pa.py_buffer(_insert_commas(block))),
        csv.ReadOptions(column_names=names + padding, block_size=max(2**20, 8 * len(first_row))),
        convert_options=csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.float64()) | dict.fromkeys(padding, pa.string()),
            null_values=[],
        ),
    )
    if padding and "".join(table["padding"].unique().to_pylist()).strip():
        raise pa.ArrowInvalid("the number of columns changes")
    return np.column_stack([table[name].to_numpy() for name in names])


def _insert_commas(block: bytes) -> np.typing.NDArray[np.uint8]:
    """Replace the first blank after each field by a comma. pyarrow trims the other blanks."""
    data = np.frombuffer(block, np.uint8)
    is_separator = (data == ord(" ")) | (data == ord("\t"))
    is_separator[1:] &= data[:-1] > ord(" ")
    is_separator[0] = False
    return np.asarray(data + is_separator.view(np.uint8) * (np.uint8(ord(",")) - data))


def _make_parse_error(path: Path, cause: str) -> InputError:
    return InputError(
        f"Cannot read the draws in {path}: {cause}. Pass the file as the sampler wrote it; if it "
        "is truncated, delete the last line."
    )
