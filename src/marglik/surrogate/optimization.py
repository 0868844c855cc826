"""Maximization from one start, in as few evaluations as possible.

This is BFGS with the selective scaling of Al-Baali (1998), in coordinates whitened by the current
inverse Hessian. An iteration costs about d + 2 evaluations, or 3 with a gradient.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from marglik.numerics.arrays import Array, as_array
from marglik.proposals.affine import Affine
from marglik.surrogate.history import EvaluationHistory

# In posterior standard deviations: large enough that a solver's error does not dominate.
_DIFFERENCE_STEP = 0.02
_NOISY_DIFFERENCE_STEP = 3.0
_TOLERANCE = 0.3
_NOISY_TOLERANCE = 1.5
_MAX_LINE_SEARCH_TRIALS = 5
_MAX_RESCALE_PASSES = 4


@dataclass(frozen=True, slots=True)
class Optimum:
    """The last iterate, with the normal approximation that the optimizer has there."""

    frame: Affine
    log_density: float

    @property
    def log_mass(self) -> float:
        """Laplace's approximation, up to a constant that depends on the dimension alone."""
        return self.log_density + self.frame.log_determinant


def _evaluate_changes(history: EvaluationHistory, state: Optimum, moves: Array) -> Array:
    """Return the change in log density for each of `moves`; -inf across a discontinuity."""
    changes = history.evaluate(state.frame.center + moves) - state.log_density
    # Likelihoods often return a value such as -1e10 in place of -inf.
    return np.where(changes < -1e4 - 10 * abs(state.log_density), -np.inf, changes)


@np.errstate(all="ignore")
def rescale_frame(history: EvaluationHistory, state: Optimum, step: float) -> tuple[Optimum, Array]:
    """Scale the frame's columns to unit curvature, and return the gradient along them.

    It uses central differences of `step` columns, and repeats them where the scale was far off.
    """
    point, factor = state.frame.center, state.frame.factor.copy()
    gradient, columns = np.zeros(len(point)), np.arange(len(point))
    for _ in range(_MAX_RESCALE_PASSES):
        if not 0 < 2 * len(columns) <= history.evaluator.remaining_evaluations:
            break
        moves = step * factor[:, columns].T
        changes = _evaluate_changes(history, state, np.vstack([moves, -moves])).reshape(2, -1)
        up, down = changes
        is_inside = np.isfinite(changes).all(axis=0)
        # At a support boundary, the finite side alone gives the scale and the slope.
        curvature = np.abs(np.where(is_inside, up + down, 2 * changes.max(axis=0))) / step**2
        one_sided = np.maximum(up, 0) - np.maximum(down, 0)
        limit = 1 / np.abs(factor[:, columns] / history.target.scale[:, None]).max(axis=0)
        scales = np.minimum(np.clip(curvature**-0.5, 0.05, 8), limit)
        gradient[columns] = np.where(is_inside, (up - down) / 2, one_sided) / step * scales
        factor[:, columns] *= scales
        columns = columns[(scales < 0.2) | (scales > 5)]
    return Optimum(Affine(point, factor), state.log_density), gradient


@np.errstate(all="ignore")
def _compute_gradient(history: EvaluationHistory, state: Optimum) -> Array:
    """Return the gradient along the frame's columns; zero across a support boundary."""
    point, factor = state.frame.center, state.frame.factor
    if history.target.has_gradient:
        gradient = history.target.compute_gradient(point[None])[0] @ factor
    elif history.evaluator.target.noisy:
        moves = _NOISY_DIFFERENCE_STEP * factor.T
        up, down = _evaluate_changes(history, state, np.vstack([moves, -moves])).reshape(2, -1)
        gradient = (up - down) / (2 * _NOISY_DIFFERENCE_STEP)
    else:
        changes = _evaluate_changes(history, state, _DIFFERENCE_STEP * factor.T)
        gradient = changes / _DIFFERENCE_STEP + _DIFFERENCE_STEP / 2
    return np.where(np.isfinite(gradient), np.clip(gradient, -1e60, 1e60), 0.0)


def _search_line(
    history: EvaluationHistory, state: Optimum, gradient: Array
) -> tuple[Array, float]:
    """Return the best step along `gradient` in whitened coordinates, and its log density."""
    point, move = state.frame.center, state.frame.factor @ gradient
    max_move = history.target.scale + 0.5 * np.abs(point - history.target.center)
    max_length = 1 / max(np.abs(move / max_move).max(), 1e-300)
    length, slope = min(1.0, max_length), float(gradient @ gradient)
    best_length, best_value = 0.0, state.log_density
    for _ in range(_MAX_LINE_SEARCH_TRIALS):
        value = float(history.evaluate((point + length * move)[None])[0])
        if value > best_value:
            best_length, best_value = length, value
        elif best_length:
            break
        # The vertex of the parabola with this slope and value, relative to `length`.
        shortfall = length * slope - (value - state.log_density)
        ratio = length * slope / (2 * shortfall) if shortfall > 0 else np.inf
        if best_length and (0.65 < ratio < 1.5 or (ratio > 1 and length >= max_length)):
            break
        length = min(length * float(np.clip(ratio, 0.15, 4)), max_length)
    return best_length * gradient, best_value


def _update_frame(factor: Array, step: Array, change: Array) -> Array:
    """Return the matrix by which BFGS multiplies `factor`, given the gradient's decrease."""
    identity, curvature = np.eye(len(factor)), step @ change
    if curvature <= 1e-6 * np.linalg.norm(step) * np.linalg.norm(change):
        return identity
    # BFGS corrects an inverse Hessian that is too large quickly, and one too small slowly.
    scale = np.clip(curvature / (change @ change), 1, 4)
    projection = identity - np.outer(step, change) / curvature
    root = np.vstack([np.sqrt(scale) * projection.T, step / np.sqrt(curvature)])
    return as_array(np.linalg.qr(root, mode="r").T)


def maximize_density(
    history: EvaluationHistory,
    point: Array,
    log_density: float,
    n_reserved: int,
    should_stop: Callable[[Optimum], bool] = lambda state: False,
) -> Optimum:
    """Maximize from `point`; stop early on `should_stop` or with `n_reserved` evaluations left."""
    is_noisy = history.evaluator.target.noisy
    step_size, tolerance = (
        (_NOISY_DIFFERENCE_STEP, _NOISY_TOLERANCE) if is_noisy else (0.5, _TOLERANCE)
    )
    state = Optimum(Affine(point, np.diag(0.1 * history.target.scale)), log_density)
    state, gradient = rescale_frame(history, state, step_size)
    iteration_cost = _MAX_LINE_SEARCH_TRIALS + 2 * len(point)
    n_stalls = 0
    while n_stalls < 2 and history.evaluator.remaining_evaluations >= n_reserved + iteration_cost:
        if gradient @ gradient < tolerance / 10:
            break
        step, value = _search_line(history, state, gradient)
        n_stalls = n_stalls + 1 if value - state.log_density < tolerance else 0
        state = Optimum(Affine(state.frame.from_noise(step), state.frame.factor), value)
        if should_stop(state) or n_stalls == 2:
            break
        if not step.any():
            state, gradient = rescale_frame(history, state, step_size)
            continue
        previous, gradient = gradient, _compute_gradient(history, state)
        update = _update_frame(state.frame.factor, step, previous - gradient)
        state = Optimum(Affine(state.frame.center, state.frame.factor @ update), value)
        gradient = gradient @ update
    return state
