"""The log odds ratio of a 2×2 table whose cells have independent gamma distributions.

It is the difference of two independent logit-beta variables, one for each row, under every
sampling plan that leaves a margin free.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from marglik.hypothesis_tests.quadrature import Anchor, integrate_log_function, tabulate_density
from marglik.numerics.arrays import Array, as_array
from marglik.numerics.weights import logsumexp

_MAX_LOGIT = 600  # expit underflows at about 700
_MAX_CONVOLUTION_POINTS = 1500


@dataclass(frozen=True, slots=True)
class _LogitBeta:
    """The distribution of logit(p) for p ~ Beta(a, b)."""

    a: float
    b: float

    @property
    def anchor(self) -> Anchor:
        return math.log(self.a / self.b), math.sqrt(1 / self.a + 1 / self.b)

    def compute_log_density(self, x: Array) -> Array:
        log_kernel = self.a * special.log_expit(x) + self.b * special.log_expit(-x)
        return as_array(log_kernel - special.betaln(self.a, self.b))

    def compute_log_cdf(self, x: Array) -> Array:
        """Return the log distribution function, also where the function underflows."""
        smaller = special.expit(-np.abs(x))
        cdf, is_lower = np.empty_like(x), x < 0
        cdf[is_lower] = special.betainc(self.a, self.b, smaller[is_lower])
        cdf[~is_lower] = special.betaincc(self.b, self.a, smaller[~is_lower])
        is_upper_tail = x > _MAX_LOGIT  # where the density is exponential
        cdf[is_upper_tail] = 1 - np.exp(self.compute_log_density(x[is_upper_tail])) / self.b
        is_tail = (cdf < 1e-200) | (x < -_MAX_LOGIT)
        result = np.log(np.where(is_tail, 1.0, cdf))
        # Gauss-Laguerre quadrature, relative to the tangent of the concave log density.
        nodes, weights = np.polynomial.laguerre.laggauss(12)
        tail = x[is_tail, None]
        gradient = self.a * special.expit(-tail) - self.b * special.expit(tail)
        terms = self.compute_log_density(tail - nodes / gradient) + nodes
        result[is_tail] = special.logsumexp(terms + np.log(weights / gradient), axis=1)
        return result


def compute_log_probability_positive(shapes: Array) -> tuple[float, float]:
    """Return log P(log odds ratio > 0) for gamma `shapes` (2, 2), and a bound on its error."""
    first, second = (_LogitBeta(*row) for row in shapes.tolist())
    integral = integrate_log_function(
        lambda x: first.compute_log_density(x) + second.compute_log_cdf(x),
        [first.anchor, second.anchor],
    )
    return integral.log_value, integral.error


def compute_density(shapes: Array, values: Array) -> Array:
    """Return the density at `values`, shape (m,), by convolution over the narrower variable."""
    wide, narrow, sign = _order_rows(shapes)
    nodes, density = tabulate_density(narrow.compute_log_density, [narrow.anchor])
    step = math.ceil(len(nodes) / _MAX_CONVOLUTION_POINTS)
    weights = density[::step] * np.gradient(nodes[::step])
    terms = wide.compute_log_density(sign * values[:, None] + nodes[::step])
    return np.exp(logsumexp(terms + np.log(weights / weights.sum()), axis=1))


def tabulate_log_odds_ratio(shapes: Array) -> tuple[Array, Array]:
    """Return an ascending grid of log odds ratios, and the normalized density on it."""
    # A tail decays at the rate of the smallest shape, so the grid's spacing grows exponentially.
    log_shapes = np.log(shapes)
    center = log_shapes[0, 0] - log_shapes[0, 1] - log_shapes[1, 0] + log_shapes[1, 1]
    width = math.sqrt(float((1 / shapes).sum()))
    extent = math.asinh(10 + 20 / shapes.min() / width)
    grid = center + width * np.sinh(np.linspace(-extent, extent, 1501))
    density = compute_density(shapes, grid)
    return grid, as_array(density / np.trapezoid(density, grid))


def _order_rows(shapes: Array) -> tuple[_LogitBeta, _LogitBeta, int]:
    """Return the wider and the narrower row, and the sign of wider − narrower in the ratio."""
    first, second = (_LogitBeta(*row) for row in shapes.tolist())
    return (first, second, 1) if first.anchor[1] > second.anchor[1] else (second, first, -1)
