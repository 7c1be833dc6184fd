"""Run batches on the workers of a Dask cluster."""

import ctypes
import os
import platform
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from functools import cache
from typing import Any

from joblib.parallel import get_active_backend

from covary.core.errors import InputError
from covary.core.validation import import_optional
from covary.core.version import __version__
from covary.execution.blas_threads import limit_thread_openmp, limit_to_one_thread

_TARGET_TASK_SECONDS = 0.3
_MAX_ATTEMPT_COUNT = 5
_QUEUED_TASKS_PER_THREAD = 3
_EXTRA_TASK_COUNT = 24
"""Dask drops a worker's copy of the data if few tasks wait for it, and would then send it again."""
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
"""The codes of two options of glibc's `mallopt`."""


def get_active_client() -> Any:
    """Return the client of joblib's Dask backend, or else the current client, or None."""
    if (distributed := sys.modules.get("distributed")) is None:
        return None
    if (client := getattr(get_active_backend()[0], "client", None)) is not None:
        return client
    try:
        client = distributed.Client.current()
    except ValueError:
        return None
    return None if client.asynchronous or client.status != "running" else client


def connect_to_scheduler(address: str) -> Any:
    """Return a client of the scheduler at `address`, which may be a Dask scheduler file."""
    distributed = import_optional("distributed", "cluster", "To use a cluster")
    try:
        if address.endswith(".json"):
            with open(address):  # noqa: PTH123 (Dask would wait indefinitely for the file)
                return distributed.Client(scheduler_file=address, timeout=10)
        return distributed.Client(address, timeout=10)
    except (OSError, ValueError) as error:
        raise InputError(f"No Dask scheduler answers at {address}: {error}") from None


class _TaskPayload:
    """A task with its data. Dask sends it as one opaque value."""

    def __init__(self, task: Callable[[range], Any]) -> None:
        self.task, self.version = task, __version__


@cache
def _keep_freed_memory() -> None:
    """Set glibc's allocator thresholds to the maxima that it would reach dynamically.

    Dask starts workers with a setting that maps and page-faults every temporary array again.
    """
    if os.environ.get("MALLOC_TRIM_THRESHOLD_") and platform.libc_ver()[0] == "glibc":
        for option, size in ((_M_MMAP_THRESHOLD, 2**25), (_M_TRIM_THRESHOLD, 2**26)):
            ctypes.CDLL(None).mallopt(option, size)


def _run_on_worker(payload: _TaskPayload, batches: list[range]) -> tuple[float, list[Any]]:
    if payload.version != __version__:
        raise InputError(
            f"A worker has covary {__version__}, but the client has {payload.version}."
        )
    _keep_freed_memory()
    start = time.perf_counter()
    with limit_to_one_thread(), limit_thread_openmp():
        outputs = [payload.task(batch) for batch in batches]
    return time.perf_counter() - start, outputs


class _TaskSubmitter:
    """Submit one loop's batches with retries. Dask itself reruns the tasks of a failed worker."""

    def __init__(self, client: Any, task: Callable[[range], Any]) -> None:
        self._client, self._payload = client, _TaskPayload(task)
        self._payload_future: Any = None
        self._thread_count, self._last_count_time = 1, 0.0
        self._retryable_errors = (CancelledError, OSError, sys.modules["distributed"].KilledWorker)

    def count_threads(self) -> int:
        if time.monotonic() > self._last_count_time + 1:
            self._thread_count = sum(self._client.nthreads().values())
            self._last_count_time = time.monotonic()
        return max(1, self._thread_count)

    def submit_batches(self, batches: list[range]) -> Any:
        """Return a future. The payload is sent again only if no worker still has it."""
        for attempts_left in range(_MAX_ATTEMPT_COUNT, 0, -1):
            try:
                if self._payload_future is None or self._payload_future.status != "finished":
                    self._client.wait_for_workers(1)
                    (self._payload_future,) = self._client.scatter(
                        [self._payload], broadcast=True, hash=False
                    )
                return self._client.submit(
                    _run_on_worker, self._payload_future, batches, pure=False
                )
            except self._retryable_errors as error:
                self._payload_future = None
                self._raise_or_wait(attempts_left, error)

    def wait_for_result(self, batches: list[range], future: Any) -> Any:
        for attempts_left in range(_MAX_ATTEMPT_COUNT, 0, -1):
            try:
                return future.result()
            except self._retryable_errors as error:
                self._raise_or_wait(attempts_left, error)
                future = self.submit_batches(batches)

    def _raise_or_wait(self, attempts_left: int, error: BaseException) -> None:
        if attempts_left == 1 or self._client.status != "running":
            raise InputError(
                f"Tasks repeatedly failed on the cluster. Check the workers' memory limit. {error}"
            ) from None
        time.sleep(0.2)  # until the scheduler has reported the lost data


def run_on_cluster(
    client: Any, task: Callable[[range], Any], batches: list[range]
) -> Iterator[Any]:
    """Yield the outputs of `batches` in order. Fast batches are grouped into one Dask task."""
    submitter = _TaskSubmitter(client, task)
    pending = deque[Any]()
    submitted_count = 0
    group_size = 1
    try:
        while pending or submitted_count < len(batches):
            while (
                submitted_count < len(batches)
                and len(pending)
                < _EXTRA_TASK_COUNT + _QUEUED_TASKS_PER_THREAD * submitter.count_threads()
            ):
                batch_group = batches[submitted_count : submitted_count + group_size]
                pending.append((batch_group, submitter.submit_batches(batch_group)))
                submitted_count += len(batch_group)
            seconds, outputs = submitter.wait_for_result(*pending.popleft())
            max_group_size = (len(batches) - submitted_count) // (
                _QUEUED_TASKS_PER_THREAD * submitter.count_threads()
            )
            group_size = max(
                1, min(int(_TARGET_TASK_SECONDS * len(outputs) / (seconds + 1e-6)), max_group_size)
            )
            yield from outputs
    finally:
        pending.clear()  # Dask cancels the tasks whose futures are released
