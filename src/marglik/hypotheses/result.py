"""A comparison of hypotheses, whose errors are correlated."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from marglik.comparison.result import Comparison, LogBayesFactor
from marglik.numerics.arrays import Array
from marglik.numerics.weights import normalize_log_weights

UNCONSTRAINED = "unconstrained"


@dataclass(frozen=True, eq=False, repr=False)
class HypothesisComparison(Comparison):
    """A `Comparison` of hypotheses with the unconstrained model. See `compare_hypotheses`.

    Attributes
    ----------
    covariance : ndarray, shape (n, n)
        The covariance of the estimates of log Z, in the order of `results`.
    """

    covariance: Array = field(kw_only=True)
    has_shared_data = True

    @property
    def null_model(self) -> str:
        """The name of the model relative to which Bayes factors are shown."""
        return UNCONSTRAINED

    def log_bayes_factor(self, a: str, b: str) -> LogBayesFactor:
        value = super().log_bayes_factor(a, b).value
        contrast = np.array([(name == a) - (name == b) for name in self.results])
        return LogBayesFactor(value, self._compute_se(contrast))

    @cached_property
    def probability_errors(self) -> dict[str, float]:
        """The standard errors of `probabilities`, by the delta method."""
        probabilities = normalize_log_weights(self.log_weights)
        gradients = np.diag(probabilities) - np.outer(probabilities, probabilities)
        return dict(zip(self.results, map(self._compute_se, gradients), strict=True))

    def _compute_se(self, gradient: Array) -> float:
        return math.sqrt(max(float(gradient @ self.covariance @ gradient), 0))
