"""The forms that data may take, what results record of them, and what raises."""

import pickle
import re

import numpy as np
import pytest
from scipy import stats

import marglik as ml
from marglik import conjugate as c
from tests.conjugate.cases import CASES, DESIGN, X

GAMMA = {"shape": 2, "rate": 1}
NORMAL = {"sd": 0.5, "prior_sd": 3}
BOTH = {"prior_count": 0.5, **GAMMA}
LINEAR = {"prior_mean": [4, 0], "prior_precision": 0.1, **GAMMA}
MOMENTS = {"n": 5, "sample_mean": X.mean(), "sum_of_squares": 5 * X.var()}
PRODUCTS = {"n": 5, "xtx": DESIGN.T @ DESIGN, "xty": DESIGN.T @ X, "yty": X @ X}


@pytest.mark.parametrize(
    ("make", "prior", "data", "statistics"),
    [
        (c.beta_bernoulli, {}, ([True, True, False],), {"successes": 2, "failures": 1}),
        (c.beta_binomial, {"trials": 10}, ([3],), {"successes": 3}),
        (c.dirichlet_categorical, {"categories": 3}, ([2, 0, 2],), {"counts": [1, 0, 2]}),
        (c.dirichlet_categorical, {"categories": ["b", "a"]}, (list("aab"),), {"counts": [1, 2]}),
        (c.exponential_gamma, GAMMA, (X,), {"n": 5, "total": X.sum()}),
        (c.normal_known_precision, NORMAL, (X,), MOMENTS),
        (c.normal_known_mean, {"mean": 5, **GAMMA}, (X,), MOMENTS),
        (c.normal_known_mean, {"mean": 0, **GAMMA}, (X,), {"n": 5, "sum_of_squares": X @ X}),
        (c.normal_gamma, BOTH, (X,), MOMENTS),
        (c.linear_regression, LINEAR, (DESIGN, X), PRODUCTS),
    ],
)
def test_sufficient_statistics_match_raw_data(make, prior, data, statistics):
    models = {
        "raw": make(*data, **prior),
        "statistics": make(**statistics, **prior),
        "updated": make(**prior).update(**statistics),
    }
    assert list(ml.compare(models).probabilities.values()) == pytest.approx([1 / 3] * 3)


@pytest.mark.parametrize(
    ("make", "prior", "data", "family"),
    [
        (c.beta_bernoulli, {}, [1, 0, 1, 1], "bernoulli"),
        (c.poisson_gamma, {"exposure": 2, **GAMMA}, [3, 1, 4], "poisson"),
        (c.exponential_gamma, GAMMA, X, "exponential"),
        (c.normal_known_precision, NORMAL, X, "normal"),
        (c.normal_gamma, BOTH, X, "normal"),
    ],
)
def test_summaries_update_a_model(make, prior, data, family):
    raw = make(data, **prior)
    summed = make(ml.sufficient_statistics(data[:2], family), **prior)
    summed = summed.update(ml.sufficient_statistics(data[2:], family))
    assert summed.log_z == pytest.approx(raw.log_z, rel=1e-12)
    assert summed.target.provenance.data == raw.target.provenance.data


