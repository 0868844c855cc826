"""Stepping stone by Markov chains, for models with no closed form.

A pilot run fixes the temperature schedule and each level's kernel. Independent groups of chains
then anneal through it. A level's chains start from the weighted draws of the previous level, so
none needs a burn-in and each group's product of ratios is unbiased for Z (Del Moral, Doucet and
Jasra, 2006). The standard error comes from the variance between groups, which includes all
autocorrelation within and between levels.
"""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from marglik.estimators.importance import estimate_log_mean_weight
from marglik.methods.auto import explore, run_auto
from marglik.methods.importance import check_agreement, estimate_from_proposal
from marglik.methods.posterior import check_boundary_mass, make_posterior_draws
from marglik.methods.temperature_schedule import describe_schedule, make_too_few_draws_error
from marglik.numerics.arrays import Array, Indices
from marglik.numerics.weights import logsumexp, normalize_log_weights, resample_systematic
from marglik.proposals.mixture import Mixture
from marglik.results.records import Check
from marglik.runtime.evaluations import Evaluations
from marglik.runtime.evaluator import BudgetExhausted
from marglik.runtime.job import Estimate, Job
from marglik.sampling.pcn import apply_pcn_step
from marglik.sampling.settings import SmcSettings
from marglik.sampling.smc import SmcLevel, iterate_smc_levels
from marglik.sampling.transformed_target import TransformedTarget

N_GROUPS = 64
GROUP_SIZE = 16
TRIAL_STEPS = 4
MAX_ANNEALING_RUNS = 3
# Beyond this the groups' estimates are too skewed for their spread to be an error bar.
MAX_GROUP_SPREAD = 0.5


@dataclass(frozen=True, slots=True)
class _AnnealingRun:
    log_ratios: Array  # (levels, groups)
    chains: Evaluations  # posterior draws, group after group

    @property
    def log_z(self) -> Array:
        """Each group's estimate."""
        return np.asarray(self.log_ratios.sum(axis=0))


