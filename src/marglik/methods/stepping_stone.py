"""Stepping stone: Z is the product of the ratios Z(β + δ)/Z(β) over a schedule from 0 to 1.

Each ratio is the mean of L^δ under prior × L^β, and has the relative variance
Z(β + 2δ)·Z(β)/Z(β + δ)² − 1. The schedule keeps that constant. The method is from Xie, Lewis,
Fan, Kuo and Chen (2011), Systematic Biology 60, 150-160.
"""

import math

import numpy as np

from marglik.errors import InputError
from marglik.estimators.importance import MIN_EFFECTIVE_SIZE, estimate_log_mean_weight
from marglik.methods.exact import sample_closed_form
from marglik.methods.temperature_schedule import (
    compute_exact_schedule,
    describe_schedule,
    make_too_few_draws_error,
)
from marglik.model.target import ClosedForm
from marglik.numerics.arrays import Array, Indices
from marglik.numerics.weights import compute_kish_ess, normalize_log_weights
from marglik.results.records import Check
from marglik.runtime.evaluator import BudgetExhausted
from marglik.runtime.job import Estimate, Job

MIN_LEVEL_DRAWS = 1000
_CHUNK_VALUES = 2**17


def run_stepping_stone(job: Job) -> Estimate:
    if job.target.closed_form is not None:
        return _estimate_by_independent_draws(job, job.target.closed_form)
    # Imported here so that a closed form does not load the samplers.
    from marglik.methods.stepping_stone_mcmc import estimate_by_mcmc

    return estimate_by_mcmc(job)


def _estimate_by_independent_draws(job: Job, form: ClosedForm) -> Estimate:
    powers = compute_exact_schedule(form)
    levels = list(zip(powers, np.diff(powers), strict=False))
    sizes = _allocate_draws(
        job, np.sqrt(np.expm1([form.log_second_moment(*level) for level in levels]))
    )
    job.evaluator.report_stage("stepping stones", int(sizes.sum()))
    log_z = variance = 0.0
    min_effective_size = math.inf
    for (power, step), size in zip(levels, sizes, strict=True):
        log_likelihood = _sample_log_likelihoods(job, form, power, size)
        # Under a very vague prior some draws round onto a bound. The likelihood counts as zero
        # there, so only the first level keeps them; their posterior mass is restored below.
        log_weights = step * (log_likelihood[log_likelihood > -np.inf] if power else log_likelihood)
        if not np.isfinite(log_weights).any():
            raise InputError("The prior's draws round onto a bound. Use method='auto'.")
        log_ratio, se = estimate_log_mean_weight(log_weights)
        log_z, variance = log_z + log_ratio, variance + se**2
        min_effective_size = min(
            min_effective_size, compute_kish_ess(normalize_log_weights(log_weights))
        )

    draws = sample_closed_form(job.target, form, job.rng)
    points = job.target.from_parameters(draws.values)
    is_representable = np.asarray(np.isfinite(points).all(axis=1))
    is_representable[is_representable] = np.isfinite(job.target.log_prior(points[is_representable]))
    log_fraction, fraction_se = estimate_log_mean_weight(np.where(is_representable, 0.0, -np.inf))
    size_check = Check.at_least(
        "least effective sample size of a rung",
        min_effective_size,
        MIN_EFFECTIVE_SIZE / 2,
        "A few draws have most of a level's weight. Raise n_draws or max_evaluations.",
    )
    se = max(math.sqrt(variance + fraction_se**2), 4 * len(powers) * math.ulp(abs(log_z) + 1))
    notes = (describe_schedule(powers),)
    return Estimate("stepping_stone", log_z - log_fraction, se, (size_check,), draws, notes=notes)


def _allocate_draws(job: Job, sds: Array) -> Indices:
    """Return each level's draw count: a minimum, plus a number proportional to its sd."""
    required_count = max(1.15 * (sds.sum() / job.target_se) ** 2, MIN_LEVEL_DRAWS * len(sds))
    total = job.n_draws or int(min(required_count, job.evaluator.remaining_evaluations))
    if total < 2 * len(sds):
        raise make_too_few_draws_error(total, 2 * len(sds)) if job.n_draws else BudgetExhausted
    floor = min(MIN_LEVEL_DRAWS, total // len(sds))
    fractions = (sds + 1e-300) / (sds + 1e-300).sum()
    sizes: Indices = floor + ((total - floor * len(sds)) * fractions).astype(int)
    sizes[0] += total - sizes.sum()
    return sizes


def _sample_log_likelihoods(job: Job, form: ClosedForm, power: float, n: int) -> Array:
    chunk = max(1, _CHUNK_VALUES // job.target.layout.size)
    draws = (form.sample_parameters(min(chunk, n - i), job.rng, power) for i in range(0, n, chunk))
    batches = (job.evaluator(job.target.from_parameters(batch)) for batch in draws)
    return np.concatenate([batch.log_likelihood for batch in batches])
