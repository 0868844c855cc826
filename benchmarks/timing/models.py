"""Rows for models that users write, their draws and their results."""

import math
from functools import partial
from pathlib import Path

import numpy as np
from pyarrow import csv
from scipy import optimize, special, stats

import marglik as ml
from benchmarks.problems.hierarchical import build_groups
from benchmarks.timing.case import Case

run_evidence = partial(ml.evidence, rng=0, progress=False)


def compute_log_likelihood(x):
    """A skewed density, in plain Python."""
    return -4 * sum(math.exp(min(value, 700) - 1) - value for value in x.tolist())


def build_model(ndim):
    return ml.Model(compute_log_likelihood, [stats.norm()] * ndim)


def call_likelihood(workload, ndim):
    point = np.ones(ndim)
    for _ in range(workload.evaluation_count):
        compute_log_likelihood(point)


def build_evidence(workload, **options):
    model = build_model(workload.size)
    return partial(run_evidence, model, **options), partial(call_likelihood, workload, model.ndim)


def build_checkpoint(workload):
    run = partial(run_evidence, build_model(10), target_se=1e-9, max_evaluations=workload.size)

    def run_with_new_checkpoint():
        (workload.directory / "checkpoint").unlink(missing_ok=True)
        return run(checkpoint=workload.directory / "checkpoint")

    return run_with_new_checkpoint, run


def build_workers(workload):
    def compute_slowly(x):
        sum(range(300_000))
        return compute_log_likelihood(x)

    model = ml.Model(compute_slowly, [stats.norm()] * 3)
    run = partial(run_evidence, model, method="mean_likelihood", n_draws=workload.size)
    return partial(run, workers=2), run


def simulate_draws(workload):
    values = workload.rng.normal(size=(workload.size, 10))
    return values, stats.norm.logpdf(values).sum(axis=1)


def build_draws_evidence(workload, model=None):
    values, log_density = simulate_draws(workload)

    def compute_gelfand_dey():
        normal = stats.multivariate_normal(values.mean(axis=0), np.cov(values.T))
        return special.logsumexp(normal.logpdf(values) - log_density)

    return lambda: run_evidence(model, ml.Draws(values, log_density)), compute_gelfand_dey


def build_bridge(workload):
    prior = [stats.norm(0, 2**0.5)] * 10
    model = ml.Model(lambda x: -(x * x).sum(axis=1) / 4, prior, vectorized=True)
    values, _ = simulate_draws(workload)
    return partial(run_evidence, model, values), build_draws_evidence(workload)[1]


def build_read_draws(workload):
    values, log_density = simulate_draws(workload)
    columns = dict(zip("abcdefghij", values.T.copy(), strict=True))
    path = workload.write_table(columns | {"log_density": log_density})
    return partial(ml.read_draws, path), partial(csv.read_csv, path)


def build_result(workload):
    values, log_density = simulate_draws(workload)
    draws = ml.Draws(values, log_density, workload.rng.exponential(size=workload.size))
    return ml.Evidence(0.0, 0.1, draws=draws), values


def build_summary(workload):
    result, values = build_result(workload)
    return result.draws.summary, partial(np.quantile, values, [0.025, 0.5, 0.975], axis=0)


def build_save_and_load(workload):
    (result, values), path = build_result(workload), workload.directory / "result.npz"
    other = workload.directory / "values.npz"
    return (
        lambda: (result.save(path), ml.load(path)),
        lambda: (np.savez(other, values), dict(np.load(other))),
    )


def plot_histogram(values, path):
    from matplotlib.figure import Figure

    figure = Figure()
    figure.subplots().hist(values)
    figure.savefig(path)


def build_report(workload):
    result, values = build_result(workload)
    return (
        partial(result.report, workload.directory / "page.html"),
        partial(plot_histogram, values[:, 0], workload.directory / "plot.png"),
    )


def build_compare(workload):
    log_z = workload.rng.normal(size=workload.size)
    results = {f"model {index}": ml.Evidence(value, 0.01) for index, value in enumerate(log_z)}
    return lambda: str(ml.compare(results)), lambda: str(special.softmax(log_z))


def build_hypotheses(workload):
    model = build_model(3)
    texts = {f"h{i}": f"x[0] > x[1] + {i / workload.size / 2}" for i in range(workload.size - 1)}
    run = partial(ml.compare_hypotheses, model, texts | {"equal": "x[0] == x[1]"}, rng=0)
    return partial(run, progress=False), partial(run_evidence, model)


def build_sensitivity(workload):
    model = build_model(workload.size)
    return partial(ml.sensitivity, model, rng=0, progress=False), partial(run_evidence, model)


def build_normal_approximation(workload):
    return (
        partial(ml.normal_approximation, build_model(workload.size)),
        lambda: optimize.minimize(
            lambda x: x @ x / 2 - compute_log_likelihood(x), np.zeros(workload.size)
        ),
    )


def build_pymc(workload):
    import pymc as pm

    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu"), pm.HalfNormal("sd"), observed=np.arange(workload.size) % 3)
    return partial(ml.from_pymc, model), lambda: model.compile_logp()(model.initial_point())


def build_bambi(workload):
    import bambi
    import pandas as pd

    model = bambi.Model("y ~ x", pd.DataFrame(workload.simulate_columns()))
    model.build()
    graph = model.backend.model
    return partial(ml.from_bambi, model), lambda: graph.compile_logp()(graph.initial_point())


