"""Exact and r* intervals, against closed forms and conditional quadrature."""

import numpy as np
import pytest
from pytest import approx
from scipy import integrate, special, stats

import marglik as ml

X = np.array([1.0, 2, 3, 4, 10])
TEN = np.random.default_rng(0).weibull(1.5, 10)
TAILS = np.array([0.025, 0.975])


def test_normal_interval_is_exact():
    actual = ml.fit(X, "normal").interval()
    assert actual["mean"] == approx(stats.ttest_1samp(X, 0).confidence_interval())
    assert actual["sd"] == approx(np.sqrt(50 / stats.chi2.isf(TAILS, 4)))


def test_count_intervals_are_exact():
    actual = ml.fit(X, "binomial", fixed={"n": 10}).interval()["p"]
    assert actual == approx(stats.binomtest(20, 50).proportion_ci())
    low, high = ml.fit(X, "poisson").interval()["rate"]
    assert [stats.poisson.sf(19, 5 * low), stats.poisson.cdf(20, 5 * high)] == approx([0.025] * 2)
    low, high = ml.fit(X, "geometric").interval()["p"]
    assert [stats.nbinom.cdf(15, 5, low), stats.nbinom.sf(14, 5, high)] == approx([0.025] * 2)


@pytest.mark.parametrize(
    ("name", "fixed"),
    [
        ("normal", {"mean": 1}),
        ("normal", {"sd": 2}),
        ("lognormal", {}),
        ("exponential", {}),
        ("gamma", {"shape": 2}),
        ("inverse_gamma", {"shape": 2}),
        ("inverse_gaussian", {"mean": 1}),
        ("pareto", {"scale": 0.01}),
    ],
)
def test_rstar_reproduces_the_exact_interval(name, fixed):
    fit = ml.fit(TEN, name, fixed=fixed)
    for parameter, ends in fit.interval(method="rstar").items():
        expected = fit.interval(method="exact")[parameter]
        assert ends == approx(expected, abs=0.008 * np.ptp(expected))


@pytest.mark.parametrize(
    ("name", "truth", "distribution"),
    [
        ("pareto", {"shape": 3, "scale": 2}, stats.pareto(3, scale=2)),
        ("uniform", {"low": 1, "high": 3}, stats.uniform(1, 2)),
        ("inverse_gaussian", {"mean": 2, "shape": 4}, stats.invgauss(0.5, scale=4)),
    ],
)
def test_exact_intervals_cover_with_three_values(name, truth, distribution):
    samples = distribution.rvs((400, 3), random_state=0)
    intervals = [ml.fit(x, name).interval(0.5) for x in samples]
    for key, value in truth.items():
        coverage = np.mean([ends[key][0] <= value <= ends[key][1] for ends in intervals])
        assert coverage == approx(0.5, abs=0.075)


def test_rstar_at_a_low_level_excludes_the_estimate():
    fit = ml.fit(TEN, "normal")
    assert fit.interval(0.1, "rstar")["sd"] == approx(fit.interval(0.1)["sd"], rel=0.005)
    assert fit.interval(0.1, "rstar")["sd"][0] > fit.params["sd"]


@pytest.mark.parametrize("failure_count", [10, 7])
def test_weibull_shape_matches_the_conditional_interval(failure_count):
    """Lawless's exact conditional distribution of the shape, for a complete or type II sample."""
    x = np.minimum(np.sort(TEN), np.sort(TEN)[failure_count - 1])
    logs, is_failure = np.log(x), np.arange(10) < failure_count

    shapes = np.linspace(0, 10, 5001)
    normalizer = special.logsumexp(np.outer(shapes, logs), axis=1)
    tilt = np.exp(shapes * logs[is_failure].sum() - failure_count * normalizer)
    cdf = integrate.cumulative_trapezoid(shapes ** (failure_count - 2) * tilt, shapes, initial=0)
    expected = np.interp(TAILS, cdf / cdf[-1], shapes)
    fit = ml.fit(x, "weibull", upper=np.where(is_failure, x, np.inf))
    assert fit.interval()["shape"] == approx(expected, rel=0.015)


def test_normal_quantile_matches_the_noncentral_t():
    t = stats.nct.ppf(TAILS, 9, stats.norm.ppf(0.1) * np.sqrt(10))
    expected = TEN.mean() + t * stats.sem(TEN)
    assert ml.fit(TEN, "normal").quantile(0.1).interval == approx(expected, abs=0.02 * TEN.std())


def test_interval_method_must_apply():
    with pytest.raises(ml.InputError, match="No exact interval"):
        ml.fit(X, "gamma").interval(method="exact")
    with pytest.raises(ml.InputError, match="smooth interior maximum"):
        ml.fit(X, "uniform").interval(method="rstar")
