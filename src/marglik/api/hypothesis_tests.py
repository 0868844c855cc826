"""Bayes factors for a correlation, a contingency table, a proportion and a meta-analysis."""

import math
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike

from marglik.conjugate.validation import COUNT
from marglik.errors import InputError
from marglik.hypothesis_tests.contingency import ContingencyTest, compare_tables
from marglik.hypothesis_tests.correlation import MIN_PAIRS, CorrelationModel, summarize_pairs
from marglik.hypothesis_tests.count_tables import (
    cross_tabulate,
    read_count_columns,
    validate_counts,
)
from marglik.hypothesis_tests.parameter_test import ParameterTest, run_parameter_test
from marglik.hypothesis_tests.proportion import ProportionModel
from marglik.results.records import describe_data_source
from marglik.t_test.groups import read_arrays, read_groups
from marglik.t_test.meta_analysis import read_studies, validate_studies
from marglik.tables.options import TableOptions
from marglik.tables.stream import format_missing_rows_note
from marglik.tables.table import as_table


def run_correlation_test(
    x: ArrayLike | str | None = None,
    y: ArrayLike | str | None = None,
    scale: float = 1 / 3,
    alternative: str = "two-sided",
    *,
    r: float | None = None,
    n: int | None = None,
    data: object = None,
    table_options: TableOptions | None = None,
) -> ParameterTest:
    """Compare "alternative" (a correlation ρ) with "null" (ρ = 0), for bivariate normal data.

    The prior is that of Ly, Verhagen and Wagenmakers (2016).

    Parameters
    ----------
    x, y : array_like of shape (n,), or str
        The paired values, or with `data` the names of columns. Incomplete pairs are omitted and
        counted.
    scale : float
        (ρ + 1)/2 has the prior Beta(1/scale, 1/scale); 1 is uniform.
    alternative : {"two-sided", "greater", "less"}
        The sign of ρ under the alternative.
    r, n : float and int, optional
        A reported Pearson correlation and its number of pairs, in place of data.
    data : path, data frame or dict of columns, optional
        The table that holds the columns.
    table_options : TableOptions, optional
        How to read a file.

    Returns
    -------
    ParameterTest
        A `Comparison` that also has the `estimate` of ρ, and `statistics`.

    Raises
    ------
    InputError
        If there are fewer than 3 pairs, a column is constant, or the correlation is ±1.

    Examples
    --------
    >>> import marglik as ml
    >>> test = ml.run_correlation_test(r=0.418684, n=32)
    >>> round(test.log_bayes_factor("alternative", "null").value, 4)
    1.4853
    """
    if r is not None or n is not None:
        if any(argument is not None for argument in (x, y, data)):
            raise InputError("Pass either the data, or r and n.")
        if not isinstance(r, Real) or not abs(float(r)) < 1:
            raise InputError(f"r is {r!r}; pass a correlation strictly between -1 and 1.")
        if n is None or not MIN_PAIRS <= COUNT.validate_scalar("n", n) <= 1e10:
            raise InputError(f"n is {n!r}; pass the number of pairs, from {MIN_PAIRS} to 1e10.")
        return run_parameter_test(CorrelationModel(math.atanh(r), int(n)), scale, alternative)
    if data is not None and isinstance(x, str) and isinstance(y, str):
        table = as_table(data, table_options, [x, y])
        columns = read_groups(table, x, y, by=None, levels=None, subject=None, paired=True)
    elif data is None and not isinstance(x, str | None) and not isinstance(y, str | None):
        columns = read_arrays(x, y, table_options)
    else:
        raise InputError("Pass two arrays as x and y; or data=, with two column names; or r and n.")
    first, second = columns.values
    if len(first) != len(second):
        raise InputError(
            f"x and y must have equal length; they have {len(first)} and {len(second)}."
        )
    is_complete = ~(np.isnan(first) | np.isnan(second))
    model = summarize_pairs(first[is_complete], second[is_complete], columns.labels)
    missing_count = len(first) - model.n
    notes = (
        *columns.notes,
        *[format_missing_rows_note(missing_count, model.n)] * (missing_count > 0),
    )
    return run_parameter_test(model, scale, alternative, notes, describe_data_source(data))


