"""marglik beside nautilus and dynesty, on problems with exact answers.

    python -m benchmarks.evidence [--no-peers] [--only FAMILY[:D] ...] [--seeds 6] [--cap 150]

Each sampler runs at its defaults, in a fresh process with one thread, one after another. The
peers get one seed, a fast prior transform, and a cap on their CPU time.
"""

import argparse
import io
import multiprocessing
import os
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass

import numpy as np
from scipy import stats

import marglik as ml
from benchmarks.problems import HARD, Problem, make_problem

SMOOTH_CASES = ["beta_bernoulli:2", "regression:10", "rates:20", "normal:30", "normal:100"]
HARD_CASES = [f"{family}:5" for family in HARD if family not in ("heavy_tails", "broad_component")]


class TimeLimitExceeded(BaseException):
    """Not an Exception, which the peers would catch and report."""


@dataclass(frozen=True)
class Outcome:
    error: float
    se: float
    n_evaluations: float
    seconds: float
    megabytes: float

    @property
    def finished(self) -> bool:
        return bool(np.isfinite(self.error))


def prepare_marglik():
    def run(problem: Problem, log_likelihood, seed: int):
        model = ml.Model(log_likelihood, problem.prior, vectorized=True)
        try:
            z = ml.evidence(model, rng=seed, progress=False)
        except ml.UnreliableEstimate:
            return np.nan, np.nan
        return z.log_z, z.se

    # Imports are not timed, for any sampler.
    import arviz_stats.base  # noqa: F401

    import marglik.api.evidence
    import marglik.methods.auto  # noqa: F401

    return run


def prepare_nautilus():
    from nautilus import Sampler

    def run(problem: Problem, log_likelihood, seed: int):
        sampler = Sampler(
            problem.transform, log_likelihood, n_dim=problem.ndim, vectorized=True, seed=seed
        )
        sampler.run()
        return sampler.log_z, sampler.n_eff**-0.5

    return run


def prepare_dynesty():
    from dynesty import NestedSampler

    def run(problem: Problem, log_likelihood, seed: int):
        # dynesty has no vectorized mode.
        sampler = NestedSampler(
            lambda x: log_likelihood(x[None])[0],
            lambda u: problem.transform(u[None])[0],
            problem.ndim,
            rstate=np.random.default_rng(seed),
        )
        # It prints the point and a traceback when the cap stops it.
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            sampler.run_nested(print_progress=False)
        return sampler.results.logz[-1], sampler.results.logzerr[-1]

    return run


SAMPLERS = {"marglik": prepare_marglik, "nautilus": prepare_nautilus, "dynesty": prepare_dynesty}


def measure_sampler(sampler: str, family: str, d: int, seeds: range, cap: float) -> Outcome:
    """The root mean square error and the mean costs over `seeds`."""
    run, results, count, seconds = SAMPLERS[sampler](), [], 0, 0.0
    for seed in seeds:
        problem = make_problem(family, d, seed)
        start = time.process_time()

        def log_likelihood(x, problem=problem, start=start):
            nonlocal count
            count += len(x)
            if time.process_time() - start > cap:
                raise TimeLimitExceeded
            return problem.log_likelihood(x)

        try:
            log_z, se = run(problem, log_likelihood, seed)
        except TimeLimitExceeded:
            log_z = se = np.nan
        seconds += time.process_time() - start
        results.append((log_z - problem.log_z, se))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    megabytes = peak / (1e6 if sys.platform == "darwin" else 1e3)
    error, se = np.sqrt(np.mean(np.square(results), axis=0))
    return Outcome(error, se, count / len(seeds), seconds / len(seeds), megabytes)


def run_in_fresh_process(*arguments) -> Outcome:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure_sampler, *arguments).result()


def print_row(case: str, sampler: str, outcome: Outcome, ours: Outcome) -> None:
    errors = f"{outcome.error:.2g} | {outcome.se:.2g}" if outcome.finished else "unfinished | "
    ratios = (
        f"{outcome.n_evaluations / ours.n_evaluations:.1f}× | {outcome.seconds / ours.seconds:.0f}×"
    )
    print(
        f"| {case} | {sampler} | {errors} | {outcome.n_evaluations:,.0f} | {outcome.seconds:.2f} "
        f"| {outcome.megabytes:.0f} | {' | ' if outcome is ours else ratios} |",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", nargs="+", default=SMOOTH_CASES + HARD_CASES)
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--seeds", type=int, default=6, help="for marglik")
    parser.add_argument("--first-seed", type=int, default=2000, help="the peers' only seed")
    parser.add_argument("--cap", type=float, default=150, help="CPU seconds for nautilus")
    parser.add_argument("--dynesty-cap", type=float, default=30, help="CPU seconds for dynesty")
    options = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")
    caps = {} if options.no_peers else {"nautilus": options.cap, "dynesty": options.dynesty_cap}
    seeds = range(options.first_seed, options.first_seed + options.seeds)
    print(
        "| problem | sampler | error | reported | evaluations | CPU s | peak MB "
        "| evaluations / ours | CPU / ours |\n" + "|---" * 9 + "|"
    )
    gains: dict[str, list[tuple[float, float]]] = {}
    for case in options.only:
        family, _, d = case.partition(":")
        problem = family, int(d or 5)
        ours = run_in_fresh_process("marglik", *problem, seeds, np.inf)
        print_row(case, "marglik", ours, ours)
        for peer, cap in caps.items():
            theirs = run_in_fresh_process(peer, *problem, seeds[:1], cap)
            print_row("", peer, theirs, ours)
            if theirs.finished and peer == "nautilus":
                gain = theirs.n_evaluations / ours.n_evaluations, theirs.seconds / ours.seconds
                gains.setdefault("hard" if family in HARD else "smooth", []).append(gain)
    for kind, outcome in gains.items():
        (evaluations, seconds), minimum = stats.gmean(outcome), np.min(outcome, axis=0)
        print(
            f"\nOn the {len(outcome)} {kind} problems that nautilus finished, it took "
            f"{evaluations:.1f}× our evaluations (minimum {minimum[0]:.1f}×) and {seconds:.0f}× "
            f"our CPU time (minimum {minimum[1]:.0f}×), as geometric means."
        )


if __name__ == "__main__":
    main()
