"""MCMC diagnostics (Vehtari et al. 2021). Arrays are (chains, draws) or (chains, draws, d)."""

from typing import Any

import numpy as np

from marglik.numerics.arrays import Array, as_array

# Each half of a split chain needs a few draws for its autocorrelation.
MIN_CHAIN_LENGTH = 8


def estimate_chain_ess(chains: Array) -> Array:
    """The effective sample size of the mean, capped at the number of draws."""
    total = chains.shape[0] * chains.shape[1]
    with np.errstate(all="ignore"):
        size = _import_arviz_stats().ess(
            _rescale_chains(chains), chain_axis=0, draw_axis=1, method="mean"
        )
    return as_array(np.fmin(size, total))


def estimate_variance_of_mean(chains: Array) -> Array:
    """The variance of the mean of all draws, allowing for autocorrelation."""
    return as_array(chains.var(axis=(0, 1), ddof=1) / estimate_chain_ess(chains))


def compute_r_hat(chains: Array) -> Array:
    """Rank-normalised split R-hat. A single chain is compared with itself, in quarters."""
    if len(chains) == 1:
        half = chains.shape[1] // 2
        chains = np.stack([chains[0, :half], chains[0, -half:]])
    with np.errstate(all="ignore"):
        return as_array(
            _import_arviz_stats().rhat(chains, chain_axis=0, draw_axis=1, method="rank")
        )


def count_interleaved_chains(values: Array) -> int:
    """The number of chains interleaved along the rows of `values` (n, d); 1 if none are.

    emcee flattens its walkers this way. Neighbouring rows then look independent, and an
    effective sample size that stops at the first uncorrelated lag is far too large.
    """
    series = values[-(2**17) :, :8].argsort(axis=0).argsort(axis=0).astype(float)
    n = len(series)
    if n < 2 * MIN_CHAIN_LENGTH or not series.size:
        return 1
    power = np.abs(np.fft.rfft(series - series.mean(axis=0), 2 * n, axis=0)) ** 2
    covariance = np.fft.irfft(power.sum(axis=1))[: n // MIN_CHAIN_LENGTH + 1]
    correlation = covariance / covariance[0]
    lag = 2 + int(correlation[2:].argmax())
    is_significant = correlation[lag] - max(correlation[lag - 1], correlation[1], 0) > 6 / np.sqrt(
        n
    )
    return lag if is_significant else 1


def _rescale_chains(chains: Array) -> Array:
    # ArviZ treats a series whose range is below 1e-15 as constant.
    spread = np.ptp(chains, axis=(0, 1))
    return as_array((chains - chains[0, 0]) / np.where(spread > 0, spread, 1.0))


def _import_arviz_stats() -> Any:
    from arviz_stats.base import array_stats

    return array_stats
