"""Estimate each hypothesis's evidence as a constrained integral over a constrained prior mass.

The integral comes from the fraction of posterior draws that satisfy the constraint where that is
precise (Klugkist, Kato and Hoijtink 2005, Statistica Neerlandica 59, 57-69), and otherwise from a
run on the constrained target.
"""

import math
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from marglik.errors import InputError, UnreliableEstimate
from marglik.hypotheses.constrained_target import ConstrainedTarget
from marglik.hypotheses.feasible_points import sample_feasible_points
from marglik.methods.run import run_target
from marglik.model.search_hints import convert_start_points
from marglik.numerics.arrays import Array, Mask, as_array
from marglik.numerics.weights import compute_kish_ess
from marglik.results.draws import Draws
from marglik.results.evidence import Evidence
from marglik.runtime.options import EvidenceOptions

_PRIOR_BATCH_SIZE = 4000
_MAX_PRIOR_VALUES = 4_000_000
_MIN_COUNTED_DRAWS = 100  # the normal approximation of a count's error needs this many
_MAX_COUNT_SE_RATIO = 2.5  # to target_se; integration has about 1.4, with z's own error
_START_POINT_COUNT = 4
_MAX_DISAGREEMENT = 6.0  # in standard errors


@dataclass(frozen=True, slots=True)
class Hypothesis:
    """A model and its prior, each restricted to one constraint."""

    joint: ConstrainedTarget
    prior: ConstrainedTarget


def derive_run_options(options: EvidenceOptions, index: int) -> EvidenceOptions:
    """Return the options of run `index`, where run 0 is the unconstrained model's."""
    if options.checkpoint:
        options = replace(options, checkpoint=f"{os.fspath(options.checkpoint)}.{index + 1}")
    if index:
        options = replace(
            options, method="auto", start=None, exchangeable=None, assume_unimodal=False
        )
    return options


def spawn_seed(seed: int | None, *key: int) -> np.random.SeedSequence | None:
    """Return an independent stream. Without `seed`, a run takes the one in its checkpoint."""
    return None if seed is None else np.random.SeedSequence(seed, spawn_key=(2**29, *key))


def estimate_hypotheses(
    hypotheses: Mapping[str, Hypothesis], z: Evidence, options: EvidenceOptions, seed: int | None
) -> tuple[list[Evidence], Array]:
    """Return the evidence of each hypothesis followed by `z`, and the covariance of log Z."""
    sample = None if z.draws is None else _PosteriorSample(z, z.draws.weighted)
    results: list[Evidence] = []
    # Each log Z's error is z's error if it was counted, plus a linear function of the draws.
    influences = np.zeros((len(hypotheses) + 1, len(sample.weights) if sample else 0))
    is_counted = np.append(np.zeros(len(hypotheses)), 1)
    own_variances = np.zeros(len(hypotheses) + 1)
    for index, (name, hypothesis) in enumerate(hypotheses.items()):
        joint, run_options = hypothesis.joint, derive_run_options(options, index + 1)
        count = sample.count_feasible(joint) if sample else None
        try:
            log_mass, mass_se = _estimate_prior_mass(
                hypothesis.prior, run_options.target_se, spawn_seed(seed, index + 1, 1)
            )
            if (
                sample
                and count
                and sample.is_precise(count, joint, _MAX_COUNT_SE_RATIO * options.target_se)
            ):
                result = sample.select_draws(count, joint)
                influences[index], is_counted[index] = count.influence, 1
                own_variances[index] = count.unseen_variance
            else:
                run_options = replace(run_options, start=_find_start_points(joint, z.draws))
                result = run_target(joint, run_options, spawn_seed(seed, index + 1))
                _require_consistent(result, z, joint, count)
                own_variances[index] = result.se**2
        except UnreliableEstimate as error:
            raise UnreliableEstimate(f"Hypothesis {name!r}: {error}", error.estimate) from None
        own_variances[index] += mass_se**2
        log_weights = None if result.log_weights is None else result.log_weights - log_mass
        results.append(replace(result, log_z=result.log_z - log_mass, log_weights=log_weights))
    covariance = np.diag(own_variances) + z.se**2 * np.outer(is_counted, is_counted)
    if sample:
        cross = np.outer(influences @ sample.compute_log_z_influence(), is_counted)
        covariance += influences @ influences.T + cross + cross.T
    errors = np.sqrt(np.diag(covariance)).tolist()
    return [*(replace(r, se=se) for r, se in zip(results, errors, strict=False)), z], covariance


@dataclass(frozen=True, slots=True)
class _Count:
    """The posterior probability of a constraint, from weighted draws."""

    is_feasible: Mask
    fraction: float
    influence: Array  # each draw's contribution to the error of log `fraction`
    unseen_variance: float  # keeps the error positive where every draw is feasible

    @property
    def se(self) -> float:
        return math.sqrt(self.influence @ self.influence + self.unseen_variance)


