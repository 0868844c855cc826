"""Two-phase sampling with a ratio estimator (Cochran, Sampling Techniques, 1977, chapter 12).

Phase one is a large importance sample of the surrogate. Phase two evaluates the model at a random
subsample, and estimates the ratio of the model's integral to the surrogate's. The estimate is
consistent whatever the surrogate is: a poor one only increases the variance. A normalized
approximation of the surrogate is a control variate for phase one.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from marglik.numerics.arrays import Array, as_array
from marglik.numerics.weights import (
    compute_kish_ess,
    logmeanexp,
    normalize_log_weights,
    resample_systematic,
)
from marglik.proposals.em import fit_clusters, run_em
from marglik.proposals.mixture import Mixture
from marglik.proposals.weighted_sample import WeightedSample
from marglik.surrogate.defensive_proposal import make_defensive_proposal
from marglik.surrogate.density import SurrogateDensity

# Phase two draws from the surrogate, the tempered surrogate and the heavy-tailed proposal.
_SELECTION_FRACTIONS = np.array([0.45, 0.4, 0.15])
_MAX_COMPONENTS = 6
_SMALL_SAMPLE_SIZE = 20
_PILOT_WEIGHT = 3  # a pilot's draws come with points that seek the surrogate's edge


@dataclass(frozen=True, slots=True)
class Pool:
    """The points of phase one, weighted to the surrogate and to its upper confidence bound."""

    conservative: WeightedSample
    optimistic: WeightedSample

    @property
    def tempered(self) -> WeightedSample:
        """A wider density, whose overlap with the surrogate is similar in every dimension."""
        sample = self.optimistic
        temperature = 1 + 2 / np.sqrt(sample.points.shape[1])
        return replace(sample, log_density=sample.log_density / temperature)

    @property
    def selection_probabilities(self) -> Array:
        """The probability of each point in one draw of phase two."""
        size = len(self.conservative)
        tempered = self.tempered.truncate_weights(size / 20).weights
        densities = np.stack([self.conservative.weights, tempered, np.full(size, 1 / size)])
        return as_array(_SELECTION_FRACTIONS @ densities)

    @property
    def unexplored_share(self) -> float:
        """The mass, relative to the surrogate's, that only its upper confidence bound has."""
        excess = self.optimistic.log_density > self.conservative.log_density + 1
        log_weights = (self.optimistic.log_density - self.optimistic.log_proposal)[excess]
        return float(np.exp(np.minimum(log_weights - self.conservative.log_total_weight, 0)).sum())


def draw_pool(
    surrogate: SurrogateDensity, mixture: Mixture, size: int, rng: np.random.Generator
) -> Pool:
    """Return an importance sample of `surrogate` from `mixture`, with heavy tails added."""
    proposal = make_defensive_proposal(mixture, surrogate.history.evaluator.target.interval_axes)
    points = proposal.sample(size, rng)
    log_proposal = proposal.log_density(points)
    return Pool(
        *(WeightedSample(points, bound, log_proposal) for bound in surrogate.predict(points))
    )


def refit_mixture(mixture: Mixture, pool: Pool, rng: np.random.Generator) -> tuple[Mixture, Array]:
    """Return `mixture` fitted to the tempered `pool`, and unweighted draws from the latter."""
    weights = pool.tempered.truncate_weights(100 + 20 * mixture.ndim).weights
    points = pool.optimistic.points[weights > 0]
    weights = weights[weights > 0]
    if len(mixture.components) < _MAX_COMPONENTS and compute_kish_ess(weights) < 0.6 * len(weights):
        mixture = fit_clusters(points, weights, mixture, rng)
    else:
        mixture = run_em(mixture, points, weights, 2)
    return mixture, points[resample_systematic(weights, 500, rng)]


def fit_control_density(mixture: Mixture, pool: Pool) -> Mixture:
    """Return `mixture` fitted to the surrogate itself. It must be applied to another pool."""
    weights = pool.conservative.truncate_weights(100 + 20 * mixture.ndim).weights
    return run_em(mixture, pool.conservative.points[weights > 0], weights[weights > 0], 4)


