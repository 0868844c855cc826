"""Start the surrogate from the caller's posterior draws, and from their stored log densities."""

import numpy as np

from marglik.errors import InputError
from marglik.model.jacobian import compute_log_jacobian, find_free_columns
from marglik.numerics.arrays import Array
from marglik.numerics.weights import resample_systematic
from marglik.proposals.affine import Affine, fit_affine
from marglik.proposals.em import fit_clusters
from marglik.proposals.mixture import Mixture
from marglik.results.draws import Draws
from marglik.runtime.evaluations import Evaluations
from marglik.surrogate.features import count_quadratic_terms
from marglik.surrogate.history import EvaluationHistory

_MAX_DRAWS = 4000
_N_VERIFIED_DRAWS = 8
# The stored values only train the surrogate, so this allows for rounding in a text file.
_MAX_DISCREPANCY = 0.2


def _record_stored_densities(history: EvaluationHistory, points: Array, stored: Array) -> bool:
    """Record `stored` if it matches the model up to a constant; return whether it does."""
    target, inner = history.evaluator.target, history.target.to_target(points)
    log_prior, target_log_prior = history.compute_log_prior(points), target.log_prior(inner)
    log_jacobian = compute_log_jacobian(target, inner, find_free_columns(target, inner[0]))
    ranked = np.argsort(stored)
    rows = ranked[np.linspace(0, len(points) - 1, _N_VERIFIED_DRAWS).astype(np.intp)]
    actual = history.evaluate(points[rows])
    # Samplers store a density of the parameters, one of unconstrained coordinates, or a likelihood.
    for log_likelihood in (
        stored + log_jacobian - target_log_prior,
        stored - target_log_prior,
        stored,
    ):
        differences = actual - (log_prior + log_likelihood)[rows]
        if np.isfinite(differences).all() and np.ptp(differences) < _MAX_DISCREPANCY:
            evaluations = Evaluations(points, log_prior, log_likelihood + differences.mean())
            # The lowest draws show the tails, and a thinned sample the bulk.
            size = 8 * count_quadratic_terms(target.ndim)
            order = np.argsort(evaluations.log_density)
            ranks = (np.linspace(0, 1, max(size, 200)) ** 2 * (len(order) - 1)).astype(np.intp)
            selected = evaluations[order[np.unique(ranks)]]
            history.record(selected[np.isfinite(selected.log_density)])
            return True
    return False


def initialize_from_draws(
    history: EvaluationHistory, draws: Draws, rng: np.random.Generator
) -> tuple[Mixture, str]:
    """Record training points from `draws`. Return a mixture fitted to them, and a note."""
    target, draws = history.evaluator.target, draws.weighted
    weights = np.ones(len(draws)) if draws.weights is None else draws.weights
    rows, counts = np.unique(resample_systematic(weights, _MAX_DRAWS, rng), return_counts=True)
    points = target.from_parameters(draws.values[rows])
    is_inside = np.isfinite(points).all(axis=1)
    if (
        is_inside.mean() < 0.99
        or is_inside.sum() < 4 * target.ndim
        or not np.ptp(points[is_inside], axis=0).all()
    ):
        raise InputError(
            f"{is_inside.sum():,} of {len(rows):,} sampled draws are inside the prior's support. "
            f"Pass at least {4 * target.ndim} posterior draws of this model, in which every "
            "parameter varies, or pass a single point as start=."
        )
    rows, weights = rows[is_inside], counts[is_inside].astype(float)
    points = history.center_periodic_axes(points[is_inside])
    history.target = history.target.extend_to(points)
    history.evaluator.report_stage("evaluating the draws")
    if draws.log_density is not None and _record_stored_densities(
        history, points, draws.log_density[rows]
    ):
        note = "The draws' stored log densities trained the surrogate."
    else:
        size = min(count_quadratic_terms(target.ndim) + 3 * target.ndim + 8, len(points))
        size = min(size, history.evaluator.remaining_evaluations // 3 + 1)
        history.evaluate(points[rng.choice(len(points), size, replace=False)])
        reason = "are absent" if draws.log_density is None else "do not match the model"
        note = f"The draws' log densities {reason}, so {size} draws were evaluated."
    if not np.isfinite(history.evaluations.log_density).any():
        raise InputError("The likelihood is zero at the draws. Pass draws of this model.")
    frame = fit_affine(points, weights, Affine(points.mean(axis=0), np.diag(points.std(axis=0))))
    mixture = Mixture.from_masses([frame])
    for _ in range(2):
        mixture = fit_clusters(points, weights, mixture, rng)
    return mixture, note
