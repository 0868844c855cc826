"""The first stage: prior draws, optimization from the best of them, and a reparameterization."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import spatial, special

from marglik.errors import InputError
from marglik.numerics.arrays import Array, Indices
from marglik.runtime.evaluations import Evaluations
from marglik.runtime.evaluator import Evaluator
from marglik.sampling.bfgs import BfgsState, maximize_batch, verify_gradient
from marglik.sampling.heavy_tails import find_heavy_tails
from marglik.sampling.local_modes import LocalMode, measure_new_modes
from marglik.sampling.reparameterization import AsinhTransform, Reparameterization
from marglik.sampling.settings import ModeSearchSettings
from marglik.sampling.transformed_target import TransformedTarget

_MAX_PRIOR_DRAW_COUNT = 300_000


@dataclass(frozen=True, slots=True)
class InitialSearch:
    """Prior draws with a nonzero likelihood, and the end points of optimizer runs, best first."""

    target: TransformedTarget
    prior_draws: Evaluations
    ends: BfgsState
    given: Evaluations  # the caller's start points


def evaluate_prior_sample(
    target: TransformedTarget, count: int, min_supported_count: int, rng: np.random.Generator
) -> Evaluations:
    """Evaluate `count` prior draws, and more until `min_supported_count` have a nonzero density."""
    batches: list[Evaluations] = []
    total, max_total = 0, min(_MAX_PRIOR_DRAW_COUNT, target.evaluator.remaining_evaluations // 3)
    while not batches or (sum(map(len, batches)) < min_supported_count and total < max_total):
        if target.ndim == 1:
            # Every 16th order statistic: the gaps are nearly equal, so none hides a narrow mode.
            points = np.sort(target.sample_prior(16 * count, rng), axis=0)[rng.integers(16) :: 16]
        else:
            points = target.sample_prior(count, rng)
        batch = target.evaluate_prior_draws(points)
        batches.append(batch[batch.log_density > -np.inf])
        total, count = total + count, max(count, 1024)
    return Evaluations.concatenate(batches)


def find_local_maxima(target: TransformedTarget, draws: Evaluations) -> Indices:
    """Return the draws that are higher than all their nearest neighbours, highest first."""
    scaled, log_density = draws.points / target.scale, draws.log_density
    count = min(len(draws), 3 if target.ndim == 1 else 8)
    neighbours = spatial.KDTree(scaled).query(scaled, k=range(1, count + 1))[1]
    rows = np.flatnonzero(log_density >= log_density[neighbours].max(axis=1))
    return rows[np.argsort(-log_density[rows])]


def run_initial_search(
    evaluator: Evaluator,
    settings: ModeSearchSettings,
    rng: np.random.Generator,
    start_points: Array | None = None,
) -> InitialSearch:
    """Maximize from prior draws, and from `start_points` in the target's coordinates."""
    evaluator.report_stage("searching for modes")
    model, target = evaluator.target, TransformedTarget.from_prior(evaluator, rng)
    draw_count = settings.prior_draw_count * {1: 4, 2: 2}.get(model.ndim, 1)
    draw_count = min(
        draw_count, 64 if model.log_concave else max(evaluator.remaining_evaluations // 10, 16)
    )
    draws = evaluate_prior_sample(target, draw_count, min(20 + model.ndim, draw_count), rng)
    given = draws[:0] if start_points is None else target.evaluate_prior_draws(start_points)
    if not np.isfinite(given.log_density).all():
        location = model.to_parameters(given.points[[given.log_density.argmin()]])[0]
        raise InputError(
            f"The posterior density is zero at start={model.layout.format_point(location)}. Give "
            "points inside the support of the prior and the likelihood."
        )
    if (recalled := evaluator.restored_evaluations) is not None:
        given = Evaluations.concatenate([given, recalled[recalled.log_density.argsort()[-2:]]])
    draws = draws if len(draws) else given
    if not len(draws):
        example = model.layout.format_point(model.to_parameters(model.sample_prior(1, rng))[0])
        raise InputError(
            f"The likelihood is zero at all {evaluator.n_evaluations} prior draws, for example at "
            f"{example}. Return its logarithm, summing logs rather than taking the log of a "
            "product; put any tight constraint into the prior; or give a point with `start=`."
        )
    affordable_count = min(200, evaluator.remaining_evaluations // 150) // model.ndim
    start_count = int(np.clip(affordable_count, 2, settings.initial_start_count))
    start_count = 2 if model.log_concave else start_count
    maxima = find_local_maxima(target, draws)
    maxima = maxima[: 4 * start_count if model.ndim <= 2 else start_count // 2]
    upper_half = np.argsort(-draws.log_density)[: (len(draws) + 1) // 2]
    starts = draws[np.union1d(maxima, rng.choice(upper_half, start_count // 2))]
    starts = Evaluations.concatenate([starts, given])
    if target.has_gradient:
        verify_gradient(target, draws.points[maxima[0]], draws.log_density[maxima[0]], rng)
    state = BfgsState.from_points(target, starts.points, starts.log_density)
    # Finite differences of a noisy likelihood are meaningless.
    ends = state if model.noisy else maximize_batch(target, state, rng)
    ends = ends[np.argsort(-ends.log_density)]
    return InitialSearch(target.extend_to(ends.points[:1]), draws, ends, given)


def find_initial_modes(
    evaluator: Evaluator, rng: np.random.Generator, start_points: Array | None = None
) -> tuple[InitialSearch, list[LocalMode]]:
    """Run the initial search with default settings, and measure the modes that it reaches."""
    search = run_initial_search(evaluator, ModeSearchSettings(), rng, start_points)
    return search, measure_new_modes(search.target, search.ends, [], -np.inf, rng)[0]


def choose_reparameterization(
    target: TransformedTarget, points: Array, widths: Array, conditional_widths: Array
) -> Reparameterization:
    """Choose coordinates for a posterior at `points`, with the given widths along each axis."""
    model = target.evaluator.target
    shifted_axes = np.array(model.periodic_axes, dtype=np.intp)
    phases = np.exp(2j * np.pi * special.ndtr(points[:, shifted_axes])).mean(axis=0)
    shifts = np.angle(-phases) / (2 * np.pi)
    probits = Reparameterization(shifted_axes=shifted_axes, shifts=shifts).from_target(points)
    # A bounded prior that the data have barely narrowed is already normal in the probit.
    is_interior = (np.quantile(np.abs(probits), 0.99, axis=0) < 1.7) & (widths < 0.45)
    linear_axes = [axis for axis in model.interval_axes if is_interior[axis]]
    # Conditional widths decide, because the asinh transform would bend a ridge.
    heavy_axes = np.array(
        [a for a in model.heavy_tailed_axes if conditional_widths[a] > 0.25], np.intp
    )
    asinh = AsinhTransform(heavy_axes, np.zeros(len(heavy_axes)), np.ones(len(heavy_axes)))
    return Reparameterization(np.array(linear_axes, dtype=np.intp), shifted_axes, shifts, asinh)


def _transform_ends(target: TransformedTarget, ends: BfgsState) -> BfgsState:
    points = target.reparameterization.from_target(ends.points)
    log_derivatives = target.reparameterization.to_target(points)[1]
    factors = ends.factors * np.exp(-log_derivatives)[..., None]
    return BfgsState(points, target.compute_log_density(points), factors)


def reparameterize_search(search: InitialSearch, rng: np.random.Generator) -> InitialSearch:
    """Choose the coordinates for the rest of the run, and express `search` in them."""
    target, ends = search.target, search.ends
    evaluator = target.evaluator
    if evaluator.target.interval_axes or evaluator.target.heavy_tailed_axes:
        notable = ends[ends.log_density >= ends.log_density[0] - 10 - target.ndim]
        widths = np.median(np.linalg.norm(notable.factors, axis=2), axis=0)
        conditional_widths = 1 / np.linalg.norm(np.linalg.pinv(ends.factors[0]), axis=0)
        chosen = choose_reparameterization(target, notable.points, widths, conditional_widths)
        target = TransformedTarget.from_prior(evaluator, rng, chosen)
        ends = _transform_ends(target, search.ends)
    if target.ndim > 1 and not evaluator.target.log_concave:
        best = ends.log_density.argmax()
        asinh = find_heavy_tails(
            target, ends.points[best], float(ends.log_density[best]), ends.factors[best]
        )
        if asinh.axes.size:
            chosen = replace(
                target.reparameterization, asinh=target.reparameterization.asinh + asinh
            )
            target = TransformedTarget.from_prior(evaluator, rng, chosen)
            ends = _transform_ends(target, search.ends)
    target = target.extend_to(ends.points[[ends.log_density.argmax()]])
    prior_draws, given = map(target.import_evaluations, (search.prior_draws, search.given))
    return InitialSearch(target, prior_draws, ends, given)
