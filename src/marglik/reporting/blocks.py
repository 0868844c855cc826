"""Paragraphs and tables, the intermediate form of text and HTML output."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from marglik.results.display import get_renderer


@dataclass(frozen=True, slots=True)
class TextTable:
    """A table of formatted cells.

    `align` holds "<" or ">" for each column. By default the first is left and the rest right.
    """

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    title: str = ""
    align: str = ""

    @property
    def alignments(self) -> str:
        return (self.align or "<").ljust(len(self.header), ">")


# A string is a paragraph. Empty strings are skipped.
Block = str | TextTable


def escape_control_characters(text: str) -> str:
    """Replace control characters other than newline by Python escapes, for terminal safety."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in "\n\xa0" else ascii(c)[1:-1] for c in text)


def format_single_line(text: str) -> str:
    """Escape control characters, and replace newlines by spaces."""
    return escape_control_characters(text).replace("\n", " ")


def render_blocks(result: object) -> list[Block]:
    """Return the paragraphs and tables of any result."""
    return list(get_renderer(type(result), "blocks")(result))


def format_as_text(result: object) -> str:
    return render_text(render_blocks(result))


def render_text(blocks: Iterable[Block]) -> str:
    """Format `blocks` for a terminal, separated by empty lines."""
    return "\n\n".join(
        escape_control_characters(block) if isinstance(block, str) else _render_table_text(block)
        for block in blocks
        if block
    )


def _render_table_text(table: TextTable) -> str:
    rows = [list(map(format_single_line, row)) for row in [table.header, *table.rows]]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    formats = [f"{side}{width}" for side, width in zip(table.alignments, widths, strict=True)]
    lines = ["  ".join(map(format, row, formats, strict=True)).rstrip() for row in rows]
    return "\n".join([escape_control_characters(table.title)] * bool(table.title) + lines)
