"""Single-precision products of a column chunk in which each resample reads only its `rows`.

`rows` is (batch, a multiple of 4), and those after a resample's `row_counts` are padding. Both
kernels hold a block of sums in registers, and process a tile of columns at a time, so that it stays
in the cache for the whole batch. Indices are unsigned, because a check for negative ones prevents
vectorisation.
"""

import numpy as np
from numba.extending import register_jitable
from numpy.typing import NDArray

from covary.backend.simd import (
    VECTOR_WIDTH,
    Triple,
    accumulate_triple,
    broadcast_scalar,
    load_triple,
    multiply_add,
    store_triple,
)
from covary.linalg.column_chunks import Float32Array
from covary.solvers.compilation import compile_kernel

_TILE_WIDTH = 896
_PANEL_WIDTH = 3 * VECTOR_WIDTH


@register_jitable(forceinline=True)
def _combine_block(
    panel: Float32Array,
    rows: NDArray[np.uint64],
    coefficients: Float32Array,
    indices: tuple[int, int, int],
    is_full: bool,
    squares_last: bool,
) -> tuple[Triple, ...]:
    """Return a panel's four combinations before `stop`; unless `is_full`, the first two are 0."""
    b, row_count, stop = indices
    zero, last = broadcast_scalar(0), np.uint64(stop - 1)
    s0 = s1 = s2 = s3 = (zero, zero, zero)
    for i in range(np.uint64(row_count)):
        x = load_triple(panel, np.intp(rows[b, i]) * _PANEL_WIDTH, VECTOR_WIDTH)
        if is_full:
            s0 = accumulate_triple(s0, broadcast_scalar(coefficients[b, i, last - np.uint64(3)]), x)
            s1 = accumulate_triple(s1, broadcast_scalar(coefficients[b, i, last - np.uint64(2)]), x)
        s2 = accumulate_triple(s2, broadcast_scalar(coefficients[b, i, last - np.uint64(1)]), x)
        if squares_last:
            x = (
                multiply_add(x[0], x[0], zero),
                multiply_add(x[1], x[1], zero),
                multiply_add(x[2], x[2], zero),
            )
        s3 = accumulate_triple(s3, broadcast_scalar(coefficients[b, i, last]), x)
    return s0, s1, s2, s3


@compile_kernel
def combine_rows(
    chunk: Float32Array,
    rows: NDArray[np.uint64],
    row_counts: NDArray[np.intp],
    coefficients: Float32Array,
    squares_last: bool,
) -> Float32Array:
    """Return (batch, k, columns): linear combinations of each resample's rows.

    `coefficients` is (batch, rows, an even k). With `squares_last`, the last combination is of the
    squared rows.
    """
    (batch_size, _, vector_count), (row_count, column_count) = coefficients.shape, chunk.shape
    if column_count < _PANEL_WIDTH:
        padding = np.zeros((row_count, _PANEL_WIDTH - column_count), np.float32)
        chunk = np.ascontiguousarray(np.hstack((chunk, padding)))
    width = chunk.shape[1]
    products = np.empty((batch_size, vector_count, width), np.float32)
    panel = np.empty((row_count, _PANEL_WIDTH), np.float32)
    for next_start in range(0, width, _PANEL_WIDTH):
        start = min(next_start, width - _PANEL_WIDTH)  # the last panel overlaps the previous one
        for row in range(row_count):
            vectors = load_triple(chunk, row * width + start, VECTOR_WIDTH)
            store_triple(panel, row * _PANEL_WIDTH, vectors)
        for b in range(batch_size):
            # Blocks of four combinations, from the last. The first block may have only two.
            for stop in range(vector_count, 0, -4):
                indices, end = (b, row_counts[b], stop), (b * vector_count + stop) * width + start
                # Constant flags compile one loop for each case.
                if stop > 2 and squares_last and stop == vector_count:
                    sums = _combine_block(panel, rows, coefficients, indices, True, True)
                elif stop > 2:
                    sums = _combine_block(panel, rows, coefficients, indices, True, False)
                elif squares_last and stop == vector_count:
                    sums = _combine_block(panel, rows, coefficients, indices, False, True)
                else:
                    sums = _combine_block(panel, rows, coefficients, indices, False, False)
                if stop > 2:
                    store_triple(products, end - 4 * width, sums[0])
                    store_triple(products, end - 3 * width, sums[1])
                store_triple(products, end - 2 * width, sums[2])
                store_triple(products, end - width, sums[3])
    return products if width == column_count else products[:, :, :column_count].copy()


@compile_kernel
def project_rows(
    chunk: Float32Array,
    rows: NDArray[np.uint64],
    row_counts: NDArray[np.intp],
    weights: Float32Array,
) -> Float32Array:
    """Return (batch, rows, k): each resample's rows times its `weights` (batch, k, columns)."""
    (batch_size, row_count), vector_count = rows.shape, weights.shape[1]
    padded_count = vector_count + vector_count % 2
    scores = np.zeros((batch_size, row_count, padded_count), np.float32)
    tile = np.zeros((padded_count, _TILE_WIDTH), np.float32)
    for start in range(0, chunk.shape[1], _TILE_WIDTH):
        offset, width = np.uint64(start), np.uint64(min(_TILE_WIDTH, chunk.shape[1] - start))
        for b in range(batch_size):
            for k in range(vector_count):
                for j in range(width):
                    tile[k, j] = weights[b, k, offset + j]
            for i in range(0, row_counts[b], 4):
                r0, r1, r2, r3 = rows[b, i], rows[b, i + 1], rows[b, i + 2], rows[b, i + 3]
                for k in range(0, padded_count, 2):
                    u0 = u1 = u2 = u3 = v0 = v1 = v2 = v3 = np.float32(0)
                    for j in range(width):
                        x0, x1 = chunk[r0, offset + j], chunk[r1, offset + j]
                        x2, x3 = chunk[r2, offset + j], chunk[r3, offset + j]
                        u, v = tile[k, j], tile[k + 1, j]
                        u0, u1, u2, u3 = u0 + u * x0, u1 + u * x1, u2 + u * x2, u3 + u * x3
                        v0, v1, v2, v3 = v0 + v * x0, v1 + v * x1, v2 + v * x2, v3 + v * x3
                    for index, (u, v) in enumerate(((u0, v0), (u1, v1), (u2, v2), (u3, v3))):
                        scores[b, i + index, k] += u
                        scores[b, i + index, k + 1] += v
    return scores[:, :, :vector_count]
