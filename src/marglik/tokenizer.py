"""The tokenizer of every text grammar: densities, regression formulas and constraints."""

import re
from collections.abc import Callable, Iterable
from typing import NamedTuple

from marglik.errors import InputError

NUMBER_PATTERN = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_DEFAULT_PATTERNS = {
    "quoted": r"`[^`]+`",
    "number": NUMBER_PATTERN,
    "name": r"[^\W\d]\w*",
    "symbol": r"\*\*|[<>=!]=|\S",
}


class Token(NamedTuple):
    """A token's kind, its source text (backticks included) and its character offset."""

    kind: str
    text: str
    offset: int = -1


END_TOKEN = Token("end", "")


def tokenize(text: str, **patterns: str) -> list[Token]:
    """Split `text` into tokens of kind "quoted", "number", "name" or "symbol", skipping spaces.

    Each keyword names a kind and gives its regular expression, which must not match the empty
    string. These are tried first, in order, and replace a default of the same name. Any other
    character is a "symbol", so the parser reports it.

    >>> [token.text for token in tokenize("2x ** `a b` <= 1e-3")]
    ['2', 'x', '**', '`a b`', '<=', '1e-3']
    """
    patterns |= {kind: regex for kind, regex in _DEFAULT_PATTERNS.items() if kind not in patterns}
    combined = "|".join(f"(?P<{kind}>{regex})" for kind, regex in patterns.items())
    return [Token(m.lastgroup or "", m[0], m.start()) for m in re.finditer(combined, text)]


class TokenStream:
    """A cursor over tokens, for recursive-descent parsers.

    `make_error` builds the exception for a description of a syntax error.
    """

    def __init__(self, tokens: Iterable[Token], make_error: Callable[[str], InputError]) -> None:
        self._stack, self._make_error = [END_TOKEN, *reversed(list(tokens))], make_error

    @property
    def next_token(self) -> Token:
        """The first unconsumed token, or `END_TOKEN`."""
        return self._stack[-1]

    def pop_token(self) -> Token:
        """Consume and return the next token."""
        return self._stack.pop() if len(self._stack) > 1 else END_TOKEN

    def accept_symbol(self, *symbols: str) -> str:
        """Consume and return the next token's text if it is one of `symbols`; else return ""."""
        kind, text, _ = self.next_token
        return self.pop_token().text if kind == "symbol" and text in symbols else ""

    def expect_symbol(self, symbol: str) -> None:
        """Consume `symbol`, or raise."""
        if not self.accept_symbol(symbol):
            text = self.next_token.text
            raise self._make_error(
                f"{symbol!r} is missing before {repr(text) if text else 'the end'}"
            )

    def expect_end(self) -> None:
        """Raise if any token is unconsumed."""
        if self.next_token is not END_TOKEN:
            raise self._make_error(f"{self.next_token.text!r} is unexpected")
