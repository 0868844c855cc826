import math
import re

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from matplotlib.mathtext import MathTextParser

import marglik as ml
from marglik.results.layout import Layout

MARKUP = r"""<b>a|b</b> $x_1^2$ *c* [d](e) `f` \input{g} 5% #1 & ~~h~~ &amp; \| "i" ! 'j' ?"""
LABELS = st.text(st.characters(min_codepoint=32, max_codepoint=126), min_size=1, max_size=12)


def compare_with_label(label):
    return ml.compare({label: ml.Evidence(-1.0, 0.1), "other model": ml.Evidence(-3.0, 0.2)})


def test_to_dataframe_has_every_model_unrounded():
    frame = ml.compare({f"m{i}": ml.Evidence(i / 3, 0.1) for i in range(15)}).to_dataframe()
    assert list(frame.index) == [f"m{i}" for i in reversed(range(15))]
    assert frame.loc["m1", "log_bayes_factor"] == pytest.approx(-13 / 3, abs=1e-14)
    assert frame.loc["m1", "log_bayes_factor_se"] == pytest.approx(math.hypot(0.1, 0.1))
    weights = np.exp(frame["log_z"])
    np.testing.assert_allclose(frame["probability"], weights / weights.sum())


@given(LABELS)
@example(MARKUP)
def test_to_markdown_parses_back_to_the_label(label):
    parser = MarkdownIt("commonmark").enable(["table", "strikethrough"])
    tokens = parser.parse(compare_with_label(label).to_markdown())
    cells = [token.children for token in tokens if token.type == "inline"]
    assert len(cells) == 1 + 3 * 5
    assert {child.type for cell in cells for child in cell} == {"text"}
    assert "".join(child.content for child in cells[6]) == label.strip()


def test_to_latex_escapes_labels():
    lines = compare_with_label("[a]_1 & 5% \\input{x}\n$ ~ <").to_latex().splitlines()
    assert lines[5] == (
        r"{[}a]\_1 \& 5\% \textbackslash{}input\{x\} \$ \textasciitilde{} \textless{} & "
        r"$-$1.00 $\pm$ 0.10 & 0 & 1 & 0.881 $\pm$ 0.023 \\"
    )
    assert [len(re.findall(r"(?<!\\)&", lines[i])) for i in (3, 5, 6)] == [4] * 3


def test_to_getdist_keeps_weights_bounds_and_labels():
    pytest.importorskip("getdist")
    values = np.random.default_rng(0).random((50, 4))
    layout = Layout.from_shapes({MARKUP: (), "t": (2,), "t_0": ()})
    bounds = [(0, None), (0, 1), (None, None), (None, 1)]
    draws = ml.Draws(values, -values[:, 0], values[:, 1], bounds, layout=layout)
    samples = ml.Evidence(0.0, 0, draws=draws).draws.to_getdist()
    np.testing.assert_allclose(samples.getMeans(), np.average(values, 0, values[:, 1]))
    np.testing.assert_array_equal(samples.loglikes, values[:, 0])
    assert samples.getParamNames().list()[1:] == ["t_0_", "t_1", "t_0"]
    assert (samples.ranges.getLower("t_0"), samples.ranges.getUpper("t_0")) == (None, 1)
    label = samples.getParamNames().names[0].latexLabel()
    assert len(MathTextParser("path").parse(label).glyphs) == len(MARKUP.replace(" ", ""))
