"""Atomic file replacement."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from marglik.errors import InputError

PathLike = str | os.PathLike[str]


@contextmanager
def write_atomically(path: PathLike) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces `path` only once it is complete."""
    destination = Path(path)
    try:
        # A pipe or a device has no content to keep, and must not be replaced by a file.
        is_special_file = destination.exists() and not destination.is_file()
        with (
            destination.open("wb")
            if is_special_file
            else _open_replacement(destination.resolve()) as file
        ):
            yield file
    except OSError as error:
        raise InputError(
            f"Cannot write {os.fspath(path)}: {error.strerror or error}. "
            "Choose a writable directory with free space; any earlier file is unchanged."
        ) from error


@contextmanager
def _open_replacement(destination: Path) -> Iterator[BinaryIO]:
    partial = destination.with_name(f".{destination.name[:50]}.{secrets.token_hex(4)}.partial")
    file = partial.open("xb")
    try:
        with file:
            if destination.exists():  # enforce and copy its permissions
                destination.open("ab").close()
                shutil.copymode(destination, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(destination)
    finally:
        partial.unlink(missing_ok=True)
