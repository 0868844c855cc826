"""Axis-wise changes of coordinates that make a posterior easier to fit."""

from dataclasses import dataclass, field

import numpy as np
from scipy import special

from marglik.numerics.arrays import HALF_LOG_2PI, Array, Indices, as_array

# A linearized axis is linear in its interval up to this probit, and linear in the probit beyond.
MAX_LINEAR_PROBIT = 2.4
_TAIL_DERIVATIVE = np.exp(-0.5 * MAX_LINEAR_PROBIT**2)
_ROOT_2PI = np.exp(HALF_LOG_2PI)
_MAX_LINEAR_VALUE = _ROOT_2PI * (special.ndtr(MAX_LINEAR_PROBIT) - 0.5)


def _make_empty_indices() -> Indices:
    return np.empty(0, dtype=np.intp)


def _make_empty_array() -> Array:
    return np.empty(0)


def shift_periodic(probits: Array, shifts: Array) -> Array:
    """Shift positions on a circle, given as probits, by `shifts` periods."""
    return as_array(special.ndtri((special.ndtr(probits) + shifts) % 1))


@dataclass(frozen=True, slots=True)
class AsinhTransform:
    """Axes that are linear within a width of their center, and logarithmic beyond."""

    axes: Indices = field(default_factory=_make_empty_indices)
    centers: Array = field(default_factory=_make_empty_array)
    widths: Array = field(default_factory=_make_empty_array)

    def __add__(self, other: AsinhTransform) -> AsinhTransform:
        return AsinhTransform(
            np.append(self.axes, other.axes),
            np.append(self.centers, other.centers),
            np.append(self.widths, other.widths),
        )


@dataclass(frozen=True, slots=True)
class Reparameterization:
    """A change of some of a target's axes, chosen once the posterior has been located.

    The probit bends straight ridges, so bounded axes whose ends have no mass are linearized. A
    periodic axis is shifted so that its cut lies opposite the posterior. A heavy-tailed axis
    gets an asinh transform, because no proposal has heavy tails on many axes at once.
    """

    linear_axes: Indices = field(default_factory=_make_empty_indices)
    shifted_axes: Indices = field(default_factory=_make_empty_indices)
    shifts: Array = field(default_factory=_make_empty_array)
    asinh: AsinhTransform = field(default_factory=AsinhTransform)

    @np.errstate(all="ignore")
    def to_target(self, points: Array) -> tuple[Array, Array]:
        """Return the target's points and log |d target / d points| on each axis."""
        result, log_derivatives = points.copy(), np.zeros_like(points)
        if (axes := self.asinh.axes).size:
            result[:, axes] = self.asinh.centers + self.asinh.widths * np.sinh(points[:, axes])
            log_derivatives[:, axes] = np.log(self.asinh.widths * np.cosh(points[:, axes]))
        if (axes := self.linear_axes).size:
            linear = result[:, axes]
            inner = np.clip(linear, -_MAX_LINEAR_VALUE, _MAX_LINEAR_VALUE)
            probits = np.sqrt(2) * special.erfinv(2 * inner / _ROOT_2PI)
            result[:, axes] = probits + (linear - inner) / _TAIL_DERIVATIVE
            log_derivatives[:, axes] += 0.5 * probits**2
        if (axes := self.shifted_axes).size:
            before = result[:, axes]
            result[:, axes] = after = shift_periodic(before, self.shifts)
            log_derivatives[:, axes] += np.where(
                np.abs(before) < 7, (after**2 - before**2) / 2, -np.inf
            )
        return result, log_derivatives

    def from_target(self, points: Array) -> Array:
        """Invert `to_target`."""
        result, axes = points.copy(), self.shifted_axes
        result[:, axes] = np.clip(shift_periodic(points[:, axes], -self.shifts), -6.9, 6.9)
        probits = result[:, self.linear_axes]
        inner = np.clip(probits, -MAX_LINEAR_PROBIT, MAX_LINEAR_PROBIT)
        linear = _ROOT_2PI / 2 * special.erf(inner / np.sqrt(2))
        result[:, self.linear_axes] = linear + (probits - inner) * _TAIL_DERIVATIVE
        axes = self.asinh.axes
        result[:, axes] = np.arcsinh((result[:, axes] - self.asinh.centers) / self.asinh.widths)
        return result
