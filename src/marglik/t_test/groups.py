"""The groups of a t test, from a wide table (a column each) or a long one (a row each)."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from marglik.errors import InputError
from marglik.numerics.arrays import Array, Indices
from marglik.regression_models.variables import encode_factor
from marglik.tables.options import TableOptions
from marglik.tables.table import Table, wrap_array


@dataclass(frozen=True, slots=True)
class Groups:
    labels: tuple[str, ...]
    values: list[Array]  # NaN where missing; paired values share a position
    notes: tuple[str, ...]
    row_indices: list[Indices] | None = None  # of each value; by default its index in `values`


def read_finite_numbers(table: Table, name: str | None) -> Array:
    values = table.get_numbers(name)
    if np.isinf(values).any():
        location = table.describe_row(int(np.isinf(values).argmax()))
        raise InputError(
            f"{table.resolve_name(name)!r} is infinite at {location}. Correct or delete it."
        )
    return values


def read_arrays(x: object, y: object, options: TableOptions | None) -> Groups:
    """Read one or two arrays with the checks that apply to a table's columns."""
    arrays = {"x": x} if y is None else {"x": x, "y": y}
    tables = [wrap_array(values, name, options) for name, values in arrays.items()]
    notes = tuple(note for table in tables for note in table.notes)
    return Groups(tuple(arrays), [read_finite_numbers(table, None) for table in tables], notes)


def read_groups(
    table: Table,
    x: str | None,
    y: str | None,
    by: str | None,
    levels: Sequence[object] | None,
    subject: str | None,
    paired: bool,
) -> Groups:
    if by is None:
        if levels or subject:
            raise InputError("Levels and subjects belong to a long table. Name its groups (--by).")
        names = [table.resolve_name(x)] + ([] if y is None else [table.resolve_name(y)])
        if len(set(names)) < len(names):
            raise InputError(f"Both columns are {names[0]!r}. Name two different columns.")
        return Groups(
            tuple(names), [read_finite_numbers(table, name) for name in names], table.notes
        )
    if y is not None:
        raise InputError("Pass either two columns, or one column and its groups (--by).")
    if paired and subject is None:
        raise InputError(
            "To pair the rows of a long table, name the column that matches them (--subject)."
        )
    values = read_finite_numbers(table, x)
    labels, rows = _select_two_groups(table, by, levels)
    notes = []
    if n_other := len(table) - sum(map(len, rows)):
        notes.append(f"Left out {n_other:,} of the rows: their {by} is missing or is another.")
    names = [f"{table.resolve_name(x)} ({table.resolve_name(by)} = {label})" for label in labels]
    if subject is not None:
        rows = _match_subjects(table, rows, subject)
    groups = [np.where(indices < 0, np.nan, values[indices]) for indices in rows]
    return Groups(tuple(names), groups, (*table.notes, *notes), rows)


def _select_two_groups(
    table: Table, by: str, requested: Sequence[object] | None
) -> tuple[list[str], list[Indices]]:
    present = np.flatnonzero(~table.get_missing_mask(by))
    groups = encode_factor(by, table, present)
    level_list = ", ".join(map(repr, groups.levels[:10])) + ", …" * (len(groups.levels) > 10)
    if requested is None and len(groups.levels) != 2:
        raise InputError(
            f"Column {by!r} has {len(groups.levels)} groups ({level_list}); a t test takes two. "
            "Correct any misspelled level, or choose two with --levels."
        )
    indices = []
    for level in (
        groups.levels if requested is None else _normalize_levels(requested, by, groups.levels)
    ):
        matches = [i for i, other in enumerate(groups.levels) if other == level]
        matches = matches or [i for i, o in enumerate(groups.levels) if o.lower() == level.lower()]
        if len(matches) != 1:
            raise InputError(f"Column {by!r} has no group {level!r}. Its groups are {level_list}.")
        indices += matches
    if len(set(indices)) != 2 or len(indices) != 2:
        raise InputError(f"Pass two different levels of {by!r}, from {level_list}.")
    return [groups.levels[i] for i in indices], [present[groups.codes == i] for i in indices]


def _normalize_levels(requested: Sequence[object], by: str, levels: Sequence[str]) -> list[str]:
    """Normalize each of `requested` as the table reader does, unless it is in `levels`."""
    texts = [str(level) for level in requested]
    normalized = wrap_array(texts, by).get_text(by).tolist()
    return [
        text if text in levels else other for text, other in zip(texts, normalized, strict=True)
    ]


def _match_subjects(table: Table, rows: list[Indices], subject: str) -> list[Indices]:
    """Each group's row indices in one order of subjects, with −1 where a subject has no row."""
    subjects = table.get_levels(subject)
    by_subject = []
    for group_rows in rows:
        counts = Counter(subjects[group_rows].tolist())
        for i in group_rows.tolist():
            if not subjects[i] or counts[subjects[i]] > 1:
                problem = f"repeats {subjects[i]!r} within a group" if subjects[i] else "is empty"
                raise InputError(
                    f"Column {subject!r} {problem} at {table.describe_row(i)}, so the rows "
                    "cannot be paired. Each subject needs one row in each group."
                )
        by_subject.append(
            dict(zip(subjects[group_rows].tolist(), group_rows.tolist(), strict=True))
        )
    all_subjects = sorted(by_subject[0].keys() | by_subject[1].keys())
    return [np.array([group.get(name, -1) for name in all_subjects]) for group in by_subject]
