"""Fit a triangular map to points whose log density is known.

The loss is the Kullback-Leibler divergence from the posterior, with the map's own mass estimated
from the same points. That cancels the sampling noise: a map that matches the posterior has zero
gradient on any sample, however badly weighted, so few points are needed and the fit
extrapolates to unsampled tails.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, optimize, sparse

from marglik.numerics.arrays import Array, Mask, as_array
from marglik.numerics.weights import compute_kish_ess, logsumexp, normalize_log_weights
from marglik.proposals.affine import Transport
from marglik.proposals.noise import DefensiveNoise
from marglik.proposals.triangular import (
    Coefficients,
    TriangularMap,
    compute_log_density_and_vjp,
    iter_fisher_blocks,
    make_coefficient_masks,
)
from marglik.proposals.weighted_sample import WeightedSample

# Most axes do not affect most others, so these coefficients have an L1 penalty.
SPARSE_COEFFICIENTS = ("turn", "effects")
SPARSITY_PENALTY = 0.3
EARLY_STOPPING_ITERATIONS = 15  # iterations without a gain on the held-out points
MAX_LOG_DEFICIT = 4.0
MASS_LOSS_PENALTY = 0.05
MIN_PRECONDITIONER_CURVATURE = 0.3


def compute_divergence(
    log_q: Array, sample: WeightedSample, likelihood_weight: float = 0.0, renyi_offset: float = 0.0
) -> tuple[float, Array]:
    """Return the divergence from the posterior to q on `sample`, and its gradient by `log_q`.

    `likelihood_weight` is the fraction of q's mass that is taken as one instead of being estimated.
    `renyi_offset` is Rényi's order minus one: 0 gives Kullback-Leibler, and 1 the variance of the
    weights.
    """
    log_q = np.where(log_q > -1e4, log_q, -1e4)
    ratios = log_q - sample.log_proposal
    log_mass = logsumexp(ratios) - sample.log_total_weight + sample.mean_log_density
    tilted_weights, loss, missing_weight = sample.weights, -sample.weights @ log_q, 0.0
    if renyi_offset:
        log_deficit = sample.log_density - sample.mean_log_density - log_q + log_mass
        # Exponential up to MAX_LOG_DEFICIT and then linear, to bound an outlier's influence.
        tilt = sample.weights * np.exp(renyi_offset * np.minimum(log_deficit, MAX_LOG_DEFICIT))
        excess = np.maximum(np.nan_to_num(log_deficit) - MAX_LOG_DEFICIT, 0)
        total = tilt @ (1 + renyi_offset * excess) + 1e-300
        tilted_weights, loss = tilt / total, np.log(total) / renyi_offset - log_mass
        missing_weight = 1 - tilted_weights.sum()
    gradients = (1 - likelihood_weight - missing_weight) * normalize_log_weights(
        ratios
    ) - tilted_weights
    return float(loss + (1 - likelihood_weight) * log_mass), gradients


@np.errstate(all="ignore")
def compute_transport_log_density(transport: Transport, points: Array) -> Array:
    noise, log_jacobian = transport.to_noise(points)
    log_q = DefensiveNoise().log_density(noise, transport.dof) + log_jacobian
    return np.where(np.isnan(log_q), -np.inf, log_q)  # far out, a map overflows


def _pack_coefficients(coefficients: Coefficients, free: dict[str, Mask]) -> Array:
    return as_array(np.concatenate([coefficients[name][mask] for name, mask in free.items()]))


def _unpack_coefficients(vector: Array, free: dict[str, Mask], dtype: type) -> Coefficients:
    coefficients: Coefficients = {}
    start = 0
    for name, mask in free.items():
        stop = start + int(mask.sum())
        coefficients[name] = np.zeros(mask.shape, dtype=dtype)
        coefficients[name][mask] = vector[start:stop]
        start = stop
    return coefficients


def _build_preconditioner(
    coefficients: Coefficients, whitened: NDArray[Any], weights: Array, size: int
) -> sparse.csr_array:
    """Return a sparse preconditioner. In a funnel the loss's curvature spans many magnitudes."""
    free = make_coefficient_masks(whitened.shape[1])
    numbered = _unpack_coefficients(np.arange(1.0, size + 1), free, np.intp)
    is_unscaled = np.ones(size, dtype=bool)
    rows, columns, entries = [], [], []
    for indices, block in iter_fisher_blocks(
        coefficients, whitened, weights, {k: v - 1 for k, v in numbered.items()}
    ):
        lower = np.linalg.cholesky(
            block + np.diag(MIN_PRECONDITIONER_CURVATURE + 1e-6 * np.diag(block))
        )
        i, j = np.tril_indices(len(indices))
        entries.append(linalg.lapack.dtrtri(lower, lower=1)[0][i, j])
        rows.append(indices[j])
        columns.append(indices[i])
        is_unscaled[indices] = False
    rest = np.flatnonzero(is_unscaled)
    coordinates = np.concatenate([*rows, rest]), np.concatenate([*columns, rest])
    return sparse.csr_array((np.concatenate([*entries, np.ones(len(rest))]), coordinates))


