"""CmdStan's CSV files: the draws, or the diagnostic file with its unconstrained ones."""

import re
from pathlib import Path

from marglik.adapters.draws.columns import make_labeled_draws
from marglik.adapters.draws.sampler_output import UNCONSTRAINED_DENSITY_MESSAGE, SamplerOutput
from marglik.adapters.draws.text import read_numeric_text, require_column_count
from marglik.errors import InputError

_SETTING_PATTERN = re.compile(r"\s*(\w+)\s*=\s*(\w+)")


def read_cmdstan(path: Path) -> SamplerOutput:
    text = read_numeric_text(path, has_header=True, is_csv=True)
    labels, rows = text.labels, text.rows
    require_column_count(rows, len(labels), path)
    # The first occurrence of a setting takes precedence.
    settings = {m[1]: m[2] for line in text.comments[::-1] if (m := _SETTING_PATTERN.match(line))}
    if settings.get("method", "sample") != "sample" or "lp__" not in labels:
        raise InputError(
            f"{path} is not the output of CmdStan's method 'sample' as CmdStan wrote it, so it "
            "holds no exact posterior draws."
        )
    notes = []
    if settings.get("save_warmup") in ("1", "true"):
        try:
            warmup_count = -(-int(settings["num_warmup"]) // int(settings.get("thin", 1)))
        except (KeyError, ValueError, ZeroDivisionError) as error:
            raise InputError(f"The header of {path} has no valid num_warmup and thin.") from error
        rows = rows[warmup_count:]
        notes.append(f"The first {warmup_count:,} rows of each chain were dropped as warm-up.")
    columns = [i for i, label in enumerate(labels) if not label.endswith("__")]
    names = [labels[i] for i in columns]
    parameter_names = names[: len(names) // 3]
    if parameter_names and names[len(parameter_names) :] == [
        f"{kind}_{name}" for kind in "pg" for name in parameter_names
    ]:
        # The prefix prevents matching these columns to a model's constrained parameters.
        draws = make_labeled_draws(
            [f"unconstrained_{name}" for name in parameter_names],
            rows[:, columns[: len(parameter_names)]],
            log_density=rows[:, labels.index("lp__")],
            notes=notes,
        )
        reason = "Stan's ~ drops constants, and a declared bound truncates a prior."
        return SamplerOutput(draws, unnormalized_reason=reason)
    reason = UNCONSTRAINED_DENSITY_MESSAGE.format(source="Stan")
    return SamplerOutput(
        make_labeled_draws(names, rows[:, columns], notes=notes, why_no_density=reason)
    )
