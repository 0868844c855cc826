"""Adaptive quadrature of a log integrand over one real parameter.

Panels are bisected until the 17-point Clenshaw-Curtis rule (Clenshaw and Curtis, 1960) agrees with
its nested 9-point rule. Both include a panel's endpoints, so a narrow mode or a steep decay at a
boundary is always bracketed. `scipy.integrate.quad` is neither vectorized nor in log space.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.polynomial.legendre import legvander

from marglik.numerics.arrays import Array, as_array

type LogFunction = Callable[[Array], Array]  # elementwise, from shape (n,) to shape (n,)
type Interval = tuple[float, float]
type Anchor = tuple[float, float]  # the approximate location and width of a mode

REAL_LINE: Interval = (-math.inf, math.inf)
_TOLERANCE = 1e-9
_MAX_PANELS = 1500  # reached only where rounding error in the integrand exceeds the tolerance
_MAX_BISECTIONS = 100
_NEGLIGIBLE_LOG_RATIO = 800  # its exponential underflows
_TABLE_POINTS_PER_PANEL = 200
_MIN_INTERPOLATED_DENSITY = 1e-6  # relative to the maximum
# A Cauchy density has under 1e-16 of its mass beyond the last offset.
_OFFSETS = np.concatenate([-(8.0 ** np.arange(19)), [0], 8.0 ** np.arange(19)])
_NODES = (1 - np.cos(np.linspace(0, np.pi, 17))) / 2


def _compute_weights(nodes: Array) -> Array:
    """Return the weights that integrate polynomials of degree len(nodes) − 1 over [0, 1]."""
    basis = legvander(2 * nodes - 1, len(nodes) - 1)
    return as_array(np.linalg.inv(basis)[0])


_WEIGHTS, _COARSE_WEIGHTS = _compute_weights(_NODES), _compute_weights(_NODES[::2])


@dataclass(frozen=True, slots=True, eq=False)
class Integral:
    """A log integral, a bound on its error, and the panels that hold its mass."""

    log_value: float
    error: float
    panels: Array  # shape (m, 2)
    log_node_values: Array  # shape (m, 17): the log integrand at each panel's nodes


def integrate_log_function(
    function: LogFunction, anchors: Sequence[Anchor], region: Sequence[Interval] = (REAL_LINE,)
) -> Integral:
    """Integrate exp(function) over the disjoint, non-empty intervals of `region`."""
    edges = [_trim_tails(function, _make_edges(anchors, interval)) for interval in region]
    panels = np.concatenate([np.column_stack([points[:-1], points[1:]]) for points in edges])
    values = _evaluate_panels(function, panels)
    for bisection_count in range(_MAX_BISECTIONS + 1):
        maximum, widths = float(values.max()), panels[:, 1] - panels[:, 0]
        scaled = np.exp(values - maximum)
        masses = widths * (scaled @ _WEIGHTS)
        total = float(masses.sum())
        errors = np.abs(masses - widths * (scaled[:, ::2] @ _COARSE_WEIGHTS)) / total
        midpoints = panels.mean(axis=1)
        split = (errors > _TOLERANCE) & (panels[:, 0] < midpoints) & (midpoints < panels[:, 1])
        if not split.any() or len(panels) > _MAX_PANELS or bisection_count == _MAX_BISECTIONS:
            break
        halves = np.tile(panels[split], (2, 1))
        halves[: split.sum(), 1] = halves[split.sum() :, 0] = midpoints[split]
        panels = np.concatenate([panels[~split], halves])
        values = np.concatenate([values[~split], _evaluate_panels(function, halves)])
    error = float(errors.sum()) + 1e-12 + 1e-14 * abs(maximum)
    has_mass = masses > 1e-9 * total
    return Integral(maximum + math.log(total), error, panels[has_mass], values[has_mass])


def tabulate_density(function: LogFunction, anchors: Sequence[Anchor]) -> tuple[Array, Array]:
    """Return an ascending grid, and on it the normalized density ∝ exp(function)."""
    integral = integrate_log_function(function, anchors)
    point_count = max(min(_TABLE_POINTS_PER_PANEL, 10_000 // len(integral.panels)), 4)
    low, high = integral.panels.T
    grid, indices = np.unique(np.linspace(low, high, point_count), return_index=True)
    # Each panel's polynomial resolves the integrand, except for the relative error in its tails.
    maximum = integral.log_node_values.max()
    scaled = np.exp(integral.log_node_values - maximum)
    coefficients = np.linalg.solve(legvander(2 * _NODES - 1, 16), scaled.T)
    values = legvander(np.linspace(-1, 1, point_count), 16) @ coefficients
    density = values.ravel()[indices]
    is_tail = density < _MIN_INTERPOLATED_DENSITY
    density[is_tail] = np.exp(function(grid[is_tail]) - maximum)
    return grid, as_array(density / np.trapezoid(density, grid))


def _make_edges(anchors: Sequence[Anchor], interval: Interval) -> Array:
    """Cut `interval` into panels that grow geometrically away from each anchor and bound."""
    bounds = [(bound, abs(bound)) for bound in interval if math.isfinite(bound)]
    points = np.concatenate(
        [location + width * _OFFSETS for location, width in (*anchors, *bounds)]
    )
    return np.unique(np.clip(points, *interval))


def _trim_tails(function: LogFunction, edges: Array) -> Array:
    """Drop the outer edges beyond which `function` is negligible and only decreases."""
    values = function(edges)
    padded = np.pad(values, 1, constant_values=-np.inf)
    is_local_maximum = (values > padded[:-2]) & (values >= padded[2:])
    is_negligible = values < values.max() - _NEGLIGIBLE_LOG_RATIO
    (kept,) = np.nonzero(is_local_maximum | ~is_negligible)
    return edges[max(kept[0] - 1, 0) : kept[-1] + 2]


def _evaluate_panels(function: LogFunction, panels: Array) -> Array:
    nodes = panels[:, :1] * (1 - _NODES) + panels[:, 1:] * _NODES
    return function(nodes.ravel()).reshape(nodes.shape)
