"""The record that proposal adaptation passes from one round to the next."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from marglik.numerics.arrays import Array, Indices
from marglik.proposals.affine import Affine
from marglik.proposals.blend import Blend
from marglik.proposals.em import label_connected_components
from marglik.proposals.fitting import merge_connected_clusters
from marglik.proposals.mixture import Mixture
from marglik.proposals.student_mixture import (
    add_student_tails,
)
from marglik.proposals.weighted_sample import WeightedSample
from marglik.runtime.evaluations import Evaluations
from marglik.sampling.local_modes import LocalMode
from marglik.sampling.population_moves import PopulationKernel
from marglik.sampling.proposal_quality import (
    MAX_COVERED_LOG_RATIO,
    ProposalQuality,
    assess_proposal,
    compute_log_ratios,
    estimate_unreached_mass,
)
from marglik.sampling.sample_buffer import SampleBuffer
from marglik.sampling.settings import AdaptationSettings
from marglik.sampling.transformed_target import PriorDensity, TransformedTarget

_VARIANCE_ROUND_COUNT = 3


@dataclass(frozen=True, slots=True)
class Replicate:
    """The particles of an independent SMC run, and that run's estimate of log Z."""

    particles: Evaluations
    log_z: float


@dataclass(frozen=True, eq=False)
class Adaptation:
    """A proposal, and the recent draws that assess it.

    The proposal has up to two mixtures. `maps` has one normal or transport map for each separate
    region. `students`, fitted after SMC, has many Student t components and can take any shape.
    """

    target: TransformedTarget
    settings: AdaptationSettings
    kernel: PopulationKernel
    maps: Mixture | None = None
    students: Mixture | None = None
    map_weight: float = 0.5
    prior_weight: float = 0.0
    buffer: SampleBuffer = field(default_factory=SampleBuffer)
    # Recent states of the chains that seek undercovered mass; later fits must keep covering it.
    chain_states: tuple[Evaluations, ...] = ()
    populations: tuple[Evaluations, ...] = ()  # independent SMC runs that found missed mass
    missed_mass: float | None = None  # according to the last independent run, if there was one
    replicate: Replicate | None = None  # that run, for as long as no proposal is fitted to it
    stall_count: int = 0  # rounds that did not reduce the cost
    recent_variances: tuple[float, ...] = ()  # relative variances of the last rounds' weights
    size_factor: int = 1  # grows while the weights vary greatly
    max_log_density: float = -np.inf  # that any optimizer run reached
    log_z_change: float = 0.0  # caused by the last batch
    is_stable: bool = True  # whether that change was within its noise
    is_verified: bool = False  # whether a search found no undercovered mass

    @property
    def mixture(self) -> Mixture:
        """The mixture that describes the posterior's regions."""
        mixture = self.students or self.maps
        assert mixture is not None
        return mixture

    @property
    def is_normal(self) -> bool:
        """Whether the proposal is a mixture of normals."""
        return not self.students and all(isinstance(c, Affine) for c in self.mixture.components)

    @property
    def has_missed_mass(self) -> bool:
        return (self.missed_mass or 0) > self.settings.max_missed_mass

    @property
    def batch_size(self) -> int:
        size = 600 + 60 * self.target.ndim + 50 * len(self.mixture.components)
        return 256 * round(self.settings.batch_factor * min(size, 6000) / 256 + 0.25)

    def make_proposal(self, tail_fraction: float) -> Blend:
        maps = (self.maps.add_defensive_components(tail_fraction),) if self.maps else ()
        students = (add_student_tails(self.students, tail_fraction),) if self.students else ()
        weights: tuple[float, ...] = (
            (self.map_weight, 1 - self.map_weight) if maps and students else (1.0,)
        )
        if not self.prior_weight:
            return Blend((*maps, *students), weights)
        weights = (*np.multiply(weights, 1 - self.prior_weight), self.prior_weight)
        return Blend((*maps, *students, PriorDensity(self.target)), weights)

    @cached_property
    def proposal(self) -> Blend:
        return self.make_proposal(self.settings.final_tail_fraction)

    @cached_property
    def quality(self) -> ProposalQuality:
        return assess_proposal(self.proposal, self.buffer.test_sample, self.settings.nominal_se)

    @property
    def predicted_variance(self) -> float:
        """The relative variance to plan for. One batch rarely shows the tail of the weights."""
        recent = self.recent_variances[-_VARIANCE_ROUND_COUNT:]
        is_heavy_tailed = self.size_factor > 1 and bool(recent)
        return max(self.quality.relative_variance, float(np.mean(recent)) if is_heavy_tailed else 0)

    @cached_property
    def unreached_mass(self) -> float:
        # An earlier batch's outlier from deep in a neck would hide the gap above the other draws.
        return self.estimate_unreached_mass(self.buffer.test_sample)

    @property
    def has_neck(self) -> bool:
        """Whether mass may lie at densities that the draws do not reach."""
        return self.unreached_mass > self.settings.max_unreached_mass

    def estimate_unreached_mass(self, sample: WeightedSample) -> float:
        # On a rugged landscape, the highest densities belong to narrow modes without mass.
        if self.kernel.is_rugged:
            return 0.0
        return estimate_unreached_mass(sample, self.max_log_density)

    @cached_property
    def is_at_numerical_limit(self) -> bool:
        """Whether the posterior lies where floating point fails, so that no proposal can help."""
        sample = self.buffer.test_sample
        points = self.target.to_target(sample.points[np.argsort(-sample.weights)[:20]])
        return bool(self.target.evaluator.target.is_at_boundary(points).all())

    def compute_log_ratios(self, points: Array, log_density: Array) -> Array:
        return compute_log_ratios(self.proposal, points, log_density, self.buffer.log_z)

    def find_regions(self) -> Indices:
        """Label the components of `mixture` so that those that share mass have one label."""
        sample = self.buffer.sample
        return label_connected_components(
            self.mixture.compute_responsibilities(sample.points), sample.weights
        )

    def fit_region_normals(self) -> Mixture:
        """Return one normal for each region."""
        sample = self.buffer.sample.truncate_weights(100)
        return merge_connected_clusters(self.mixture, sample.points, sample.weights)

    def find_undercovered_modes(self, modes: Sequence[LocalMode]) -> list[LocalMode]:
        centers = np.reshape([mode.normal.center for mode in modes], (-1, self.target.ndim))
        log_ratios = self.compute_log_ratios(centers, np.array([m.log_density for m in modes]))
        return [modes[row] for row in np.flatnonzero(log_ratios > MAX_COVERED_LOG_RATIO).tolist()]
