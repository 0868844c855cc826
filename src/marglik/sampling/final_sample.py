"""Estimate log Z from fresh draws of a frozen proposal. The weights are independent."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from marglik.estimators.importance import estimate_log_mean_weight
from marglik.numerics.arrays import Array
from marglik.numerics.weights import normalize_log_weights
from marglik.runtime.evaluations import Evaluations
from marglik.runtime.evaluator import BATCH_SIZE, BudgetExhausted
from marglik.runtime.job import Job

# Beyond this count the posterior draws are thinned. Every weight still enters the estimate.
MAX_RETAINED_DRAWS = 30_000
BatchSampler = Callable[[int, np.random.Generator], tuple[Evaluations, Array]]
# Draws, their log weights, and their priorities for retention.
RetainedBatches = list[tuple[Evaluations, Array, Array]]


@dataclass(frozen=True, slots=True)
class FinalSample:
    """Every log weight, and the draws that were kept, with weights that allow for the thinning."""

    log_weights: Array
    retained: Evaluations
    retained_log_weights: Array
    log_threshold: float

    @property
    def weights(self) -> Array:
        return normalize_log_weights(np.maximum(self.retained_log_weights, self.log_threshold))


def draw_final_sample(
    draw_batch: BatchSampler,
    job: Job,
    planned_count: float,
    max_variance: float = np.inf,
) -> FinalSample:
    """Draw `job.n_draws` points or, by default, `planned_count` and more until `job.target_se`.

    Stopping as soon as the error looked small would favour samples that had missed their tail.
    Sampling stops once the weights' relative variance exceeds `max_variance`.
    """
    evaluator, is_fixed = job.evaluator, job.n_draws is not None
    required_count = job.n_draws or planned_count
    # Generators of their own keep the draws the same for any target, so that a checkpoint replays.
    draw_rng, thinning_rng = job.rng.spawn(2)
    batch_size = BATCH_SIZE if required_count > BATCH_SIZE or is_fixed else BATCH_SIZE // 2
    batches: list[Array] = []
    retained: RetainedBatches = []
    count, retained_count, threshold = 0, 0, -np.inf
    while count < required_count:
        evaluator.report_stage(
            "final sample", int(min(required_count - count, evaluator.remaining_evaluations))
        )
        size = min(
            batch_size, int(required_count - count) if is_fixed else evaluator.remaining_evaluations
        )
        try:
            draws, log_weights = draw_batch(max(size, 1), draw_rng)
        except BudgetExhausted:
            if not count or (is_fixed and not evaluator.timed_out):
                raise
            break
        batches.append(log_weights)
        # A draw is retained while its weight over a uniform number exceeds the threshold.
        retained.append(
            (draws, log_weights, log_weights + thinning_rng.exponential(size=len(draws)))
        )
        count, retained_count = count + len(draws), retained_count + len(draws)
        if retained_count > 2 * MAX_RETAINED_DRAWS:
            retained, threshold = _thin_batches(retained, threshold)
            retained_count = len(retained[0][0])
        # One large weight inflates the variance of a small part of the planned sample.
        is_check_due = len(batches).bit_count() == 1 and count >= max(
            4096, min(planned_count / 4, 32_768)
        )
        if not is_fixed and (count >= required_count or is_check_due):
            se = estimate_log_mean_weight(np.concatenate(batches))[1]
            if count * se**2 > max_variance or count >= 4 * evaluator.max_evaluations:
                break
            if count >= required_count and se > job.target_se:
                required_count = count * min(1.1 * (se / job.target_se) ** 2, 2)
    return _concatenate_batches(batches, retained, threshold)


def _concatenate_batches(
    batches: list[Array], retained: RetainedBatches, threshold: float
) -> FinalSample:
    [(draws, log_weights, _)], threshold = _thin_batches(retained, threshold)
    return FinalSample(np.concatenate(batches), draws, log_weights, threshold)


def _thin_batches(retained: RetainedBatches, threshold: float) -> tuple[RetainedBatches, float]:
    draws = Evaluations.concatenate([part[0] for part in retained])
    log_weights, priorities = (np.concatenate([part[i] for part in retained]) for i in (1, 2))
    if len(draws) > MAX_RETAINED_DRAWS:
        threshold = max(
            threshold, float(np.partition(priorities, -MAX_RETAINED_DRAWS)[-MAX_RETAINED_DRAWS])
        )
    rows = priorities >= threshold
    if len(draws) > MAX_RETAINED_DRAWS:
        rows &= priorities > -np.inf
    return [(draws[rows], log_weights[rows], priorities[rows])], threshold
