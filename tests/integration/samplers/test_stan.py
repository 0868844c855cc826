import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

import marglik as ml
from benchmarks.problems.hierarchical import integrate_globals
from tests.integration.samplers import common
from tests.integration.samplers.common import assert_matches, import_sampler, is_required

cmdstanpy = import_sampler("cmdstanpy")
try:
    cmdstanpy.cmdstan_path()
except ValueError:
    if is_required("cmdstanpy"):
        raise
    pytest.skip("CmdStan is not installed", allow_module_level=True)

CASES = Path(__file__).with_name("cases.stan")
GROUPS = CASES.with_name("groups.stan")
SIZES = "n_free n_positive n_flat n_chance n_shares n_ordered n_matrix corr_size N"
NOTHING = dict.fromkeys([*SIZES.split(), "successes", "trials", "sequence", "prior_only"], 0)
NOTHING |= {"eta": 1, "y": [], "counts": [0, 0, 0], "tilde": 1}
NO_LIKELIHOOD = {"N": 0, "y": [], "prior_only": 1}


def case(options=None, **data):
    return ml.from_stan(CASES, NOTHING | data, **options or {"normalized": True})


def build_renormalized_model(**data):
    return case({"prior_data": NO_LIKELIHOOD}, **data)


@pytest.fixture(scope="module")
def sampler(tmp_path_factory):
    copy = tmp_path_factory.mktemp("stan") / GROUPS.name
    copy.write_text(GROUPS.read_text())
    return cmdstanpy.CmdStanModel(stan_file=copy, cpp_options={"O": 1})


def run_nuts(sampler, data, **options):
    return sampler.sample(
        data, chains=2, parallel_chains=1, iter_warmup=500, seed=1, adapt_delta=0.9,
        show_progress=False, **options,
    )  # fmt: skip


def test_eight_schools_from_nuts_and_from_its_files(sampler):
    data = {"turtles": 0, "N": 8, "J": 8, "K": 1, "group": np.arange(1, 9), "X": np.ones((8, 1))}
    data |= {"y": common.EFFECTS, "se": common.ERRORS, "prior_only": 0}
    fit = run_nuts(sampler, data, save_warmup=True, sig_figs=6, save_diagnostics=True)
    model = ml.from_stan(sampler, data, prior_data={"prior_only": 1})
    result = ml.evidence(model, fit, rng=0)
    assert_matches(result, common.LOG_Z_SCHOOLS)
    assert result.method == "bridge"
    assert ml.evidence(model, fit.csv_files, rng=0).log_z == pytest.approx(result.log_z, abs=1e-3)
    assert_matches(ml.evidence(model, rng=0, workers=2), common.LOG_Z_SCHOOLS)
    with pytest.raises(ml.InputError, match="unconstrained"):
        ml.evidence(draws=fit.csv_files)

    # The diagnostic files pair lp__ with its own coordinates. It lacks these constants.
    diagnostics = fit.diagnostic_files
    dropped = np.log([2 * np.pi] * 17).sum() / 2 + np.log([*common.ERRORS, 5, 2.5 * np.pi]).sum()
    alone = ml.evidence(draws=ml.read_draws(diagnostics, normalized=True), rng=0)
    assert_matches(alone, common.LOG_Z_SCHOOLS + dropped, 0.03)
    with pytest.raises(ml.InputError, match="drops constants"):
        ml.evidence(draws=diagnostics)
    with pytest.raises(ml.InputError, match="no beta"):
        ml.evidence(model, diagnostics)


def test_three_hundred_groups_without_a_fit():
    count, rng = 300, np.random.default_rng(0)
    errors = rng.uniform(1, 3, count)
    y = rng.normal(1, np.hypot(2, errors))
    data = {"turtles": 0, "N": count, "J": count, "K": 1, "group": np.arange(1, count + 1)}
    data |= {"X": np.ones((count, 1)), "y": y, "se": errors, "prior_only": 0}
    model = ml.from_stan(GROUPS, data, prior_data={"prior_only": 1})
    result = ml.evidence(model, target_se=0.05, rng=0)

    def compute_log_marginal(values):
        mean, spread = values[:, :1], np.exp(values[:, 1:])
        log_prior = stats.norm.logpdf(mean, 0, 5) + stats.halfcauchy.logpdf(spread, 0, 5)
        terms = stats.norm.logpdf(y, mean, np.hypot(spread, errors))
        return terms.sum(axis=1) + log_prior[:, 0] + values[:, 1]

    expected = integrate_globals(compute_log_marginal, np.zeros(2))[0]
    assert result.method == "hierarchical"
    assert abs(result.log_z - expected) < 4 * result.se <= 0.2


def test_turtles_from_nuts(sampler, reference_dir):
    survived, weight, clutch = common.load_turtles(reference_dir)
    data = {"turtles": 1, "N": 244, "J": 31, "K": 2, "group": clutch + 1, "y": survived}
    data |= {"X": np.column_stack([np.ones(244), weight]), "se": np.ones(244), "prior_only": 0}
    model = ml.from_stan(GROUPS, data, prior_data={"prior_only": 1})
    assert_matches(ml.evidence(model, run_nuts(sampler, data), rng=0), common.LOG_Z_TURTLES)


