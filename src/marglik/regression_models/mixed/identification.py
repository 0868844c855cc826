"""Errors for terms whose Bayes factors would reflect the prior alone.

Empty cells are allowed: a term needs only one contrast that the other terms do not span.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from marglik.errors import InputError
from marglik.regression_models.formula_parser import Node


@dataclass(frozen=True, slots=True, eq=False)
class ColumnGroup:
    name: str
    columns: list[int]  # dense column indices; empty for a blocked component
    nodes: set[Node] | None  # None for a random term


def require_identified_groups(
    groups: Sequence[ColumnGroup], compute_rank: Callable[[Collection[ColumnGroup]], int]
) -> None:
    """Raise for a group that lies in the span of the fixed groups that do not contain it."""
    for group in reversed(groups):
        others = [
            other
            for other in groups
            if other.nodes is not None and (group.nodes is None or not group.nodes <= other.nodes)
        ]
        if compute_rank([*others, group]) > compute_rank(others):
            continue
        for other in others[::-1]:  # reduce them to a minimal set that spans `group`
            remaining = [candidate for candidate in others if candidate is not other]
            if compute_rank([*remaining, group]) == compute_rank(remaining):
                others = remaining
        names = ", ".join(other.name for other in others) or "the intercept"
        raise InputError(
            f"The term {group.name} is not identified: it is collinear with {names}. Remove one "
            "of these terms. Write a factor of subjects or blocks as a random term, (1|factor)."
        )


def make_saturation_error(groups: Sequence[ColumnGroup], row_count: int) -> InputError:
    highest = [
        group.name
        for group in groups
        if group.nodes is None or not any(group.nodes < (other.nodes or set()) for other in groups)
    ]
    return InputError(
        f"The terms {', '.join(highest[:12])} fit all {row_count:,} rows, so the highest of them "
        "is not distinguishable from the residual error. With one row for each cell, remove the "
        "highest interaction or random slope."
    )
