"""A regression's target in coordinates that are independent given the precision."""

import numpy as np

from marglik.model.target import Target
from marglik.model.wrapped_target import WrappedTarget
from marglik.numerics.arrays import Array
from marglik.results.layout import Layout
from marglik.results.records import Provenance


class WhitenedTarget(WrappedTarget):
    """Maps the parameters (precision, z) of `inner` to (center + basis·z, precision)."""

    def __init__(self, inner: Target, layout: Layout, center: Array, basis: Array) -> None:
        super().__init__(inner)
        self.layout, self.center, self.basis = layout, center, basis
        priors = ((layout.names[0], "normal given precision"), inner.provenance.priors[0])
        self.provenance = Provenance(priors=priors)

    def to_parameters(self, points: Array) -> Array:
        inner = self.inner.to_parameters(points)
        return np.column_stack([self.center + inner[:, 1:] @ self.basis.T, inner[:, 0]])

    def from_parameters(self, parameters: Array) -> Array:
        z = np.linalg.solve(self.basis, (parameters[:, :-1] - self.center).T).T
        return self.inner.from_parameters(np.column_stack([parameters[:, -1], z]))
