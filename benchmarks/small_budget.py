"""Accuracy, cost and calibration of `assume_unimodal=True` on applied models.

    python -m benchmarks.small_budget [--seeds 36] [--only MODEL ...] [--results FILE]
        [--peers PyVBMC] [--baseline SCRIPT] [--peer-seeds 3] [--default-method]

The budget is 60 (d + 2) evaluations up to d = 10, and 150 (d + 2) above. A peer gets as many
evaluations as marglik used with the same seed. If it stops earlier, marglik is run again with the
peer's count as its budget. Seeds below 3000 were used for tuning. With `--results`, finished runs
are appended to a JSON Lines file, and a rerun skips them.
"""

import argparse
import itertools
import json
import time
from pathlib import Path

import numpy as np

import marglik as ml
from benchmarks.small_budget_models import HELD_OUT_MODELS, MODELS, build_model
from benchmarks.small_budget_peers import PEERS, load_baseline

FIRST_SEED = 3000
TARGET_SE = 0.1
REFERENCE_OPTIONS = {"target_se": 0.0015, "max_evaluations": 10**7}


def run_marglik(name, seed, **options):
    prior, log_likelihood = build_model(name)
    model = ml.Model(log_likelihood, prior, vectorized=True)
    start = time.process_time()
    try:
        # Each model has its own random numbers, so that the runs are independent.
        rng = 100 * seed + list(MODELS).index(name)
        result = ml.evidence(model, rng=rng, progress=False, **options)
    except ml.UnreliableEstimate as error:
        result = error.estimate
    return {
        "log_z": result.log_z,
        "se": result.se,
        "evaluations": result.n_evaluations,
        "failed": [check.name for check in result.checks if not check.passed],
        "seconds": time.process_time() - start,
    }


class ResultStore:
    """Runs by (method, model, seed), optionally backed by a JSON Lines file."""

    def __init__(self, path):
        self.path = path
        lines = path.read_text().splitlines() if path and path.exists() else []
        self.records = {tuple(key): record for key, record in map(json.loads, lines)}

    def get_or_run(self, key, function, *arguments, **options):
        if key not in self.records:
            self.records[key] = function(*arguments, **options)
            if self.path:
                with self.path.open("a") as file:
                    print(json.dumps([key, self.records[key]]), file=file)
        return self.records[key]

    def select_runs(self, method, name):
        return {key[2]: run for key, run in self.records.items() if key[:2] == (method, name)}


def run_peer(peer, name, seed, own_run):
    """Return the peer's log Z and evaluation count, and marglik's run with that many or fewer."""
    prior, log_likelihood = build_model(name)
    sizes = []

    def count_evaluations(parameters):
        sizes.append(len(parameters))
        return log_likelihood(parameters)

    with np.errstate(all="ignore"):
        log_z = float(peer(prior, count_evaluations, own_run["evaluations"], seed))
    if sum(sizes) < 0.95 * own_run["evaluations"]:
        options = {"target_se": TARGET_SE, "max_evaluations": sum(sizes), "assume_unimodal": True}
        own_run = run_marglik(name, seed, **options)
    return {"log_z": log_z, "evaluations": sum(sizes), "marglik": own_run}


def compute_rmse(errors):
    return float(np.sqrt(np.mean(np.square(errors))))


