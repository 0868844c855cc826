"""Dense scans of the axes on which the likelihood has a plateau.

Such a parameter is often the location of a feature that is narrower than the gaps in the data.
"""

from dataclasses import replace

import numpy as np

from marglik.numerics.arrays import Array, Indices, Mask, as_array
from marglik.runtime.evaluations import Evaluations
from marglik.sampling.axis_scan import compute_trend, displace_axes, move_best_axis
from marglik.sampling.transformed_target import TransformedTarget
from marglik.sampling.unknown_prior import compute_plateau_quantiles, make_unit_space

# In prior standard deviations. They are asymmetric, so that no symmetry makes two values equal.
_PROBE_OFFSETS = np.array([0.7, -0.45, -1.1])
_MAX_UNUSED_CHANGE = 0.01


@np.errstate(all="ignore")
def scan_plateaus(
    target: TransformedTarget, base: Array, size: int, rng: np.random.Generator
) -> Evaluations:
    """Return start points in the model's own coordinates, from scans of `size` points in all."""
    target = replace(target, labeling=None)
    if not target.evaluator.target.has_prior:
        target = make_unit_space(target, base)
        base = target.center
    probes = target(displace_axes(target, base, _PROBE_OFFSETS))
    size = min(size, target.evaluator.remaining_evaluations // 4)
    if (values := _extract_log_likelihood(target, probes)) is None:
        features = _scan_separable_axes(target, probes, size, rng)
    else:
        features = _scan_flat_axes(target, probes, values, size, rng)
    starts = [move_best_axis(target, point) for point in features]
    return target.export_evaluations(Evaluations.concatenate([probes[:0], *starts]))


def _scan_flat_axes(
    target: TransformedTarget,
    probes: Evaluations,
    probe_values: Array,
    size: int,
    rng: np.random.Generator,
) -> list[Array]:
    base, base_value = probes.points[0], probe_values[0]
    changes = np.vstack([0 * base, (probe_values[1:] - base_value).reshape(-1, target.ndim)])
    tolerance = 1e-9 + 1e-12 * abs(base_value)
    if not (has_plateau := _has_ties(changes, tolerance)).any():
        return []
    # A feature that was not found leaves its amplitude and width without effect too.
    is_unused = (np.abs(changes) < _MAX_UNUSED_CHANGE).all(axis=0)
    masks = is_unused | np.eye(target.ndim, dtype=bool)[has_plateau & ~is_unused]
    masks = masks if len(masks) else is_unused[None]
    size //= len(masks)
    features: list[Array] = []
    for axes in map(np.flatnonzero, masks if size else ()):
        points = np.tile(base, (size, 1))
        points[:, axes] = rng.permuted(_make_grids(target, probes, axes, size, rng), axis=0)
        gains = as_array(_extract_log_likelihood(target, target(points))) - base_value
        features += _select_extremes(points, gains, 1e3 * tolerance)
    return features


def _scan_separable_axes(
    target: TransformedTarget, probes: Evaluations, size: int, rng: np.random.Generator
) -> list[Array]:
    """Under an unknown prior, a plateau is where an axis does not interact with the others."""
    base = probes.points[0]
    # Unequal moves, so that the interactions with two other axes do not cancel.
    moved = base + target.scale * np.sqrt(np.linspace(0.1, 0.9, target.ndim))
    is_probed = np.tile(np.eye(target.ndim, dtype=bool), (len(_PROBE_OFFSETS), 1))
    paired = target(np.where(is_probed, probes.points[1:], moved))
    values = np.reshape([paired.log_density, probes.log_density[1:]], (2, -1, target.ndim))
    tolerance = 1e-9 + 1e-14 * np.nan_to_num(np.abs(values), posinf=0).max(axis=(0, 1))
    (axes,) = np.nonzero(_has_ties(values[0] - values[1], tolerance))
    if not len(axes) or not (size := size // len(axes)):
        return []
    grids = _make_grids(target, probes, axes, size, rng)
    # An amplitude without effect is at its prior's mode, which is often zero.
    origin, features = base.copy(), []
    origin[axes] = grids[4 * size // 5]
    for axis, grid in zip(axes, grids.T, strict=True):
        points = np.where(np.arange(target.ndim) == axis, grid[:, None], origin)
        line = target(points).log_density
        features += _select_extremes(points, line - compute_trend(line), _MAX_UNUSED_CHANGE)
    return features


def _extract_log_likelihood(target: TransformedTarget, evaluations: Evaluations) -> Array | None:
    """Return log p(data | parameters), or None if the model does not separate it from the prior."""
    model, values = target.evaluator.target, evaluations.log_likelihood
    return values if model.has_prior else model.convert_log_likelihood(evaluations.points, values)


def _make_grids(
    target: TransformedTarget,
    probes: Evaluations,
    axes: Indices,
    size: int,
    rng: np.random.Generator,
) -> Array:
    """Return `size` increasing, evenly spaced quantiles of the prior on each of `axes`."""
    if target.evaluator.target.has_prior:
        # Every 8th order statistic is a nearly stratified sample of each marginal.
        draws = np.vstack([target.sample_prior(size, rng)[:, axes] for _ in range(8)])
        return np.sort(draws, axis=0)[4::8]
    plateaus = np.median(probes.log_density[1:].reshape(-1, target.ndim), axis=0)
    levels = (np.arange(size) + rng.random()) / size
    return np.column_stack(
        [compute_plateau_quantiles(target, axis, plateaus[axis], levels) for axis in axes]
    )


def _has_ties(values: Array, tolerance: Array | float) -> Mask:
    return np.asarray((np.diff(np.sort(values, axis=0), axis=0) < tolerance).any(axis=0))


def _select_extremes(points: Array, gains: Array, min_gain: float) -> list[Array]:
    (rows,) = np.nonzero(np.isfinite(gains) & (np.abs(gains) > min_gain))
    rows = rows[np.argsort(-gains[rows])]
    # A feature of the other sign than the scan's amplitude shows as a minimum.
    return list(points[np.union1d(rows[:4], rows[-2:])])
