"""The array validator, the Stirling series, the tokenizer and SciPy's private attributes."""

import mpmath
import numpy as np
import pytest
from scipy import stats

from marglik.errors import InputError
from marglik.numerics import stirling
from marglik.numerics.arrays import evaluate_in_chunks, validate_real_array
from marglik.numerics.scipy_internals import get_censored_arrays, get_shape_domains
from marglik.numerics.tabulated_density import TabulatedDensity
from marglik.tokenizer import TokenStream, tokenize


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([1, "a"], "index 1 is 'a'"),
        ([1j], "complex"),
        ([[1], [1, 2]], "rectangular"),
        (np.array(["2020"], "M8[Y]"), "datetime"),
        ([10**400], "too large"),
    ],
)
def test_validate_real_array_names_the_cause(values, message):
    with pytest.raises(InputError, match=f"^x must be real numbers.*{message}"):
        validate_real_array(values, "x")


def test_validate_real_array_converts_masks_and_avoids_copies():
    x = np.arange(3.0)
    assert validate_real_array(x, "x") is x
    np.testing.assert_equal(validate_real_array(np.ma.masked_equal([0, 1], 1), "x"), [0, np.nan])


@pytest.mark.parametrize("k", [1e-3, 0.7, 14.9, 15.0, 99.0, 100.0, 1e4, 1e12])
def test_stirling_differences_match_mpmath(k):
    with mpmath.workdps(60):
        x = mpmath.mpf(k)
        expected = {
            stirling.compute_stirling_difference: x * mpmath.log(x) - x - mpmath.loggamma(x),
            stirling.compute_digamma_difference: mpmath.log(x) - mpmath.psi(0, x),
            stirling.compute_trigamma_difference: mpmath.psi(1, x) - 1 / x,
        }
    for function, value in expected.items():
        assert function(k) == pytest.approx(float(value), rel=1e-12, abs=0)


def test_scipy_private_attributes_are_unchanged():
    domains = get_shape_domains(stats.binom)
    assert domains == {"n": (0, np.inf, True), "p": (0, 1, False)}
    arrays = get_censored_arrays(stats.CensoredData([1], left=[2], right=[3], interval=[[4, 5]]))
    assert [array.tolist() for array in arrays] == [[1], [2], [3], [[4, 5]]]


def test_tokenize_tries_custom_patterns_first():
    tokens = tokenize("body mass>=a.b", column="(?i:Body Mass)", name=r"\w[\w.]*")
    assert tokens == [("column", "body mass", 0), ("symbol", ">=", 9), ("name", "a.b", 11)]


def test_token_stream_reports_missing_and_unexpected_tokens():
    stream = TokenStream(tokenize("( x"), InputError)
    assert stream.accept_symbol("[", "(") == "("
    with pytest.raises(InputError, match="'x' is unexpected"):
        stream.expect_end()
    assert stream.pop_token().text == "x"
    with pytest.raises(InputError, match=r"'\)' is missing before the end"):
        stream.expect_symbol(")")


@pytest.mark.parametrize("shape", [0.2, 3.0])
def test_tabulated_density_quantiles_match_scipy(shape):
    levels = np.array([0.01, 0.5, 1 - 1e-6])
    table = TabulatedDensity(stats.gamma(shape).logpdf, 0, np.inf)
    np.testing.assert_allclose(table.compute_quantile(levels), stats.gamma.ppf(levels, shape), 1e-6)
    # The panels have an absolute tolerance in probability, so a far quantile is checked by it.
    assert stats.gamma.cdf(table.compute_quantile(1e-9), shape) == pytest.approx(1e-9, abs=1e-11)


@pytest.mark.parametrize("shapes", [((), (3,)), ((9000, 2), (9000, 1)), ((150, 1), (3, 1, 70))])
def test_evaluate_in_chunks_broadcasts_and_bounds_each_call(shapes):
    rng, sizes = np.random.default_rng(0), []
    first, second = (rng.normal(size=shape) for shape in shapes)

    @evaluate_in_chunks
    def subtract(a, b):
        sizes.append(np.broadcast(a, b).size)
        return a - b

    assert np.array_equal(subtract(first, second), first - second)
    assert max(sizes) < 10_000
