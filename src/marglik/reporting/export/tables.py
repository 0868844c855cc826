"""A result's "table" as LaTeX or Markdown, with every cell escaped."""

import re
from collections.abc import Sequence

from marglik.reporting.blocks import TextTable, format_single_line
from marglik.results.display import get_renderer

_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    | {
        "\\": r"\textbackslash{}",
        "^": r"\textasciicircum{}",
        "~": r"\textasciitilde{}",
        # The default font encoding has other glyphs at these positions.
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        '"': r"\texttt{\char34}",
        "`": r"\textasciigrave{}",
        # At the start of a row, these would be arguments of the preceding line break.
        "[": "{[}",
        "*": "{*}",
        "±": r"$\pm$",
        "×": r"$\times$",
        "÷": r"$\div$",
        "Δ": r"$\Delta$",
    }
)
# Inline markup, HTML, entities, mathematics, and the characters that start an autolink.
_MARKDOWN_SPECIAL = re.compile(r"[\\`*_{}\[\]<>|~^&$#@:]|(?<=www)\.", re.IGNORECASE)


def format_as_latex(result: object) -> str:
    table: TextTable = get_renderer(type(result), "table")(result)

    def format_row(cells: Sequence[str]) -> str:
        return " & ".join(map(_escape_latex, cells)) + r" \\"

    columns = table.alignments.replace("<", "l").replace(">", "r")
    lines = [
        f"% {_escape_latex(table.title)}",
        rf"\begin{{tabular}}{{{columns}}}",
        r"\hline",
        format_row(table.header),
        r"\hline",
        *map(format_row, table.rows),
        r"\hline",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def format_as_markdown(result: object) -> str:
    table: TextTable = get_renderer(type(result), "table")(result)
    header, *rows = ([*map(_escape_markdown, row)] for row in (table.header, *table.rows))
    separator = [":--" if side == "<" else "--:" for side in table.alignments]
    lines = "".join(f"| {' | '.join(row)} |\n" for row in (header, separator, *rows))
    return f"{_escape_markdown(table.title)}\n\n{lines}"


def _escape_latex(text: str) -> str:
    escaped = format_single_line(text).translate(_LATEX_ESCAPES)
    escaped = re.sub(r"-(?=-)", "-{}", escaped)  # two hyphens would form a dash
    return re.sub(r"^-(?=\d)", "$-$", escaped)


def _escape_markdown(text: str) -> str:
    return _MARKDOWN_SPECIAL.sub(r"\\\g<0>", format_single_line(text))
