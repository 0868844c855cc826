import json
import shlex

import pytest

from marglik.cli.app import main

TABLES = {
    "studies.csv": "t,n1,n2\n-0.15,100,\n2.39,150,\n2.42,97,\n2.43,99,\n",
    "crosstab.csv": "arm,yes,no\n<b>,12,7\nold,6,7\nTotal,18,14\n",
}


@pytest.fixture(autouse=True)
def _write_tables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in TABLES.items():
        (tmp_path / name).write_text(text)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("correlation --r 0.418684034 --n 32 --alternative less", -2.055674),
        ("proportion --successes 13 --trials 32", -0.445166),
        ("contingency --counts 12,7 --counts 6,7 --sampling hypergeometric", -0.943024),
        ("contingency --counts '98,101,47,33;122,114,46,31' --sampling poisson", -3.591229),
        ("contingency crosstab.csv --columns yes --columns no --rows arm", -0.097408),
        ("meta-analysis --t -0.15,2.39,2.42,2.43 --n 100,150,97,99", 3.280181),
        ("meta-analysis studies.csv --t t --n n1 --n n2", 3.280181),
        ("meta-analysis --t 50 --n 1000+1000", 805.697346),
    ],
)
def test_command_prints_json_with_sensitivity(command, expected, capsys):
    assert main([*shlex.split(command), "--json", "--sensitivity"]) == 0
    output = json.loads(capsys.readouterr().out)
    assert output["log_bayes_factors"]["alternative"]["value"] == pytest.approx(expected, abs=2e-6)
    factors = [
        result["log_bayes_factors"]["alternative"]["value"]
        for result in output["sensitivity"]["results"].values()
    ]
    assert len(set(factors)) == 5
    assert factors[2] == pytest.approx(expected, abs=2e-6)


@pytest.mark.parametrize(
    ("command", "fragments"),
    [
        ("correlation studies.csv --column t --column n1", ["studies.csv", "Verhagen"]),
        (
            "contingency crosstab.csv --columns yes --columns no --rows arm "
            "--sampling hypergeometric",
            ["crosstab.csv", "Gunel", "&lt;b&gt;"],
        ),
    ],
)
def test_command_writes_a_citable_report(command, fragments, tmp_path):
    assert main([*command.split(), "--report", "report.html"]) == 0
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert [fragment for fragment in fragments if fragment not in page] == []


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("correlation studies.csv --column t", "--column twice"),
        ("contingency crosstab.csv", "--rows and --columns"),
        ("meta-analysis --t 1,2 --n 1,000", "'000'"),
        ("meta-analysis studies.csv --t t --n n2", "line 2"),
    ],
)
def test_command_rejects_invalid_arguments(command, message, capsys):
    assert main(command.split()) == 2
    assert message in capsys.readouterr().err
