"""A result's draws are equal-weight posterior draws, whatever method produced them."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import marglik as ml
from marglik.results.layout import Layout

NOISE_SD = 0.6
POSTERIOR_VARIANCE = 1 / (1 + NOISE_SD**-2)


def build_model(observations):
    return ml.Model(
        lambda mu: stats.norm.logpdf(observations, mu, NOISE_SD).sum(axis=1),
        {"mu": stats.norm(np.zeros(len(observations)))},
        vectorized=True,
    )


@pytest.mark.parametrize(
    ("method", "observations"),
    [
        ("auto", [0, 0.5, 1]),
        ("importance", [0, 0.5, 1]),
        ("quadrature", [1]),
        ("quadrature", [0, 1]),
        ("mean_likelihood", [1]),
        ("stepping_stone", [1]),
        ("laplace", [1]),
    ],
)
def test_evidence_draws_follow_posterior_in_random_order(method, observations):
    draws = ml.evidence(build_model(observations), method=method, rng=0).draws
    means = np.array(observations) * POSTERIOR_VARIANCE / NOISE_SD**2
    standardized = (draws["mu"] - means) / POSTERIOR_VARIANCE**0.5
    for sample in (standardized, standardized[: len(draws) // 4]):
        tolerance = 3.5 / np.sqrt(len(sample))
        assert stats.kstest(sample.ravel(), "norm").statistic < tolerance
        assert sample.std() == pytest.approx(1, abs=tolerance)
    np.testing.assert_allclose(
        np.average(draws["mu"], axis=0, weights=draws.weights), draws["mu"].mean(axis=0), atol=1e-12
    )


@given(st.lists(st.sampled_from([0, 1e-300, 0.3, 1, 7, 1e308]), min_size=1).filter(any))
def test_equalize_weights_repeats_rows_in_proportion(weights):
    n = len(weights)
    source = ml.Draws(np.arange(n), -np.arange(n), weights)
    draws = source.equalize_weights()
    relative_weights = np.array(weights) / max(weights)
    counts = np.bincount(draws.values[:, 0].astype(int), minlength=n)
    assert np.abs(counts - n * relative_weights / relative_weights.sum()).max() < 1 + 1e-9
    np.testing.assert_array_equal(draws.log_density, -draws.values[:, 0])
    assert draws.weighted is source
    assert draws.equalize_weights() is draws


def test_evidence_keeps_weighted_sample_for_summary_and_saving(tmp_path):
    source = ml.Draws({"a": [1.0, 2.0, 4.0]}, weights=[0.1, 0.2, 0.7])
    result = ml.Evidence(0.0, 0.1, draws=source)
    result.save(tmp_path / "z.npz")
    for draws in (result.draws, ml.load(tmp_path / "z.npz").draws):
        assert draws.summary()["a"]["mean"] == pytest.approx(3.3)
        np.testing.assert_array_equal(draws.weighted.weights, source.weights)
        np.testing.assert_array_equal(draws.values, result.draws.values)
    assert repr(source) == "Draws(3 of a, with unequal weights)"
    assert repr(result.draws) == "Draws(3 of a)"


def test_equalize_weights_orders_two_posteriors_independently():
    grid = np.linspace(-4, 4, 2000)
    first, second = (
        ml.Draws(grid + shift, weights=stats.norm.pdf(grid)).equalize_weights() for shift in (0, 1)
    )
    assert (first.values - second.values).var() == pytest.approx(2, abs=0.25)


def test_layout_coordinates_reach_labels_files_and_arviz(tmp_path):
    layout = Layout.from_shapes({"a": (), "b": (2, 2), "c": (2,)}).assign_coordinates(
        {"b": ("site", None), "c": ("level",), "other": ("site",)},
        {"site": np.array(["north", "south"]), "level": np.array([1, 2])},
    )
    draws = ml.Draws(np.arange(70.0).reshape(10, 7), layout=layout)
    ml.Evidence(0.0, 0.1, draws=draws).save(tmp_path / "z.npz")
    loaded = ml.load(tmp_path / "z.npz").draws
    expected = ("a", "b[north,0]", "b[north,1]", "b[south,0]", "b[south,1]", "c[1]", "c[2]")
    assert loaded.names == tuple(loaded.summary()) == expected
    pytest.importorskip("arviz")
    data = loaded.to_arviz()
    assert data.posterior["b"].dims == ("chain", "draw", "site", "b_dim_1")
    np.testing.assert_array_equal(data.posterior["c"].sel(level=1)[0], draws["c"][:, 0])
    assert ml.read_draws(data).names == expected
    np.testing.assert_array_equal(
        ml.read_draws(data, columns=["c[1]"]).values.ravel(), draws["c"][:, 0]
    )
    assert ml.read_draws(data, columns=["c[1]"]).names == ("c[1]",)


@pytest.mark.parametrize("labels", [None, ["a", "a"], ["a"], [1, "1"]])
def test_layout_keeps_indices_for_unusable_coordinates(labels):
    layout = Layout.from_shapes({"b": (2,)}).assign_coordinates({"b": ("site",)}, {"site": labels})
    assert layout.labels == ("b[0]", "b[1]")
