"""Step-down max-T (Westfall and Young, 1993) over all maps of all views."""

from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from covary.backend.arrays import Floats
from covary.execution.reducers import Concatenation
from covary.linalg.column_chunks import Float32Array
from covary.nulls.corrections.null_maps import (
    CorrectedMaps,
    MapTile,
    NullMaps,
    compare_with_maxima,
    concatenate_views,
    reduce_null_maps,
    split_views,
)

_MAX_STEP_COUNT = 512
"""More hypotheses are removed in steps of several, which is valid and needs no stored maps."""
_MIN_KERNEL_VALUE_COUNT = 50_000_000
"""On fewer null values, the compiled kernel saves less time than importing Numba takes."""


def correct_by_step_down(
    observed: Mapping[str, Floats], null_maps: NullMaps, n_jobs: int | None, label: str
) -> CorrectedMaps:
    """Compare each |statistic| with the null maximum over the hypotheses that are no stronger."""
    scores = np.abs(concatenate_views(observed))
    order = np.argsort(scores, kind="stable")[: np.count_nonzero(~np.isnan(scores))]
    steps = np.array_split(order, step_count := min(_MAX_STEP_COUNT, len(order)))
    step_indices = np.full(len(scores), step_count, np.uint16)  # the extra step is not tested
    step_indices[order] = np.repeat(np.arange(step_count), [len(step) for step in steps])
    steps_by_view = {view: s.T.copy() for view, s in split_views(step_indices, observed).items()}
    uses_kernel = len(scores) * len(null_maps.resample_indices) >= _MIN_KERNEL_VALUE_COUNT

    def compute_maxima(tiles: Iterator[MapTile], resample_count: int) -> Float32Array:
        update_maxima = _update_step_maxima
        if uses_kernel:
            from covary.nulls.corrections.kernels import update_step_maxima as update_maxima
        maxima = np.zeros((resample_count, step_count + 1), np.float32)
        for view, maps, features, values in tiles:
            tile_steps = steps_by_view[view][maps, features].ravel()
            table = np.ascontiguousarray(values).reshape(resample_count, len(tile_steps))
            update_maxima(maxima, table, tile_steps)
        return np.maximum.accumulate(maxima[:, :-1], axis=1)

    maxima = reduce_null_maps(null_maps, compute_maxima, Concatenation(), n_jobs, label)
    # If each step has one hypothesis, one comparison serves them all.
    pairs = [(order, maxima)] if step_count == len(order) else zip(steps, maxima.T, strict=True)
    sorted_p = np.concatenate([compare_with_maxima(scores[s], m, null_maps) for s, m in pairs])
    p_values = np.full(len(scores), np.nan)
    p_values[order] = np.maximum.accumulate(sorted_p[::-1])[::-1]
    return CorrectedMaps(
        split_views(p_values, observed), split_views(scores, observed), maxima[:, -1].astype(float)
    )


def _update_step_maxima(
    maxima: Float32Array, values: Float32Array, steps: NDArray[np.uint16]
) -> None:
    """Raise `maxima` (resamples, steps) to the absolute `values` of each step's columns."""
    order = np.argsort(steps, kind="stable")
    present, starts = np.unique(steps[order], return_index=True)
    largest = np.maximum.reduceat(np.abs(values.take(order, axis=1)), starts, axis=1)
    maxima[:, present] = np.maximum(maxima[:, present], largest)
