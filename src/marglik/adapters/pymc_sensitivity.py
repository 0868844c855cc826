"""Replace or scale the priors of a PyMC model, without modifying it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pymc as pm
from pymc.distributions.shape_utils import change_dist_size
from pymc.distributions.transforms import _default_transform
from pymc.logprob.abstract import MeasurableOp
from pymc.model.fgraph import fgraph_from_model, model_free_rv, model_from_fgraph
from pymc.pytensorf import replace_vars_in_graphs, toposort_replace

from marglik.adapters.library_model import require_known_names
from marglik.adapters.pymc_graph import (
    Variable,
    evaluate_array,
    get_parameters,
    has_dims,
    is_stochastic,
)
from marglik.adapters.pymc_prior import get_family_name, preserves_support
from marglik.errors import InputError

# The last parameter of these ops is a scale about the median, or about the bound of a half-line.
_SCALE_FAMILIES = {
    "Cauchy", "Exponential", "Gamma", "HalfCauchy", "HalfNormal", "HalfStudentT", "InvGamma",
    "Laplace", "Logistic", "Normal", "StudentT", "WeibullBeta",
}  # fmt: skip


def replace_priors(model: pm.Model, priors: Mapping[str, Variable]) -> pm.Model:
    """Return a copy of `model` in which the named free variables have the given `.dist()`."""
    require_known_names(priors, [rv.name for rv in model.free_RVs])
    shapes = model.eval_rv_shapes()
    # PyMC cannot copy a model with initial values, which do not affect the density.
    initial_values = model.rvs_to_initial_values
    model.rvs_to_initial_values = dict.fromkeys(initial_values)
    try:
        graph, copies = fgraph_from_model(model, inlined_views=True)
    finally:
        model.rvs_to_initial_values = initial_values
    replacements = []
    for name, prior in priors.items():
        old = model[name]
        (new,) = replace_vars_in_graphs([_resize_prior(old, prior, tuple(shapes[name]))], copies)
        transform = model.rvs_to_transforms[old]
        # A transform that orders or bounds the variable is part of the model, so it is kept.
        if preserves_support(old, transform, model.rvs_to_values[old]):
            transform = _default_transform(new.owner.op, new)
        value = new if transform is None else transform.forward(new, *new.owner.inputs)
        value = value.type(name if transform is None else f"{name}_{transform.name}__")
        dims = copies[old].owner.op.dims
        replacements.append((copies[old], model_free_rv(new, value, transform, name, *dims)))
    toposort_replace(graph, tuple(replacements), reverse=True)
    result = model_from_fgraph(graph, mutate_fgraph=True)
    # The order of the free variables is that of the parameters.
    names = [rv.name for rv in model.free_RVs]
    result.free_RVs.sort(key=lambda rv: names.index(rv.name))
    return result


def _resize_prior(old: Variable, prior: Any, shape: tuple[int, ...]) -> Variable:
    op = getattr(getattr(prior, "owner", None), "op", None)
    if has_dims(old) or not isinstance(op, MeasurableOp) or prior.dtype != old.dtype:
        raise InputError(
            f"The prior of {old.name} cannot be replaced by {prior!r:.80}. Pass a PyMC "
            f"distribution of dtype {old.dtype}, such as pm.Normal.dist(0, 1), for a variable "
            "that is not from pymc.dims."
        )
    try:
        resized = change_dist_size(prior, tuple(map(int, shape[: len(shape) - op.ndim_supp])))
        if np.broadcast_shapes(tuple(map(int, evaluate_array(prior.shape))), shape) != shape:
            raise ValueError("the shapes differ")
    except (AssertionError, TypeError, ValueError) as error:
        raise InputError(f"The new prior of {old.name} must broadcast to shape {shape}.") from error
    return resized


def scale_priors(model: pm.Model, width: float) -> dict[str, Variable | None]:
    """Return each free variable's prior scaled by `width`, or None where it cannot be."""
    return {rv.name: _scale_prior(rv, width) for rv in model.free_RVs}


def _scale_prior(rv: Variable, width: float) -> Variable | None:
    op = rv.owner.op
    family = get_family_name(op)
    if has_dims(rv) or family not in {*_SCALE_FAMILIES, "LogNormal"}:
        return None
    if any(map(is_stochastic, get_parameters(rv))):
        return None
    parameters = [evaluate_array(parameter) for parameter in get_parameters(rv)]
    if family == "LogNormal":
        parameters[0] = parameters[0] + np.log(width)
    else:
        parameters[-1] = parameters[-1] * width
    return getattr(op, "rv_op", op)(*parameters)
