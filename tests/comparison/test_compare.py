import json
import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import marglik as ml
from marglik.cli.app import main
from marglik.cli.model_files import make_short_names
from marglik.reporting.text.bayes_factors import format_exponential
from marglik.results.fingerprint import make_data_record
from marglik.results.records import DataRecord, Provenance


def build_normal_model(sd=1.0):
    return ml.Model(lambda mu: stats.norm.logpdf(1, mu), {"mu": stats.norm(0, sd)}, vectorized=True)


def make_result(record=None, improper=()):
    return ml.Evidence(-1.0, 0.0, provenance=Provenance(record, improper))


def test_log_bayes_factor_adds_errors_in_quadrature():
    result = ml.compare({"a": ml.Evidence(-10, 0.3), "b": ml.Evidence(-12, 0.4)})
    factor = result.log_bayes_factor("a", "b")
    assert (factor.value, factor.se) == pytest.approx((2, 0.5))
    p = 1 / (1 + math.exp(-2))
    assert result.probabilities == pytest.approx({"a": p, "b": 1 - p})
    assert result.probability_errors["b"] == pytest.approx(p * (1 - p) * 0.5)


def test_probability_errors_match_simulation():
    log_z, se = np.array([0.0, -0.5, -2.0]), np.array([0.02, 0.05, 0.03])
    results = {name: ml.Evidence(*pair) for name, *pair in zip("abc", log_z, se, strict=True)}
    result = ml.compare(results, {"c": 5, "a": 1, "b": 2})
    weights = [1, 2, 5] * np.exp(np.random.default_rng(0).normal(log_z, se, (100_000, 3)))
    simulated = weights / weights.sum(axis=1, keepdims=True)
    assert list(result.probability_errors.values()) == pytest.approx(simulated.std(axis=0), 0.02)
    assert list(result.probabilities.values()) == pytest.approx(simulated.mean(axis=0), 0.002)


@given(st.lists(st.floats(-2000, 2000), min_size=2, max_size=6), st.floats(-1e9, 1e9))
def test_probabilities_ignore_a_common_constant(values, shift):
    def compute_probabilities(offset):
        results = {str(i): ml.Evidence(value + offset, 0.1) for i, value in enumerate(values)}
        return list(ml.compare(results).probabilities.values())

    assert compute_probabilities(shift) == pytest.approx(compute_probabilities(0), abs=1e-6)
    assert sum(compute_probabilities(shift)) == pytest.approx(1)


def test_compare_same_run_has_zero_error(tmp_path):
    model = build_normal_model()
    ml.evidence(model, method="importance", rng=0).save(tmp_path / "z")
    for pair in [(model, model), (ml.load(tmp_path / "z"), ml.load(tmp_path / "z"))]:
        result = ml.compare(dict(zip("ab", pair, strict=True)), method="importance", rng=0)
        factor = result.log_bayes_factor("a", "b")
        assert (factor.value, factor.se, result.probability_errors["a"]) == (0, 0, 0)
        assert "neither" in repr(result)


def test_compare_seed_reproduces_runs():
    models = {"narrow": build_normal_model(), "wide": build_normal_model(10)}
    result = ml.compare(models, method="importance")
    again = ml.compare(models, method="importance", rng=result.seed)
    assert again.log_bayes_factor("narrow", "wide") == result.log_bayes_factor("narrow", "wide")
    factor = ml.compare(models, rng=0).log_bayes_factor("narrow", "wide")
    assert factor.value == pytest.approx(-1.515512 + 3.231449, abs=4 * factor.se + 1e-6)


