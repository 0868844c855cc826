"""Parse a formula into a SymPy expression. SymPy's own parser is not used: it calls `eval`."""

import math
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import sympy as sp

from marglik.errors import InputError
from marglik.families.symbolic.budget import require_within_budget
from marglik.tokenizer import TokenStream, tokenize

Expr = Any  # SymPy ships no types

MAX_LENGTH = 1000
MAX_DEPTH = 30
MAX_INTERPRETATIONS = 8
AMBIGUOUS_DIVISION_MESSAGE = "a/b c could be (a/b)*c or a/(b*c); add * or parentheses"
MAX_CONSTANT = 1000  # as an exponent, or as a function's argument

FUNCTIONS: dict[str, tuple[int, Callable[..., Expr]]] = {
    **{name: (1, getattr(sp, name)) for name in ("exp", "log", "sqrt", "erf", "erfc", "zeta")},
    **{name: (1, getattr(sp, name)) for name in ("gamma", "loggamma", "factorial")},
    **{name: (1, getattr(sp, name)) for name in ("sin", "cos", "tan", "atan", "sinh", "cosh")},
    "tanh": (1, sp.tanh),
    "ln": (1, sp.log),
    "lgamma": (1, sp.loggamma),
    "abs": (1, sp.Abs),
    "sech": (1, lambda x: 1 / sp.cosh(x)),
    "beta": (2, lambda a, b: sp.gamma(a) * sp.gamma(b) / sp.gamma(a + b)),
    "binomial": (2, sp.binomial),
    "choose": (2, sp.binomial),
    "besseli": (2, sp.besseli),
    "besselk": (2, sp.besselk),
}
_ALIASES = {"Γ": "gamma", "B": "beta"}
_CONSTANTS = {"pi": sp.pi, "e": sp.E}
_OPERATOR_TRANSLATION = str.maketrans("−–·×⋅∗÷[]{}", "--****/()()")
_SUPERSCRIPT_PATTERN = re.compile("[⁻⁰¹²³⁴-⁹]+")
_GREEK_PATTERN = re.compile("([Α-ω](?:_?[0-9]+)?)")


def canonicalize_name(name: str) -> str:
    """A name with its Greek letters spelled out, so that α and alpha are one parameter."""

    def spell_letter(letter: str) -> str:
        if not "α" <= letter <= "ω":
            return letter
        return unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda")

    return "".join(map(spell_letter, unicodedata.normalize("NFKC", name)))


def parse_expression(
    text: str,
    symbols: Mapping[str, Expr],
    functions: Mapping[str, tuple[int, Callable[..., Expr]]] = FUNCTIONS,
) -> Expr:
    """`symbols` holds every name that the text may use, by its canonical spelling."""
    return _parse_interpretation(text, symbols, functions, ())


def parse_interpretations(text: str, symbols: Mapping[str, Expr]) -> list[Expr]:
    """Every distinct meaning of `text`, where each a/b c is either (a/b)*c or a/(b*c)."""
    interpretations, pending = [], list[tuple[bool, ...]]([()])
    while pending:
        choices = pending.pop()
        try:
            interpretations.append(_parse_interpretation(text, symbols, FUNCTIONS, choices))
        except _AmbiguousDivisionError:
            pending += [(*choices, True), (*choices, False)]
            if len(interpretations) + len(pending) > MAX_INTERPRETATIONS:
                raise
    return list(dict.fromkeys(interpretations))


class _AmbiguousDivisionError(InputError):
    """A factor follows a divisor with no operator, and `choices` has no entry for it."""


def _parse_interpretation(
    text: str,
    symbols: Mapping[str, Expr],
    functions: Mapping[str, tuple[int, Callable[..., Expr]]],
    choices: Sequence[bool],
) -> Expr:
    """`choices` says, for each ambiguous factor in order, whether it extends the divisor."""
    if not isinstance(text, str) or not text.strip():
        raise InputError("The formula must be text, such as 'rate * exp(-rate*x)'.")
    if len(text) > MAX_LENGTH:
        raise InputError(f"The formula has {len(text):,} characters; the limit is {MAX_LENGTH:,}.")
    parser = _Parser(text, symbols, functions, choices)
    expression = require_within_budget(parser.parse_sum)
    parser.expect_end()
    return expression


