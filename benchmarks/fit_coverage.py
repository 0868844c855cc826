"""The coverage of each built-in family's 95% intervals.

python -m benchmarks.fit_coverage [FAMILY ...] [--runs N] [--size N] [--methods A,B]
    [--truncate FRACTION]
"""

import argparse

import numpy as np
from scipy import integrate, stats

import marglik as ml
from marglik.fitting.intervals import compute_unconstrained_covariance
from marglik.fitting.maximum_likelihood import fit_maximum_likelihood
from marglik.fitting.modified_root import RootCorrection

CRITICAL_VALUE = stats.norm.ppf(0.975)
LOCATION_SCALE = ("weibull", "gumbel", "log_logistic")  # in x or in log x

# The data come from SciPy, by its own parameters: (marglik's parameters, SciPy's distribution).
TRUTHS = {
    "bernoulli": ({"p": 0.3}, stats.bernoulli(0.3)),
    "binomial": ({"p": 0.3}, stats.binom(10, 0.3)),
    "poisson": ({"rate": 4}, stats.poisson(4)),
    "geometric": ({"p": 0.2}, stats.geom(0.2)),
    "negative_binomial": ({"size": 2, "mean": 6}, stats.nbinom(2, 0.25)),
    "normal": ({"mean": 3, "sd": 2}, stats.norm(3, 2)),
    "lognormal": ({"meanlog": 1, "sdlog": 0.5}, stats.lognorm(0.5, scale=np.e)),
    "exponential": ({"rate": 2}, stats.expon(scale=0.5)),
    "gamma": ({"shape": 2, "scale": 3}, stats.gamma(2, scale=3)),
    "inverse_gamma": ({"shape": 6, "scale": 2}, stats.invgamma(6, scale=2)),
    "inverse_gaussian": ({"mean": 2, "shape": 4}, stats.invgauss(0.5, scale=4)),
    "beta": ({"a": 2, "b": 5}, stats.beta(2, 5)),
    "beta_alpha_2alpha": ({"alpha": 2}, stats.beta(2, 4)),
    "weibull": ({"shape": 1.5, "scale": 3}, stats.weibull_min(1.5, scale=3)),
    "log_logistic": ({"shape": 6, "scale": 2}, stats.fisk(6, scale=2)),
    "gumbel": ({"loc": 1, "scale": 2}, stats.gumbel_r(1, 2)),
    "pareto": ({"shape": 5, "scale": 2}, stats.pareto(5, scale=2)),
    "uniform": ({"low": 1, "high": 3}, stats.uniform(1, 2)),
    "student_t": ({"df": 3, "loc": 1, "scale": 2}, stats.t(3, 1, 2)),
}


def make_family(name):
    return ml.Family.named(name, **({"n": 10} if name == "binomial" else {}))


@np.errstate(all="ignore")
def is_accepted(fit, name, value, modified):
    """Whether the 95% profile or rstar interval of `name` contains `value`.

    The interval inverts a test, so one constrained fit decides, where its ends need a dozen.
    """
    f, theta = fit.objective, fit.estimate.theta
    try:
        constrained = fit_maximum_likelihood(fit.summary, {name: value}, initial_estimate=theta)
    except ml.InputError:  # the constrained maximum is a limit
        low, high = fit.interval(0.95, "rstar" if modified else "profile")[name]
        return low <= value <= high
    root = np.sqrt(max(2 * (fit.log_likelihood - constrained.log_likelihood), 0))
    if modified and root > CRITICAL_VALUE - 1.5:  # no correction exceeds 1.5
        axis = f.names.index(name)
        correction = RootCorrection(
            f, f.from_parameters(theta), compute_unconstrained_covariance(f, fit.estimate)
        )
        shift = correction.evaluate(
            f.from_parameters(constrained.theta), root, lambda p: p[:, axis]
        )
        root += np.nan_to_num(shift)
    return root <= CRITICAL_VALUE


