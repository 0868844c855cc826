"""Period searches, thin ridges, narrow modes, and the options that guide the search."""

import json

import numpy as np
import pytest
from scipy import stats

import marglik as ml
from benchmarks.problems import make_problem
from benchmarks.problems.narrow_signals import build_period_search, build_sparse_line
from benchmarks.problems.problem import log_normal
from marglik.cli.app import main


def assert_matches(z, exact):
    assert abs(z.log_z - exact) <= 4 * z.se + 5e-4
    assert z.se <= 0.02


def test_a_period_search_with_thousands_of_aliases():
    rng = np.random.default_rng(1)
    times = np.sort(rng.uniform(0, 5000, 60))
    data = 1.5 * np.sin(2 * np.pi * 0.2137 * times + 1) + rng.normal(size=60)

    def compute_log_likelihood(x):
        frequency, sine, cosine, offset = x.T[..., None]
        phases = 2 * np.pi * frequency * times
        return log_normal(data - sine * np.sin(phases) - cosine * np.cos(phases) - offset)

    prior = [stats.uniform(0, 0.5)] + [stats.norm(0, 3)] * 3
    z = ml.evidence(ml.Model(compute_log_likelihood, prior, vectorized=True), target_se=0.02, rng=0)
    # The amplitudes were integrated analytically, and the frequency on 200,000 points.
    assert_matches(z, -93.246)


def test_a_thin_curved_ridge():
    model = ml.Model(
        lambda x: log_normal(x.prod(axis=1, keepdims=True) - 0.2, 1e-5),
        [stats.uniform()] * 3,
        vectorized=True,
    )
    assert_matches(ml.evidence(model, target_se=0.02, rng=0), np.log(np.log(0.2) ** 2 / 2))


def test_a_spike_on_a_flat_axis():
    def compute_log_likelihood(x):
        spike = np.logaddexp(0, 18 - 0.5 * ((x[:, 0] - 0.618) / 1.2e-5) ** 2)
        return spike + log_normal(x[:, 1:], 0.1)

    model = ml.Model(
        compute_log_likelihood, [stats.uniform()] + [stats.uniform(-5, 10)] * 4, vectorized=True
    )
    exact = np.log1p(np.exp(18) * 1.2e-5 * np.sqrt(2 * np.pi)) - 4 * np.log(10)
    assert_matches(ml.evidence(model, rng=1), exact)


@pytest.mark.parametrize(
    ("form", "seed"),
    [("separate", 53), ("separate", 55), ("separate", 68), ("log_prior", 1031), ("log_density", 4)],
)
def test_a_line_narrower_than_the_gaps_in_the_data(form, seed):
    problem = build_sparse_line(0.01, seed, form)
    assert_matches(ml.evidence(problem.model, rng=seed), problem.log_z)


def test_a_frequency_in_the_tail_of_a_prior_that_is_part_of_a_log_density():
    problem = build_period_search(3.3, 0, "log_density")
    assert_matches(ml.evidence(problem.model, rng=0), problem.log_z)


def test_a_posterior_sixteen_orders_narrower_than_its_prior():
    model = ml.Model(
        lambda x: log_normal(x - 3e-19, 2e-20), [stats.uniform(0, 0.1)], vectorized=True
    )
    assert_matches(ml.evidence(model, rng=0), np.log(10))


def test_a_noisy_unbiased_likelihood():
    noise = np.random.default_rng(0)
    model = ml.Model(
        lambda x: log_normal(x - 1, 0.5) + noise.normal(-0.125, 0.5, len(x)),
        [stats.norm()] * 3,
        vectorized=True,
        noisy_likelihood=True,
    )
    assert_matches(ml.evidence(model, rng=0), 3 * stats.norm.logpdf(1, 0, 1.25**0.5))


def compute_two_modes(x):
    return np.logaddexp(log_normal(x + 1.5, 0.3), log_normal(x - [1.5, -3, 2, 0, 1], 0.003))


@pytest.mark.parametrize(
    "prior", [[stats.uniform(-5, 10)] * 5, ml.PriorTransform(lambda u: 10 * u - 5, 5)]
)
def test_start_reveals_a_mode_that_no_search_finds(prior):
    model = ml.Model(compute_two_modes, prior, vectorized=True)
    z = ml.evidence(model, start=[1.501, -3, 2, 0, 1], rng=0)
    assert_matches(z, np.log(2e-5))


@pytest.mark.parametrize(
    ("start", "message"),
    [
        ({"mu": 0.5}, "no value for sigma"),
        ({"mu": 0.5, "sd": 1}, "names 'sd'"),
        ({"mu": 0.5, "sigma": -1}, "not strictly inside"),
        ([1, 2, 3], r"shape \(1, 3\)"),
        ("best", "one number for each"),
    ],
)
def test_an_invalid_start_raises(start, message):
    model = ml.Model(lambda mu, sigma: 0.0, {"mu": stats.norm(), "sigma": stats.expon()})
    with pytest.raises(ml.InputError, match=message):
        ml.evidence(model, start=start)


def test_search_effort_lowers_the_smallest_basin():
    model = ml.Model(lambda x: log_normal(x - 1, 0.2), [stats.norm()] * 3, vectorized=True)
    default, thorough = (ml.evidence(model, search_effort=e, rng=0).search for e in (1, 4))
    assert thorough.min_basin_mass < default.min_basin_mass / 2 < 0.05
    assert 0.2 < default.parallel_efficiency <= 1


def test_a_coarse_target_se_costs_a_third():
    model = ml.Model(lambda x: -50 * (x**2).sum(axis=1), [stats.norm()] * 6, vectorized=True)
    fine, coarse = (ml.evidence(model, target_se=se, rng=0) for se in (0.01, 0.1))
    assert coarse.n_evaluations < fine.n_evaluations / 3
    assert abs(coarse.log_z + 3 * np.log(101)) < 4 * coarse.se <= 0.4


def test_a_budget_too_small_for_a_search_names_the_assumption():
    model = ml.Model(lambda x: -50 * (x**2).sum(axis=1), [stats.norm()] * 6, vectorized=True)
    with pytest.raises(ml.UnreliableEstimate, match="assume_unimodal"):
        ml.evidence(model, target_se=0.1, max_evaluations=400, rng=0)


def test_command_passes_start_and_exchangeable(tmp_path, capsys):
    (tmp_path / "m.py").write_text(
        "import numpy as np, marglik as ml\nfrom scipy import stats\n"
        "f = lambda c: -50 * np.square(np.sort(c) - [-1, 1]).sum(axis=1)\n"
        "model = ml.Model(f, {'c': stats.norm(np.zeros(2))}, vectorized=True)\n"
    )
    flags = ["--exchangeable", "c", "--start", "c[0]=-1,c[1]=1", "--search-effort", "0.5"]
    assert main(["evidence", str(tmp_path / "m.py"), *flags, "--seed", "0", "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    assert result["search"]["symmetry_order"] == 2
    exact = np.log(2 / 101) - 100 / 101
    assert abs(result["log_z"] - exact) < 4 * result["se"]


@pytest.mark.fixed_seed
def test_modes_lost_by_smc_are_recovered_after_a_poor_first_fit():
    problem = make_problem("eggbox", 4, 7010)
    assert_matches(ml.evidence(problem.model(), rng=7_010_008), problem.log_z)
