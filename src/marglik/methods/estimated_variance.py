"""The mean likelihood estimator's variance, for a model with no closed form."""

import math

import numpy as np

from marglik.errors import InputError, UnreliableEstimate
from marglik.methods.run import run_target
from marglik.model.target import Target
from marglik.model.wrapped_target import WrappedTarget
from marglik.numerics.arrays import Array
from marglik.numerics.weights import logmeanexp
from marglik.runtime.evaluator import Evaluator
from marglik.runtime.options import EvidenceOptions
from marglik.theory.variance import MEAN_LIKELIHOOD, EstimatedVariance

N_PRIOR_DRAWS = 20_000
SMALL_MOMENT_THRESHOLD = 0.5


class _SquaredLikelihoodTarget(WrappedTarget):
    def log_likelihood(self, points: Array) -> Array:
        return 2 * np.maximum(self.inner.log_likelihood(points), -1e300)


def estimate_mean_likelihood_variance(
    target: Target, seed: int, max_evaluations: int
) -> EstimatedVariance:
    """Estimate from runs for Z and Z(2): the sample variance of prior draws misses narrow modes."""
    if not target.has_prior:
        raise InputError(
            "The mean likelihood estimator needs draws from the prior, which this model cannot "
            "pass. Pass the prior as distributions or as a PriorTransform."
        )
    options = EvidenceOptions(max_evaluations=max_evaluations)
    z = run_target(target, options, seed)
    try:
        squared = run_target(_SquaredLikelihoodTarget(target), options, seed + 1)
    except UnreliableEstimate:
        reason = "Unknown: the run for Z(2) failed its checks; Z(2) may diverge."
        return EstimatedVariance(MEAN_LIKELIHOOD, reason, z.log_z)
    moment, se = squared.log_z - 2 * z.log_z, math.hypot(squared.se, 2 * z.se)
    if moment < SMALL_MOMENT_THRESHOLD and se > 0.02 * moment:
        direct, direct_se = _estimate_from_prior_draws(target, np.random.default_rng(seed))
        if direct_se < se and abs(direct - moment) <= 4 * math.hypot(se, direct_se):
            moment, se = direct, direct_se
    reason = "Finite, as estimated from runs for Z and Z(2) that passed their checks."
    return EstimatedVariance(MEAN_LIKELIHOOD, reason, z.log_z, max(moment, 0.0), se)


def _estimate_from_prior_draws(target: Target, rng: np.random.Generator) -> tuple[float, float]:
    """Estimate a variance that is too small to resolve as the difference of two runs."""
    log_likelihood = Evaluator(target)(target.sample_prior(N_PRIOR_DRAWS, rng)).log_likelihood
    deviations = np.expm1(log_likelihood - logmeanexp(log_likelihood))
    variance = deviations.var(ddof=1)
    influence = deviations**2 - 2 * variance * deviations
    return math.log1p(variance), influence.std() / math.sqrt(N_PRIOR_DRAWS) / (1 + variance)
