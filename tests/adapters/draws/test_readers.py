import contextlib
import importlib.util
import json
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import marglik as ml
from marglik.adapters.draws.columns import infer_layout
from marglik.cli.app import main
from tests.methods.from_draws.problems import (
    LOG_Z_PER_DIMENSION,
    assert_matches,
    compute_log_density,
    compute_log_likelihood,
    sample_posterior,
)

VALUES = sample_posterior((600, 2))
STAN = """# stan_version_major = 2
# method = sample (Default)
#     num_warmup = 3
#     save_warmup = true
#     thin = 2
lp__,energy__,m.1.1,m.2.1,m.1.2,m.2.2
0,0,9,9,9,9
0,0,9,9,9,9
# Adaptation terminated
-1,0,11,21,12,22
#  Elapsed Time
"""


def make_table():
    columns = {"Chain": np.arange(600) % 2, "draw": np.arange(600) // 2, "a": VALUES[:, 0]}
    return pd.DataFrame(columns | {"b": VALUES[:, 1], "Log Density": compute_log_density(VALUES)})


HDF5_SAMPLES = ["e.h5"] if importlib.util.find_spec("h5py") else []


def write_emcee(path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(path, "w") as file:
        group = file.create_group("mcmc")
        group.attrs["iteration"] = 100
        chain = np.concatenate([VALUES.reshape(100, 6, 2), np.zeros((50, 6, 2))])
        chain[:15] += 20
        group["chain"], group["log_prob"] = chain, compute_log_density(chain)


def test_evidence_matches_published_cobaya_chains(reference_dir):
    result = ml.evidence(draws=reference_dir / "formats" / "cobaya", rng=0)
    assert_matches(result, -5.991465)
    assert result.draws.n_chains == 2


def test_read_draws_parses_published_getdist_and_cmdstan_files(reference_dir):
    getdist = ml.read_draws(reference_dir / "formats" / "getdist_1.txt", normalized=True, discard=0)
    assert getdist.names == ("x0", "x1", "x2", "x3", "x4")
    assert (getdist.weights[0], getdist.log_density[0]) == (3, 4.207096635423672)
    stan = ml.read_draws(reference_dir / "formats" / "cmdstan_logistic.csv")
    assert stan["beta"].shape == (100, 2)
    assert stan.log_density is None


def test_read_cmdstan_drops_warmup_and_reorders_columns(tmp_path):
    (tmp_path / "out.csv").write_text(STAN)
    assert ml.read_draws(tmp_path / "out.csv")["m"].tolist() == [[[11, 12], [21, 22]]]
    with pytest.raises(ml.InputError, match="unconstrained"):
        ml.read_draws(tmp_path / "out.csv", normalized=True)
    (tmp_path / "out.csv").write_text(STAN.replace("= sample", "= variational"))
    with pytest.raises(ml.InputError, match="no exact posterior draws"):
        ml.read_draws(tmp_path / "out.csv")


def test_read_getdist_excludes_derived_and_fixed_columns(tmp_path):
    np.savetxt(tmp_path / "r_1.txt", [[2, 5, 0.5, 7, 0.25]] * 10)
    (tmp_path / "r.paramnames").write_text("a \\alpha\nfixed\nsquare* a^2\n")
    (tmp_path / "r.ranges").write_text("a 0 N\nfixed 7 7\n")
    draws = ml.read_draws(tmp_path / "r", prior=[stats.uniform(0, 2)], stored="likelihood")
    assert (draws.names, draws.bounds) == (("a",), ((0, 2),))
    assert draws.log_density == pytest.approx(-5 - np.log(2))
    with pytest.raises(ml.InputError, match="Say which"):
        ml.read_draws(tmp_path / "r", prior=[stats.uniform(0, 2)])


def test_read_hdf5_drops_emcee_warmup_and_unused_rows(tmp_path):
    write_emcee(tmp_path / "run.h5")
    draws = ml.read_draws(tmp_path / "run.h5", normalized=True)
    assert draws.n_chains == 6
    assert np.isin(draws.values, VALUES).all()
    assert_matches(ml.evidence(draws=draws, rng=0), 2 * LOG_Z_PER_DIMENSION)
    assert ml.read_draws(tmp_path / "run.h5", discard=10).chain_lengths == (90,) * 6


def test_evidence_command_requires_normalized_for_table(tmp_path, capsys):
    make_table().to_csv(tmp_path / "draws.csv", sep=";", decimal=",")
    command = ["evidence", "--draws", str(tmp_path / "draws.csv"), "--seed", "0", "--json"]
    assert main(command) == 2
    assert "normalized" in capsys.readouterr().err
    assert main([*command, "--normalized"]) == 0
    printed = json.loads(capsys.readouterr().out)
    draws = ml.read_draws(make_table(), normalized=True)
    assert (draws.names, draws.chain_lengths) == (("a", "b"), (300, 300))
    assert printed["log_z"] == pytest.approx(ml.evidence(draws=draws, rng=0).log_z, abs=1e-6)
    assert abs(printed["log_z"] - 2 * LOG_Z_PER_DIMENSION) < 4 * printed["se"]


def test_evidence_command_reads_model_names_as_parameters(tmp_path, capsys):
    (tmp_path / "model.py").write_text(
        "from scipy import stats\nimport marglik as ml\n"
        "prior = {'weight': stats.norm(), 'step': stats.norm()}\n"
        "model = ml.Model(lambda weight, step: -(weight**2 + step**2) / 2, prior)\n"
    )
    values = np.random.default_rng(0).normal(0, 0.5**0.5, (1500, 2))
    np.savetxt(tmp_path / "d.csv", values, delimiter=",", header="weight,step", comments="")
    files = [str(tmp_path / "model.py"), "--draws", str(tmp_path / "d.csv")]
    assert main(["evidence", *files, "--seed", "0", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["log_z"] == pytest.approx(-np.log(2), abs=0.01)


def test_read_draws_adds_prior_to_npz_log_likelihoods(tmp_path):
    chains = VALUES.reshape(2, 300, 2)
    np.savez(tmp_path / "d.npz", samples=chains, log_likelihood=compute_log_likelihood(chains))
    with pytest.raises(ml.InputError, match="log-likelihoods"):
        ml.read_draws(tmp_path / "d.npz", normalized=True)
    for prior in ([stats.norm()] * 2, ml.LogPrior(lambda x: -x @ x / 2, 2)):
        draws = ml.read_draws(tmp_path / "d.npz", prior=prior)
        error = draws.log_density - compute_log_density(VALUES)
        assert np.abs(error).max() <= 4 * draws.log_density_se + 1e-9


def test_evidence_prefers_parameter_to_reserved_name():
    frame = pd.DataFrame({"weight": VALUES[:, 0], "step": VALUES[:, 1]})
    model = ml.Model(
        lambda weight, step: compute_log_likelihood(np.array([weight, step])),
        {"weight": stats.norm(), "step": stats.norm()},
    )
    assert_matches(ml.evidence(model, frame, rng=0), 2 * LOG_Z_PER_DIMENSION)


@given(st.lists(st.integers(1, 3), max_size=3), st.booleans(), st.randoms())
def test_infer_layout_groups_shuffled_elements(shape, dotted, random):
    indices = list(np.ndindex(*shape))
    stan = [".".join(["v", *(str(i + 1) for i in index)]) for index in indices]
    labels = stan if dotted or not shape else [f"v{list(index)}" for index in indices]
    shuffled = random.sample(labels, len(labels))
    layout, order = infer_layout(shuffled)
    assert layout.shapes == (tuple(shape),)
    assert [shuffled[column] for column in order] == labels


@pytest.fixture(scope="module")
def sample_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("samples")
    for name in HDF5_SAMPLES:
        write_emcee(directory / name)
    np.savez(directory / "n.npz", a=VALUES[:9, 0], log_density=VALUES[:9, 1])
    np.save(directory / "m.npy", VALUES[:9])
    (directory / "g_1.txt").write_text("1 2 3\n" * 5)
    (directory / "g.ranges").write_text("a 0 N\n")
    (directory / "g.paramnames").write_text("a \\alpha\n")
    make_table()[:5].to_csv(directory / "t.csv")
    (directory / "s.csv").write_text(STAN)
    (directory / "c.1.txt").write_text(
        "# weight minuslogpost x minuslogprior chi2\n" + "1 2 3 1 2\n" * 5
    )
    (directory / "c.updated.yaml").write_text(
        "params:\n  x:\n    prior: {dist: norm, loc: 0, scale: 1}\n"
    )
    return directory


SIDECAR_CHAINS = {"c.updated.yaml": "c.1.txt", "g.ranges": "g_1.txt", "g.paramnames": "g_1.txt"}


@settings(max_examples=400)
@given(
    st.sampled_from(
        ["n.npz", "m.npy", "s.csv", "t.csv", "c.1.txt", "g_1.txt", *HDF5_SAMPLES, *SIDECAR_CHAINS]
    ),
    st.floats(0, 1),
    st.binary(max_size=3) | st.sampled_from([b"inf", b"nan", b"1e308", b"(", b"\n#"]),
    st.booleans(),
)
def test_read_draws_parses_or_rejects_corrupt_file(
    sample_directory, name, position, replacement, is_truncated
):
    content = (sample_directory / name).read_bytes()
    offset = int(position * len(content))
    (sample_directory / name).write_bytes(
        content[:offset]
        + replacement
        + (b"" if is_truncated else content[offset + len(replacement) :])
    )
    try:
        with contextlib.suppress(ml.InputError):
            draws = ml.read_draws(sample_directory / SIDECAR_CHAINS.get(name, name))
            assert draws.values.shape == (sum(draws.chain_lengths), len(draws.names))
    finally:
        (sample_directory / name).write_bytes(content)


@pytest.mark.parametrize("name", [*HDF5_SAMPLES, "n.npz", "m.npy", "s.csv", "c.1.txt"])
@pytest.mark.parametrize("suffix", [".csv", ".h5", ".npz", ".parquet"])
def test_read_draws_parses_or_rejects_wrong_extension(sample_directory, tmp_path, name, suffix):
    (copy := tmp_path / f"copy{suffix}").write_bytes((sample_directory / name).read_bytes())
    with contextlib.suppress(ml.InputError):
        assert np.array_equal(
            ml.read_draws(copy).values, ml.read_draws(sample_directory / name).values
        )


def test_hdf5_file_without_h5py_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    (tmp_path / "run.h5").write_bytes(b"\x89HDF\r\n\x1a\n" + bytes(100))
    with pytest.raises(ml.InputError, match=r"needs h5py.*\[hdf5\]"):
        ml.read_draws(tmp_path / "run.h5")


def test_read_draws_rejects_files_over_size_limits(tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "e.h5", "w") as file:
        file.create_group("mcmc").attrs["iteration"] = 10**9
        file.create_dataset("mcmc/chain", (10**9, 100, 2), float, chunks=(10, 100, 2))
        file.create_dataset("mcmc/log_prob", (10**9, 100), float, chunks=(10, 100))
    (tmp_path / "g.txt").write_text("1 2 3\n")
    (tmp_path / "g.paramnames").write_text("a\n" * 2**20)
    for name, size in [("big.csv", 2**34), ("line.csv", 2**27)]:
        with (tmp_path / name).open("w") as file:
            file.write(STAN)
            file.truncate(size)
    causes = {"e.h5": "8 GiB", "big.csv": "8 GiB", "line.csv": "a line of over", "g.txt": "1 MiB"}
    for name, cause in (causes | {".": "not a plain file"}).items():
        with pytest.raises(ml.InputError, match=cause):
            ml.read_draws(tmp_path / name)


def test_summary_is_weighted_and_escapes_names():
    summary = ml.Draws({"<b>": [1.0, 2.0, 3.0]}, weights=[0, 1, 3]).summary()
    assert summary["<b>"]["mean"] == 2.75
    assert "2.75" in repr(summary)
    assert "&lt;b&gt;" in summary._repr_html_()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"log_density": np.zeros((3, 2))}, "one value for each draw"),
        ({"weights": -np.ones(6)}, "log weights"),
        ({"bounds": [(1, 0)]}, "low < high"),
    ],
)
def test_draws_validates_arguments(options, message):
    with pytest.raises(ml.InputError, match=message):
        ml.Draws(np.zeros((2, 3, 1)), **options)
