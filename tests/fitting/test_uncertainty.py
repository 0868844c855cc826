"""Intervals, the method of moments and goodness of fit."""

import numpy as np
import pytest
from pytest import approx
from scipy import optimize, stats

import marglik as ml
from benchmarks.fit_coverage import TRUTHS, compute_coverage, is_accepted, make_family

X = np.array([1.0, 2, 3, 4, 10])
GAMMA = np.random.default_rng(0).gamma(2, 3, 60)


def test_normal_profile_has_its_closed_form():
    half_width = np.sqrt(10 * np.expm1(stats.chi2.ppf(0.9, 1) / 5))
    assert ml.fit(X, "normal").interval(0.9, "profile")["mean"] == approx(
        (4 - half_width, 4 + half_width)
    )
    assert ml.fit(X, "normal").interval(method="wald")["sd"] == approx((1.202314, 5.122242))


def test_profile_interval_can_be_unbounded():
    x = stats.t.ppf(np.arange(0.5, 60) / 60, 6)
    fit = ml.fit(x, "student_t")
    assert 2 * (fit.log_likelihood - ml.fit(x, "normal").log_likelihood) < 3.84
    low, high = fit.interval()["df"]
    assert 1 < low < fit.params["df"] < high == np.inf


def test_quantile_profile_against_a_reparameterized_likelihood():
    fit = ml.fit(GAMMA, "gamma")
    actual = fit.quantile(0.1, method="profile")
    assert actual == approx(fit.distribution.ppf(0.1))
    for end in actual.interval:

        def compute_loss(shape, end=end):
            return -stats.gamma.logpdf(GAMMA, shape, scale=end / stats.gamma.ppf(0.1, shape)).sum()

        best = optimize.minimize_scalar(compute_loss, bounds=(0.5, 10))
        assert 2 * (fit.log_likelihood + best.fun) == approx(3.841459, abs=1e-3)


def test_quantile_standard_error():
    assert ml.fit(X, "normal").quantile(stats.norm.cdf(2)).se == approx(np.sqrt(2 + 4), rel=1e-5)


def test_bootstrap_recovers_the_exact_interval_of_a_rate():
    fit = ml.fit(X, "exponential")
    exact = stats.gamma.ppf([0.1, 0.9], 5) / X.sum()
    assert fit.interval(0.8, "bootstrap", n_resamples=1999, rng=0)["rate"] == approx(
        exact, rel=0.06
    )
    low, high = fit.quantile(0.5, method="bootstrap", n_resamples=199, rng=0).interval
    assert low < fit.quantile(0.5) < high


def test_bootstrap_of_censored_rows_agrees_with_the_standard_error():
    fit = ml.fit(np.minimum(GAMMA, 8), "exponential", upper=np.where(GAMMA < 8, GAMMA, np.inf))
    draws = fit.bootstrap(100, rng=0)["rate"]
    assert 0.5 < draws.std() / fit.se["rate"] < 1.1  # these data vary less than exponential ones


def test_profile_intervals_cover():
    rates = {}
    for name in TRUTHS:
        actual, failure_count = compute_coverage(name, 15, 100, methods=["profile"])
        assert failure_count <= 1
        rates[name] = np.mean(list(actual["profile"].values()))
    assert min(rates.values()) >= 11 / 15
    assert 0.92 < np.mean(list(rates.values())) < 0.98


@pytest.mark.parametrize("name", [name for name in TRUTHS if name not in ("pareto", "uniform")])
def test_interval_inverts_the_test(name):
    """The coverage benchmark inverts the test, so its figures are those of `interval`."""
    x = TRUTHS[name][1].rvs(30, random_state=3)
    fit = ml.fit(x, make_family(name))
    method = "profile" if fit.resolve_interval_method(None) == "exact" else "rstar"
    for parameter, (low, high) in fit.interval(method=method).items():
        for end, inward in ((low, 1), (high, -1)):
            step = inward * 0.002 * fit.se[parameter]
            assert is_accepted(fit, parameter, end + step, method == "rstar")
            assert not is_accepted(fit, parameter, end - step, method == "rstar")


@pytest.mark.parametrize("name", ["gamma", "weibull", "beta", "geometric", "inverse_gaussian"])
def test_wald_intervals_cover(name):
    actual, _ = compute_coverage(name, 400, 200, methods=["wald"])
    assert all(0.915 < rate < 0.98 for rate in actual["wald"].values())


