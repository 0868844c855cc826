from itertools import combinations_with_replacement

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import marglik as ml
from marglik.results.fingerprint import Fingerprint, make_data_record
from marglik.results.records import DataRecord, Provenance

X = np.arange(1.0, 9)
RANKS = np.array([[1.0, 2, 4, 3, 5, 7, 6, 8], [5, 1, 8, 3, 2, 7, 4, 6]])


@given(st.lists(st.floats(allow_nan=False), max_size=40), st.integers(0, 40))
def test_fingerprint_ignores_order_and_chunking(values, split_index):
    assert Fingerprint.from_values(values[:split_index]) + Fingerprint.from_values(
        values[split_index:]
    ) == Fingerprint.from_values(values[::-1])


def test_fingerprint_ignores_dtype_signed_zero_and_last_bit():
    x = np.array([0.1, 2.7, 0.0, 1e9])
    for same in (x.astype(np.float32), x * (1 + 2e-16), [0.1, 2.7, -0.0, 10**9]):
        assert Fingerprint.from_values(same) == Fingerprint.from_values(x)
    assert make_data_record([True, False, True], "mass") == make_data_record(
        [1, 0], "mass", weights=[2, 1]
    )


def test_fingerprint_of_degenerate_interval_equals_value():
    assert Fingerprint.from_values([1, 2], upper=[1, 2]) == Fingerprint.from_values([1, 2])
    assert Fingerprint.from_values([1, 2], upper=[1, np.inf]) != Fingerprint.from_values([1, 2])


def test_fingerprint_distinguishes_samples():
    samples = list(combinations_with_replacement(range(-4, 9), 4))
    samples += [(1e40, 2e40), (1e43, 2e43), (1e-60, 2e-60), (1e-63, 2e-63)]
    assert len({Fingerprint.from_values(sample) for sample in samples}) == len(samples)


def compare_records(*records):
    results = (ml.Evidence(0.0, 0.0, provenance=Provenance(record)) for record in records)
    return list(ml.compare(dict(zip("abcdef", results, strict=False))).probabilities.values())


def record_regression(values, name="y", **predictors):
    return make_data_record(
        values, "density", ordered=True, response_name=name, predictors=predictors
    )


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (record_regression(RANKS[0], "a", x=X), record_regression(RANKS[1], "b", x=X)),
        (record_regression(RANKS[0], "a", x=X), record_regression(RANKS[1], "b")),
        (record_regression(RANKS[0], x=X), record_regression(RANKS[1], x=X)),
        (record_regression(RANKS[0], x=X), record_regression(RANKS[1], w=X)),
        tuple(record_regression(1.7e9 + ranks, x=X) for ranks in RANKS),
        tuple(make_data_record(ranks > 4, "mass", ordered=True) for ranks in RANKS),
    ],
)
def test_compare_rejects_permuted_response(first, second):
    with pytest.raises(ml.InputError, match="different data: the same values, but in different"):
        compare_records(first, second)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([1, 2, 4, 3, 5], [40, -9, 3, 25, -30]),
        ([0, 0, 3], [-1, 2, 2]),  # equal means and sds
        ([1, 2, 3], [0, 0, 0]),  # the single-precision copy
        ([-1.7e9, 1, 2], [-1.7e9, 20, 30]),
    ],
)
def test_compare_rejects_values_equal_only_in_single_precision(first, second):
    with pytest.raises(ml.InputError, match="other values"):
        compare_records(
            *(make_data_record(1.7e9 + np.array(x), "density") for x in (first, second))
        )


@given(st.integers(0, 2**32), st.integers(2, 300), st.sampled_from([0, 1, 1e3]))
def test_compare_accepts_copies_of_same_data(seed, n, offset):
    rng = np.random.default_rng(seed)
    y, x, group = offset + rng.normal(size=n), rng.normal(size=n), rng.choice(["u", "v"], n)
    order = rng.permutation(n)
    records = [
        record_regression(y, x=x),
        record_regression(y[order], x=x[order], group=group[order]),
        record_regression(y[::-1]),
        make_data_record(np.sort(y), "density"),
        DataRecord("", "density", n, total=y.sum(), squares=y @ y, sd=y.std()),
    ]
    assert compare_records(*records) == pytest.approx([0.2] * 5)
    for copy in (y.astype(np.float32), np.nextafter(y, np.inf)):
        assert (
            compare_records(records[0], make_data_record(copy, "density", ordered=True))
            == [0.5] * 2
        )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "a probability for some observations"),
        ({"point_masses": [False, False, False, True]}, "to different observations"),
        ({"point_masses": [True, True, False, False], "weights": [1, 1, 0.5, 1.5]}, "weights"),
    ],
)
def test_compare_rejects_other_point_masses_or_weights(options, message):
    y = np.array([0, 0, 1.0, 2])
    hurdle = make_data_record(y, "density", point_masses=y == 0)
    reordered = make_data_record(y[::-1], "density", point_masses=y[::-1] == 0)
    assert compare_records(hurdle, reordered) == [0.5, 0.5]
    with pytest.raises(ml.InputError, match=message):
        compare_records(hurdle, make_data_record(y, "density", **options))


def test_data_record_survives_saving(tmp_path):
    record = record_regression(RANKS[0] / 3, x=X)
    ml.Evidence(0.0, 0.0, provenance=Provenance(record)).save(tmp_path / "z.npz")
    assert repr(ml.load(tmp_path / "z.npz").provenance.data) == repr(record)


def test_compare_checks_conjugate_regression_row_order():
    def build(design, response):
        return ml.conjugate.linear_regression(design, response, prior_precision=1, shape=2, rate=2)

    design = np.column_stack([np.ones(8), X])
    models = {"a": build(design, RANKS[0]), "b": build(design[::-1], RANKS[0, ::-1])}
    assert ml.compare(models).probabilities["a"] == pytest.approx(0.5)
    with pytest.raises(ml.InputError, match="different rows"):
        ml.compare(models | {"b": build(design, RANKS[1])})


def test_compare_checks_conjugate_moments_after_update():
    def build(*data, **statistics):
        return ml.conjugate.normal_gamma(*data, prior_count=1, shape=2, rate=2, **statistics)

    y = 1.7e9 + np.array([1, 2, 4, 3, 5])
    models = {
        "a": build(y[:2]).update(y[2:]),
        "b": build(n=5, sample_mean=1.7e9 + 3, sum_of_squares=10),
    }
    assert ml.compare(models).probabilities["a"] == pytest.approx(0.5)
    with pytest.raises(ml.InputError, match="other values"):
        ml.compare(models | {"b": build(1.7e9 + np.array([40, -9, 3, 25, -30]))})


def test_compare_distinguishes_responses_from_sorted_tables():
    table = {"x": X, "a": RANKS[0], "b": RANKS[1]}
    reversed_table = {name: column[::-1] for name, column in table.items()}
    first = ml.regression("a ~ x", table)
    result = ml.compare({"a": first, "b": ml.regression("a ~ x", reversed_table)})
    assert result.probabilities["a"] == pytest.approx(0.5)
    with pytest.raises(ml.InputError, match="different data"):
        ml.compare({"a": first, "b": ml.regression("b ~ x", table)})
