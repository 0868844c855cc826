"""Heavy tails for the proposal, including tails that run into a bound of the prior."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from marglik.numerics.arrays import Array, Indices
from marglik.proposals.affine import Affine, Transport
from marglik.proposals.mixture import Mixture
from marglik.sampling.reparameterization import Reparameterization

_DEFENSIVE_FRACTION = 0.3
_LINEARIZED_FRACTION = 0.3
_LINEARIZED_DOF = 5.0
_MAX_BOUND_DISTANCE = 5.0  # in standard deviations of a component


@dataclass(frozen=True, slots=True)
class _LinearizedComponent:
    """A Student t distribution on the bounded parameters' own scale, instead of their probits."""

    frame: Affine
    linear_frame: Affine
    reparameterization: Reparameterization
    dof: float = _LINEARIZED_DOF

    def to_noise(self, points: Array) -> tuple[Array, Array]:
        linear = self.reparameterization.from_target(points)
        noise, log_jacobian = self.linear_frame.to_noise(linear)
        return noise, log_jacobian - self.reparameterization.to_target(linear)[1].sum(axis=1)

    def from_noise(self, noise: Array) -> Array:
        return self.reparameterization.to_target(self.linear_frame.from_noise(noise))[0]


def _linearize_component(frame: Affine, interval_axes: Indices) -> Transport | None:
    """Return the first-order image of `frame` on the axes where it comes near a bound, if any."""
    probits, sds = np.abs(frame.center[interval_axes]), frame.marginal_sds[interval_axes]
    mills_ratios = np.sqrt(np.pi / 2) * special.erfcx(probits / np.sqrt(2))
    # A component that is as wide as the prior covers the bound already.
    axes = interval_axes[(mills_ratios < _MAX_BOUND_DISTANCE * sds) & (sds < 0.7)]
    if not axes.size:
        return None
    reparameterization = Reparameterization(linear_axes=axes)
    center = reparameterization.from_target(frame.center[None])
    derivatives = np.exp(reparameterization.to_target(center)[1])
    return _LinearizedComponent(
        frame, Affine(center[0], frame.factor / derivatives.T), reparameterization
    )


def make_defensive_proposal(mixture: Mixture, interval_axes: tuple[int, ...]) -> Mixture:
    """Return `mixture` with heavy tails.

    The probit stretches the end of a ridge at a bound into a long, bent tail, which a normal
    component does not follow. Such a component shares its weight with a linearized copy.
    """
    components, weights = list(mixture.components), list(mixture.weights)
    for index, component in enumerate(mixture.components):
        if copy := _linearize_component(component.frame, np.array(interval_axes, dtype=np.intp)):
            components.append(copy)
            weights.append(_LINEARIZED_FRACTION * weights[index])
            weights[index] -= weights[-1]
    return Mixture.from_masses(components, weights).add_defensive_noise(_DEFENSIVE_FRACTION)
