"""Estimates against worked values, published fits and SciPy's densities."""

import subprocess
import sys

import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy import stats

import marglik as ml
from benchmarks.fit_coverage import TRUTHS, make_family

X = np.array([1.0, 2, 3, 4, 10])


def get_values(mapping):
    return list(mapping.values())


def test_fit_normal_matches_closed_form():
    fit = ml.fit(X, "normal")
    assert fit.params == approx({"mean": 4, "sd": 3.162278})
    assert get_values(fit.se) == approx([1.414214, 1])


@pytest.mark.parametrize("unit", [1, 1e9, 1e-9])
def test_fit_gamma_is_scale_equivariant(unit):
    fit = ml.fit(X * unit, "gamma")
    assert fit.params == approx({"shape": 1.872610, "scale": 2.136056 * unit}, abs=0, rel=1e-6)
    assert get_values(fit.se) == approx([1.095211, 1.431096 * unit], abs=0, rel=1e-6)
    by_moments = ml.fit(X * unit, "gamma", method="moments")
    assert get_values(by_moments.params) == approx([1.6, 2.5 * unit], abs=0, rel=1e-8)


def test_fit_weibull_raises_with_free_location():
    assert get_values(ml.fit(X, "weibull").params) == approx([1.3644, 4.4064], abs=1e-4)
    with pytest.raises(ml.InputError, match="unbounded"):
        ml.fit(X, stats.weibull_min)
    assert ml.fit(X, "weibull_min", fixed={"loc": 0}).params["c"] == approx(1.3644, abs=1e-4)


def test_fit_reports_information_criteria():
    fit = ml.fit(X, "exponential")
    assert (fit.log_likelihood, fit.bic, fit.aic) == approx((-11.931472, 25.472382, 25.862944))


def test_fit_accepts_weighted_bins():
    low, high, counts = np.array([0, 1, 2]), np.array([1, 2, np.inf]), [50, 30, 20]
    weighted = ml.fit(low, "exponential", upper=high, weights=counts)
    rows = stats.CensoredData.interval_censored(np.repeat(low, counts), np.repeat(high, counts))
    repeated = ml.fit(rows, "exponential")
    assert weighted.params["rate"] == approx(0.762140, abs=1e-6)
    assert (repeated.params, repeated.se) == (approx(weighted.params), approx(weighted.se))
    assert repeated.summary.data == weighted.summary.data
    with pytest.raises(ml.InputError, match="regroups"):
        ml.fit(stats.CensoredData.interval_censored(low, high), "exponential", weights=counts)


def test_fit_count_interval_includes_both_endpoints():
    fit = ml.fit([0, 1, 3], "poisson", upper=[0, 2, np.inf], weights=[10, 25, 15])
    mass = fit.distribution.pmf([0, 1, 2])
    cells = [mass[0], mass[1] + mass[2], 1 - mass.sum()]
    assert fit.log_likelihood == approx(np.log(cells) @ [10, 25, 15])


@pytest.mark.parametrize(
    ("data", "name", "options", "message"),
    [
        ([3.0], "gamma", {}, "one value"),
        ([], "gamma", {}, "no data"),
        ([2, 2, 2], "gamma", {}, "All 3 values equal 2"),
        ([2, 2, 2], "weibull", {}, "All 3 values equal 2"),
        ([1, -2, 3], "gamma", {}, "-2 at position 1 is outside"),
        ([1, np.nan, 3], "normal", {}, "position 1 is not a finite"),
        ([1, 2.5, 3], "poisson", {}, "2.5 at position 1 is not an integer"),
        ([0, 0, 0], "bernoulli", {}, "Every value is 0"),
        ([1 / 3] * 4, "beta_alpha_2alpha", {}, "no finite estimate"),
        ([2, 3, 2, 3], "negative_binomial", {}, "Poisson"),
        (np.linspace(0, 1, 50), "student_t", {}, "no single maximum"),
        ([1, 2, 3], "binomial", {}, "number of trials"),
        ([1, 2, 3], "gama", {}, "not a family"),
        ([1, 2, 3], "gamma", {"fixed": {"rate": 1}}, "no parameter 'rate'"),
        ([1, 2, 3], "gamma", {"fixed": {"shape": -1}}, "between 0 and inf"),
        ([1, 2, 3], "uniform", {"fixed": {"low": 2}}, "smallest value, 1,"),
        ([1, 2, 3], "gamma", {"weights": [0.2, 0.3, 0.5]}, "frequencies"),
        ([1, 2, 3], "gamma", {"weights": [1, 2]}, "2 entries for 3"),
        ([1, 2, 3], "gamma", {"upper": [2, 1, 4]}, "position 1 ends before"),
        ([1, 2, 3], "gamma", {"upper": [np.inf] * 3}, "same side"),
        ([1, 2, 3], "gamma", {"wieghts": [1, 1, 1]}, "Unknown option"),
        (np.ones((3, 2)), "gamma", {}, "one column"),
        ([1e200, 3e200], "normal", {}, "rescale"),
    ],
)
def test_fit_raises_for_invalid_input(data, name, options, message):
    with pytest.raises(ml.InputError, match=message):
        ml.fit(data, name, **options)


