"""Nested-sampling output, tempered chains and ArviZ's axis order, against closed forms."""

import json

import numpy as np
import pytest
from scipy import stats

import marglik as ml
from benchmarks.chain_detection import simulate_markov_chain, simulate_nested_run
from marglik.methods.from_draws.chains import is_likelihood_ordered


def write_getdist(directory, weights, column, values, stem="run"):
    np.savetxt(directory / f"{stem}.txt", np.column_stack([weights, column, values]))
    names = "\n".join("abcdefgh"[: values.shape[1]])
    (directory / f"{stem.removesuffix('_1')}.paramnames").write_text(names)
    return directory / f"{stem}.txt"


def assert_log_z(draws, expected):
    result = ml.evidence(draws=draws, rng=0)
    assert result.reliable
    assert abs(result.log_z - expected) < 4 * result.se < 0.25


def test_read_draws_keeps_all_rows_of_nested_run(tmp_path):
    log_volumes = -np.arange(9210) / 500
    directions = np.random.default_rng(1).normal(size=(9210, 8))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    values = 5 * np.exp(log_volumes / 8)[:, None] * directions
    log_density = stats.norm.logpdf(values).sum(axis=1)
    path = write_getdist(tmp_path, np.exp(log_density + log_volumes), -log_density, values)
    draws = ml.read_draws(path, normalized=True)
    assert len(draws) == 9210
    assert draws.summary()["a"]["sd"] == pytest.approx(1, abs=0.05)
    assert_log_z(draws, stats.chi2.logcdf(25, 8))


@pytest.mark.parametrize("half_width", [3, 10])
@pytest.mark.parametrize("random_volumes", [False, True])
def test_read_draws_recognizes_nested_run_in_cobaya_format(tmp_path, half_width, random_volumes):
    rng = np.random.default_rng(0)
    values, log_likelihood, weights = simulate_nested_run(2, half_width, 400, rng, random_volumes)
    minus_prior = np.full(len(values), 2 * np.log(2 * half_width))
    columns = [weights, minus_prior - log_likelihood, values, minus_prior, -2 * log_likelihood]
    header = "weight minuslogpost a b minuslogprior chi2"
    np.savetxt(tmp_path / "run.1.txt", np.column_stack(columns), header=header)
    draws = ml.read_draws(tmp_path / "run", bounds=[(-half_width, half_width)] * 2)
    assert len(draws) == len(values)
    assert_log_z(draws, 2 * np.log((2 * stats.norm.cdf(half_width) - 1) / (2 * half_width)))


@pytest.mark.parametrize("source", ["weights", "summary file", "option"])
def test_read_draws_halves_minus_two_log_likelihood(tmp_path, source):
    rng = np.random.default_rng(0)
    values, log_likelihood, weights = simulate_nested_run(2, 10, 300, rng, source != "weights")
    path = write_getdist(tmp_path, weights, -2 * log_likelihood, values)
    options = {"log_density_scale": 0.5} if source == "option" else {}
    if source == "summary file":
        (tmp_path / "run.stats").touch()
    draws = ml.read_draws(path, prior=[stats.uniform(-10, 20)] * 2, stored="likelihood", **options)
    np.testing.assert_allclose(draws.log_density, log_likelihood - np.log(400))


@pytest.mark.parametrize("source", ["properties", "option"])
def test_read_draws_reweights_tempered_chain(tmp_path, source):
    values = np.random.default_rng(0).normal(0, 2**0.5, (5000, 2))
    log_density = stats.norm.logpdf(values).sum(axis=1) - np.log(400)
    path = write_getdist(tmp_path, np.ones(5000), -log_density / 2, values, "2024-01-31_5000__1")
    options = {"temperature": 2}
    if source == "properties":
        (tmp_path / "2024-01-31_5000_.properties.ini").write_text("temperature=2\n")
        options = {}
        with pytest.raises(ml.InputError, match="temperature=3 conflicts"):
            ml.read_draws(path, temperature=3)
    else:
        with pytest.raises(ml.InputError, match="Pass temperature=1"):
            ml.read_draws(path, normalized=True)
    draws = ml.read_draws(path, normalized=True, **options)
    assert draws.summary()["a"]["sd"] == pytest.approx(1, abs=0.05)
    assert_log_z(draws, -np.log(400))


