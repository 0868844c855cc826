"""The groups of columns that share one g, and the block structure that they form."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from marglik.errors import InputError
from marglik.numerics.arrays import Array, Indices
from marglik.regression_models.design_matrix import DesignMatrix, DesignPart
from marglik.regression_models.formula import RandomTerm, Term, format_term
from marglik.regression_models.variables import Factor, encode_factor, evaluate_variable
from marglik.tables.table import Table

MAX_COMPONENTS = 64
MAX_DENSE_COLUMNS = 500
MAX_BLOCK_WIDTH = 64
_MIN_BLOCKED_FIXED_LEVELS = 16


@dataclass(frozen=True, slots=True, eq=False)
class Coding:
    """A variable whose columns in row i are `basis[codes[i]]`."""

    codes: Indices  # (rows,)
    basis: Array  # (distinct values, columns)


@dataclass(frozen=True, slots=True, eq=False)
class Component:
    """The row-wise Kronecker product of `codings`, and of the indicators of any `grouping`."""

    name: str
    codings: tuple[Coding, ...]
    part: DesignPart | None = None  # if fixed
    grouping: Factor | None = None  # if random

    @property
    def column_count(self) -> int:
        level_count = 1 if self.grouping is None else len(self.grouping.levels)
        return level_count * count_columns(self.codings)

    def get_dense_codings(self) -> tuple[Coding, ...]:
        if self.grouping is None:
            return self.codings
        return (_code_indicators(self.grouping.codes), *self.codings)


@dataclass(frozen=True, slots=True, eq=False)
class Blocks:
    """A partition of the rows in which the `members` have a block-diagonal cross-product."""

    codes: Indices  # (rows,)
    members: dict[int, tuple[Coding, ...]]  # by component index, its columns within one block


def count_columns(codings: Sequence[Coding]) -> int:
    return math.prod(coding.basis.shape[1] for coding in codings)


def build_columns(codings: Sequence[Coding], rows: Indices) -> Array:
    """Return the row-wise Kronecker product at `rows`, shape (rows, columns)."""
    product = np.ones((len(rows), 1))
    for coding in codings:
        factor = coding.basis[coding.codes[rows]]
        product = (product[:, :, None] * factor[:, None, :]).reshape(len(rows), -1)
    return product


def build_components(
    design: DesignMatrix, random_terms: Sequence[RandomTerm], table: Table, rows: Indices
) -> list[Component]:
    """Return a component for each product of fixed factors, then for each random term."""
    components = [
        Component(format_term(part.nodes), tuple(map(_code_contrasts, part.factors)), part)
        for part in design.parts
        if not part.has_covariate
    ]
    if len(components) + len(random_terms) > MAX_COMPONENTS:
        raise InputError(
            f"The formula has {len(components) + len(random_terms):,} factor terms and random "
            f"terms; the limit is {MAX_COMPONENTS}. Remove the highest interactions."
        )
    groupings: dict[Term, Factor] = {}
    for term in random_terms:
        if term.grouping not in groupings:
            groupings[term.grouping] = _encode_grouping(term.grouping, groupings, table, rows)
        grouping = groupings[term.grouping]
        codings = _code_slope(term, grouping, table, rows)
        components.append(Component(str(term), codings, grouping=grouping))
    return components


def choose_blocks(components: Sequence[Component], design: DesignMatrix) -> Blocks | None:
    """Return the partition that leaves the fewest columns for dense linear algebra."""
    groupings = {id(c.grouping): c.grouping for c in components if c.grouping is not None}
    candidates = [_collect_nested(components, grouping.codes) for grouping in groupings.values()]
    # Under a flat intercept, a main effect's contrasts are equivalent to all its indicators.
    candidates += [
        Blocks(component.codings[0].codes, {index: ()})
        for index, component in enumerate(components)
        if component.part
        and len(component.codings) == 1
        and component.column_count + 1 >= _MIN_BLOCKED_FIXED_LEVELS
    ]

    def count_dense_columns(blocks: Blocks | None) -> int:
        members = blocks.members if blocks else {}
        return sum(
            count_columns(members[index]) if index in members else component.column_count
            for index, component in enumerate(components)
        )

    feasible = [
        blocks
        for blocks in candidates
        if sum(map(count_columns, blocks.members.values())) <= MAX_BLOCK_WIDTH
    ]
    best = min(feasible, key=count_dense_columns, default=None)
    covariate_count = sum(len(part.columns) for part in design.parts if part.has_covariate)
    if (column_count := count_dense_columns(best) + covariate_count) > MAX_DENSE_COLUMNS:
        largest = sorted(components, key=lambda component: -component.column_count)[:4]
        sizes = ", ".join(f"{c.name} has {c.column_count:,}" for c in largest)
        raise InputError(
            f"The design has {column_count:,} columns besides those of its largest factor; the "
            f"limit is {MAX_DENSE_COLUMNS}, and {MAX_BLOCK_WIDTH} for each level of that factor. "
            f"Remove or aggregate a term: {sizes}."
        )
    return best


def _collect_nested(components: Sequence[Component], codes: Indices) -> Blocks:
    """Block the random components whose groups each lie within one level of `codes`."""
    members = {}
    for index, component in enumerate(components):
        if component.grouping is None:
            continue
        children = component.grouping.codes
        parents = _get_level_values(children, codes)
        if (parents[children] == codes).all():
            order = np.argsort(parents, kind="stable")
            ranks = np.empty_like(order)
            ranks[order] = np.arange(len(order)) - np.searchsorted(parents[order], parents[order])
            if ranks.max() < MAX_BLOCK_WIDTH:
                members[index] = (_code_indicators(ranks[children]), *component.codings)
    return Blocks(codes, members)


def _get_level_values(codes: Indices, values: Indices) -> Indices:
    """Return, for each level of `codes`, the value in one of its rows."""
    result = np.zeros(codes.max() + 1, dtype=np.intp)
    result[codes] = values
    return result


def _code_indicators(codes: Indices) -> Coding:
    return Coding(codes, np.eye(codes.max() + 1))


def _code_contrasts(factor: Factor) -> Coding:
    """Use an orthonormal sum-to-zero basis, so the prior is exchangeable in the levels."""
    from scipy.linalg import helmert

    return Coding(factor.codes, helmert(len(factor.levels)).T)


def _encode_grouping(
    grouping: Term, previous: dict[Term, Factor], table: Table, rows: Indices
) -> Factor:
    """Return a factor with a level for each observed combination of the `grouping` columns."""
    codes = np.zeros(len(rows), dtype=np.intp)
    for node in grouping:
        factor = encode_factor(node.text, table, rows)
        codes = np.unique(codes * len(factor.levels) + factor.codes, return_inverse=True)[1]
    name, level_count = format_term(grouping), int(codes.max()) + 1
    if level_count < 2:
        raise InputError(f"The random factor {name} has one level. Remove it.")
    for other_grouping, other in previous.items():
        is_nested = (_get_level_values(codes, other.codes)[codes] == other.codes).all()
        if is_nested and len(other.levels) == level_count:
            raise InputError(
                f"The random factors {format_term(other_grouping)} and {name} group the rows "
                "identically, so their variances are not identified. Remove one of them."
            )
    return Factor(codes, tuple(map(str, range(level_count))))


def _code_slope(
    term: RandomTerm, grouping: Factor, table: Table, rows: Indices
) -> tuple[Coding, ...]:
    """Code factors as contrasts, and standardize covariates so that their units do not matter."""
    reference_rows = _get_level_values(grouping.codes, np.arange(len(rows)))[grouping.codes]
    codings = []
    for node in term.slope:
        variable = evaluate_variable(node, table, rows)
        values = variable.codes if isinstance(variable, Factor) else variable.values
        if (values[reference_rows] == values).all():
            raise InputError(
                f"The random slope {term} is not identified: {node} is constant within each "
                f"level of {format_term(term.grouping)}. Remove it from the random term."
            )
        if not isinstance(variable, Factor):
            centered = variable.values - variable.values.mean(axis=0)
            centered /= np.abs(centered).max(axis=0)
            codings.append(Coding(np.arange(len(rows)), centered / centered.std(axis=0)))
        elif len(variable.levels) > MAX_DENSE_COLUMNS:
            raise InputError(f"In {term}, {node} has over {MAX_DENSE_COLUMNS} levels, the limit.")
        else:
            codings.append(_code_contrasts(variable))
    return tuple(codings)
