"""A `scipy.stats.gaussian_kde` as a prior."""

import numpy as np
from scipy import stats

from marglik.model.transforms import BoundsTransform
from marglik.numerics.arrays import Array, as_array


class KernelDensityPrior:
    """A scalar parameter for a one-dimensional estimate, and otherwise a vector."""

    is_circular = False

    def __init__(self, source: stats.gaussian_kde) -> None:
        self.source = source
        self.shape: tuple[int, ...] = () if source.d == 1 else (source.d,)

    def log_density(self, values: Array) -> Array:
        # SciPy raises for values that are not finite.
        points = np.clip(values, -1e150, 1e150).reshape(-1, self.source.d)
        return as_array(self.source.logpdf(points.T)).reshape(len(values), -1).sum(axis=1)

    def sample(self, shape: tuple[int, ...], rng: np.random.Generator) -> Array:
        count = int(np.prod(shape)) // self.source.d
        return as_array(self.source.resample(count, rng).T.reshape(shape))

    def make_transform(self, shape: tuple[int, ...]) -> BoundsTransform:
        dataset, weights = self.source.dataset, self.source.weights
        center = dataset @ weights
        variance = (dataset - center[:, None]) ** 2 @ weights + np.diag(self.source.covariance)
        limit = np.full(shape, np.inf)
        return BoundsTransform(
            -limit, limit, center.reshape(self.shape), np.sqrt(variance).reshape(self.shape)
        )
