"""Build the design matrix of a formula's terms."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import chain, combinations, product
from typing import TYPE_CHECKING

import numpy as np

from marglik.errors import InputError
from marglik.numerics.arrays import Array, Indices, as_array
from marglik.regression_models.formula import Term, format_term
from marglik.regression_models.formula_parser import Node
from marglik.regression_models.variables import Factor, NumericVariable, evaluate_variable
from marglik.tables.table import Table

if TYPE_CHECKING:
    from scipy.sparse import csc_array, csr_array

type Matrix = Array | csc_array | csr_array

RESERVED_NAMES = ("Intercept", "sigma", "g")  # the names of the other parameters
MAX_COLUMNS = 1000
MAX_CELLS = 250_000_000  # stored values
# A design is sparse if its dense form is this large, and this many times its stored values.
_SPARSE_MIN_CELLS = 100_000
_SPARSE_MIN_RATIO = 8

_Variables = Mapping[Node, NumericVariable | Factor]
_Entries = tuple[Indices | int, Array]  # a column index and a value for each row


@dataclass(frozen=True, slots=True)
class DesignTerm:
    name: str
    kind: str  # "number", "factor with 3 levels (a, b, c)", and so on
    columns: range


@dataclass(frozen=True, slots=True, eq=False)
class DesignPart:
    """One product of covariates and factor contrasts. A term whose lower terms are absent has
    several."""

    term_index: int
    nodes: Term
    factors: tuple[Factor, ...]
    columns: range

    @property
    def has_covariate(self) -> bool:
        return len(self.factors) < len(self.nodes)


@dataclass(frozen=True, slots=True)
class DesignMatrix:
    """The columns of the fixed terms, without the intercept."""

    matrix: "Array | csc_array"  # (rows, columns)
    names: tuple[str, ...]
    terms: tuple[DesignTerm, ...]
    parts: tuple[DesignPart, ...]
    notes: tuple[str, ...]  # on how the variables were read

    def get_prior_keys(self, auxiliary: str | None) -> list[str]:
        """Return the valid keys of a prior dict; `auxiliary` is the family's extra parameter."""
        names = ["Intercept", *(term.name for term in self.terms), *self.names, auxiliary, "*"]
        return [name for name in dict.fromkeys(names) if name is not None]


def build_design(
    terms: Sequence[Term], table: Table, rows: Indices, center: bool, auxiliary: str | None = None
) -> DesignMatrix:
    """Code each factor against its first level.

    With `center`, numeric variables are centred in each interaction whose lower terms are
    present. The column space is unchanged, and a large offset causes no cancellation.
    """
    nodes = dict.fromkeys(node for term in terms for node in term)
    variables = {node: evaluate_variable(node, table, rows) for node in nodes}
    parts = list(_iter_term_products(terms, variables))
    column_count = sum(
        math.prod(_count_columns(variables[node]) for node in part) for _, part in parts
    )
    # In each row, a factor has at most one nonzero column.
    nonzeros_per_row = sum(
        math.prod(
            _count_columns(values)
            for node in part
            if isinstance(values := variables[node], NumericVariable)
        )
        for _, part in parts
    )
    is_sparse = (
        column_count >= _SPARSE_MIN_RATIO * nonzeros_per_row
        and column_count * len(rows) >= _SPARSE_MIN_CELLS
    )
    cell_count = (nonzeros_per_row if is_sparse else column_count) * len(rows)
    _check_size(column_count, cell_count, variables)

    present = set(map(frozenset, terms))
    names: list[str] = []
    blocks: list[Iterator[_Entries]] = []
    centered_names: dict[str, None] = {}
    spans: dict[Term, range] = {}
    design_parts = []
    for term, part in parts:
        first_column = len(names)
        is_centered = center and len(term) > 1 and has_lower_terms(term, present)
        centered_names |= {
            str(n): None for n in part if is_centered and isinstance(variables[n], NumericVariable)
        }
        start = spans[term].start if term in spans else first_column
        blocks.append(
            _generate_entries([variables[node] for node in part], is_centered, len(names))
        )
        names += map(":".join, product(*(_get_labels(node, variables[node]) for node in part)))
        spans[term] = range(start, len(names))
        factors = tuple(v for node in part if isinstance(v := variables[node], Factor))
        design_parts.append(
            DesignPart(len(spans) - 1, part, factors, range(first_column, len(names)))
        )
    matrix = _assemble_matrix(chain(*blocks), (len(rows), column_count), is_sparse)
    design_terms = tuple(
        DesignTerm(format_term(term), _describe_term(term, variables), span)
        for term, span in spans.items()
    )
    names = [f"`{name}`" if name in (*RESERVED_NAMES, auxiliary) else name for name in names]
    notes = [*_iter_coding_warnings(variables)]
    if centered_names:
        notes.append(f"Centred in interactions: {', '.join(centered_names)}.")
    return DesignMatrix(matrix, tuple(names), design_terms, tuple(design_parts), tuple(notes))


