"""False-alarm rates and power of the checks in `ttest` and `regression`.

python -m benchmarks.false_alarms_models [variances effects nulls dispersion identifiers] [--runs N]
"""

import argparse
import math
from pathlib import Path

import numpy as np
from scipy import special, stats

import marglik as ml
from marglik.t_test.unequal_variances import (
    UnequalVariances,
    detect_inflated_evidence,
    detect_unequal_variances,
)
from marglik.tables.table import read_table

REFERENCE = Path(__file__).resolve().parents[2] / "shared" / "reference"
SIZES = [(3, 3), (5, 50), (10, 10), (10, 100), (30, 40), (200, 1000)]


def detect_switches(x, y):
    """Whether `ttest` would select unequal variances, for each row of `x` and `y`."""
    residuals = [group - group.mean(axis=1, keepdims=True) for group in (x, y)]
    sds = np.column_stack([group.std(axis=1, ddof=1) for group in (x, y)])
    sizes, differences = (x.shape[1], y.shape[1]), x.mean(axis=1) - y.mean(axis=1)
    rows = zip(*residuals, sds, differences, stats.ttest_ind(x, y, axis=1).statistic, strict=True)
    return np.array(
        [
            detect_unequal_variances([a, b], tuple(sd))
            or detect_inflated_evidence(UnequalVariances(sizes, tuple(sd), difference), t)
            for a, b, sd, difference, t in rows
        ]
    )


def measure_variances(rng, run_count):
    samplers = {
        "normal": rng.standard_normal,
        "uniform": rng.random,
        "t(5)": lambda shape: rng.standard_t(5, shape),
        "exponential": rng.standard_exponential,
    }
    for name, sample in samplers.items():
        rates = [
            detect_switches(*(sample((4 * run_count, n)) for n in sizes)).mean() for sizes in SIZES
        ]
        cells = (f"{sizes}: {rate:.2%}" for sizes, rate in zip(SIZES, rates, strict=True))
        print(f"variance switch, {name}:", ", ".join(cells))


def measure_effects(rng, run_count):
    """The switch rate with equal variances and a true effect size."""
    for effect in (0.5, 0.8, 2):
        samples = (
            [
                rng.normal(mean, 1, (run_count, n))
                for mean, n in zip((effect, 0), sizes, strict=True)
            ]
            for sizes in SIZES
        )
        rates = (
            f"{n}: {detect_switches(*pair).mean():.1%}"
            for n, pair in zip(SIZES, samples, strict=True)
        )
        print(f"variance switch, effect size {effect}:", ", ".join(rates))


def measure_nulls(rng, run_count):
    """The share of true nulls with BF > 3, where the first group has `ratio` times the sd."""
    for sizes, ratio in [
        ((10, 100), 4),
        ((10, 100), 3),
        ((10, 100), 2),
        ((20, 60), 3),
        ((5, 50), 4),
        ((5, 50), 2),
    ]:
        x, y = (
            rng.normal(0, sd, (4 * run_count, n)) for n, sd in zip(sizes, (ratio, 1), strict=True)
        )
        switched = detect_switches(x, y)
        welch, pooled = (
            stats.ttest_ind(x, y, axis=1, equal_var=e).statistic for e in (False, True)
        )
        # BF > 3 needs |t| > 2.1 at these sizes, which spares most of the quadratures.
        candidates = np.flatnonzero(np.abs(np.where(switched, welch, pooled)) > 2.1)
        tests = (ml.ttest(x[index], y[index]) for index in candidates)
        count = sum(t.log_bayes_factor("alternative", "null").value > math.log(3) for t in tests)
        rates = f"BF > 3 in {count / len(x):.2%}, switch in {switched.mean():.1%}"
        print(f"n {sizes}, sd ratio {ratio}: {rates}")


def fails_dispersion(formula, data, family):
    # `false_alarms_tables` counts the simulated values that resemble missing-value codes.
    options = ml.TableOptions(keep_values=("99", "999", "9999"))
    model = ml.regression(formula, data, family, table_options=options)
    return not all(check.passed for check in model.target.provenance.model_checks)


def measure_dispersion(rng, run_count):
    designs = [(8, 5, 1), (20, 0.3, 2), (146, 16, 1), (60, 2, 10), (500, 0.05, 1), (40, 1000, 3)]
    for family in ("poisson", "binomial"):
        total = 0
        for row_count, mean, predictor_count in designs:
            failures = 0
            for _ in range(run_count // 2):
                x = rng.normal(size=(predictor_count, row_count))
                data = {f"x{index}": column for index, column in enumerate(x)}
                right, linear = " + ".join(data), math.log(mean) + x[0] / 2
                if family == "poisson":
                    left, data["y"] = "y", rng.poisson(np.exp(linear))
                else:
                    left, data["n"] = "cbind(y, n - y)", rng.integers(1, 25, row_count)
                    data["y"] = rng.binomial(data["n"], special.expit(linear - 3))
                failures += fails_dispersion(f"{left} ~ {right}", data, family)
            total += failures
            rate = failures / (run_count // 2)
            print(f"dispersion, {family}, {row_count} rows, mean {mean}: {rate:.2%}")
        print(f"dispersion, {family}, overall: {total / (run_count // 2) / len(designs):.2%}")
    samples = (
        {"y": rng.negative_binomial(1.2, 1.2 / 17.2, 146), "x": rng.normal(size=146)}
        for _ in range(200)
    )
    detected = sum(fails_dispersion("y ~ x", data, "poisson") for data in samples)
    print(f"dispersion, negative binomial counts: {detected} of 200 detected")


def measure_identifiers(rng, run_count):
    """Use every numeric column of the reference tables as a predictor."""
    column_count, rejected = 0, []
    for path in sorted([*REFERENCE.glob("data/*.csv"), *REFERENCE.glob("designs/*.csv")]):
        table = read_table(path)
        for name in filter(table.is_numeric, table.names):
            column_count += 1
            try:
                ml.regression(
                    "noise ~ .", {"noise": rng.random(len(table)), name: table.get_numbers(name)}
                )
            except ml.InputError as error:
                rejected += [f"{path.name}: {name}"] * ("identifier" in str(error))
    print(f"identifiers, of {column_count} reference columns:", ", ".join(rejected))


def main():
    measurements = {
        "variances": measure_variances,
        "effects": measure_effects,
        "nulls": measure_nulls,
        "dispersion": measure_dispersion,
        "identifiers": measure_identifiers,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=list(measurements))
    parser.add_argument("--runs", type=int, default=1000)
    arguments = parser.parse_args()
    for name in arguments.names or measurements:
        measurements[name](np.random.default_rng(0), arguments.runs)


if __name__ == "__main__":
    main()
