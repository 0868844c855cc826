"""The method of moments, with its standard errors and its efficiency."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from marglik.errors import InputError
from marglik.families.expectation import (
    compute_fisher_information,
    compute_moments,
    estimate_tail_index,
    invert_symmetric,
)
from marglik.families.likelihood import compute_log_likelihood
from marglik.families.summaries.observations import Observations
from marglik.families.summaries.statistic import compute_weighted_mean
from marglik.families.summaries.summary import Summary
from marglik.fitting.maximum_likelihood import (
    ParameterEstimate,
    fit_maximum_likelihood,
    require_informative,
)
from marglik.fitting.objective import Objective
from marglik.fitting.start_points import evaluate_candidates, generate_candidates
from marglik.numerics.arrays import Array, Mask, as_array
from marglik.numerics.newton import choose_initial_steps

MAX_MOMENT_ORDER = 8


class _MomentEquations:
    """Population moments minus sample moments, in units of the data's spread.

    Where the mean is among those used, the others are taken about it, which keeps the estimate
    the same wherever the origin lies. Otherwise they are taken about zero.
    """

    def __init__(self, f: Objective, orders: Sequence[int]) -> None:
        self.f, self.orders, self.central = f, list(orders), orders[0] == 1
        spread = np.sqrt(f.summary.variance) or abs(f.summary.mean)
        unit = spread if self.central else np.hypot(spread, f.summary.mean)
        self.units = unit ** as_array(orders)

    def compute_population_moments(self, point: Array) -> Array:
        return (
            compute_moments(self.f.family, self.f.to_parameters(point), self.orders, self.central)
            / self.units
        )

    def compute_sample_moments(self, rows: Observations | None) -> Array:
        summary = self.f.summary
        center = summary.mean if self.central else 0.0
        values = {1: summary.mean, 2: summary.variance + (summary.mean - center) ** 2}
        for order in set(self.orders) - {1, 2}:
            if rows is None:
                raise InputError(
                    f"This fit needs the moment of order {order}, and a summary holds two. Pass "
                    "the values themselves, as an array."
                )
            values[order] = compute_weighted_mean((rows.values - center) ** order, rows.weights)
        return as_array(as_array([values[order] for order in self.orders]) / self.units)

    def compute_jacobian(self, point: Array, steps: Array) -> Array:
        """The change in each moment over each step."""
        pairs = [
            self.compute_population_moments(point + s) - self.compute_population_moments(point - s)
            for s in steps.T
        ]
        return as_array(np.transpose(pairs) / 2)

    def compute_covariance(self, point: Array) -> tuple[Array, Mask]:
        """n times the covariance of the sample moments, and a mask of the infinite ones."""
        theta = self.f.to_parameters(point)
        x, weights = self.f.family.compute_quadrature_nodes(*theta)
        limit = estimate_tail_index(self.f.family, theta, abs(x[weights.argmax()]) or 1)
        is_infinite = 2 * as_array(self.orders) >= limit
        d = x - weights @ x / weights.sum() if self.central else x
        influence = np.array([d**k - weights @ d**k for k in self.orders])
        if self.central:  # the sample mean replaces the population mean
            influence[1:] -= np.outer([k * weights @ d ** (k - 1) for k in self.orders[1:]], d)
        influence *= np.sqrt(weights) / self.units[:, None]
        influence[is_infinite] = 0.0
        return as_array(influence @ influence.T), is_infinite


@np.errstate(all="ignore")
def fit_moments(
    summary: Summary,
    fixed: Mapping[str, float],
    rows: Observations | None,
    initial_estimate: Array | None = None,
) -> ParameterEstimate:
    if summary.censored:
        raise InputError("Censored data have no sample moments. Use method='mle'.")
    f = Objective(summary, fixed)
    require_informative(summary, len(f.free))
    if not f.free:
        return fit_maximum_likelihood(summary, fixed)
    start, steps, orders = _choose_start(f, initial_estimate)
    equations = _MomentEquations(f, orders)
    target = equations.compute_sample_moments(rows)
    point, jacobian = _solve_equations(equations, target, start, steps)
    theta = f.to_parameters(point)
    f.family.validate_density(*theta)
    to_theta = f.compute_jacobian_diagonal(point)[:, None] * steps @ np.linalg.inv(jacobian)
    spread, is_infinite = equations.compute_covariance(point)
    block = to_theta @ spread @ to_theta.T
    affected = np.abs(to_theta) @ is_infinite > 1e-6 * np.abs(to_theta).max(axis=1)
    block[affected] = block[:, affected] = np.inf
    covariance = np.zeros((len(theta), len(theta)))
    covariance[np.ix_(f.free, f.free)] = block / summary.n
    efficiency = np.full(len(theta), np.nan)
    with suppress(InputError, np.linalg.LinAlgError):
        mle_covariance = invert_symmetric(compute_fisher_information(f.family, theta, f.free))
        efficiency[f.free] = np.minimum(np.diag(mle_covariance) / np.diag(block), 1.0)
    value = float(compute_log_likelihood(summary, theta[None])[0])
    notes = [f"Moments used: order {', '.join(map(str, orders))}."]
    if skipped := sorted(set(range(1, orders[-1])) - set(orders)):
        notes[0] += f" Order {', '.join(map(str, skipped))} adds no information."
    if is_infinite.any():
        order = 2 * orders[int(is_infinite.argmax())]
        notes.append(f"The moment of order {order} is infinite, and so are errors that need it.")
    if value == -np.inf:
        notes.append("Some of the data lie outside the support of this fit.")
    return ParameterEstimate(theta, covariance, value, notes=tuple(notes), efficiency=efficiency)


def _choose_start(f: Objective, initial_estimate: Array | None) -> tuple[Array, Array, list[int]]:
    """A start at which the lowest informative moments exist, steps from it, and their orders."""
    subsampled = f.thin_data()
    points = generate_candidates(subsampled)
    points = points[np.argsort(-evaluate_candidates(subsampled, points))[:12]]
    with suppress(InputError):
        theta = (
            fit_maximum_likelihood(subsampled.summary, f.fixed).theta
            if initial_estimate is None
            else initial_estimate
        )
        points = np.vstack([f.from_parameters(theta), points])
    # The moments may not exist at the MLE, so also try points along each axis.
    shifts = np.concatenate([k * np.diag(f.bounded) for k in (1, -1, 3, -3)])
    for point in [*points[:1], *(points[:1] + shifts), *points[1:]]:
        steps = choose_initial_steps(subsampled, point) / 10
        affects_support = (
            f.compute_support_sensitivity(f.to_parameters(point)).any(axis=1) & ~f.bounded
        )
        steps[affects_support, affects_support] = 1e-4 * np.sqrt(f.summary.variance)
        if (orders := _find_informative_orders(f, point, steps)) is not None:
            return point, steps, orders
    raise InputError(
        f"{f.family.name} has too few finite moments to identify its parameters, so "
        "the method of moments cannot fit it. Use method='mle'."
    )


def _find_informative_orders(f: Objective, point: Array, steps: Array) -> list[int] | None:
    all_orders = range(1, MAX_MOMENT_ORDER + 1)
    for first in (1, 2):
        equations = _MomentEquations(f, all_orders[first - 1 :])
        jacobian = equations.compute_jacobian(point, steps)
        # The variance, or the second moment, gives each order its natural size.
        second = equations.compute_population_moments(point)[2 - first]
        unit = np.sqrt(second) if np.isfinite(second) else 1.0
        selected: list[int] = []
        for row, order in enumerate(equations.orders):
            if not np.isfinite(jacobian[row]).all():
                return None
            jacobian[row] /= unit**order
            if np.linalg.svd(jacobian[[*selected, row]], compute_uv=False).min() > 1e-9:
                selected.append(row)
            elif order == 1:
                break
            if len(selected) == len(point):
                return [equations.orders[row] for row in selected]
    return None


def _solve_equations(
    equations: _MomentEquations, target: Array, point: Array, steps: Array
) -> tuple[Array, Array]:
    """Newton's method, with the step halved until the moments exist and come closer."""
    current = equations.compute_population_moments(point)
    # A mean far from zero is known only to its rounding.
    tolerance = 1e-10 * np.maximum(1, 1e-5 * np.abs(target))
    for _ in range(60):
        jacobian = equations.compute_jacobian(point, steps)
        if not np.isfinite(jacobian).all():
            jacobian = 1e3 * equations.compute_jacobian(point, steps / 1e3)
        if not np.isfinite(jacobian).all() or not np.linalg.det(jacobian):
            break
        if (np.abs(current - target) < tolerance).all():
            return point, jacobian
        step = np.linalg.solve(jacobian, target - current)
        move = steps @ step
        max_fraction = min(1.0, 1.5 / np.abs(move[equations.f.bounded]).max(initial=0.0))
        for fraction in max_fraction * 0.5 ** np.arange(10):
            trial = equations.compute_population_moments(point + fraction * move)
            next_step = np.linalg.solve(jacobian, target - trial)
            if np.linalg.norm(next_step) < (1 - fraction / 4) * np.linalg.norm(step):
                point, current = point + fraction * move, trial
                break
        else:
            if np.abs(step).max() < 1e-3:  # the quadrature's own error
                return point, jacobian
            break
    kind = "the mean and central moments" if equations.central else "moments about zero"
    expected, nearest = (
        ", ".join(f"{value:.6g}" for value in values * equations.units)
        for values in (target, current)
    )
    raise InputError(
        f"The method of moments has no valid solution: no member of {equations.f.family.name} "
        f"matches the sample's {expected} ({kind}, order {', '.join(map(str, equations.orders))}); "
        f"the nearest found gives {nearest}. Use method='mle', or another family."
    )
