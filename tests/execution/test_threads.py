"""Threads are added while they stay busy, and their outputs keep the order of the batches."""

import time
from contextlib import closing
from threading import Lock

import pytest

from covary.execution.local.threads import ThreadRamp

BATCHES = [range(index, index + 1) for index in range(60)]


@pytest.mark.parametrize(("busy_core_count", "expected_count"), [(1, 2), (3, 4), (100, 12)])
def test_threads_double_until_some_are_idle(monkeypatch, busy_core_count, expected_count):
    monkeypatch.setattr("time.process_time", lambda: busy_core_count * time.perf_counter())
    lock, running_counts = Lock(), [0]

    def run_task(batch):
        with lock:
            running_counts.append(running_counts[-1] + 1)
        time.sleep(0.004 * (1 + batch.start % 5))
        with lock:
            running_counts.append(running_counts[-1] - 1)
        return batch.start

    with closing(ThreadRamp(run_task, BATCHES, 12)) as threads:
        assert list(threads) == list(range(60))
    assert threads.thread_count == expected_count
    assert expected_count / 2 < max(running_counts) <= expected_count


def test_submitted_batches_finish_after_submission_stops():
    outputs = []
    with closing(ThreadRamp(lambda batch: batch.start, BATCHES, 4)) as threads:
        for output in threads:
            outputs.append(output)
            threads.stop_submitting()
    assert 2 <= len(outputs) <= 8
    assert outputs == list(range(len(outputs)))