def compute_coverage(name, runs, size, methods=("default",), seed=0, truncated_fraction=0.0):
    """The coverage by method and parameter, and the number of runs with no estimate."""
    truth, distribution = TRUTHS[name]
    hits, failure_count, family = {method: [] for method in methods}, 0, make_family(name)
    rng, truncation = np.random.default_rng(seed), None
    if truncated_fraction:
        truncation = distribution.ppf(truncated_fraction), None
        below = distribution.cdf(truncation[0] - family.discrete)
        samples = distribution.ppf(rng.uniform(below, 1, (runs, size)))
    else:
        samples = distribution.rvs((runs, size), random_state=rng)
    for x in samples:
        try:
            fit = ml.fit(x, family, truncation=truncation)
        except ml.InputError:
            failure_count += 1
            continue
        for key in methods:
            method = fit.resolve_interval_method(None) if key == "default" else key
            if method in ("profile", "rstar") and fit.estimate.is_smooth:
                hits[key].append(
                    [is_accepted(fit, k, v, method == "rstar") for k, v in truth.items()]
                )
            elif method != "wald" or not np.isnan(fit.cov).any():
                ends = fit.interval(0.95, method)
                hits[key].append([ends[k][0] <= v <= ends[k][1] for k, v in truth.items()])
    rates = {k: dict(zip(truth, np.mean(v, axis=0), strict=True)) for k, v in hits.items() if v}
    return rates, failure_count


def compute_conditional_coverage(name, runs, size, methods=("default",), seed=0):
    """`compute_coverage` for a location-scale family, with a far smaller variance per run.

    Given the standardized sample, an equivariant interval's coverage equals its posterior
    probability under a prior that is flat in the location and the log of the scale.
    """
    truth, distribution = TRUTHS[name]
    masses, offsets = {method: [] for method in methods}, np.sinh(np.linspace(-3.7, 3.7, 301))
    for x in distribution.rvs((runs, size), random_state=np.random.default_rng(seed)):
        fit = ml.fit(x, name)
        f = fit.objective
        errors = np.sqrt(np.diag(compute_unconstrained_covariance(f, fit.estimate)))
        axes = (f.from_parameters(fit.estimate.theta) + np.outer(offsets, errors)).T
        grid = np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1)
        density = np.exp(size * f(grid.reshape(-1, 2)) - fit.log_likelihood).reshape(grid.shape[:2])
        marginals = [integrate.simpson(density, x=offsets, axis=axis) for axis in (1, 0)]
        cdfs = integrate.cumulative_simpson(marginals, x=offsets, initial=0)
        for key in methods:
            interval = fit.interval(0.95, None if key == "default" else key)
            ends = np.maximum(np.transpose(list(interval.values())), f.bounds.low + 1e-300)
            columns = zip(f.from_parameters(ends).T, axes, cdfs, strict=True)
            masses[key].append([np.ptp(np.interp(e, a, cdf / cdf[-1])) for e, a, cdf in columns])
    return {k: dict(zip(truth, np.mean(v, axis=0), strict=True)) for k, v in masses.items()}, 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(TRUTHS))
    parser.add_argument("--runs", type=int, default=4000)
    parser.add_argument("--size", type=int, default=10)
    parser.add_argument("--methods", default="default,wald", help="comma-separated")
    parser.add_argument("--truncate", type=float, default=0, help="the lower tail's probability")
    arguments = parser.parse_args()
    methods = arguments.methods.split(",")
    print(f"| family | parameters | {' | '.join(f'{m}, %' for m in methods)} | no estimate |")
    print("|---" * (len(methods) + 3) + "|")
    for name in arguments.families:
        if name in LOCATION_SCALE and not arguments.truncate:
            rates, failure_count = compute_conditional_coverage(name, 20, arguments.size, methods)
        else:
            rates, failure_count = compute_coverage(
                name, arguments.runs, arguments.size, methods, 0, arguments.truncate
            )
        cells = [", ".join(f"{key} = {value:g}" for key, value in TRUTHS[name][0].items())]
        for method in methods:
            cells.append(", ".join(f"{100 * s:.1f}" for s in rates.get(method, {}).values()))
        print(f"| {name} | {' | '.join(cells)} | {failure_count} |", flush=True)
