import json

import mpmath
import numpy as np
import pytest
from scipy import special, stats

import marglik as ml
from marglik.cli.app import main
from marglik.regression_models.glm import GlmLikelihood
from marglik.regression_models.negative_binomial import NegativeBinomialLikelihood

RNG = np.random.default_rng(0)
DATA = {
    "x": (X := RNG.normal(size=146)),
    "noisy": RNG.negative_binomial(1.2, 1.2 / 17.2, 146),
    "clean": RNG.poisson(16 * np.exp(X / 2)),
    "clustered": RNG.binomial(20, RNG.beta(2, 2, 146)),
    "binomial": RNG.binomial(20, special.expit(X)),
}


def build_pair(response, family, **arguments):
    return [ml.regression(f"{response} ~ {right}", DATA, family, **arguments) for right in "x1"]


@pytest.mark.parametrize("dispersion", [1e-30, 1e-9, 0.3, 500.0])
@pytest.mark.parametrize("counts", [[0, 0, 3, 17], [10**9, 10**9 + 40_000, 10**9 - 9, 10**9]])
def test_negative_binomial_likelihood_matches_mpmath(counts, dispersion):
    log_mean = float(np.log(np.mean(counts)))
    poisson = GlmLikelihood.from_data("log", np.empty((4, 0)), np.array(counts, float), np.zeros(4))
    (actual,) = NegativeBinomialLikelihood.from_poisson(poisson)(np.array([[log_mean, dispersion]]))
    with mpmath.workdps(80):
        size, mean = 1 / mpmath.mpf(dispersion), mpmath.exp(log_mean)
        expected = sum(
            mpmath.loggamma(y + size)
            - mpmath.loggamma(size)
            - mpmath.loggamma(y + 1)
            + y * mpmath.log(mean / (mean + size))
            + size * mpmath.log(size / (mean + size))
            for y in counts
        )
    assert actual == pytest.approx(float(expected), abs=1e-5)


@pytest.mark.parametrize(
    ("response", "prior"),
    [("clean", None), ("noisy", {"Intercept": stats.norm(0, 5), "x": stats.norm(0, 0.5)})],
)
def test_negative_binomial_evidence_matches_quadrature(response, prior):
    x, y = stats.zscore(X[:20]), DATA[response][:20]
    levels = np.log(y.mean()) + np.linspace(-1.5, 1.5, 61)
    slopes, roots = np.linspace(-1.4, 1.4, 57), (np.arange(50) + 0.5) * 0.04
    means = np.exp(levels[:, None, None] + slopes[:, None] * x)
    log_prior = stats.norm.logpdf(levels, 0, 5)[:, None] + stats.norm.logpdf(slopes, 0, 0.5)
    # SciPy's mass function at mean 1, times the factor that depends on the mean.
    terms = [
        stats.nbinom.logpmf(y, size, size / (size + 1)).sum()
        + np.log(means) @ y
        - np.log((size + means) / (size + 1)) @ (y + size)
        + log_prior
        - size**-0.5
        for size in roots**-2
    ]
    expected = special.logsumexp(terms) + np.log(0.05 * 0.05 * 0.04)
    model = ml.regression("y ~ x", {"x": x, "y": y}, "negative_binomial", prior=prior)
    result = ml.evidence(model, rng=0)
    assert result.log_z == pytest.approx(expected, abs=4 * result.se + 0.002)
    assert model.names == ("Intercept", "x", "dispersion")


def test_negative_binomial_gradient_and_parameter_prior():
    model = ml.regression("noisy ~ x", DATA | {"x": stats.zscore(X)}, "negative_binomial")
    target, points = model.target, np.random.default_rng(1).normal(size=(4, 3)) / 2

    def evaluate(at):
        return target.log_prior(at) + target.log_likelihood(at)

    steps = 1e-6 * np.eye(3)
    expected = np.transpose([evaluate(points + h) - evaluate(points - h) for h in steps]) / 2e-6
    assert target.gradient(points) == pytest.approx(expected, rel=1e-5)
    parameters = target.to_parameters(points)
    assert target.from_parameters(parameters) == pytest.approx(points)
    density = stats.norm.logpdf(parameters[:, :2], 0, [5, 0.5]).sum(axis=1)
    density += stats.weibull_min.logpdf(parameters[:, 2], 0.5)
    assert target.parameter_log_prior(parameters) == pytest.approx(density)


@pytest.mark.parametrize(
    ("response", "family", "arguments"),
    [
        ("noisy", "poisson", {}),
        ("noisy", "poisson", {"prior": stats.norm(0, 3)}),
        ("cbind(clustered, 20 - clustered)", "binomial", {}),
        ("cbind(clustered, 20 - clustered)", "probit", {}),
    ],
)
def test_compare_rejects_overdispersed_models(response, family, arguments):
    models = build_pair(response, family, **arguments)
    for given in (models, models[0].subsets()):
        with pytest.raises(ml.InputError, match=r"dispersion check.*check_dispersion=False"):
            ml.compare(given)


def test_compare_rejects_saved_overdispersed_results(tmp_path):
    comparison = ml.compare(build_pair("noisy", "poisson"), check_dispersion=False, rng=0)
    assert "fail the dispersion check" in str(comparison)
    for index, result in enumerate(comparison.results.values()):
        result.save(tmp_path / f"{index}.npz")
    with pytest.raises(ml.InputError, match="negative_binomial"):
        ml.compare({str(index): ml.load(tmp_path / f"{index}.npz") for index in range(2)})


@pytest.mark.parametrize(
    ("response", "family"), [("clean", "poisson"), ("cbind(binomial, 20 - binomial)", "binomial")]
)
def test_compare_accepts_models_if_one_passes_the_dispersion_check(response, family):
    models = build_pair(response, family)
    assert [model.target.provenance.model_checks[0].passed for model in models] == [True, False]
    assert ml.compare(models, rng=0).ranking[0] == models[0].formula


@pytest.mark.parametrize("link", ["logit", "probit"])
def test_dispersion_check_passes_under_separation(link):
    data = {"y": [0, 0, 10, 10, 10], "x": [1, 2, 3, 4, 6]}
    model = ml.regression("cbind(y, 10 - y) ~ x", data, "bernoulli", link)
    assert all(check.passed for check in model.target.provenance.model_checks)


def test_dispersion_check_agrees_with_pearson_on_quine(reference_dir):
    path = reference_dir / "designs" / "quine.csv"
    (check,) = ml.regression(
        "Days ~ Eth + Sex + Age + Lrn", path, "poisson"
    ).target.provenance.model_checks
    assert check.figure == pytest.approx(13.2, rel=0.02)


def test_compare_command_checks_dispersion(tmp_path, capsys):
    path = tmp_path / "counts.csv"
    np.savetxt(path, np.c_[X, DATA["noisy"]], delimiter=",", header="x,y", comments="")
    command = ["compare", "--data", str(path), "y ~ x", "--all-subsets", "--seed=0", "--json"]
    assert main([*command, "--family=poisson"]) == 2
    assert "dispersion check" in capsys.readouterr().err
    assert main([*command, "--family=poisson", "--no-check-dispersion", "--sensitivity"]) == 0
    capsys.readouterr()
    assert main([*command, "--family=negative_binomial"]) == 0
    assert json.loads(capsys.readouterr().out)["inclusion"]["x"]["log_bayes_factor"] < 0
