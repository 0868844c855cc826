"""The default method on hierarchical and state-space models, against exact values.

    python -m benchmarks.hierarchical SUITE [--seeds N] [--only TEXT] [--target-se SE]
    python -m benchmarks.hierarchical turtles --data DIRECTORY

The suite "nuts" times the method beside NumPyro's NUTS and the general bridge sampler.
"""

import argparse
import json
import time
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np

import marglik as ml
from benchmarks.problems import hierarchical as problems
from benchmarks.problems import hierarchical_libraries as libraries
from benchmarks.problems.hierarchical import build_chain, build_groups
from benchmarks.problems.latent_processes import (
    build_autoregression,
    build_gaussian_process,
    build_ridge_regression,
)
from benchmarks.problems.narrow_signals import build_flare, build_sinusoid

FIRST_SEED = 1000
LOG_Z_TURTLES = -156.719732
FAMILIES = ("normal", "binomial", "poisson")


def list_group_problems(group_count, effect_count, centerings):
    kind = "slopes" if effect_count == 2 else "intercepts"
    return {
        f"{family} {kind}, {group_count}, {'' if is_centered else 'non-'}centered": partial(
            build_groups, family, group_count, effect_count, is_centered, seed=1
        )
        for family, is_centered in zip(FAMILIES, centerings, strict=True)
    }


def list_chain_problems(step_count):
    return {
        f"{family} walk, {step_count}": partial(build_chain, family, step_count, True, seed=1)
        for family in ("normal", "poisson")
    }


def replace_model(problem, model):
    return problems.HierarchicalProblem(model, problem.log_marginal, problem.initial_globals)


SUITES = {
    "calibration": {
        **list_group_problems(50, 1, (True, True, False)),
        **list_group_problems(50, 2, (False, False, True)),
        **list_group_problems(200, 1, (False, False, True)),
        **list_chain_problems(100),
        "sparse counts, 200": partial(
            build_groups, "poisson", 200, 1, True, sd=1.5, mean=-1, size=2
        ),
        "no group variance, 200": partial(build_groups, "poisson", 200, 1, True, sd=0.0),
        "Student t effects, 60": partial(problems.build_heavy_tailed, 60, 0.3, seed=1),
    },
    "designs": {
        **{
            kind: partial(problems.build_design, kind, 1)
            for kind in ("nested", "crossed", "lattice", "seasonal")
        },
        "volatility, 300": partial(build_chain, "volatility", 300, True, sd=0.3, persistence=0.9),
        "Gaussian process, 60": partial(build_gaussian_process, 60, 10, 6, seed=1),
        "non-centered AR(1), 80": partial(build_autoregression, 80, seed=1),
        "non-centered walk, 100": partial(build_chain, "normal", 100, False, seed=1),
    },
    "small": {
        "ridge regression, 25": partial(build_ridge_regression, 25, seed=1),
        "non-centered walk, 20": partial(build_chain, "normal", 20, False, seed=1),
        "non-centered AR(1), 16": partial(build_autoregression, 16, seed=1),
        "Gaussian process, 30": partial(build_gaussian_process, 30, 10, 6, seed=1),
    },
    "signals": {
        "narrow flare, 30": partial(build_flare, 30, 0.04, -9, seed=1000),
        "sinusoid, 30": partial(build_sinusoid, 30, 5, 1.5, seed=1000),
    },
    "large": {
        **list_group_problems(2000, 1, (False, False, True)),
        **list_group_problems(2000, 2, (True, True, True)),
        **list_chain_problems(2000),
    },
    "scaling": {
        name: build
        for count in (200, 2000)
        for name, build in (
            list_group_problems(count, 1, (False, False, True)) | list_chain_problems(count)
        ).items()
    },
    "libraries": {
        "Bambi slopes": lambda: replace_model(
            build_groups("normal", 18, 2, False, size=10),
            ml.from_bambi(libraries.build_bambi_slopes(18, 10)),
        ),
        "PyMC counts": lambda: replace_model(
            build_groups("poisson", 50, 1, True),
            ml.from_pymc(libraries.build_pymc_poisson_groups(50)),
        ),
        "NumPyro correlated slopes": libraries.build_correlated_slopes,
    },
    "schools": {"eight schools, centered": problems.build_schools},
}
NUTS_PROBLEMS = {
    "normal walk, 100": (libraries.build_numpyro_chain, build_chain, ("normal", 100), (True,)),
    "poisson walk, 500": (libraries.build_numpyro_chain, build_chain, ("poisson", 500), (True,)),
    "binomial slopes, 200": (
        libraries.build_numpyro_groups,
        build_groups,
        ("binomial", 200, 2, False),
        (),
    ),
    "poisson intercepts, 2000": (
        libraries.build_numpyro_groups,
        build_groups,
        ("poisson", 2000, 1, True),
        (),
    ),
}


