"""Every read of a private SciPy attribute, so that one test detects a change in SciPy."""

from typing import TYPE_CHECKING, NamedTuple

from marglik.numerics.arrays import Array

if TYPE_CHECKING:
    from scipy import stats


class ShapeDomain(NamedTuple):
    """The range of a distribution's shape parameter."""

    low: float
    high: float
    is_integer: bool


def get_shape_domains(
    distribution: stats.rv_continuous | stats.rv_discrete,
) -> dict[str, ShapeDomain]:
    """Return the domain of each shape parameter; empty for a subclass that declares none."""
    return {
        shape.name: ShapeDomain(
            float(shape.endpoints[0]), float(shape.endpoints[1]), bool(shape.integrality)
        )
        for shape in getattr(distribution, "_shape_info", list)()
    }


def get_censored_arrays(data: stats.CensoredData) -> tuple[Array, Array, Array, Array]:
    """Return the exact, left-censored and right-censored values, and the intervals (n, 2)."""
    return data._uncensored, data._left, data._right, data._interval
