"""The modified likelihood root r* = r + log(u/r)/r, which is nearly normal in small samples.

The statistic is Barndorff-Nielsen's (1986), with u as in Fraser, Reid and Wu (1999). It needs
a canonical parameter φ(θ): the family's own; for other continuous data, the derivative of the
log-likelihood along the sample space; otherwise its covariance with the score, which is expected
(Skovgaard 1996) or, with fixed censoring limits, empirical (Severini 1999).
"""

import math

import numpy as np

from marglik.families.family import Family
from marglik.families.likelihood import compute_log_interval_probability
from marglik.families.summaries.observations import Observations
from marglik.fitting.objective import Objective
from marglik.numerics.arrays import Array, as_array
from marglik.numerics.derivatives import BatchedFunction, estimate_gradient_and_hessian

MAX_SIZE = 10_000  # informative observations; beyond, r* − r is about 0.01 and is not computed
MIN_ROOT = 0.2  # nearer the estimate, log(u/r)/r is lost to cancellation
_DIFFERENCE_STEP = 0.01  # of a finite difference, in standard errors
_MAX_CORRECTION = 1.5  # a larger value means that the expansion has broken down


class RootCorrection:
    """|r*| − |r| at constrained maxima. `covariance` is that of `center`, the estimate."""

    def __init__(self, f: Objective, center: Array, covariance: Array) -> None:
        self._f = f
        # In these units the observed information at the estimate is the identity.
        axes = np.linalg.cholesky(covariance)
        self._step = _DIFFERENCE_STEP / np.abs(axes[f.bounded]).max(initial=1.0)
        self._steps = self._step * axes
        self._canonical = _build_canonical_parameter(f, center, self._steps)
        self._origin, jacobian = self._differentiate(center)
        self._determinant = np.linalg.det(jacobian)

    def evaluate(self, point: Array, root: float, interest: BatchedFunction) -> float:
        """The correction at `point`, where |r| is `root`; NaN where it does not exist.

        `point` maximizes the likelihood over a level set of the function `interest`.
        """
        f, steps = self._f, self._steps
        score, hessian = estimate_gradient_and_hessian(f, point, f.evaluate_point(point), steps)
        normal, interest_hessian = estimate_gradient_and_hessian(
            interest, point, interest(point[None])[0], steps
        )
        lagrangian = hessian - interest_hessian * (score @ normal) / (normal @ normal)
        if not np.isfinite(lagrangian).all():
            return math.nan
        tangents = np.linalg.svd(normal[None])[2][1:].T
        information = -tangents.T @ lagrangian @ tangents * f.size / self._step**2
        canonical, jacobian = self._differentiate(point)
        volume = np.linalg.det(np.column_stack([canonical - self._origin, jacobian @ tangents]))
        u = abs(volume / self._determinant) / np.sqrt(np.linalg.det(information))
        correction = np.log(u / root) / root
        return float(np.clip(correction, -_MAX_CORRECTION, _MAX_CORRECTION))

    def _differentiate(self, point: Array) -> tuple[Array, Array]:
        """φ at `point`, and its Jacobian."""
        offsets = self._steps.T
        values = self._canonical(
            self._f.to_parameters(np.vstack([point, point + offsets, point - offsets]))
        )
        above, below = np.split(values[1:], 2)
        return values[0], (above - below).T / (2 * self._step)


def _build_canonical_parameter(f: Objective, center: Array, steps: Array) -> BatchedFunction:
    """φ, from (rows, parameters) to (rows, free parameters), up to an affine map."""
    family, sample, estimate = f.family, f.summary.sample, f.to_parameters(center)
    if not f.summary.censored and family.get_canonical_parameters(*estimate) is not None:
        return lambda theta: as_array(family.get_canonical_parameters(*theta.T)).T[:, f.free]
    neighbors = f.to_parameters(center + np.vstack([steps.T, -steps.T]))
    if sample is None or (family.discrete and not f.summary.censored):
        x, weights = family.compute_quadrature_nodes(*estimate)
        rows = Observations(x, weights).take(weights > 1e-14)
        return _build_score_covariance(family, rows, neighbors)
    low, high, _ = sample.intervals
    # Type II censoring ends at observed values, which move with the parameters as the rest do.
    limits = np.where(np.isinf(low), high, np.where(np.isinf(high), low, np.nan))
    if not family.discrete and np.isin(limits, sample.exact.values).all():
        return _build_sample_derivative(family, sample, estimate, neighbors)
    return _build_score_covariance(family, sample, neighbors)


def _evaluate_terms(family: Family, sample: Observations, theta: Array) -> Array:
    """The log-likelihood of each row of `sample`, with shape (members, rows)."""
    columns, low, high = theta.T[:, :, None], sample.values, sample.upper
    if high is None:
        return as_array(family.log_density(low, *columns))
    terms, is_exact = np.empty((len(theta), len(sample))), low == high
    terms[:, is_exact] = family.log_density(low[is_exact], *columns)
    terms[:, ~is_exact] = compute_log_interval_probability(
        family, low[~is_exact], high[~is_exact], *columns
    )
    return terms


def _build_score_covariance(
    family: Family, sample: Observations, neighbors: Array
) -> BatchedFunction:
    scores = np.subtract(*np.split(_evaluate_terms(family, sample, neighbors), 2))
    scores -= (scores @ sample.counts / sample.n)[:, None]
    return lambda theta: _evaluate_terms(family, sample, theta) @ (scores * sample.counts).T


def _build_sample_derivative(
    family: Family, sample: Observations, estimate: Array, neighbors: Array
) -> BatchedFunction:
    # How each value moves with the parameters at a fixed probability level.
    x = sample.impute_censored().values
    log_density = family.log_density(x, *estimate)
    below, above = (
        np.subtract(*np.split(np.exp(tail - log_density), 2))
        for tail in family.compute_log_tails(x, *neighbors.T[:, :, None])
    )
    shifts = np.where(family.compute_log_tails(x, *estimate)[0] < -math.log(2), -below, above) / 10

    def evaluate_shifted(shift: Array, theta: Array) -> Array:
        upper = None if sample.upper is None else sample.upper + shift
        return _evaluate_terms(family, Observations(sample.values + shift, None, upper), theta)

    def differentiate(theta: Array) -> Array:
        changes = [evaluate_shifted(s, theta) - evaluate_shifted(-s, theta) for s in shifts]
        return as_array(np.array(changes) @ sample.counts).T

    return differentiate
