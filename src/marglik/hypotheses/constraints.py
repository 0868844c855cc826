"""Parse constraints such as "a < b < c and mu == 0" into postfix programs over parameter columns.

constraint = comparison {("and" | "&" | ",") comparison}
comparison = sum ("<" | "<=" | ">" | ">=" | "==" | "=") sum {the same operators, sum}
sum        = product {("+" | "-") product}
product    = factor {("*" | "/") factor}
factor     = ("+" | "-") factor | atom [("^" | "**") factor]
atom       = number | parameter | function "(" sum ")" | "(" sum ")" | "|" sum "|"
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

import numpy as np

from marglik.errors import InputError
from marglik.numerics.arrays import Array, Indices, Mask, as_array
from marglik.results.layout import Layout
from marglik.tokenizer import TokenStream, tokenize

MAX_CHARACTERS = 2000
MAX_NESTING_DEPTH = 20
_FUNCTIONS: dict[str, np.ufunc] = {
    "abs": np.absolute,
    "exp": np.exp,
    "log": np.log,
    "log10": np.log10,
    "sqrt": np.sqrt,
}
_OPERATORS: dict[str, np.ufunc] = {
    "+": np.add,
    "-": np.subtract,
    "*": np.multiply,
    "/": np.divide,
}
_COMPARISONS = ("<", "<=", ">", ">=", "==", "=")
_TYPOGRAPHIC_SYMBOLS = str.maketrans({"≤": "<=", "≥": ">=", "−": "-", "×": "*"})
_NAME_PATTERN = r"[^\W\d][\w.]*(?:\[[^\[\]]*\])*"

# In postfix order: an int loads that column, a float is a constant, and a ufunc is applied.
type Program = tuple[int | float | np.ufunc, ...]


@dataclass(frozen=True, slots=True, eq=False)
class Constraint:
    """A conjunction of linear equalities and of inequalities on a model's parameters."""

    text: str
    equalities: Array  # (k, size + 1): row @ [*parameters, 1] == 0
    margins: tuple[Program, ...]  # each is positive where its inequality holds
    is_strict: tuple[bool, ...]  # whether a margin of zero violates the inequality

    @property
    def columns(self) -> Indices:
        """The parameter columns that the constraint refers to."""
        loaded = [step for program in self.margins for step in program if isinstance(step, int)]
        return np.union1d(np.flatnonzero(self.equalities[:, :-1].any(axis=0)), loaded).astype(int)

    def compute_residuals(self, parameters: Array) -> Array:
        """Return each equality's left side minus its right side, shape (n, k)."""
        used = np.flatnonzero(self.equalities[:, :-1].any(axis=0))
        terms = parameters[:, None, used] * self.equalities[:, used]
        return as_array(terms.sum(axis=2) + self.equalities[:, -1])

    def compute_margins(self, parameters: Array) -> Array:
        """Return each inequality's margin, shape (n, m); -inf where it is undefined."""
        margins = np.empty((len(parameters), len(self.margins)))
        for index, program in enumerate(self.margins):
            margins[:, index] = _evaluate_program(program, parameters)
        return np.where(np.isnan(margins), -np.inf, margins)

    def check_inequalities(self, parameters: Array) -> Mask:
        """Return which rows of `parameters`, shape (n, size), satisfy every inequality."""
        margins = self.compute_margins(parameters)
        return np.asarray(np.where(self.is_strict, margins > 0, margins >= 0).all(axis=1))


def parse_constraint(text: str, layout: Layout) -> Constraint:
    """Parse `text`, whose names are labels of `layout`. Raise `InputError` if it is invalid."""
    if len(text) > MAX_CHARACTERS:
        raise InputError(
            f"The constraint has {len(text):,} characters; the limit is {MAX_CHARACTERS:,}."
        )
    return _ConstraintParser(text, layout).parse_conjunction()


def make_equality_margin(row: Array) -> Program:
    """Return the program of -|row @ [*parameters, 1]|, which is zero where the equality holds."""
    program: Program = (float(row[-1]),)
    for column in np.flatnonzero(row[:-1]).tolist():
        program += (column, float(row[column]), np.multiply, np.add)
    return (*program, np.absolute, np.negative)


@np.errstate(all="ignore")
def _evaluate_program(program: Program, parameters: Array) -> Array | float:
    stack: list[Array | float] = []
    for step in program:
        if isinstance(step, np.ufunc):
            stack[-step.nin :] = [step(*stack[-step.nin :])]
        else:
            stack.append(parameters[:, step] if isinstance(step, int) else step)
    return stack[0]


@np.errstate(all="ignore")
def _extract_linear_form(program: Program, size: int) -> Array | None:
    """Return the `size` coefficients and the constant of `program`, or `None` if nonlinear."""
    stack: list[Array] = []
    for step in program:
        form = np.zeros(size + 1)
        if not isinstance(step, np.ufunc):
            form[step if isinstance(step, int) else -1] = 1 if isinstance(step, int) else step
            stack.append(form)
            continue
        operands = stack[-step.nin :]
        is_constant = [not operand[:-1].any() for operand in operands]
        if all(is_constant):
            form[-1] = step(*(operand[-1] for operand in operands))
        elif step in (np.add, np.subtract, np.negative):
            form = step(*operands)
        elif step in (np.multiply, np.divide) and is_constant[1]:
            form = step(operands[0], operands[1][-1])
        elif step is np.multiply and is_constant[0]:
            form = operands[0][-1] * operands[1]
        else:
            return None
        stack[-step.nin :] = [form]
    return stack[0]


