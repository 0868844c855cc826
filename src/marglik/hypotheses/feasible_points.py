"""Draw points that satisfy a constraint of small probability, by subset simulation.

The method is from Au and Beck (2001), Probabilistic Engineering Mechanics 16, 263-277, with the
differential-evolution moves of ter Braak (2006), Statistics and Computing 16, 239-249. The points
only initialize an integration, so they need not be exact draws.
"""

from collections.abc import Callable

import numpy as np

from marglik.hypotheses.surface import Surface
from marglik.numerics.arrays import Array, as_array

_MAX_LEVEL_COUNT = 100  # probabilities down to about 1e-50
_SURVIVAL_FRACTION = 0.3
_MOVES_PER_LEVEL = 6


@np.errstate(all="ignore")
def sample_feasible_points(
    surface: Surface,
    free_points: Array,
    compute_log_density: Callable[[Array], Array],
    rng: np.random.Generator,
) -> Array | None:
    """Move `free_points`, shape (n, free axes), into the feasible region; `None` on failure.

    `compute_log_density` takes the target's points. Only the involved axes are moved.
    """
    constraint, count = surface.constraint, len(free_points)
    is_moved = np.isin(surface.free_axes, surface.involved_axes)
    scales: Array | None = None

    def evaluate_points(candidates: Array) -> Array:
        """Return rows of (score, log density, *point). A feasible point scores inf."""
        nonlocal scales
        points, log_density = surface.lift_points(candidates)
        log_density += compute_log_density(points)
        parameters = surface.to_parameters(points)
        margins = constraint.compute_margins(parameters)
        if scales is None:
            scales = np.median(np.abs(np.nan_to_num(margins)), axis=0).clip(1e-300, 1e300)
        scores = (margins / scales).min(axis=1, initial=np.inf)
        scores[constraint.check_inequalities(parameters)] = np.inf
        scores[~np.isfinite(log_density)] = -np.inf
        return as_array(np.column_stack([scores, log_density, candidates]))

    particles = evaluate_points(free_points)
    for _ in range(_MAX_LEVEL_COUNT):
        scores = particles[:, 0]
        if np.mean(scores == np.inf) >= _SURVIVAL_FRACTION:
            return particles[scores == np.inf, 2:]
        level = np.sort(scores)[int((1 - _SURVIVAL_FRACTION) * count) - 1]
        if level == scores.max():  # a discrete margin has ties
            level = scores[scores < level].max(initial=level if scores.min() == level else -np.inf)
        if not (survivors := np.flatnonzero(scores > level)).size:
            return None
        particles = particles[np.resize(rng.permutation(survivors), count)]
        for _ in range(_MOVES_PER_LEVEL):
            first, second = particles[rng.integers(count, size=(2, count)), 2:]
            # A factor of 1 jumps between separate regions, which keeps their proportions.
            factors = np.where(rng.random(count) < 0.2, 1, rng.uniform(0.1, 2, count))
            factors[factors != 1] /= np.sqrt(max(int(is_moved.sum()), 1))
            steps = factors[:, None] * (first - second) * is_moved
            proposals = evaluate_points(particles[:, 2:] + steps)
            is_accepted = proposals[:, 1] - particles[:, 1] > -rng.exponential(size=count)
            is_accepted &= proposals[:, 0] > level
            particles[is_accepted] = proposals[is_accepted]
    return None
