"""`compare_groups` against a loop that refits scikit-learn's PLSSVD in each bootstrap sample.

Run with `python -m benchmarks.speed.subgroups`. No other package has this test. The loop fits both
groups and their pooled rows, and is timed on a few resamples and scaled up.
"""

from functools import partial

import numpy as np
from scipy.stats import zscore
from sklearn.cross_decomposition import PLSSVD

import covary
from benchmarks.speed.timing import prepare_run, print_row, time_call

RESAMPLE_COUNT, PEER_RESAMPLE_COUNT = 1_999, 20


def refit_groups(groups, rng):
    for _ in range(PEER_RESAMPLE_COUNT):
        samples = []
        for views in groups:
            rows = rng.integers(len(views[0]), size=len(views[0]))
            samples.append([zscore(values[rows]) for values in views])
        for x, y in (*samples, map(np.vstack, zip(*samples, strict=True))):
            PLSSVD(1, scale=False).fit(x, y)


def time_comparisons(seed):
    rng, options = np.random.default_rng(seed), {"n_splits": 0, "random_state": seed, "n_jobs": 1}
    for row_count in (800, 9_191):
        arrays = covary.simulate(row_count, (68, 11), [0.5], random_state=seed).data.arrays
        labels = rng.random(row_count) < 0.4
        data = covary.Views(arrays, labels=labels)
        groups = [[values[mask] for values in arrays.values()] for mask in (labels, ~labels)]
        seconds, _ = time_call(
            partial(
                covary.compare_groups, covary.PLS(1), data, n_resamples=RESAMPLE_COUNT, **options
            )
        )
        peer_seconds, _ = time_call(partial(refit_groups, groups, rng))
        label = f"compare_groups, {RESAMPLE_COUNT:,} resamples of {row_count:,} x 68 x 11"
        print_row(label, seconds, peer_seconds * RESAMPLE_COUNT / PEER_RESAMPLE_COUNT)


if __name__ == "__main__":
    tasks, seed = prepare_run(__doc__, "Notes", {"groups": time_comparisons}, "scikit-learn")
    for task in tasks:
        task(seed)
