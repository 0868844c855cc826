"""Families from formulas: parsing, factorizing, deriving and fitting."""

import itertools

import numpy as np
import pytest
import sympy as sp
from pytest import approx
from scipy import special, stats

import marglik as ml
from benchmarks.fit_coverage import TRUTHS, make_family
from marglik.families.symbolic.budget import try_within_budget
from marglik.families.symbolic.parser import parse_expression

POSITIVE, REAL = (0, np.inf), (-np.inf, np.inf)
X = np.array([1.0, 2, 3, 4, 10])
PROPORTIONS = np.array([0.21, 0.45, 0.33, 0.12, 0.58, 0.27, 0.39, 0.18, 0.50, 0.31])
BETA = "gamma(3*alpha) / (gamma(alpha)*gamma(2*alpha)) * x**(alpha-1) * (1-x)**(2*alpha-1)"
from_density = ml.Family.from_density
x, alpha, a = sp.symbols("x alpha a")


@pytest.fixture(scope="module")
def beta():
    return from_density(BETA, support=(0, 1), parameters={"alpha": POSITIVE})


@pytest.mark.parametrize("built_in", [False, True])
def test_beta_alpha_two_alpha(beta, built_in):
    family = ml.Family.named("Beta(α, 2α)") if built_in else beta
    summary = ml.sufficient_statistics(PROPORTIONS, family)
    assert list(summary.statistics.values()) == approx([-20.56495865])
    fit = ml.fit(summary)
    actual = fit.params["alpha"], fit.se["alpha"], fit.log_likelihood
    assert actual == approx((3.5856543, 1.524115012, 5.892173748), rel=2e-7)
    assert ml.fit(summary, method="moments").params["alpha"] == approx(3.394810424, rel=1e-8)
    z = ml.evidence(family.model(summary, prior={"alpha": stats.expon()}), rng=0)
    assert z.log_z == approx(3.958735429, abs=1e-6)
    information = special.polygamma(1, [2, 4, 6]) @ [1, 4, -9]
    assert family.fisher_information(alpha=2.0) == approx(np.array([[information]]), rel=1e-7)


def test_derive_beta_alpha_two_alpha(beta):
    factors, actual = beta.factorize(), beta.derive()
    assert factors.statistics == (sp.log(x) + 2 * sp.log(1 - x),)
    assert sp.simplify(factors.h - 1 / (x * (1 - x))) == 0
    g = factors.g.subs(
        {"n": 10, "T": np.log(PROPORTIONS * (1 - PROPORTIONS) ** 2).sum(), "alpha": 2.5}
    )
    assert float(g) / np.prod(PROPORTIONS * (1 - PROPORTIONS)) == approx(
        stats.beta.pdf(PROPORTIONS, 2.5, 5).prod()
    )
    assert actual.mean == sp.Rational(1, 3)
    assert sp.simplify(actual.variance - 2 / (9 * (3 * alpha + 1))) == 0
    assert (
        sp.simplify(actual.moment_estimator["alpha"] - (2 / (9 * sp.Symbol("m2") - 1) - 1) / 3) == 0
    )
    weights = {1: 1, 2: 4, 3: -9}
    assert actual.information[0, 0] == sum(
        w * sp.polygamma(1, k * alpha) for k, w in weights.items()
    )
    at_estimate = actual.likelihood_equations[0].lhs.subs(
        {"n": 10, "T": -20.56495865, "alpha": 3.5856543}
    )
    assert float(at_estimate) == approx(0, abs=1e-6)
    assert r"\psi'\left(\alpha\right)" in actual.latex()


@pytest.mark.parametrize("name", TRUTHS)
def test_builtin_family_matches_its_formula(name):
    built_in, (params, truth) = make_family(name), TRUTHS[name]
    formula, data = built_in.to_symbolic(), truth.rvs(50, random_state=1)
    actual_fit, expected_fit = ml.fit(data, formula), ml.fit(data, built_in)
    assert actual_fit.params == approx(expected_fit.params, rel=1e-5)
    assert actual_fit.se == approx(expected_fit.se, rel=1e-3, nan_ok=True)
    assert actual_fit.log_likelihood == approx(expected_fit.log_likelihood)
    assert len(actual_fit.statistics) == len(expected_fit.statistics)
    member = formula.distribution(**params)
    assert member.cdf(data) == approx(truth.cdf(data), abs=1e-9)
    assert member.ppf([0.01, 0.6]) == approx(truth.ppf([0.01, 0.6]))
    assert member.mean() == approx(truth.mean())
    if built_in.compute_covariance(*params.values()) is not None:
        information = built_in.fisher_information(**params)
        assert formula.fisher_information(**params) == approx(information, rel=1e-6, abs=1e-8)


