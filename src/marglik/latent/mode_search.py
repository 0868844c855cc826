"""Find the modes of the Laplace marginal of the global parameters, from several starts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from marglik.latent.axis_screening import Candidates, find_candidates, find_multimodal_axes
from marglik.latent.conditional import LatentModel
from marglik.latent.marginal_newton import (
    MAX_CONCURRENT_SEARCHES,
    MarginalMode,
    Request,
    Search,
    maximize_marginal,
    run_searches,
)
from marglik.numerics.arrays import Array, as_array

START_COUNT = 6
MAX_MODE_COUNT = 4
# More local maxima than this, whatever their mass, indicate a rugged marginal. The limit is lifted
# where a dense scan of one axis has ranked them.
_MAX_LOCAL_MAXIMUM_COUNT = 8
_STARTS_PER_MODE = 8
_MAX_SCAN_PASS_COUNT = 4
_NEGLIGIBLE_LOG_MASS = -12.0
_SCAN_OFFSETS = np.array([-3, -2, -1.3, -0.6, 0, 0.6, 1.3, 2, 3])
# A point within this many standard deviations of a mode, and below it, belongs to that mode.
_BASIN_RADIUS = 4.0


@dataclass(frozen=True, slots=True)
class ModeSearchResult:
    """The modes that have mass, largest first, and the other local maxima."""

    modes: list[MarginalMode]
    negligible: list[MarginalMode]
    start_count: int
    is_rugged: bool


@dataclass(frozen=True, slots=True)
class SearchRegion:
    """Where the search starts."""

    origin: Array  # (ndim,): a point with a finite density
    steps: Array  # (ndim,): small displacements from it


@dataclass(slots=True)
class _LocalMaxima:
    """The local maxima found so far, largest mass first."""

    model: LatentModel
    region: SearchRegion
    items: list[MarginalMode] = field(default_factory=list)
    max_count: float = _MAX_LOCAL_MAXIMUM_COUNT

    @property
    def notable(self) -> list[MarginalMode]:
        limit = self.items[0].log_mass + _NEGLIGIBLE_LOG_MASS if self.items else 0.0
        return [mode for mode in self.items if mode.log_mass > limit]

    @property
    def is_rugged(self) -> bool:
        return len(self.notable) > MAX_MODE_COUNT or len(self.items) > self.max_count

    def maximize_from(self, points: Sequence[Array] | Array, steps: Array) -> None:
        frame = np.diag(self.region.steps[self.model.structure.global_axes])
        self._run([self._add_maximum(Request(x[None], steps), frame) for x in points])

    def maximize_from_candidates(self, index: int, candidates: Candidates) -> bool:
        """Return False if Newton's method fails at one, as where the Hessian has other entries."""
        base = self.items[0]
        points = np.tile(base.point, (len(candidates.coordinates), 1))
        points[:, index] = candidates.coordinates
        fits = self.model.compute_marginal(points, np.tile(base.steps, (len(points), 1)))
        if not np.isfinite(fits.log_marginal).all():
            return False
        pairs = zip(fits.points, candidates.spacings, strict=True)
        self._run([self._add_candidate(Request(x[None], base.steps), index, h) for x, h in pairs])
        return True

    def _run(self, searches: list[Search[None]]) -> None:
        for start in range(0, len(searches), MAX_CONCURRENT_SEARCHES):
            if len(self.items) <= self.max_count:
                run_searches(self.model, searches[start : start + MAX_CONCURRENT_SEARCHES])
        self.items.sort(key=lambda mode: -mode.log_mass)

    def _is_known(self, point: Array, value: float) -> bool:
        global_values = point[self.model.structure.global_axes]
        return any(_is_in_basin(mode, global_values, value) for mode in self.items)

    def _add_maximum(self, start: Request, frame: Array) -> Search[None]:
        axes = self.model.structure.global_axes
        mode = yield from maximize_marginal(start, axes, frame, self._is_known)
        if mode is not None and not self._is_known(mode.point, mode.log_marginal):
            self.items.append(mode)

    def _add_candidate(self, start: Request, index: int, spacing: float) -> Search[None]:
        """Fit the other globals first: a feature with no amplitude does not hold its position."""
        axes, widths = self.model.structure.global_axes, self.region.steps
        others = axes[axes != index]
        frame = np.diag(widths[others])
        if len(others) and (section := (yield from maximize_marginal(start, others, frame))):
            start = Request(section.point[None], section.steps)
        frame = np.diag(np.where(axes == index, spacing, widths[axes]))
        yield from self._add_maximum(start, frame)


