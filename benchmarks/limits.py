"""Where the search begins to miss a narrow peak that holds half the evidence.

    python -m benchmarks.limits [TABLE ...] [--seeds 5]

The other half is a standard normal, and the prior is a box 20 standard deviations each way. A miss
is a wrong answer that passed every check. The table "round" is of 2 to 8 round modes,
"lines" of one narrow line in sparse data, and "periods" of a sinusoid among 3,000 frequencies.
"""

import argparse
from collections.abc import Callable

import numpy as np
from scipy import stats

import marglik as ml
from benchmarks.problems.hard import make_modes
from benchmarks.problems.narrow_signals import build_period_search, build_sparse_line
from benchmarks.problems.problem import log_normal

HALF_WIDTH = 20
WITHIN = (0.3, 0.1, 0.03, 0.01, 1e-3, 1e-4)
APART = (0.8, 0.6, 0.4, 0.25, 0.1)
LINES = [("separate", width) for width in (0.03, 0.01, 0.003)]
LINES += [("log_prior", 0.01), ("log_density", 0.01)]
PERIODS = [(form, probit) for form in ("separate", "log_density") for probit in (0.5, 3.3)]


def is_wrong(model: ml.Model, log_z: float, seed: int) -> bool:
    try:
        z = ml.evidence(model, rng=seed, progress=False)
    except ml.UnreliableEstimate:
        return False
    return abs(z.log_z - log_z) > 5 * z.se


def is_missed(d: int, distance: float | None, width: float, seed: int) -> bool:
    """With no `distance`, both centres are drawn from the middle half of the box."""
    rng = np.random.default_rng(seed)
    broad, narrow = rng.uniform(-HALF_WIDTH / 2, HALF_WIDTH / 2, (2, d))
    if distance is not None:
        narrow = broad + distance * narrow / np.linalg.norm(narrow)
    model = ml.Model(
        lambda x: np.logaddexp(log_normal(x - broad), log_normal(x - narrow, width)) - np.log(2),
        [stats.uniform(-HALF_WIDTH, 2 * HALF_WIDTH)] * d,
        vectorized=True,
    )
    return is_wrong(model, -d * np.log(2 * HALF_WIDTH), seed)


def print_round_mode_table(n_seeds: int) -> None:
    print("\n| d | runs | misses |\n|---|---|---|")
    for d in (5, 10, 15, 20):
        problems = [
            make_modes(d, np.random.default_rng([s, d]), np.eye(d), d) for s in range(n_seeds)
        ]
        count = sum(is_wrong(p.model(), p.log_z, seed) for seed, p in enumerate(problems))
        print(f"| {d} | {n_seeds} | {count} |", flush=True)


def print_narrow_mode_table(
    rows: list[tuple[int, float | None]], widths: tuple[float, ...], n_seeds: int
) -> None:
    print(f"\n| d | distance | {' | '.join(f'width {width:g}' for width in widths)} |")
    print("|---" * (2 + len(widths)) + "|")
    for d, distance in rows:
        counts = [sum(is_missed(d, distance, w, seed) for seed in range(n_seeds)) for w in widths]
        print(f"| {d} | {distance or 'apart'} | {' | '.join(map(str, counts))} |", flush=True)


def print_signal_table(build: Callable, column: str, rows: list[tuple], n_seeds: int) -> None:
    print(f"\n| prior | {column} | runs | misses |\n|---|---|---|---|")
    for form, value in rows:
        problems = {seed: build(value, seed, form) for seed in range(1000, 1000 + n_seeds)}
        count = sum(is_wrong(p.model, p.log_z, seed) for seed, p in problems.items())
        print(f"| {form} | {value} | {n_seeds} | {count} |", flush=True)


TABLES = {
    "within": lambda n: print_narrow_mode_table(
        [(d, distance) for d in (1, 2, 5, 10, 20) for distance in (0.5, 2.0)], WITHIN, n
    ),
    "apart": lambda n: print_narrow_mode_table([(d, None) for d in (3, 5, 10, 20)], APART, n),
    "round": lambda n: print_round_mode_table(6 * n),
    "lines": lambda n: print_signal_table(build_sparse_line, "width", LINES, 8 * n),
    "periods": lambda n: print_signal_table(build_period_search, "probit", PERIODS, 2 * n),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("tables", nargs="*", choices=TABLES)
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    for name in options.tables or TABLES:
        TABLES[name](options.seeds)


if __name__ == "__main__":
    main()
