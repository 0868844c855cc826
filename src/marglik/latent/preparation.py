"""The stages before the final sample, in order. Each may find the model unsuitable.

1. Detect the Hessian's sparsity, and choose the global parameters.
2. Find the modes of their Laplace marginal, narrow ones included.
3. Search for other modes of the latent variables.
4. Choose the flow that corrects the Laplace approximation, and adapt the proposal for the globals.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from marglik.latent.conditional import Conditionals, LatentModel
from marglik.latent.eigenbasis import diagonalize_sampler
from marglik.latent.flow import Flow
from marglik.latent.mode_search import SearchRegion, search_modes
from marglik.latent.multimodality import RESTART_COUNT, has_mass_on_other_scale, has_other_mode
from marglik.latent.sampler import Sampler
from marglik.latent.sparsity import detect_sparsity, find_intermittent_axes
from marglik.latent.structure import MAX_GLOBAL_COUNT, Structure, find_structure
from marglik.latent.tuning import (
    PILOT_COUNT,
    Adaptation,
    FlowChoice,
    adapt_mixture,
    choose_flow,
    fit_pilot_conditionals,
    has_unreached_tail,
)
from marglik.model.density_target import DensityTarget
from marglik.model.target import Target
from marglik.numerics.arrays import Array
from marglik.runtime.evaluator import Evaluator
from marglik.runtime.job import Job
from marglik.sampling.bfgs import verify_gradient
from marglik.sampling.settings import COARSE_TARGET_SE
from marglik.sampling.transformed_target import TransformedTarget

_MIN_ARRAY_SIZE = 8
# Up to this dimension the general search is affordable, and is the more thorough one.
MAX_GENERAL_NDIM = 100
# Below this, a dense model needs normal latent variables and globals with one local maximum.
MIN_DENSE_NDIM = 60
_MIN_NORMAL_DENSE_NDIM = 16
_MAX_RELATIVE_NONLINEARITY = 1e-5
_MIN_COMPILED_NDIM = 20
MAX_FACTOR_VALUES = 2**22
# The search takes about this many Hessians, and the later stages at least this many draws.
_MIN_UNIT_COUNT = 800


class UnsuitableModel(Exception):
    """The latent variables cannot be integrated from one normal approximation. Internal."""


class MultimodalModel(UnsuitableModel):
    """The posterior has modes that Markov chains would not move between either. Internal."""


class NonNormalModel(UnsuitableModel):
    """The latent variables have one mode, but no flow corrects its normal. Internal."""


@dataclass(frozen=True, slots=True)
class Preparation:
    """A proposal for the final sample. `adaptation` is None if there are no global parameters."""

    sampler: Sampler
    adaptation: Adaptation | None
    start_count: int


def is_candidate(target: Target) -> bool:
    """Return whether to look for latent structure in `target`."""
    if target.noisy or target.log_concave or target.periodic_axes:
        return False
    if target.has_gradient:
        return True
    # A gradient must first be compiled, which pays only for an array beside hyperparameters.
    has_array = _MIN_ARRAY_SIZE <= max(map(math.prod, target.layout.shapes)) <= target.ndim - 2
    return (has_array or target.ndim >= _MIN_COMPILED_NDIM) and target.is_differentiable


def iter_preparations(job: Job, rng: np.random.Generator) -> Iterator[Preparation]:
    """Yield proposals in order of cost, or raise `UnsuitableModel` before the first."""
    evaluator = job.evaluator
    evaluator.report_stage("detecting the model's structure")
    region = _find_search_region(evaluator, rng)
    point = region.origin + region.steps * rng.standard_normal(job.target.ndim)
    pattern = detect_sparsity(evaluator, point, region.steps, rng)
    if pattern is None or pattern.is_dense.sum() * job.target.ndim > MAX_FACTOR_VALUES:
        raise UnsuitableModel
    is_intermittent = find_intermittent_axes(evaluator, point, region.steps, rng)
    structure = find_structure(evaluator, pattern, point, region.steps, rng, is_intermittent)
    model = LatentModel(evaluator, structure)
    is_small_and_dense = structure.is_dense and len(point) < MIN_DENSE_NDIM
    if not _is_profitable(structure, evaluator) or (
        is_small_and_dense and not _is_conditionally_normal(model, point, rng)
    ):
        raise UnsuitableModel
    if (log_density := float(evaluator(point[None]).log_density[0])) > -np.inf:
        space = TransformedTarget(evaluator, point, region.steps, np.full(len(point), np.inf))
        verify_gradient(space, point, log_density, rng)

    evaluator.report_stage("searching for modes of the global parameters")
    search = search_modes(model, region, job.start_points, job.search_effort, rng)
    if search.is_rugged or (is_small_and_dense and len(search.modes + search.negligible) > 1):
        raise MultimodalModel
    if not search.modes:
        raise UnsuitableModel
    sampler = Sampler(Flow(model), search.modes, None)
    peak = model.fit(search.modes[0].point[None], search.modes[0].steps)
    if not len(model.structure.global_axes):
        sampler = replace(sampler, shared=peak)
    pilots = fit_pilot_conditionals(sampler, rng)
    if not (pilots and peak.is_converged.all()):
        raise UnsuitableModel

    evaluator.report_stage("searching for modes of the latent variables")
    # A maximum that seems negligible may be one of up to 2^m, which differ in the latent variables.
    others = [
        model.fit(mode.point[None], mode.steps)
        for mode in search.negligible
        if mode.log_mass > search.modes[0].log_mass - model.latent_count
    ]
    if has_mass_on_other_scale(model, peak, rng) or has_other_mode(
        model, others + pilots, region.origin, job.search_effort, rng
    ):
        raise MultimodalModel

    evaluator.report_stage("adapting the proposal")
    for tuned, choice in _tune_flows(sampler, peak, pilots, rng):
        if tuned.shared is not None:
            yield Preparation(tuned, None, search.start_count + RESTART_COUNT // 2)
        elif adaptation := _adapt_globals(tuned, choice, job.target_se >= COARSE_TARGET_SE, rng):
            yield Preparation(adaptation.final_sampler, adaptation, search.start_count)


def _adapt_globals(
    sampler: Sampler, choice: FlowChoice, is_coarse: bool, rng: np.random.Generator
) -> Adaptation | None:
    """Fit the mixture for the globals. Return None if the flow fails in one of their tails."""
    adaptation = adapt_mixture(Adaptation.from_modes(sampler, choice.variance), is_coarse, rng)
    if not has_unreached_tail(adaptation, rng):
        return adaptation
    # More kicks help where the density is steep, and not where it is heavy-tailed.
    adaptation = replace(adaptation, sampler=replace(sampler, flow=sampler.flow.lengthen()))
    return None if has_unreached_tail(adaptation, rng) else adaptation


def _tune_flows(
    sampler: Sampler, peak: Conditionals, pilots: list[Conditionals], rng: np.random.Generator
) -> list[tuple[Sampler, FlowChoice]]:
    """Return `sampler` with an adequate flow, after one in an eigenbasis if that costs far less."""
    model = sampler.model
    options = [(sampler, choose_flow(sampler.flow, pilots, rng))]
    needs_basis = model.structure.is_dense and sampler.shared is None
    if needs_basis and (diagonalized := diagonalize_sampler(sampler, peak, pilots)):
        pilots = fit_pilot_conditionals(diagonalized, rng)
        if sum(map(len, pilots)) == PILOT_COUNT:
            choice = choose_flow(diagonalized.flow, pilots, rng)
            # The basis is less accurate in the globals' tails than at the pilots.
            dense = options[0][1]
            if 2 * choice.cost < dense.cost and choice.flow.level <= dense.flow.level:
                options.insert(0, (diagonalized, choice))
    return [
        (replace(option, flow=choice.flow), choice)
        for option, choice in options
        if np.isfinite(choice.cost) and _is_affordable(choice.draw_cost, model.evaluator)
    ]


def _is_affordable(unit_cost: float, evaluator: Evaluator) -> bool:
    # No other method does better on a budget that is small in absolute terms.
    return unit_cost * _MIN_UNIT_COUNT < max(evaluator.remaining_evaluations, 100_000)


def _find_search_region(evaluator: Evaluator, rng: np.random.Generator) -> SearchRegion:
    """Choose an origin, and steps that are small enough for a likelihood under a vague prior."""
    target = evaluator.target
    origin, units = np.zeros(target.ndim), np.ones(target.ndim)
    if isinstance(target, DensityTarget):
        # The libraries' own origin has none of the noise of a median of prior draws.
        bounds = target.bounds
        origin = np.where(bounds.is_unbounded, -bounds.center / bounds.scale, 0.0)
        units = np.minimum(1 / bounds.scale, units)
        origin = np.where(np.abs(origin) < 1, origin, 0.0)
    sizes = 0.1 ** np.arange(1.0, 7.0)
    moves = np.outer(np.append(sizes, 0), units * rng.choice([-1.0, 1.0], target.ndim))
    values = evaluator.evaluate_with_gradient(origin + moves)[0]
    with np.errstate(invalid="ignore"):
        is_small = np.abs(values[:-1] - values[-1]) < 10 * target.ndim + abs(values[-1])
    if not is_small.any():
        raise UnsuitableModel
    return SearchRegion(origin, sizes[is_small.argmax()] * units)


def _is_profitable(structure: Structure, evaluator: Evaluator) -> bool:
    """Return whether the structure is of use, and fits in the limits on memory and evaluations."""
    ndim, global_count = evaluator.target.ndim, len(structure.global_axes)
    if global_count > min(MAX_GLOBAL_COUNT, ndim / 3) or structure.factor_size > MAX_FACTOR_VALUES:
        return False
    if not global_count:
        return ndim > MAX_GENERAL_NDIM
    is_too_small = structure.is_dense and ndim < _MIN_NORMAL_DENSE_NDIM
    return _is_affordable(structure.probe_count, evaluator) and not is_too_small


@np.errstate(all="ignore")
def _is_conditionally_normal(model: LatentModel, point: Array, rng: np.random.Generator) -> bool:
    """Return whether the latent variables' gradient is linear from `point` to prior draws."""
    axes = model.structure.latent_axes
    moves = (model.evaluator.target.sample_prior(2, rng) - point)[:, axes]
    points = np.tile(point, (3, len(moves), 1))
    points[..., axes] += np.multiply.outer([0, 1 / 3, 1], moves)
    start, third, end = np.split(model.compute_gradient(np.concatenate(points)), 3)
    nonlinearity = np.linalg.norm(2 * start - 3 * third + end)
    return bool(nonlinearity < _MAX_RELATIVE_NONLINEARITY * np.linalg.norm(end - start))
