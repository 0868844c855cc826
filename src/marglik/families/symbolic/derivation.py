"""Formulas for a family's moments, estimators and information, each checked by quadrature."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING

import numpy as np
import sympy as sp

from marglik.errors import InputError
from marglik.families.expectation import compute_fisher_information, compute_moments
from marglik.families.symbolic.budget import try_within_budget
from marglik.families.symbolic.factorization import (
    Factorization,
    collect_terms_by_x,
    make_statistic_symbols,
)
from marglik.families.symbolic.formula import strip_assumptions
from marglik.families.symbolic.moment_rules import (
    find_mellin_transform,
    integrate_expectation,
    iter_moment_rules,
)
from marglik.families.symbolic.numeric import compile_expression
from marglik.families.symbolic.parser import Expr
from marglik.numerics.arrays import Array, as_array
from marglik.results.display import format_result

if TYPE_CHECKING:
    from marglik.families.symbolic.symbolic_family import SymbolicFamily

_N_PROBES = 12
_MOMENT_ORDERS = (1, 2, 3, 4)


@dataclass(frozen=True, slots=True, repr=False)
class Derivation:
    """SymPy expressions; None stands where no closed form was found, and `notes` say more.

    Attributes
    ----------
    moment_equations : tuple of equations
        In the sample's mean `m1` and its central moments `c2`, `c3`, `c4`; or, where the mean
        says nothing, in its moments about zero `m2`, `m3`, `m4`.
    moment_estimator, mle, score : dict
        By parameter. The score is that of one observation.
    likelihood_equations : tuple of equations
    information : Matrix
        Fisher's, in one observation.
    """

    density: Expr
    factorization: Factorization
    mean: Expr | None
    variance: Expr | None
    moment_equations: tuple[Expr, ...]
    moment_estimator: dict[str, Expr] | None
    score: dict[str, Expr]
    likelihood_equations: tuple[Expr, ...]
    mle: dict[str, Expr] | None
    information: Expr | None
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        return format_result(self, "text")

    def latex(self) -> str:
        """Format the formulas as LaTeX.

        Returns
        -------
        str
            An `align*` environment.

        Examples
        --------
        >>> import marglik as ml
        >>> ml.Family.named("bernoulli").derive().latex().endswith("{align*}")
        True
        """
        return format_result(self, "latex")

    def _repr_latex_(self) -> str:
        return self.latex()


def derive_formulas(family: SymbolicFamily) -> Derivation:
    deriver = _FormulaDeriver(family)
    formula, names = family.formula, list(family.parameters)
    mean, variance = deriver.moment(1), deriver.derive_central_moment(2)
    equations, estimator = deriver.derive_moment_estimator()
    score = [formula.log_density.diff(parameter) for parameter in formula.theta]
    likelihood_equations, mle = deriver.derive_likelihood_equations(score)
    information = deriver.derive_information(score)

    def strip_optional(expression: Expr | None) -> Expr | None:
        return None if expression is None else strip_assumptions(expression)

    def label_by_parameter(values: Sequence[Expr]) -> dict[str, Expr]:
        return dict(zip(names, map(strip_assumptions, values), strict=True))

    return Derivation(
        strip_assumptions(formula.density),
        family.factorization,
        strip_optional(mean),
        strip_optional(variance),
        tuple(map(strip_assumptions, equations)),
        None if estimator is None else label_by_parameter(estimator),
        label_by_parameter([_choose_shortest_form(term, expand_only=True) for term in score]),
        tuple(sp.Eq(strip_assumptions(side), 0, evaluate=False) for side in likelihood_equations),
        None if mle is None else label_by_parameter(mle),
        strip_optional(information),
        tuple(dict.fromkeys(deriver.notes)),
    )


def _choose_shortest_form(expression: Expr, expand_only: bool = False) -> Expr:
    """The shortest of a few equal forms."""
    forms = [expression, try_within_budget(lambda: sp.expand(expression, log=False), 200_000)]
    if not expand_only:
        if expression.has(sp.gamma):
            forms.append(
                try_within_budget(lambda: sp.gammasimp(sp.expand_func(expression)), 400_000)
            )
        forms += [
            try_within_budget(partial(sp.factor, form), 300_000)
            for form in forms[::2]
            if form is not None
        ]
    # A product reads better than a sum that is only a little shorter.
    return min((f for f in forms if f is not None), key=lambda f: sp.count_ops(f) + 2 * f.is_Add)


class _FormulaDeriver:
    def __init__(self, family: SymbolicFamily) -> None:
        self.family, self.formula = family, family.formula
        self.probes = self.formula.parameter_probes[:_N_PROBES]
        self.reference = as_array(
            [compute_moments(family, m, _MOMENT_ORDERS, central=False) for m in self.probes]
        )
        self.rules = try_within_budget(lambda: list(iter_moment_rules(self.formula))) or []
        self.notes: list[str] = []
        self.moment = cache(self._derive_raw_moment)

    def verify_formula(self, propose: Callable[[], Expr | None], reference: Array) -> Expr | None:
        """The proposed formula, if it matches `reference` wherever that is finite."""

        def verify_proposal() -> Expr | None:
            if (expression := propose()) is None:
                return None
            expression = sp.S(expression)
            candidate, is_finite = (
                self.formula.evaluate_at_parameter_probes(expression)[: len(reference)],
                np.isfinite(reference),
            )
            # Next to where a moment diverges, the quadrature is the less accurate of the two.
            close = np.isclose(candidate[is_finite], reference[is_finite], rtol=1e-5, atol=1e-7)
            return (
                expression if is_finite.any() and (~close).sum() <= is_finite.sum() // 6 else None
            )

        candidate = try_within_budget(verify_proposal)
        return None if candidate is None else self.simplify_expression(candidate)

    def simplify_expression(self, expression: Expr) -> Expr:
        """A short form whose factors are positive: p(1 − p), not −p(p − 1)."""
        factors = []
        for factor in sp.Mul.make_args(_choose_shortest_form(expression)):
            base, power = factor.as_base_exp()
            is_negative = (
                base.is_Add
                and power.is_Integer
                and (self.formula.evaluate_at_parameter_probes(base) < 0).all()
            )
            factors += [(-1) ** power, (-base) ** power] if is_negative else [factor]
        return sp.Mul(*factors)

    def _derive_raw_moment(self, order: int) -> Expr | None:
        reference, name = self.reference[:, order - 1], {1: "mean", 2: "variance"}.get(order)
        if name and np.isnan(reference).all():
            self.notes.append(f"The {name} does not exist: the tails are too heavy.")
        elif name and np.isnan(reference).any():
            self.notes.append(f"The {name} exists for only some values of the parameters.")
        for rule in () if np.isnan(reference).all() else self.rules:
            if (candidate := self.verify_formula(partial(rule, order), reference)) is not None:
                return candidate
        self.rules = self.rules[:-1]  # SymPy's integrator would also fail for higher orders
        return None

    def derive_central_moment(self, order: int) -> Expr | None:
        raw: list[Expr] = [sp.S.One, *map(self.moment, range(1, order + 1))]
        if any(value is None for value in raw):
            return None
        terms = (
            sp.binomial(order, j) * raw[j] * (-raw[1]) ** (order - j) for j in range(order + 1)
        )
        return self.simplify_expression(sp.Add(*terms))

    def derive_moment_estimator(self) -> tuple[list[Expr], list[Expr] | None]:
        theta, selected = self.formula.theta, dict[Expr, Expr]()
        central = (mean := self.moment(1)) is not None and mean.has(*theta)
        for order in _MOMENT_ORDERS:
            about_mean = central and order > 1
            moment = self.derive_central_moment(order) if about_mean else self.moment(order)
            if moment is None:
                return [], None
            if self._compute_jacobian_rank([*selected.values(), moment]) > len(selected):
                selected[self.formula.make_symbol(f"{'c' if about_mean else 'm'}{order}")] = moment
            else:
                self.notes.append(
                    f"The moment of order {order} adds no information, so it is skipped."
                )
            if len(selected) == len(theta):
                equations = [
                    sp.Eq(symbol, moment, evaluate=False) for symbol, moment in selected.items()
                ]
                return equations, self._solve_for_parameters(
                    [s - m for s, m in selected.items()], selected
                )
        return [], None

    def _compute_jacobian_rank(self, expressions: Sequence[Expr]) -> int:
        theta = self.formula.theta
        jacobians = try_within_budget(
            lambda: np.array(
                [
                    [self.formula.evaluate_at_parameter_probes(e.diff(p)) for p in theta]
                    for e in expressions
                ]
            )
        )
        if jacobians is None:
            return 0
        finite = [matrix for matrix in np.moveaxis(jacobians, 2, 0) if np.isfinite(matrix).all()]
        return int(np.median([np.linalg.matrix_rank(matrix, 1e-9) for matrix in finite] or [0]))

    def _solve_for_parameters(
        self, zeros: Sequence[Expr], expected: dict[Expr, Expr]
    ) -> list[Expr] | None:
        """Solve for the parameters; keep the root that returns them from the `expected` values."""
        theta = self.formula.theta
        if any(f.has(*theta) for z in zeros for f in z.atoms(sp.gamma, sp.polygamma)):
            return None
        roots = try_within_budget(
            lambda: sp.solve(zeros, theta, dict=True, check=False, simplify=False)
        )
        exists = (
            np.isfinite(self.reference[:, min(len(zeros), 3)])
            | np.isnan(self.reference[:, 3]).all()
        )
        for root in roots or []:
            values = [root.get(parameter) for parameter in theta]
            if any(value is None or value.has(*theta) for value in values):
                continue
            recovered = try_within_budget(partial(self._evaluate_at_expected, values, expected))
            if (
                recovered is not None
                and np.isclose(recovered, self.probes.T)[:, exists].mean() > 0.7
            ):
                return [_choose_shortest_form(value) for value in values]
        return None

    def _evaluate_at_expected(self, values: Sequence[Expr], expected: dict[Expr, Expr]) -> Array:
        inputs = [
            self.formula.evaluate_at_parameter_probes(value)[:_N_PROBES]
            for value in expected.values()
        ]
        return as_array([compile_expression(value, list(expected))(*inputs) for value in values])

    def _derive_expected_totals(
        self, zeros: Sequence[Expr], totals: Sequence[Expr]
    ) -> dict[Expr, Expr] | None:
        """The expected totals in a sample of one: those at which every score is zero."""
        roots = try_within_budget(
            lambda: sp.solve(zeros, totals, dict=True, check=False, simplify=False)
        )
        return roots[0] if roots and len(roots[0]) == len(totals) else None

    def _build_log_g(self) -> tuple[Expr, Expr, list[Expr]]:
        form, formula = self.family.exponential_family_form, self.formula
        assert form is not None
        n = formula.make_symbol("n", positive=True)
        totals = make_statistic_symbols(formula, len(form.pairs) + len(self.family.extremes))
        totals = totals[: len(form.pairs)]
        linear = sum(eta * total for (eta, _), total in zip(form.pairs, totals, strict=True))
        return n * form.constant + linear, n, totals

    def derive_likelihood_equations(
        self, score: Sequence[Expr]
    ) -> tuple[list[Expr], list[Expr] | None]:
        formula = self.formula
        regular = [p for p in formula.theta if not sp.Tuple(formula.low, formula.high).has(p)]
        if formula.support_depends_on_parameters:
            self.notes.append(
                "The support depends on a parameter, which the data's extremes estimate. The "
                "likelihood equation and the Fisher information do not apply to it."
            )
        if self.family.exponential_family_form is None:
            n, i = formula.make_symbol("n", positive=True), formula.make_symbol("i", integer=True)
            substitution = {formula.x: sp.IndexedBase(formula.x.name)[i]}
            terms = (term for term, p in zip(score, formula.theta, strict=True) if p in regular)
            return [
                sp.Sum(
                    _choose_shortest_form(term, expand_only=True).xreplace(substitution), (i, 1, n)
                )
                for term in terms
            ], None
        log_g, n, totals = self._build_log_g()
        zeros = [log_g.diff(parameter) for parameter in regular]
        if formula.support_depends_on_parameters:
            return zeros, None
        means = self._derive_expected_totals([zero.subs(n, 1) for zero in zeros], totals)
        return zeros, None if means is None else self._solve_for_parameters(
            zeros, {n: sp.S.One, **means}
        )

    def derive_information(self, score: Sequence[Expr]) -> Expr | None:
        formula, size = self.formula, len(score)
        if formula.support_depends_on_parameters:
            return None
        try:
            reference = as_array(
                [compute_fisher_information(self.family, m, range(size)) for m in self.probes[:4]]
            )
        except InputError:
            return None
        means = None
        if self.family.exponential_family_form is not None:
            log_g, n, totals = self._build_log_g()
            log_g = log_g.subs(n, 1)
            means = self._derive_expected_totals([log_g.diff(p) for p in formula.theta], totals)
        matrix = sp.zeros(size)
        for i, j in zip(*np.triu_indices(size), strict=True):
            variables = formula.theta[i], formula.theta[j]
            proposals = [partial(self._derive_expectation, -formula.log_density.diff(*variables))]
            if means is not None:
                proposals.insert(0, partial((-log_g.diff(*variables)).xreplace, means))
            candidate = (self.verify_formula(propose, reference[:, i, j]) for propose in proposals)
            if (entry := next((entry for entry in candidate if entry is not None), None)) is None:
                self.notes.append("No closed form was found for the information; it is numerical.")
                return None
            matrix[i, j] = matrix[j, i] = entry
        return sp.ImmutableMatrix(matrix)

    def _derive_expectation(self, function: Expr) -> Expr:
        x, k = self.formula.x, sp.Dummy(real=True)
        mellin, total = find_mellin_transform(self.formula), sp.S.Zero
        for term, coefficient in collect_terms_by_x(self.formula.split_logs(function), x).items():
            rest, logs = term.as_coeff_exponent(sp.log(x))
            base, power = (x, 0) if rest == 1 else sp.powsimp(rest).as_base_exp()
            if term == 1:
                value = sp.S.One
            elif base == x and mellin is not None:  # each derivative in k brings down one log x
                value = sp.expand_log(mellin(k).diff(k, logs).subs(k, power), force=True)
            elif base == x and not logs and power in _MOMENT_ORDERS:
                value = self.moment(int(power))
            else:
                return integrate_expectation(self.formula, function)
            total += coefficient * value
        return sp.expand(sp.expand_func(total) if total.has(sp.polygamma) else total, log=False)
