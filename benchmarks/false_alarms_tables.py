"""Measure how often the table reader's checks misfire on clean data.

    python -m benchmarks.false_alarms_tables [--repeats N] [CSV_DIRECTORY]

A false alarm is an error, a dropped row or a changed value. Each simulated table is written as
CSV, half of them with no final newline. The exit status is 1 if any rate reaches 1%.
"""

import argparse
import sys
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import numpy as np

from marglik import InputError
from marglik.tables.table import read_table

ROW_COUNTS = (3, 5, 8, 12, 20, 50, 200)
CHECKS = {
    "missing-value code": "missing-value code",
    "--decimal": "ambiguous number",
    "truncated": "truncation",
    "--keep-values": "level",
    "summary": "summary row",
    "sum of": "summary row",
}
# Each generator maps (rng, row count) to values, which are written in the format beside it.
VALUES: dict[str, tuple[Callable[..., np.ndarray], str]] = {
    "small integers": (lambda rng, n: rng.poisson(3, n), "d"),
    "Likert 1 to 5": (lambda rng, n: rng.integers(1, 6, n), "d"),
    "signed scores": (lambda rng, n: rng.integers(-10, 11, n), "d"),
    "percentages": (lambda rng, n: rng.integers(0, 101, n), "d"),
    "ages": (lambda rng, n: rng.integers(18, 100, n), "d"),
    "heavy-tailed counts": (lambda rng, n: rng.lognormal(3, 1.5, n).astype(int), "d"),
    "integer Cauchy": (lambda rng, n: (5 * rng.standard_cauchy(n)).astype(int), "d"),
    "reaction times": (lambda rng, n: rng.lognormal(6.3, 0.4, n).astype(int), "d"),
    "normal, 1 decimal": (lambda rng, n: rng.normal(50, 10, n).round(1), "g"),
    "prices, 3 decimals": (lambda rng, n: rng.uniform(1, 3, n), ".3f"),
    "prices, zeros trimmed": (lambda rng, n: rng.lognormal(1, 1.5, n).round(3), ".10g"),
    "Pareto, 2 decimals": (lambda rng, n: 1 + rng.pareto(1, n), ".2f"),
}
LABELS: dict[str, Callable[..., list[str] | None]] = {
    "none": lambda rng, n: None,
    "identifiers": lambda rng, n: [f"s{i}" for i in range(n)],
    "groups with blanks": lambda rng, n: list(rng.choice(["a", "b", ""], n, p=[0.45, 0.45, 0.1])),
    "Y and N": lambda rng, n: list(rng.choice(["Y", "N", "NA"], n, p=[0.45, 0.45, 0.1])),
    "ratings": lambda rng, n: list(rng.choice(["Good", "Average", "Poor"], n)),
    "states": lambda rng, n: list(rng.choice(["SD", "ND", "NE", "IA", "MN"], n)),
}


def classify_message(message: str) -> str:
    return next((check for key, check in CHECKS.items() if key in message), "other")


def find_false_alarm(path: Path, expected: list[float] | None = None) -> str | None:
    """Return the name of the check that misfires on the clean file at `path`, if any."""
    try:
        table = read_table(path)
        for name in table.names:
            table.get_numbers(name) if table.is_numeric(name) else table.get_levels(name)
        if any("other summary" in note for note in table.notes):
            return "summary row"
        if expected is not None and table.get_numbers("y").tolist() != expected:
            return "other"
    except InputError as error:
        return classify_message(str(error))
    return None


def simulate_tables(path: Path, repeat_count: int) -> dict[str, list[str | None]]:
    """Return the outcomes by kind of values and by kind of labels."""
    rng, outcomes = np.random.default_rng(0), dict[str, list[str | None]]()
    for value_kind, (draw_values, number_format) in VALUES.items():
        for label_kind, draw_labels in LABELS.items():
            for row_count in ROW_COUNTS * repeat_count:
                cells = [format(x, number_format) for x in draw_values(rng, row_count)]
                lines = ["y", *cells]
                if labels := draw_labels(rng, row_count):
                    lines = ["g,y", *map(",".join, zip(labels, cells, strict=True))]
                path.write_text("\n".join(lines) + "\n" * rng.integers(2))
                outcome = find_false_alarm(path, list(map(float, cells)))
                for key in ("all", f"values: {value_kind}", f"labels: {label_kind}"):
                    outcomes.setdefault(key, []).append(outcome)
    return dict(sorted(outcomes.items()))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv_directory", nargs="?", type=Path, help="real, clean CSV files")
    parser.add_argument("--repeats", type=int, default=20)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        outcomes = simulate_tables(Path(directory) / "table.csv", arguments.repeats)
    if arguments.csv_directory:
        paths = sorted(arguments.csv_directory.rglob("*.csv"))
        outcomes["real files"] = [find_false_alarm(path) for path in paths]
    highest_rate = 0.0
    for kind, results in outcomes.items():
        rates = {check: n / len(results) for check, n in Counter(results).items() if check}
        highest_rate = max([highest_rate, *rates.values()])
        listed = ", ".join(f"{check} {rate:.2%}" for check, rate in sorted(rates.items()))
        print(f"{kind:32}{len(results):7,}  {listed or 'none'}")
    return int(highest_rate >= 0.01)


if __name__ == "__main__":
    sys.exit(main())