def estimate_by_mcmc(job: Job) -> Estimate:
    reference_estimate, fitted = _compute_reference_estimate(job)
    pilot = _run_pilot(job, fitted)
    run = (
        _anneal_with_fixed_draws(job, pilot, job.n_draws)
        if job.n_draws
        else _anneal_to_target_se(job, pilot)
    )

    target, (log_z, se) = pilot[-1].target, estimate_log_mean_weight(run.log_z)
    se = max(se, 4 * len(pilot) * float(np.spacing(abs(log_z) + 1)))
    weights = np.repeat(normalize_log_weights(run.log_z), len(run.chains) // N_GROUPS)
    gap, error = np.inf, 1.0
    if reference_estimate.reliable:
        gap, error = log_z - reference_estimate.log_z, float(np.hypot(se, reference_estimate.se))
    checks = (
        Check.at_least(
            "last power",
            pilot[-1].inverse_temperature,
            1,
            "The temperature schedule is too long. Use method='auto'.",
        ),
        Check.at_most(
            "spread of log Z between groups of chains",
            run.log_z.std() if np.isfinite(run.log_z).all() else np.inf,
            MAX_GROUP_SPREAD,
            "The chains are too short to mix. Raise n_draws or max_evaluations.",
        ),
        check_boundary_mass(target, run.chains.points, weights),
        check_agreement(
            "gap to an estimate by importance sampling",
            gap,
            error,
            "Use method='auto'. If that is also unreliable, raise max_evaluations.",
        ),
    )
    notes = [describe_schedule(np.array([0.0, *(level.inverse_temperature for level in pilot)]))]
    # Mass that no group reaches, such as a funnel's neck, does not affect their variance.
    if 2 * error < abs(gap) < np.inf:
        notes.append(f"The chains gave an error of {se:.2g}; it was widened to the gap checked.")
        se = abs(gap)
    draws = make_posterior_draws(target, run.chains.points, weights, run.chains.log_likelihood)
    return Estimate("stepping_stone", log_z, se, checks, draws, notes=tuple(notes))


def _compute_reference_estimate(job: Job) -> tuple[Estimate, Mixture | None]:
    """Return an importance sampling estimate, and the mixture that it fitted."""
    evaluator, budget, fitted = job.evaluator, job.evaluator.max_evaluations, None
    evaluator.max_evaluations = evaluator.n_evaluations + evaluator.remaining_evaluations // 4
    job = replace(job, n_draws=None, target_se=min(job.target_se, 0.01))
    try:
        with suppress(BudgetExhausted):
            state = explore(job, reparameterize=False)
            estimate, fitted = estimate_from_proposal(job, state)[0], state.adaptation.mixture
            if estimate.reliable:
                return estimate, fitted
        return run_auto(job), fitted
    finally:
        evaluator.max_evaluations = budget


def _run_pilot(job: Job, fitted: Mixture | None) -> list[SmcLevel]:
    """Return the temperature levels, each with a fixed MCMC kernel."""
    n = int(np.clip(job.evaluator.remaining_evaluations // 200, 128, 1024))
    effort = int(
        np.clip(job.evaluator.remaining_evaluations // (20 * n * (job.target.ndim + 4)), 1, 6)
    )
    levels = list(
        iterate_smc_levels(
            TransformedTarget.from_prior(job.evaluator, job.rng),
            SmcSettings(n, step_factor=effort),
            job.rng,
        )
    )

    def widen_reference(index: int) -> Mixture:
        # A level's largest weights lie in its tail toward the next level, where its fit is poor.
        neighbors = range(max(index - 1, 0), min(index + 3, len(levels)))
        mixture_weights = [
            (2 if k == index else 1) * levels[k].reference.weights for k in neighbors
        ]
        components = [component for k in neighbors for component in levels[k].reference.components]
        if fitted is not None and levels[index].inverse_temperature > 0.1:
            mixture_weights.append(
                len(neighbors) * levels[index].inverse_temperature * fitted.weights
            )
            components += fitted.components
        return Mixture.from_masses(components, np.concatenate(mixture_weights))

    return [replace(level, reference=widen_reference(index)) for index, level in enumerate(levels)]


def _choose_group_size(n_draws: float, level_count: int) -> int:
    return int(np.clip(n_draws // (level_count * N_GROUPS * TRIAL_STEPS), 1, GROUP_SIZE))


def _anneal_with_fixed_draws(job: Job, pilot: list[SmcLevel], n_draws: int) -> _AnnealingRun:
    if n_draws < N_GROUPS * len(pilot):
        raise make_too_few_draws_error(n_draws, N_GROUPS * len(pilot))
    size = _choose_group_size(n_draws, len(pilot))
    steps_per_level, extra = divmod(n_draws // (size * N_GROUPS), len(pilot))
    return _run_annealing(job, pilot, size, steps_per_level + (np.arange(len(pilot)) < extra))


def _anneal_to_target_se(job: Job, pilot: list[SmcLevel]) -> _AnnealingRun:
    """Measure each level's variance in a short run, and size the next run from it."""
    size = _choose_group_size(job.evaluator.remaining_evaluations / 8, len(pilot))
    chain_count = size * N_GROUPS
    trial = np.clip(
        job.evaluator.remaining_evaluations // (4 * chain_count * len(pilot)), 1, TRIAL_STEPS
    )
    steps = np.full(len(pilot), trial)
    run = _run_annealing(job, pilot, size, steps)
    with suppress(BudgetExhausted):
        for _ in range(MAX_ANNEALING_RUNS):
            spread = run.log_z.std() if np.isfinite(run.log_z).all() else np.inf
            error_ratio = spread / min(job.target_se * np.sqrt(N_GROUPS), 0.7 * MAX_GROUP_SPREAD)
            max_step_count = job.evaluator.remaining_evaluations // chain_count - len(pilot)
            if error_ratio <= 1 or max_step_count < 1.5 * steps.sum():
                break
            costs = np.sqrt(np.maximum(run.log_ratios, -1e9).var(axis=1) * steps) + 1e-9
            total = min(1.5 * error_ratio**2 * steps.sum(), max_step_count)
            steps = np.ceil(total * (0.8 * costs / costs.sum() + 0.2 / len(costs))).astype(int)
            run = _run_annealing(job, pilot, size, steps)
    return run


def _run_annealing(
    job: Job, pilot: list[SmcLevel], group_size: int, steps: Indices
) -> _AnnealingRun:
    rng, target, chain_count = job.rng, pilot[-1].target, group_size * N_GROUPS
    job.evaluator.report_stage("stepping stones", int(chain_count * steps.sum()))
    log_ratios = np.empty((len(pilot), N_GROUPS))
    chains = target.evaluate_prior_draws(target.sample_prior(chain_count, rng))
    for index, level in enumerate(pilot):
        previous = pilot[index - 1] if index else None
        temperature_step = level.inverse_temperature - (
            previous.inverse_temperature if previous else 0.0
        )
        kept, log_sums = chains, np.full(chain_count, -np.inf)
        for step in range(steps[index]):
            if previous:
                chains = apply_pcn_step(
                    target,
                    chains,
                    previous.reference,
                    previous.step_size,
                    rng,
                    previous.inverse_temperature,
                )
            elif step:
                chains = target.evaluate_prior_draws(target.sample_prior(chain_count, rng))
            log_weights = temperature_step * chains.log_likelihood
            log_sums = np.logaddexp(log_sums, log_weights)
            # Each chain keeps one of its draws, chosen in proportion to the weights.
            is_selected = log_weights > log_sums - rng.exponential(size=chain_count)
            kept = Evaluations.concatenate([kept, chains])[
                np.arange(chain_count) + chain_count * is_selected
            ]
        groups = log_sums.reshape(N_GROUPS, group_size)
        log_ratios[index] = logsumexp(groups, axis=1) - np.log(group_size * steps[index])
        chains = kept[
            np.concatenate(
                [g * group_size + _resample_indices(row, rng) for g, row in enumerate(groups)]
            )
        ]
    return _AnnealingRun(log_ratios, chains)


def _resample_indices(log_weights: Array, rng: np.random.Generator) -> Indices:
    if log_weights.max() == -np.inf:  # the group's estimate is zero regardless of later levels
        return np.arange(len(log_weights))
    return resample_systematic(normalize_log_weights(log_weights), len(log_weights), rng)
