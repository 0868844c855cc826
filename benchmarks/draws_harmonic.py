"""The `harmonic` package, for benchmarks/draws.py, which runs this file in another environment.

Each argument is an npz file of draws. Each line of output is a log Z and its CPU seconds.
"""

import sys
import time
from contextlib import redirect_stdout

import harmonic
import numpy as np


def estimate_log_z(values, log_density):
    d = values.shape[1]
    chains = harmonic.Chains(d)
    chains.add_chains_3d(values.reshape(40, -1, d), log_density.reshape(40, -1))
    training, held_out = harmonic.utils.split_data(chains, training_proportion=0.5)
    flow = harmonic.model.RQSplineModel(d, standardize=True, temperature=0.8)
    flow.fit(training.samples, epochs=20)
    evidence = harmonic.Evidence(held_out.nchains, flow)
    evidence.add_chains(held_out)
    return -evidence.ln_evidence_inv


if __name__ == "__main__":
    for path in sys.argv[1:]:
        with np.load(path) as file, redirect_stdout(sys.stderr):
            start = time.process_time()
            log_z = estimate_log_z(file["values"], file["log_density"])
        print(float(log_z), time.process_time() - start, flush=True)
