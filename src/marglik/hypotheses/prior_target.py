"""The prior of a model as a target of its own, whose constrained integral renormalizes it."""

from functools import partial

import numpy as np
from scipy import special

from marglik.errors import InputError
from marglik.hypotheses.constraints import Constraint
from marglik.model.model import Model
from marglik.model.priors.prior_transform import PriorTransform
from marglik.model.target import Target
from marglik.model.wrapped_target import WrappedTarget
from marglik.numerics.arrays import Array, as_array
from marglik.regression_models.linear import LinearTarget


class _PriorOnlyTarget(WrappedTarget):
    def log_likelihood(self, points: Array) -> Array:
        return np.zeros(len(points))


class _StandardizedEqualityTarget(WrappedTarget):
    """Multiplies by sigma^k, which turns k equalities of slopes into equalities of slopes / sigma.

    The prior density of a slope itself is undefined under the improper prior of sigma.
    """

    def __init__(self, inner: LinearTarget, equality_count: int) -> None:
        super().__init__(inner)
        self.provenance, self._equality_count = inner.provenance, equality_count

    @np.errstate(all="ignore")
    def log_likelihood(self, points: Array) -> Array:
        sigma = self.to_parameters(points)[:, self.layout.labels.index("sigma")]
        values = self.inner.log_likelihood(points) + self._equality_count * np.log(sigma)
        return np.where(np.isfinite(values), values, -np.inf)


def make_prior_target(target: Target) -> Target:
    """Return the prior of `target`, with the same layout and the same missing constant, if any."""
    if isinstance(target, LinearTarget):
        transform = PriorTransform(partial(_transform_zellner_siow, target), target.p + 1)
        prior = Model(np.zeros_like, transform, names=target.layout.labels, vectorized=True)
        return _PriorOnlyTarget(prior.target)
    if target.provenance.improper_priors:
        raise InputError(
            f"The model has an improper prior ({target.provenance.improper_priors[0]}), under "
            "which a constraint has no prior probability. Use proper priors."
        )
    if target.has_prior:
        return _PriorOnlyTarget(target)
    if build_prior := getattr(target, "make_prior_target", None):
        built: Target = build_prior()
        return built
    if target.unnormalized_prior is not None and target.unnormalized_prior.layout == target.layout:
        return target.unnormalized_prior
    raise InputError(
        "The model is one joint density, so its prior cannot be conditioned on a constraint. Pass "
        "the prior separately: as distributions, as ml.LogPrior, or as prior_data for Stan."
    )


def make_joint_target(target: Target, constraint: Constraint) -> Target:
    """Return the target whose constrained integral is divided by that of the prior."""
    if isinstance(target, LinearTarget):
        return _StandardizedEqualityTarget(target, len(constraint.equalities))
    return target


@np.errstate(all="ignore")
def require_scale_invariant(target: Target, prior: Target, constraint: Constraint) -> None:
    """Raise if `constraint` depends on a parameter that has an improper prior in `target`."""
    if not isinstance(target, LinearTarget):
        return
    slopes_and_sigma = np.arange(1, target.p + 2)
    parameters = prior.to_parameters(prior.sample_prior(200, np.random.default_rng(0)))
    margins = constraint.compute_margins(parameters)
    is_invariant = 0 not in constraint.columns and not constraint.equalities[:, -2:].any()
    # Each margin must be a homogeneous function of the slopes and sigma.
    for factor in (2.0**-60, 2.0**60):
        scaled = parameters.copy()
        scaled[:, slopes_and_sigma] *= factor
        for ratios in (constraint.compute_margins(scaled) / margins).T:
            defined = ratios[~np.isnan(ratios)]
            is_invariant &= np.allclose(defined, np.abs(defined[:1]), rtol=1e-6, atol=0)
    if not is_invariant:
        raise InputError(
            f"{constraint.text!r} depends on the units or the origin of the response, so it has no "
            "probability under the default prior of a normal regression. Compare slopes with 0 or "
            "each other, divide them by sigma as in 'abs(x / sigma) < 0.1', or use proper priors."
        )


@np.errstate(all="ignore")
def _transform_zellner_siow(target: LinearTarget, cube: Array) -> Array:
    """Map the unit cube to the prior of (intercept = 0, slopes, sigma = 1, g)."""
    g = 2 * target.rate / special.ndtri(cube[:, -1] / 2) ** 2  # inverse gamma(1/2, rate)
    components = special.ndtri(cube[:, :-1]) * np.sqrt(g)[:, None]
    coefficients = target.factored.to_coefficients(np.zeros(len(cube)), components)
    coefficients[:, 0] = 0
    columns = np.column_stack([coefficients, np.ones(len(cube)), g])
    return as_array(columns[:, : target.layout.size])
