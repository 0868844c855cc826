"""A seeded subset of `benchmarks.fuzzing`, and the cases that identify each kind of damage."""

import json
from contextlib import suppress

import numpy as np
import pytest

import marglik as ml
from benchmarks.fuzzing import CASE_FACTORIES
from benchmarks.resumption import ROUTES
from marglik.results.records import Check

CASE_COUNTS = {"densities": 6, "arguments": 40, "formulas": 60, "checkpoints": 40}


@pytest.mark.fixed_seed
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", CASE_FACTORIES)
def test_parser_returns_a_result_or_raises_marglik_error(name, tmp_path):
    generate_case, accepted_count = CASE_FACTORIES[name](tmp_path), 0
    for seed in range(case_count := CASE_COUNTS.get(name, 100)):
        _, read_input = generate_case(np.random.default_rng(seed))
        with suppress(ml.MarglikError):
            read_input()
            accepted_count += 1
    assert 0 < accepted_count < case_count


def edit_archive(path, fields, arrays):
    with np.load(path) as archive:
        members = dict(archive)
    header = json.loads(str(members["header"]))
    header["fields"] |= fields
    np.savez(path, **members | arrays | {"header": json.dumps(header)})


@pytest.mark.parametrize(
    ("fields", "arrays", "message"),
    [
        ({"notes": [["a"]]}, {}, "not of type str"),
        ({"se": 10**400}, {}, "too large"),
        ({"checks": [{"name": "ess", "figure": "many"}]}, {}, "not of type float"),
        ({}, {"log_weights": np.zeros((2, 2))}, r"shape \(2, 2\)"),
        ({}, {"log_weights": np.zeros(2, complex)}, "real numbers"),
    ],
)
def test_load_rejects_result_with_mistyped_field(tmp_path, fields, arrays, message):
    checks, path = (Check.at_least("ess", 1, 0, ""),), tmp_path / "z.npz"
    ml.Evidence(-1.0, 0.1, checks=checks, log_weights=np.zeros(2)).save(path)
    edit_archive(path, fields, arrays)
    with pytest.raises(ml.InputError, match=f"damaged.*{message}"):
        ml.load(path)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("family", "fields", "arrays", "message"),
    [
        ("gamma", {"minimum": -1}, {}, "contradict"),
        ("gamma", {"n": 0}, {}, "contradict"),
        ("weibull", {"n": 5}, {}, "contradict"),
        ("weibull", {}, {"values": np.array([1, -2, 3, 4])}, "outside the support"),
        ("weibull", {}, {"values": np.ones((2, 2))}, "vectors"),
    ],
)
def test_load_rejects_inconsistent_summary(tmp_path, family, fields, arrays, message):
    ml.sufficient_statistics([1, 2, 3, 4], family).save(path := tmp_path / "summary.npz")
    edit_archive(path, fields, arrays)
    with pytest.raises(ml.InputError, match=message):
        ml.load(path)


@pytest.mark.parametrize("role", ["column", "status", "lower"])
def test_fit_rejects_array_as_column_name(role):
    with pytest.raises(ml.InputError, match=f"{role} must be the name of one column"):
        ml.fit([1, 2, 3], "weibull", **{role: np.array([0, 1, 1])})


def test_ttest_rejects_data_whose_sum_overflows():
    with pytest.raises(ml.InputError, match="Rescale"):
        ml.ttest([1e308, 1.5e308, 1.2e308])


@pytest.mark.parametrize("route", ["unimodal", "discrete"])
def test_evidence_resumes_truncated_checkpoint_to_the_same_result(route, tmp_path):
    arguments = ROUTES[route]() | {"checkpoint": (path := tmp_path / "run"), "rng": 0}
    expected = ml.evidence(**arguments)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    resumed = ml.evidence(**arguments)
    assert (resumed.log_z, resumed.n_evaluations) == (expected.log_z, expected.n_evaluations)
    np.testing.assert_array_equal(resumed.draws.values, expected.draws.values)


@pytest.mark.fixed_seed
@pytest.mark.parametrize(
    ("name", "seed"),
    [
        pytest.param("arguments", 2205, id="complex truncation"),
        pytest.param("chains", 2184, id="no columns"),
        pytest.param("chains", 2268, id="log Z beyond float64"),
        pytest.param("chains", 2313, id="only warm-up"),
        pytest.param("summaries", 4926, id="negative gap"),
    ],
)
def test_parser_rejects_rare_case(name, seed, tmp_path):
    _, read_input = CASE_FACTORIES[name](tmp_path)(np.random.default_rng(seed))
    with pytest.raises(ml.InputError):
        read_input()
