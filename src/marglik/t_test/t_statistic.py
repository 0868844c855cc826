"""The likelihood of an effect size δ given a t statistic, and its Bayes factor."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from marglik.hypothesis_tests.priors import (
    ALTERNATIVE_SIGNS,
    StudentPrior,
    describe_truncation,
    get_alternative_region,
)
from marglik.hypothesis_tests.quadrature import Anchor, Interval, tabulate_density
from marglik.numerics.arrays import Array, as_array
from marglik.numerics.weights import normalize_log_weights
from marglik.regression_models import zellner_siow

_INNER_NODES = np.arange(-20, 8, 0.5)
# From this df the integrand is near enough to a normal that half the nodes leave an error of 1e-12.
_MIN_NEAR_NORMAL_DF = 60
_NEAR_NORMAL_NODES = np.arange(-10.5, 7.7, 0.7)


@dataclass(frozen=True, slots=True)
class TStatistic:
    """A statistic that is noncentral t, with the noncentrality parameter δ·√n_effective."""

    t: float
    df: float
    n_effective: float

    @classmethod
    def from_sizes(cls, t: float, sizes: tuple[int, ...]) -> TStatistic:
        return cls(t, sum(sizes) - len(sizes), 1 / sum(1 / size for size in sizes))

    @property
    def anchor(self) -> Anchor:
        """Cohen's d, and its approximate standard error."""
        observed = self.t / math.sqrt(self.n_effective)
        return observed, math.sqrt(1 / self.n_effective + observed**2 / (2 * self.df))

    def compute_log_null(self) -> float:
        """Return the log density of t at δ = 0."""
        log_kernel = math.log(self.df) + (self.df + 1) * math.log1p(self.t**2 / self.df)
        return float(-special.betaln(self.df / 2, 0.5) - log_kernel / 2)

    def compute_log_ratio(self, effects: Array) -> Array:
        """Return the log density of t at δ = `effects`, shape (m,), minus that at δ = 0.

        With c the noncentrality parameter and b = c·t/√(df + t²), the density is proportional to
        ∫ w^df exp(−w²/2 + b·w − c²/2) dw. The trapezoid rule in log w is centered on the mode,
        √(df + 1)·exp(asinh(b / (2√(df + 1)))). `scipy.stats.nct` underflows in the tails.
        """
        t, df, shape = self.t, self.df, self.df + 1
        noncentrality = np.append(effects, 0.0) * math.sqrt(self.n_effective)
        log_mode = np.arcsinh(noncentrality * t / math.sqrt(4 * shape * (df + t**2)))
        squared_mode = shape * np.exp(2 * log_mode)
        width = (squared_mode + shape) ** -0.5
        offsets = np.outer(width, _INNER_NODES if df < _MIN_NEAR_NORMAL_DF else _NEAR_NORMAL_NODES)
        changes = np.expm1(offsets)
        terms = np.exp(shape * (offsets - changes) - squared_mode[:, None] * changes**2 / 2)
        values = (
            np.log(terms.sum(axis=1) * width)
            + shape * (log_mode - np.expm1(-2 * log_mode) / 2)
            - noncentrality**2 * (df / (df + t**2)) / 2
        )
        return as_array(values[:-1] - values[-1])


@dataclass(frozen=True, slots=True)
class EffectHypotheses:
    """The priors on δ of both models.

    With `null_interval`, the null is `prior` truncated to it and the alternative is `prior`
    outside it (Morey and Rouder, 2011). Otherwise the null is δ = 0.
    """

    prior: StudentPrior
    alternative: str = "two-sided"
    null_interval: Interval | None = None

    @property
    def is_default(self) -> bool:
        """Whether these are a Cauchy prior centered on 0 and a point null."""
        return self.prior == StudentPrior(self.prior.scale) and self.null_interval is None

    @property
    def null_bounds(self) -> Interval:
        return self.null_interval or (0.0, 0.0)

    @property
    def max_location(self) -> float:
        """The largest |δ| at which either prior can be concentrated."""
        locations = (self.prior.location, *self.null_bounds)
        return max(abs(location) for location in locations if math.isfinite(location))

    def describe(self, model: str) -> str:
        low, high = self.null_bounds
        if model == "alternative":
            return self.prior.describe() + describe_truncation(self.alternative, low, high)
        return (
            f"{self.prior.describe()}, within [{low:.10g}, {high:.10g}] only" if low < high else "0"
        )

    def compute_log_factor(self, statistic: TStatistic, model: str) -> tuple[float, float]:
        """Return the log Bayes factor of `model` against δ = 0, and a bound on its error."""
        if model == "null" and self.null_interval is None:
            return 0.0, 0.0
        if self.is_default:
            return _compute_cauchy_log_factor(statistic, self.prior.scale, self.alternative)
        bounds = self.null_bounds
        region = (bounds,) if model == "null" else get_alternative_region(self.alternative, bounds)
        return self.prior.compute_log_mean(statistic.compute_log_ratio, statistic.anchor, region)


def compute_effect_density(statistic: TStatistic, prior: StudentPrior) -> tuple[Array, Array]:
    """Return a grid of effect sizes, and their posterior density under the untruncated prior."""

    def compute_log_density(effects: Array) -> Array:
        return statistic.compute_log_ratio(effects) + prior.compute_log_kernel(effects)

    if prior != StudentPrior(prior.scale):
        return tabulate_density(compute_log_density, [statistic.anchor, prior.anchor])
    # Under a centered Cauchy prior a fixed grid suffices.
    observed, sd = statistic.anchor
    around_zero = np.geomspace(1e-3 * min(prior.scale, sd), abs(observed) + 14 * sd, 600)
    around_mode = observed + sd * np.linspace(-14, 14, 2001)
    grid = np.unique(np.concatenate([-around_zero, around_zero, around_mode]))
    density = normalize_log_weights(compute_log_density(grid))
    return grid, as_array(density / np.trapezoid(density, grid))


def _compute_cauchy_log_factor(
    statistic: TStatistic, scale: float, alternative: str
) -> tuple[float, float]:
    """Return the log Bayes factor of Rouder and others (2009), and a bound on its error.

    A Cauchy is a mixture of normals over g, so this is a regression on one column. A one-sided
    prior multiplies by twice the posterior probability of its side, which given g is Student's.
    """
    t, df = statistic.t, statistic.df
    unexplained, rate = df / (df + t**2), statistic.n_effective * scale**2 / 2
    log_g = zellner_siow.make_log_g_grid(df + 1, 1, rate, unexplained)
    values = zellner_siow.compute_log_integrand(log_g, np.array([unexplained]), df + 1, 1, rate)
    if sign := ALTERNATIVE_SIGNS[alternative]:
        z = sign * t * np.sqrt((df + 1) / (df + (df + t**2) * np.exp(-log_g)))
        values += math.log(2) + zellner_siow.compute_log_t_cdf(z, df + 1)
    (value,), (error,) = zellner_siow.integrate_over_log_g(
        log_g, values, df + df * math.log1p(t**2 / df)
    )
    return float(value), float(error)
