"""Problems with exact answers, each generated from a family, a dimension and a seed."""

import numpy as np

from benchmarks.problems import hard, smooth
from benchmarks.problems.problem import Problem, sample_rotation

SMOOTH = {
    f.__name__.removeprefix("make_"): f
    for f in (
        smooth.make_beta_bernoulli,
        smooth.make_regression,
        smooth.make_rates,
        smooth.make_normal,
    )
}
HARD = {
    f.__name__.removeprefix("make_"): f
    for f in (
        hard.make_student, hard.make_bananas, hard.make_funnel, hard.make_modes, hard.make_eggbox,
        hard.make_shells, hard.make_log_gamma, hard.make_ordered, hard.make_nested_peak,
        hard.make_heavy_tails, hard.make_broad_component,
    )
}  # fmt: skip
COORDINATES = ("plain", "permuted", "rotated")


def make_problem(family: str, d: int, seed: int) -> Problem:
    """A hard family's coordinates cycle through `COORDINATES` with the seed."""
    rng = np.random.default_rng([seed, d])
    if family in SMOOTH:
        return SMOOTH[family](d, rng)
    rotations = np.eye(d), rng.permutation(np.eye(d)), sample_rotation(d, rng)
    return HARD[family](d, rng, rotations[seed % len(COORDINATES)])
