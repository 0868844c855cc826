"""`assume_unimodal=True`, against closed forms."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import integrate, special, stats

import marglik as ml
from benchmarks.small_budget_models import build_model
from marglik.cli.app import main
from marglik.methods import surrogate
from marglik.model.likelihood import Likelihood

PRIOR = stats.norm(0, 5)
LOG_Z_PER_AXIS = stats.norm.logpdf(1, 0, np.hypot(5, 0.1))
POSTERIOR = stats.norm(25 / 25.01, np.sqrt(0.25 / 25.01))


def compute_normal_log_likelihood(x, mean=1.0, sd=0.1):
    return (-0.5 * ((x - mean) / sd) ** 2 - np.log(sd * np.sqrt(2 * np.pi))).sum(axis=1)


def make_model(log_likelihood=compute_normal_log_likelihood, prior=(PRIOR,) * 2, **options):
    return ml.Model(log_likelihood, list(prior), vectorized=True, **options)


def estimate_evidence(model, **options):
    defaults = {"target_se": 0.1, "max_evaluations": 500, "rng": 1, "progress": False}
    return ml.evidence(model, assume_unimodal=True, **defaults | options)


def assert_matches(result, expected):
    assert result.method == "surrogate"
    assert result.se <= 0.1
    assert abs(result.log_z - expected) < 4 * result.se


@pytest.fixture(scope="module")
def plain_result():
    return estimate_evidence(make_model())


def test_surrogate_matches_closed_form_and_records_assumption(plain_result):
    assert_matches(plain_result, 2 * LOG_Z_PER_AXIS)
    assert plain_result.n_evaluations <= 240
    assert "assumed to be unimodal" in str(plain_result)
    np.testing.assert_allclose(plain_result.draws.values.mean(axis=0), POSTERIOR.mean(), atol=0.01)
    np.testing.assert_allclose(plain_result.draws.values.std(axis=0), POSTERIOR.std(), rtol=0.1)


def test_surrogate_reports_best_fit_and_kl_divergence(plain_result):
    best_fit, variance = plain_result.best_fit, POSTERIOR.var()
    point = np.array([list(best_fit.parameters.values())])
    assert best_fit.log_likelihood == pytest.approx(compute_normal_log_likelihood(point)[0])
    np.testing.assert_allclose(point, 1, atol=0.03)
    expected = (variance + POSTERIOR.mean() ** 2) / 25 - 1 - np.log(variance / 25)
    assert plain_result.kl_divergence == pytest.approx(expected, abs=0.05)


def test_surrogate_command_matches_library_and_writes_plots(plain_result, tmp_path, capsys):
    path, report_path = tmp_path / "model.py", tmp_path / "report.html"
    path.write_text("from tests.methods.test_surrogate import make_model\nmodel = make_model()\n")
    flags = "--assume-unimodal --target-se 0.1 --max-evaluations 500 --seed 1 --workers 2 --json"
    assert main(["evidence", str(path), *flags.split(), "--report", str(report_path)]) == 0
    assert json.loads(capsys.readouterr().out)["log_z"] == pytest.approx(plain_result.log_z)
    page = report_path.read_text(encoding="utf-8")
    assert "assumed to be unimodal" in page and ("<svg" in page or "<img" in page)


def test_surrogate_resumes_after_interruption(plain_result, tmp_path, monkeypatch):
    path, evaluate, counts = tmp_path / "run.checkpoint", Likelihood.evaluate, []

    def evaluate_until_limit(self, parameters, layout):
        if sum(counts) > limit:
            raise KeyboardInterrupt
        counts.append(len(parameters))
        return evaluate(self, parameters, layout)

    monkeypatch.setattr(Likelihood, "evaluate", evaluate_until_limit)
    limit = plain_result.n_evaluations // 3
    with pytest.raises(KeyboardInterrupt):
        estimate_evidence(make_model(), checkpoint=path)
    limit = np.inf
    assert estimate_evidence(make_model(), checkpoint=path).log_z == plain_result.log_z
    assert sum(counts) <= plain_result.n_evaluations + 20


def test_surrogate_cost_falls_with_target_se_and_start(plain_result):
    for options in {"target_se": 0.3}, {"start": [1.0, 1.1]}:
        result = estimate_evidence(make_model(), **options)
        assert_matches(result, 2 * LOG_Z_PER_AXIS)
        assert result.n_evaluations < plain_result.n_evaluations


def test_surrogate_result_is_independent_of_executor(plain_result):
    with ThreadPoolExecutor(2) as executor:
        result = estimate_evidence(make_model(), executor=executor)
    assert result.log_z == pytest.approx(plain_result.log_z, abs=1e-9)


@pytest.mark.parametrize("budget", [1, 7, 25])
def test_surrogate_raises_without_exceeding_tiny_budget(budget):
    sizes = []

    def log_likelihood(x):
        sizes.append(len(x))
        return compute_normal_log_likelihood(x)

    with pytest.raises(ml.UnreliableEstimate, match="Raise max_evaluations"):
        estimate_evidence(make_model(log_likelihood), max_evaluations=budget)
    assert sum(sizes) <= budget


def test_surrogate_follows_curved_ridge_to_prior_bound():
    model = make_model(
        lambda x: compute_normal_log_likelihood(x[:, :1] * x[:, 1:], 0.2, 0.01),
        [stats.uniform()] * 2,
    )
    expected = integrate.quad(lambda p: -np.log(p) * stats.norm.pdf(p, 0.2, 0.01), 0.1, 0.3)[0]
    assert_matches(estimate_evidence(model), np.log(expected))


@pytest.mark.parametrize("log_zero", [-np.inf, -1e10])
def test_surrogate_handles_zero_likelihood_in_half_of_posterior(log_zero):
    model = make_model(
        lambda x: np.where(x[:, 0] > x[:, 1], compute_normal_log_likelihood(x), log_zero)
    )
    assert_matches(estimate_evidence(model), 2 * LOG_Z_PER_AXIS - np.log(2))


def test_surrogate_joins_mode_across_periodic_boundary():
    model = make_model(lambda x: 30 * np.cos(x[:, 0]), [stats.uniform(0, 2 * np.pi)], periodic=[0])
    assert_matches(estimate_evidence(model), np.log(special.i0(30)))


def test_surrogate_is_unbiased_for_noisy_likelihood():
    rng = np.random.default_rng(0)
    model = make_model(
        lambda x: compute_normal_log_likelihood(x) + rng.normal(-0.18, 0.6, len(x)),
        noisy_likelihood=True,
    )
    assert_matches(estimate_evidence(model, max_evaluations=800), 2 * LOG_Z_PER_AXIS)


def test_surrogate_raises_for_second_mode():
    model = make_model(
        lambda x: np.logaddexp(
            compute_normal_log_likelihood(x, 3, 0.3), compute_normal_log_likelihood(x, -3, 0.3)
        )
    )
    with pytest.raises(ml.UnreliableEstimate, match="more than one mode"):
        estimate_evidence(model)


@pytest.mark.parametrize(
    ("scale", "note"), [(1, "trained the surrogate"), (3, "do not match the model")]
)
def test_surrogate_verifies_stored_densities(scale, note):
    values = POSTERIOR.rvs((20_000, 3), random_state=0)
    log_density = compute_normal_log_likelihood(values) + PRIOR.logpdf(values).sum(axis=1)
    draws = ml.Draws(values, scale * log_density + 7)
    result = estimate_evidence(make_model(prior=[PRIOR] * 3), draws=draws)
    assert_matches(result, 3 * LOG_Z_PER_AXIS)
    assert note in " ".join(result.notes)
    assert result.n_evaluations <= (120 if scale == 1 else 160)


def test_surrogate_rejects_draws_outside_support():
    draws = ml.Draws(np.random.default_rng(0).normal(size=(200, 2)))
    with pytest.raises(ml.InputError, match="inside the prior's support"):
        estimate_evidence(make_model(prior=[stats.uniform()] * 2), draws=draws)


def test_surrogate_reuses_checkpoint(plain_result, tmp_path):
    path = tmp_path / "run.checkpoint"
    with pytest.raises(ml.UnreliableEstimate, match="Raise max_evaluations"):
        estimate_evidence(make_model(), checkpoint=path, max_evaluations=45)
    second, third = (estimate_evidence(make_model(), checkpoint=path) for _ in range(2))
    assert_matches(second, 2 * LOG_Z_PER_AXIS)
    assert second.n_evaluations < plain_result.n_evaluations
    assert third.log_z == second.log_z


def test_surrogate_defers_to_general_method_in_high_dimension(monkeypatch):
    monkeypatch.setattr(surrogate, "MAX_NDIM", 0)
    result = estimate_evidence(make_model(prior=[PRIOR]), max_evaluations=100_000)
    assert result.method != "surrogate"
    assert result.log_z == pytest.approx(LOG_Z_PER_AXIS, abs=4 * result.se + 1e-6)
    assert surrogate.ASSUMPTION_NOTE in result.notes


def test_assume_unimodal_rejects_named_method():
    with pytest.raises(ml.InputError, match="applies to method='auto'"):
        estimate_evidence(make_model(), method="laplace")


@pytest.mark.fixed_seed
@pytest.mark.parametrize(("budget", "seed"), [(120, 2802), (150, 1702), (150, 102), (120, 4202)])
def test_budget_that_ends_inside_a_ridge_gives_no_small_error_bar(budget, seed):
    prior, log_likelihood = build_model("supernovae")
    log_z = 70.4645  # from 400,000 evaluations of the general method; the se is 0.0006
    try:
        result = estimate_evidence(
            make_model(log_likelihood, prior), max_evaluations=budget, rng=seed
        )
    except ml.UnreliableEstimate as error:
        assert "still found new regions" in str(error)
    else:
        assert abs(result.log_z - log_z) < 3 * result.se
