"""Allow a file to be replaced only if it is an earlier output of the same kind."""

import os
import re
import zipfile
import zlib
from contextlib import suppress
from pathlib import Path

from marglik.errors import InputError
from marglik.storage.atomic import PathLike

# For image formats in which Matplotlib records no creator.
FIGURE_SIGNATURE = "marglik figure"
SIGNATURE_BYTES = 4096
MAX_HEADER_PREFIX_BYTES = 1024

# Each pattern is matched against the first and last SIGNATURE_BYTES of the file, concatenated.
_PATTERNS = {
    "report": rb"<!doctype html>.*<footer>\s*marglik \d",
    "figure": (
        rb"\x89PNG.{,200}Software\x00Matplotlib"
        # The binary comment of Matplotlib's PDF backend. Its creator field is not enough: that
        # is copied into every LaTeX document that includes a figure.
        rb"|%PDF-1\.\d\n%\xac\xdc \xab\xba"
        rb"|<\?xml.{,1000}<dc:title>Matplotlib v"
        rb"|(%!PS.{,400})?%% ?Creator: Matplotlib"
        rb"|.*" + FIGURE_SIGNATURE.encode()
    ),
}


def require_replaceable(path: PathLike, kind: str) -> None:
    """Raise `InputError` if `path` is a non-empty regular file that is not of `kind`.

    `kind` is "report", "figure", or the kind of an archive, such as "evidence".
    """
    destination = Path(path)
    try:
        if not destination.is_file() or not destination.stat().st_size:
            return
        if kind in _PATTERNS:
            matches = re.match(_PATTERNS[kind], _read_ends(destination), re.DOTALL) is not None
        else:
            matches = _read_archive_kind(destination) == kind
    except OSError as error:
        raise InputError(f"Cannot write {os.fspath(path)}: {error.strerror or error}.") from error
    if not matches:
        raise InputError(
            f"Writing {os.fspath(path)} would destroy a file that is not a marglik {kind} file. "
            "It is unchanged. Choose another name, or delete the file first."
        )


def _read_ends(path: Path) -> bytes:
    with path.open("rb") as file:
        head = file.read(SIGNATURE_BYTES)
        file.seek(max(len(head), path.stat().st_size - SIGNATURE_BYTES))
        tail = file.read()
    if path.suffix.lower() == ".svgz":
        with suppress(zlib.error):
            return zlib.decompressobj(wbits=31).decompress(head, SIGNATURE_BYTES)
    return head + tail


def _read_archive_kind(path: Path) -> str | None:
    """Read the first field of the JSON header, without loading any array."""
    try:
        with zipfile.ZipFile(path) as archive, archive.open("header.npy") as member:
            prefix = member.read(MAX_HEADER_PREFIX_BYTES)
    except zipfile.BadZipFile, zlib.error, EOFError, KeyError, RuntimeError:
        return None
    # NumPy stores the ASCII header as UTF-32.
    match = re.search(rb'\{"marglik": "(\w+)"', prefix.replace(b"\0", b""))
    return None if match is None else match[1].decode()
