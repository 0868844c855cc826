import itertools
import math

import mpmath
import numpy as np
import pytest
from scipy import special, stats

import marglik as ml

A, B = [[12, 7], [6, 7]], [[98, 101, 47, 33], [122, 114, 46, 31]]


def get_log_factor(*arguments, **options):
    test = ml.run_contingency_test(*arguments, **options)
    return test.log_bayes_factor("alternative", "null").value


@pytest.mark.parametrize(
    ("counts", "sampling", "expected"),
    [
        (A, "joint", -0.097408),
        (A, "poisson", 0.162103),
        (A, "rows", -0.442249),
        (A, "columns", -0.459948),
        (A, "hypergeometric", -0.943024),
        (B, "joint", -4.472427),
        (B, "poisson", -3.591229),
        (B, "rows", -5.240377),
        (B, "columns", -5.125941),
    ],
)
def test_contingency_matches_reference(counts, sampling, expected):
    assert get_log_factor(counts, sampling=sampling) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("concentration", [0.25, 1, 3])
@pytest.mark.parametrize(
    ("sampling", "axes"), [("joint", [None]), ("rows", [1]), ("hypergeometric", [0, 1])]
)
def test_contingency_evidences_sum_to_one_over_the_sample_space(sampling, axes, concentration):
    observed = np.array([[2, 1], [0, 2]])
    tables = np.reshape(list(itertools.product(range(6), repeat=4)), (-1, 2, 2))
    tests = [
        ml.run_contingency_test(table, sampling, concentration=concentration)
        for table in tables[tables.sum(axis=(1, 2)) == 5]
        if all(np.array_equal(table.sum(axis), observed.sum(axis)) for axis in axes)
    ]
    for name in ("alternative", "null"):
        assert sum(math.exp(test.results[name].log_z) for test in tests) == pytest.approx(1)


def test_contingency_with_fixed_rows_is_the_savage_dickey_ratio():
    a, p = 2.5, np.linspace(0, 1, 2001)[1:-1]
    # The prior and the posterior density of the difference of the two probabilities, at 0.
    densities = [
        np.prod([stats.beta.pdf(p, *np.add(row, a)) for row in counts], axis=0)
        for counts in (np.zeros((2, 2)), A)
    ]
    expected = math.log(densities[0].sum() / densities[1].sum())
    assert get_log_factor(A, "rows", concentration=a) == pytest.approx(expected, abs=1e-7)


@pytest.mark.parametrize(
    "counts", [[[0, 9], [4, 0]], [[0, 0], [3, 5]], [[10**10 + 10**5, 10**10], [10**10, 10**10]]]
)
def test_contingency_with_zero_or_huge_cells_matches_mpmath(counts):
    with mpmath.workdps(40):
        (a, b), (c, d) = counts
        beta = mpmath.beta
        expected = mpmath.log(beta(a + 1, b + 1) * beta(c + 1, d + 1) / beta(a + c + 1, b + d + 1))
    factor = ml.run_contingency_test(counts, "rows").log_bayes_factor("alternative", "null")
    assert factor.value == pytest.approx(float(expected), abs=1e-9 + factor.se)
    assert factor.se < 2e-3


@pytest.mark.parametrize(
    "counts", [A, [[0, 9], [4, 0]], [[3, 3000], [3000, 5]], [[50, 10**7], [90, 10**7]]]
)
def test_one_sided_contingency_matches_the_finite_sum(counts):
    (a, b), (c, d) = np.add(counts, 1)
    k = np.arange(a)
    terms = special.betaln(c + k, b + d) - np.log(b + k) - special.betaln(k + 1, b)
    log_probability = special.logsumexp(terms) - special.betaln(c, d)  # that Beta(a, b) is larger
    expected = get_log_factor(counts, "rows") + math.log(2) + log_probability
    assert get_log_factor(counts, "rows", alternative="greater") == pytest.approx(
        expected, abs=1e-6
    )
    assert get_log_factor(counts[::-1], "rows", alternative="less") == pytest.approx(
        expected, abs=1e-6
    )


@pytest.mark.parametrize("concentration", [0.001, 0.06, 40])
@pytest.mark.parametrize("counts", [[[0, 9], [4, 0]], [[5, 0], [8, 0]]])
def test_one_sided_contingency_factors_average_to_the_two_sided(counts, concentration):
    two_sided, *one_sided = (
        get_log_factor(counts, alternative=side, concentration=concentration)
        for side in ("two-sided", "greater", "less")
    )
    assert np.logaddexp(*one_sided) - math.log(2) == pytest.approx(two_sided, abs=1e-7)


@pytest.mark.parametrize("counts", [A, [[0, 9], [4000, 1000]], [[0, 9], [4, 0]]])
def test_log_odds_ratio_interval_matches_simulation(counts):
    draws = np.log(np.random.default_rng(0).gamma(np.ravel(counts) + 1, size=(200_000, 4)))
    estimate = ml.run_contingency_test(counts).estimate
    quantiles = [estimate.interval[0], estimate.median, estimate.interval[1]]
    probabilities = ((draws @ [1, -1, -1, 1])[:, None] < quantiles).mean(axis=0)
    assert probabilities == pytest.approx([0.025, 0.5, 0.975], abs=3e-3)


def test_contingency_reads_long_weighted_and_wide_tables():
    weighted = {"arm": [*"aabb"], "outcome": [*"xyxy"], "count": [12, 7, 6, 7]}
    long = {
        name: [*np.repeat(weighted[name], weighted["count"]), None] for name in ("arm", "outcome")
    }
    factors = {"rows": "arm", "columns": "outcome"}
    for arguments in (
        {"data": weighted, "weights": "count", **factors},
        {"data": {"x": [12, 6], "y": [7, 7]}, "columns": ["x", "y"]},
        {"data": long, **factors},
    ):
        test = ml.run_contingency_test(**arguments)
        assert test.counts.tolist() == A
    assert "1 row with a missing value" in test.notes[-1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"counts": [1, 2]}, r"shape \(2,\)"),
        ({"counts": [[1, 2], [3]]}, "rectangular"),
        ({"counts": [[1, -2], [3, 4]]}, r"counts\[0, 1\] is -2"),
        ({"counts": [[0.2, 0.3], [0.1, 0.4]]}, "integer"),
        ({"counts": [[0, 0], [0, 0]]}, "sum to 0"),
        ({"counts": [[1, 2, 3], [3, 4, 7], [4, 6, 10]]}, "totals of the others"),
        ({"counts": A, "sampling": "fixed"}, "choose from"),
        ({"counts": A, "concentration": 0}, "concentration is 0"),
        ({"counts": B, "sampling": "hypergeometric"}, "needs a 2×2"),
        ({"counts": B, "alternative": "less"}, "needs a 2×2"),
        ({"counts": A, "sampling": "hypergeometric", "alternative": "less"}, "no one-sided"),
        ({"data": {"g": [*"ab"]}, "rows": "g", "columns": "g"}, "different columns"),
        ({"data": {"x": [1, 2.5], "y": [1, 2]}, "columns": ["x", "y"]}, "count in 'x' is 2.5"),
    ],
)
def test_contingency_raises_for_invalid_input(arguments, message):
    with pytest.raises(ml.InputError, match=message):
        ml.run_contingency_test(**arguments)
