"""Reader of MontePython's chains and their log.param."""

import re
from contextlib import suppress
from pathlib import Path

from marglik.adapters.draws.columns import Range, make_labeled_draws
from marglik.adapters.draws.sampler_output import SamplerOutput
from marglik.adapters.draws.sidecars import (
    find_sidecar_file,
    read_parameter_names,
    select_sampled_columns,
)
from marglik.adapters.draws.text import read_numeric_text, read_sidecar_file, require_column_count
from marglik.errors import InputError

CHAIN_STEM = re.compile(r"\d{4}-\d\d-\d\d_\d+__\d+")
_CHAIN_ROOT = re.compile(r"\d{4}-\d\d-\d\d_\d+_(_\d+|$)")
TEMPERATURE_MESSAGE = (
    "MontePython does not record its -T, and divides the stored log-likelihoods by it. Pass "
    "temperature=1 (--temperature 1) for an ordinary run, or the value of -T."
)
# data.parameters[name] = [mean, min, max, sigma, scale, role, ...]. The file is never executed.
_PARAMETER = re.compile(
    r"""^[ \t]*data\.parameters\[['"]([^'"\n]+)['"]\][ \t]*=[ \t]*\[([^\]\n]*)\]""", re.MULTILINE
)
_DERIVED_ROLES = ("derived", "derived_lkl")


def read_montepython(path: Path) -> SamplerOutput:
    """Read a chain beside a log.param. Values stay divided by their `scale`, as stored."""
    settings_path = path.with_name("log.param")
    columns: dict[str, list[str]] = {role: [] for role in ("varying", *_DERIVED_ROLES)}
    ranges: dict[str, Range] = {}
    for name, text in dict(_PARAMETER.findall(read_sidecar_file(settings_path))).items():
        name, items = re.sub("[$*&]", "", name), [item.strip("'\" \t") for item in text.split(",")]
        if len(items) < 6:
            raise InputError(f"In {settings_path}, the entry of {name} has fewer than 6 items.")
        if items[5] in _DERIVED_ROLES:
            columns[items[5]].append(name)
        elif _parse_number(items[3]) != 0:
            columns["varying"].append(name)
            # The integer -1 means no limit, and -1.0 is a limit.
            low, high = (None if item == "-1" else _parse_number(item) for item in items[1:3])
            ranges[name] = low, high
    names = [name for group in columns.values() for name in group]
    derived = set(names) - set(ranges)
    if names_path := find_sidecar_file(path, ".paramnames"):
        names = read_parameter_names(names_path)
    rows = read_numeric_text(path).rows
    require_column_count(rows, 2 + len(names), path)
    indices, labels, bounds = select_sampled_columns(
        [f"{name}*" if name in derived else name for name in names], ranges
    )
    draws = make_labeled_draws(
        labels, rows[:, 2:][:, indices], bounds, log_density=-rows[:, 1], weights=rows[:, 0]
    )
    reason = "MontePython stores minus the log-likelihood, and codes its flat priors as 0."
    return SamplerOutput(
        draws, None, reason, has_warmup=True, missing_temperature_reason=TEMPERATURE_MESSAGE
    )


def get_missing_temperature_reason(root: object) -> str:
    """Return `TEMPERATURE_MESSAGE` if the chains at `root` are MontePython's, else ""."""
    if not isinstance(root, str | Path):
        return ""
    is_montepython = (
        _CHAIN_ROOT.match(Path(root).name) or (Path(root).parent / "log.param").is_file()
    )
    return TEMPERATURE_MESSAGE if is_montepython else ""


def _parse_number(text: str) -> float | None:
    with suppress(ValueError):
        return float(text)
    return None
