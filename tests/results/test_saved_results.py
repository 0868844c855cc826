import json
import math
import os
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import marglik as ml
from marglik.reporting.plots.evidence import compute_running_estimate
from marglik.reporting.strict_json import dump_strict_json
from marglik.reporting.text.evidence import serialize_evidence
from marglik.reporting.text.numbers import format_with_error
from marglik.results.records import Check, DataRecord, Mode, Provenance
from marglik.storage.archive import Archive, read_archive, write_archive
from marglik.storage.journal import Journal

VERSION_1 = Path(__file__).with_name("evidence-version-1.npz")


def make_full_result(name="mu"):
    values = {name: np.arange(4.0), "theta": np.arange(8.0).reshape(4, 2) ** 2}
    bounds = [(0, None), (None, None), (-1, 99)]
    return ml.Evidence(
        log_z=-1.25,
        se=math.inf,
        reliable=False,
        checks=(Check("tail", math.nan, 0.5, False, "Try auto."),),
        method="importance",
        n_evaluations=np.int64(4),
        seed=2**70,
        draws=ml.Draws(values, [-1, -2, -3, -4], [1, 2, 3, 4], bounds, chain_lengths=[1, 3]),
        modes=(Mode(0.75, (1.0, 2.0, 3.0)), Mode(0.25, (0.0, 0.0, 1.0))),
        notes=("Ünïcode ±",),
        provenance=Provenance(DataRecord("ab", "mass", 10.0), ("σ",), ((name, "N(0, 1)"),)),
        log_weights=np.array([-np.inf, -1.0, -2.0, 0.0]),
    )


def assert_equal_results(a, b):
    assert dump_strict_json(a) == dump_strict_json(b)
    assert (repr(a), a.provenance, a.modes) == (repr(b), b.provenance, b.modes)
    assert (a.draws.bounds, a.draws.layout) == (b.draws.bounds, b.draws.layout)
    np.testing.assert_array_equal(a.log_weights, b.log_weights)


def test_load_restores_every_field_for_any_suffix(tmp_path):
    make_full_result().save(tmp_path / "z.json")
    assert_equal_results(ml.load(tmp_path / "z.json"), make_full_result())


def test_load_reads_version_1():
    assert_equal_results(ml.load(VERSION_1), make_full_result())


@given(st.floats(), st.floats())
def test_save_and_repr_accept_any_floats(tmp_path_factory, log_z, se):
    path = tmp_path_factory.getbasetemp() / "figures"
    ml.Evidence(log_z, se).save(path)
    loaded = ml.load(path)
    np.testing.assert_equal((loaded.log_z, loaded.se), (log_z, se))
    assert repr(loaded).startswith("log Z = ")


@given(st.integers(0, VERSION_1.stat().st_size - 1), st.booleans())
def test_load_corrupt_file_raises_or_is_intact(tmp_path_factory, offset, truncate):
    content = bytearray(VERSION_1.read_bytes())
    content[offset] ^= 0x55
    path = tmp_path_factory.getbasetemp() / "damaged"
    path.write_bytes(content[:offset] if truncate else content)
    try:
        loaded = ml.load(path)
    except ml.InputError:
        return
    assert_equal_results(loaded, make_full_result())


def test_load_rejects_invalid_header(tmp_path):
    path, valid = tmp_path / "z.npz", read_archive(VERSION_1)
    for archive, message in [
        (replace(valid, version=3), "Upgrade"),
        (replace(valid, arrays={"values": valid.arrays["values"]}), "damaged"),
        (Archive("poem", 1, {}, {}), "poem"),
    ]:
        path.unlink(missing_ok=True)
        write_archive(path, archive)
        with pytest.raises(ml.InputError, match=message):
            ml.load(path)
    np.savez(path, header=np.array([{}], dtype=object))
    with pytest.raises(ml.InputError, match="not a file that marglik saved"):
        ml.load(path)


