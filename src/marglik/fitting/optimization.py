"""Maximize a likelihood by Newton's method, with Nelder-Mead where it is not smooth."""

import numpy as np

from marglik.errors import InputError
from marglik.fitting.objective import Objective
from marglik.numerics.arrays import Array
from marglik.numerics.newton import OptimizationResult, choose_initial_steps, maximize_newton


class UnboundedLikelihoodError(InputError):
    """The optimizer diverged toward infinite likelihood. A local maximum may still exist."""


@np.errstate(all="ignore")
def maximize_nelder_mead(f: Objective, start: OptimizationResult) -> OptimizationResult:
    """Continue without derivatives, across kinks and up to the support boundary."""
    from scipy import optimize

    origin, value, d = start.point, start.value, len(start.point)
    units = np.where(f.bounded, 0.1, 30 * np.diag(choose_initial_steps(f, origin)))
    # Steps shrink to zero at a support boundary, so scale its parameters by the data's range.
    affects_support = (
        f.compute_support_sensitivity(f.to_parameters(origin)).any(axis=1) & ~f.bounded
    )
    units = np.where(
        affects_support, np.maximum(units, (f.summary.maximum - f.summary.minimum) / 100), units
    )

    def compute_loss(offset: Array) -> float:
        return min(-f.evaluate_point(origin + units * offset), 1e300)

    for restart in range(4):
        simplex = np.vstack([np.zeros(d), np.eye(d) * (-1) ** restart])
        options = {"initial_simplex": simplex, "xatol": 1e-9, "fatol": 1e-13, "maxfev": 250 * d}
        result = optimize.minimize(compute_loss, np.zeros(d), method="Nelder-Mead", options=options)
        origin, improvement, value = origin + units * result.x, -result.fun - value, -result.fun
        if improvement < 1e-11:
            break
    return OptimizationResult(origin, value, "stalled", start.steps)


def maximize_objective(
    f: Objective, point: Array, steps: Array | None = None
) -> OptimizationResult:
    optimum = maximize_newton(f, point, steps)
    if optimum.status != "stalled" or not np.isfinite(optimum.value):
        return optimum
    optimum = maximize_nelder_mead(f, optimum)
    refined = maximize_newton(f, optimum.point)
    return refined if refined.value >= optimum.value - 1e-12 else optimum
