"""A caller's draws and stored log densities, validated and mapped to unconstrained coordinates."""

from collections.abc import Sequence

import numpy as np

from marglik.errors import InputError
from marglik.estimators.support import (
    detect_sharp_boundaries,
)
from marglik.methods.from_draws.chains import format_labels, require_continuous
from marglik.model.transforms import BoundsTransform
from marglik.numerics.arrays import Array
from marglik.proposals.from_draws import EvaluatedDraws
from marglik.results.draws import Draws

PASS_MODEL_REMEDY = "Pass the model too, which allows bridge sampling."


def unconstrain_stored_draws(values: Array, log_density: Array, draws: Draws) -> EvaluatedDraws:
    """Validate the columns, and unconstrain those that come near a bound."""
    labels = draws.names
    require_continuous(values, labels)
    if not np.isfinite(log_density).all():
        raise InputError(
            f"{np.count_nonzero(~np.isfinite(log_density)):,} log densities are NaN or infinite, "
            "which no posterior draw's can be. Discard the warm-up."
        )
    _require_independent_columns(values, labels)
    low, high = np.array(draws.bounds or [(-np.inf, np.inf)] * len(labels)).T
    minima, maxima, spread = values.min(axis=0), values.max(axis=0), values.std(axis=0)
    if (outside := (minima < low) | (maxima > high)).any():
        raise InputError(
            f"Draws of {format_labels(labels, outside)} lie outside the bounds. Check both."
        )
    is_near_bound = np.column_stack([minima - low, high - maxima]) < spread[:, None]
    if (undeclared := (detect_sharp_boundaries(values) & ~is_near_bound).any(axis=1)).any():
        raise InputError(
            f"The draws of {format_labels(labels, undeclared)} end sharply at an edge that "
            "`bounds` does not declare. Pass the bounds, or the model."
        )
    # A small margin keeps a draw that was rounded onto its bound finite.
    margin = np.column_stack([minima == low, maxima == high]) * 1e-6 * spread[:, None]
    transform = BoundsTransform(
        *np.where(
            is_near_bound, np.column_stack([low, high]) + margin * [-1, 1], [-np.inf, np.inf]
        ).T
    )
    points = transform.unconstrain(values)
    log_jacobian = transform.log_jacobian(points, values)
    if (is_degenerate := ~np.isfinite(log_jacobian).all(axis=0)).any():
        raise InputError(
            f"Draws of {format_labels(labels, is_degenerate)} are numerically on a bound. Pass "
            "their logs."
        )
    return EvaluatedDraws(points, log_density + log_jacobian.sum(axis=1))


def _require_independent_columns(values: Array, labels: Sequence[str]) -> None:
    n, d = values.shape
    if n < 4 * d:
        raise InputError(f"{n:,} draws are too few for {d} parameters. {PASS_MODEL_REMEDY}")
    spectrum, axes = np.linalg.eigh(np.atleast_2d(np.corrcoef(values.T)))
    if spectrum[0] < 1e-10:
        raise InputError(
            f"The columns {format_labels(labels, np.abs(axes[:, 0]) > 1e-3)} determine one "
            "another. Leave out derived columns, and the last element of a simplex."
        )


def require_correct_sign(log_density: Array, log_q: Array) -> None:
    ranks = np.argsort(np.argsort([log_density, log_q], axis=1), axis=1)
    if np.asarray(np.corrcoef(ranks))[0, 1] < -0.5:
        raise InputError(
            "The stored log densities are highest where the draws are sparsest. If they are "
            "minus log densities, such as a potential energy, change their sign."
        )
