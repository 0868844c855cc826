"""A Bambi model as a `Model`, in the parameters that its `fit()` reports.

They differ from the variables of the underlying PyMC model: `fit()` drops the offsets of group
effects, shifts the intercept back from centred predictors, and puts group axes last.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from marglik.adapters.compiled_target import TermRoles
from marglik.adapters.library_model import LibraryModel
from marglik.adapters.pymc import build_pymc_target
from marglik.errors import InputError, import_optional
from marglik.model.model import Model
from marglik.numerics.arrays import as_array

if TYPE_CHECKING:
    import bambi
    import pymc as pm

    from marglik.adapters.pymc_density import ParameterMapping
    from marglik.adapters.pymc_graph import Variable


def from_bambi(model: "bambi.Model", *, potentials: TermRoles = None) -> Model:
    """Build a model from a `bambi.Model`.

    Parameters
    ----------
    model : bambi.Model
        It is built, if it has not been.
    potentials : {"prior", "likelihood"} or dict of those by name, optional
        As in `from_pymc`. Bambi names its potentials pot_0, pot_1, …

    Returns
    -------
    Model
        Its parameters are those that `model.fit()` reports, so that result can be passed as draws.

    Raises
    ------
    InputError
        If a prior is improper, or `potentials` does not classify every potential.

    Examples
    --------
    >>> model = bambi.Model("y ~ x + (1|group)", table)  # doctest: +SKIP
    >>> marglik.evidence(marglik.from_bambi(model), model.fit())  # doctest: +SKIP
    """
    if not isinstance(model, import_optional("bambi", "bambi").Model):
        raise InputError(f"from_bambi takes a bambi.Model, not a {type(model).__name__}.")
    if not model.built:
        model.build()
    return _adapt_model(model, model.backend.model, potentials)


def _adapt_model(model: bambi.Model, pymc_model: pm.Model, potentials: TermRoles) -> Model:
    """Adapt `pymc_model`, which is that of the Bambi `model`, possibly with other priors."""
    from marglik.adapters.pymc_density import DataSnapshot
    from marglik.adapters.pymc_graph import is_discrete
    from marglik.adapters.pymc_sensitivity import replace_priors, scale_priors

    if names := [rv.name for rv in pymc_model.free_RVs if is_discrete(rv)]:
        raise InputError(f"The prior of {names[0]} is discrete. Use from_pymc for this model.")
    shifts = _compute_intercept_shifts(model, pymc_model)
    response = model.response_term
    weights = as_array(response.data[:, 1]) if response.is_weighted else None
    mapping = _build_parameter_mapping(pymc_model, shifts)
    target = build_pymc_target(
        pymc_model, potentials, False, DataSnapshot(pymc_model), mapping, weights
    )
    notes = list(target.provenance.notes)
    if shifts:
        notes.append(
            f"Bambi's prior for {', '.join(shifts)} applies with the predictors centred at their "
            "means; the reported parameter is not centred. Use center_predictors=False in "
            "bambi.Model to put the prior on the reported parameter."
        )
    if model.auto_scale:
        notes.append(
            "Bambi scales its default priors from the data, and a Bayes factor depends on their "
            "widths. Set the priors of the terms in which the models differ."
        )
    priors = tuple(
        (f"{name} (centred predictors)" if name in shifts else name, prior)
        for name, prior in target.provenance.priors
    )
    target.provenance = replace(target.provenance, priors=priors, notes=tuple(notes))

    def rebuild(priors: Mapping[str, bambi.Prior]) -> Model:
        converted = dict(_convert_prior(name, prior, pymc_model) for name, prior in priors.items())
        return _adapt_model(model, replace_priors(pymc_model, converted), potentials)

    def scale(width: float) -> dict[str, Variable]:
        # The width of a group effect is its sigma, so its standard normal offsets stay.
        offsets = [
            rv.name
            for rv in pymc_model.free_RVs
            if _get_reported_variable(rv, pymc_model) is not rv
        ]
        return {n: p for n, p in scale_priors(pymc_model, width).items() if n not in offsets}

    return LibraryModel(target, rebuild, scale)


def _convert_prior(name: str, prior: bambi.Prior, pymc_model: pm.Model) -> tuple[str, Variable]:
    """Return the name of the PyMC variable that a `bambi.Prior` sets, and its distribution."""
    import bambi
    import pymc

    if not isinstance(prior, bambi.Prior):
        return name, prior
    arguments = dict(prior.args)
    if f"{name}_offset" in pymc_model.named_vars and prior.name == "Normal":
        sigma = arguments.get("sigma")
        if isinstance(sigma, bambi.Prior) and np.array_equal(arguments.get("mu", 0), 0):
            return _convert_prior(f"{name}_sigma", sigma, pymc_model)
    try:
        if any(isinstance(value, bambi.Prior) for value in arguments.values()):
            raise TypeError("it has a hyperprior")
        return name, (prior.dist or getattr(pymc, prior.name)).dist(**arguments)
    except (AttributeError, TypeError, ValueError) as error:
        raise InputError(
            f"The prior of {name} cannot be replaced by {prior} ({error}). Pass a Prior with "
            "numeric arguments; a hyperprior has its own name, such as '1|group_sigma'."
        ) from error


def _build_parameter_mapping(
    pymc_model: pm.Model, shifts: Mapping[str, Variable]
) -> ParameterMapping:
    import pytensor.tensor as pt
    from pytensor.graph.replace import clone_replace

    from marglik.adapters.pymc_density import ParameterMapping

    reported_variables = {rv: _get_reported_variable(rv, pymc_model) for rv in pymc_model.free_RVs}
    axes = {rv: _get_axis_order(rv, pymc_model) for rv in pymc_model.free_RVs}

    def recover(symbols: Mapping[str, Variable]) -> list[Variable]:
        recovered: dict[Variable, Variable] = {}
        # Parents come before their children, and an intercept needs its coefficients.
        for rv in sorted(pymc_model.free_RVs, key=lambda rv: rv.name in shifts):
            value = symbols[reported_variables[rv].name].transpose(np.argsort(axes[rv]).tolist())
            if reported_variables[rv] is not rv:
                ones = rv.type.filter_variable(pt.ones_like(value))
                value = value / clone_replace(reported_variables[rv], {**recovered, rv: ones})
            if rv.name in shifts:
                value = value + clone_replace(shifts[rv.name], recovered).reshape(value.shape)
            recovered[rv] = rv.type.filter_variable(value)
        return [recovered[rv] for rv in pymc_model.free_RVs]

    reported, dims = {}, {}
    for rv, variable in reported_variables.items():
        value = variable - shifts[rv.name] if rv.name in shifts else variable
        reported[variable.name] = value.transpose(axes[rv])
        if len(names := pymc_model.named_vars_to_dims.get(rv.name, ())) == rv.ndim:
            dims[variable.name] = [names[axis] for axis in axes[rv]]
    return ParameterMapping(reported, recover, dims)


def _get_reported_variable(rv: Variable, pymc_model: pm.Model) -> Variable:
    """Return the variable that represents `rv` in the draws: offset × sigma for an offset."""
    effect = pymc_model.named_vars.get(rv.name.removesuffix("_offset"))
    return effect if any(effect is d for d in pymc_model.deterministics) else rv


def _get_axis_order(rv: Variable, pymc_model: pm.Model) -> list[int]:
    dims, all_dims = pymc_model.named_vars_to_dims.get(rv.name, ()), list(pymc_model.coords)
    if len(dims) != rv.ndim:
        return list(range(rv.ndim))
    ranks = [(dim.endswith("__factor_dim"), all_dims.index(dim)) for dim in dims]
    return sorted(range(rv.ndim), key=ranks.__getitem__)


def _compute_intercept_shifts(model: bambi.Model, pymc_model: pm.Model) -> dict[str, Variable]:
    """Return, for each centred intercept, the mean of its predictors times their coefficients."""
    import pytensor.tensor as pt
    from bambi.utils import get_aliased_name

    from marglik.adapters.pymc_graph import evaluate_array

    shifts = {}
    for backend_component in model.backend.distributional_components.values():
        component = backend_component.component
        if not (component.intercept_term and component.common_terms and model.center_predictors):
            continue
        intercept = pymc_model[get_aliased_name(component.intercept_term)]
        # An intercept with an axis has one element for each category of the response.
        category_count = int(evaluate_array(intercept.size))
        coefficients = pt.concatenate(
            [
                pymc_model[get_aliased_name(t)].reshape((-1, category_count))
                for t in component.common_terms.values()
            ]
        )
        shift = pt.dot(backend_component.design_matrix_without_intercept.mean(axis=0), coefficients)
        shifts[intercept.name] = shift if intercept.ndim else shift[0]
    return shifts