def _iter_coding_warnings(variables: _Variables) -> Iterator[str]:
    """Yield notes on likely mistakes: single-row levels, and group codes read as numeric."""
    single_row_levels = []
    for node, values in variables.items():
        if isinstance(values, Factor):
            level_indices = np.flatnonzero(np.bincount(values.codes) == 1).tolist()
            single_row_levels += [f"{node} = {values.levels[i]!r}" for i in level_indices]
        elif (
            node.kind == "column"
            and values.values.min() in (0, 1)
            and 2 <= np.ptp(values.values) <= max(5, len(values.values) / 2)
        ):
            codes, counts = np.unique(values.values, return_counts=True)
            is_balanced = counts.min() == counts.max() > 1
            if (np.diff(codes) == 1).all() and (len(codes) <= 6 or is_balanced):
                yield (
                    f"{node}, with the values {codes[0]:g} to {codes[-1]:g}, was taken as a "
                    f"number. If those name groups, write C({node})."
                )
    if single_row_levels:
        yield f"Levels with one row only: {', '.join(single_row_levels[:8])}."


def has_lower_terms(term: Term, present: set[frozenset[Node]]) -> bool:
    """Whether an interaction comes with each of its main effects and lower interactions."""
    if 2 ** len(term) - 1 > len(present):
        return False
    lower = (combinations(term, size) for size in range(1, len(term)))
    return all(frozenset(part) in present for parts in lower for part in parts)


def _iter_term_products(
    terms: Sequence[Term], variables: _Variables
) -> Iterator[tuple[Term, Term]]:
    """Yield each term's products of covariates and contrasts that no earlier term supplies.

    An interaction without its main effects thus still spans every combination of levels.
    """
    supplied: set[frozenset[Node]] = {frozenset()}
    for term in terms:
        factors = [node for node in term if isinstance(variables[node], Factor)]
        if 2 ** len(factors) > 2 * MAX_COLUMNS:
            raise InputError(f"{format_term(term)} has over {MAX_COLUMNS:,} columns, the limit.")
        for size in range(len(factors) + 1):
            for selected in combinations(factors, size):
                part = tuple(node for node in term if node in selected or node not in factors)
                if frozenset(part) not in supplied:
                    supplied.add(frozenset(part))
                    yield term, part


def _count_columns(values: NumericVariable | Factor) -> int:
    return len(values.labels) if isinstance(values, NumericVariable) else len(values.levels) - 1


def _get_labels(node: Node, values: NumericVariable | Factor) -> Sequence[str]:
    if isinstance(values, NumericVariable):
        return values.labels
    return [f"{node}[{level}]" for level in values.levels[1:]]


def _generate_entries(
    variables: Sequence[NumericVariable | Factor], is_centered: bool, start: int
) -> Iterator[_Entries]:
    """The row-wise Kronecker product of `variables`, whose first column has the index `start`."""
    choices: list[list[_Entries]] = []
    for values in variables:
        if isinstance(values, Factor):
            choices.append([(np.maximum(values.codes - 1, 0), as_array(values.codes > 0))])
        else:
            matrix = values.values - values.values.mean(axis=0) if is_centered else values.values
            choices.append(list(enumerate(matrix.T)))
    for selected in product(*choices):
        column: Indices | int = 0
        for values, (index, _) in zip(variables, selected, strict=True):
            column = column * _count_columns(values) + index
        yield start + column, reduce(np.multiply, (entry for _, entry in selected))


def _assemble_matrix(
    entries: Iterator[_Entries], shape: tuple[int, int], is_sparse: bool
) -> "Array | csc_array":
    rows = np.arange(shape[0])
    if not is_sparse:
        matrix = np.zeros(shape, order="F")
        for columns, values in entries:
            matrix[slice(None) if isinstance(columns, int) else rows, columns] = values
        return matrix
    from scipy.sparse import csc_array

    triplets = [
        (values[is_nonzero], rows[is_nonzero], np.broadcast_to(columns, len(rows))[is_nonzero])
        for columns, values in entries
        for is_nonzero in [values != 0]
    ]
    data, row_indices, column_indices = map(np.concatenate, zip(*triplets, strict=True))
    return csc_array((data, (row_indices, column_indices)), shape=shape)


def _describe_term(term: Term, variables: _Variables) -> str:
    if len(term) > 1:
        kinds = ("factor" if isinstance(variables[node], Factor) else "number" for node in term)
        return " × ".join(kinds)
    values = variables[term[0]]
    if isinstance(values, NumericVariable):
        return "number"
    level_list = ", ".join(values.levels[:6]) + ", …" * (len(values.levels) > 6)
    return f"factor with {len(values.levels)} levels ({level_list})"


def require_rows(design: DesignMatrix, min_residual_df: int) -> None:
    """Raise unless the rows outnumber the coefficients by `min_residual_df`."""
    row_count, column_count = design.matrix.shape
    if row_count < (min_rows := column_count + 1 + min_residual_df):
        largest = max(design.terms, key=lambda term: len(term.columns))
        raise InputError(
            f"The formula has {column_count:,} columns, so it needs {min_rows:,} rows and has "
            f"{row_count:,}. Use fewer terms; the largest is {largest.name}: {largest.kind}."
        )


def _check_size(column_count: int, cell_count: int, variables: _Variables) -> None:
    factors = {str(node): v.levels for node, v in variables.items() if isinstance(v, Factor)}
    for name, levels in factors.items():
        if len(levels) < 2:
            raise InputError(f"The factor {name} has one level, {levels[0]!r}. Remove it.")
    if column_count > MAX_COLUMNS or cell_count > MAX_CELLS:
        largest = max(factors, key=lambda name: len(factors[name]), default=None)
        hint = f" The factor {largest} has {len(factors[largest]):,} levels." if largest else ""
        raise InputError(
            f"The formula has {column_count:,} columns and {cell_count:,} stored values; the "
            f"limits are {MAX_COLUMNS:,} and {MAX_CELLS:,}.{hint} Use fewer terms."
        )
