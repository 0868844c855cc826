"""Fits conditioned on a known range."""

import json
import pickle

import numpy as np
import pytest
from pytest import approx
from scipy import optimize, stats

import marglik as ml
from benchmarks.fit_coverage import TRUTHS, make_family
from marglik.cli.app import main
from marglik.families.truncated import truncate_family

GAMMA = stats.gamma.rvs(9, scale=0.4, size=3000, random_state=1)
ABOVE_FOUR = GAMMA[GAMMA > 4]
EXCESSES = stats.expon.ppf(np.arange(0.5, 40) / 40)


def test_truncated_gamma_matches_direct_optimization():
    fit = ml.fit(ABOVE_FOUR, "gamma", truncation=(4, None))
    assert fit.params == approx({"shape": 6.3002, "scale": 0.49987}, rel=1e-4)
    assert fit.truncation == (4, np.inf) and fit.summary.reduced

    def compute_loss(scale, shape):
        member = stats.gamma(shape, scale=scale)
        return -(member.logpdf(ABOVE_FOUR) - member.logsf(4)).sum()

    assert fit.log_likelihood == approx(-compute_loss(fit.params["scale"], fit.params["shape"]))
    for end in fit.interval(method="profile")["shape"]:
        best = optimize.minimize_scalar(compute_loss, bounds=(0.1, 3), args=(end,))
        assert 2 * (fit.log_likelihood + best.fun) == approx(3.841459, abs=1e-3)


@pytest.mark.parametrize("name", TRUTHS)
def test_truncated_family_matches_scipy(name):
    params, base = TRUTHS[name]
    low, high = base.ppf([0.2, 0.9])
    family = truncate_family(make_family(name), (low, high))
    below = base.cdf(low - family.discrete)
    mass, levels = base.cdf(high) - below, np.array([0.01, 0.33, 0.99])
    x, member = base.ppf(below + mass * levels), family.distribution(**params)
    assert member.ppf(levels) == approx(x)
    assert member.cdf(x) == approx((base.cdf(x) - below) / mass)
    assert member.sf(x) == approx(1 - (base.cdf(x) - below) / mass)
    density = (base.pmf if family.discrete else base.pdf)(x) / mass
    assert np.exp(family.log_density(x, *params.values())) == approx(density)
    assert family.compute_quadrature_nodes(*params.values())[1].sum() == approx(1)


@pytest.mark.parametrize("threshold", [3.0, 1000.0])
def test_truncated_exponential_is_memoryless(threshold):
    fit = ml.fit(threshold + EXCESSES, "exponential", truncation=(threshold, np.inf))
    shifted = ml.fit(EXCESSES, "exponential")
    assert (fit.params, fit.se) == (approx(shifted.params), approx(shifted.se, rel=1e-4))
    assert fit.interval()["rate"] == approx(shifted.interval()["rate"], rel=1e-3)
    assert fit.quantile(0.9) - threshold == approx(shifted.quantile(0.9))
    assert fit.goodness().statistics == approx(shifted.goodness().statistics, rel=1e-4)
    draws = fit.distribution.rvs(500, random_state=0) - threshold
    assert stats.kstest(draws, shifted.distribution.cdf).pvalue > 0.01


def test_truncation_applies_to_a_symbolic_family():
    family = ml.Family.from_density("a * exp(-a*x)", (0, None), {"a": (0, None)})
    fit = ml.fit(3 + EXCESSES, family, truncation=(3, None))
    assert fit.params["a"] == approx(1 / EXCESSES.mean())


def test_truncation_combines_with_censoring():
    x, upper = np.minimum(EXCESSES, 2), np.where(EXCESSES < 2, EXCESSES, np.inf)
    fit = ml.fit(5 + x, "exponential", upper=5 + upper, truncation=(5, None))
    assert fit.params["rate"] == approx((EXCESSES < 2).sum() / x.sum())


