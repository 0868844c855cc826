"""The values of a formula's variables: columns, and functions of them."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import numpy as np

from marglik.errors import InputError
from marglik.numerics.arrays import Array, Indices
from marglik.regression_models.formula_parser import Node
from marglik.tables.cells import factorize_cells, is_number, is_quantity
from marglik.tables.table import Table

MAX_DEGREE = 12

_FUNCTIONS: dict[str, Callable[[Array], Array]] = {
    "I": np.positive,
    "abs": np.abs,
    "center": lambda x: x - x.mean(),
    "cos": np.cos,
    "exp": np.exp,
    "log": np.log,
    "log10": np.log10,
    "log1p": np.log1p,
    "log2": np.log2,
    "scale": lambda x: (x - x.mean()) / x.std(ddof=1),
    "sin": np.sin,
    "sqrt": np.sqrt,
}
_OPERATORS = {"+": np.add, "-": np.subtract, "*": np.multiply, "/": np.divide, "^": np.power}
# "12 kg", "$5" and "2024-01-31" are formatted quantities, which are rarely factor levels.
_QUANTITY_PATTERN = re.compile(r"[-+(−$€£<>~]*\s?\.?\d")
# Matched against a name's lower-case words, joined by single spaces. The nouns of _UNIT identify
# a row's unit on their own; those of _QUALIFIED_UNIT can also be measurements ("school" in years).
_UNIT = (
    "subject|subj|sub|sbj|participant|ppt|ppn|pp|patient|respondent|person|individual|student|user"
    "|rater|worker|animal|mouse|rat|chick|plant|dyad|site|plot|batch|cluster|item|pid|sid|uid"
)
_QUALIFIED_UNIT = (
    "school|class|household|family|hospital|clinic|centre|center|firm|store|team|group|block|case"
    "|child|customer|employee|record|sample|study|region|country|state"
)
_INDEX = "id|no|nr|num|number|code|index|idx"
_IDENTIFIER = re.compile(
    rf"(.* )?(id|ids|identifier)|(id ?)?({_UNIT})s?|id ?({_QUALIFIED_UNIT}|{_INDEX})"
    rf"|({_UNIT}|{_QUALIFIED_UNIT}) ?({_INDEX})"
)
_MAX_MAGNITUDE = 1e300  # the sum of a column must not overflow


@dataclass(frozen=True, slots=True)
class NumericVariable:
    values: Array  # (rows, columns)
    labels: tuple[str, ...]


@dataclass(frozen=True, slots=True)
class Factor:
    codes: Indices
    levels: tuple[str, ...]  # sorted, so that the order of the rows does not matter


def evaluate_variable(node: Node, table: Table, rows: Indices) -> NumericVariable | Factor:
    """Evaluate a predictor: a text column as a `Factor`, a numeric one as a `NumericVariable`."""
    if node.kind == "column" and _is_factor_column(node.text, table):
        return encode_factor(node.text, table, rows)
    if node.kind == "column":
        _reject_identifier(node.text, table.get_numbers(node.text)[rows])
    if node.kind == "call" and node.text in ("C", "factor"):
        if len(node.operands) != 1 or node.operands[0].kind != "column":
            raise InputError(f"{node} takes one column name, as in C(group).")
        return encode_factor(node.operands[0].text, table, rows)
    if node.kind == "call" and node.text == "poly":
        return _build_polynomial(node, table, rows)
    return NumericVariable(evaluate_numeric(node, table, rows)[:, None], (str(node),))


def encode_factor(name: str, table: Table, rows: Indices) -> Factor:
    levels, codes = factorize_cells(table.get_levels(name)[rows].tolist())
    order = sorted(range(len(levels)), key=lambda i: _get_level_sort_key(levels[i]))
    return Factor(np.argsort(order)[codes], tuple(levels[i] for i in order))


def evaluate_numeric(node: Node, table: Table, rows: Indices) -> Array:
    """Evaluate arithmetic on columns. No row is dropped: an undefined value is an error."""
    with np.errstate(all="ignore"):
        values = _evaluate_node(node, table, rows)
    if (invalid_rows := np.flatnonzero(~(np.abs(values) <= _MAX_MAGNITUDE))).size:
        row = int(rows[invalid_rows[0]])
        inputs = ", ".join(
            f"{c} = {table.get_numbers(c)[row]:g}" for c in dict.fromkeys(node.columns)
        )
        raise InputError(
            f"{node} is not a finite number in {invalid_rows.size:,} of the rows, first at "
            f"{table.describe_row(row)} ({inputs}). Correct those values, or change the transform; "
            f"magnitudes above {_MAX_MAGNITUDE:g} count as infinite."
        )
    return values


def _evaluate_node(node: Node, table: Table, rows: Indices) -> Array:
    if node.kind == "number":
        return np.full(len(rows), float(node.text))
    if node.kind == "column":
        return table.get_numbers(node.text)[rows]
    if node.kind == "call" and node.text in _FUNCTIONS and len(node.operands) == 1:
        return _FUNCTIONS[node.text](_evaluate_node(node.operands[0], table, rows))
    if node.kind == "operator" and node.text in _OPERATORS:
        operands = [_evaluate_node(operand, table, rows) for operand in node.operands]
        return -operands[0] if len(operands) == 1 else reduce(_OPERATORS[node.text], operands)
    raise InputError(
        f"{node} cannot be computed. A formula may use C(x), poly(x, degree), offset(x), and "
        f"these functions of one argument: {', '.join(_FUNCTIONS)}."
    )


def _build_polynomial(node: Node, table: Table, rows: Indices) -> NumericVariable:
    degree = node.operands[-1].text
    if len(node.operands) != 2 or not degree.isdecimal() or not 1 <= int(degree) <= MAX_DEGREE:
        raise InputError(f"Write {node} as poly(x, degree), with a degree of 1 to {MAX_DEGREE}.")
    standardized = evaluate_numeric(Node("call", "scale", node.operands[:1]), table, rows)
    powers = range(1, int(degree) + 1)
    return NumericVariable(
        standardized[:, None] ** np.array(powers), tuple(f"{node}[{k}]" for k in powers)
    )


def _is_factor_column(name: str, table: Table) -> bool:
    """Return whether a column is a factor; raise for a numeric column with a mistyped cell."""
    column = table.get_column(name)
    if column.is_factor or column.strings is None or not column.is_string.any():
        return column.is_factor
    words = set(column.strings[column.is_string].tolist())
    quantities = [word for word in words if _QUANTITY_PATTERN.match(word) or is_quantity(word)]
    is_mixed = not np.isnan(column.values).all()
    if is_mixed or 2 * len(quantities) > len(words) or any(map(is_number, words)):
        try:
            table.get_numbers(name)
        except InputError as error:
            raise InputError(f"{error} If the column is a factor, write C({name}).") from None
    return True


def _reject_identifier(name: str, values: Array) -> None:
    """Raise for repeated integers under a name like ID, where a slope is almost never intended."""
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    if not _IDENTIFIER.fullmatch(" ".join(words)) or not (values == np.round(values)).all():
        return
    # With two values, the slope and the factor are the same model.
    if 2 < (distinct_count := len(np.unique(values))) < len(values):
        raise InputError(
            f"Column {name!r} looks like an identifier: {distinct_count:,} distinct integers in "
            f"{len(values):,} rows. Write C({name}) to use it as a factor, or I({name}) to fit a "
            "slope to its values."
        )


def _get_level_sort_key(level: str) -> tuple[float, str]:
    try:
        return float(level), level
    except ValueError:
        return np.inf, level.casefold() + level
