"""Inversion of prior transforms, and their use together with draws."""

import numpy as np
import pytest
from scipy import special

import marglik as ml
from marglik.model.priors.transform_inverse import invert_transform
from tests.methods.from_draws.problems import (
    LOG_Z_PER_DIMENSION,
    assert_matches,
    compute_log_likelihood,
    sample_posterior,
)

TRANSFORMS = {
    "uniform at a large offset": lambda u: 1.1e9 + 0.2 * u,
    "log-uniform": lambda u: 10 ** (30 * u - 20),
    "Cauchy": lambda u: np.tan(np.pi * (u - 0.5)),
    "decreasing, permuted": lambda u: -np.log(u[:, ::-1]),
    "correlated": lambda u: special.ndtri(u) @ [[1, 0.9, 0], [0, 0.1, 2], [0.5, 0, 1]],
    "ordered": lambda u: np.cumprod(u, axis=1),
    "hierarchical": lambda u: np.c_[u[:, 0], special.ndtri(u[:, 1:]) * np.exp(5 * u[:, :1])],
    "with a derived column": lambda u: np.c_[u.sum(axis=1), u],
    "simplex": lambda u: np.c_[u, np.ones(len(u))] / (1 + u.sum(axis=1, keepdims=True)),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_invert_transform_recovers_points(name):
    points = np.random.default_rng(1).standard_normal((300, 3))
    parameters = TRANSFORMS[name](special.ndtr(points))
    recovered = invert_transform(lambda z: TRANSFORMS[name](special.ndtr(z)), 3, parameters)
    np.testing.assert_allclose(recovered, points, atol=5e-3 if "offset" in name else 1e-6)


def test_invert_transform_returns_nan_outside_support():
    recovered = invert_transform(special.ndtr, 1, np.array([[0.5], [1.01], [-3], [np.nan]]))
    assert np.isnan(recovered[:, 0]).tolist() == [False, True, True, True]


@pytest.mark.parametrize("transform", [np.sort, np.abs, np.round])
def test_invert_transform_rejects_many_to_one_transform(transform):
    with pytest.raises(ml.InputError, match="one-to-one"):
        invert_transform(transform, 2, np.ones((5, 2)))


def test_evidence_accepts_prior_transform_with_draws():
    prior = ml.PriorTransform(special.ndtri, 1)
    model = ml.Model(compute_log_likelihood, prior, vectorized=True)
    result = ml.evidence(model, sample_posterior((2000, 1)), rng=0)
    assert result.method == "bridge"
    assert_matches(result, LOG_Z_PER_DIMENSION)