def print_report(store, names):
    columns = "model, d, runs, raised, median evaluations, median se, se ≤ 0.1, within 2 se, "
    columns += "max error / se, RMSE, ms per evaluation"
    header = columns.split(", ")
    print("| " + " | ".join(header) + " |\n" + "|---" * len(header) + "|")
    scores = {}
    for name in names:
        reference = store.records["reference", name, 0]
        runs = list(store.select_runs("marglik", name).values())
        reliable = [run for run in runs if not run["failed"]]
        errors = np.array([run["log_z"] - reference["log_z"] for run in reliable])
        ses = np.array([run["se"] for run in reliable])
        scores[name] = np.abs(errors) / np.hypot(ses, reference["se"])
        cells = [
            name + "*" * (name in HELD_OUT_MODELS),
            len(build_model(name)[0]),
            len(runs),
            len(runs) - len(reliable),
            f"{np.median([run['evaluations'] for run in runs]):.0f}",
            f"{np.median(ses):.3f}",
            np.sum(ses <= TARGET_SE),
            np.sum(scores[name] < 2),
            f"{scores[name].max(initial=0):.1f}",
            f"{compute_rmse(errors):.2g}",
            f"{np.median([1000 * run['seconds'] / run['evaluations'] for run in runs]):.1f}",
        ]
        print("| " + " | ".join(map(str, cells)) + " |")
    for label, group in ("All", names), ("Held out (*)", HELD_OUT_MODELS.keys() & names):
        if group:
            pooled = np.concatenate([scores[name] for name in group])
            print(
                f"{label}: {len(pooled)} reliable runs, {np.mean(pooled < 2):.1%} within 2 se, "
                f"largest error {pooled.max():.1f} se"
            )


def print_peer_report(store, names, labels):
    print("| peer | model | runs | median evaluations | peer's RMSE | marglik's RMSE | raised |")
    for label, name in itertools.product(labels, names):
        runs, reference = (
            store.select_runs(label, name).values(),
            store.records["reference", name, 0],
        )
        own_runs = [run["marglik"] for run in runs if not run["marglik"]["failed"]]
        peer_rmse, own_rmse = (
            compute_rmse([run["log_z"] - reference["log_z"] for run in group] or np.nan)
            for group in (runs, own_runs)
        )
        count = np.median([run["evaluations"] for run in runs])
        cells = f"{count:.0f} | {peer_rmse:.2g} | {own_rmse:.2g} | {len(runs) - len(own_runs)}"
        print(f"| {label} | {name} | {len(runs)} | {cells} |")


def print_default_method_report(store, names):
    print("| model | evaluations without assume_unimodal | error | se |")
    for name in names:
        key, reference = ("default", name, FIRST_SEED), store.records["reference", name, 0]
        run = store.get_or_run(key, run_marglik, name, FIRST_SEED, target_se=TARGET_SE)
        error = run["log_z"] - reference["log_z"]
        print(f"| {name} | {run['evaluations']:,} | {error:.3f} | {run['se']:.3f} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=36)
    parser.add_argument("--only", nargs="+", choices=list(MODELS), default=list(MODELS))
    parser.add_argument("--results", type=Path)
    parser.add_argument("--baseline", type=Path)
    parser.add_argument("--peers", nargs="+", choices=list(PEERS), default=[])
    parser.add_argument("--default-method", action="store_true")
    parser.add_argument("--peer-seeds", type=int, default=3)
    arguments = parser.parse_args()
    peers = {"baseline": load_baseline(arguments.baseline)} if arguments.baseline else {}
    peers |= {label: PEERS[label] for label in arguments.peers}
    store = ResultStore(arguments.results)
    for name in arguments.only:
        store.get_or_run(("reference", name, 0), run_marglik, name, 0, **REFERENCE_OPTIONS)
    for seed in range(FIRST_SEED, FIRST_SEED + arguments.seeds):
        for name in arguments.only:
            d = len(build_model(name)[0])
            options = {
                "target_se": TARGET_SE,
                "max_evaluations": (60 if d <= 10 else 150) * (d + 2),
            }
            run = store.get_or_run(
                ("marglik", name, seed), run_marglik, name, seed, assume_unimodal=True, **options
            )
            for label, peer in peers.items() if seed < FIRST_SEED + arguments.peer_seeds else ():
                store.get_or_run((label, name, seed), run_peer, peer, name, seed, run)
    print_report(store, arguments.only)
    if peers:
        print_peer_report(store, arguments.only, peers)
    if arguments.default_method:
        print_default_method_report(store, arguments.only)


if __name__ == "__main__":
    main()
