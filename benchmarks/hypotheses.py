"""Coverage of `compare_hypotheses` on problems with exact Bayes factors.

    python -m benchmarks.hypotheses [--seeds 20] [--only NAME ...]

Each problem is a model and, by constraint, the exact log Bayes factor against that model.
"""

import argparse
import math

import numpy as np
from scipy import integrate, special, stats

import marglik as ml


def build_normal_model(means, se, names="abcdefgh", prior=None):
    """Return a model of independent means, and their posteriors under standard normal priors."""
    names = list(names[: len(means)])
    model = ml.Model(
        lambda x: -0.5 * np.square((x - means) / se).sum(axis=1),
        prior or [stats.norm()] * len(means),
        names=names,
        vectorized=True,
    )
    return model, [stats.norm(mean / (1 + se**2), se / math.hypot(1, se)) for mean in means]


def compute_difference_log_ratio(first, second):
    """Return the Savage-Dickey ratio of `first == second` under standard normal priors."""
    difference = stats.norm(first.mean() - second.mean(), math.hypot(first.std(), second.std()))
    return difference.logpdf(0) - stats.norm(0, 2**0.5).logpdf(0)


def compute_order_log_ratio(low, middle, high):
    """Return the log Bayes factor of low < middle < high under exchangeable priors."""
    grid, step = np.linspace(-6, 6, 24_001, retstep=True)
    terms = middle.logpdf(grid) + low.logcdf(grid) + high.logsf(grid)
    return special.logsumexp(terms) + math.log(6 * step)


def compute_interval_log_ratio(posterior, width):
    log_mass = np.log(posterior.cdf(width) - posterior.cdf(-width))
    return log_mass - math.log(special.erf(width / 2**0.5))


def build_central(prior=None):
    model, (a, b, c) = build_normal_model([0.1, 0.3, 0.6], 0.25, prior=prior)
    return model, {
        "a == 0": a.logpdf(0) - stats.norm.logpdf(0),
        "a == b": compute_difference_log_ratio(a, b),
        "a < b < c": compute_order_log_ratio(a, b, c),
        "abs(a) < 0.1": compute_interval_log_ratio(a, 0.1),
        "a == 0 and c > 0": a.logpdf(0) - stats.norm.logpdf(0) + c.logsf(0) + math.log(2),
    }


def build_tail():
    """Every Bayes factor is near 1e-20."""
    model, (a, b, c) = build_normal_model([0.98, 0.3, -0.35], 0.1)
    return model, {
        "a == 0": a.logpdf(0) - stats.norm.logpdf(0),
        "a < 0": a.logcdf(0) + math.log(2),
        "a < b < c": compute_order_log_ratio(a, b, c),
        "abs(a) < 0.001": compute_interval_log_ratio(a, 0.001),
    }


def build_proportions():
    """Two binomial rates with uniform priors."""
    model = ml.Model(
        lambda p, q: stats.binom.logpmf(80, 100, p) + stats.binom.logpmf(18, 100, q),
        {"p": stats.uniform(), "q": stats.uniform()},
        vectorized=True,
    )
    p, q = stats.beta(81, 21), stats.beta(19, 83)
    reversed_mass = integrate.quad(lambda x: p.pdf(x) * q.sf(x), 0, 1, epsabs=0, points=[0.5])[0]
    return model, {
        "p == q": special.betaln(99, 103) - special.betaln(81, 21) - special.betaln(19, 83),
        "p < q": math.log(2 * reversed_mass),
    }


def build_hierarchical():
    """Conditioning a group's effect also changes the prior of the groups' scale, tau."""
    y, se, tau_prior = np.array([1.2, -0.4, 0.7]), 0.5, stats.lognorm(0.5)
    model = ml.Model(
        lambda tau, theta: stats.norm.logpdf(y, theta, se).sum(axis=1),
        {"tau": tau_prior, "theta": lambda tau: stats.Normal(mu=0, sigma=tau)},
        shapes={"theta": 3},
        vectorized=True,
    )
    tau = tau_prior.ppf((np.arange(20_000) + 0.5) / 20_000)
    marginals = stats.norm.pdf(y[:, None], 0, np.hypot(tau, se))
    z, likelihood = marginals.prod(axis=0).mean(), marginals.prod(axis=0)
    null = stats.norm.pdf(y[0], 0, se) * np.average(marginals[1:].prod(axis=0), weights=1 / tau)
    return model, {
        "theta[0] == 0": math.log(null / z),
        "tau < 0.5": math.log(likelihood[tau < 0.5].mean() / z),
    }


PROBLEMS = {
    "central": build_central,
    "tail": build_tail,
    "proportions": build_proportions,
    "hierarchical": build_hierarchical,
}


def measure_errors(model, truths, seed, **options):
    """Return the error and the standard error of each log Bayes factor, shape (constraints, 2)."""
    result = ml.compare_hypotheses(model, {text: text for text in truths}, rng=seed, **options)
    factors = {text: result.log_bayes_factor(text, "unconstrained") for text in truths}
    return np.array([(factor.value - truths[text], factor.se) for text, factor in factors.items()])


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--only", nargs="+", default=list(PROBLEMS), choices=list(PROBLEMS))
    options = parser.parse_args()
    print("| problem | constraint | log BF | largest se | rms error / se | within 2 se |")
    print("|---" * 6 + "|")
    for name in options.only:
        model, truths = PROBLEMS[name]()
        seeds = range(1000, 1000 + options.seeds)
        runs = np.array([measure_errors(model, truths, seed, progress=False) for seed in seeds])
        for text, (errors, se) in zip(truths, runs.transpose(1, 2, 0), strict=True):
            scores = errors / se
            print(
                f"| {name} | `{text}` | {truths[text]:.2f} | {se.max():.3f} "
                f"| {np.sqrt(np.mean(scores**2)):.2f} | {np.sum(abs(scores) < 2)} of {len(se)} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