def _normalize_label(label: str, ignore_case: bool) -> str:
    label = label.casefold() if ignore_case else label
    return re.sub(r"""[\s'"]""", "", label).replace("][", ",")


class _ConstraintParser:
    def __init__(self, text: str, layout: Layout) -> None:
        self._text, self._layout, self._depth = text, layout, 0
        tokens = tokenize(text.translate(_TYPOGRAPHIC_SYMBOLS), name=_NAME_PATTERN)
        self._tokens = TokenStream(tokens, self._make_error)

    def _make_error(self, cause: str) -> InputError:
        return InputError(f"Cannot parse the constraint {self._text[:80]!r}: {cause}.")

    def parse_conjunction(self) -> Constraint:
        comparisons = self._parse_chain()
        while self._tokens.next_token.text in ("and", "&", ","):
            self._tokens.pop_token()
            comparisons += self._parse_chain()
        self._tokens.expect_end()
        equalities, margins, is_strict = [], [], []
        for left, symbol, right in comparisons:
            difference = (*right, *left) if symbol[0] == "<" else (*left, *right)
            program: Program = (*difference, np.subtract)
            form = _extract_linear_form(program, self._layout.size)
            if form is not None and not (np.isfinite(form).all() and form[:-1].any()):
                raise self._make_error("each comparison needs a parameter and finite constants")
            if symbol[0] != "=":
                margins.append(program)
                is_strict.append(len(symbol) == 1)
            elif form is None:
                # Borel's paradox: a / b == 1 and a == b would condition the prior differently.
                raise self._make_error(
                    "an equality must be linear in the parameters, as in 'a == 2 * b'"
                )
            else:
                equalities.append(form)
        matrix = as_array(equalities).reshape(-1, self._layout.size + 1)
        return Constraint(self._text, matrix, tuple(margins), tuple(is_strict))

    def _parse_chain(self) -> list[tuple[Program, str, Program]]:
        comparisons, left = [], self._parse_sum()
        while symbol := self._tokens.accept_symbol(*_COMPARISONS):
            comparisons.append((left, symbol, right := self._parse_sum()))
            left = right
        if not comparisons:
            text = self._tokens.next_token.text
            location = repr(text) if text else "the end"
            raise self._make_error(f"<, <=, >, >= or == is missing before {location}")
        return comparisons

    def _parse_operations(self, symbols: str, parse_operand: Callable[[], Program]) -> Program:
        program = parse_operand()
        while symbol := self._tokens.accept_symbol(*symbols):
            program += (*parse_operand(), _OPERATORS[symbol])
        return program

    def _parse_sum(self) -> Program:
        return self._parse_operations(
            "+-", lambda: self._parse_operations("*/", self._parse_factor)
        )

    def _parse_factor(self) -> Program:
        if self._depth > MAX_NESTING_DEPTH:
            raise self._make_error(f"it is nested deeper than the limit of {MAX_NESTING_DEPTH}")
        self._depth += 1
        if sign := self._tokens.accept_symbol("+", "-"):
            program = self._parse_factor() + ((np.negative,) if sign == "-" else ())
        else:
            program = self._parse_atom()
            if self._tokens.accept_symbol("^", "**"):
                program += (*self._parse_factor(), np.power)
        self._depth -= 1
        return program

    def _parse_atom(self) -> Program:
        if self._tokens.accept_symbol("("):
            return self._parse_until(")")
        if self._tokens.accept_symbol("|"):
            return (*self._parse_until("|"), np.absolute)
        kind, text, _ = self._tokens.pop_token()
        if kind == "number":
            return (float(text),)
        if kind not in ("name", "quoted"):
            location = repr(text) if text else "the end"
            raise self._make_error(f"a parameter or a number is missing before {location}")
        if kind == "quoted" or not self._tokens.accept_symbol("("):
            return (self._find_column(text.strip("`")),)
        if text not in _FUNCTIONS:
            raise self._make_error(
                f"{text!r} is not one of the functions {', '.join(_FUNCTIONS)}. Put a parameter "
                "name that contains parentheses in backticks"
            )
        return (*self._parse_until(")"), _FUNCTIONS[text])

    def _parse_until(self, closing_symbol: str) -> Program:
        program = self._parse_sum()
        self._tokens.expect_symbol(closing_symbol)
        return program

    def _find_column(self, name: str) -> int:
        """Match `name` to a label, or to one with indices for coordinates; last, in any case."""
        labels = self._layout.labels
        if name in labels:
            return labels.index(name)
        for ignore_case, candidates in product((False, True), (labels, self._layout.index_labels)):
            key, *normalized = (_normalize_label(x, ignore_case) for x in (name, *candidates))
            if normalized.count(key) == 1:
                return normalized.index(key)
        elements = [label for label in labels if label.startswith(f"{name.partition('[')[0]}[")]
        choices = elements or labels
        listed = ", ".join(choices[:12]) + ", …" * (len(choices) > 12)
        raise self._make_error(f"{name!r} is not a scalar parameter. Use one of {listed}")
