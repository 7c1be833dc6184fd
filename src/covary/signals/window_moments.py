"""The covariance matrices of sliding windows."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from covary.backend.arrays import Floats

_MIN_BLOCK_LENGTH, _CHUNK_CELL_COUNT = 16, 2**15


def compute_window_covariances(
    tables: list[Floats], starts: NDArray[np.intp], window_length: int, step: int
) -> Floats:
    """Return (windows, columns, columns) for the columns of all `tables`.

    If `step` divides `window_length`, overlapping windows share the scatter matrices of their
    blocks of `step` rows. A column that is constant in a window has a variance of exactly 0.
    """
    is_divisible = window_length % step == 0 and step >= _MIN_BLOCK_LENGTH
    block_length = step if is_divisible else window_length
    block_starts, blocks = np.unique(
        starts[:, None] + np.arange(0, window_length, block_length), return_inverse=True
    )
    first_rows, offsets, scatters = _compute_block_moments(tables, block_starts, block_length)
    means = first_rows[blocks] - first_rows[blocks[:, :1]] + offsets[blocks]
    means -= means.mean(axis=1, keepdims=True)
    covariances = block_length * (means.mT @ means)
    for indices in blocks.T:
        covariances += scatters[indices]
    covariances /= window_length - 1
    return covariances


def _compute_block_moments(
    tables: list[Floats], starts: NDArray[np.intp], length: int
) -> tuple[Floats, Floats, Floats]:
    """Return each block's first row, its mean minus that row, and its scatter matrix."""
    views = [sliding_window_view(table, length, axis=0).mT for table in tables]
    first_rows = np.hstack([table[starts] for table in tables])
    offsets, width = np.empty_like(first_rows), first_rows.shape[1]
    scatters, ones = np.empty((len(starts), width, width)), np.ones(length)
    chunk_size = max(1, _CHUNK_CELL_COUNT // (length * width))
    for start in range(0, len(starts), chunk_size):
        chunk = slice(start, start + chunk_size)
        rows = np.concatenate([view[starts[chunk]] for view in views], axis=-1)
        rows -= first_rows[chunk, None]
        offsets[chunk], scatters[chunk] = ones @ rows / length, rows.mT @ rows
    scatters -= length * offsets[:, :, None] * offsets[:, None, :]
    return first_rows, offsets, scatters
