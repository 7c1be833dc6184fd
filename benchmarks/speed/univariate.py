"""The time per permutation of `univariate_test` and of nilearn's `permuted_ols`, on one core.

Run with `python -m benchmarks.speed.univariate`. The data are 200 smooth images of 40,000 voxels,
one score and two confounds. covary's time includes its set-up. nilearn's excludes it, since it runs
too few permutations to amortise it.
"""

from functools import partial

import nibabel
import numpy as np
from nilearn.maskers import NiftiMasker
from nilearn.mass_univariate import permuted_ols
from scipy import ndimage
from threadpoolctl import threadpool_limits

import covary
from benchmarks.speed.timing import prepare_run, print_row, time_call

SHAPE, SUBJECT_COUNT = (40, 40, 25), 200


def compare_times(correction, resample_count, peer_count, peer_options, seed):
    """Print the seconds per 1,000 permutations of both programs."""
    rng = np.random.default_rng(seed)
    series = ndimage.gaussian_filter(rng.normal(size=(*SHAPE, SUBJECT_COUNT)), (1.5, 1.5, 1.5, 0))
    score, confounds = rng.normal(size=(SUBJECT_COUNT, 1)), rng.normal(size=(SUBJECT_COUNT, 2))
    scans = covary.read_images(nibabel.Nifti1Image(series, np.eye(4)))
    data = covary.Views({"brain": scans, "score": score}, confounds=confounds)
    masker = NiftiMasker(nibabel.Nifti1Image(np.ones(SHAPE, np.uint8), np.eye(4))).fit()
    run_test = partial(covary.univariate_test, data, correction=correction, n_jobs=1)
    run_test(n_resamples=1_300 if correction == "max" else 1)  # loads the compiled kernels
    seconds, result = time_call(partial(run_test, n_resamples=resample_count, random_state=seed))
    run_peer = partial(permuted_ols, score, data.arrays["brain"], confounds, masker=masker)
    run_peer = partial(run_peer, random_state=seed, n_jobs=1, **peer_options)
    run_peer(n_perm=1)
    setup_seconds, expected = time_call(partial(run_peer, n_perm=1))
    peer_seconds = time_call(partial(run_peer, n_perm=1 + peer_count))[0] - setup_seconds
    print_row(
        f"{correction}, per 1,000 permutations",
        1_000 * seconds / resample_count,
        1_000 * peer_seconds / peer_count,
        f"{result.statistics.abs().max(axis=None):.3f} / {np.abs(expected['t']).max():.3f}",
    )


TASKS = {
    "max": partial(compare_times, "max", 4_999, 500, {}),
    "cluster": partial(compare_times, "cluster", 1_999, 200, {"threshold": 0.001}),
    "tfce": partial(compare_times, "tfce", 499, 15, {"tfce": True}),
}

if __name__ == "__main__":
    tasks, seed = prepare_run(__doc__, "Largest t", TASKS, "nilearn")
    with threadpool_limits(1):
        for task in tasks:
            task(seed)
