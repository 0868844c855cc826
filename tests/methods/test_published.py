"""Published problems, on default settings. The slowest are left to the benchmark."""

import numpy as np
import pytest

import marglik as ml
from benchmarks.published import PUBLISHED

SLOW = ("turtles", "planet-narrow", "planet-broad")


@pytest.mark.parametrize("name", [name for name in PUBLISHED if name not in SLOW])
def test_matches_the_reference(name, reference_dir):
    problem = PUBLISHED[name]
    z = ml.evidence(problem.build(reference_dir / "data"), rng=7)
    assert z.se <= 0.01
    assert abs(problem.distance(z)) < 4


def test_label_switching_shows_as_equal_modes(reference_dir):
    z = ml.evidence(PUBLISHED["galaxies-3"].build(reference_dir / "data"), rng=8)
    assert [mode.share for mode in z.modes[:6]] == pytest.approx([1 / 6] * 6, abs=0.03)
    assert z.search.symmetry_order == 6
    assert np.sort(np.median(z.draws["mu"], axis=0)) == pytest.approx([9.7, 21.4, 33], abs=1)
