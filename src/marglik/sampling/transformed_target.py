"""A target in the coordinates of the search, with the prior's extent in them."""

from dataclasses import dataclass, field, replace

import numpy as np

from marglik.numerics.arrays import Array, as_array
from marglik.runtime.evaluations import Evaluations
from marglik.runtime.evaluator import Evaluator
from marglik.sampling.labeling import Labeling
from marglik.sampling.reparameterization import Reparameterization


@dataclass(frozen=True, slots=True)
class TransformedTarget:
    """A reparameterized target. Calling it evaluates points, within the run's budget.

    With a `labeling`, the density is that of one labeling of the exchangeable components, and
    has the same integral as the symmetric one.
    """

    evaluator: Evaluator
    center: Array
    scale: Array
    extent: Array  # beyond this distance from the center, neither prior nor posterior has mass
    # Exploratory points with less log prior are not evaluated: likelihoods overflow there.
    min_log_prior: float = -np.inf
    reparameterization: Reparameterization = field(default_factory=Reparameterization)
    labeling: Labeling | None = None

    @classmethod
    def from_prior(
        cls,
        evaluator: Evaluator,
        rng: np.random.Generator,
        reparameterization: Reparameterization | None = None,
    ) -> TransformedTarget:
        """Measure the prior's extent, which takes no likelihood evaluations."""
        reparameterization = reparameterization or Reparameterization()
        draws = evaluator.target.sample_prior(400, rng)
        points = reparameterization.from_target(draws)
        low, center, high = np.quantile(points, [0.03, 0.5, 0.97], axis=0)
        log_prior = evaluator.target.log_prior(draws)
        min_log_prior = min(log_prior[np.isfinite(log_prior)], default=-np.inf) - 100
        scale = np.where(high > low, (high - low) / 3.76, 1.0)
        return cls(evaluator, center, scale, 12 * scale, min_log_prior, reparameterization)

    @property
    def ndim(self) -> int:
        return len(self.center)

    @property
    def has_gradient(self) -> bool:
        return self.evaluator.target.has_gradient and self.labeling is None

    def __call__(self, points: Array) -> Evaluations:
        return self._evaluate(points, self.min_log_prior)

    def evaluate_prior_draws(self, points: Array) -> Evaluations:
        """Evaluate every point, and tolerate no undefined value unless the prior is a reference."""
        return self._evaluate(points, -np.inf, tolerant=not self.evaluator.target.has_prior)

    def evaluate_random_images(self, points: Array, rng: np.random.Generator) -> Evaluations:
        """Evaluate the model at a random symmetric image of each point.

        An importance sample of these values is unbiased even where the symmetry does not hold.
        """
        return self._evaluate(points, self.min_log_prior, rng=rng)

    def compute_log_density(self, points: Array) -> Array:
        """Return the log density, however low the log prior is."""
        return self._evaluate(points, -np.inf).log_density

    def compute_log_prior(self, points: Array) -> Array:
        """Return the log prior alone, without evaluating the likelihood."""
        inner, log_factor = self._transform(points)
        rows, values = np.isfinite(inner).all(axis=1), np.full(len(points), -np.inf)
        values[rows] = self.evaluator.target.log_prior(inner[rows])
        return as_array(values + np.where(values > -np.inf, log_factor, 0))

    def _evaluate(
        self,
        points: Array,
        min_log_prior: float,
        *,
        tolerant: bool = True,
        rng: np.random.Generator | None = None,
    ) -> Evaluations:
        inner, log_factor = self._transform(points)
        if self.labeling is not None and rng is not None:
            inner = self.labeling.symmetry.sample_images(inner, rng)
        remote = np.asarray((np.abs(points - self.center) > self.extent).any(axis=1))
        values = self.evaluator(inner, min_log_prior, remote & tolerant)
        log_prior = values.log_prior + np.where(values.log_prior > -np.inf, log_factor, 0)
        return Evaluations(points, log_prior, values.log_likelihood)

    def _transform(self, points: Array) -> tuple[Array, Array]:
        """Return the target's points, and the log of this density over the target's."""
        inner, log_derivatives = self.reparameterization.to_target(points)
        log_factor = log_derivatives.sum(axis=1)
        if self.labeling is not None:
            log_factor += self.labeling.compute_log_weight(inner)
        return inner, log_factor

    def compute_gradient(self, points: Array) -> Array:
        inner, log_derivatives = self.reparameterization.to_target(points)
        up, down = (self.reparameterization.to_target(points + step)[1] for step in (1e-6, -1e-6))
        with np.errstate(invalid="ignore"):
            return as_array(
                self.evaluator.gradient(inner) * np.exp(log_derivatives) + (up - down) / 2e-6
            )

    def sample_prior(self, count: int, rng: np.random.Generator) -> Array:
        return self.reparameterization.from_target(self.evaluator.target.sample_prior(count, rng))

    def to_target(self, points: Array) -> Array:
        return self.reparameterization.to_target(points)[0]

    def export_evaluations(self, evaluations: Evaluations) -> Evaluations:
        """Express evaluations of this density in the target's own coordinates."""
        inner, log_factor = self._transform(evaluations.points)
        return Evaluations(inner, evaluations.log_prior - log_factor, evaluations.log_likelihood)

    def import_evaluations(
        self, evaluations: Evaluations, rng: np.random.Generator | None = None
    ) -> Evaluations:
        """Invert `export_evaluations`, with the likeliest labels or, given `rng`, sampled ones."""
        inner = evaluations.points
        if self.labeling is not None:
            inner = self.labeling.relabel(inner, rng)
        points = self.reparameterization.from_target(inner)
        log_prior = evaluations.log_prior + self._transform(points)[1]
        return Evaluations(points, log_prior, evaluations.log_likelihood)

    def extend_to(self, points: Array) -> TransformedTarget:
        """Widen `min_log_prior` and `extent` far beyond these points of the posterior."""
        log_prior = self.evaluator.target.log_prior(self.to_target(points))
        lowest = min(log_prior[np.isfinite(log_prior)], default=np.inf)
        # Deep in the prior's tail, its log changes by about this root across the posterior.
        margin = 100 + 20 * np.sqrt(max(self.min_log_prior + 100 - lowest, 0)) + 2 * self.ndim
        extent = np.maximum(self.extent, 3 * np.abs(points - self.center).max(axis=0))
        return replace(self, min_log_prior=min(self.min_log_prior, lowest - margin), extent=extent)


@dataclass(frozen=True, slots=True)
class PriorDensity:
    """The prior of a target without a labeling, as a term of a proposal."""

    target: TransformedTarget

    def sample(self, count: int, rng: np.random.Generator) -> Array:
        return self.target.sample_prior(count, rng)

    @np.errstate(invalid="ignore")
    def log_density(self, points: Array) -> Array:
        return self.target.compute_log_prior(points)
