"""The mean of independent importance weights, its standard error and its diagnostics."""

import numpy as np

from marglik.numerics.arrays import Array
from marglik.numerics.weights import compute_kish_ess, logmeanexp, normalize_log_weights
from marglik.results.records import Check

MIN_EFFECTIVE_SIZE = 200
MAX_TAIL_INDEX = 0.7


def estimate_log_mean_weight(log_weights: Array) -> tuple[float, float]:
    """Return the log of the mean weight and its standard error, by the delta method."""
    log_z = logmeanexp(log_weights)
    if log_z == -np.inf or len(log_weights) < 2:
        return log_z, np.inf
    return log_z, float(np.exp(log_weights - log_z).std(ddof=1) / np.sqrt(len(log_weights)))


def estimate_pareto_k(log_weights: Array) -> float:
    """Estimate the Pareto tail index (Vehtari et al. 2024). The variance is finite if k < 1/2."""
    from arviz_stats.base import array_stats

    weights = normalize_log_weights(log_weights)
    n_tail = int(min(len(weights) / 5, 3 * np.sqrt(len(weights))))
    tail = np.sort(weights)[-n_tail - 1 :]
    if n_tail < 5 or tail[0] == 0:
        return np.inf
    if tail[n_tail // 4 + 1] <= tail[0] * (1 + 1e-9):
        return 0.0 if tail[-1] < 2 * tail[0] else np.inf  # ties, which the fit cannot handle
    return float(array_stats.pareto_khat(weights[None], r_eff=1.0, tail="right"))


def check_weights(log_weights: Array, advice: str) -> tuple[Check, Check]:
    """Check the effective sample size and the tail of the weights."""
    weights = normalize_log_weights(log_weights)
    ess = compute_kish_ess(weights)
    ess_check = Check.at_least(
        "effective sample size", ess, MIN_EFFECTIVE_SIZE, f"A few draws carry the weight. {advice}"
    )
    advice = f"The largest weights have a heavy tail, so the error bar may be too small. {advice}"
    # The index ignores scale: it can be high for nearly constant weights. It is skipped if no
    # draw moves the estimate by more than max(se / 3, 0.001).
    influence = weights.max() / max(estimate_log_mean_weight(log_weights)[1], 0.003)
    if influence <= 1 / 3 and ess_check.passed:
        return ess_check, Check.at_most("largest weight, in error bars", influence, 1 / 3, advice)
    return ess_check, Check.at_most(
        "tail index", estimate_pareto_k(log_weights), MAX_TAIL_INDEX, advice
    )
