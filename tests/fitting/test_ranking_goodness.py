"""The goodness-of-fit test of a ranking's best family."""

import numpy as np
import pytest
from pytest import approx
from scipy import stats

import marglik as ml
from marglik.fitting import goodness_test

LEVELS = np.arange(0.5, 100) / 100


def test_ranking_reports_that_its_best_family_is_rejected():
    ranking = ml.rank(stats.t.ppf(LEVELS, 1.5), ["normal", "gumbel"], evidence=False, rng=0)
    assert (ranking.goodness.p_value, ranking.goodness.rejected) == (0.001, True)
    assert "normal is rejected" in repr(ranking)


def test_goodness_matches_the_tabulated_p_value():
    x = stats.gamma.ppf(LEVELS, 10)
    test = ml.rank(x, ["normal"], evidence=False, rng=0).goodness
    # D'Agostino and Stephens's approximation for a normal with both parameters estimated.
    adjusted = test.distance * (1 + 0.75 / 100 + 2.25 / 100**2)
    assert 0.34 < adjusted < 0.6 and test.n_simulations < 200
    assert test.p_value == approx(np.exp(0.9177 - 4.279 * adjusted - 1.38 * adjusted**2), rel=0.4)


@pytest.mark.parametrize("kind", ["right", "left", "bins"])
def test_goodness_simulates_censoring(kind):
    x = stats.expon.ppf(LEVELS)
    low, high = {
        "right": (np.minimum(x, 1), np.where(x < 1, x, np.inf)),
        "left": (np.where(x > 1, x, -np.inf), np.maximum(x, 1)),
        "bins": (np.floor(x), np.floor(x) + 1),
    }[kind]
    ranking = ml.rank(low, ["exponential"], upper=high, evidence=False, rng=0)
    sample = ranking.best.rows
    simulated = goodness_test._build_censoring(sample, np.random.default_rng(0))(x)
    assert simulated.censoring_counts == sample.censoring_counts
    assert ranking.goodness.p_value > 0.5


def test_goodness_subsamples_large_data():
    counts = np.round(1e5 * stats.poisson.pmf(np.arange(15), 3))
    ranking = ml.rank(np.arange(15), ["poisson"], weights=counts, evidence=False, rng=0)
    assert ranking.goodness.statistic == "cvm" and not ranking.goodness.rejected
    assert "on a random 5,000 values" in repr(ranking)


def test_ranking_reports_why_goodness_is_untested():
    ranking = ml.rank(ml.sufficient_statistics(LEVELS, "normal"), ["normal"], evidence=False)
    assert ranking.goodness is None and "not tested. Sufficient statistics" in repr(ranking)
