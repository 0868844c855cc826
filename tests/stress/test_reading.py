"""Corrupt, misnamed and oversized files raise `InputError`, or are read correctly."""

import gzip
import shutil
import subprocess
import sys
from contextlib import suppress

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import marglik as ml
from marglik.cli.app import main
from marglik.families.summaries import summary
from marglik.tables import sources, table

X = np.random.default_rng(0).gamma(2, size=700).round(3)
TEXT = "\n".join(["x", *map(str, X)])


def write_workbook(path):
    book = openpyxl.Workbook()
    for cell in ["x", *X[:30]]:
        book.active.append([cell])
    book.save(path)


WRITERS = {
    "gzip": lambda path: path.write_bytes(gzip.compress(TEXT.encode())),
    "parquet": lambda path: pq.write_table(pa.table({"x": X}), path, write_page_checksum=True),
    "workbook": write_workbook,
    "summary": lambda path: ml.sufficient_statistics(X, "weibull", weights=X // 1).save(path),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_truncation_or_bit_flip_never_changes_the_result(kind, tmp_path):
    def fit_parameters():
        return ml.fit(ml.load(path) if kind == "summary" else path, "weibull").params

    path, rng = tmp_path / "file", np.random.default_rng(1)
    WRITERS[kind](path)
    content, expected = path.read_bytes(), fit_parameters()
    # Format metadata is at the start and the end of the file.
    for offset in [*rng.integers(len(content), size=40), *rng.integers(-500, 500, size=120)]:
        corrupted = bytearray(content)
        corrupted[offset] ^= 1 << rng.integers(8)
        path.write_bytes(corrupted if offset % 5 else content[:offset])
        with suppress(ml.InputError):
            assert fit_parameters() == expected


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("name", ["t.csv", "t.npz"])
def test_format_is_detected_from_the_content(kind, name, tmp_path):
    WRITERS[kind](tmp_path / name)
    assert main(["fit", str(tmp_path / name), "--family", "weibull"]) == 0


def test_wrong_file_kind_is_reported(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    ml.Evidence(1.0, 0.1).save("result")
    WRITERS["summary"](tmp_path / "sums")
    WRITERS["gzip"](tmp_path / "table")
    for line, cause in {
        "fit result --family gamma": "holds 'evidence'",
        "evidence sums": "holds 'summary'",
        "evidence table": "not a file that marglik saved",
        "fit sums table --family weibull": "does not mix with tables",
    }.items():
        assert main(line.split()) == 2 and cause in capsys.readouterr().err


@pytest.mark.parametrize(
    ("module", "limit", "read_file"),
    [
        (summary, "MAX_RETAINED_ROWS", lambda path: ml.fit(path, "weibull")),
        (table, "MAX_CELLS", table.read_table),
        (sources, "MAX_UNPACKED_BYTES", lambda path: ml.fit(path, "gamma")),
    ],
)
def test_input_over_a_limit_raises(module, limit, read_file, tmp_path, monkeypatch):
    WRITERS["parquet"](plain := tmp_path / "t.parquet")
    with (
        plain.open("rb") as source,
        gzip.open(compressed_path := tmp_path / "t.gz", "wb") as target,
    ):
        shutil.copyfileobj(source, target)
    monkeypatch.setattr(module, limit, 500)
    with pytest.raises(ml.InputError, match="over"):
        read_file(compressed_path)


MEMORY_LIMIT_SCRIPT = """
import re, resource, sys
import marglik.api.fit
from marglik.cli.app import main
used = int(re.search(r"VmSize:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
resource.setrlimit(resource.RLIMIT_AS, (used + 2**27, used + 2**27))
print([main(["fit", path, "--family", "gamma"]) for path in sys.argv[1:]])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads its size from /proc")
def test_huge_input_raises_under_a_memory_limit(tmp_path):
    """Each file unpacks to 1 GiB, and the process may take 128 MiB more than it starts with."""
    files = {
        "a line of over": (b"x\n", b"1"),
        "columns": (b"", b"1," * 2**15 + b"\n"),
        "stray quote": (b'x,y\n1,2\n"', b"a\n"),
        "Out of memory": (b"PAR1", b"\0"),
    }
    paths = [tmp_path / f"{number}.gz" for number in range(len(files))]
    for path, (start, unit) in zip(paths, files.values(), strict=True):
        path.write_bytes(gzip.compress(start) + gzip.compress(unit * (2**20 // len(unit))) * 2**10)
    process = subprocess.run(
        [sys.executable, "-c", MEMORY_LIMIT_SCRIPT, *paths], capture_output=True, text=True
    )
    assert process.stdout.strip() == "[2, 2, 2, 2]", process.stderr
    for cause, message in zip(files, process.stderr.splitlines(), strict=True):
        assert cause in message
