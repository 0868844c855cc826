"""Reader of CosmoSIS's text output."""

import re
from pathlib import Path

import numpy as np

from marglik.adapters.draws.columns import Range, make_labeled_draws
from marglik.adapters.draws.nested import make_truncation_error
from marglik.adapters.draws.sampler_output import SamplerOutput
from marglik.adapters.draws.text import read_numeric_text, require_column_count
from marglik.errors import InputError
from marglik.methods.from_draws.nested_run import NestedRun
from marglik.numerics.weights import normalize_log_weights

# The column names come first, and each parameter is named section--name.
HEADER_PATTERN = re.compile(rb"(\xef\xbb\xbf)?\s*#\s*\w+--\S+\s")
SAMPLER_PATTERN = re.compile(rb"#sampler=\w+\W+#n_varied=")
_MARKOV_SAMPLERS = ("emcee", "zeus", "metropolis")
_NESTED_SAMPLERS = ("multinest", "polychord", "dynesty", "nautilus")
_SETTING = re.compile(r"(\w+)=([^#]*)")


def read_cosmosis(path: Path) -> SamplerOutput:
    text = read_numeric_text(path)
    labels = text.comments[0].split()
    require_column_count(text.rows, len(labels), path)
    settings = {m[1]: m[2].strip() for line in text.comments if (m := _SETTING.match(line))}
    sampler = settings.get("sampler")
    if sampler not in _MARKOV_SAMPLERS + _NESTED_SAMPLERS:
        raise InputError(
            f"{path} has sampler={sampler}. The CosmoSIS samplers that can be read are "
            f"{', '.join(_MARKOV_SAMPLERS + _NESTED_SAMPLERS)}."
        )
    is_nested = sampler in _NESTED_SAMPLERS
    if is_nested and not {"nsample", "log_z"} <= settings.keys():
        raise make_truncation_error(path, "it lacks the final #nsample and #log_z lines")
    try:
        ranges = _parse_ranges(text.comments)
        parameter_count = int(settings.get("n_varied") or sum(label in ranges for label in labels))
        # A nested sampler appends its whole sample at every update; the last one is final.
        row_count = int(settings["nsample"]) if is_nested else len(text.rows)
        walker_count = 1 if is_nested else int(settings.get("walkers", 1))
        log_z, se = (float(settings.get(key, "nan")) for key in ("log_z", "log_z_error"))
        if not (0 < parameter_count < len(labels) and row_count > 0 and walker_count > 0):
            raise ValueError("n_varied, nsample or walkers is out of range")
    except ValueError as error:
        raise InputError(f"The CosmoSIS header of {path} is corrupt ({error}).") from error
    if max(row_count, walker_count) > len(text.rows):
        raise make_truncation_error(path, f"it has only {len(text.rows):,} rows")
    rows = text.rows[-row_count:]
    if walker_count > 1:  # each step lists all walkers
        steps = rows[: row_count - row_count % walker_count].reshape(-1, walker_count, len(labels))
        rows = steps.swapaxes(0, 1).reshape(-1, len(labels))
    columns = dict(zip(labels, rows.T, strict=True))
    has_prior = {"prior", "post"} <= columns.keys()
    log_weights = columns.get("log_weight")
    weights = columns.get("weight") if log_weights is None else normalize_log_weights(log_weights)
    if is_nested and weights is None:
        raise InputError(f"{path} is {sampler} output, but has no column weight or log_weight.")
    names = labels[:parameter_count]
    with np.errstate(invalid="ignore"):
        log_likelihood = columns["post"] - columns["prior"] if has_prior else None
    draws = make_labeled_draws(
        names,
        rows[:, :parameter_count],
        [ranges.get(name, (None, None)) for name in names],
        log_density=columns.get("post", columns.get("like")),
        log_likelihood=log_likelihood,
        weights=weights,
        chain_lengths=[len(rows) // walker_count] * walker_count,
    )
    run = NestedRun(f"CosmoSIS {sampler}", log_z, se, has_volume_noise=sampler != "nautilus")
    reason = "A CosmoSIS chain with no column `prior` may lack the prior's normalization."
    return SamplerOutput(
        draws,
        stored="posterior" if has_prior else None,
        unnormalized_reason="" if has_prior else reason,
        has_warmup=not is_nested,
        run=run if is_nested else None,
    )


def _parse_ranges(comments: list[str]) -> dict[str, Range]:
    """Return each varied parameter's limits from the header's copy of the values file."""
    ranges: dict[str, Range] = {}
    section, is_values = "", False
    for comment in comments:
        line = re.split("[;#]", comment.lstrip("#"))[0].strip().lower()
        if line.endswith("_ini"):
            is_values = line == "start_of_values_ini"
        elif is_values and line.startswith("["):
            section = line.strip("[]")
        elif is_values:
            name, _, value = line.partition("=")
            if len(numbers := value.split()) in (2, 3):  # min [start] max
                ranges[f"{section}--{name.strip()}"] = float(numbers[0]), float(numbers[-1])
    return ranges