def test_a_total_or_a_mean_alone_has_the_same_posterior_and_its_own_evidence():
    total, counts = c.poisson_gamma(total=8, n=3, **GAMMA), c.poisson_gamma([3, 1, 4], **GAMMA)
    assert total.posterior_parameters == counts.posterior_parameters
    assert total.log_z == pytest.approx(stats.nbinom.logpmf(8, 2, 1 / 4))
    mean = c.normal_known_precision(n=5, sample_mean=X.mean(), **NORMAL)
    raw = c.normal_known_precision(X, **NORMAL)
    assert mean.posterior_parameters == pytest.approx(raw.posterior_parameters)
    assert mean.log_z == pytest.approx(stats.norm.logpdf(X.mean(), 0, np.sqrt(9 + 0.05)))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (c.beta_bernoulli(successes=3, failures=7), c.beta_binomial(successes=3, failures=7)),
        (c.beta_binomial([3], trials=10), c.beta_binomial([3], trials=20)),
        (c.beta_binomial([1, 2], trials=5), c.beta_binomial([3], trials=10)),
        (c.dirichlet_categorical(counts=[1, 2, 3]), c.dirichlet_multinomial([1, 2, 3])),
        (c.dirichlet_multinomial([[1, 2], [3, 0]]), c.dirichlet_multinomial([[2, 1], [2, 1]])),
        (c.poisson_gamma([3, 1, 4], **GAMMA), c.poisson_gamma(total=8, n=3, **GAMMA)),
        (c.poisson_gamma([3, 1, 4], **GAMMA), c.exponential_gamma([3, 1, 4], **GAMMA)),
        (c.normal_gamma(X + 1, **BOTH), c.normal_gamma(**MOMENTS, **BOTH)),
        (c.normal_gamma(X, **BOTH), c.normal_known_precision(n=5, sample_mean=5.16, **NORMAL)),
    ],
)
def test_compare_raises_for_different_data(first, second):
    with pytest.raises(ml.InputError, match=r"cannot be compared|computed on different data"):
        ml.compare({"first": first, "second": second})


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: c.beta_bernoulli([1, 0, 2]), "data[2] is 2; pass 0 or 1"),
        (lambda: c.beta_bernoulli([1, np.nan]), "data[1] is nan"),
        (lambda: c.beta_bernoulli([1, None]), "data[1] is nan"),
        (lambda: c.beta_bernoulli([1, "yes"]), "index 1 is 'yes'"),
        (lambda: c.beta_bernoulli(np.ma.array([1, 1], mask=[0, 1])), "data[1] is nan"),
        (lambda: c.beta_bernoulli([1], a=0), "a is 0; pass a finite number above zero"),
        (lambda: c.beta_bernoulli([1], b=[[1, 2], [3, -4]]), "b[1, 1] is -4"),
        (lambda: c.beta_bernoulli(successes=2.5, failures=1), "successes is 2.5"),
        (lambda: c.beta_bernoulli(successes=2), "failures is missing"),
        (lambda: c.beta_bernoulli([1], successes=1, failures=0), "not both"),
        (lambda: c.beta_bernoulli([1], a=[1, 2], b=[1, 2, 3]), "a (2,), b (3,)"),
        (lambda: c.beta_bernoulli(np.ones((3, 2))), "shape (3, 2)"),
        (lambda: c.beta_binomial([1, 6], trials=5), "data[1] is 6"),
        (lambda: c.beta_binomial([1, 2]), "trials is missing"),
        (lambda: c.beta_binomial(successes=1, failures=2, trials=4), "trials is 4"),
        (lambda: c.beta_binomial([1, 2], trials=[3, 4]).update([1, 2]), "Pass trials= again"),
        (lambda: c.dirichlet_categorical([0, 3], [1, 1, 1]), "data[1] is 3"),
        (lambda: c.dirichlet_categorical([0, 1]), "Pass categories"),
        (lambda: c.dirichlet_categorical(["a", "z"], categories=["a", "b"]), "data[1] is 'z'"),
        (lambda: c.dirichlet_multinomial([[1, 2], [3, -1]]), "counts[1, 1] is -1"),
        (lambda: c.dirichlet_multinomial([1, 2]).update([1, 2, 3]), "alpha 2, counts 3"),
        (lambda: c.poisson_gamma([1, 1.5], **GAMMA), "data[1] is 1.5"),
        (lambda: c.poisson_gamma([1, 1], exposure=[1, 0], **GAMMA), "exposure[1] is 0"),
        (lambda: c.poisson_gamma([1], **GAMMA).update([2], shape=3), "prior's shape"),
        (lambda: c.exponential_gamma([1, -0.5], **GAMMA), "data[1] is -0.5"),
        (lambda: c.normal_gamma([1, np.inf], **BOTH), "data[1] is inf"),
        (lambda: c.normal_gamma([1e200], **BOTH), "data[0] is 1e+200"),
        (lambda: c.normal_gamma(ml.sufficient_statistics(X, "gamma"), **BOTH), "'gamma'"),
        (lambda: c.normal_known_precision(X, sd=1, precision=1, prior_sd=1), "one of precision"),
        (lambda: c.normal_known_precision(X, sd=1, prior_precision=-1), "prior_precision is -1"),
        (lambda: c.linear_regression(DESIGN[:4], X, **LINEAR), "each of 5 responses"),
        (lambda: c.linear_regression(DESIGN * [1, np.nan], X, **LINEAR), "design[0, 1] is nan"),
        (lambda: c.linear_regression(**PRODUCTS | {"yty": 1}, **LINEAR), "negative sum"),
        (lambda: c.linear_regression(prior_precision=[[1, 2], [2, 1]], **GAMMA), "not positive"),
        (lambda: c.linear_regression(DESIGN, X, **LINEAR).predictive, "model.predict(design)"),
        (lambda: c.beta_bernoulli([1]).interval(95), "level is 95"),
        (lambda: ml.evidence(c.beta_bernoulli([1], a=[1, 2])), "batch of models"),
    ],
)
def test_invalid_input_error_names_the_value(build, message):
    with pytest.raises(ml.InputError, match=re.escape(message)):
        build()


@pytest.mark.parametrize(
    "name", ["bernoulli", "poisson", "known mean", "known sds", "normal-gamma"]
)
def test_settings_broadcast(name):
    case, factors = CASES[name], np.array([[0.1], [1.0], [3.0]])
    data, known = case.arguments(slice(None))
    *_, first, second = case.prior

    def figures(by_row, by_column):
        prior = case.prior | {first: case.prior[first] * by_row}
        model = case.make(*data, **prior | {second: prior[second] * by_column}, **known)
        model = model.update(*data, **known)
        variance = ml.estimator_variance(model, "harmonic_mean")
        low = next(iter(model.interval().values()))[0]
        return [model.log_z, variance.variance(10, log=True), variance.draws_needed(), low]

    together = np.array(figures(factors, factors.T))
    for i, j in np.ndindex(3, 3):
        assert together[:, i, j] == pytest.approx(figures(factors[i, 0], factors[j, 0]), rel=1e-12)


def test_a_model_is_unchanged_by_updates_and_by_its_arguments():
    a, exposure = np.array(2.0), np.array(2.0)
    model = c.poisson_gamma([3], shape=a, rate=1, exposure=exposure)
    before = model.log_z, model.update([1]).log_z
    a += 1
    exposure += 1
    assert (model.log_z, model.update([1]).log_z) == before
    assert pickle.loads(pickle.dumps(model)).log_z == before[0]


def test_another_prior_on_the_same_likelihood():
    other = c.beta_bernoulli([1, 1, 0]).with_prior({"p": stats.beta(3, 2)})
    assert ml.evidence(other, rng=0).log_z == pytest.approx(-2.16905370037, abs=1e-4)


@pytest.mark.parametrize("name", ["poisson", "multinomial", "normal-gamma", "regression"])
def test_the_prior_attribute_is_the_joint_prior(name):
    model = CASES[name].build()
    z = ml.evidence(model.with_prior(model.prior), method="mean_likelihood", n_draws=500, rng=0)
    assert z.log_z == pytest.approx(model.log_z, abs=4 * z.se)
