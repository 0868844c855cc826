import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import marglik as ml
from tests.integration.samplers.common import assert_matches, import_sampler

bmb = import_sampler("bambi")


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    group, x = np.repeat(np.arange(6), 10), rng.normal(20, 2, 60)
    y = 1 + 0.5 * x + rng.normal(0, 1, 6)[group] + rng.normal(0, 1, 60)
    kind = np.tile(list("abc"), 20)
    choice = rng.choice(list("pqr"), 60)
    return pd.DataFrame({"y": y, "x": x, "group": group + 1, "kind": kind, "choice": choice})


def fit(model):
    # At the default acceptance rate the chains diverge, and bridge sampling rejects them.
    options = {"chains": 2, "cores": 1, "target_accept": 0.95, "progressbar": False}
    return model.fit(1000, tune=500, random_seed=1, **options)


@pytest.mark.slow
def test_a_hierarchy_with_uncentred_predictors_from_a_nuts_fit(table):
    priors = {
        "Intercept": bmb.Prior("Normal", mu=10, sigma=3),
        "x": bmb.Prior("Normal", mu=0, sigma=1),
        "1|group": bmb.Prior("Normal", mu=0, sigma=bmb.Prior("HalfNormal", sigma=2)),
        "sigma": bmb.Prior("HalfNormal", sigma=2),
    }
    model = bmb.Model("y ~ x + (1|group)", table, priors=priors)
    idata = fit(model)
    result = ml.evidence(ml.from_bambi(model), idata, rng=0)

    # Given the two scales y is normal. The intercept's prior is that of the centred predictor.
    x, same = (table.x - table.x.mean()).to_numpy(), np.equal.outer(*[table.group.to_numpy()] * 2)
    logs, step = np.linspace(-6, 2.5, 171, retstep=True)
    scales = np.exp(logs)
    terms = []
    for tau in scales:
        spectrum, axes = np.linalg.eigh(9 + np.outer(x, x) + tau**2 * same)
        sds = np.sqrt(np.maximum(spectrum, 0) + scales[:, None] ** 2)
        terms.append(stats.norm.logpdf((table.y.to_numpy() - 10) @ axes, 0, sds).sum(axis=1))
    log_prior = stats.halfnorm.logpdf(scales, scale=2) + logs + np.log(step)
    assert_matches(result, special.logsumexp(terms + log_prior + log_prior[:, None]))
    assert result.method == "bridge"
    assert np.array_equal(result.draws["Intercept"], idata.posterior["Intercept"].values.ravel())
    assert "1|group[0]" not in result.draws.layout.labels
    assert "1|group[6]" in result.draws.layout.labels
    exported = result.draws.to_arviz().posterior["1|group"]
    assert exported.dims == idata.posterior["1|group"].dims
    assert "predictors centred" in " ".join(result.provenance.notes)
    assert "Intercept (centred predictors)" in dict(result.provenance.priors)


@pytest.mark.parametrize(
    ("formula", "family"),
    [("y ~ x + kind + (0 + kind|group)", "gaussian"), ("choice ~ x + kind", "categorical")],
)
@pytest.mark.usefixtures("numpy_backend")
def test_from_bambi_array_terms_match_the_pymc_model(table, formula, family):
    """The draws of a default fit must map to the very points that the sampler visited."""
    model = bmb.Model(formula, table, family=family)
    # The draws need not have converged, and so few are not worth compiling for.
    idata = model.fit(
        10, tune=20, chains=1, random_seed=1, progressbar=False, nuts={"max_treedepth": 3}
    )
    adapted = ml.from_bambi(model)
    target = adapted.target
    values = ml.read_draws(idata, columns=target.layout.names).values
    points = target.from_parameters(values)
    assert np.allclose(target.to_parameters(points), values)
    log_density = target.log_prior(points) + target.log_likelihood(points)
    stored = idata.sample_stats["lp"].values.ravel()
    assert np.ptp(stored) > 0.1
    assert np.ptp(log_density - stored) < 1e-6
    for name, dims in target.layout.dims.items():
        assert dims == idata.posterior[name].dims[2:]
    assert "scales its default priors" in " ".join(target.provenance.notes)


