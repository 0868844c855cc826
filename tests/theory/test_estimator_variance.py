import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import marglik as ml
from marglik import conjugate
from tests.conjugate.cases import CASES, DESIGN, X

# m, a, b, log Z, and the limits of N·Var log for the mean likelihood and the harmonic mean.
TABLE = [
    (1, 1, 1, -2.48490664979, 0.371428571429, math.inf),
    (1, 2, 5, -2.82137888641, 0.527272727273, math.inf),
    (1, 3, 2, -2.16905370037, 0.09375, 0.371428571429),
    (5, 11, 6, -9.87223872926, 0.13810653328, 1.47865744547),
    (10, 40, 20, -19.2997777077, 0.0615196378494, 0.158445947011),
    (100, 0.5, 0.5, -194.032835853, 14.3707009416, math.inf),
    (1e6, 1, 1, -1909549.79505, 1035.4828155, math.inf),
    (1, 1e6, 1e6, -2.07944204168, 4.99999250003e-7, 5.00001500003e-7),
    (1, 2e9, 1e9, -1.90954250538, 4.99999999194e-19, 5.00000000194e-19),
]


def compute_both_variances(model):
    return [ml.estimator_variance(model, name) for name in ("mean_likelihood", "harmonic_mean")]


def build_bernoulli_model(m, a, b):
    return conjugate.beta_bernoulli(successes=2 * m, failures=m, a=a, b=b)


@pytest.mark.parametrize("row", [*TABLE, np.transpose(TABLE)])
def test_estimator_variance_matches_reference_table(row):
    model = build_bernoulli_model(*row[:3])
    mean, harmonic = compute_both_variances(model)
    actual = [model.log_z, mean.relative_variance, harmonic.relative_variance]
    assert np.array(actual) == pytest.approx(np.array(row[3:]), rel=1e-10, abs=0)
    assert np.all(mean.finite)
    assert np.all(harmonic.finite == np.isfinite(row[5]))
    assert np.all(harmonic.better == "mean_likelihood")


@pytest.mark.parametrize("m", [1, 7, 10**6])
def test_the_boundaries_are_infinite(m):
    for a, b, reason in ((2 * m, 5 * m, "a = "), (5 * m, m, "b = ")):
        variance = compute_both_variances(build_bernoulli_model(m, a, b))[1]
        assert variance.finite is False
        assert reason in variance.reason
        assert variance.variance(10) == variance.variance(10, log=True) == math.inf
        assert variance.draws_needed() == math.inf
        assert (
            compute_both_variances(
                build_bernoulli_model(m, np.nextafter(a, np.inf), np.nextafter(b, np.inf))
            )[1].finite
            is True
        )


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (conjugate.poisson_gamma([3, 1, 4], shape=8, rate=9), "shape = 8 ≤ the total count = 8"),
        (conjugate.poisson_gamma([3, 1, 4], shape=9, rate=3), "rate = 3 ≤ the total exposure"),
        (conjugate.normal_known_precision(X, precision=4, prior_precision=20), "n·precision = 20"),
        (conjugate.normal_gamma(X, prior_count=5, shape=9, rate=1e4), "prior_count = 5 ≤ n = 5"),
        (conjugate.normal_gamma(X, prior_count=6, shape=9, rate=1), "rate = 1 ≤"),
        (conjugate.dirichlet_multinomial([1, 2, 3], [9, 2, 9]), "alpha[1] = 2 ≤ counts[1] = 2"),
        (
            conjugate.linear_regression(
                DESIGN, X, prior_precision=DESIGN.T @ DESIGN, shape=9, rate=1e40
            ),
            "ratio of prior_precision to XᵀX = 1 ≤ 1",
        ),
    ],
)
def test_the_reason_names_the_failed_condition(model, cause):
    mean, harmonic = compute_both_variances(model)
    assert mean.finite and not harmonic.finite
    assert cause in harmonic.reason and cause in repr(harmonic)
    assert model.log_normalizer(-1) == math.inf


