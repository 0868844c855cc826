"""Files written by release 0.1.0 open to the values that were recorded with them."""

import json
import math
import shutil

import numpy as np
import pytest

import marglik as ml
from marglik.cli.app import main

# File: method, log Z, se, reliable, evaluations, draw count and column names.
RESULTS = {
    "external": ("given", -10.0, 0.3, True, 0, 0, ()),
    "exact": ("exact", -2.1690537004, 0, True, 0, 200, ("p",)),
    "quadrature": ("quadrature", -1.5155121235, 1e-6, True, 7225, 200, ("mu",)),
    "importance": ("importance", -3.0332224441, 0.010495, True, 5004, 512, ("x[0]", "x[1]")),
    "bridge": ("bridge", -1.5155121188, 0.000714286, True, 2440, 400, ("mu",)),
    "reciprocal": ("reciprocal", -1.5023025317, 0.0119055, True, 0, 400, ("mu",)),
    "laplace": ("laplace", -1.5155121235, math.nan, False, 5133, 200, ("mu",)),
    "harmonic-mean": ("harmonic_mean", -1.6848446648, math.inf, False, 400, 400, ("mu",)),
    "mean-likelihood": ("mean_likelihood", -1.4714308993, 0.0290102, True, 400, 400, ("mu",)),
    "stepping-stone": ("stepping_stone", -1.5456325606, 0.0149957, True, 26157, 448, ("mu",)),
    "regression": (
        *("quadrature", -4.3409004210, 1.10784e-12, True, 0, 200),
        ("Intercept", "x", "sigma", "g"),
    ),
}
# File: n, reduced, fitted parameters.
SUMMARIES = {
    "gamma": (5, True, {"shape": 1.872610, "scale": 2.136056}),
    "binomial": (5, True, {"p": 0.4}),
    "weibull": (5, False, {"shape": 1.364410, "scale": 4.406365}),
    "censored": (100, False, {"rate": 0.762140}),
    "typed": (4, True, {"a": 1.446853}),
}


@pytest.fixture
def formats_directory(reference_dir):
    if not (directory := reference_dir.parent / "formats-v1").is_dir():
        pytest.skip("the files saved by release 0.1.0 are absent")
    return directory


def test_formats_v1_every_archive_has_expected_values(formats_directory):
    expected = {f"evidence-{name}" for name in RESULTS} | {f"summary-{name}" for name in SUMMARIES}
    assert {path.stem for path in formats_directory.glob("*.npz")} == expected


@pytest.mark.parametrize("name", RESULTS)
def test_load_restores_version_1_result(formats_directory, tmp_path, name):
    method, log_z, se, reliable, evaluation_count, draw_count, names = RESULTS[name]
    loaded = ml.load(formats_directory / f"evidence-{name}.npz")
    loaded.save(tmp_path / "migrated.npz")
    migrated = ml.load(tmp_path / "migrated.npz")
    for result in (loaded, migrated):
        assert (result.method, result.reliable) == (method, reliable)
        assert result.n_evaluations == evaluation_count
        assert result.log_z == pytest.approx(log_z, abs=1e-10)
        assert result.se == pytest.approx(se, rel=1e-5, abs=0, nan_ok=True)
        if draw_count:
            assert (len(result.draws), result.draws.names) == (draw_count, names)
            assert result.draws.weights is None or np.ptp(result.draws.weights) == 0
            np.testing.assert_array_equal(result.draws.values, loaded.draws.values)
        else:
            assert result.draws is None
    assert migrated.provenance == loaded.provenance


def test_load_resamples_version_1_weighted_draws(formats_directory):
    path = formats_directory / "evidence-mean-likelihood.npz"
    draws = ml.load(path).draws
    with np.load(path) as archive:
        np.testing.assert_array_equal(draws.weighted.values, archive["values"])
        np.testing.assert_array_equal(draws.weighted.weights, archive["weights"])
    # The stored rows are from the prior, N(0, 1); the posterior is N(1/2, 1/2).
    assert (draws["mu"].mean(), draws["mu"].var()) == pytest.approx((0.5, 0.5), abs=0.12)


def test_load_restores_version_1_improper_priors(formats_directory):
    provenance = ml.load(formats_directory / "evidence-regression.npz").provenance
    assert provenance.improper_priors == ("flat on the intercept", "1/σ² on the error variance")


def test_compare_accepts_version_1_result_only_on_same_data(formats_directory):
    old = ml.load(formats_directory / "evidence-exact.npz")
    same, different = (
        ml.evidence(ml.conjugate.beta_bernoulli(data)) for data in ([1, 0, 1], [1, 0, 0])
    )
    assert ml.compare({"old": old, "new": same}).results.keys() == {"old", "new"}
    with pytest.raises(ml.InputError, match="different data"):
        ml.compare({"old": old, "new": different})


@pytest.mark.parametrize("name", SUMMARIES)
def test_load_restores_version_1_summary(formats_directory, name):
    n, reduced, parameters = SUMMARIES[name]
    summary = ml.load(formats_directory / f"summary-{name}.npz")
    assert (summary.n, summary.reduced) == (n, reduced)
    assert dict(ml.fit(summary).params) == pytest.approx(parameters, abs=1e-6)


def test_evidence_command_resumes_version_1_checkpoint(formats_directory, tmp_path, capsys):
    checkpoint = shutil.copyfile(formats_directory / "half-finished.ckpt", tmp_path / "copy.ckpt")
    model = shutil.copy(formats_directory / "checkpoint_model.py", tmp_path)
    assert main(["evidence", str(model), "--checkpoint", str(checkpoint), "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert (result["seed"], result["reliable"]) == (7, True)
    assert abs(result["log_z"] - -4.291531) <= 4 * result["se"]
