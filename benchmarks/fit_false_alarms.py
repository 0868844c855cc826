"""The false-alarm rates of the checks of `fit` on clean data.

python -m benchmarks.fit_false_alarms [--runs N]
"""

import argparse

import numpy as np

import marglik as ml
from marglik.families.summaries.input_digests import merge_inputs

POOL_SIZE = 300  # independent samples, from which the members of each merge are drawn

# For each case: the family, the number of samples merged, and a generator of one sample.
MERGES = {
    "Bernoulli, n = 5": ("bernoulli", 2, lambda rng: rng.binomial(1, 0.5, 5)),
    "Bernoulli, n = 8": ("bernoulli", 2, lambda rng: rng.binomial(1, 0.5, 8)),
    "Bernoulli, n = 200, p = 0.01": ("bernoulli", 2, lambda rng: rng.binomial(1, 0.01, 200)),
    "Bernoulli, n = 50, sorted": ("bernoulli", 2, lambda rng: np.sort(rng.binomial(1, 0.5, 50))),
    "Poisson, n = 3": ("poisson", 2, lambda rng: rng.poisson(2, 3)),
    "Poisson, n = 6, sorted": ("poisson", 2, lambda rng: np.sort(rng.poisson(1, 6))),
    "Poisson, n = 5, 20 samples": ("poisson", 20, lambda rng: rng.poisson(2, 5)),
    "ratings 1 to 5, n = 5": ("normal", 2, lambda rng: rng.integers(1, 6, 5)),
    "normal to 1 decimal, n = 2": ("normal", 2, lambda rng: rng.normal(size=2).round(1)),
}


def measure_merge_error_rate(family, sample_count, draw, runs, rng):
    """The fraction of merges of independent samples that raise as duplicates."""
    pool = [ml.sufficient_statistics(draw(rng), family).inputs for _ in range(POOL_SIZE)]
    error_count = 0
    for _ in range(runs):
        try:
            merge_inputs([pool[i] for i in rng.choice(POOL_SIZE, sample_count, replace=False)])
        except ml.InputError:
            error_count += 1
    return error_count / runs


def measure_rejections(runs, rng):
    """The fraction of normal samples whose ranking rejects the normal family."""
    samples = rng.normal(size=(runs, 30))
    rankings = (ml.rank(x, ["normal"], evidence=False, rng=rng) for x in samples)
    return np.mean([ranking.goodness.rejected for ranking in rankings])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=10_000)
    runs, rng = parser.parse_args().runs, np.random.default_rng(0)
    for case, (family, sample_count, draw) in MERGES.items():
        rate = measure_merge_error_rate(family, sample_count, draw, runs, rng)
        print(f"{case}: {rate:.2%} of merges raise", flush=True)
    print(f"goodness of fit: {measure_rejections(runs // 100, rng):.1%} rejected at the 5% level")
