"""`marglik compare`."""

import os
import sys
from contextlib import redirect_stdout
from typing import TYPE_CHECKING, Annotated, Any

import typer

from marglik.cli import options
from marglik.cli.comparison_output import output_comparison
from marglik.cli.flags import make_option
from marglik.cli.model_files import is_model_file, load_item, make_short_names
from marglik.errors import InputError

if TYPE_CHECKING:
    from marglik.regression_models.regression import Regression
    from marglik.tables.options import TableOptions


Items = Annotated[
    list[str],
    typer.Argument(
        metavar="ITEM",
        help="MODEL.py:NAME, a saved result, or with --data a formula such as 'y ~ x + group'.",
    ),
]
Data = Annotated[
    list[str] | None, make_option("--data", "TABLE", "The formulas' table; - is stdin.")
]
Family = Annotated[
    str | None,
    make_option("--family", "NAME", "normal (default), bernoulli, poisson, negative_binomial."),
]
Link = Annotated[
    str | None, make_option("--link", "NAME", "For bernoulli: logit (default) or probit.")
]
Scale = Annotated[float | None, make_option("--scale", "X", "The scale of the default prior.")]
Priors = Annotated[
    list[str] | None,
    make_option("--prior", "[NAME=]DIST", "In place of the default, as 'x=norm(0,1)'; repeatable."),
]
AllSubsets = Annotated[
    bool, make_option("--all-subsets", None, "Compare all subsets of one formula.")
]
BySize = Annotated[
    bool, make_option("--by-size", None, "Make each number of terms equally probable.")
]
CheckDispersion = Annotated[
    bool,
    make_option(
        "--check-dispersion/--no-check-dispersion",
        None,
        "Fail if all Poisson or binomial models are overdispersed.",
    ),
]
ModelProbabilities = Annotated[
    str | None,
    make_option("--model-probabilities", "P,P,...", "Prior probabilities, in the items' order."),
]


def run_command(
    *,
    items: Items,
    data: Data = None,
    family: Family = None,
    link: Link = None,
    scale: Scale = None,
    prior: Priors = None,
    all_subsets: AllSubsets = False,
    by_size: BySize = False,
    model_probabilities: ModelProbabilities = None,
    check_dispersion: CheckDispersion = True,
    sensitivity: options.SensitivityFlag = False,
    run: options.RunOptions,
    seed: options.Seed = None,
    reading: options.ReadOptions,
    as_json: options.Json = False,
    plot: options.Plot = None,
    report: options.Report = None,
) -> None:
    """Compute Bayes factors and probabilities for model files, saved results or formulas."""
    import marglik as ml

    formulas = [item for item in items if _is_formula(item)]
    if bool(formulas) != bool(data):
        raise InputError("Formulas and --data go together: --data TABLE 'y ~ x' 'y ~ x + z'.")
    if not formulas and (family or link or prior or scale is not None):
        raise InputError("--family, --link, --scale and --prior apply only to formulas.")
    if (all_subsets or by_size) and not (all_subsets and len(formulas) == len(items) == 1):
        raise InputError("--all-subsets takes one formula, and --by-size goes with it.")
    options.require_distinct_paths(
        [run["checkpoint"], plot, report], inputs=[*(data or []), *items]
    )
    regressions = {}
    if data:
        with_null = len(items) == 1 and not all_subsets
        regressions = _build_regressions(
            formulas, data, reading, family or "normal", link, scale, prior, with_null
        )
    all_items = [*items, *(formula for formula in regressions if formula not in items)]
    if len(all_items) < 2 and not all_subsets:
        raise InputError("Give two or more items to compare. For one, use `marglik evidence`.")
    models: Any = {
        name: regressions[item] if item in regressions else load_item(item)
        for name, item in zip(make_short_names(all_items), all_items, strict=True)
    }
    if all_subsets:
        models = regressions[items[0]].subsets(by_size=by_size)
    # Keep a model's own output out of stdout.
    with redirect_stdout(sys.stderr):
        result = ml.compare(
            models,
            _parse_probabilities(model_probabilities),
            check_dispersion=check_dispersion,
            rng=seed,
            **run,
        )
    sensitivity_result = None
    try:
        with redirect_stdout(sys.stderr):
            sensitivity_result = (
                ml.sensitivity(result, rng=result.seed, **run) if sensitivity else None
            )
    finally:  # print the comparison even if the sensitivity analysis fails
        output_comparison(result, sensitivity_result, as_json, plot, report)


def _is_formula(item: str) -> bool:
    return "~" in item.lstrip("~") and not is_model_file(item) and not os.path.lexists(item)


def _build_regressions(
    formulas: list[str],
    paths: list[str],
    table_options: "TableOptions",
    family: str,
    link: str | None,
    scale: float | None,
    prior_texts: list[str] | None,
    with_null: bool,
) -> "dict[str, Regression]":
    """Build a model for each formula; `with_null` adds the first one's null model."""
    from dataclasses import replace

    from marglik.api.regression import build_regressions
    from marglik.cli.prior_parser import parse_priors
    from marglik.regression_models.regression import Regression

    if prior_texts and scale is not None:
        raise InputError("--scale belongs to the default prior, which --prior replaces. Pass one.")
    built = build_regressions(formulas, paths, family, link, scale, table_options)
    models = dict(zip(formulas, built, strict=True))
    if with_null:
        specification = models[formulas[0]].specification
        null = Regression(replace(specification, formula=replace(specification.formula, terms=())))
        if models[formulas[0]].terms:
            models[null.formula] = null
    if not prior_texts:
        return models
    # One list of priors serves all the formulas, and each model takes the keys that it has.
    priors = parse_priors(prior_texts)
    known = dict.fromkeys(key for model in models.values() for key in model.prior_keys)
    if unknown := [key for key in priors if key not in known]:
        raise InputError(f"--prior names {unknown[0]!r}; the models have {', '.join(known)}.")
    return {
        text: model.with_prior({key: priors[key] for key in priors if key in model.prior_keys})
        for text, model in models.items()
    }


def _parse_probabilities(text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(part) for part in text.split(",")]
    except ValueError:
        raise InputError(f"--model-probabilities is {text!r}; pass numbers, as 0.9,0.1.") from None
