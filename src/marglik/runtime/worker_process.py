"""The code that runs inside a worker, which caches each model that it receives."""

import gc
import os
import pickle
import platform
import random
import signal
import sys
import threading
import time
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from threadpoolctl import ThreadpoolController

from marglik.model.target import Target
from marglik.numerics.arrays import Array
from marglik.results.layout import Layout
from marglik.runtime.compilation import CompilationMonitor, CompilationRequired, current_monitor
from marglik.runtime.slices import Quantity, evaluate_with_timing

MAX_CACHED_MODELS = 4
THREAD_ENVIRONMENT_VARIABLES = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")


@dataclass(slots=True)
class CachedModel:
    """A model, and the process for which its random generators were last seeded."""

    target: Target
    seeded_pid: int | None = None


model_cache: dict[str, CachedModel] = {}
_model_cache_lock = threading.Lock()


@dataclass(frozen=True, slots=True)
class WorkerReply:
    """A slice's values, or the model's error, or neither if the worker must load or compile it."""

    worker: tuple[str, int]
    values: Array | None = None
    seconds: float = 0.0
    error: str | None = None
    derived_layout: Layout | None = None
    required_compilation: str | None = None  # its subject


def has_user_thread_settings() -> bool:
    return any(name in os.environ for name in THREAD_ENVIRONMENT_VARIABLES)


def limit_blas_threads() -> AbstractContextManager[object]:
    """Sums depend on the number of threads, so every process uses one unless the user set it."""
    if has_user_thread_settings():
        return nullcontext()
    limit: AbstractContextManager[object] = _get_threadpool_controller(len(sys.modules)).limit(
        limits=1, user_api="blas"
    )
    return limit


@lru_cache(maxsize=1)
def _get_threadpool_controller(n_modules: int) -> ThreadpoolController:
    """Finding the loaded libraries takes milliseconds, so look again only after an import."""
    return ThreadpoolController()


def evaluate_slice(
    token: str,
    payload: bytes | None,
    quantity: Quantity,
    points: Array,
    serial: int,
    may_compile: bool = True,
) -> WorkerReply:
    """Evaluate one slice. `serial` keeps Dask from answering a retry out of its cache.

    Without `may_compile` a compilation is only announced, so that the caller can stop its clock.
    """
    worker = platform.node(), os.getpid()
    try:
        # Loading may import a module that builds a model, and must not be interrupted.
        target = _load_model(token, payload)
        if target is None:
            return WorkerReply(worker)
        with current_monitor.set(CompilationMonitor(is_permitted=may_compile)):
            values, seconds = evaluate_with_timing(target, quantity, points.copy())
        return WorkerReply(worker, values, seconds, derived_layout=target.derived_layout)
    except CompilationRequired as required:
        return WorkerReply(worker, required_compilation=str(required))
    except Exception as error:
        # As text, since a user's exception may not survive pickling.
        return WorkerReply(worker, error=f"{type(error).__name__}: {error}")


def _load_model(token: str, payload: bytes | None) -> Target | None:
    with _model_cache_lock:
        if token not in model_cache and payload is not None:
            model_cache[token] = CachedModel(pickle.loads(payload))
            limit_blas_threads()
            for old in list(model_cache)[:-MAX_CACHED_MODELS]:
                del model_cache[old]
        if (cached := model_cache.get(token)) is None:
            return None
        if cached.target.noisy and cached.seeded_pid != os.getpid():
            _reseed_generators()
            cached.seeded_pid = os.getpid()
        return cached.target


def _reseed_generators() -> None:
    """Make a noisy likelihood's estimates independent of those of the other workers.

    Its generator may have been pickled, forked or seeded at import, so every one is reseeded.
    """
    for value in gc.get_objects():
        if issubclass(type(value), np.random.BitGenerator):
            value.state = type(value)().state
        elif issubclass(type(value), random.Random):
            value.seed()


def initialize_worker(parent: int) -> None:
    """Prepare a process of the local pool."""
    # Ctrl-C reaches the whole process group, and the parent ends its workers.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # What a model prints must not mix with the results.
    sys.stdout = sys.stderr
    threading.Thread(target=_exit_with_parent, args=(parent,), daemon=True).start()


def _exit_with_parent(parent: int) -> None:
    """Exit once the parent has died, since after SIGKILL it cannot stop its workers."""
    while os.getppid() == parent:
        time.sleep(0.5)
    os._exit(1)
