"""Find the axes along which the density decreases so slowly that its tail holds mass.

Cauchy errors and outlier mixtures have such tails. A transport map that is a hundredth of a
degree off their direction misses their ends, and a few per cent of the evidence.
"""

import numpy as np

from marglik.numerics.arrays import Array
from marglik.numerics.derivatives import find_step_scales
from marglik.sampling.reparameterization import AsinhTransform
from marglik.sampling.transformed_target import TransformedTarget

_DISTANCES = 8 * 2.0 ** np.arange(10)  # in widths of the mode
_MIN_TAIL_LENGTH = 32  # a shorter tail is fitted well by a second normal
_MIN_TAIL_MASS = 1e-4
_LINEAR_WIDTHS = 2.0  # the transform is nearly linear over this much of the mode


@np.errstate(invalid="ignore")
def find_heavy_tails(
    target: TransformedTarget, point: Array, log_density: float, factor: Array
) -> AsinhTransform:
    """Step away from a mode along each axis, and return a transform for the heavy-tailed ones."""
    widths = 1 / np.linalg.norm(np.linalg.pinv(factor), axis=0)
    widths = np.minimum(np.nan_to_num(widths), target.scale)
    widths *= find_step_scales(
        target.compute_log_density, point, log_density, np.diag(widths), 0.5, target.scale / widths
    )
    steps = np.vstack([np.diag(widths), -np.diag(widths)])
    drops = np.full((len(_DISTANCES), len(steps)), np.inf)
    rows, previous = np.arange(len(steps)), np.zeros(len(steps))
    for drop, distance in zip(drops, _DISTANCES, strict=True):
        drop[rows] = log_density - target(point + distance * steps[rows]).log_density
        # A direction in which the density increases again leads to another mode.
        drops[:, drop < previous - 0.5] = np.inf
        rows, previous = np.flatnonzero(drop < np.log(_DISTANCES[-1] / _MIN_TAIL_MASS)), drop
        if not rows.size:
            break
    masses = (_DISTANCES[:, None] * np.exp(-drops))[_DISTANCES >= _MIN_TAIL_LENGTH]
    is_heavy = (masses > _MIN_TAIL_MASS).any(axis=0).reshape(2, -1).any(axis=0)
    axes = np.setdiff1d(np.flatnonzero(is_heavy), target.reparameterization.asinh.axes)
    return AsinhTransform(axes, point[axes], _LINEAR_WIDTHS * widths[axes])
