"""Time of behavioural PLS for groups and conditions, compared with pyplsc on one core.

Run with `python -m benchmarks.speed.designs`. Both libraries compute all modes. The agreement of
their singular values and saliences is asserted for behavioural and contrast PLS.
"""

import time
from functools import partial

import numpy as np
import pyplsc
from threadpoolctl import threadpool_limits

import covary
from benchmarks.designs.cells import build_cell_study, simulate_cells
from benchmarks.speed.timing import prepare_run, print_row

STRATIFY = [True, False, True]
TOLERANCE = 1e-6


def measure_difference(model, peer):
    """Return the largest difference of the singular values and brain saliences, up to sign."""
    count = model.n_components_
    actual, expected = model.weights_["brain"].to_numpy(), peer.data_sals_[:, :count]
    signs = np.sign(np.sum(actual * expected, axis=0))
    difference = max(
        np.abs(actual * signs - expected).max(),
        np.abs(model.singular_values_ - peer.singular_vals_[:count]).max(),
    )
    assert difference < TOLERANCE, f"{model!r} differs from pyplsc by {difference:.2g}"
    return difference


def time_resamples(function, count):
    """Return the processor seconds of `function(count)`, per 1,000 resamples."""
    start = time.process_time()
    function(count)
    return 1_000 * (time.process_time() - start) / count


def benchmark_shape(rng, condition_count, widths, peer_count, bootstrap_count):
    feature_count, measure_count = widths
    effects = {"group_means": 0.5, "condition_means": 0.5, "strengths": (1.0,)}
    study = simulate_cells(rng, (15, 25), condition_count, (4, measure_count), **effects)
    sources, behavior, factors, arguments = study
    brain = 0.4 * sources @ rng.normal(size=(4, feature_count))
    brain += rng.normal(size=brain.shape)
    design = factors.assign(subject=arguments["groups"])[["group", "subject", "condition"]]

    model, data = build_cell_study("contrast", brain, behavior, factors, arguments)
    peer = pyplsc.NRM().fit(brain, design, stratify=STRATIFY, contrasts=model.contrasts.to_numpy())
    measure_difference(model.fit(data), peer)
    model, data = build_cell_study("behavioral", brain, behavior, factors, arguments)
    peer = pyplsc.PLSC(random_state=0).fit(brain, behavior, labels=design, stratify=STRATIFY)
    metric = f"{measure_difference(model.fit(data), peer):.0e}"

    for name, function, count, peer_function in (
        ("permutations", covary.permutation_test, 5_000, peer.permute),
        ("bootstrap samples", covary.bootstrap, bootstrap_count, peer.bootstrap),
    ):

        def run_covary(count, function=function):
            function(model, data, n_resamples=count, random_state=0, n_jobs=1)

        run_covary(2)  # imports and compilation
        print_row(
            f"1,000 {name}, {len(data)} x {feature_count:,} and {measure_count}, "
            f"{2 * condition_count} cells",
            time_resamples(run_covary, count),
            time_resamples(partial(peer_function, print_prog=False), peer_count),
            metric,
        )


TASKS = {
    "small": lambda rng: benchmark_shape(rng, 2, (100, 3), 300, 5_000),
    "many-modes": lambda rng: benchmark_shape(rng, 3, (100, 4), 300, 5_000),
    "voxelwise": lambda rng: benchmark_shape(rng, 3, (50_000, 4), 12, 1_000),
}

if __name__ == "__main__":
    tasks, seed = prepare_run(__doc__, "Largest difference", TASKS, "pyplsc")
    with threadpool_limits(1):
        for task in tasks:
            task(np.random.default_rng(seed))
