"""Real Dask and MPI pools reproduce a single-process run bit for bit."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import marglik as ml
from tests.runtime.models import assert_same_bits, normal_model

MPI_SCRIPT = """
import numpy as np
from mpi4py.futures import MPIPoolExecutor
from scipy import stats
import marglik as ml

if __name__ == "__main__":
    model = ml.Model(lambda x: -np.cosh(x - 1).sum(), [stats.norm()] * 3)
    with MPIPoolExecutor() as pool:
        print(ml.evidence(model, rng=0, executor=pool, workers=pool.num_workers).log_z)
"""


class UnpicklingRecorder:
    """Records the ID of each process that unpickles it."""

    def __init__(self, directory):
        self.directory = directory

    def __reduce__(self):
        def record_process(directory):
            with Path(directory, "arrivals").open("a") as file:
                print(os.getpid(), file=file)
            return []

        return record_process, (self.directory,)


def test_dask_run_survives_a_killed_worker(tmp_path):
    distributed = pytest.importorskip("distributed")
    calls, marker = UnpicklingRecorder(str(tmp_path)), tmp_path / "killed"

    def log_likelihood(x):
        calls.append(1)
        if len(calls) == 600 and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return -np.cosh(x - 1).sum()

    with (
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
        ) as cluster,
        distributed.Client(cluster) as client,
    ):
        result = ml.evidence(normal_model(log_likelihood), rng=0, executor=client.get_executor())
    assert marker.exists()
    process_ids = (tmp_path / "arrivals").read_text().split()
    assert len(process_ids) == len(set(process_ids)) >= 2
    assert_same_bits(result, ml.evidence(normal_model(lambda x: -np.cosh(x - 1).sum()), rng=0))


def test_mpi_pool_matches_a_serial_run(tmp_path):
    pytest.importorskip("mpi4py")
    if shutil.which("mpiexec") is None:
        pytest.skip("mpiexec is not on PATH")
    script = tmp_path / "job.py"
    script.write_text(MPI_SCRIPT)
    command = ["mpiexec", "-n", "3", sys.executable, "-m", "mpi4py.futures", script]
    printed = subprocess.run(command, capture_output=True, check=True, timeout=200).stdout
    serial_result = ml.evidence(normal_model(lambda x: -np.cosh(x - 1).sum()), rng=0)
    assert float(printed) == serial_result.log_z
