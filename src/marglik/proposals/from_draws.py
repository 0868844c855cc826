"""Fit a proposal to posterior draws whose log densities are known."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from marglik.numerics.arrays import Array, Indices, Mask
from marglik.numerics.weights import normalize_log_weights
from marglik.proposals.em import fit_clusters, merge_duplicate_points
from marglik.proposals.fitting import merge_connected_clusters, refine_mixture
from marglik.proposals.hierarchical import fit_hierarchical_maps
from marglik.proposals.mixture import Mixture
from marglik.proposals.normals import (
    fit_minimum_norm_update,
    fit_to_gradients,
    fit_to_log_densities,
    fit_to_moments,
)
from marglik.proposals.ordering import align_to_model_axes
from marglik.proposals.training import train_map
from marglik.proposals.triangular import TriangularMap, initialize_coefficients
from marglik.proposals.weighted_sample import WeightedSample

# Below this variance of log p - log q, no further proposal is fitted.
EXACT_FIT_VARIANCE = 0.01
# Below these, the long map training is skipped. It is cheap up to MAX_LOW_NDIM dimensions.
GOOD_FIT_VARIANCE, LOW_NDIM_GOOD_FIT_VARIANCE, MAX_LOW_NDIM = 0.2, 0.03, 12
POOR_FIT_VARIANCE = 1.0
QUICK_ITERATIONS = 20
MAX_SPLITS = 6
MAX_MAPPED_NDIM = 60
MAX_CLUSTERED_NDIM = 120
# With fewer draws per dimension, a map fits one of several modes no better than a normal.
MIN_DRAWS_PER_DIMENSION = 30


@dataclass(frozen=True, slots=True)
class EvaluatedDraws:
    """Equally weighted draws, with their log densities and optional gradients."""

    points: Array
    log_density: Array
    gradients: Array | None = None

    def __getitem__(self, rows: Indices | Mask | slice) -> EvaluatedDraws:
        gradients = None if self.gradients is None else self.gradients[rows]
        return EvaluatedDraws(self.points[rows], self.log_density[rows], gradients)


class _ProposalSelector:
    """Keeps the proposal that predicts some held-out draws best.

    The variance of log p - log q would be a poor score: it ignores mass beyond a hard boundary.
    """

    def __init__(self, validation: EvaluatedDraws, first: Sequence[Mixture]) -> None:
        self._holdout, self._score, self.best, self.log_ratio_variance = (
            validation,
            -np.inf,
            first[0],
            np.inf,
        )
        self.consider_candidates(*first)

    def consider_candidates(self, *proposals: Mixture) -> None:
        for proposal in proposals:
            log_q = proposal.log_density(self._holdout.points)
            if log_q.mean() > self._score:
                self._score, self.best = log_q.mean(), proposal
                self.log_ratio_variance = float(np.var(log_q - self._holdout.log_density))


@dataclass(frozen=True, slots=True)
class _FitSteps:
    """Which of the expensive fitting steps to run."""

    clusters: bool = True
    quick_map: bool = True


def fit_folds(
    draws: EvaluatedDraws,
    folds: Iterable[tuple[Indices, Indices, Indices]],
    rng: np.random.Generator,
) -> list[Mixture]:
    """Fit a proposal for each fold, skipping the steps that did not improve the first."""
    (training, _, validation), *others = folds
    first, steps = _fit_proposal(draws[training], draws[validation], _FitSteps(), rng)
    return [
        first,
        *(
            _fit_proposal(draws[fit], draws[validation], steps, rng)[0]
            for fit, _, validation in others
        ),
    ]


@np.errstate(all="ignore")
def _fit_proposal(
    training: EvaluatedDraws, validation: EvaluatedDraws, steps: _FitSteps, rng: np.random.Generator
) -> tuple[Mixture, _FitSteps]:
    """Fit increasingly flexible proposals to `training` until one fits `validation`."""
    points, weights = merge_duplicate_points(training.points, np.ones(len(training.points)))
    n, d = points.shape
    can_fit_map = d <= MAX_MAPPED_NDIM and n >= 30 + 6 * d
    selector = _ProposalSelector(
        validation, [Mixture.from_masses([fit]) for fit in fit_to_moments(points, weights)]
    )
    single_normal = modes = selector.best
    selector.consider_candidates(*_refit_to_log_densities(single_normal, training))
    if selector.log_ratio_variance > EXACT_FIT_VARIANCE and not can_fit_map:
        selector.consider_candidates(
            *(Mixture.from_masses([fit]) for fit in fit_hierarchical_maps(points, weights))
        )
    if (
        selector.log_ratio_variance > EXACT_FIT_VARIANCE
        and d <= MAX_CLUSTERED_NDIM
        and steps.clusters
    ):
        clusters = _split_into_clusters(single_normal, points, weights, rng)
        if len(clusters.components) > 1:
            selector.consider_candidates(clusters, *_refit_to_log_densities(clusters, training))
            modes = merge_connected_clusters(clusters, points, weights)
    if selector.log_ratio_variance <= EXACT_FIT_VARIANCE or not can_fit_map:
        return selector.best, steps
    sample, held_out = (
        WeightedSample.from_posterior(k.points, k.log_density) for k in (training, validation)
    )
    if len(modes.components) > 1:
        if n * modes.weights.max() >= MIN_DRAWS_PER_DIMENSION * d:
            selector.consider_candidates(refine_mixture(modes, sample, rng))
        return selector.best, steps
    if steps.quick_map:
        axes = align_to_model_axes(single_normal.components[0].frame, points, weights)
        start = TriangularMap(axes, initialize_coefficients(d, rng))
        subsample = slice(None, None, 1 + len(sample) // (2000 + 100 * d))
        quick = train_map(
            start, sample[subsample], held_out[subsample][::2], QUICK_ITERATIONS, 0.05, 0.0
        )[0]
        selector.consider_candidates(Mixture.from_masses([quick]))
    quick_is_good = selector.log_ratio_variance <= GOOD_FIT_VARIANCE
    if selector.log_ratio_variance > (
        LOW_NDIM_GOOD_FIT_VARIANCE if d <= MAX_LOW_NDIM else GOOD_FIT_VARIANCE
    ):
        selector.consider_candidates(refine_mixture(modes, sample, rng))
    # Later folds also fit clusters unless a single map fits well.
    clustered = len(selector.best.components) > 1 or selector.log_ratio_variance > POOR_FIT_VARIANCE
    return selector.best, _FitSteps(clustered, quick_is_good)


def _split_into_clusters(
    single_normal: Mixture, points: Array, weights: Array, rng: np.random.Generator
) -> Mixture:
    clusters = single_normal
    for _ in range(MAX_SPLITS):
        before, clusters = len(clusters.components), fit_clusters(points, weights, clusters, rng)
        if len(clusters.components) <= before:
            break
    return clusters


def _refit_to_log_densities(mixture: Mixture, draws: EvaluatedDraws) -> list[Mixture]:
    """Refit each normal to the log densities of the draws assigned to it, and to any gradients."""
    _, distinct = np.unique(draws.points.sum(axis=1), return_index=True)
    draws = draws[np.sort(distinct)]
    responsibilities = mixture.compute_responsibilities(draws.points)
    frames = [component.frame for component in mixture.components]
    fits = [
        fit_to_log_densities(
            frame, draws.points[rows], (draws.log_density + np.log(responsibility))[rows]
        )
        if (rows := responsibility > 0.9).any()
        else None
        for frame, responsibility in zip(frames, responsibilities, strict=True)
    ]
    candidates = []
    if refitted := [k for k, fit in enumerate(fits) if fit is not None]:
        mixture_weights = mixture.weights.copy()
        log_masses = np.array([fit[1] for fit in fits if fit is not None])
        mixture_weights[refitted] = mixture_weights[refitted].sum() * normalize_log_weights(
            log_masses
        )
        components = [
            frame if fit is None else fit[0] for frame, fit in zip(frames, fits, strict=True)
        ]
        candidates.append(Mixture.from_masses(components, mixture_weights))
    if len(frames) == 1 and (
        updated := fit_minimum_norm_update(frames[0], draws.points, draws.log_density)
    ):
        candidates.append(Mixture.from_masses([updated]))
    if len(frames) == 1 and draws.gradients is not None:
        candidates += [
            Mixture.from_masses([fit])
            for fit in fit_to_gradients(frames[0], draws.points, draws.gradients)
        ]
    return candidates
