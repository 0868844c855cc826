import json
import math

import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import marglik as ml
from marglik.cli.app import main
from marglik.regression_models.glm import GlmLikelihood
from marglik.regression_models.zellner_siow import compute_log_bayes_factors


def simulate_data(n=60, seed=0):
    rng = np.random.default_rng(seed)
    x, z, group = rng.normal(size=n), rng.normal(size=n), rng.choice(["a", "b", "c"], n)
    signal = 0.8 * x + 0.6 * (group == "b")
    return {
        "x": x,
        "z": z,
        "group": group,
        "y": signal + rng.normal(size=n),
        "ok": np.where(rng.random(n) < special.expit(signal), "yes", "no"),
        "time": (time := rng.uniform(1, 3, n)),
        "count": rng.poisson(time * np.exp(signal / 2)),
    }


DATA = simulate_data()


def compute_log_z(formula, data=DATA, **arguments):
    options = {} if arguments else {"n_draws": 100}  # no normal model's log Z depends on its draws
    return ml.evidence(ml.regression(formula, data, **arguments), rng=0, **options).log_z


def test_subsets_match_published_attitude_values(reference_dir):
    full = ml.regression("rating ~ .", reference_dir / "data" / "attitude.csv")
    result = ml.compare(full.subsets())
    for right, factor in [
        ("complaints", 417938.63),
        ("complaints + learning", 207271.90),
        ("complaints + learning + advance", 88041.54),
        ("complaints + raises", 77498.99),
        ("critical", 0.449319),
    ]:
        actual = result.log_bayes_factor(f"rating ~ {right}", "rating ~ 1")
        assert math.exp(actual.value) == pytest.approx(factor, rel=1e-7, abs=5e-7)
        assert actual.se < 1e-8


@pytest.mark.parametrize(
    ("sd", "extra_term", "expected"),
    [(10, "", -257.2323), (10, "age", -259.8584), (1, "", -247.3039), (1, "age", -247.5632)],
)
def test_logistic_regression_matches_published_pima_values(reference_dir, sd, extra_term, expected):
    right = " + ".join(f"scale({name})" for name in f"npreg glu bmi ped {extra_term}".split())
    data = reference_dir / "data" / "pima.csv"
    model = ml.regression(f"diabetes ~ {right}", data, "bernoulli", prior=stats.norm(0, sd))
    z = ml.evidence(model, rng=0)
    assert z.se <= 0.01 and abs(z.log_z - expected) <= 4 * math.hypot(z.se, 0.0006)


@pytest.mark.parametrize(
    ("n", "p", "unexplained", "scale"),
    [(3, 1, 0.5, 0.35), (10**8, 3, 1 - 2e-7, 0.35), (900, 800, 0.1, 1), (20, 2, 1e-14, 1e-4)],
)
def test_quadrature_bounds_its_error(n, p, unexplained, scale):
    rate = n * scale**2 / 2
    (value,), (error,) = compute_log_bayes_factors(np.array([unexplained]), n - 1, p, rate)

    def integrand(u):
        g = mpmath.exp(u)
        fit = (n - 1 - p) * mpmath.log1p(g) - (n - 1) * mpmath.log1p(g * unexplained)
        return mpmath.sqrt(rate / g / mpmath.pi) * mpmath.exp(fit / 2 - rate / g - value)

    with mpmath.workdps(25):
        knots = math.log(rate) + np.concatenate([np.arange(-9, 9, 0.5), np.arange(9, 100, 5)])
        ratio = mpmath.quad(integrand, knots.tolist(), method="gauss-legendre")
    assert abs(mpmath.log(ratio)) <= error < 1e-5


@pytest.mark.parametrize("formula", ["y ~ 1", "y ~ x + z", "y ~ x + group"])
def test_normal_model_sampling_matches_quadrature(formula):
    model = ml.regression(formula, DATA)
    quadrature, sampled = ml.evidence(model, rng=0), ml.evidence(model, method="importance", rng=0)
    assert abs(quadrature.log_z - sampled.log_z) < 4 * math.hypot(sampled.se, quadrature.se) + 1e-6
    for name in set(model.names) - {"g", "g(group)"}:
        a, b = quadrature.draws.summary()[name], sampled.draws.summary()[name]
        assert a["mean"] == pytest.approx(b["mean"], abs=0.15 * b["sd"])
        assert a["sd"] == pytest.approx(b["sd"], rel=0.1)
    points = model.target.from_parameters(quadrature.draws.values)
    indices = slice(-2, None) if "group" in formula else slice(None)  # the rest are redrawn
    actual = model.target.to_parameters(points)[:, indices]
    np.testing.assert_allclose(actual, quadrature.draws.values[:, indices], atol=1e-9)


