"""Bayesian ANOVA from a formula and a table."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from marglik.api.regression import read_formulas
from marglik.errors import InputError
from marglik.numerics.arrays import Mask
from marglik.regression_models.anova import Anova, compute_anova
from marglik.regression_models.formula import (
    Formula,
    Term,
    format_term,
    parse_formula,
    unwrap_factor,
)
from marglik.regression_models.formula_parser import parse_sides
from marglik.regression_models.mixed.collapsed import FACTOR_SCALE_RATIO
from marglik.regression_models.regression import (
    AnovaOptions,
    Regression,
    RegressionSpec,
    find_complete_rows,
)
from marglik.regression_models.wide_table import stack_columns
from marglik.regression_models.zellner_siow import validate_scale
from marglik.results.records import describe_data_source
from marglik.runtime.seeds import SeedLike, make_seed
from marglik.tables.options import TableOptions
from marglik.tables.table import Table, as_table

# A numeric column is a factor if it has this few values, or this few that are equally frequent.
MAX_NUMERIC_LEVELS, MAX_BALANCED_NUMERIC_LEVELS = 5, 12


def run_anova(
    formula: str,
    table: object,
    matched: bool = False,
    rng: SeedLike = None,
    *,
    nuisance: str | Sequence[str] = (),
    post_hoc: str | Sequence[str] = (),
    scale: float = 0.5,
    wide: Sequence[str] = (),
    within: str | Sequence[str] = (),
    table_options: TableOptions | None = None,
) -> Anova:
    """Compare every submodel of a factorial or mixed design that respects marginality.

    The priors are those of Rouder, Morey, Speckman and Province (2012), with one g for each term.

    Parameters
    ----------
    formula : str
        Such as "RT ~ shape * color + age + (1|ID)". Random terms are in every model. Text columns
        are factors, as are numeric columns with a few repeated values; `C(x)` forces a factor and
        `I(x)` a covariate.
    table : path, glob, data frame or dict of columns
        Rows with a missing value are dropped and counted.
    matched : bool
        Compute each inclusion Bayes factor over matched models, instead of over all models.
    rng : int, Generator or SeedSequence, optional
        Passing a result's `seed` repeats it.
    nuisance : str or list of str
        Terms of `formula` to keep in every model, with their lower terms.
    post_hoc : str or list of str
        Factors whose levels are compared in pairs.
    scale : float
        The prior scale r of fixed factors. Covariates have r/√2, and random terms 1.
    wide : list of str
        The response columns of a wide table. They are stacked under the formula's response name,
        and `(1|row)` identifies the original rows.
    within : str or list of str
        Names for the factors that distinguish the `wide` columns. With several, each column's
        name contains its levels in this order, as in "round_red".
    table_options : TableOptions, optional
        How to read a file.

    Returns
    -------
    Anova
        A `Comparison` with `inclusion`, `effects` and `post_hoc`.

    Raises
    ------
    InputError
        If the design cannot identify a term, or has more than 4,096 models.
    UnreliableEstimate
        If a model's integral fails its checks.

    Examples
    --------
    >>> import marglik as ml
    >>> table = {"y": [5, 6, 4, 5, 8, 7, 9, 8], "group": list("aaaabbbb")}
    >>> round(ml.run_anova("y ~ group", table, rng=0).inclusion["group"].log_bayes_factor, 2)
    2.74
    """
    seed, covariate_scale = make_seed(rng), validate_scale(scale) / FACTOR_SCALE_RATIO
    source = table
    if len(wide) or len(within):
        responses = (
            set(parse_sides(formula, (), str)[0].columns) if isinstance(formula, str) else ()
        )
        if len(responses) != 1:
            raise InputError("With `wide`, the left of the formula must name one new column.")
        whole_table = as_table(table, table_options)
        source = stack_columns(whole_table, _as_list(wide), _as_list(within), min(responses))
    (parsed,), long_table = read_formulas([formula], source, table_options)
    row_mask = find_complete_rows(parsed, long_table)
    long_table, coding_notes = _mark_numeric_factors(parsed, long_table, row_mask)
    nuisance_terms = _find_terms(_as_list(nuisance), "nuisance", parsed, long_table)
    tested_terms = _find_terms(_as_list(post_hoc), "post_hoc", parsed, long_table)
    if interactions := [term for term in tested_terms if len(term) > 1]:
        raise InputError(f"post_hoc takes factors, not the term {format_term(interactions[0])}.")
    specification = RegressionSpec(
        parsed,
        long_table,
        "normal",
        "identity",
        covariate_scale,
        row_mask,
        describe_data_source(table),
        AnovaOptions(frozenset(nuisance_terms), bool(matched)),
    )
    factors = {str(node): node for (node,) in tested_terms}
    try:
        model = Regression(specification)
    except InputError as error:  # a covariate taken as a factor may be the cause
        raise InputError(" ".join([str(error), *coding_notes])) from None
    return compute_anova(model, seed, factors)


def _as_list(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(map(str, names))


def _find_terms(texts: Sequence[str], option: str, formula: Formula, table: Table) -> list[Term]:
    """Return the fixed terms of `formula` that `texts` name, with or without C()."""
    by_nodes = {frozenset(map(unwrap_factor, term)): term for term in formula.terms}
    terms = []
    for text in texts:
        left = f"I({' + '.join(f'`{name}`' for name in formula.response.columns)})"
        try:
            requested = parse_formula(f"{left} ~ {text}", table.names, table.resolve_name).terms
            terms += [by_nodes[frozenset(map(unwrap_factor, term))] for term in requested]
        except InputError, KeyError:
            raise InputError(
                f"{option} names {text!r}, which is not among the formula's fixed terms: "
                f"{', '.join(map(format_term, formula.terms[:20]))}."
            ) from None
    return terms


def _mark_numeric_factors(
    formula: Formula, table: Table, row_mask: Mask
) -> tuple[Table, list[str]]:
    """Declare as factors the numeric columns that code conditions. Also return the notes."""
    terms = [*formula.terms, *(term.slope for term in formula.random_terms)]
    names = {node.text for term in terms for node in term if node.kind == "column"}
    columns, notes = list(table.columns), []
    for index, (name, column) in enumerate(zip(table.names, table.columns, strict=True)):
        if name not in names or column.is_factor or not table.is_numeric(name):
            continue
        counts = np.unique(table.get_numbers(name)[row_mask], return_counts=True)[1]
        is_balanced = len(set(counts.tolist())) == 1
        max_levels = MAX_BALANCED_NUMERIC_LEVELS if is_balanced else MAX_NUMERIC_LEVELS
        if 2 <= len(counts) <= min(max_levels, counts.sum() / 2):
            columns[index] = replace(column, is_factor=True)
            notes.append(
                f"{name} has {len(counts)} distinct values and was taken as a factor. For a "
                f"covariate, write I({name})."
            )
    return replace(table, columns=tuple(columns), notes=(*table.notes, *notes)), notes
