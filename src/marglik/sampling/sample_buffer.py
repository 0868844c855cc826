"""Recent draws from several proposals, weighted as one sample from their mixture."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from marglik.numerics.arrays import Array
from marglik.numerics.weights import compute_kish_ess, logsumexp
from marglik.proposals.blend import Blend
from marglik.proposals.weighted_sample import WeightedSample
from marglik.runtime.evaluations import Evaluations

# Older batches are discarded, so that the cost of a round does not grow with the run.
_MAX_BATCH_COUNT = {True: 5, False: 3}


@dataclass(frozen=True, slots=True, eq=False)
class Batch:
    """`draw_count` draws from `proposal`.

    A large batch is thinned: a draw whose log weight is below `log_threshold` was kept with a
    probability proportional to its weight.
    """

    draws: Evaluations
    proposal: Blend
    draw_count: int
    log_threshold: float = -np.inf

    def compute_log_intensity(self, draws: Evaluations) -> Array:
        """Return the log of the expected number of kept draws per unit volume."""
        log_density = self.proposal.compute_log_density(draws.points)
        if self.log_threshold > -np.inf:
            log_density = np.minimum(log_density, draws.log_density - self.log_threshold)
        return np.asarray(np.log(self.draw_count) + log_density)


def _make_sample(draws: Evaluations, log_source: Array) -> WeightedSample:
    # A draw beyond the range of floating point has no weight.
    return WeightedSample(draws.points, draws.log_density, log_source)[np.isfinite(log_source)]


@dataclass(frozen=True, eq=False)
class SampleBuffer:
    """The last few batches, as one weighted sample.

    If `is_balanced`, each draw is weighted against every batch's proposal (Veach and Guibas,
    1995). A flexible proposal overfits the earlier draws, which biases such weights downward, so
    otherwise each draw is weighted against its own proposal, and recent batches count most.
    """

    is_balanced: bool = True
    batches: tuple[Batch, ...] = ()
    # Element j holds the log intensities at the draws of batch j, ending with its own.
    log_intensities: tuple[Array, ...] = ()

    def append(self, batch: Batch) -> SampleBuffer:
        kept = slice(1 - _MAX_BATCH_COUNT[self.is_balanced], None)
        batches, known = (*self.batches[kept], batch), self.log_intensities[kept]
        if self.is_balanced:
            known = tuple(
                np.vstack([rows[kept], batch.compute_log_intensity(old.draws)])
                for old, rows in zip(batches, known, strict=False)
            )
        sources = batches if self.is_balanced else [batch]
        newest = np.array([source.compute_log_intensity(batch.draws) for source in sources])
        return SampleBuffer(self.is_balanced, batches, (*known, newest))

    @cached_property
    def sample(self) -> WeightedSample:
        log_source = logsumexp(np.hstack(self.log_intensities))
        if not self.is_balanced:
            counts = np.array([len(batch.draws) for batch in self.batches])
            weights = counts * 2.0 ** np.arange(len(counts))
            log_source -= np.repeat(np.log(weights / weights.sum()), counts)
        return _make_sample(
            Evaluations.concatenate([batch.draws for batch in self.batches]), log_source
        )

    @cached_property
    def test_sample(self) -> WeightedSample:
        """The draws by which to assess a proposal: those that it cannot have overfitted."""
        if self.is_balanced:
            return self.sample
        return _make_sample(self.batches[-1].draws, self.log_intensities[-1][0])

    @property
    def log_z(self) -> float:
        return self.sample.log_total_weight if self.batches else -np.inf

    @property
    def effective_size(self) -> float:
        return compute_kish_ess(self.sample.weights) if self.batches else 0.0


def merge_chain_draws(
    sample: WeightedSample, chains: Evaluations, fraction: float
) -> WeightedSample:
    """Return a training sample in which MCMC draws have `fraction` of the weight.

    They may have missed mass in an unknown proportion, so they never assess a proposal.
    """
    chain_source = chains.log_density + np.log(len(chains) / fraction)
    if sample.log_total_weight == -np.inf:
        return WeightedSample(chains.points, chains.log_density, chain_source)
    sample = sample.truncate_weights(50)
    return WeightedSample(
        np.vstack([sample.points, chains.points]),
        np.concatenate([sample.log_density, chains.log_density]),
        np.concatenate(
            [sample.log_proposal - np.log1p(-fraction), chain_source - sample.log_total_weight]
        ),
    )
