"""The default method on models with a gradient and many latent variables."""

import numpy as np
import pytest
from scipy import special, stats

import marglik as ml
from benchmarks.problems import hierarchical as problems
from benchmarks.problems.hierarchical import compute_normal_log_density
from benchmarks.problems.latent_processes import build_ridge_regression
from benchmarks.problems.narrow_signals import build_flare, build_sinusoid
from marglik.latent.preparation import MultimodalModel, UnsuitableModel
from marglik.methods import hamiltonian, hierarchical
from marglik.runtime.evaluator import Evaluator
from marglik.runtime.job import Estimate, Job


def assert_matches(result, log_z, method="hierarchical"):
    assert result.method == method
    assert result.se <= 0.05
    assert abs(result.log_z - log_z) < 4 * np.hypot(result.se, problems.MAX_REFERENCE_SE)


def make_job(model):
    return Job(Evaluator(model.target), np.random.default_rng(0), 0.05)


@pytest.fixture(scope="module")
def poisson_model():
    return problems.build_groups("poisson", 50, 1, True).model


@pytest.mark.parametrize(
    ("build", "arguments"),
    [
        (problems.build_groups, ("normal", 40, 1, False)),
        (problems.build_groups, ("binomial", 30, 2, True)),
        (problems.build_chain, ("normal", 60, False)),
        (problems.build_crossed, (40, 12, True)),
        (build_ridge_regression, (20,)),
        (build_flare, (12, 0.03, -9)),
        (build_sinusoid, (12, 3, 3)),
    ],
)
def test_evidence_matches_exact_marginal(build, arguments):
    problem = build(*arguments)
    result = ml.evidence(problem.model, target_se=0.05, rng=0)
    assert_matches(result, problem.compute_reference()[0])
    assert result.n_evaluations < 60_000


def test_evidence_covers_neck_of_centered_eight_schools():
    result = ml.evidence(problems.build_schools().model, rng=0)
    assert_matches(result, -31.311347)
    assert result.n_evaluations < 22_100
    assert result.draws["tau"].mean() == pytest.approx(3.6, abs=0.5)


def test_evidence_covers_tail_in_which_other_globals_narrow():
    result = ml.evidence(problems.build_design("lattice").model, target_se=0.05, rng=0)
    assert_matches(result, -162.9085)  # from `compute_reference`, which takes seconds


def test_evidence_counts_both_signs_of_a_loading():
    y = np.random.default_rng(0).normal(0, 1.5, 60)

    def evaluate(loading, scales, factors, with_gradient):
        if with_gradient:
            scores = (y - loading * factors) / 0.25
            return (scores * factors).sum(axis=1, keepdims=True), scales, scores * loading - factors
        terms = compute_normal_log_density(y, loading * factors, 0.5)
        return (terms + compute_normal_log_density(factors, 0, 1)).sum(axis=1)

    grid = np.arange(-10, 10, 0.01)
    terms = stats.norm.logpdf(y, 0, np.hypot(grid[:, None], 0.5)).sum(axis=1)
    result = ml.evidence(problems.build_density_model(evaluate, 1, 0, 60), target_se=0.05, rng=0)
    assert_matches(result, special.logsumexp(terms + stats.norm.logpdf(grid, 0, 2), b=0.01))
    assert [mode.share for mode in result.modes] == pytest.approx([0.5, 0.5], abs=0.1)


def test_preparation_rejects_one_bimodal_group_among_many():
    y, is_squared = np.append(2, np.random.default_rng(0).normal(size=199)), np.arange(200) == 0

    def evaluate(means, scales, effects, with_gradient):
        residuals = y - np.where(is_squared, effects**2, effects)
        if with_gradient:
            by_effect = residuals / 0.04 * np.where(is_squared, 2 * effects, 1) - effects + means
            return (effects - means).sum(axis=1, keepdims=True), scales, by_effect
        return -(residuals**2 / 0.04 + (effects - means) ** 2).sum(axis=1) / 2

    job = make_job(problems.build_density_model(evaluate, 1, 0, 200))
    with pytest.raises(MultimodalModel):
        hierarchical.integrate_latent_model(job, job.rng)