@pytest.mark.parametrize(
    ("a", "b", "message"),
    [
        (ml.Evidence(-1, math.inf), make_result(), "not reliable"),
        (ml.Evidence(-1, math.nan), make_result(), "not reliable"),
        (ml.Evidence(-1, 0.1, reliable=False), make_result(), "not reliable"),
        (
            make_result(make_data_record([1, 2], "density")),
            make_result(make_data_record([1, 3], "density")),
            "values",
        ),
        (
            make_result(make_data_record([1, 2], "density")),
            make_result(make_data_record([1], "density")),
            "2 and 1",
        ),
        (
            make_result(make_data_record([1, 2], "density")),
            make_result(make_data_record([1, 2], "mass")),
            "density",
        ),
        (
            make_result(make_data_record([1, 0], "mass")),
            make_result(make_data_record([1, 0], "counts")),
            "any order",
        ),
        (
            make_result(make_data_record([1, 2], "mass")),
            make_result(DataRecord("", "mass", 2, total=4)),
            "values",
        ),
        (make_result(), make_result(improper=("flat on mu",)), "'b' has an improper prior"),
        (make_result(), -3.0, "is a float"),
    ],
)
def test_compare_rejects_incomparable_results(a, b, message):
    with pytest.raises(ml.InputError, match=message):
        ml.compare({"a": a, "b": b})


def test_compare_accepts_records_of_same_data():
    records = [
        make_data_record([0.1, 2], "density"),
        make_data_record(np.float32([2, 0.1]), "density"),
        DataRecord("", "density", 2, total=2.1, squares=4.01),
        None,
    ]
    result = ml.compare({str(i): make_result(record) for i, record in enumerate(records)})
    assert set(result.probabilities.values()) == {0.25}


@pytest.mark.parametrize(
    "probabilities", [[1], [1, -1], [0, 0], {"a": 1, "c": 1}, "ab", [1, math.nan]]
)
def test_compare_rejects_invalid_model_probabilities(probabilities):
    with pytest.raises(ml.InputError, match="model_probabilities"):
        ml.compare({"a": make_result(), "b": make_result()}, probabilities)


def test_display_handles_large_factors_and_escapes_markup():
    result = ml.compare({"<b>a</b>": ml.Evidence(0, 0.01), "b\x1b[31m": ml.Evidence(-5000, 0.01)})
    assert "2.97e+2171" in repr(result) and "\x1b" not in repr(result)
    assert "<b>" not in result._repr_html_()
    assert format_exponential(400 * math.log(10) - 1e-9) == "1.000e+400"


def test_compare_command_accepts_model_file_and_saved_result(tmp_path, capsys):
    (tmp_path / "m.py").write_text(
        "import marglik as ml\nfrom scipy import stats\nprint('loading')\n"
        "wide = ml.Model(lambda mu: stats.norm.logpdf(1, mu), {'mu': stats.norm(0, 10)},"
        " vectorized=True)\n"
    )
    ml.Evidence(-1.515512, 0.0).save(tmp_path / "z.npz")
    items = [f"{tmp_path}/m.py:wide", f"{tmp_path}/z.npz"]
    assert main(["compare", *items, "--json", "--seed", "1", "--model-probabilities", "3,1"]) == 0
    output = json.loads(capsys.readouterr().out)
    assert output["log_bayes_factors"]["wide"]["value"] == pytest.approx(-1.715937, abs=0.01)
    assert output["probabilities"]["wide"] == pytest.approx(0.35039, abs=0.003)
    assert main(["compare", items[1]]) == 2
    assert main(["compare", *items, "--report", items[1]]) == 2


def test_make_short_names_returns_shortest_distinct_names():
    items = ["d/a.py:wide", "d/a.py:flat", "b.py:flat", "c.py", "z.npz", "y ~ a:b", "y ~ a:b"]
    assert make_short_names(items) == ["wide", *items[1:-1], "y ~ a:b (7)"]


def test_compare_uses_draws_paired_with_a_model():
    model = build_normal_model()
    draws = {"mu": np.random.default_rng(0).normal(0.5, 0.5**0.5, 1000)}
    result = ml.compare({"paired": (model, draws), "alone": model}, rng=0)
    assert [z.method == "bridge" for z in result.results.values()] == [True, False]
    factor = result.log_bayes_factor("paired", "alone")
    assert abs(factor.value) < 4 * factor.se


def test_compare_rejects_draws_for_other_rows():
    table = {"y": [1, 3, 2, 5, 4, 7], "x": [1, 2, 3, 4, 5, 6], "w": [2, 1, 0, 4, 3, np.nan]}
    models = {"x": (ml.regression("y ~ x", table), {}), "w": ml.regression("y ~ w", table)}
    with pytest.raises(ml.InputError, match="draws of 'x' are for rows"):
        ml.compare(models)
