"""Profile-likelihood intervals, for parameters and for quantiles."""

import math
from collections.abc import Callable

import numpy as np
from scipy import special

from marglik.errors import InputError
from marglik.fitting.maximum_likelihood import ParameterEstimate
from marglik.fitting.modified_root import MIN_ROOT, RootCorrection
from marglik.fitting.objective import Objective
from marglik.fitting.optimization import maximize_objective
from marglik.numerics.arrays import Array, as_array
from marglik.numerics.newton import DIFFERENCE_STEP

# In a bounded parameter's unconstrained coordinate. Beyond it, the interval is unbounded.
_MAX_PROFILE_DISTANCE = 25.0


def compute_critical_value(level: float) -> float:
    if not 0 < level < 1:
        raise InputError(f"level is {level}; expected a number between 0 and 1, such as 0.95.")
    return float(special.ndtri(0.5 + level / 2))


def compute_unconstrained_covariance(f: Objective, estimate: ParameterEstimate) -> Array:
    jacobian = f.compute_jacobian_diagonal(f.from_parameters(estimate.theta))
    return as_array(estimate.covariance[np.ix_(f.free, f.free)] / np.outer(jacobian, jacobian))


@np.errstate(all="ignore")
def compute_profile_interval(
    f: Objective, estimate: ParameterEstimate, name: str, level: float, *, modified: bool = False
) -> tuple[float, float]:
    """The values of one parameter that a likelihood-ratio test does not reject.

    With `modified` the test uses r* in place of the likelihood root r.
    """
    if 0 in estimate.boundary_parameters.values():
        raise InputError(
            "Two parameters set one end of the support together, so there is no profile "
            "interval. Use method='bootstrap', or a family whose ends are parameters."
        )
    names = list(f.family.parameters)
    index = names.index(name)
    f = f.fix_parameters(
        {names[i]: estimate.theta[i] for i in estimate.boundary_parameters if i != index}
    )
    axis, center, n = f.names.index(name), f.from_parameters(estimate.theta), f.size
    covariance = compute_unconstrained_covariance(f, estimate)
    others = np.arange(len(center)) != axis
    limit = compute_critical_value(level)
    if index in estimate.boundary_parameters:
        # On a boundary, twice the log ratio is χ² with two degrees of freedom, not one.
        limit = math.sqrt(-2 * math.log1p(-level))
        unit = (1.0 if f.bounded[axis] else f.summary.maximum - f.summary.minimum or 1.0) / n
        tangent = np.zeros(len(center))
    else:
        unit, tangent = math.sqrt(covariance[axis, axis]), covariance[axis] / covariance[axis, axis]
    conditional_covariance = (covariance - np.outer(tangent, covariance[axis]))[
        np.ix_(others, others)
    ]
    steps = _compute_difference_steps(conditional_covariance * n)
    tangent[axis] = 1.0
    paths = {sign: {0.0: center} for sign in (-1, 1)}

    def maximize_profile(sign: int, distance: float, retry_budget: int = 12) -> float:
        # Start on the line through the nearest point of the profile so far.
        path = paths[sign]
        nearest = min(path, key=lambda d: abs(d - distance))
        direction = (path[nearest] - center) / nearest if nearest else sign * tangent
        starts = np.array([center + distance * direction, path[nearest]])
        starts[:, axis] = center[axis] + sign * distance
        values = f(starts)
        if values.max() == -np.inf and others.any() and retry_budget > 3:
            # Both starts are infeasible: extend the profile halfway first.
            maximize_profile(sign, (nearest + distance) / 2, retry_budget // 2)
            return maximize_profile(sign, distance, retry_budget - 3)
        inner = f.fix_parameters({name: f.to_parameters(starts[0])[index]})
        optimum = maximize_objective(inner, starts[values.argmax(), others], steps)
        if optimum.status != "flat" and np.isfinite(optimum.value):
            path[distance] = starts[0].copy()
            path[distance][others] = optimum.point
        return optimum.value

    correction = RootCorrection(f, center, covariance) if modified else None
    central_shift = 0.0  # r* at the estimate, taking r to increase with the parameter

    def compute_root(sign: int, distance: float) -> tuple[float, float]:
        """|r|, and the correction to it."""
        root = _compute_root_deviance(estimate, n * maximize_profile(sign, distance))
        shift = math.nan
        if correction and root > MIN_ROOT / 2 and distance in paths[sign]:
            shift = correction.evaluate(paths[sign][distance], root, lambda p: p[:, axis])
        return root, sign * central_shift if math.isnan(shift) else shift

    max_distance = (
        (6.0 if f.bounds.is_interval[axis] else _MAX_PROFILE_DISTANCE)
        if f.bounded[axis]
        else 1e9 * unit
    )
    if correction:
        nearby = min(MIN_ROOT * unit, max_distance / 8)
        central_shift = (compute_root(1, nearby)[1] - compute_root(-1, nearby)[1]) / 2

    def find_endpoint(side: int) -> float:
        if estimate.boundary_parameters.get(index, side) != side:
            return float(estimate.theta[index])
        # At a low level both ends of a corrected interval can lie on one side of the estimate.
        target = side * limit - central_shift
        sign = 1 if target > 0 else -1

        def compute_increase(distance: float) -> float:
            return sum(compute_root(sign, distance)) - sign * central_shift

        point = center.copy()
        point[axis] += sign * _find_crossing(
            compute_increase, abs(target), abs(target) * unit, max_distance
        )
        return float(f.to_parameters(point)[index])

    low, high = sorted([find_endpoint(-1), find_endpoint(1)])
    return low, high


def _compute_root_deviance(estimate: ParameterEstimate, log_likelihood: float) -> float:
    """Nearly linear in the distance from the estimate, and finite outside the support."""
    return math.sqrt(min(max(2 * (estimate.log_likelihood - log_likelihood), 0), 1e6))


def _compute_difference_steps(covariance: Array) -> Array | None:
    try:
        return as_array(DIFFERENCE_STEP * np.linalg.cholesky(covariance))
    except np.linalg.LinAlgError:
        return None


def _find_crossing(
    function: Callable[[float], float], limit: float, guess: float, max_distance: float
) -> float:
    """Where a nearly linear function, zero at zero, reaches `limit`; inf if it never does.

    The secant method needs no bracket, unlike `brentq`, and each evaluation is an optimization.
    """
    low, high, previous, distance = 0.0, math.inf, (0.0, 0.0), min(guess, max_distance / 8)
    for iteration in range(80):
        value = function(distance)
        if abs(value - limit) < 1e-6:
            break
        low, high = (distance, high) if value < limit else (low, distance)
        if low >= max_distance:
            return math.inf
        if high - low < 1e-9 * low:
            break
        slope = (value - previous[1]) / (distance - previous[0])
        previous = distance, value
        secant = distance + (limit - value) / slope if slope > 0 else math.inf
        if high == math.inf:
            distance = min(secant, 3 * distance, max_distance)
        else:
            distance = secant if low < secant < high and iteration < 25 else (low + high) / 2
    return distance


@np.errstate(all="ignore")
def compute_profile_range(
    f: Objective,
    estimate: ParameterEstimate,
    function: Callable[[Array], float],
    level: float,
    *,
    modified: bool = False,
) -> tuple[float, float]:
    """The minimum and maximum of a function of the parameters, over the profile region."""
    from scipy import optimize

    center, n, limit = f.from_parameters(estimate.theta), f.size, compute_critical_value(level)
    covariance = compute_unconstrained_covariance(f, estimate)
    axes = np.linalg.cholesky(covariance)
    max_extent = np.abs(axes[f.bounded]).sum(axis=1).max(initial=0.0)

    def evaluate_function(offset: Array) -> float:
        return function(f.to_parameters(center + axes @ offset))

    def find_boundary(direction: Array, root: float) -> Array:
        unit = direction / np.linalg.norm(direction)

        def evaluate_root(distance: float) -> float:
            return _compute_root_deviance(
                estimate, n * f.evaluate_point(center + axes @ (distance * unit))
            )

        max_distance = _MAX_PROFILE_DISTANCE / max_extent if max_extent else 1e6
        return as_array(
            unit * min(_find_crossing(evaluate_root, root, root, max_distance), max_distance)
        )

    gradient = (
        np.array(
            [
                evaluate_function(step) - evaluate_function(-step)
                for step in 1e-3 * np.eye(len(center))
            ]
        )
        / 2e-3
    )
    size, central_value = float(np.linalg.norm(gradient)), evaluate_function(0 * gradient)
    if not size > 0:
        return central_value, central_value
    # The extreme lies on the region's boundary, near the direction of the gradient.
    tangents = np.linalg.svd(gradient[None])[2][1:].T
    correction = RootCorrection(f, center, covariance) if modified else None

    def evaluate_interest(points: Array) -> Array:
        return np.array([function(theta) for theta in f.to_parameters(points)])

    def find_endpoint(sign: int) -> float:
        def compute_loss(tangent_offset: Array, root: float) -> float:
            return sign * (
                central_value
                - evaluate_function(
                    find_boundary(sign * gradient / size + tangents @ tangent_offset, root)
                )
            )

        tangent_offset, root = (
            np.zeros(tangents.shape[1]),
            max(limit, MIN_ROOT) if correction else limit,
        )
        for _ in range(8):  # fixed-point iteration on |r| = limit − correction
            if len(tangent_offset):
                tangent_offset = optimize.minimize(
                    lambda tangent_offset, root: compute_loss(tangent_offset, root) / size,
                    tangent_offset,
                    args=(root,),
                    method="BFGS",
                    options={"eps": 1e-3, "gtol": 2e-3},
                ).x
            if correction is None:
                break
            offset = find_boundary(sign * gradient / size + tangents @ tangent_offset, root)
            shift = correction.evaluate(center + axes @ offset, root, evaluate_interest)
            if math.isnan(shift):
                break
            previous, root = root, max(limit - shift, MIN_ROOT)
            if abs(root - previous) < 0.01:
                break
        return central_value - sign * compute_loss(tangent_offset, root)

    return find_endpoint(-1), find_endpoint(1)
