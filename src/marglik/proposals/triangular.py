"""A triangular transport map, with the gradient of its log density.

After a learned linear map, each axis has a location and a log scale that depend on the axes
before it: linearly, through their squares (location only), and through one hidden layer. What is
left passes through a monotone function with a free power in each tail, to Student t noise.
That family covers ridges, funnels, skew and heavy tails, and is cheap in both directions. The
masking follows Germain et al. (2015), MADE; the tails generalize the sinh-arcsinh transform of
Jones and Pewsey (2009). The gradient is written out so that neither JAX nor PyTorch is required.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special

from marglik.numerics.arrays import Array, Indices, Mask, as_array, multiply_column_major
from marglik.proposals.affine import Affine
from marglik.proposals.noise import compute_squared_norms, compute_student_log_density

# All zeros is the identity map. Training runs in float32; draws and densities are float64.
Coefficients = dict[str, NDArray[Any]]
MAX_LOG_SCALE = 20.0  # a narrower axis would be lost in the rounding of its location
# An axis is clipped to this magnitude as an input to later axes, so heavy tails do not compound.
MAX_PARENT_MAGNITUDE = 60.0
MAX_HIDDEN_UNITS = 12
MAX_DENSE_NDIM = 40


def count_parent_axes(d: int) -> int:
    """Return the number of axes on which later ones may depend; it is limited for large `d`."""
    return d if d <= MAX_DENSE_NDIM else 6


@cache
def compute_hidden_degrees(d: int) -> Indices:
    """Return each hidden unit's number of input axes. Most have few, as parents come first."""
    return np.geomspace(
        1, count_parent_axes(d) - 0.001, min(MAX_HIDDEN_UNITS, 2 * d) if d > 1 else 0
    ).astype(np.intp)


@cache
def make_coefficient_masks(d: int) -> dict[str, Mask]:
    """Return, by coefficient name, the mask of free entries that keeps the map triangular."""
    axes, degrees = np.arange(d), compute_hidden_degrees(d)
    parent = (axes < count_parent_axes(d))[:, None]
    earlier, is_visible = parent & (axes[:, None] < axes), degrees[:, None] <= axes
    return {
        "turn": parent | np.eye(d, dtype=bool),
        "shift": np.ones(d, dtype=bool),
        "hidden": axes[:, None] < degrees,
        "hidden_shift": np.ones(len(degrees), dtype=bool),
        # Rows: the axes, their squares, the hidden units. Columns: locations, then log scales.
        "effects": np.block(
            [[earlier, earlier], [earlier, earlier & False], [is_visible, is_visible]]
        ),
        "intercepts": np.ones(2 * d, dtype=bool),
        # Rows: the logs of the right power, left power and slope; then the offset.
        "tails": np.ones((4, d), dtype=bool),
        "heaviness": np.ones(1, dtype=bool),
    }


def initialize_coefficients(d: int, rng: np.random.Generator) -> Coefficients:
    free = make_coefficient_masks(d)
    start: Coefficients = {name: np.zeros(mask.shape) for name, mask in free.items()}
    scales = 1.5 / np.sqrt(compute_hidden_degrees(d))
    start["hidden"] = free["hidden"] * rng.standard_normal(free["hidden"].shape) * scales
    start["hidden_shift"] = rng.standard_normal(len(scales))
    start["heaviness"] += 0.2 / np.sqrt(d)
    return start


def _compute_dof(c: Coefficients) -> float:
    return 1 / (float(c["heaviness"][0]) ** 2 + 1e-4)


