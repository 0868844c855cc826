"""How often the error bars from draws cover the truth, on exact draws and on real chains.

    python -m benchmarks.draws_calibration [SOURCE:FAMILY:DIMENSION ...] [--seeds N]

The sources emcee and nuts need emcee and NumPyro.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from scipy import stats

from benchmarks.draws import run_method
from benchmarks.problems import Problem, make_problem

Case = tuple[Problem, np.ndarray]
PROBLEMS = """
    exact:beta_bernoulli:3 exact:regression:10 exact:rates:5 exact:student:3 exact:bananas:2
    exact:funnel:3 exact:modes:2 exact:log_gamma:2
    emcee:regression:3 emcee:rates:3 emcee:beta_bernoulli:3 nuts:schools:10 nuts:rates:5
"""


def exact(family: str, d: int, seeds: range) -> Iterator[Case]:
    """1,500 independent draws, of a new problem for each seed."""
    for seed in seeds:
        problem = make_problem(family, d, seed)
        yield problem, problem.sample(1500, np.random.default_rng(seed))


def emcee(family: str, d: int, seeds: range) -> Iterator[Case]:
    """32 walkers and 1,200 steps after burn-in, thinned by 6 and flattened by emcee."""
    import emcee

    problem = make_problem(family, d, 0)
    target = problem.model().target

    def log_density(points):
        return target.log_prior(points) + target.log_likelihood(points)

    for seed in seeds:
        start = target.from_parameters(problem.sample(32, np.random.default_rng(seed)))
        sampler = emcee.EnsembleSampler(32, d, log_density, vectorize=True)
        sampler.random_state = np.random.RandomState(seed).get_state()
        sampler.run_mcmc(start, 1200)
        yield problem, target.to_parameters(sampler.get_chain(flat=True, thin=6))


def nuts(family: str, d: int, seeds: range) -> Iterator[Case]:
    """Four chains of 500 draws, from one run of many chains."""
    import jax
    import numpyro
    from numpyro import distributions as dist

    numpyro.enable_x64()
    # Rubin's (1981) eight schools, without centring.
    effects, errors = np.array(
        [[28, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18]], float
    )
    counts = np.array([0, 1, 3, 0, 7])

    def schools():
        mu, tau = numpyro.sample("a", dist.Normal(0, 5)), numpyro.sample("b", dist.HalfCauchy(5))
        z = numpyro.sample("c", dist.Normal().expand([8]))
        numpyro.sample("y", dist.Normal(mu + tau * z, errors), obs=effects)

    def rates():
        numpyro.sample(
            "y", dist.Poisson(numpyro.sample("a", dist.Exponential().expand([5]))), obs=counts
        )

    problems = {
        "schools": (
            schools,
            lambda x: stats.norm.logpdf(effects, x[:, :1] + x[:, 1:2] * x[:, 2:], errors).sum(1),
            [stats.norm(0, 5), stats.halfcauchy(0, 5)] + [stats.norm()] * 8,
            -31.311347,
        ),
        "rates": (
            rates,
            lambda x: stats.poisson.logpmf(counts, x).sum(1),
            [stats.expon()] * 5,
            -np.log(2) * (counts + 1).sum(),
        ),
    }
    model, log_likelihood, prior, log_z = problems[family]
    sizes = {"num_warmup": 300, "num_samples": 500, "num_chains": 4 * len(seeds)}
    mcmc = numpyro.infer.MCMC(
        numpyro.infer.NUTS(model), chain_method="vectorized", progress_bar=False, **sizes
    )
    mcmc.run(jax.random.PRNGKey(seeds[0]))
    arrays = [np.reshape(v, (len(seeds), 2000, -1)) for _, v in sorted(mcmc.get_samples().items())]
    for values in np.concatenate(arrays, axis=-1):
        yield Problem(log_likelihood, prior, None, log_z, None), values.reshape(4, 500, d)


def main() -> None:
    sources = {source.__name__: source for source in (exact, emcee, nuts)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("problems", nargs="*", default=PROBLEMS.split())
    parser.add_argument("--seeds", type=int, default=80)
    parser.add_argument("--first-seed", type=int, default=2000)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    scores = {"bridge": defaultdict(list), "reciprocal": defaultdict(list)}
    for name in options.problems:
        source, family, d = name.split(":")
        for seed, case in zip(seeds, sources[source](family, int(d), seeds), strict=True):
            for method, by_name in scores.items():
                # The seed that made the draws must not also make the proposals' noise.
                z, _ = run_method(method, *case, seed + 10**6)
                by_name[name].append(np.nan if z is None else (z.log_z - case[0].log_z) / z.se)
    print("| method | problem | runs | rejected | within 2 se | mean | worst | binomial p |")
    for method, by_name in scores.items():
        for name, z_scores in [*by_name.items(), ("all", np.concatenate(list(by_name.values())))]:
            finite_scores = np.array(z_scores)[np.isfinite(z_scores)]
            covered = np.count_nonzero(np.abs(finite_scores) <= 2)
            print(
                f"| {method} | {name} | {len(z_scores)} | {len(z_scores) - len(finite_scores)} | "
                f"{covered / len(finite_scores):.1%} | {finite_scores.mean():.2f} | "
                f"{np.abs(finite_scores).max(initial=0):.1f} | "
                f"{stats.binom.cdf(covered, len(finite_scores), 0.9545):.2g} |"
            )


if __name__ == "__main__":
    main()
