"""A checkpoint is resumed only by the model that wrote it, and survives corruption."""

import logging
import shutil
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import interpolate, stats

import marglik as ml
from marglik.cli.model_files import load_item
from marglik.runtime import checkpoint_validation
from marglik.runtime.model_digest import compute_digest
from tests.runtime.models import Counted, assert_same_bits, log_likelihood, normal_model

SOURCE = """
import functools, logging, numpy as np
DATA = np.array([1.0, 2.0])
n_calls, cache, logger = 0, {}, logging.getLogger("first")
class Simulator:
    def __init__(self): self.gain, self.label = 2.0, "unused"
    def run(self, x): return self.gain * x
simulator = Simulator()
@functools.cache
def get_offset(): return 0.5
def likelihood(x, power=2):
    '''A docstring.'''
    global n_calls
    n_calls += 1  # a comment
    logger.debug("call %d", n_calls)
    cache[n_calls] = x
    return -sum((simulator.run(x) - y) ** power for y in DATA) + get_offset()
"""


def make_bump_model(height, width=0.01):
    def compute(x):
        return log_likelihood(x) + height * (abs(x[:, 0] - 0.5) < width)

    return normal_model(compute, vectorized=True)


def digest_source(source):
    """The digest of `source`, without the state that a call changes."""
    exec(source, namespace := {"__name__": "user_model"})
    functions = {"likelihood": namespace["likelihood"]}
    before = compute_digest(functions)
    functions["likelihood"](1.0)
    return before.drop_changes(compute_digest(functions))


@pytest.mark.parametrize(
    ("old", "new", "is_changed"),
    [
        ("1.0, 2.0", "1.0, 2.00001", True),
        ('2.0, "unused', '2.5, "unused', True),
        ("gain * x", "gain + x", True),
        ("0.5", "0.6", True),
        ("power=2", "power=4", True),
        ("- y", "+ y", True),
        ("1.0, 2.0", "1.0, 2.0000000000000004", False),
        ("unused", "other", False),
        ("# a comment", "\n\n    # another comment", False),
        ("    '''A docstring.'''\n", "", False),
        ("0, {}", "70, {3: 1.0}", False),
        ("first", "second", False),
    ],
)
def test_compute_digest_tracks_code_and_data_but_not_state(old, new, is_changed):
    assert old in SOURCE
    changes = digest_source(SOURCE).find_changes(digest_source(SOURCE.replace(old, new)))
    assert bool(changes) == is_changed


@pytest.mark.parametrize(
    "make_value",
    [
        lambda v: SimpleNamespace(value=v),
        lambda v: stats.norm(0, v),
        lambda v: interpolate.interp1d([0, 1], [0, v]),
        lambda v: partial(max, v),
        lambda v: {"a": [1, (2, v)]},
        lambda v: [0.0] * 100 + [v],
        lambda v: np.array([(1, v)], dtype="i4,f8"),
        lambda v: pytest.importorskip("pandas").DataFrame({"name": ["a"], "y": [v]}),
    ],
)
def test_compute_digest_follows_captured_objects(make_value):
    first, same, other = (
        compute_digest({"f": lambda captured=make_value(v): captured.value})  # noqa: B008
        for v in (1.0, 1.0, 2.0)
    )
    assert first == same and first.find_changes(other)


def test_compute_digest_detects_a_function_replaced_by_an_object():
    assert compute_digest({"f": log_likelihood}).find_changes(compute_digest({"f": Counted()}))


@pytest.mark.parametrize("width", [0.001, 0.05])
def test_evidence_rejects_a_checkpoint_after_a_local_edit(tmp_path, width):
    path = tmp_path / "run.ckpt"
    ml.evidence(make_bump_model(0, width), rng=1, checkpoint=path)
    content = path.read_bytes()
    with pytest.raises(ml.InputError, match="is from a different model"):
        ml.evidence(make_bump_model(3, width), checkpoint=path)
    assert path.read_bytes() == content


def test_evidence_samples_the_posterior_when_the_digest_cannot_see_an_edit(tmp_path):
    def compute(x):
        height = float(file.read_text())
        return log_likelihood(x) + height * (abs(x[:, 0] - 0.5) < 0.02)

    file, path = tmp_path / "height.txt", tmp_path / "run.ckpt"
    file.write_text("0")
    ml.evidence(normal_model(compute, vectorized=True), rng=1, checkpoint=path)
    file.write_text("3")
    with pytest.raises(ml.InputError, match="is from a different model"):
        ml.evidence(normal_model(compute, vectorized=True), checkpoint=path)


def test_evidence_needs_trust_only_for_an_edit_too_slow_to_verify(tmp_path, monkeypatch):
    def compute_with_logging(x):
        logging.getLogger("model").debug("evaluating")
        return log_likelihood(x)

    path, copy = tmp_path / "run.ckpt", tmp_path / "copy.ckpt"
    expected = ml.evidence(normal_model(vectorized=True), rng=1, checkpoint=path)
    shutil.copy(path, copy)
    edited = normal_model(compute_with_logging, vectorized=True)
    assert_same_bits(ml.evidence(edited, checkpoint=copy), expected)
    monkeypatch.setattr(checkpoint_validation, "FULL_SECONDS", 0)
    with pytest.raises(ml.InputError, match=r"likelihood .* changed.*--trust-checkpoint"):
        ml.evidence(edited, checkpoint=path)
    assert_same_bits(ml.evidence(edited, checkpoint=path, trust_checkpoint=True), expected)
    assert_same_bits(ml.evidence(edited, checkpoint=path), expected)


@pytest.mark.parametrize("offset", [80, 200, 5000, 100_000])
def test_evidence_loses_one_record_to_a_flipped_bit(tmp_path, offset):
    path = tmp_path / "run.ckpt"
    expected = ml.evidence(normal_model(Counted(), vectorized=True), rng=1, checkpoint=path)
    content = bytearray(path.read_bytes())
    content[min(offset, len(content) // 2) + 10] ^= 4
    path.write_bytes(content)
    counted = Counted()
    result = ml.evidence(normal_model(counted, vectorized=True), checkpoint=path)
    assert_same_bits(result, expected)
    assert any("failed their checksum" in note for note in result.notes)
    assert counted.n < expected.n_evaluations / 4


def test_evidence_resumes_a_version_1_checkpoint(reference_dir, tmp_path):
    directory = reference_dir.parent / "formats-v1"
    if not directory.is_dir():
        pytest.skip("the version 1 files are not beside this checkout")
    path = shutil.copyfile(directory / "half-finished.ckpt", tmp_path / "copy.ckpt")
    result = ml.evidence(load_item(str(directory / "checkpoint_model.py")), checkpoint=path)
    assert result.seed == 7
    assert abs(result.log_z + 4.291531) < 4 * result.se
