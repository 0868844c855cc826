"""Quantile arrays, return levels, plots, exports and reports of fits."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import optimize, stats

import marglik as ml
from marglik.cli.app import main

LEVELS = np.arange(0.5, 60) / 60
X = np.array([1.0, 2, 3, 4, 10])
WIDE = stats.lognorm.ppf(LEVELS, 2.5)


@pytest.mark.parametrize("method", ["profile", "bootstrap"])
def test_quantile_array_matches_scalar_calls(method):
    fit, options = ml.fit(X, "exponential"), {"method": method, "n_resamples": 49, "rng": 0}
    quantiles = fit.quantile([0.1, 0.9], **options)
    scalars = [fit.quantile(p, **options) for p in (0.1, 0.9)]
    assert 2 * quantiles == approx(2 * fit.distribution.ppf([0.1, 0.9]))
    assert quantiles.se.tolist() == [q.se for q in scalars]
    np.testing.assert_equal(quantiles.interval, np.transpose([q.interval for q in scalars]))
    assert pickle.loads(pickle.dumps(quantiles))[1].interval == scalars[1].interval


def test_quantile_and_return_level_raise_out_of_range():
    fit = ml.fit(X, "exponential")
    for p in ([0.5, 1], np.nan, [[0.5]]):
        with pytest.raises(ml.InputError, match="between 0 and 1"):
            fit.quantile(p)
    with pytest.raises(ml.InputError, match=r"return_period is 0\.01"):
        fit.estimate_return_level(0.01)


def test_gev_return_level_matches_a_reparameterized_profile():
    x = stats.genextreme.ppf(LEVELS, -0.1, 10, 2)
    fit = ml.fit(x, "GEV")
    assert fit.family.name == "gev" and fit.family == ml.Family.named("genextreme")
    level = fit.estimate_return_level(100, method="profile")
    assert level == approx(fit.distribution.isf(0.01))

    def compute_loss(theta, return_level):
        c, scale = theta
        y = 1 - c * (x - return_level) / scale - (1 - (-np.log(0.99)) ** c)
        if scale <= 0 or y.min() <= 0:
            return 1e10
        return (np.log(scale) - (1 / c - 1) * np.log(y) + y ** (1 / c)).sum()

    for end, c in zip(level.interval, (0.01, -0.3), strict=True):
        best = optimize.minimize(compute_loss, [c, 2.5], args=(end,), method="Nelder-Mead")
        assert 2 * (fit.log_likelihood + best.fun) == approx(3.841459, abs=0.01)


def test_plot_uses_log_axes_for_data_that_span_decades():
    fit = ml.fit(pd.Series(WIDE, name="dose"), "lognormal")
    density, quantiles, probability = fit.plot().axes
    assert {density.get_xscale(), quantiles.get_yscale(), probability.get_xscale()} == {"log"}
    assert density.get_xlabel() == probability.get_xlabel() == "dose"
    x, y = density.lines[0].get_data()
    assert np.trapezoid(y, np.log10(x)) == approx(1, abs=0.02)
    decades = [np.log10(1 + bar.get_width() / bar.get_x()) for bar in density.patches]
    assert np.dot(decades, [bar.get_height() for bar in density.patches]) == approx(1)
    x, y = probability.lines[1].get_data()
    assert y == approx(fit.distribution.cdf(x))
    assert [axes.get_xscale() for axes in ml.fit(X, "gamma").plot().axes] == ["linear"] * 2


def test_plot_labels_censored_data_with_both_columns():
    table = {"low": np.where(WIDE < 1, 0, WIDE), "high": np.maximum(WIDE, 1)}
    axes = ml.fit(table, "lognormal", lower="low", upper="high").plot().axes[0]
    assert (axes.get_xscale(), axes.get_xlabel()) == ("log", "low to high")


def test_fit_and_ranking_export_their_tables():
    ranking = ml.rank(X, ["normal", "log_logistic"], goodness=False, rng=0)
    frame = ranking.to_dataframe()
    assert frame["aic"].to_dict() == {name: fit.aic for name, fit in ranking.fits.items()}
    assert frame["probability"].to_dict() == ranking.probabilities
    assert r"log\_logistic" in ranking.to_latex()
    assert ranking["normal"].to_dataframe()["se"].to_dict() == ranking["normal"].se
    assert "| mean " in ranking["normal"].to_markdown()


def test_command_reports_return_levels_source_and_references(tmp_path, capsys):
    (table := tmp_path / "river.csv").write_text("flow\n" + "\n".join(map(str, X)))
    flags = ["--quantile", "0.1,0.5", "--return-period", "10", "--report", str(tmp_path / "r.html")]
    assert main(["fit", str(table), "--family", "exponential", *flags, "--json"]) == 0
    fields = json.loads(capsys.readouterr().out)
    assert [quantile["p"] for quantile in fields["quantiles"]] == [0.1, 0.5]
    assert fields["return_levels"][0]["value"] == approx(4 * np.log(10))
    page = (tmp_path / "r.html").read_text()
    assert "river.csv, column" in page and "Fisher (1922)" in page and "Hagan" not in page
