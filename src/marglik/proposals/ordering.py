"""Choose the axes, and their order, from which a triangular map starts."""

import numpy as np

from marglik.numerics.arrays import Array, Indices, as_array
from marglik.proposals.affine import Affine


def _standardize_columns(columns: Array, weights: Array) -> Array:
    centered = columns - weights @ columns
    return as_array(centered / np.sqrt(weights @ centered**2 + 1e-300))


def _compute_quadratic_residuals(axes: Array, weights: Array) -> Array:
    """Return the residual of each standardized axis's square, regressed on that axis."""
    return _standardize_columns(axes**2 - axes * (weights @ (axes * axes * axes)), weights)


def order_parents_first(axes: Array, weights: Array) -> Indices:
    """Order the columns so that those that predict others' locations or scales come first."""
    axes = _standardize_columns(axes, weights)
    weighted = axes * weights[:, None]
    explained = np.square(_compute_quadratic_residuals(axes, weights).T @ weighted)
    unexplained = np.maximum(1 - np.square(axes.T @ weighted), explained + 1e-3)
    # gain[j, i]: the log density that axis i gains by conditioning on axis j.
    gain = -0.5 * np.log1p(-explained / unexplained)
    gain += np.square(weighted.T @ np.log(np.abs(axes) + 0.02))
    advantage = gain - gain.T
    order, remaining = [], list(range(len(gain)))
    while remaining:
        order.append(
            remaining.pop(int(np.argmax(advantage[np.ix_(remaining, remaining)].sum(axis=1))))
        )
    return np.array(order)


def align_to_model_axes(frame: Affine, points: Array, weights: Array) -> Affine:
    """Return the same normal, whitened along the model's axes with parents first."""
    return rotate_and_reorder(frame, frame.factor.T, points, weights)


def _find_parabolic_directions(
    whitened: Array, weights: Array, rng: np.random.Generator
) -> list[Array]:
    """Return pairs of directions, the second quadratic in the first, strongest first."""
    d = whitened.shape[1]
    parents = rng.standard_normal((d, min(3 * d, 100)))
    for _ in range(30):
        parents /= np.linalg.norm(parents, axis=0)
        projections = _standardize_columns(whitened @ parents, weights)
        quadratic_terms = _compute_quadratic_residuals(projections, weights)
        children = whitened.T @ (quadratic_terms * weights[:, None])
        strengths = np.linalg.norm(children, axis=0)
        # One Gauss-Newton step of the regression of each child on its parent's quadratic term.
        slopes = (2 * projections - weights @ (projections * projections * projections)) / (
            weights @ (quadratic_terms * projections**2)
        )
        errors = whitened @ (children / strengths**2) - quadratic_terms
        step = whitened.T @ (errors * slopes * weights[:, None]) / (weights @ slopes**2)
        parents += step / np.maximum(1, 2 * np.linalg.norm(step, axis=0))
    directions = np.empty((0, d))
    for column in np.argsort(-strengths)[: np.count_nonzero(strengths > 0.3)]:
        pair = np.array([parents[:, column], children[:, column]])
        pair /= np.linalg.norm(pair, axis=1, keepdims=True)
        new = np.linalg.norm(pair @ directions.T, axis=1) < 0.5
        if new[1]:
            directions = np.vstack([directions, pair[new]])
    return list(directions)


def align_by_projection_pursuit(
    frame: Affine, points: Array, weights: Array, rng: np.random.Generator
) -> Affine:
    """Return the same normal, rotated by projection pursuit (Friedman and Tukey, 1974)."""
    whitened = frame.whiten(points)
    whitened = whitened - weights @ whitened
    funnel_direction = weights * np.log(np.square(whitened).sum(axis=1) + 1e-12) @ whitened
    directions = (
        [funnel_direction]
        if np.linalg.norm(funnel_direction) > 1
        else _find_parabolic_directions(whitened, weights, rng)
    )
    rotation = np.linalg.qr(np.array([*directions, *np.eye(len(funnel_direction))]).T)[0]
    return rotate_and_reorder(frame, rotation, points, weights)


def rotate_and_reorder(frame: Affine, rotation: Array, points: Array, weights: Array) -> Affine:
    """Return the same normal, whitened along the columns of `rotation` with parents first."""
    order = order_parents_first(frame.whiten(points) @ rotation, weights)
    return Affine(frame.center, frame.factor @ np.linalg.qr(rotation[:, order])[0])
