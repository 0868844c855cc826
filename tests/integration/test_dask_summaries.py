"""Summaries of Dask collections, on a real cluster of worker processes."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx

import marglik as ml

distributed = pytest.importorskip("distributed", reason="needs the dask extra")
da = pytest.importorskip("dask.array", reason="needs the dask extra")
dd = pytest.importorskip("dask.dataframe", reason="needs the dask extra")

X = np.random.default_rng(0).gamma(2, 3, 10_000)


@pytest.fixture(scope="module", autouse=True)
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 1}
    with (
        distributed.LocalCluster(n_workers=2, **options) as cluster,
        distributed.Client(cluster) as connected,
    ):
        yield connected


@pytest.mark.parametrize("name", ["gamma", "weibull"])
def test_dask_array_matches_numpy(name):
    summary = ml.sufficient_statistics(da.from_array(X, chunks=1500), name)
    assert summary.data == ml.sufficient_statistics(X, name).data
    assert ml.fit(summary).params == approx(ml.fit(X, name).params)


def test_dask_frame_supports_weights_missing_values_and_formulas():
    family = ml.Family.from_density("r*exp(-r*x)", (0, np.inf), {"r": (0, np.inf)})
    table = pd.DataFrame({"x": np.append(X, np.nan), "w": np.arange(len(X) + 1) % 3})
    frame = dd.from_pandas(table, npartitions=4)
    fit = ml.fit(frame, family, column="x", weights="w")
    assert fit.params["r"] == approx(1 / np.average(X, weights=table.w[:-1]))
    assert fit.summary.n_missing == 1
    assert ml.fit(frame.x[frame.w.index < 100], "normal").params["mean"] == approx(X[:100].mean())


def test_dask_error_names_its_partition():
    with pytest.raises(ml.InputError, match="partition 1: The value -1 at position 2"):
        ml.fit(da.from_array(np.array([1.0, 2, 3, 4, 5, -1]), chunks=3), "gamma")
