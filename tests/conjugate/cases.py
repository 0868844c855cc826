"""Small conjugate models, each with its prior and likelihood written out independently."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import stats

from marglik import conjugate

X = np.array([4.9, 5.6, 5.1, 4.4, 5.8])
DESIGN = np.column_stack([np.ones(5), [-1.0, 0.5, 0.2, -0.7, 1.3]])
PRECISION = np.array([[30.0, 4.0], [4.0, 20.0]])


@dataclass(frozen=True)
class Case:
    """`build(rows)` is the model of some rows. Each prior is firm enough for Z(−3) to converge."""

    make: Callable
    data: tuple
    prior: dict
    known: dict
    log_likelihood: Callable  # of one row of parameters

    def arguments(self, rows):
        known = {name: np.asarray(v)[rows] if np.ndim(v) else v for name, v in self.known.items()}
        return [np.asarray(each)[rows] for each in self.data], known

    def build(self, rows=slice(None)):
        data, known = self.arguments(rows)
        return self.make(*data, **self.prior, **known)

    def __len__(self):
        return len(self.data[0])


def _case(make, data, prior, log_terms, **known):
    return Case(make, data, prior, known, lambda t: np.sum(log_terms(*data, t)))


TRIALS, EXPOSURE, SDS = [3, 4, 2], [1.0, 0.5, 2.0], [0.5, 1.0, 0.7, 2.0, 0.6]
CASES = {
    "bernoulli": _case(
        conjugate.beta_bernoulli,
        ([1, 1, 0, 1, 0],),
        {"a": 14, "b": 17},
        lambda x, t: stats.bernoulli.logpmf(x, t[0]),
    ),
    "binomial": _case(
        conjugate.beta_binomial,
        ([1, 3, 0],),
        {"a": 30, "b": 22},
        lambda x, t: stats.binom.logpmf(x, TRIALS, t[0]),
        trials=TRIALS,
    ),
    "categorical": _case(
        conjugate.dirichlet_categorical,
        ([0, 2, 2, 1],),
        {"alpha": [9, 6, 11]},
        lambda x, t: np.log(t[x]),
    ),
    "multinomial": _case(
        conjugate.dirichlet_multinomial,
        ([[1, 0, 2], [2, 1, 0]],),
        {"alpha": [15, 8, 12]},
        lambda x, t: stats.multinomial.logpmf(x, 3, t),
    ),
    "poisson": _case(
        conjugate.poisson_gamma,
        ([3, 1, 4],),
        {"shape": 40, "rate": 20},
        lambda x, t: stats.poisson.logpmf(x, t[0] * np.array(EXPOSURE)),
        exposure=EXPOSURE,
    ),
    "exponential": _case(
        conjugate.exponential_gamma,
        ([1.0, 0.2, 2.5],),
        {"shape": 16, "rate": 25},
        lambda x, t: stats.expon.logpdf(x, scale=1 / t[0]),
    ),
    "known precision": _case(
        conjugate.normal_known_precision,
        (X,),
        {"prior_mean": 5.0, "prior_precision": 90},
        lambda x, t: stats.norm.logpdf(x, t[0], 0.5),
        precision=4,
    ),
    "known sds": _case(
        conjugate.normal_known_precision,
        (X,),
        {"prior_mean": 5.0, "prior_sd": 0.12},
        lambda x, t: stats.norm.logpdf(x, t[0], SDS),
        sd=SDS,
    ),
    "known mean": _case(
        conjugate.normal_known_mean,
        (X,),
        {"shape": 12, "rate": 5},
        lambda x, t: stats.norm.logpdf(x, 5.0, t[0] ** -0.5),
        mean=5.0,
    ),
    "normal-gamma": _case(
        conjugate.normal_gamma,
        (X,),
        {"prior_mean": 5.0, "prior_count": 25, "shape": 14, "rate": 6},
        lambda x, t: stats.norm.logpdf(x, t[0], t[1] ** -0.5),
    ),
    "regression": _case(
        conjugate.linear_regression,
        (DESIGN, X),
        {"prior_mean": [5.0, 0.3], "prior_precision": PRECISION, "shape": 14, "rate": 3},
        lambda x, y, t: stats.norm.logpdf(y, x @ t[:2], t[2] ** -0.5),
    ),
}
