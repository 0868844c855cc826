"""The evidence by adaptive quadrature, in one or two dimensions."""

import numpy as np

from marglik.estimators.cubature import Cubature, KnownEvaluations
from marglik.methods.best_evaluation import find_best_evaluation
from marglik.methods.posterior import (
    check_boundary_mass,
    describe_search,
    find_posterior_modes,
    make_posterior_draws,
)
from marglik.numerics.arrays import Array, as_array
from marglik.proposals.affine import Affine
from marglik.results.records import Check
from marglik.runtime.evaluations import Evaluations
from marglik.runtime.evaluator import BudgetExhausted
from marglik.runtime.job import Estimate, Job
from marglik.sampling.exploration_state import Exploration
from marglik.sampling.transformed_target import PriorDensity

MAX_NDIM = 2
# By dimension: the error to aim for, which is also the least ever claimed, and the evaluations
# to spend on it once `target_se` has been met.
TOLERANCE_BY_NDIM = {1: 1e-6, 2: 1e-4}
REFINEMENT_EVALUATIONS = {1: 10_000, 2: 8_000}
N_DRAWS = 20_000
_MAX_BEST_FIT_DROP = 10.0  # in log density, about as far as the draws reach


def _compute_log_jacobian(frame: Affine, t: Array) -> Array:
    return as_array(np.log(np.cosh(t)).sum(axis=1) + frame.log_determinant)


def _collect_known_evaluations(exploration: Exploration, frame: Affine) -> KnownEvaluations:
    """Return the adaptation's draws, the prior draws and the modes, which check the grid."""
    sample, modes = exploration.adaptation.buffer.sample, exploration.search.modes
    draws = exploration.adaptation.target.import_evaluations(exploration.initial.prior_draws)
    points = np.vstack([sample.points, draws.points, *(mode.normal.center for mode in modes)])
    log_density = np.concatenate(
        [sample.log_density, draws.log_density, [mode.log_density for mode in modes]]
    )
    log_masses = np.concatenate([
        sample.log_density - sample.log_proposal,
        draws.log_likelihood - np.log(len(draws)),
        [mode.log_mass for mode in modes],
    ])  # fmt: skip
    notable = np.isfinite(log_density) & (
        log_masses > min(exploration.adaptation.buffer.log_z, log_masses.max()) - 25
    )
    t = np.arcsinh(frame.whiten(points[notable]))
    return KnownEvaluations(
        t, log_density[notable] + _compute_log_jacobian(frame, t), log_masses[notable]
    )


def integrate_posterior(job: Job, exploration: Exploration, budget: float) -> Estimate:
    """Integrate with up to about `budget` evaluations, on axes x = sinh(t) about the main mode."""
    target, d = exploration.adaptation.target, exploration.adaptation.target.ndim
    job.evaluator.report_stage("quadrature")
    frame = exploration.adaptation.mixture.components[
        np.argmax(exploration.adaptation.mixture.weights)
    ].frame
    # Far enough that even a Cauchy prior has nothing beyond.
    end = np.arcsinh(1e9 * (1 + np.abs(frame.whiten(frame.center + np.diag(target.scale))).max()))
    knots = np.array([*np.arange(0.25, 12, 0.25), end] if d == 1 else [1.2, 2.4, 5, end])
    edges = [np.concatenate([-knots[::-1], [0], knots])] * d

    batches: list[Evaluations] = []

    def compute_log_integrand(t: Array) -> Array:
        batches.append(target(frame.from_noise(np.sinh(t))))
        return batches[-1].log_density + _compute_log_jacobian(frame, t)

    initial_count = job.evaluator.n_evaluations
    cubature = Cubature(
        compute_log_integrand, edges, _collect_known_evaluations(exploration, frame)
    )
    try:
        # A cap on rounds too, since boxes outside the prior's support cost no evaluations.
        for _ in range(400):
            count, error = job.evaluator.n_evaluations - initial_count, cubature.relative_error
            is_sufficient = error <= job.target_se / 2 and count > REFINEMENT_EVALUATIONS[d]
            if (
                error <= min(TOLERANCE_BY_NDIM[d] / 2, job.target_se)
                or is_sufficient
                or count > budget
            ):
                break
            cubature.refine_boxes()
    except BudgetExhausted:
        pass
    log_z, error = cubature.log_integral, cubature.relative_error
    if log_z == -np.inf:
        return Estimate("quadrature", log_z, np.inf)
    t, weights, log_integrand = cubature.sample(N_DRAWS, job.rng)
    points = frame.from_noise(np.sinh(t))
    with np.errstate(invalid="ignore"):
        log_prior = PriorDensity(target).log_density(points)
        log_likelihood = log_integrand - _compute_log_jacobian(frame, t) - log_prior
    # Where the prior is steep, an error of the interpolant can imply any likelihood.
    nodes = Evaluations.concatenate(batches)
    log_likelihood = np.minimum(log_likelihood, np.nanmax(nodes.log_likelihood) + 0.1)
    nodes = nodes[nodes.log_density >= nodes.log_density.max() - _MAX_BEST_FIT_DROP]
    boundary = check_boundary_mass(target, points, weights)
    # The interpolant can be positive just outside the prior's support.
    weights[log_prior == -np.inf] = 0
    converged = Check.at_most(
        "bound on the quadrature's error",
        error,
        max(job.target_se, 0.01),
        "The posterior is too rough for quadrature. Raise max_evaluations, or use method='auto'.",
    )
    min_se = min(TOLERANCE_BY_NDIM[d] * (10 if exploration.smc_run_count else 1), job.target_se)
    se = max(error + 3 * boundary.figure, min_se, 4 * np.spacing(abs(log_z)))
    estimate = Estimate(
        "quadrature",
        log_z,
        se,
        (converged, boundary, exploration.search.make_check()),
        make_posterior_draws(target, points, weights, None if target.labeling else log_likelihood),
        find_posterior_modes(target, exploration.adaptation.mixture, points, weights),
        best_evaluation=find_best_evaluation(target, nodes.points, nodes.log_likelihood),
    )
    return describe_search(estimate, exploration)
