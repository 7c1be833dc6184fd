"""Accumulate the moments of the bootstrap distribution, and convert them to intervals."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from covary.backend.arrays import Array, Floats, get_namespace, sum_squares
from covary.backend.devices import copy_to_device_of, copy_to_host
from covary.core.results import build_mode_index
from covary.execution.executor import run_resamples
from covary.execution.reducers import Summation
from covary.fitting.alignment import align_modes
from covary.fitting.engine import SampleSource
from covary.fitting.loadings import transform_fisher
from covary.fitting.mode_arrays import ModeArrays, StreamedArray, iterate_chunks
from covary.inference.stability.ties import (
    sum_spacing_moments,
)
from covary.linalg.column_chunks import MIN_KERNEL_VALUE_COUNT, ColumnChunks
from covary.resampling.bootstraps import BootstrapSampler
from covary.samples.draws import Masks

_MIN_TASK_COUNT, _MIN_DEVICE_TASK_COUNT = 16, 4
"""A task copies its sums to the host once, so a device gets fewer and longer tasks."""
_TYPICAL_RESAMPLE_COUNT = 100
"""The choice of the kernel ignores the actual count, so that a longer run rounds alike."""
SWAPPED, SELECTED = ("swapped", ""), "selected"
SPACING = ("spacing", "")
CORRECTED_COLUMNS = ["r_corrected", "r_corrected_low", "r_corrected_high"]


def _list_scales(key: tuple[str, str], values: Floats) -> list[Floats]:
    """Return `values` and, unless they are weights, their Fisher transform."""
    return [values] if key[0] == "weight" else [values, transform_fisher(values)]


class _DeviationSums:
    """The sums of one quantity's deviations from `centers` (scales, modes, features).

    `sums` is (scales, 2, modes, features), for the deviations and their squares on the scales of
    `_list_scales`. It has the device and the precision of the chunks.
    """

    def __init__(self, key: tuple[str, str], centers: Floats, chunk: Array) -> None:
        xp, shape = get_namespace(chunk), (len(centers), 2, *centers.shape[1:])
        is_float32, self._key = chunk.dtype == xp.float32, key
        is_large = _TYPICAL_RESAMPLE_COUNT * centers[0].size >= MIN_KERNEL_VALUE_COUNT
        self._uses_kernel = is_large and is_float32 and isinstance(chunk, np.ndarray)
        self._centers = copy_to_device_of(
            np.ascontiguousarray(centers, np.float32) if is_float32 else centers, chunk
        )
        self.sums = xp.zeros(shape, dtype=self._centers.dtype, device=chunk.device)

    def add_chunk(self, columns: slice, chunk: Array) -> None:
        """Add `chunk` (batch, modes, columns), which may be overwritten."""
        if self._uses_kernel:
            from covary.inference.stability.deviation_kernel import add_chunk_deviations

            add_chunk_deviations(self.sums, self._centers, chunk, columns.start or 0)
            return
        for scale, values in enumerate(_list_scales(self._key, chunk)):
            values -= self._centers[scale, :, columns]
            self.sums[scale, 0, :, columns] += get_namespace(chunk).sum(values, axis=0)
            self.sums[scale, 1, :, columns] += sum_squares(values, 0)


def _iterate_mode_chunks(values: Array, modes: NDArray[np.intp]) -> ColumnChunks:
    """Yield the chunks of `values`, which are limited to `modes` if they are streamed."""
    if not isinstance(values, StreamedArray):
        return iterate_chunks(values)
    return iterate_chunks(values.map_factors(lambda x: x[..., modes])) if len(modes) else iter(())


def accumulate_moments(
    source: SampleSource,
    resampling_scheme: BootstrapSampler,
    full_fit: ModeArrays,
    n_jobs: int | None,
    rescale: Callable[[Floats], Floats],
    resample_count: int,
    streamed_mask: Masks | None = None,
) -> tuple[ModeArrays, Masks]:
    """Run the bootstrap. Return the means of `_DeviationSums` and counts, and `is_degenerate`.

    With `streamed_mask`, the other modes of a streamed view are skipped, and have means of zero.
    """
    modes = np.arange(source.mode_count) if streamed_mask is None else np.flatnonzero(streamed_mask)
    batch_size = source.streaming_batch_size
    targets = source.build_matching_targets(full_fit)
    centers = {
        key: np.array(_list_scales(key, np.atleast_2d(values).T), order="C")
        for key, values in full_fit.items()
    }

    def sum_batch(batch: range) -> tuple[ModeArrays, Masks]:
        sums, deviations, degenerate_masks = dict[Any, Any](), dict[Any, _DeviationSums](), []
        for start in range(0, len(batch), batch_size):
            aligned = align_modes(
                source, resampling_scheme.draw_samples(batch[start : start + batch_size]), targets
            )
            for key in aligned.arrays:
                if source.tags.is_sparse and key[0] == "weight":
                    counts = np.count_nonzero(copy_to_host(aligned.arrays[key]), axis=0).T
                    sums[SELECTED, key[1]] = sums.get((SELECTED, key[1]), 0.0) + counts
                is_streamed = isinstance(aligned.arrays[key], StreamedArray)
                for columns, chunk in _iterate_mode_chunks(aligned.arrays[key], modes):
                    if key not in deviations:
                        key_centers = centers[key][:, modes] if is_streamed else centers[key]
                        deviations[key] = _DeviationSums(key, key_centers, chunk)
                    deviations[key].add_chunk(columns, chunk)
            swap_counts = np.sum(aligned.order != np.arange(aligned.order.shape[1]), axis=0)
            sums[SWAPPED] = sums.get(SWAPPED, 0) + swap_counts
            moments = sum_spacing_moments(rescale(aligned.singular_values[:, : source.mode_count]))
            sums[SPACING] = sums.get(SPACING, 0) + moments
            degenerate_masks.append(aligned.is_degenerate)
            del aligned
        sums |= {key: copy_to_host(entry.sums) for key, entry in deviations.items()}
        return sums, np.concatenate(degenerate_masks)

    task_count = _MIN_DEVICE_TASK_COUNT if source.device else _MIN_TASK_COUNT
    task_size = batch_size * max(
        1, min(source.batches_per_task, resample_count // (task_count * batch_size))
    )
    label = "Bootstrap"  # it also keys the checkpoint, whose sums depend on the modes
    if len(modes) < source.mode_count:
        label += f" of modes {(modes + 1).tolist()}" if len(modes) else " pilot"
    sums, is_degenerate = run_resamples(
        sum_batch, Summation(), resample_count, task_size, n_jobs, label, True
    )
    for values in sums.values():
        values /= resample_count
    for key, values in centers.items():
        shape = (len(values), 2, *values.shape[1:])
        if key not in sums or sums[key].shape != shape:
            padded_sums = np.zeros(shape, np.float32)
            padded_sums[:, :, modes] = sums.get(key, 0.0)
            sums[key] = padded_sums
    return sums, np.concatenate(is_degenerate)


def compute_intervals(
    key: tuple[str, str], estimate: Floats, moments: Floats, resample_count: int, z: float
) -> dict[str, Floats]:
    """Return intervals of ± `z` root mean square errors, which include the bias."""
    (bias, mean_square) = moments[0].astype(float)
    stabilized_mean_square = moments[-1, 1].astype(float)
    se = np.sqrt(np.maximum(mean_square - bias**2, 0) * resample_count / (resample_count - 1))
    low, high = (
        _list_scales(key, estimate)[-1] + sign * z * np.sqrt(stabilized_mean_square)
        for sign in (-1, 1)
    )
    if key[0] != "weight":
        low, high = np.minimum(np.tanh(low), estimate), np.maximum(np.tanh(high), estimate)
    # A value that is equal in all resamples, such as a view's only loading, has no ratio.
    is_variable = se > max(1e-9, 10 * float(np.finfo(moments.dtype).eps)) * np.abs(estimate)
    ratio = np.divide(estimate, se, out=np.full_like(se, np.nan), where=is_variable)
    return {"estimate": estimate, "low": low, "high": high, "se": se, "ratio": ratio}


def correct_correlations(
    fisher_z: Floats, moments: Floats, is_correctable: Any, z: float
) -> pd.DataFrame:
    """Return the correlations minus their bootstrap bias, with intervals.

    That removes too little from a mode that is mostly noise. So where held-out correlations are not
    consistently positive there is no estimate, and the lower limit is zero.
    """
    bias, mean_square = moments
    corrected_z, half_width = fisher_z - bias, z * np.sqrt(np.maximum(mean_square - bias**2, 0))
    estimate, low, high = (
        np.tanh(np.maximum(corrected_z + sign * half_width, 0)) for sign in (0, -1, 1)
    )
    values = (np.where(is_correctable, estimate, np.nan), np.where(is_correctable, low, 0.0), high)
    columns = dict(zip(CORRECTED_COLUMNS, values, strict=True))
    return pd.DataFrame(columns, build_mode_index(len(fisher_z))).reset_index()