def test_variances_of_the_averages():
    mean, harmonic = compute_both_variances(build_bernoulli_model(1, 3, 2))
    # Z = 4/35, Z(2) = 1/70 and Z(−1) = 12.
    assert mean.variance(100) == pytest.approx((1 / 70 - (4 / 35) ** 2) / 100)
    assert harmonic.variance([1, 100]) == pytest.approx((105 - (35 / 4) ** 2) / np.array([1, 100]))
    assert (mean.draws_needed(0.01), harmonic.draws_needed(0.01)) == (938, 3715)
    tiny = compute_both_variances(build_bernoulli_model(1e6, 1, 1))[0]
    expected = 2 * -1909549.79505 + math.log(1035.4828155 / 1000)
    assert tiny.variance(1000, log=True) == pytest.approx(expected, rel=1e-11)


@given(st.integers(1, 10**5), st.floats(-6, 4), st.floats(-6, 4))
def test_the_mean_likelihood_is_always_better(m, log_a, log_b):
    mean, harmonic = compute_both_variances(
        build_bernoulli_model(m, 2 * m * (1 + 10**log_a), m * (1 + 10**log_b))
    )
    assert mean.log_second_moment < harmonic.log_second_moment < math.inf


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_simulation_agrees_with_each_finite_variance(case):
    model = case.build()
    simulation = conjugate.simulate(model, n_draws=60, repeats=4000, rng=1)
    pairs = zip(
        compute_both_variances(model),
        (simulation.mean_likelihood, simulation.harmonic_mean),
        strict=True,
    )
    for theory, seen in pairs:
        assert seen.observed_se < 0.06 * seen.observed
        assert seen.observed == pytest.approx(theory.relative_variance, abs=4 * seen.observed_se)
        assert seen.observed_of_log == pytest.approx(theory.relative_variance, rel=0.12)


def test_simulation_in_chunks_ends_its_traces_at_its_estimates():
    simulation = conjugate.simulate(
        build_bernoulli_model(5, 1, 1), n_draws=50_000, repeats=8, rng=0
    )
    for repeats in (simulation.mean_likelihood, simulation.harmonic_mean):
        assert repeats.running[:, -1] == pytest.approx(repeats.log_z[:6])
    assert abs(simulation.mean_likelihood.bias) < 0.01
    assert simulation.harmonic_mean.bias > 4 * simulation.harmonic_mean.log_z.std() / 8**0.5
    assert simulation.harmonic_mean.observed_se == math.inf
    assert "infinite" in repr(simulation)


@pytest.mark.parametrize("prior_sd", [0.05, 1, 1000])
def test_other_models_are_estimated_from_a_run(prior_sd):
    def log_likelihood(mu):
        return stats.norm.logpdf(1, mu, 1).sum(axis=1)

    model = ml.Model(log_likelihood, {"mu": stats.norm(np.zeros(3), prior_sd)}, vectorized=True)
    twin = compute_both_variances(conjugate.normal_known_precision([1], sd=1, prior_sd=prior_sd))[0]
    actual = ml.estimator_variance(model, rng=0)
    assert actual.finite
    assert actual.log_second_moment == pytest.approx(3 * twin.log_second_moment, rel=0.06)
    error = actual.log_second_moment - 3 * twin.log_second_moment
    assert abs(error) < 4 * actual.log_second_moment_se
    unknown = ml.estimator_variance(model, "harmonic_mean")
    assert unknown.finite is None and "Unknown" in repr(unknown)
    assert math.isnan(unknown.variance(10)) and math.isnan(unknown.draws_needed())


def test_an_unbounded_likelihood_is_not_called_finite():
    model = ml.Model(lambda x: -0.6 * np.log(x), {"x": stats.uniform()}, vectorized=True)
    assert ml.estimator_variance(model, rng=0, max_evaluations=100_000).finite is None
