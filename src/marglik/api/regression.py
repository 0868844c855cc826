"""Regression models from formulas."""

from collections.abc import Callable, Sequence

from marglik.regression_models.formula import Formula, parse_formula
from marglik.regression_models.regression import Regression, RegressionSpec, find_complete_rows
from marglik.regression_models.response import resolve_family_and_link
from marglik.results.records import describe_data_source
from marglik.tables.options import TableOptions
from marglik.tables.table import Table, as_table


def regression(
    formula: str,
    table: object,
    family: str = "normal",
    link: str | None = None,
    prior: object = None,
    *,
    table_options: TableOptions | None = None,
) -> Regression:
    """Build a regression `Model`, for `evidence` or `compare`.

    Parameters
    ----------
    formula : str
        Such as "y ~ x * group + log(dose)". A text column is a factor; `C(x)` makes one.
        The normal family accepts random terms, such as `(1|subject)` or `(x|subject)`.
        For grouped binary data the left side is `cbind(successes, failures)`.
    table : path, glob, data frame or dict of columns
        Rows with a missing value are dropped and counted.
    family : str
        "normal", "bernoulli", "poisson" or "negative_binomial".
    link : str, optional
        "logit" (the default) or "probit", for "bernoulli".
    prior : float, distribution or dict, optional
        A number is the scale of the default, unit-free prior: for "normal", that of the covariates'
        Zellner-Siow prior, with √2 times it for each factor term; otherwise, that of a normal
        g-prior. A SciPy distribution applies to every coefficient, in the data's own units.
        A dict gives distributions by coefficient, term, "Intercept",
        "sigma", "dispersion" or "*" (all other coefficients).
    table_options : TableOptions, optional
        How to read a file.

    Returns
    -------
    Regression
        A `Model`, with `formula`, `n_rows`, `scale`, `with_prior` and `subsets`.

    Raises
    ------
    InputError
        If the formula, family, link or prior is invalid, a column cannot be read, or the design
        is collinear or exceeds a size limit.

    Examples
    --------
    >>> import marglik as ml
    >>> ml.regression("y ~ x", {"x": [1, 2, 3, 4], "y": [1, 3, 2, 5]}).names
    ('Intercept', 'x', 'sigma', 'g')
    """
    return build_regressions([formula], table, family, link, prior, table_options)[0]


def build_regressions(
    formulas: Sequence[str],
    source: object,
    family: str,
    link: str | None,
    prior: object,
    table_options: TableOptions | None,
) -> list[Regression]:
    """Build a model for each formula, from one read of the table."""
    family, link = resolve_family_and_link(family, link)
    parsed, table = read_formulas(formulas, source, table_options)
    data_source = describe_data_source(source)
    return [
        Regression(
            RegressionSpec(f, table, family, link, prior, find_complete_rows(f, table), data_source)
        )
        for f in parsed
    ]


def read_formulas(
    formulas: Sequence[str], source: object, table_options: TableOptions | None
) -> tuple[list[Formula], Table]:
    """Parse `formulas`, and read the columns of `source` that they use."""
    parsed: list[Formula] = []

    # Parsing needs every column name, including those that `. - id` then drops.
    def select_columns(names: Sequence[str], find: Callable[[str], str]) -> list[str]:
        parsed[:] = [parse_formula(formula, names, find) for formula in formulas]
        return [name for formula in parsed for name in formula.columns]

    table = as_table(source, table_options, select_columns)
    if not parsed:  # `source` was already a Table
        select_columns(table.names, table.resolve_name)
    return parsed, table