def test_coefficients_use_data_units():
    data = simulate_data(20_000)
    data["x"] = 100 * data["x"] + 500
    normal = ml.evidence(ml.regression("y ~ x + group", data), rng=0).draws.summary()
    counts = ml.regression("count ~ x + group + offset(log(time))", data, "poisson")
    poisson = ml.evidence(counts, rng=0, target_se=0.05).draws.summary()
    for name, truth in {"Intercept": -4, "x": 0.008, "group[b]": 0.6, "group[c]": 0}.items():
        assert abs(normal[name]["mean"] - truth) < 4 * normal[name]["sd"]
        assert abs(poisson[name]["mean"] - truth / 2) < 4 * poisson[name]["sd"]


def test_normal_model_with_custom_priors_matches_quadrature():
    priors = {"Intercept": stats.norm(0, 2), "*": stats.norm(0, 0.5), "sigma": stats.expon()}
    z = ml.evidence(ml.regression("y ~ x", DATA, prior=priors), rng=0)
    shared = 4 + 0.25 * np.outer(DATA["x"], DATA["x"])
    sigmas = np.arange(0.4, 2.5, 0.03)
    logs = [
        stats.multivariate_normal.logpdf(DATA["y"], cov=shared + s**2 * np.eye(60)) for s in sigmas
    ]
    assert abs(z.log_z - special.logsumexp(logs - sigmas, b=0.03)) < 4 * z.se + 1e-4


@pytest.mark.parametrize(
    ("family", "link", "sds"),
    [
        ("bernoulli", "logit", (2.5, 1)),
        ("bernoulli", "probit", (1.5, 0.6)),
        ("poisson", None, (5, 0.5)),
    ],
)
def test_default_priors_are_as_documented(family, link, sds):
    grid = np.arange(-3, 3, 0.04)
    a, b = (axis.ravel() for axis in np.meshgrid(grid, grid))
    linear = a + np.outer(stats.zscore(DATA["x"]), b)
    if family == "poisson":
        formula, logs = "count ~ x", stats.poisson.logpmf(DATA["count"][:, None], np.exp(linear))
    else:
        cdf = special.log_expit if link == "logit" else special.log_ndtr
        formula, logs = "ok ~ x", cdf(np.where(DATA["ok"] == "yes", 1, -1)[:, None] * linear)
    joint = logs.sum(axis=0) + stats.norm.logpdf(a, 0, sds[0]) + stats.norm.logpdf(b, 0, sds[1])
    z = ml.evidence(ml.regression(formula, DATA, family, link), rng=0)
    assert abs(z.log_z - special.logsumexp(joint, b=0.04**2)) < 4 * z.se + 1e-5


@pytest.mark.parametrize("link", ["logit", "probit", "log"])
def test_gradients_match_differences(link):
    rng = np.random.default_rng(1)
    columns, response = rng.normal(size=(2500, 3)), rng.integers(0, 2, 2500).astype(float)
    likelihood = GlmLikelihood.from_data(link, columns, response, rng.normal(size=2500))
    points = rng.normal(size=(70, 4))
    steps = 1e-5 * np.eye(4)
    slopes = np.transpose([likelihood(points + h) - likelihood(points - h) for h in steps]) / 2e-5
    np.testing.assert_allclose(likelihood.gradient(points), slopes, rtol=1e-5, atol=1e-3)


def transform_data(seed, scale, shift):
    """Permute the rows, and change the reference level, the units and the origins."""
    order = np.random.default_rng(seed).permutation(60)
    data = {name: column[order] for name, column in DATA.items()}
    data["group"] = np.where(data["group"] == "a", "last", data["group"])
    return data | {
        "x": (data["x"] + shift) * scale,
        "z": data["z"] - shift,
        "time": data["time"] * 60,
    }


@given(st.integers(0, 99), st.sampled_from([1e-30, -0.01, 1e9]), st.sampled_from([0, 3, 1e8]))
def test_normal_model_is_invariant_to_order_levels_units_and_origins(seed, scale, shift):
    formula = "y ~ x * z + x * group"
    assert compute_log_z(formula, transform_data(seed, scale, shift)) == pytest.approx(
        compute_log_z(formula), abs=1e-6
    )


