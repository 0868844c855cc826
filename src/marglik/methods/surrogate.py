"""The evidence from a few hundred evaluations, for a posterior that is assumed to be unimodal."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from marglik.estimators.importance import estimate_log_mean_weight
from marglik.methods.best_evaluation import find_best_evaluation
from marglik.methods.posterior import (
    check_boundary_mass,
    find_posterior_modes,
    make_posterior_draws,
)
from marglik.numerics.weights import compute_kish_ess, logmeanexp, normalize_log_weights
from marglik.proposals.mixture import Mixture
from marglik.proposals.weighted_sample import WeightedSample
from marglik.results.records import Check, Mode
from marglik.runtime.evaluator import BudgetExhausted
from marglik.runtime.job import Estimate, Job, Method
from marglik.surrogate.features import count_quadratic_terms
from marglik.surrogate.history import EvaluationHistory
from marglik.surrogate.mode_location import find_optima
from marglik.surrogate.optimization import Optimum
from marglik.surrogate.refinement import Refinement
from marglik.surrogate.stored_draws import initialize_from_draws
from marglik.surrogate.two_phase import TwoPhaseSample, evaluate_subsample, fit_control_density

MAX_NDIM = 20
MAX_ATTEMPTS = 3
# With this many evaluations left, the general method takes over from a failed surrogate.
MIN_FALLBACK_EVALUATIONS = 10_000
MIN_EFFECTIVE_SIZE = 15
MAX_INFLUENCE = 0.1
MAX_UNEXPLORED_SHARE = 0.05
MAX_SECOND_MODE_SHARE = 0.02
MAX_MASS_GROWTH = 0.1
_MAX_CONVERGED_CHANGE = 0.05
_GROWTH_ERROR_FACTOR = 3.0  # of a ridge's missing mass, one refit finds about a third
SECOND_MODE_CHECK = "share of a second mode"
ASSUMPTION_NOTE = (
    "The posterior was assumed to be unimodal (assume_unimodal=True). The error does not cover "
    "a mode that was not found."
)
DRAWS_NOTE = "The draws and their log-likelihoods follow the surrogate, so they are approximate."
_MIN_POOL_SIZE = 10_000
_REMEDY = "Raise max_evaluations, or pass start=, a gradient or posterior draws."


def run_surrogate(job: Job, fallback: Method) -> Estimate:
    """Estimate log Z with a surrogate, or with `fallback` where a surrogate is not adequate."""
    estimate = None
    if job.target.ndim <= MAX_NDIM:
        estimate = _estimate_with_surrogate(job)
    if estimate is None or not (
        estimate.reliable
        or _has_second_mode(estimate)
        or job.evaluator.remaining_evaluations < MIN_FALLBACK_EVALUATIONS
    ):
        estimate = fallback(job)
        estimate = replace(estimate, checks=(*estimate.checks, _check_modes(estimate.modes)))
    return replace(estimate, notes=(ASSUMPTION_NOTE, *estimate.notes))


def _has_second_mode(estimate: Estimate) -> bool:
    return any(check.name == SECOND_MODE_CHECK and not check.passed for check in estimate.checks)


def _estimate_with_surrogate(job: Job) -> Estimate:
    history = EvaluationHistory(job.evaluator, job.rng)
    optima: list[Optimum] = []
    notes: tuple[str, ...] = ()
    estimate = None
    with suppress(BudgetExhausted):
        if job.draws is None:
            optima = find_optima(history, job.start_points, job.rng)
            mixture = Mixture.from_masses([optima[0].frame])
        else:
            mixture, note = initialize_from_draws(history, job.draws, job.rng)
            notes = (*job.draws.notes, note)
        refinement = Refinement(history, mixture, job.rng)
        for attempt in range(MAX_ATTEMPTS):
            # A failed check is answered with a new surrogate, never with a redraw.
            if attempt:
                refinement.refit()
            size = _refine_surrogate(job, refinement)
            estimate = _draw_final_sample(job, refinement, size, optima)
            if estimate.reliable and abs(refinement.log_mass_change) > _MAX_CONVERGED_CHANGE:
                estimate = _add_growth_error(estimate, refinement)
            is_complete = estimate.reliable and (estimate.se <= job.target_se or job.n_draws)
            if is_complete or job.evaluator.remaining_evaluations < _get_min_final_size(job):
                break
            if attempt and _has_second_mode(estimate):
                break
    if estimate is None:
        advice = f"The budget ended before the surrogate was fitted. {_REMEDY}"
        counts = job.evaluator.n_evaluations, job.evaluator.max_evaluations
        check = Check("evaluations before the final sample", *counts, False, advice)
        return Estimate("surrogate", math.nan, math.inf, (check,))
    return replace(estimate, notes=(*notes, DRAWS_NOTE))


def _get_min_final_size(job: Job) -> int:
    """Return the size below which the final sample is too likely to miss a surrogate's error."""
    return job.n_draws or int(np.clip(8 / job.target_se, 30, 160))


