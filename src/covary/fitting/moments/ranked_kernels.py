"""Numba kernels that gather and multiply the rows of a resample with ranked views.

The gathered table has the unranked `columns` first, followed by the centred ranks of each view,
which are half of its `bound_sums` minus `subject_count`. Each row is multiplied by its factor.
Import this module only where resamples are computed, because Numba is slow to import.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from covary.backend.simd import (
    VECTOR_WIDTH,
    accumulate_triple,
    broadcast_scalar,
    load_triple,
    load_vector,
    multiply_add,
    permute_entries,
    store_vector,
    sum_entries,
)
from covary.preprocessing.steps.kernels import Indices, Table
from covary.solvers.compilation import compile_kernel

type Sums = tuple[Indices, ...]
type _RowGroups = tuple[Indices, Indices, NDArray[np.uint8]]

_CHUNK_ROW_COUNT = 784
"""A chunk of this size fits in the L2 cache."""


@compile_kernel
def gather_rows(
    columns: Table, bound_sums: Sums, subject_count: int, rows: Indices, factors: Table, out: Table
) -> None:
    """Set `out` (columns, `rows`) to the gathered table."""
    offset = len(columns)
    for column in range(offset):
        source, target = columns[column], out[column]
        for index in range(len(rows)):
            target[index] = factors[index] * source[rows[index]]
    for sums in bound_sums:
        for column in range(len(sums)):
            source_sums, target = sums[column], out[offset + column]
            for index in range(len(rows)):
                target[index] = factors[index] * 0.5 * (source_sums[rows[index]] - subject_count)
        offset += len(sums)


@compile_kernel
def _group_rows(rows: Indices, row_count: int) -> _RowGroups:
    """Split the increasing `rows` into groups that one vector of a column covers.

    Return the row at which each vector starts, each group's first position in `rows`, and each
    row's index in its vector.
    """
    starts, positions = np.empty(len(rows), np.uintp), np.empty(len(rows), np.uintp)
    offsets, count, start = np.zeros(len(rows) + VECTOR_WIDTH, np.uint8), 0, -VECTOR_WIDTH
    for position in range(len(rows)):
        row: Any = np.intp(rows[position])
        new_start, is_new = min(row, row_count - VECTOR_WIDTH), row >= start + VECTOR_WIDTH
        starts[count], positions[count] = new_start, position
        start, count = new_start if is_new else start, count + is_new
        offsets[position] = row - start
    return starts[:count], positions[:count], offsets


@compile_kernel
def _compress_columns(
    columns: NDArray[Any], scale: float, shift: float, groups: _RowGroups, factors: Table, out: Any
) -> None:
    """Set `out` to the grouped rows of `scale * columns + shift`, times `factors`."""
    starts, positions, offsets = groups
    scales, shifts, zero = broadcast_scalar(scale), broadcast_scalar(shift), broadcast_scalar(0)
    for column in range(len(columns)):
        source, target = columns[column], out[column]
        for group in range(len(starts)):
            position = positions[group]
            values = multiply_add(scales, load_vector(source, starts[group]), shifts)
            values = permute_entries(offsets, position, values)
            store_vector(
                target, position, multiply_add(load_vector(factors, position), values, zero)
            )


@compile_kernel
def compress_rows(
    columns: Table, bound_sums: Sums, subject_count: int, rows: Indices, factors: Table, out: Table
) -> None:
    """Compute `gather_rows` with float32 vectors, for increasing `rows` among 8 or more.

    `out` must have `VECTOR_WIDTH` entries beyond `len(rows)`, which are overwritten.
    """
    groups, offset = _group_rows(rows, columns.shape[1]), len(columns)
    padded_factors = np.concatenate((factors, np.zeros(VECTOR_WIDTH, np.float32)))
    _compress_columns(columns, 1.0, 0.0, groups, padded_factors, out)
    for sums in bound_sums:
        _compress_columns(sums, 0.5, -subject_count / 2, groups, padded_factors, out[offset:])
        offset += len(sums)


@compile_kernel
def add_column_products(columns: NDArray[np.float32], length: int, out: Table) -> None:
    """Add the inner products of `columns[:, :length]` to the lower triangle of `out`.

    `columns` is (a multiple of 12, a multiple of 8), and its entries from `length` up to the next
    multiple of 8 are set to zero. Blocks of 4 x 3 products also write above the diagonal.
    """
    stride, zero = columns.shape[1], broadcast_scalar(0)
    columns[:, length : length + -length % VECTOR_WIDTH] = 0
    for first in range(0, len(out), 4):
        for second in range(0, min(first + 4, len(out)), 3):
            s0 = s1 = s2 = s3 = (zero, zero, zero)
            for position in range(0, length, VECTOR_WIDTH):
                x = load_triple(columns, second * stride + position, stride)
                index = first * stride + position
                s0 = accumulate_triple(s0, load_vector(columns, index), x)
                s1 = accumulate_triple(s1, load_vector(columns, index + stride), x)
                s2 = accumulate_triple(s2, load_vector(columns, index + 2 * stride), x)
                s3 = accumulate_triple(s3, load_vector(columns, index + 3 * stride), x)
            for i, sums in enumerate((s0, s1, s2, s3)):
                for j, vector in enumerate(sums):
                    if first + i < len(out) and second + j < len(out):
                        out[first + i, second + j] += sum_entries(vector)


@compile_kernel
def add_row_products(
    columns: Table, bound_sums: Sums, subject_count: int, rows: Indices, factors: Table, out: Table
) -> None:
    """Add the inner products of the columns of `compress_rows` to the lower triangle of `out`."""
    chunk = np.empty((len(out) + -len(out) % 12, _CHUNK_ROW_COUNT + VECTOR_WIDTH), np.float32)
    chunk[len(out) :] = 0
    for start in range(0, len(rows), _CHUNK_ROW_COUNT):
        stop = min(start + _CHUNK_ROW_COUNT, len(rows))
        compress_rows(
            columns, bound_sums, subject_count, rows[start:stop], factors[start:stop], chunk
        )
        add_column_products(chunk, stop - start, out)
