"""Small models with a known evidence, and a way to run the command line in another process."""

import subprocess
import sys
import time

import numpy as np
from scipy import stats

import marglik as ml

NDIM = 3
# Each of three N(0, 1) means has one observation 1 with unit variance.
LOG_Z = NDIM * stats.norm.logpdf(1, 0, np.sqrt(2))

MODEL_FILE = """
import os, signal, time
import numpy as np
from scipy import stats
import marglik as ml

calls = 0

def log_likelihood(x):
    global calls
    calls += 1
    if calls == int(os.environ.get("SIGNAL_AT", 0)):
        os.kill(int(os.environ.get("SIGNAL_TO", os.getpid())), int(os.environ["SIGNAL"]))
    return -0.5 * np.sum((x - 1) ** 2) - 1.5 * np.log(2 * np.pi)

model = ml.Model(log_likelihood, [stats.norm()] * 3)
"""


def log_likelihood(x, y=1.0):
    return -0.5 * np.sum((x - y) ** 2 + np.log(2 * np.pi), axis=-1)


def normal_model(function=log_likelihood, scale=1.0, **keywords):
    return ml.Model(function, [stats.norm(0, scale)] * NDIM, **keywords)


def interrupt():
    raise KeyboardInterrupt


def sleep_briefly():
    time.sleep(0.01)


class Counted:
    """The log-likelihood, counting its points, and failing or slowing once `after` are done."""

    def __init__(self, after=np.inf, then=interrupt):
        self.n, self.countdown, self.then = 0, float(after), then

    def __call__(self, x):
        if self.countdown <= 0:
            self.then()
        self.n += len(np.atleast_2d(x))
        self.countdown -= len(np.atleast_2d(x))
        return log_likelihood(x)


def assert_same_bits(a, b):
    assert (a.log_z, a.se, a.n_evaluations, a.seed) == (b.log_z, b.se, b.n_evaluations, b.seed)
    np.testing.assert_array_equal(a.draws.values, b.draws.values)


def marglik_process(*arguments, **keywords):
    command = [sys.executable, "-m", "marglik", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **keywords)
