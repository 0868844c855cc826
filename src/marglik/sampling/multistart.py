"""One round of optimization from new starting points, given a proposal for the known modes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from marglik.numerics.arrays import Array, Indices, Mask
from marglik.proposals.mixture import Mixture
from marglik.proposals.noise import compute_squared_norms
from marglik.proposals.weighted_sample import WeightedSample
from marglik.runtime.evaluations import Evaluations
from marglik.sampling.bfgs import BfgsState, maximize_batch
from marglik.sampling.initial_search import find_local_maxima
from marglik.sampling.local_modes import LocalMode, measure_new_modes, widen_mode
from marglik.sampling.proposal_quality import MAX_COVERED_LOG_RATIO
from marglik.sampling.screening import compute_relative_drop
from marglik.sampling.transformed_target import TransformedTarget

_OUTLIER_COUNT = 4
_TRIAL_RESTART_COUNT = 6


@dataclass(frozen=True, slots=True)
class MultistartRound:
    """The new modes of one round, and the number of starts that ended at negligible maxima."""

    modes: list[LocalMode]
    negligible_count: int


def select_start_points(
    target: TransformedTarget,
    draws: Evaluations,
    modes: Sequence[LocalMode],
    count: int,
    rng: np.random.Generator,
) -> Evaluations:
    """Select about `count` of `draws`: random ones, local maxima, and those predicted worst."""
    if not len(draws):
        return draws
    # The lower half converge slowly, and rarely to another mode.
    random = rng.permutation(np.argsort(-draws.log_density)[: (len(draws) + 1) // 2])[: count // 2]
    unexplained = np.argsort(compute_relative_drop(modes, draws))[: count // 3]
    maxima = find_local_maxima(target, draws)[: count // 6]
    return draws[np.unique(np.concatenate([random, unexplained, maxima]))]


@np.errstate(all="ignore")
def _is_covered(mixture: Mixture, log_z: float, points: Array, log_density: Array) -> Mask:
    """Which points lie in the bulk of a component, at about the density that it predicts."""
    terms = mixture.compute_component_log_densities(points)
    radii = compute_squared_norms(mixture.to_noise(points, terms.argmax(axis=0)))
    is_in_bulk = radii < mixture.ndim + 2 * np.sqrt(2 * mixture.ndim) + 2
    return np.asarray(is_in_bulk & (log_density - log_z - np.logaddexp.reduce(terms) < 2))


def _is_in_known_basin(
    target: TransformedTarget, modes: Sequence[LocalMode], points: Array, log_density: Array
) -> Mask:
    """Which points have a concave log density along the line to the nearest mode."""
    if not modes or not len(points):
        return np.zeros(len(points), dtype=bool)
    nearest = np.argmax([mode.predict_log_density(points) for mode in modes], axis=0)
    centers = np.array([mode.normal.center for mode in modes])[nearest]
    gains = np.array([mode.log_density for mode in modes])[nearest] - log_density
    fractions = np.array([[0.15], [0.5]])
    between = (points + fractions[..., None] * (centers - points)).reshape(-1, target.ndim)
    values = target.compute_log_density(between).reshape(2, -1)
    return np.asarray((values >= log_density + fractions * gains).all(axis=0) & (gains > 0))


@np.errstate(all="ignore")
def _find_weight_outliers(mixture: Mixture, sample: WeightedSample) -> Indices:
    """Return the draws far above the mixture's density with the largest densities and weights."""
    log_proposal = np.maximum(mixture.add_defensive_noise(0.1).log_density(sample.points), -1e300)
    log_ratios = sample.log_density - sample.log_total_weight - log_proposal
    is_high = sample.log_density > sample.log_density.max() - 3 - mixture.ndim / 4
    ratios_if_high, weights = (
        np.where(is_high, log_ratios, -np.inf),
        sample.weights * (log_ratios > 3),
    )
    highest, heaviest = (np.argsort(-v)[:_OUTLIER_COUNT] for v in (ratios_if_high, weights))
    return np.union1d(highest[ratios_if_high[highest] > 1], heaviest[weights[heaviest] > 1e-4])


