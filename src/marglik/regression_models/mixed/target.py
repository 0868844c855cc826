"""The target of a normal regression with factors or random terms."""

import zlib
from collections.abc import Iterator
from itertools import combinations

import numpy as np

from marglik.numerics.arrays import Array, Indices, Mask, as_array
from marglik.regression_models.linear import DRAW_COUNT
from marglik.regression_models.mixed.collapsed import Coefficients, CollapsedModel
from marglik.regression_models.mixed.design import MixedDesign
from marglik.regression_models.mixed.integration import (
    TARGET_SE,
    Integral,
    SobolPoints,
    integrate_model,
)
from marglik.results.draws import Draws
from marglik.results.layout import Layout
from marglik.runtime.job import Estimate, Job

_MAX_DRAW_WORK = 2**27  # draws × `CollapsedModel.cost`
_MIN_DRAW_COUNT = 400
_FEW_DRAWS_SE = 0.05  # an importance sample this precise suffices for resampling a few draws


class MixedTarget(CollapsedModel):
    """Parameters: the intercept, the coefficients against each factor's first level, sigma, a g
    for each component, and the covariates' g. Points hold the g's only."""

    def __init__(self, design: MixedDesign, scale: float) -> None:
        fixed = design.fixed_design
        super().__init__(design, np.ones(len(fixed.terms), dtype=bool), scale)
        self.scale = scale
        g_names = [
            f"g({component.name})" if component.part else f"g{component.name}"
            for component in design.components
        ]
        self._log_g_units = self.log_rates.copy()
        if len(design.covariate_columns):
            g_names.append("g")
            self._log_g_units[-1] += np.log(design.row_count)  # g multiplies (XᵀX)⁻¹, without n
        self.layout = Layout.from_shapes(
            dict.fromkeys(["Intercept", *fixed.names, "sigma", *g_names], ())
        )
        self.specialized_method = self._estimate_evidence

    def integrate_submodels(self, members: Mask, rng: np.random.Generator) -> Iterator[Integral]:
        """Integrate the model of each row of `members`, shape (models, fixed terms)."""
        sobol = SobolPoints(self.ndim, rng)
        for term_mask in members:
            yield integrate_model(CollapsedModel(self.design, term_mask, self.scale), sobol, rng)

    def sample_submodels(
        self, members: Mask, draw_counts: Indices, rng: np.random.Generator
    ) -> Iterator[Coefficients]:
        """Yield posterior draws for each row of `members` whose draw count is positive."""
        sobol = SobolPoints(self.ndim, rng)
        for index in np.flatnonzero(draw_counts):
            model, count = (
                CollapsedModel(self.design, members[index], self.scale),
                draw_counts[index],
            )
            target_se = TARGET_SE if count > _MIN_DRAW_COUNT else _FEW_DRAWS_SE
            yield model.sample_coefficients(
                integrate_model(model, sobol, rng, int(count), target_se).points, rng
            )

    def _estimate_evidence(self, job: Job) -> Estimate:
        affordable_count = max(int(_MAX_DRAW_WORK / self.cost), _MIN_DRAW_COUNT)
        # A plain model, so that a fallback to the default method does not return here.
        term_mask = np.ones(len(self.design.fixed_design.terms), dtype=bool)
        integral = integrate_model(
            CollapsedModel(self.design, term_mask, self.scale),
            SobolPoints(self.ndim, job.rng),
            job.rng,
            job.n_draws or min(DRAW_COUNT, affordable_count),
            min(job.target_se, TARGET_SE),
        )
        draws = Draws(self.to_parameters(integral.points), layout=self.layout)
        return Estimate(integral.method, integral.log_z, integral.se, draws=draws)

    def to_parameters(self, points: Array) -> Array:
        """Complete each point with a conditional posterior draw, seeded by `points`."""
        rng = np.random.default_rng(zlib.crc32(points.tobytes()))
        draws = self.sample_coefficients(points, rng)
        with np.errstate(over="ignore"):
            g = np.exp(points + self._log_g_units)
        return np.column_stack([self._convert_to_reference_coding(draws), draws.sigma, g])

    @np.errstate(all="ignore")
    def from_parameters(self, parameters: Array) -> Array:
        return as_array(np.log(parameters[:, self.layout.size - self.ndim :]) - self._log_g_units)

    def _convert_to_reference_coding(self, draws: Coefficients) -> Array:
        """Return the intercept and the coefficients of the design matrix's columns."""
        design = self.design
        intercept = draws.intercept - draws.slopes @ design.covariates.means
        coefficients = np.zeros((len(intercept), len(design.fixed_design.names)))
        coefficients[:, design.covariate_columns] = draws.slopes
        parts = {frozenset(part.nodes): part for part in design.fixed_design.parts}
        for index, effects in draws.effects.items():
            part = design.components[index].part
            assert part is not None
            intercept += effects.reshape(len(effects), -1)[:, 0]
            # A lower part receives the differences along its factors, at the others' first levels.
            for size in range(1, len(part.nodes) + 1):
                for nodes in combinations(part.nodes, size):
                    lower = parts[frozenset(nodes)]
                    values = effects[:, *(slice(None) if n in nodes else 0 for n in part.nodes)]
                    values = values.transpose(0, *(1 + nodes.index(n) for n in lower.nodes))
                    for axis in range(1, values.ndim):
                        values = np.delete(values - values.take([0], axis), 0, axis)
                    coefficients[:, lower.columns] += values.reshape(-1, len(lower.columns))
        return np.column_stack([intercept, coefficients])
