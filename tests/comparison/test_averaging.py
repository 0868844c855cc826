import numpy as np
import pytest
from scipy import stats

import marglik as ml
from marglik.comparison import averaging
from marglik.results.layout import Layout


def make_result(log_z, **parameters):
    return ml.Evidence(log_z, 0.0, draws=ml.Draws(parameters))


def test_average_draws_matches_the_spike_and_slab_posterior():
    free = ml.Model(lambda mu: stats.norm.logpdf(1.5, mu), {"mu": stats.norm()}, vectorized=True)
    zero = ml.Evidence(stats.norm.logpdf(1.5), 0)
    result = ml.compare({"free": free, "zero": zero}, [1, 2], rng=0)
    odds = stats.norm.pdf(1.5, 0, 2**0.5) / (2 * stats.norm.pdf(1.5))
    probability = odds / (1 + odds)  # the slab is N(0.75, 0.5)
    draws = result.average_draws({"zero": {"mu": 0}})
    assert np.mean(draws["mu"] != 0) == pytest.approx(probability, abs=0.01)
    mean, second_moment = probability * 0.75, probability * (0.5 + 0.75**2)
    assert draws.summary()["mu"]["mean"] == pytest.approx(mean, abs=0.02)
    assert draws.summary()["mu"]["sd"] == pytest.approx((second_moment - mean**2) ** 0.5, abs=0.02)


def test_average_draws_keeps_rows_joint_and_uses_weights():
    weighted = ml.Draws({"a": [1.0, 2.0], "b": [10.0, 20.0]}, weights=[3, 1])
    results = {"x": ml.Evidence(0.0, 0, draws=weighted), "y": make_result(0.0, b=[50.0], a=[5.0])}
    draws = ml.compare(results).average_draws(n_draws=800)
    assert (draws["b"] == 10 * draws["a"]).all()
    assert np.unique_counts(draws["a"]).counts.tolist() == [300, 100, 400]


def test_average_draws_omits_or_fixes_absent_parameters():
    result = ml.compare({"x": make_result(0, a=[1.0], b=[4.0]), "y": make_result(0, a=[3.0])})
    shared = result.average_draws()
    assert shared.names == ("a",)
    assert shared.notes[0].endswith(": b.")
    assert result.average_draws(0)["b"].mean() == 2
    assert result.average_draws({"y": {"b": 2}})["b"].mean() == 3


def test_average_draws_keeps_the_parameters_of_an_improbable_model():
    result = ml.compare({"x": make_result(0, a=[1.0]), "y": make_result(-900, a=[3.0], b=[1.0])})
    assert result.average_draws(0, n_draws=5).values.tolist() == [[1, 0]] * 5


def test_average_draws_matches_array_elements_by_label():
    def make_labeled(values, labels):
        layout = Layout(("b",), ((len(labels),),)).assign_coordinates({"b": ["g"]}, {"g": labels})
        return ml.Evidence(0.0, 0, draws=ml.Draws([values], layout=layout))

    first = make_labeled([1.0, 2.0], ["u", "v"])
    same = ml.compare({"x": first, "y": make_labeled([3.0, 4.0], ["u", "v"])}).average_draws()
    assert same["b"].mean(axis=0).tolist() == [2, 3]
    mixed = ml.compare({"x": first, "y": make_labeled([4.0, 6.0], ["v", "w"])}).average_draws(0)
    means = {label: row["mean"] for label, row in mixed.summary().items()}
    assert means == {"b[u]": 0.5, "b[v]": 3, "b[w]": 3}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "'y' has no posterior draws"),
        ({"fixed": 0}, "'y' has no posterior draws"),
        ({"fixed": {"y": {}}}, "share no parameter"),
        ({"fixed": {"y": {"typo": 0}}}, "fixed sets 'typo'"),
        ({"fixed": {"y": {"a": 0}, "x": {"a": 0}}}, "fixed sets 'a' in 'x'"),
        ({"fixed": {"a": 0}}, "fixed is"),
        ({"fixed": np.nan}, "fixed is"),
        ({"n_draws": 0}, "n_draws is 0"),
    ],
)
def test_average_draws_rejects_invalid_arguments(arguments, message):
    result = ml.compare({"x": make_result(0, a=[1.0]), "y": ml.Evidence(0.0, 0)})
    with pytest.raises(ml.InputError, match=message):
        result.average_draws(**arguments)


def test_average_draws_omits_only_negligible_models(monkeypatch):
    monkeypatch.setattr(averaging, "MAX_MODELS", 1)
    first = make_result(0, a=[1.0])
    draws = ml.compare({"x": first, "y": make_result(-10, a=[2.0])}).average_draws()
    assert "4.5e-05 were omitted" in draws.notes[0]
    with pytest.raises(ml.InputError, match=r"total probability of 0\.5"):
        ml.compare({"x": first, "y": make_result(0, a=[2.0])}).average_draws()
