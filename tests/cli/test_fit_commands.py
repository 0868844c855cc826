"""`marglik fit` and `marglik derive`."""

import json

import numpy as np
import pytest
from pytest import approx

import marglik as ml
from marglik.cli.app import main

BETA = ["Γ(3α)/(Γ(α)Γ(2α)) * x^(α-1) * (1-x)^(2α-1)", "--support", "0,1", "--parameter", "α=0,inf"]


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "t.csv").write_text(
        "days;state;n\n1;Dead;1\n2;dead.;1\n999;dead;1\n3;alive;1\n4;dead;1\n10;alive;2\n"
    )

    def run(*arguments, status=0):
        assert main(list(arguments)) == status, capsys.readouterr().err
        printed = capsys.readouterr()
        return json.loads(printed.out) if "--json" in arguments else printed.out + printed.err

    return run


DAYS = ["fit", "t.csv", "--column", "days", "--missing", "999"]


def test_one_family(run, tmp_path):
    actual = run(*DAYS, "--family", "gamma", "--quantile", "0.5", "--json", "--output", "t.npz")
    assert actual["params"] == approx({"shape": 1.872610, "scale": 2.136056})
    assert actual["n_missing"] == 1 and actual["interval"]["shape"][0] > 0
    (tmp_path / "u.csv").write_text("days\n0.5\n2\n6\n11.5\n")
    run("fit", "u.csv", "--family", "gamma", "--output", "t.new")
    pooled = ml.fit([1, 2, 3, 4, 10, 0.5, 2, 6, 11.5], "gamma")
    assert run("fit", "t.n*", "--json")["se"]["shape"] == approx(pooled.se["shape"])
    text = run(*DAYS, "--family", "gamma", "--method", "moments")
    assert "efficiency" in text and "Left out 1 row" in text


def test_status_column(run):
    arguments = [*DAYS, "--family", "exponential", "--weights", "n", "--status", "state"]
    actual = run(*arguments, "--failure", "dead", "--prior", "rate=expon()", "--json")
    assert actual["params"]["rate"] == approx(3 / 30)
    assert actual["evidence"]["log_z"] == approx(np.log(6 / 31**4), abs=1e-4)
    assert "3 exact, 0 left-censored, 3 right-censored" in " ".join(actual["notes"])
    assert "'dead' (3), 'alive' (2)" in run(*arguments, "--failure", "1", status=2)
    assert "together" in run(*arguments, status=2)


def test_bins_with_open_ends(run, tmp_path):
    (tmp_path / "b.csv").write_text("lo,hi,n\n,1,50\n1,2,30\n2,,20\n")
    arguments = ["fit", "b.csv", "--lower", "lo", "--upper", "hi", "--weights", "n"]
    text = run(*arguments, "--family", "exponential", "--plot", "b.svg")
    assert "0.7621" in text and "50 left-censored, 20 right-censored, 30 interval" in text
    assert "Distribution function" in (tmp_path / "b.svg").read_text()


def test_ranking_and_report(run, tmp_path):
    arguments = [*DAYS, "--family", "exponential,normal", "--family", "beta", "--seed", "1"]
    actual = run(*arguments, "--json", "--report", "r.html")
    assert list(actual["fits"]) == ["exponential", "normal"] and list(actual["excluded"]) == [
        "beta"
    ]
    assert sum(actual["probabilities"].values()) == approx(1)
    assert "exponential ranks first" in (tmp_path / "r.html").read_text()
    assert "do not compare" in run(*DAYS, "--family", "normal,poisson", status=2)


def test_given_priors_and_fixed_values_in_a_ranking(run):
    priors = ["--prior", "rate=expon()", "--prior", "gamma.scale=invgamma(1)", "--fixed", "shape=1"]
    actual = run(*DAYS, "--family", "exponential,gamma", *priors, "--json")
    assert [z["log_z"] for z in actual["evidence"].values()] == approx([np.log(120 / 21**6)] * 2)


def test_typed_density_and_checks(run):
    density = ["--density", "m^x * exp(-m) / x!", "--parameter", "m=0,inf", "--discrete"]
    assert run(*DAYS, *density, "--json")["params"] == approx({"m": 4})
    actual = run(*DAYS, "--family", "poisson", "--check", "--seed", "0", "--json")
    assert actual["checks"]["dispersion"]["observed"] == approx(12.5 / 4)


def test_derive(run):
    text = run("derive", *BETA, "--statistic", "prod(x)")
    assert "2/(9*(3*alpha + 1))" in text and "refuted" in text
    assert run("derive", "exponential", "--at", "rate=2", "--json")["fisher_information"] == [
        [0.25]
    ]
    assert r"\frac{1}{rate}" in run("derive", "exponential", "--latex")
    assert "Declare it" in run("derive", "a*exp(-b*x)", "--parameter", "a=0,inf", status=2)


