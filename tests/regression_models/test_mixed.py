"""The per-term g prior, against the n × n covariance of the response."""

import itertools
import math
import tracemalloc
from functools import reduce

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import marglik as ml
from marglik.regression_models.mixed.integration import SobolPoints, integrate_model


def simulate_data(seed, row_count=120, effect=1.0):
    rng = np.random.default_rng(seed)
    data = {
        "a": rng.choice([*"pq"], row_count),
        "b": rng.choice([*"uvw"], row_count),
        "s": rng.permutation(row_count) % 8,
        "item": rng.integers(5, size=row_count),
        "many": rng.permutation(row_count) % 17,
        "x": rng.normal(50, 9, row_count),
    }
    signal = (data["a"] == "p") + rng.normal(size=8)[data["s"]] + data["x"] / 20
    return data | {"y": effect * signal + rng.normal(size=row_count)}


def build_kernel(data, term):
    """Return X Xᵀ. In `term`, "=s" is all indicators, "x" a covariate, and "a" contrasts."""

    def build_factor(name):
        values = data[name.lstrip("=")]
        if name == "x":
            return np.outer(stats.zscore(values), stats.zscore(values))
        is_equal = np.equal.outer(values, values)
        return is_equal if name.startswith("=") else is_equal - 1 / len(set(values))

    return reduce(np.multiply, map(build_factor, term.split(":")))


def compute_log_bayes_factors(data, terms, g):
    """Return the Bayes factor against the intercept alone, for each row of `g`."""
    row_count = len(data["y"])
    basis = np.linalg.svd(np.ones((row_count, 1)))[0][:, 1:]
    kernels = np.array([basis.T @ build_kernel(data, term) @ basis for term in terms])
    covariances, y = np.eye(row_count - 1) + np.tensordot(g, kernels, 1), basis.T @ data["y"]
    ratios = np.linalg.solve(covariances, y) @ y / (y @ y)
    return -np.linalg.slogdet(covariances)[1] / 2 - (row_count - 1) / 2 * np.log(ratios)


def integrate_on_grid(data, terms, scales, step=0.5, limit=20):
    points = np.array([*itertools.product(np.arange(-3.5, limit, step), repeat=len(terms))])
    log_prior = (stats.invgamma.logpdf(np.exp(points), 0.5) + points).sum(axis=1)
    values = compute_log_bayes_factors(data, terms, np.exp(points) * np.square(scales) / 2)
    return special.logsumexp(log_prior + values) + len(terms) * math.log(step)


@pytest.mark.parametrize(
    ("right", "terms"),
    [
        ("a * b + x", "a b a:b x"),
        ("a:b", "a b a:b"),
        ("a + C(many)", "a many"),
        ("a + (1|s)", "a =s"),
        ("a + x + (b + x|s)", "a =s =s:b =s:x x"),
        ("a + (0 + a|s)", "a =s:a"),
        ("a + s:a + (1|s)", "a =s =s:a"),
        ("a + (1|s) + (a|item)", "a =s =item =item:a"),
        ("(1|s/b)", "=s =s:=b"),
    ],
)
@settings(max_examples=3)
@given(seed=st.integers(0, 999), is_balanced=st.booleans())
def test_collapsed_likelihood_matches_dense_covariance(right, terms, seed, is_balanced):
    data = simulate_data(seed, 96)
    if is_balanced:
        a, b, s, _ = zip(*itertools.product("pq", "uvw", range(8), range(2)), strict=True)
        data |= {"a": np.array(a), "b": np.array(b), "s": np.array(s)}
    target = ml.regression(f"y ~ {right}", data).target
    points = np.random.default_rng(seed).normal(0, 2, (3, target.ndim))
    scales = [1 if "=" in term else 8**-0.5 if term == "x" else 0.5 for term in terms.split()]
    g = np.exp(points) * np.square(scales) / 2
    expected = compute_log_bayes_factors(data, terms.split(), g)
    assert target.log_likelihood(points) - target.log_null == pytest.approx(expected, abs=1e-7)


def test_standard_error_covers_grid_quadrature():
    data, scores = simulate_data(3, 16), []
    expected = integrate_on_grid(data, ["b", "=s"], [0.5, 1], step=0.35)
    target, rng = ml.regression("y ~ b + (1|s)", data).target, np.random.default_rng(0)
    for _ in range(4):
        sobol = SobolPoints(2, rng)
        for integral in (integrate_model(target, sobol, rng) for _ in range(12)):
            scores.append((integral.log_z - target.log_null - expected) / integral.se)
    assert np.mean(np.abs(scores) < 2) > 0.85 and 0.6 < np.std(scores) < 1.3


@pytest.mark.parametrize("noise", [1.0, 0.1, 0.01])
def test_evidence_with_one_residual_degree_of_freedom(noise):
    """The integrand is then a ridge or has two modes, unlike any product of slices."""
    data = {"a": np.array([*"ppqq"]), "b": np.array([*"uvuv"])}
    data["y"] = np.array([0, 3, 5, 8 + noise])
    model = ml.regression("y ~ a + b", data)
    result = ml.evidence(model, rng=0)
    expected = integrate_on_grid(data, ["a", "b"], [0.5, 0.5], step=0.25, limit=28)
    assert result.log_z - model.target.log_null == pytest.approx(expected, abs=4 * result.se)
    assert result.se < 0.011