def build_numpyro(workload):
    import jax
    import numpyro
    from numpyro.distributions import HalfNormal, Normal
    from numpyro.infer.util import initialize_model

    def sample_model():
        mu, sd = numpyro.sample("mu", Normal()), numpyro.sample("sd", HalfNormal())
        numpyro.sample("y", Normal(mu, sd), obs=np.arange(workload.size) % 3.0)

    def compile_density():
        start, compute_potential, *_ = initialize_model(jax.random.key(0), sample_model)
        return jax.jit(compute_potential)(start.z)

    return partial(ml.from_numpyro, sample_model), compile_density


def build_jax(workload):
    import jax

    y = workload.rng.normal(size=workload.size)

    def compute_density(mu, sd):
        return jax.scipy.stats.norm.logpdf(y, mu, sd).sum()

    def evaluate_model():
        model = ml.from_jax(compute_density, {"mu": stats.norm(), "sd": stats.expon()})
        return model.target.log_likelihood(np.zeros((128, 2)))

    return evaluate_model, lambda: np.asarray(
        jax.jit(jax.vmap(compute_density))(*np.ones((2, 128)))
    )


def build_torch(workload):
    import torch

    y = torch.as_tensor(workload.rng.normal(size=workload.size))

    def compute_density(mu, sd):
        return (-0.5 * ((y - mu) / sd) ** 2 - sd.log()).sum()

    def evaluate_model():
        model = ml.from_torch(compute_density, {"mu": stats.norm(), "sd": stats.expon()})
        return model.target.log_likelihood(np.zeros((128, 2)))

    return evaluate_model, lambda: torch.vmap(compute_density)(*torch.ones(2, 128).double())


def build_stan(workload):
    import cmdstanpy

    # CmdStanPy keeps its executable beside the program, and takes minutes to compile it again.
    path = Path("build/timing/normal.stan").resolve()
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(
            "data { int N; vector[N] y; } parameters { real mu; } "
            "model { mu ~ std_normal(); y ~ normal(mu, 1); }"
        )
    data = {"N": workload.size, "y": workload.rng.normal(size=workload.size)}
    # Both programs are compiled here, before they are timed.
    ml.from_stan(path, data, normalized=True)
    program = cmdstanpy.CmdStanModel(stan_file=path)

    def evaluate_model():
        return ml.from_stan(path, data, normalized=True).target.log_likelihood(np.zeros((128, 1)))

    return evaluate_model, lambda: program.log_prob({"mu": 0.0}, data)


def build_hierarchy(workload):
    model = build_groups("poisson", workload.size, 1, is_centered=True).model
    points = np.zeros((128, model.ndim))

    def evaluate_batches():
        for _ in range(workload.evaluation_count // 128):
            model.target.log_likelihood(points)

    return partial(run_evidence, model), evaluate_batches


DRAW_COUNTS = (4000, 200_000)
CASES = [
    Case("`evidence`", "parameters", (3, 30), "the likelihood alone", build_evidence),
    Case(
        "`evidence`, `assume_unimodal`",
        "parameters",
        (3, 15),
        "the likelihood alone",
        partial(build_evidence, assume_unimodal=True, target_se=0.1),
    ),
    Case("`evidence`, hierarchical", "groups", (50, 500), "the likelihood alone", build_hierarchy),
    Case("`evidence`, `checkpoint`", "points", (20_000, 200_000), "without", build_checkpoint),
    Case("`evidence`, `workers=2`", "points", (100, 3000), "one worker", build_workers),
    Case("`evidence`, draws alone", "draws", DRAW_COUNTS, "Gelfand–Dey", build_draws_evidence),
    Case("`evidence`, bridge", "draws", DRAW_COUNTS, "Gelfand–Dey", build_bridge),
    Case("`read_draws`, CSV", "draws", DRAW_COUNTS, "Arrow `read_csv`", build_read_draws),
    Case("`Draws.summary`", "draws", DRAW_COUNTS, "`np.quantile`", build_summary),
    Case("`save`, `load`", "draws", DRAW_COUNTS, "`np.savez`, `np.load`", build_save_and_load),
    Case("`Evidence.report`", "draws", DRAW_COUNTS, "a histogram", build_report),
    Case("`compare`, printed", "results", (2, 10_000), "`softmax`", build_compare),
    Case("`compare_hypotheses`", "constraints", (2, 20), "one `evidence`", build_hypotheses),
    Case("`sensitivity`", "parameters", (1, 10), "one `evidence`", build_sensitivity),
    Case(
        "`normal_approximation`", "parameters", (3, 30), "SciPy's BFGS", build_normal_approximation
    ),
    Case("`from_pymc`", "rows", (100, 100_000), "`compile_logp`", build_pymc),
    Case("`from_bambi`", "rows", (100, 100_000), "`compile_logp`", build_bambi),
    Case("`from_jax`", "rows", (100, 100_000), "`jit`, `vmap`", build_jax),
    Case("`from_torch`", "rows", (100, 100_000), "`vmap`", build_torch),
    Case("`from_stan`, compiled", "rows", (100, 100_000), "`log_prob` at one point", build_stan),
    Case("`from_numpyro`", "rows", (100, 100_000), "`initialize_model`, `jit`", build_numpyro),
]
