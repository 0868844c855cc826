"""Converters of in-memory draws: arrays, dicts, data frames and samplers' result objects.

Results are recognised by their attributes, so that no sampler has to be imported.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from marglik.adapters.draws.bilby import convert_bilby_result
from marglik.adapters.draws.binary import convert_ensemble, convert_posterior_group
from marglik.adapters.draws.columns import ColumnRoles, convert_named_columns
from marglik.adapters.draws.cosmology import convert_cobaya_table, convert_getdist_samples
from marglik.adapters.draws.nested import convert_anesthetic_samples, convert_dynesty_results
from marglik.adapters.draws.sampler_output import UNCONSTRAINED_DENSITY_MESSAGE, SamplerOutput
from marglik.errors import InputError
from marglik.methods.from_draws.chains import format_labels
from marglik.methods.from_draws.nested_run import get_annotations
from marglik.numerics.arrays import Array, as_array
from marglik.results.draws import Draws
from marglik.results.layout import Layout


def convert_object(source: Any, roles: ColumnRoles, layout: Layout | None = None) -> SamplerOutput:
    """Read `source`. A model's `layout` distinguishes a chain axis from a parameter's axes."""
    if isinstance(source, Draws):
        draws, (run, cube_draws) = source.weighted, get_annotations(source.weighted)
        is_unit_cube = cube_draws is not None and draws.layout == cube_draws.layout
        return SamplerOutput(
            draws, "posterior", "", run=run, cube_draws=cube_draws, is_unit_cube=is_unit_cube
        )
    source_type = type(source)
    libraries = {base.__module__.partition(".")[0] for base in source_type.__mro__}
    if "dynesty" in libraries and (hasattr(source_type, "results") or hasattr(source, "logl")):
        return convert_dynesty_results(getattr(source, "results", source))
    if "nautilus" in libraries and hasattr(source, "log_l"):
        from marglik.adapters.draws.nautilus import convert_nautilus_sampler

        return convert_nautilus_sampler(source)
    if "getdist" in libraries and hasattr(source, "ranges"):
        return convert_getdist_samples(source)
    if "anesthetic" in libraries and hasattr(source, "columns"):
        return convert_anesthetic_samples(source)
    if "bilby" in libraries and hasattr(source, "search_parameter_keys"):
        return convert_bilby_result(source)
    if hasattr(source_type, "get_chain"):  # emcee's sampler or backend
        if not source.iteration:
            raise InputError("The sampler holds no draws. Run it first.")
        names = getattr(source, "parameter_names", None)
        return convert_ensemble(source.get_chain(), source.get_log_prob(), names)
    if hasattr(source_type, "get_samples") and hasattr(
        source_type, "get_extra_fields"
    ):  # NumPyro's MCMC
        return _drop_log_density(source.get_samples(group_by_chain=True), roles, "NumPyro")
    if hasattr(source_type, "stan_variables"):  # CmdStanPy
        if not hasattr(source_type, "chains"):
            raise InputError(f"A {source_type.__name__} holds no posterior draws. Use sample().")
        arrays = {
            name: array.reshape(source.chains, -1, *array.shape[1:])
            for name, array in source.stan_variables().items()
            if isinstance(array, np.ndarray) and array.dtype.kind == "f"
        }
        return _drop_log_density(arrays, roles, "Stan")
    if source_type.__module__.startswith("cobaya."):
        return _convert_cobaya(
            source.products()["sample"] if hasattr(source_type, "products") else source
        )
    if source_type.__module__.startswith(("arviz", "xarray")):
        return _convert_arviz(source, roles)
    if hasattr(source_type, "columns") or hasattr(source, "columns"):
        return _convert_mapping({str(name): source[name] for name in source.columns}, roles, None)
    if getattr(getattr(source, "dtype", None), "names", None):
        return _convert_mapping({name: source[name] for name in source.dtype.names}, roles, layout)
    if isinstance(source, Mapping):
        return _convert_mapping({str(name): source[name] for name in source}, roles, layout)
    if not (hasattr(source, "__array__") or isinstance(source, list | tuple)):
        raise InputError(
            f"Cannot read draws from a {source_type.__name__}. Pass an array, a dict of arrays, a "
            "data frame, marglik.Draws, or a supported sampler's result."
        )
    draws = Draws(source)
    if layout is not None and layout.size == 1 and np.ndim(source) == 2 and draws.layout.size > 1:
        draws = Draws(draws.values[..., None]) if len(draws) < draws.layout.size else draws
    return SamplerOutput(draws)


def _convert_mapping(
    arrays: Mapping[str, Any], roles: ColumnRoles, layout: Layout | None
) -> SamplerOutput:
    def read_array(name: str) -> Array:
        try:
            return as_array(arrays[name])
        except (TypeError, ValueError) as error:
            raise InputError(f"The draws of {name} are not all numbers ({error}).") from error

    if layout is None:
        # Without a layout, only the shape of the log densities identifies a chain axis.
        leading_ndims = [
            np.ndim(arrays[name]) for name in [roles.log_density or "log_density"] if name in arrays
        ]
    else:
        pairs = zip(layout.names, layout.shapes, strict=True)
        leading_ndims = [
            np.ndim(arrays[name]) - len(shape) for name, shape in pairs if name in arrays
        ]
        if leading_ndims and all(
            np.shape(arrays[n])[1:2] == (1,) for n in layout.names if n in arrays
        ):
            leading_ndims = []  # a column vector, and not chains of one draw
    return convert_named_columns(
        list(arrays), read_array, roles, n_leading=2 if set(leading_ndims) == {2} else 1
    )


def _drop_log_density(arrays: Mapping[str, Any], roles: ColumnRoles, source: str) -> SamplerOutput:
    roles = replace(roles, parameters=roles.parameters or tuple(arrays))
    names = [name for name in arrays if name in roles.parameters] or list(arrays)
    draws = convert_named_columns(
        names, lambda name: as_array(arrays[name]), roles, n_leading=2
    ).draws
    reason = UNCONSTRAINED_DENSITY_MESSAGE.format(source=source)
    return SamplerOutput(draws.replace(log_density=None, why_no_density=reason))


def _convert_arviz(source: Any, roles: ColumnRoles) -> SamplerOutput:
    posterior = getattr(source, "posterior", source)
    variables = {
        str(name): variable.transpose("chain", "draw", ...)
        for name, variable in getattr(posterior, "data_vars", {}).items()
        if {"chain", "draw"} <= set(variable.dims)
    }
    if not variables:
        groups = format_labels(
            [str(name) for name in source] if isinstance(source, Mapping) else []
        )
        raise InputError(
            f"The ArviZ data hold no posterior variables by chain and draw; they hold {groups}. "
            "Pass the result of sampling the posterior."
        )
    statistics = getattr(source, "sample_stats", {})
    attributes = {**getattr(source, "attrs", {}), **posterior.attrs}
    if (lp := statistics.get("lp")) is not None and {"chain", "draw"} <= set(lp.dims):
        lp = lp.transpose("chain", "draw", ...)
    output = convert_posterior_group(variables, lp, attributes, roles)
    dims = {name: [str(dim) for dim in variable.dims[2:]] for name, variable in variables.items()}
    coords = {str(dim): labels.values for dim, labels in posterior.coords.items() if labels.ndim}
    layout = output.draws.layout.assign_coordinates(dims, coords)
    return replace(output, draws=output.draws.replace(layout=layout))


def _convert_cobaya(sample: Any) -> SamplerOutput:
    table = sample.data
    return convert_cobaya_table(
        [str(name) for name in table.columns], as_array(table), list(sample.sampled_params), None
    )
