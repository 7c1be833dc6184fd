"""The timers, command line and table format that the speed benchmarks share."""

import argparse
import multiprocessing
import resource
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import psutil

from benchmarks import patch_joblib_workers


def prepare_run(description, metric_name, tasks, peer="cca-zoo"):
    """Parse the command line and print the table header. Return the selected tasks and the seed.

    `tasks` maps each value of `--work` to a function.
    """
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--work", nargs="+", choices=tasks, default=list(tasks))
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    patch_joblib_workers()
    print(f"| Task | covary, s | {peer}, s | Speed-up | {metric_name}, covary / {peer} |")
    print("|---" * 5 + "|")
    return [tasks[name] for name in arguments.work], arguments.seed


def print_row(label, covary_seconds, peer_seconds, metric=""):
    """Print one row of the table whose header `prepare_run` printed."""
    cells = f"{covary_seconds:.3g} | {peer_seconds:.3g} | {peer_seconds / covary_seconds:.1f}x"
    print(f"| {label} | {cells} | {metric} |", flush=True)


def time_call(function, repeat_count=1):
    """Return the minimum seconds over `repeat_count` calls of `function`, and its last result."""
    seconds = []
    for _ in range(repeat_count):
        start, result = time.perf_counter(), function()
        seconds.append(time.perf_counter() - start)
    return min(seconds), result


def get_peak_megabytes():
    """Return the peak memory of this process, plus the current memory of its worker processes."""
    unit_bytes = 1 if sys.platform == "darwin" else 2**10
    peak_bytes = unit_bytes * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return (peak_bytes + sum(x.memory_info().rss for x in psutil.Process().children())) / 2**20


def run_in_subprocess(function, *arguments):
    """Return `function(*arguments)` from a new process, which has a separate peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), patch_joblib_workers) as pool:
        return pool.submit(function, *arguments).result()
