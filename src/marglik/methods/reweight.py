"""The evidence under another prior, from the posterior draws of a finished run."""

import math
from dataclasses import replace

import numpy as np

from marglik.model.distribution_target import DistributionTarget
from marglik.model.target import Target
from marglik.numerics.arrays import Array, as_array
from marglik.numerics.weights import compute_kish_ess, logsumexp, normalize_log_weights
from marglik.results.evidence import Evidence
from marglik.results.layout import Layout
from marglik.results.records import Check

N_PROBES = 10_000
MIN_EFFECTIVE_DRAWS = 200
_RERUN_REMEDY = "Run the model again under the new prior."


def reweight_evidence(
    result: Evidence, old: Target, new: Target, target_se: float, rng: np.random.Generator
) -> Evidence | None:
    """Z(new) = Z(old) × the posterior mean of new prior / old prior. None where a check fails.

    The two targets must have one likelihood.
    """
    draws = result.draws and result.draws.weighted
    # Relabeled draws are posterior draws only for functions that ignore the labels.
    is_relabeled = result.search is not None and result.search.symmetry_order > 1
    if not draws or is_relabeled or not draws.layout == old.layout == new.layout:
        return None
    log_ratio = _compute_log_prior_ratio(old, new, draws.values)
    probe_ratios = _compute_log_prior_ratio(
        old, new, new.to_parameters(new.sample_prior(N_PROBES, rng))
    )
    if log_ratio is None or probe_ratios is None or not np.isfinite(log_ratio.max()):
        return None
    old_weights = np.ones(len(draws)) if draws.weights is None else draws.weights
    old_weights = old_weights / old_weights.sum()
    with np.errstate(divide="ignore"):
        log_weights = np.log(old_weights) + log_ratio
    new_weights, log_z_change = normalize_log_weights(log_weights), float(logsumexp(log_weights))
    if not math.isfinite(log_z_change):
        return None
    se = _propagate_error(result.se, old_weights, new_weights, may_be_chain=draws.weights is None)
    # The draws miss any region with less than one draw's weight in the old posterior, such as
    # a second mode that the old prior suppressed. The new prior must not magnify one.
    with np.errstate(over="ignore"):
        missed_mass = np.exp(
            max(probe_ratios.max(), log_ratio.max()) - log_z_change
        ) / compute_kish_ess(old_weights)
    max_se = 1.5 * max(target_se, result.se)
    checks = (
        Check.at_least(
            "effective draws", compute_kish_ess(new_weights), MIN_EFFECTIVE_DRAWS, _RERUN_REMEDY
        ),
        Check.at_most(
            "mass that the draws could miss", missed_mass, se + max_se / 3, _RERUN_REMEDY
        ),
        Check.at_most("error after reweighting", se, max_se, _RERUN_REMEDY),
    )
    if not all(check.passed for check in checks):
        return None
    return replace(
        result,
        log_z=result.log_z + log_z_change,
        se=se,
        checks=checks,
        method="reweighting",
        n_evaluations=0,
        draws=draws.take(np.arange(len(draws))).replace(
            weights=new_weights, log_density=None, notes=()
        ),
        modes=(),
        notes=(),
        provenance=new.provenance,
        log_weights=None,
    )


def _propagate_error(
    se: float, old_weights: Array, new_weights: Array, may_be_chain: bool
) -> float:
    """The delta method. The draws that gave log Z give the ratio too, so the two covary."""
    influence, baseline_influence = new_weights - old_weights, old_weights - 1 / len(old_weights)
    variance = float(influence @ influence)
    if may_be_chain:
        batches = np.add.reduceat(
            influence, np.arange(0, len(old_weights), math.isqrt(len(old_weights)))
        )
        return math.sqrt(se**2 + max(variance, float(batches @ batches)))
    size = math.sqrt(variance * (baseline_influence @ baseline_influence))
    correlation = float(influence @ baseline_influence) / size if size > 0 else 0.0
    if not math.isclose(math.sqrt(baseline_influence @ baseline_influence), se, rel_tol=0.2):
        # These weights are not all that log Z came from, so no errors may be taken to cancel.
        correlation = max(correlation, 0.0)
    return math.sqrt(se**2 + variance + 2 * correlation * se * math.sqrt(variance))


@np.errstate(all="ignore")
def _compute_log_prior_ratio(old: Target, new: Target, parameters: Array) -> Array | None:
    log_old, log_new = _compute_log_prior(old, parameters), _compute_log_prior(new, parameters)
    if log_old is None or log_new is None:
        return None
    ratio = np.where(log_new > -np.inf, log_new - log_old, -np.inf)
    return np.where(np.isnan(ratio), np.inf, ratio)


def _compute_log_prior(target: Target, parameters: Array) -> Array | None:
    """Return the log prior density in the user's parameters, or None if it is unknown."""
    if hasattr(target, "parameter_log_prior"):
        return as_array(target.parameter_log_prior(parameters))
    # Another value of a constant is another likelihood.
    if not isinstance(target, DistributionTarget) or target.likelihood.constants:
        return None
    values = Layout.from_shapes({block.name: block.shape for block in target.blocks}).unpack(
        parameters
    )
    total = np.zeros(len(parameters))
    for block in target.blocks:
        for rows, prior, _ in block.iter_distributions(values, len(parameters)):
            total[rows] += prior.log_density(values[block.name][rows])
    return total
