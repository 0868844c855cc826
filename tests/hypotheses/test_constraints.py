"""The constraint parser."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from marglik import InputError
from marglik.hypotheses.constraints import parse_constraint
from marglik.results.layout import Layout

LAYOUT = Layout.from_shapes({"a": (), "b": (), "m": (2, 2), "C(dose)[high]": ()})
LAYOUT = LAYOUT.assign_coordinates({"m": ("site", None)}, {"site": ["north", "south"]})
VALUES = np.random.default_rng(0).normal(size=(200, LAYOUT.size))
A, B, *M, DOSE = VALUES.T


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a < b < 1", (A < B) & (B < 1)),
        ("a ≥ −0.5, |b| ≤ 1 & a < 2", (A >= -0.5) & (abs(B) <= 1) & (A < 2)),
        ("-a^2 + 2**-1 > b / 2 / 3 - 1 - a", -(A**2) + 0.5 > B / 6 - 1 - A),
        ("log(abs(a)) < 0 and sqrt(b) < 1", (abs(A) < 1) & (B > 0) & (B < 1)),
        ("m[1, 0] > m[north,1] * (a + 1)", M[2] > M[1] * (A + 1)),
        ("m['south'][1] > `C(dose)[high]`", M[3] > DOSE),
        ("+".join("a" * 900) + " > 0", A > 0),
        ("A > M[North, 1]", M[1] < A),
    ],
    ids=range(8),
)
def test_inequalities_match_numpy(text, expected):
    assert parse_constraint(text, LAYOUT).check_inequalities(VALUES).tolist() == expected.tolist()


def test_equalities_are_linear_forms():
    constraint = parse_constraint("(a + 3 * b) / 2 == -m[0,0] * 2^2 = 1", LAYOUT)
    expected = np.column_stack([(A + 3 * B) / 2 + 4 * M[0], -4 * M[0] - 1])
    np.testing.assert_allclose(constraint.compute_residuals(VALUES), expected)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "missing before the end"),
        ("a", "== is missing"),
        ("a != 0", "missing before '!='"),
        ("a < 0 or b < 0", "'or' is unexpected"),
        ("a < 0,5", "== is missing"),
        ("c < 0", "'c' is not a scalar parameter. Use one of a, b"),
        ("m > 0", r"Use one of m\[north,0\]"),
        ("a * b == 1", "must be linear"),
        ("a - a < 1", "needs a parameter"),
        ("a < 1 / 0", "finite constants"),
        ("print('x') < a", "not one of the functions"),
        ("(" * 21 + "a" + ")" * 21 + " < 0", "limit of 20"),
        ("a < 0" + " " * 2000, "limit is 2,000"),
    ],
    ids=range(13),
)
def test_invalid_constraint_raises_with_its_cause(text, message):
    with pytest.raises(InputError, match=message):
        parse_constraint(text, LAYOUT)


@settings(max_examples=150, derandomize=True)
@given(st.lists(st.sampled_from([*"ab0()|+-*/^<=, `[", "log(", "1e999", "a < "])).map("".join))
def test_any_text_parses_or_raises_input_error(text):
    try:
        assert parse_constraint(text, LAYOUT).check_inequalities(VALUES).shape == (len(VALUES),)
    except InputError as error:
        assert "constraint" in str(error)
