"""Make a model's priors wider or narrower."""

from collections.abc import Collection, Mapping

import numpy as np

from marglik.adapters.library_model import LibraryModel
from marglik.methods.offset_detection import find_offset_names
from marglik.model.model import Model
from marglik.model.priors.discrete import is_discrete
from marglik.regression_models.regression import Regression
from marglik.type_aliases import ScipyDistribution


def find_offsets(model: Model, rng: np.random.Generator) -> list[str]:
    """Return the arrays whose width other parameters set, and would otherwise be scaled twice."""
    if isinstance(model, Regression):
        return []
    is_named = isinstance(model, LibraryModel) or isinstance(model.prior, Mapping)
    return find_offset_names(model.target, rng) if is_named else []


def scale_prior(model: Model, width: float, offsets: Collection[str]) -> tuple[object, list[str]]:
    """Return the prior scaled by `width` (None if no part can be), and the unscaled names."""
    if isinstance(model, Regression) and model.scale is not None:
        return model.scale * width if model.terms else None, []
    if isinstance(model, LibraryModel):
        return model.scale_prior(width, offsets)
    prior = model.prior
    if isinstance(prior, Mapping):
        priors = dict(prior)
    elif isinstance(prior, list | tuple):
        # `model.names` omits constants and discrete parameters.
        has_all_names = len(model.names) == len(prior)
        names = model.names if has_all_names else [f"x[{i}]" for i in range(len(prior))]
        priors = dict(zip(names, prior, strict=True))
    else:
        return (scaled := _scale_distribution(prior, width)), [] if scaled else list(
            model.target.layout.names
        )
    scaled_priors = {
        name: None if name in offsets else _scale_distribution(source, width)
        for name, source in priors.items()
    }
    unscaled = [name for name, source in scaled_priors.items() if source is None]
    if len(unscaled) == len(priors):
        return None, unscaled
    scaled_priors |= {name: priors[name] for name in unscaled}
    return scaled_priors if isinstance(prior, Mapping) else list(scaled_priors.values()), unscaled


def _scale_distribution(source: ScipyDistribution, width: float) -> ScipyDistribution:
    """Scale about the median on the real line, and about the bound on a half-line.

    Return None for an interval, whose bounds are usually structural, and for a conditional prior.
    """
    if type(source).__name__ == "multivariate_normal_frozen":
        from scipy import stats

        return stats.multivariate_normal(source.mean, source.cov * width**2)
    if (
        not hasattr(source, "support")
        or is_discrete(source)
        or getattr(_get_scipy_family(source), "name", "") == "vonmises"
    ):
        return None
    low, high = source.support()
    if np.any(np.isfinite(low) & np.isfinite(high)):
        return None
    anchor = np.where(np.isfinite(low), low, np.where(np.isfinite(high), high, source.median()))[()]
    family = _get_scipy_family(source)
    if family is None:
        return source * width + anchor * (1 - width)
    names = [*(family.shapes or "").replace(",", " ").split(), "loc", "scale"]
    arguments = {
        "loc": 0.0,
        "scale": 1.0,
        **dict(zip(names, source.args, strict=False)),
        **source.kwds,
    }
    arguments["loc"] = anchor + width * (np.asarray(arguments["loc"]) - anchor)
    arguments["scale"] = width * np.asarray(arguments["scale"])
    return family(*(arguments[name] for name in names))


def _get_scipy_family(source: ScipyDistribution) -> ScipyDistribution:
    """Return a frozen distribution's family, or None for a new-style distribution."""
    return getattr(source, "dist", None)