@np.errstate(all="ignore")
def train_map(
    start: TriangularMap,
    sample: WeightedSample,
    held_out: WeightedSample,
    iterations: int,
    likelihood_weight: float,
    renyi_offset: float,
) -> tuple[TriangularMap, float]:
    """Train `start` on `sample`. Return the best iterate on `held_out`, and its loss."""
    free = make_coefficient_masks(sample.points.shape[1])
    whitened, whitened_holdout = (
        start.frame.whiten(s.points).astype(np.float32) for s in (sample, held_out)
    )
    origin = _pack_coefficients(start.coefficients, free)
    penalized = _pack_coefficients(
        {name: mask * (name in SPARSE_COEFFICIENTS) for name, mask in free.items()}, free
    )
    is_tail = _pack_coefficients(
        {name: mask * (name == "tails") for name, mask in free.items()}, free
    )
    size = compute_kish_ess(sample.weights)
    # Sampling noise in the gradient scales with the divergence, so the penalty does too.
    log_start = compute_transport_log_density(start, sample.points)
    start_mass = logsumexp(log_start + start.frame.log_determinant - sample.log_proposal)
    error = np.clip(compute_divergence(log_start, sample)[0], 0.005, 0.5)
    penalty = SPARSITY_PENALTY * np.sqrt(error / size) * penalized

    scaling = _build_preconditioner(start.coefficients, whitened, sample.weights, len(origin))
    transposed = scaling.T

    def compute_objective(step: Array) -> tuple[float, Array]:
        vector = origin + scaling @ step
        log_q, pullback = compute_log_density_and_vjp(
            _unpack_coefficients(vector, free, np.float32), whitened
        )
        loss, gradients = compute_divergence(log_q, sample, likelihood_weight, renyi_offset)
        # The divergence is invariant to the map's total mass on `sample`, so penalize a decrease.
        log_mass_loss = max(float(start_mass - logsumexp(log_q - sample.log_proposal)), 0.0)
        loss += MASS_LOSS_PENALTY * log_mass_loss**2
        gradients -= (
            2
            * MASS_LOSS_PENALTY
            * log_mass_loss
            * normalize_log_weights(log_q - sample.log_proposal)
        )
        rounded = np.sqrt(vector**2 + 0.01**2)
        ridge = is_tail * vector * (0.5 / size)
        gradient = (
            _pack_coefficients(pullback(gradients), free) + penalty * vector / rounded + ridge
        )
        if not np.isfinite(loss + gradient.sum()):
            return initial_loss + 1, np.zeros_like(vector)
        return loss + penalty @ rounded + ridge @ vector / 2, transposed @ gradient

    def compute_holdout_loss(vector: Array) -> float:
        log_q = compute_log_density_and_vjp(
            _unpack_coefficients(vector, free, np.float32), whitened_holdout
        )[0]
        loss = compute_divergence(
            log_q - start.frame.log_determinant, held_out, likelihood_weight, renyi_offset
        )[0]
        return loss if np.isfinite(loss) else np.inf

    initial_loss = 1e6
    initial_loss = compute_objective(0 * origin)[0]
    history = [(compute_holdout_loss(origin), origin)]

    def check_early_stopping(step: Array) -> None:
        vector = origin + scaling @ step
        loss = compute_holdout_loss(vector)
        history.append((loss, vector.copy()) if loss < history[-1][0] else history[-1])
        if (
            len(history) > EARLY_STOPPING_ITERATIONS
            and history[-EARLY_STOPPING_ITERATIONS][0] - history[-1][0] < 0.002
        ):
            raise StopIteration

    options = {"maxiter": iterations, "maxfun": 2 * iterations, "maxcor": 20, "ftol": 0}
    optimize.minimize(
        compute_objective,
        0 * origin,
        jac=True,
        method="L-BFGS-B",
        callback=check_early_stopping,
        options=options,
    )
    loss, best = history[-1]
    return TriangularMap(start.frame, _unpack_coefficients(best, free, np.float64)), loss
