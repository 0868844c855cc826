"""Complete stored log densities with a prior that the user supplies."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from scipy import special

from marglik.adapters.draws.columns import get_column_indices, match_layout
from marglik.adapters.draws.nested import make_cube_draws
from marglik.adapters.draws.sampler_output import SamplerOutput, StoredDensityKind
from marglik.errors import InputError, UnreliableEstimate
from marglik.methods.from_draws.chains import format_labels
from marglik.methods.run import run_target
from marglik.model.likelihood import Likelihood
from marglik.model.priors.distributions import UnivariatePrior, require_proper, wrap_distribution
from marglik.model.priors.log_prior import LogPrior
from marglik.model.priors.prior_transform import PriorTransform, TransformTarget
from marglik.model.target import Target
from marglik.numerics.arrays import Array
from marglik.results.draws import Draws
from marglik.runtime.options import EvidenceOptions

PRIOR_MASS_SE = 0.002
# A nested run's first points have negligible weight, and are not worth inverting.
_MIN_RELATIVE_WEIGHT = 1e-12


def make_transform_target(prior: Any, vectorized: bool = False) -> Target | None:
    """Return a prior-only target for a `PriorTransform` or a `nautilus.Prior`, else `None`."""
    if hasattr(prior, "unit_to_physical"):
        # Fixed parameters are numbers, and linked ones are the names of others.
        pairs = zip(prior.keys, prior.dists, strict=True)
        names, convert = (
            [key for key, item in pairs if hasattr(item, "isf")],
            prior.unit_to_physical,
        )
        transform = PriorTransform(
            lambda u: dict(zip(names, convert(u).T, strict=True)), len(names)
        )
        return make_transform_target(transform, vectorized=True)
    if not isinstance(prior, PriorTransform):
        return None
    return prior.make_target(Likelihood(lambda *_, **__: 0.0, vectorized), None, ())


def transform_cube_draws(output: SamplerOutput, target: Target | None) -> SamplerOutput:
    """Map the unit-cube points in `output.draws` to the parameters of `target`."""
    ndim = output.draws.layout.size
    if not isinstance(target, TransformTarget) or target.ndim != ndim:
        raise InputError(
            "A nautilus checkpoint stores only unit-cube points. Pass it alone, or with the "
            f"run's prior as a PriorTransform with ndim={ndim}, or pass the Sampler itself."
        )
    values = target.to_parameters(special.ndtri(output.draws.values))
    draws = output.draws.replace(values=values, layout=target.layout)
    return replace(output, draws=draws, is_unit_cube=False)


def map_to_unit_cube(draws: Draws, target: Target, stored: StoredDensityKind) -> Draws:
    """Return `draws`, whose log densities are log-likelihoods, in the unit cube of `target`."""
    if stored != "likelihood":
        raise InputError(
            "A prior transform completes only log-likelihoods. If the source stores those, pass "
            "stored='likelihood'; otherwise pass the model."
        )
    if draws.weights is not None:
        is_used = draws.weights > _MIN_RELATIVE_WEIGHT * draws.weights.max()
        chains = np.split(is_used, np.cumsum(draws.chain_lengths)[:-1])
        draws = draws.take(np.flatnonzero(is_used), [int(chain.sum()) for chain in chains])
    values = match_layout(draws, target.layout).values
    points = target.from_parameters(values)
    if (is_outside := np.isnan(points).any(axis=1)).any():
        raise InputError(
            f"{is_outside.sum():,} draws are outside the range of the prior transform, such as "
            f"{target.layout.format_point(values[is_outside][0])}. Pass the run's own prior."
        )
    assert draws.log_density is not None
    cube_draws = make_cube_draws(special.ndtr(points), draws.log_density, draws.weights)
    return cube_draws.replace(chain_lengths=draws.chain_lengths)


def add_log_prior(draws: Draws, prior: object, stored: StoredDensityKind) -> Draws:
    """Return `draws` with log densities that include the normalized `prior`."""
    assert draws.log_density is not None
    size, se = draws.layout.size, 0.0
    if isinstance(prior, LogPrior):
        if prior.ndim != size:
            raise InputError(f"The prior has ndim={prior.ndim}, for {size} columns of draws.")
        prior_target = prior.make_prior_target(names=draws.names)
        try:
            mass = run_target(prior_target, EvidenceOptions(target_se=PRIOR_MASS_SE), rng=0)
        except UnreliableEstimate as error:
            raise InputError(
                "The prior's total mass could not be found. Pass the LogPrior its bounds, and "
                "check that it is proper."
            ) from error
        offset, se = np.full(len(draws), -mass.log_z), mass.se
        if stored == "likelihood":
            offset += prior_target.likelihood.evaluate(draws.values, prior_target.layout)
        limits = np.column_stack([prior_target.bounds.low, prior_target.bounds.high])
        note = f"The prior's log mass, {mass.log_z:.6g} ± {se:.2g}, was subtracted."
    elif stored == "likelihood":
        offset, limits = _compute_log_prior(draws, prior)
        note = "The log prior was added to the stored log-likelihoods."
    else:
        raise InputError(
            "Distributions do not determine the constant in the sampler's log prior. Pass that "
            "function as a LogPrior; or, if it coded a flat prior as 0, pass stored='likelihood'."
        )
    if draws.bounds is not None:
        low, high = np.array(draws.bounds).T
        limits = np.column_stack([np.maximum(low, limits[:, 0]), np.minimum(high, limits[:, 1])])
    return draws.replace(
        log_density=draws.log_density + offset,
        log_likelihood=draws.log_density if stored == "likelihood" else None,
        log_density_se=se,
        bounds=limits,
        notes=(*draws.notes, note),
    )


def _compute_log_prior(draws: Draws, prior: object) -> tuple[Array, Array]:
    """Return the log density of independent priors at the draws, and each column's support."""
    size = draws.layout.size
    if isinstance(prior, Mapping):
        pairs = [(c, prior[name]) for name in prior for c in get_column_indices(draws.layout, name)]
    else:
        pairs = list(enumerate(prior)) if isinstance(prior, list | tuple) else []
    if sorted(column for column, _ in pairs) != list(range(size)):
        raise InputError(
            f"Pass prior as a LogPrior, or as one distribution for each of "
            f"{format_labels(draws.names)}."
        )
    total, limits, names = np.zeros(len(draws)), np.empty((size, 2)), draws.names
    for column, source in pairs:
        distribution = wrap_distribution(names[column], source)
        if not isinstance(distribution, UnivariatePrior) or distribution.shape != ():
            raise InputError(f"The prior of {names[column]} is not scalar. Pass it as a LogPrior.")
        require_proper(names[column], distribution)
        total += distribution.log_density(draws.values[:, column])
        limits[column] = distribution.low, distribution.high
    return total, limits