def test_save_on_full_disk_keeps_existing_file(tmp_path, file_size_limit):
    ml.Evidence(1.0, 0.1).save(tmp_path / "z")
    with file_size_limit(500), pytest.raises(ml.InputError, match="free space"):
        make_full_result().save(tmp_path / "z")
    assert ml.load(tmp_path / "z").log_z == 1.0
    assert [path.name for path in tmp_path.iterdir()] == ["z"]


def test_save_reports_read_only_directory(tmp_path):
    result, user = make_full_result(), os.geteuid()
    result.save(tmp_path / "z")
    tmp_path.chmod(0o555)
    os.seteuid(user or 65534)  # root may write anywhere
    try:
        with pytest.raises(ml.InputError, match="writable directory"):
            result.save(tmp_path / "z")
        with pytest.raises(ml.InputError, match="writable directory"):
            Journal(tmp_path / "run.ckpt")
    finally:
        os.seteuid(user)


def test_save_killed_keeps_existing_file(tmp_path):
    ml.Evidence(1.0, 0.1).save(tmp_path / "z")
    script = (
        "import os, signal, sys, marglik as ml\n"
        "os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)\n"
        "ml.Evidence(2.0, 0.1).save(sys.argv[1])"
    )
    process = subprocess.run([sys.executable, "-c", script, tmp_path / "z"])
    assert process.returncode == -signal.SIGKILL
    assert ml.load(tmp_path / "z").log_z == 1.0


def test_text_html_and_json_agree_and_escape_names():
    result = make_full_result("<b>\x1b[2J")
    text, page = repr(result), result._repr_html_()
    for fragment in [
        "log Z = -1.25 ± inf",
        "NOT RELIABLE",
        "FAILED",
        "Try auto.",
        "75%",
        "N(0, 1)",
    ]:
        assert fragment in text
        assert fragment in page
    assert "\x1b" not in text
    assert "<b>" not in page
    fields = json.loads(dump_strict_json(serialize_evidence(result)), parse_constant=pytest.fail)
    assert (fields["log_z"], fields["se"], fields["reliable"]) == (-1.25, None, False)
    assert fields["posterior"]["theta[0]"]["mean"] == pytest.approx(20.0)


@pytest.mark.parametrize(
    ("value", "se", "text"),
    [
        (-1.515512, 0.00996, "-1.516 ± 0.010"),
        (-1e9 - 1.5, 0.012, "-1000000001.500 ± 0.012"),
        (2.136e-9, 1.43e-10, "2.14e-09 ± 1.4e-10"),
        (-1e-7, 0.01, "0.000 ± 0.010"),
        (-2.397895273, 0.0, "-2.397895273"),
    ],
)
def test_format_with_error_rounds_to_error(value, se, text):
    assert format_with_error(value, se) == text


def test_running_estimate_equals_cumulative_mean():
    weights = np.random.default_rng(0).gamma(2, size=50)
    log_z, se = compute_running_estimate(np.log(weights) - 1000)
    assert log_z[19] == pytest.approx(np.log(weights[:20].mean()) - 1000, abs=1e-10)
    assert se[19] == pytest.approx(weights[:20].std(ddof=1) / weights[:20].mean() / 20**0.5)


def test_plot_selects_kind_and_parameters(tmp_path):
    result = make_full_result(r"$\bad{$")
    assert len(result.plot(tmp_path / "all.PNG").axes) == 6 + 2
    assert (tmp_path / "all.PNG").read_bytes().startswith(b"\x89PNG")
    corner = result.plot(kind="corner", parameters=["theta"])
    assert [axes.get_xlabel() for axes in corner.axes[1:]] == ["theta[0]", "theta[1]"]
    with pytest.raises(ml.InputError, match="no parameter 'nu'"):
        result.plot(parameters=["nu"])
    with pytest.raises(ml.InputError, match="no running plot"):
        ml.Evidence(0.0, 0.1).plot(kind="running")
