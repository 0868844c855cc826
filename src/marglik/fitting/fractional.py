"""The fractional marginal likelihood (O'Hagan 1995).

It is ∫ L dπ / ∫ L^b dπ: a fraction b of the likelihood turns a vague prior π into a proper one,
and the rest is the evidence. The normalization of π cancels, and so do the data's units.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from marglik.estimators.cubature import Cubature, KnownEvaluations
from marglik.families.likelihood import compute_log_likelihood
from marglik.fitting.fit import Fit
from marglik.fitting.intervals import compute_profile_interval, compute_unconstrained_covariance
from marglik.fitting.objective import Objective
from marglik.numerics.arrays import Array, as_array
from marglik.numerics.derivatives import BatchedFunction
from marglik.numerics.newton import maximize_newton

# π is normal in the working coordinates, with this many of one observation's standard errors.
# That is nearly flat over the posterior, and still bounds a ridge such as Student's df → ∞.
PRIOR_SCALE = 10.0
_N_BINS = 250
_TOLERANCE = 0.005  # of the quadrature's bound on its error, which is far above the error
_MAX_REFINEMENTS = 30

LogIntegral = tuple[float, float]  # its logarithm, and the error of that
Integrator = Callable[[BatchedFunction, int], LogIntegral]  # of a log density on Rᵈ, given d


@dataclass(frozen=True, slots=True)
class _Integrand:
    """π (L / max L)^(size / n), in standard errors of that posterior, so that it has unit width."""

    f: Objective
    center: Array
    axes: Array  # one observation's standard errors
    max_value: float  # the objective at the centre
    size: float

    def compute_log_decrease(self, offsets: Array) -> Array:
        points = self.center + offsets @ self.axes.T / np.sqrt(self.size)
        return as_array(
            (self.max_value - self.f(points)) * self.f.size * self.size / self.f.summary.n
        )

    def __call__(self, offsets: Array) -> Array:
        variance = PRIOR_SCALE**2 * self.size
        log_prior = -0.5 * (offsets**2 / variance + np.log(2 * np.pi * variance)).sum(axis=1)
        return as_array(log_prior - self.compute_log_decrease(offsets))


def get_training_size(fits: Sequence[Fit]) -> float:
    """b·n: one more exact or bounded observation than the largest family has parameters."""
    summary, size = fits[0].summary, max(fit.n_free for fit in fits) + 1
    if summary.sample is None or not summary.censored:
        return size
    # Rows censored on the more frequent side do not make the posterior proper, so are excluded.
    counts = summary.sample.censoring_counts
    return size * summary.n / (summary.n - max(counts["left"], counts["right"]))


@np.errstate(all="ignore")
def compute_fractional_evidence(
    fit: Fit, training_size: float, integrate: Integrator
) -> LogIntegral:
    """With b = `training_size` / n. `integrate` handles d > 2 and multimodal likelihoods."""
    at_maximum = (1 - training_size / fit.n) * fit.log_likelihood
    if not fit.n_free:
        return at_maximum, 0.0
    f, axes = fit.objective, _compute_axes(fit)
    exact = _Integrand(
        f, f.from_parameters(fit.estimate.theta), axes, fit.log_likelihood / f.size, fit.n
    )
    approximate = (
        exact if (binned := f.bin_data(_N_BINS)) is f else _recenter_integrand(exact, binned, fit)
    )
    log_integrals, errors = [], []
    for size in (fit.n, training_size):
        integrand = replace(approximate, size=size)
        integral = (
            _integrate_by_quadrature(integrand)
            if fit.n_free <= 2 and fit.family.is_unimodal
            else None
        )
        log_integral, error = integral or integrate(integrand, fit.n_free)
        log_integrals.append(log_integral)
        errors.append(error + _estimate_binning_error(integrand, replace(exact, size=size)))
    return at_maximum + log_integrals[0] - log_integrals[1], math.hypot(*errors)


def _recenter_integrand(exact: _Integrand, binned: Objective, fit: Fit) -> _Integrand:
    """The integrand of binned rows, about their own maximum."""
    if (
        not fit.estimate.boundary_parameters
        and (optimum := maximize_newton(binned, exact.center)).status == "converged"
    ):
        return replace(exact, f=binned, center=optimum.point, max_value=optimum.value)
    max_value = compute_log_likelihood(binned.summary, fit.estimate.theta[None])[0] / binned.size
    return replace(exact, f=binned, max_value=max_value)


def _compute_axes(fit: Fit) -> Array:
    f, estimate = fit.objective, fit.estimate
    covariance = compute_unconstrained_covariance(f, estimate) * fit.n
    for index in estimate.boundary_parameters:
        # A boundary estimate's error is O(1/n); the likelihood decreases by e over this interval.
        axis, theta = f.free.index(index), np.array([estimate.theta] * 2)
        theta[:, index] = compute_profile_interval(f, estimate, f.names[axis], 1 - 1 / np.e)
        covariance[axis, axis] = (fit.n * np.ptp(f.from_parameters(theta)[:, axis])) ** 2
    return as_array(np.linalg.cholesky(covariance))


def _integrate_by_quadrature(integrand: _Integrand) -> LogIntegral | None:
    """The integral on axes x = sinh(t), if it converges."""
    d = len(integrand.center)
    end = np.arcsinh(8 * PRIOR_SCALE * np.sqrt(integrand.size))  # where π is negligible
    cubature = Cubature(
        lambda t: integrand(np.sinh(t)) + np.log(np.cosh(t)).sum(axis=1),
        [np.array([-end, -2.2, 0.0, 2.2, end])] * d,
        KnownEvaluations(np.empty((0, d)), np.empty(0), np.empty(0)),
    )
    for _ in range(_MAX_REFINEMENTS):
        if cubature.relative_error < _TOLERANCE:
            return cubature.log_integral, cubature.relative_error
        cubature.refine_boxes()
    return None


def _estimate_binning_error(approximate: _Integrand, exact: _Integrand) -> float:
    """The change that binning causes, one standard error to each side of the maximum."""
    offsets = as_array(np.kron(np.eye(len(approximate.center)), [[1], [-1]]))
    change = approximate.compute_log_decrease(offsets) - exact.compute_log_decrease(offsets)
    return float(np.abs(change[np.isfinite(change)]).sum() / 2)
