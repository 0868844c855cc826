"""Logistic, probit and Poisson likelihoods, and their unit-free default prior."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from scipy import special

from marglik.model.target import Target
from marglik.numerics import stirling
from marglik.numerics.arrays import HALF_LOG_2PI, Array, Indices, as_array
from marglik.regression_models.design_matrix import DesignMatrix, Matrix
from marglik.regression_models.factorization import FactoredDesign
from marglik.results.layout import Layout

# The prior standard deviations of (the linear predictor at the means, a standardised slope).
# A probit is about a logit divided by 1.6.
DEFAULT_SCALES = {"logit": (2.5, 1.0), "probit": (1.5, 0.6), "log": (5.0, 0.5)}

_TILE_ROWS = 1000  # a product of this many factors of at most 2 cannot overflow
_TILE_POINTS = 64  # with `_TILE_ROWS`, a tile that stays in the processor's cache


@dataclass(frozen=True, slots=True)
class GlmLikelihood:
    """A function of coefficients (points, columns). The first column is the intercept's.

    Counts are parameterized by d = log(rate / count), so that large counts cause no
    cancellation: log L = constant + Σ count·(d − expm1(d)).
    A zero count uses count = 1 in d.
    """

    link: str
    matrix: Matrix  # for a binary response, the rows of failures are negated
    offset: Array  # signed likewise; for counts, minus log(count)
    response: Array
    row_counts: Array  # the multiplicity of each row
    constant: float
    transform: Array | None = None  # maps the coefficients to those of the matrix's columns

    @classmethod
    def from_data(
        cls,
        link: str,
        columns: Matrix,
        response: Array,
        offset: Array,
        transform: Array | None = None,
    ) -> GlmLikelihood:
        sign = np.ones(len(response)) if link == "log" else 2 * response - 1
        matrix: Matrix
        if isinstance(columns, np.ndarray):
            matrix = np.ascontiguousarray(np.column_stack([np.ones(len(response)), columns]))
            matrix *= sign[:, None]
        else:
            from scipy import sparse

            matrix = sparse.hstack([sign[:, None], columns * sign[:, None]], format="csr")
        if link == "log":
            base = np.maximum(response, 1)
            remainder = stirling.compute_log_pochhammer_remainder(
                np.ones(1), response + 1, response
            )
            constant = float((response - base - response * np.log1p(1 / base) - remainder).sum())
            offset = offset - np.log(base)
        else:
            offset, constant = offset * sign, 0.0
        rows, multiplicities = _deduplicate_rows(matrix, offset, response)
        return cls(
            link, matrix[rows], offset[rows], response[rows], multiplicities, constant, transform
        )

    @np.errstate(over="ignore", invalid="ignore")
    def __call__(self, coefficients: Array) -> Array:
        total = np.full(len(coefficients), self.constant)
        for points, rows, linear in self.iter_tiles(coefficients):
            multiplicities, counts = self.row_counts[rows], self.response[rows]
            if self.link == "log":
                total[points] += (multiplicities * counts) @ linear
                total[points] -= (multiplicities * np.maximum(counts, 1)) @ np.expm1(linear)
            elif self.link == "probit":
                total[points] += multiplicities @ special.log_ndtr(linear)
            elif multiplicities.max() > 1:
                total[points] += multiplicities @ special.log_expit(linear)
            else:
                total[points] += _sum_log_logistic(linear)
        return np.where(np.isfinite(total), total, -np.inf)

    @np.errstate(over="ignore", invalid="ignore")
    def gradient(self, coefficients: Array) -> Array:
        return self.sum_scores(coefficients, self._compute_score)

    def sum_scores(
        self, coefficients: Array, compute_score: Callable[[slice, slice, Array], Array]
    ) -> Array:
        """A gradient, from each tile's derivatives with respect to the linear predictor."""
        total = np.zeros(coefficients.shape)
        for points, rows, linear in self.iter_tiles(coefficients):
            score = compute_score(points, rows, linear)
            total[points] += (score.T * self.row_counts[rows]) @ self.matrix[rows]
        return total if self.transform is None else total @ self.transform

    def _compute_score(self, points: slice, rows: slice, linear: Array) -> Array:
        if self.link == "logit":
            return as_array(1 / (1 + np.exp(linear)))
        if self.link == "probit":
            return as_array(math.sqrt(2 / math.pi) / special.erfcx(-linear / math.sqrt(2)))
        counts = self.response[rows, None]
        return as_array(counts - np.maximum(counts, 1) * np.exp(linear))

    def iter_tiles(self, coefficients: Array) -> Iterator[tuple[slice, slice, Array]]:
        """The linear predictor, shape (rows, points), a tile at a time."""
        if self.transform is not None:
            coefficients = coefficients @ self.transform.T
        has_offset = self.offset.any()
        tile_width = _TILE_POINTS * max(_TILE_ROWS // len(self.response), 1)
        for first in range(0, len(coefficients), tile_width):
            points = slice(first, first + tile_width)
            columns = np.ascontiguousarray(coefficients[points].T)
            for start in range(0, len(self.response), _TILE_ROWS):
                rows = slice(start, start + _TILE_ROWS)
                linear = self.matrix[rows] @ columns
                if has_offset:
                    linear += self.offset[rows, None]
                yield points, rows, linear


def _deduplicate_rows(
    matrix: Matrix, offset: Array, response: Array
) -> tuple[Indices | slice, Array]:
    """Return the distinct rows and their multiplicities, if most rows are duplicates."""
    # Sorting one number for each row is much faster than sorting the rows.
    keys = matrix @ np.sin(1 + np.arange(matrix.shape[1])) + offset + math.pi * response
    _, first, inverse, multiplicities = np.unique(
        keys, return_index=True, return_inverse=True, return_counts=True
    )
    if 4 * len(first) < len(keys):
        representatives = first[inverse]
        parts = (*matrix.T,) if isinstance(matrix, np.ndarray) else (matrix,)
        if not any(
            (values[representatives] != values).sum() for values in (*parts, offset, response)
        ):
            return first, as_array(multiplicities)
    return slice(None), np.ones(len(keys))


def _sum_log_logistic(linear: Array) -> Array:
    """Σ −log(1 + e^−x) down each column, with one logarithm a column. Overwrites `linear`."""
    negative_sum = np.minimum(linear, 0).sum(axis=0)
    np.exp(np.copysign(linear, -1.0, out=linear), out=linear)
    linear += 1
    return as_array(negative_sum - np.log(linear.prod(axis=0)))


class GlmTarget(Target):
    """Slopes ~ N(0, scale² n (XᵀX)⁻¹) for centred X: i.i.d. once the columns
    are made uncorrelated with unit variance, so no unit, origin or reference level matters."""

    has_gradient = True
    log_concave = True

    def __init__(
        self,
        link: str,
        design: DesignMatrix,
        factored: FactoredDesign,
        response: Array,
        offset: Array,
        scale: float,
    ) -> None:
        n, p = design.matrix.shape
        self.factored, self.ndim = factored, p + 1
        self.layout = Layout.from_shapes(dict.fromkeys(["Intercept", *design.names], ()))
        self._scales = np.array([DEFAULT_SCALES[link][0], *[scale] * p])
        self._root_n = math.sqrt(n)
        # Subtracting the log mean exposure makes the prior independent of an exposure's unit.
        self._shift = float(special.logsumexp(offset) - math.log(n)) if link == "log" else 0.0
        columns, transform = factored.standardize(design.matrix, n)
        self._likelihood = GlmLikelihood.from_data(
            link,
            columns,
            response,
            offset - self._shift,
            transform if columns is design.matrix else None,
        )

    def log_prior(self, points: Array) -> Array:
        with np.errstate(over="ignore"):
            return as_array(-np.square(points).sum(axis=1) / 2 - self.ndim * HALF_LOG_2PI)

    def log_likelihood(self, points: Array) -> Array:
        return self._likelihood(points * self._scales)

    def gradient(self, points: Array) -> Array:
        return as_array(self._likelihood.gradient(points * self._scales) * self._scales - points)

    def sample_prior(self, n: int, rng: np.random.Generator) -> Array:
        return rng.standard_normal((n, self.ndim))

    def to_parameters(self, points: Array) -> Array:
        values = points * self._scales
        return self.factored.to_coefficients(
            values[:, 0] - self._shift, values[:, 1:] * self._root_n
        )

    def from_parameters(self, parameters: Array) -> Array:
        mean_fit, coordinates = self.factored.from_coefficients(parameters)
        return as_array(
            np.column_stack([mean_fit + self._shift, coordinates / self._root_n]) / self._scales
        )

    def parameter_log_prior(self, parameters: Array) -> Array:
        """The prior's density in the user's parameters."""
        scale_factors = self.factored.norms * np.abs(np.diag(self.factored.r_factor)) / self._root_n
        log_jacobian = np.log(scale_factors).sum() - np.log(self._scales).sum()
        return as_array(self.log_prior(self.from_parameters(parameters)) + log_jacobian)
