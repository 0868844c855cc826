"""The default method for hierarchical, state-space and latent Gaussian models with a gradient."""

from copy import deepcopy
from dataclasses import dataclass, replace

import numpy as np
from scipy.spatial import KDTree

from marglik.estimators.importance import (
    MIN_EFFECTIVE_SIZE,
    check_weights,
    estimate_log_mean_weight,
)
from marglik.latent.preparation import (
    MAX_GENERAL_NDIM,
    MultimodalModel,
    NonNormalModel,
    Preparation,
    UnsuitableModel,
    is_candidate,
    iter_preparations,
)
from marglik.latent.sampler import GlobalDraws, Sampler
from marglik.latent.tuning import adapt_mixture
from marglik.methods.posterior import check_boundary_mass, make_posterior_draws
from marglik.numerics.arrays import Array
from marglik.numerics.weights import normalize_log_weights
from marglik.results.records import Check, Mode, SearchRecord
from marglik.runtime.evaluations import Evaluations
from marglik.runtime.evaluator import BudgetExhausted, Evaluator
from marglik.runtime.job import Estimate, Job, Method
from marglik.sampling.settings import COARSE_TARGET_SE
from marglik.sampling.transformed_target import TransformedTarget

METHOD_NAME = "hierarchical"
# The posterior draws hold at most this many values, 32 MB. Every weight enters the estimate.
MAX_RETAINED_VALUES = 2**22
_MAX_RETAINED_DRAWS = 30_000
_MIN_DRAW_COUNT = 1024
_MIN_COARSE_DRAW_COUNT = 512
_MAX_ATTEMPTS = 3
_MIN_CHAIN_NDIM = 40
_NEGLIGIBLE_VARIANCE = 1e-6
_MAX_RELATIVE_VARIANCE = 20.0
_MAX_SMALL_MODEL_VARIANCE = 5.0
_MAX_FAILED_MASS = 0.002


@dataclass(frozen=True, slots=True)
class FinalSample:
    """The globals of every draw, and the first of the complete draws, with their log weights."""

    sampler: Sampler
    draws: GlobalDraws
    retained: Evaluations
    retained_log_weights: Array


def run_hierarchical(job: Job, fallback: Method) -> Estimate:
    """Integrate the latent variables given the globals; run `fallback` if that fails."""
    if job.exchangeable or not is_candidate(job.target):
        return fallback(job)
    # Once the search has found one mode, chains are the cheaper fallback in fewer dimensions too.
    estimate, may_use_chains = None, job.target.ndim > _MIN_CHAIN_NDIM
    try:
        estimate = integrate_latent_model(job, fork_generator(job.rng))[0]
    except NonNormalModel:
        pass
    except MultimodalModel:
        may_use_chains = False
    except UnsuitableModel:
        may_use_chains = job.target.ndim > MAX_GENERAL_NDIM
    except BudgetExhausted:
        return _make_unfinished_estimate(job)
    if estimate is not None and (estimate.reliable or _is_budget_spent(job)):
        return estimate
    if may_use_chains and job.n_draws is None:
        from marglik.methods.hamiltonian import run_hamiltonian

        estimate = run_hamiltonian(job) or estimate
        if estimate is not None and (estimate.reliable or _is_budget_spent(job)):
            return estimate
    general = fallback(job)
    return general if estimate is None or np.isfinite(general.log_z) else estimate


def fork_generator(rng: np.random.Generator) -> np.random.Generator:
    """Return an independent generator without advancing `rng`, so a fallback is unaffected."""
    return np.random.default_rng(deepcopy(rng).integers(2**63, size=4))


def _is_budget_spent(job: Job) -> bool:
    return job.evaluator.remaining_evaluations < job.evaluator.max_evaluations / 4


def integrate_latent_model(job: Job, rng: np.random.Generator) -> tuple[Estimate, FinalSample]:
    """Sample each proposal in turn until one is reliable, or raise `UnsuitableModel`."""
    result = None
    for preparation in iter_preparations(job, rng):
        result = _estimate_with_retries(job, preparation, rng)
        if result[0].reliable or _is_budget_spent(job):
            break
    if result is None:
        raise NonNormalModel
    return result


