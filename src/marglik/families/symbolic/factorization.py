"""Split a log density into c(θ) + Σ η(θ)·t(x) + log h(x), with the minimum number of terms."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import sympy as sp

from marglik.families.symbolic.budget import try_within_budget
from marglik.families.symbolic.formula import DensityFormula, strip_assumptions
from marglik.families.symbolic.parser import Expr
from marglik.numerics.arrays import Array
from marglik.results.display import format_result


@dataclass(frozen=True, slots=True)
class ExponentialFamilyForm:
    constant: Expr  # c(θ)
    pairs: tuple[tuple[Expr, Expr], ...]  # (η, t)
    log_h: Expr


@dataclass(frozen=True, slots=True, repr=False)
class Factorization:
    """The likelihood of a sample as g(T, θ) times the product of h(x) over its values.

    Attributes
    ----------
    statistics : tuple of SymPy expressions
        Each is summed over the sample, except `min(x)` and `max(x)`. Empty if not `reduced`.
    symbols : tuple of SymPy symbols
        What `g` calls them.
    """

    statistics: tuple[Expr, ...]
    symbols: tuple[Expr, ...]
    g: Expr | None
    h: Expr | None

    @property
    def reduced(self) -> bool:
        return self.g is not None

    def __repr__(self) -> str:
        return format_result(self, "text")


def collect_terms_by_x(expression: Expr, x: Expr) -> dict[Expr, Expr]:
    """Write a sum as {t: a}, meaning Σ a·t, where only the t contain x."""
    placeholders = {f: sp.Dummy(real=True) for f in expression.atoms(sp.log, sp.loggamma, sp.Abs)}
    restore = {dummy: f for f, dummy in placeholders.items()}
    terms: dict[Expr, Expr] = defaultdict(lambda: sp.S.Zero)
    for term in sp.Add.make_args(expression.xreplace(placeholders)):
        restored = term.xreplace(restore)
        # Expanding a part that is free of x would only lengthen it.
        for part in sp.Add.make_args(sp.expand(term, log=False)) if restored.has(x) else [term]:
            a, t = sp.factor_terms(part).xreplace(restore).as_independent(x, as_Add=False)
            terms[t] += a
    return {t: a for t, a in terms.items() if a != 0}


def find_exponential_family_form(formula: DensityFormula) -> ExponentialFamilyForm | None:
    """None where a term does not separate in x and θ, as in Cauchy's or Weibull's density."""
    terms = collect_terms_by_x(formula.log_density, formula.x)
    constant, log_h = terms.pop(sp.S.One, sp.S.Zero), sp.S.Zero
    if any(t.has(*formula.theta) for t in terms):
        return None
    if formula.discrete:  # a number such as 10! belongs with the other factorials
        log_h, constant = constant.as_independent(*formula.theta, as_Add=True)
    pairs = []
    for t in sorted(terms, key=lambda t: (sp.count_ops(t), sp.default_sort_key(t))):
        fixed, eta = terms[t].as_independent(*formula.theta, as_Add=True)
        log_h += fixed * t
        if eta != 0:
            pairs.append((eta, t))
    # Dependent statistics merge their coefficients, and dependent coefficients their statistics.
    flipped, remainder = _merge_dependent_terms(
        [(t, eta) for eta, t in pairs], [formula.evaluate_at_probes(t) for _, t in pairs]
    )
    constant += remainder
    pairs = [(eta, t) for t, eta in flipped]
    pairs, remainder = _merge_dependent_terms(
        pairs, [formula.evaluate_at_parameter_probes(eta) for eta, _ in pairs]
    )
    result = ExponentialFamilyForm(constant, tuple(pairs), log_h + remainder)
    rebuilt = result.constant + result.log_h + sum(eta * t for eta, t in pairs)
    actual, expected = (
        formula.evaluate_at_probes(rebuilt),
        formula.evaluate_at_probes(formula.log_density),
    )
    finite = np.isfinite(expected)
    return result if np.allclose(actual[finite], expected[finite], rtol=1e-8, atol=1e-8) else None


def find_linear_combination(target: Array, basis: Sequence[Array]) -> list[Expr] | None:
    """Rational c with target = c[0] + Σ c[j] basis[j − 1] at every probe, if there are such."""
    columns = np.column_stack([np.ones(target.size), *(b.ravel() for b in basis), target.ravel()])
    columns = columns[np.isfinite(columns).all(axis=1)]
    # Normalize the rows, so that a few large values cannot dominate the residual.
    columns /= np.abs(columns).max(axis=1, keepdims=True)
    solution = np.linalg.lstsq(columns[:, :-1], columns[:, -1])[0]
    size = np.abs(columns[:, -1]).max(initial=0.0)
    if not np.abs(columns[:, :-1] @ solution - columns[:, -1]).max(initial=0.0) <= 1e-11 * size:
        return None
    return [_rationalize_number(value) for value in solution]


def _rationalize_number(value: float) -> Expr:
    fraction = Fraction(value).limit_denominator(1000)
    return (
        sp.Rational(fraction)
        if abs(fraction - value) < 1e-9 * (1 + abs(value))
        else sp.Float(value)
    )


def _merge_dependent_terms(
    pairs: Sequence[tuple[Expr, Expr]], values: Sequence[Array]
) -> tuple[list[tuple[Expr, Expr]], Expr]:
    """Rewrite Σ a·b with independent a, whose `values` are given, plus a remaining sum of b."""
    independent: list[tuple[Expr, Expr]] = []
    basis: list[Array] = []
    remainder = sp.S.Zero
    for (a, b), value in zip(pairs, values, strict=True):
        if (weights := find_linear_combination(value, basis)) is None:
            independent.append((a, b))
            basis.append(value)
        else:
            remainder += weights[0] * b
            independent = [
                (p, q + c * b) for (p, q), c in zip(independent, weights[1:], strict=True)
            ]
    return [(a, b) for a, b in independent if b != 0], remainder


def make_statistic_symbols(formula: DensityFormula, count: int) -> list[Expr]:
    names = ["T"] if count == 1 else [f"T{j + 1}" for j in range(count)]
    return [formula.make_symbol(name, real=True) for name in names]


def factorize_likelihood(
    formula: DensityFormula, form: ExponentialFamilyForm | None
) -> Factorization:
    if form is None:
        return Factorization((), (), None, None)
    ends = {"min": formula.low, "max": formula.high}
    ends = {name: end for name, end in ends.items() if end.free_symbols}
    statistics = [t for _, t in form.pairs] + [sp.Function(name)(formula.x) for name in ends]
    symbols = make_statistic_symbols(formula, len(statistics))
    n = formula.make_symbol("n", positive=True)
    exponent = sum(_factor_terms(eta) * s for (eta, _), s in zip(form.pairs, symbols, strict=False))
    g = strip_assumptions(sp.Pow(_exponentiate_sum(form.constant), n) * sp.exp(exponent))
    for (name, end), symbol in zip(ends.items(), symbols[len(form.pairs) :], strict=True):
        condition = (
            strip_assumptions(symbol) >= strip_assumptions(end)
            if name == "min"
            else strip_assumptions(symbol) <= strip_assumptions(end)
        )
        g *= sp.Piecewise((1, condition), (0, True))
    h = strip_assumptions(_exponentiate_sum(form.log_h))
    return Factorization(
        tuple(map(strip_assumptions, statistics)), tuple(map(strip_assumptions, symbols)), g, h
    )


def _factor_terms(expression: Expr) -> Expr:
    return try_within_budget(lambda: sp.factor_terms(expression)) or expression


def _exponentiate_sum(total: Expr) -> Expr:
    """exp(total), with each logarithm undone."""
    factors = []
    for log in sorted(total.atoms(sp.log, sp.loggamma), key=sp.default_sort_key):
        power = total.coeff(log)
        if power != 0:
            total = sp.Add(*(term for term in sp.Add.make_args(total) if term.coeff(log) == 0))
            factors.append((log.args[0] if log.func is sp.log else sp.gamma(log.args[0])) ** power)
    return sp.Mul(*factors) * sp.exp(total)