@np.errstate(all="ignore")
def search_modes(
    model: LatentModel,
    region: SearchRegion,
    start_points: Array | None,
    search_effort: float,
    rng: np.random.Generator,
) -> ModeSearchResult:
    """Maximize from the origin, from `start_points`, along the axes, and from prior draws."""
    maxima = _LocalMaxima(model, region)
    initial_steps = 0.01 * region.steps[model.structure.latent_axes]
    given = [] if start_points is None else list(start_points)
    maxima.maximize_from([*given, region.origin], initial_steps)
    if not len(model.structure.global_axes):
        return ModeSearchResult(maxima.items[:1], [], 1 + len(given), False)
    start_count = discovery_count = 0
    round_size = 2 * max(round(START_COUNT * search_effort / 2), 1)
    while True:
        known_count, is_resolved = len(maxima.notable), True
        maxima.maximize_from(_draw_starts(model, region, round_size, rng), initial_steps)
        if maxima.items and not start_count:
            best = maxima.items[0]
            maxima.maximize_from(_scan_axes(model, region, best), best.steps)
            is_resolved = _search_multimodal_axes(maxima, search_effort, rng)
        start_count += round_size
        modes, count = maxima.notable, len(maxima.items)
        discovery_count = start_count if len(modes) > known_count else discovery_count
        is_rugged = maxima.is_rugged or not is_resolved
        required_count = _STARTS_PER_MODE * search_effort * min(count, len(modes) + 1)
        if is_rugged or count <= 1 or start_count - discovery_count >= required_count:
            total = start_count + 1 + len(given)
            return ModeSearchResult(modes, maxima.items[len(modes) :], total, is_rugged)


def _search_multimodal_axes(
    maxima: _LocalMaxima, search_effort: float, rng: np.random.Generator
) -> bool:
    """Maximize from the extrema of dense scans. Return whether the scans cover every mode."""
    axes = find_multimodal_axes(maxima.model, maxima.items, search_effort, rng)
    if len(axes) != 1:
        return not axes  # no scan along one axis reaches a mode with two positions exchanged
    [axis], maxima.max_count = axes, math.inf
    # A signal can cancel in one pass, if its phase differs from that of the scan.
    for pass_index in range(_MAX_SCAN_PASS_COUNT):
        best = maxima.items[0]
        candidates = find_candidates(maxima.model, maxima.items, axis, search_effort, rng)
        if candidates is None or not maxima.maximize_from_candidates(axis, candidates):
            return False
        if pass_index and maxima.items[0] is best:
            return True
    return False


def _draw_starts(
    model: LatentModel, region: SearchRegion, count: int, rng: np.random.Generator
) -> Array:
    """Return pairs of points that are opposite about the origin, like a sign flip's modes."""
    target, axes = model.evaluator.target, model.structure.global_axes
    draws = target.sample_prior(count // 2, rng)[:, axes] / (1 if target.has_prior else 2)
    offsets = np.clip(draws - region.origin[axes], -2.5, 2.5)
    starts = np.tile(region.origin, (count, 1))
    starts[:, axes] += np.vstack([offsets, -offsets])
    # Under a vague prior the likelihood overflows at most draws, so those move toward the origin.
    reference = model.evaluate(region.origin[None])[0][0]
    for _ in range(8):
        is_remote = ~(model.evaluate(starts)[0] > reference - 1e3 * (abs(reference) + target.ndim))
        if not is_remote.any():
            break
        starts[is_remote] += 0.6 * (region.origin - starts[is_remote])
    return starts


def _scan_axes(model: LatentModel, region: SearchRegion, mode: MarginalMode) -> Array:
    """Return the other local maxima along each global axis, which includes the mirror image."""
    axes = model.structure.global_axes
    origin, center = region.origin[axes, None], mode.point[axes, None]
    coordinates = np.sort(np.hstack([origin + _SCAN_OFFSETS, 2 * origin - center, center]))
    points = np.tile(mode.point, (coordinates.size, 1))
    points[np.arange(len(points)), np.repeat(axes, coordinates.shape[1])] = coordinates.ravel()
    values = model.compute_marginal(points, np.tile(mode.steps, (len(points), 1)))
    table = values.log_marginal.reshape(coordinates.shape)
    padded = np.pad(table, [(0, 0), (1, 1)], constant_values=-np.inf)
    is_maximum = (table > padded[:, :-2]) & (table > padded[:, 2:]) & (coordinates != center)
    return as_array(values.points[is_maximum.ravel()])


def _is_in_basin(mode: MarginalMode, global_values: Array, log_marginal: float) -> bool:
    distance = float(np.linalg.norm(mode.normal.whiten(global_values[None])))
    is_near = distance < _BASIN_RADIUS + np.sqrt(len(global_values))
    # A point far above the normal approximation may lie on the flank of another mode.
    return bool(is_near and log_marginal < mode.log_marginal - distance**2 / 4 + 1)
