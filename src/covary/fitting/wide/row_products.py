"""Multiply a column chunk with a batch of resamples, each of which needs only some of its rows.

One matrix product serves the whole batch. On the CPU, kernels that skip each resample's other rows
replace it where that saves enough arithmetic.
"""

from collections.abc import Callable
from math import ceil, prod
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import orth

from covary.backend.arrays import Array, Floats, get_namespace, sum_squares
from covary.backend.devices import copy_to_host
from covary.linalg.column_chunks import MIN_KERNEL_VALUE_COUNT, ChunkedResiduals
from covary.samples.draws import Masks

type Scanner = Callable[[Array], tuple[Array, Array]]
"""From a chunk to its products (batch, k, columns) and its sums of squares (batch, columns)."""

_MAX_KERNEL_ROW_FRACTION = 0.7
"""The kernels reach 75% to 90% of the speed of BLAS."""
_MIN_DOWNDATED_FRACTION = 0.25
"""A subtraction that leaves less of a column's sum of squares loses too many digits."""
_SPANNING_RESAMPLE_COUNT = 3
_ROW_MULTIPLE = 4
"""The kernels process this many rows together."""


def list_padded_rows(masks: Masks, multiple: int = 1) -> NDArray[np.intp]:
    """Return (batch, rows): the indices in each mask, padded with others to a common length."""
    row_count = ceil(max(1, int(masks.sum(axis=1).max())) / multiple) * multiple
    return np.argsort(~masks, axis=1, kind="stable")[:, :row_count]


class _KernelRows(NamedTuple):
    """The rows that the kernels read."""

    indices: NDArray[np.uint64]
    counts: NDArray[np.intp]


def _uses_kernels(table: ChunkedResiduals) -> bool:
    return not table.device and prod(table.shape) >= MIN_KERNEL_VALUE_COUNT


def _select_kernel_rows(table: ChunkedResiduals, masks: Masks) -> _KernelRows | None:
    """Return the rows in `masks`, or None if one matrix product is faster."""
    if not _uses_kernels(table):
        return None
    rows = list_padded_rows(masks, _ROW_MULTIPLE)
    if masks.mean() > _MAX_KERNEL_ROW_FRACTION or rows.shape[1] % _ROW_MULTIPLE:
        return None
    return _KernelRows(rows.astype(np.uint64), masks.sum(axis=1))


def _bind_kernel(
    rows: _KernelRows, row_vectors: Floats, counts: Floats | None = None
) -> Callable[[Array], Array]:
    """Return `combine_rows` for `row_vectors`, then zeros, then any `counts` of squared rows."""
    from covary.fitting.wide.kernels import combine_rows  # Numba is slow to import

    indices, vector_count = (
        (np.arange(len(row_vectors))[:, None], rows.indices),
        row_vectors.shape[1],
    )
    total_count = vector_count + (counts is not None)
    coefficients = np.zeros((*rows.indices.shape, total_count + total_count % 2), np.float32)
    coefficients[..., :vector_count] = row_vectors.mT[indices]
    if counts is not None:
        coefficients[..., -1] = counts[indices]
    return lambda chunk: combine_rows(chunk, *rows, coefficients, counts is not None)


def _bind_matrix_product(table: ChunkedResiduals, row_vectors: Floats) -> Callable[[Array], Array]:
    flat_vectors = table.convert_operand(row_vectors.reshape(-1, row_vectors.shape[2]))
    reshape = get_namespace(flat_vectors).reshape
    return lambda chunk: reshape(flat_vectors @ chunk, (*row_vectors.shape[:2], -1))


def build_multiplier(table: ChunkedResiduals, row_vectors: Floats) -> Callable[[Array], Array]:
    """Return the map from a chunk of `table` to `row_vectors` (batch, k, rows) @ that chunk."""
    if (rows := _select_kernel_rows(table, row_vectors.any(axis=1))) is None:
        return _bind_matrix_product(table, row_vectors)
    combine_rows = _bind_kernel(rows, row_vectors)
    return lambda chunk: combine_rows(chunk)[:, : row_vectors.shape[1]]