class _PosteriorSample:
    def __init__(self, z: Evidence, draws: Draws) -> None:
        self._z, self._draws = z, draws
        weights = np.ones(len(draws)) if draws.weights is None else draws.weights
        self.weights = weights / weights.sum()

    def count_feasible(self, joint: ConstrainedTarget) -> _Count | None:
        """Return `None` for an equality, for relabeled draws, or if few draws are feasible."""
        constraint, search = joint.surface.constraint, self._z.search
        if len(constraint.equalities) or (search is not None and search.symmetry_order > 1):
            return None
        is_feasible = constraint.check_inequalities(self._draws.values)
        weights = self.weights[is_feasible]
        if not weights.any() or compute_kish_ess(weights) < _MIN_COUNTED_DRAWS:
            return None
        fraction = min(float(weights.sum()), 1.0)
        influence = self.weights * (is_feasible / fraction - 1)
        return _Count(is_feasible, fraction, influence, compute_kish_ess(self.weights) ** -2)

    def is_precise(self, count: _Count, joint: ConstrainedTarget, max_se: float) -> bool:
        # MCMC draws and resampled draws are correlated, and quadrature nodes are not random.
        is_weighted = self._z.method == "importance" and self._draws.weights is not None
        is_independent = is_weighted or self._z.method == "exact"
        # The error of an estimated prior mass is part of z.se, but cancels in a Bayes factor.
        return is_independent and joint.inner.unnormalized_prior is None and count.se <= max_se

    def select_draws(self, count: _Count, joint: ConstrainedTarget) -> Evidence:
        """Return the constrained integral, with the feasible draws as its posterior."""
        return Evidence(
            self._z.log_z + math.log(count.fraction),
            count.se,
            checks=self._z.checks,
            method=self._z.method,
            draws=self._draws.take(np.flatnonzero(count.is_feasible)),
            provenance=joint.provenance,
        )

    def compute_log_z_influence(self) -> Array:
        """Return each draw's contribution to the error of the unconstrained log Z."""
        if self._z.log_weights is None:
            return np.zeros(len(self.weights))
        influence = self.weights - 1 / len(self._z.log_weights)
        # Thinning of a long run inflates the weights of the retained draws.
        return as_array(influence * self._z.se / max(np.linalg.norm(influence), self._z.se))


def _estimate_prior_mass(
    prior: ConstrainedTarget, target_se: float, seed: np.random.SeedSequence | None
) -> tuple[float, float]:
    """Return the log integral of `prior` and its standard error."""
    if prior.has_prior:
        rng, feasible_count, draw_count = np.random.default_rng(seed), 0, 0
        while draw_count * prior.ndim < _MAX_PRIOR_VALUES:
            parameters = prior.to_parameters(prior.sample_prior(_PRIOR_BATCH_SIZE, rng))
            feasible_count += int(prior.surface.constraint.check_inequalities(parameters).sum())
            draw_count += _PRIOR_BATCH_SIZE
            fraction = max(feasible_count, 1) / draw_count
            se = math.sqrt((1 - fraction + 1 / draw_count) / (fraction * draw_count))
            if se <= target_se:
                return math.log(fraction), se
    mass = run_target(prior, EvidenceOptions(target_se=target_se, progress=False), seed)
    return mass.log_z, mass.se


def _find_start_points(joint: ConstrainedTarget, draws: Draws | None) -> Array | None:
    """Return feasible parameters near the unconstrained posterior, which the prior may miss."""
    if draws is None or not joint.ndim:
        return None
    surface, rng = joint.surface, np.random.default_rng(0)
    with suppress(InputError):  # some draws cannot be mapped to the model's coordinates
        rows = rng.integers(len(draws), size=24)
        points = convert_start_points(joint.inner, draws.values[rows, : joint.layout.size])
        mean, sd = points.mean(axis=0), points.std(axis=0) + 1e-12
        feasible = sample_feasible_points(
            surface,
            rng.normal(mean, sd, (200, len(mean)))[:, surface.free_axes],
            lambda candidates: -0.5 * np.square((candidates - mean) / sd).sum(axis=1),
            rng,
        )
        if feasible is not None:
            starts = surface.to_parameters(surface.lift_points(feasible)[0])
            convert_start_points(joint, starts := starts[:_START_POINT_COUNT])
            return starts
    return None


def _require_consistent(
    result: Evidence, z: Evidence, joint: ConstrainedTarget, count: _Count | None
) -> None:
    """Check that an inequality's integral is at most Z, and agrees with any count of draws."""
    if len(joint.surface.constraint.equalities) or joint.inner.unnormalized_prior is not None:
        return
    log_fraction = result.log_z - z.log_z
    tolerance = _MAX_DISAGREEMENT * math.hypot(result.se, z.se) + 0.01
    # A factor of 2 allows for the autocorrelation of MCMC draws.
    is_too_low = count is not None and log_fraction < math.log(count.fraction / 2) - tolerance
    if is_too_low or log_fraction > tolerance:
        raise UnreliableEstimate(
            f"The log of its posterior probability is {log_fraction:.3g} by integration, which "
            "contradicts the unconstrained result. Either `z` is not from this model, or one run "
            "missed a mode: raise search_effort.",
            replace(result, reliable=False),
        )
