"""Test that draws come from a density, by weighting them and a proposal's draws to one target."""

from dataclasses import dataclass

import numpy as np
from scipy import special

from marglik.estimators.nested import estimate_volume_variance
from marglik.numerics.arrays import Array
from marglik.numerics.diagnostics import estimate_chain_ess
from marglik.numerics.weights import compute_kish_ess

# The mean squared z-score rarely exceeds this for independent draws of the density.
MAX_MEAN_SQUARE = 2.5
_COLUMN_BATCH_SIZE = 128
_N_MEAN_SQUARE_TERMS = 24


@dataclass(frozen=True, slots=True)
class Discrepancy:
    """The z-scores of two samples' differences in each column's location and spread."""

    max_z_score: float
    column: int
    mean_square: float  # of the z-scores

    @property
    def inflation_factor(self) -> float:
        """The factor on the standard error for hidden autocorrelation, as in a shuffled chain."""
        return float(np.sqrt(self.mean_square)) if self.mean_square > MAX_MEAN_SQUARE else 1.0


def measure_discrepancy(
    features: Array,
    weights: Array,
    other_features: Array,
    other_weights: Array,
    nested_levels: Array | None = None,
) -> Discrepancy:
    """Compare two weighted samples that should follow one density.

    `features` (n, k) go with `weights` (chains, draws) and may be autocorrelated. The other sample
    is independent. Each set of weights has a mean of one. `nested_levels` (n,) are the log
    densities, if the first sample is from a nested run.
    """
    if not other_weights.any():
        return Discrepancy(0.0, 0, 0.0)
    maximum, squares = (0.0, 0), []
    stride = 1 + 2 * features.shape[1] // _N_MEAN_SQUARE_TERMS
    weight_efficiency = compute_kish_ess(weights.ravel()) / weights.size
    for start in range(0, features.shape[1], _COLUMN_BATCH_SIZE):
        block = slice(start, start + _COLUMN_BATCH_SIZE)
        low, centre, high = np.quantile(
            features[:: 1 + len(features) // 1000, block], [0.16, 0.5, 0.84], axis=0
        )
        scale = np.where(high > low, (high - low) / 2, 1.0)
        influences, difference = _compute_influences(
            (features[:, block] - centre) / scale, weights.ravel()
        )
        other_influences, other_means = _compute_influences(
            (other_features[:, block] - centre) / scale, other_weights
        )
        difference = np.abs(difference - other_means)
        variance, other_variance = (
            np.square(influences).mean(axis=0),
            np.square(other_influences).mean(axis=0) / len(other_influences),
        )
        # Autocorrelation can only reduce a z-score, so it is estimated only for the largest
        # and for every `stride`-th column.
        iid_z_scores = difference / np.sqrt(variance / len(influences) + other_variance + 1e-300)
        for column in np.argsort(-iid_z_scores):
            if column % stride and iid_z_scores[column] <= maximum[0]:
                continue
            ess = float(estimate_chain_ess(influences[:, column].reshape(weights.shape)))
            volume_variance = estimate_volume_variance(nested_levels, influences[:, column])
            t = difference[column] / np.sqrt(
                variance[column] / ess + volume_variance + other_variance[column] + 1e-300
            )
            # The variance is itself estimated, from about this many independent batches.
            dof = (
                max(weight_efficiency * ess / 4, 3)
                if ess < 0.8 * len(influences)
                else weight_efficiency * ess
            )
            z_score = min(t, -special.ndtri(special.stdtr(dof, -t)))
            maximum = max(maximum, (float(z_score), start + int(column) % len(centre)))
            squares += [] if column % stride else [t**2]
    return Discrepancy(*maximum, float(np.mean(squares)))


def _compute_influences(standardized: Array, weights: Array) -> tuple[Array, Array]:
    """Return each draw's influence on bounded location and spread statistics, and their means."""
    location = np.tanh(np.nan_to_num(standardized) / 2)
    values = np.hstack([location, location**2])
    means = weights @ values / len(weights)
    return (values - means) * weights[:, None], means
