"""Sum a density over the joint states of its discrete parameters, and sample those states."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np
from scipy import special

from marglik.errors import InputError
from marglik.numerics.arrays import Array, Mask, as_array

MAX_STATES = 10_000
# An unbounded support is truncated this far below its largest log probability.
TRUNCATION_DEPTH = 60.0
# A posterior draw this far below it shows that the truncation may have lost posterior mass.
TAIL_DEPTH = 50.0
MASS_TOLERANCE = 1e-6
_BATCH_SIZE = 1024

type LogDensity = Callable[[Array], Array]


@dataclass(frozen=True, slots=True)
class DiscreteSupport:
    """The sorted `values` of a discrete parameter, and those of them near a truncation."""

    values: Array
    tail_values: tuple[float, ...] = ()

    @classmethod
    def from_range(cls, name: str, low: float, high: float) -> DiscreteSupport:
        require_enumerable([name], high - low + 1)
        return cls(as_array(np.arange(low, high + 1)))

    @classmethod
    @np.errstate(all="ignore")
    def from_log_mass(
        cls, name: str, log_mass: LogDensity, low: float, high: float, center: float
    ) -> DiscreteSupport:
        """Find the support near `center`. `log_mass` maps values (m,) to shape (m, elements)."""
        values = as_array(
            np.arange(max(low, center - MAX_STATES), min(high, center + MAX_STATES) + 1)
        )
        table = log_mass(values)
        depth = (table.max(axis=0) - table).min(axis=1)
        is_complete = high - low < MAX_STATES
        is_kept = depth < np.inf
        if not is_complete:
            # One further value on each side, so that a steep tail has a value below TAIL_DEPTH.
            is_kept &= np.convolve(depth < TRUNCATION_DEPTH, np.ones(3), "same") > 0
        require_enumerable([name], int(is_kept.sum()))
        mass = np.exp(table).sum(axis=0)
        if not np.all(np.abs(mass - 1) < MASS_TOLERANCE):
            raise InputError(
                f"The prior of {name} sums to {mass[np.argmax(np.abs(mass - 1))]:.6g} from "
                f"{values[0]:g} to {values[-1]:g}. Use a distribution whose probabilities sum to 1."
            )
        tail = () if is_complete else values[is_kept & (depth > TAIL_DEPTH)].tolist()
        return cls(values[is_kept], tuple(tail))


def require_enumerable(names: Sequence[str], state_count: float) -> None:
    if not state_count <= MAX_STATES:
        raise InputError(
            f"The discrete parameter {', '.join(names)} has more than {MAX_STATES:,} joint states, "
            "which is the limit for summing over them. Narrow the prior, or sum in the "
            "likelihood, as a mixture distribution does for one label per observation."
        )


def list_joint_states(values: Mapping[str, Array], sizes: Mapping[str, int]) -> Array:
    """Return every combination of `values`, with `sizes[name]` columns for each name."""
    require_enumerable(list(values), math.prod(len(values[n]) ** sizes[n] for n in values))
    columns = [values[name] for name in values for _ in range(sizes[name])]
    return as_array(list(product(*columns)))


class Enumeration:
    """The `states` (K, D) of the D axes of a joint space where `is_discrete` is true.

    *Points* have only the other, continuous axes.
    """

    def __init__(self, is_discrete: Mask, states: Array) -> None:
        self.is_discrete, self.states = is_discrete, states
        self._fixed_log_weights: Array | None = None

    def expand(self, points: Array, states: Array | None = None) -> Array:
        """Return joint points (n, ndim + D), by default at the first state."""
        joint = np.empty((len(points), len(self.is_discrete)))
        joint[:, ~self.is_discrete] = points
        joint[:, self.is_discrete] = self.states[0] if states is None else states
        return joint

    def evaluate(self, log_density: LogDensity, points: Array) -> Array:
        """Return the joint `log_density` at each point and state, shape (n, K)."""
        values = np.empty(len(points) * len(self.states))
        for start in range(0, len(values), _BATCH_SIZE):
            indices = np.arange(start, min(start + _BATCH_SIZE, len(values)))
            rows, states = np.divmod(indices, len(self.states))
            values[indices] = log_density(self.expand(points[rows], self.states[states]))
        return values.reshape(len(points), len(self.states))

    def marginalize(self, log_density: LogDensity, points: Array) -> Array:
        """Return the log of the sum over states, shape (n,). NaN in any state propagates."""
        chunks = np.array_split(points, 1 + len(points) * len(self.states) // _BATCH_SIZE**2)
        sums = [special.logsumexp(self.evaluate(log_density, chunk), axis=1) for chunk in chunks]
        return as_array(np.concatenate(sums))

    def sample(self, log_density: LogDensity, points: Array, uniforms: Array) -> Array:
        """Return joint points whose states follow their conditional distribution given `points`."""
        if len(self.states) == 1:
            return self.expand(points)
        if points.shape[1]:
            # A caller's draw that was rounded onto a bound has an infinite coordinate.
            log_weights = self.evaluate(log_density, np.nan_to_num(points, posinf=8, neginf=-8))
        else:
            if self._fixed_log_weights is None:
                self._fixed_log_weights = self.evaluate(log_density, points[:1])
            log_weights = self._fixed_log_weights
        cumulative = special.softmax(log_weights, axis=1).cumsum(axis=1)
        indices = (cumulative <= uniforms[:, None] * cumulative[:, -1:]).sum(axis=1)
        return self.expand(points, self.states[indices])

    @np.errstate(all="ignore")
    def require_fixed_support(self, constrain: LogDensity, labels: Sequence[str]) -> None:
        """Raise `InputError` if the continuous parameters from `constrain` vary by state."""
        point = np.sin(1.0 + np.arange((~self.is_discrete).sum()))
        values = constrain(self.expand(np.tile(point, (len(self.states), 1)), self.states))
        if (varies := ~np.isclose(values, values[0], rtol=1e-12, atol=0).all(axis=0)).any():
            raise make_varying_support_error(labels[int(varies.argmax())])


def make_varying_support_error(name: str) -> InputError:
    return InputError(
        f"The support of {name} depends on a discrete parameter. Declare it on a fixed support, "
        "such as (0, 1), and rescale it in the likelihood."
    )
