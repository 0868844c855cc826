import math

import numpy as np
import pytest
from scipy import stats

import marglik as ml
from marglik.methods.reweight import reweight_evidence

Y = np.array([1.0, -0.5, 0.3])


def log_likelihood(mu):
    return -0.5 * np.square(Y - mu).sum(axis=1) - 1.5 * math.log(2 * math.pi)


def build_three_means_model(sd=2.0):
    return ml.Model(log_likelihood, {"mu": stats.norm(np.zeros(3), sd)}, vectorized=True)


def compute_exact_log_z(sd):
    return stats.norm.logpdf(Y, 0, math.hypot(1, sd)).sum()


def test_sensitivity_reweights_narrower_and_reruns_wider_priors():
    model = build_three_means_model()
    result = ml.sensitivity(model, ml.evidence(model, rng=0), widths=[0.02, 0.7, 1, 5], rng=0)
    for label, z in result.items():
        assert abs(z.log_z - compute_exact_log_z(2 * result.widths[label])) < 4 * z.se + 1e-9
    reweighted = [label for label, z in result.items() if z.method == "reweighting"]
    assert reweighted == ["× 0.7"] and result["× 0.7"].n_evaluations == 0


def test_reweighted_error_bars_are_not_too_small():
    model, errors = build_three_means_model(), []
    narrow = build_three_means_model(1.2).target
    for seed in range(30):
        z = ml.evidence(model, rng=seed)
        other = reweight_evidence(z, model.target, narrow, 0.02, np.random.default_rng(seed))
        errors.append((other.log_z - compute_exact_log_z(1.2)) / other.se)
    assert np.sqrt(np.mean(np.square(errors))) < 1.35 and np.abs(errors).max() < 4


def test_sensitivity_finds_mode_outside_original_prior():
    def log_bimodal_likelihood(mu):
        return np.logaddexp(stats.norm.logpdf(mu, 0, 0.3), stats.norm.logpdf(mu, 12, 0.3))

    model = ml.Model(log_bimodal_likelihood, {"mu": stats.norm()}, vectorized=True)
    priors = {"wide": {"mu": stats.norm(0, 10)}, "heavy": {"mu": stats.cauchy(0, 10)}}
    result = ml.sensitivity(model, ml.evidence(model, rng=0), priors, rng=0)
    expected = math.log(stats.norm.pdf([0, 12], 0, math.hypot(10, 0.3)).sum())
    assert result["wide"].log_z == pytest.approx(expected, abs=4 * result["wide"].se + 1e-6)
    assert result["heavy"].method != "reweighting"


def test_sensitivity_reruns_for_wider_support():
    model = ml.Model(lambda x: 0 * x, {"x": stats.uniform(0, 1)}, vectorized=True)
    result = ml.sensitivity(model, None, {"longer": {"x": stats.uniform(0, 1.05)}}, rng=0)
    assert result["longer"].log_z == pytest.approx(0, abs=0.005)
    with pytest.raises(ml.InputError, match="can be stretched"):
        ml.sensitivity(model)


@pytest.mark.parametrize(
    ("prior", "doubled"),
    [
        (stats.norm(3, scale=2), stats.norm(3, 4)),
        (stats.gamma(2, 1, 3), stats.gamma(2, 1, 6)),
        (stats.Normal(mu=3, sigma=2), stats.norm(3, 4)),
    ],
)
def test_sensitivity_widths_keep_median_or_bound(prior, doubled):
    def build_model(source):
        return ml.Model(lambda x: stats.norm.logpdf(2, x[:, 0]), [source], vectorized=True)

    z = ml.sensitivity(build_model(prior), widths=[2], rng=0)["× 2"]
    assert z.log_z == pytest.approx(
        ml.evidence(build_model(doubled), rng=0).log_z, abs=4 * z.se + 1e-4
    )


def test_sensitivity_scales_priors_of_comparison():
    null = ml.Evidence(compute_exact_log_z(0), 0.0)
    comparison = ml.compare({"free": build_three_means_model(), "null": null}, rng=0)
    result = ml.sensitivity(comparison, widths=[0.5, 4], rng=0)
    for label, other in result.items():
        factor = other.log_bayes_factor("free", "null")
        assert (
            abs(
                factor.value
                - compute_exact_log_z(2 * result.widths[label])
                + compute_exact_log_z(0)
            )
            < 4 * factor.se + 1e-9
        )
    assert "all of null" in repr(result)


def test_sensitivity_scales_built_in_models():
    data = {"x": np.arange(12.0), "y": [0, 0, 1, 0, 0, 1, 0, 1, 1, 0, 1, 1]}
    for family, scale in [("normal", math.sqrt(2) / 4), ("bernoulli", 1.0)]:
        z = ml.sensitivity(ml.regression("y ~ x", data, family), widths=[0.8], rng=0)["× 0.8"]
        expected = ml.evidence(ml.regression("y ~ x", data, family, prior=0.8 * scale), rng=1)
        assert abs(z.log_z - expected.log_z) < 4 * math.hypot(z.se, expected.se)
    wide = ml.sensitivity(ml.ttest(t=2, n=30), priors={"wide": 1.0})["wide"]
    assert wide.probabilities == ml.ttest(t=2, n=30, scale=1).probabilities


def test_sensitivity_rejects_result_of_other_model():
    with pytest.raises(ml.InputError, match="other priors"):
        ml.sensitivity(build_three_means_model(), ml.evidence(build_three_means_model(1), rng=0))


def test_sensitivity_distinguishes_centered_coefficients():
    rng = np.random.default_rng(0)
    data = {"x": rng.normal(2, 1, 60), "z": rng.normal(3, 1, 60), "y": rng.poisson(4, 60)}
    model = ml.regression("y ~ x * z", data, "poisson")
    z = ml.evidence(model, rng=0)
    prior = {name: stats.norm(s["mean"], 0.9 * s["sd"]) for name, s in z.draws.summary().items()}
    actual = ml.sensitivity(model, z, {"own": prior}, rng=0, target_se=0.05)["own"]
    expected = ml.evidence(model.with_prior(prior), rng=1)
    assert abs(actual.log_z - expected.log_z) < 4 * np.hypot(actual.se, expected.se)


def test_sensitivity_of_subsets_follows_conclusion_and_inclusion():
    x, w, noise = np.random.default_rng(0).normal(size=(3, 30))
    data = {"x": x, "w": w, "y": 3 * x + noise}
    comparison = ml.compare(ml.regression("y ~ x + w", data).subsets())
    text = repr(ml.sensitivity(comparison, widths=[1, 2]))
    assert "“{}” relative to “{}”".format(*comparison.ranking) in text
    wide = ml.compare(ml.regression("y ~ x + w", data, prior=2**-0.5).subsets())
    (row,) = (line.split() for line in text.splitlines() if line.startswith("w "))
    expected = [math.exp(c.inclusion["w"].log_bayes_factor) for c in (comparison, wide)]
    assert list(map(float, row[1:])) == pytest.approx(expected, rel=1e-4)
