"""`estimator_variance` and `normal_approximation`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from marglik.conjugate.model import ConjugateModel
from marglik.conjugate.validation import REAL, require_allowed_values
from marglik.errors import InputError
from marglik.model.density_target import DensityTarget
from marglik.model.likelihood import Likelihood
from marglik.model.model import Model
from marglik.model.priors.log_prior import LogPriorTarget
from marglik.model.target import Target
from marglik.model.transforms import BoundsTransform
from marglik.numerics.arrays import Array
from marglik.runtime.options import DEFAULT_MAX_EVALUATIONS, EvidenceOptions
from marglik.runtime.seeds import SeedLike, make_seed
from marglik.theory.normal_approximation import (
    NormalApproximation,
    compute_closed_form_approximation,
)
from marglik.theory.variance import (
    HARMONIC_MEAN,
    EstimatedVariance,
    EstimatorVariance,
    ExactVariance,
    validate_estimator_name,
)

BoundPair = Sequence[float | None]


def estimator_variance(
    model: Model,
    estimator: str = "mean_likelihood",
    *,
    rng: SeedLike = None,
    max_evaluations: int = DEFAULT_MAX_EVALUATIONS,
) -> EstimatorVariance:
    """Compute the variance of the mean likelihood or the harmonic mean estimator of log Z.

    The estimators are those of Newton and Raftery (1994). For a model from `marglik.conjugate`
    the values are exact, and array settings broadcast. For any other, the mean likelihood's
    variance is estimated from two runs, and the harmonic mean's is unknown.

    Parameters
    ----------
    model : Model
        A model with a proper prior.
    estimator : {"mean_likelihood", "harmonic_mean"}
        The estimator.
    rng : int, Generator or SeedSequence, optional
        The seed of the two runs.
    max_evaluations : int
        The evaluation budget of each run.

    Returns
    -------
    EstimatorVariance
        With `finite`, `reason`, `relative_variance`, `variance(n_draws)` and `draws_needed(se)`.

    Raises
    ------
    InputError
        If `estimator` is unknown, or the prior is improper or cannot be sampled.

    Examples
    --------
    >>> import marglik as ml
    >>> model = ml.conjugate.beta_bernoulli(successes=2, failures=1, a=3, b=2)
    >>> round(ml.estimator_variance(model).relative_variance, 6)
    0.09375
    """
    estimator = validate_estimator_name(estimator)
    if isinstance(model, ConjugateModel):
        model.require_proper()
        return ExactVariance(estimator, model.kernel)
    if not isinstance(model, Model):
        raise InputError(f"The model is a {type(model).__name__}. Pass a marglik.Model.")
    if estimator == HARMONIC_MEAN:
        return EstimatedVariance(
            estimator,
            "Unknown: it depends on Z(−1), which lies in the prior's tails, where no posterior "
            "draw goes. Expect it to be infinite unless the prior outweighs the data.",
        )
    from marglik.methods.estimated_variance import estimate_mean_likelihood_variance

    return estimate_mean_likelihood_variance(model.target, make_seed(rng), max_evaluations)


def normal_approximation(
    model: Model | Callable[..., float],
    at: str = "mode",
    *,
    information: str | Callable[[Array], ArrayLike] = "observed",
    start: Mapping[str, float] | ArrayLike | None = None,
    bounds: Mapping[str, BoundPair] | Sequence[BoundPair] | None = None,
    rng: SeedLike = 0,
    max_evaluations: int = DEFAULT_MAX_EVALUATIONS,
) -> NormalApproximation:
    """Compute the normal approximation of the posterior, in the model's own parameters.

    Parameters
    ----------
    model : Model or callable
        A model, or a log-likelihood with no prior.
    at : "mode" or "mle"
        Expand the log posterior at its mode, or the log-likelihood at its maximum.
    information : "observed", "expected" or callable
        "expected" needs a model that knows its Fisher information. A function gives that of the
        whole sample, shape (k, k), from one array of parameters in the order of `names`.
    start : dict or array
        For a bare log-likelihood: initial values. With a dict it is called with keywords.
    bounds : dict or list of (low, high), optional
        For a bare log-likelihood. None means no bound.
    rng : int, Generator or SeedSequence
        The seed of the mode search and of `distance`.
    max_evaluations : int
        Their evaluation budget.

    Returns
    -------
    NormalApproximation
        With `mean`, shape (k,), `cov`, shape (k, k), `distribution`,
        and its `distance` from the posterior.

    Raises
    ------
    InputError
        Where the maximum is on a boundary, or the curvature there is singular.

    Examples
    --------
    >>> import marglik as ml
    >>> model = ml.conjugate.beta_bernoulli(successes=15, failures=5)
    >>> ml.normal_approximation(model).mean.tolist()
    [0.75]
    """
    if at not in ("mode", "mle"):
        raise InputError(f"at is {at!r}; pass 'mode' or 'mle'.")
    if not callable(information) and information not in ("observed", "expected"):
        raise InputError(
            f"information is {information!r}; pass 'observed', 'expected' or a function."
        )
    seed, budget = make_seed(rng), EvidenceOptions(max_evaluations=max_evaluations).max_evaluations
    if isinstance(model, Model) and (start is not None or bounds is not None):
        raise InputError("start and bounds go with a bare log-likelihood. Leave them out.")
    if isinstance(model, ConjugateModel) and isinstance(information, str):
        model.require_unbatched()
        return compute_closed_form_approximation(model.kernel, at, information, seed)

    from marglik.methods.normal_approximation import compute_numerical_approximation

    fisher = _get_fisher_information_function(model, information)
    if not isinstance(model, Model):
        # Under a flat prior the mode is the maximum-likelihood point.
        flat = compute_numerical_approximation(
            _build_flat_prior_target(model, start, bounds), "mode", fisher, seed, budget
        )
        return replace(flat, at=at)
    target = model.target
    if (at == "mle" or fisher) and not target.has_prior and not isinstance(target, LogPriorTarget):
        raise InputError(
            "This model is one joint density, so its likelihood cannot be told from its prior. "
            "Use at='mode' with observed information, or pass the log-likelihood itself."
        )
    return compute_numerical_approximation(target, at, fisher, seed, budget)


def _get_fisher_information_function(
    model: object, information: str | Callable[[Array], ArrayLike]
) -> Callable[[Array], Array] | None:
    if information == "observed":
        return None
    function = (
        information if callable(information) else getattr(model, "expected_information", None)
    )
    if function is None:
        raise InputError(
            "This model does not know its expected information. Pass a function of the parameters "
            "as information=, or use information='observed'."
        )
    return lambda parameters: REAL("information", function(parameters.copy()))


def _build_flat_prior_target(log_likelihood: Any, start: Any, bounds: Any) -> Target:
    if not callable(log_likelihood) or start is None:
        raise InputError(
            "Pass a marglik.Model, or a log-likelihood with start=, its initial values."
        )
    names = list(start) if isinstance(start, Mapping) else None
    if isinstance(bounds, Mapping):
        if unknown := [name for name in bounds if name not in (names or ())]:
            raise InputError(f"bounds names {unknown[0]!r}, which is not a key of start.")
        bounds = [bounds.get(name, (None, None)) for name in names or ()]
    initial = REAL.validate_sequence("start", start if names is None else list(start.values()))
    transform = BoundsTransform.parse(bounds, len(initial))
    bound_distance = np.minimum(initial - transform.low, transform.high - initial)
    require_allowed_values("start", initial, bound_distance > 0, "pass a value inside its bounds")
    scale = np.where(
        transform.is_unbounded, np.where(initial == 0, 1.0, np.abs(initial) / 2), bound_distance
    )
    likelihood = Likelihood(
        log_likelihood, calling_convention="array" if names is None else "keywords"
    )
    return DensityTarget(likelihood, replace(transform, center=initial, scale=scale), names, ())
