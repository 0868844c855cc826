"""Evaluate slices on an executor: the user's, or a pool of processes on this machine."""

import itertools
import logging
import math
import os
import secrets
import signal
import threading
import time
from collections import deque
from concurrent.futures import BrokenExecutor, Executor, Future, wait
from contextlib import ExitStack
from functools import cached_property
from queue import Empty, SimpleQueue

import cloudpickle
import loky
import numpy as np

from marglik.errors import InputError, MarglikError, Stopped
from marglik.model.target import Target
from marglik.numerics.arrays import Array
from marglik.runtime import worker_process
from marglik.runtime.compilation import track_compilation
from marglik.runtime.signals import override_signal_handler
from marglik.runtime.slices import (
    Quantity,
    SliceResults,
    SliceSizer,
    describe_points,
    make_timeout_error,
)
from marglik.runtime.worker_process import CachedModel

# An executor does not expose its worker count, and overestimating it costs little.
ASSUMED_WORKERS = 512
POLL_INTERVAL_SECONDS = 0.2
MAX_RESTARTS = 3
# By default, tasks time out after this long without any reply, or this multiple of the slowest.
MIN_TIMEOUT_SECONDS = 10.0
TIMEOUT_FACTOR = 20
# Each timeout multiplies the next by this, so that a point which is only slow gets to finish.
TIMEOUT_BACKOFF = 4
MAX_TIMEOUTS = 4
# Added to task_timeout until the first result shows how long workers take to start.
MAX_STARTUP_SECONDS = 60.0
# Added to the timeout while a worker compiles the model.
MAX_COMPILATION_SECONDS = 1800.0

_logger = logging.getLogger("marglik")


class _RepeatedCrash(Exception):
    """Worker processes died more than MAX_RESTARTS times."""


