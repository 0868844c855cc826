"""Differences of log-gamma functions, computed without catastrophic cancellation.

Stirling's formula splits log Γ(x) into x log x − x, −½ log x and a small remainder. Each part
is differenced on its own, and the first as a sum of non-negative terms.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from scipy import special

from marglik.numerics.arrays import HALF_LOG_2PI, Array, FloatOrArray, as_array, evaluate_in_chunks

_MIN_SERIES_ARGUMENT = 15.0
_MIN_DERIVATIVE_SERIES_ARGUMENT = 100.0
# The coefficients of x⁻¹¹, ..., x⁻³ in log Γ(x) (DLMF 5.11.1), and those of its derivatives.
_STIRLING_SERIES = (-691 / 360360, 1 / 1188, -1 / 1680, 1 / 1260, -1 / 360)
_DIGAMMA_SERIES = tuple(c * (11 - 2 * i) for i, c in enumerate(_STIRLING_SERIES))
_TRIGAMMA_SERIES = tuple(c * (12 - 2 * i) for i, c in enumerate(_DIGAMMA_SERIES))
_ATANH_SERIES = tuple(1 / k for k in range(17, 1, -2))


def compute_log_ratio(new: Array, old: Array, change: Array) -> Array:
    """log(new / old), where `change` is new − old before rounding."""
    return np.where(np.abs(change) < 0.5 * old, np.log1p(change / old), np.log(new) - np.log(old))


@evaluate_in_chunks
def compute_log_pochhammer_remainder(old: Array, new: Array, change: Array) -> Array:
    """log Γ(new) − log Γ(old) − change·(log new − 1)."""
    remainder = (
        _compute_stirling_remainder(new)
        - _compute_stirling_remainder(old)
        - change / (old + 1) / (new + 1) / 12
    )
    return as_array((old - 0.5) * compute_log_ratio(new, old, change) + remainder)


def compute_log_second_difference(low: Array, step: Array) -> Array:
    """The second difference of −log x over low, low + step and low + 2·step."""
    return as_array(np.log1p(step / low * (step / (low + 2 * step))))


@evaluate_in_chunks
def compute_log_gamma_second_difference_remainder(low: Array, step: Array) -> Array:
    """The second difference of log Γ(x) − x log x over the same three points."""
    middle, high = low + step, low + 2 * step
    leading = step / (low + 1) * (step / (high + 1)) / (middle + 1) / 6
    remainder = (
        _compute_stirling_remainder(low)
        + _compute_stirling_remainder(high)
        - 2 * _compute_stirling_remainder(middle)
    )
    return as_array(0.5 * compute_log_second_difference(low, step) + leading + remainder)


def compute_deviance(x: Array, expected: Array, excess: Array) -> Array:
    """x log(x / expected) − excess, where `excess` is x − expected before rounding."""
    v = excess / (x + expected)
    series = excess * v + 2 * x * v * (v * v) * np.polyval(_ATANH_SERIES, v * v)
    return np.where(np.abs(v) < 0.1, series, x * (np.log(x) - np.log(expected)) - excess)


@evaluate_in_chunks
def compute_entropy_second_difference(
    low: Array, step: Array, base: Array, base_step: Array
) -> Array:
    """The second difference of x log(x / r), as x leaves `low` and r leaves `base` in steps."""
    ratio = (low + step) / (base + base_step)
    excess = step * (base / (base + base_step)) - low * (base_step / (base + base_step))
    upper = compute_deviance(low + 2 * step, ratio * (base + 2 * base_step), excess)
    return upper + compute_deviance(low, ratio * base, -excess)


def compute_stirling_difference(k: FloatOrArray) -> FloatOrArray:
    """k log k − k − log Γ(k), elementwise."""
    large = np.maximum(k, _MIN_SERIES_ARGUMENT)
    inverse = 1 / large
    series = 0.5 * np.log(large) - HALF_LOG_2PI - inverse * (1 / 12 + _sum_stirling_series(inverse))
    return np.where(k < _MIN_SERIES_ARGUMENT, k * np.log(k) - k - special.gammaln(k), series)


def compute_digamma_difference(k: float) -> float:
    """log k − ψ(k), the derivative of `compute_stirling_difference`."""
    if k < _MIN_DERIVATIVE_SERIES_ARGUMENT:
        return math.log(k) - float(special.psi(k))
    r = 1 / k
    return float(r * (1 / 2 + r * (1 / 12 + _sum_stirling_series(r, _DIGAMMA_SERIES))))


def compute_trigamma_difference(k: float) -> float:
    """ψ′(k) − 1/k, the negative derivative of `compute_digamma_difference`."""
    if k < _MIN_DERIVATIVE_SERIES_ARGUMENT:
        return float(special.zeta(2, k)) - 1 / k
    r = 1 / k
    return float(r * r * (1 / 2 + r * (1 / 6 + _sum_stirling_series(r, _TRIGAMMA_SERIES))))


def solve_shape(
    target: float, function: Callable[[float], float], negative_derivative: Callable[[float], float]
) -> float:
    """Solve function(k) = target for a function that decreases like 1/k (Minka 2002).

    Newton's method in 1/k needs about 4 evaluations and no bracket. `scipy.optimize.brentq` is
    not used: importing scipy.optimize takes far longer than the whole closed-form fit.
    """
    k = 0.5 / target
    for _ in range(50):
        change = (function(k) - target) / (k * negative_derivative(k))
        k /= 1 - change
        if abs(change) < 1e-12:
            break
    return k


def _sum_stirling_series(
    inverse: FloatOrArray, coefficients: Sequence[float] = _STIRLING_SERIES
) -> FloatOrArray:
    """Σ cⱼ inverse^(2j), j ≥ 1, by Horner's rule, which keeps Python floats off NumPy."""
    square = inverse * inverse
    total: FloatOrArray = 0.0
    for coefficient in coefficients:
        total = (total + coefficient) * square
    return total


def _compute_stirling_remainder(x: Array) -> Array:
    """log Γ(x) minus Stirling's formula and minus 1/(12(x + 1)), which callers difference."""
    x = as_array(x)
    inverse = 1 / x
    result = np.array(inverse * (1 / (12 * (x + 1)) + _sum_stirling_series(inverse)))
    small = x < _MIN_SERIES_ARGUMENT
    y = x[small]
    result[small] = (
        special.gammaln(y) - (y - 0.5) * np.log(y) + y - HALF_LOG_2PI - 1 / (12 * (y + 1))
    )
    return result
