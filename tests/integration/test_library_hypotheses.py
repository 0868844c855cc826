"""Constraints on the models of other libraries, against closed forms."""

import math

import numpy as np
import pytest
from scipy import stats

import marglik as ml
from tests.integration.samplers.common import import_sampler


def build_pymc_model():
    pm = import_sampler("pymc")
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mu"), 0.5, observed=[1.0])
    return model


def build_numpyro_model():
    numpyro = import_sampler("numpyro")
    normal = numpyro.distributions.Normal

    def model():
        numpyro.sample("y", normal(numpyro.sample("mu", normal()), 0.5), obs=np.ones(1))

    return ml.from_numpyro(model)


@pytest.mark.parametrize("build_model", [build_pymc_model, build_numpyro_model])
def test_library_model_matches_closed_form(build_model):
    posterior = stats.norm(0.8, 5**-0.5)
    expected = {
        "mu == 0": posterior.logpdf(0) - stats.norm.logpdf(0),
        "mu < 0": posterior.logcdf(0) + math.log(2),
    }
    result = ml.compare_hypotheses(build_model(), {text: text for text in expected}, rng=0)
    for text, value in expected.items():
        factor = result.log_bayes_factor(text, "unconstrained")
        assert abs(factor.value - value) < 4 * factor.se + 1e-4