def run_contingency_test(
    counts: ArrayLike | None = None,
    sampling: str = "joint",
    *,
    alternative: str = "two-sided",
    concentration: float = 1,
    data: object = None,
    rows: str | None = None,
    columns: str | Sequence[str] | None = None,
    weights: str | None = None,
    table_options: TableOptions | None = None,
) -> ContingencyTest:
    """Compare "alternative" (rows and columns are dependent) with "null" (independent).

    The priors are those of Gunel and Dickey (1974).

    Parameters
    ----------
    counts : array_like, shape (I, J)
        The cell counts, without totals.
    sampling : {"joint", "poisson", "rows", "columns", "hypergeometric"}
        What the design fixed: the grand total, nothing, the row totals, the column totals, or
        both margins of a 2×2 table.
    alternative : {"two-sided", "greater", "less"}
        For a 2×2 table. "greater" means that the first column is more probable in the first row
        than in the second: with `sampling="rows"`, a one-sided A/B test.
    concentration : float
        The Dirichlet or gamma prior's shape in each cell; 1 is uniform.
    data : path, data frame or dict of columns, optional
        A table, in place of `counts`.
    rows, columns : str, optional
        The two factors of `data` to cross-tabulate, with their levels in sorted order. If
        `columns` lists several names, those hold counts, and `rows` may name the row labels.
    weights : str, optional
        The column that holds the count of each row of `data`; by default each counts once.
    table_options : TableOptions, optional
        How to read a file.

    Returns
    -------
    ContingencyTest
        A `Comparison` that also has `counts` and, for a 2×2 table with a free margin, the
        `estimate` of the log odds ratio.

    Raises
    ------
    InputError
        If a count is not a non-negative integer, or an option does not apply to the table's shape.

    Examples
    --------
    >>> import marglik as ml
    >>> test = ml.run_contingency_test([[12, 7], [6, 7]], sampling="rows")
    >>> round(test.log_bayes_factor("alternative", "null").value, 4)
    -0.4422
    """
    if counts is not None:
        if any(argument is not None for argument in (data, rows, columns, weights)):
            raise InputError("Pass either counts, or data with rows and columns.")
        return compare_tables(validate_counts(counts), sampling, alternative, concentration, ())
    names = [columns] if isinstance(columns, str) else list(() if columns is None else columns)
    if data is None or not names or (rows is None and len(names) == 1):
        raise InputError("Pass counts; or data, with the names of two factors as rows and columns.")
    if len(names) > 1 and weights is not None:
        raise InputError("weights does not apply when columns lists columns of counts. Omit it.")
    table = as_table(
        data, table_options, [name for name in (rows, weights, *names) if name is not None]
    )
    if rows is not None and len(names) == 1:
        count_table, notes = cross_tabulate(table, rows, names[0], weights)
    else:
        count_table, notes = read_count_columns(table, rows, names), []
    count_table = replace(count_table, data_source=describe_data_source(data))
    return compare_tables(count_table, sampling, alternative, concentration, (*table.notes, *notes))


def run_proportion_test(
    successes: int,
    trials: int,
    p: float = 0.5,
    scale: float = 0.5,
    alternative: str = "two-sided",
) -> ParameterTest:
    """Compare "alternative" (another probability of a success) with "null" (it is `p`).

    The prior is that of `proportionBF` in Morey and Rouder's R package BayesFactor.

    Parameters
    ----------
    successes, trials : int
        The binomial count, and its number of trials.
    p : float
        The probability of a success under the null.
    scale : float
        The logit of the probability has the prior logistic(logit p, scale).
    alternative : {"two-sided", "greater", "less"}
        The side of `p` on which the probability lies under the alternative.

    Returns
    -------
    ParameterTest
        A `Comparison` that also has the `estimate` of the proportion, and `statistics`.

    Raises
    ------
    InputError
        If `successes` is not an integer from 0 to `trials`, or `p` is not between 0 and 1.

    Examples
    --------
    >>> import marglik as ml
    >>> round(ml.run_proportion_test(13, 32).log_bayes_factor("alternative", "null").value, 4)
    -0.4452
    """
    successes = int(COUNT.validate_scalar("successes", successes))
    trials = int(COUNT.validate_scalar("trials", trials))
    if trials < max(successes, 1):
        raise InputError(
            f"successes is {successes} and trials is {trials}; trials must be at least 1, and at "
            "least successes."
        )
    if not isinstance(p, Real) or not 0 < float(p) < 1:
        raise InputError(f"p is {p!r}; pass a probability strictly between 0 and 1.")
    return run_parameter_test(ProportionModel(successes, trials, float(p)), scale, alternative)


def run_meta_analysis(
    t: ArrayLike | str,
    n: Sequence[int | Sequence[int]] | ArrayLike | str | Sequence[str],
    scale: float = 2**-0.5,
    alternative: str = "two-sided",
    *,
    data: object = None,
    table_options: TableOptions | None = None,
) -> ParameterTest:
    """Compare "alternative" (one effect size δ common to all studies) with "null" (δ = 0).

    This is the fixed-effect meta-analysis of Rouder and Morey (2011).

    Parameters
    ----------
    t : array_like of shape (k,), or str
        Each study's Student t statistic, signed in a common direction; with `data`, a column name.
    n : sequence of length k, or one or two str
        Each study's size (one sample, or pairs) or pair of sizes (two samples). With `data`, one
        or two column names; an empty cell in the second column marks a one-sample study.
    scale : float
        The scale of the Cauchy prior on δ.
    alternative : {"two-sided", "greater", "less"}
        The sign of δ under the alternative.
    data : path, data frame or dict of columns, optional
        A table with one row for each study.
    table_options : TableOptions, optional
        How to read a file.

    Returns
    -------
    ParameterTest
        A `Comparison` that also has the `estimate` of δ, and `statistics`.

    Raises
    ------
    InputError
        If `t` and `n` differ in length, or a study's statistic or size is missing or invalid.

    Examples
    --------
    >>> import marglik as ml
    >>> test = ml.run_meta_analysis([-0.15, 2.39, 2.42, 2.43], [100, 150, 97, 99])
    >>> round(test.log_bayes_factor("alternative", "null").value, 4)
    3.2802
    """
    if data is None:
        model, notes = validate_studies(t, n), tuple[str, ...]()
    else:
        model, notes = read_studies(data, t, n, table_options)
    notes = (*notes, *model.describe_heterogeneity())
    return run_parameter_test(model, scale, alternative, notes, describe_data_source(data))
