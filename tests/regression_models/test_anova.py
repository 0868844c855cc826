import itertools
import json
import math

import numpy as np
import pytest

import marglik as ml
from marglik.cli.app import main

TARGET_ERROR = 3e-4  # of the reference values


def simulate_data(subject_count=8):
    rng = np.random.default_rng(0)
    cells = itertools.product(range(subject_count), ["round", "square"], ["blue", "green", "red"])
    subject, shape, color = map(np.array, zip(*cells, strict=True))
    signal = 2 * rng.normal(size=subject_count)[subject] + (shape == "round") + (color == "red")
    return {
        "ID": subject,
        "shape": shape,
        "color": color,
        "age": rng.normal(40, 9, subject_count)[subject],
        "RT": signal + rng.normal(size=len(signal)),
    }


DATA = simulate_data()


@pytest.mark.parametrize(
    ("name", "formula", "expected"),
    [
        ("toothgrowth", "len ~ supp", 0.1813),
        ("toothgrowth", "len ~ C(dose)", 29.2373),
        ("toothgrowth", "len ~ supp + C(dose)", 33.2922),
        ("toothgrowth", "len ~ supp * C(dose)", 34.2951),
        ("mtcars", "mpg ~ C(cyl)", 14.6371),
        ("mtcars", "mpg ~ C(am)", 4.4612),
        ("mtcars", "mpg ~ C(cyl) + C(am)", 15.3134),
        ("mtcars", "mpg ~ C(cyl) * C(am)", 14.9716),
        ("mtcars", "mpg ~ wt", 17.6366),
        ("mtcars", "mpg ~ wt + C(cyl)", 20.6589),
        ("mtcars", "mpg ~ wt + qsec + C(cyl)", 20.6297),
        ("puzzles", "RT ~ (1|ID)", 11.6219),
        ("puzzles", "RT ~ shape + (1|ID)", 12.6744),
        ("puzzles", "RT ~ color + (1|ID)", 12.6744),
        ("puzzles", "RT ~ shape + color + (1|ID)", 14.0975),
        ("puzzles", "RT ~ shape * color + (1|ID)", 13.1118),
        ("puzzles", "RT ~ (shape + color|ID)", 7.8693),
        ("puzzles", "RT ~ shape + color + (1|ID) + ID:shape + ID:color", 9.1764),
        ("npk", "yield ~ C(N) * C(P) * C(K)", -1.5217),
        ("co2", "uptake ~ (1|Plant)", 11.3974),
        ("co2", "uptake ~ C(conc) + (1|Plant)", 59.5636),
        ("co2", "uptake ~ Treatment * C(conc) + (1|Plant)", 59.0193),
        ("quine", "Days ~ Eth * Sex * Age * Lrn", -0.3835),
    ],
)
def test_regression_matches_reference_bayes_factors(reference_dir, name, formula, expected):
    path, null = reference_dir / "designs" / f"{name}.csv", f"{formula.split()[0]} ~ 1"
    models = {text: ml.regression(text, path) for text in (formula, null)}
    factor = ml.compare(models, rng=0, n_draws=100).log_bayes_factor(formula, null)
    assert abs(factor.value - expected) < 3 * factor.se + TARGET_ERROR
    assert factor.se < 1.1e-3


@pytest.mark.parametrize("matched", [False, True])
@pytest.mark.parametrize(
    ("name", "formula", "expected"),
    [
        ("toothgrowth", "len ~ supp * dose", {"supp": (4.965, 4.055), "supp:dose": (2.372, 1.003)}),
        ("mtcars", "mpg ~ C(cyl) * am", {"cyl": (11.232, 11.252), "am": (0.808, 0.676)}),
        (
            "puzzles",
            "RT ~ shape * color + (1|ID)",
            {"shape": (1.197, 1.340), "color:shape": (-0.048, -0.986)},
        ),
        ("npk", "yield ~ N * P * K", {"N": (0.693, 1.193), "N:P": (-0.925, -0.533)}),
        ("co2", "uptake ~ Treatment * conc + (1|Plant)", {"Treatment": (0.141, 0.136)}),
    ],
)
def test_run_anova_matches_reference_inclusion(reference_dir, name, formula, expected, matched):
    result = ml.run_anova(formula, reference_dir / "designs" / f"{name}.csv", matched, rng=0)
    tolerance = 5e-4 + TARGET_ERROR + 3 * max(z.se for z in result.results.values())
    for term, values in expected.items():
        actual = result.inclusion[term].log_bayes_factor
        assert actual == pytest.approx(values[matched], abs=tolerance)


