"""The summary of posterior draws, as a table."""

from collections.abc import Mapping
from itertools import islice

from marglik.reporting.blocks import Block, TextTable
from marglik.reporting.text.numbers import format_rounded


def render_draws_summary(
    summary: Mapping[str, Mapping[str, float]], max_rows: int = 60, title: str = ""
) -> list[Block]:
    """Return a table with one row for each of the first `max_rows` columns of the draws."""
    rows = [
        [name, *(format_rounded(value, statistics["sd"]) for value in statistics.values())]
        for name, statistics in islice(summary.items(), max_rows)
    ]
    omitted = f"… and {len(summary) - max_rows:,} more" if len(summary) > max_rows else ""
    return [TextTable(["parameter", *next(iter(summary.values()), ())], rows, title), omitted]
