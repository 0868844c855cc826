"""Look for a mode with a small basin of attraction, at one evaluation for each trial.

Where the known modes predict the density even far from their centers, a point whose density
exceeds the prediction lies in the basin of another mode.
"""

from collections.abc import Sequence

import numpy as np

from marglik.numerics.arrays import Array, as_array
from marglik.numerics.weights import logsumexp
from marglik.runtime.evaluations import Evaluations
from marglik.sampling.local_modes import LocalMode
from marglik.sampling.transformed_target import TransformedTarget

_FIRST_BATCH_SIZE = 1024
_MAX_BATCH_SIZE = 8192
_CANDIDATE_COUNT = 100
_MAX_NDIM = 24  # above this no affordable screen reaches a mode half as wide as a single neighbour


def _predict_drop(modes: Sequence[LocalMode], points: Array, maximum: float) -> Array:
    predictions = np.nan_to_num([mode.predict_log_density(points) for mode in modes], nan=-1e300)
    return as_array(np.maximum(maximum - logsumexp(predictions), 1))


def compute_relative_drop(modes: Sequence[LocalMode], draws: Evaluations) -> Array:
    """Return how far each draw lies below the highest mode, relative to the modes' prediction."""
    if not modes:
        return -draws.log_density
    maximum = max(mode.log_density for mode in modes) + 1
    return (maximum - draws.log_density) / _predict_drop(modes, draws.points, maximum)


def compute_screen_size(ndim: int, *, is_multimodal: bool) -> float:
    """A basin's prior mass about halves with each dimension. One mode justifies less effort."""
    if is_multimodal:
        return min(200 * 2.0 ** min(ndim, 20), 2000 * ndim**2, 600_000)
    return min(100 * 2.0**ndim, 60 * ndim**2) if ndim <= _MAX_NDIM else 5000


def _design_screen(
    target: TransformedTarget, modes: Sequence[LocalMode], rng: np.random.Generator
) -> tuple[Array, Array, float]:
    """Return where another mode may lie, in prior scales: a mean, a shift from it, and an sd.

    A narrow mode dominates only within a ball whose radius grows with the drop that the known
    modes predict, so the shift points away from the wide ones.
    """
    ndim, count = target.ndim, len(modes)
    mean, variance = np.zeros(ndim), 0.3
    if not modes:
        return mean, mean, variance**0.5
    if count > 1:
        centers = (np.array([mode.normal.center for mode in modes]) - target.center) / target.scale
        mean, variance = centers.mean(axis=0), centers.var(axis=0, ddof=1).mean()
        # James-Stein shrinkage: a few scattered modes say little about where the others lie.
        shrinkage = max(float(1 - ndim * variance / count / (mean @ mean + 1e-300)), 0.0)
        mean, variance = shrinkage * mean, variance * (1 + shrinkage / count)
    sd, noise = float(np.sqrt(variance)), rng.standard_normal((300, ndim))
    points = target.center + (mean + 0.7 * sd * np.vstack([noise, -noise])) * target.scale
    up, down = _predict_drop(modes, points, max(mode.log_density for mode in modes)).reshape(2, -1)
    gradient = (up - down) / max(up.max(), down.max()) @ noise
    return mean, 0.4 * sd * gradient / np.sqrt(np.mean(gradient**2) + 1e-300), sd


def screen_start_points(
    target: TransformedTarget, modes: Sequence[LocalMode], count: int, rng: np.random.Generator
) -> Evaluations:
    """Evaluate up to `count` points, and return those that `modes` predict worst."""
    regular = [mode for mode in modes if mode.is_regular]
    known = np.reshape([mode.normal.center for mode in regular], (-1, target.ndim))
    known = (known - target.center) / target.scale
    mean, shift, sd = _design_screen(target, regular, rng)
    # At the edge of a bounded prior no mode predicts the density.
    limit = np.abs(known).max(axis=0, initial=1.9)
    batches: list[Evaluations] = []
    size = min(count, _FIRST_BATCH_SIZE)
    while size > 0:
        points = sd * rng.uniform(0.55, 1.15, (size, 1)) * rng.normal(size=(size, target.ndim))
        points += mean + rng.random((size, 1)) * shift
        # The rest do not rely on the model of the modes' locations.
        central = (target.sample_prior(size // 3 + 1, rng) - target.center) / target.scale
        points[: len(central)] = central * rng.uniform(0.35, 0.75, (len(central), 1))
        if len(known) > 1:  # modes often differ along a few directions only
            middle, coefficients = known.mean(axis=0), rng.normal(0, 1.5, (size // 50, len(known)))
            points[size - size // 50 :] = middle + coefficients @ (known - middle)
        batch = target(target.center + np.clip(points, -limit, limit) * target.scale)
        batch = batch[batch.log_density > -np.inf]
        drop = compute_relative_drop(modes, batch)
        batches.append(batch[np.argsort(drop)[:_CANDIDATE_COUNT]])
        count -= size
        is_predictable = len(batch) > 0 and np.median(np.abs(drop - 1)) < 0.1
        size = min(count, _MAX_BATCH_SIZE) if is_predictable else 0
    candidates = Evaluations.concatenate(batches)
    return candidates[np.argsort(compute_relative_drop(modes, candidates))[: 3 * _CANDIDATE_COUNT]]