def _estimate_with_retries(
    job: Job, preparation: Preparation, rng: np.random.Generator
) -> tuple[Estimate, FinalSample]:
    """Draw a final sample. A failed check is answered with a longer flow and a refitted mixture."""
    sampler, adaptation = preparation.sampler, preparation.adaptation
    for attempt in range(_MAX_ATTEMPTS):
        sample = draw_final_sample(job, sampler, 2**attempt, rng.spawn(1)[0])
        estimate = describe_sample(sample, preparation.start_count)
        is_abandoned = _has_excessive_variance(job, len(sample.draws.values), estimate.se)
        is_last = _is_budget_spent(job) or attempt == _MAX_ATTEMPTS - 1
        if is_last or (estimate.reliable and not is_abandoned):
            break
        is_exact = adaptation is not None and adaptation.flow_variance < _NEGLIGIBLE_VARIANCE
        mixture = sampler.mixture
        sampler = sampler if is_exact else replace(sampler, flow=sampler.flow.lengthen())
        if adaptation is not None and mixture is not None:
            job.evaluator.report_stage("adapting the proposal")
            adaptation = replace(adaptation.add_draws(mixture, sample.draws), sampler=sampler)
            adaptation = adapt_mixture(adaptation, True, rng)
            sampler = adaptation.final_sampler
    return estimate, sample


