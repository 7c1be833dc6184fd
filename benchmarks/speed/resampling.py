"""Time per resample of covary and of other tools.

Run with `python -m benchmarks.speed.resampling [--shapes ...] [--work ...]`. Each implementation
runs in a separate process, to isolate its peak memory. Times are the minimum of several calls after
a warm-up. covary's include its set-up. The other tools run fewer resamples, so the time of a call
with two resamples is subtracted from theirs.
"""

import argparse
import os
import platform
import sys
import time
from collections.abc import Callable
from functools import partial
from importlib.metadata import version

from benchmarks.speed.timing import get_peak_megabytes, run_in_subprocess
from benchmarks.workloads.implementations import SHAPES, TASKS, Implementation, simulate_data

_MIN_TOTAL_SECONDS = 1.5
SHAPE_LABELS = {"small": "Small", "abcd": "ABCD", "biobank": "Biobank", "wide": "Wide"}
TASK_LABELS = {
    "cca-permutation": "CCA permutation",
    "pls-permutation": "PLS permutation",
    "cca-fit": "CCA fit",
    "pls-fit": "PLS fit, one mode",
    "holdout": "CCA `holdout` split, confounds",
    "pls-bootstrap": "PLS bootstrap sample",
    "split-half": "CCA split half, confounds",
    "split-half-ranks": "CCA split half, confounds, ranks",
}


def _time_fastest_call(call: Callable[[], object], min_total_seconds: float) -> float:
    times: list[float] = []
    while len(times) < 3 or sum(times[1:]) < min_total_seconds:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times[1:])


def _measure_calls(implementation: Implementation, shape: str, n_jobs: int) -> tuple[float, float]:
    resample_count = implementation.resample_counts[list(SHAPES).index(shape)]
    build = partial(implementation.build, simulate_data(shape))
    seconds = _time_fastest_call(build(resample_count, n_jobs), _MIN_TOTAL_SECONDS)
    if implementation.should_vary_jobs:
        seconds -= _time_fastest_call(build(2, n_jobs), 0)
        resample_count -= 2
    peak = get_peak_megabytes()
    if "joblib" in sys.modules:  # its idle workers would keep this process alive
        from joblib.externals.loky import get_reusable_executor

        get_reusable_executor().shutdown()
    return seconds / resample_count, peak


def measure_fastest(implementation: Implementation, shape: str) -> tuple[float, float, int]:
    """Return the seconds per resample, the peak MB and the faster `n_jobs`."""
    results = []
    for n_jobs in (
        {1, os.cpu_count() or 1} if implementation.should_vary_jobs else {os.cpu_count() or 1}
    ):
        results.append((*run_in_subprocess(_measure_calls, implementation, shape, n_jobs), n_jobs))
    return min(results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--work", nargs="+", choices=TASKS, default=list(TASKS))
    arguments = parser.parse_args()
    packages = ("covary", "numpy", "cca-zoo", "pyplsc", "plskit", "ikpls", "statsmodels")
    print(f"{platform.machine()}, {os.cpu_count()} cores;", end=" ")
    print(", ".join(f"{name} {version(name)}" for name in packages), end="\n\n")
    print("| Task | Shape | Tool | ms per resample | Speed-up | Peak MB |\n" + "|---" * 6 + "|")
    for task in arguments.work:
        for shape in arguments.shapes:
            covary_seconds = None
            for implementation in TASKS[task]:
                if list(SHAPES).index(shape) >= len(implementation.resample_counts):
                    continue
                seconds, peak, n_jobs = measure_fastest(implementation, shape)
                covary_seconds = covary_seconds or seconds
                name = implementation.name + (
                    f" (n_jobs={n_jobs})" if implementation.should_vary_jobs else ""
                )
                cells = f"{seconds * 1e3:.4g} | {seconds / covary_seconds:.2f} | {peak:.0f}"
                labels = f"{TASK_LABELS[task]} | {SHAPE_LABELS[shape]} | {name}"
                print(f"| {labels} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
