"""Summaries: their sources, merging, files, and the evidence computed from them."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy import integrate, special, stats

import marglik as ml
from benchmarks.fit_coverage import TRUTHS, make_family
from marglik.families.summaries import accumulation
from marglik.fitting import fractional

X = np.array([1.0, 2, 3, 4, 10])


def test_merge_is_accurate_far_from_zero():
    total = sum(ml.sufficient_statistics(chunk, "normal") for chunk in np.split(X + 1e9, [2, 3]))
    assert ml.fit(total).params["sd"] == approx(3.162278)


@given(st.sampled_from(list(TRUTHS)), st.lists(st.integers(0, 80), max_size=4))
def test_merge_is_invariant_to_chunking(name, cuts):
    x, family = TRUTHS[name][1].rvs(80, random_state=7), make_family(name)
    chunks = [chunk for chunk in np.split(x, sorted(cuts)) if len(chunk)]
    whole = ml.sufficient_statistics(x, family)
    merged = sum(ml.sufficient_statistics(chunk, family) for chunk in reversed(chunks))
    assert merged.data == whole.data
    assert (merged.mean, merged.variance) == approx((x.mean(), x.var()))
    assert merged.statistics == approx(whole.statistics)
    assert ml.fit(merged).log_likelihood == approx(ml.fit(x, family).log_likelihood)


@pytest.mark.parametrize("unit", [1, 1e-12, 1e100])
def test_summary_of_large_array_is_accurate(unit):
    x = unit * np.random.default_rng(0).gamma(0.5, size=2**20 + 77)
    actual = ml.sufficient_statistics(x, "gamma").statistics
    assert list(actual.values()) == approx([x.sum(), np.log(x).sum()], rel=1e-12)
    x[900_000] = -1
    with pytest.raises(ml.InputError, match="position 900000"):
        ml.fit(x, "gamma")


WITH_MISSING = [1.0, 2, None, 3, 4, 10]


@pytest.mark.parametrize(
    ("data", "options"),
    [
        (pd.Series(WITH_MISSING), {}),
        (pd.Series(WITH_MISSING, dtype="Int64"), {}),
        (pl.Series(WITH_MISSING, dtype=pl.Float64), {}),
        (pa.chunked_array([WITH_MISSING[:3], WITH_MISSING[3:]]), {}),
        (np.ma.masked_equal([1, 2, -9, 3, 4, 10], -9), {}),
        (pd.DataFrame({"a": WITH_MISSING, "b": 0}), {"column": "a"}),
        (pl.DataFrame({"a": pl.Series(WITH_MISSING, dtype=pl.Float64)}), {}),
        (pa.table({"a": [1, 2, 999, 3, 4, 10]}), {"missing": 999}),
        (iter([pd.Series(WITH_MISSING[:3]), X[:0], X[2:]]), {}),
        (pa.table({"a": WITH_MISSING}).to_reader(2), {"column": "a"}),
    ],
)
def test_fit_counts_missing_values(data, options):
    fit = ml.fit(data, "gamma", **options)
    assert fit.params == approx(ml.fit(X, "gamma").params)
    assert fit.notes == ("Left out 1 row with a missing value.",)


@pytest.mark.parametrize("name", ["gamma", "weibull", "negative_binomial"])
def test_fit_reads_glob(tmp_path, name):
    pq.write_table(pa.table({"x": X[:2], "w": [1, 2]}), tmp_path / "a.parquet")
    pq.write_table(pa.table({"x": X[2:], "w": [0, 1, 3]}), tmp_path / "b.parquet")
    fit = ml.fit(str(tmp_path / "*.parquet"), name, column="x", weights="w")
    assert fit.params == approx(ml.fit([1, 2, 2, 4, 10, 10, 10], name).params)
    (tmp_path / "bad.csv").write_text("x,y\n1,1\n,1\n-3,1\n")
    with pytest.raises(ml.InputError, match=r"-3 at line 4 of .*bad.csv"):
        ml.fit(tmp_path / "bad.csv", name, column="x")


def test_stream_subsample_is_unbiased():
    chunks = (np.full(5000, float(k)) for k in range(1, 101))
    actual = accumulation.accumulate_summaries(
        chunks, [ml.Family.named("normal")], {}, retained_rows=20_000
    )
    assert (actual.summaries[0].n, actual.summaries[0].mean) == (500_000, approx(50.5))
    assert 2000 < len(actual.sample) <= 20_000
    assert actual.sample.values.mean() == approx(50.5, abs=4 * 29 / np.sqrt(len(actual.sample)))


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gamma", {}),
        ("weibull", {"weights": [1, 2, 1, 1, 3]}),
        ("lognormal", {"upper": [1, 3, np.inf, 4, 10]}),
        ("logistic", {}),
        (ml.Family.named("binomial", n=12), {}),
        (ml.Family.from_density("λ e^(-λx)", (0, np.inf), {"λ": (0, np.inf)}), {}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*holds the raw values")
def test_summary_round_trips(tmp_path, family, options):
    summary = ml.sufficient_statistics(X, family, **options)
    summary.save(tmp_path / "t.npz")
    for copy in (ml.load(tmp_path / "t.npz"), pickle.loads(pickle.dumps(summary))):
        assert (copy.data, copy.family) == (summary.data, summary.family)
        assert ml.fit(copy).params == ml.fit(summary).params


def test_summary_raises_for_another_family():
    gamma, normal = (ml.sufficient_statistics(X, name) for name in ("gamma", "normal"))
    with pytest.raises(ml.InputError, match="same family"):
        gamma + normal
    with pytest.raises(ml.InputError, match="is not sufficient"):
        ml.fit(gamma, "weibull")
    with pytest.raises(ml.InputError, match="cannot show"):
        ml.fit(gamma).goodness()


def test_poisson_evidence_and_conjugate_update():
    poisson = ml.Family.named("poisson")
    summary = ml.sufficient_statistics([3, 1, 4], poisson)
    z = ml.evidence(poisson.model(summary, {"rate": stats.gamma(2)}), rng=0)
    assert z.log_z == approx(-6.030929, abs=1e-5)
    exact = ml.conjugate.poisson_gamma(summary, shape=2, rate=1)
    assert (exact.posterior.mean(), exact.log_normalizer(1)) == approx((2.5, -6.030929))
    assert exact.target.provenance.data == z.provenance.data


def test_evidence_handles_censoring_and_variable_support():
    model = ml.Family.named("exponential").model(
        X, {"rate": stats.expon()}, upper=[1, 2, 3, np.inf, np.inf]
    )
    assert ml.evidence(model, rng=0).log_z == approx(np.log(6 / 21**4), abs=1e-4)
    z = ml.evidence(ml.Family.named("uniform").model(X, {"low": 0, "high": stats.pareto(2)}), rng=0)
    assert abs(z.log_z - np.log(2 / 7 / 10**7)) < 4 * z.se + 1e-6


def test_evidence_is_accurate_for_large_n():
    summary = ml.sufficient_statistics(X, "exponential", weights=[2 * 10**7] * 5)
    z = ml.evidence(summary.family.model(summary, {"rate": stats.expon()}), rng=0)
    assert z.log_z == approx(special.gammaln(1e8 + 1) - (1e8 + 1) * np.log(4e8 + 1), abs=1e-3)


def test_model_priors_are_checked():
    gamma = ml.Family.named("gamma")
    with pytest.raises(ml.InputError, match=r"0\.5 of its mass outside"):
        gamma.model(X, {"shape": stats.norm(), "scale": 1})
    with pytest.raises(ml.InputError, match="needs a prior for scale"):
        gamma.model(X, {"shape": stats.expon()})
    point = ml.evidence(gamma.model(X, {"shape": 2, "scale": 3}))
    assert point.log_z == approx(stats.gamma.logpdf(X, 2, scale=3).sum())
    model = gamma.model(X, {"scale": stats.expon(), "shape": 2})
    assert model.expected_information(np.array([3.0])) == approx(np.array([[10 / 9]]))


def test_fractional_evidence_against_quadrature_and_in_any_unit():
    x = np.random.default_rng(0).gamma(2, 3, 40)
    names = ["exponential", "gamma", "pareto"]
    ranking, scaled = (ml.rank(x * unit, names, by="evidence", rng=0) for unit in (1, 1e-9))
    assert ranking.fraction == 3 / 40 and list(ranking.fits)[-1] == "pareto"

    def integral(power):
        def integrand(t):  # t is the log rate less its estimate; one observation's error is 1
            return np.exp(40 * power * (t - np.expm1(t))) * stats.norm.pdf(t, 0, 10)

        return np.log(integrate.quad(integrand, -30, 5, points=[0])[0])

    truth = 37 / 40 * ranking["exponential"].log_likelihood + integral(1) - integral(3 / 40)
    assert ranking.evidence["exponential"].log_z == approx(truth, abs=1e-3)
    for name, z in ranking.evidence.items():
        other = scaled.evidence[name]
        assert abs(other.log_z + 37 * np.log(1e-9) - z.log_z) < 4 * np.hypot(z.se, other.se) + 1e-3


def test_bin_data_preserves_likelihood_differences():
    fit = ml.fit(np.random.default_rng(1).weibull(0.8, 50_000), "weibull")
    whole, coarse = fit.objective, fit.objective.bin_data(1000)
    points = whole.from_parameters(fit.estimate.theta) + 0.01 * np.array(
        [[0, 0], [1, 0], [0, 1], [-1, 1]]
    )
    assert np.diff(coarse(points)) * fit.n == approx(np.diff(whole(points)) * fit.n, abs=1e-3)


def test_rank_raises_for_incomparable_likelihoods():
    with pytest.raises(ml.InputError, match="density and poisson a probability mass"):
        ml.rank(X, ["normal", "poisson"])
    with pytest.raises(ml.InputError, match="different data"):
        ml.rank([ml.fit(X, "normal"), ml.fit(np.log(X + 1), "gamma")])
    with pytest.raises(ml.InputError, match="for all of"):
        ml.rank(X, ["normal", "exponential"], priors={"exponential": {"rate": stats.expon()}})
    ranking = ml.rank(X, ["normal", "beta", "exponential"], evidence=False)
    assert (list(ranking.fits), list(ranking.excluded)) == (["exponential", "normal"], ["beta"])


@pytest.mark.parametrize("kind", ["right", "left", "interval"])
def test_bin_data_error_is_within_reported_se(kind, monkeypatch):
    rng = np.random.default_rng(2)
    x, limits = rng.exponential(size=(2, 5000))
    low, high = {
        "right": (np.minimum(x, limits), np.where(x < limits, x, np.inf)),
        "left": (np.where(x > limits, x, -np.inf), np.maximum(x, limits)),
        "interval": (x / (1 + limits), x * (1 + limits)),
    }[kind]
    fits = [ml.fit(low, "exponential", upper=high)]
    binned = ml.rank(fits).evidence["exponential"]
    monkeypatch.setattr(fractional, "_N_BINS", 5000)
    assert abs(ml.rank(fits).evidence["exponential"].log_z - binned.log_z) < binned.se < 0.05


def test_quadrature_and_the_general_method_give_one_fractional_evidence():
    x = np.random.default_rng(3).gumbel(size=12)
    own, general = ml.rank(x, ["gumbel", "gumbel_r"], rng=0).evidence.values()
    assert own.log_z == approx(general.log_z, abs=0.01)


def test_fit_accepts_iterator_of_scalars():
    assert ml.fit(iter(X), "gamma").params == ml.fit(X, "gamma").params


def test_merge_raises_for_repeated_summary(tmp_path):
    summary = ml.sufficient_statistics([0, 1, 1, 0], "bernoulli")
    summary.save(tmp_path / "t.npz")
    for copy in (summary, ml.load(tmp_path / "t.npz"), pickle.loads(pickle.dumps(summary))):
        with pytest.raises(ml.InputError, match="counted twice"):
            summary + copy


@pytest.mark.parametrize("name", ["gamma", "weibull", "poisson"])
def test_merge_raises_for_repeated_values(name):
    first, second = (ml.sufficient_statistics(x, name) for x in (X, X[::-1]))
    with pytest.raises(ml.InputError, match="counted twice"):
        first + second


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("poisson", [1, 4, 2], [2, 2, 3]),
        ("bernoulli", [0, 1, 1, 0, 1], [0, 1, 1, 0, 1]),
        ("bernoulli", [0] * 30 + [1] * 20, [0] * 30 + [1] * 20),
        ("bernoulli", [0, 1] * 25, [1, 0] * 25),
        ("normal", 1.7e9 + np.array([0, 1, 2, 9]), 1.7e9 + np.array([0, 5, 7, 9])),
    ],
)
def test_merge_accepts_samples_that_can_match_by_chance(name, first, second):
    merged = ml.sufficient_statistics(first, name) + ml.sufficient_statistics(second, name)
    assert merged.n == 2 * len(first)


def test_fit_raises_for_copied_table(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.csv").write_text("y\n4.1\n6.3\n5.2\n8.8\n")
    with pytest.raises(ml.InputError, match=r"a\.csv and .*b\.csv hold the same input"):
        ml.fit(str(tmp_path / "*.csv"), "gamma")


def test_save_warns_of_raw_values(tmp_path):
    with pytest.warns(UserWarning, match="raw values of all 5 observations"):
        ml.sufficient_statistics(X, "weibull").save(tmp_path / "t.npz")


@pytest.mark.parametrize("is_censored", [False, True])
def test_fit_is_unaffected_by_a_later_change_to_the_array(is_censored):
    x = np.random.default_rng(0).weibull(2, 70_000)
    options = {"upper": np.where(x < 2.5, x, np.inf)} if is_censored else {}
    fit = ml.fit(x, "weibull", **options)
    x[777] *= 3
    assert fit.objective.evaluate_point(
        fit.objective.from_parameters(fit.estimate.theta)
    ) * fit.objective.size == approx(fit.log_likelihood, abs=1e-6)


def test_fit_detects_a_change_to_an_array_that_it_shares():
    x = np.random.default_rng(0).gamma(2, size=70_000)
    fit = ml.fit(x, "gamma")
    assert fit.summary.n == len(x)
    x[777] *= 3
    with pytest.raises(ml.InputError, match="changed after the fit"):
        fit.goodness()
