"""Test Poisson and binomial regressions for overdispersion, which inflates Bayes factors."""

import math
from collections.abc import Mapping

import numpy as np
from scipy import special

from marglik.errors import InputError
from marglik.numerics.arrays import Array, Indices, as_array
from marglik.regression_models.design_matrix import DesignMatrix, Matrix
from marglik.regression_models.factorization import FactoredDesign
from marglik.results.records import Check, Provenance

CHECK_NAME = "dispersion"
SIGNIFICANCE_LEVEL = 0.004
# A dispersion of φ multiplies a log Bayes factor by about φ, so less than this is immaterial.
MIN_DISPERSION = 1.1
_MAX_ITERATIONS = 100
_RIDGE = 1e-4  # keeps the fit finite under separation


def check_dispersion(
    link: str,
    design: DesignMatrix,
    factored: FactoredDesign,
    response: Array,
    offset: Array,
    rows: Indices,
) -> tuple[Check, ...]:
    """The check at the maximum-likelihood fit, or none if no table row has two or more trials.

    `rows` gives the table row of each response; binary outcomes of one row form a binomial count.
    The statistic is a weighted sum of the score terms of Dean (1992). The weights, 1/(1 +
    variance), give Pearson's statistic for large counts and keep its tail light for small ones.
    """
    first: Indices | slice = slice(None)
    counts, trials = response, np.ones(len(response))
    if link != "log":
        _, first, inverse = np.unique(rows, return_index=True, return_inverse=True)
        counts, trials = as_array(np.bincount(inverse, response)), as_array(np.bincount(inverse))
        if trials.max() < 2:
            return ()
    matrix, transform = factored.standardize(design.matrix[first], len(response))
    residual_fraction = 1 - (matrix.shape[1] + 1) / len(counts)
    if residual_fraction <= 0:
        return ()
    rate = _fit_rates(link, matrix, transform, counts, trials, offset[first])
    probability = np.zeros(1) if link == "log" else rate
    trial_variance, skew = rate * (1 - probability), 1 - 2 * probability
    variance = trials * trial_variance
    # The variance contributed by the other trials in the row, which correlation would inflate.
    other_variance = variance if link == "log" else variance - trial_variance
    residuals, weights = counts - trials * rate, 1 / (1 + variance)
    expected = float(weights @ other_variance)
    if expected < 1e-3:  # all counts are zero, or perfectly separated
        return ()
    scores = residuals**2 - skew * residuals - variance
    statistic = float(weights @ scores) + (1 - residual_fraction) * expected
    # Match a shifted chi-square to the second and third cumulants of the statistic.
    pairs = residual_fraction * weights**2 * variance * other_variance
    remaining_variance = other_variance if link == "log" else other_variance - trial_variance
    second_cumulant, third_cumulant = (
        2 * pairs.sum(),
        pairs @ (weights * (8 * remaining_variance + 4 * skew**2)),
    )
    df = 8 * second_cumulant**3 / max(third_cumulant**2, 1e-6 * second_cumulant**3)
    critical = (special.chdtri(df, SIGNIFICANCE_LEVEL) - df) * math.sqrt(second_cumulant / (2 * df))
    # With almost no information the approximation fails; require an excess of at least 1.
    critical = max(critical, 1.0)
    dispersion, limit = (1 + x / (residual_fraction * expected) for x in (statistic, critical))
    remedy = (
        "Use family='negative_binomial' (--family negative_binomial)."
        if link == "log"
        else "Add the missing predictors, or fit a beta-binomial model with Bambi (from_bambi)."
    )
    return (Check.at_most(CHECK_NAME, dispersion, max(limit, MIN_DISPERSION), remedy),)


def require_dispersion(models: Mapping[str, Provenance], enabled: bool) -> tuple[str, ...]:
    """Raise if every model fails its dispersion check; if not `enabled`, return that as a note.

    One model that passes is enough: the others then lack a predictor, as the comparison shows.
    """
    failed = {
        name: check
        for name, provenance in models.items()
        for check in provenance.model_checks
        if check.name == CHECK_NAME and not check.passed
    }
    if len(failed) < len(models):
        return ()
    name, check = min(failed.items(), key=lambda item: item[1].figure)
    message = (
        f"All {len(models):,} models fail the dispersion check: even for {name!r} the residual "
        f"variance is {check.figure:.3g} times that of its family (limit {check.limit:.3g}), so "
        f"the Bayes factors overstate the evidence. {check.advice}"
    )
    if enabled:
        raise InputError(
            f"{message} check_dispersion=False (--no-check-dispersion) skips the check."
        )
    return (message,)


@np.errstate(over="ignore")
def _fit_rates(
    link: str, matrix: Matrix, transform: Array, counts: Array, trials: Array, offset: Array
) -> Array:
    """Each row's fitted mean per trial, by Fisher scoring with a limit on the step."""
    if link == "log":
        offset = offset + math.log(counts.sum() + 0.5) - special.logsumexp(offset)
    coefficients, linear = np.zeros(len(transform)), offset
    for _ in range(_MAX_ITERATIONS):
        rate, derivative, variance = _invert_link(link, linear)
        weights = trials * derivative * (derivative / variance)
        scores = (counts - trials * rate) * (derivative / variance)
        border = (weights @ matrix)[None]
        inner = matrix.T @ (matrix * weights[:, None])
        inner = inner if isinstance(inner, np.ndarray) else inner.toarray()
        information = np.block([[weights.sum(keepdims=True)[None], border], [border.T, inner]])
        information = transform.T @ information @ transform
        information += (_RIDGE + 1e-15 * np.trace(information)) * np.eye(len(transform))
        gradient = np.append(scores.sum(), scores @ matrix) @ transform - _RIDGE * coefficients
        step = np.linalg.solve(information, gradient)
        direction = transform @ step
        change = direction[0] + matrix @ direction[1:]
        # Rows that move further into a tail where they already have no weight need no limit.
        relevant = (weights > 1e-8) | (np.sign(change) != np.sign(linear))
        fraction = 3 / np.abs(change[relevant]).max(initial=3)
        coefficients, linear = coefficients + fraction * step, linear + fraction * change
        if step @ gradient < 1e-4:
            break
    return _invert_link(link, linear)[0]


def _invert_link(link: str, linear: Array) -> tuple[Array, Array, Array]:
    """The mean of one trial, its derivative in `linear`, and its variance."""
    if link == "log":
        mean = np.exp(np.clip(linear, -200, 200))
        return mean, mean, mean
    if link == "logit":
        linear = np.clip(linear, -30, 30)
        mean = special.expit(linear)
        variance = mean * special.expit(-linear)
        return mean, variance, variance
    linear = np.clip(linear, -7.5, 7.5)
    mean = special.ndtr(linear)
    return mean, np.exp(-(linear**2) / 2) / math.sqrt(2 * math.pi), mean * special.ndtr(-linear)
