"""Derivatives of a batched function, by finite differences along the columns of `steps`."""

from collections.abc import Callable

import numpy as np

from marglik.numerics.arrays import Array, as_array

BatchedFunction = Callable[[Array], Array]  # (n, d) -> (n,)


@np.errstate(invalid="ignore", divide="ignore")
def find_step_scales(
    f: BatchedFunction,
    point: Array,
    value: float,
    steps: Array,
    target_decrease: float,
    max_iterations: Array | float = 1e12,
) -> Array:
    """Return a factor for each column of `steps` at which `f` decreases by about `target_decrease`.

    `value` is f(point). Smoothness is not assumed: a side where `f` is -inf is ignored. No factor
    exceeds `max_iterations`.
    """
    max_iterations = np.broadcast_to(max_iterations, steps.shape[1])
    factors = np.minimum(1.0, max_iterations)
    too_short, too_long = np.zeros_like(factors), np.full_like(factors, np.inf)
    pending = np.arange(len(factors))
    for _ in range(12):
        offsets = (steps[:, pending] * factors[pending]).T
        decreases = value - f(np.concatenate([point + offsets, point - offsets])).reshape(2, -1)
        decrease = np.where(
            np.isfinite(decreases).all(axis=0), decreases.mean(axis=0), decreases.min(axis=0)
        )
        ratio = np.sqrt(target_decrease / np.abs(decrease))
        converged = np.abs(np.log(ratio)) < 0.4
        too_short[pending] = np.where(ratio > 1, factors[pending], too_short[pending])
        too_long[pending] = np.where(ratio > 1, too_long[pending], factors[pending])
        low, high = too_short[pending], too_long[pending]
        guess = factors[pending] * np.clip(ratio, np.where(np.isfinite(decrease), 0.01, 0.2), 30)
        # Once the factor is bracketed, bisection also handles discontinuities and flat regions.
        guess = np.where(converged | (low == 0) | np.isinf(high), guess, np.sqrt(low * high))
        factors[pending] = np.minimum(guess, max_iterations[pending])
        pending = pending[~converged & (low < max_iterations[pending]) & (high > 1.5 * low)]
        if not pending.size:
            break
    return as_array(factors)


@np.errstate(invalid="ignore")
def estimate_gradient_and_hessian(
    f: BatchedFunction, point: Array, value: float, steps: Array, *, central: bool = True
) -> tuple[Array, Array]:
    """The gradient and Hessian of t -> f(point + steps @ t) at zero, by unit differences.

    It costs d² + d evaluations, or half that without `central`, whose error is first order.
    """
    d, offsets = steps.shape[1], steps.T
    up, down = f(np.concatenate([point + offsets, point - offsets])).reshape(2, d) - value
    rows, columns = np.triu_indices(d, 1)
    mixed = np.zeros(len(rows))
    sides = [(1, up), (-1, down)] if central else [(1, up)]
    for start in range(0, len(rows), 4096):
        batch = slice(start, start + 4096)
        i, j = rows[batch], columns[batch]
        for sign, single in sides:
            corners = f(point + sign * (offsets[i] + offsets[j])) - value
            mixed[batch] += (corners - single[i] - single[j]) / len(sides)
    hessian = np.diag(up + down)
    hessian[rows, columns] = hessian[columns, rows] = mixed
    return (up - down) / 2, hessian