class ExecutorRunner:
    """Sends points to the workers, and the model only to workers that have not cached it."""

    # Shorter tasks are dominated by scheduling overhead.
    min_task_seconds = 0.02
    # A shared executor may keep tasks in its queue for any length of time.
    max_timeouts: float = math.inf

    def __init__(
        self,
        target: Target,
        executor: Executor,
        workers: int | None,
        task_timeout: float | None = None,
    ) -> None:
        self._target = target
        self._task_timeout = task_timeout
        self._slowest_seconds: float | None = None
        self._startup_seconds = 0.0
        self._executor = executor
        self._workers = workers or ASSUMED_WORKERS
        self._sizer = SliceSizer(target.vectorized)
        self._token = secrets.token_hex(16)
        self._serials = itertools.count()
        # Threads find the model here, so it need not even be picklable.
        worker_process.model_cache[self._token] = CachedModel(target, os.getpid())

    def close(self) -> None:
        worker_process.model_cache.pop(self._token, None)

    @cached_property
    def _payload(self) -> bytes:
        try:
            return bytes(cloudpickle.dumps(self._target))
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"The model cannot be sent to other processes ({error}). Open files, locks and "
                "connections inside the likelihood, or use workers=1."
            ) from error

    def run(self, quantity: Quantity, points: Array) -> SliceResults:
        pending: dict[Future[worker_process.WorkerReply], slice] = {}
        completed: SimpleQueue[Future[worker_process.WorkerReply]] = SimpleQueue()
        retries: deque[slice] = deque()
        # The pending task that carries the model, for each worker that has not cached it.
        model_transfers: dict[tuple[str, int], Future[worker_process.WorkerReply]] = {}
        compiling: set[Future[worker_process.WorkerReply]] = set()
        compilation = ExitStack()  # open while `compiling` is not empty
        start = n_timeouts = 0
        last_reply_time = time.monotonic()

        def submit(
            part: slice, payload: bytes | None = None, *, may_compile: bool = False
        ) -> Future[worker_process.WorkerReply]:
            future = self._submit(payload, quantity, points[part], may_compile)
            pending[future] = part
            future.add_done_callback(completed.put)
            return future

        try:
            while pending or retries or start < len(points):
                model_transfers = {
                    worker: task for worker, task in model_transfers.items() if task in pending
                }
                if compiling and not (compiling := compiling & pending.keys()):
                    compilation.close()
                while retries and not model_transfers:
                    submit(retries.popleft())
                while start < len(points) and len(pending) + len(retries) < 2 * self._workers:
                    # Slices shrink towards the end, so that the workers finish together.
                    size_hint = math.ceil((len(points) - start) / (3 * self._workers))
                    size = self._sizer.choose_size(size_hint, self.min_task_seconds)
                    submit(slice(start, start + size))
                    start += size
                try:
                    future = completed.get(timeout=POLL_INTERVAL_SECONDS)
                except Empty:
                    timeout = self._get_timeout(n_timeouts)
                    allowance = (
                        MAX_COMPILATION_SECONDS if compiling else self._get_startup_allowance()
                    )
                    if time.monotonic() - last_reply_time > timeout + allowance:
                        n_timeouts += 1
                        oldest = points[next(iter(pending.values()))]
                        description = describe_points(self._target, quantity, oldest)
                        self._report_timeout(description, timeout, n_timeouts)
                        retries.extend(self._split_parts(list(pending.values()), len(points)))
                        self._cancel_futures(list(pending))
                        pending.clear()
                        last_reply_time = time.monotonic()
                    yield slice(0, 0), np.empty(0)
                    continue
                if future not in pending:  # it timed out
                    continue
                try:
                    reply = self._get_reply(future)
                except _RepeatedCrash as crash:
                    unfinished = [points[part] for part in (*pending.values(), *retries)]
                    raise self._diagnose_crash(quantity, unfinished) from crash.__cause__
                part = pending.pop(future)
                elapsed, last_reply_time = time.monotonic() - last_reply_time, time.monotonic()
                if reply is not None and self._slowest_seconds is None:
                    # Restarted workers will need as long again to import and load the model.
                    self._startup_seconds += max(elapsed - reply.seconds, 0)
                if reply is None:
                    retries.append(part)
                elif reply.values is not None:
                    self._sizer.record_timing(len(reply.values), reply.seconds)
                    self._slowest_seconds = max(self._slowest_seconds or 0.0, reply.seconds)
                    if reply.derived_layout is not None and self._target.derived_layout is None:
                        self._target.derived_layout = reply.derived_layout
                    yield part, reply.values
                elif reply.error is not None:
                    raise self._make_worker_error(reply.error, quantity, points[part])
                elif reply.required_compilation is not None:
                    if not compiling:
                        compilation.enter_context(track_compilation(reply.required_compilation))
                    compiling.add(submit(part, may_compile=True))
                elif reply.worker in model_transfers:
                    retries.append(part)
                else:
                    model_transfers[reply.worker] = submit(part, self._payload)
        finally:
            compilation.close()
            self._cancel_futures(list(pending))

    def _get_timeout(self, n_timeouts: int) -> float:
        if self._task_timeout is not None:
            return self._task_timeout
        if self._slowest_seconds is None:
            return math.inf
        timeout = max(MIN_TIMEOUT_SECONDS, TIMEOUT_FACTOR * self._slowest_seconds)
        return float(timeout * TIMEOUT_BACKOFF**n_timeouts)

    def _get_startup_allowance(self) -> float:
        return MAX_STARTUP_SECONDS if self._slowest_seconds is None else self._startup_seconds

    def _report_timeout(self, description: str, timeout: float, n_timeouts: int) -> None:
        if n_timeouts >= (self.max_timeouts if self._task_timeout is None else 2):
            raise make_timeout_error(description, timeout)
        _logger.warning(
            "marglik: no worker replied for %.3g s; resubmitting the task at %s.",
            timeout,
            description,
        )

    def _split_parts(self, parts: list[slice], n_points: int) -> list[slice]:
        """One task for each scalar point, so that the next timeout identifies the point."""
        if self._target.vectorized:
            return parts
        return [slice(i, i + 1) for part in parts for i in range(n_points)[part]]

    def _diagnose_crash(self, quantity: Quantity, unfinished: list[Array]) -> MarglikError:
        return Stopped(
            f"Worker processes died {MAX_RESTARTS + 1} times, at no particular point. Memory may "
            "be insufficient: try fewer workers."
        )

    def _submit(
        self, payload: bytes | None, quantity: Quantity, points: Array, may_compile: bool
    ) -> Future[worker_process.WorkerReply]:
        arguments = self._token, payload, quantity, points, next(self._serials), may_compile
        try:
            return self._executor.submit(worker_process.evaluate_slice, *arguments)
        except Exception as error:
            # Report a failed submission like a failed task, so that one code path handles both.
            failed: Future[worker_process.WorkerReply] = Future()
            failed.set_exception(error)
            return failed

    def _get_reply(
        self, future: Future[worker_process.WorkerReply]
    ) -> worker_process.WorkerReply | None:
        """Return the worker's reply, or None if the slice must be resubmitted."""
        try:
            return future.result()
        except Exception as error:
            raise Stopped(f"The executor failed ({type(error).__name__}: {error}).") from error

    def _cancel_futures(self, futures: list[Future[worker_process.WorkerReply]]) -> None:
        for future in futures:
            future.cancel()

    def _make_worker_error(self, message: str, quantity: Quantity, points: Array) -> MarglikError:
        # Failing again here gives the user the real exception, with its traceback.
        getattr(self._target, quantity)(points)
        return InputError(
            f"The model works in this process but failed in a worker ({message}). Each worker "
            "needs the same packages, modules and files."
        )


