"""Read posterior draws from a sampler's files or result object."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from marglik.adapters.draws.columns import (
    ColumnRoles,
    Range,
    get_column_indices,
    match_layout,
    select_parameters,
)
from marglik.adapters.draws.files import read_draw_files
from marglik.adapters.draws.objects import convert_object
from marglik.adapters.draws.sampler_output import SamplerOutput, StoredDensityKind, discard_warmup
from marglik.adapters.draws.temperature import rescale_log_density
from marglik.errors import InputError
from marglik.methods.from_draws.audit import describe_run
from marglik.methods.from_draws.nested_run import annotate_draws
from marglik.model.target import Target
from marglik.results.draws import Draws
from marglik.results.layout import Layout
from marglik.tables.options import TableOptions

if TYPE_CHECKING:
    from marglik.model.model import Model

_NO_DENSITY_MESSAGE = "The source has no log densities. Name their column with log_density=."
_MISSING_DENSITY_REMEDY = (
    "Pass the model too; or read the draws with normalized=True if the stored values are log "
    "prior + log-likelihood with every constant; or with prior= to have the prior normalised."
)


def read_draws(
    source: object,
    *,
    model: "Model | None" = None,
    normalized: bool = False,
    prior: object = None,
    stored: StoredDensityKind | None = None,
    columns: Sequence[str] | None = None,
    log_density: str | None = None,
    weights: str | None = None,
    bounds: Sequence[Range] | Mapping[str, Range] | None = None,
    discard: float | None = None,
    temperature: float | None = None,
    log_density_scale: float | None = None,
    table_options: TableOptions | None = None,
) -> Draws:
    """Read posterior draws, and keep their log densities only if every constant is known.

    Parameters
    ----------
    source : path, list of paths, or a sampler's result
        The output of ArviZ, bilby, CmdStan, Cobaya, CosmoSIS, dynesty, emcee, GetDist,
        MontePython, MultiNest, nautilus, PolyChord or UltraNest (a file, a root, a directory or
        an object), anesthetic's samples, an npz file or a table.
    model : Model, optional
        The model that was sampled, so that a parameter with a reserved name, such as `weight`,
        is read as a parameter.
    normalized : bool
        Declares that the stored values are log prior + log-likelihood, with every constant.
    prior : LogPrior, PriorTransform, nautilus.Prior, or dict or list of distributions, optional
        The sampler's prior. It is normalized, and added to stored log-likelihoods.
    stored : "posterior" or "likelihood", optional
        What the stored values are the log of. A flat prior coded as 0 gives "likelihood".
    columns : list of str, optional
        The sampled parameters, where the source also holds derived ones.
    log_density, weights : str, optional
        Those columns of a table, if their names are not the usual ones.
    bounds : list of (low, high), or a dict of them by name, optional
        The support of each column; `None` is an open end.
    discard : float, optional
        The warm-up to drop from each chain: a fraction below 1, or a number of rows. By
        default it is estimated, for the formats that do not mark it. Nested-sampling output
        has none.
    temperature : float, optional
        T, for a chain that sampled and stored the log posterior divided by T and does not
        record T. The draws are reweighted to the posterior. MontePython's chains require it,
        even if it is 1, for `normalized` and `prior`.
    log_density_scale : float, optional
        The factor that turns the stored values into log densities: 0.5 for a GetDist column
        of -2 log L. By default it is 0.5 for PolyChord's and MultiNest's output, and else 1.
    table_options : TableOptions, optional
        How to parse a generic table.

    Returns
    -------
    Draws
        `values` has shape (n, d). `log_density` has shape (n,), or is `None` if a constant is
        unknown, in which case `why_no_density` states the cause. The draws of a
        nested-sampling run also have `run`, with the run's own `log_z` and `se`.

    Raises
    ------
    InputError
        If `source` is missing, truncated or of an unknown format, or if the options conflict.

    Examples
    --------
    >>> import marglik as ml
    >>> table = {"mu": [0.1, 0.4], "log_prob": [-1.0, -1.2]}
    >>> ml.read_draws(table, normalized=True).log_density.tolist()
    [-1.0, -1.2]
    """
    columns = [columns] if isinstance(columns, str) else columns
    if stored not in (None, "posterior", "likelihood"):
        raise InputError(f"stored is {stored!r}; pass 'posterior' or 'likelihood'.")
    if normalized and prior is not None:
        raise InputError("Pass normalized=True or prior=, not both.")
    target = None if model is None else model.target
    layout = None if target is None else target.layout
    roles = ColumnRoles(tuple(columns or _get_parameter_names(layout)), log_density, weights)
    output = _read_source(source, roles, table_options, target, prior)
    if output.cube_draws is not None and (discard or temperature or log_density_scale):
        raise InputError(
            "discard, temperature and log_density_scale do not apply to a nested-sampling run "
            "that records its unit-cube points. Omit them."
        )
    if (
        output.missing_temperature_reason
        and temperature is None
        and (normalized or prior is not None)
    ):
        raise InputError(output.missing_temperature_reason)
    draws = discard_warmup(output, discard)
    if prior is not None and draws.log_likelihood is not None and not output.is_normalized:
        # `prior` replaces a stored log prior, which may lack constants.
        stored = stored or "likelihood"
    if stored == "likelihood" and draws.log_likelihood is not None:
        draws = draws.replace(log_density=draws.log_likelihood)
    draws = rescale_log_density(draws, output, temperature, log_density_scale)
    if columns:
        draws = select_parameters(draws, columns)
    if bounds is not None:
        draws = draws.replace(bounds=_expand_bounds(draws, bounds))
    stored, cube_draws = stored or output.stored, output.cube_draws
    if cube_draws is not None:
        draws = draws.replace(log_density=None)
    elif prior is not None:
        draws, cube_draws = _apply_prior(draws, output, prior, stored)
    else:
        draws = _drop_incomplete_density(draws, output, normalized, stored)
    return annotate_draws(draws, output.run, cube_draws)


def as_draws(source: object, target: Target | None) -> Draws:
    """Convert the `draws` argument of `evidence`. With a `target`, match its layout."""
    if target is None:
        return read_draws(source)
    output = _read_source(source, ColumnRoles(_get_parameter_names(target.layout)), None, target)
    draws = rescale_log_density(discard_warmup(output, None), output, None, None)
    if not output.is_normalized:
        draws = draws.replace(log_density=None, log_likelihood=None)
    return annotate_draws(match_layout(draws, target.layout), output.run)


def _apply_prior(
    draws: Draws, output: SamplerOutput, prior: object, stored: StoredDensityKind | None
) -> tuple[Draws, Draws | None]:
    """Return the draws and, if `prior` is a transform, the same in its unit cube."""
    from marglik.adapters.draws.prior import add_log_prior, make_transform_target, map_to_unit_cube

    if draws.log_density is None:
        raise InputError(draws.why_no_density or _NO_DENSITY_MESSAGE)
    if stored is None:
        raise InputError(
            f"{output.unnormalized_reason} Say which: stored='posterior' or 'likelihood'."
        )
    if (target := make_transform_target(prior)) is None:
        return add_log_prior(draws, prior, stored), None
    cube_draws = map_to_unit_cube(draws, target, stored)
    return draws.replace(log_density=None, log_likelihood=draws.log_density), cube_draws


def _drop_incomplete_density(
    draws: Draws, output: SamplerOutput, normalized: bool, stored: StoredDensityKind | None
) -> Draws:
    if draws.log_density is None:
        if normalized:
            raise InputError(draws.why_no_density or _NO_DENSITY_MESSAGE)
        return draws
    if stored == "likelihood":
        reason = "The stored values are log-likelihoods. Pass the model too, or read with prior=."
        if output.run is not None and math.isfinite(output.run.log_z):
            reason = f"{describe_run(output.run)}. Checking it needs the prior. {reason}"
        if normalized:
            raise InputError(reason)
    elif output.is_normalized or normalized:
        return draws
    else:
        reasons = (output.unnormalized_reason, _MISSING_DENSITY_REMEDY)
        reason = " ".join([*reasons, output.missing_temperature_reason]).strip()
    return draws.replace(log_density=None, log_likelihood=None, why_no_density=reason)


def _get_parameter_names(layout: Layout | None) -> tuple[str, ...]:
    """A model without names takes the source's parameters in order."""
    return () if layout is None or layout == Layout.from_size(layout.size) else layout.names