def build_scanner(table: ChunkedResiduals, vectors: Floats, counts: Floats) -> Scanner:
    """Return the sums over each resample's `counts`, of products with `vectors` and of squares.

    `vectors` is (batch, k, rows). Each has a norm of at most 1 in its resample.
    """
    weighted_vectors, vector_count = vectors * counts[:, None], vectors.shape[1]
    if rows := _select_kernel_rows(table, counts > 0):
        combine_rows = _bind_kernel(rows, weighted_vectors, counts)
        return lambda chunk: ((sums := combine_rows(chunk))[:, :vector_count], sums[:, -1])
    multiply_chunk, operand = (
        _bind_matrix_product(table, weighted_vectors),
        table.convert_operand(counts),
    )

    def scan_chunk(chunk: Array) -> tuple[Array, Array]:
        return multiply_chunk(chunk), operand @ (chunk * chunk)

    return _build_downdating_scanner(table, vectors, counts, scan_chunk) or scan_chunk


def _build_downdating_scanner(
    table: ChunkedResiduals, vectors: Floats, counts: Floats, scan_chunk: Scanner
) -> Scanner | None:
    """Return a scanner that subtracts the few omitted rows from the sums over all rows, or None.

    Those sums are cheap if all resamples' `vectors` lie in one small span, as linear preprocessing
    leaves them. `scan_chunk` serves the columns in which the omitted rows dominate.
    """
    omitted_counts, (batch_size, vector_count, row_count) = 1 - counts, vectors.shape
    rows = _select_kernel_rows(table, omitted_counts != 0)
    if rows is None or counts.max() > 1 or batch_size <= _SPANNING_RESAMPLE_COUNT:
        return None
    span = orth(vectors[:_SPANNING_RESAMPLE_COUNT].reshape(-1, row_count).T, rcond=1e-10)
    mixing = vectors @ span
    is_spanned = np.abs(vectors - mixing @ span.T).max() < 1e-9
    if not is_spanned or _MIN_DOWNDATED_FRACTION * np.vecdot(vectors, vectors).max() > 1:
        return None
    combine_rows = _bind_kernel(rows, -omitted_counts[:, None] * vectors, -omitted_counts)
    mix_totals, span_rows = _bind_matrix_product(table, mixing), table.convert_operand(span.T)

    def downdate_chunk(chunk: Array) -> tuple[Array, Array]:
        products, total_squares = mix_totals(span_rows @ chunk), sum_squares(chunk, 0)
        sums = combine_rows(chunk)
        products += sums[:, :vector_count]
        squares = sums[:, -1] + total_squares
        is_imprecise = squares.min(axis=0) < _MIN_DOWNDATED_FRACTION * total_squares
        if is_imprecise.any():
            products[..., is_imprecise], squares[:, is_imprecise] = scan_chunk(
                chunk[:, is_imprecise]
            )
        return products, squares

    return downdate_chunk


def multiply_pairwise(table: ChunkedResiduals, first: Array, second: Array) -> Array:
    """Return `first @ second.mT` for two (batch, k, columns) arrays of one chunk of `table`.

    For so few rows, the kernel is more than twice as fast as BLAS.
    """
    if not _uses_kernels(table):
        return first @ second.mT
    from covary.fitting.wide.kernels import project_rows

    batch_size, row_count, width = first.shape
    offsets = np.minimum(np.arange(row_count + -row_count % _ROW_MULTIPLE), row_count - 1)
    rows = (row_count * np.arange(batch_size)[:, None] + offsets).astype(np.uint64)
    counts = np.full(batch_size, row_count)
    return project_rows(first.reshape(-1, width), rows, counts, second)[:, :row_count]


class RowProjection:
    """The product of `table` with weights on its columns, summed over chunks on its device.

    Only the rows in `masks` (batch, rows) are valid in each resample.
    """

    def __init__(self, table: ChunkedResiduals, masks: Masks) -> None:
        self._shape, self._rows = masks.shape, _select_kernel_rows(table, masks)
        self._sums: Array = 0.0

    def add_chunk(self, chunk: Array, weights: Array) -> None:
        """Add the product of `chunk` with its `weights` (batch, k, columns)."""
        xp = get_namespace(chunk)
        if self._rows is None:
            products = chunk @ xp.reshape(weights, (-1, chunk.shape[1])).mT
        else:
            from covary.fitting.wide.kernels import project_rows

            products = project_rows(chunk, *self._rows, weights)
        self._sums += xp.astype(products, xp.float64)

    def compute_scores(self) -> Floats:
        """Return (batch, rows, k) on the host."""
        (batch_size, row_count), sums = self._shape, copy_to_host(self._sums)
        if self._rows is None:
            return np.ascontiguousarray(sums.reshape(row_count, batch_size, -1).swapaxes(0, 1))
        scores = np.zeros((*self._shape, sums.shape[2]))
        scores[np.arange(batch_size)[:, None], self._rows.indices] = sums
        return scores
