"""Exclude summary rows: those that equal a statistic of the rows above them.

A labelled row is checked against the statistic that it names, over the rows since the previous
summary, over all rows, and over the rows that share one of its other labels. A row with no such
label is excluded only at the end of the table, and only where a coincidence is improbable.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass
from decimal import Decimal
from itertools import pairwise

import numpy as np

from marglik.errors import InputError
from marglik.numerics.arrays import Array, Mask
from marglik.tables.blocks import RowBlock, TableFile
from marglik.tables.cells import is_number
from marglik.tables.header import format_line_numbers
from marglik.tables.summary_labels import (
    STATISTICS,
    RunningStatistics,
    SummaryLabel,
    find_summary_labels,
    parse_summary_label,
)

# Below this many terms, as in 1, 2, 3, 4, 10, a sum is too likely a coincidence to act on.
_MIN_SUM_TERMS = 5
_ROUNDING_TOLERANCE = 1e-3  # a spreadsheet exports each cell as it shows it
# The largest tolerated probability that an observation equals the mean: exactly, after rounding,
# and in a row that has a label of its own.
_MAX_EXACT_COINCIDENCE, _MAX_ROUNDED_COINCIDENCE, _MAX_LABELLED_COINCIDENCE = 8e-3, 2e-3, 1e-4
_RATING = re.compile(r"\b(?:good|poor|bad|fair|excellent|above|below|high|low)\b", re.IGNORECASE)
# These two bound the work for each labelled row, which would otherwise grow with the table.
_MAX_RUN_ROWS = 200
_MAX_GROUP_ROWS = 2000
_MAX_UNLABELLED_ROWS = 6
_MAX_CHECKED_OCCURRENCES = 20  # of one label, to distinguish a level from a summary


def drop_total_rows(file: TableFile, column_indices: Sequence[int]) -> Iterator[RowBlock]:
    """Yield the blocks of `file` without summary rows, and list those in `file.notes`."""
    row_filter = _SummaryFilter(file, column_indices)
    for block in file.read_blocks(column_indices):
        with np.errstate(all="ignore"):
            keep = row_filter.find_data_rows(block)
        yield block if keep.all() else block[keep]
    file.notes.extend(row_filter.format_notes())


def _matches_sums(row: Array, sums: Array, tolerance: float = _ROUNDING_TOLERANCE) -> Mask:
    return np.asarray((row != 0) & (np.abs(row - sums) <= tolerance * np.abs(row)))


def _count_decimals(value: float) -> int:
    if not np.isfinite(value):
        return 0
    return max(-int(Decimal(f"{value:.12g}").as_tuple().exponent), 0)


def _match_rounded(
    row: Array, candidates: Sequence[Array], tolerance: float = _ROUNDING_TOLERANCE
) -> Mask:
    """Return which cells of `row` equal a candidate, to the decimals that the cell shows."""
    half_unit = 0.500001 * 10.0 ** -np.array([_count_decimals(value) for value in row.tolist()])
    errors = np.abs(np.reshape(candidates, (-1, len(row))) - row)
    return np.asarray((errors <= np.maximum(half_unit, tolerance * np.abs(row))).any(axis=0))


@dataclass(frozen=True, slots=True)
class _Candidate:
    """A row whose cell `text`, in `cells`, names a statistic."""

    text: str
    label: SummaryLabel
    cells: Sequence[str]


class _SummaryFilter:
    def __init__(self, file: TableFile, indices: Sequence[int]) -> None:
        self._file, self._indices = file, indices
        self._overall = RunningStatistics(len(indices))
        self._section: RunningStatistics | None = None  # None until a summary row ends a section
        self._is_section_closed = False
        self._excluded: list[tuple[int, str]] = []
        self._retained: list[int] = []
        self._notes: list[str] = []

    def format_notes(self) -> list[str]:
        notes, unit = [], self._file.unit
        if self._excluded:
            lines, labels = zip(*sorted(self._excluded), strict=True)
            listed = ", ".join(list(dict.fromkeys(labels))[:6])
            notes.append(
                f"Left out as a total or other summary ({listed}): "
                f"{format_line_numbers(lines, unit)}."
            )
        if self._retained:
            notes.append(
                f"Read as data, though labelled like a summary: "
                f"{format_line_numbers(self._retained, unit)}"
                ". It equals no statistic of the rows above."
            )
        return notes + self._notes

    def find_data_rows(self, block: RowBlock) -> Mask:
        """Return which rows of `block` are observations, and add those to the statistics."""
        self._block = block
        self._values = values = np.array([column.values for column in block.columns]).T
        values[np.isinf(values)] = np.nan
        self._keep = keep = np.ones(len(values), dtype=bool)
        self._start = 0  # the rows before this index are in the statistics
        self._candidates = candidates = self._find_candidates()
        for i in sorted(candidates):
            if keep[i] and i >= self._start:
                self._check_run(i)
        if block.is_last and len(values):
            self._check_footer()
        else:
            self._accumulate_rows(len(values))
        return keep

    def _accumulate_rows(self, stop: int) -> None:
        rows = self._values[self._start : stop]
        keep = self._keep[self._start : stop]
        rows = rows if keep.all() else rows[keep]
        self._start = max(stop, self._start)
        if len(rows) and self._is_section_closed:
            self._section, self._is_section_closed = RunningStatistics(rows.shape[1]), False
        self._overall.add_rows(rows)
        if self._section is not None:
            self._section.add_rows(rows)

    def _exclude_row(self, i: int, description: str) -> None:
        self._keep[i], self._is_section_closed = False, True
        self._excluded.append((int(self._block.line_numbers[i]), description))

    def _locate_row(self, i: int) -> str:
        return f"{self._file.unit} {self._block.line_numbers[i]}"

    def _find_candidates(self) -> dict[int, _Candidate]:
        """Return the rows with a summary label that is not a level of a factor."""
        occurrences = []
        for cells in self._block.label_columns:
            labels = find_summary_labels(cells)
            indices = defaultdict[str, list[int]](list)
            for i, cell in enumerate(cells if labels else ()):
                if cell in labels and not self._replaces_only_number(i, cell):
                    indices[cell].append(i)
            occurrences += [(_Candidate(c, labels[c], cells), rows) for c, rows in indices.items()]
        is_labelled = np.zeros(len(self._values), dtype=bool)
        for _, rows in occurrences:
            is_labelled[rows] = True
        candidates: dict[int, _Candidate] = {}
        for candidate, rows in occurrences:
            text = candidate.text.strip().casefold()
            if text in self._file.level_labels or self._is_level(candidate, rows, is_labelled):
                self._file.level_labels.add(text)
            else:
                candidates = dict.fromkeys(rows, candidate) | candidates
        return candidates

    def _replaces_only_number(self, i: int, cell: str) -> bool:
        """Return whether the label replaces the row's only number, which is an error elsewhere."""
        return bool(np.isnan(self._values[i]).all()) and any(
            self._file.numeric[j]
            and column.strings is not None
            and column.strings[i] == cell.strip()
            for j, column in zip(self._indices, self._block.columns, strict=True)
        )

    def _is_level(self, candidate: _Candidate, rows: list[int], is_labelled: Mask) -> bool:
        """Return whether a repeated label is a level, as "Average" beside "Good" and "Poor"."""
        has_ratings = "average" in candidate.text.casefold() and bool(
            _RATING.search(" ".join(candidate.cells[:200]))
        )
        if has_ratings and len(rows) == 1:
            return not self._is_mean(rows[0])
        if len(rows) < 2:
            return False
        rows = rows[:_MAX_CHECKED_OCCURRENCES]
        sections = [
            [i for i in range(start + 1, stop) if not is_labelled[i]]
            for start, stop in pairwise([-1, *rows])
        ]
        if self._overall.row_count:  # the first section began in an earlier block
            rows, sections = rows[1:], sections[1:]
        statistic, match_count = candidate.label.statistic, 0
        for i, section in zip(rows, sections, strict=True):
            groups = [g for g in (section, self._find_group(i, is_labelled)) if len(g) > 1]
            expected = [v for g in groups for v in self._summarize(g).compute_candidates(statistic)]
            match_count += bool(_match_rounded(self._values[i], expected).any())
        is_weak = candidate.label.is_weak or _resembles_other_labels(candidate) or has_ratings
        if match_count == len(rows) or (not is_weak and 2 * match_count >= len(rows) + 1):
            return False
        # Between summary rows, the other labels of the column belong to one section each.
        counts = Counter(c for section in sections for c in {candidate.cells[i] for i in section})
        is_sectioned = all(sections[:-1]) and max(map(len, sections)) > 1
        if is_weak or not is_sectioned:
            return True
        return max(counts.values()) > 1 and not all(is_number(c.strip()) for c in counts)

    def _is_mean(self, i: int) -> bool:
        """Return whether row `i` is the last of many, and is the mean of the rows above it."""
        is_last = _MIN_SUM_TERMS < i == len(self._values) - 1
        return is_last and bool(_match_rounded(self._values[i], [self._values[:i].mean(0)]).any())

    def _summarize(self, rows: Sequence[int]) -> RunningStatistics:
        statistics = RunningStatistics(len(self._indices))
        statistics.add_rows(self._values[rows])
        return statistics

    def _find_group(self, i: int, is_summary: Mask) -> list[int]:
        """Return the data rows above row `i` that share its other labels, as in "Mean, site B"."""
        is_near_end = i >= len(is_summary) - _MAX_RUN_ROWS
        start = 0 if is_near_end else max(i - _MAX_GROUP_ROWS, 0)
        rows, is_grouped = (start + np.flatnonzero(~is_summary[start:i])).tolist(), False
        for cells in self._block.label_columns:
            words = {cells[i].strip()}
            if label := parse_summary_label(cells[i]):
                words = set(cells[i].replace("(", " ").replace(")", " ").split())
                words = words if label.is_qualified else set()
            if words and (shared := [k for k in rows if cells[k].strip() in words - {""}]):
                rows, is_grouped = shared, True
        return rows if is_grouped else []

    def _match_statistic(self, i: int, statistic: str) -> bool | None:
        """Return whether row `i` equals `statistic` in any column; `None` if it is unknown."""
        row = self._values[i]
        if np.isnan(row).all():
            return None
        expected: list[Array] = []
        for statistics in filter(None, (self._section, self._overall)):
            expected = list(statistics.compute_candidates(statistic))
            if statistics.row_count and _match_rounded(row, expected).any():
                return True
        if not expected and self._overall.row_count:
            return None
        is_summary = ~self._keep
        is_summary[list(self._candidates)] = True
        group = self._find_group(i, is_summary)
        expected = list(self._summarize(group).compute_candidates(statistic)) if group else []
        return bool(_match_rounded(row, expected).any())

    def _check_run(self, start: int) -> None:
        """Exclude, keep or raise on the consecutive labelled rows from index `start`."""
        stop = start
        while stop in self._candidates and stop - start < _MAX_RUN_ROWS:
            stop += 1
        self._accumulate_rows(start)
        is_footer = self._block.is_last and stop == len(self._values)
        run = {i: self._candidates[i] for i in range(start, stop)}
        matches = {i: self._match_statistic(i, c.label.statistic) for i, c in run.items()}
        is_ambiguous = {
            i: c.label.is_weak
            or _resembles_other_labels(c)
            or (not is_footer and (c.label.is_qualified or _is_rating(c)))
            for i, c in run.items()
        }
        is_confirmed = sum(match is True for match in matches.values()) > 1 or any(
            matches[i] and (is_footer or not is_ambiguous[i] or self._is_recurrent(i)) for i in run
        )
        is_in_summary = False  # a person called Max may be the last observation above the summaries
        for i, candidate in run.items():
            description = repr(candidate.text.strip()[:30])
            if matches[i] is not False and (is_confirmed or not is_ambiguous[i]):
                self._exclude_row(i, description)
                is_in_summary = True
            elif is_in_summary or not is_ambiguous[i]:
                raise InputError(
                    f"{self._locate_row(i).capitalize()} is labelled {description} but does not "
                    "equal that statistic of the rows above. If it is a summary, correct or delete "
                    "it; if it is an observation, pass --keep-totals."
                )
            else:
                if candidate.label.statistic == "total" and not candidate.label.is_weak:
                    self._retained.append(int(self._block.line_numbers[i]))
                if is_confirmed or not all(is_ambiguous.values()):
                    # Check the remaining rows again, with this row as data.
                    self._accumulate_rows(i + 1)
                    return
        self._accumulate_rows(stop)

    def _is_recurrent(self, i: int) -> bool:
        """Return whether row `i` has a qualified label, or one that other summary rows share."""
        candidate = self._candidates[i]
        return candidate.label.is_qualified or candidate.cells.count(candidate.text) > 1

    def _check_footer(self) -> None:
        """Exclude the rows at the end that are summaries but have no known label."""
        row_count = len(self._values)
        if not self._keep.all() and self._keep[-1]:
            self._check_rows_below_summary()
        if self._exclude_blank_labelled() or not self._keep[-1]:
            return
        for start in range(max(self._start, row_count - _MAX_UNLABELLED_ROWS), row_count):
            self._accumulate_rows(start)
            if self._overall.row_count > 1 and self._check_unlabelled(start):
                return

    def _check_rows_below_summary(self) -> None:
        """Check the few rows with new labels, such as "MAD", below a table's only summary."""
        excluded = np.flatnonzero(~self._keep)
        last, row_count = int(excluded[-1]), len(self._values)
        candidate = self._candidates[last]
        rest = range(last + 1, row_count)
        labels = [candidate.cells[i] for i in rest]
        is_single_run = self._section is None and len(rest) <= _MAX_UNLABELLED_ROWS
        is_new = all(candidate.cells.count(label) == 1 or not label.strip() for label in labels)
        if not (is_single_run and is_new):
            return
        for i, label in zip(rest, labels, strict=True):
            if all(self._match_statistic(i, name) is not True for name in STATISTICS):
                if np.isnan(self._values[i]).all():
                    continue
                raise InputError(
                    f"{self._locate_row(i).capitalize()} ({label.strip()[:30]!r}) follows the "
                    f"summary row {candidate.text.strip()!r} but equals no known statistic. If it "
                    "is a summary, delete it; if it is an observation, move it above that row."
                )
            self._exclude_row(i, repr(label.strip()[:30]))

    def _exclude_blank_labelled(self) -> bool:
        """Exclude the rows with an empty label, if all are summaries and one ends the table."""
        for cells in self._block.label_columns:
            if cells[-1].strip() or not self._keep[-1] or not self._keep.all():
                continue
            rows = [i for i, cell in enumerate(cells) if not cell.strip()]
            if 2 * len(rows) <= len(cells) and all(self._match_blank_labelled(rows)):
                for i in rows:
                    self._exclude_row(i, "no label")
                return True
        return False

    def _match_blank_labelled(self, rows: list[int]) -> Iterator[bool]:
        overall, section = deepcopy(self._overall), self._overall
        for previous, i in pairwise([self._start - 1, *rows]):
            is_first = i > previous + 1
            if is_first:
                section = self._summarize(range(previous + 1, i))
                overall.add_rows(self._values[previous + 1 : i])
            row, names = self._values[i], ("total",) if is_first else STATISTICS
            expected = [
                v for s in (section, overall) for n in names for v in s.compute_candidates(n)
            ]
            # An integer equals a rounded mean too often.
            is_match = np.where(
                row % 1 == 0,
                np.any([_matches_sums(row, value, 1e-9) for value in expected], axis=0),
                _match_rounded(row, expected, 0),
            )
            yield section.row_count > 1 and bool(is_match.any())

    def _follows_only_gap(self, i: int) -> bool:
        """Return whether the block's only empty line or row is directly above row `i`."""
        if not self._file.is_edited:
            return False
        lines = np.asarray(self._block.line_numbers)[: i + 1][
            ~np.isnan(self._values[: i + 1]).all(axis=1)
        ]
        return np.flatnonzero(np.diff(lines) > 1).tolist() == [len(lines) - 2]

    def _check_unlabelled(self, start: int) -> bool:
        """Exclude the rows from `start` on, if they begin with the sum or mean of all above."""
        above, row = self._overall, self._values[start]
        is_used = ~np.isnan(row) & (above.count > 1)
        is_sum = _matches_sums(row, above.total) & is_used
        is_mean = _match_rounded(row, [above.mean], 0) & is_used
        rest = range(start + 1, len(self._values))
        if not (is_sum.any() or is_mean.any()):
            return False
        expected = [value for name in STATISTICS for value in above.compute_candidates(name)]
        if not all(_match_rounded(self._values[i], expected).any() for i in rest):
            return False
        labels = [(cells, cells[start]) for cells in self._block.label_columns]
        has_label = any(label.strip() for _, label in labels)
        is_level = any(label.strip() and cells.count(label) > 1 for cells, label in labels)
        # Signed values often add up by chance; a total is also the extreme, or fits every column.
        is_extreme = np.abs(row) > np.fmax(np.abs(above.low), np.abs(above.high))
        matches_all_columns = is_used.sum() > 1 and is_sum[is_used].all()
        term_counts = above.count if above.rows is None else (np.abs(above.rows) > 0).sum(axis=0)
        is_total = is_sum & (term_counts >= _MIN_SUM_TERMS) & (is_extreme | matches_all_columns)
        # a doubling series: 1, 1, 2, 4, 8, 16
        is_total &= ~_matches_sums(row, 2 * above.high, 1e-9)
        coincidence = 1.0
        if is_mean[is_used].all():
            coincidence = float(
                np.prod(
                    [_estimate_coincidence(above, j, row) for j in np.flatnonzero(is_used).tolist()]
                )
            )
        is_exact = (
            _matches_sums(row, above.mean, 1e-9) & (above.low < above.high) & (above.count > 2)
        )
        limit = _MAX_EXACT_COINCIDENCE if is_exact[is_used].all() else _MAX_ROUNDED_COINCIDENCE
        if has_label:
            limit = _MAX_LABELLED_COINCIDENCE
        elif self._follows_only_gap(start):
            coincidence /= 20
        if (is_total.any() and not has_label) or (coincidence < limit and not is_level):
            statistic = "sum" if is_total.any() else "mean"
            description = f"{'from ' * bool(rest)}the {statistic} of the rows above"
            for i in range(start, len(self._values)):
                self._exclude_row(i, description)
            return True
        if not rest:
            _check_last_row(
                self._file, self._indices, row, above.total, is_total, self._locate_row(start)
            )
            if self._file.is_edited and not has_label and is_exact[is_used].all():
                self._notes.append(
                    f"{self._locate_row(start).capitalize()} is the mean of the rows above. It "
                    "was read as data; delete it if it is a summary."
                )
        return False


