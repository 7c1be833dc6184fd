import os
import subprocess
import sys
import time
import tracemalloc
import warnings
from threading import Event, Lock, get_ident
from types import SimpleNamespace

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import covary
from covary.execution import run_as_job, run_batches, run_resamples
from covary.execution.local import cores, threads
from covary.execution.reducers import ListReducer


def test_warning_filters_set_in_threads_are_restored(monkeypatch):
    """The second thread enters its filter context during the first one's, and exits after it."""
    monkeypatch.setattr("joblib.cpu_count", lambda: 2)
    first_entered, second_entered, first_exited = Event(), Event(), Event()

    def run_task(batch):
        if batch.start == 0:
            with warnings.catch_warnings(action="ignore"):
                first_entered.set()
                assert second_entered.wait(10)
            first_exited.set()
        else:
            assert first_entered.wait(10)
            with warnings.catch_warnings(action="ignore"):
                second_entered.set()
                assert first_exited.wait(10)

    expected = list(warnings.filters)
    run_batches(run_task, 2, 1, 2, "")
    assert warnings.filters == expected


def measure_thread_counts(n_jobs):
    """Return the number of threads that ran batches, and the largest BLAS thread count."""

    def run_task(_):
        time.sleep(0.01)
        return get_ident(), max(pool["num_threads"] for pool in threadpool_info())

    thread_ids, blas_counts = zip(*run_batches(run_task, 12, 1, n_jobs, ""), strict=True)
    return len(set(thread_ids)), max(blas_counts)


@pytest.mark.parametrize("name", ["SLURM_CPUS_PER_TASK", "NSLOTS"])
def test_threads_stay_within_the_allocation(monkeypatch, name):
    monkeypatch.setattr("joblib.cpu_count", lambda: 64)
    monkeypatch.setattr("time.process_time", lambda: 64 * time.perf_counter())  # busy threads
    monkeypatch.setenv(name, "3")
    assert [measure_thread_counts(n_jobs) for n_jobs in (-1, 16, -2, 1)] == [
        (3, 1),
        (3, 1),
        (2, 1),
        (1, 1),
    ]
    with run_as_job(None, None, -2):
        assert measure_thread_counts(-2) == (2, 1)


