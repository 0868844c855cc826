"""Locate the prior along an axis of a target whose own `log_prior` is only a reference."""

import numpy as np
from scipy import integrate

from marglik.numerics.arrays import Array, as_array
from marglik.sampling.prior_marginals import DRAW_COUNT, PriorMarginals
from marglik.sampling.transformed_target import TransformedTarget

_LINE_OFFSETS = 1e-4 * np.sinh(np.linspace(-21, 21, 128))
_MAX_PRIOR_GAIN = 3.0
_MIN_MINIMUM_COUNT = 3
_TAIL_DROP = 10.0


def make_unit_space(target: TransformedTarget, point: Array) -> TransformedTarget:
    """Return `target` in the model's own coordinates, with unit scales and centered on `point`."""
    center, ones = target.to_target(point[None])[0], np.ones(target.ndim)
    return TransformedTarget(target.evaluator, center, ones, 12 * ones, target.min_log_prior)


def compute_plateau_quantiles(
    space: TransformedTarget, axis: int, plateau_log_density: float, levels: Array
) -> Array:
    """Where the likelihood is flat, the density along `axis` is proportional to the prior's."""
    # The cap keeps a feature that is already known from attracting every quantile.
    gains = np.minimum(_evaluate_line(space, axis) - plateau_log_density, _MAX_PRIOR_GAIN)
    masses = integrate.cumulative_trapezoid(np.exp(gains), _LINE_OFFSETS, initial=0)
    return as_array(space.center[axis] + np.interp(levels * masses[-1], masses, _LINE_OFFSETS))


def estimate_rugged_marginals(
    target: TransformedTarget, point: Array, rng: np.random.Generator
) -> PriorMarginals:
    """Where the likelihood oscillates, the prior ends where the density falls below its minima.

    The marginal of such an axis spans that range. If the range is centered near the reference, half
    of the marginal follows that, since a heavy-tailed prior has its mass in a small part.
    """
    space, model = make_unit_space(target, point), target.evaluator.target
    draws = model.sample_prior(DRAW_COUNT, rng)
    for axis in np.setdiff1d(np.arange(target.ndim), model.interval_axes):
        line = _evaluate_line(space, axis)
        is_minimum = np.isfinite(line[1:-1]) & (line[1:-1] + 0.01 < np.minimum(line[:-2], line[2:]))
        if is_minimum.sum() < _MIN_MINIMUM_COUNT:
            continue
        (rows,) = np.nonzero(line > np.median(line[1:-1][is_minimum]) - _TAIL_DROP)
        offsets = _LINE_OFFSETS.take([rows[0] - 1, rows[-1] + 1], mode="clip")
        low, high = space.center[axis] + offsets
        center, radius = (low + high) / 2, (high - low) / 2
        count = DRAW_COUNT // 2 if abs(center) < radius / 3 else DRAW_COUNT
        draws[:count, axis] = rng.logistic(center, radius / _TAIL_DROP, count)
    return PriorMarginals.from_draws(target.reparameterization.from_target(draws))


def _evaluate_line(space: TransformedTarget, axis: int) -> Array:
    return space(space.center + np.outer(_LINE_OFFSETS, np.arange(space.ndim) == axis)).log_density