def test_preparation_rejects_distant_mode_of_model_without_globals():
    centers = np.outer([0, 0.3], np.ones(120))[:, None]

    def compute_terms(x):
        return compute_normal_log_density(x, centers, np.array([0.02, 0.03])[:, None, None]).sum(2)

    def gradient(x):
        slopes = (centers - x) / np.array([0.02, 0.03])[:, None, None] ** 2
        return (special.softmax(compute_terms(x), axis=0)[:, :, None] * slopes).sum(axis=0)

    prior = {"x": stats.norm(np.zeros(120))}
    model = ml.Model(
        lambda x: np.logaddexp(*compute_terms(x)), prior, gradient=gradient, vectorized=True
    )
    with pytest.raises(MultimodalModel):
        hierarchical.integrate_latent_model(job := make_job(model), job.rng)


def test_preparation_rejects_weakly_identified_student_effects():
    job = make_job(problems.build_heavy_tailed(60, 1.0, seed=1).model)
    with pytest.raises(UnsuitableModel):
        hierarchical.integrate_latent_model(job, job.rng)


@pytest.mark.parametrize(
    ("build", "arguments"), [(build_flare, (12, 0.05, 0)), (build_sinusoid, (12, 5000, 3))]
)
def test_preparation_rejects_global_with_many_or_unresolved_modes(build, arguments):
    job = make_job(build(*arguments).model)
    with pytest.raises(MultimodalModel):
        hierarchical.integrate_latent_model(job, job.rng)


def test_evidence_finds_flare_at_the_edge_of_its_prior():
    problem = build_flare(12, 0.03, 9, seed=5, true_position=99.85)
    assert_matches(ml.evidence(problem.model, target_se=0.05, rng=5), problem.log_z)


def convert_to_log_density(model, center, scale):
    """Return `model` as one unbounded density, in which the first prior is normal."""
    scales = np.where(np.arange(model.ndim) == 0, scale, 1.0)
    centers = np.where(np.arange(model.ndim) == 0, center, 0.0)

    def evaluate(x):
        return model.target.log_density_and_gradient((x - centers) / scales)

    return ml.Model.from_log_density(
        lambda x: evaluate(x)[:, 0] - np.log(scale),
        model.ndim,
        normalized=True,
        vectorized=True,
        gradient=lambda x: evaluate(x)[:, 1:] / scales,
    )


def test_evidence_finds_flare_far_from_the_origin_of_a_log_density():
    problem = build_flare(12, 0.03, 9, true_position=95)
    model = convert_to_log_density(problem.model, 50, 25)
    assert_matches(ml.evidence(model, target_se=0.05, rng=0), problem.log_z)


def build_harmonic_series(link, link_derivative, frequency_prior):
    """Return a dense model of 16 coefficients and a frequency."""
    times, orders = np.random.default_rng(0).uniform(0, 60, 80), np.arange(1, 17)
    y = np.random.default_rng(1).normal(np.sin(times))

    def log_likelihood(frequency, c):
        return -0.5 * np.square(y - link(np.sin(frequency * np.outer(times, orders)) @ c)).sum()

    def gradient(frequency, c):
        phases = np.outer(times, orders)
        design = np.sin(frequency * phases)
        pulls = (y - link(design @ c)) * link_derivative(design @ c)
        return {"frequency": pulls @ (phases * np.cos(frequency * phases)) @ c, "c": pulls @ design}

    prior = {"frequency": frequency_prior, "c": stats.norm(0, 1 / orders)}
    return ml.Model(log_likelihood, prior, gradient=gradient)


def test_preparation_rejects_small_dense_model_that_is_not_conditionally_normal():
    job = make_job(build_harmonic_series(np.sin, np.cos, stats.norm(1, 1e-4)))
    with pytest.raises(UnsuitableModel):
        hierarchical.integrate_latent_model(job, job.rng)
    assert job.evaluator.n_evaluations < 200


def test_preparation_rejects_small_dense_model_with_several_local_maxima():
    job = make_job(build_harmonic_series(np.positive, np.ones_like, stats.uniform(0.9, 0.2)))
    with pytest.raises(MultimodalModel):
        hierarchical.integrate_latent_model(job, job.rng)


