"""A quick test for parameters along which a prior density does not decay."""

import numpy as np

from marglik.errors import InputError
from marglik.model.target import Target
from marglik.numerics.arrays import Array

# Two distances from the origin: for an axis that is the parameter, and for one that is its log.
_LINEAR_PROBE_DISTANCES = (1e50, 1e100)
_LOG_PROBE_DISTANCES = (50.0, 140.0)
_MAX_PROBED_AXES = 300


def require_decaying_tails(prior: Target, remedy: str) -> None:
    """Raise `InputError` if the prior mass per decade of some parameter does not decrease.

    The test is necessary but not sufficient: integrating the prior's mass is the full test.
    """
    starts = np.tanh(prior.sample_prior(64, np.random.default_rng(0)))
    starts = starts[np.isfinite(_evaluate_log_density(prior, starts))]
    if not len(starts):
        return
    # With very many parameters, those at either end are the likeliest to be hyperparameters.
    axes = np.argsort(-np.abs(np.arange(prior.ndim) - prior.ndim / 2))[:_MAX_PROBED_AXES]
    try:
        names = [
            name for axis in np.sort(axes) if (name := _find_flat_direction(prior, starts[0], axis))
        ]
    except InputError:
        return  # the user's function cannot take such extreme values
    if names:
        raise InputError(
            f"The prior of {', '.join(names[:8])}{', …' * (len(names) > 8)} is improper: it has "
            f"infinite mass, so the evidence is undefined. {remedy}"
        )


@np.errstate(all="ignore")
def _find_flat_direction(prior: Target, start: Array, axis: int) -> str | None:
    for sign in (1, -1):
        for steps in (_LINEAR_PROBE_DISTANCES, _LOG_PROBE_DISTANCES):
            points = np.tile(start, (2, 1))
            points[:, axis] = sign * np.array(steps)
            near, far = prior.to_parameters(points)
            if not np.isfinite(far).all() or (near == far).all():
                continue
            mass = _evaluate_log_density(prior, points) + (
                np.log(steps) if steps is _LINEAR_PROBE_DISTANCES else 0
            )
            if np.isfinite(mass).all() and mass[1] >= mass[0] - 1e-6:
                return prior.layout.labels[int(np.argmax(near != far))]
            break
    return None


@np.errstate(all="ignore")
def _evaluate_log_density(prior: Target, points: Array) -> Array:
    values = prior.log_prior(points)
    is_finite = np.isfinite(values)
    if is_finite.any():
        values[is_finite] += prior.log_likelihood(points[is_finite])
    return values
