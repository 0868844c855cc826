"""Posteriors with one smooth mode."""

import numpy as np
from scipy import special, stats

from benchmarks.problems.problem import Problem, log_normal, normal_prior, sample_rotation
from marglik.numerics.arrays import Array


def make_beta_bernoulli(d: int, rng: np.random.Generator) -> Problem:
    """Independent coins with beta priors."""
    a, b = rng.uniform(0.5, 4, (2, d))
    trials = rng.integers(5, 200, d)
    ones = rng.binomial(trials, rng.beta(a, b))
    zeros = trials - ones
    return Problem(
        lambda p: (special.xlogy(ones, p) + special.xlog1py(zeros, -p)).sum(axis=1),
        [stats.beta(*pair) for pair in zip(a, b, strict=True)],
        lambda u: special.betaincinv(a, b, u),
        float(np.sum(special.betaln(a + ones, b + zeros) - special.betaln(a, b))),
        lambda n, rng: rng.beta(a + ones, b + zeros, (n, d)),
    )


def make_regression(d: int, rng: np.random.Generator) -> Problem:
    """d - 1 correlated slopes with normal priors, and a noise variance with its own prior."""
    n, k, sd = 100, d - 1, 3.0
    x = rng.standard_normal((n, k)) + 0.7 * rng.standard_normal((n, 1))
    y = x @ rng.normal(0, 1.5, k) + rng.uniform(0.7, 1.5) * rng.standard_normal(n)
    gram, cross, squares = x.T @ x, x.T @ y, y @ y
    noise = stats.invgamma(3, scale=2)

    def log_likelihood(theta: Array) -> Array:
        slopes, variance = theta[:, :k], theta[:, k]
        residual = squares - 2 * slopes @ cross + np.sum(slopes @ gram * slopes, axis=1)
        return -0.5 * (n * np.log(2 * np.pi * variance) + residual / variance)

    # Given the variance y is normal, which leaves a smooth integral over the log variance.
    logs, step = np.linspace(-4, 4, 8001, retstep=True)
    spectrum, axes = np.linalg.eigh(sd**2 * x @ x.T)
    log_density = log_normal(y @ axes, np.sqrt(spectrum + np.exp(logs)[:, None]))
    log_density += noise.logpdf(np.exp(logs)) + logs

    def sample(size: int, rng: np.random.Generator) -> Array:
        drawn = rng.choice(logs, size, p=special.softmax(log_density))
        variance = np.exp(drawn + step * rng.uniform(-0.5, 0.5, size))[:, None]
        values, vectors = np.linalg.eigh(gram)
        precision = values / variance + sd**-2
        centred = rng.standard_normal((size, k)) / np.sqrt(precision)
        return np.hstack([(cross @ vectors / variance / precision + centred) @ vectors.T, variance])

    def transform(u: Array) -> Array:
        return np.hstack([sd * special.ndtri(u[:, :k]), 2 / special.gammainccinv(3, u[:, k:])])

    log_z = float(special.logsumexp(log_density) + np.log(step))
    return Problem(log_likelihood, [stats.norm(0, sd)] * k + [noise], transform, log_z, sample)


def make_rates(d: int, rng: np.random.Generator) -> Problem:
    """Poisson rates with exponential priors and few counts, so each posterior is skewed."""
    exposure = rng.uniform(1, 5, d)
    counts = rng.poisson(exposure * rng.exponential(1, d))

    def log_likelihood(rate: Array) -> Array:
        mean = rate * exposure
        return (special.xlogy(counts, mean) - mean - special.gammaln(counts + 1)).sum(axis=1)

    return Problem(
        log_likelihood,
        [stats.expon()] * d,
        lambda u: -np.log1p(-u),
        float(stats.nbinom.logpmf(counts, 1, 1 / (1 + exposure)).sum()),
        lambda n, rng: rng.gamma(1 + counts, 1 / (1 + exposure), (n, d)),
    )


def make_normal(d: int, rng: np.random.Generator) -> Problem:
    """A rotated normal whose scales spread 100:1."""
    scales, rotation, centre, sd = (
        np.geomspace(0.01, 1, d),
        sample_rotation(d, rng),
        rng.normal(0, 1, d),
        3.0,
    )
    variance = 1 / (scales**-2 + sd**-2)
    mean = variance * (centre @ rotation) / scales**2
    return Problem(
        lambda x: log_normal((x - centre) @ rotation, scales),
        *normal_prior(sd, d),
        float(log_normal(centre @ rotation, np.hypot(scales, sd))),
        lambda n, rng: rng.normal(mean, np.sqrt(variance), (n, d)) @ rotation.T,
    )
