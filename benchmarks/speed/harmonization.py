"""ComBat against neuroCombat: one fit, and a fit in every split and bootstrap sample.

Run with `python -m benchmarks.speed.harmonization`. The peer's resamples are timed on a few and
scaled up. They include only its ComBat fits, whereas covary's include the whole CCA.
"""

from contextlib import redirect_stdout
from functools import partial
from io import StringIO

import numpy as np
from neuroCombat import neuroCombat

import covary
from benchmarks.designs.sites import simulate_sites
from benchmarks.speed.timing import prepare_run, print_row, time_call

SITE_COUNT, RESAMPLE_COUNT, PEER_RESAMPLE_COUNT = 20, 200, 3


def simulate_study(row_count, widths, seed):
    sizes = np.bincount(np.arange(row_count) % SITE_COUNT)
    return simulate_sites(sizes, widths, 0.4, np.random.default_rng(seed))


def run_peer(data):
    """Return neuroCombat's harmonized values of every view."""
    with redirect_stdout(StringIO()):
        return {
            view: neuroCombat(x.T, data.confounds[view], "site", ["sex"], ["age"])["data"].T
            for view, x in data.arrays.items()
        }


def time_fits(seed):
    for row_count, width in [(1_000, 68), (9_191, 68), (1_000, 5_000)]:
        data = simulate_study(row_count, (width, 11), seed)
        prepare = covary.Prepare(harmonize="site", expand_confounds=False)
        seconds, _ = time_call(partial(prepare.fit, data), 3)
        peer_seconds, harmonized = time_call(partial(run_peer, data), 2)
        expected = covary.Prepare(expand_confounds=False).fit_transform(
            data.with_values(harmonized)
        )
        error = np.abs(prepare.transform(data)["X"] - expected["X"]).max(axis=None)
        shape = f"{row_count:,} x {width:,} x 11"
        print_row(f"Prepare.fit, {shape}", seconds, peer_seconds, f"{error:.0e}")
        seconds, _ = time_call(partial(prepare.build_layout(data).with_row_steps, data.arrays), 3)
        print_row(f"Its ComBat, confound regression and scaling, {shape}", seconds, peer_seconds)


def time_resamples(seed):
    model = covary.CCA(3, prepare=covary.Prepare(harmonize="site"))
    options = {"n_resamples": RESAMPLE_COUNT, "random_state": seed, "n_jobs": 1}
    for row_count in (1_000, 9_191):
        data, rng = simulate_study(row_count, (68, 11), seed), np.random.default_rng(seed)
        covary.holdout(model, data, n_resamples=1, n_jobs=1)  # loads the compiled kernels
        samples = {
            covary.holdout: data[rng.random(row_count) < 0.8],
            covary.bootstrap: data[rng.integers(row_count, size=row_count)],
        }
        for function, sample in samples.items():
            seconds, _ = time_call(partial(function, model, data, **options))
            peer_seconds, _ = time_call(partial(run_peer, sample), PEER_RESAMPLE_COUNT)
            label = f"{function.__name__}, {RESAMPLE_COUNT} resamples of {row_count:,} x 68 x 11"
            print_row(label, seconds, peer_seconds * RESAMPLE_COUNT)


if __name__ == "__main__":
    tasks, seed = prepare_run(
        __doc__,
        "Largest difference",
        {"fit": time_fits, "resamples": time_resamples},
        "neuroCombat",
    )
    for task in tasks:
        task(seed)
