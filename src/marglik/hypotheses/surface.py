"""Parameterize the surface on which a constraint's equalities hold.

For k equalities h(u) = 0, k working coordinates (the pivots) are solved from the others. A density
p(u) then becomes p(u) / |det ∂h/∂u_pivots| on the remaining axes. Its integral is the limit, as
ε → 0, of the mass of the slab |h| < ε over (2ε)^k, whichever pivots are chosen.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations, islice

import numpy as np
from scipy import linalg

from marglik.errors import InputError
from marglik.hypotheses.constraints import Constraint, make_equality_margin
from marglik.model.target import Target
from marglik.numerics.arrays import Array, Indices, as_array

_TEST_POINT_COUNT = 200
_MAX_TEST_COORDINATE = 5.0  # very vague priors reach values that differ only by rounding
_MAX_PIVOT_CANDIDATES = 12
_MAX_NEWTON_ITERATIONS = 80
# The full step is tried first, and then all shorter steps in one call.
_STEP_FRACTIONS = (np.ones(1), 3.0 ** -np.arange(1, 7))
_DIFFERENCE_STEP = 1e-4
_STEP_TOLERANCE = 1e-6


@dataclass(frozen=True, slots=True, eq=False)
class Surface:
    """A map from the `free_axes` of `target` to points that satisfy the equalities."""

    target: Target
    constraint: Constraint
    pivot_axes: Indices
    involved_axes: Indices  # the axes on which the constrained parameters depend
    # The linear prediction of the pivots from [*involved free axes, 1], shape (m + 1, k).
    predictor: Array | None = None

    @property
    def free_axes(self) -> Indices:
        return np.setdiff1d(np.arange(self.target.ndim), self.pivot_axes)

    def lift_points(self, free_points: Array) -> tuple[Array, Array]:
        """Return the target's points, and -log|det ∂h/∂u_pivots| or -inf where none exists."""
        if not len(self.pivot_axes):
            return free_points, np.zeros(len(free_points))
        points = np.zeros((len(free_points), self.target.ndim))
        points[:, self.free_axes] = free_points
        starts = points.copy()
        if self.predictor is not None:
            features = self._extract_features(points)
            starts[:, self.pivot_axes] = np.einsum("nm,mk->nk", features, self.predictor)
        solutions, log_weights = self.solve_pivots(starts)
        if self.predictor is not None and (failed := np.isinf(log_weights)).any():
            solutions[failed], log_weights[failed] = self.solve_pivots(points[failed])
        return solutions, log_weights

    def to_parameters(self, points: Array) -> Array:
        """Convert lifted points, without the solver's rounding error: "mu == 0" gives 0.0."""
        parameters = self.target.to_parameters(points).copy()
        for row in self.constraint.equalities:
            columns = np.flatnonzero(row[:-1])
            *others, last = columns[np.argsort(np.abs(row[columns]), kind="stable")]
            total = (parameters[:, others] * row[others]).sum(axis=1) + row[-1]
            parameters[:, last] = 0 - total / row[last]
        return parameters

    def fit_predictor(self, solutions: Array) -> Surface:
        """Return this surface with Newton starting values regressed on `solutions`."""
        features = self._extract_features(solutions)
        return replace(self, predictor=np.linalg.lstsq(features, solutions[:, self.pivot_axes])[0])

    def _extract_features(self, points: Array) -> Array:
        axes = np.setdiff1d(self.involved_axes, self.pivot_axes)
        return np.column_stack([points[:, axes], np.ones(len(points))])

    def compute_residuals(self, points: Array) -> Array:
        return self.constraint.compute_residuals(self.target.to_parameters(points))

    @np.errstate(all="ignore")
    def compute_jacobians(self, points: Array, axes: Indices) -> Array:
        """Return ∂h/∂u on `axes` by central differences, shape (n, k, len(axes))."""
        steps = _DIFFERENCE_STEP * np.maximum(1.0, np.abs(points[:, axes]) / 100)
        shifted = np.tile(points, (2, len(axes), 1, 1))
        for index, axis in enumerate(axes):
            shifted[:, index, :, axis] += [steps[:, index], -steps[:, index]]
        residuals = self.compute_residuals(shifted.reshape(-1, self.target.ndim))
        upper, lower = residuals.reshape(2, len(axes), len(points), -1)
        return as_array((upper - lower).transpose(1, 2, 0) / (2 * steps[:, None]))

    @np.errstate(all="ignore")
    def solve_pivots(self, starts: Array) -> tuple[Array, Array]:
        """Solve the equalities from `starts`, and return the same as `lift_points`.

        This is Newton's method, damped by the natural monotonicity test (Deuflhard 2004, Newton
        Methods for Nonlinear Problems), which does not depend on the scales of the equalities.
        SciPy's multivariate solvers take one system at a time.
        """
        points, log_weights = starts.copy(), np.full(len(starts), -np.inf)
        rows, pivots = np.arange(len(points)), self.pivot_axes
        for _ in range(_MAX_NEWTON_ITERATIONS):
            if not len(rows):
                break
            jacobians = self.compute_jacobians(points[rows], pivots)
            log_determinants = np.linalg.slogdet(jacobians)[1]
            is_regular = np.isfinite(log_determinants)
            if not len(rows := rows[is_regular]):
                break
            inverses = np.linalg.inv(jacobians[is_regular])
            steps = self._compute_steps(points[rows], inverses)
            scales = 1 + np.abs(points[np.ix_(rows, pivots)])
            is_solved = (np.abs(steps) <= _STEP_TOLERANCE * scales).all(axis=1)
            points[np.ix_(rows[is_solved], pivots)] += steps[is_solved]
            log_weights[rows[is_solved]] = -log_determinants[is_regular][is_solved]
            is_active = ~is_solved & np.isfinite(steps).all(axis=1)
            rows = self._take_steps(points, rows[is_active], steps[is_active], inverses[is_active])
        return points, log_weights

    def _compute_steps(self, points: Array, inverses: Array) -> Array:
        return as_array(-np.einsum("nij,nj->ni", inverses, self.compute_residuals(points)))

    def _take_steps(self, points: Array, rows: Indices, steps: Array, inverses: Array) -> Indices:
        """Update `points[rows]` in place by backtracking, and return the rows that improved."""
        sizes = np.abs(steps).max(axis=1)
        radii = 2 + np.abs(points[np.ix_(rows, self.pivot_axes)]).max(axis=1)
        fractions, pending = np.minimum(1, radii / sizes), np.arange(len(rows))
        for factors in _STEP_FRACTIONS:
            if not len(pending):
                break
            indices = np.repeat(pending, len(factors))
            lengths = np.tile(factors, len(pending)) * fractions[indices]
            trials = points[rows[indices]]
            trials[:, self.pivot_axes] += lengths[:, None] * steps[indices]
            remaining = np.abs(self._compute_steps(trials, inverses[indices])).max(axis=1)
            is_better = remaining < sizes[indices]
            improved, first = np.unique(indices[is_better], return_index=True)
            points[rows[improved]] = trials[is_better][first]
            pending = np.setdiff1d(pending, improved)
        return np.delete(rows, pending)


