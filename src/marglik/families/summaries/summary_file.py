"""Load summaries from files."""

import math
from collections.abc import Sequence
from dataclasses import replace

from marglik.errors import InputError
from marglik.families.registry import rebuild_family
from marglik.families.summaries.input_digests import (
    DuplicateInputError,
    InputDigests,
    identify_input,
)
from marglik.families.summaries.observations import Observations, validate_observations
from marglik.families.summaries.summary import Summary, merge_summaries, summarize_observations
from marglik.families.summaries.summary_writer import (
    ARCHIVE_KIND,
    FORMAT_VERSION,
    ROW_ARRAYS,
    get_statistic_labels,
)
from marglik.numerics.arrays import as_array
from marglik.results.fingerprint import Fingerprint
from marglik.results.records import describe_data_source
from marglik.storage.archive import CORRUPTION_ERRORS, Archive, read_archive

_OMITTED_NOTES = "Reading the original table produced notes, which a summary file does not store."


def load_summaries(paths: Sequence[str]) -> Summary:
    """The summaries in some files, merged."""
    try:
        merged = merge_summaries([load_summary(read_archive(path)) for path in paths])
    except DuplicateInputError as error:
        raise InputError(error.describe(" and ".join(paths[i] for i in error.indices))) from None
    return replace(merged, source=describe_data_source(paths))


def load_summary(archive: Archive) -> Summary:
    archive.require_kind_and_version(ARCHIVE_KIND, FORMAT_VERSION)
    fields, arrays = archive.fields, archive.arrays
    try:
        archive.require_listed_arrays()
        rows = {name: as_array(arrays[name]) for name in ROW_ARRAYS if name in arrays}
        if any(column.shape != (rows["values"].size,) for column in rows.values()):
            raise ValueError("its rows are not vectors of one length")
        summary = Summary(
            rebuild_family(fields["family"]),
            float(fields["n"]),
            float(fields["minimum"]),
            float(fields["maximum"]),
            tuple((float(mean), float(gap)) for mean, gap in arrays["pairs"]),
            Fingerprint(int(fields["digest"]), float(fields["n"])),
            Observations(rows["values"], rows.get("weights"), rows.get("upper")) if rows else None,
            int(fields["n_missing"]),
        )
        labels = get_statistic_labels(summary)
        if labels != fields["labels"] or len(labels) != len(summary.pairs):
            raise ValueError("its statistics are not those of its family")
        _require_consistent(summary)
        if archive.version == 1:  # it stored the notes, and no digests of its inputs
            notes = tuple(map(str, fields["notes"]))
            inputs = identify_input(summary, summary.sample, origins=())
        else:
            notes = (_OMITTED_NOTES,) if fields["has_notes"] else ()
            digests = arrays["input_digests"].tolist()
            probabilities = as_array(arrays["match_probabilities"]).tolist()
            inputs = InputDigests(
                int(fields["input_count"]), dict(zip(digests, probabilities, strict=True))
            )
    except (*CORRUPTION_ERRORS, AttributeError, ZeroDivisionError) as error:
        raise InputError(
            f"The summary cannot be used ({error}). Summarize the data again."
        ) from error
    return replace(summary, notes=notes, inputs=inputs)


def _require_consistent(summary: Summary) -> None:
    """Raise `ValueError` unless some data have this summary."""
    family, extremes = summary.family, (summary.minimum, summary.maximum)
    if summary.sample is not None:
        expected = summarize_observations(validate_observations(summary.sample), family)
        is_valid = (summary.n, *extremes) == (expected.n, expected.minimum, expected.maximum)
    else:
        is_valid = (
            family.statistics is not None
            and summary.minimum <= summary.maximum
            and all(map(family.is_in_domain, extremes))
            and not any(map(math.isnan, summary.statistics.values()))
        )
    has_negative_gap = any(gap < 0 for _, gap in summary.pairs)
    if has_negative_gap or not (is_valid and 1 <= summary.n < math.inf):
        raise ValueError("its count, extremes and statistics contradict each other")
