"""The sample given its sufficient statistic."""

import itertools

import numpy as np
import pytest
from pytest import approx
from scipy import stats

import marglik as ml
from benchmarks.fit_coverage import TRUTHS

NAMES = ["bernoulli", "poisson", "normal", "exponential"]


def make_conditional(name, x):
    return ml.Family.named(name).conditional(x)


def test_bernoulli_arrangements_are_equally_likely():
    conditional = make_conditional("bernoulli", [1, 1, 0, 0, 0])
    assert conditional.probability == approx(1 / 10)
    _, counts = np.unique(conditional.sample(5000, rng=0), axis=0, return_counts=True)
    assert len(counts) == 10 and stats.chisquare(counts).pvalue > 0.001


def test_poisson_probabilities_are_multinomial():
    expected = stats.multinomial.pmf([3, 1, 4], 8, [1 / 3] * 3)
    assert make_conditional("poisson", [3, 1, 4]).probability == approx(expected)


def test_conditional_density_is_reciprocal_area():
    x = np.array([1.0, 2, 6])
    circle, triangle = 2 * np.pi * np.sqrt(3 * x.var()), np.sqrt(3) / 2 * x.sum() ** 2
    assert make_conditional("normal", x).probability == approx(1 / circle)
    assert make_conditional("exponential", x).probability == approx(1 / triangle)


@pytest.mark.parametrize("name", NAMES)
def test_conditional_preserves_statistic_and_test_size(name):
    rng = np.random.default_rng(0)
    samples = TRUTHS[name][1].rvs((150, 40), random_state=rng)
    conditional = make_conditional(name, samples[0])
    for draw in conditional.sample(3, rng):
        assert ml.sufficient_statistics(draw, name).statistics == approx(
            conditional.summary.statistics
        )
    tests = itertools.chain(*(make_conditional(name, x).test(99, rng).values() for x in samples))
    assert 0.04 < np.mean([test.p_value <= 0.1 for test in tests]) < 0.135


def test_conditional_detects_order_and_overdispersion():
    sorted_ones = make_conditional("bernoulli", [1] * 15 + [0] * 15).test(rng=0)
    assert sorted_ones["runs"].observed == 2 and sorted_ones["runs"].expected == approx(16, abs=0.3)
    assert max(test.p_value for test in sorted_ones.values()) < 0.01
    spread = make_conditional("poisson", stats.nbinom.rvs(2, 0.3, size=80, random_state=0)).test(
        rng=0
    )
    assert spread["dispersion"].p_value < 0.01 < spread["runs"].p_value


def test_conditional_raises_for_summary_or_unsupported_family():
    with pytest.raises(ml.InputError, match="discarded"):
        make_conditional("poisson", ml.sufficient_statistics([1, 2, 3], "poisson"))
    with pytest.raises(ml.InputError, match="known for"):
        make_conditional("gamma", [1, 2, 3])
