"""Run batches on as many threads as the GIL lets them use."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

import numpy as np
import psutil

from covary.backend.arrays import Floats
from covary.execution.blas_threads import limit_thread_openmp

_INITIAL_THREAD_COUNT, _RAMP_SECONDS, _MIN_BUSY_FRACTION = 2, 0.02, 0.8
"""The threads double after each such interval in which they were busy for this fraction."""
_MEASUREMENT_SECONDS = 0.15
"""The final number of threads runs for this long before its CPU utilisation is evaluated."""
_MAX_IDLE_FRACTION = 0.15
"""Threads that leave the cores idle for longer are contending for the GIL."""


def _read_clocks() -> Floats:
    """Return the wall time, the CPU time of this process, and the idle time of all cores."""
    return np.array([time.perf_counter(), time.process_time(), psutil.cpu_times().idle])


class ThreadRamp:
    """The outputs of `batches` in order. Threads are added only while the others stay busy.

    A thread that waits for the GIL also slows those that hold it, so more would be slower.
    """

    def __init__(
        self, task: Callable[[range], Any], batches: Sequence[range], max_thread_count: int
    ) -> None:
        self.thread_count = min(_INITIAL_THREAD_COUNT, max_thread_count)
        self._task, self._unsubmitted, self._max_count = task, deque(batches), max_thread_count
        # joblib's threads poll for results, which would add 10 ms to each of many short loops.
        self._pool = ThreadPoolExecutor(max_thread_count, initializer=limit_thread_openmp)
        self.done_count = 0
        self._restart_measurement()
        self._interval_start = self._start_clocks[:2]

    @property
    def unsubmitted_count(self) -> int:
        """The number of batches that `stop_submitting` would leave to the caller."""
        return len(self._unsubmitted)

    def __iter__(self) -> Iterator[Any]:
        pending: deque[Future[Any]] = deque()
        while True:
            running = [future for future in pending if not future.done()]
            count = 2 * self._max_count - len(pending)
            if is_limited := self.thread_count < self._max_count:
                count = max(0, min(count, self.thread_count - len(running)))
            added = [
                self._pool.submit(self._task, self._unsubmitted.popleft())
                for _ in range(min(count, self.unsubmitted_count))
            ]
            pending += added
            if not pending:
                return
            if pending[0].done() or not is_limited:
                output = pending.popleft().result()
                self.done_count += 1
                # The first batches import modules and fill caches, while the other thread waits.
                if self.done_count <= _INITIAL_THREAD_COUNT:
                    self._restart_measurement()
                yield output
            else:
                wait(running + added, _RAMP_SECONDS, FIRST_COMPLETED)
            if is_limited:
                self._add_threads_if_busy()

    def _add_threads_if_busy(self) -> None:
        clocks = np.array([time.perf_counter(), time.process_time()])
        seconds, used_seconds = clocks - self._interval_start
        if seconds < _RAMP_SECONDS:
            return
        self._interval_start = clocks
        if used_seconds >= _MIN_BUSY_FRACTION * self.thread_count * seconds:
            self.thread_count = min(2 * self.thread_count, self._max_count)
            self._restart_measurement()

    def _restart_measurement(self) -> None:
        self._start_clocks, self._start_done_count = _read_clocks(), self.done_count

    def estimate_batch_seconds(self) -> float | None:
        """Return the wall time per batch, or None until `thread_count` has been constant enough.

        `has_contention` is meaningful only if this is not None.
        """
        seconds = float(time.perf_counter() - self._start_clocks[0])
        batch_count = self.done_count - self._start_done_count
        is_stable = seconds > _MEASUREMENT_SECONDS and batch_count >= self.thread_count
        return seconds / batch_count if is_stable else None

    def has_contention(self) -> bool:
        """Return whether cores are idle, which they would not be if other programs shared them."""
        seconds, used_seconds, idle_seconds = _read_clocks() - self._start_clocks
        capacity = self._max_count * seconds
        return bool(min(capacity - used_seconds, idle_seconds) > _MAX_IDLE_FRACTION * capacity)

    def stop_submitting(self) -> None:
        """End the iteration after the batches that have been submitted."""
        self._unsubmitted.clear()

    def close(self) -> None:
        """Cancel the batches that have not started."""
        self._pool.shutdown(wait=False, cancel_futures=True)