def test_evidence_includes_the_mode_of_each_aliased_factor():
    """The design is disconnected, and either factor can explain the gap between its halves."""
    half, a, b = np.array([*itertools.product(range(2), range(3), range(3))]).T
    data = {"a": 3 * half + a, "b": 3 * half + b}
    data["y"] = 300 * half + np.random.default_rng(0).normal(size=18)
    model = ml.regression("y ~ C(a) + C(b)", data)
    result = ml.evidence(model, rng=0)
    expected = integrate_on_grid(data, ["a", "b"], [0.5, 0.5], step=0.35)
    assert result.log_z - model.target.log_null == pytest.approx(expected, abs=4 * result.se)
    assert result.se < 0.011


@pytest.mark.parametrize("right", ["a * b + x * a + (1|s)", "b:a + C(many) + x"])
def test_coefficients_match_least_squares_in_large_sample(right):
    data = simulate_data(0, 6000)
    data["y"] += 2 * (data["a"] == "q") * (data["b"] == "w") + np.sin(data["many"])
    model = ml.regression(f"y ~ {right}", data)
    summary = ml.evidence(model, rng=0, n_draws=1000).draws.summary()
    columns = model.target.design.fixed_design.matrix
    columns = np.column_stack([np.ones(6000), columns])
    expected = np.linalg.lstsq(columns, data["y"])[0]
    for name, value in zip(["Intercept", *model.column_names], expected, strict=True):
        assert abs(summary[name]["mean"] - value) < 2.5 * summary[name]["sd"] < 2, name
    if "|" not in right:
        covariance = np.linalg.inv(columns.T @ columns) * np.var(data["y"] - columns @ expected)
        sds = [summary[name]["sd"] for name in ("Intercept", *model.column_names)]
        assert sds == pytest.approx(np.sqrt(np.diag(covariance)), rel=0.1)


def test_close_fit_loses_no_precision():
    """Shrinking the residuals by a factor c adds (df − p − g count) log c, asymptotically."""
    data = simulate_data(1, 40)
    signal, noise = 3.0 * (data["a"] == "p") + (data["b"] == "u"), np.sin(np.arange(40))
    first, second = (
        ml.evidence(ml.regression("y ~ a + b", data | {"y": signal + size * noise}), rng=0)
        for size in (1e-4, 1e-8)
    )
    expected = (39 - 3 - 2) * math.log(1e4)
    assert second.log_z - first.log_z == pytest.approx(expected, abs=0.003)


def test_statistics_of_balanced_design_do_not_grow_with_subjects():
    rows = np.arange(40_000)
    data = {"s": rows // 8, "a": rows % 2, "y": np.random.default_rng(0).normal(size=len(rows))}
    tracemalloc.start()
    target = ml.regression("y ~ C(a) + (C(a)|s)", data).target
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert target.design.blocks.projections.size <= 18 and peak < 40e6


@pytest.mark.parametrize(
    ("right", "message"),
    [
        ("a + copy", "copy is not identified: it is collinear with a"),
        ("half + C(s)", r"half is not identified: it is collinear with C\(s\).*\(1\|factor\)"),
        ("C(many) + parity", r"parity is not identified: it is collinear with C\(many\)"),
        ("a + (1|copy)", r"\(1\|copy\) is not identified: it is collinear with a"),
        ("a + (half|s)", "half is constant within each level of s"),
        ("(1|a) + (1|copy)", "a and copy group the rows identically"),
        ("a + (1|row)", r"\(1\|row\) fit all 120 rows"),
        ("a + (1|one)", "one has one level"),
        ("a * (1|s)", "crosses a random term"),
        ("a + (1|log(x))", "column names after the bar"),
        ("a + (1|y)", "from itself"),
    ],
)
def test_regression_rejects_unidentified_terms(right, message):
    data = simulate_data(0)
    data |= {"copy": data["a"], "row": np.arange(120), "one": np.zeros(120)}
    data["half"], data["parity"] = (np.where(data[n] % 2, "odd", "even") for n in ("s", "many"))
    with pytest.raises(ml.InputError, match=message):
        ml.regression(f"y ~ {right}", data)


def test_regression_rejects_too_many_crossed_levels():
    rng = np.random.default_rng(0)
    data = {"s": rng.integers(600, size=5000), "item": rng.integers(600, size=5000)}
    with pytest.raises(ml.InputError, match=r"the limit is 500.*\(1\|item\) has"):
        ml.regression("y ~ (1|s) + (1|item)", data | {"y": rng.normal(size=5000)})


@pytest.mark.parametrize("arguments", [{"family": "poisson"}, {"prior": stats.norm()}])
def test_random_terms_need_default_normal_model(arguments):
    with pytest.raises(ml.InputError, match=r"\(1\|s\) needs the normal family.*from_bambi"):
        ml.regression("item ~ a + (1|s)", simulate_data(0), **arguments)
