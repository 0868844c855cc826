"""Write a summary to a file."""

import os
from typing import TYPE_CHECKING

import numpy as np

from marglik.families.summaries.statistic import get_tracked_statistics
from marglik.numerics.arrays import as_array
from marglik.storage.archive import Archive, write_archive
from marglik.storage.atomic import PathLike

if TYPE_CHECKING:
    from marglik.families.summaries.summary import Summary

ARCHIVE_KIND = "summary"
FORMAT_VERSION = 2
ROW_ARRAYS = ("values", "weights", "upper")


def save_summary(summary: Summary, path: PathLike) -> str | None:
    """Write `summary`, and return a notice if the file reveals the individual observations."""
    assert summary.fingerprint is not None
    summary.family.untruncated.require_serializable()
    fields = {
        "family": summary.family.specification,
        "n": summary.n,
        "minimum": summary.minimum,
        "maximum": summary.maximum,
        "labels": get_statistic_labels(summary),
        "digest": summary.fingerprint.digest,
        "n_missing": summary.n_missing,
        "has_notes": bool(summary.notes),  # their text quotes labels and paths, so is not stored
        "input_count": summary.inputs.count,
    }
    rows = {name: getattr(summary.sample, name, None) for name in ROW_ARRAYS}
    arrays = {name: column for name, column in rows.items() if column is not None}
    arrays["pairs"] = np.reshape(summary.pairs, (-1, 2))
    arrays["input_digests"] = np.array(list(summary.inputs.digests), dtype=np.uint64)
    arrays["match_probabilities"] = as_array(list(summary.inputs.digests.values()))
    fields["arrays"] = list(arrays)  # a zip file's directory has no checksum, and can lose one
    write_archive(path, Archive(ARCHIVE_KIND, FORMAT_VERSION, fields, arrays))
    if summary.censored:
        reason = "the data are censored"
    elif not summary.reduced:
        reason = f"{summary.family.name} has no smaller sufficient statistic"
    elif summary.n <= 3 or summary.minimum == summary.maximum:
        reason = "its minimum, maximum and mean determine them"
    else:
        return None
    return (
        f"{os.fspath(path)} holds the raw values of all {summary.n:,.0f} observations, because "
        f"{reason}. Share it only as you would share the data."
    )


def get_statistic_labels(summary: Summary) -> list[str]:
    return (
        [] if summary.censored else [s.label for s in get_tracked_statistics(summary.family, True)]
    )