class _Parser(TokenStream):
    def __init__(
        self,
        text: str,
        symbols: Mapping[str, Expr],
        functions: Mapping[str, tuple[int, Callable[..., Expr]]],
        choices: Sequence[bool],
    ) -> None:
        self.choices = list(reversed(choices))
        self.text, self.symbols, self.functions, self.depth = text, symbols, functions, 0
        normalized = unicodedata.normalize("NFKC", _SUPERSCRIPT_PATTERN.sub(r"^(\g<0>)", text))
        tokens = []
        for token in tokenize(normalized.translate(_OPERATOR_TRANSLATION)):
            if token.kind != "name" or canonicalize_name(token.text) in symbols:
                tokens.append(token)
            else:  # "λx" is a product, unless it is a declared name
                tokens += tokenize(" ".join(_GREEK_PATTERN.split(token.text)))
        super().__init__(tokens, self.make_error)

    def make_error(self, problem: str) -> InputError:
        return InputError(f"Cannot read the formula {self.text[:200]!r}: {problem}.")

    def parse_sum(self) -> Expr:
        total = self.parse_product()
        while sign := self.accept_symbol("+", "-"):
            total = self.validate_magnitude(
                total + self.parse_product() * (1 if sign == "+" else -1)
            )
        return total

    def parse_product(self) -> Expr:
        total, divided = self.parse_unary(), False
        while True:
            if operator := self.accept_symbol("*", "/"):
                divided = operator == "/"
                total = total / self.parse_unary() if divided else total * self.parse_unary()
            elif self.next_token.text in ("(", "√") or self.next_token.text[:1].isalpha():
                if divided and not self.choices:
                    raise _AmbiguousDivisionError(str(self.make_error(AMBIGUOUS_DIVISION_MESSAGE)))
                divided = divided and self.choices.pop()
                total = total / self.parse_unary() if divided else total * self.parse_unary()
            else:
                return total
            total = self.validate_magnitude(total)

    def parse_unary(self) -> Expr:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise self.make_error(f"it is nested more than {MAX_DEPTH} deep")
        if sign := self.accept_symbol("+", "-"):
            value = self.parse_unary() * (1 if sign == "+" else -1)
        else:
            value = self.parse_atom()
            if self.accept_symbol("!"):
                value = self.apply_function(sp.factorial, [value])
            if self.accept_symbol("^", "**"):
                exponent = self.parse_unary()
                self.require_small(
                    exponent.as_coeff_Add()[0], exponent if exponent.is_number else 0
                )
                value = self.validate_magnitude(value**exponent)
        self.depth -= 1
        return value

    def parse_atom(self) -> Expr:
        if self.accept_symbol("("):
            inner = self.parse_sum()
            self.expect_symbol(")")
            return inner
        if self.accept_symbol("|"):
            inner = self.parse_sum()
            self.expect_symbol("|")
            return self.apply_function(sp.Abs, [inner])
        if self.accept_symbol("√"):
            if self.next_token.text == "√":
                raise self.make_error("write a repeated root with parentheses")
            return self.apply_function(sp.sqrt, [self.parse_atom()])
        token = self.next_token.text
        if self.next_token.kind == "number":
            if len(token) > 40 or abs(int(token.lower().partition("e")[2] or 0)) > 300:
                raise self.make_error(f"the number {token[:40]} is too long or too large")
            return sp.Rational(self.pop_token().text)
        if not token.isidentifier():
            raise self.make_error(
                f"{token!r} is unexpected" if token else "an operand is missing at the end"
            )
        return self.parse_name(self.pop_token().text)

    def parse_name(self, token: str) -> Expr:
        name = canonicalize_name(token)
        arity, function = self.functions.get(_ALIASES.get(token, name.lower()), (0, None))
        if function is not None and self.next_token.text == "(":
            self.expect_symbol("(")
            arguments = [self.parse_sum()]
            while self.accept_symbol(","):
                arguments.append(self.parse_sum())
            self.expect_symbol(")")
            if name in self.symbols and len(arguments) == 1 and (arity > 1 or token == "γ"):
                raise self.make_error(
                    f"{token} is also a function; write {token}*(...) for a product"
                )
            if len(arguments) != arity:
                raise self.make_error(f"{token} takes {arity} argument(s)")
            return self.apply_function(function, arguments)
        if name in self.symbols or name in _CONSTANTS:
            return self.symbols.get(name, _CONSTANTS.get(name))
        raise self.make_error(
            f"{token!r} is not one of {', '.join(self.symbols)}. Declare it as a parameter, with "
            f"its range; write products with *; the functions are {', '.join(self.functions)}"
        )

    def apply_function(self, function: Callable[..., Expr], arguments: list[Expr]) -> Expr:
        if arguments[-1].is_number and function not in (sp.log, sp.sqrt, sp.Abs):
            self.require_small(*arguments)
        elif function is sp.exp:  # exp(k log 9) evaluates to 9^k
            logs = [t for t in sp.Add.make_args(arguments[0]) if t.has(sp.log)]
            self.require_small(*(term.as_coeff_Mul()[0] for term in logs))
        try:
            return self.validate_magnitude(function(*arguments))
        except ValueError as error:
            if isinstance(error, InputError):
                raise
            raise self.make_error("a function is undefined at its argument") from error

    def require_small(self, *values: Expr) -> None:
        for value in map(sp.S, values):
            if value.is_number and (abs(value) > MAX_CONSTANT or getattr(value, "q", 1) > 10**6):
                raise self.make_error(
                    f"an exponent or a function's constant exceeds {MAX_CONSTANT}, or has over "
                    "six decimals"
                )

    def validate_magnitude(self, value: Expr) -> Expr:
        """Raise for huge numbers, because exact arithmetic on them cannot be interrupted."""
        if value.has(sp.zoo, sp.nan, sp.oo, -sp.oo, sp.I):
            raise self.make_error("part of it is infinite, undefined or not real")
        if any(max(abs(r.p), r.q).bit_length() > 1024 for r in value.atoms(sp.Rational)):
            raise self.make_error("a number in it is too large")
        self.require_small(*(p.exp for p in value.atoms(sp.Pow) if p.exp.is_Integer))
        if value.is_number and not math.isfinite(abs(complex(value))):
            raise self.make_error("a number in it is too large")
        return value