class ProcessPoolRunner(ExecutorRunner):
    """A local process pool, which starts on first use and restarts after a worker crash."""

    min_task_seconds = 0.004
    max_timeouts = MAX_TIMEOUTS

    def __init__(self, target: Target, workers: int, task_timeout: float | None = None) -> None:
        super().__init__(target, Executor(), workers, task_timeout)
        self._tasks: set[Future[worker_process.WorkerReply]] | None = None
        self._restarts = 0
        self._earlier_threads = set(threading.enumerate())

    def close(self) -> None:
        self._stop_pool()
        super().close()

    def _start_pool(self) -> set[Future[worker_process.WorkerReply]]:
        threads = dict.fromkeys(worker_process.THREAD_ENVIRONMENT_VARIABLES, "1")
        # A likelihood that uses OpenMP gets an equal fraction of the cores.
        threads["OMP_NUM_THREADS"] = str(max(1, loky.cpu_count() // self._workers))
        environment = {} if worker_process.has_user_thread_settings() else threads
        # By default loky replaces a worker that grows by 300 MB, as loading a large model does.
        environment["LOKY_MAX_MEMORY_LEAK_SIZE"] = os.getenv("LOKY_MAX_MEMORY_LEAK_SIZE", "1e18")
        self._executor = loky.ProcessPoolExecutor(
            self._workers,
            initializer=worker_process.initialize_worker,
            initargs=(os.getpid(),),
            env=environment,
        )
        # The first task spawns the workers, which would otherwise print a traceback on a Ctrl-C
        # that came during their imports.
        with override_signal_handler(
            signal.SIGINT, signal.SIG_IGN, expected_handler=signal.default_int_handler
        ):
            self._executor.submit(int)
        return set()

    def _stop_pool(self) -> None:
        if self._tasks is not None:
            self._executor.shutdown(kill_workers=True)  # type: ignore[call-arg]
            self._tasks = None
            # loky does not join its feeder thread, which reports a leak if it outlives the exit.
            for thread in set(threading.enumerate()) - self._earlier_threads:
                if thread.name == "QueueFeederThread":
                    thread.join(POLL_INTERVAL_SECONDS)

    def _submit(
        self, payload: bytes | None, quantity: Quantity, points: Array, may_compile: bool
    ) -> Future[worker_process.WorkerReply]:
        if self._tasks is None:
            self._tasks = self._start_pool()
        future = super()._submit(payload, quantity, points, may_compile)
        self._tasks.add(future)
        return future

    def _get_reply(
        self, future: Future[worker_process.WorkerReply]
    ) -> worker_process.WorkerReply | None:
        if self._tasks is None or future not in self._tasks:
            # It went to a pool that has since broken.
            return None if future.exception() else future.result()
        self._tasks.remove(future)
        if not isinstance(future.exception(), BrokenExecutor):
            return super()._get_reply(future)
        self._restarts += 1
        if self._restarts > MAX_RESTARTS:
            raise _RepeatedCrash from future.exception()
        self._stop_pool()
        return None

    def _diagnose_crash(self, quantity: Quantity, unfinished: list[Array]) -> MarglikError:
        """Run the unfinished tasks one at a time. A repeated crash is caused by the model."""
        self._stop_pool()
        for points in unfinished:
            if not self._detect_crash(quantity, points):
                continue
            single_points = (points[i : i + 1] for i in range(len(points)))
            failing = next(
                (point for point in single_points if self._detect_crash(quantity, point)), None
            )
            if failing is None and len(points) > 1 and self._detect_crash(quantity, points):
                failing = points
            if failing is not None:
                description = describe_points(self._target, quantity, failing)
                return InputError(
                    f"The model crashes its process at {description}, "
                    "so a rerun would fail again. Fix the likelihood there, return -inf where the "
                    "parameters are impossible, or allow it more memory."
                )
        return super()._diagnose_crash(quantity, unfinished)

    def _detect_crash(self, quantity: Quantity, points: Array) -> bool:
        """Return whether evaluating `points`, with no other task running, kills the worker."""
        for payload in (None, self._payload):
            future = self._submit(payload, quantity, points, may_compile=True)
            timeout = self._get_timeout(1) + self._get_startup_allowance()
            wait([future], None if math.isinf(timeout) else timeout)
            if not future.done() or future.exception() is not None:
                has_crashed = future.done() and isinstance(future.exception(), BrokenExecutor)
                self._stop_pool()
                return has_crashed
            if future.result().values is not None:
                break
        return False

    def _cancel_futures(self, futures: list[Future[worker_process.WorkerReply]]) -> None:
        if futures:
            self._stop_pool()