def draw_final_sample(
    job: Job, sampler: Sampler, size_factor: int, rng: np.random.Generator
) -> FinalSample:
    """Draw `job.n_draws` points or, by default, a minimum number and more until `job.target_se`."""
    evaluator, is_coarse = job.evaluator, job.target_se >= COARSE_TARGET_SE
    minimum = size_factor * (_MIN_COARSE_DRAW_COUNT if is_coarse else _MIN_DRAW_COUNT)
    required_count, count, initial_evaluations = job.n_draws or minimum, 0, evaluator.n_evaluations
    max_retained = min(MAX_RETAINED_VALUES // job.target.layout.size, _MAX_RETAINED_DRAWS)
    # The loop below ends the unbounded case, whose batches are the same for any target_se.
    batches = sampler.iter_batches(job.n_draws or 2**62, rng)
    parts: list[GlobalDraws] = []
    retained: list[Evaluations] = []
    evaluator.report_stage("final sample")
    while count < required_count:
        try:
            draws, evaluations = next(batches)
        except BudgetExhausted:
            if not count or (job.n_draws and not evaluator.timed_out):
                raise
            break
        parts.append(draws)
        if count < max_retained:
            retained.append(evaluations[: max_retained - count])
        count += len(draws.values)
        if count >= required_count and not job.n_draws:
            log_weights = GlobalDraws.concatenate(parts).log_weights
            required_count = _plan_draw_count(job, log_weights, minimum)
        draw_cost = (evaluator.n_evaluations - initial_evaluations) / count
        evaluator.report_stage("final sample", int(draw_cost * (required_count - count)))
    draws, points = GlobalDraws.concatenate(parts), Evaluations.concatenate(retained)
    return FinalSample(sampler, draws, points, draws.log_weights[~draws.has_failed][: len(points)])


def _plan_draw_count(job: Job, log_weights: Array, minimum: int) -> int:
    """Return the size at which to look at the sample again, or its own size if it is complete."""
    count, se = len(log_weights), estimate_log_mean_weight(log_weights)[1]
    if _has_excessive_variance(job, count, se):
        return count
    # A smaller effective sample cannot show the tail of the weights.
    planned_se = min(job.target_se, (2 * MIN_EFFECTIVE_SIZE) ** -0.5)
    if se > planned_se:
        return int(count * min(1.1 * (se / planned_se) ** 2, 2))
    # A longer sample shows where the tail ends and, unlike a new one, keeps the large weights.
    is_tail_unclear = not check_weights(log_weights, "")[1].passed
    return 2 * count if is_tail_unclear and count < 4 * minimum else count


def _has_excessive_variance(job: Job, count: int, se: float) -> bool:
    """Return whether another proposal is likely to reach `job.target_se` sooner than this one."""
    is_small = job.target.ndim <= MAX_GENERAL_NDIM
    limit = _MAX_SMALL_MODEL_VARIANCE if is_small else _MAX_RELATIVE_VARIANCE
    return not (se <= job.target_se or count * se**2 < limit or job.n_draws)


def describe_sample(sample: FinalSample, start_count: int) -> Estimate:
    """Return the estimate from `sample`, with its checks, posterior draws and modes."""
    sampler = sample.sampler
    evaluator, structure = sampler.model.evaluator, sampler.model.structure
    log_weights, retained = sample.draws.log_weights, sample.retained
    log_z, se = estimate_log_mean_weight(log_weights)
    space = _make_identity_space(evaluator)
    weights = normalize_log_weights(np.append(sample.retained_log_weights, -np.inf))[:-1]
    checks = (
        *check_weights(log_weights, "Raise max_evaluations, or pass posterior draws."),
        _check_failed_draws(sample.draws),
        check_boundary_mass(space, retained.points[:256], weights[:256]),
    )
    labels = sampler.assign_modes(sample.draws.values)
    shares = np.bincount(labels, normalize_log_weights(log_weights), len(sampler.modes))
    locations = evaluator.target.to_parameters(np.array([mode.point for mode in sampler.modes]))
    modes = [Mode(float(s), tuple(x)) for s, x in zip(shares, locations.tolist(), strict=True)]
    note = (
        f"Latent variables: {len(structure.latent_axes):,}; global parameters: "
        f"{len(structure.global_axes)}; gradients per Hessian: {structure.probe_count}; gradients "
        f"per correction of a draw: {sampler.flow.kick_count}."
    )
    return Estimate(
        METHOD_NAME,
        log_z,
        # Mass below 1 / (number of draws) can go unsampled.
        float(np.hypot(se, 1 / len(log_weights))),
        checks,
        make_posterior_draws(space, retained.points, weights, retained.log_likelihood),
        tuple(sorted((mode for mode in modes if mode.share > 0), key=lambda mode: -mode.share)),
        (note,),
        log_weights,
        SearchRecord(start_count, 1 - 0.05 ** (1 / start_count), 1, evaluator.parallel_efficiency),
    )


def _make_identity_space(evaluator: Evaluator) -> TransformedTarget:
    ndim = evaluator.target.ndim
    return TransformedTarget(evaluator, np.zeros(ndim), np.ones(ndim), np.full(ndim, np.inf))


def _check_failed_draws(draws: GlobalDraws) -> Check:
    """A failed draw has no weight. Estimate the lost mass from the weights of its neighbors."""
    weights, mass = normalize_log_weights(draws.log_weights), 0.0
    if draws.has_failed.any() and weights.any():
        spread = np.ptp(np.quantile(draws.values, [0.25, 0.75], axis=0), axis=0)
        values = np.clip(np.nan_to_num(draws.values / spread), -1e100, 1e100)
        tree = KDTree(values[~draws.has_failed])
        neighbors = tree.query(values[draws.has_failed], min(3, tree.n))[1]
        mass = weights[~draws.has_failed][neighbors].sum() / min(3, tree.n)
    return Check.at_most(
        "mass without a conditional mode",
        mass,
        _MAX_FAILED_MASS,
        "Newton's method failed on the latent variables at plausible values of the global "
        "parameters. Make a very vague prior on a scale less so, or pass posterior draws.",
    )


def _make_unfinished_estimate(job: Job) -> Estimate:
    check = Check(
        "evaluations before the final sample",
        job.evaluator.n_evaluations,
        job.evaluator.max_evaluations,
        False,
        "The budget ran out while the proposal was still being fitted. Raise max_evaluations.",
    )
    return Estimate(METHOD_NAME, np.nan, np.inf, (check,))
