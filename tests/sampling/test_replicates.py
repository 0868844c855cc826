"""Independent SMC populations as a test of a proposal."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

import marglik as ml
from benchmarks.problems.problem import log_normal
from marglik.proposals.affine import Affine
from marglik.runtime.evaluator import Evaluator
from marglik.sampling.adaptation_state import Adaptation
from marglik.sampling.local_modes import LocalMode
from marglik.sampling.population_moves import PopulationKernel
from marglik.sampling.proposal_updates import add_modes, add_population
from marglik.sampling.replicates import measure_missed_mass, needs_replicate, run_replicate
from marglik.sampling.settings import AdaptationSettings
from marglik.sampling.transformed_target import TransformedTarget


def make_state(other_weight, rng):
    """A proposal that covers the mode at +1 and omits the mode at -1."""
    model = ml.Model(
        lambda x: np.logaddexp(
            log_normal(x - 1, 0.1), log_normal(x + 1, 0.1) + np.log(other_weight)
        ),
        [stats.norm()] * 3,
        vectorized=True,
    )
    target = TransformedTarget.from_prior(Evaluator(model.target), rng)
    center, corner = model.target.from_parameters(np.repeat([[1 / 1.01], [1.09]], 3, axis=1))
    log_density = float(target.compute_log_density(center[None])[0])
    mode = LocalMode(Affine(center, np.diag(corner - center)), log_density, is_regular=True)
    kernel = PopulationKernel.from_target(target, None, rng, is_rugged=True)
    return add_modes(Adaptation(target, AdaptationSettings(), kernel), [mode], 0, rng)[0]


@pytest.mark.parametrize("seed", range(3))
def test_replicate_finds_a_mode_that_the_proposal_omits(seed):
    rng = np.random.default_rng(seed)
    state = run_replicate(make_state(1.0, rng), rng)
    assert 0.15 < state.missed_mass < 0.85
    assert needs_replicate(state)
    exact = np.log(2) + 3 * stats.norm.logpdf(1, 0, 1.01**0.5)
    extended = add_population(state, rng)
    assert extended.buffer.log_z == pytest.approx(exact, abs=0.1)
    assert not needs_replicate(run_replicate(extended, rng))


def test_replicate_accepts_a_proposal_that_omits_only_a_negligible_mode():
    rng = np.random.default_rng(0)
    state = make_state(1e-9, rng)
    assert needs_replicate(state)
    state = run_replicate(state, rng)
    assert not needs_replicate(state)
    assert not state.populations


def test_replicate_that_passed_a_lenient_limit_is_tested_again():
    rng = np.random.default_rng(0)
    state = make_state(1.0, rng)
    state = run_replicate(replace(state, size_factor=2, recent_variances=(np.inf,)), rng)
    assert not state.has_missed_mass
    state = measure_missed_mass(replace(state, size_factor=1))
    assert state.has_missed_mass
    assert len(state.populations) == 1