@pytest.mark.parametrize(
    ("formula", "family"),
    [("ok ~ x * group", "bernoulli"), ("count ~ x * z + group + offset(log(time))", "poisson")],
)
def test_glm_is_invariant_to_order_levels_units_and_origins(formula, family):
    first, second = (
        ml.evidence(ml.regression(formula, data, family), rng=seed)
        for seed, data in enumerate([DATA, transform_data(0, 1e-7, 1e6)])
    )
    assert abs(first.log_z - second.log_z) < 4 * math.hypot(first.se, second.se) < 0.06


def test_compare_restricts_models_to_common_rows():
    incomplete = DATA | {"x": [None, None, *DATA["x"][2:]], "z": [*DATA["z"][:-1], math.nan]}
    models = [ml.regression(formula, incomplete) for formula in ("y ~ x", "y ~ z")]
    result = ml.compare(models)
    common = {name: column[2:-1] for name, column in DATA.items()}
    assert result.results["y ~ z"].log_z == pytest.approx(compute_log_z("y ~ z", common))
    assert "3 rows with a missing value; 57 used" in repr(result)
    with pytest.raises(ml.InputError, match="58 and 59 observations"):
        ml.compare({model.formula: ml.evidence(model) for model in models})


def test_compare_rejects_different_responses_and_unshared_improper_priors():
    logged, plain = ml.regression("log(time) ~ x", DATA), ml.regression("time ~ x", DATA)
    with pytest.raises(ml.InputError, match="one response"):
        ml.compare([logged, plain])
    with pytest.raises(ml.InputError, match="different data"):
        ml.compare({"log": ml.evidence(logged), "plain": ml.evidence(plain)})
    proper = plain.with_prior({"*": stats.norm(), "sigma": stats.expon()})
    with pytest.raises(ml.InputError, match="improper prior"):
        ml.compare({"default": plain, "proper": proper})
    with pytest.raises(ml.InputError, match="density"):
        ml.compare({f: ml.regression("count ~ x", DATA, f) for f in ("normal", "poisson")})


@pytest.mark.parametrize("other", ["time", "group"])
def test_subsets_match_individual_models(other):
    subsets = ml.regression(f"y ~ x * {other} + z", DATA).subsets(by_size=True)
    result = ml.compare(subsets, rng=0)
    assert len(result.results) == 10  # the interaction never comes without its main effects
    for name, z in result.results.items():
        assert z.log_z == pytest.approx(
            compute_log_z(name), abs=1e-9 + 6 * z.se * (other == "group")
        )
    with_z = [name for name in result.results if "z" in name]
    assert result.inclusion["z"].probability == pytest.approx(
        sum(result.probabilities[name] for name in with_z)
    )
    assert result.model_probabilities["y ~ 1"] == pytest.approx(1 / 5)
    assert result.get_draws("y ~ x").summary()["x"]["mean"] == pytest.approx(0.8, abs=0.3)


def test_saturated_poisson_model_matches_prior_sampling():
    table = {"k": [12, 7, 6, 7], "r": list("aabb"), "c": list("xyxy")}
    result = ml.evidence(ml.regression("k ~ r*c", table, "poisson"), rng=0)
    # The columns are orthogonal contrasts of unit variance. The intercept is on a grid.
    contrasts = np.array([[1, 1, -1, -1], [1, -1, 1, -1], [1, -1, -1, 1]])
    linear = np.random.default_rng(0).normal(0, 0.5, (40_000, 3)) @ contrasts
    intercepts, counts = np.arange(0.5, 3.2, 0.1)[:, None], np.array(table["k"])
    logs = linear @ counts + intercepts * counts.sum() - np.exp(intercepts) * np.exp(linear).sum(1)
    logs += stats.norm.logpdf(intercepts, 0, 5) - special.gammaln(counts + 1).sum()
    assert result.log_z == pytest.approx(special.logsumexp(logs, b=0.1 / 40_000), abs=0.06)


def test_subsets_of_logistic_model_match_individual_model():
    model = ml.regression(
        "ok ~ x + z", DATA, "logistic", prior={"x": stats.norm(), "*": stats.norm(0, 2)}
    )
    result = ml.compare(model.subsets(), rng=0)
    alone = compute_log_z("ok ~ z", family="bernoulli", prior=stats.norm(0, 2))
    assert result.results["ok ~ z"].log_z == pytest.approx(alone, abs=0.05)
    assert result.inclusion["x"].probability > result.inclusion["z"].probability


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"formula": "y ~ x", "family": "poisson"}, "where this family needs"),
        ({"formula": "group ~ x", "family": "bernoulli"}, "two outcomes"),
        ({"formula": "ok ~ x"}, "use the family 'bernoulli'"),
        ({"formula": "y ~ x", "link": "log"}, "takes identity"),
        ({"formula": "y ~ x", "prior": stats.norm()}, "'sigma'"),
        ({"formula": "y ~ x", "prior": {"w": stats.norm()}}, "names 'w'"),
        ({"formula": "y ~ x", "prior": "wide"}, "SciPy distribution"),
        ({"formula": "I(x + z) ~ x + z"}, "exactly"),
    ],
)
def test_regression_rejects_invalid_arguments(arguments, message):
    with pytest.raises(ml.InputError, match=message):
        ml.regression(table=DATA, **arguments)


