import contextlib

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import marglik as ml
from marglik.regression_models.design_matrix import build_design
from marglik.regression_models.formula import parse_formula
from marglik.tables.table import as_table

rng = np.random.default_rng(0)
DATA = {name: rng.normal(size=90) for name in ("y", "x", "z", "body mass (kg)", "größe", "a-b")}
DATA |= {"f": rng.choice([*"uvw"], 90), "g": rng.choice(["no", "yes"], 90), "k": np.arange(90) % 3}
TABLE = as_table(DATA)


@pytest.mark.parametrize(
    "right",
    [
        "x + f",
        "x * f * g",
        "f:g",
        "x:f",
        "f/x",
        "f + f:g",
        "x:f + x:g",
        "(x + z + g)^2 - x:z",
        "x*z:f",
        "C(k) + I(x**2 - z/2) + exp(-x)",
        "poly(x, 3) * g",
        "`body mass (kg)` + größe + `a-b`",
    ],
)
def test_design_column_space_matches_formulaic(right):
    formulaic, pd = pytest.importorskip("formulaic"), pytest.importorskip("pandas")
    expected = np.asarray(formulaic.model_matrix(right, pd.DataFrame(DATA)), dtype=float)
    terms = parse_formula(f"y ~ {right}", TABLE.names, TABLE.resolve_name).terms
    actual = np.column_stack([np.ones(90), build_design(terms, TABLE, np.arange(90), True).matrix])
    rank = np.linalg.matrix_rank
    assert actual.shape[1] == rank(actual) == rank(expected) == rank(np.hstack([actual, expected]))


def test_names_need_no_backticks_or_exact_case():
    model = ml.regression("Y ~ Body Mass (kg) + GRÖßE", TABLE)
    assert model.formula == "y ~ body mass (kg) + größe"
    assert ml.regression("y ~ x + a-b", TABLE).formula == "y ~ x + a-b"
    assert len(ml.regression("y ~ . - k", TABLE).terms) == 7


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ x | f", "'.' is unexpected"),
        ("y ~ x - 1", "intercept"),
        ("y ~ 0 + x", "intercept"),
        ("y ~ x - z", r"removes terms.*I\(a - b\)"),
        ("y ~ x^2", r"I\(x\^2\)"),
        ("y ~ x +", "missing before the end"),
        ("y x", "'~'"),
        ("y ~ w", "no column 'w'"),
        ("y ~ y + x", "from itself"),
        ("y ~ log(x)", r"log\(x\) is not a finite number.*position"),
        ("y ~ open(x)", "cannot be computed"),
        ("y ~ __import__('os')", "not an operator"),
        ("y ~ I(9^9^9^9 * x)", "not a finite number"),
        ("y ~ " + "(" * 500 + "x" + ")" * 500, "nested"),
        ("y ~ x" + "-z" * 5000, "nested"),
        ("y ~ " + "*".join(f"I(x+{i})" for i in range(25)), "over 1,000 terms"),
        ("y ~ x + z + I(2*x - z + 1)", "collinear with 'x', 'z'"),
        ("y ~ I(0*x)", "same value"),
        ("y ~ C(x)", "fit all 90 rows"),
        ("f ~ x", "not a number"),
    ],
    ids=lambda text: text[:25],
)
def test_regression_rejects_invalid_formulas(formula, message):
    with pytest.raises(ml.InputError, match=message):
        ml.regression(formula, TABLE)


@settings(max_examples=300)
@given(
    st.lists(st.sampled_from([*"xzf+-*/:^(),.12~|", "log(", "C(", "poly(", "offset("]), max_size=9)
)
def test_parser_returns_model_or_raises_input_error(pieces):
    with contextlib.suppress(ml.InputError):
        assert ml.regression("y ~ " + " ".join(pieces), TABLE).n_rows == 90


@pytest.mark.parametrize(
    "cells",
    [["1", "2", "3o", "4"], ["1 kg", "2 kg", "3 g", "1 kg"], ["USD 1", "¥2", "CHF 3", "₹1"]],
)
def test_mistyped_numeric_column_is_not_a_factor(cells):
    data = {"y": np.arange(12.0) ** 2, "x": cells * 3}
    with pytest.raises(ml.InputError, match=r"not a number.*write C\(x\)"):
        ml.regression("y ~ x", data)
    assert "factor" in repr(ml.regression("y ~ C(x)", data))


@pytest.mark.parametrize("name", ["x-z", "x / z", "X+Z", "x:z"])
def test_parser_rejects_ambiguous_column_name(name):
    data = DATA | {name: DATA["größe"]}
    with pytest.raises(ml.InputError, match="both a column's name and a combination"):
        ml.regression(f"y ~ {name}", data)
    assert ml.regression(f"y ~ `{name}`", data).column_names == (name,)


def test_parser_accepts_name_with_column_prefix():
    assert ml.regression("y ~ x-ray", DATA | {"x-ray": DATA["z"]}).column_names == ("x-ray",)


def test_numeric_group_codes_get_a_note():
    def get_notes(formula):
        return " ".join(ml.regression(formula, TABLE).target.provenance.notes)

    assert "write C(k)" in get_notes("y ~ k")
    assert "taken as a number" not in get_notes("y ~ C(k) + x")