def _read_source(
    source: object,
    roles: ColumnRoles,
    options: TableOptions | None,
    target: Target | None,
    prior: object = None,
) -> SamplerOutput:
    items = source if isinstance(source, list | tuple) else [source]
    paths = [item for item in items if isinstance(item, str | os.PathLike)]
    if paths and len(paths) == len(items):
        output = read_draw_files(paths, roles, options or TableOptions())
    else:
        output = convert_object(source, roles, None if target is None else target.layout)
    # With a model, `match_layout` names the missing columns.
    if target is None and not output.draws.values.size:
        raise InputError(
            f"The draws after the warm-up have shape {output.draws.values.shape}. Let the sampler "
            "finish, and check that it stores its parameters."
        )
    if not output.is_unit_cube or (target is None and prior is None):
        return output
    from marglik.adapters.draws.prior import make_transform_target, transform_cube_draws

    return transform_cube_draws(output, make_transform_target(prior) or target)


def _expand_bounds(draws: Draws, bounds: Sequence[Range] | Mapping[str, Range]) -> Sequence[Range]:
    if not isinstance(bounds, Mapping):
        return bounds
    ranges: list[Range] = list(draws.bounds or [(-np.inf, np.inf)] * draws.layout.size)
    for name, limits in bounds.items():
        for column in get_column_indices(draws.layout, name):
            ranges[column] = limits
    return ranges
