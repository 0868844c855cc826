"""One-dimensional scans, for parameters with many local maxima, such as a period."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from marglik.numerics.arrays import Array, Indices, Mask, as_array
from marglik.runtime.evaluations import Evaluations
from marglik.sampling.prior_marginals import PriorMarginals
from marglik.sampling.transformed_target import TransformedTarget
from marglik.sampling.unknown_prior import estimate_rugged_marginals

_CELL_COUNT = 8
_INITIAL_CELL_SIZE = 6
# The tails have cells of their own: a small prior mass there can span many oscillations.
_TAIL_EDGES = np.geomspace(1e-5, 0.02, 5)
_CELL_EDGES = np.sort(
    [*_TAIL_EDGES[1:], *np.arange(1, _CELL_COUNT) / _CELL_COUNT, *1 - _TAIL_EDGES[1:]]
)
_MIN_MAXIMUM_COUNT = 3
# A cell is resolved once linear interpolation errs by less than this fraction of the differences
# between neighbours, which leaves over four points in each oscillation.
_MAX_INTERPOLATION_ERROR = 0.45
_COARSE_OFFSETS = np.outer([-1, 1], [0.02, 0.1, 0.4, 1, 2]).ravel()  # in prior scales
_TREND_FRACTION = 0.01
_MIN_TREND_WINDOW = 25


@dataclass(frozen=True, slots=True)
class AxisScan:
    """Points that differ on one axis, in increasing order of their prior quantile levels."""

    axis: int
    levels: Array
    evaluations: Evaluations

    def find_maxima(self) -> Indices:
        """Return the local maxima of the log-likelihood, highest first."""
        return _rank_maxima(self.evaluations.log_likelihood)

    @np.errstate(invalid="ignore")
    def select_start_points(self, target: TransformedTarget, count: int) -> Evaluations:
        """Return `count` maxima, and a few minima: a signal with the wrong sign shows as one."""
        values = self.evaluations.log_likelihood
        # The lowest values are in the tails wherever the likelihood includes the prior.
        rows = _rank_maxima(compute_trend(values) - values)[: count // 3]
        flipped = [move_best_axis(target, point) for point in self.evaluations.points[rows[::-1]]]
        return Evaluations.concatenate([self.evaluations[self.find_maxima()[:count]], *flipped])

    @np.errstate(invalid="ignore")
    def select_prominent_maxima(self, count: int) -> Evaluations:
        """Return the `count` maxima that rise most above an adjacent minimum.

        Unlike its height, that hardly depends on the phase of a periodic signal.
        """
        values = self.evaluations.log_likelihood
        maxima, minima = self.find_maxima(), np.sort(_rank_maxima(-values))
        minima = minima[(minima > 0) & (minima < len(values) - 1) & np.isfinite(values[minima])]
        depths = np.pad(values[minima], 1, constant_values=np.inf)
        positions = np.searchsorted(minima, maxima)
        rises = values[maxima] - np.minimum(depths[positions], depths[positions + 1])
        return self.evaluations[maxima[np.argsort(-rises)[:count]]]


def _rank_maxima(values: Array) -> Indices:
    values = np.nan_to_num(values, posinf=0, neginf=-1e300)
    margin = 1e-6 * (1 + np.abs(values))
    padded = np.pad(values, 1, constant_values=-np.inf)
    rows = np.flatnonzero((values > padded[:-2] + margin) & (values >= padded[2:] - margin))
    return rows[np.argsort(-values[rows])]


def evaluate_scan(
    target: TransformedTarget, marginals: PriorMarginals, base: Array, axes: Indices, levels: Array
) -> Evaluations:
    """Evaluate copies of `base` in which `axes[i]` is at its prior quantile `levels[i]`."""
    points = np.tile(base, (len(axes), 1))
    points[np.arange(len(axes)), axes] = marginals.compute_quantiles(axes, levels)
    return target(points)


def _extend_scan(
    target: TransformedTarget, marginals: PriorMarginals, scan: AxisScan, levels: Array
) -> tuple[AxisScan, Evaluations]:
    """Return `scan` with points at `levels` added, and those points."""
    base, axes = scan.evaluations.points[0], np.full(len(levels), scan.axis)
    added = evaluate_scan(target, marginals, base, axes, levels)
    order = np.argsort(levels := np.append(scan.levels, levels))
    evaluations = Evaluations.concatenate([scan.evaluations, added])
    return AxisScan(scan.axis, levels[order], evaluations[order]), added


@np.errstate(invalid="ignore")
def _refine_scan(
    target: TransformedTarget, marginals: PriorMarginals, scan: AxisScan, max_size: int
) -> AxisScan:
    """Double the resolution of each cell of the axis until it is resolved."""
    tail = np.geomspace(_TAIL_EDGES[0], _TAIL_EDGES[-1], 4 * _INITIAL_CELL_SIZE)
    if len(scan.levels) + 2 * len(tail) > max_size:
        return scan
    scan = _extend_scan(target, marginals, scan, np.append(tail, 1 - tail))[0]
    is_unresolved: Mask = np.ones(len(_CELL_EDGES) + 1, dtype=bool)
    while is_unresolved.any():
        cells = np.searchsorted(_CELL_EDGES, scan.levels[:-1])
        rows = np.flatnonzero(is_unresolved[cells])
        # The tails are not counted, so that they take no resolution from the rest.
        is_central = np.abs(scan.levels - 0.5) < 0.5 - _TAIL_EDGES[-1]
        if is_central.sum() + is_central[rows].sum() > max_size or len(rows) > max_size:
            break
        levels = (scan.levels[rows] + scan.levels[rows + 1]) / 2
        left, right = (scan.evaluations.log_likelihood[rows + offset] for offset in (0, 1))
        scan, midpoints = _extend_scan(target, marginals, scan, levels)
        errors = np.nan_to_num(np.abs(midpoints.log_likelihood - (left + right) / 2), posinf=0)
        differences = np.nan_to_num(np.abs(left - right), posinf=0)
        for cell in np.flatnonzero(is_unresolved):
            error, difference = (np.median(v[cells[rows] == cell]) for v in (errors, differences))
            is_unresolved[cell] = error > _MAX_INTERPOLATION_ERROR * difference + 1e-6
        # With few points a cell can look resolved by chance, but its neighbours rarely do too.
        if len(rows) < 32 * len(is_unresolved):
            is_unresolved = np.convolve(is_unresolved, np.ones(3), "same") > 0
    return scan


def scan_multimodal_axes(
    target: TransformedTarget,
    marginals: PriorMarginals,
    base: Array,
    max_size: int,
    rng: np.random.Generator,
) -> list[AxisScan]:
    """Scan every axis through `base` coarsely, and resolve those that have several maxima."""
    if not target.evaluator.target.has_prior:
        marginals = estimate_rugged_marginals(target, base, rng)
    size = _CELL_COUNT * _INITIAL_CELL_SIZE
    levels = (np.arange(size) + rng.random((target.ndim, size))) / size
    axes = np.repeat(np.arange(target.ndim), size)
    evaluations = evaluate_scan(target, marginals, base, axes, levels.ravel())
    scans = [AxisScan(a, levels[a], evaluations[axes == a]) for a in range(target.ndim)]
    return [
        _refine_scan(target, marginals, scan, max_size)
        for scan in scans
        if len(scan.find_maxima()) >= _MIN_MAXIMUM_COUNT
    ]


def interpolate_spacings(scans: Sequence[AxisScan], points: Array) -> Array:
    """Return the spacing of `scans` at each coordinate of `points`; infinite on other axes."""
    spacings = np.full(points.shape, np.inf)
    for scan in scans:
        grid = scan.evaluations.points[:, scan.axis]
        spacings[:, scan.axis] = np.interp(points[:, scan.axis], grid, np.gradient(grid))
    return np.where(spacings > 0, spacings, np.inf)


def compute_trend(values: Array) -> Array:
    """Return a running median, which equals `values` wherever they are monotonic."""
    window = max(int(_TREND_FRACTION * len(values)), _MIN_TREND_WINDOW) | 1
    return as_array(ndimage.median_filter(values, window, mode="nearest"))


def move_best_axis(target: TransformedTarget, point: Array) -> Evaluations:
    """Return the best of coarse moves along each axis.

    That gives a narrow feature its amplitude, without which an optimizer steps off its position.
    """
    points = displace_axes(target, point, _COARSE_OFFSETS)
    if not target.evaluator.target.has_prior:  # the moves may be too short to change a sign
        points = np.vstack([points, point - 2 * np.diag(point)])
    trials = target(points)
    return trials[trials.log_density.argmax(keepdims=True)]


def displace_axes(target: TransformedTarget, point: Array, offsets: Array) -> Array:
    """Return `point`, and then for each of `offsets` a copy that is moved along each axis."""
    moves = np.multiply.outer(offsets, np.diag(target.scale)).reshape(-1, target.ndim)
    return np.vstack([point, point + moves])
