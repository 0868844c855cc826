"""Kill each route of `evidence` with SIGKILL, resume it, and compare with an uninterrupted run.

    python -m benchmarks.resumption [ROUTE ...] [--seed N] [--workers N]

Without workers a run is killed at 30% and at 70% of its checkpoint's final size, and with workers
at 50%. Each kill leaves a partial record. The exit status is 1 if any result differs.
"""

import argparse
import hashlib
import os
import signal
import sys
import tempfile
from pathlib import Path
from unittest.mock import Mock

import numpy as np
from scipy import stats

import marglik as ml
from benchmarks.hamiltonian import make_skewed
from benchmarks.problems.hierarchical import build_groups
from benchmarks.problems.problem import log_normal
from benchmarks.processes import import_marglik_modules, run_forked
from marglik.methods import hierarchical
from marglik.storage.journal import Journal


def build_symmetric_route():
    wavelengths = np.linspace(0, 100, 60)

    def compute_spectrum(amplitude, center):
        profiles = np.exp(-0.5 * ((wavelengths - center[..., None]) / 3) ** 2)
        return (amplitude[..., None] * profiles).sum(axis=-2)

    data = compute_spectrum(np.array([5.0, 3]), np.array([30.0, 62]))
    data += np.random.default_rng(0).normal(size=60)
    prior = {"amplitude": stats.norm([0, 0], 5), "center": stats.uniform([0, 0], 100)}
    model = ml.Model(lambda **x: log_normal(data - compute_spectrum(**x)), prior, vectorized=True)
    return {"model": model, "target_se": 0.04}


def build_unimodal_route():
    model = ml.Model(lambda x: -4 * np.sum(np.exp(x - 1) - x), [stats.norm()] * 3)
    return {"model": model, "assume_unimodal": True, "target_se": 0.1, "max_evaluations": 400}


def build_bridge_route():
    """A thin, curved ridge with few draws, on which the bridge adapts its proposal."""
    noise = np.random.default_rng(0).normal(size=(400, 2))
    x = noise[:, :1]
    draws = np.hstack([x, np.sin(2 * x) + 0.03 * noise[:, 1:]])

    def compute_log_density(x):
        return log_normal(x[:, :1]) + log_normal(x[:, 1:] - np.sin(2 * x[:, :1]), 0.03)

    model = ml.Model.from_log_density(compute_log_density, 2, normalized=True, vectorized=True)
    return {"model": model, "draws": draws}


def build_discrete_route():
    counts = np.array([4, 5, 2, 6, 3, 1, 0, 2, 1, 0])

    def compute_log_likelihood(switch, rate):
        rates = np.where(np.arange(10) < switch[:, None], rate[:, :1], rate[:, 1:])
        return (counts * np.log(rates) - rates).sum(axis=1)

    prior = {"switch": stats.randint(1, 10), "rate": stats.gamma([2, 2], scale=2)}
    return {"model": ml.Model(compute_log_likelihood, prior, vectorized=True)}


def build_hierarchical_route():
    return {"model": build_groups("poisson", 50, 1, is_centered=True).model}


def build_hamiltonian_route():
    """Disables the hierarchical method, whose failure would otherwise take most of the time."""
    hierarchical.iter_preparations = Mock(side_effect=hierarchical.NonNormalModel)
    return {"model": make_skewed(44), "target_se": 0.05}


def build_jax_route():
    import jax.numpy as jnp

    return {"model": ml.from_jax(lambda x: -4 * jnp.sum(jnp.exp(x - 1) - x), [stats.norm()] * 4)}


ROUTES = {
    "symmetries": build_symmetric_route,
    "unimodal": build_unimodal_route,
    "bridge": build_bridge_route,
    "discrete": build_discrete_route,
    "hierarchical": build_hierarchical_route,
    "hamiltonian": build_hamiltonian_route,
    "jax": build_jax_route,
}


def run_route(name, seed, path, workers=1, max_bytes=None):
    """Return the result's fields. At a file size of `max_bytes`, kill the process group."""
    os.setpgid(0, 0)
    write = Journal._write

    def write_until_limit(journal, content):
        remaining = max_bytes - path.stat().st_size
        write(journal, content[: max(remaining, 0)])
        if len(content) > remaining:
            os.killpg(0, signal.SIGKILL)

    if max_bytes is not None:
        Journal._write = write_until_limit
    options = {"rng": seed, "checkpoint": path, "workers": workers, "progress": False}
    try:
        z = ml.evidence(**ROUTES[name](), **options)
    except ml.UnreliableEstimate as error:
        z = error.estimate
    names = ("method", "n_evaluations", "log_z", "se", "notes", "checks")
    fields = {key: repr(getattr(z, key)) for key in names}  # as text, NaN equals itself
    return fields | {"draws": z.draws and hashlib.sha256(z.draws.values.tobytes()).hexdigest()}


def compare_resumed_runs(name, seed, directory, worker_counts):
    """Return the uninterrupted result, and for each worker count the fields that differ."""
    expected = run_forked(run_route, name, seed, directory / name)
    size, differences = (directory / name).stat().st_size, {}
    for workers in worker_counts:
        path = directory / f"{name}_{workers}"
        for fraction in (0.3, 0.7) if workers == 1 else (0.5,):
            max_bytes = int(fraction * size)
            run_forked(run_route, name, seed, path, workers, max_bytes)
            assert path.stat().st_size == max_bytes, "the run ended before the kill"
        resumed = run_forked(run_route, name, seed, path, workers) or {}
        differences[workers] = [key for key in expected if resumed.get(key) != expected[key]]
        if path.stat().st_size > 1.05 * size:  # recorded points were evaluated again
            differences[workers].append("checkpoint size")
    return expected, differences


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("routes", nargs="*", choices=ROUTES)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int, default=2, help="1 omits the runs with workers")
    options, status = parser.parse_args(), 0
    import_marglik_modules()
    with tempfile.TemporaryDirectory() as directory:
        for name in options.routes or ROUTES:
            expected, differences = compare_resumed_runs(
                name, options.seed, Path(directory), {1, options.workers}
            )
            print(f"{name}: {expected}\n  differences by worker count: {differences}", flush=True)
            status |= any(differences.values())
    return status


if __name__ == "__main__":
    sys.exit(main())
