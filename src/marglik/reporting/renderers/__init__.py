"""The renderers of each result class, imported on first use.

The module named after a package of `marglik` lists that package's classes in `RENDERERS`, as
`{class name: {kind: "module:function"}}` with modules relative to `marglik.reporting`. A subclass
inherits each kind that it does not list.

=========  ==========================================
kind       signature
=========  ==========================================
blocks     ``(result) -> list[Block]``
figure     ``(result, *arguments) -> Figure``
report     ``(result, path, **options) -> None``
table      ``(result) -> TextTable``, to export
columns    ``(result) -> dict[str, list]``, likewise
=========  ==========================================

`comparison.py` lists the kinds by which a subclass of `Comparison` replaces parts of its output.
"""

from collections.abc import Mapping
from functools import cache
from importlib import import_module
from importlib.util import find_spec

from marglik.results.display import Renderer

_DEFAULT_RENDERERS = {
    "text": "blocks:format_as_text",
    "html": "html.rendering:format_as_html",
    "dataframe": "export.dataframe:build_dataframe",
    "latex": "export.tables:format_as_latex",
    "markdown": "export.tables:format_as_markdown",
    "save_figure": "plots.figure:save_figure",
}


@cache
def find_renderer(result_type: type, kind: str) -> Renderer:
    """Import and return the renderer of `kind` for `result_type` or its nearest base class."""
    for targets in (*map(_find_targets, result_type.__mro__), _DEFAULT_RENDERERS):
        if kind in targets:
            module, _, name = targets[kind].partition(":")
            renderer: Renderer = getattr(import_module(f"marglik.reporting.{module}"), name)
            return renderer
    raise LookupError(f"No {kind!r} renderer is registered for {result_type.__qualname__}.")


def _find_targets(result_type: type) -> Mapping[str, str]:
    root, _, path = result_type.__module__.partition(".")
    module = f"{__name__}.{path.partition('.')[0]}"
    if root != "marglik" or find_spec(module) is None:
        return {}
    targets: Mapping[str, str] = import_module(module).RENDERERS.get(result_type.__name__, {})
    return targets
