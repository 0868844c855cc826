"""Locate the posterior's mode, and optimize again from points that may lie in another basin."""

import numpy as np

from marglik.numerics.arrays import Array, Mask
from marglik.runtime.evaluations import Evaluations
from marglik.surrogate.history import EvaluationHistory
from marglik.surrogate.optimization import Optimum, maximize_density, rescale_frame

# The fractions of the budget that the first optimization, and any later one, leave unused.
_RESERVED_FRACTION = 0.4
_RESTART_RESERVED_FRACTION = 0.55
_MAX_RESTARTS = 3
# How far towards the mode a candidate moves, to show whether the density rises that way.
_PROBE_FRACTIONS = (0.2, 0.5)
_MIN_CANDIDATE_DISTANCE = 0.5  # in prior standard deviations


def _evaluate_initial_points(
    history: EvaluationHistory, start_points: Array | None, rng: np.random.Generator
) -> None:
    """Record restored evaluations, `start_points` and prior draws, until a density is positive."""
    evaluator, target = history.evaluator, history.target
    n_draws = 3 * target.ndim + 12
    if evaluator.restored_evaluations is not None:
        history.record(evaluator.restored_evaluations)
        n_draws -= len(history.evaluations)
    if start_points is not None:
        history.record(target.evaluate_prior_draws(start_points))
        n_draws = min(n_draws, 4)
    if n_draws > 0:
        n_draws = min(n_draws, evaluator.remaining_evaluations // 6 + 1)
        history.record(target.evaluate_prior_draws(target.sample_prior(n_draws, rng)))
        history.evaluate(target.center[None])
    while not np.isfinite(history.evaluations.log_density).any():
        n_draws = min(len(history.evaluations), max(evaluator.remaining_evaluations, 1))
        history.record(target.evaluate_prior_draws(target.sample_prior(n_draws, rng)))


def _is_near(optimum: Optimum, points: Array) -> Mask:
    radii = np.linalg.norm(optimum.frame.whiten(points), axis=1)
    return np.asarray(radii < np.sqrt(points.shape[1]) + 3)


def _select_candidates(
    history: EvaluationHistory, evaluations: Evaluations, optimum: Optimum
) -> Evaluations:
    """Return the best of `evaluations` that are far from `optimum` and from each other."""
    scaled = evaluations.points / history.target.scale
    log_density = np.where(_is_near(optimum, evaluations.points), -np.inf, evaluations.log_density)
    rows: list[int] = []
    while len(rows) < history.target.ndim // 2 + 6 and log_density.max() > -np.inf:
        rows.append(int(log_density.argmax()))
        distances = np.linalg.norm(scaled - scaled[rows[-1]], axis=1)
        log_density[distances < _MIN_CANDIDATE_DISTANCE] = -np.inf
    return evaluations[np.array(rows, dtype=np.intp)]


def _detect_valleys(history: EvaluationHistory, candidates: Evaluations, optimum: Optimum) -> Mask:
    """Apply the hill-valley test (Ursem, 1999) between each candidate and `optimum`."""
    has_valley = np.zeros(len(candidates), dtype=bool)
    for fraction in _PROBE_FRACTIONS:
        if len(pending := candidates[~has_valley]):
            probes = pending.points + fraction * (optimum.frame.center - pending.points)
            has_valley[~has_valley] = history.evaluate(probes) < pending.log_density
    return has_valley


def _restart_in_other_basins(
    history: EvaluationHistory, initial: Evaluations, first: Optimum, n_reserved: int
) -> list[Optimum]:
    """Optimize from those of `initial` that a valley separates from the best optimum."""
    optima, evaluator = [first], history.evaluator
    candidates = _select_candidates(history, initial, first)

    def is_known(state: Optimum) -> bool:
        return any(
            _is_near(known, state.frame.center[None])[0] and state.log_density < known.log_density
            for known in optima
        )

    probed, n_failures = None, 0
    for _ in range(_MAX_RESTARTS):
        best = max(optima, key=lambda optimum: optimum.log_mass)
        cost = 3 * history.target.ndim + 2 * len(candidates) * (best is not probed)
        if n_failures == 2 or evaluator.remaining_evaluations < n_reserved + cost:
            break
        if best is not probed:
            probed, candidates = best, candidates[_detect_valleys(history, candidates, best)]
        if not len(candidates):
            break
        start, candidates = candidates[:1], candidates[1:]
        optimum = maximize_density(
            history, start.points[0], float(start.log_density[0]), n_reserved, is_known
        )
        if is_known(optimum):
            n_failures += 1
        else:
            optima.append(optimum)
    return optima


def find_optima(
    history: EvaluationHistory, start_points: Array | None, rng: np.random.Generator
) -> list[Optimum]:
    """Return the optima that a short search finds, in order of decreasing mass.

    `start_points`, shape (n, d), are in the model's coordinates.
    """
    evaluator = history.evaluator
    budget = min(evaluator.remaining_evaluations, 300 * (history.target.ndim + 2))
    n_unused = evaluator.remaining_evaluations - budget
    evaluator.report_stage("locating the mode")
    _evaluate_initial_points(history, start_points, rng)
    n_initial = len(history.evaluations)
    # The first optimization may stop at a periodic axis's cut.
    for _ in range(2 if evaluator.target.periodic_axes else 1):
        history.center_periodic_axes(history.get_best().points)
        start = history.get_best()
        first = maximize_density(
            history,
            start.points[0],
            float(start.log_density[0]),
            n_unused + int(_RESERVED_FRACTION * budget),
        )
    n_reserved = n_unused + int(_RESTART_RESERVED_FRACTION * budget)
    optima = _restart_in_other_basins(history, history.evaluations[:n_initial], first, n_reserved)
    best, *others = sorted(optima, key=lambda optimum: -optimum.log_mass)
    return [rescale_frame(history, best, 3.0 if evaluator.target.noisy else 1.5)[0], *others]
