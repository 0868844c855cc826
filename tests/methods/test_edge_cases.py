"""Inputs on which other tools fail. U is mu ~ N(0, 1) with one observation 1 ~ N(mu, 1)."""

import numpy as np
import pytest
from scipy import special, stats

import marglik as ml

U = stats.norm.logpdf(1, 0, np.sqrt(2))


def log_u(mu):
    return -0.5 * (1 - mu) ** 2 - 0.5 * np.log(2 * np.pi)


def assert_matches(z, expected):
    assert z.reliable
    assert z.se <= 0.01
    assert abs(z.log_z - expected) <= (1 if z.method == "quadrature" else 4) * z.se + 5e-7


@pytest.fixture(params=[0, 1, 3], ids=["alone", "one spare parameter", "three spare"])
def solve(request):
    """Each case runs as given, and with unused parameters that send it down the other paths."""

    def run(log_likelihood, prior):
        spare = {"spare": stats.norm(np.zeros(request.param))} if request.param else {}
        model = ml.Model(lambda mu, spare=None: log_likelihood(mu), {"mu": prior, **spare})
        return ml.evidence(model, rng=1)

    return run


@pytest.mark.parametrize("shift", [1000, -1e9])
def test_a_constant_shifts_log_z_and_leaves_the_error(solve, shift):
    plain, shifted = solve(log_u, stats.norm()), solve(lambda mu: log_u(mu) + shift, stats.norm())
    assert_matches(plain, U)
    assert_matches(shifted, U + shift)
    assert shifted.se == pytest.approx(plain.se, rel=0.2)


@pytest.mark.parametrize("unit", [1e-8, 1e8])
def test_units_do_not_matter(solve, unit):
    assert_matches(solve(lambda mu: log_u(mu / unit), stats.norm(0, unit)), U)


def test_an_unused_parameter_has_a_bayes_factor_of_one():
    models = {
        "plain": ml.Model(log_u, {"mu": stats.norm()}),
        "padded": ml.Model(
            lambda mu, extra: log_u(mu), {"mu": stats.norm(), "extra": stats.norm()}
        ),
    }
    factor = ml.compare(models, rng=0).log_bayes_factor("padded", "plain")
    assert abs(factor.value) <= factor.se < 0.001


@pytest.mark.parametrize("zero", [-np.inf, -1e300])
def test_a_forbidden_region(solve, zero):
    assert_matches(solve(lambda mu: zero if mu > 2 else log_u(mu), stats.norm()), -1.532605)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_an_undefined_region_is_an_error_with_a_count_and_a_point(solve, bad):
    with pytest.raises(ml.InputError, match=r"at \d+ of [\d,]+ points.* mu=[23]\."):
        solve(lambda mu: bad if mu > 2 else log_u(mu), stats.norm())


@pytest.mark.parametrize(
    ("prior", "expected"),
    [
        (stats.halfnorm(), -1.096473),
        (stats.norm(0, 10), -3.231449),
        (stats.norm(0, 100), -5.524209),
    ],
)
def test_other_priors(solve, prior, expected):
    assert_matches(solve(log_u, prior), expected)


def far_away(mu):
    return -2 * (100 - mu) ** 2 - 0.5 * np.log(np.pi / 2)


def test_a_posterior_far_in_the_priors_tail(solve):
    assert_matches(solve(far_away, stats.norm(0, 0.5)), -10000.572365)


@pytest.mark.parametrize("ndim", [1, 3])
def test_a_prior_transform_that_cannot_reach_the_posterior_raises(ndim):
    prior = ml.PriorTransform(lambda u: 0.5 * special.ndtri(u), ndim)
    model = ml.Model(lambda x: far_away(x[:, 0]), prior, vectorized=True)
    with pytest.raises(ml.UnreliableEstimate, match=r"8\.2 standard deviations"):
        ml.evidence(model, rng=0)


@pytest.mark.parametrize("seed", range(5))
def test_a_spike_beside_a_broad_mode(seed):
    def log_likelihood(x):
        components = stats.norm.logpdf(x, 0.3, 1e-4), stats.norm.logpdf(x, 0.7, np.sqrt(1e-3))
        return np.logaddexp(*components) - np.log(2)

    z = ml.evidence(ml.Model(log_likelihood, {"x": stats.uniform()}, vectorized=True), rng=seed)
    assert_matches(z, 0.0)
    assert [mode.share for mode in z.modes] == pytest.approx([0.5, 0.5], abs=0.02)


@pytest.mark.parametrize("method", ["auto", "quadrature"])
def test_a_plateau_on_a_plateau(method):
    model = ml.Model(
        lambda x: np.where(np.square(x).sum(axis=1) < 1, np.log(10), 0.0),
        [stats.uniform(-2, 4)] * 2,
        vectorized=True,
    )
    assert_matches(ml.evidence(model, method=method, rng=0), 1.017816)


@pytest.mark.parametrize("prior", [stats.norm(), stats.uniform(), stats.cauchy(), stats.gamma(0.5)])
def test_a_flat_likelihood(solve, prior):
    assert_matches(solve(lambda mu: 0.0, prior), 0.0)


def test_a_likelihood_that_is_zero_on_most_of_the_prior(solve):
    assert_matches(solve(lambda x: 0.0 if x < 0.1 else -np.inf, stats.uniform()), np.log(0.1))


@pytest.mark.parametrize(
    ("log_likelihood", "vectorized", "cause"),
    [
        (lambda mu: np.full(len(mu), -np.inf), True, "zero at all"),
        (lambda mu: 1 / 0, False, "ZeroDivisionError"),
        (lambda mu: mu[[10**6]], True, "IndexError"),
        (lambda mu: np.zeros(3), False, r"shape \(3,\)"),
        (lambda mu: 0.0, True, r"returned shape \(\)"),
        (lambda mu: None, False, "returned None"),
    ],
)
def test_a_broken_likelihood_is_named_with_a_point(log_likelihood, vectorized, cause):
    with pytest.raises(ml.InputError, match=f"{cause}.*mu="):
        ml.evidence(ml.Model(log_likelihood, {"mu": stats.norm()}, vectorized=vectorized), rng=0)


@pytest.mark.parametrize("vectorized", [False, True])
def test_a_likelihood_that_changes_its_argument(vectorized):
    def log_likelihood(x):
        x -= 1
        x *= x
        return -0.5 * (x + np.log(2 * np.pi)).sum(axis=-1)

    model = ml.Model(log_likelihood, [stats.norm()] * 3, vectorized=vectorized)
    assert_matches(ml.evidence(model, rng=0), 3 * U)


def test_a_float32_likelihood(solve):
    assert_matches(solve(lambda mu: np.float32(log_u(mu)), stats.norm()), U)


def test_a_point_null():
    z = ml.evidence(ml.Model(lambda: log_u(0.0), {}))
    assert (z.log_z, z.se, z.reliable) == (log_u(0.0), 0.0, True)


def test_a_prior_with_mass_beyond_floating_point_raises_only_if_it_matters():
    vague = {"rate": stats.gamma(0.001, scale=1000)}
    three = ml.evidence(
        ml.Model(lambda rate: stats.poisson.logpmf(3, rate), vague, vectorized=True), rng=0
    )
    assert_matches(three, stats.nbinom.logpmf(3, 0.001, 0.001 / 1.001))
    with pytest.raises(ml.UnreliableEstimate, match="numerical edge"):
        ml.evidence(ml.Model(lambda rate: -rate, vague, vectorized=True), rng=0)
