"""If a write fails, the result is still printed and existing files are unchanged."""

import os
import stat
import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import marglik as ml
from marglik.cli.app import main
from marglik.reporting.html.page import write_page
from marglik.reporting.plots.figure import create_figure, save_figure

resource = pytest.importorskip("resource")

TABLE = "y,x\n1,2\n2,1\n4,5\n3,7\n10,8\n"
MODEL = """
import marglik as ml
from scipy import stats
model = ml.Model(lambda m: -m * m / 2, {"m": stats.norm()}, vectorized=True)
"""
# Each command, with a substring of its output and the files that it can write.
COMMANDS = {
    "fit t.csv --column y --family gamma": ("shape", "--output --plot --report"),
    "fit t.csv --column y --family gamma,normal": ("AIC", "--report"),
    "evidence m.py --seed 0": ("log Z", "--output --plot --report"),
    "compare y~1 y~x --data t.csv --seed 0": ("y~x", "--plot --report"),
    "ttest t.csv --column y": ("null", "--plot --report"),
    "posterior poisson-gamma t.csv --column y --shape 1 --rate 1": ("log Z", "--output --plot"),
}
NAMES = {"--output": "old.npz", "--plot": "old.svg", "--report": "old.html"}
CASES = [(line, word, flag) for line, (word, flags) in COMMANDS.items() for flag in flags.split()]


@pytest.fixture(autouse=True)
def directory(monkeypatch):
    # Not `tmp_path`, whose parent directories are inaccessible to other users.
    with tempfile.TemporaryDirectory() as name:
        monkeypatch.chdir(name)
        Path("t.csv").write_text(TABLE)
        Path("m.py").write_text(MODEL)
        yield Path(name)


@contextmanager
def simulate_full_disk():
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@contextmanager
def drop_root_privileges():
    """Run as an unprivileged user, since root ignores file permissions."""
    user = os.geteuid()
    os.seteuid(user or 65534)
    try:
        yield
    finally:
        os.seteuid(user)


def write_earlier_output(line, flag):
    """Create a small file of the kind that `flag` writes, and return its content."""
    path = Path(NAMES[flag])
    if flag == "--plot":
        save_figure(create_figure(1, 1), path)
    elif flag == "--report":
        write_page(path, "title", "conclusion", [])
    elif line.startswith("fit"):
        ml.sufficient_statistics([1, 2, 4, 7, 9], "gamma").save(path)
    else:
        ml.Evidence(1.0, 0.1).save(path)
    return path.read_bytes()


@pytest.mark.parametrize(("line", "word", "flag"), CASES)
def test_output_flag_never_replaces_a_data_file(line, word, flag, capsys):
    path = Path(NAMES[flag])
    path.write_text(TABLE)
    assert main([*line.split(), flag, path.name]) == 2
    printed = capsys.readouterr()
    assert "would destroy" in printed.err and not printed.out
    assert path.read_text() == TABLE


@pytest.mark.parametrize(("line", "word", "flag"), CASES)
def test_output_flag_rejects_a_read_only_file_before_the_run(line, word, flag, directory, capsys):
    write_earlier_output(line, flag)
    Path(NAMES[flag]).chmod(0o444)
    directory.chmod(0o777)
    with drop_root_privileges():
        assert main([*line.split(), flag, NAMES[flag]]) == 2
    printed = capsys.readouterr()
    assert "Make it writable" in printed.err and not printed.out


@pytest.mark.parametrize(
    "suffix", ["png", "svg", "svgz", "pdf", "eps", "ps", "jpg", "tif", "webp", "gif"]
)
def test_save_figure_replaces_a_figure_but_not_other_content(suffix):
    path = Path(f"figure.{suffix}")
    for _ in range(2):
        save_figure(create_figure(1, 1), path)
    if suffix in ("png", "pdf", "jpg", "tif", "webp", "gif"):
        Image.new("RGB", (4, 4)).save(path)
    else:
        path.write_text(TABLE)
    content = path.read_bytes()
    with pytest.raises(ml.InputError, match="would destroy"):
        save_figure(create_figure(1, 1), path)
    assert path.read_bytes() == content


def test_save_replaces_only_an_empty_file_or_its_own_kind():
    result, summary = ml.Evidence(1.0, 0.1), ml.sufficient_statistics([1, 2, 4, 7, 9], "gamma")
    np.savez("user.npz", header=np.arange(3))
    Path("page.html").write_text("<!doctype html><p>marglik 0.1.0 was used.")
    for name in ("result", "summary"):
        Path(name).touch()
    for _ in range(2):
        result.save("result")
        summary.save("summary")
    for write, names in [
        (result.save, ["t.csv", "user.npz", "summary"]),
        (summary.save, ["t.csv", "user.npz", "result"]),
        (result.report, ["t.csv", "page.html", "result"]),
    ]:
        for name in names:
            content = Path(name).read_bytes()
            with pytest.raises(ml.InputError, match="would destroy"):
                write(name)
            assert Path(name).read_bytes() == content


@pytest.mark.parametrize(("line", "word", "flag"), CASES)
def test_full_disk_preserves_printed_result_and_old_file(line, word, flag, directory, capsys):
    old = Path(NAMES[flag])
    content = write_earlier_output(line, flag)
    with simulate_full_disk():
        status = main([*line.split(), flag, old.name])
    printed = capsys.readouterr()
    assert status == 2 and f"Cannot write {old}" in printed.err
    assert old.read_bytes() == content and not list(directory.glob(".*"))
    assert word in printed.out + printed.err


@pytest.mark.parametrize(("line", "word", "flag"), CASES)
def test_output_flag_rejects_a_missing_directory_before_the_run(line, word, flag, capsys):
    assert main([*line.split(), flag, f"nowhere/{NAMES[flag]}"]) == 2
    printed = capsys.readouterr()
    assert "Cannot write nowhere" in printed.err and not printed.out


@pytest.mark.parametrize("table", ["t.csv", "*.csv"])
@pytest.mark.parametrize("flag", ["--output", "--report"])
def test_fit_never_writes_over_its_table(table, flag):
    assert main(["fit", table, "--column", "y", "--family", "gamma", flag, "./t.csv"]) == 2
    assert Path("t.csv").read_text() == TABLE


def test_save_preserves_and_enforces_permissions(directory):
    path = directory / ("long name " * 25)
    ml.Evidence(1.0, 0.1).save(path)
    path.chmod(0o600)
    ml.Evidence(2.0, 0.1).save(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    path.chmod(0o444)
    directory.chmod(0o777)
    with drop_root_privileges(), pytest.raises(ml.InputError, match="Permission denied"):
        ml.Evidence(3.0, 0.1).save(path)
    assert ml.load(path).log_z == 2.0


def test_save_in_read_only_directory_preserves_old_file(directory):
    summary = ml.sufficient_statistics([1, 2, 4, 7, 9], "gamma")
    summary.save("t.npz")
    directory.chmod(0o555)
    with drop_root_privileges(), pytest.raises(ml.InputError, match="Permission denied"):
        ml.sufficient_statistics([1, 2, 3, 5], "gamma").save("t.npz")
    assert ml.load("t.npz").n == 5


def test_save_writes_to_a_pipe_without_replacing_it():
    os.mkfifo("pipe")
    read_descriptor = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    ml.Evidence(1.0, 0.1).save("pipe")
    Path("copy").write_bytes(os.read(read_descriptor, 2**16))
    os.close(read_descriptor)
    assert Path("pipe").is_fifo() and ml.load("copy").log_z == 1.0
