"""Any formula yields a family or raises `InputError`, in bounded time."""

from contextlib import suppress

import numpy as np
import pytest
import sympy as sp
from hypothesis import given, settings
from hypothesis import strategies as st

import marglik as ml
from marglik.families.symbolic import budget
from marglik.families.symbolic.parser import FUNCTIONS, parse_expression

TOKENS = [*"xa()+-*/^!|,.√²0 9", "exp(", "Γ(", "log(", "999"]
LEAVES = ["x", "a", "0", "1", "2", "-1", "0.5", "999", "1e300", "1e-300", "pi"]
FORMS = [f"({{0}}{sign}{{1}})" for sign in "+-*/^"] + ["({0})!", "|{0}|"]
FORMS += [f"{name}({'{0}' if n == 1 else '{0}, {1}'})" for name, (n, _) in FUNCTIONS.items()]
FORMULAS = st.recursive(
    st.sampled_from(LEAVES),
    lambda parts: st.builds(str.format, st.sampled_from(FORMS), parts, parts),
    max_leaves=8,
)


def build_family(text):
    return ml.Family.from_density(text, (0, 1), {"a": (0, np.inf)})


@settings(max_examples=150)
@given(st.lists(st.sampled_from(TOKENS), max_size=14).map("".join) | st.text(max_size=8))
def test_parser_accepts_any_text_or_raises_input_error(text):
    x, a = sp.symbols("x a")
    try:
        assert parse_expression(text, {"x": x, "a": a}).free_symbols <= {x, a}
    except ml.InputError as error:
        assert "formula" in str(error)


@settings(max_examples=60)
@given(FORMULAS)
def test_any_formula_is_a_density_or_raises_input_error(text):
    with suppress(ml.InputError):
        assert build_family(f"{text} * 2*a*x").distribution(a=1).cdf(1 - 1e-12) == pytest.approx(1)


@pytest.mark.parametrize("text", ["beta(1e300, a)", "exp(binomial(pi, 999))"])
def test_expensive_constants_exceed_the_call_budget(text, monkeypatch):
    monkeypatch.setattr(budget, "MAX_CALLS", 20_000)
    with pytest.raises(ml.InputError, match="too hard"):
        build_family(f"{text} * a * x")