def measure_run(model, log_z, *arguments, **options):
    """Return one result row. A refusal counts as a run that is not reliable."""
    start = time.process_time()
    try:
        result = ml.evidence(model, *arguments, progress=False, **options)
    except ml.UnreliableEstimate as error:
        result = error.estimate
    return {
        "method": result.method,
        "reliable": result.reliable,
        "failed": [check.name for check in result.checks if not check.passed],
        "error": round(result.log_z - log_z, 4),
        "se": round(result.se, 4),
        "evaluations": result.n_evaluations,
        "seconds": round(time.process_time() - start, 2),
    }


def run_seeds(name, model, reference, options):
    """Print a row for each seed, and then the family's summary."""
    scores = []
    for seed in range(FIRST_SEED, FIRST_SEED + options.seeds):
        if options.memory:
            tracemalloc.start()
        row = measure_run(model, reference[0], target_se=options.target_se, rng=seed)
        if options.memory:
            row["peak_megabytes"] = round(tracemalloc.get_traced_memory()[1] / 1e6)
            tracemalloc.stop()
        row["z"] = round(row["error"] / float(np.hypot(row["se"], reference[1])), 2)
        scores += [abs(row["z"])] * row["reliable"]
        print(json.dumps({"name": name, "seed": seed, **row}), flush=True)
    covered_count = sum(score <= 2 for score in scores)
    print(f"# {name}: {len(scores)} reliable, {covered_count} within 2 se", flush=True)


def compare_with_nuts(name, options):
    """Time each route twice, since only a model's first run includes its compilation."""
    import jax
    from numpyro.infer import MCMC, NUTS

    jax.config.update("jax_enable_x64", True)
    build_function, build_problem, arguments, extra_arguments = NUTS_PROBLEMS[name]
    log_z = build_problem(*arguments, *extra_arguments).compute_reference()[0]
    function = build_function(*arguments)
    model = ml.from_numpyro(function)
    for route in ("compiling", "compiled"):
        row = measure_run(model, log_z, target_se=options.target_se, rng=FIRST_SEED)
        print(json.dumps({"name": name, "route": route, **row}), flush=True)
    start = time.process_time()
    sampler = MCMC(
        NUTS(function),
        num_warmup=1000,
        num_samples=1000,
        num_chains=4,
        chain_method="sequential",
        progress_bar=False,
    )
    sampler.run(jax.random.key(0))
    jax.block_until_ready(sampler.get_samples())
    print(
        json.dumps({"name": name, "route": "NUTS", "seconds": time.process_time() - start}),
        flush=True,
    )
    for method in ("bridge", "auto"):
        row = measure_run(model, log_z, sampler, method=method, target_se=options.target_se, rng=0)
        print(json.dumps({"name": name, "route": f"draws, {method}", **row}), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("suite", choices=[*SUITES, "turtles", "nuts"])
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the problems' names")
    parser.add_argument("--target-se", type=float, default=0.05)
    parser.add_argument("--memory", action="store_true", help="trace the peak of the allocations")
    parser.add_argument("--data", type=Path, help="the directory of turtles.csv")
    options = parser.parse_args()
    if options.suite == "turtles":
        data = np.genfromtxt(options.data / "turtles.csv", delimiter=",", names=True)
        run_seeds("turtles", problems.build_turtles(data), (LOG_Z_TURTLES, 0.0), options)
        return
    suite = SUITES.get(options.suite, NUTS_PROBLEMS)
    for name in [name for name in suite if any(part in name for part in options.only)]:
        if options.suite == "nuts":
            compare_with_nuts(name, options)
        else:
            problem = suite[name]()
            run_seeds(name, problem.model, problem.compute_reference(), options)


if __name__ == "__main__":
    main()