def test_compare_command_accepts_formulas(tmp_path, capsys):
    path = tmp_path / "data.csv"
    rows = [",".join(map(str, row)) for row in zip(*DATA.values(), strict=True)]
    path.write_text("\n".join([",".join(DATA), *rows]))

    def run(*arguments):
        assert main(["compare", "--data", str(path), "--json", *arguments]) == 0
        return json.loads(capsys.readouterr().out)

    actual = run("y ~ x + group")["results"]
    assert actual["y ~ 1"]["log_z"] == pytest.approx(compute_log_z("y ~ 1"))
    assert "factor with 3 levels (a, b, c)" in actual["y ~ x + group"]["priors"]["group"]
    assert run("y ~ x + z", "--all-subsets", "--sensitivity")["inclusion"]["x"]["probability"] > 0.9
    custom = run("ok~x", "ok~z", "--family=bernoulli", "--prior=normal(0,2)", "--prior=z=t(3)")
    assert custom["results"]["ok~z"]["priors"] == {"Intercept": "norm(0, 2)", "z": "number; t(3)"}
    assert main(["compare", "--data", str(path), "y ~ x", "--report", str(path)]) == 2


def test_grouped_trials_match_individual_trials():
    dose, died, n = np.array([1.0, 2, 4, 8]), np.array([0, 3, 7, 9]), np.array([8, 9, 10, 9])
    outcomes = np.concatenate([np.arange(size) < k for k, size in zip(died, n, strict=True)])
    long = {"dose": dose.repeat(n), "dead": outcomes}
    wide = {"dose": dose, "died": died, "n": n}
    models = {
        "long": ml.regression("dead ~ log(dose)", long, "probit"),
        "wide": ml.regression("cbind(died, n - died) ~ log(dose)", wide, "probit"),
    }
    assert abs(ml.compare(models, rng=0).log_bayes_factor("long", "wide").value) < 1e-3
    for left, message in [
        ("cbind(died, died - n)", "this family needs"),
        ("cbind(died, 1e9*n)", "trials"),
    ]:
        with pytest.raises(ml.InputError, match=message):
            ml.regression(f"{left} ~ dose", wide, "bernoulli")


def test_poisson_likelihood_is_accurate_for_large_counts():
    counts = [0, 1, 10**14 + 4 * 10**6, 10**14 - 10**7]
    offset = np.log([1e-14, 1e-14, 1, 1])
    level = math.log(1e14)
    actual = GlmLikelihood.from_data("log", np.empty((4, 0)), np.array(counts, float), offset)
    with mpmath.workdps(40):
        logs = [mpmath.mpf(level) + each for each in offset]
        terms = (
            k * x - mpmath.exp(x) - mpmath.loggamma(k + 1)
            for k, x in zip(counts, logs, strict=True)
        )
        assert actual(np.array([[level]]))[0] == pytest.approx(float(sum(terms)), abs=1e-6)


def test_exact_fit_is_detected_under_large_offset():
    x = 1e6 + DATA["x"]
    with pytest.raises(ml.InputError, match="give the response exactly"):
        ml.regression("y ~ x", {"x": x, "y": 3.1 * x + 7})


@pytest.mark.parametrize("link", ["logit", "probit", "log"])
def test_glm_likelihood_deduplicates_rows(link):
    columns, point = np.column_stack([DATA["x"], DATA["z"]]), np.array([[0.2, -0.5, 0.3]])
    response = DATA["count"] * 1.0 if link == "log" else (DATA["ok"] == "yes") * 1.0
    parts = columns, response, np.log(DATA["time"])
    once = GlmLikelihood.from_data(link, *parts)
    repeated = GlmLikelihood.from_data(link, *(part.repeat(40, axis=0) for part in parts))
    assert len(repeated.matrix) < 2 * len(once.matrix)
    assert repeated(point) == pytest.approx(40 * once(point), rel=1e-12)
    assert repeated.gradient(point) == pytest.approx(40 * once.gradient(point), rel=1e-10)