@pytest.mark.parametrize("tilde", [0, 1])
def test_tilde_keeps_its_constants(tilde):
    assert_matches(
        ml.evidence(case(n_free=1, N=3, y=[0.5, -1, 1.5], tilde=tilde), rng=0), -5.074963
    )
    assert_matches(ml.evidence(case(n_free=1, N=1, y=[1], tilde=tilde), rng=0), common.LOG_Z_U)


def test_a_bound_is_renormalised():
    model = build_renormalized_model(n_positive=1, N=1, y=[1])
    assert_matches(ml.evidence(model, rng=0), common.LOG_Z_HALF_U)


def test_counts_from_rounded_draws():
    model = case(n_chance=1, successes=3, trials=10, n_shares=1, counts=[2, 3, 5])
    rng = np.random.default_rng(0)
    draws = {"theta": rng.beta(4, 8, (2000, 1)), "shares": rng.dirichlet([3, 4, 6], (2000, 1))}
    result = ml.evidence(model, {name: part.round(6) for name, part in draws.items()}, rng=0)
    assert_matches(result, common.LOG_Z_BINOMIAL + common.LOG_Z_MULTINOMIAL)


@pytest.mark.parametrize("data", [{"n_shares": 1}, {"corr_size": 3}, {"corr_size": 3, "eta": 2}])
def test_a_prior_alone_has_log_z_zero(data):
    assert_matches(ml.evidence(case(**data), rng=0), 0.0)


def test_an_ordered_prior_has_its_mass_divided_out():
    assert_matches(ml.evidence(case(n_ordered=3), rng=0), -np.log(6))
    assert_matches(ml.evidence(build_renormalized_model(n_ordered=3, prior_only=1), rng=0), 0.0)


def test_a_matrix_keeps_its_order():
    means = np.outer([1, 2], [1, 2, 3])
    draws = {"grid": np.random.default_rng(0).normal(means, 0.5, (1000, 2, 3))}
    assert_matches(ml.evidence(case(n_matrix=2), draws, rng=0), 0.0)
    assert np.allclose(
        ml.evidence(case(n_matrix=2), rng=0).draws.sample(2000, 0)["grid"].mean(0), means, atol=0.1
    )


def test_the_published_bernoulli_run(reference_dir):
    model = case(n_chance=1, successes=2, trials=10, sequence=1)
    result = ml.evidence(model, reference_dir / "formats" / "cmdstan_bernoulli.csv", rng=0)
    assert_matches(result, -6.204558)


def test_data_from_a_file_and_a_model_that_was_pickled(tmp_path):
    (tmp_path / "data.json").write_text(json.dumps(NOTHING | {"n_free": 1, "N": 1, "y": [1]}))
    model = pickle.loads(pickle.dumps(ml.from_stan(CASES, tmp_path / "data.json", normalized=True)))
    assert_matches(ml.evidence(model, rng=0), common.LOG_Z_U)


def test_adapter_errors_name_the_cause(tmp_path):
    with pytest.raises(ml.InputError, match=r"prior_data=.*normalized=True"):
        ml.from_stan(CASES, NOTHING)
    with pytest.raises(ml.InputError, match=r"prior of flat\[0\] is improper"):
        build_renormalized_model(n_free=1, n_flat=1)
    with pytest.raises(ml.InputError, match="does not switch the likelihood off"):
        case({"prior_data": {"priors_only": 1}}, n_free=1, N=1, y=[1])
    with pytest.raises(ml.InputError, match="changes the sizes"):
        case({"prior_data": {"n_free": 0}}, n_free=1)
    with pytest.raises(ml.InputError, match=r"cannot use the data.*name=y"):
        case(N=2)
    for declaration, reason in [
        ("real x", "Syntax error"),
        ("unit_vector[2] u;", "unit_vector u"),
        (
            "array[2] sum_to_zero_vector[3] a, b; // text",
            "sum_to_zero_vector a, sum_to_zero_vector b",
        ),
    ]:
        (tmp_path / "my model.stan").write_text(f"parameters {{ {declaration}\n}}")
        with pytest.raises(ml.InputError, match=reason):
            ml.from_stan(tmp_path / "my model.stan", normalized=True)


def test_density_gradient_and_likelihood_keep_their_constants(tmp_path):
    (tmp_path / "scale.stan").write_text(
        "data { int prior_only; } parameters { real<lower=0> s; } "
        "model { s ~ exponential(2); if (!prior_only) 3 ~ poisson(s); }"
    )
    model = ml.from_stan(tmp_path / "scale.stan", {"prior_only": 0}, prior_data={"prior_only": 1})
    target, points = model.target, np.array([[-0.5], [1.0]])
    log_s, s = points[:, 0], np.exp(points[:, 0])
    log_likelihood = 3 * log_s - s - np.log(6)
    expected = np.column_stack([log_likelihood + np.log(2) - 2 * s + log_s, 4 - 3 * s])
    np.testing.assert_allclose(target.log_density_and_gradient(points), expected)
    values = target.convert_log_likelihood(points, target.log_likelihood(points))
    np.testing.assert_allclose(values, log_likelihood)