def test_openmp_has_one_thread_in_each_worker_thread():
    """OpenMP reads its default from the environment, so the test needs a new process."""
    script = (
        "import joblib, sklearn.neighbors, threadpoolctl;"
        "from covary.execution import run_batches;"
        "joblib.cpu_count = lambda: 2;"
        "pools = threadpoolctl.ThreadpoolController().select(user_api='openmp');"
        "print(run_batches(lambda _: pools.info()[0]['num_threads'], 2, 1, 2, ''),"
        " pools.info()[0]['num_threads'])"
    )
    environment = os.environ | {"OMP_NUM_THREADS": "4"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.strip() == "[1, 1] 4"


def test_job_limits_blas_and_inner_loops_and_restores_the_limits(monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: 4)
    with threadpool_limits(2):
        expected = threadpool_info()
        with run_as_job(None, None, 1):
            assert max(pool["num_threads"] for pool in threadpool_info()) == 1
            assert measure_thread_counts(-1) == (1, 1)
        assert threadpool_info() == expected


def test_a_memory_budget_bounds_the_batches_and_changes_no_result(monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: 2)
    data, results, peak_bytes = covary.simulate(600, (60, 30), [0.6], random_state=0).data, [], []
    for memory in (None, "100MB"):
        tracemalloc.start()
        with covary.resources(memory=memory):
            results.append(covary.holdout(covary.CCA(2), data, n_resamples=100, random_state=0))
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    np.testing.assert_allclose(results[0].correlations, results[1].correlations, atol=1e-10)
    assert peak_bytes[1] < min(25e6, peak_bytes[0] / 3)
    with covary.resources(memory="0.1 GiB"), pytest.raises(covary.InputError, match="only 107 MB"):
        covary.permutation_test(covary.CCA(), data, n_resamples=10**6)


@pytest.mark.parametrize("size", ["lots", "8", -1, "8 GBs"])
def test_invalid_memory_budget_raises(size):
    with pytest.raises(covary.InputError, match="such as '8GB'"), covary.resources(memory=size):
        pass


@pytest.mark.parametrize("idle_core_count", [0, 1])
def test_gil_contention_switches_to_processes_if_a_core_is_idle(monkeypatch, idle_core_count):
    monkeypatch.setattr(
        "psutil.cpu_times", lambda: SimpleNamespace(idle=idle_core_count * time.perf_counter())
    )
    monkeypatch.setattr("joblib.cpu_count", lambda: 2)
    monkeypatch.setattr("covary.execution.local.threads._MEASUREMENT_SECONDS", 0.05)
    monkeypatch.setattr("covary.execution.local.cores._PROCESS_STARTUP_SECONDS", 0.1)
    outputs = run_resamples(
        lambda b: (sum(range(10**6)), b.start, os.getpid())[1:], ListReducer(), 80, 1, 2, ""
    )
    indices, pids = zip(*outputs, strict=True)
    assert indices == tuple(range(80)) and pids[0] == os.getpid()
    assert (pids[-1] != os.getpid()) == bool(idle_core_count)


def test_idle_cores_during_the_last_batch_are_not_contention(monkeypatch):
    timer = cores._ContentionTimer()
    monkeypatch.setattr(cores, "_contention_timer", timer)
    monkeypatch.setattr("psutil.cpu_times", lambda: SimpleNamespace(idle=time.perf_counter()))
    monkeypatch.setattr("covary.execution.local.threads._MEASUREMENT_SECONDS", 0.01)
    batches = [range(start, start + 1) for start in range(5)]
    outputs = cores.run_on_cores(lambda batch: time.sleep(0.02) or batch, batches, 2, True)
    assert (list(outputs), timer.get_seconds()) == (batches, 0)


def test_waiting_for_a_slow_first_batch_is_not_contention(monkeypatch):
    """The first batches of a loop can wait for an import, after which both cores are busy."""
    timer, clocks, lock = cores._ContentionTimer(), np.zeros(3), Lock()

    def advance_clocks(batch):
        is_importing = batch.start < 2
        time.sleep(0.002)
        with lock:
            clocks[:] += [1, 1, 1] if is_importing else [0.01, 0.02, 0]
        return batch

    monkeypatch.setattr(cores, "_contention_timer", timer)
    monkeypatch.setattr("covary.execution.local.threads._read_clocks", clocks.copy)
    fake_time = SimpleNamespace(perf_counter=lambda: clocks[0], process_time=lambda: clocks[1])
    monkeypatch.setattr(threads, "time", fake_time)
    batches = [range(start, start + 1) for start in range(40)]
    assert list(cores.run_on_cores(advance_clocks, batches, 2, True)) == batches
    assert timer.get_seconds() == 0


@pytest.mark.parametrize(
    ("worker_count", "past_seconds", "batch_count", "batch_seconds", "expected"),
    [
        (2, 0, 38, 0.1, False),
        (2, 0, 50, 0.1, True),
        (2, 1, 38, 0.1, True),
        (16, 0, 38, 0.1, True),
        (2, 0, 5, 10.0, False),  # four batches are already submitted
    ],
)
def test_processes_require_enough_contended_work(
    monkeypatch, worker_count, past_seconds, batch_count, batch_seconds, expected
):
    timer, requests = cores._ContentionTimer(), []
    timer.add_seconds(past_seconds)
    monkeypatch.setattr(cores, "_contention_timer", timer)
    monkeypatch.setattr(cores, "serialize_task", lambda *arguments: requests.append(arguments))
    monkeypatch.setattr(threads, "_RAMP_SECONDS", 100)
    monkeypatch.setattr(threads.ThreadRamp, "has_contention", lambda _: True)
    monkeypatch.setattr(threads.ThreadRamp, "estimate_batch_seconds", lambda _: batch_seconds)
    monkeypatch.setattr(
        cores, "time", SimpleNamespace(perf_counter=[7, 1].pop, monotonic=time.monotonic)
    )
    batches = [range(start, start + 1) for start in range(batch_count)]

    def run_batch(batch):
        time.sleep(0.005 * bool(batch.start))  # the first batch finishes first
        return batch

    assert list(cores.run_on_cores(run_batch, batches, worker_count, True)) == batches
    assert bool(requests) == expected
    assert timer.get_seconds() == past_seconds + (7 - 1) / 2
