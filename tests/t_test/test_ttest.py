import json
import math

import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, stats

import marglik as ml
from marglik.cli.app import main
from marglik.regression_models.zellner_siow import compute_log_t_cdf

A, B = [5.1, 4.9, 6.2, 5.8, 6.6, 5.3], [4.1, 5.0, 4.4, 5.2, 4.6, 4.9]


def get_log_factor(test):
    return test.log_bayes_factor("alternative", "null").value


@pytest.mark.parametrize(
    ("alternative", "factor", "log_z"),
    [("two-sided", 17.258880, -17.960939), ("greater", 34.416936, -17.270717)],
)
def test_ttest_matches_published_sleep_values(reference_dir, alternative, factor, log_z):
    data = reference_dir / "data" / "sleep.csv"
    test = ml.ttest("drug2", "drug1", True, alternative=alternative, data=data)
    assert math.exp(get_log_factor(test)) == pytest.approx(factor, abs=1e-6)
    assert test.results["alternative"].log_z == pytest.approx(log_z, abs=1e-6)
    assert test.results["null"].log_z == pytest.approx(-20.809266, abs=1e-6)
    opposite = ml.ttest("drug2", "drug1", True, alternative="less", data=data)
    assert math.exp(get_log_factor(opposite)) == pytest.approx(0.100825, abs=1e-6)


@pytest.mark.parametrize(
    ("alternative", "factor"), [("two-sided", 0.361270), ("greater", 0.594480), ("less", 0.128061)]
)
def test_ttest_from_t_and_n(alternative, factor):
    test = ml.ttest(t=1, n=20, alternative=alternative)
    assert math.exp(get_log_factor(test)) == pytest.approx(factor, abs=1e-6)


def test_a_huge_t_does_not_overflow():
    test = ml.ttest(t=50, n=(1000, 1000))
    assert get_log_factor(test) == pytest.approx(805.697346, abs=1e-6)
    assert "e+349" in repr(test)


def compute_one_sided_factor(t, df, n_effective, scale):
    """For δ > 0, from the definition: over δ and the sample's standard deviation."""

    def ratio(delta):
        linear_term = delta * math.sqrt(n_effective) * t / math.sqrt(df + t**2)
        w = math.sqrt(df) + np.linspace(-min(12, math.sqrt(df)), 16, 4001)[1:]
        base = df * np.log(w / math.sqrt(df)) - (w**2 - df) / 2
        return (
            np.exp(base + linear_term * w - n_effective * delta**2 / 2).sum() / np.exp(base).sum()
        )

    def integrand(delta):
        return 2 * ratio(delta) * stats.cauchy.pdf(delta, 0, scale)

    return integrate.quad(integrand, 0, 3, points=[1e-3, 1e-2, 0.1, 1])[0]


@pytest.mark.parametrize(("t", "n"), [(-50, 2000), (-6, 40), (2.5, 100)])
def test_one_sided_factors_even_far_against_the_data(t, n):
    actual = get_log_factor(ml.ttest(t=t, n=n, scale=1, alternative="greater"))
    assert actual == pytest.approx(math.log(compute_one_sided_factor(t, n - 1, n, 1)), abs=1e-5)


def test_the_far_tail_of_students_t():
    for z, df in [(-60.0, 2000), (-40.0, 10**6), (-1e11, 30)]:
        x = mpmath.mpf(df) / (df + mpmath.mpf(z) ** 2)
        tail = mpmath.quad(
            lambda w, x=x, df=df: mpmath.exp(-w) / mpmath.sqrt(1 - x * mpmath.exp(-2 * w / df)),
            [0, mpmath.inf],
        )
        exact = df / 2 * mpmath.log(x) + mpmath.log(tail / df / mpmath.beta(df / 2, 0.5))
        assert compute_log_t_cdf(np.array([z]), df)[0] == pytest.approx(float(exact), rel=1e-9)


@given(st.floats(-1e3, 1e3), st.integers(2, 10**8), st.floats(0.01, 100))
def test_the_two_sides_average_to_the_two_sided_factor(t, n, scale):
    sides = ("two-sided", "greater", "less")
    both, *each = (get_log_factor(ml.ttest(t=t, n=n, scale=scale, alternative=s)) for s in sides)
    assert np.logaddexp(*each) - math.log(2) == pytest.approx(both, rel=1e-9, abs=1e-8)


