"""Time of sample-size curves on one core, compared with a scikit-learn pipeline.

Run with `python -m benchmarks.speed.curves`. Times are per model fitted to the real data. covary's
include its fits to null data and to each test half, which the pipeline omits, but not the set-up
before the first repeat.
"""

import argparse
import time
import warnings
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

import covary
from benchmarks.designs.cohorts import BASIC_PREPARE, FULL_PREPARE, SAMPLE_SIZES, simulate_cohort
from benchmarks.speed.timing import get_peak_megabytes, run_in_subprocess
from benchmarks.workloads.sklearn_pipelines import time_pipeline
from covary.execution.progress import report_progress_to

FOLD_COUNT = 5
SELECTED_SIZES = SAMPLE_SIZES[3::6]
"""Five of the 30 sizes, with nearly the same mean."""


class Task(NamedTuple):
    label: str
    has_missing_values: bool
    member_count: int
    repeat_count: int
    sizes: list[int]


TASKS = {
    "single": Task("One CCA, basic", False, 1, 10, SAMPLE_SIZES),
    "ensemble": Task("Ensemble, basic", False, 100, 1, SELECTED_SIZES),
    "single-gaps": Task("One CCA, full", True, 1, 1, SELECTED_SIZES),
    "ensemble-gaps": Task("Ensemble, full", True, 5, 1, SELECTED_SIZES),
}


def time_repeat(model, data, sizes, repeat_count):
    """Return the seconds per repeat, from the end of the set-up."""
    times = []
    with report_progress_to(
        lambda label, *_: label == "Curve" and times.append(time.perf_counter())
    ):
        covary.sample_size_curve(
            model, data, sizes=sizes, n_resamples=repeat_count, random_state=0, n_jobs=1
        )
    return (times[-1] - times[0]) / repeat_count


def measure_task(task):
    """Return the seconds per model of covary and of the pipeline, and covary's peak MB."""
    warnings.simplefilter("ignore")
    threadpool_limits(1)
    data = simulate_cohort(has_missing_values=task.has_missing_values)
    prepare = FULL_PREPARE if task.has_missing_values else BASIC_PREPARE
    model, is_ensemble = covary.CCA(prepare=prepare), task.member_count > 1
    if is_ensemble:
        model = covary.EnsembleCCA(n_repeats=task.member_count // FOLD_COUNT, prepare=prepare)
    seconds = time_repeat(model, data, task.sizes, task.repeat_count)
    seconds /= len(task.sizes) * task.member_count
    peak = get_peak_megabytes()
    tables = [*data.arrays.values(), data.confounds["brain"].to_numpy()]
    _, *peer_seconds = (  # the first call imports the pipeline's modules
        time_pipeline(tables, size, is_ensemble, task.has_missing_values)
        for size in [99, *task.sizes]
    )
    return seconds, np.mean(peer_seconds), peak


def measure_repeat(subject_count, feature_counts):
    """Return the seconds of one more repeat of a CCA at the 12 default sizes."""
    warnings.simplefilter("ignore")
    data = covary.simulate(subject_count, feature_counts, [0.3], n_confounds=7, random_state=0).data
    with threadpool_limits(1):
        return time_repeat(covary.CCA(3), data, None, 20)


def print_scaling():
    print("\n| Features | Subjects | One more repeat, ms | At 10 times the subjects, ms | Ratio |")
    print("|---" * 5 + "|")
    for subject_count, feature_counts in ((9_191, (68, 11)), (4_051, (162, 43))):
        small, large = (measure_repeat(scale * subject_count, feature_counts) for scale in (1, 10))
        cells = f"{subject_count:,} | {small * 1e3:.3g} | {large * 1e3:.3g} | {large / small:.1f}"
        print(f"| {feature_counts[0]} x {feature_counts[1]} | {cells} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    names = [*TASKS, "scaling"]
    parser.add_argument("--work", nargs="+", choices=names, default=names)
    parser.add_argument(
        "--published",
        action="store_true",
        help="use all 30 sizes and 100 members in every task",
    )
    arguments = parser.parse_args()
    columns = "Sizes | Members | Repeats | covary, ms | Pipeline, ms | Speed-up | Peak MB"
    print(f"| Task | {columns} |\n" + "|---" * 8 + "|")
    for task in (TASKS[name] for name in arguments.work if name in TASKS):
        if arguments.published:
            task = task._replace(
                sizes=SAMPLE_SIZES, member_count=100 if task.member_count > 1 else 1
            )
        seconds, peer_seconds, peak = run_in_subprocess(measure_task, task)
        counts = f"{len(task.sizes)} | {task.member_count} | {task.repeat_count}"
        times = f"{seconds * 1e3:.3g} | {peer_seconds * 1e3:.3g} | {peer_seconds / seconds:.1f}x"
        print(f"| {task.label} | {counts} | {times} | {peak:.0f} |", flush=True)
    if "scaling" in arguments.work:
        print_scaling()


if __name__ == "__main__":
    main()
