"""The efficiency and coverage of a proposal, estimated from draws already evaluated."""

from dataclasses import dataclass

import numpy as np

from marglik.numerics.arrays import Array
from marglik.proposals.blend import Blend
from marglik.proposals.weighted_sample import WeightedSample

# A point whose log weight exceeds log Z by this much is undercovered by the proposal.
MAX_COVERED_LOG_RATIO = 4.5
_MAX_RATIO = 1000.0
_GAP_DRAW_COUNT = 10


@dataclass(frozen=True, slots=True)
class ProposalQuality:
    relative_variance: float  # of the importance weights
    uncovered_mass: float  # where a final sample would rarely have a draw


def compute_log_ratios(proposal: Blend, points: Array, log_density: Array, log_z: float) -> Array:
    """Return the log importance weights under `proposal`, less `log_z`."""
    log_proposal = np.maximum(proposal.compute_log_density(points), -1e300)
    return log_density - max(log_z, -1e300) - log_proposal


def assess_proposal(proposal: Blend, sample: WeightedSample, nominal_se: float) -> ProposalQuality:
    log_z, sample = sample.log_total_weight, sample[sample.weights > 1e-12]
    if not len(sample):
        return ProposalQuality(_MAX_RATIO, 1.0)
    log_ratios = compute_log_ratios(proposal, sample.points, sample.log_density, log_z)
    ratios = np.exp(np.minimum(log_ratios, 50))
    variance = max(float(sample.weights @ np.minimum(ratios, _MAX_RATIO)) - 1, 0.05)
    # One draw with this ratio would move the final estimate by its whole standard error.
    limit = np.clip(variance / nominal_se, 40, _MAX_RATIO)
    return ProposalQuality(variance, float(sample.weights @ (ratios > limit)))


def estimate_unreached_mass(sample: WeightedSample, max_log_density: float) -> float:
    """Estimate the mass at densities that the optimizer reaches and the draws do not.

    In the neck of a funnel a proposal can fail so abruptly that no weight shows it. The mass of
    the last draws before such a gap in the sorted log densities is the only sign of the rest.
    """
    ndim, order = sample.points.shape[1], np.argsort(-sample.log_density)
    levels = np.append(max(max_log_density, sample.log_density.max()), sample.log_density[order])
    mass_above = np.append(0, np.cumsum(sample.weights[order]))
    with np.errstate(invalid="ignore"):
        is_sparse = levels[:-_GAP_DRAW_COUNT] - levels[_GAP_DRAW_COUNT:] > 5 + ndim / 2
    starts = np.flatnonzero(is_sparse & (mass_above[:-_GAP_DRAW_COUNT] < 0.1))
    # The spread of the log density at one depth of the neck blurs where the draws end.
    ends = np.searchsorted(-levels[1:], 2 + ndim / 4 - levels[starts + _GAP_DRAW_COUNT])
    return float((mass_above[ends] - mass_above[starts]).max(initial=0.0))
