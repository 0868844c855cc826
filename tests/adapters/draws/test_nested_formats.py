"""Nested samplers' files and objects, and the audit of their log Z, against closed forms."""

import json
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import marglik as ml
from benchmarks.nested_audit import simulate_gaussian_run
from marglik.adapters.draws.text import read_numeric_text
from marglik.cli.app import main
from marglik.estimators.nested import compute_nested_weights, count_live_points

LIVE_COUNT = 150
RUN = simulate_gaussian_run(2, LIVE_COUNT, np.random.default_rng(0))
VALUES = special.ndtri(RUN.cube_points)
PRIOR = [stats.norm()] * 2
DEAD, LIVE = slice(-LIVE_COUNT), slice(-LIVE_COUNT, None)
ONES = np.ones(len(VALUES))


def assert_audit(draws, expected=RUN.log_z, verdict="They agree", model=None, max_se=0.04):
    result = ml.evidence(model, draws, rng=0)
    assert abs(result.log_z - expected) <= 4 * result.se <= 4 * max_se
    assert verdict in result.notes[0]
    return result


def write_columns(path, *columns, rows=slice(None), **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.savetxt(path, np.column_stack(columns)[rows], **({"fmt": "%28.18E"} | options))


def write_polychord(directory):
    columns = (VALUES, VALUES[:, 0] ** 2, RUN.log_likelihood, np.maximum(RUN.births, -1e30))
    write_columns(directory / "run_dead-birth.txt", *columns, rows=DEAD)
    write_columns(directory / "run_phys_live-birth.txt", *columns, rows=LIVE)
    (directory / "run.paramnames").write_text("a a\nb b\nsquare* a^2\n")


def write_multinest(directory):
    columns = (VALUES, RUN.log_likelihood, np.maximum(RUN.births, -1e300))
    write_columns(directory / "run_dead-birth.txt", *columns, -ONES, ONES, rows=DEAD)
    write_columns(directory / "run_phys_live-birth.txt", *columns, ONES, rows=LIVE)


def write_old_multinest(directory):
    write_columns(directory / "runev.dat", VALUES, RUN.log_likelihood, -ONES, ONES, rows=DEAD)
    write_columns(directory / "runphys_live.points", VALUES, RUN.log_likelihood, ONES, rows=LIVE)


def write_ultranest(directory):
    options = {"header": "weight logl a b square", "comments": "", "fmt": "%.18e"}
    columns = (RUN.weights, RUN.log_likelihood)
    chains = directory / "run" / "run1" / "chains"
    write_columns(chains / "weighted_post.txt", *columns, VALUES, VALUES[:, 0] ** 2, **options)
    write_columns(chains / "weighted_post_untransformed.txt", *columns, RUN.cube_points, **options)
    (chains.parent / "info").mkdir()
    summary = {"logz": RUN.log_z + 1, "logzerr": 0.1, "paramnames": ["a", "b", "square"]}
    (chains.parent / "info" / "results.json").write_text(json.dumps(summary))


@pytest.mark.parametrize("write", [write_polychord, write_multinest, write_old_multinest])
def test_read_draws_weights_dead_points(tmp_path, write):
    write(tmp_path)
    draws = ml.read_draws(tmp_path / "run", prior=PRIOR)
    np.testing.assert_allclose(draws.values, VALUES)
    np.testing.assert_allclose(draws.weights, RUN.weights, rtol=1e-6)
    np.testing.assert_allclose(
        draws.log_density, RUN.log_likelihood + stats.norm.logpdf(VALUES).sum(1)
    )
    assert abs(draws.run.log_z - RUN.log_z) < 4 * draws.run.se < 0.7
    assert pickle.loads(pickle.dumps(draws)).run == draws.run


@pytest.mark.parametrize(
    ("write", "name"),
    [
        (write_polychord, "run_dead-birth.txt"),
        (write_multinest, "run_dead-birth.txt"),
        (write_old_multinest, "runev.dat"),
        (write_ultranest, "run/run1/chains/weighted_post.txt"),
    ],
)
@pytest.mark.parametrize("is_at_line_end", [False, True])
def test_read_draws_names_truncated_file(tmp_path, write, name, is_at_line_end):
    write(tmp_path)
    lines = (tmp_path / name).read_text().splitlines(keepends=True)
    index = int(np.searchsorted(np.cumsum(RUN.weights), 0.7))
    (tmp_path / name).write_text(
        "".join(lines[:index]) + ("" if is_at_line_end else lines[index][:40])
    )
    with pytest.raises(ml.InputError, match=rf"{name}.*truncated"):
        ml.read_draws(tmp_path / "run")


def test_read_draws_rejects_truncated_run_without_live_points(tmp_path):
    rows = slice(int(np.searchsorted(np.cumsum(RUN.weights), 0.8)))
    write_columns(tmp_path / "a_dead-birth.txt", VALUES, RUN.log_likelihood, RUN.births, rows=rows)
    write_columns(tmp_path / "b.txt", RUN.weights, -RUN.log_likelihood, VALUES, rows=rows)
    (tmp_path / "b.paramnames").write_text("a\nb\n")
    for root in "ab":
        with pytest.raises(ml.InputError, match="final live points are missing"):
            ml.read_draws(tmp_path / root)


@pytest.mark.parametrize(
    ("name", "summary_name", "summary"),
    [
        ("run.txt", "run.stats", "Global evidence:\n\nlog(Z)       =  -0.25E+001 +/-   0.1E+000\n"),
        ("run_equal_weights.txt", "run.stats", "log(Z)       =  -2.5 +/- 0.1\nlog(Z_1) = 0 +/- 1"),
        ("run.txt", "runstats.dat", "Nested Sampling Global Log-Evidence    :  -2.5  +/-  0.1\n"),
        ("runpost_equal_weights.dat", "runstats.dat", "Global Log-Evidence: -2.5 +/- 0.1"),
    ],
)
def test_read_draws_parses_posterior_files_and_summary(tmp_path, name, summary_name, summary):
    columns = (RUN.weights if name == "run.txt" else ONES, -2 * RUN.log_likelihood, VALUES)
    write_columns(tmp_path / name, *((VALUES, RUN.log_likelihood) if "post" in name else columns))
    (tmp_path / summary_name).write_text(summary)
    draws = ml.read_draws(tmp_path / name, prior=PRIOR)
    assert (draws.run.log_z, draws.run.se) == (-2.5, 0.1)
    np.testing.assert_allclose(draws.values, VALUES)
    np.testing.assert_allclose(draws.log_likelihood, RUN.log_likelihood)


def test_evidence_audits_run_with_prior_transform(tmp_path):
    write_polychord(tmp_path)
    with pytest.raises(ml.InputError, match=r"PolyChord run's own log Z is .*prior="):
        ml.evidence(draws=tmp_path / "run")
    draws = ml.read_draws(tmp_path / "run", prior=ml.PriorTransform(special.ndtri, 2))
    assert assert_audit(draws).draws.names == ("a", "b")
    with pytest.raises(ml.InputError, match="outside the range of the prior transform"):
        ml.read_draws(tmp_path / "run", prior=ml.PriorTransform(lambda u: u, 2))


def test_evidence_command_reports_disagreement_of_ultranest_run(tmp_path, capsys):
    write_ultranest(tmp_path)
    assert main(["evidence", "--draws", str(tmp_path / "run"), "--seed", "0", "--json"]) == 0
    output = json.loads(capsys.readouterr().out)
    assert abs(output["log_z"] - RUN.log_z) < 4 * output["se"] < 0.15
    assert (output["n_evaluations"], list(output["posterior"])) == (0, ["a", "b"])
    assert "DISAGREE" in output["notes"][0]


def test_read_draws_weights_ultranest_points(tmp_path):
    h5py = pytest.importorskip("h5py")
    columns = [RUN.births, RUN.log_likelihood, ONES, RUN.cube_points, VALUES]
    with h5py.File(tmp_path / "points.hdf5", "w") as file:
        file["points"] = np.column_stack(columns)[::-1]
    draws = ml.read_draws(tmp_path / "points.hdf5")
    np.testing.assert_allclose(draws.weights, RUN.weights)
    np.testing.assert_array_equal(draws.values, VALUES)
    np.testing.assert_array_equal(draws.cube_draws.values, RUN.cube_points)


def test_evidence_audits_published_runs(reference_dir):
    directory = reference_dir / "formats"
    result = assert_audit(directory / "cosmosis_multinest.txt", -7.58, "DISAGREE")
    assert "-6.93 ± 0.05" in result.notes[0]
    assert result.draws.weighted.bounds == ((0.1, 0.6), (0.5, 1.5), (2, 10))
    limits = [(-1, 1), (-1, 1), (0, 1), (0, 1), (2, 4)]
    prior = [stats.uniform(low, high - low) for low, high in limits]
    assert_audit(ml.read_draws(directory / "polychord", prior=prior), -np.log(8))


def test_evidence_audits_dynesty_results():
    dynesty = pytest.importorskip("dynesty")
    sampler = dynesty.NestedSampler(
        lambda x: -0.5 * x @ x, lambda u: 10 * u - 5, 2, nlive=100, rstate=np.random.default_rng(0)
    )
    sampler.run_nested(print_progress=False, add_live=False, dlogz=0.5)
    with pytest.raises(ml.InputError, match="add_live=True"):
        ml.read_draws(sampler.results)
    sampler.add_final_live(print_progress=False)
    expected = np.log(2 * np.pi / 100)
    assert_audit(sampler.results, expected, max_se=0.06)
    model = ml.Model(lambda x: -0.5 * (x**2).sum(1), [stats.uniform(-5, 10)] * 2, vectorized=True)
    assert_audit(sampler.results, expected, model=model)


def test_read_draws_matches_nautilus_posterior(tmp_path):
    nautilus = pytest.importorskip("nautilus")
    pytest.importorskip("h5py")
    prior = nautilus.Prior()
    for name, distribution in {"a": (-5, 5), "fixed": 1.0, "b": stats.norm(0, 2)}.items():
        prior.add_parameter(name, distribution)
    path = tmp_path / "run.hdf5"
    sampler = nautilus.Sampler(
        prior,
        lambda p: -(p["a"] ** 2 + p["b"] ** 2) / 2,
        n_live=100,
        n_networks=0,
        vectorized=True,
        filepath=path,
        seed=0,
    )
    sampler.run(n_eff=600, f_live=0.2, discard_exploration=True)
    points, log_weights, _ = sampler.posterior()
    for draws in (ml.read_draws(sampler), ml.read_draws(path, prior=prior)):
        assert draws.names == ("a", "b")
        np.testing.assert_allclose(draws.values, points, atol=1e-9)
        np.testing.assert_allclose(draws.weights, np.exp(log_weights))
        assert draws.run.log_z == pytest.approx(sampler.log_z)
    assert_audit(path, np.log(np.sqrt(2 * np.pi / 5) / 10))


def test_read_draws_converts_anesthetic_samples():
    anesthetic = pytest.importorskip("anesthetic")
    samples = anesthetic.NestedSamples(
        VALUES,
        columns=["a", "b"],
        logL=RUN.log_likelihood,
        logL_birth=RUN.births,
        labels={"a": "$a$", "b": "$b$"},
    )
    draws = ml.read_draws(samples, prior=PRIOR)
    assert draws.names == ("a", "b")
    np.testing.assert_array_equal(draws.weights, samples.get_weights())
    assert draws.run.log_z == pytest.approx(samples.logZ(), abs=0.02)


def test_compute_nested_weights_is_calibrated():
    rng, z_scores = np.random.default_rng(1), []
    for _ in range(100):
        run = simulate_gaussian_run(3, 40, rng)
        live_counts = count_live_points(run.log_likelihood, run.births)
        _, log_z, se = compute_nested_weights(run.log_likelihood, live_counts)
        z_scores.append((log_z - run.log_z) / se)
    assert abs(np.mean(z_scores)) < 0.5
    assert np.std(z_scores) == pytest.approx(1, abs=0.25)


@given(
    st.lists(st.tuples(st.floats(allow_nan=False), st.floats(allow_nan=False)), min_size=1),
    st.lists(st.sampled_from(["", " ", "\t", "  \t"]), min_size=3, max_size=3),
    st.sampled_from(["\n", "\r\n", "\n\n", "\n \n", "\n# comment\n"]),
    st.randoms(),
)
def test_read_numeric_text_ignores_spacing(tmp_path_factory, rows, blanks, newline, random):
    path = tmp_path_factory.getbasetemp() / "spacing.txt"
    lines = [f"{random.choice(blanks)}{a} {blanks[0]}{b}{random.choice(blanks)}" for a, b in rows]
    path.write_bytes(newline.join(lines).encode("utf-8-sig"))
    np.testing.assert_array_equal(read_numeric_text(path).rows, rows)


def test_read_numeric_text_parses_fortran_numbers(tmp_path):
    (tmp_path / "run.txt").write_text("  0.25-120  -0.1E+001\n  0.25E-120  -Infinity\n")
    assert read_numeric_text(tmp_path / "run.txt").rows.tolist() == [
        [25e-122, -1],
        [25e-122, -np.inf],
    ]
