import tracemalloc

import numpy as np
import pytest
from scipy import stats

import marglik as ml
from marglik.regression_models import design_matrix

RNG = np.random.default_rng(0)
DATA = {
    "g": RNG.integers(40, size=3000),
    "h": RNG.choice(["a", "b"], 3000),
    "x": RNG.normal(size=3000),
    "year": 1e5 + RNG.normal(size=3000),
    "y": RNG.normal(size=3000),
    "count": RNG.poisson(3, 3000),
    "ok": RNG.integers(2, size=3000),
}


def build_sparse_and_dense(monkeypatch, *arguments, **options):
    models = []
    for ratio in (2, np.inf):
        monkeypatch.setattr(design_matrix, "_SPARSE_MIN_RATIO", ratio)
        models.append(ml.regression(*arguments, **options))
    return models


@pytest.mark.parametrize(
    "formula",
    ["y ~ C(g)", "y ~ year + x:C(g)", "y ~ poly(x, 2) * C(g)", "I(g + y/1e6) ~ x + C(g)"],
)
def test_sparse_design_matches_dense_evidence(monkeypatch, formula):
    sparse, dense = (
        ml.evidence(model, rng=0, n_draws=100).log_z
        for model in build_sparse_and_dense(monkeypatch, formula, DATA)
    )
    assert sparse == pytest.approx(dense, abs=1e-4)


@pytest.mark.parametrize(
    ("formula", "family", "prior"),
    [
        ("count ~ C(g) + year", "poisson", None),
        ("count ~ C(g)", "negative_binomial", None),
        ("ok ~ C(g)", "bernoulli", stats.norm()),
        ("cbind(count, 2) ~ C(g) + x", "probit", None),
        ("y ~ C(g) * year", "normal", {"*": stats.norm(0, 1e-5), "sigma": stats.expon()}),
    ],
)
def test_sparse_design_matches_dense_likelihood(monkeypatch, formula, family, prior):
    models = build_sparse_and_dense(monkeypatch, formula, DATA, family, prior=prior)
    sparse, dense = (model.target for model in models)
    points = np.random.default_rng(1).normal(size=(3, dense.ndim)) / 5
    same_points = sparse.from_parameters(dense.to_parameters(points))
    assert sparse.log_likelihood(same_points) == pytest.approx(dense.log_likelihood(points), 1e-8)
    if dense.has_gradient:
        norms = np.linalg.norm(sparse.gradient(same_points), axis=1)
        assert norms == pytest.approx(np.linalg.norm(dense.gradient(points), axis=1))
    dispersions = [[check.figure for check in t.provenance.model_checks] for t in (sparse, dense)]
    assert dispersions[0] == pytest.approx(dispersions[1], rel=1e-4)


def test_sparse_design_names_collinear_and_empty_columns():
    data = DATA | {"half": DATA["g"] // 20}
    with pytest.raises(ml.InputError, match=r"'C\(half\)\[1\]' is collinear with 'C\(g\)\[20\]'"):
        ml.regression("count ~ C(g) + C(half)", data, "poisson")
    with pytest.raises(ml.InputError, match="same value in every row"):
        ml.regression("count ~ C(g) * C(half)", data, "poisson")


def test_factor_with_many_levels_needs_no_dense_matrix():
    rng = np.random.default_rng(0)
    groups, y = rng.integers(300, size=50_000), rng.normal(size=50_000)
    tracemalloc.start()
    model = ml.regression("y ~ C(g)", {"g": groups, "y": y})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.25 * 8 * 300 * 50_000
    residuals = y - (np.bincount(groups, y) / np.bincount(groups))[groups]
    assert model.target.design.unexplained == pytest.approx(residuals.var() / y.var(), rel=1e-12)


@pytest.mark.parametrize(
    "name", ["ID", "id", "Subject", "subj_no", "ParticipantID", "userid", "school.id", "patient nr"]
)
def test_identifier_predictor_is_rejected(name):
    data = DATA | {name: DATA["g"] + 101}
    with pytest.raises(ml.InputError, match=rf"C\({name}\).*I\({name}\)"):
        ml.regression(f"y ~ x + `{name}`", data)
    assert len(ml.regression(f"y ~ C({name})", data).column_names) == 39
    assert len(ml.regression(f"y ~ I({name})", data).column_names) == 1


@pytest.mark.parametrize(
    "data",
    [
        *({name: DATA["g"]} for name in ("acid", "COVID", "subject_age", "n_patients", "school")),
        {"ID": DATA["x"]},
        {"ID": np.arange(3000)},
        {"patient": DATA["ok"]},
    ],
)
def test_identifier_check_accepts_covariates(data):
    assert ml.regression("y ~ .", data | {"y": DATA["y"]}).terms[0].kind == "number"


def test_identifier_check_on_puzzles(reference_dir):
    with pytest.raises(ml.InputError, match=r"C\(ID\).*I\(ID\)"):
        ml.regression("RT ~ shape * color + ID", reference_dir / "designs" / "puzzles.csv")


def test_balanced_integer_codes_get_a_note():
    model = ml.regression("y ~ k", {"y": DATA["y"], "k": np.arange(3000) % 30 + 1})
    assert any("write C(k)" in note for note in model.target.provenance.notes)


def test_term_limit_names_predictors_when_there_are_no_interactions():
    data = {f"x{index}": [1.0, 2, 4] for index in range(1001)} | {"y": [1.0, 3, 2]}
    with pytest.raises(ml.InputError, match=r"over 1,000 terms\. Use fewer predictors"):
        ml.regression("y ~ .", data)


def test_regression_loads_only_the_columns_it_uses(tmp_path):
    path = tmp_path / "table.csv"
    path.write_text("id,y,x,unused\n1,1,2,7\n2,3,1,5\n3,2,5,9\n4,6,7,2\n5,4,4,4\n")
    for formula in ("y ~ x", "y ~ . - id - unused"):
        assert ml.regression(formula, path).specification.table.names == ("y", "x")


def test_factor_keeps_codes_that_are_equal_as_numbers(tmp_path):
    y = np.tile([0, 2.0, 0], 20) + np.random.default_rng(0).normal(size=60)
    codes, path = ["1.1", "1.10", "2.1"] * 20, tmp_path / "table.csv"
    path.write_text("g,y\n" + "".join(f"{g},{value}\n" for g, value in zip(codes, y, strict=True)))
    for source in (path, {"g": codes, "y": y}):
        result = ml.evidence(ml.regression("y ~ C(g)", source))
        expected = ml.evidence(ml.regression("y ~ g", {"g": [*"abc"] * 20, "y": y}))
        assert result.log_z == pytest.approx(expected.log_z)
        test = ml.ttest("y", by="g", levels=["1.10", "1.1"], data=source)
        assert test.sample.difference == pytest.approx(y[1::3].mean() - y[::3].mean())


def test_factor_merges_levels_that_differ_in_case():
    data = {"y": [5, 6, 4, 5, 8, 7, 9, 8], "g": list("MmMmFfFf")}
    comparison = ml.compare([ml.regression(formula, data) for formula in ("y ~ g", "y ~ 1")])
    log_factor = comparison.log_bayes_factor("y ~ g", "y ~ 1").value
    assert np.exp(log_factor) == pytest.approx(15.5, abs=0.05)
