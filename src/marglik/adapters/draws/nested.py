"""Build the output of a nested sampler from its points, whatever their source."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from marglik.adapters.draws.columns import Range, make_labeled_draws
from marglik.adapters.draws.montepython import get_missing_temperature_reason
from marglik.adapters.draws.sampler_output import SamplerOutput
from marglik.errors import InputError
from marglik.estimators.nested import compute_nested_weights, count_live_points
from marglik.methods.from_draws.nested_run import NestedRun
from marglik.numerics.arrays import Array, as_array
from marglik.numerics.weights import normalize_log_weights
from marglik.results.draws import Draws
from marglik.results.layout import Layout

# PolyChord and MultiNest write a very negative number for the log of zero.
LOG_ZERO = -1e29
MAX_MISSING_MASS = 0.002
_TAIL_ROW_COUNT = 20


def make_nested_output(
    run: NestedRun,
    labels: Sequence[str] | None,
    values: Array,
    log_likelihood: Array,
    weights: Array | None,
    cube_points: Array | None = None,
    bounds: Sequence[Range] | None = None,
) -> SamplerOutput:
    """Combine `values` (n, k), `log_likelihood` (n,), `weights` (n,) and `cube_points` (n, d)."""
    cube_draws = None
    if cube_points is not None:
        if not ((cube_points >= 0) & (cube_points <= 1)).all():
            raise InputError(f"The unit-cube points of the {run.sampler} run are not in [0, 1].")
        cube_draws = make_cube_draws(cube_points, log_likelihood, weights)
    draws = make_labeled_draws(
        labels or Layout.from_size(values.shape[1]).labels,
        values,
        bounds,
        log_density=log_likelihood,
        log_likelihood=log_likelihood,
        weights=weights,
    )
    return SamplerOutput(draws, "likelihood", run=run, cube_draws=cube_draws)


def make_cube_draws(points: Array, log_likelihood: Array, weights: Array | None) -> Draws:
    """Return draws in the unit cube, where the prior density is 1."""
    ndim = points.shape[1]
    layout = Layout.from_shapes({"unit_cube": (ndim,)})
    return Draws(points, log_likelihood, weights, [(0, 1)] * ndim, layout=layout)


def convert_dead_points(
    run: NestedRun,
    source_name: str,
    labels: Sequence[str] | None,
    values: Array,
    log_likelihood: Array,
    birth_log_likelihood: Array,
    cube_points: Array | None = None,
    bounds: Sequence[Range] | None = None,
) -> SamplerOutput:
    """Weight points by their birth contours. A run with no recorded log Z gets the implied one."""
    rows = np.flatnonzero(log_likelihood > np.maximum(birth_log_likelihood, LOG_ZERO))
    if not rows.size or not np.isfinite(log_likelihood[rows]).all():
        raise InputError(f"{source_name} has no valid log-likelihoods above their birth contours.")
    rows = rows[np.argsort(log_likelihood[rows], kind="stable")]
    log_likelihood, births = log_likelihood[rows], birth_log_likelihood[rows]
    live_counts = count_live_points(log_likelihood, births)
    weights, log_z, se = compute_nested_weights(log_likelihood, live_counts)
    # A complete run ends with a full set of live points. Truncation leaves about √(live count).
    is_final = log_likelihood > births.max()
    if is_final.sum() < np.median(live_counts) / 4 and weights[is_final].sum() > MAX_MISSING_MASS:
        raise make_truncation_error(source_name, "its final live points are missing")
    run = replace(run, log_z=log_z, se=se) if math.isnan(run.log_z) else run
    cube_points = None if cube_points is None else cube_points[rows]
    return make_nested_output(
        run, labels, values[rows], log_likelihood, weights, cube_points, bounds
    )


@np.errstate(all="ignore")
def require_final_live_points(log_likelihood: Array, weights: Array, source_name: str) -> None:
    """Raise if the prior volume still shrinks geometrically at the last rows, with mass left."""
    tail = slice(-_TAIL_ROW_COUNT, None)
    log_shrinkages = -np.diff(np.log(weights[tail]) - log_likelihood[tail])
    if len(weights) < _TAIL_ROW_COUNT or not (np.diff(log_likelihood[tail]) > 0).all():
        return
    shrinkage = np.median(log_shrinkages)
    is_geometric = shrinkage > 1e-5 and np.ptp(log_shrinkages) < 0.2 * shrinkage
    if is_geometric and weights[-1] / shrinkage > MAX_MISSING_MASS * weights.sum():
        raise make_truncation_error(source_name, "its final live points are missing")


def make_truncation_error(source_name: object, cause: str) -> InputError:
    return InputError(
        f"{source_name} is truncated or unfinished: {cause}. Pass the complete output of a "
        "finished run."
    )


def convert_dynesty_results(results: Any) -> SamplerOutput:
    """Convert a static or dynamic `dynesty.results.Results`."""
    log_likelihood = as_array(results["logl"])
    if "samples_n" in results:
        is_finished = len(log_likelihood) and results["samples_n"][-1] == 1
    else:
        is_finished = len(log_likelihood) > results["niter"]
    if not is_finished:
        raise make_truncation_error("The dynesty run", "it needs add_live=True")
    return make_nested_output(
        NestedRun("dynesty", float(results["logz"][-1]), float(results["logzerr"][-1])),
        None,
        as_array(results["samples"]),
        log_likelihood,
        normalize_log_weights(as_array(results["logwt"])),
        as_array(results["samples_u"]),
    )


def convert_anesthetic_samples(samples: Any) -> SamplerOutput:
    """Convert anesthetic's `NestedSamples`, `MCMCSamples` or `Samples`."""
    table = samples.drop_labels(axis=1) if samples.islabelled(axis=1) else samples
    reserved = ("logL", "logL_birth", "nlive", "insertion", "chain", "logP", "chi2")
    names = [
        name
        for name in table.columns
        if name not in reserved and not str(name).startswith(("chi2__", "minuslog"))
    ]
    labels = [name if isinstance(name, str) else f"x[{name}]" for name in names]
    values = np.column_stack([as_array(table[name]) for name in names])
    weights = as_array(table.get_weights())
    if "nlive" in table.columns:
        log_likelihood = as_array(table["logL"])
        _, log_z, se = compute_nested_weights(log_likelihood, as_array(table["nlive"]))
        if samples.beta != 1:
            raise InputError(f"The samples have beta={samples.beta}. Pass samples.set_beta(1).")
        run = NestedRun("nested-sampling", log_z, se)
        return make_nested_output(run, labels, values, log_likelihood, weights)
    density_name = next((name for name in ("logP", "logL") if name in table.columns), None)
    log_density = None if density_name is None else as_array(table[density_name])
    draws = make_labeled_draws(labels, values, log_density=log_density, weights=weights)
    if "chain" in table.columns:
        _, indices, lengths = np.unique(table["chain"], return_inverse=True, return_counts=True)
        draws = draws.take(np.argsort(indices, kind="stable"), lengths.tolist())
    reason = get_missing_temperature_reason(getattr(samples, "root", None))
    return SamplerOutput(draws, stored=None, missing_temperature_reason=reason)