def test_fallback_gets_unused_generator_for_model_without_structure():
    model = ml.Model(
        lambda x: -(x**2).sum(axis=1),
        [stats.norm()] * 10,
        gradient=lambda x: -2 * x,
        vectorized=True,
    )
    estimate = hierarchical.run_hierarchical(
        make_job(model), lambda job: Estimate("fallback", job.rng.random(), 0.0)
    )
    assert estimate.log_z == np.random.default_rng(0).random()


@pytest.mark.parametrize(
    ("error", "expected"), [(UnsuitableModel, "chains"), (MultimodalModel, "general")]
)
def test_fallback_of_large_model_avoids_chains_if_multimodal(monkeypatch, error, expected):
    def raise_error(job, rng):
        raise error

    monkeypatch.setattr(hierarchical, "iter_preparations", raise_error)
    monkeypatch.setattr(hamiltonian, "run_hamiltonian", lambda job: Estimate("chains", 0.0, 0.0))
    job = make_job(problems.build_chain("normal", 200, True).model)
    estimate = hierarchical.run_hierarchical(job, lambda job: Estimate("general", 0.0, 0.0))
    assert estimate.method == expected


def test_evidence_of_4000_parameters_caps_its_draws():
    model = ml.Model(
        lambda x: compute_normal_log_density(x, 1, 0.3).sum(axis=1),
        {"x": stats.norm(np.zeros(4000))},
        gradient=lambda x: (1 - x) / 0.09,
        vectorized=True,
    )
    result = ml.evidence(model, n_draws=1100, rng=0)
    assert_matches(result, 4000 * stats.norm.logpdf(1, 0, 1.09**0.5))
    assert len(result.log_weights) == 1100
    assert result.n_evaluations < 2000
    assert result.draws.values.size <= hierarchical.MAX_RETAINED_VALUES


def test_evidence_raises_within_small_budget(poisson_model):
    with pytest.raises(ml.UnreliableEstimate, match="Raise max_evaluations") as error:
        ml.evidence(poisson_model, max_evaluations=600, rng=0)
    assert error.value.estimate.n_evaluations <= 600


def test_checkpoint_replays_run(poisson_model, tmp_path):
    options = {"target_se": 0.05, "rng": 0, "checkpoint": tmp_path / "run.ckpt"}
    first = ml.evidence(poisson_model, **options)
    size = options["checkpoint"].stat().st_size
    assert_matches(first, -542.7973)  # from `compute_reference`
    assert ml.evidence(poisson_model, **options).log_z == first.log_z
    assert options["checkpoint"].stat().st_size < size + 10_000


def test_bridge_uses_structure_and_rejects_other_draws():
    y, rng = np.random.default_rng(1).normal(0, 2, 100), np.random.default_rng(0)

    def evaluate(means, scales, effects, with_gradient):
        if with_gradient:
            by_mean = (effects - means).sum(axis=1, keepdims=True)
            return by_mean, scales, y + means - 2 * effects
        terms = compute_normal_log_density(y, effects, 1)
        return (terms + compute_normal_log_density(effects, means, 1)).sum(axis=1)

    model, precision = problems.build_density_model(evaluate, 1, 0, 100), 100 / 2 + 1 / 4
    means = rng.normal(y.sum() / 2 / precision, precision**-0.5, (400, 1))
    draws = np.hstack([means, rng.normal((y + means) / 2, 0.5**0.5)])
    result = ml.evidence(model, draws, target_se=0.05, rng=0)
    assert_matches(result, stats.multivariate_normal(cov=2 * np.eye(100) + 4).logpdf(y), "bridge")
    assert result.se < 0.015
    unmixed = ml.evidence(model, draws[draws[:, 0].argsort()], target_se=0.05, rng=0)
    assert unmixed.method == "hierarchical"
    assert "have not mixed" in unmixed.notes[-1]
    draws[:, 7] += 1
    with pytest.raises(ml.UnreliableEstimate, match=r"most clearly in x\[7\]"):
        ml.evidence(model, draws, target_se=0.05, rng=0)
