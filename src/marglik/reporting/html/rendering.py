"""The Jinja2 environment for pages and notebook output."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from marglik.reporting.blocks import escape_control_characters, render_blocks

_ENVIRONMENT = Environment(
    loader=PackageLoader("marglik.reporting.html"),
    autoescape=True,
    finalize=lambda value: escape_control_characters(str(value)),
    undefined=StrictUndefined,
    trim_blocks=True,
    keep_trailing_newline=True,
)


def render_template(name: str, **context: object) -> str:
    """Render the template `name`. HTML and control characters in every value are escaped."""
    return _ENVIRONMENT.get_template(name).render(context)


def format_as_html(result: object) -> str:
    """Return `result` as an HTML fragment for a notebook."""
    return render_template("blocks.html", blocks=render_blocks(result))
