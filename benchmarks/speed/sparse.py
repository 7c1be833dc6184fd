"""Time of sparse CCA at 500 x 20,000 x 50, compared with cca-zoo's PMDCCA.

Run with `python -m benchmarks.speed.sparse`.
"""

import tracemalloc
from functools import partial

import numpy as np
from cca_zoo.model_selection import GridSearchCV, permutation_test_significance
from cca_zoo.sparse import PMDCCA
from scipy.stats import zscore

import covary
from benchmarks.speed.timing import prepare_run, print_row, time_call

BOUNDS = {"X": 0.1, "Y": 0.4}
GRID = {"X": np.geomspace(0.02, 0.6, 10).tolist(), "Y": np.linspace(0.2, 1, 10).tolist()}


def simulate_study(n=500, p=20_000, q=50, seed=0):
    """Return z-scored views with three modes of decreasing strength, each in 200 and 8 features."""
    rng = np.random.default_rng(seed)
    x, y = rng.standard_normal((n, p)), rng.standard_normal((n, q))
    for mode, strength in enumerate((0.6, 0.5, 0.4)):
        factor = strength * rng.standard_normal((n, 1))
        x[:, 200 * mode : 200 * (mode + 1)] += factor * rng.uniform(0.5, 1.5, 200)
        y[:, 8 * mode : 8 * (mode + 1)] += factor * rng.uniform(0.5, 1.5, 8)
    return zscore(x, ddof=1), zscore(y, ddof=1)


def benchmark_fits(x, y):
    """Time three modes with cca-zoo's deflation, so that every mode can be compared."""

    def format_covariances(u, v):
        return " ".join(
            f"{values:.4f}" for values in np.abs(np.vecdot((x @ u).T, (y @ v).T)) / (len(x) - 1)
        )

    peer = PMDCCA(3, l1_bound=list(BOUNDS.values()), random_state=0)
    peer_seconds, _ = time_call(lambda: peer.fit([x, y]), 3)
    for name, starts in (("one start", {"starts": 1}), ("default starts", {})):
        model = covary.SparseCCA(3, l1_bound=BOUNDS, deflation="scores", **starts)
        covary_seconds, _ = time_call(partial(model.fit, x, y), 5)
        metric = format_covariances(*(values.to_numpy() for values in model.weights_.values()))
        print_row(
            f"Three modes, {name}",
            covary_seconds,
            peer_seconds,
            f"{metric} / {format_covariances(*peer.weights_)}",
        )


def benchmark_permutations(x, y):
    model, data = covary.SparseCCA(l1_bound=BOUNDS), covary.Views({"X": x, "Y": y})
    covary_seconds, _ = time_call(
        lambda: covary.permutation_test(model, data, n_resamples=200, random_state=0)
    )
    peer = PMDCCA(l1_bound=list(BOUNDS.values()), random_state=0)
    permutation_test_significance(peer, [x[:50, :50], y[:50]], 4, 0, 2)  # starts its processes
    calls = (
        partial(permutation_test_significance, peer, [x, y], 30, 0, n_jobs) for n_jobs in (1, 2)
    )
    peer_seconds = min(time_call(call)[0] for call in calls)
    print_row("One permutation, default starts", covary_seconds / 200, peer_seconds / 30)


def benchmark_tuning(x, y):
    data = covary.Views({"X": x, "Y": y})
    model = covary.Tuned(covary.SparseCCA(), {"l1_bound": GRID})
    covary_seconds, _ = time_call(lambda: model.fit(data), 2)
    grid = {"l1_bound": [[a, b] for a in GRID["X"] for b in GRID["Y"]]}
    search = GridSearchCV(PMDCCA(random_state=0), grid, cv=list(data.splitter().split()), n_jobs=2)
    peer_seconds, _ = time_call(lambda: search.fit([x, y]))
    metric = f"{model.tuning_['r_inner'].max():.4f} / {search.best_score_:.4f}"
    print_row("Tuning 10 x 10 in 5 folds", covary_seconds, peer_seconds, metric)


def benchmark_structured(*_):
    """Print the time and peak memory. `tracemalloc` misses the input array, so 1 is added for
    it.
    """
    import nibabel

    x, y = simulate_study(300, 100_000, 24)
    x[:, :2_000] += 0.3 * y[:, :1]
    scans = covary.read_images(nibabel.Nifti1Image(x.T.reshape(50, 50, 40, -1), np.eye(4)))
    for name, settings in {
        "graph": {"graph": {"X": "grid"}},
        "fused": {"graph": {"X": "grid"}, "smoothness": 0, "fusion": 0.5},
        "group": {"groups": {"X": np.arange(100_000) // 100}, "group_bound": {"X": 0.1}},
    }.items():
        model = covary.StructuredSparseCCA(l1_bound={"X": 0.1}, **settings)
        tracemalloc.start()
        seconds, _ = time_call(partial(model.fit, scans, y))
        peak = 1 + tracemalloc.get_traced_memory()[1] / x.nbytes
        tracemalloc.stop()
        print(f"300 x 100,000 x 24, {name}: {seconds:.1f} s, {peak:.1f} times the data", flush=True)


def main():
    tasks, seed = prepare_run(
        __doc__,
        "Objective",
        {
            "fits": benchmark_fits,
            "permutations": benchmark_permutations,
            "tuning": benchmark_tuning,
            "structured": benchmark_structured,
        },
    )
    x, y = simulate_study(seed=seed)
    covary.permutation_test(
        covary.SparseCCA(), covary.Views({"X": x[:, :9], "Y": y}), n_resamples=2
    )  # compiles
    for task in tasks:
        task(x, y)


if __name__ == "__main__":
    main()
