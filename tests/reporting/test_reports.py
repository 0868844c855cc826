import re
from html.parser import HTMLParser

import pytest
from scipy import stats

import marglik as ml
from marglik.cli.app import main
from marglik.results.records import Provenance, describe_data_source

MARKUP = '<script>alert(1)</script> "$x_1$" & $\\'


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.addresses, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.addresses += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_comparison_page_is_complete_and_escapes_names(tmp_path):
    data = {"y": [1, 3, 2, 5, 4, 7], MARKUP: [1, 2, 3, 4, 5, 6], "f": ["<i>a", "b"] * 3}
    result = ml.compare([ml.regression(f"y ~ {x}", data) for x in (f"`{MARKUP}`", "f")], rng=7)
    result.report(tmp_path / "r.html", ml.sensitivity(result))
    page = Page(tmp_path / "r.html")
    assert not page.tags & {"script", "i", "link"}
    assert [address[:22] for address in page.addresses] == ["data:image/png;base64,"] * 2
    for part in (MARKUP, "<i>a", "times as probable", "Zellner-Siow", "Seed 7", ml.__version__):
        assert part in page.text


def test_evidence_page_shows_checks_and_reliability(tmp_path):
    model = ml.Model(lambda mu: -(mu**2), {"mu": stats.norm(0, 3)}, vectorized=True)
    z = ml.evidence(model, method="importance", rng=3)
    z.report(tmp_path / "z.html")
    text = Page(tmp_path / "z.html").text
    assert all(part in text for part in ["norm(0, 3)", "Seed 3", *(c.name for c in z.checks)])
    ml.Evidence(-3.0, float("inf"), reliable=False).report(tmp_path / "z.html")
    assert re.search("not reliable. Do not use it", Page(tmp_path / "z.html").text)


@pytest.mark.parametrize("flags", [[], ["--sensitivity"]])
def test_ttest_command_writes_plot(tmp_path, flags):
    assert main(["ttest", "--t", "2.5", "--n", "30", "--plot", f"{tmp_path}/t.svg", *flags]) == 0
    expected = "width of the priors" if flags else "effect size"
    assert expected in (tmp_path / "t.svg").read_text(encoding="utf-8")


def test_compare_command_page_cites_data_command_and_methods(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = describe_data_source([tmp_path / "<i>a.csv", "-"])
    provenance = Provenance(data_source=source, references=("Model reference.",))
    draws = ml.Draws({"slope": [-1.0, -3.0]})
    ml.Evidence(0.0, 0.1, method="bridge", draws=draws, provenance=provenance).save("a b.npz")
    ml.Evidence(-1.0, 0.1).save("c.npz")
    assert main(["compare", "a b.npz", "c.npz", "--report", "r.html"]) == 0
    text = Page(tmp_path / "r.html").text
    command = "marglik compare 'a b.npz' c.npz --report r.html"
    expected = ["<i>a.csv, standard input", command, "Model reference.", "Meng and Wong", "slope"]
    assert [part for part in expected if part not in text] == []
    assert str(tmp_path) not in text
    ml.load("a b.npz").report("r.html")
    assert command not in Page(tmp_path / "r.html").text
