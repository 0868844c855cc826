"""Evaluations and CPU time on the applied families, beside a tempered SMC baseline.

    python -m benchmarks.applied BASELINE.py [--seeds 3] [--first-seed 1000] [--only FAMILY ...]

BASELINE.py defines `estimate_evidence(prior, log_likelihood, periodic, seed)`, which returns a dict
with `z`, `se` and `n`. Both methods aim at a standard error of 0.02, in turn, on one thread.
"""

import argparse
import runpy
import time

import numpy as np
from scipy import stats
from threadpoolctl import threadpool_limits

from benchmarks.calibration import compute_evidence
from benchmarks.problems.applied import APPLIED_FAMILIES, make_applied_problem


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("baseline")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--first-seed", type=int, default=1000)
    parser.add_argument("--only", nargs="+", default=[*APPLIED_FAMILIES], choices=APPLIED_FAMILIES)
    options = parser.parse_args()
    run_baseline = runpy.run_path(options.baseline)["estimate_evidence"]
    threadpool_limits(1)
    # Imports are not timed.
    compute_evidence(make_applied_problem("pharmacokinetics", 0).make_model(), rng=0)
    import arviz_stats.base  # noqa: F401

    print(
        "| Family | d | `se` | Baseline's `se` | Difference, in se | Evaluations "
        "| Evaluation ratio | CPU time ratio | Parallel efficiency |\n" + "|---" * 9 + "|"
    )
    ratios = []
    for seed in range(options.first_seed, options.first_seed + options.seeds):
        for family in options.only:
            problem = make_applied_problem(family, seed)
            model, start = problem.make_model(), time.process_time()
            z, middle = compute_evidence(model, target_se=0.02, rng=seed), time.process_time()
            other = run_baseline(problem.prior, problem.log_likelihood, problem.periodic, seed)
            ratio = z.n_evaluations / other["n"], (middle - start) / (time.process_time() - middle)
            ratios += [ratio] if z.reliable and other["se"] <= 0.03 else []
            difference = (z.log_z - other["z"]) / np.hypot(z.se, other["se"])
            print(
                f"| {family} | {len(problem.prior)} | {z.se:.3f} | {other['se']:.3f} "
                f"| {difference:+.1f} | {z.n_evaluations:,} | {ratio[0]:.2f} | {ratio[1]:.2f} "
                f"| {z.search.parallel_efficiency if z.search else np.nan:.0%} |",
                flush=True,
            )
    evaluations, seconds = stats.gmean(ratios)
    print(f"Where both answered: {evaluations:.2f} of the evaluations, {seconds:.2f} of the time.")


if __name__ == "__main__":
    main()
