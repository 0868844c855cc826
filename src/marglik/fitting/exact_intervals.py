"""Confidence intervals from pivots, or from the exact distribution of a sum of counts.

Sources: Clopper and Pearson (1934) for the binomial, Garwood (1936) for the Poisson, and
Chhikara and Folks (1989) for the inverse Gaussian.
"""

import math
from collections.abc import Callable, Mapping

import numpy as np
from scipy import special

from marglik.families.builtin import bounded, continuous, discrete
from marglik.families.summaries.summary import Summary
from marglik.numerics.arrays import Array, as_array

# From a summary, the fixed parameters and the two tail probabilities: both ends, by parameter.
Solver = Callable[[Summary, Mapping[str, float], Array], Mapping[str, Array]]


@np.errstate(all="ignore")
def compute_exact_intervals(
    summary: Summary, fixed: Mapping[str, float], level: float
) -> dict[str, tuple[float, float]] | None:
    """An exact interval for each free parameter, or None unless all of them have one."""
    solve = _SOLVERS.get(type(summary.family))
    if solve is None or not summary.reduced:
        return None
    ends = solve(summary, fixed, np.array([1 - level, 1 + level]) / 2)
    free = [name for name in summary.family.parameters if name not in fixed]
    if not set(free) <= set(ends):
        return None
    return {name: (float(ends[name].min()), float(ends[name].max())) for name in free}


def _solve_normal(summary: Summary, fixed: Mapping[str, float], tails: Array) -> dict[str, Array]:
    (location, scale), (mean, variance), n = summary.family.parameters, summary.pairs[0], summary.n
    if scale in fixed:
        return {location: mean + special.ndtri(tails) * fixed[scale] / math.sqrt(n)}
    if location in fixed:
        squares = n * (variance + (mean - fixed[location]) ** 2)
        return {scale: np.sqrt(squares / special.chdtri(n, tails))}
    return {
        location: mean + special.stdtrit(n - 1, tails) * math.sqrt(variance / (n - 1)),
        scale: np.sqrt(n * variance / special.chdtri(n - 1, tails)),
    }


def _solve_exponential(summary: Summary, _: Mapping[str, float], tails: Array) -> dict[str, Array]:
    return {"rate": special.gammaincinv(summary.n, tails) / (summary.n * summary.pairs[0][0])}


def _solve_gamma(summary: Summary, fixed: Mapping[str, float], tails: Array) -> dict[str, Array]:
    if "shape" not in fixed:
        return {}
    total = summary.n * summary.pairs[0][0]
    scale = total / special.gammaincinv(summary.n * fixed["shape"], tails)
    return {"scale": 1 / scale if isinstance(summary.family, continuous.InverseGamma) else scale}


def _solve_inverse_gaussian(
    summary: Summary, fixed: Mapping[str, float], tails: Array
) -> dict[str, Array]:
    (mean, gap), n = summary.pairs[0], summary.n
    if "mean" in fixed:
        deviance = n * (gap + (mean / fixed["mean"] - 1) ** 2 / mean)
        return {"shape": special.chdtri(n, tails) / deviance}
    if "shape" in fixed:
        relative_error = special.ndtri(tails) * math.sqrt(mean / (n * fixed["shape"]))
    else:
        relative_error = special.stdtrit(n - 1, tails) * math.sqrt(mean * gap / (n - 1))
    return {
        "mean": mean / np.maximum(1 + relative_error, 0.0),
        "shape": special.chdtri(n - 1, tails) / (n * gap),
    }


def _bound_relative_gap(degrees: float, tails: Array) -> Array:
    """The range of (extreme value − end of the support) / spread: P(> c) = (1 + c)^−degrees."""
    return np.array([0.0, math.expm1(-math.log(2 * tails[0]) / degrees)])


def _solve_pareto(summary: Summary, fixed: Mapping[str, float], tails: Array) -> dict[str, Array]:
    n, minimum = summary.n, summary.minimum
    if "shape" in fixed:
        return {"scale": minimum * np.array([1, 2 * tails[0]]) ** (1 / (n * fixed["shape"]))}
    mean_excess = summary.pairs[0][0] - math.log(fixed.get("scale", minimum))
    return {
        "shape": special.gammaincinv(n - ("scale" not in fixed), tails) / (n * mean_excess),
        "scale": minimum * np.exp(-mean_excess * _bound_relative_gap(n - 1, tails)),
    }


def _solve_uniform(summary: Summary, fixed: Mapping[str, float], tails: Array) -> dict[str, Array]:
    width = fixed.get("high", summary.maximum) - fixed.get("low", summary.minimum)
    gaps = width * _bound_relative_gap(summary.n - (not fixed), tails)
    return {"low": summary.minimum - gaps, "high": summary.maximum + gaps}


def _get_total(summary: Summary) -> int:
    return round(summary.n * summary.pairs[0][0])


def _solve_binomial(summary: Summary, _: Mapping[str, float], tails: Array) -> dict[str, Array]:
    successes = float(_get_total(summary))
    failures = summary.n * summary.family.domain[1] - successes
    return {"p": special.betaincinv([successes, successes + 1], [failures + 1, failures], tails)}


def _solve_poisson(summary: Summary, _: Mapping[str, float], tails: Array) -> dict[str, Array]:
    total = float(_get_total(summary))
    return {"rate": as_array(special.gammaincinv([total, total + 1], tails) / summary.n)}


def _solve_geometric(summary: Summary, _: Mapping[str, float], tails: Array) -> dict[str, Array]:
    failures = _get_total(summary) - summary.n
    return {"p": special.betaincinv(summary.n, [failures + 1, failures], tails)}


_SOLVERS: dict[type, Solver] = {
    continuous.Normal: _solve_normal,
    continuous.Lognormal: _solve_normal,
    continuous.Exponential: _solve_exponential,
    continuous.Gamma: _solve_gamma,
    continuous.InverseGamma: _solve_gamma,
    continuous.InverseGaussian: _solve_inverse_gaussian,
    bounded.Pareto: _solve_pareto,
    bounded.Uniform: _solve_uniform,
    discrete.Bernoulli: _solve_binomial,
    discrete.Binomial: _solve_binomial,
    discrete.Poisson: _solve_poisson,
    discrete.Geometric: _solve_geometric,
}
