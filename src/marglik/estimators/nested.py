"""Nested-sampling weights (Skilling 2006) and the noise that expected volumes leave in them."""

import numpy as np

from marglik.numerics.arrays import Array, as_array
from marglik.numerics.weights import normalize_log_weights


def count_live_points(log_likelihood: Array, birth_log_likelihood: Array) -> Array:
    """Return the number of live points at each death, for ascending `log_likelihood` (n,).

    A point is live from the contour at which it was drawn to its own (Higson et al. 2019).
    """
    birth_counts = np.searchsorted(np.sort(birth_log_likelihood), log_likelihood)
    return as_array(birth_counts - np.arange(len(log_likelihood)))


def compute_nested_weights(log_likelihood: Array, live_counts: Array) -> tuple[Array, float, float]:
    """Return the normalized weights (n,), log Z and its standard error."""
    log_volumes = -np.cumsum(np.log1p(1 / live_counts))
    log_weights = log_likelihood + log_volumes - np.log(live_counts)
    weights, log_z = normalize_log_weights(log_weights), np.logaddexp.reduce(log_weights)
    # The derivative of log Z with respect to each log shrinkage, whose sd is 1 / live count.
    gradient = 1 - np.cumsum(weights) - weights * live_counts
    return weights, float(log_z), float(np.linalg.norm(gradient / live_counts))


def estimate_volume_variance(log_density: Array | None, terms: Array) -> float:
    """Return the variance that unknown prior volumes add to the mean of `terms`.

    Both arguments have shape (n,), at equal-weight draws resampled from a nested run. An error in
    one shrinkage ratio rescales the weights of all later points, so it is not independent between
    draws (Higson et al. 2018). `log_density=None` means another sampler, and gives 0.
    """
    if log_density is None:
        return 0.0
    levels, indices, counts = np.unique(log_density, return_inverse=True, return_counts=True)
    log_masses = np.log(counts) - levels
    shrinkages = np.exp(log_masses - np.logaddexp.accumulate(log_masses[::-1])[::-1])
    gradient = np.cumsum(np.bincount(indices, terms - terms.mean())) / len(terms)
    return float(np.square(gradient * shrinkages).sum())
