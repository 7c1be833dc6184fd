"""Time 10,000 spatial surrogates with their PLS test, against neuromaps and BrainSMASH.

Run as `python -m benchmarks.speed.regions`. The peers' times are extrapolated from fewer
surrogates. They only generate surrogates, which a NumPy loop then tests.
"""

from functools import partial

import numpy as np
from brainsmash.mapgen.base import Base
from neuromaps.nulls.spins import gen_spinsamples
from scipy.spatial.distance import cdist

import covary
from benchmarks.designs.regions import build_parcellation, build_region_views, draw_maps
from benchmarks.speed.timing import prepare_run, print_row, time_call

SURROGATE_COUNT = 10_000
_SHAPES = ((100, 19, 124), (400, 1, 1_000), (400, 10, 20))
"""Regions, and the maps of each view."""


def _compute_p(x, y, surrogates):
    """Return the p of the largest singular value of the cross-correlations."""
    y = (y - y.mean(axis=0)) / y.std(axis=0)
    products = (((t - t.mean(axis=0)) / t.std(axis=0)).T @ y for t in (x, *surrogates))
    roots = np.array([np.linalg.eigvalsh(cross @ cross.T)[-1] for cross in products])
    return np.mean(roots >= roots[0])


def _run_neuromaps(x, y, count, seed):
    centroids, hemispheres = build_parcellation(len(x))
    is_right = (hemispheres == "R").astype(int)
    spins = gen_spinsamples(centroids["sphere"], is_right, count, False, seed=seed)
    return _compute_p(x, y, (x[order] for order in spins.T))


def _run_brainsmash(x, y, count, seed):
    np.row_stack = np.vstack  # noqa: NPY201 (BrainSMASH 0.11 calls this removed alias)
    points = build_parcellation(len(x))[0]["pial"]
    distances = cdist(points, points)
    maps = [Base(column, distances, seed=seed)(count) for column in x.T]
    return _compute_p(x, y, np.stack(maps, axis=-1))


def compare_speed(surface, scheme, peer_name, run_peer, peer_count, seed, shapes=_SHAPES):
    """Print a row for each of `shapes`."""
    for region_count, *widths in shapes:
        rng = np.random.default_rng(seed)
        x, y = (draw_maps(rng, width, surface, 25, 0.8, region_count) for width in widths)
        data = build_region_views(x, y, surface)
        options = {"scheme": scheme, "n_resamples": SURROGATE_COUNT, "random_state": seed}
        seconds, result = time_call(
            partial(covary.permutation_test, covary.PLS(1), data, **options), 2
        )
        peer_seconds, peer_p = time_call(partial(run_peer, x, y, peer_count, seed))
        print_row(
            f"{scheme}, {surface}, {region_count} regions, {widths[0]} x {widths[1]}: {peer_name}",
            seconds,
            peer_seconds * SURROGATE_COUNT / peer_count,
            f"{result.p_values[0]:.2f} / {peer_p:.2f}",
        )


TASKS = {
    "spin": partial(compare_speed, "sphere", "spin", "neuromaps", _run_neuromaps, 1_000),
    "sphere": partial(compare_speed, "sphere", "auto", "neuromaps", _run_neuromaps, 1_000),
    # BrainSMASH treats one map at a time, and takes minutes for the other shapes.
    "variogram": partial(
        compare_speed, "pial", "auto", "BrainSMASH", _run_brainsmash, 50, shapes=_SHAPES[1:2]
    ),
}

if __name__ == "__main__":
    tasks, seed = prepare_run(__doc__, "p", TASKS, "peer")
    for task in tasks:
        task(seed)
