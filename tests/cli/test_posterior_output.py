"""The sample size that `marglik posterior` prints, and the text in figures."""

import warnings
from xml.etree import ElementTree

import numpy as np
import pytest

import marglik as ml
from marglik.cli.app import main
from marglik.reporting.plots.figure import escape_mathtext
from marglik.reporting.plots.posterior import plot_posteriors


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("normal-known-precision --n 5 --sample-mean 5.16 --precision 4 --prior-precision 0.25", 5),
        ("beta-binomial --successes 13 --trials 32", 32),
        ("poisson-gamma --n 7 --total 20 --shape 2 --rate 1", 7),
        ("dirichlet-multinomial --counts 3,4,5", 12),
    ],
)
def test_posterior_command_prints_sample_size(capsys, arguments, expected):
    assert main(["posterior", *arguments.split()]) == 0
    assert capsys.readouterr().out.splitlines()[0].endswith(f", n = {expected}")


def test_sample_size_accumulates_over_updates():
    model = ml.conjugate.normal_known_precision(n=5, sample_mean=5.16, precision=4, prior_sd=2)
    assert model.update([1.0, 2.0]).update(n=3, sample_mean=4).sample_size == 10


@pytest.mark.parametrize("model_count", [1, 2, 3])
def test_plot_posteriors_fits_legend_in_figure(model_count):
    model = ml.conjugate.beta_binomial(successes=13, trials=32)
    figure = plot_posteriors([model] * model_count, None)
    figure.draw_without_rendering()
    extent = figure.legends[0].get_window_extent()
    assert 0 <= extent.x0 < extent.x1 <= figure.bbox.x1
    assert figure.axes[0].get_title() == "n = 32"


# The script g is in Matplotlib's STIX fonts, but not in its default font.
@pytest.mark.parametrize("name", ["\u8eab\u9577", "a\x1b[31m", "\U0001d4f0"])
def test_plot_writes_valid_svg_without_glyph_warnings(tmp_path, name):
    draws = ml.Draws({name: np.random.default_rng(0).normal(size=50)})
    with warnings.catch_warnings(action="error"):
        ml.Evidence(0.0, 0.1, draws=draws).plot(tmp_path / "corner.svg")
    assert ElementTree.parse(tmp_path / "corner.svg").getroot().tag.endswith("svg")


def test_label_escapes_only_undrawable_characters():
    assert escape_mathtext("σ \U0001d4f0 \x1b $") == "σ \U0001d4f0 \\x1b \\$"