@pytest.mark.parametrize("name", ["geometric", "inverse_gamma", "pareto", "weibull"])
def test_derived_formulas_against_scipy(name):
    actual, (params, truth) = make_family(name).derive(), TRUTHS[name]
    assert [float(m.subs(params)) for m in (actual.mean, actual.variance)] == approx(truth.stats())
    assert (actual.information is None) == (name == "pareto")
    if name == "weibull":
        expected = ((1 - np.euler_gamma) ** 2 + np.pi**2 / 6) / 1.5**2
        assert float(actual.information[0, 0].subs(params)) == approx(expected)
    else:
        moments = {"m1": truth.mean(), "c2": truth.var()}
        assert {k: float(v.subs(moments)) for k, v in actual.moment_estimator.items()} == approx(
            params
        )


@pytest.mark.parametrize(
    ("density", "support", "parameters", "statistics"),
    [
        ("exp(-(x-a)^2/2)/sqrt(2*pi)", REAL, {"a": REAL}, "(x,)"),
        ("exp(-(x-a)^2/(2*a))/sqrt(2*pi*a)", REAL, {"a": POSITIVE}, "(x**2,)"),
        ("exp(-(x-a)^2/(2*a^2))/(a*sqrt(2*pi))", REAL, {"a": POSITIVE}, "(x, x**2)"),
        ("a^2/(1+a) * (1+x) * exp(-a*x)", POSITIVE, {"a": POSITIVE}, "(x,)"),
        ("1/a", (0, "a"), {"a": POSITIVE}, "(max(x),)"),
        ("exp(a-x)", ("a", np.inf), {"a": REAL}, "(min(x),)"),
        ("1/(pi*(1+(x-a)^2))", REAL, {"a": REAL}, "()"),
        ("a*x^(a-1)*exp(-x^a)", POSITIVE, {"a": POSITIVE}, "()"),
    ],
)
def test_statistics_are_minimal(density, support, parameters, statistics):
    family = from_density(density, support, parameters)
    assert str(family.factorize().statistics) == statistics
    fit = ml.fit(X, family)
    assert ("No reduction" in repr(fit)) == (statistics == "()")
    direct = parse_expression(density, {"x": x, "a": a}).subs(fit.params)
    assert fit.log_likelihood == approx(sum(float(sp.log(direct.subs(x, v))) for v in X))


def test_from_density_accepts_unicode_notation():
    gamma = from_density(
        "λ^k x^(k−1) e^(−λx) / Γ(k)", POSITIVE, {"k": POSITIVE, "lambda": POSITIVE}
    )
    for unit in (1e-9, 1e9):
        fit = ml.fit(X * unit, gamma)
        assert fit.params["lambda"] * unit == approx(1 / 2.136056)
        assert fit.se["k"] == approx(1.095211, rel=1e-5)
    with pytest.raises(ml.InputError, match=r"rounding|no single maximum"):
        ml.fit(X + 1e5, gamma)
    normal = from_density("exp(-(x-μ)²/(2σ²)) / (σ √(2π))", REAL, {"μ": REAL, "σ": POSITIVE})
    total = sum(ml.sufficient_statistics(part + 1e9, normal) for part in (X[:2], X[2:]))
    assert ml.fit(total).params["σ"] == approx(3.162278)


def test_censored_data_with_a_typed_density():
    family = from_density("lambda*exp(-lambda*x)", POSITIVE, {"lambda": POSITIVE})
    fit = ml.fit([0, 1, 2], family, upper=[1, 2, np.inf], weights=[50, 30, 20])
    assert fit.params["lambda"] == approx(0.762140, abs=1e-6)


def test_fit_mixture_finds_both_modes():
    component = "exp(-(x-{})^2/2)/sqrt(2*pi)".format
    mixture = from_density(
        f"w*{component('a')} + (1-w)*{component('b')}", REAL, {"w": (0, 1), "a": REAL, "b": REAL}
    )
    fit = ml.fit(np.concatenate([X + 100, X + 400, X + 400]), mixture)
    assert sorted(fit.params.values())[1:] == approx([104, 404])