@pytest.mark.parametrize("method", ["mle", "moments"])
def test_zero_truncated_poisson_solves_its_likelihood_equation(method):
    fit = ml.fit([1, 2, 3, 4], "poisson", method, weights=[32, 16, 6, 1], truncation=(1, None))
    rate = fit.params["rate"]
    assert rate / -np.expm1(-rate) == approx(86 / 55)


@pytest.mark.parametrize("name", ["normal", "norm"])
def test_truncated_normal_matches_the_sample_moments(name):
    x = stats.truncnorm.ppf(np.arange(0.5, 50) / 50, -1, 2)
    fit = ml.fit(x, name, truncation=(-1, 2))
    mean, sd = fit.params.values()
    member = stats.truncnorm((-1 - mean) / sd, (2 - mean) / sd, mean, sd)
    # In an exponential family, the estimate matches the sufficient statistics' expectations.
    assert member.stats() == approx((x.mean(), x.var()), rel=1e-5)


def test_truncation_is_stored_in_a_summary(tmp_path):
    expected = ml.fit(ABOVE_FOUR, "gamma", truncation=(4, None)).params
    summary = ml.sufficient_statistics(ABOVE_FOUR, "gamma", truncation=(4, None))
    summary.save(tmp_path / "t.npz")
    for copy in (ml.load(tmp_path / "t.npz"), pickle.loads(pickle.dumps(summary))):
        assert ml.fit(copy).params == ml.fit(copy, "gamma").params == expected
    untruncated = ml.sufficient_statistics(ABOVE_FOUR, "gamma")
    assert ml.fit(untruncated, truncation=(4, None)).params == expected
    with pytest.raises(ml.InputError, match="not all within truncation"):
        ml.fit(untruncated, truncation=(5, None))
    with pytest.raises(ml.InputError, match="cannot merge"):
        summary + untruncated
    counts = ml.sufficient_statistics([1, 2], "poisson", truncation=(1, None))
    with pytest.raises(ml.InputError, match="truncated poisson"):
        ml.conjugate.poisson_gamma(counts, shape=1, rate=1)


def test_rank_conditions_the_evidence_and_the_goodness_test():
    x = np.append(3, 3 + EXCESSES)  # a value on the bound must not cause a rejection
    ranking = ml.rank(x, ["exponential", "beta"], truncation=(3, None), rng=0)
    assert (list(ranking.fits), list(ranking.excluded)) == (["exponential"], ["beta"])
    shifted = ml.rank(x - 3, ["exponential"], rng=0)
    assert ranking.evidence["exponential"].log_z == approx(
        shifted.evidence["exponential"].log_z, abs=1e-3
    )
    assert not ranking.goodness.rejected and not shifted.goodness.rejected


@pytest.mark.parametrize(
    ("truncation", "message"),
    [
        ((2, None), r"1 at position 0 is outside the support of truncated gamma, \[2, inf\)"),
        *((invalid, "expected .low, high.") for invalid in (4, "14", (4, 1), (np.nan, 9), (1,))),
    ],
)
def test_fit_raises_for_invalid_truncation(truncation, message):
    with pytest.raises(ml.InputError, match=message):
        ml.fit([1, 2, 3], "gamma", truncation=truncation)


def test_truncation_flag_applies_to_each_group(tmp_path, capsys):
    (tmp_path / "t.csv").write_text("x,lot\n4.5,a\n5.5,a\n7,b\n9,b\n")
    flags = ["--family", "exponential", "--truncation", "4,", "--group-by", "lot", "--json"]
    assert main(["fit", str(tmp_path / "t.csv"), "--column", "x", *flags]) == 0
    groups = json.loads(capsys.readouterr().out)["groups"]
    assert [group["params"]["rate"] for group in groups.values()] == approx([1, 0.25])
    assert groups["a"]["family"] == "exponential" and groups["a"]["truncation"][0] == 4
