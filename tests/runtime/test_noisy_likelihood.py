import importlib
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, suppress

import cloudpickle
import numpy as np
import pytest
from scipy import stats

import marglik as ml
from marglik.runtime.checkpoint import Checkpoint
from marglik.runtime.evaluator import Evaluator
from marglik.runtime.worker_process import evaluate_slice
from marglik.storage.journal import Journal
from tests.runtime.models import LOG_Z, Counted, assert_same_bits, log_likelihood, normal_model


def make_noisy_model(sd, offset=0.0, vectorized=True, **keywords):
    """Lognormal noise of mean one, so that the likelihood estimate is unbiased."""
    rng = np.random.default_rng(0)

    def compute(x):
        return offset + log_likelihood(x) + rng.normal(-(sd**2) / 2, sd, x.shape[:-1])

    return normal_model(compute, vectorized=vectorized, **keywords)


@pytest.mark.parametrize("method", ["auto", "laplace", "mean_likelihood", "stepping_stone"])
def test_evidence_rejects_undeclared_noise(method):
    with pytest.raises(ml.InputError, match=r"not repeatable.*noisy_likelihood=True"):
        ml.evidence(make_noisy_model(1.0), method=method, rng=0)


@pytest.mark.parametrize("vectorized", [False, True])
def test_evidence_rejects_small_noise_on_a_large_log_likelihood(vectorized):
    model = make_noisy_model(0.3, offset=-5e4, vectorized=vectorized)
    with pytest.raises(ml.InputError, match="not repeatable"):
        ml.evidence(model, method="mean_likelihood", n_draws=200, max_evaluations=250, rng=0)


def test_evidence_accepts_solver_noise_and_resumes_with_it(tmp_path):
    model = make_noisy_model(1e-4)
    result = ml.evidence(model, rng=0, checkpoint=tmp_path / "run.ckpt")
    assert abs(result.log_z - LOG_Z) < 4 * result.se
    assert_same_bits(ml.evidence(model, checkpoint=tmp_path / "run.ckpt"), result)


@pytest.mark.parametrize("n_draws", [None, 295, 300])
def test_evidence_counts_repeats_within_the_budget(n_draws):
    counted = Counted()
    model = normal_model(counted, vectorized=True)
    result = ml.evidence(model, method="mean_likelihood", n_draws=n_draws, max_evaluations=300)
    assert counted.n == result.n_evaluations <= 300


def test_evidence_of_a_declared_estimator_is_right_and_resumes(tmp_path):
    path, model = tmp_path / "run.ckpt", make_noisy_model(0.5, noisy_likelihood=True)
    with suppress(ml.Stopped):
        ml.evidence(model, rng=0, checkpoint=path, max_time=1e-9)
    result = ml.evidence(model, checkpoint=path)
    assert abs(result.log_z - LOG_Z) < 4 * result.se
    assert_same_bits(ml.evidence(model, checkpoint=path), result)
    with pytest.raises(ml.InputError, match="different model"):
        ml.evidence(make_noisy_model(0.5, 0.01, noisy_likelihood=True), checkpoint=path)


def test_checkpoint_replays_each_estimate_at_a_repeated_point(tmp_path):
    target, runs = make_noisy_model(1.0, vectorized=False, noisy_likelihood=True).target, []
    for _ in range(2):
        with closing(Journal(tmp_path / "run.ckpt")) as journal:
            checkpoint = Checkpoint(journal, target)
            if checkpoint.seed is None:
                checkpoint.write_header(0)
            evaluator = Evaluator(target, checkpoint=checkpoint)
            runs.append([evaluator(np.zeros((2, 3))).log_likelihood for _ in range(2)])
    assert len(np.unique(runs[0])) == 4
    np.testing.assert_array_equal(*runs)


SEEDED_MODULE = """
import random
import numpy as np

generator = np.random.default_rng(0)
np.random.seed(0)
random.seed(0)

def draw_noise(x):
    return [generator.random(), np.random.random(), random.random()][int(x[0])]
"""


def test_workers_of_a_noisy_model_have_independent_streams(tmp_path, monkeypatch):
    (tmp_path / "seeded_module.py").write_text(SEEDED_MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    imported = importlib.import_module("seeded_module").draw_noise
    pickled = np.random.default_rng(0)
    model = ml.Model(
        lambda x: imported(x) if x[0] < 3 else pickled.random(),
        [stats.uniform(0, 4)],
        noisy_likelihood=True,
    )
    points = model.target.from_parameters(np.arange(0.5, 4)[:, None])
    payload = cloudpickle.dumps(model.target)
    with ProcessPoolExecutor(2, max_tasks_per_child=1) as pool:
        arguments = "token", payload, "log_likelihood", points, 0
        first, second = [pool.submit(evaluate_slice, *arguments) for _ in range(2)]
    assert (first.result().values != second.result().values).all()


def test_evidence_rejects_methods_that_noise_biases():
    with pytest.raises(ml.InputError, match="cannot be used with noisy_likelihood"):
        ml.evidence(make_noisy_model(1.0, noisy_likelihood=True), method="bridge")


def test_auto_skips_quadrature_for_a_noisy_likelihood():
    model = ml.Model(log_likelihood, [stats.norm()], vectorized=True, noisy_likelihood=True)
    result = ml.evidence(model, rng=0)
    assert result.method == "importance"
    assert abs(result.log_z - stats.norm.logpdf(1, 0, np.sqrt(2))) < 4 * result.se
