"""Error and time of log Z from 4,000 exact draws, beside R's bridgesampling and `run_harmonic`.

python -m benchmarks.draws bridge [--rscript PATH] [--adaptive]
python -m benchmarks.draws reciprocal [--harmonic PYTHON]
"""

import argparse
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np

import marglik as ml
from benchmarks.draws_ridge import make_ridge
from benchmarks.problems import Problem, make_problem

N_DRAWS = 4000
MAX_GAIN = 10
PROBLEMS = {
    "bridge": "regression:10 rates:20 normal:30 normal:100 student:8 bananas:8 funnel:8 modes:8 "
    "student:30 bananas:30 funnel:30 modes:30 ridge:8",
    "reciprocal": "regression:10 normal:30 bananas:4 funnel:4 modes:4",
}


def make_draws(problem: Problem, values: np.ndarray) -> ml.Draws:
    rows = values.reshape(-1, problem.ndim)
    log_prior = sum(prior.logpdf(x) for prior, x in zip(problem.prior, rows.T, strict=True))
    bounds = [prior.support() for prior in problem.prior]
    return ml.Draws(values, problem.log_likelihood(rows) + log_prior, bounds=bounds)


def run_method(method: str, problem: Problem, values: np.ndarray, seed: int, **options):
    """Return the result, or None if it raised, and the CPU seconds."""
    model = problem.model() if method == "bridge" else None
    draws = make_draws(problem, values)
    start = time.process_time()
    try:
        result = ml.evidence(model, draws, rng=seed, progress=False, **options)
    except ml.MarglikError:
        result = None
    return result, time.process_time() - start


@contextmanager
def open_warp3(rscript: str) -> Iterator:
    """A function that runs Warp-III in the model's unbounded coordinates, as R's own bounds do."""
    command = [rscript, str(Path(__file__).with_name("draws_warp3.R"))]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen(command, **pipes) as r, tempfile.TemporaryDirectory() as directory:

        def run(problem: Problem, values: np.ndarray, seed: int) -> float:
            target = problem.model().target
            target.from_parameters(values).tofile(Path(directory, "draws"))
            print(directory, problem.ndim, seed, sep="\n", file=r.stdin)
            r.stdout.readline()
            points = np.fromfile(Path(directory, "points")).reshape(-1, problem.ndim)
            (target.log_prior(points) + target.log_likelihood(points)).tofile(
                Path(directory, "values")
            )
            print("evaluated", file=r.stdin)
            return float(r.stdout.readline())

        yield run


def run_harmonic(python: str, all_draws: list[ml.Draws]) -> np.ndarray:
    """Log Z and CPU seconds for each set of draws."""
    with tempfile.TemporaryDirectory() as directory:
        paths = [str(Path(directory, f"{i}.npz")) for i in range(len(all_draws))]
        for path, draws in zip(paths, all_draws, strict=True):
            np.savez(path, values=draws.values, log_density=draws.log_density)
        command = [python, str(Path(__file__).with_name("draws_harmonic.py")), *paths]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return np.loadtxt(output.splitlines(), ndmin=2)


def compute_rms(errors) -> float:
    return float(np.sqrt(np.mean(np.square(errors)))) if len(errors) else np.nan


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=PROBLEMS)
    parser.add_argument("--problems", nargs="*", help="each as FAMILY:DIMENSION")
    parser.add_argument("--seeds", type=int, default=12)
    parser.add_argument("--first-seed", type=int, default=100)
    parser.add_argument("--rscript", help="an Rscript that has bridgesampling")
    parser.add_argument("--harmonic", help="a Python that has harmonic")
    parser.add_argument("--harmonic-seeds", type=int, default=3)
    parser.add_argument("--adaptive", action="store_true", help="do not fix the evaluations")
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    fixed = {"n_draws": N_DRAWS} if options.method == "bridge" and not options.adaptive else {}
    gains = []
    # The first call's imports are no part of any problem's time.
    first = make_problem("bananas", 2, 0)
    run_method(options.method, first, first.sample(500, np.random.default_rng(0)), 0)
    print("| problem | rejected | RMSE | median se | CPU s | search | peer's RMSE | peer's CPU s |")
    with open_warp3(options.rscript) if options.rscript else nullcontext() as run_r:
        for name in options.problems or PROBLEMS[options.method].split():
            family, d = name.split(":")
            problems = [
                make_ridge(int(d), seed)
                if family == "ridge"
                else make_problem(family, int(d), seed)
                for seed in seeds
            ]
            cases = [
                (p, p.sample(N_DRAWS, np.random.default_rng(s)), s)
                for p, s in zip(problems, seeds, strict=True)
            ]
            results, times = zip(
                *(run_method(options.method, *case, **fixed) for case in cases), strict=True
            )
            accepted = [(z, p) for z, p in zip(results, problems, strict=True) if z is not None]
            rmse, peer_rmse, peer_time = (
                compute_rms([z.log_z - p.log_z for z, p in accepted]),
                np.nan,
                np.nan,
            )
            if run_r:
                peer_rmse = compute_rms([run_r(*case) - case[0].log_z for case in cases])
            elif options.harmonic:
                peer_cases = cases[: options.harmonic_seeds]
                peer_results = run_harmonic(
                    options.harmonic, [make_draws(p, x) for p, x, _ in peer_cases]
                )
                peer_rmse, peer_time = (
                    compute_rms(peer_results[:, 0] - [p.log_z for p, _, _ in peer_cases]),
                    np.median(peer_results[:, 1]),
                )
            gains.append(min(peer_rmse / rmse, MAX_GAIN))
            se = np.median([z.se for z, _ in accepted])
            search = np.median([max(z.n_evaluations - 2 * N_DRAWS, 0) for z, _ in accepted])
            print(
                f"| {family}, d = {d} | {len(cases) - len(accepted)} | {rmse:.2g} | {se:.2g} | "
                f"{np.median(times):.2f} | {search:.0f} | {peer_rmse:.2g} | {peer_time:.1f} |",
                flush=True,
            )
    print(f"Geometric mean of the gains in RMSE: {np.exp(np.mean(np.log(gains))):.1f}")


if __name__ == "__main__":
    main()
