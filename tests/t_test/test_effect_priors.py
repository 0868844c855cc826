"""Interval nulls, informed priors and the sequential analysis."""

import json
import math

import numpy as np
import pytest
from scipy import integrate, special, stats

import marglik as ml
from marglik.cli.app import main

A, B = [5.1, 4.9, 6.2, 5.8, 6.6, 5.3], [4.1, 5.0, 4.4, 5.2, 4.6, 4.9]


def get_log_factor(test):
    return test.log_bayes_factor("alternative", "null").value


def compute_mean_density(t, n, prior, intervals):
    """Average the noncentral t density over `prior` truncated to `intervals`."""
    integral = 0.0
    for interval in intervals:
        grid = np.linspace(*np.clip(interval, -1.5, 2.5), 801)
        values = stats.nct.pdf(t, n - 1, grid * math.sqrt(n)) * prior.pdf(grid)
        integral += integrate.simpson(values, x=grid)
    return integral / sum(prior.cdf(high) - prior.cdf(low) for low, high in intervals)


@pytest.mark.parametrize(
    ("options", "prior", "intervals"),
    [
        ({"null_interval": (-0.1, 0.2)}, stats.cauchy(0, 0.4), [(-np.inf, -0.1), (0.2, np.inf)]),
        ({"null_interval": (-np.inf, 0)}, stats.cauchy(0, 0.4), [(0, np.inf)]),
        (
            {"prior_location": 0.35, "prior_df": 3, "alternative": "greater"},
            stats.t(3, 0.35, 0.4),
            [(0, np.inf)],
        ),
        (
            {
                "prior_location": 0.5,
                "prior_df": np.inf,
                "null_interval": (-0.1, 0.1),
                "alternative": "less",
            },
            stats.norm(0.5, 0.4),
            [(-np.inf, -0.1)],
        ),
    ],
)
def test_effect_priors_match_the_noncentral_t(options, prior, intervals):
    t, n, null = 2.3, 30, options.get("null_interval")
    test = ml.ttest(t=t, n=n, **options).with_scale(0.4)
    expected = {
        "alternative": compute_mean_density(t, n, prior, intervals),
        "null": compute_mean_density(t, n, prior, [null]) if null else stats.t.pdf(t, n - 1),
    }
    for name, density in expected.items():
        assert test.results[name].log_z == pytest.approx(math.log(density), abs=1e-6)


@pytest.mark.parametrize(("t", "n"), [(2.0, 2), (-40.0, 500), (300.0, 10**8)])
def test_centered_normal_prior_matches_the_scaled_t(t, n):
    test = ml.ttest(t=t, n=n, scale=0.01, prior_df=math.inf)
    expected = stats.t.logpdf(t, n - 1, scale=math.sqrt(1 + n * 0.01**2))
    assert test.results["alternative"].log_z == pytest.approx(expected, abs=1e-6)


def test_informed_prior_with_unequal_variances_matches_quadrature():
    x, y = np.array([-9.0, 14, 2, 11, -3]), np.array([-1.0, 0, 1] * 4)
    nodes = np.linspace(-8, 16, 201)
    first, second = x.var() * np.exp(nodes)[:, None], y.var() * np.exp(nodes)
    log_weights = sum(
        -((len(group) - 1) * np.log(variance) + len(group) * group.var() / variance) / 2
        for group, variance in ((x, first), (y, second))
    )
    squared_se, pooled = first / 5 + second / 12, (4 * first + 11 * second) / 15
    log_z = [
        special.logsumexp(log_weights + stats.norm.logpdf(3, mean, np.sqrt(variance)))
        for mean, variance in ((2 * pooled**0.5, squared_se + 0.09 * pooled), (0, squared_se))
    ]
    test = ml.ttest(x, y, scale=0.3, prior_location=2, prior_df=math.inf, equal_variances=False)
    assert get_log_factor(test) == pytest.approx(log_z[0] - log_z[1], abs=1e-6)


def test_sequential_factors_are_those_of_each_prefix_of_rows():
    order = np.random.default_rng(1).permutation(12)
    table = {"y": np.array(A + B)[order], "g": np.repeat(["a", "b"], 6)[order]}
    options = {"by": "g", "alternative": "greater", "equal_variances": True}
    sizes, factors = ml.ttest("y", data=table, **options).compute_sequential()
    assert sizes[-1] == 12
    for size, factor in zip(sizes, factors, strict=True):
        prefix = {name: column[:size] for name, column in table.items()}
        assert factor == pytest.approx(get_log_factor(ml.ttest("y", data=prefix, **options)))


def test_sequential_pairs_follow_the_rows_and_not_the_subject_names():
    table = {"y": A + B, "g": [*"aaaaaabbbbbb"], "id": [*"zyxwvu"] * 2}
    actual = ml.ttest("y", data=table, by="g", subject="id").compute_sequential(3)
    expected = ml.ttest(A, B, paired=True).compute_sequential(3)
    assert np.array(actual) == pytest.approx(np.array(expected))
    assert actual[1][-1] == pytest.approx(get_log_factor(ml.ttest(A, B, paired=True)))


def test_ttest_command_takes_effect_priors_and_plots_the_sequence(tmp_path, capsys):
    path, plot = tmp_path / "values.csv", tmp_path / "sequence.svg"
    path.write_text("\n".join(["y", *map(str, A)]))
    flags = "--mu 5 --null-interval -0.1 0.1 --prior-location 0.3 --prior-df inf --json"
    assert main(["ttest", str(path), *flags.split(), "--sequential-plot", str(plot)]) == 0
    output = json.loads(capsys.readouterr().out)
    test = ml.ttest(A, mu=5, null_interval=(-0.1, 0.1), prior_location=0.3, prior_df=math.inf)
    assert output["log_bayes_factors"]["alternative"]["value"] == pytest.approx(
        get_log_factor(test)
    )
    assert "δ from -0.1 to 0.1" in output["conclusion"]
    assert "<svg" in plot.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"null_interval": (0.2, 0.1)}, "low < high"),
        ({"null_interval": 0.1}, "low < high"),
        ({"null_interval": (0, math.inf), "alternative": "greater"}, "leaves no effect size"),
        ({"prior_df": 0.5}, "prior_df is 0.5"),
        ({"prior_location": math.nan}, "prior_location is nan"),
        ({}, "no row order"),
    ],
)
def test_effect_priors_raise_for_invalid_input(options, message):
    with pytest.raises(ml.InputError, match=message):
        ml.ttest(t=2, n=10, **options).compute_sequential()
