"""`marglik derive`: the formulas that follow from a density."""

from typing import Annotated, Any

import typer

from marglik.cli.family_options import FormulaOptions, collect_formula_options, parse_named_numbers
from marglik.cli.flags import OptionGroup, make_option
from marglik.cli.options import Json

OptionalStrings = list[str] | None


def run_command(
    density: Annotated[
        str, typer.Argument(metavar="DENSITY", help="A formula, or a family's name.")
    ],
    formula: Annotated[FormulaOptions, OptionGroup(collect_formula_options)],
    fixed: Annotated[
        OptionalStrings, make_option("--fixed", "n=TRIALS", "The binomial's trials.")
    ] = None,
    statistic: Annotated[
        OptionalStrings,
        make_option("--statistic", "TEXT", "Is it sufficient? As 'sum(log(x))'; repeat for a set."),
    ] = None,
    at: Annotated[
        OptionalStrings,
        make_option("--at", "NAME=VALUE", "Evaluate the information at this value; repeatable."),
    ] = None,
    latex: Annotated[bool, make_option("--latex", None, "Print LaTeX.")] = False,
    as_json: Json = False,
) -> None:
    """Derive a density's sufficient statistics, moments, estimators and information."""
    from marglik.families.family import Family
    from marglik.reporting.strict_json import dump_strict_json
    from marglik.reporting.text.formulas import format_latex, format_lines, iter_derivation_lines

    if not formula.is_specified and density.replace("-", "_").replace(" ", "_").isidentifier():
        family = Family.named(density, **parse_named_numbers(fixed, "--fixed"))
    else:
        family = formula.build_family(density)
    derivation = family.derive()
    lines, fields = list(iter_derivation_lines(derivation)), _stringify_formulas(derivation)
    if at:
        information = family.fisher_information(**parse_named_numbers(at, "--at"))
        fields["fisher_information"] = information
        rows = (", ".join(f"{value:.8g}" for value in row) for row in information)
        lines.append((f"information at {', '.join(at)}", "; ".join(rows)))
    if statistic:
        fields["verdict"] = verdict = family.check_statistic(statistic)
        lines.append((f"is {', '.join(statistic)} sufficient?", repr(verdict)))
    print(
        dump_strict_json(fields)
        if as_json
        else format_latex(lines)
        if latex
        else format_lines(lines)
    )


def _stringify_formulas(value: Any) -> Any:
    """The same nesting of fields, with each formula as text."""
    from marglik.reporting.text.formulas import format_expression

    if hasattr(value, "__dataclass_fields__"):
        value = {name: getattr(value, name) for name in value.__dataclass_fields__}
    if isinstance(value, dict):
        return {key: _stringify_formulas(item) for key, item in value.items()}
    if isinstance(value, list | tuple) or getattr(value, "is_Matrix", False):
        return [
            _stringify_formulas(item)
            for item in (value.tolist() if hasattr(value, "tolist") else value)
        ]
    return None if value is None else format_expression(value)
