"""Screen each global axis for narrow modes, such as those of a period or of a line's position.

A few optimizer starts cannot find them. The scans evaluate the joint density, which costs one
evaluation a point, through two opposite draws near a mode: at the mode itself a feature that was
not found has an amplitude of zero.
"""

from dataclasses import dataclass

import numpy as np

from marglik.latent.conditional import DIFFERENCE_STEP, LatentModel
from marglik.latent.marginal_newton import MarginalMode
from marglik.numerics.arrays import Array, Indices
from marglik.sampling.prior_marginals import DRAW_COUNT, PriorMarginals

_COARSE_SIZE = 256
_DENSE_SIZES = (4096, 16_384)
_MAX_CONFIRMED_COUNT = 16
_CANDIDATE_COUNT = 3  # of each kind
_MIN_CHANGE = 0.01
_MAX_COVERED_CENTER = 3.0
_MAX_COVERED_SD = 1.5
# A larger fraction of adjacent extrema means that the scan falls between further ones.
_MAX_UNRESOLVED_FRACTION = 0.2


@dataclass(frozen=True, slots=True)
class Candidates:
    """Coordinates on one axis at which a mode may lie, and the scan's spacing at each."""

    coordinates: Array
    spacings: Array


def find_multimodal_axes(
    model: LatentModel, modes: list[MarginalMode], search_effort: float, rng: np.random.Generator
) -> list[int]:
    """Return the axes along which both a coarse scan and the marginal have a local minimum."""
    mode, marginals = modes[0], _estimate_marginals(model, modes, _COARSE_SIZE, rng)
    base, axes = _draw_opposite_points(model, mode, rng)[0], []
    for column, index in enumerate(model.structure.global_axes.tolist()):
        grid = marginals.make_grid(column, max(round(_COARSE_SIZE * search_effort), 16), rng)
        maxima, minima = _find_extrema(line := _evaluate_line(model, base, index, grid))
        if not len(minima):
            continue
        # With other values of the latent variables the extrema may vanish, as for a length scale.
        rows = np.unique([0, *np.union1d(maxima, minima)[:_MAX_CONFIRMED_COUNT], len(grid) - 1])
        points = np.where(np.arange(len(base)) == index, grid[rows, None], base)
        values = model.compute_marginal(points, np.tile(mode.steps, (len(rows), 1))).log_marginal
        has_failed = (values == -np.inf) & (line[rows] > np.median(line))
        if len(_find_extrema(values)[1]) or has_failed.any():
            axes.append(index)
    return axes


def find_candidates(
    model: LatentModel,
    modes: list[MarginalMode],
    index: int,
    search_effort: float,
    rng: np.random.Generator,
) -> Candidates | None:
    """Return the largest extrema of a dense scan, or None if no scan resolves the axis."""
    marginals = _estimate_marginals(model, modes, DRAW_COUNT, rng)
    column = model.structure.global_axes.tolist().index(index)
    for size in _DENSE_SIZES:
        grid = marginals.make_grid(column, max(round(size * search_effort), 16), rng)
        first, second = (
            _evaluate_line(model, base, index, grid)
            for base in _draw_opposite_points(model, modes[0], rng)
        )
        # The difference is linear in an amplitude, so it ranks the features under a vague prior.
        series = first + second, first - second
        if all(map(_is_resolved, series)):
            rows = np.unique(np.concatenate([_select_extrema(values) for values in series]))
            return Candidates(grid[rows], np.gradient(grid)[rows])
    return None


def _estimate_marginals(
    model: LatentModel, modes: list[MarginalMode], draw_count: int, rng: np.random.Generator
) -> PriorMarginals:
    """Return the globals' marginals. Draws hold the latent variables too, so they are batched."""
    target, axes = model.evaluator.target, model.structure.global_axes
    batches = range(draw_count // _COARSE_SIZE)
    draws = np.vstack([target.sample_prior(_COARSE_SIZE, rng)[:, axes] for _ in batches])
    if not target.has_prior:
        # On an unbounded axis the reference is twice as wide as a prior of unit scale.
        is_unbounded = ~np.isin(axes, target.interval_axes)
        draws /= np.where(is_unbounded, 2, 1)
        # Where the widest mode shows another location or scale, every second draw follows it.
        sds = np.array([mode.normal.marginal_sds for mode in modes])
        center = np.array([mode.point for mode in modes])[sds.argmax(axis=0), axes]
        sd = sds.max(axis=0)
        is_remote = is_unbounded & ((np.abs(center) > _MAX_COVERED_CENTER) | (sd > _MAX_COVERED_SD))
        draws[::2] = np.where(is_remote, center + np.maximum(sd, 1) * draws[::2], draws[::2])
    return PriorMarginals.from_draws(draws)


def _is_resolved(values: Array) -> bool:
    distances = np.diff(np.union1d(*_find_extrema(values)))
    return bool((distances == 1).sum() <= _MAX_UNRESOLVED_FRACTION * len(distances))


def _select_extrema(values: Array) -> Indices:
    """Return the highest maxima and the lowest minima, since a feature may have either sign."""
    maxima, minima = _find_extrema(values)
    highest, lowest = maxima[np.argsort(-values[maxima])], minima[np.argsort(values[minima])]
    return np.append(highest[:_CANDIDATE_COUNT], lowest[:_CANDIDATE_COUNT])


def _draw_opposite_points(
    model: LatentModel, mode: MarginalMode, rng: np.random.Generator
) -> Array:
    """Return two points that are about one standard deviation from `mode` on every axis."""
    latent_move = mode.steps / DIFFERENCE_STEP * rng.choice([-1.0, 1.0], model.latent_count)
    move = mode.normal.factor @ rng.choice([-1.0, 1.0], len(mode.slopes))
    # The factor's columns can cancel on an axis, which may be the amplitude.
    move = np.copysign(np.maximum(np.abs(move), 0.7 * mode.normal.marginal_sds), move)
    centers = mode.predict(model, mode.normal.center + np.array([move, -move]))
    return model.displace(centers, np.array([latent_move, -latent_move]))


def _evaluate_line(model: LatentModel, base: Array, index: int, grid: Array) -> Array:
    """Return the log density at copies of `base` whose axis `index` takes the values `grid`."""
    parts = []
    for values in np.array_split(grid, -(-len(grid) // _COARSE_SIZE)):
        points = np.tile(base, (len(values), 1))
        points[:, index] = values
        parts.append(model.evaluator(points, remote=np.ones(len(points), dtype=bool)).log_density)
    return np.concatenate(parts)


def _find_extrema(values: Array) -> tuple[Indices, Indices]:
    """Return the interior local maxima and minima among the finite `values`."""
    (rows,) = np.nonzero(np.isfinite(values))
    changes = np.diff(values[rows])
    (steps,) = np.nonzero(np.abs(changes) > _MIN_CHANGE + 1e-6 * np.abs(values[rows[1:]]))
    turns = np.diff(np.sign(changes[steps]))
    ends = rows[steps[:-1] + 1]
    return ends[turns < 0], ends[turns > 0]
