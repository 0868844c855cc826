"""The two-sample t test with a variance for each group (the Behrens-Fisher problem).

Each variance has the prior 1/σ². The effect size is the difference of means divided by the pooled
σ, where σ² is the mean of the two variances weighted by degrees of freedom, as in Cohen's d. Given
λ = log(σ₁²/σ₂²), whose prior is flat, the model is a weighted t test, so both evidences are
integrals over λ of the equal-variance results.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from marglik.hypothesis_tests.priors import StudentPrior
from marglik.numerics.arrays import Array, as_array
from marglik.numerics.weights import logsumexp, normalize_log_weights
from marglik.regression_models.zellner_siow import compute_log_null_evidence
from marglik.t_test.t_statistic import EffectHypotheses, TStatistic, compute_effect_density

# One-sided levels of the F test, by the sign of (size of the group with the larger variance) minus
# (size of the other). Pooling overstates the evidence only where that sign is negative.
F_TEST_LEVELS = {-1: 0.003, 0: 0.004, 1: 0.001}
MAX_STANDARD_ERROR_RATIO = 1.1  # Welch's over the pooled one
MIN_POOLED_T = 2.2  # below it, the default two-sided Bayes factor is under 3 at any sample size
DECISIVE_WELCH_P_VALUE = 0.01  # below it, the evidence does not depend on pooling alone
_NEGLIGIBLE_LOG_WEIGHT = 36


def detect_inflated_evidence(unequal: UnequalVariances, pooled_t: float) -> bool:
    """Whether evidence for a difference may be an artifact of pooling the variances.

    An F test has little power in a small group. This condition holds where the pooled t is large,
    the pooled standard error is materially below Welch's, and Welch's test is not decisive.
    """
    welch_t, df = unequal.compute_welch_test()
    return bool(
        abs(pooled_t) > max(MIN_POOLED_T, MAX_STANDARD_ERROR_RATIO * abs(welch_t))
        and 2 * special.stdtr(df, -abs(welch_t)) > DECISIVE_WELCH_P_VALUE
    )


def detect_unequal_variances(residuals: list[Array], sds: tuple[float, ...]) -> bool:
    """Whether an F test rejects equal variances, given each group's residuals and sd.

    The degrees of freedom are reduced by any excess kurtosis, which inflates the variance of a
    sample variance (Box and Andersen, 1955).
    """
    sizes = np.array([len(group) for group in residuals])
    standardized = np.concatenate([group / sd for group, sd in zip(residuals, sds, strict=True)])
    squares = standardized**2
    expected_kurtosis = 3 * (sizes - 1) / (sizes + 1) @ sizes / sizes.sum()
    excess = max(float(np.mean(squares**2) / np.mean(squares) ** 2 - expected_kurtosis), 0.0)
    df = (sizes - 1) / (1 + excess / 2)
    wide, narrow = (0, 1) if sds[0] > sds[1] else (1, 0)
    p_value = special.fdtr(df[narrow], df[wide], (sds[narrow] / sds[wide]) ** 2)
    return bool(p_value < F_TEST_LEVELS[int(np.sign(sizes[wide] - sizes[narrow]))])


@dataclass(frozen=True, slots=True)
class UnequalVariances:
    """The sufficient statistics. `difference` is that of the means, minus its null value."""

    sizes: tuple[int, ...]
    sds: tuple[float, ...]
    difference: float

    def compute_welch_test(self) -> tuple[float, float]:
        """Welch's t and Satterthwaite's degrees of freedom."""
        errors = np.divide(self.sds, np.sqrt(self.sizes))
        se = math.hypot(*errors)
        return self.difference / se, float(1 / ((errors / se) ** 4 @ (1 / self._group_df)))

    def compute_cohens_d(self) -> float:
        return self.difference / math.hypot(*np.sqrt(self._group_df / self._df) * self.sds)

    def compute_log_evidence(self, hypotheses: EffectHypotheses, model: str) -> tuple[float, float]:
        """Log Z of `model`, "alternative" or "null", and a bound on its error."""
        return self._integrate(hypotheses, model)[:2]

    def compute_effect_density(self, prior: StudentPrior) -> tuple[Array, Array]:
        """Effect sizes, and their posterior density under the untruncated prior."""
        hypotheses = EffectHypotheses(prior)
        _, _, nodes, values = self._integrate(hypotheses, "alternative")
        nodes = nodes[values > values.max() - 14]
        # Neighbouring components must overlap, or the mixture has a spike for each node.
        _, t, n_effective = self._condition(nodes)
        posterior_sd = np.sqrt((1 + t**2 / (2 * self._df)) / n_effective)
        distance = (np.abs(np.diff(t / np.sqrt(n_effective))) / posterior_sd[1:]).sum()
        count = int(np.clip(max(distance, len(nodes) / 2), 16, 400))
        nodes = np.linspace(nodes[0], nodes[-1], count)
        weights = normalize_log_weights(self._evaluate(nodes, hypotheses, "alternative"))
        _, t, n_effective = self._condition(nodes)
        components = [
            compute_effect_density(TStatistic(statistic, self._df, size), prior)
            for statistic, size in zip(t.tolist(), n_effective.tolist(), strict=True)
        ]
        grid = np.unique(np.concatenate([points for points, _ in components]))[:: count // 4]
        density = weights @ np.array([np.interp(grid, *part, 0, 0) for part in components])
        return grid, as_array(density / np.trapezoid(density, grid))

    @property
    def _group_df(self) -> Array:
        return np.array(self.sizes, dtype=np.float64) - 1

    @property
    def _df(self) -> int:
        return sum(self.sizes) - 2

    def _condition(self, log_ratio: Array) -> tuple[Array, Array, Array]:
        """The null's log Z, t and the effective sample size, given each value of λ."""
        unit, sizes = max(self.sds), np.array(self.sizes)
        fractions = self._group_df / self._df
        log_odds = log_ratio + math.log(fractions[0] / fractions[1])
        variances = special.expit([log_odds, -log_odds]) / fractions[:, None]  # (2, nodes), in σ²
        n_effective = 1 / ((1 / sizes) @ variances)
        squares = (self._group_df * np.divide(self.sds, unit) ** 2) @ (1 / variances)
        t = self.difference / unit * np.sqrt(n_effective * self._df / squares)
        log_squares = np.log(squares) + np.log1p(t**2 / self._df)
        log_null = compute_log_null_evidence(self._df + 1, 2 * math.log(unit), 0.0) - 0.5 * (
            (self._df + 1) * log_squares
            + np.log(sizes @ (1 / variances))
            + sizes @ np.log(variances)
        )
        return log_null, t, n_effective

    def _evaluate(self, log_ratio: Array, hypotheses: EffectHypotheses, model: str) -> Array:
        """Log Z of `model` given each value of λ."""
        log_null, t, n_effective = self._condition(log_ratio)
        log_factors = [
            hypotheses.compute_log_factor(TStatistic(statistic, self._df, size), model)[0]
            for statistic, size in zip(t.tolist(), n_effective.tolist(), strict=True)
        ]
        return as_array(log_null + log_factors)

    def _integrate(
        self, hypotheses: EffectHypotheses, model: str
    ) -> tuple[float, float, Array, Array]:
        """Log Z of `model`, its error bound, and the nodes and values of the integral over λ.

        The trapezoid rule, bisected only where the integrand may be significant: with large
        groups the modes are narrow, and the null can have two.
        """
        width = math.sqrt(float((2 / self._group_df).sum()))  # the posterior sd of λ
        center = 2 * math.log(self.sds[0] / self.sds[1])
        # Either variance may absorb the difference of means; beyond that the tails are exponential.
        max_residual = abs(self.difference) + hypotheses.max_location * max(self.sds)
        absorbed = np.log1p(np.divide(max_residual, self.sds) ** 2)
        above, below = absorbed + 9 * width + 2 * _NEGLIGIBLE_LOG_WEIGHT / self._group_df
        step, final_step = float(above + below) / 32, min(width / 3, 0.3)
        step = final_step * 2 ** max(math.ceil(math.log2(step / final_step)), 0)
        indices = np.arange(-math.ceil(below / step), math.ceil(above / step) + 1)
        values = self._evaluate(center + step * indices, hypotheses, model)
        while step > final_step:
            # A mode between two nodes exceeds them by up to (step / width)² / 8.
            kept = values > values.max() - _NEGLIGIBLE_LOG_WEIGHT - (step / width) ** 2 / 2
            midpoints = np.union1d(2 * indices[kept] - 1, 2 * indices[kept] + 1)
            step /= 2
            indices = np.concatenate([2 * indices[kept], midpoints])
            new_values = self._evaluate(center + step * midpoints, hypotheses, model)
            values = np.concatenate([values[kept], new_values])
        even, odd = (float(logsumexp(values[indices % 2 == parity])) for parity in (0, 1))
        value = float(np.logaddexp(even, odd)) + math.log(step)
        error = abs(even - odd) / 2 + 1e-9 + 1e-14 * (self._df + abs(value))
        order = np.argsort(indices)
        return value, error, center + step * indices[order], values[order]
