"""Recognising the offsets of non-centred models, whose priors `sensitivity` must not scale."""

import numpy as np
import pytest
from scipy import stats

import marglik as ml
from marglik.methods.offset_detection import find_offset_names

Y = np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
SDS = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
DESIGN = np.random.default_rng(0).normal(size=(8, 8))
HALF_NORMALS = stats.halfnorm(0, np.ones(8))


def make_model(compute_moments, z_sd=1.0, **other_priors):
    def compute_log_likelihood(**parameters):
        return stats.norm.logpdf(Y, *compute_moments(**parameters)).sum()

    prior = {"mu": stats.norm(0, 5), "tau": stats.halfnorm(0, 5)}
    prior |= {"z": stats.norm(np.zeros(8), z_sd), **other_priors}
    return ml.Model(compute_log_likelihood, prior)


MODELS = {
    "standard deviation": (make_model(lambda mu, tau, z: (mu + tau * z, SDS)), ["z"]),
    "variance": (make_model(lambda mu, tau, z: (mu + np.sqrt(tau) * z, SDS)), ["z"]),
    "log scale": (make_model(lambda mu, tau, z: (tau + np.exp(mu / 5) * z, SDS)), ["z"]),
    "random walk": (make_model(lambda mu, tau, z: (mu + tau * z.cumsum(), SDS)), ["z"]),
    "horseshoe": (
        make_model(lambda mu, tau, z, w: (mu + DESIGN @ (tau * w * z), SDS), w=HALF_NORMALS),
        ["w", "z"],
    ),
    "regression": (make_model(lambda mu, tau, z: (mu + DESIGN @ z, tau)), []),
    "vague regression": (make_model(lambda mu, tau, z: (mu + DESIGN @ z, tau), 1e3), []),
    "effect sizes": (make_model(lambda mu, tau, z: (mu + tau * z, tau)), []),
    "unused array": (make_model(lambda mu, tau, z: (mu, tau)), []),
}


@pytest.mark.parametrize("name", MODELS)
def test_only_arrays_with_a_redundant_scale_are_offsets(name):
    model, expected = MODELS[name]
    for seed in range(3):
        assert sorted(find_offset_names(model.target, np.random.default_rng(seed))) == expected


def test_sensitivity_scales_a_non_centered_effect_once():
    model = ml.Model(
        lambda tau, z: stats.norm.logpdf(Y[:2], tau[:, None] * z, SDS[:2]).sum(axis=1),
        {"tau": stats.halfnorm(0, 5), "z": stats.norm(np.zeros(2), 1)},
        vectorized=True,
    )
    result = ml.sensitivity(model, widths=[4], rng=0)
    exact = stats.halfnorm(0, 20).expect(
        lambda tau: stats.norm.pdf(Y[:2], 0, np.hypot(tau, SDS[:2])).prod()
    )
    assert abs(result["× 4"].log_z - np.log(exact)) < 4 * result["× 4"].se
    assert result.notes[0].endswith(": z.")
