"""The inverse temperatures of the stepping stone method."""

import math

import numpy as np
from scipy import optimize

from marglik.errors import InputError
from marglik.model.target import ClosedForm
from marglik.numerics.arrays import Array

LEVEL_VARIANCE = 0.5  # smaller steps would save under a fifth of the draws


def compute_exact_schedule(form: ClosedForm) -> Array:
    """Return inverse temperatures from 0 to 1 whose steps have the variance `LEVEL_VARIANCE`."""
    powers = [0.0]

    def compute_log_excess(log_step: float) -> float:
        moment = form.log_second_moment(powers[-1], math.exp(log_step))
        return math.log(max(moment, 1e-300) / math.log1p(LEVEL_VARIANCE))  # nearly a straight line

    while compute_log_excess(max_log_step := math.log1p(-powers[-1])) > 1e-3:
        min_log_step = math.log(powers[-1]) - 12 if powers[-1] else -700.0
        powers.append(
            powers[-1]
            + math.exp(optimize.brentq(compute_log_excess, min_log_step, max_log_step, xtol=1e-4))
        )
    return np.array([*powers, 1.0])


def describe_schedule(powers: Array) -> str:
    formatted = [f"{power:.3g}" for power in powers]
    listed = ", ".join(
        formatted if len(formatted) <= 12 else [*formatted[:5], "…", *formatted[-5:]]
    )
    return f"The inverse temperatures, {len(powers)} in all: {listed}."


def make_too_few_draws_error(n_draws: int, min_draw_count: int) -> InputError:
    return InputError(
        f"n_draws is {n_draws:,}, and this schedule needs {min_draw_count:,}. Raise it."
    )
