import numpy as np
import pytest
from scipy import stats

import marglik as ml
from tests.integration.samplers import common
from tests.integration.samplers.common import assert_matches, import_sampler

emcee = import_sampler("emcee")

# Three flat priors on (-10, 10), coded as 0, and a normalised likelihood well inside them.
LOG_Z_BOX = -3 * np.log(20)


def log_prior(x):
    return 0.0 if np.abs(x).max() < 10 else -np.inf


def log_likelihood(x):
    return -0.5 * (x[0] ** 2 + (x[1] - 0.3 * x[0] ** 2) ** 2 + (x[2] - 1) ** 2) - 1.5 * np.log(
        2 * np.pi
    )


def run(log_probability, start, steps, **options):
    sampler = emcee.EnsembleSampler(*start.shape, log_probability, **options)
    sampler.random_state = np.random.RandomState(0).get_state()
    sampler.run_mcmc(start, steps)
    return sampler


@pytest.fixture(scope="module")
def boxed():
    start = np.random.default_rng(0).normal(5, 0.01, (16, 3))
    return run(lambda x: log_prior(x) + log_likelihood(x), start, 3000)


def test_hdf5_with_burn_in_and_unused_rows(tmp_path):
    backend = emcee.backends.HDFBackend(str(tmp_path / "u.h5"))
    start = np.random.default_rng(0).normal(30, 0.1, (16, 1))
    run(
        lambda x: -0.5 * (x[0] ** 2 + (1 - x[0]) ** 2) - np.log(2 * np.pi),
        start,
        800,
        backend=backend,
    )
    backend.grow(500, None)
    with pytest.raises(ml.InputError, match="normalized=True"):
        ml.evidence(draws=tmp_path / "u.h5")
    draws = ml.read_draws(tmp_path / "u.h5", normalized=True)
    assert_matches(ml.evidence(draws=draws, rng=0), common.LOG_Z_U)
    model = ml.Model(lambda mu: -0.5 * ((1 - mu) ** 2 + np.log(2 * np.pi)), {"mu": stats.norm()})
    assert_matches(ml.evidence(model, tmp_path / "u.h5", rng=0), common.LOG_Z_U)


def test_a_supplied_prior_restores_the_volume(boxed):
    for options in (
        {"prior": ml.LogPrior(log_prior, 3, [(-10, 10)] * 3)},
        {"prior": [stats.uniform(-10, 20)] * 3, "stored": "likelihood"},
    ):
        assert_matches(ml.evidence(draws=ml.read_draws(boxed, **options), rng=0), LOG_Z_BOX)


def test_the_sampler_and_its_arrays_in_any_shape(boxed):
    model = ml.Model(log_likelihood, ml.LogPrior(log_prior, 3, [(-10, 10)] * 3))
    chain = boxed.get_chain(discard=500)
    for draws in (boxed, chain, chain.swapaxes(0, 1), chain.reshape(-1, 3)):
        result = ml.evidence(model, draws, rng=0)
        assert_matches(result, LOG_Z_BOX)
        assert result.method == "bridge"
