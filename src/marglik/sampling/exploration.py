"""The stages before the final sample, in order.

1. Optimize from prior draws, and detect symmetries at the best points.
2. If the modes are regular, their Laplace approximations start the proposal.
3. Otherwise tempered SMC starts it, and axis scans supplement the particles.
4. Search for further modes, and adapt the proposal to its own weighted draws.
5. Unless that was easy, extend the proposal until it covers an independent SMC population.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from marglik.numerics.arrays import Array, Indices
from marglik.runtime.evaluator import Evaluator
from marglik.sampling.adaptation import adapt_proposal
from marglik.sampling.adaptation_state import Adaptation
from marglik.sampling.bfgs import BfgsState, maximize_batch
from marglik.sampling.coverage_search import find_broad_component
from marglik.sampling.exploration_state import Exploration
from marglik.sampling.initial_search import (
    InitialSearch,
    reparameterize_search,
    run_initial_search,
)
from marglik.sampling.local_modes import measure_new_modes
from marglik.sampling.mode_search import (
    ModeSearch,
    run_multistart_search,
    run_prior_rounds,
)
from marglik.sampling.population_moves import PopulationKernel
from marglik.sampling.population_stages import run_population_stages
from marglik.sampling.proposal_updates import (
    add_modes,
    add_population,
    compute_undercovered_mass,
)
from marglik.sampling.replicates import measure_missed_mass, needs_replicate, run_replicate
from marglik.sampling.settings import Settings
from marglik.sampling.symmetry import Symmetry
from marglik.sampling.symmetry_detection import detect_symmetry
from marglik.sampling.thin_ridge import fit_ridge_proposal

_MAX_BROAD_COMPONENT_COUNT = 3


def _find_symmetry(
    initial: InitialSearch, exchangeable: Sequence[Indices], rng: np.random.Generator
) -> tuple[InitialSearch, Symmetry | None]:
    """Detect the symmetry that separates modes, and add any better point that its test finds."""
    target, ends = initial.target, initial.ends
    symmetry = detect_symmetry(target.evaluator, ends.points[:2], exchangeable, rng)
    if symmetry is None or any(group.size > 1 for group in symmetry.groups):
        return initial, symmetry
    # An optimizer run that stops early on a curved ridge seems separated from its reflection.
    center = symmetry.center_reflected_columns(ends.points[:1])
    log_density = target.compute_log_density(center)
    if log_density[0] == -np.inf:
        return initial, symmetry
    end = maximize_batch(target, BfgsState.from_points(target, center, log_density), rng)
    if end.log_density[0] <= ends.log_density[0]:
        return initial, symmetry
    initial = replace(initial, ends=BfgsState.concatenate([end, ends]))
    return initial, detect_symmetry(target.evaluator, end.points, exchangeable, rng)


def _start_from_modes(
    initial: InitialSearch, settings: Settings, rng: np.random.Generator
) -> tuple[ModeSearch, bool]:
    """Build a proposal from Laplace approximations. Also return whether it is usable."""
    target = initial.target
    modes, negligible_count = measure_new_modes(target, initial.ends, [], -np.inf, rng)
    kernel = PopulationKernel.from_target(target, None, rng, is_rugged=False)
    radial_draw_count = (
        0 if target.evaluator.target.log_concave else settings.modes.radial_draw_count
    )
    state = Adaptation(target, settings.adaptation, kernel)
    state = replace(state, max_log_density=float(initial.ends.log_density.max()))
    state = add_modes(state, modes, radial_draw_count, rng)[0]
    # Some of the first runs stall without a local maximum, so it takes most of them to count.
    negligible_count *= negligible_count > max(len(initial.ends) / 2, 3)
    search = ModeSearch(state, settings.modes, tuple(modes), len(initial.ends), 0, negligible_count)
    # Among many modes, those not yet found would make the known ones' normals look inefficient.
    if sum(mode.is_regular for mode in modes) > 4 and not search.is_rugged:
        search = run_multistart_search(search, initial.prior_draws, rng)
        state = search.adaptation
    # In many dimensions even a mild skew degrades the first batch, and SMC is expensive.
    is_large = target.ndim > 40
    is_regular = bool(modes) and all(mode.is_regular for mode in search.modes)
    if search.is_rugged or not is_regular or (state.buffer.effective_size < 25 and not is_large):
        return search, False
    state, is_adequate = adapt_proposal(state, 6 if is_large else 2, rng, verify=False)
    return replace(search, adaptation=state), is_adequate or state.quality.relative_variance < 3


def _adapt(exploration: Exploration, rng: np.random.Generator) -> tuple[Exploration, bool]:
    max_rounds = exploration.settings.adaptation.max_rounds if exploration.smc_run_count else 6
    state, is_adequate = adapt_proposal(exploration.adaptation, max_rounds, rng)
    return exploration.replace_adaptation(state), is_adequate


def _validate(exploration: Exploration, rng: np.random.Generator) -> Exploration:
    """Extend the proposal until it covers an independent SMC population."""
    for _ in range(exploration.settings.adaptation.max_replicate_count):
        if exploration.adaptation.is_at_numerical_limit:
            break
        previous = exploration.adaptation
        if previous.replicate is not None:
            previous = measure_missed_mass(previous)
        elif needs_replicate(previous):
            previous = run_replicate(previous, rng)
        if not previous.has_missed_mass:
            return exploration.replace_adaptation(previous)
        state = add_population(previous, rng)
        exploration = replace(exploration, smc_run_count=max(exploration.smc_run_count, 1))
        exploration = _adapt(exploration.replace_adaptation(state), rng)[0]
        # SMC can exaggerate a region's mass, which the draws that now reach it measure.
        state = exploration.adaptation
        gain = float(compute_undercovered_mass(previous, state.buffer.sample).sum())
        state = replace(state, missed_mass=min(state.missed_mass or 0, gain))
        exploration = exploration.replace_adaptation(state)
    return exploration


def escalate_exploration(exploration: Exploration, rng: np.random.Generator) -> Exploration:
    """Add a larger SMC run than any before it, and adapt the proposal again."""
    return _validate(_adapt(run_population_stages(exploration, rng), rng)[0], rng)


def refine_exploration(exploration: Exploration, rng: np.random.Generator) -> Exploration:
    """Refit the proposal at least once, as is needed after new draws were added."""
    state = replace(exploration.adaptation, is_stable=False)
    return _validate(_adapt(exploration.replace_adaptation(state), rng)[0], rng)


def _add_broad_components(exploration: Exploration, rng: np.random.Generator) -> Exploration:
    for _ in range(_MAX_BROAD_COMPONENT_COUNT):
        search, state = exploration.search, exploration.adaptation
        normals = state.maps or state.fit_region_normals()
        mode = find_broad_component(
            state.target, state.proposal, normals, state.buffer.sample, search.modes, rng
        )
        if mode is None:
            break
        state, is_discovery = add_modes(state, [mode], search.settings.radial_draw_count, rng)
        search = replace(search, adaptation=state, modes=search.modes + (mode,) * mode.is_regular)
        if is_discovery:  # a broad component diverts the optimizer from modes beyond it
            search = run_multistart_search(
                replace(search, last_discovery=search.start_count), None, rng
            )
        exploration, is_adequate = _adapt(replace(exploration, search=search), rng)
        if not is_adequate:
            exploration = escalate_exploration(exploration, rng)
        if not is_discovery:
            break
    return exploration


def explore_posterior(
    evaluator: Evaluator,
    settings: Settings,
    rng: np.random.Generator,
    start_points: Array | None = None,
    exchangeable: Sequence[Indices] | None = (),
    *,
    reparameterize: bool = True,
) -> Exploration:
    """Locate the posterior's mass and adapt a proposal to it, by the cheapest sufficient route.

    Parameters
    ----------
    start_points : ndarray, shape (n, d), optional
        Points from which to optimize, in the target's coordinates.
    exchangeable : list of ndarray, shape (k, m)
        The parameter columns of components that are declared exchangeable. If None, no
        symmetry is used, not even a detected one.
    reparameterize : bool
        If false, the proposal is in the target's own coordinates.
    """
    model = evaluator.target
    initial = run_initial_search(evaluator, settings.modes, rng, start_points)
    symmetry = None
    if exchangeable is not None and not model.noisy:
        initial, symmetry = _find_symmetry(initial, exchangeable, rng)
    transformed = initial
    if symmetry is None and not model.noisy:
        transformed = reparameterize_search(initial, rng) if reparameterize else initial
        search, is_usable = _start_from_modes(transformed, settings, rng)
    else:
        kernel = PopulationKernel.from_target(
            initial.target, symmetry, rng, is_rugged=bool(symmetry)
        )
        state = Adaptation(initial.target, settings.adaptation, kernel)
        search, is_usable = ModeSearch(state, settings.modes, (), len(initial.ends)), False
    if is_usable and model.log_concave:
        search = replace(search, is_finished=True)
    elif is_usable and not search.is_finished:
        search = run_multistart_search(search, transformed.prior_draws, rng)
    exploration = Exploration(settings, initial, symmetry, search, reparameterize)
    if not (is_usable and search.is_finished):
        exploration = run_population_stages(exploration, rng)
    exploration, is_adequate = _adapt(exploration, rng)
    if exploration.smc_run_count and exploration.adaptation.is_at_numerical_limit:
        return exploration
    if not is_adequate and exploration.particles is not None and not model.noisy:
        points = exploration.particles.points
        points = symmetry.sample_images(points, rng) if symmetry else points
        target = initial.target.extend_to(points)
        if ridge := fit_ridge_proposal(target, replace(exploration.particles, points=points), rng):
            return replace(exploration, ridge=ridge)
    if not is_adequate:
        exploration = escalate_exploration(exploration, rng)
    search = exploration.search
    # Separate modes can be counted only once the proposal fits, and SMC may have lost others.
    is_unsearched = search.start_count < settings.modes.multimodal_start_count
    if search.adaptation.kernel.is_rugged and is_unsearched and search.count_modes() > 2:
        exploration = replace(exploration, search=run_prior_rounds(search, None, rng))
        exploration = _adapt(exploration, rng)[0]
    if model.ndim > 1 and not (
        model.log_concave or model.noisy or symmetry or exploration.search.has_multimodal_axes
    ):
        exploration = _add_broad_components(exploration, rng)
    return _validate(exploration, rng)