def _draw_test_points(target: Target) -> Array:
    rng = np.random.default_rng(0)
    points = np.tanh(target.sample_prior(_TEST_POINT_COUNT, rng) / _MAX_TEST_COORDINATE)
    return as_array(_MAX_TEST_COORDINATE * points + rng.normal(0, 0.01, points.shape))


@np.errstate(all="ignore")
def simplify_equalities(constraint: Constraint, target: Target) -> Constraint:
    """Convert equalities of discrete parameters to margins, and drop redundant equalities."""
    if not len(rows := constraint.equalities):
        return constraint
    parameters = target.to_parameters(_draw_test_points(target))
    parameters = parameters[np.isfinite(parameters[:, constraint.columns]).all(axis=1)]
    is_continuous = (np.diff(np.sort(parameters, axis=0), axis=0) != 0).mean(axis=0) > 0.9
    is_continuous &= (parameters % 1 != 0).any(axis=0)
    is_discrete = ~rows[:, :-1][:, is_continuous].any(axis=1)
    constraint = Constraint(
        constraint.text,
        rows := rows[~is_discrete],
        constraint.margins + tuple(map(make_equality_margin, constraint.equalities[is_discrete])),
        constraint.is_strict + (False,) * int(is_discrete.sum()),
    )
    # Dependence is tested on draws, since it may come from the model, as in a simplex.
    residuals = constraint.compute_residuals(parameters)
    magnitudes = np.abs(np.nan_to_num(parameters)) @ np.abs(rows[:, :-1]).T + np.abs(rows[:, -1])
    kept: list[int] = []
    for index, residual in enumerate(residuals.T):
        basis = np.column_stack([np.ones(len(residual)), residuals[:, kept]])
        basis /= np.abs(basis).max(axis=0)
        coefficients = np.linalg.lstsq(basis, residual)[0]
        tolerance = 1e-12 * magnitudes[:, index].max()
        if np.abs(residual - basis @ coefficients).max() > tolerance:
            kept.append(index)
        elif abs(coefficients[0]) > 1000 * tolerance:
            raise InputError(
                f"The equalities in {constraint.text!r} contradict each other or the prior."
            )
    return replace(constraint, equalities=rows[kept])


