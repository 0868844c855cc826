"""Readers of an UltraNest log directory."""

import json
from pathlib import Path

import numpy as np

from marglik.adapters.draws.nested import (
    convert_dead_points,
    make_nested_output,
    make_truncation_error,
)
from marglik.adapters.draws.sampler_output import SamplerOutput
from marglik.adapters.draws.text import read_numeric_text, read_sidecar_file
from marglik.errors import InputError
from marglik.methods.from_draws.nested_run import NestedRun
from marglik.numerics.arrays import Array

CHAIN_NAMES = ("weighted_post.txt", "weighted_post_untransformed.txt")


def find_ultranest_file(directory: Path) -> Path | None:
    """Return the main file of the run in `directory` or in its only subdirectory runN."""
    for name in (f"chains/{CHAIN_NAMES[0]}", "results/points.hdf5"):
        paths = list(directory.glob(name)) or sorted(directory.glob(f"run[0-9]*/{name}"))
        if len(paths) > 1:
            raise InputError(f"{directory} holds several runs. Pass one: {paths[-1].parents[1]}.")
        if paths:
            return paths[0]
    return None


def read_ultranest_chain(path: Path) -> SamplerOutput:
    """Read weighted_post.txt, with the unit-cube points in weighted_post_untransformed.txt."""
    run, _ = _read_summary(path)
    path, cube_path = (path.with_name(name) for name in CHAIN_NAMES)
    text = read_numeric_text(path, has_header=True)
    if text.labels[:2] != ["weight", "logl"] or len(text.labels) != text.rows.shape[1]:
        raise InputError(f"{path} lacks UltraNest's header 'weight logl' and one name per column.")
    weights, log_likelihood, values = text.rows[:, 0], text.rows[:, 1], text.rows[:, 2:]
    if not abs(weights.sum() - 1) < 1e-3:
        raise make_truncation_error(path, f"its weights sum to {weights.sum():.4g}, not 1")
    cube_points = None
    if cube_path.is_file():
        rows = read_numeric_text(cube_path, has_header=True).rows
        if rows.shape[1] < 3 or not np.array_equal(rows[:, :2], text.rows[:, :2]):
            raise make_truncation_error(cube_path, f"its rows do not match {path.name}")
        cube_points = rows[:, 2:]
        values = values[:, : cube_points.shape[1]]  # derived parameters come last
    labels = text.labels[2 : 2 + values.shape[1]]
    return make_nested_output(run, labels, values, log_likelihood, weights, cube_points)


def convert_ultranest_points(points: Array, path: Path) -> SamplerOutput:
    """Convert the rows of points.hdf5: birth contour, log L, quality, cube point, parameters."""
    run, names = _read_summary(path)
    ndim = points.shape[1] - 3 - (len(names) if names else (points.shape[1] - 3) / 2)
    if ndim < 1 or ndim % 1:
        raise InputError(f"The columns of {path} need the run's info/results.json to be named.")
    ndim = int(ndim)
    cube_points, values = points[:, 3 : 3 + ndim], points[:, 3 + ndim : 3 + 2 * ndim]
    return convert_dead_points(
        run, str(path), names[:ndim], values, points[:, 1], points[:, 0], cube_points
    )


def _read_summary(path: Path) -> tuple[NestedRun, list[str]]:
    """Return the run and its parameter names from info/results.json, if that exists."""
    summary_path = path.resolve().parent.parent / "info" / "results.json"
    if not summary_path.is_file():
        return NestedRun("UltraNest"), []
    try:
        summary = json.loads(read_sidecar_file(summary_path))
        run = NestedRun("UltraNest", float(summary["logz"]), float(summary["logzerr"]))
        return run, [str(name) for name in summary["paramnames"]]
    except (KeyError, OverflowError, RecursionError, TypeError, ValueError) as error:
        raise InputError(f"{summary_path} is truncated or corrupt ({error}).") from error
