"""Start points built from the data's scales, so that fits are equivariant to units."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from marglik.families.family import Range
from marglik.families.scipy_family import ScipyFamily
from marglik.families.summaries.observations import Observations
from marglik.families.summaries.statistic import compute_weighted_mean
from marglik.fitting.objective import Objective
from marglik.numerics.arrays import Array, as_array

_MAX_CANDIDATES = 6000
_CANDIDATE_SHAPES = (0.1, 0.5, 1.0, 1.5, 3.0, 10.0, 50.0)
# Candidates of similar rank tend to share a basin of attraction, so the ranks are spread out.
_START_RANKS = (0, 1, 4, 12, 40, 120)
_MAX_REFINED_CANDIDATES = 30
_LOCATION_SHIFTS = np.append(0, np.linspace(-1, 1, 40))  # in units of the spread


@np.errstate(all="ignore")
def compute_data_scales(f: Objective) -> dict[str, float]:
    """The locations and spreads of the data. "center" and "spread" resist outliers."""
    summary = f.summary
    mean, sd = summary.mean, math.sqrt(summary.variance)
    center, spread = mean, sd
    sd_log = float(np.sqrt(np.log1p(np.divide(sd, mean) ** 2)))
    mean_log = float(np.log(mean)) - sd_log**2 / 2
    if summary.sample is not None:
        rows = summary.sample.impute_censored()
        if summary.censored:  # many rows censored at one value would understate the spread
            rows = Observations(np.unique(rows.values))
        mean = compute_weighted_mean(rows.values, rows.weights)
        sd = math.sqrt(compute_weighted_mean((rows.values - mean) ** 2, rows.weights))
        lower, center, upper = rows.compute_quantiles([0.25, 0.5, 0.75])
        spread = (upper - lower) / 1.349
        if len(positive := rows.take(rows.values > 0)):
            logs = np.log(positive.values)
            mean_log = compute_weighted_mean(logs, positive.weights)
            sd_log = math.sqrt(compute_weighted_mean((logs - mean_log) ** 2, positive.weights))
    size = abs(mean) or sd or 1.0
    return {
        "minimum": summary.minimum,
        "maximum": summary.maximum,
        "mean": mean,
        "size": size,
        "sd": sd or size,
        "center": center,
        "spread": spread or sd or size,
        "mean log": mean_log if math.isfinite(mean_log) else math.log(size),
        "sd log": sd_log if 0 < sd_log < math.inf else 1.0,
    }


@np.errstate(all="ignore")
def generate_candidates(f: Objective) -> Array:
    """Points that may be near a maximum."""
    data_scales, family = compute_data_scales(f), f.family.untruncated
    family_starts = family.get_start_points(data_scales)
    thetas = [] if family_starts is None else [as_array(family_starts)]
    if isinstance(family, ScipyFamily):
        shapes = {k: v for k, v in family.parameters.items() if k not in ("loc", "scale")}
        scales = [data_scales["size"], 1 / data_scales["size"]] if family.discrete else []
        grid = _build_grid(
            [_filter_to_range(r, [*_CANDIDATE_SHAPES, *scales]) for r in shapes.values()]
        )
        columns = dict(zip(shapes, grid.T, strict=True))
        if not family.discrete:
            columns["loc"], columns["scale"] = family.propose_location_scale(
                list(grid.T), data_scales
            )
        ordered = np.broadcast_arrays(*(columns[name] for name in family.parameters))
        thetas.append(_refine_locations(f, np.column_stack(ordered), data_scales["spread"]))
    if not thetas or f.fixed or family.constants.keys() & {"loc", "scale"}:
        values = _generate_candidate_values(data_scales)
        candidates = [
            [f.fixed[name]] if name in f.fixed else _filter_to_range(bounds, values)
            for name, bounds in family.parameters.items()
        ]
        thetas.append(_build_grid(candidates))
    points = f.from_parameters(np.concatenate(thetas))
    return points[np.isfinite(points).all(axis=1)]


def _refine_locations(f: Objective, thetas: Array, spread: float) -> Array:
    """Move each candidate to the best nearby location.

    A density with a zero inside its support has a local maximum between any two observations.
    """
    if "loc" not in f.names or len(thetas) > _MAX_REFINED_CANDIDATES:
        return thetas
    shifted = np.repeat(thetas[:, None], len(_LOCATION_SHIFTS), axis=1)
    shifted[..., list(f.family.parameters).index("loc")] += spread * _LOCATION_SHIFTS
    values = evaluate_candidates(f, f.from_parameters(np.concatenate(shifted)))
    best = np.fmax(values, -np.inf).reshape(len(thetas), -1).argmax(axis=1)
    return as_array(shifted[np.arange(len(thetas)), best])


def evaluate_candidates(f: Objective, points: Array) -> Array:
    """The objective at `points`, or a cheaper approximation of it if they are many."""
    if len(points) <= 20:
        return f(points) if len(points) else np.empty(0)
    # A truncated symbolic family needs a quadrature at each point.
    summary = replace(f.summary, family=f.family.untruncated)
    return Objective(summary, f.fixed).thin_data(100)(points)


def choose_start_points(f: Objective) -> Array:
    """A few of the best candidates at which the likelihood is positive."""
    points = generate_candidates(f)
    objective_values = evaluate_candidates(f, points)
    order = np.argsort(-objective_values)[: np.isfinite(objective_values).sum()]
    family_starts = not f.fixed and f.family.get_start_points(compute_data_scales(f)) is not None
    ranks = (
        _START_RANKS[:1]
        if family_starts
        else _START_RANKS[:3]
        if f.summary.reduced
        else _START_RANKS
    )
    return points[order[[rank for rank in ranks if rank < len(order)]]]


def _generate_candidate_values(data_scales: Mapping[str, float]) -> list[float]:
    """Candidate parameter values: dimensionless numbers, locations, and powers of scales."""
    spread, size, low, high = (data_scales[key] for key in ("spread", "size", "minimum", "maximum"))
    scales = np.power.outer([spread, size], [1, -1, 2, -2]).ravel()
    locations = [data_scales["center"] + k * spread for k in (-1, 0, 1)]
    outside = [low - spread, high + spread, low * 0.9, high * 1.1, 2 * max(-low, high)]
    logs = [
        data_scales["mean log"],
        data_scales["sd log"],
        1 / data_scales["sd log"],
        (size / spread) ** 2,
    ]
    return [*_CANDIDATE_SHAPES, *scales, *locations, *outside, *logs]


def _filter_to_range(bounds: Range, values: Sequence[float]) -> list[float]:
    low, high = bounds
    if np.isfinite(high - low):
        candidates = [*values, *(low + (high - low) * np.array([0.02, 0.25, 0.5, 0.75, 0.98]))]
    elif np.isfinite(low) or np.isfinite(high):
        candidates = [
            *values,
            *(low + np.abs(values) if np.isfinite(low) else high - np.abs(values)),
        ]
    else:
        candidates = [*values, -0.1, -0.5, -3.0]
    return sorted({value for value in candidates if low < value < high})


def _build_grid(candidates: Sequence[Sequence[float]]) -> Array:
    if math.prod(map(len, candidates)) <= _MAX_CANDIDATES:
        return as_array(list(itertools.product(*candidates)))
    rng = np.random.default_rng(0)
    return np.column_stack([rng.choice(values, _MAX_CANDIDATES) for values in candidates])