@pytest.mark.parametrize(("t", "n"), [(2.2, 12), (-0.4, 3), (9.0, 400)])
def test_the_effect_interval_matches_the_noncentral_t(t, n):
    grid = t / math.sqrt(n) + np.linspace(-9, 9, 3001) / math.sqrt(n)
    density = stats.nct.pdf(t, n - 1, grid * math.sqrt(n)) * stats.cauchy.pdf(grid, 0, 2**-0.5)
    mass = integrate.cumulative_trapezoid(density, grid, initial=0)
    effect = ml.ttest(t=t, n=n).effect_size
    expected = np.interp([0.025, 0.975, 0.5], mass / mass[-1], grid)
    assert [*effect.interval, effect.median] == pytest.approx(expected, abs=2e-4)


def test_two_samples_pool_their_variance_in_any_units():
    test = ml.ttest(A, [*B[:4], None], mu=0.2)
    assert test.t == pytest.approx(stats.ttest_ind(np.subtract(A, 0.2), B[:4]).statistic)
    assert get_log_factor(test) == pytest.approx(get_log_factor(ml.ttest(t=test.t, n=(6, 4))))
    assert "Pooled variance" in repr(test) and "1 case with a missing value" in repr(test)
    for unit in (1e-150, 1e150):
        other = ml.ttest(np.multiply(A, unit), np.multiply(B[:4], unit), mu=0.2 * unit)
        assert get_log_factor(other) == pytest.approx(get_log_factor(test))


def test_two_samples_match_r_bayesfactor():
    for alternative, factor in [("two-sided", 1.082425), ("less", 0.2987389)]:
        test = ml.ttest([1, 2, 4, 7], [0, 1, 0.5], mu=0.3, alternative=alternative)
        assert math.exp(get_log_factor(test)) == pytest.approx(factor, rel=1e-6)


def test_long_tables_agree_with_wide_ones(tmp_path, capsys):
    rows = [f"s{i};a;{x}" for i, x in enumerate(A)] + [f"s{i};b;{x}" for i, x in enumerate(B)]
    rows = np.random.default_rng(0).permutation([*rows, "s9;a;7", "s1;c;3"])
    path = tmp_path / "long.csv"
    path.write_text("\n".join(["who;arm;y", *rows]).replace(".", ","))
    command = ["ttest", str(path), "--by", "arm", "--alternative", "less", "--json"]
    assert main([*command, "--levels", "b", "a", "--subject", "who", "--sensitivity"]) == 0
    actual = json.loads(capsys.readouterr().out)
    expected = get_log_factor(ml.ttest(A, B, paired=True, alternative="greater"))
    assert actual["log_bayes_factors"]["alternative"]["value"] == pytest.approx(expected)
    assert "y (arm = b) − y (arm = a) is below 0" in actual["conclusion"]
    assert "1 pair with a missing value" in actual["notes"][-1]
    assert len(actual["sensitivity"]["results"]) == 5
    assert main(command) == 2
    assert "3 groups" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": [1, 1, 1]}, "no variation"),
        ({"x": [1]}, "needs two values"),
        ({"x": [1, math.inf, 2]}, "infinite"),
        ({"x": [1, "two", 3]}, "not a number"),
        ({"x": A, "y": B[:3], "paired": True}, "equal length"),
        ({"x": A, "alternative": "bigger"}, "choose from"),
        ({"x": A, "scale": 0}, "scale"),
        ({"x": A, "t": 1, "n": 5}, "either"),
        ({"t": 1}, "n as an integer"),
        ({"t": math.nan, "n": 5}, "t is nan"),
        ({"x": "y", "by": "g", "paired": True, "data": {"y": A, "g": [*"ababab"]}}, "--subject"),
        ({"x": "y", "by": "g", "subject": "g", "data": {"y": A, "g": [*"ababab"]}}, "repeats"),
    ],
)
def test_ttest_raises_for_invalid_input(arguments, message):
    with pytest.raises(ml.InputError, match=message):
        ml.ttest(**arguments)


def test_equal_differences_are_no_variation_whatever_their_rounding():
    with pytest.raises(ml.InputError, match="no variation"):
        ml.ttest([100000.1, 200000.2, 300000.3], [100000.0, 200000.1, 300000.2], paired=True)
