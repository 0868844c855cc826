"""How an evidence or a Bayes factor depends on the prior."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np

from marglik.api.compare import compare
from marglik.api.evidence import evidence
from marglik.api.models import as_model
from marglik.api.prior_scaling import find_offsets, scale_prior
from marglik.comparison.result import Comparison
from marglik.comparison.sensitivity import Sensitivity
from marglik.comparison.validation import require_reliable
from marglik.errors import InputError, UnreliableEstimate
from marglik.hypothesis_tests.result import HypothesisTest
from marglik.methods.reweight import reweight_evidence
from marglik.model.model import Model
from marglik.regression_models.regression import Regression
from marglik.regression_models.subsets import SubsetComparison
from marglik.results.evidence import Evidence
from marglik.runtime.options import DEFAULT_TARGET_SE
from marglik.runtime.seeds import SeedLike, make_seed

DEFAULT_WIDTHS = (0.25, 0.5, 1.0, 2.0, 4.0)


def sensitivity(
    model: object,
    z: Evidence | None = None,
    priors: Mapping[str, object] | None = None,
    *,
    widths: Sequence[float] | None = None,
    rng: SeedLike = None,
    **options: Any,
) -> Sensitivity:
    """Compute log Z, or a whole comparison, under other priors.

    Posterior draws are reweighted where that passes its checks. Otherwise the model is run
    again; each result's `method` records which.

    Parameters
    ----------
    model : Model, pymc.Model, bambi.Model or Comparison
        The model or models whose priors are varied.
    z : Evidence, optional
        The result for `model`, if it has been computed.
    priors : dict, optional
        By label: a prior as the model takes it (a dict need name only what changes), or a
        whole other Model. For a comparison, a dict of those by model; for `ttest`, the
        `run_*` tests or all subsets, a scale.
    widths : list of float, optional
        Instead of `priors`: scale the priors by these factors, ¼ to 4 by default.
    rng : int, Generator or SeedSequence, optional
        The seed of the new runs.
    **options : object
        Passed to `evidence` for new runs.

    Returns
    -------
    Sensitivity
        A mapping from each label to its `Evidence`, or to its `Comparison`.

    Raises
    ------
    InputError
        If both `priors` and `widths` are passed, no prior can be scaled, or `z` is unreliable or
        belongs to another model.
    UnreliableEstimate
        If the estimate under some prior fails a check.

    Examples
    --------
    >>> import marglik as ml
    >>> from scipy import stats
    >>> model = ml.Model(lambda mu: stats.norm.logpdf(1.0, mu), {"mu": 0.0})
    >>> round(ml.sensitivity(model, priors={"shifted": {"mu": 1.0}})["shifted"].log_z, 3)
    -0.919
    """
    if priors is not None and (widths is not None or not isinstance(priors, Mapping) or not priors):
        raise InputError("Pass priors as a dict of {label: prior}, or pass widths; not both.")
    if isinstance(model, Comparison) and z is not None:
        raise InputError("A comparison holds its own results. Pass the priors as priors=.")
    model = as_model(model) or model
    if not isinstance(model, Model | Comparison) or not isinstance(z, Evidence | None):
        raise InputError("Pass a Model and its Evidence, or a Comparison.")
    factors = {} if priors else _label_scale_factors(DEFAULT_WIDTHS if widths is None else widths)
    seed = make_seed(rng)
    changes, notes = (
        (priors, ()) if priors else _scale_priors(model, factors, np.random.default_rng(seed))
    )
    # A checkpoint holds one run, and these are many.
    runner = _SensitivityRunner(seed, {k: v for k, v in options.items() if k != "checkpoint"})
    baseline = model if isinstance(model, Comparison) else runner.compute_baseline(model, z)
    results: dict[str, Evidence | Comparison] = {}
    for label, change in changes.items():
        try:
            results[str(label)] = runner.compute_with_prior(model, baseline, change)
        except UnreliableEstimate as error:
            raise UnreliableEstimate(
                f"Under the prior {label!r}: {error}", error.estimate
            ) from None
    return Sensitivity(
        baseline, results, factors, notes, runner.seed if runner.seed_count else None
    )


def _label_scale_factors(widths: Sequence[float]) -> dict[str, float]:
    values = np.atleast_1d(widths).tolist()
    if not values or not all(isinstance(w, Real) and 0 < float(w) < math.inf for w in values):
        raise InputError(f"widths is {widths!r}; pass factors above zero, such as [0.5, 1, 2].")
    return {f"× {width:g}": float(width) for width in sorted(values)}


def _scale_priors(
    subject: Model | Comparison, factors: Mapping[str, float], rng: np.random.Generator
) -> tuple[dict[str, object], tuple[str, ...]]:
    """Return the change of prior for each width (None for none), and a note on unscaled ones."""
    if isinstance(subject, HypothesisTest):
        return {label: subject.scale * width for label, width in factors.items()}, ()
    if isinstance(subject, SubsetComparison):
        subject = subject.subsets.full_model
    models = subject.models if isinstance(subject, Comparison) else {"": subject}
    offsets = {name: find_offsets(model, rng) for name, model in models.items()}
    trials = {name: scale_prior(model, 2.0, offsets[name]) for name, model in models.items()}
    scalable = [name for name, (prior, _) in trials.items() if prior is not None]
    if not scalable:
        raise InputError(
            "No prior here can be stretched: that needs a model (not a saved result) with SciPy "
            "distributions on the line or a half-line, a regression, or a PyMC, Bambi or NumPyro "
            "model. Pass the alternatives instead: "
            " marglik.sensitivity(model, z, {label: prior or Model})."
        )
    changes: dict[str, object] = {}
    for label, width in factors.items():
        change = {name: scale_prior(models[name], width, offsets[name])[0] for name in scalable}
        changes[label] = None if width == 1 else change.get("", change)
    unscaled = list(dict.fromkeys(name for _, names in trials.values() for name in names))
    if isinstance(subject, Comparison):
        unscaled += [f"all of {name}" for name in subject.results if name not in models]
    reasons = "bounded, conditional, offsets or of another family"
    note = f"Not stretched ({reasons}): {', '.join(unscaled[:20])}."
    return changes, (note,) * bool(unscaled)


def _have_same_parameters(model: Model, other: Model) -> bool:
    """A regression centres its interactions only under the default prior, and the same names
    then stand for other coefficients."""
    if isinstance(model, Regression) and isinstance(other, Regression):
        return (model.scale is None) == (other.scale is None)
    return True


class _SensitivityRunner:
    """Computes results under changed priors, each with its own random stream."""

    def __init__(self, seed: int, options: Mapping[str, Any]) -> None:
        self.seed, self.seed_count, self._options = seed, 0, options

    def _spawn_seed(self) -> np.random.SeedSequence:
        self.seed_count += 1
        return np.random.SeedSequence(self.seed, spawn_key=(2**30, self.seed_count))

    def compute_baseline(self, model: Model, z: Evidence | None) -> Evidence:
        z = z or evidence(model, rng=self._spawn_seed(), **self._options)
        require_reliable("the model", z)
        model_provenance, result_provenance = model.target.provenance, z.provenance
        if z.method != "given" and (model_provenance.priors, model_provenance.data) != (
            result_provenance.priors,
            result_provenance.data,
        ):
            raise InputError(
                "z comes from other priors or data than model. Pass z=marglik.evidence(model)."
            )
        return z

    def compute_with_prior(self, subject: Model | Comparison, baseline: Any, change: Any) -> Any:
        if change is None:
            return baseline
        if isinstance(subject, Model):
            return self._compute_evidence(subject, baseline, change)
        if isinstance(subject, HypothesisTest):
            return subject.with_scale(change)
        model_probabilities = subject.model_probabilities
        if isinstance(subject, SubsetComparison):
            subsets = subject.subsets.full_model.with_prior(change).subsets()
            stream = None if subsets.uses_quadrature else self._spawn_seed()
            # The baseline already applied the check, which does not depend on the prior.
            return compare(
                subsets, model_probabilities, check_dispersion=False, rng=stream, **self._options
            )
        if not isinstance(change, Mapping) or not set(change) <= set(subject.models):
            raise InputError(
                "For a comparison, each alternative is a dict of {model's name: prior}. The "
                f"available models are: {', '.join(map(repr, subject.models)) or 'none'}."
            )
        results = dict(subject.results)
        for name, prior in change.items():
            results[name] = self._compute_evidence(
                subject.models[name], subject.results[name], prior
            )
        return Comparison(results, model_probabilities, notes=subject.notes)

    def _compute_evidence(self, model: Model, z: Evidence, prior: Any) -> Evidence:
        if (alternative := as_model(prior)) is not None:  # its likelihood may differ
            return evidence(alternative, rng=self._spawn_seed(), **self._options)
        other = model.with_prior(prior)
        has_specialized_method = (
            other.target.closed_form is not None or other.target.specialized_method is not None
        )
        if not has_specialized_method and _have_same_parameters(model, other):
            target_se = self._options.get("target_se", DEFAULT_TARGET_SE)
            rng = np.random.default_rng(self._spawn_seed())
            if reweighted := reweight_evidence(z, model.target, other.target, target_se, rng):
                return reweighted
        return evidence(other, rng=self._spawn_seed(), **self._options)