def test_from_bambi_names_a_flat_prior(table):
    with pytest.raises(ml.InputError, match="prior of x is improper"):
        ml.from_bambi(bmb.Model("y ~ x", table, priors={"x": bmb.Prior("Flat")}))


@pytest.mark.parametrize(("is_centred", "expected"), [(True, -8.089), (False, -8.399)])
@pytest.mark.usefixtures("numpy_backend")
def test_intercept_prior_is_labelled_when_centred(is_centred, expected):
    table = pd.DataFrame({"x": [10.0, 11, 12, 13], "y": [1.0, 2, 2, 4]})
    normal = bmb.Prior("Normal", mu=0, sigma=1)
    priors = {"Intercept": normal, "x": normal, "sigma": 1.0}
    model = bmb.Model("y ~ x", table, priors=priors, center_predictors=is_centred)
    result = ml.evidence(ml.from_bambi(model), rng=0)
    assert result.log_z == pytest.approx(expected, abs=1e-3 + 4 * result.se)
    assert ("predictors centred" in " ".join(result.provenance.notes)) == is_centred
    assert ("Intercept" in dict(result.provenance.priors)) != is_centred


def test_data_record_keeps_weights():
    table = pd.DataFrame({"y": [1.0, 2, 4], "w": [1, 2, 3]})
    record = ml.from_bambi(bmb.Model("weighted(y, w) ~ 1", table)).target.provenance.data
    assert (record.n_observations, record.total, record.measure) == (6, 17, "density")


@pytest.mark.usefixtures("numpy_backend")
def test_sensitivity_scales_bambi_priors():
    table = pd.DataFrame({"x": [10.0, 11, 12, 13], "y": [1.0, 2, 2, 4]})
    priors = {"Intercept": bmb.Prior("Normal", mu=0, sigma=1), "sigma": 1.0}
    model = bmb.Model("y ~ x", table, priors=priors | {"x": bmb.Prior("Normal", mu=0, sigma=2)})
    results = ml.sensitivity(model, widths=[3], rng=0, target_se=0.05)
    x = (table.x - table.x.mean()).to_numpy()
    for result, width in ((results.baseline, 1), (results["× 3"], 3)):
        covariance = width**2 * (1 + 4 * np.outer(x, x)) + np.eye(4)
        assert_matches(result, stats.multivariate_normal(cov=covariance).logpdf(table.y), 0.05)
    idata = results.baseline.draws.to_arviz()
    model.predict(idata)
    model.compute_log_likelihood(idata)
    means = (
        idata.posterior["Intercept"].values[..., None]
        + idata.posterior["x"].values[..., None] * table.x.values
    )
    np.testing.assert_allclose(idata.posterior["mu"], means)
    np.testing.assert_allclose(idata.log_likelihood["y"], stats.norm.logpdf(table.y.values, means))


@pytest.mark.usefixtures("numpy_backend")
def test_with_prior_matches_a_bambi_model_built_with_those_priors(table):
    priors = {
        "x": bmb.Prior("StudentT", nu=3, mu=0, sigma=1),
        "1|group": bmb.Prior("Normal", mu=0, sigma=bmb.Prior("Exponential", lam=2)),
    }
    intercept = {"Intercept": bmb.Prior("Normal", mu=10, sigma=3)}
    original = ml.from_bambi(bmb.Model("y ~ x + (1|group)", table, priors=intercept))
    built = ml.from_bambi(bmb.Model("y ~ x + (1|group)", table, priors=intercept | priors)).target
    replaced = original.with_prior(priors).target
    values = built.to_parameters(np.random.default_rng(0).normal(size=(3, built.ndim)))
    parts = built.layout.unpack(values)
    log_densities = [
        target.compiled.log_density(target.compiled.unconstrain(target.layout.pack(parts, 3)))
        for target in (built, replaced)
    ]
    np.testing.assert_allclose(*log_densities)
    assert replaced.layout == original.target.layout
    assert "1|group_offset" not in original.scale_prior(2.0)[0]
