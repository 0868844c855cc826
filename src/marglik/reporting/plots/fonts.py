"""Find installed fonts for the characters that Matplotlib's default font lacks."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache

from matplotlib import font_manager
from matplotlib.figure import Figure
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text


@cache
def find_font_family(character: str) -> str | None:
    """Return the first installed family with a glyph for `character`, the default one first."""
    fonts = (font for font in _iterate_fonts() if font.get_char_index(ord(character)))
    return next((font.family_name for font in fonts), None)


def _iterate_fonts() -> Iterator[FT2Font]:
    yield font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    for entry in sorted(font_manager.fontManager.ttflist, key=lambda entry: entry.fname):
        # "Last Resort" maps every character to a placeholder box.
        if entry.style == "normal" and not entry.name.replace(" ", "").startswith("LastResort"):
            with suppress(OSError, RuntimeError):  # removed since Matplotlib cached the list
                yield font_manager.get_font(entry.fname)


def add_fallback_fonts(figure: Figure) -> None:
    """Extend the font families of each text in `figure` to cover its characters."""
    for text in figure.findobj(Text):
        needed = [find_font_family(c) for c in text.get_text() if not c.isascii()]
        if needed:
            families = [*text.get_fontfamily(), *filter(None, needed)]
            text.set_fontfamily(list(dict.fromkeys(families)))