def _resembles_other_labels(candidate: _Candidate) -> bool:
    """Return whether a short label resembles the other labels, as the state SD beside ND."""
    text = candidate.text.strip()
    others = {cell.strip() for cell in candidate.cells[:200] if not parse_summary_label(cell)}
    similar = [c for c in others if len(c) <= 3 and c.isalpha() and c.isupper() == text.isupper()]
    return (
        len(text) <= 3 and candidate.label.statistic != "total" and 2 * len(similar) > len(others)
    )


def _is_rating(candidate: _Candidate) -> bool:
    return candidate.text.strip().casefold() in ("average", "moyenne", "média", "durchschnitt")


def _estimate_coincidence(above: RunningStatistics, j: int, row: Array) -> float:
    """Estimate the probability that an observation in column `j` equals the rounded mean."""
    value, sd = float(row[j]), float(np.sqrt(above.squares[j] / (above.count[j] - 1)))
    if not sd > 0:
        return 1.0
    decimals = _count_decimals(value)
    if (rows := above.rows) is None:
        return min(1.0, 10.0**-decimals / sd)
    column = rows[~np.isnan(rows[:, j]), j]
    data_decimals = max(map(_count_decimals, np.unique(column)[:1000].tolist()))
    if decimals > data_decimals:  # each value above would have ended in 0 by chance
        return float(0.2 ** len(column) * min(1.0, 10.0**-decimals / sd))
    if np.count_nonzero(column == value) > 1:
        return 1.0
    step = 10.0**-data_decimals
    if np.abs(column).max() / step < 2**53:  # values may be multiples of 5, or of 0.25
        step *= float(np.gcd.reduce(np.rint(column / step).astype(np.int64)))
    if not _matches_sums(row, above.mean, 1e-9)[j] and abs(value - above.mean[j]) > step / 2:
        return 1.0
    # The density at the mean is at most about 1 / (2 sd); an exact mean is on the grid 1 time in n.
    probability = step / (2 * sd)
    return min(
        1.0, probability / len(column) if _matches_sums(row, above.mean, 1e-9)[j] else probability
    )


def _check_last_row(
    file: TableFile,
    column_indices: Sequence[int],
    last: Array,
    sums: Array,
    is_total: Mask,
    location: str,
) -> None:
    def describe_sum(columns: Mask) -> str:
        name = file.names[column_indices[int(columns.argmax())]]
        return f"In column {name!r}, {location} is the sum of the rows above."

    if is_total.any():
        raise InputError(
            f"{describe_sum(is_total)} If it is a total, delete it or label it Total; if it is an "
            "observation, pass --keep-totals."
        )
    if file.is_edited and (possible := _matches_sums(last, sums, 1e-9)).any():
        file.notes.append(
            f"{describe_sum(possible)} It was read as data; delete it if it is a total."
        )