@pytest.mark.parametrize("value", [0, -1, np.nan, np.inf, "hot"])
def test_read_draws_rejects_invalid_temperature(tmp_path, value):
    path = write_getdist(tmp_path, np.ones(5), np.ones(5), np.ones((5, 1)))
    with pytest.raises(ml.InputError, match=r"temperature is .*positive"):
        ml.read_draws(path, temperature=value)
    (tmp_path / "run.properties.ini").write_text(f"temperature = {value}\n")
    with pytest.raises(ml.InputError, match="must be a positive number"):
        ml.read_draws(path)


@pytest.mark.parametrize(
    ("properties", "expected"),
    [("sampler=mcmc", 80), ("sampler=nested", 100), ("burn_removed = T", 100)],
)
def test_read_draws_follows_recorded_warm_up(tmp_path, properties, expected):
    values = np.random.default_rng(0).normal(size=(100, 1))
    path = write_getdist(tmp_path, np.ones(100), values**2 / 2, values)
    (tmp_path / "run.properties.ini").write_text(properties)
    assert len(ml.read_draws(path)) == expected


@pytest.mark.parametrize("temperature", [1, 2])
def test_is_likelihood_ordered_rejects_markov_chains(temperature):
    rng = np.random.default_rng(0)
    for step_size in (0.1, 0.5, 1.5):
        assert not is_likelihood_ordered(simulate_markov_chain(3, step_size, temperature, 20, rng))


@pytest.mark.parametrize("shape", [(50, 6), (8, 8)])
@pytest.mark.parametrize("is_file", [False, True])
def test_read_draws_pairs_densities_stored_by_draw_then_chain(tmp_path, shape, is_file):
    xarray = pytest.importorskip("xarray")
    values, dims = np.random.default_rng(0).normal(size=shape), ("draw", "chain")
    coords = {dim: np.arange(size) for dim, size in zip(dims, shape, strict=True)}
    source = xarray.DataTree.from_dict(
        {
            "posterior": xarray.Dataset({"a": (dims, values)}, coords),
            "sample_stats": xarray.Dataset({"lp": (dims, stats.norm.logpdf(values))}, coords),
        }
    )
    if is_file:
        pytest.importorskip("h5py")
        pytest.importorskip("h5netcdf")
        source.to_netcdf(source := tmp_path / "run.nc", engine="h5netcdf")
    draws = ml.read_draws(source, normalized=True)
    np.testing.assert_array_equal(draws["a"], values.T.ravel())
    np.testing.assert_array_equal(draws.log_density, stats.norm.logpdf(draws["a"]))


@pytest.mark.parametrize("offset", range(-22, 0))
def test_read_draws_parses_or_rejects_npz_with_corrupt_directory(tmp_path, offset):
    np.savez(path := tmp_path / "run.npz", a=np.arange(9.0))
    content = bytearray(path.read_bytes())
    content[offset] ^= 0xFF
    path.write_bytes(content)
    try:
        outcome = ml.read_draws(path)["a"].tolist()
    except ml.InputError as error:
        outcome = "run.npz" in str(error) or "Found no parameters" in str(error)
    assert outcome in (True, list(range(9)))


LOG_PARAM = """data.experiments = ['toy']
data.parameters['a'] = [0, -1, None, 1, 1, 'cosmo']
data.parameters['H0'] = [0, None, None, 0, 1, 'derived']
data.parameters['fixed'] = [2, 2, 2, 0, 1, 'nuisance']
#data.parameters['old'] = [0, None, None, 1, 1, 'cosmo']
data.parameters["b"]   = [ 0, -1.0, 9, 0.5, 1e-9,'nuisance', 'gaussian', 0, 1]
"""