def test_moment_errors_match_their_sampling_spread():
    samples = np.random.default_rng(1).gamma(2, 3, (2000, 1000))
    shapes = samples.mean(axis=1) ** 2 / samples.var(axis=1)
    fit = ml.fit(samples.ravel()[:200_000], "gamma", method="moments")
    assert fit.se["shape"] * np.sqrt(200) == approx(shapes.std(), rel=0.06)
    k = fit.params["shape"]
    best = k / (k * stats.loggamma.var(k) - 1)
    assert fit.efficiency["shape"] == approx(best / (2 * k * (k + 1)), rel=1e-5)


def test_moments_skip_third_order_for_symmetric_family():
    x = np.random.default_rng(3).standard_t(7, 500)
    fit = ml.fit(x + 100, "student_t", method="moments")
    assert fit.params["df"] == approx(4 + 6 / stats.kurtosis(x), rel=1e-5)
    assert "Order 3 adds no information" in fit.notes[0]


@pytest.mark.parametrize(
    ("x", "name", "message"),
    [
        ([0.1, 0.2, 0.15], "beta_alpha_2alpha", "no valid solution"),
        ([2, 3, 2, 3], "negative_binomial", "no valid solution"),
        (X, "cauchy", "finite moments"),
    ],
)
def test_moments_raise_without_solution(x, name, message):
    with pytest.raises(ml.InputError, match=message):
        ml.fit(x, name, method="moments")


def test_distances_agree_with_scipy():
    x = np.round(GAMMA) + 1  # with ties
    fit = ml.fit(x, "gamma")
    actual, u = fit.goodness().statistics, np.sort(fit.distribution.cdf(x))
    assert actual["ks"] == approx(stats.kstest(x, fit.distribution.cdf).statistic)
    assert actual["cvm"] == approx(stats.cramervonmises(x, fit.distribution.cdf).statistic)
    odd = 2 * np.arange(1, 61) - 1
    assert actual["ad"] == approx(-60 - odd @ (np.log(u) + np.log1p(-u[::-1])) / 60)


def test_simulated_p_values_allow_for_estimation():
    from_table = 0.886 / np.sqrt(60)  # Lilliefors's 5% point for the normal
    x = stats.gamma.ppf(np.arange(0.5, 60) / 60, 1.2)
    fit = ml.fit(x, "normal")
    actual = fit.goodness(199, rng=0)
    assert actual.statistics["ks"] > from_table and actual.p_values["ks"] < 0.05
    assert stats.kstest(x, fit.distribution.cdf).pvalue > 0.05
    assert ml.fit(GAMMA, "gamma").goodness(99, rng=0).p_values["ad"] > 0.05


def test_censored_distance_uses_kaplan_meier_or_turnbull():
    x, censored = np.minimum(GAMMA, np.linspace(2, 15, 60)), np.linspace(2, 15, 60) < GAMMA
    data = stats.CensoredData.right_censored(x, censored)
    fit, steps = ml.fit(data, "weibull"), stats.ecdf(data).cdf
    sides = [steps.evaluate(x[~censored] - gap) for gap in (0, 1e-9)] - fit.distribution.cdf(
        x[~censored]
    )
    assert fit.goodness().statistics["ks"] == approx(np.abs(sides).max())
    binned = ml.fit([0, 1, 2], "exponential", upper=[1, 2, np.inf], weights=[50, 30, 20])
    assert binned.goodness().statistics["ks"] == approx(binned.distribution.cdf(1) - 0.5)


def test_plot_of_large_censored_sample_has_few_artists():
    x = np.random.default_rng(0).exponential(size=20_000)
    fit = ml.fit(x, "exponential", upper=np.where(np.arange(len(x)) % 2, x, np.inf))
    left, right = fit.plot().axes
    assert len(left.patches) < 5 and len(right.lines[0].get_xdata()) <= 400


def test_profile_handles_parameter_dependent_support():
    x = stats.genextreme.rvs(0.3, 5, 2, size=40, random_state=np.random.default_rng(0))
    fit = ml.fit(x, "genextreme")
    for end in fit.interval(method="profile")["c"]:
        constrained = stats.genextreme.fit(x, fc=end, loc=5, scale=4)
        decrease = fit.log_likelihood - stats.genextreme.logpdf(x, *constrained).sum()
        assert 2 * decrease == approx(3.841459, abs=1e-3)
