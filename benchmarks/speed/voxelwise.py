"""Time and memory at 300 subjects x 100,000 voxels x 10 scores.

Run with `python -m benchmarks.speed.voxelwise`. Each call runs once, in a separate process, from
arrays to the result. The other tools run a subset of the resamples with one or two processes,
whichever is faster, and their times are extrapolated.
"""

import argparse
import time

import numpy as np

from benchmarks.designs.scans import simulate_marker_study
from benchmarks.speed.timing import get_peak_megabytes, run_in_subprocess

SUBJECT_COUNT, VOXEL_COUNT, SCORE_COUNT = 300, 100_000, 10


def simulate_study():
    """Return scans, scores of which half depend on the diagnosis, and the diagnosis."""
    rng = np.random.default_rng(0)
    scans, label = simulate_marker_study(
        rng, SUBJECT_COUNT // 2, SUBJECT_COUNT // 2, VOXEL_COUNT, effect=3
    )
    scans *= 45 / scans.mean(axis=1, keepdims=True) * rng.normal(1, 0.005, (SUBJECT_COUNT, 1))
    scores = rng.standard_normal((SUBJECT_COUNT, SCORE_COUNT))
    scores[:, : SCORE_COUNT // 2] += 2 * label[:, None]
    return scans, scores, label


def measure_covary(function_name, model, options):
    import covary

    function, estimator = getattr(covary, function_name, None), model and getattr(covary, model)()
    idle_peak, (scans, scores, label) = get_peak_megabytes(), simulate_study()
    start = time.perf_counter()
    if function_name == "fit":
        estimator.fit(scans, label)
    elif model is None:
        function(scans, label, random_state=0, **options)
    else:
        data = covary.Views({"scans": scans, "scores": scores})
        function(estimator, data, random_state=0, **options)
    return time.perf_counter() - start, get_peak_megabytes(), idle_peak


def measure_pyplsc(function_name, total_count, timed_count, n_jobs):
    from pyplsc import PLSC

    scans, scores, _ = simulate_study()
    start, model = time.perf_counter(), PLSC(random_state=0)
    model.fit(scans, scores)
    setup = time.perf_counter() - start
    return setup + _extrapolate_seconds(
        lambda n: getattr(model, function_name)(n, n_jobs=n_jobs, print_prog=False),
        total_count,
        timed_count,
    )


def measure_scikit_learn(_, total_count, timed_count, n_jobs):
    from joblib import Parallel, delayed

    from benchmarks.workloads.sklearn_pipelines import run_marker_simulation

    scans, _, label = simulate_study()
    start = time.perf_counter()
    table = scans / scans.mean(axis=1, keepdims=True)
    setup = time.perf_counter() - start

    def run_simulations(count):
        Parallel(n_jobs)(
            delayed(run_marker_simulation)(table, label, seed) for seed in range(count)
        )

    return setup + _extrapolate_seconds(run_simulations, total_count, timed_count)


def _extrapolate_seconds(run_resamples, total_count, timed_count):
    """Extrapolate to `total_count` from a short and a longer run, counting start-up only once."""
    from joblib.externals.loky import get_reusable_executor

    seconds = []
    for count in (4, 4, 4 + timed_count):
        start = time.perf_counter()
        run_resamples(count)
        seconds.append(time.perf_counter() - start)
    get_reusable_executor().shutdown()
    return seconds[0] + (seconds[2] - seconds[1]) * (total_count - 4) / timed_count


TASKS = {
    "5,000 PLS permutations": (
        ("permutation_test", "PLS", {"n_resamples": 5_000}),
        (measure_pyplsc, "permute", 5_000, 200),
    ),
    "1,000 PLS bootstrap samples": (
        ("bootstrap", "PLS", {}),
        (measure_pyplsc, "bootstrap", 1_000, 100),
    ),
    "1,000 simulations of both markers": (
        ("compare_markers", None, {}),
        (measure_scikit_learn, None, 1_000, 100),
    ),
    "1,000 PLS held-out splits": (("holdout", "PLS", {}), None),
    "200 PLS split halves": (
        ("split_half", "PLS", {"n_resamples": 200, "n_permutations": 0}),
        None,
    ),
    "PLS feature test": (("feature_test", "PLS", {}), None),
    "PLS sample-size curve, 10 repeats": (("sample_size_curve", "PLS", {"n_resamples": 10}), None),
    "100 ridge bootstrap samples": (("bootstrap", "RidgeCCA", {}), None),
    "A pattern marker, with Z map and test": (("fit", "PatternMarker", {}), None),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", default="", help="only the rows whose label contains this text")
    parser.add_argument("--no-peers", action="store_true")
    arguments, data_megabytes = parser.parse_args(), 8 * SUBJECT_COUNT * VOXEL_COUNT / 2**20
    columns = "covary, s | Other tool | Other tool, s | Speed-up | Peak MB | Peak / data size"
    print(f"| Task | {columns} |\n" + "|---" * 7 + "|")
    for name in (name for name in TASKS if arguments.work in name):
        seconds, peak, idle_peak = run_in_subprocess(measure_covary, *TASKS[name][0])
        peer, cells = TASKS[name][1], " | | "
        if peer and not arguments.no_peers:
            peer_seconds = min(run_in_subprocess(*peer, n_jobs) for n_jobs in (1, 2))
            tool = "pyplsc" if peer[0] is measure_pyplsc else "scikit-learn"
            cells = f"{tool} | {peer_seconds:.0f} | {peer_seconds / seconds:.1f}x"
        memory = f"{peak:.0f} | {(peak - idle_peak) / data_megabytes:.1f}"
        print(f"| {name} | {seconds:.3g} | {cells} | {memory} |", flush=True)


if __name__ == "__main__":
    main()
