"""Other tools for expensive likelihoods, for `benchmarks.small_budget`.

Each function takes the priors, a vectorized log-likelihood, a budget and a seed, and returns log Z.
"""

import runpy
import sys

import numpy as np
from scipy import special, stats


def transform_cube_point(prior, point):
    """Return the parameters, shape (1, d), at a point of the unit cube."""
    return np.array([[axis.ppf(u) for axis, u in zip(prior, point, strict=True)]])


def load_baseline(path):
    """Load `estimate_evidence(prior, log_likelihood, budget, seed)`, which returns log Z first."""
    sys.path.append(str(path.parent))
    estimate_evidence = runpy.run_path(str(path))["estimate_evidence"]
    return lambda *arguments: estimate_evidence(*arguments)[0]


def run_pyvbmc(prior, log_likelihood, budget, seed):
    """Return the ELBO after the whole budget, in coordinates where the prior is standard normal."""
    from pyvbmc import VBMC

    def compute_log_joint(point):
        point = np.ravel(point)
        parameters = transform_cube_point(prior, special.ndtr(np.clip(point, -8, 8)))
        value = log_likelihood(parameters)[0] + stats.norm.logpdf(point).sum()
        return max(value, -1e6)  # VBMC requires finite values

    ones = np.ones((1, len(prior)))
    options = {"min_fun_evals": budget, "max_fun_evals": budget, "display": "off"}
    bounds = -np.inf * ones, np.inf * ones, -ones, ones
    sampler = VBMC(compute_log_joint, 0 * ones, *bounds, options=options, seed=seed)
    return float(sampler.optimize()[1]["elbo"])


def run_gpry(prior, log_likelihood, budget, seed):
    """Return the nested-sampling integral of the surrogate over the prior's unit cube."""
    from gpry.run import Runner

    def compute_log_likelihood(point):
        point = np.clip(np.ravel(point), 1e-12, 1 - 1e-12)
        return log_likelihood(transform_cube_point(prior, point))[0]

    bounds, options = [[0, 1]] * len(prior), {"max_total": budget}
    runner = Runner(
        compute_log_likelihood, bounds, options=options, seed=seed, plots=False, verbose=1
    )
    runner.run()
    return float(runner.last_mc_logZ()[0])


PEERS = {"PyVBMC": run_pyvbmc, "GPry": run_gpry}
