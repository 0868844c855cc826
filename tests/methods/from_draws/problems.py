"""Small problems with exact answers and exact draws."""

import numpy as np
from scipy import signal, stats

import marglik as ml

LOG_Z_PER_DIMENSION = stats.norm.logpdf(1, 0, np.sqrt(2))


def make_normal_model(d):
    """Each of d means is N(0, 1), with one observation 1 ~ N(mean, 1)."""
    return ml.Model(compute_log_likelihood, [stats.norm()] * d, vectorized=True)


def compute_log_likelihood(x):
    return -0.5 * ((x - 1) ** 2 + np.log(2 * np.pi)).sum(axis=-1)


def compute_log_density(x):
    return compute_log_likelihood(x) + stats.norm.logpdf(x).sum(axis=-1)


def sample_posterior(shape, seed=0):
    return np.random.default_rng(seed).normal(0.5, np.sqrt(0.5), shape)


def sample_ar1_chains(shape, correlation, rng):
    """Standard normal chains (chains, draws, d), each a stationary autoregression."""
    noise = rng.standard_normal(shape)
    noise[:, 1:] *= np.sqrt(1 - correlation**2)
    return signal.lfilter([1], [1, -correlation], noise, axis=1)


def assert_matches(result, log_z, max_se=0.02):
    assert result.reliable
    assert result.se <= max_se
    assert abs(result.log_z - log_z) <= 4 * result.se + 1e-6
