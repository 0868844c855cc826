"""Do coaching effects differ between schools? A hierarchical model, with vectorized likelihoods.

The data are from Rubin (1981), "Estimation in parallel randomized experiments", Journal of
Educational Statistics 6.

    marglik compare examples/eight_schools.py:pooled examples/eight_schools.py:varying
"""

import numpy as np
from scipy import stats

import marglik as ml

effect = np.array([28, 8, -3, 7, -1, 1, 18, 12])
se = np.array([15, 10, 16, 11, 9, 11, 10, 18])
hyperprior = {"mu": stats.norm(0, 5), "tau": stats.halfcauchy(scale=5)}


def log_likelihood(theta):
    """`theta` has a row for each point, and a column for each school."""
    return stats.norm.logpdf(effect, theta, se).sum(axis=1)


pooled = ml.Model(lambda mu: log_likelihood(mu[:, None]), {"mu": hyperprior["mu"]}, vectorized=True)

varying = ml.Model(
    lambda mu, tau, z: log_likelihood(mu[:, None] + tau[:, None] * z),
    {**hyperprior, "z": stats.norm()},
    shapes={"z": 8},
    vectorized=True,
)

# The same model, with each school's effect as a parameter. Its funnel takes more evaluations.
centred = ml.Model(
    lambda mu, tau, theta: log_likelihood(theta),
    {**hyperprior, "theta": lambda mu, tau: stats.norm(mu, tau)},
    shapes={"theta": 8},
    vectorized=True,
)
model = varying

if __name__ == "__main__":
    print(ml.compare({"pooled": pooled, "varying": varying}, rng=1))
