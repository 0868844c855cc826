"""`marglik hypotheses`."""

import sys
from contextlib import redirect_stdout
from typing import Annotated

import typer

from marglik.cli import options
from marglik.cli.comparison_output import output_comparison
from marglik.cli.flags import make_option
from marglik.cli.model_files import load_item
from marglik.cli.number_lists import parse_number_list
from marglik.errors import InputError

ModelItem = Annotated[
    str,
    typer.Argument(metavar="MODEL", help="MODEL.py:NAME, or with --data a formula: 'y ~ a + b'."),
]
Constraints = Annotated[
    list[str],
    typer.Argument(metavar="CONSTRAINT", help="Such as 'a < b < c', or 'no effect: mu == 0'."),
]
SavedResult = Annotated[
    str | None, make_option("--z", "FILE", "A saved result of the unconstrained model.")
]
Data = Annotated[list[str] | None, make_option("--data", "TABLE", "The formula's table.")]
Family = Annotated[str | None, make_option("--family", "NAME", "As for `marglik compare`.")]
Link = Annotated[str | None, make_option("--link", "NAME", "As for `marglik compare`.")]
Scale = Annotated[float | None, make_option("--scale", "X", "The scale of the default prior.")]
ModelProbabilities = Annotated[
    str | None,
    make_option("--model-probabilities", "P,P,...", "Each constraint's, then the model's."),
]


def run_command(
    *,
    model: ModelItem,
    constraints: Constraints,
    z: SavedResult = None,
    data: Data = None,
    family: Family = None,
    link: Link = None,
    scale: Scale = None,
    model_probabilities: ModelProbabilities = None,
    run: options.RunOptions,
    seed: options.Seed = None,
    reading: options.ReadOptions,
    as_json: options.Json = False,
    plot: options.Plot = None,
    report: options.Report = None,
) -> None:
    """Compute Bayes factors for equality and order constraints on one model."""
    import marglik as ml
    from marglik.api.regression import build_regressions
    from marglik.results.evidence_file import load_evidence

    if not data and (family or link or scale is not None):
        raise InputError("--family, --link and --scale apply only to a formula, with --data.")
    hypotheses = dict(map(_split_name, constraints))
    if len(hypotheses) < len(constraints):
        raise InputError("Two constraints have the same name. Remove or rename one.")
    probabilities = None
    if model_probabilities is not None:
        probabilities = parse_number_list("--model-probabilities", [model_probabilities])
    inputs = [*(data or []), *filter(None, [model, z])]
    options.require_distinct_paths([run["checkpoint"], plot, report], inputs=inputs)
    subject = (
        build_regressions([model], data, family or "normal", link, scale, reading)[0]
        if data
        else load_item(model)
    )
    if not isinstance(subject, ml.Model):
        raise InputError(f"{model} is a result. Pass the model, and the result as --z.")
    with redirect_stdout(sys.stderr):  # keeps the model's own output out of the results
        comparison = ml.compare_hypotheses(
            subject,
            hypotheses,
            probabilities,
            z=None if z is None else load_evidence(z),
            rng=seed,
            **run,
        )
    output_comparison(comparison, None, as_json, plot, report)


def _split_name(argument: str) -> tuple[str, str]:
    """Split "NAME: CONSTRAINT". A colon after a backtick or a bracket is part of a parameter."""
    name, colon, constraint = argument.partition(":")
    if colon and name.strip() and "`" not in name and name.count("[") == name.count("]"):
        return name.strip(), constraint.strip()
    return argument, argument
