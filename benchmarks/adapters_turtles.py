"""The turtle model of Sinharay and Stern (2005), by NUTS and bridge sampling in PyMC and NumPyro.

Usage: python -m benchmarks.adapters_turtles REFERENCE_DIRECTORY
It exits with status 1 unless both results are within 4 standard errors of the quadrature value.
"""

import sys
from pathlib import Path

import numpy as np

import marglik as ml
from tests.integration.samplers.common import LOG_Z_TURTLES, assert_matches, load_turtles


def run_pymc(survived, weight, clutch):
    import pymc as pm

    with pm.Model() as model:
        alpha = pm.Normal("alpha", 0, np.sqrt(10), shape=2)
        # 1 + variance is Pareto, so the variance has density (1 + variance)^-2.
        sd = pm.math.sqrt(pm.Pareto("shifted_variance", 1, 1) - 1)
        score = alpha[0] + alpha[1] * weight + sd * pm.Normal("z", shape=31)[clutch]
        pm.Bernoulli("y", pm.math.invprobit(score), observed=survived)
        idata = pm.sample(1000, tune=500, chains=2, cores=1, random_seed=1, progressbar=False)
    return ml.evidence(ml.from_pymc(model), idata, rng=0)


def run_numpyro(survived, weight, clutch):
    import jax
    from numpyro import distributions as dist
    from numpyro import infer, sample

    def model():
        alpha = sample("alpha", dist.Normal(0, np.sqrt(10)).expand([2]))
        sd = jax.numpy.sqrt(sample("shifted_variance", dist.Pareto(1.0, 1.0)) - 1)
        score = alpha[0] + alpha[1] * weight + sd * sample("z", dist.Normal().expand([31]))[clutch]
        sample("y", dist.Bernoulli(jax.scipy.special.ndtr(score)), obs=survived)

    kernel = infer.NUTS(model, target_accept_prob=0.9, dense_mass=[("alpha",)])
    mcmc = infer.MCMC(kernel, num_warmup=500, num_samples=2000, progress_bar=False)
    mcmc.run(jax.random.PRNGKey(1))
    return ml.evidence(ml.from_numpyro(model), mcmc, rng=0)


if __name__ == "__main__":
    data = load_turtles(Path(sys.argv[1]))
    for run in (run_pymc, run_numpyro):
        result = run(*data)
        print(f"{run.__name__}: {result.log_z:.4f} ± {result.se:.4f}, expected {LOG_Z_TURTLES}")
        assert_matches(result, LOG_Z_TURTLES)