@np.errstate(all="ignore")
def build_surface(target: Target, constraint: Constraint) -> Surface:
    """Choose the pivots that solve the equalities uniquely at the most prior draws."""
    points = _draw_test_points(target)
    involved_axes = _find_involved_axes(target, constraint.columns, points[:16])
    surface = Surface(target, constraint, np.empty(0, dtype=np.intp), involved_axes)
    if not len(constraint.equalities):
        return surface
    best, best_count, is_invertible = None, 0, False
    for pivot_axes in _iter_pivot_candidates(surface, points):
        candidate = replace(surface, pivot_axes=pivot_axes)
        signs = np.linalg.slogdet(candidate.compute_jacobians(points, pivot_axes))[0]
        if abs(np.nansum(signs)) < 0.99 * np.isfinite(signs).sum():
            continue  # the equalities are not monotonic in these axes
        solutions, log_weights = candidate.solve_pivots(points)
        is_solved = np.isfinite(log_weights)
        if is_solved.sum() <= best_count:
            is_invertible = True
            continue
        candidate = candidate.fit_predictor(solutions[is_solved])
        repeated, log_weights = candidate.lift_points(points[is_solved][:, candidate.free_axes])
        is_unique = np.allclose(repeated, solutions[is_solved], rtol=1e-3, atol=1e-3)
        if is_unique and np.isfinite(log_weights).all():
            best, best_count = candidate, int(is_solved.sum())
            if is_solved.all():
                break
    if best is not None:
        return best
    if is_invertible:
        raise InputError(
            f"The equalities in {constraint.text!r} have no solution in the interior of the "
            "prior's support. For a value on a boundary, such as a scale of 0, build a second "
            "model with that parameter fixed and pass both to `compare`."
        )
    raise InputError(
        f"The equalities in {constraint.text!r} have no unique solution in the model's "
        "coordinates, as when a prior transform sorts or branches. Use SciPy distributions for "
        "the prior, or an interval such as 'abs(a - b) < 0.01'."
    )


def _find_involved_axes(target: Target, columns: Indices, points: Array) -> Indices:
    baseline = target.to_parameters(points)[:, columns]
    is_involved = np.zeros(target.ndim, dtype=bool)
    for axis in range(target.ndim):
        moved = points.copy()
        moved[:, axis] = np.roll(points[:, axis], 1)
        values = target.to_parameters(moved)[:, columns]
        is_involved[axis] = not np.allclose(values, baseline, rtol=1e-13, atol=0, equal_nan=True)
    return np.flatnonzero(is_involved)


def _iter_pivot_candidates(surface: Surface, points: Array) -> Iterator[Indices]:
    """Yield sets of k axes, starting with the best-conditioned one by pivoted QR."""
    axes, count = surface.involved_axes, len(surface.constraint.equalities)
    if len(axes) < count:
        return
    jacobian = np.nan_to_num(surface.compute_jacobians(points[:1], axes)[0])
    jacobian /= np.abs(jacobian).max(axis=1, keepdims=True) + np.finfo(float).tiny
    order = axes[linalg.qr(jacobian, mode="r", pivoting=True)[1]]
    for candidate in islice(combinations(order, count), _MAX_PIVOT_CANDIDATES):
        yield np.sort(candidate)
