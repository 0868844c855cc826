"""The harmonic mean (Newton and Raftery 1994): reciprocal importance sampling with φ = prior.

Its sample variance always looks finite, so an error bar is given only where the true variance is
known to be.
"""

import math

import numpy as np

from marglik.errors import InputError
from marglik.estimators.importance import MIN_EFFECTIVE_SIZE, estimate_log_mean_weight
from marglik.methods.exact import sample_closed_form
from marglik.methods.importance import check_agreement
from marglik.model.target import ClosedForm
from marglik.numerics.arrays import Array
from marglik.numerics.diagnostics import (
    MIN_CHAIN_LENGTH,
    count_interleaved_chains,
    estimate_chain_ess,
)
from marglik.numerics.weights import compute_kish_ess
from marglik.results.draws import Draws
from marglik.results.records import Check
from marglik.runtime.evaluations import Evaluations
from marglik.runtime.evaluator import BATCH_SIZE
from marglik.runtime.job import Estimate, Job
from marglik.sampling.pcn import apply_pcn_step
from marglik.sampling.settings import SmcSettings
from marglik.sampling.smc import run_smc
from marglik.sampling.transformed_target import TransformedTarget

N_DRAWS = 10_000
_VARIANCE_CHECK_NAME = "harmonic mean's relative variance"


def run_harmonic_mean(job: Job) -> Estimate:
    if not job.target.has_prior:
        raise InputError(
            "harmonic_mean needs the likelihood apart from a normalised prior. Pass the prior as "
            "distributions, or use method='auto'."
        )
    form = job.target.closed_form
    relative_variance = math.nan if form is None else _compute_relative_variance(form)
    if job.draws is not None:
        draws, log_likelihood = job.draws, _evaluate_input_draws(job, job.draws)
    elif form is not None:
        draws, log_likelihood = _sample_independent_draws(job, form, relative_variance)
    else:
        draws, log_likelihood = _sample_chain_draws(job)

    weights = np.ones(len(draws)) if draws.weights is None else draws.weights
    is_used = weights > 0
    log_weights = np.log(weights[is_used] / weights[is_used].mean())
    log_z = -estimate_log_mean_weight(log_weights - log_likelihood[is_used])[0]

    variance_text = "infinite" if relative_variance == math.inf else "unknown, and usually infinite"
    advice = f"Its variance is {variance_text}, so no error bar holds. Use method='auto'."
    variance_check = Check(
        _VARIANCE_CHECK_NAME, relative_variance, math.inf, relative_variance < math.inf, advice
    )
    if form is None or not variance_check.passed:
        return Estimate("harmonic_mean", log_z, math.inf, (variance_check,), draws)

    size = (
        len(draws)
        if job.draws is None
        else _estimate_effective_size(draws, weights, log_likelihood)
    )
    se = max(math.sqrt(relative_variance / size), 4 * math.ulp(abs(log_z) + 1))
    ess_check = Check.at_least(
        "effective sample size",
        size / (1 + relative_variance),
        MIN_EFFECTIVE_SIZE,
        "The variance is finite, but too large for this many draws. Use more, or method='auto'.",
    )
    agreement_check = check_agreement(
        "gap to the closed form",
        log_z - form.log_normalizer(1.0),
        se,
        "The draws are from another posterior, or one of them had a very small likelihood.",
    )
    return Estimate("harmonic_mean", log_z, se, (variance_check, ess_check, agreement_check), draws)


def _compute_relative_variance(form: ClosedForm) -> float:
    with np.errstate(over="ignore"):
        return float(np.expm1(form.log_second_moment(-1.0, 1.0)))


def _evaluate_input_draws(job: Job, draws: Draws) -> Array:
    log_likelihood = job.evaluator(job.target.from_parameters(draws.values)).log_likelihood
    impossible = np.isneginf(log_likelihood) & (
        True if draws.weights is None else draws.weights > 0
    )
    if impossible.any():
        row = int(impossible.argmax())
        raise InputError(
            f"The model gives zero density to {impossible.sum():,} of the draws, first to draw "
            f"{row} at {job.target.layout.format_point(draws.values[row])}. Pass this "
            "model's draws."
        )
    return log_likelihood


def _sample_independent_draws(
    job: Job, form: ClosedForm, relative_variance: float
) -> tuple[Draws, Array]:
    required_count = (
        relative_variance / min(job.target_se, 0.05) ** 2 if relative_variance < math.inf else 0
    )
    n = job.n_draws or math.ceil(
        min(max(required_count, N_DRAWS), job.evaluator.remaining_evaluations)
    )
    job.evaluator.report_stage("posterior draws", n)
    draws = sample_closed_form(job.target, form, job.rng, n)
    values = draws.values
    log_likelihood = job.evaluator(job.target.from_parameters(values)).log_likelihood
    # A draw that rounds onto a bound is lost to floating point, and is not of zero likelihood.
    is_used = np.isfinite(log_likelihood)
    if not is_used.any():
        raise InputError(
            "The posterior's draws round onto a bound of the parameters. Use method='auto'."
        )
    return Draws(values[is_used], layout=draws.layout), log_likelihood[is_used]


def _sample_chain_draws(job: Job) -> tuple[Draws, Array]:
    n, space = job.n_draws or N_DRAWS, TransformedTarget.from_prior(job.evaluator, job.rng)
    last = run_smc(space, SmcSettings(BATCH_SIZE), job.rng)
    job.evaluator.report_stage("posterior draws", n)
    steps = [last.particles]
    while len(steps) * BATCH_SIZE < n:
        steps.append(
            apply_pcn_step(last.target, steps[-1], last.reference, last.step_size, job.rng)
        )
    evaluations = Evaluations.concatenate(steps)[:n]
    values = job.target.to_parameters(last.target.to_target(evaluations.points))
    return Draws(values, layout=job.target.layout), evaluations.log_likelihood


def _estimate_effective_size(draws: Draws, weights: Array, log_likelihood: Array) -> float:
    """Estimate the effective sample size of the caller's draws."""
    series = np.where(weights > 0, log_likelihood, log_likelihood.max())
    chains = series.reshape(draws.n_chains, -1)
    if draws.n_chains == 1:
        walker_count = count_interleaved_chains(draws.values)
        chains = series[: len(series) // walker_count * walker_count].reshape(-1, walker_count).T
    if chains.shape[1] < MIN_CHAIN_LENGTH:
        return 1.0
    return float(estimate_chain_ess(chains)) / len(draws) * compute_kish_ess(weights)