def draw_sample(name, n=150):
    return TRUTHS[name][1].rvs(n, random_state=np.random.default_rng(5)).astype(float)


@pytest.mark.parametrize("name", TRUTHS)
def test_fit_maximizes_scipy_likelihood(name):
    x, family = draw_sample(name), make_family(name)
    fit = ml.fit(x, family)
    theta, truth = np.array(get_values(fit.params)), TRUTHS[name][1]

    def log_likelihood(point, member=None):
        member = member or family.distribution(**dict(zip(fit.params, point, strict=True)))
        return (member.logpmf if family.discrete else member.logpdf)(x).sum()

    assert log_likelihood(get_values(TRUTHS[name][0])) == approx(log_likelihood(None, truth))
    assert fit.log_likelihood == approx(log_likelihood(theta), rel=1e-11)
    with np.errstate(divide="ignore"):
        below, above = family.compute_log_tails(x, *theta)
    assert np.exp(below) == approx(fit.distribution.cdf(x), abs=1e-12)
    assert np.exp(above) == approx(fit.distribution.sf(x), abs=1e-12)
    if np.isfinite(fit.cov).all():
        # Along whitened directions the likelihood falls evenly, by half the step squared.
        axes = np.linalg.cholesky(fit.cov).T
        for step in 0.01 * np.vstack([axes, axes.mean(axis=0) * np.sqrt(len(axes))]):
            decreases = [fit.log_likelihood - log_likelihood(theta + s * step) for s in (1, -1)]
            assert decreases == approx([5e-5] * 2, rel=0.01)
            assert np.mean(decreases) == approx(5e-5, rel=2e-4)


@pytest.mark.parametrize("name", TRUTHS)
def test_fit_weights_equal_repeated_rows(name):
    x, weights = draw_sample(name, 60), np.arange(60) % 4
    weighted, repeated = (
        ml.fit(x, make_family(name), weights=weights),
        ml.fit(x.repeat(weights), make_family(name)),
    )
    assert weighted.params == approx(repeated.params, rel=1e-6)
    assert weighted.se == approx(repeated.se, rel=1e-4, nan_ok=True)
    assert weighted.bic == approx(repeated.bic)


@given(
    st.sampled_from(
        ["weibull", "log_logistic", "gumbel", "student_t", "inverse_gaussian", "logistic"]
    ),
    st.integers(-30, 30),
    st.booleans(),
)
def test_fit_is_scale_equivariant(name, power, censored):
    x = 5 + np.abs(np.random.default_rng(3).standard_t(2, 40))
    upper = np.where(np.arange(40) % 5 | (not censored), x, np.inf)
    base, scaled = (ml.fit(x * unit, name, upper=upper * unit) for unit in (1, 10.0**power))
    shift = (x == upper).sum() * power * np.log(10)
    assert scaled.log_likelihood + shift == approx(base.log_likelihood, abs=1e-7)
    relative = [np.divide(get_values(fit.se), get_values(fit.params)) for fit in (base, scaled)]
    assert relative[0] == approx(relative[1], rel=1e-3)


def test_fit_gamma_of_nearly_equal_values_matches_mpmath():
    x = 1e6 + X
    with mpmath.workdps(50):
        gap = mpmath.log(mpmath.fsum(x) / 5) - mpmath.fsum(map(mpmath.log, x)) / 5
        shape = mpmath.findroot(lambda k: mpmath.log(k) - mpmath.digamma(k) - gap, 0.5 / gap)
    assert ml.fit(x, "gamma").params["shape"] == approx(float(shape), rel=1e-8)


