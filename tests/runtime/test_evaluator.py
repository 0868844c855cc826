import math
import os
import threading
import time
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import marglik as ml
from marglik.runtime import worker_process
from marglik.runtime.evaluator import BudgetExhausted, Evaluator
from marglik.runtime.executors import ExecutorRunner, ProcessPoolRunner
from tests.runtime.models import (
    Counted,
    assert_same_bits,
    log_likelihood,
    normal_model,
    sleep_briefly,
)

POINTS = np.random.default_rng(0).standard_normal((700, 3))


class SeparateWorkers(Executor):
    """Takes turns among workers that share no memory, and counts the models sent to them."""

    def __init__(self, n, monkeypatch):
        self.stores = [{} for _ in range(n)]
        self.tasks = self.payloads = 0
        self.monkeypatch = monkeypatch

    def submit(self, function, *arguments):
        worker = self.tasks % len(self.stores)
        self.tasks += 1
        self.payloads += arguments[1] is not None
        future = Future()
        with self.monkeypatch.context() as patch:
            patch.setattr(worker_process, "model_cache", self.stores[worker])
            patch.setattr(worker_process.platform, "node", lambda: str(worker))
            future.set_result(function(*arguments))
        return future


def evaluate_on(runner, target, points=POINTS):
    with closing(runner):
        return Evaluator(target, runner=runner, max_repeats=0)(points).log_likelihood


def test_evaluator_skips_points_below_the_floor_or_over_budget():
    counted = Counted()
    evaluator = Evaluator(normal_model(counted).target, max_evaluations=2)
    found = evaluator(np.array([[0, 0, 0], [50, 0, 0], [np.nan, 0, 0]]), floor=-100)
    assert np.isfinite(found.log_likelihood).tolist() == [True, False, False]
    with pytest.raises(BudgetExhausted):
        evaluator(POINTS[:2])
    assert counted.n == evaluator.n_evaluations == evaluator.remaining_evaluations == 1


def test_evaluator_interrupts_a_batch_at_the_deadline():
    counted = Counted(0, sleep_briefly)
    evaluator = Evaluator(normal_model(counted).target, deadline=time.monotonic() + 0.05)
    with pytest.raises(BudgetExhausted):
        evaluator(POINTS)
    assert counted.n < 100
    assert evaluator.remaining_evaluations == 0


@given(st.integers(1, 700), st.integers(1, 600))
def test_runner_uses_the_same_vectorized_slices_for_any_worker_count(n, workers):
    target = normal_model(lambda x: log_likelihood(x) + len(x), vectorized=True).target
    with ThreadPoolExecutor(2) as threads:
        found = evaluate_on(ExecutorRunner(target, threads, workers), target, POINTS[:n])
    expected = Evaluator(target, max_repeats=0)(POINTS[:n]).log_likelihood
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("size", [1, 3, 64])
def test_runner_scalar_values_are_independent_of_slice_size(size):
    root = np.random.default_rng(1).standard_normal((9, 9))
    prior = {
        "a": stats.multivariate_normal(np.zeros(9), root @ root.T),
        "p": stats.dirichlet(np.ones(9)),
        "s": stats.gamma(2),
        "b": lambda s: stats.norm(0, s),
    }
    target = ml.Model(lambda a, p, s, b: a @ p + s * b, prior).target
    points = target.sample_prior(64, np.random.default_rng(2))
    parts = [target.log_likelihood(points[i : i + size].copy()) for i in range(0, 64, size)]
    np.testing.assert_array_equal(np.concatenate(parts), target.log_likelihood(points))


def test_executor_distributes_a_batch_and_sends_the_model_once(monkeypatch):
    target = normal_model().target
    cluster = SeparateWorkers(4, monkeypatch)
    found = evaluate_on(ExecutorRunner(target, cluster, None), target)
    np.testing.assert_array_equal(found, Evaluator(target)(POINTS).log_likelihood)
    assert cluster.tasks >= len(POINTS)
    assert cluster.payloads <= 2 * 4


def test_process_pool_is_bit_identical_with_lambdas_and_gradients():
    model = normal_model(
        lambda x: -np.sum(np.cosh(x - 1), axis=-1),
        gradient=lambda x: -np.sinh(x - 1),
    )
    assert_same_bits(ml.evidence(model, rng=1, workers=2), ml.evidence(model, rng=1))


def test_process_pool_replaces_a_crashed_worker(tmp_path):
    marker = str(tmp_path / "died")

    def dies_once(x):
        if x[0] > 2.5 and not Path(marker).exists():
            Path(marker).touch()
            os._exit(1)
        return -math.fsum(x**2)

    target = normal_model(dies_once).target
    found = evaluate_on(ProcessPoolRunner(target, 2), target)
    assert Path(marker).exists()
    np.testing.assert_allclose(found, -(target.to_parameters(POINTS) ** 2).sum(axis=1))


def test_executor_raises_a_worker_error_with_its_cause():
    with ThreadPoolExecutor(2) as threads, pytest.raises(ml.InputError, match=r"x\[0\]=") as caught:
        ml.evidence(normal_model(lambda x: 1 / 0), executor=threads)
    assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_executor_reports_a_failure_specific_to_workers():
    def homesick(x):
        assert threading.current_thread() is threading.main_thread()
        return 0.0

    with ThreadPoolExecutor(2) as threads, pytest.raises(ml.InputError, match="same packages"):
        ml.evidence(normal_model(homesick), executor=threads)


def test_executor_accepts_an_unpicklable_model_only_on_threads():
    lock = threading.Lock()
    model = normal_model(lambda x: log_likelihood(x) + lock.locked())
    with ThreadPoolExecutor(2) as threads:
        assert ml.evidence(model, executor=threads, workers=2).reliable
    with pytest.raises(ml.InputError, match="cannot be sent"):
        ml.evidence(model, workers=2)


def test_executor_failure_raises_stopped():
    threads = ThreadPoolExecutor(1)
    threads.shutdown()
    with pytest.raises(ml.Stopped, match="executor failed"):
        ml.evidence(normal_model(), executor=threads)
