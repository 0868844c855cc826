import io
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import marglik as ml
from marglik.cli.app import COMMANDS, main
from tests.runtime.models import LOG_Z, MODEL_FILE, log_likelihood, marglik_process


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Runs a command line in a directory that holds model.py."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    Path("model.py").write_text(MODEL_FILE + "print('chatter')")

    def run(line):
        status = main(line.split())
        return status, *capsys.readouterr()

    return run


def test_help_lists_every_command_without_heavy_imports():
    script = (
        "import sys; from marglik.cli.app import main; main(['--help'])\n"
        "assert not {'numpy', 'rich'} & set(sys.modules)"
    )
    shown = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout
    assert all(name.encode() in shown for name in COMMANDS)


def test_a_model_file_is_run_saved_reported_and_shown_again(cli):
    status, out, _ = cli("evidence model.py --seed 1 --json --output z.npz --report z.html")
    fields = json.loads(out)
    assert (status, fields["seed"], fields["reliable"]) == (0, 1, True)
    assert abs(fields["log_z"] - LOG_Z) < 4 * fields["se"]
    assert "log Z" in Path("z.html").read_text()
    assert cli("evidence z.npz --json")[1] == out
    assert cli("evidence z.npz")[1] == f"{ml.load('z.npz')}\n"


def test_sensitivity_follows_the_closed_form(cli):
    found = json.loads(cli("evidence model.py --seed 0 --sensitivity --json")[1])["sensitivity"]
    assert len(found["widths"]) == 5
    for label, width in found["widths"].items():
        exact, result = 3 * stats.norm.logpdf(1, 0, np.hypot(1, width)), found["results"][label]
        assert abs(result["log_z"] - exact) < 4 * result["se"]


def test_several_files_of_draws_alone_and_with_the_model(cli):
    for seed, name in enumerate(["a.csv", "b.csv"]):
        x = np.random.default_rng(seed).normal(0.5, 0.5**0.5, (1500, 3))
        density = log_likelihood(x) + stats.norm.logpdf(x).sum(axis=1)
        header = "x[0],x[1],x[2],height"
        np.savetxt(name, np.column_stack([x, density]), delimiter=",", header=header, comments="")
    for model, method in [("", "reciprocal"), ("model.py", "bridge")]:
        flags = "--log-density height --normalized --seed 0 --json"
        fields = json.loads(cli(f"evidence {model} --draws a.csv b.csv {flags}")[1])
        assert fields["method"] == method
        assert abs(fields["log_z"] - LOG_Z) < 4 * fields["se"]


@pytest.mark.parametrize(
    ("line", "status", "words"),
    [
        ("", 2, "Give MODEL.py"),
        ("absent.py", 2, "Cannot read absent.py"),
        ("model.py:other", 2, "Choose from model.py:model"),
        ("model.py model.py", 2, "marglik compare"),
        ("model.py --target-se 0", 2, "target_se"),
        ("model.py --n-draws 2.5", 2, "not an integer"),
        ("model.py --normalized", 2, "only with --draws"),
        ("model.py --output nowhere/z", 2, "Cannot write"),
        ("model.py --output model.py", 2, "would destroy"),
        ("model.py --output a --checkpoint a", 2, "would destroy"),
        ("model.py --plot z.doc", 2, ".png"),
        ("--draws a.csv --bounds x=1", 2, "NAME=LOW:HIGH"),
        ("model.py --max-evaluations 5e1 --output z", 3, "Unreliable"),
        ("model.py --max-time 1e-9 --checkpoint c", 4, "resume from c"),
    ],
)
def test_each_failure_has_its_status_and_prints_no_result(cli, line, status, words):
    found, out, err = cli(f"evidence {line}")
    assert (found, out) == (status, "")
    assert words in err
    assert "Traceback" not in err
    assert not Path("z").exists()


def test_an_ascii_stream_still_gets_the_result(cli, monkeypatch):
    ml.Evidence(-10.0, 0.3).save("z")
    monkeypatch.setattr(sys, "stdout", stream := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert main(["evidence", "z"]) == 0
    assert stream.buffer.getvalue().startswith(rb"log Z = -10.00 \xb1 0.30")


def test_a_named_method_prints_its_unreliable_result(cli):
    status, out, _ = cli("evidence model.py --method laplace")
    assert status == 3
    assert "NOT RELIABLE" in out


@pytest.mark.parametrize("edit", [("calls += 1", "x.oops"), ("calls = 0", "np.oops")])
def test_only_the_users_own_frames_are_shown(cli, edit):
    Path("model.py").write_text(MODEL_FILE.replace(*edit))
    status, _, err = cli("evidence model.py")
    assert status == 2
    assert err.count('File "') == 1
    assert f"    {edit[1]}\n" in err


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGKILL, -9), (signal.SIGTERM, 4), (signal.SIGINT, 130)]
)
def test_a_signalled_run_resumes_to_the_same_answer(cli, number, status):
    settings = {**os.environ, "SIGNAL_AT": "1500", "SIGNAL": str(int(number))}
    ended = marglik_process(
        *["evidence", "model.py", "--checkpoint", "c"],
        env=settings,
        # A shell's background jobs inherit an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert (ended.returncode, ended.stdout) == (status, "")
    assert "Traceback" not in ended.stderr
    resumed = cli("evidence model.py --checkpoint c --json")[1]
    assert resumed == cli(f"evidence model.py --json --seed {json.loads(resumed)['seed']}")[1]


def test_a_pipe_is_never_replaced_by_a_file(tmp_path, capsys):
    os.mkfifo(pipe := tmp_path / "pipe")
    assert main(["ttest", "--t", "2", "--n", "20", "--report", str(pipe)]) == 2
    assert "ordinary file" in capsys.readouterr().err
    assert pipe.is_fifo()
