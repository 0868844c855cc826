"""Read blocks of rows from paths, globs and standard input, in any supported format."""

import glob
import gzip
import io
import math
import os
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from marglik.errors import InputError
from marglik.storage.atomic import PathLike
from marglik.tables.arrow_reader import open_parquet
from marglik.tables.blocks import RowBlock, TableFile
from marglik.tables.options import TableOptions
from marglik.tables.text_reader import open_text
from marglik.tables.totals import drop_total_rows
from marglik.tables.workbook_reader import MAX_UNPACKED_BYTES, open_workbook

TableSource = PathLike | Sequence[PathLike]

_ENCODINGS = ["utf_32", "utf_16", "utf_8", "cp1252"]
_ENCODING_SAMPLE_BYTES = 2**20


def expand_paths(source: TableSource) -> list[str]:
    """Return the distinct paths in `source`. An existing name is not expanded as a glob."""
    paths: dict[str, str] = {}
    for item in [source] if isinstance(source, str | os.PathLike) else source:
        name = os.path.expanduser(item)  # noqa: PTH111 (Path would rewrite the user's spelling)
        exists = name == "-" or os.path.lexists(name)
        matches = [name] if exists else sorted(glob.glob(name, recursive=True))  # noqa: PTH207
        if not matches:
            raise InputError(f"There is no file {name}. Check the name and the directory.")
        paths |= {os.path.realpath(path): path for path in matches}
    if not paths:
        raise InputError("The list of files is empty.")
    return list(paths.values())


def read_blocks(
    source: TableSource,
    options: TableOptions,
    select_columns: Callable[[TableFile], Sequence[int]],
    notes: list[str],
    keep_spellings: bool = True,
) -> Iterator[tuple[str, RowBlock]]:
    """Yield a row location template and a block of the columns that `select_columns` returns."""
    paths = expand_paths(source)
    for path in paths:
        label = "standard input" if path == "-" else path
        with _translate_read_errors(label, options), ExitStack() as stack:
            file = _open_table(path, options, stack, keep_spellings)
            column_indices = select_columns(file)
            location_template = f"{file.unit} {{}} of {label.replace('{', '{{').replace('}', '}}')}"
            for block in (
                file.read_blocks(column_indices)
                if options.keep_totals
                else drop_total_rows(file, column_indices)
            ):
                yield location_template, block
        notes += [f"{label}: {note}" if len(paths) > 1 else note for note in file.notes]


def _open_table(
    path: str, options: TableOptions, stack: ExitStack, keep_spellings: bool
) -> TableFile:
    """Open a table, detecting its format from the content."""
    file: Any = sys.stdin.buffer if path == "-" else Path(path).open("rb")  # noqa: SIM115
    if path != "-":
        stack.enter_context(file)
    if not hasattr(file, "peek"):
        file = io.BufferedReader(file)
        stack.callback(file.detach)
    if file.peek(2).startswith(b"\x1f\x8b"):
        file = stack.enter_context(gzip.GzipFile(fileobj=file))
    start = file.peek(4)[:4]
    if start in (b"PAR1", b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        if isinstance(file, gzip.GzipFile) or not file.seekable():
            file = _read_into_memory(file)
        if start == b"PAR1":
            return open_parquet(file, options)
        return open_workbook(file, options)
    file = io.BufferedReader(file, _ENCODING_SAMPLE_BYTES)
    stack.callback(file.detach)  # standard input stays open
    encoding = options.encoding or _detect_encoding(file.peek(_ENCODING_SAMPLE_BYTES))
    try:
        text = io.TextIOWrapper(file, encoding=encoding)
    except LookupError:
        raise InputError(f"{encoding!r} is not a known encoding. Try cp1252 or utf-16.") from None
    stack.callback(text.detach)
    return open_text(text, options, keep_spellings)


def _detect_encoding(sample: bytes) -> str:
    from charset_normalizer import from_bytes

    if len(sample) == _ENCODING_SAMPLE_BYTES:  # end on a character boundary
        end = next((i for i in range(len(sample), 0, -4) if sample[i - 1] < 128), 0)
        sample = sample[:end]
    # Tables have too little prose for the language scores, so the candidates rank in fixed order.
    matches = from_bytes(sample, cp_isolation=_ENCODINGS, threshold=math.inf)
    encoding = min((match.encoding for match in matches), key=_ENCODINGS.index, default="utf_8")
    return "utf_8_sig" if encoding == "utf_8" else encoding


def _read_into_memory(stream: BinaryIO) -> io.BytesIO:
    buffer = io.BytesIO()
    while block := stream.read(2**24):
        buffer.write(block)
        if buffer.tell() > MAX_UNPACKED_BYTES:
            raise InputError(
                "It is over 1 GiB, the limit when gzipped or piped. Pass the uncompressed file."
            )
    buffer.seek(0)
    return buffer


@contextmanager
def _translate_read_errors(label: str, options: TableOptions) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{label}: {error}") from error
    except UnicodeError as error:
        raise InputError(
            f"{label} cannot be decoded as {options.encoding or 'its first lines are'}. "
            "Save it as CSV UTF-8, or name its encoding, as in --encoding cp1252."
        ) from error
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{label} is corrupt or truncated ({error}). Copy it again.") from error
    except IsADirectoryError as error:
        raise InputError(f"{label} is a directory. Pass its files, as '{label}/*.csv'.") from error
    except OSError as error:
        raise InputError(f"Cannot read {label}: {error.strerror or error}.") from error
