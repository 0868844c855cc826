"""Non-centered processes, whose Hessians are dense, with exact marginals."""

from functools import lru_cache

import numpy as np
from scipy import signal, stats

import marglik as ml
from benchmarks.problems.hierarchical import (
    HierarchicalProblem,
    compute_global_log_prior,
    compute_joint_normal_log_density,
    compute_normal_log_density,
)


def build_gaussian_process(point_count, span, period, seed=0):
    """A non-centered Gaussian process, with a squared exponential kernel, and normal noise.

    The globals are the logs of the amplitude, the noise sd and the length scale.
    """
    rng = np.random.default_rng(seed)
    x = np.sort(rng.uniform(0, span, point_count))
    y = rng.normal(np.sin(2 * np.pi * x / period), 0.3)

    @lru_cache(maxsize=1024)
    def factorize_kernel(log_length):
        kernel = np.exp(-0.5 * (x[:, None] - x) ** 2 * np.exp(-2 * np.clip(log_length, -8, 8)))
        return np.linalg.cholesky(kernel + 1e-4 * np.eye(point_count))

    def compute_log_prior(values):
        scales = np.exp(np.clip(values[:2], -30, 30))
        terms = compute_normal_log_density(np.append(scales, values[2]), 0, 1)
        return np.log(4) + values[:2].sum() + terms.sum()

    def compute_log_density(values):
        (amplitude, sd), z = np.exp(np.clip(values[:2], -30, 30)), values[3:]
        terms = compute_normal_log_density(y, amplitude * factorize_kernel(values[2]) @ z, sd)
        return compute_log_prior(values) + (terms + compute_normal_log_density(z, 0, 1)).sum()

    def compute_gradient(values):
        (amplitude, sd), z = np.exp(np.clip(values[:2], -30, 30)), values[3:]
        lower, below, above = (factorize_kernel(values[2] + step) for step in (0, -1e-4, 1e-4))
        signal = amplitude * (lower @ z)
        pulls = (y - signal) / sd**2
        by_amplitude = pulls @ signal + 1 - amplitude**2
        by_sd = pulls @ (y - signal) - point_count + 1 - sd**2
        by_length = amplitude * pulls @ (above @ z - below @ z) / 2e-4 - values[2]
        return np.append([by_amplitude, by_sd, by_length], amplitude * (pulls @ lower) - z)

    def compute_log_marginal(values):
        amplitude, sd = np.exp(np.clip(values[:2], -6, 6))
        lower = amplitude * factorize_kernel(values[2])
        covariance = lower @ lower.T + sd**2 * np.eye(point_count)
        return compute_log_prior(values) + compute_joint_normal_log_density(y, covariance)

    model = ml.Model.from_log_density(
        compute_log_density, point_count + 3, normalized=True, gradient=compute_gradient
    )
    return HierarchicalProblem(
        model, lambda rows: np.array(list(map(compute_log_marginal, rows))), np.array([0, -1, 0.0])
    )


def build_autoregression(step_count, seed=0):
    """A non-centered AR(1) process with a uniform prior on its coefficient, and normal noise."""
    rng = np.random.default_rng(seed)
    y = rng.normal(signal.lfilter([0.4], [1, -0.9], rng.normal(size=step_count)), 0.5)

    def compute_log_likelihood(rho, tau, sigma, z):
        return compute_normal_log_density(y, signal.lfilter([tau], [1, -rho], z), sigma).sum()

    def compute_gradient(rho, tau, sigma, z):
        states = signal.lfilter([1], [1, -rho], z)
        residuals = y - tau * states
        adjoints = signal.lfilter([1], [1, -rho], residuals[::-1] / sigma**2)[::-1]
        return {
            "rho": tau * adjoints[1:] @ states[:-1],
            "tau": adjoints @ z,
            "sigma": (residuals @ residuals / sigma**2 - step_count) / sigma,
            "z": tau * adjoints,
        }

    def compute_log_marginal(values):
        rho, scales = np.tanh(values[:, 0]), np.exp(values[:, 1:])
        total = compute_global_log_prior(values[:, :0], scales) + values[:, 1:].sum(axis=1)
        mean = variance = 0.0
        for observation in y:
            mean, variance = rho * mean, rho**2 * variance + scales[:, 0] ** 2
            predictive = variance + scales[:, 1] ** 2
            total += compute_normal_log_density(observation, mean, np.sqrt(predictive))
            gain = variance / predictive
            mean, variance = mean + gain * (observation - mean), variance * (1 - gain)
        return total + np.log((1 - rho**2) / 2)

    prior = {"rho": stats.uniform(-1, 2), "tau": stats.halfnorm(), "sigma": stats.halfnorm()}
    prior["z"] = stats.norm(np.zeros(step_count))
    model = ml.Model(compute_log_likelihood, prior, gradient=compute_gradient)
    return HierarchicalProblem(model, compute_log_marginal, np.array([1.0, -1, -1]))


def build_ridge_regression(predictor_count, row_count=100, seed=0):
    """Correlated predictors, whose coefficients are `tau * z`, and normal noise."""
    rng = np.random.default_rng(seed)
    design = rng.normal(size=(row_count, predictor_count)) + 0.5 * rng.normal(size=(row_count, 1))
    y = rng.normal(design @ rng.normal(0, 0.3, predictor_count))
    eigenvalues, eigenvectors = np.linalg.eigh(design @ design.T)

    def compute_log_likelihood(tau, sigma, z):
        means = tau[:, None] * z @ design.T
        return compute_normal_log_density(y, means, sigma[:, None]).sum(axis=1)

    def compute_gradient(tau, sigma, z):
        residuals = y - tau[:, None] * z @ design.T
        pulls = residuals @ design / sigma[:, None] ** 2
        by_sigma = (np.vecdot(residuals, residuals) / sigma**2 - row_count) / sigma
        return {"tau": np.vecdot(pulls, z), "sigma": by_sigma, "z": tau[:, None] * pulls}

    def compute_log_marginal(values):
        scales = np.exp(values)
        sds = np.sqrt(scales[:, :1] ** 2 * eigenvalues.clip(0) + scales[:, 1:] ** 2)
        terms = compute_normal_log_density(y @ eigenvectors, 0, sds).sum(axis=1)
        return terms + compute_global_log_prior(values[:, :0], scales) + values.sum(axis=1)

    prior = {"tau": stats.halfnorm(), "sigma": stats.halfnorm()}
    prior["z"] = stats.norm(np.zeros(predictor_count))
    model = ml.Model(compute_log_likelihood, prior, gradient=compute_gradient, vectorized=True)
    return HierarchicalProblem(model, compute_log_marginal, np.array([-1.0, 0]))
