"""Append discrete parameters and derived values to the posterior draws of an estimate.

The methods see only continuous parameters. Given a draw of those, the discrete ones follow their
exact conditional distribution, and derived values are a function of both.
"""

from dataclasses import replace

import numpy as np

from marglik.numerics.arrays import Array
from marglik.numerics.weights import resample_systematic
from marglik.results.draws import Draws
from marglik.results.layout import Coordinate, Layout
from marglik.results.records import Check
from marglik.runtime.job import Estimate, Job

# Each draw costs one evaluation, so a weighted sample is resampled to this size.
RESAMPLE_SIZE = 4000
# Unweighted draws up to this count keep their rows and chains.
MAX_KEPT_DRAWS = 20_000
MIN_DRAWS = 200


def append_auxiliary_columns(estimate: Estimate, job: Job) -> Estimate:
    """Return `estimate` with the target's auxiliary columns in its draws, and their check."""
    target, notes = job.target, list(estimate.notes)
    layouts = [part for part in (target.discrete_layout, target.derived_layout) if part]
    if target.derived_layout is not None:
        notes.append("The log-likelihood returned a tuple, whose first element was used as log L.")
    draws, tail_count = estimate.draws, np.nan
    width, budget = sum(layout.size for layout in layouts), job.evaluator.remaining_evaluations
    if draws is not None and width and budget < MIN_DRAWS:
        names = ", ".join(name for layout in layouts for name in layout.names)
        notes.append(f"The draws omit {names}, since max_evaluations or max_time was reached.")
    elif draws is not None and width:
        if target.ndim:  # at most double the cost of a short run
            budget = min(budget, max(job.evaluator.n_evaluations, MIN_DRAWS))
        draws = _select_draws(draws.weighted, budget, job.rng)
        uniforms = (job.rng.permutation(len(draws)) + job.rng.random(len(draws))) / len(draws)
        rows = np.column_stack([draws.values, uniforms])
        indices, columns = job.evaluator.sample_auxiliary(rows, width, MIN_DRAWS)
        if len(indices) < len(draws):
            notes.append(f"Only {len(indices):,} draws were completed before max_time.")
            draws = draws.take(indices)
        draws = _append_columns(draws, layouts, columns)
        if len(draws) >= MIN_DRAWS:
            pairs = zip(columns.T, target.tail_values, strict=False)
            tail_count = int(np.sum([np.isin(column, tail) for column, tail in pairs]))
    checks = estimate.checks
    if any(target.tail_values):
        remedy = (
            "The sum over an unbounded discrete prior is truncated where its probability is "
            "negligible, and the posterior may reach that limit. Use a prior that covers the "
            "posterior or has a finite support. This check needs posterior draws and spare budget."
        )
        checks += (Check.at_most("draws at a discrete prior's truncation", tail_count, 0, remedy),)
    return replace(estimate, draws=draws, checks=checks, notes=tuple(notes))


def _select_draws(draws: Draws, budget: int, rng: np.random.Generator) -> Draws:
    """Return at most `budget` draws of equal weight."""
    if draws.weights is None and MIN_DRAWS <= len(draws) <= min(budget, MAX_KEPT_DRAWS):
        return draws
    weights = np.ones(len(draws)) if draws.weights is None else draws.weights
    rows = resample_systematic(weights, min(budget, RESAMPLE_SIZE), rng)
    return draws.take(rng.permutation(rows)).replace(weights=None)


def _append_columns(draws: Draws, layouts: list[Layout], columns: Array) -> Draws:
    shapes: dict[str, tuple[int, ...]] = {}
    dims: dict[str, tuple[str, ...]] = {}
    coords: dict[str, tuple[Coordinate, ...]] = {}
    for layout in (draws.layout, *layouts):
        for name, shape in zip(layout.names, layout.shapes, strict=True):
            while name in shapes:
                name = f"derived_{name}"
            shapes[name] = shape
        dims |= layout.dims
        coords |= layout.coords
    return draws.replace(
        values=np.hstack([draws.values, columns]),
        layout=Layout.from_shapes(shapes).assign_coordinates(dims, coords),
        bounds=None,
        log_density=None,
    )
