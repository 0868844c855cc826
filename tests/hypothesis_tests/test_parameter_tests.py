"""Correlations, proportions and meta-analyses, against reference values and mpmath."""

import math
import pickle

import mpmath
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import integrate, special, stats

import marglik as ml

SIDES = ("two-sided", "greater", "less")
BEM_T, BEM_N = [-0.15, 2.39, 2.42, 2.43], [100, 150, 97, 99]


@pytest.fixture(autouse=True)
def _set_high_precision():
    with mpmath.workdps(40):
        yield


def get_log_factor(test):
    return test.log_bayes_factor("alternative", "null").value


@pytest.mark.parametrize(
    ("alternative", "expected"), list(zip(SIDES, (1.485339, 2.163888, -2.055674), strict=True))
)
def test_correlation_matches_reference(reference_dir, alternative, expected):
    data = reference_dir / "designs" / "mtcars.csv"
    test = ml.run_correlation_test("mpg", "qsec", alternative=alternative, data=data)
    assert get_log_factor(test) == pytest.approx(expected, abs=2e-6)
    reported = ml.run_correlation_test(alternative=alternative, **test.statistics)
    assert get_log_factor(reported) == pytest.approx(expected, abs=2e-6)


@pytest.mark.parametrize(
    ("r", "n", "scale"),
    [
        (0.9, 3, 1),
        (-0.3, 29, 4),
        (0.6, 30, 1e-3),
        (1 - 1e-14, 5, 1 / 3),
        (0.999999, 400, 1 / 3),
        (2e-5, 10**10, 1 / 3),
    ],
)
def test_correlation_matches_the_closed_form(r, n, scale):
    a, half = 1 / mpmath.mpf(scale), mpmath.mpf(n - 1) / 2
    log_gamma = mpmath.loggamma
    expected = (
        log_gamma(a + 0.5)
        - log_gamma(a)
        + log_gamma(half + a)
        - log_gamma(half + a + 0.5)
        + mpmath.log(mpmath.hyp2f1(half, half, half + a + 0.5, mpmath.mpf(r) ** 2))
    )
    test = ml.run_correlation_test(r=r, n=n, scale=scale)
    assert get_log_factor(test) == pytest.approx(float(expected), abs=1e-7)


def test_correlation_far_against_its_side_matches_quadrature():
    r, n = mpmath.mpf("-0.99"), 2000

    def compute_likelihood(rho):
        series = mpmath.hyp2f1(0.5, 0.5, n - 0.5, (1 + rho * r) / 2)
        return (1 - rho**2) ** ((n - 1) / 2) * (1 - rho * r) ** (1.5 - n) * series

    integral = mpmath.quad(
        lambda rho: compute_likelihood(rho) * (1 - rho**2) ** 2 * 15 / 8,
        [0, 0.002, 0.03],
        method="gauss-legendre",
    )
    test = ml.run_correlation_test(r=-0.99, n=n, alternative="greater")
    expected = float(mpmath.log(integral / compute_likelihood(mpmath.mpf(0))))
    assert get_log_factor(test) == pytest.approx(expected, abs=1e-7)


def test_correlation_ignores_units_and_counts_missing_pairs():
    x, y = np.random.default_rng(0).normal(size=(2, 12))
    expected = ml.run_correlation_test(r=stats.pearsonr(x, y).statistic, n=12)
    test = ml.run_correlation_test([*(1e200 * x), np.nan], [*(1e-200 * (y + 1e4)), 0])
    assert get_log_factor(test) == pytest.approx(get_log_factor(expected), abs=1e-9)
    assert "1 row with a missing value" in test.notes[-1]
    null_density = stats.beta(5, 5, loc=-1, scale=2).logpdf(test.statistics["r"])
    assert test.results["null"].log_z == pytest.approx(null_density)


@pytest.mark.parametrize(
    ("alternative", "expected"), [("two-sided", -0.445166), ("less", 0.065551)]
)
def test_proportion_matches_reference(alternative, expected):
    test = ml.run_proportion_test(13, 32, alternative=alternative)
    assert get_log_factor(test) == pytest.approx(expected, abs=2e-6)


@pytest.mark.parametrize(
    ("successes", "trials"),
    [(0, 1), (0, 10**12), (7, 7), (13, 32), (5 * 10**11 + 10**6, 10**12), (10**6, 10**7)],
)
def test_proportion_with_a_uniform_prior_matches_the_beta_function(successes, trials):
    test = ml.run_proportion_test(successes, trials, scale=1)
    log_null = mpmath.log(mpmath.binomial(trials, successes)) - trials * mpmath.log(2)
    expected = -mpmath.log(trials + 1) - log_null
    assert get_log_factor(test) == pytest.approx(float(expected), abs=1e-7, rel=1e-13)
    assert test.results["null"].log_z == pytest.approx(float(log_null), abs=1e-7, rel=1e-13)
    low, high = stats.beta(successes + 1, trials - successes + 1).interval(0.95)
    assert test.estimate.interval == pytest.approx((low, high), abs=2e-3 * (high - low))


@pytest.mark.parametrize(("successes", "trials", "p"), [(3, 1000, 1e-4), (0, 500, 0.9)])
def test_proportion_one_sided_matches_quadrature(successes, trials, p):
    def compute_integrand(theta):
        proportion = special.expit(special.logit(p) + theta)
        log_masses = stats.binom.logpmf(successes, trials, [proportion, p])
        return 2 * math.exp(log_masses[0] - log_masses[1]) / (2 * math.cosh(theta) ** 2)

    expected = integrate.quad(compute_integrand, 0, 12, points=[0.02, 0.1, 3])[0]
    test = ml.run_proportion_test(successes, trials, p, alternative="greater")
    assert get_log_factor(test) == pytest.approx(math.log(expected), abs=1e-7)