def test_run_anova_keeps_random_and_nuisance_terms():
    formula = "RT ~ shape * color + age + (1|ID)"
    result = ml.run_anova(formula, simulate_data(13), rng=0, nuisance=["age", "color"])
    assert isinstance(result, ml.Comparison)
    assert list(result.results) == [
        f"RT ~ {terms} + (1|ID)"
        for terms in ("color + age", "shape + color + age", "shape + color + age + shape:color")
    ]
    assert list(result.inclusion) == ["shape", "shape:color"]
    for name, z in result.results.items():
        alone = ml.evidence(ml.regression(name, simulate_data(13)), rng=1, n_draws=100)
        assert z.log_z == pytest.approx(alone.log_z, abs=4 * math.hypot(z.se, alone.se))


def test_run_anova_is_reproduced_by_its_seed():
    first = ml.run_anova("RT ~ shape + (1|ID)", DATA)
    second = ml.run_anova("RT ~ shape + (1|ID)", DATA, rng=first.seed)
    assert first.probabilities == second.probabilities and first.effects == second.effects


def test_effects_match_quadrature():
    """With two balanced groups, the effect is the observed one times E[shrinkage | data]."""
    result = ml.run_anova("RT ~ shape", DATA, rng=0)
    y, sign = DATA["RT"] - DATA["RT"].mean(), np.where(DATA["shape"] == "round", 1, -1)
    observed, n, g = (sign * y).mean(), len(y), np.exp(np.arange(-8, 25, 0.05))
    shrinkage = g * n / 2 / (1 + g * n / 2)
    residual = 1 - shrinkage * n * observed**2 / (y @ y)
    weights = np.exp(-0.125 / g) * np.sqrt((1 - shrinkage) / g) * residual ** ((1 - n) / 2)
    probability = result.inclusion["shape"].probability
    effect = result.effects["shape"]["round"]
    expected = probability * observed * np.average(shrinkage, weights=weights)
    assert effect.mean == pytest.approx(expected, abs=0.04 * effect.sd)
    assert result.effects["shape"]["square"].mean == pytest.approx(-effect.mean)
    assert effect.interval[0] <= 0 < effect.mean < effect.interval[1]


def test_effects_label_cells_and_slopes():
    data = simulate_data(40)
    is_cell = (data["shape"] == "square") & (data["color"] == "green")
    data["RT"] += 12 * is_cell + 0.5 * data["age"]
    effects = ml.run_anova("RT ~ shape * color + age + (1|ID)", data, rng=0).effects
    for effect, expected in [
        (effects["shape:color"]["square:green"], 4),
        (effects["shape:color"]["round:red"], 2),
        (effects["age"]["age"], 0.5),
    ]:
        assert abs(effect.mean - expected) < 4 * effect.sd < 0.5


def test_post_hoc_tests_of_one_way_design_are_t_tests():
    tests = ml.run_anova("RT ~ color", DATA, rng=0, post_hoc="color").post_hoc["color"]
    assert [test.levels for test in tests] == [("blue", "green"), ("blue", "red"), ("green", "red")]
    for test in tests:
        first, second = (DATA["RT"][DATA["color"] == level] for level in test.levels)
        expected = ml.ttest(first, second).log_bayes_factor("alternative", "null").value
        assert test.log_bayes_factor == pytest.approx(expected, abs=1e-7)
        assert test.prior_odds == pytest.approx(0.587, abs=1e-3)
        assert test.difference.mean == pytest.approx(0.75 * np.mean(first - second), abs=0.15)


def test_post_hoc_tests_keep_random_and_other_terms():
    result = ml.run_anova("RT ~ shape * color + (1|ID)", DATA, rng=0, post_hoc=["color"])
    rows = {name: values[DATA["color"] != "green"] for name, values in DATA.items()}
    expected = ml.run_anova("RT ~ shape + color + (1|ID)", rows, rng=1, nuisance="shape")
    actual = result.post_hoc["color"][1].log_bayes_factor
    assert actual == pytest.approx(expected.inclusion["color"].log_bayes_factor, abs=0.004)


def test_wide_table_matches_long_table():
    names = [f"RT_{s}_{c}" for s, c in zip(DATA["shape"][:6], DATA["color"][:6], strict=True)]
    values = DATA["RT"].copy()
    values[7] = np.nan
    wide = dict(zip(names, values.reshape(-1, 6).T, strict=True))
    options = {"wide": names, "within": ["shape", "color"], "rng": 0}
    actual = ml.run_anova("RT ~ shape * color + (1|row)", wide, **options)
    expected = ml.run_anova("RT ~ shape * color + (1|ID)", DATA | {"RT": values}, rng=0)
    assert actual.log_weights == pytest.approx(expected.log_weights, abs=1e-6)
    assert list(actual.effects["color"]) == ["blue", "green", "red"]


