"""False-alarm and detection rates of the checks on likelihoods, checkpoints and priors.

Run as `python -m benchmarks.run_checks [repeat|resume|prior]`.
"""

import logging
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
from scipy import integrate, stats

import marglik as ml
from marglik.model.priors.normalization import require_unit_mass
from marglik.runtime.evaluator import Evaluator

N_SEEDS = 100
N_RESUMED_SEEDS = 20
CLEAN_KINDS = ("float64 matmul", "float32 matmul", "float32 sum", "ODE", "noise 1e-3", "stateful")
_logger = logging.getLogger(__name__)


def make_model(kind, seed, n_warmup_calls=0):
    """A two-parameter model, and the scale of its posterior around (1, 1)."""
    rng, noise_rng = np.random.default_rng(seed), np.random.default_rng()
    n_rows = int(10 ** rng.uniform(1, 4))
    dtype = np.float32 if kind.startswith("float32") else np.float64
    design = rng.standard_normal((n_rows, 2)).astype(dtype)
    y = (design.sum(axis=1) + rng.standard_normal(n_rows)).astype(dtype)
    noise_sd = float(kind.split()[1]) if kind.startswith("noise") else 0.0
    times, step = np.linspace(0.1, 3, 10), [0.1]
    observed = np.exp(-times) + 0.01 * rng.standard_normal(10)
    state, cache = {"n_calls": 0}, {}

    def compute_regression(x):
        residuals = y[:, None] - design @ x.astype(dtype).T
        # Along axis 0, NumPy sums pairwise for one point and sequentially for several.
        terms = residuals**2 + dtype(np.log(2 * np.pi))
        total = terms.sum(axis=0) if "sum" in kind else np.ones(n_rows, dtype) @ terms
        return -0.5 * total + noise_sd * noise_rng.standard_normal(len(x))

    def compute_ode(x):
        """The solver starts from its previous call's step, so it does not repeat exactly."""
        solution = integrate.solve_ivp(
            lambda t, u: -abs(x[0]) * u,
            (0, 3),
            [x[1]],
            t_eval=times,
            first_step=step[0],
            rtol=1e-5,
            atol=1e-8,
        )
        step[0] = 1 / solution.nfev
        return -0.5 * np.sum(((solution.y[0] - observed) / 0.01) ** 2)

    def compute_stateful(x):
        state["n_calls"] += 1
        _logger.debug("call %d", state["n_calls"])
        if (key := x.tobytes()) not in cache:
            cache[key] = -0.5 * np.sum((y - design @ x) ** 2)
        return cache[key]

    for i in range(n_warmup_calls):
        compute_stateful(np.full(2, float(i)))
    function = {"ODE": compute_ode, "stateful": compute_stateful}.get(kind, compute_regression)
    model = ml.Model(function, [stats.norm()] * 2, vectorized=function is compute_regression)
    return model, 0.01 if kind == "ODE" else n_rows**-0.5


def measure_repeat_check():
    for kind in (*CLEAN_KINDS, "noise 0.1", "noise 1"):
        n_alarms = 0
        for seed in range(N_SEEDS):
            model, scale = make_model(kind, seed)
            evaluator, rng = Evaluator(model.target), np.random.default_rng(seed)
            n_points = 130 if model.target.vectorized else 6
            try:
                evaluator(rng.standard_normal((n_points, 2)))
                evaluator(1 + scale * rng.standard_normal((n_points, 2)))
                evaluator.verify_repeatability()
            except ml.InputError:
                n_alarms += 1
        print(f"repeat check, {kind}: {n_alarms} of {N_SEEDS} raised", flush=True)


def run_checkpoints(directory, n_warmup_calls):
    """Write or resume checkpoints. The budget rules out verifying every point instead."""
    alarms = Counter()
    for kind in CLEAN_KINDS:
        for seed in range(N_RESUMED_SEEDS):
            try:
                ml.evidence(
                    make_model(kind, seed, n_warmup_calls)[0],
                    method="mean_likelihood",
                    n_draws=32,
                    max_evaluations=60,
                    rng=seed,
                    checkpoint=Path(directory, f"{kind} {seed}"),
                )
            except ml.InputError as error:
                alarms[kind] += 1
                print(kind, seed, error)
    action, n_runs = "resumed" if n_warmup_calls else "wrote", len(CLEAN_KINDS) * N_RESUMED_SEEDS
    print(f"{action} {n_runs} checkpoints: {alarms.total()} raised", flush=True)


def measure_resumption():
    with tempfile.TemporaryDirectory() as directory:
        run_checkpoints(directory, 0)
        code = f"from benchmarks.run_checks import *; run_checkpoints({directory!r}, 3)"
        subprocess.run([sys.executable, "-c", code], check=True)


def measure_prior_check():
    """SciPy's normalised densities, wrapped so that they count as user-defined."""
    rng, n_alarms, n_priors = np.random.default_rng(0), 0, 0
    for name in ("gamma", "beta", "lognorm", "t", "weibull_min", "invgamma", "pareto", "fisk"):
        family = getattr(stats, name)
        wrapped, shapes = stats.make_distribution(family), family.shapes.split(", ")
        for _ in range(15):
            arguments = {shape: 10 ** rng.uniform(-1.5, 2) for shape in shapes}
            scale, shift = 10 ** rng.uniform(-4, 4), rng.choice([0, 100])
            n_priors += 1
            try:
                require_unit_mass(name, wrapped(**arguments) * scale + shift)
            except ml.InputError as error:
                n_alarms += 1
                print(arguments, scale, shift, error, flush=True)
    print(f"prior mass: {n_alarms} of {n_priors} raised")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    parts = {
        "repeat": measure_repeat_check,
        "resume": measure_resumption,
        "prior": measure_prior_check,
    }
    for part in sys.argv[1:] or parts:
        parts[part]()
