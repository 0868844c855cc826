import io
import signal
import sys

import numpy as np
import pytest
from scipy import stats
from threadpoolctl import threadpool_info, threadpool_limits

import marglik as ml
from marglik.methods import run
from marglik.results.records import Check
from marglik.runtime import progress
from marglik.runtime.evaluator import ProgressStatus
from marglik.runtime.job import Estimate
from marglik.runtime.worker_process import THREAD_ENVIRONMENT_VARIABLES
from tests.runtime.models import LOG_Z, assert_same_bits, log_likelihood, normal_model


@pytest.mark.parametrize("rng", [None, 7, np.random.default_rng(1), np.random.SeedSequence(2)])
def test_evidence_is_reproducible_from_its_seed(rng):
    model = normal_model(vectorized=True)
    result = ml.evidence(model, rng=rng)
    assert abs(result.log_z - LOG_Z) < 5 * result.se
    assert_same_bits(result, ml.evidence(model, rng=result.seed))
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("target_se", 0),
        ("target_se", np.nan),
        ("max_time", "1h"),
        ("max_evaluations", 2.5),
        ("n_draws", 1),
        ("workers", -1),
        ("executor", 4),
        ("checkpoint", True),
        ("rng", -1),
        ("rng", 0.5),
        ("method", None),
    ],
)
def test_evidence_names_an_invalid_option(name, value):
    with pytest.raises(ml.InputError, match=f"^{name} is"):
        ml.evidence(normal_model(), **{name: value})


def test_evidence_raises_unreliable_estimate_only_under_auto(monkeypatch):
    doubtful = Estimate("importance", -1.0, 0.1, (Check.at_most("tail", 0.9, 0.5, "Do this."),))
    monkeypatch.setattr(run, "choose_method", lambda *_, **options: lambda job: doubtful)
    with pytest.raises(ml.UnreliableEstimate, match=r"tail: 0.9 \(limit 0.5\). Do this") as caught:
        ml.evidence(normal_model())
    assert caught.value.estimate.log_z == -1.0
    assert not ml.evidence(normal_model(), method="importance").reliable


def test_evidence_reports_a_named_method_over_budget():
    with pytest.raises(ml.InputError, match="max_evaluations"):
        ml.evidence(normal_model(), method="laplace", max_evaluations=3)


def test_evidence_normalizes_the_prior_within_target_se():
    prior = ml.LogPrior(lambda x: 7 - 0.5 * np.sum(x**2, axis=-1), 3)
    result = ml.evidence(ml.Model(log_likelihood, prior, vectorized=True), rng=0)
    assert abs(result.log_z - LOG_Z) < 4 * result.se < 0.04
    assert any("log mass, 9.7" in note for note in result.notes)


def test_evidence_rejects_an_improper_prior():
    flat = ml.LogPrior(lambda x: np.zeros(len(x)), 1)
    with pytest.raises(ml.InputError, match=r"(?i)improper"):
        ml.evidence(ml.Model(log_likelihood, flat, vectorized=True), rng=0)


def test_blas_has_one_thread_during_a_run_only(monkeypatch):
    def threads():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    for name in THREAD_ENVIRONMENT_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    seen = set()
    with threadpool_limits(2):
        before = threads()
        ml.evidence(ml.Model(lambda: seen.update(threads()) or 0.0, {}))
        assert seen <= {1}
        assert threads() == before


def test_progress_is_silent_on_a_short_run_by_default(capsys):
    ml.evidence(normal_model(vectorized=True))
    assert capsys.readouterr() == ("", "")
    ml.evidence(normal_model(vectorized=True), progress=True)
    printed = capsys.readouterr()
    assert not printed.out
    assert "to go" in printed.err
    assert "\x1b" not in printed.err


def test_progress_lines_exclude_replays_and_back_off(capsys, monkeypatch):
    now = 0
    monkeypatch.setattr(progress.time, "monotonic", lambda: now)
    report = progress.ProgressReporter(immediate=False)
    for now in range(3600):
        report(ProgressStatus("Sampling", 5000 + now, 5000, 9000))
    lines = capsys.readouterr().err.splitlines()
    assert lines[0].endswith("(5,000 resumed) in 0:00:15, about 1:06:25 to go")
    assert 12 < len(lines) < 30


def test_progress_bar_restores_the_cursor(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    ml.evidence(normal_model(vectorized=True), progress=True)
    assert "━" in terminal.getvalue()
    assert "\x1b[?25h" in terminal.getvalue()


def test_evidence_rejects_n_draws_over_budget_before_evaluating():
    def never(x):
        raise AssertionError("the likelihood was called")

    with pytest.raises(ml.InputError, match="lower n_draws"):
        ml.evidence(ml.Model(never, [stats.norm()]), n_draws=10**12)
