"""Compare a nested-sampling run's own log Z with an estimate that does not use its volumes."""

import math
from dataclasses import replace

from marglik.methods.from_draws.chains import is_likelihood_ordered
from marglik.methods.from_draws.nested_run import NestedRun, get_annotations
from marglik.results.draws import Draws
from marglik.runtime.job import Estimate

MAX_RUN_Z_SCORE = 3.0


def describe_run(run: NestedRun) -> str:
    decimal_places = _get_decimal_places(run)
    error = f" ± {run.se:.{decimal_places}f}" if math.isfinite(run.se) else ""
    return f"The {run.sampler} run's own log Z is {run.log_z:.{decimal_places}f}{error}"


def add_run_comparison(estimate: Estimate, run: NestedRun | None) -> Estimate:
    """Return `estimate` with a first note that states whether `run` agrees with it."""
    if run is None or not math.isfinite(run.log_z):
        return estimate
    note = f"{describe_run(run)}."
    if estimate.reliable:
        difference, se = run.log_z - estimate.log_z, math.hypot(run.se, estimate.se)
        side = "above" if difference > 0 else "below"
        distance = f"{abs(difference):.{_get_decimal_places(run)}f}"
        note = f"{describe_run(run)}, {distance} {side} this result"
        if not se > 0:
            note += "; it records no standard error."
        elif (z_score := abs(difference) / se) <= MAX_RUN_Z_SCORE:
            note += f". They agree ({z_score:.1f} standard errors)."
        else:
            note += (
                f". They DISAGREE ({z_score:.1f} standard errors): the run's prior volumes are "
                "biased, or it used another prior or likelihood than this result."
            )
    return replace(estimate, notes=(note, *estimate.notes))


def has_volume_noise(draws: Draws) -> bool:
    """Whether `draws` are from a nested run whose weights use expected prior volumes."""
    if (run := get_annotations(draws)[0]) is not None:
        return run.has_volume_noise
    return draws.weights is not None and is_likelihood_ordered(draws)


def _get_decimal_places(run: NestedRun) -> int:
    return 3 if run.se < 0.03 else 2
