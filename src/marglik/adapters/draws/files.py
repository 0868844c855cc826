"""Find the files of a run and dispatch each to the reader of its format."""

import glob
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from marglik.adapters.draws import cosmosis, montepython, polychord, ultranest
from marglik.adapters.draws.bilby import read_bilby_json
from marglik.adapters.draws.binary import read_hdf5, read_numpy
from marglik.adapters.draws.cmdstan import read_cmdstan
from marglik.adapters.draws.columns import ColumnRoles, convert_named_columns
from marglik.adapters.draws.cosmology import is_getdist_file, read_cobaya, read_getdist
from marglik.adapters.draws.sampler_output import SamplerOutput, concatenate_outputs
from marglik.errors import InputError
from marglik.methods.from_draws.chains import MIN_DRAWS
from marglik.numerics.arrays import Array
from marglik.storage.atomic import PathLike
from marglik.tables.options import TableOptions

_COBAYA_HEADER = re.compile(rb"(\xef\xbb\xbf)?\s*#\s*weight\s+minuslogpost\s")
_CMDSTAN_HEADER = re.compile(rb"(\xef\xbb\xbf)?\s*#\s*stan_version_major")
_BILBY_HEADER = re.compile(rb'(\xef\xbb\xbf)?\s*\{\s*"label"\s*:[^\n]*\s*"outdir"')


def read_draw_files(
    sources: Sequence[PathLike], roles: ColumnRoles, options: TableOptions
) -> SamplerOutput:
    """Each source is a file, a pattern, a run's directory, or the root of a run's files."""
    # A file named twice would count as an independent chain.
    paths = {path.resolve(): path for source in sources for path in _expand_path(os.fspath(source))}
    return concatenate_outputs([_read_file(path, roles, options) for path in paths.values()])


def _expand_path(source: str) -> list[Path]:
    path = Path(source)
    if path.is_dir():
        if ultranest_path := ultranest.find_ultranest_file(path):
            return [ultranest_path]
        chains = [p for p in path.glob("*.txt") if montepython.CHAIN_STEM.fullmatch(p.stem)]
        if chains:
            return sorted(chains)
    for root in (source, f"{path}{os.sep}"):
        if dead_path := polychord.find_dead_points_file(root):
            return [dead_path]
    if path.exists():
        return [path]
    pattern = re.compile(re.escape(path.name) + r"([._]\d+)?\.txt")
    paths = [other for other in path.parent.glob("*.txt") if pattern.fullmatch(other.name)]
    paths = paths or [Path(name) for name in glob.glob(str(path))]  # noqa: PTH207 (any pattern)
    if not paths:
        raise InputError(f"Cannot read {path}: no such file, and no chains with that root.")
    return sorted(paths)


def _read_file(path: Path, roles: ColumnRoles, options: TableOptions) -> SamplerOutput:
    if not path.is_file():  # a pipe would lose the bytes read to detect its format
        raise InputError(f"{path} is not a plain file. Pass the chains' files, or their root.")
    try:
        with path.open("rb") as file:
            prefix = file.read(1024)
        if prefix.startswith(b"\x89HDF"):
            return read_hdf5(path, roles)
        if prefix.startswith(b"\x93NUMPY") or path.suffix.lower() == ".npz":
            return read_numpy(path, roles)
        if _CMDSTAN_HEADER.match(prefix):
            return read_cmdstan(path)
        if _COBAYA_HEADER.match(prefix):
            return read_cobaya(path)
        if cosmosis.HEADER_PATTERN.match(prefix):
            return cosmosis.read_cosmosis(path)
        if cosmosis.SAMPLER_PATTERN.search(prefix):
            raise InputError(f"{path} is a CosmoSIS chain, but its first line is not its header.")
        if _BILBY_HEADER.match(prefix):
            return read_bilby_json(path)
        if polychord.is_polychord_or_multinest_file(path):
            return polychord.read_polychord_or_multinest(path)
        if path.name in ultranest.CHAIN_NAMES:
            return ultranest.read_ultranest_chain(path)
        if path.name.lower().endswith(".txt"):
            is_getdist = is_getdist_file(path)
            is_chain = is_getdist or montepython.CHAIN_STEM.fullmatch(path.stem)
            if is_chain and path.with_name("log.param").is_file():
                return montepython.read_montepython(path)
            if is_getdist:
                return read_getdist(path)
            if is_chain:
                raise InputError(f"{path} needs MontePython's log.param in the same directory.")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
    except MemoryError as error:
        raise InputError(f"{path} does not fit in memory. Thin the chains.") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}, or a file that describes it, is not UTF-8 text.") from error
    if path.suffix.lower() in (".nc", ".h5", ".hdf5", ".npy"):
        raise InputError(f"{path} is corrupt, or its content does not match its extension.")
    return _read_table(path, roles, options)


def _read_table(path: Path, roles: ColumnRoles, options: TableOptions) -> SamplerOutput:
    from marglik.tables.table import read_table

    table = read_table(path, options)

    def read_column(name: str) -> Array:
        try:
            values = table.get_numbers(name)
        except InputError as error:
            raise InputError(
                f"{error} If it is not a parameter, list the parameters in `columns`."
            ) from error
        if (missing := np.flatnonzero(np.isnan(values))).size:
            raise InputError(
                f"{name} has no value in {table.describe_row(int(missing[0]))}. Delete the row, or "
                "list the parameters in `columns`."
            )
        return values

    # A separator at the end of each row creates an empty column.
    names = [
        name for name in table.names if not len(table) or not table.get_missing_mask(name).all()
    ]
    # pandas and R save their row numbers in an unnamed column, which the table reader names "1".
    if names[:1] == ["1"] and table.is_numeric("1"):
        names = names if np.modf(table.get_numbers("1"))[0].any() else names[1:]
    if not roles.parameters and all(name.isdecimal() for name in names) and len(table) > MIN_DRAWS:
        for name in (name for name in names if name not in (roles.log_density, roles.weights)):
            values = read_column(name)
            if np.mean(np.diff(values) > 0) > 0.9 or np.mean(np.diff(values) < 0) > 0.9:
                raise InputError(
                    f"{path} has no header, and its column {name} is sorted, so it is not a "
                    "parameter. Restore the sampler's file name, or pass `columns`, `log_density` "
                    "and `weights` as column numbers."
                )
    output = convert_named_columns(names, read_column, roles)
    notes = (*table.notes, *output.draws.notes)
    return replace(output, draws=output.draws.replace(notes=notes))
