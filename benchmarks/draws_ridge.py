"""Log Z from a model and 4,000 exact draws of a thin curved ridge, which fitted densities miss.

python -m benchmarks.draws_ridge [--ndim D] [--width W] [--seeds N]
"""

import argparse

import numpy as np
from scipy import stats

import marglik as ml
from benchmarks.problems import Problem

HALF_WIDTH = 20


def make_ridge(ndim, seed, width=0.03):
    """Return a rotated problem in which each axis follows a sine of the one before it."""
    rotation = stats.ortho_group.rvs(ndim, random_state=seed)
    scales = np.r_[1, np.full(ndim - 1, width)]

    def sample(count, rng):
        points = rng.normal(0, scales, (count, ndim))
        for axis in range(1, ndim):
            points[:, axis] += 1.5 * np.sin(1.5 * points[:, axis - 1])
        return points @ rotation

    def log_likelihood(values):
        residuals = values @ rotation.T
        residuals[:, 1:] -= 1.5 * np.sin(1.5 * residuals[:, :-1])
        return -0.5 * ((residuals / scales) ** 2 + np.log(2 * np.pi * scales**2)).sum(axis=1)

    prior = [stats.uniform(-HALF_WIDTH, 2 * HALF_WIDTH)] * ndim
    return Problem(log_likelihood, prior, None, -ndim * np.log(2 * HALF_WIDTH), sample)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ndim", type=int, default=8)
    parser.add_argument("--width", type=float, default=0.03)
    parser.add_argument("--seeds", type=int, default=20)
    options = parser.parse_args()
    print("| seed | method | evaluations | error | se |")
    for seed in range(options.seeds):
        problem = make_ridge(options.ndim, seed, options.width)
        draws = problem.sample(4000, np.random.default_rng(seed))
        try:
            result = ml.evidence(problem.model(), draws, rng=seed + 10**6, progress=False)
            method = result.method
        except ml.UnreliableEstimate as error:
            result = error.estimate
            method = "failed: " + ", ".join(c.name for c in result.checks if not c.passed)
        row = f"{result.n_evaluations:,} | {result.log_z - problem.log_z:.3f} | {result.se:.3f}"
        print(f"| {seed} | {method} | {row} |", flush=True)


if __name__ == "__main__":
    main()