def test_fit_respects_fixed_parameters():
    fit = ml.fit(X, "gamma", fixed={"shape": 2})
    assert (fit.params, fit.se) == (
        approx({"shape": 2, "scale": 2}),
        approx({"shape": 0, "scale": 0.4**0.5}),
    )
    assert fit.aic == approx(2 - 2 * stats.gamma.logpdf(X, 2, scale=2).sum())
    assert ml.fit(X, "binomial", fixed={"n": 10}).params == approx({"p": 0.4})
    none_free = ml.fit(X, "exponential", fixed={"rate": 1})
    assert (none_free.log_likelihood, none_free.interval()) == (approx(-20), {})


def test_fit_boundary_parameter_has_interval_but_no_se():
    fit = ml.fit(X, "uniform", fixed={"low": 0})
    assert fit.params["high"] == 10 and np.isnan(fit.se["high"])
    assert fit.interval()["high"] == approx((10, 10 / 0.05 ** (1 / 5)), rel=1e-5)  # exact here
    assert ml.fit(X, "expon").params == approx({"loc": 1, "scale": 3})
    with pytest.raises(ml.InputError, match="no Wald"):
        fit.interval(method="wald")


def test_fit_uses_expected_information_at_kink():
    x = np.random.default_rng(0).laplace(3, 2, 101)
    fit, spread = ml.fit(x, "laplace"), np.abs(x - np.median(x)).mean()
    assert get_values(fit.params) == approx([np.median(x), spread])
    assert get_values(fit.se) == approx([spread / 101**0.5] * 2, rel=1e-4)


@pytest.mark.parametrize(
    ("name", "shape"),
    [("genextreme", -0.1), ("skewnorm", 4), ("lognorm", 0.5), ("weibull_min", 2.5)],
)
def test_fit_scipy_family_needs_no_start_point(name, shape):
    generator = getattr(stats, name)
    x = generator.rvs(shape, 4e5, 30, size=200, random_state=np.random.default_rng(1))
    started_at_truth = generator.fit(x, shape, loc=4e5, scale=30)
    assert ml.fit(x, name).log_likelihood >= generator.logpdf(x, *started_at_truth).sum() - 1e-7


def test_fit_uses_all_rows_of_large_sample():
    x = np.random.default_rng(2).logistic(1, 0.2, 70_000)
    fit = ml.fit(np.exp(x), "log_logistic")
    loc, scale = stats.logistic.fit(x)
    assert get_values(fit.params) == approx([1 / scale, np.exp(loc)], rel=1e-7)


def test_fit_detects_modified_array():
    x = np.random.default_rng(2).gamma(2, size=70_000)
    fit, summarized = ml.fit(x, "gamma"), ml.fit(x, "gamma")
    assert summarized.summary.mean == approx(x.mean())
    x[5] += 1
    with pytest.raises(ml.InputError, match="changed after the fit"):
        fit.goodness()


@pytest.mark.parametrize(
    ("name", "estimates", "errors", "log_likelihood"),
    [
        ("weibull", [2.185612, 83.346668], [0.104566, 2.527122], -1255.2247),
        ("gamma", [4.008339, 1 / 0.054427], [0.341913, 0.004946 / 0.054427**2], -1253.6251),
        ("lognormal", [4.169370, 0.536610], [0.033670, 0.023808], -1261.3193),
    ],
)
def test_fit_matches_published_groundbeef(reference_dir, name, estimates, errors, log_likelihood):
    fit = ml.fit(reference_dir / "data" / "groundbeef.csv", name)
    assert get_values(fit.params) == approx(estimates, rel=1e-5)
    assert get_values(fit.se) == approx(errors, rel=1e-4)
    assert fit.log_likelihood == approx(log_likelihood, abs=1e-4)


@pytest.mark.parametrize(
    ("name", "estimates", "errors", "aic"),
    [
        ("lognormal", [3.385371, 0.496138], [0.064863, 0.054553], 282.1099),
        ("log-logistic", [3.420475, 29.932185], [0.415806, 1.945051], 284.1433),
    ],
)
def test_fit_matches_published_salinity(reference_dir, name, estimates, errors, aic):
    fit = ml.fit(reference_dir / "data" / "salinity.csv", name, lower="left", upper="right")
    assert get_values(fit.params) == approx(estimates, rel=1e-6)
    assert get_values(fit.se) == approx(errors, rel=1e-4)
    assert fit.aic == approx(aic, abs=1e-4)
    assert "19 exact, 0 left-censored, 60 right-censored, 29 interval" in fit.notes[0]


