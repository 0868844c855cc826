"""One self-contained HTML page, without scripts or external resources."""

import base64
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from marglik.reporting.blocks import Block
from marglik.reporting.citation import build_citation_table, format_versions
from marglik.reporting.html.rendering import render_template
from marglik.reporting.plots.figure import encode_figure
from marglik.storage.atomic import PathLike, write_atomically
from marglik.storage.overwrite import require_replaceable

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def write_page(
    path: PathLike,
    title: str,
    conclusion: str,
    blocks: Iterable[Block],
    figures: "Sequence[tuple[str, Figure]]" = (),
    seed: int | None = None,
    *,
    data_sources: Iterable[str] = (),
    references: Iterable[str] = (),
) -> None:
    """Write a report to `path`. `figures` are (caption, figure) pairs.

    The page ends with `data_sources`, the command line, `seed`, versions and `references`.
    """
    page = render_template(
        "page.html",
        title=title,
        conclusion=conclusion,
        blocks=blocks,
        images=[
            (caption, base64.b64encode(encode_figure(figure, "png")).decode())
            for caption, figure in figures
        ],
        citation=build_citation_table(data_sources, seed, references),
        versions=format_versions(),
        seed=seed,
    )
    require_replaceable(path, "report")
    with write_atomically(path) as file:
        file.write(page.encode())
