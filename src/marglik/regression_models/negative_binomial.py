"""Negative binomial regression: log link, and variance = mean + dispersion · mean²."""

import math
from dataclasses import dataclass

import numpy as np
from scipy import special

from marglik.numerics import stirling
from marglik.numerics.arrays import HALF_LOG_2PI, Array, as_array
from marglik.regression_models.design_matrix import DesignMatrix
from marglik.regression_models.factorization import FactoredDesign
from marglik.regression_models.glm import GlmLikelihood, GlmTarget
from marglik.results.layout import Layout

DISPERSION_PRIOR = "its square root is Exponential(1)"
_LOG_STEP = 1e-4  # of the central difference in log(dispersion)


@dataclass(frozen=True, slots=True)
class NegativeBinomialLikelihood:
    """A function of parameters (points, columns + 1): the coefficients, then the dispersion.

    Each term is the log mass at mean = count, minus a deviance in d = log(mean / count), so that
    no large terms cancel for large counts or in the Poisson limit.
    """

    poisson: GlmLikelihood  # supplies d, tile by tile
    counts: Array  # the distinct positive counts
    frequencies: Array

    @classmethod
    def from_poisson(cls, poisson: GlmLikelihood) -> NegativeBinomialLikelihood:
        positive = poisson.response > 0
        counts, inverse = np.unique(poisson.response[positive], return_inverse=True)
        return cls(poisson, counts, as_array(np.bincount(inverse, poisson.row_counts[positive])))

    @np.errstate(all="ignore")
    def __call__(self, parameters: Array) -> Array:
        sizes = 1 / parameters[:, -1]
        total = self._compute_saturated(sizes)
        for points, rows, linear in self.poisson.iter_tiles(parameters[:, :-1]):
            counts, multiplicities = (
                self.poisson.response[rows, None],
                self.poisson.row_counts[rows],
            )
            size, positive = sizes[points], counts > 0
            inverse = 1 / (counts + size)
            excess = np.maximum(counts, 1) * np.expm1(linear) + ~positive  # mean − count
            total[points] -= size * (multiplicities @ np.log1p(excess * inverse))
            deficit = np.expm1(-linear * positive)
            total[points] -= (multiplicities * counts[:, 0]) @ np.log1p(size * inverse * deficit)
        return np.where(np.isfinite(total), total, -np.inf)

    @np.errstate(all="ignore")
    def gradient(self, parameters: Array) -> Array:
        """Analytic in the coefficients. The dispersion's digamma form cancels near zero, so a
        central difference replaces it."""
        coefficients, dispersion = parameters[:, :-1], parameters[:, -1]

        def compute_score(points: slice, rows: slice, linear: Array) -> Array:
            counts = self.poisson.response[rows, None]
            means = np.maximum(counts, 1) * np.exp(linear)
            return as_array((counts - means) / (1 + means * dispersion[points]))

        above, below = (
            self(np.column_stack([coefficients, dispersion * math.exp(step)]))
            for step in (_LOG_STEP, -_LOG_STEP)
        )
        gradient = self.poisson.sum_scores(coefficients, compute_score)
        return np.column_stack([gradient, (above - below) / (2 * _LOG_STEP * dispersion)])

    def _compute_saturated(self, sizes: Array) -> Array:
        """The log-likelihood if every mean equalled its count."""
        zero_count = self.poisson.row_counts.sum() - self.frequencies.sum()
        total = np.full(len(sizes), self.poisson.constant + zero_count)
        chunk_size = max(2**15 // max(len(sizes), 1), 1)
        for start in range(0, len(self.counts), chunk_size):
            counts = self.counts[start : start + chunk_size, None]
            rising = stirling.compute_log_pochhammer_remainder(sizes, sizes + counts, counts)
            terms = rising - sizes * np.log1p(counts / sizes)
            total += self.frequencies[start : start + chunk_size] @ terms
        return total


class NegativeBinomialTarget(GlmTarget):
    """The Poisson model's default prior, and √dispersion ~ Exponential(1), which has its mode at
    the Poisson limit. The last coordinate is the normal score of that prior."""

    log_concave = False

    def __init__(
        self,
        design: DesignMatrix,
        factored: FactoredDesign,
        response: Array,
        offset: Array,
        scale: float,
    ) -> None:
        super().__init__("log", design, factored, response, offset, scale)
        self.ndim += 1
        self.layout = Layout.from_shapes(dict.fromkeys([*self.layout.names, "dispersion"], ()))
        self._count_likelihood = NegativeBinomialLikelihood.from_poisson(self._likelihood)

    def log_likelihood(self, points: Array) -> Array:
        return self._count_likelihood(self._scale_points(points))

    @np.errstate(all="ignore")
    def gradient(self, points: Array) -> Array:
        gradient, score = self._count_likelihood.gradient(self._scale_points(points)), points[:, -1]
        hazard = math.sqrt(2 / math.pi) / special.erfcx(score / math.sqrt(2))
        gradient[:, :-1] *= self._scales
        gradient[:, -1] *= -2 * special.log_ndtr(-score) * hazard
        return as_array(gradient - points)

    def to_parameters(self, points: Array) -> Array:
        dispersion = self._scale_points(points)[:, -1]
        return np.column_stack([super().to_parameters(points[:, :-1]), dispersion])

    @np.errstate(all="ignore")
    def from_parameters(self, parameters: Array) -> Array:
        score = -special.ndtri_exp(-np.sqrt(parameters[:, -1]))
        return np.column_stack([super().from_parameters(parameters[:, :-1]), score])

    @np.errstate(all="ignore")
    def parameter_log_prior(self, parameters: Array) -> Array:
        root, score = np.sqrt(parameters[:, -1]), self.from_parameters(parameters)[:, -1]
        log_jacobian = score**2 / 2 + HALF_LOG_2PI - root - np.log(2 * root)
        return as_array(super().parameter_log_prior(parameters) + log_jacobian)

    @np.errstate(over="ignore")
    def _scale_points(self, points: Array) -> Array:
        dispersion = np.maximum(special.log_ndtr(-points[:, -1]) ** 2, 1e-200)
        return np.column_stack([points[:, :-1] * self._scales, dispersion])
