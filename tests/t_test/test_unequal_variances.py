import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import marglik as ml
from marglik.cli.app import main

WIDE, NARROW = [-9, 14, 2, 11, -3], [-1, 0, 1] * 20
SCALE = 2**-0.5


def get_log_factor(test):
    return test.log_bayes_factor("alternative", "null").value


def tabulate_variances(x, y, half_width, node_count):
    """On a grid of both log variances: log weights without the difference of means, that
    difference's sd, and the unit of the effect size."""
    log_weights, variances = 0.0, []
    for group, shape in ((x, (-1, 1)), (y, (1, -1))):
        n, nodes = len(group), np.linspace(-half_width / 3, half_width, node_count)
        variance = np.var(group) * np.exp(nodes).reshape(shape)
        deviance = (n - 1) * np.log(2 * np.pi * variance) + n * np.var(group) / variance
        log_weights = log_weights - deviance / 2 + math.log((nodes[1] - nodes[0]) / n**0.5)
        variances.append(variance)
    se = np.sqrt(variances[0] / len(x) + variances[1] / len(y))
    squares = (len(x) - 1) * variances[0] + (len(y) - 1) * variances[1]
    return log_weights, se, np.sqrt(squares / (len(x) + len(y) - 2))


@pytest.mark.parametrize(
    ("x", "y"),
    [(WIDE, NARROW), ([1, 2, 4], [30, 50, 90, 20]), (np.add(NARROW, 40), np.multiply(NARROW, 3))],
)
def test_unequal_variances_match_quadrature_over_both_variances(x, y):
    log_weights, se, unit = tabulate_variances(x, y, 24, 321)
    difference = np.mean(x) - np.mean(y)
    expected = {
        "null": log_weights + stats.norm.logpdf(difference, 0, se),
        # A normal convolved with a Cauchy is the Voigt profile.
        "alternative": log_weights + np.log(special.voigt_profile(difference, se, SCALE * unit)),
    }
    test = ml.ttest(x, y, equal_variances=False)
    for name, values in expected.items():
        assert test.results[name].log_z == pytest.approx(special.logsumexp(values), abs=1e-7)
        assert test.results[name].se < 1e-4


def test_unequal_variances_one_sided_factor_and_interval_match_quadrature():
    x = np.add(WIDE, 12)
    log_weights, se, unit = (part.ravel() for part in tabulate_variances(x, NARROW, 12, 101))
    kept = log_weights > log_weights.max() - 18
    weights, se, unit = np.exp(log_weights[kept] - log_weights.max()), se[kept], unit[kept]
    effects = np.arange(-20, 20, 0.02) + 0.01
    likelihood = stats.norm.pdf(x.mean(), effects[:, None] * unit, se) @ weights
    mass = 0.02 * likelihood * stats.cauchy.pdf(effects, 0, SCALE)
    null = stats.norm.pdf(x.mean(), 0, se) @ weights
    test = ml.ttest(x, NARROW, alternative="greater")
    assert math.exp(get_log_factor(test)) == pytest.approx(2 * mass[effects > 0].sum() / null, 1e-4)
    expected = np.interp([0.025, 0.5, 0.975], mass.cumsum() / mass.sum(), effects + 0.01)
    low, high = test.effect_size.interval
    assert [low, test.effect_size.median, high] == pytest.approx(expected, abs=2e-3)


def test_ttest_switches_to_unequal_variances_and_reports_it():
    test, welch = ml.ttest(WIDE, NARROW), stats.ttest_ind(WIDE, NARROW, equal_var=False)
    assert test.equal_variances is False
    assert get_log_factor(test) < 0
    assert (test.t, test.df) == pytest.approx((welch.statistic, welch.df))
    assert "contradict equal variances" in str(test)
    assert "9.56556 and 0.823387" in str(test)
    assert test.with_scale(1).equal_variances is False
    pooled = ml.ttest(WIDE, NARROW, equal_variances=True)
    assert math.exp(get_log_factor(pooled)) == pytest.approx(3.8, abs=0.05)
    assert ml.ttest(WIDE, np.multiply(NARROW, 10)).equal_variances is True


@pytest.mark.parametrize(
    ("sd", "difference", "is_pooled"),
    [(1.4, 1.0, False), (1.4, 0.3, True), (1.4, 4.0, True), (1.05, 1.0, True), (0.7, 1.0, True)],
)
def test_ttest_switches_where_pooling_may_create_the_evidence(sd, difference, is_pooled):
    x, y = (stats.zscore(stats.norm.ppf(np.arange(0.5, n) / n), ddof=1) for n in (10, 100))
    test = ml.ttest(sd * x + difference, y)
    assert test.equal_variances is is_pooled
    assert ("may overstate the evidence" in "".join(test.notes)) is not is_pooled
    assert ml.ttest(sd * x + difference, x).equal_variances is True  # balanced


@settings(max_examples=8)
@given(st.floats(-30, 30), st.sampled_from([1e-100, 1e-3, 1e100]))
def test_unequal_variances_ignore_units_and_group_order(shift, unit):
    x, y = np.add(NARROW[:30], shift), np.multiply(NARROW, 7.0)
    expected = get_log_factor(ml.ttest(x, y, equal_variances=False))
    swapped = ml.ttest(y * unit, x * unit, equal_variances=False)
    assert get_log_factor(swapped) == pytest.approx(expected, abs=1e-7)


def test_unequal_variances_approach_the_normal_limit_in_large_groups():
    x, y = np.tile([-3.0, 3], 50_000) + 0.03, np.tile([-1.0, 1], 200_000)
    se = math.sqrt(9 / len(x) + 1 / len(y))
    expected = special.voigt_profile(0.03, se, SCALE * 2.6**0.5) / stats.norm.pdf(0.03, 0, se)
    assert get_log_factor(ml.ttest(x, y)) == pytest.approx(math.log(expected), abs=1e-3)


def test_ttest_with_a_constant_group_does_not_pool():
    test = ml.ttest([1, 9, 4, 2, 8], [3] * 60)
    assert (
        get_log_factor(test)
        < 0
        < get_log_factor(ml.ttest([1, 9, 4, 2, 8], [3] * 60, equal_variances=True))
    )
    assert "second group is constant" in str(test)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"t": 2, "n": (5, 5)}, "needs the data"),
        ({"x": WIDE}, "two independent samples"),
        ({"x": [1], "y": WIDE}, "two values in each group"),
    ],
)
def test_unequal_variances_raise_for_invalid_input(arguments, message):
    with pytest.raises(ml.InputError, match=message):
        ml.ttest(**arguments, equal_variances=False)


def test_ttest_command_selects_the_variance_model(tmp_path, capsys):
    path = tmp_path / "groups.csv"
    path.write_text("\n".join(["y,g", *(f"{v},a" for v in WIDE), *(f"{v},b" for v in NARROW)]))
    command = ["ttest", str(path), "--column=y", "--by=g", "--json"]
    for flags, expected in [([], False), (["--equal-variances"], True)]:
        assert main([*command, *flags]) == 0
        output = json.loads(capsys.readouterr().out)
        assert output["equal_variances"] is expected
        assert output["means"] == [3, 0]
    assert main([*command, "--no-equal-variances"]) == 0
    assert "contradict" not in capsys.readouterr().out
