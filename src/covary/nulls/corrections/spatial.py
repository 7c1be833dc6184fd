"""Cluster mass (Bullmore et al., 1999) and TFCE (Smith and Nichols, 2009)."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from covary.backend.arrays import Floats
from covary.execution import choose_batch_size
from covary.execution.reducers import Concatenation
from covary.linalg.column_chunks import Float32Array
from covary.nulls.corrections.null_maps import (
    CorrectedMaps,
    MapTile,
    NullMaps,
    compare_with_maxima,
    reduce_null_maps,
)

type MapScorer = Callable[[Float32Array, csr_array], tuple[NDArray[np.intp], Floats]]
"""From a signed map and its incidence matrix to the indices and values of its non-zero scores."""


def _build_tree(values: Float32Array, order: NDArray[np.intp], incidence: csr_array) -> Any:
    from covary.nulls.corrections.kernels import build_merge_tree

    return build_merge_tree(values, order, incidence.indptr, incidence.indices, incidence.shape[1])


def score_tfce(values: Float32Array, incidence: csr_array) -> tuple[NDArray[np.intp], Floats]:
    """Return the exact integral of sqrt(extent) * height² at each feature, as a `MapScorer`."""
    from covary.nulls.corrections.kernels import integrate_extents

    # Sorting the bits of |value| with the index appended is several times faster than argsort.
    keys = np.abs(values).view(np.int32).astype(np.int64) << 32 | np.arange(len(values))
    keys.sort()
    order = keys[np.searchsorted(keys, 1 << 32) :][::-1] & 0xFFFFFFFF
    heights = np.abs(values[order]).astype(float)
    return order, integrate_extents(heights, *_build_tree(values, order, incidence))


def score_cluster_mass(
    values: Float32Array, incidence: csr_array, threshold: float
) -> tuple[NDArray[np.intp], Floats]:
    """Return each cluster's summed excess of |value| over `threshold`, as a `MapScorer`."""
    from covary.nulls.corrections.kernels import sum_components

    order = np.flatnonzero(np.abs(values) > threshold)
    excesses = np.abs(values[order]).astype(float) - threshold
    return order, sum_components(excesses, _build_tree(values, order, incidence)[0])


def correct_by_spatial_score(
    observed: Mapping[str, Floats],
    null_maps: NullMaps,
    score_map: MapScorer,
    incidences: Mapping[str, csr_array],
    n_jobs: int | None,
    label: str,
) -> CorrectedMaps:
    """Compare each view's scores with their null maximum over its maps and both signs.

    A view without an incidence matrix has the score |statistic|. Views are Bonferroni-corrected.
    """
    untested = {view: np.isnan(maps.T) for view, maps in observed.items()}

    def compute_maximum(view: str, maps: Float32Array) -> float:
        maps[untested[view]] = 0
        if view not in incidences:
            return float(np.abs(maps).max())
        return max(score_map(values, incidences[view])[1].max(initial=0) for values in maps)

    def compute_maxima(tiles: Iterator[MapTile], resample_count: int) -> Floats:
        stacks = {v: np.empty((resample_count, *u.shape), np.float32) for v, u in untested.items()}
        for view, maps, features, values in tiles:
            stacks[view][:, maps, features] = values
        maxima = [[compute_maximum(view, maps) for maps in stack] for view, stack in stacks.items()]
        return np.array(maxima, float).T

    byte_count = sum(4 * maps.size for maps in observed.values())
    batch_size = choose_batch_size(byte_count, null_maps.batch_size)
    maxima = reduce_null_maps(null_maps, compute_maxima, Concatenation(), n_jobs, label, batch_size)
    scores = {view: np.abs(maps) for view, maps in observed.items()}
    for view in incidences.keys() & observed.keys():
        scores[view] = np.where(untested[view].T, np.nan, 0.0)
        for index, values in enumerate(np.nan_to_num(observed[view].T)):
            features, map_scores = score_map(values.astype(np.float32), incidences[view])
            scores[view][features, index] = map_scores
    p_values = {
        view: np.minimum(1, len(scores) * compare_with_maxima(scores[view], values, null_maps))
        for view, values in zip(scores, maxima.T, strict=True)
    }
    return CorrectedMaps(p_values, scores)