def run_multistart_round(
    target: TransformedTarget,
    mixture: Mixture,
    known: Sequence[LocalMode],
    sample: WeightedSample,
    starts: Evaluations,
    rng: np.random.Generator,
    *,
    is_rugged: bool = False,
    max_widths: Array | float = np.inf,
) -> MultistartRound:
    """Maximize from `starts` and from the outliers of `sample`, and measure the new modes.

    On a rugged landscape, only maxima that `mixture` undercovers are measured. `max_widths`
    bounds the first steps from each of `starts` along each axis.
    """
    log_z, best = sample.log_total_weight, float(sample.log_density.max())
    outliers = sample[:0] if is_rugged else sample[_find_weight_outliers(mixture, sample)]
    points = np.vstack([starts.points, outliers.points])
    initial = np.concatenate([starts.log_density, outliers.log_density])
    # An outlier runs to convergence, since a narrow mode may lie in the bulk of a broad one.
    is_outlier = np.arange(len(points)) >= len(starts)
    # Starting with the shape of the nearest component saves most of the iterations.
    frames = [component.frame for component in mixture.components]
    nearest = (
        Mixture.from_masses(frames, mixture.weights)
        .compute_component_log_densities(points)
        .argmax(axis=0)
    )
    factors = np.array([frame.factor for frame in frames])[nearest]
    factors[is_outlier] *= 0.1
    widths = np.linalg.norm(factors[~is_outlier], axis=2)
    factors[~is_outlier] *= np.minimum(max_widths / widths, 1)[..., None]
    is_known = np.zeros(len(points), dtype=bool)

    def maximize(rows: Indices, start: BfgsState) -> None:
        def should_stop(indices: Indices, current: Array, log_density: Array) -> Mask:
            indices = rows[indices]
            stop = _is_covered(mixture, log_z, current, log_density)
            max_deficit = np.minimum(0.1 * (best - initial[indices]), 30 + 5 * target.ndim)
            near = ~stop & (best - log_density < max_deficit)
            stop[near] = _is_in_known_basin(target, known, current[near], log_density[near])
            is_known[indices] = stop & ~is_outlier[indices]
            return is_known[indices]

        result = maximize_batch(target, start, rng, should_stop, best)
        ends.points[rows], ends.log_density[rows] = result.points, result.log_density
        ends.factors[rows] = result.factors

    ends = BfgsState(points, initial.copy(), factors)
    maximize(np.arange(len(points)), ends)
    # On a plateau, a factor from elsewhere makes every step look useless. Runs that stalled are
    # restarted from the local curvature while a trial subset shows that this helps.
    stalled = np.flatnonzero(~is_known & ~is_outlier & (ends.log_density < best - 5))
    for attempt in range(0 if is_rugged else 5):
        rows = stalled if attempt else stalled[:_TRIAL_RESTART_COUNT]
        if not rows.size:
            break
        before = ends.log_density[rows]
        maximize(rows, BfgsState.from_points(target, ends.points[rows], before))
        is_improved = ends.log_density[rows] > before + 5
        stalled = np.setdiff1d(stalled, rows[is_known[rows] | ~is_improved])
        if is_improved.mean() < 0.3:
            break
    is_known |= _is_covered(mixture, log_z, ends.points, ends.log_density)
    if is_rugged:
        is_known |= (
            ends.log_density - log_z - mixture.log_density(ends.points) < MAX_COVERED_LOG_RATIO
        )
    modes, negligible_count = measure_new_modes(
        target, ends[~is_known], known, log_z, rng, lambda _, *at: _is_covered(mixture, log_z, *at)
    )
    if is_rugged:  # the modes that the particles represent were never measured
        widened = [widen_mode(mode, frames[mixture.weights.argmax()]) for mode in modes]
        modes += [mode for mode in widened if mode not in modes]
    return MultistartRound(modes, negligible_count)