def test_fit_builtin_imports_neither_sympy_nor_scipy_stats():
    code = (
        "import sys, marglik as ml; f = ml.fit([1, 2, 3, 4, 10], 'gamma'); repr(f); f.interval();"
        "f.goodness(); assert not {'sympy', 'scipy.stats'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("name", ["normal", "lognormal", "gumbel"])
@pytest.mark.parametrize("n", [2_000, 10**6])
def test_fit_handles_heavy_censoring(name, n):
    failures, age = np.array([13.0, 17, 21, 22, 26, 27, 29, 29.5]), 30.0
    rows = {"upper": [*failures, np.inf], "weights": [1] * 8 + [n]}
    fit = ml.fit([*failures, age], name, **rows)

    def log_likelihood(theta):
        member = fit.family.freeze_distribution(*theta)
        return member.logpdf(failures).sum() + n * member.logsf(age)

    # Along each principal axis, a thousandth of a standard error costs 0.001² / 2.
    for step in 0.001 * np.linalg.cholesky(fit.cov).T:
        decreases = [
            fit.log_likelihood - log_likelihood(get_values(fit.params) + s) for s in (step, -step)
        ]
        assert decreases == approx([0.001**2 / 2] * 2, rel=0.05)


@pytest.mark.parametrize("width", [1e-5, 1e-11])
def test_fit_narrow_intervals_match_exact_values(width):
    exact, narrow = ml.fit(X, "gamma"), ml.fit(X, "gamma", upper=X * (1 + width))
    assert narrow.params == approx(exact.params, rel=1e-4)
    assert narrow.se == approx(exact.se, rel=1e-4)


def test_fit_maximizes_along_shared_endpoint():
    # SciPy's Pareto, whose support starts at loc + scale, is a Lomax from the smallest value.
    x = stats.pareto.rvs(2, loc=10, scale=3, size=300, random_state=1)
    fit, lomax = ml.fit(x, stats.pareto), ml.fit(x - x.min(), stats.lomax, fixed={"loc": 0})
    assert fit.log_likelihood == approx(lomax.log_likelihood, abs=1e-8)
    assert (fit.params["b"], fit.se["b"]) == approx((lomax.params["c"], lomax.se["c"]), rel=1e-3)


def test_fit_follows_curved_ridge_on_boundary():
    x = stats.powerlaw.rvs(4, loc=10, scale=3, size=300, random_state=2)
    lows = np.linspace(5, x.min(), 5000, endpoint=False)[:, None]
    shapes = -1 / np.log((x - lows) / (x.max() - lows)).mean(axis=1, keepdims=True)
    log_likelihoods = (np.log(shapes / (x - lows)) - 1).sum(axis=1)
    assert ml.fit(x, "powerlaw").log_likelihood == approx(log_likelihoods.max(), abs=1e-5)


@pytest.mark.parametrize("offset", [0, 1e9])
def test_fit_accepts_flat_maximum_at_median(offset):
    x = offset + np.random.default_rng(1).laplace(size=100)
    scale = np.abs(x - np.median(x)).mean()
    fit = ml.fit(x, "laplace")
    assert (fit.params["scale"], fit.se["loc"]) == approx((scale, scale / 10), rel=1e-2)


def test_fit_raises_at_pole():
    with pytest.raises(ml.InputError, match="maximum"):
        ml.fit(stats.dgamma.rvs(0.6, loc=1000, size=150, random_state=0), "dgamma")


def test_fit_raises_for_too_few_bins():
    with pytest.raises(ml.InputError, match="1 distinct end"):
        ml.fit([0, 5], "weibull", upper=[5, np.inf], weights=[30, 20])


@pytest.mark.parametrize("seed", [1, 2, 4])
def test_fit_finds_the_highest_of_many_maxima_in_the_location(seed):
    truth = stats.dgamma(3, 5, 2)
    values = truth.rvs(80, random_state=np.random.default_rng(seed))
    assert ml.fit(values, stats.dgamma).log_likelihood > truth.logpdf(values).sum()