SUPPLIERS = "hours,supplier\n10,A\n100,B\n12,A\n120,B\n11,A\n110,B\n13,A\n130,B\n"


@pytest.mark.parametrize("value", ["supplier", "no_such_column"])
def test_fit_by_rejects_a_column_name(run, tmp_path, value):
    (tmp_path / "s.csv").write_text(SUPPLIERS)
    assert "--group-by" in run("fit", "s.csv", "--family", "weibull", "--by", value, status=2)


def test_fit_group_by_fits_each_group(run, tmp_path):
    (tmp_path / "s.csv").write_text(SUPPLIERS + "7,C\n9,\n")
    arguments = ["fit", "s.csv", "--column", "hours", "--group-by", "supplier"]
    actual = run(*arguments, "--family", "normal", "--json", "--report", "r.html")
    assert list(actual["groups"]) == ["A", "B"] and "one value" in actual["excluded"]["C"]
    assert actual["groups"]["B"]["params"] == approx({"mean": 115, "sd": 125**0.5})
    assert actual["notes"] == ["Left out 1 row with no 'supplier'."]
    assert "Group supplier = B" in (tmp_path / "r.html").read_text()
    text = run(*arguments, "--family", "normal,exponential", "--no-evidence", "--no-goodness")
    assert text.count("4 values of column 'hours', families ranked") == 2
    assert "--json" in run(*arguments, "--family", "normal", "--output", "s.npz", status=2)


def test_fit_group_by_in_the_library():
    table = {"y": [1, 30, 3, 10, -1, 2], "lot": ["x", "w", "x", "w", "v", "v"]}
    groups = ml.fit(table, "exponential", column="y", group_by="lot")
    assert {k: fit.params["rate"] for k, fit in groups.items()} == approx({"x": 0.5, "w": 0.05})
    assert "-1 at position 4" in groups.excluded["v"] and "Not fitted: lot = v" in repr(groups)
    with pytest.raises(ml.InputError, match="another column"):
        ml.fit(table, "exponential", column="y", group_by="y")
    with pytest.raises(ml.InputError, match="pass group_by"):
        ml.fit(table, "exponential", by="lot")


def test_fit_failure_accepts_several_labels(run, tmp_path):
    (tmp_path / "f.csv").write_text("t,state,lot\n1,F,a\n2,Failed,b\n3,ok,a\n4,F,b\n10,ok,b\n")
    arguments = ["fit", "f.csv", "--column", "t", "--family", "exponential", "--status", "state"]
    arguments += ["--failure", "F", "--failure", "Failed"]
    assert run(*arguments, "--json")["params"]["rate"] == approx(3 / 20)
    groups = run(*arguments, "--group-by", "lot", "--json")["groups"]
    assert [group["params"]["rate"] for group in groups.values()] == approx([1 / 4, 2 / 16])
    for grouping in ([], ["--group-by", "lot"]):
        assert "'broken'" in run(*arguments, *grouping, "--failure", "broken", status=2)


def test_fit_states_the_column(run, tmp_path):
    (tmp_path / "s.csv").write_text(SUPPLIERS)
    arguments = ["fit", "s.csv", "--family", "normal"]
    assert "8 values of column 'hours'" in run(*arguments, "--report", "r.html")
    assert "hours" in (tmp_path / "r.html").read_text()
    assert run(*arguments, "--json")["column"] == "hours"


def test_fit_raises_for_summaries_that_overlap(run, tmp_path):
    for name, values in (("a", "0\n1\n1\n0"), ("b", "1\n1\n0\n0")):
        (tmp_path / f"{name}.csv").write_text(f"y\n{values}\n")
        run("fit", f"{name}.csv", "--family", "bernoulli", "--output", f"{name}.npz")
    assert run("fit", "*.npz", "--output", "all.npz", "--json")["n"] == 8
    assert "a.npz and all.npz hold the same input" in run("fit", "*.npz", status=2)
    run("fit", "[ab].csv", "--family", "bernoulli", "--output", "both.summary")
    assert "counted twice" in run("fit", "both.summary", "b.npz", status=2)


def test_fit_output_stores_no_labels_and_announces_raw_values(run, tmp_path):
    (tmp_path / "s.csv").write_text("id,y\na,4\nb,6\nc,8\nd,9\nTotal for site B,27\n")
    text = run("fit", "s.csv", "--family", "weibull", "--output", "s.npz")
    assert "s.npz holds the raw values of all 4 observations" in text
    with np.load(tmp_path / "s.npz") as members:
        assert "site B" in text and "site B" not in str(members["header"])
    assert "raw values" not in run("fit", "s.csv", "--family", "gamma", "--output", "g.npz")
