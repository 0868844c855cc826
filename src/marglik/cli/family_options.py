"""The flags that describe a family, shared by `fit` and `derive`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

import typer

from marglik.cli.flags import make_option
from marglik.errors import InputError

if TYPE_CHECKING:
    from marglik.families.family import Family


@dataclass(frozen=True, slots=True)
class FormulaOptions:
    """The options of a symbolic family, other than its density."""

    support: str | None
    parameters: Sequence[str] | None
    discrete: bool
    variable: str

    @property
    def is_specified(self) -> bool:
        return bool(self.support or self.parameters or self.discrete)

    def build_family(self, density: str, name: str | None = None) -> "Family":
        from marglik.families.family import Family

        ranges = {
            key: [_parse_number(end, "--parameter") for end in _parse_pair(limits, "--parameter")]
            for key, limits in _parse_assignments(self.parameters, "--parameter").items()
        }
        ends = _parse_pair(self.support or ("0,inf" if self.discrete else "-inf,inf"), "--support")
        return Family.from_density(
            density, ends, ranges, discrete=self.discrete, variable=self.variable, name=name
        )


def collect_formula_options(
    support: Annotated[
        str | None,
        make_option("--support", "LOW,HIGH", "The density's support, as 0,inf or 0,theta."),
    ] = None,
    parameters: Annotated[
        list[str] | None,
        typer.Option(
            "--parameter",
            "--parameters",
            metavar="NAME=LOW,HIGH",
            help="A parameter of the density and its range, as alpha=0,inf; repeatable.",
        ),
    ] = None,
    discrete: Annotated[
        bool, make_option("--discrete", None, "The formula is a mass function.")
    ] = False,
    variable: Annotated[str, make_option("--variable", "NAME", "The density's variable.")] = "x",
) -> FormulaOptions:
    return FormulaOptions(support, parameters, discrete, variable)


def _parse_assignments(items: Sequence[str] | None, option: str) -> dict[str, str]:
    pairs = {}
    for item in items or ():
        name, equals, value = (part.strip() for part in item.partition("="))
        if not equals or not name or name in pairs:
            raise InputError(f"{option} takes NAME=VALUE, once for each name; got {item!r}.")
        pairs[name] = value
    return pairs


def parse_named_numbers(items: Sequence[str] | None, option: str) -> dict[str, float]:
    return {
        name: _parse_number(value, option)
        for name, value in _parse_assignments(items, option).items()
    }


def parse_truncation(text: str | None) -> list[float | None] | None:
    if text is None:
        return None
    ends = _parse_pair(text, "--truncation")
    return [_parse_number(end, "--truncation") if end.strip() else None for end in ends]


def _parse_number(text: str, option: str) -> float:
    try:
        return float(text.replace("∞", "inf").replace("−", "-"))
    except ValueError:
        raise InputError(f"{option} needs a number, and {text!r} is not one.") from None


def _parse_pair(text: str, option: str) -> list[str]:
    text = text.strip()
    if text[:1] in ("(", "[") and text[-1:] in (")", "]"):
        text = text[1:-1]
    if len(ends := text.split(",")) != 2:
        raise InputError(f"{option} takes LOW,HIGH, such as 0,inf; got {text!r}.")
    return ends