def test_read_draws_applies_montepython_log_param(tmp_path):
    (tmp_path / "log.param").write_text(LOG_PARAM)
    for chain in (1, 2):
        text = "# After 5 accepted steps\n" + "2  3.5\t1.0e+00\t2.0e+00\t7.0e+01\t\n" * 10
        (tmp_path / f"2024-01-31_100__{chain}.txt").write_text(text)
    draws = ml.read_draws(tmp_path, normalized=True, temperature=2, discard=0)
    assert (draws.names, draws.chain_lengths) == (("a", "b"), (10, 10))
    assert draws.bounds == ((-np.inf, np.inf), (-1, 9))
    assert (draws.values[0].tolist(), draws.log_density[0]) == ([1, 2], -7)
    for options in ({"normalized": True}, {"prior": [stats.norm()] * 2, "stored": "likelihood"}):
        with pytest.raises(ml.InputError, match="Pass temperature=1"):
            ml.read_draws(tmp_path, **options)


@pytest.mark.parametrize(
    ("prior", "expected"),
    [
        ("{dist: truncnorm, min: 0, max: .inf}", (0, np.inf)),
        ("{max: 3}", (0, 3)),
        ("{dist: halfnorm, min: 0, max: 1}", (0, np.inf)),
        ("{dist: beta, a: 2, b: 2, min: -1, max: 3}", (-1, 3)),
        ("[-2, 2]", (-2, 2)),
    ],
)
def test_read_draws_parses_cobaya_prior_limits(tmp_path, prior, expected):
    (tmp_path / "c.1.txt").write_text("# weight minuslogpost x minuslogprior chi2\n1 2 1 1 2\n")
    (tmp_path / "c.updated.yaml").write_text(f"params:\n  x:\n    prior: {prior}\n")
    assert ml.read_draws(tmp_path / "c").bounds == (expected,)


COSMOSIS_HEADER = """#p--a\tP--DERIVED\tprior\tpost{columns}
#sampler={sampler}
#n_varied=1
#walkers=2
## START_OF_VALUES_INI
## [p]
## a = 0.0 1.0 9.0 ; comment
## fixed = 3
## END_OF_VALUES_INI
"""


def test_read_draws_separates_cosmosis_walkers(tmp_path):
    rows = "".join(f"{index}\t0\t-1\t-3\n" for index in range(5))
    (path := tmp_path / "c.txt").write_text(
        COSMOSIS_HEADER.format(sampler="emcee", columns="") + rows
    )
    draws = ml.read_draws(path, discard=0)
    assert (draws["p--a"].tolist(), draws.chain_lengths) == ([0, 2, 1, 3], (2, 2))
    assert (draws.bounds, draws.log_density[0], draws.log_likelihood[0]) == (((0, 9),), -3, -2)
    path.write_text(COSMOSIS_HEADER.format(sampler="grid", columns="") + rows)
    with pytest.raises(ml.InputError, match=r"c\.txt has sampler=grid"):
        ml.read_draws(path)
    path.write_text("# title\n" + COSMOSIS_HEADER.format(sampler="emcee", columns="") + rows)
    with pytest.raises(ml.InputError, match="first line is not its header"):
        ml.read_draws(path)


def test_read_draws_keeps_last_cosmosis_sample(tmp_path):
    text = COSMOSIS_HEADER.format(sampler="multinest", columns="\tweight")
    text += "1\t0\t-1\t-3\t1\n#nsample=1\n2\t0\t-1\t-3\t0.25\n3\t0\t-1\t-3\t0.75\n"
    (path := tmp_path / "c.txt").write_text(text + "#nsample=2\n#log_z=-4.5\n#log_z_error=0.1\n")
    draws = ml.read_draws(path)
    assert (draws.values.tolist(), draws.weights.tolist()) == ([[2], [3]], [0.25, 0.75])
    assert (draws.run.log_z, draws.run.se) == (-4.5, 0.1)
    path.write_text(text)
    with pytest.raises(ml.InputError, match=r"c\.txt is truncated"):
        ml.read_draws(path)


def test_read_draws_sums_log_likelihood_and_log_prior():
    mu = np.random.default_rng(0).normal(0.5, 0.5**0.5, 100)
    table = {"mu": mu, "log_likelihood": stats.norm.logpdf(1, mu), "log_prior": -(mu**2) / 2}
    table |= dict.fromkeys(["weight", "log_weight", "logL_birth", "prior", "post"], np.ones(100))
    draws = ml.read_draws(table, normalized=True)
    assert draws.names == ("mu",)
    np.testing.assert_array_equal(draws.log_density, table["log_likelihood"] + table["log_prior"])
    np.testing.assert_allclose(
        ml.read_draws(table, prior=[stats.norm()]).log_density,
        table["log_likelihood"] + stats.norm.logpdf(mu),
    )


