"""A result's "columns" as a pandas data frame."""

from typing import TYPE_CHECKING

from marglik.errors import import_optional
from marglik.results.display import get_renderer

if TYPE_CHECKING:
    from pandas import DataFrame


def build_dataframe(result: object) -> DataFrame:
    """Return the columns of `result`, with the first as the index."""
    columns = get_renderer(type(result), "columns")(result)
    return import_optional("pandas", "pandas").DataFrame(columns).set_index(next(iter(columns)))
