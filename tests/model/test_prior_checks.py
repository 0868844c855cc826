import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import marglik as ml
from marglik.model.priors.distributions import describe_prior, wrap_distribution
from marglik.model.priors.normalization import require_unit_mass


class Ramp:
    __make_distribution_version__, parameters, support = "1.16.0", {"c": (0, np.inf)}, (0, 1)

    def pdf(self, x, c):
        return c * x


class ClassicRamp(stats.rv_continuous):
    def _pdf(self, x, c):
        return c * x


class NarrowPeak(stats.rv_continuous):
    def _pdf(self, x, c):
        return c * stats.norm.pdf(x, 300, 0.5)


NewStyleRamp, classic_ramp = stats.make_distribution(Ramp()), ClassicRamp(a=0, b=1)


@pytest.mark.parametrize(
    "make_prior",
    [
        lambda c: {"x": NewStyleRamp(c=c)},
        lambda c: {"x": 2 * NewStyleRamp(c=c) + 1},
        lambda c: {"x": NewStyleRamp(c=[2, c])},
        lambda c: {"x": classic_ramp([2, c])},
        lambda c: {"x": NarrowPeak(a=290)(c / 2)},
        lambda c: {"s": stats.uniform(1, 1), "x": lambda s: classic_ramp(c, scale=s)},
        lambda c: [NewStyleRamp(c=c)],
    ],
)
def test_model_checks_the_mass_of_custom_densities(make_prior):
    ml.Model(lambda **_: 0.0, make_prior(2.0))
    with pytest.raises(ml.InputError, match=r"integrates to 1\.5\."):
        ml.Model(lambda **_: 0.0, make_prior(3.0))


def test_model_accepts_a_density_with_mass_beyond_floating_point_resolution():
    prior = stats.make_distribution(stats.lognorm)(s=40) + 100
    require_unit_mass("x", prior)
    assert prior.cdf(100 + 1e-12) > 0.2


def test_model_checks_a_conditional_density_at_several_parent_values():
    prior = {"s": stats.uniform(1, 2), "x": lambda s: classic_ramp(s)}  # normalised at the median
    with pytest.raises(ml.InputError, match=r"x given s=.* integrates to"):
        ml.Model(lambda s, x: 0.0, prior)


@pytest.mark.parametrize("df", [5, np.inf])
def test_evidence_of_a_badly_scaled_multivariate_prior_is_one(df):
    prior = stats.multivariate_t([0, 0], np.diag([1e6, 1e-6]), df=df, allow_singular=True)
    model = ml.Model(lambda x: np.zeros(len(x)), {"x": prior}, vectorized=True)
    result = ml.evidence(model, rng=0)
    assert abs(result.log_z) < 4 * result.se + 1e-6


@given(st.integers(0, 2**32), st.sampled_from([0.7, 4, 300, np.inf]))
def test_multivariate_density_is_equivariant_under_a_change_of_units(seed, df):
    rng = np.random.default_rng(seed)
    root, units = rng.standard_normal((3, 6)), 10 ** rng.uniform(-8, 8, 3)
    reference = stats.multivariate_t(rng.standard_normal(3), root @ root.T, df=df)
    centre = reference.mean if np.isinf(df) else reference.loc
    shape = root @ root.T * np.outer(units, units)
    prior = wrap_distribution(
        "x", stats.multivariate_t(centre * units, shape, df=df, allow_singular=True)
    )
    values = prior.sample((2000, 3), rng)
    expected = reference.logpdf(values / units) - np.log(units).sum()
    np.testing.assert_allclose(prior.log_density(values), expected, atol=1e-8)
    standardized = (values.dot(1 / units) - centre.sum()) / np.linalg.norm(root.sum(axis=0))
    assert stats.kstest(standardized, stats.t(df).cdf).pvalue > 1e-5


@pytest.mark.parametrize(
    ("prior", "expected"),
    [
        (stats.uniform(-1, 2), "uniform(lower=-1, upper=1)"),
        (stats.uniform(2459000.25, 0.5), "uniform(lower=2459000.25, upper=2459000.75)"),
        (stats.uniform([0, 1], 2), "uniform(lower=[0, 1], upper=[2, 3])"),
        (stats.norm(scale=3), "norm(0, 3)"),
        (stats.gamma(2, 3), "gamma(a=2, loc=3)"),
        (stats.halfnorm(0, 5), "halfnorm(loc=0, scale=5)"),
        (stats.truncnorm(-1, 2, 10, 3), "truncnorm(a=-1, b=2, loc=10, scale=3) on [7, 16]"),
        (stats.dirichlet([1, 2]), "dirichlet(alpha=[1, 2])"),
    ],
)
def test_describe_names_ambiguous_arguments(prior, expected):
    assert describe_prior(prior) == expected