class _ForwardPass:
    """The map applied to whitened points, keeping what its gradient needs."""

    def __init__(self, c: Coefficients, whitened: NDArray[Any]) -> None:
        d = whitened.shape[1]
        self.turn = c["turn"] + np.eye(d, dtype=whitened.dtype)
        self.axes = multiply_column_major(whitened, self.turn) + c["shift"]
        self.clipped_axes = np.clip(self.axes, -MAX_PARENT_MAGNITUDE, MAX_PARENT_MAGNITUDE)
        self.preactivations = (
            multiply_column_major(self.clipped_axes, c["hidden"]) + c["hidden_shift"]
        )
        self.activations = np.sqrt(1 + self.preactivations**2)
        self.features = np.hstack(
            [self.clipped_axes, (self.clipped_axes**2 - 1) / 2, self.activations - 1.5]
        )
        effects = multiply_column_major(self.features, c["effects"]) + c["intercepts"]
        log_scale = np.clip(effects[:, d:], -MAX_LOG_SCALE, MAX_LOG_SCALE)
        self.precision = np.exp(-log_scale)
        self.residual = (self.axes - effects[:, :d]) * self.precision
        self.hypot = np.sqrt(1 + self.residual**2)
        self.angle = np.arcsinh(self.residual)
        right, left, slope = np.exp(c["tails"][:3])
        self.right_tail, self.left_tail = np.exp(right * self.angle), np.exp(-left * self.angle)
        self.tail_sum = self.right_tail + self.left_tail
        self.tail_output = (self.right_tail - 1) * (slope / 2 / right) - (self.left_tail - 1) * (
            slope / 2 / left
        )
        self.noise = self.tail_output + c["tails"][3]
        self.squared = compute_squared_norms(self.noise)
        constant = np.linalg.slogdet(self.turn)[1] + np.log(slope / 2).sum()
        terms = np.log(self.tail_sum / self.hypot) - log_scale
        self.log_jacobian = terms @ np.ones(d, dtype=whitened.dtype) + constant


class _BackwardPass:
    """The derivatives of Σ weights × log q by each intermediate of a pass."""

    def __init__(self, c: Coefficients, p: _ForwardPass, weights: Array) -> None:
        d, dtype = p.axes.shape[1], p.axes.dtype
        right, left, slope = np.exp(c["tails"][:3])
        g = weights.astype(dtype)[:, None]
        self.student_weights = (_compute_dof(c) + d) / (_compute_dof(c) + p.squared)
        self.noise = p.noise * (-self.student_weights * weights).astype(dtype)[:, None]
        self.tail_output, tail_sum = self.noise * (slope / 2), g / p.tail_sum
        self.right_tail, self.left_tail = (
            (self.tail_output + tail_sum * right) * p.right_tail,
            (self.tail_output - tail_sum * left) * p.left_tail,
        )
        residual = (self.right_tail + self.left_tail - g * p.residual / p.hypot) / p.hypot
        direct = residual * p.precision
        self.effects = -np.hstack([direct, residual * p.residual + g])
        features = multiply_column_major(self.effects, c["effects"].T)
        self.preactivations = features[:, 2 * d :] * p.preactivations / p.activations
        clipped_axes = (
            features[:, :d]
            + features[:, d : 2 * d] * p.clipped_axes
            + multiply_column_major(self.preactivations, c["hidden"].T)
        )
        self.clipped_axes = clipped_axes * (p.clipped_axes == p.axes)
        self.axes = direct + self.clipped_axes


def compute_log_density_and_vjp(
    c: Coefficients, whitened: NDArray[Any]
) -> tuple[Array, Callable[[Array], Coefficients]]:
    """Return log q at whitened points, and a function from g to the gradient of Σ g log q."""
    d, dof, p = whitened.shape[1], _compute_dof(c), _ForwardPass(c, whitened)

    def pullback(weights: Array) -> Coefficients:
        right, left, _ = np.exp(c["tails"][:3])
        adjoints, ones = _BackwardPass(c, p, weights), np.ones(len(whitened), dtype=whitened.dtype)
        constant = special.digamma((dof + d) / 2) - special.digamma(dof / 2) - d / dof
        by_dof = (
            weights
            @ (constant - np.log1p(p.squared / dof) + adjoints.student_weights * p.squared / dof)
            / 2
        )
        tails = [
            ones
            @ (adjoints.right_tail * p.angle - adjoints.tail_output * (p.right_tail - 1) / right),
            ones @ (adjoints.left_tail * p.angle + adjoints.tail_output * (p.left_tail - 1) / left),
            ones @ (adjoints.noise * p.tail_output) + weights.sum(),
            ones @ adjoints.noise,
        ]
        return {
            "turn": whitened.T @ adjoints.axes + weights.sum() * np.linalg.inv(p.turn).T,
            "shift": ones @ adjoints.axes,
            "hidden": p.clipped_axes.T @ adjoints.preactivations,
            "hidden_shift": ones @ adjoints.preactivations,
            "effects": p.features.T @ adjoints.effects,
            "intercepts": ones @ adjoints.effects,
            "tails": np.array(tails),
            "heaviness": -2 * c["heaviness"] * (dof**2 * by_dof),
        }

    return p.log_jacobian + compute_student_log_density(p.squared, d, dof), pullback