def test_numeric_columns_with_few_values_are_factors():
    data = DATA | {"dose": np.select([DATA["color"] == "blue", DATA["color"] == "red"], [1, 9], 2)}

    def compute_log_bayes_factor(term):
        return ml.run_anova(f"RT ~ {term}", data).inclusion[term].log_bayes_factor

    assert compute_log_bayes_factor("dose") == pytest.approx(compute_log_bayes_factor("color"))
    slope = ml.compare(ml.regression("RT ~ dose", data).subsets()).inclusion["dose"]
    assert compute_log_bayes_factor("I(dose)") == pytest.approx(slope.log_bayes_factor)


def test_sensitivity_keeps_matched_and_nuisance_options():
    options = {"matched": True, "nuisance": "color", "rng": 0}
    result = ml.run_anova("RT ~ shape * color + (1|ID)", DATA, **options)
    actual = ml.sensitivity(result, widths=[2], rng=0)["× 2"].inclusion
    expected = ml.run_anova("RT ~ shape * color + (1|ID)", DATA, scale=1, **options).inclusion
    assert list(actual) == list(expected)
    for term, inclusion in expected.items():
        assert actual[term].log_bayes_factor == pytest.approx(inclusion.log_bayes_factor, abs=0.004)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("RT ~ shape * color * C(ID)", {}, r"shape:color:C\(ID\) fit all 48 rows"),
        ("RT ~ shape + (shape * color|ID)", {}, "remove the highest interaction or random slope"),
        ("RT ~ shape + shape:color", {}, "lower interactions of shape:color"),
        ("RT ~ age + (1|ID)", {}, r"collinear with age.*write I\(age\)"),
        ("RT ~ (1|ID)", {}, "no term to test"),
        ("RT ~ shape", {"nuisance": "shape"}, "no term to test"),
        ("RT ~ shape", {"nuisance": "age"}, "nuisance names 'age'.*: shape"),
        ("RT ~ shape * color", {"post_hoc": "shape:color"}, "takes factors"),
        ("RT ~ I(age)", {"post_hoc": "I(age)"}, "is a number"),
        ("RT ~ shape", {"scale": 0}, "scale is 0"),
        ("y ~ t", {"wide": ["RT", "age"]}, "needs `wide`.* and `within`"),
        ("y ~ t", {"wide": ["RT", "age"], "within": ["t", "u"]}, "<t>_<u>"),
        ("ID ~ t", {"wide": ["RT", "age"], "within": "t"}, "'ID' is already in use"),
    ],
)
def test_run_anova_rejects_invalid_designs(formula, options, message):
    with pytest.raises(ml.InputError, match=message):
        ml.run_anova(formula, DATA, **options)


def test_run_anova_rejects_too_many_models():
    cells = np.array([*itertools.product("uv", repeat=6)])
    data = dict(zip("abcde", cells.T, strict=False)) | {"y": np.sin(np.arange(64) ** 2)}
    with pytest.raises(ml.InputError, match=r"more than 4,096 models.*Remove .*a:b:c:d:e"):
        ml.run_anova("y ~ a * b * c * d * e", data)


def test_anova_command_writes_json_plot_and_report(tmp_path, capsys):
    path, report, plot = (tmp_path / name for name in ("trials.csv", "report.html", "plot.svg"))
    rows = [",".join(map(str, row)) for row in zip(*DATA.values(), strict=True)]
    path.write_text("\n".join([",".join(DATA), *rows]))
    command = ["anova", "RT ~ shape + color + (1|ID)", f"--data={path}", "--seed=0", "--json"]
    options = ["--matched", "--post-hoc=shape", f"--report={report}", f"--plot={plot}"]
    assert main([*command, *options]) == 0
    fields = json.loads(capsys.readouterr().out)
    expected = ml.run_anova(command[1], DATA, matched=True, rng=0)
    actual = fields["inclusion"]["shape"]["log_bayes_factor"]
    assert actual == pytest.approx(expected.inclusion["shape"].log_bayes_factor)
    assert fields["matched"] and fields["post_hoc"]["shape"][0]["levels"] == ["round", "square"]
    assert fields["effects"]["color"]["red"]["interval"][1] > 0
    page = report.read_text(encoding="utf-8")
    assert all(text in page for text in ("trials.csv", "Rouder", "Model-averaged effects"))
    assert plot.stat().st_size
