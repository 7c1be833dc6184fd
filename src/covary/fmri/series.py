"""The BOLD series of each run, as voxels x volumes."""

import numpy as np
from numpy.typing import NDArray

from covary.core.memory import check_memory
from covary.io.images.frames import Frames
from covary.linalg.column_chunks import Float32Array

_CHUNK_SIZE = 1_024
_MIN_FILL_DISTANCE = 10
"""A zero is fill if the voxel's other values have their mean this many SDs from zero."""


def _find_truncated_voxels(
    series: Float32Array, first_values: NDArray[np.float64]
) -> NDArray[np.bool_]:
    """Return the voxels that realignment filled with zeros where they left the field of view."""
    is_truncated = np.zeros(len(series), bool)
    for start in range(0, len(series), _CHUNK_SIZE):
        chunk = slice(start, start + _CHUNK_SIZE)
        is_zero = series[chunk] == -first_values[chunk, None].astype(np.float32)
        rows = np.flatnonzero(is_zero.any(axis=1) & ((~is_zero).sum(axis=1) > 1))
        values, is_observed = series[chunk][rows] + first_values[chunk][rows, None], ~is_zero[rows]
        means, deviations = (f(values, axis=1, where=is_observed) for f in (np.mean, np.std))
        is_truncated[start + rows] = (deviations > 0) & (means > _MIN_FILL_DISTANCE * deviations)
    return is_truncated


def read_series(
    run: Frames, requested_mask: NDArray[np.bool_]
) -> tuple[Float32Array, NDArray[np.bool_]]:
    """Return the series in `requested_mask` that vary and are always covered, and their mask.

    The first value of each series is subtracted, so that a large baseline costs no precision.
    """
    indices = np.flatnonzero(requested_mask)
    check_memory(12 * len(indices) * run.frame_count, f"Reading {run.name}", "Give a mask.")
    first_values = run.read_flat_frame(0)[indices].astype(float)
    with np.errstate(invalid="ignore", over="ignore"):
        if run.array is not None and run.array.flags.c_contiguous and run.array.dtype.kind in "fiu":
            series = np.empty((len(indices), run.frame_count), np.float32)
            rows = run.array.reshape(-1, run.frame_count)
            for start in range(0, len(indices), _CHUNK_SIZE):
                chunk = slice(start, start + _CHUNK_SIZE)
                series[chunk] = rows[indices[chunk]] - first_values[chunk, None]
        else:
            volumes = np.empty((run.frame_count, len(indices)), np.float32)
            for index, volume in enumerate(volumes):
                volume[:] = (
                    run.read_flat_frame(index)[indices] if index else first_values
                ) - first_values
            series = volumes.T
        amplitudes = np.maximum(series.max(axis=1), -series.min(axis=1))
        is_usable = np.isfinite(amplitudes) & (amplitudes > 0)
        is_truncated = _find_truncated_voxels(series, first_values)
    if is_truncated.sum() < is_usable.sum() / 2:  # otherwise, whole volumes were censored
        is_usable &= ~is_truncated
    mask = np.zeros(len(requested_mask), bool)
    mask[indices[is_usable]] = True
    return np.ascontiguousarray(series if is_usable.all() else series[is_usable]), mask
