"""Does the second of two sleeping drugs work better than the first?

The data are the extra hours that ten patients slept on each, from Cushny and Peebles, as given by
Student (1908), "The probable error of a mean", Biometrika 6.

    marglik compare examples/sleep.py:no_difference examples/sleep.py:different
"""

import numpy as np
from scipy import stats

import marglik as ml

first = np.array([0.7, -1.6, -0.2, -1.2, -0.1, 3.4, 3.7, 0.8, 0.0, 2.0])
second = np.array([1.9, 0.8, 1.1, 0.1, -0.1, 4.4, 5.5, 1.6, 4.6, 3.4])
gain = second - first


def log_likelihood(sigma, effect=0.0):
    """`effect` is the mean gain in standard deviations. Every constant is kept."""
    squares = np.sum((gain / sigma - effect) ** 2)
    return -squares / 2 - len(gain) * np.log(sigma * np.sqrt(2 * np.pi))


sigma = stats.loguniform(0.01, 100)
no_difference = ml.Model(log_likelihood, {"sigma": sigma})
different = ml.Model(log_likelihood, {"sigma": sigma, "effect": stats.cauchy(0, 0.707)})
second_better = ml.Model(log_likelihood, {"sigma": sigma, "effect": stats.halfcauchy(0, 0.707)})
model = different

if __name__ == "__main__":
    print(ml.compare({"no difference": no_difference, "different": different}, rng=1))