def test_proportion_evidence_is_comparable_with_a_conjugate_model():
    uniform = ml.run_proportion_test(13, 32, scale=1).results["alternative"]
    conjugate = ml.conjugate.beta_binomial(successes=13, trials=32)
    comparison = ml.compare({"test": uniform, "conjugate": conjugate})
    assert comparison.log_bayes_factor("test", "conjugate").value == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize(
    ("alternative", "expected"), [("two-sided", 3.280181), ("greater", 3.973115)]
)
def test_meta_analysis_matches_reference(alternative, expected):
    test = ml.run_meta_analysis(BEM_T, BEM_N, alternative=alternative)
    assert get_log_factor(test) == pytest.approx(expected, abs=2e-6)
    assert test.notes == ()


def test_meta_analysis_of_mixed_designs_matches_the_noncentral_t():
    t, df, n_effective = np.array([2.1, -0.4, 1.7]), np.array([19, 40, 1]), [20, 440 / 42, 2]
    grid = np.linspace(-2, 2.5, 301)
    log_ratio = stats.nct.logpdf(t, df, grid[:, None] * np.sqrt(n_effective)) - stats.t.logpdf(
        t, df
    )
    expected = np.trapezoid(np.exp(log_ratio.sum(axis=1)) * stats.cauchy.pdf(grid, 0, 0.5), grid)
    test = ml.run_meta_analysis(t, [20, (20, 22), 2], scale=0.5)
    assert get_log_factor(test) == pytest.approx(math.log(expected), abs=1e-7)


@settings(max_examples=25)
@given(st.floats(-1e4, 1e4), st.integers(2, 10**9), st.floats(1e-3, 1e3), st.sampled_from(SIDES))
def test_meta_analysis_of_one_study_is_the_t_test(t, n, scale, alternative):
    expected = get_log_factor(ml.ttest(t=t, n=n, scale=scale, alternative=alternative))
    actual = get_log_factor(ml.run_meta_analysis([t], [n], scale, alternative))
    assert actual == pytest.approx(expected, abs=1e-5, rel=1e-9)


def test_meta_analysis_reads_mixed_designs_from_a_table():
    table = {"t": [2.1, -0.4], "n1": [40, 20], "n2": [None, 22]}
    test = ml.run_meta_analysis("t", ["n1", "n2"], data=table)
    assert test.statistics["n"] == ((40,), (20, 22))
    assert "'n2' is empty for 1 of 2 studies" in test.notes[0]


def test_meta_analysis_notes_heterogeneous_studies():
    assert "Cochran's Q" in ml.run_meta_analysis([6, -6], [100, 100]).notes[0]


@settings(max_examples=10)
@given(st.floats(-0.999999, 0.999999), st.integers(3, 10**9), st.floats(1e-3, 1e3))
def test_sides_average_to_the_two_sided_factor(r, n, scale):
    for run_test in (
        lambda side: ml.run_correlation_test(r=r, n=n, scale=scale, alternative=side),
        lambda side: ml.run_proportion_test(round(abs(r) * n), n, 0.3, scale, side),
    ):
        two_sided, *one_sided = (get_log_factor(run_test(side)) for side in SIDES)
        assert np.logaddexp(*one_sided) - math.log(2) == pytest.approx(two_sided, 1e-12, 1e-7)


def test_result_survives_pickling():
    test = ml.run_meta_analysis(BEM_T, BEM_N)
    expected = repr(test)
    assert repr(pickle.loads(pickle.dumps(test))) == expected


@pytest.mark.parametrize(
    ("run_test", "message"),
    [
        (lambda: ml.run_correlation_test([1, 2, 3], [2, 4, 6]), "exactly linear"),
        (lambda: ml.run_correlation_test([1, 2, 3], [5, 5, 5]), "'y' is constant"),
        (lambda: ml.run_correlation_test([1, 2, None], [2, 1, 6]), "3 complete pairs"),
        (lambda: ml.run_correlation_test([1, 2, 3], [2, 1]), "equal length"),
        (lambda: ml.run_correlation_test([1, 2, 3]), "two arrays"),
        (lambda: ml.run_correlation_test(r=1, n=10), "r is 1"),
        (lambda: ml.run_correlation_test(r=0.5), "n is None"),
        (lambda: ml.run_proportion_test(5, 4), "trials is 4"),
        (lambda: ml.run_proportion_test(0.4, 10), "successes is 0.4"),
        (lambda: ml.run_proportion_test(4, 10, p=50), "p is 50"),
        (lambda: ml.run_proportion_test(4, 10, alternative="more"), "choose from"),
        (lambda: ml.run_meta_analysis([1, 2], [10]), "n has length 1"),
        (lambda: ml.run_meta_analysis([], []), "1 to 2,000 studies"),
        (lambda: ml.run_meta_analysis([1, math.nan], [10, 10]), "index 1: t is nan"),
        (lambda: ml.run_meta_analysis([1, 2], [10, 1]), "index 1: A t test needs two"),
    ],
)
def test_invalid_input_raises(run_test, message):
    with pytest.raises(ml.InputError, match=message):
        run_test()
