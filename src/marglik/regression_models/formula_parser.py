"""Parse a formula into two syntax trees. No part of it is executed as Python.

formulaic is not used here: version 1.2 imports pandas, which adds about 500 modules and 70 MB to
every regression's start-up. The tests check the design's column space against it instead.
"""

import re
import unicodedata
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from marglik.errors import InputError
from marglik.tokenizer import END_TOKEN, NUMBER_PATTERN, Token, TokenStream, tokenize

MAX_CHARACTERS = 20_000
MAX_DEPTH = 30

_SYMBOLS = frozenset("+-*/:^(),~.|")
_PRECEDENCE = {"+": 1, "-": 1, "*": 2, "/": 2, ":": 3, "^": 5}
_NEGATION_PRECEDENCE = 4


@dataclass(frozen=True, slots=True)
class Node:
    """A "column", "number", "call", "operator" or "random" term, with its text and its operands."""

    kind: str
    text: str
    operands: tuple[Node, ...] = ()

    @property
    def columns(self) -> tuple[str, ...]:
        names = (self.text,) if self.kind == "column" else ()
        return names + tuple(name for operand in self.operands for name in operand.columns)

    def __str__(self) -> str:
        if self.kind == "call":
            return f"{self.text}({', '.join(map(str, self.operands))})"
        if self.kind == "random":
            return f"({self.operands[0]}|{self.operands[1]})"
        if self.kind != "operator":
            return self.text
        parts = [f"({o})" if o.kind == "operator" else str(o) for o in self.operands]
        return self.text + parts[0] if len(parts) == 1 else self.text.join(parts)


def parse_sides(text: str, names: Sequence[str], find: Callable[[str], str]) -> tuple[Node, Node]:
    """Return the trees on the left and the right of the `~`."""
    if not isinstance(text, str) or len(text) > MAX_CHARACTERS:
        raise InputError(f"A formula is text of at most {MAX_CHARACTERS:,} characters: 'y ~ x'.")

    def make_error(problem: str) -> InputError:
        return InputError(f"In the formula {text[:200]!r}, {problem}. Write it as 'y ~ x + group'.")

    tokens = TokenStream(_tokenize_formula(unicodedata.normalize("NFC", text), names), make_error)
    parser = _Parser(tokens, find, make_error)
    response = parser.parse_expression()
    tokens.expect_symbol("~")
    right = parser.parse_expression()
    tokens.expect_end()
    return response, right


def _tokenize_formula(text: str, names: Sequence[str]) -> Iterator[Token]:
    patterns = _build_unquoted_name_patterns(names)
    for token in tokenize(text, **patterns, number=NUMBER_PATTERN + r"(?!\w)", name=r"\w[\w.]*"):
        if token.kind == "ambiguous":
            raise InputError(
                f"In the formula, {token.text} is both a column's name and a combination of "
                f"columns. Write `{token.text}` between backticks for the column, or change the "
                "spacing for the combination."
            )
        if token.text == "**":
            yield token._replace(text="^")
        elif token.kind == "symbol" and token.text not in _SYMBOLS:
            raise InputError(
                f"The formula has {token.text!r} at character {token.offset + 1}, which is not an "
                "operator. Put a column name that contains it between `backticks`."
            )
        else:
            yield token


def _build_unquoted_name_patterns(names: Sequence[str]) -> dict[str, str]:
    """Return patterns for the names that contain spaces or symbols, by token kind.

    A name is "ambiguous" if it also parses as other columns joined by operators.
    """
    folded = {name.casefold() for name in names}
    alternatives = {"ambiguous": ["(?!)"], "column": ["(?!)"]}  # (?!) never matches
    for name in sorted(names, key=len, reverse=True):
        if re.match(r"\w", name) and re.search(r"[^\W\d]", name) and re.search(r"\W", name):
            parts = re.split("[-+*:~/]", name)
            is_ambiguous = len(parts) > 1 and {part.strip().casefold() for part in parts} <= folded
            alternatives["ambiguous" if is_ambiguous else "column"].append(re.escape(name))
    return {kind: rf"(?i:{'|'.join(items)})(?![\w(])" for kind, items in alternatives.items()}


@dataclass(frozen=True, slots=True)
class _Parser:
    """Precedence climbing. One grammar covers terms and the arithmetic inside calls."""

    tokens: TokenStream
    find: Callable[[str], str]
    make_error: Callable[[str], InputError]

    def parse_expression(self, min_precedence: int = 1, depth: int = 0) -> Node:
        if depth > MAX_DEPTH:
            raise InputError(f"The formula is nested over {MAX_DEPTH} deep. Simplify it.")
        left = self._parse_operand(depth)
        operators = [symbol for symbol, value in _PRECEDENCE.items() if value >= min_precedence]
        while symbol := self.tokens.accept_symbol(*operators):
            right = self.parse_expression(_PRECEDENCE[symbol] + (symbol != "^"), depth + 1)
            if symbol == left.text == "+" and left.kind == "operator":
                left = Node("operator", symbol, (*left.operands, right))  # a long sum stays flat
            else:
                left, depth = Node("operator", symbol, (left, right)), depth + 1
        return left

    def _parse_operand(self, depth: int) -> Node:
        if self.tokens.accept_symbol("-"):
            return Node("operator", "-", (self.parse_expression(_NEGATION_PRECEDENCE, depth + 1),))
        if self.tokens.accept_symbol("("):
            inner = self.parse_expression(1, depth + 1)
            if self.tokens.accept_symbol("|"):
                self.tokens.accept_symbol("|")  # random terms are independent, so || equals |
                inner = Node("random", "|", (inner, self.parse_expression(1, depth + 1)))
            self.tokens.expect_symbol(")")
            return inner
        if self.tokens.accept_symbol("."):
            return Node("others", ".")
        kind, text, _ = token = self.tokens.pop_token()
        if token is END_TOKEN or kind == "symbol":
            position = repr(text) if text else "the end"
            raise self.make_error(f"a column name is missing before {position}")
        if kind == "number":
            return Node("number", text)
        if kind == "name" and self.tokens.accept_symbol("("):
            arguments = [self.parse_expression(1, depth + 1)]
            while self.tokens.accept_symbol(","):
                arguments.append(self.parse_expression(1, depth + 1))
            self.tokens.expect_symbol(")")
            return Node("call", text.removeprefix("np."), tuple(arguments))
        return Node("column", self.find(text[1:-1] if kind == "quoted" else text))