@dataclass(frozen=True, slots=True)
class TwoPhaseSample:
    """Log importance weights from both phases."""

    pool_log_weights: Array  # of the surrogate, in phase one
    surrogate_log_weights: Array  # of the surrogate, in phase two
    log_weights: Array  # of the model, at the same points
    unexplored_share: float  # mass that may lie where phase two rarely samples, relative to Z
    pool_controls: Array  # a control variate with expectation zero, at each point of phase one
    pilot_count: int = 0  # earlier draws of phase two, to which the surrogate was then fitted

    @classmethod
    def concatenate(cls, samples: Sequence[TwoPhaseSample]) -> TwoPhaseSample:
        """Join independent samples of one surrogate."""
        return cls(
            np.concatenate([sample.pool_log_weights for sample in samples]),
            np.concatenate([sample.surrogate_log_weights for sample in samples]),
            np.concatenate([sample.log_weights for sample in samples]),
            float(np.mean([sample.unexplored_share for sample in samples])),
            np.concatenate([sample.pool_controls for sample in samples]),
        )

    @property
    def _pool_terms(self) -> Array:
        """Phase one's weights over their mean, minus their regression on the control variate."""
        terms = len(self.pool_controls) * normalize_log_weights(self.pool_log_weights)
        deviations = self.pool_controls - self.pool_controls.mean()
        slope = np.clip(terms @ deviations / (deviations @ deviations + 1e-300), 0, 1)
        corrected = as_array(terms - slope * self.pool_controls)
        return corrected if corrected.mean() > 0 else terms

    @property
    def log_z(self) -> float:
        log_ratio = logmeanexp(self.log_weights) - logmeanexp(self.surrogate_log_weights)
        return logmeanexp(self.pool_log_weights) + math.log(self._pool_terms.mean()) + log_ratio

    @property
    def influences(self) -> Array:
        """The first-order effect of each evaluation on `log_z`."""
        weights = normalize_log_weights(self.log_weights)
        return weights - normalize_log_weights(self.surrogate_log_weights)

    @property
    def relative_variance(self) -> float:
        """The variance that phase two adds to `log_z`, times its size."""
        return len(self.log_weights) * float(self.influences @ self.influences)

    @property
    def se(self) -> float:
        pool_terms = self._pool_terms
        pool_variance = pool_terms.var() / pool_terms.mean() ** 2 / len(pool_terms)
        influences = self.influences
        # The residuals are skewed, so a small sample's variance is usually too low.
        skew_weight = min(_SMALL_SAMPLE_SIZE / len(influences), 1)
        variance = influences @ influences + skew_weight * np.abs(influences).max() ** 2
        # An error of one half is assumed in a region that no draw reached, here or in a pilot.
        variance += (0.5 / (len(influences) + _PILOT_WEIGHT * self.pilot_count)) ** 2
        # The regression is overconfident where it extrapolates along a ridge. Phase two reveals
        # that only if the region has a share of a few percent.
        unexplored_error = min(5 * self.unexplored_share, self.unexplored_share + 0.02)
        return float(np.sqrt(pool_variance + variance + unexplored_error**2))


def evaluate_subsample(
    surrogate: SurrogateDensity,
    pool: Pool,
    size: int,
    rng: np.random.Generator,
    control_density: Mixture | None = None,
) -> TwoPhaseSample:
    """Evaluate the model at `size` independent draws from `pool`, in one batch."""
    sample, probabilities = pool.conservative, pool.selection_probabilities
    rows = rng.choice(len(sample), size, p=probabilities / probabilities.sum())
    log_proposal = sample.log_proposal[rows] + np.log(len(sample) * probabilities[rows])
    controls = np.zeros(len(sample))
    if control_density is not None:
        log_ratios = control_density.log_density(sample.points) - sample.log_proposal
        controls = np.expm1(np.nan_to_num(log_ratios, nan=-np.inf))
    return TwoPhaseSample(
        sample.log_density - sample.log_proposal,
        sample.log_density[rows] - log_proposal,
        surrogate.history.evaluate(sample.points[rows]) - log_proposal,
        pool.unexplored_share,
        controls,
    )
