"""Bridge sampling at size: python -m benchmarks.draws_large hierarchy|million"""

import resource
import sys
import time

import numpy as np
from scipy import special, stats

import marglik as ml


def hierarchy(rng, groups=998, n=4000):
    """Group means, their mean and their spread: 1,000 parameters, without centring."""
    errors = rng.uniform(0.5, 2, groups)
    y = rng.normal(1, np.hypot(errors, 1))
    # Given the spread everything is normal, which leaves an integral over the spread.
    spreads, step = np.linspace(0.3, 2, 4001, retstep=True)
    variances = errors**2 + spreads[:, None] ** 2
    precision = (1 / variances).sum(axis=1) + 1 / 25
    mean = (y / variances).sum(axis=1) / precision
    log_densities = stats.norm.logpdf(y, 0, np.sqrt(variances)).sum(axis=1)
    log_densities += (precision * mean**2 - np.log(25 * precision)) / 2
    log_densities += stats.halfcauchy.logpdf(spreads, scale=5)
    rows = rng.choice(len(spreads), n, p=special.softmax(log_densities))
    mu, tau = rng.normal(mean[rows], precision[rows] ** -0.5), spreads[rows]
    shrink = 1 / (1 + (tau[:, None] / errors) ** 2)
    z = rng.normal(shrink * tau[:, None] * (y - mu[:, None]) / errors**2, np.sqrt(shrink))
    model = ml.Model(
        lambda mu, tau, z: stats.norm.logpdf(y, mu[:, None] + tau[:, None] * z, errors).sum(axis=1),
        {"mu": stats.norm(0, 5), "tau": stats.halfcauchy(0, 5), "z": stats.norm(np.zeros(groups))},
        vectorized=True,
    )
    return model, {"mu": mu, "tau": tau, "z": z}, special.logsumexp(log_densities) + np.log(step)


def million(rng, d=100):
    """10⁶ draws of 100 normal means, which alone take 763 MB."""
    model = ml.Model(lambda x: stats.norm.logpdf(x, 1).sum(1), [stats.norm()] * d, vectorized=True)
    return model, rng.normal(0.5, 0.5**0.5, (10**6, d)), d * stats.norm.logpdf(1, 0, 2**0.5)


if __name__ == "__main__":
    model, draws, log_z = {"hierarchy": hierarchy, "million": million}[sys.argv[1]](
        np.random.default_rng(0)
    )
    start = time.process_time()
    result = ml.evidence(model, draws, rng=0, progress=False)
    print(
        f"error {result.log_z - log_z:.2g}, se {result.se:.2g}, "
        f"{time.process_time() - start:.0f} s, "
        f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB"
    )
