import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import marglik as ml
from marglik.runtime import executors, slices
from marglik.runtime.executors import ExecutorRunner, ProcessPoolRunner
from tests.runtime.models import Counted, log_likelihood, normal_model
from tests.runtime.test_evaluator import evaluate_on

POINTS = np.zeros((40, 3))
POINTS[25, 0] = 3.5


def test_process_pool_reports_the_point_of_a_deterministic_crash(monkeypatch):
    monkeypatch.setattr(executors, "MAX_RESTARTS", 0)
    target = normal_model(lambda x: os._exit(1) if x[0] > 3 else 0.0).target
    with pytest.raises(ml.InputError, match=r"crashes its process at x\[0\]=3\.(5|4999)"):
        evaluate_on(ProcessPoolRunner(target, 1), target, POINTS)


def test_process_pool_replaces_a_hung_worker(tmp_path, monkeypatch, caplog):
    def hang_once(x):
        if x[0] > 3 and not Path(marker).exists():
            Path(marker).touch()
            time.sleep(1000)
        return x[0]

    monkeypatch.setattr(executors, "MIN_TIMEOUT_SECONDS", 0.5)
    marker, target = str(tmp_path / "hung"), normal_model(hang_once).target
    values = evaluate_on(ProcessPoolRunner(target, 1), target, POINTS)
    np.testing.assert_array_equal(values, target.to_parameters(POINTS)[:, 0])
    assert "resubmitting" in caplog.text


def test_executor_reports_the_point_that_exceeds_task_timeout():
    release = threading.Event()
    target = normal_model(lambda x: float(x[0] > 3 and release.wait(20))).target
    with ThreadPoolExecutor(4) as threads:
        with pytest.raises(ml.InputError, match=r"within 0\.3 s at x\[0\]=3\.(5|4999)"):
            evaluate_on(ExecutorRunner(target, threads, 4, task_timeout=0.3), target, POINTS)
        release.set()


def test_executor_completes_a_point_that_is_only_slow(monkeypatch):
    monkeypatch.setattr(executors, "MIN_TIMEOUT_SECONDS", 0.2)
    target = normal_model(lambda x: time.sleep(0.6 * (x[0] > 3)) or log_likelihood(x)).target
    with ThreadPoolExecutor(4) as threads:
        values = evaluate_on(ExecutorRunner(target, threads, 4), target, POINTS)
    np.testing.assert_array_equal(values, log_likelihood(target.to_parameters(POINTS)))


@pytest.mark.parametrize(
    ("keywords", "error", "message"),
    [
        ({"max_time": 0.5}, ml.Stopped, "max_time"),
        ({"max_time": 0.5, "checkpoint": "run.ckpt"}, ml.Stopped, "resume from"),
        ({"task_timeout": 0.3}, ml.InputError, r"did not return within 0\.3 s"),
    ],
)
def test_evidence_interrupts_a_hang_in_process(keywords, error, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(slices, "MIN_GRACE_SECONDS", 0.1)
    start = time.monotonic()
    with pytest.raises(error, match=message):
        ml.evidence(normal_model(Counted(5, lambda: time.sleep(100))), **keywords)
    assert time.monotonic() - start < 50


def test_process_pool_keeps_a_worker_whose_model_is_large():
    pytest.importorskip("psutil", reason="without it loky does not measure memory")
    tables = []

    def get_process_id(x):
        if not tables:
            tables.append(np.ones(45_000_000))
            time.sleep(1.1)  # loky's interval between measurements
        return float(os.getpid())

    target = normal_model(get_process_id).target
    values = evaluate_on(ProcessPoolRunner(target, 1), target, POINTS[:3])
    assert len(set(values)) == 1
