"""Bridge the caller's posterior draws to the proposal of `hierarchical.py`.

A posterior draw gets its weight from a reversed trajectory of the flow, so the bridge is between
two distributions of trajectories. The proposal is fitted to the model and not to the draws, which
therefore need no folds, and need not outnumber the parameters.
"""

from dataclasses import replace

import numpy as np

from marglik.estimators.bridge import solve_bridge
from marglik.estimators.discrepancy import measure_discrepancy
from marglik.latent.preparation import UnsuitableModel, is_candidate
from marglik.methods.from_draws.bridge import check_draws_match_model, check_overlap
from marglik.methods.from_draws.evaluated_chains import EvaluatedChains, evaluate_chains
from marglik.methods.from_draws.missed_modes import estimate_unvisited_tail_mass
from marglik.methods.from_draws.nested_run import get_annotations
from marglik.methods.hierarchical import FinalSample, fork_generator, integrate_latent_model
from marglik.numerics.arrays import Array
from marglik.results.draws import Draws
from marglik.runtime.evaluator import BudgetExhausted
from marglik.runtime.job import Estimate, Job, Method

# Below this dimension, proposals that are fitted to the draws are as good and cost less.
MIN_NDIM = 30
# More draws would cost as many evaluations as proposal draws, which are independent.
_MAX_BRIDGED_DRAWS = 1000
_START_POINT_COUNT = 4
_MIN_BUDGET = 100_000


def run_hierarchical_bridge(job: Job, fallback: Method) -> Estimate:
    """Use the model's latent structure if it has any, and otherwise run `fallback`."""
    draws, target = job.draws, job.target
    if draws is None or target.ndim < MIN_NDIM or job.exchangeable or not is_candidate(target):
        return fallback(job)
    # The general bridge also audits a nested run, and needs only a few evaluations for each draw.
    if get_annotations(draws)[0] is not None or job.evaluator.max_evaluations < _MIN_BUDGET:
        return fallback(job)
    rng = fork_generator(job.rng)
    try:
        search_job = replace(job, start_points=_select_start_points(job, draws))
        estimate, sample = integrate_latent_model(search_job, rng)
    except UnsuitableModel:
        return fallback(job)
    if not estimate.reliable:
        return fallback(job)
    try:
        return _bridge_chains(evaluate_chains(job, draws), sample, estimate, rng)
    except BudgetExhausted:
        return _add_model_only_note(estimate, "No budget was left for the draws")


def _add_model_only_note(estimate: Estimate, reason: str) -> Estimate:
    note = f"{reason}, so this result and its draws come from the model alone."
    return replace(estimate, notes=(*estimate.notes, note))


def _select_start_points(job: Job, draws: Draws) -> Array:
    values = draws.values[:: len(draws) // _START_POINT_COUNT + 1]
    points = job.target.from_parameters(values)
    points = points[np.isfinite(points).all(axis=1)]
    return points if job.start_points is None else np.vstack([points, job.start_points])


def _bridge_chains(
    chains: EvaluatedChains, sample: FinalSample, estimate: Estimate, rng: np.random.Generator
) -> Estimate:
    """Combine `chains` with `sample`, whose own result is `estimate`."""
    sampler = sample.sampler
    if not chains.mixing_check.passed:
        return _add_model_only_note(estimate, "The chains have not mixed")
    evaluator, indices = sampler.model.evaluator, np.arange(len(chains.evaluated.points))
    rows = indices.reshape(chains.shape)[:, :: -(-len(indices) // _MAX_BRIDGED_DRAWS)]
    evaluator.report_stage("bridging")
    posterior = evaluator(chains.space.to_target(chains.evaluated.points[rows.ravel()]))
    log_ratios = sampler.compute_log_ratios(posterior, rng).reshape(rows.shape)
    result = solve_bridge(log_ratios, sample.draws.log_weights)

    # The bridge's terms weight both samples to one density, if the draws are the model's.
    features, proposal_features = (
        np.column_stack([x.points, x.log_density]) for x in (posterior, sample.retained)
    )
    terms = result.proposal_terms[~sample.draws.has_failed][: len(proposal_features)]
    terms, proposal_features = terms[terms > 0], proposal_features[terms > 0]
    terms /= terms.mean()
    discrepancy = measure_discrepancy(features, result.posterior_terms, proposal_features, terms)
    checks = (
        chains.mixing_check,
        check_overlap(result, chains),
        check_draws_match_model(discrepancy, chains),
    )
    is_consistent = all(check.passed for check in checks)
    tail_mass = estimate_unvisited_tail_mass(
        features.reshape(*rows.shape, -1), proposal_features, terms
    )
    if tail_mass > estimate.se if is_consistent else len(estimate.modes) > 1:
        return _add_model_only_note(estimate, "The chains missed part of the posterior")
    # Mass below 1 / (number of draws) can go unsampled.
    errors = result.se * discrepancy.inflation_factor, tail_mass, 1 / (rows.size + len(terms))
    return replace(
        estimate,
        method="bridge",
        log_z=result.log_z,
        se=float(np.linalg.norm(errors)) if is_consistent else np.inf,
        checks=(*checks, *estimate.checks),
        draws=chains.draws,
        notes=(*chains.notes, *estimate.notes),
        log_weights=None,
    )