@pytest.mark.parametrize(
    ("density", "message"),
    [
        ("x^a", "integrates to"),
        ("2*a*x - a + 1", "negative at"),
        ("1", "a is not in the density"),
        ("b*x^(a-1)", "'b' is not one of"),
        ("a*x^(a-1", "missing"),
        ("1/2a", "could be"),
        ("__import__('os').getcwd()", "not one of"),
        ("x.real*a", "is unexpected"),
        ("9^9^9^9*a", "exceeds"),
        ("((2*x)^999)^999*a", "too large"),
        ("factorial(10^9)*a", "exceeds"),
        ("exp(10^9*log(9))*a", "exceeds"),
        ("1e999999999*a", "too large"),
        ("a/0", "undefined"),
        ("(" * 40 + "a" + ")" * 40, "nested"),
        ("a+" * 600, "limit"),
    ],
)
def test_from_density_raises_for_invalid_formula(density, message):
    with pytest.raises(ml.InputError, match=message):
        from_density(density, (0, 1), {"a": POSITIVE})


def test_budget_terminates_computation():
    assert (
        try_within_budget(lambda: [abs(sp.S(k)) for k in itertools.count()], max_calls=5000) is None
    )
    assert try_within_budget(lambda: sp.diff(x**2, x)) == 2 * x


@pytest.mark.parametrize(
    ("name", "statistic", "status"),
    [
        ("beta_alpha_2alpha", "prod(x*(1-x)^2)", "proved"),
        ("beta_alpha_2alpha", ["sum(log(x))", "sum(log(1-x))"], "proved"),
        ("beta_alpha_2alpha", "prod(x)", "refuted"),
        ("beta_alpha_2alpha", "sum(exp(sqrt(2)*x^2))", "refuted"),
        ("bernoulli", "sum(x^2)", "proved"),
        ("poisson", "sum(x^2)", "refuted"),
        ("poisson", "sum(x)^2", "undecided"),
        ("normal", ["mean(x)", "sd(x)"], "proved"),
        ("normal", "mean(x)", "refuted"),
        ("uniform", ["max(x) - min(x)", "max(x) + min(x)"], "proved"),
        ("uniform", "max(x)", "refuted"),
        ("weibull", ["sum(x)", "sum(log(x))"], "refuted"),
    ],
)
def test_check_statistic_returns_verdict(name, statistic, status):
    family = make_family(name)
    verdict = family.check_statistic(statistic)
    assert verdict.status == status
    if status == "refuted" and name != "uniform":
        first, second = np.array(verdict.counterexample)
        members = ([k * v for v in TRUTHS[name][0].values()] for k in (1, 1.5))
        ratios = [
            (family.log_density(first, *m) - family.log_density(second, *m)).sum() for m in members
        ]
        assert abs(ratios[0] - ratios[1]) > 1e-8


@pytest.mark.parametrize(
    ("statistic", "status"),
    [
        ("sum(log(x))+2*sum(log(1-x))", "proved"),
        ("(mean(log(x)) + 2*mean(log(1-x)))/3", "proved"),
        ("prod(x)*prod(1-x)^2", "proved"),
        ("log(prod(x)) + 2*sum(log(1-x))", "proved"),
        ("sum(log(x))+sum(log(1-x))", "refuted"),
        ("sum(log(x))+2*mean(log(1-x))", "refuted"),
    ],
)
def test_check_statistic_combines_reductions(statistic, status):
    assert ml.Family.named("beta_alpha_2alpha").check_statistic(statistic).status == status


def test_from_density_selects_normalized_interpretation():
    beta = from_density("Γ(3α)/(Γ(α)Γ(2α)) x^(α-1) (1-x)^(2α-1)", (0, 1), {"α": POSITIVE})
    assert beta.log_density(0.3, 2.0) == approx(stats.beta.logpdf(0.3, 2, 4))
    laplace = from_density("1/2b exp(-|x|/b)", (-np.inf, np.inf), {"b": POSITIVE})
    assert laplace.log_density(0.3, 2.0) == approx(stats.laplace.logpdf(0.3, 0, 2))
    with pytest.raises(ml.InputError, match="are densities"):
        from_density("(1/2b) exp(-x/2b)", POSITIVE, {"b": POSITIVE})
