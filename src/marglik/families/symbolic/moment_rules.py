"""Moments in closed form, for the density kernels that have them.

SymPy's integrator is slow on these and often fails. Each rule here only proposes a formula:
the caller keeps it if it agrees with quadrature.
"""

from collections.abc import Callable, Iterator, Sequence

import sympy as sp

from marglik.families.symbolic.factorization import collect_terms_by_x
from marglik.families.symbolic.formula import DensityFormula
from marglik.families.symbolic.parser import Expr

MomentRule = Callable[[Expr], Expr]  # from k to E[x^k]


def iter_moment_rules(formula: DensityFormula) -> Iterator[MomentRule]:
    """Ways to get E[x^k] for integer k, the cheapest first."""
    yield from _iter_score_rules(formula)
    if (mellin := find_mellin_transform(formula)) is not None:
        yield mellin
    yield from _iter_real_line_rules(formula)
    yield lambda k: integrate_expectation(formula, formula.x**k)


def integrate_expectation(formula: DensityFormula, function: Expr) -> Expr:
    """E[function], by SymPy's integrator."""
    limits = (formula.x, formula.low, formula.high)
    if formula.discrete:
        index = sp.Dummy(integer=True, nonnegative=True)
        term = (function * formula.density).xreplace({formula.x: index})
        value = sp.summation(term, (index, *limits[1:]))
    else:
        value = sp.integrate(function * formula.density, limits, conds="none")
    return value.replace(sp.Piecewise, lambda first, *_: first[0])


def _iter_score_rules(formula: DensityFormula) -> Iterator[MomentRule]:
    """Where a score is A·x + B, its zero mean gives E[x], and derivatives give the rest."""
    for parameter in () if formula.support_depends_on_parameters else formula.theta:
        terms = collect_terms_by_x(formula.log_density.diff(parameter), formula.x)
        if formula.x in terms and set(terms) <= {formula.x, sp.S.One}:
            slope = sp.factor(terms[formula.x])
            mean = sp.factor(-terms.get(sp.S.One, 0) / slope)

            def moment(
                k: Expr, variable: Expr = parameter, a: Expr = slope, mean: Expr = mean
            ) -> Expr:
                value = mean
                for _ in range(k - 1):
                    value = sp.factor(mean * value + value.diff(variable) / a)
                return value

            yield moment


def _collect_kernel_terms(formula: DensityFormula) -> dict[Expr, Expr]:
    terms = collect_terms_by_x(formula.log_density, formula.x)
    terms.pop(sp.S.One, None)
    return terms


def _get_exponent(term: Expr, x: Expr) -> Expr | None:
    base, exponent = sp.powsimp(term).as_base_exp()
    return exponent if base == x and not exponent.has(x) else None


def find_mellin_transform(formula: DensityFormula) -> MomentRule | None:
    """E[x^k] for any real k, for a power of x times a gamma, beta or lognormal kernel."""
    x, terms = formula.x, _collect_kernel_terms(formula)
    a = terms.pop(sp.log(x), 0) + sp.S.One
    if formula.discrete or len(terms) > 1:
        return None
    integrate_power: MomentRule
    if not terms:

        def integrate_power(s: Expr) -> Expr:
            ends = (formula.low, formula.high)
            low, high = (0 if end == 0 or end.is_infinite else end**s for end in ends)
            return (high - low) / s

        return lambda k: integrate_power(a + k) / integrate_power(a)
    ((term, b),) = terms.items()
    if term == sp.log(x) ** 2:
        return lambda k: sp.exp(-(2 * a * k + k**2) / (4 * b))
    if (p := _get_exponent(term, x)) is not None:
        return lambda k: sp.gamma((a + k) / p) / sp.gamma(a / p) * (-b) ** (-k / p)
    if term.func is not sp.log:
        return None
    constant, varying = sp.expand(term.args[0]).as_independent(x, as_Add=True)
    c, varying = varying.as_independent(x, as_Add=False)
    if constant == 0 or (p := _get_exponent(varying, x)) is None:
        return None

    def beta(k: Expr) -> Expr:
        s = (a + k) / p
        if formula.high.is_infinite:
            return sp.gamma(s) * sp.gamma(-b - s) * (c / constant) ** (-k / p)
        return sp.gamma(s) / sp.gamma(s + b + 1) * (-c / constant) ** (-k / p)

    return lambda k: beta(k) / beta(0)


def _iter_real_line_rules(formula: DensityFormula) -> Iterator[MomentRule]:
    """The normal, Gumbel, Student and Laplace kernels, by their centre and central moments."""
    x, terms = formula.x, _collect_kernel_terms(formula)
    a = terms.pop(x, sp.S.Zero)
    if len(terms) != 1:
        return
    ((term, b),) = terms.items()
    if term == x**2:
        yield _make_cumulant_rule([-a / (2 * b), -1 / (2 * b), 0, 0])
    elif term.func is sp.exp and not (c := term.exp.diff(x)).has(x):
        cumulants = [sp.polygamma(j, a / c) / c ** (j + 1) for j in range(4)]
        cumulants[0] -= sp.expand_log(sp.log(-b), force=True) / c
        yield _make_cumulant_rule(cumulants)
    elif term.func is sp.Abs and not (c := term.args[0].diff(x)).has(x):
        variance = 2 / (b * c) ** 2
        yield _make_cumulant_rule([-term.args[0].subs(x, 0) / c, variance, 0, 3 * variance**2])
    elif term.func is sp.log and term.args[0].is_polynomial(x) and sp.degree(term.args[0], x) == 2:
        square, linear, constant = sp.Poly(term.args[0], x).all_coeffs()
        center, df = sp.factor(-linear / (2 * square)), -2 * b - 1
        variance = sp.factor((constant / square - center**2) / (df - 2))
        yield _make_cumulant_rule([center, variance, 0, 6 * variance**2 / (df - 4)])


def _make_cumulant_rule(cumulants: Sequence[Expr]) -> MomentRule:
    def moment(k: Expr) -> Expr:
        terms = (sp.binomial(k - 1, j) * cumulants[j] * moment(k - 1 - j) for j in range(k))
        return sp.Add(*terms) if k else sp.S.One

    return moment