def test_read_draws_rejects_sorted_column_without_header(tmp_path):
    values = np.random.default_rng(0).normal(size=(100, 2))
    np.savetxt(tmp_path / "renamed.txt", np.column_stack([values[:, 0], np.sort(values[:, 1])]))
    with pytest.raises(ml.InputError, match=r"renamed\.txt has no header.*column 2 is sorted"):
        ml.read_draws(tmp_path / "renamed.txt")
    assert ml.read_draws(tmp_path / "renamed.txt", columns=["1"]).names == ("1",)


@pytest.mark.parametrize("suffix", ["json", "hdf5"])
def test_read_draws_parses_bilby_result(tmp_path, suffix):
    posterior = {"mu": [1, 2], "derived": [5, 6], "log_likelihood": [3, 4], "log_prior": [-1, -1]}
    priors = {
        "mu": {"__prior__": True, "kwargs": {"minimum": 0, "maximum": np.inf}},
        "__name__": "",
    }
    fields = {"label": "run", "outdir": ".", "sampler": "dynesty", "search_parameter_keys": ["mu"]}
    fields |= {
        "log_evidence": -8,
        "log_evidence_err": 0.1,
        "log_noise_evidence": -10,
        "use_ratio": True,
    }
    path = tmp_path / f"run_result.{suffix}"
    if suffix == "json":
        frame = {"__dataframe__": True, "content": posterior}
        tables = {"posterior": frame, "nested_samples": frame, "priors": priors}
        path.write_text(json.dumps(fields | tables, indent=2))
    else:
        with pytest.importorskip("h5py").File(path, "w") as file:
            file.update(fields | {"priors": json.dumps(priors)})
            for name in ("posterior", "nested_samples"):
                file.create_group(name).update(posterior)
    draws = ml.read_draws(path)
    assert (draws.names, draws.bounds, draws.run.log_z) == (("mu",), ((0, np.inf),), -8)
    assert draws.log_density.tolist() == [-8, -7]
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(ml.InputError, match=f"run_result.{suffix} is"):
        ml.read_draws(path)


def test_read_draws_requires_temperature_for_montepython_via_getdist(tmp_path):
    getdist = pytest.importorskip("getdist")
    values = np.random.default_rng(0).normal(size=(50, 1))
    write_getdist(tmp_path, np.ones(50), values**2 / 4, values, "2024-01-31_50__1")
    samples = getdist.loadMCSamples(str(tmp_path / "2024-01-31_50_"), no_cache=True)
    with pytest.raises(ml.InputError, match="Pass temperature=1"):
        ml.read_draws(samples, normalized=True)


def test_read_draws_converts_getdist_samples():
    getdist = pytest.importorskip("getdist")
    values = np.random.default_rng(0).normal(0, 2**0.5, (2, 2000, 2))
    samples = getdist.MCSamples(
        samples=list(values),
        loglikes=list(values[..., 0] ** 2 / 4),
        names=["a", "derived*"],
        ranges={"a": (-9, None)},
        temperature=2,
    )
    draws = ml.read_draws(samples, normalized=True)
    assert (draws.names, draws.bounds) == (("a",), ((-9, np.inf),))
    assert draws.chain_lengths == (2000, 2000)
    assert draws.summary()["a"]["sd"] == pytest.approx(1, abs=0.05)
    np.testing.assert_allclose(draws.log_density, -(draws["a"] ** 2) / 2)


@pytest.mark.parametrize("value", ["#N/A", "#DIV/0!"])
def test_read_draws_rejects_a_spreadsheet_error_value(tmp_path, value):
    rows = [f"1 {index} {index / 10}" for index in range(20)]
    rows[5] = f"{value} 5 0.5"
    (tmp_path / "run.txt").write_text("\n".join(rows) + "\n")
    (tmp_path / "run.paramnames").write_text("a\n")
    with pytest.raises(ml.InputError, match=r"run\.txt"):
        ml.read_draws(tmp_path / "run")
