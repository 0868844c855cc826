"""The quadrature of a log integrand, against normal masses."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

from marglik.hypothesis_tests.quadrature import integrate_log_function


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.floats(-300, 300), st.floats(0.2, 5), st.floats(-200, 200))
def test_integral_of_normal_tail_is_exact_wherever_the_anchor_lies(mean, sd, bound):
    integral = integrate_log_function(stats.norm(mean, sd).logpdf, [(0, 1)], [(bound, np.inf)])
    assert integral.log_value == pytest.approx(special.log_ndtr((mean - bound) / sd), abs=1e-7)


def test_integral_includes_mode_that_is_negligible_at_every_edge():
    def compute_log_density(x):
        return np.logaddexp(stats.norm.logpdf(x), stats.norm.logpdf(x, 1500, 20))

    integral = integrate_log_function(compute_log_density, [(0, 1)])
    assert integral.log_value == pytest.approx(np.log(2), abs=1e-7)