def _refine_surrogate(job: Job, refinement: Refinement) -> int:
    """Refine while that costs less than it saves, and return the size for the final sample."""
    evaluator, d = job.evaluator, job.target.ndim
    min_size, budget = _get_min_final_size(job), evaluator.remaining_evaluations
    n_reserved = job.n_draws or max(
        min(min_size, budget // 2), budget * (1 + job.target.noisy) // 3
    )
    max_cost = min(budget - n_reserved, 100 * (d + 2))
    batch_size = max(count_quadratic_terms(d) // 2, 3 * d + 10)
    cost, required_size, n_passes = 0, float(min_size), 0
    # A small pilot sample can miss an error, so two in a row must pass, unless there are draws.
    n_required_passes = 1 if job.draws is not None or job.target_se > 0.15 else 2
    while n_passes < n_required_passes or refinement.pool.unexplored_share > job.target_se / 100:
        size = min(max(batch_size, cost // 4), max_cost - cost)
        if size < batch_size // 2:
            break
        evaluator.report_stage("fitting the surrogate", size + min_size)
        required_size = refinement.run_round(size).relative_variance / job.target_se**2
        cost += size
        n_passes = n_passes + 1 if 4 * required_size <= max(min_size, cost) else 0
        # The surrogate's mass grows for as long as the rounds discover more of a ridge.
        if abs(refinement.log_mass_change) > max(job.target_se, 0.1):
            n_passes = min(n_passes, n_required_passes - 1)
    return job.n_draws or max(min_size, math.ceil(min(1.5 * required_size, budget)))


def _draw_final_sample(
    job: Job, refinement: Refinement, size: int, optima: Sequence[Optimum]
) -> Estimate:
    """Sample with the surrogate fixed, until `target_se` is reached or the budget ends."""
    evaluator, samples = job.evaluator, []
    pool_size = int(np.clip(10 / job.target_se**2, _MIN_POOL_SIZE, 100_000))
    control_density = fit_control_density(refinement.mixture, refinement.pool)
    while True:
        size = max(min(size, evaluator.remaining_evaluations, job.n_draws or pool_size // 10), 1)
        evaluator.report_stage("final sample", size)
        pool = refinement.draw_pool(pool_size)
        samples.append(
            evaluate_subsample(refinement.surrogate, pool, size, job.rng, control_density)
        )
        sample = replace(TwoPhaseSample.concatenate(samples), pilot_count=refinement.pilot_count)
        checks = _check_sample(sample)
        if job.n_draws or sample.se <= job.target_se or not evaluator.remaining_evaluations:
            break
        if not job.target.noisy and not all(check.passed for check in checks):
            break
        excess = min((sample.se / job.target_se) ** 2 - 1, 1.0)
        size = max(math.ceil(1.2 * excess * len(sample.log_weights)), 20)
    target, posterior = refinement.history.target, pool.conservative
    mixture, is_accurate = refinement.mixture, all(check.passed for check in checks)
    modes = find_posterior_modes(target, mixture, posterior.points, posterior.weights)
    evaluations = refinement.history.evaluations
    with np.errstate(invalid="ignore"):  # at points that have no weight
        log_likelihood = posterior.log_density - target.compute_log_prior(posterior.points)
    return Estimate(
        "surrogate",
        sample.log_z,
        sample.se,
        (
            *checks,
            _check_modes(modes, _compute_separate_share(optima, mixture, posterior, is_accurate)),
            check_boundary_mass(target, posterior.points, posterior.weights),
        ),
        make_posterior_draws(target, posterior.points, posterior.weights, log_likelihood),
        modes,
        log_weights=sample.log_weights + sample.log_z - logmeanexp(sample.log_weights),
        best_evaluation=find_best_evaluation(
            target, evaluations.points, evaluations.log_likelihood
        ),
    )


def _add_growth_error(estimate: Estimate, refinement: Refinement) -> Estimate:
    """Allow for the rest of a ridge, if fitting the final sample extends the surrogate further.

    The final sample rarely reaches beyond the surrogate, so its variance cannot show that mass.
    """
    refinement.refit()
    pool = refinement.draw_pool(_MIN_POOL_SIZE).conservative
    log_mass, pool_se = estimate_log_mean_weight(pool.log_density - pool.log_proposal)
    growth = max(log_mass - estimate.log_z - 2 * pool_se, 0.0)
    check = Check.at_most(
        "growth of the surrogate's mass",
        growth,
        MAX_MASS_GROWTH,
        f"The last evaluations still found new regions of the posterior. {_REMEDY}",
    )
    error = _GROWTH_ERROR_FACTOR * growth
    return replace(estimate, se=math.hypot(estimate.se, error), checks=(*estimate.checks, check))


def _check_sample(sample: TwoPhaseSample) -> tuple[Check, ...]:
    advice = f"The surrogate does not match the likelihood. {_REMEDY}"
    weights = normalize_log_weights(sample.log_weights)
    pool_size = compute_kish_ess(normalize_log_weights(sample.pool_log_weights))
    return (
        Check.at_least(
            "effective sample size", compute_kish_ess(weights), MIN_EFFECTIVE_SIZE, advice
        ),
        Check.at_most(
            "largest effect of one evaluation", sample.influences.max(), MAX_INFLUENCE, advice
        ),
        Check.at_least("effective size of the surrogate's sample", pool_size, 200, advice),
        Check.at_most(
            "unexplored share of the mass", sample.unexplored_share, MAX_UNEXPLORED_SHARE, advice
        ),
    )


def _compute_separate_share(
    optima: Sequence[Optimum], mixture: Mixture, posterior: WeightedSample, is_accurate: bool
) -> float:
    """Return the share of the mass at further optima, by Laplace's approximation.

    An optimum that an accurate surrogate covers is left out: it may lie on the first one's ridge.
    """
    if len(optima) < 2:
        return 0.0
    log_z = logmeanexp(posterior.log_density - posterior.log_proposal)
    log_q = mixture.log_density(np.array([optimum.frame.center for optimum in optima]))
    is_covered = np.array([optimum.log_density for optimum in optima]) - log_z - log_q < 5
    shares = normalize_log_weights(np.array([optimum.log_mass for optimum in optima]))
    return float(shares[~is_covered].sum() if is_accurate else shares[1:].sum())


def _check_modes(modes: Sequence[Mode], uncovered_share: float = 0.0) -> Check:
    return Check.at_most(
        SECOND_MODE_CHECK,
        max(sum(mode.share for mode in modes[1:]), uncovered_share),
        MAX_SECOND_MODE_SHARE,
        "The posterior has more than one mode. Remove assume_unimodal and raise max_evaluations, "
        "or restrict the prior to one mode.",
    )
