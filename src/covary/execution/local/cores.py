"""Run batches on local cores: in threads, or in processes if the threads contend for the GIL."""

import os
import pickle
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing
from pathlib import Path
from secrets import token_hex
from threading import Thread
from typing import Any

import cloudpickle
import numpy as np
from joblib import Parallel, delayed

from covary.core.memory import get_memory_limit
from covary.execution.blas_threads import limit_to_one_thread
from covary.execution.local.threads import ThreadRamp

_PROCESS_STARTUP_SECONDS = 2.0
"""The time that processes must save to justify starting them."""
_PAST_WORK_WEIGHT = 0.5
"""The seconds of future contended work that each second of finished contended work predicts."""
_MIN_REMAINING_SECONDS = 0.3
"""The duration of remaining work that justifies sending a task to processes."""
_PROCESS_IDLE_SECONDS = 280.0
"""The time for which idle worker processes remain available."""
_TRANSFER_BYTES_PER_SECOND = 50 * 10**6
_PROCESS_BYTES = 400 * 10**6
_PAYLOAD_COPY_COUNT = 4

_worker_tasks: dict[str, Callable[[range], Any]] = {}
"""In a worker process, the task of the current loop."""


class _ContentionTimer:
    """The contended work that recent loops predict. Many short loops can justify processes."""

    def __init__(self) -> None:
        self._seconds, self._last_update_time = 0.0, 0.0

    def get_seconds(self) -> float:
        return (
            self._seconds
            if time.monotonic() < self._last_update_time + _PROCESS_IDLE_SECONDS
            else 0.0
        )

    def add_seconds(self, seconds: float) -> None:
        self._seconds, self._last_update_time = self.get_seconds() + seconds, time.monotonic()


_contention_timer = _ContentionTimer()


def _exit_with_parent(parent_pid: int) -> None:
    """Exit when the parent process does, so that a killed command leaves no workers running."""
    while os.getppid() == parent_pid:
        time.sleep(1)
    os._exit(1)


def _run_in_process(task_id: str, working_directory: Path, payload: Any, batch: range) -> Any:
    if not _worker_tasks:
        Thread(target=_exit_with_parent, args=[os.getppid()], daemon=True).start()
    if task_id not in _worker_tasks:
        os.chdir(working_directory)  # a reused worker may be in another directory
        _worker_tasks.clear()
        _worker_tasks[task_id] = pickle.loads(bytearray(payload))
    with limit_to_one_thread():
        return _worker_tasks[task_id](batch)


def can_transfer_bytes(byte_count: int, worker_count: int, seconds: float) -> bool:
    """Return whether processes with a copy of `byte_count` bytes fit in memory and in `seconds`."""
    required_bytes = worker_count * (_PROCESS_BYTES + _PAYLOAD_COPY_COUNT * byte_count)
    return (
        required_bytes < get_memory_limit() / 2
        and byte_count < _TRANSFER_BYTES_PER_SECOND * seconds
    )


def serialize_task(task: Callable[..., Any], worker_count: int, remaining_seconds: float) -> Any:
    """Return `task` as a byte array, which joblib shares through one memory-mapped file.

    Return None if it cannot be pickled, or is too large for the memory or `remaining_seconds`.
    """
    buffers: list[pickle.PickleBuffer] = []
    try:
        byte_count = len(cloudpickle.dumps(task, 5, buffer_callback=buffers.append))
        byte_count += sum(buffer.raw().nbytes for buffer in buffers)
        is_feasible = can_transfer_bytes(byte_count, worker_count, remaining_seconds)
        return np.frombuffer(cloudpickle.dumps(task, 5), np.uint8) if is_feasible else None
    except (pickle.PicklingError, TypeError, AttributeError, ValueError, RuntimeError):
        return None


def run_on_cores(
    task: Callable[[range], Any], batches: list[range], worker_count: int, is_portable: bool
) -> Iterator[Any]:
    """Yield the outputs of `batches` in order. An `is_portable` task has no side effects."""
    if worker_count == 1:
        with limit_to_one_thread():
            yield from map(task, batches)
        return
    start, threads = time.perf_counter(), ThreadRamp(task, batches, worker_count)
    payload, has_contention = None, False
    # Processes divide the duration of contended work by `worker_count`, and save only the rest.
    break_even_seconds = _PROCESS_STARTUP_SECONDS / (1 - 1 / worker_count)
    # A warning filter set inside a thread would outlive it, since threads restore each other's.
    with limit_to_one_thread(), warnings.catch_warnings(), closing(threads):
        for output in threads:
            yield output
            # During the last batches, cores are idle for lack of work.
            is_saturated = len(batches) - threads.done_count >= worker_count
            if is_portable and is_saturated and (seconds := threads.estimate_batch_seconds()):
                has_contention = threads.has_contention()
                remaining_seconds = seconds * threads.unsubmitted_count
                is_worthwhile = (
                    _contention_timer.get_seconds() + remaining_seconds > break_even_seconds
                    and remaining_seconds > _MIN_REMAINING_SECONDS
                    and threads.unsubmitted_count > 1
                )
                if has_contention and is_worthwhile:
                    payload = serialize_task(task, worker_count, remaining_seconds)
                    is_portable = False
                    if payload is not None:
                        threads.stop_submitting()
    if has_contention:
        predicted_seconds = _PAST_WORK_WEIGHT * (time.perf_counter() - start)
        _contention_timer.add_seconds(predicted_seconds if payload is None else break_even_seconds)
    if remaining_batches := batches[threads.done_count :]:
        processes = Parallel(worker_count, backend="loky", return_as="generator")
        task_id = token_hex(8)
        directory = Path.cwd()
        yield from processes(
            delayed(_run_in_process)(task_id, directory, payload, batch)
            for batch in remaining_batches
        )