def iter_fisher_blocks(
    c: Coefficients, whitened: NDArray[Any], weights: Array, index: dict[str, Indices]
) -> Iterator[tuple[Indices, Array]]:
    """The Fisher information of groups of coefficients: each axis's location and log scale, and
    each hidden unit.

    `index` has the shapes of the coefficients, and numbers the free ones; the rest are -1.
    """
    d, p = whitened.shape[1], _ForwardPass(c, whitened)
    adjoints, roots = _BackwardPass(c, p, np.sqrt(weights)), np.sqrt(weights)[:, None]
    one = np.ones_like(roots)
    inputs, features = np.hstack([whitened, one]), np.hstack([p.features, one])
    effects = np.vstack([index["effects"], index["intercepts"]])
    turns = np.vstack([index["turn"], index["shift"]])
    for_scale = 2 * (features * roots).T @ (features * roots)
    for axis in range(d):
        free = effects[:, axis] >= 0
        turned = turns[:, axis] >= 0
        selected = np.hstack([inputs[:, turned], -features[:, free]]) * (
            roots * p.precision[:, [axis]]
        )
        as_parent = inputs[:, turned] * adjoints.clipped_axes[:, [axis]]
        block = selected.T @ selected
        block[: turned.sum(), : turned.sum()] += as_parent.T @ as_parent
        yield np.concatenate([turns[turned, axis], effects[free, axis]]), block
        free = effects[:, d + axis] >= 0
        yield effects[free, d + axis], for_scale[np.ix_(free, free)]
    for unit, indices in enumerate(np.vstack([index["hidden"], index["hidden_shift"]]).T):
        scores = (
            np.hstack([p.clipped_axes, one])[:, indices >= 0] * adjoints.preactivations[:, [unit]]
        )
        yield indices[indices >= 0], scores.T @ scores


@dataclass(frozen=True, slots=True, eq=False)
class TriangularMap:
    """The map, applied to points whitened by `frame`."""

    frame: Affine
    coefficients: Coefficients

    @property
    def dof(self) -> float:
        return _compute_dof(self.coefficients)

    def to_noise(self, points: Array) -> tuple[Array, Array]:
        forward = _ForwardPass(self.coefficients, self.frame.whiten(points))
        return forward.noise, forward.log_jacobian - self.frame.log_determinant

    def from_noise(self, noise: Array) -> Array:
        c, (n, d) = self.coefficients, noise.shape
        axes = np.sinh(_invert_tail_function(np.asfortranarray(noise), c["tails"]))
        features = np.zeros((n, len(c["effects"])), order="F")
        for axis in range(d):
            units = np.flatnonzero(compute_hidden_degrees(d) == axis)
            preactivations = (
                features[:, :axis] @ c["hidden"][:axis, units] + c["hidden_shift"][units]
            )
            features[:, 2 * d + units] = np.sqrt(1 + preactivations**2) - 1.5
            selected = [axis, d + axis]
            location, log_scale = (
                features @ c["effects"][:, selected] + c["intercepts"][selected]
            ).T
            scale = np.exp(np.clip(log_scale, -MAX_LOG_SCALE, MAX_LOG_SCALE))
            axes[:, axis] = location + scale * axes[:, axis]
            features[:, axis] = np.clip(axes[:, axis], -MAX_PARENT_MAGNITUDE, MAX_PARENT_MAGNITUDE)
            features[:, d + axis] = (features[:, axis] ** 2 - 1) / 2
        whitened = (axes - c["shift"]) @ np.linalg.inv(c["turn"] + np.eye(d))
        return self.frame.from_noise(whitened)


def _invert_tail_function(noise: Array, tails: Array) -> Array:
    """Invert the tail function by Newton's method, kept inside a bracket."""
    right, left, slope = np.exp(tails[:3])
    tail_output = 2 * (noise - tails[3]) / slope
    magnitude = np.abs(tail_output)
    near, far = np.where(tail_output > 0, right, left), np.where(tail_output > 0, left, right)
    # The far tail's term lies between 0 and 1 / far, which brackets the root.
    low, high = (
        np.log1p(near * np.maximum(magnitude - 1 / far, 0)) / near,
        np.log1p(near * magnitude) / near,
    )
    angle = np.clip(np.arcsinh(near * magnitude / 2) / near, low, high)
    for _ in range(50):
        right_tail, left_tail = np.expm1(near * angle), np.expm1(-far * angle)
        step = (right_tail / near - left_tail / far - magnitude) / (right_tail + left_tail + 2)
        angle = np.clip(angle - step, low, high)
        if not (np.abs(step) > 1e-7).any():
            break
    return as_array(np.copysign(angle, tail_output))
