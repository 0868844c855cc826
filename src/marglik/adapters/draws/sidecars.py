"""Readers of the small files that accompany a text chain: names, ranges and the run's log Z."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from marglik.adapters.draws.columns import Range
from marglik.adapters.draws.text import read_sidecar_file
from marglik.errors import InputError
from marglik.methods.from_draws.nested_run import NestedRun
from marglik.results.layout import Layout

_NUMBER = r"([-+]?\d+\.?\d*(?:[eE][-+]?\d+)?)"
# File suffix: the sampler, and the pattern of its global log Z and standard error.
_SUMMARY_FORMATS = {
    ".stats": ("PolyChord", rf"log\(Z\)\s*=\s*{_NUMBER}\s*\+/-\s*{_NUMBER}"),
    "stats.dat": ("MultiNest", rf"Global Log-Evidence\s*:\s*{_NUMBER}\s*\+/-\s*{_NUMBER}"),
    ".logZ": ("PolyChord", rf"(?m)^logZ:\s*{_NUMBER}\s*logZstd:\s*{_NUMBER}"),
}


def get_chain_roots(path: Path) -> tuple[str, str]:
    """Return the possible roots of a chain named root.txt, root_1.txt or root.1.txt."""
    stem = str(path).removesuffix(path.suffix)
    return stem, re.sub(r"[._]\d+$", "", stem)


def find_sidecar_file(path: Path, suffix: str) -> Path | None:
    """Find root + `suffix` for the chain at `path`."""
    return _find_file([root + suffix for root in get_chain_roots(path)])


def read_nested_summary(root: str) -> NestedRun | None:
    """Return the run recorded in a PolyChord, MultiNest or Cobaya summary with this `root`."""
    for suffix, (sampler, pattern) in _SUMMARY_FORMATS.items():
        if (path := Path(root + suffix)).is_file():
            with path.open("rb") as file:  # the global value precedes any number of modes
                match = re.search(pattern, file.read(4096).decode(errors="replace"))
            return (
                NestedRun(sampler, float(match[1]), float(match[2]))
                if match
                else NestedRun(sampler)
            )
    return None


def read_sampled_columns(
    root: str, parameter_count: int, chain_path: Path
) -> tuple[list[int], list[str], list[Range]]:
    """Return the indices, labels and bounds of the sampled columns among `parameter_count`."""
    roots = (root, root.rstrip("_-"))
    names = list(Layout.from_size(parameter_count).labels)
    if names_path := _find_file([root + ".paramnames" for root in roots]):
        names = read_parameter_names(names_path)
    if len(names) != parameter_count:
        raise InputError(
            f"{chain_path} has {parameter_count} parameter columns, but {names_path} names "
            f"{len(names)}."
        )
    ranges: dict[str, Range] = {}
    if ranges_path := _find_file([root + ".ranges" for root in roots]):
        try:
            for name, *limits in _read_tokens(ranges_path):
                low, high = (None if limit == "N" else float(limit) for limit in limits[:2])
                ranges[name] = low, high
        except ValueError as error:
            raise InputError(f"{ranges_path} must hold rows of name, low and high.") from error
    return select_sampled_columns(names, ranges)


def select_sampled_columns(
    names: Sequence[str], ranges: Mapping[str, Range]
) -> tuple[list[int], list[str], list[Range]]:
    """Exclude derived parameters, whose names end in "*", and fixed ones, with equal limits."""
    fixed = {name for name, (low, high) in ranges.items() if low is not None and low == high}
    indices = [i for i, name in enumerate(names) if not name.endswith("*") and name not in fixed]
    labels = [names[index] for index in indices]
    return indices, labels, [ranges.get(label, (None, None)) for label in labels]


def read_parameter_names(path: Path) -> list[str]:
    return [words[0] for words in _read_tokens(path)]


def _find_file(names: Sequence[str]) -> Path | None:
    return next((Path(name) for name in names if Path(name).is_file()), None)


def _read_tokens(path: Path) -> list[list[str]]:
    lines = read_sidecar_file(path).splitlines()
    return [words for line in lines if (words := line.partition("#")[0].split())]
