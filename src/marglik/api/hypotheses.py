"""Compare hypotheses that constrain the parameters of one model."""

from collections.abc import Mapping
from typing import Any

from marglik.api.models import as_model
from marglik.comparison.result import ModelProbabilities, normalize_model_probabilities
from marglik.comparison.validation import require_reliable
from marglik.errors import InputError
from marglik.hypotheses.constrained_target import constrain_target
from marglik.hypotheses.constraints import parse_constraint
from marglik.hypotheses.estimation import (
    Hypothesis,
    derive_run_options,
    estimate_hypotheses,
    spawn_seed,
)
from marglik.hypotheses.prior_target import (
    make_joint_target,
    make_prior_target,
    require_scale_invariant,
)
from marglik.hypotheses.result import UNCONSTRAINED, HypothesisComparison
from marglik.hypotheses.surface import simplify_equalities
from marglik.methods.run import run_target
from marglik.model.target import Target
from marglik.results.evidence import Evidence
from marglik.runtime.options import EvidenceOptions
from marglik.runtime.seeds import SeedLike, make_seed

MAX_HYPOTHESIS_COUNT = 200


def compare_hypotheses(
    model: object,
    hypotheses: Mapping[str, str],
    model_probabilities: ModelProbabilities = None,
    *,
    z: Evidence | None = None,
    rng: SeedLike = None,
    **options: Any,
) -> HypothesisComparison:
    """Compute Bayes factors for constraints on the parameters of `model`.

    Each hypothesis is the model's prior conditioned on its constraint.

    Parameters
    ----------
    model : Model, pymc.Model or bambi.Model
        The unconstrained model.
    hypotheses : dict of str
        Constraints by name, such as "mu == 0", "a < b < c" or "abs(mu[0]) < 0.1 and tau > 1".
        They are parsed, never executed. Equalities must be linear.
    model_probabilities : dict or list, optional
        The prior probability of each hypothesis and then of "unconstrained"; equal by default.
    z : Evidence, optional
        An existing result for `model`, which is then not computed again.
    rng : int, Generator or SeedSequence, optional
        Passing the result's `seed`, with the same `z`, repeats it.
    **options
        The options of `evidence`, for each run. `method`, `start`, `exchangeable` and
        `assume_unimodal` apply only to the unconstrained run. A `checkpoint` becomes one
        numbered file per run. A log Bayes factor's error is at most about 3 * `target_se`.

    Returns
    -------
    Comparison
        It has one result per hypothesis, and "unconstrained".

    Raises
    ------
    InputError
        If a constraint is invalid or has no prior probability, if the model has no separate
        prior, or if `z` is unreliable or from another model.
    UnreliableEstimate
        If an integral fails its checks.

    Examples
    --------
    >>> import marglik as ml
    >>> from scipy import stats
    >>> model = ml.Model(lambda mu: -2 * (mu - 1) ** 2, {"mu": stats.norm()}, vectorized=True)
    >>> result = ml.compare_hypotheses(model, {"null": "mu == 0"}, rng=0)
    >>> round(result.log_bayes_factor("null", "unconstrained").value, 2)
    -0.8
    """
    if (converted := as_model(model)) is None:
        raise InputError(
            f"model is a {type(model).__name__}. Pass a marglik, PyMC or Bambi model, and any "
            "existing result as z=."
        )
    _validate_hypotheses(hypotheses)
    names = [*hypotheses, UNCONSTRAINED]
    prior_probabilities = normalize_model_probabilities(names, model_probabilities)
    run_options = EvidenceOptions(**options)
    if z is not None:
        _validate_result(z, converted.target)
    built = _build_hypotheses(converted.target, hypotheses)
    seed = None if run_options.checkpoint and rng is None else make_seed(rng)
    z = z or run_target(converted.target, derive_run_options(run_options, 0), spawn_seed(seed, 0))
    require_reliable(UNCONSTRAINED, z)
    results, covariance = estimate_hypotheses(built, z, run_options, seed)
    return HypothesisComparison(
        dict(zip(names, results, strict=True)),
        prior_probabilities,
        seed=seed,
        covariance=covariance,
    )


def _validate_hypotheses(hypotheses: object) -> None:
    if not isinstance(hypotheses, Mapping) or not 0 < len(hypotheses) <= MAX_HYPOTHESIS_COUNT:
        raise InputError(
            f"hypotheses must be a dict of 1 to {MAX_HYPOTHESIS_COUNT} constraints by name, such "
            "as {'no effect': 'mu == 0'}."
        )
    if not all(isinstance(item, str) for pair in hypotheses.items() for item in pair):
        raise InputError("Each name and each constraint in hypotheses must be a string.")
    if UNCONSTRAINED in hypotheses:
        raise InputError(f"The name {UNCONSTRAINED!r} is reserved for the model. Choose another.")


def _validate_result(z: object, target: Target) -> None:
    if not isinstance(z, Evidence):
        raise InputError(f"z is a {type(z).__name__}. Pass the result of marglik.evidence(model).")
    expected, actual = target.provenance, z.provenance
    is_same = z.method == "given" or (expected.priors, expected.data) == (
        actual.priors,
        actual.data,
    )
    # Draws may have further columns, for discrete parameters and derived values.
    labels = target.layout.index_labels
    if not is_same or (
        z.draws is not None and z.draws.layout.index_labels[: len(labels)] != labels
    ):
        raise InputError(
            "z does not match the parameters, priors or data of model. Pass "
            "z=marglik.evidence(model)."
        )


def _build_hypotheses(target: Target, texts: Mapping[str, str]) -> dict[str, Hypothesis]:
    """Parse and check every constraint, without evaluating the likelihood."""
    constraints = {name: parse_constraint(text, target.layout) for name, text in texts.items()}
    prior, hypotheses = make_prior_target(target), {}
    for name, parsed in constraints.items():
        require_scale_invariant(target, prior, parsed)
        constraint = simplify_equalities(parsed, prior)
        hypotheses[name] = Hypothesis(
            constrain_target(make_joint_target(target, constraint), constraint),
            constrain_target(prior, constraint),
        )
    return hypotheses
