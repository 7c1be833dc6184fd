"""Resamples of whole buckets of rows, whose sums are computed in one pass for a whole batch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import isqrt
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from covary.backend.arrays import Array, concatenate_parts, count_slice_items, get_namespace
from covary.backend.devices import copy_to_device_of

_MAX_CHUNK_BYTES = 2**25
"""The limit on the sums of buckets that are stored at once, unless the result is larger."""


class BucketLayout:
    """The rows of each bucket, padded to a common length so that all buckets form one array."""

    def __init__(self, row_buckets: NDArray[np.int16], bucket_count: int) -> None:
        sizes = np.bincount(row_buckets, minlength=bucket_count)
        self.is_row = np.arange(sizes.max()) < sizes[:, None]
        """(buckets, positions): False for the padding."""
        self.row_indices = np.zeros(self.is_row.shape, np.intp)
        self.row_indices[self.is_row] = np.argsort(row_buckets, kind="stable")

    def gather_rows(self, table: Array, buckets: slice = slice(None)) -> Array:
        """Return (buckets, positions, columns). The padding holds copies of the first row."""
        xp, indices = get_namespace(table), self.row_indices[buckets]
        rows = xp.take(table, copy_to_device_of(indices.ravel(), table), axis=0)
        return xp.reshape(rows, (*indices.shape, table.shape[1]))


@dataclass(frozen=True)
class BucketWeights:
    """A batch of resamples in which all rows of a bucket have the same multiplicity."""

    row_buckets: NDArray[np.int16]
    """(assignments, subjects): the bucket of each row."""
    assignments: NDArray[np.intp]
    """(batch,), in increasing order: the assignment that each resample uses."""
    weights: NDArray[Any]
    """(batch, buckets): counts, or a mask."""

    def iterate_assignments(self) -> Iterator[tuple[NDArray[np.int16], NDArray[Any]]]:
        """Yield each assignment's `row_buckets`, with the `weights` of its resamples."""
        for index, row_buckets in enumerate(self.row_buckets):
            yield row_buckets, self.weights[self.assignments == index]

    def expand_to_rows(self) -> NDArray[Any]:
        """Return (batch, subjects): the multiplicity of each row."""
        parts = [w.T.take(row_buckets, axis=0) for row_buckets, w in self.iterate_assignments()]
        return concatenate_parts(parts, axis=1).T

    def select_subjects(self, mask: NDArray[np.bool_]) -> Self:
        """Return the same resamples for the subjects in `mask`."""
        return replace(self, row_buckets=self.row_buckets[:, mask])


@dataclass(frozen=True)
class BucketFlips:
    """A batch of sign flips. A row's sign is its coset's sign times its bucket's Hadamard entry."""

    layout: BucketLayout
    coset_signs: NDArray[np.int8]
    """(cosets, subjects). A sign of 0 omits the row."""
    cosets: NDArray[np.intp]
    """(batch,), in increasing order: the coset of each flip."""
    hadamard_rows: NDArray[np.intp]
    """(batch,): the row of the Sylvester-Hadamard matrix that gives the signs of the buckets."""

    def __len__(self) -> int:
        return len(self.cosets)

    def __mul__(self, other: "BucketFlips | NDArray[Any]") -> Self:
        """Return the product with flips of the same cosets, or with one factor for each row."""
        if not isinstance(other, BucketFlips):
            return replace(self, coset_signs=self.coset_signs * other)
        signs, rows = self.coset_signs * other.coset_signs, self.hadamard_rows ^ other.hadamard_rows
        return replace(self, coset_signs=signs, hadamard_rows=rows)

    def expand_to_rows(self) -> NDArray[np.int8]:
        """Return (batch, subjects): the sign of each row."""
        row_buckets = np.empty(self.coset_signs.shape[1], np.intp)
        row_buckets[self.layout.row_indices[self.layout.is_row]] = np.nonzero(self.layout.is_row)[0]
        bucket_signs = build_hadamard_rows(self.hadamard_rows, len(self.layout.is_row))
        return bucket_signs.take(row_buckets, axis=1) * self.coset_signs[self.cosets]

    def compute_products(self, flipped: Array, fixed: Array) -> Array:
        """Return (batch, flipped columns, fixed columns), for tables from `layout.gather_rows`."""
        xp, parts = get_namespace(fixed), []
        for coset in np.unique(self.cosets).tolist():
            signs = self.coset_signs[coset].take(self.layout.row_indices) * self.layout.is_row
            factors = xp.astype(copy_to_device_of(signs, fixed), fixed.dtype)[..., None]

            def multiply_buckets(buckets: slice, factors: Array = factors) -> Array:
                return (flipped[buckets, ...] * factors[buckets, ...]).mT @ fixed[buckets, ...]

            parts.append(self._sum_buckets(multiply_buckets, coset, flipped, fixed))
        return concatenate_parts(parts)

    def _sum_buckets(
        self, multiply_buckets: Callable[[slice], Array], coset: int, flipped: Array, fixed: Array
    ) -> Array:
        rows, (bucket_count, _, width) = self.hadamard_rows[self.cosets == coset], flipped.shape
        shape = (width, fixed.shape[2])
        if 4 * len(rows) < bucket_count:
            weights = build_hadamard_rows(rows, bucket_count)
            return sum_weighted_buckets(multiply_buckets, weights, shape, flipped[0, ...])
        sums = _stack_buckets(multiply_buckets, range(bucket_count), shape, flipped[0, ...])
        return get_namespace(sums).reshape(_apply_hadamard(sums, rows), (len(rows), *shape))


def build_hadamard_rows(rows: NDArray[np.intp], size: int) -> NDArray[np.int8]:
    """Return `rows` of the Sylvester-Hadamard matrix, whose `size` is a power of two."""
    bit_counts = np.bitwise_count(
        rows.astype(np.uint16)[:, None] & np.arange(size, dtype=np.uint16)
    )
    return 1 - 2 * (bit_counts & 1).view(np.int8)


def _apply_hadamard(sums: Array, rows: NDArray[np.intp]) -> Array:
    """Return `rows` of H @ `sums`, which is overwritten. H is the Kronecker square of a matrix."""
    xp, (bucket_count, width) = get_namespace(sums), sums.shape
    size = isqrt(bucket_count)
    factor = xp.astype(
        copy_to_device_of(build_hadamard_rows(np.arange(size), size), sums), sums.dtype
    )
    cube, indices = xp.reshape(sums, (size, size, width)), copy_to_device_of(rows, sums)
    is_in_order = np.array_equal(rows, np.arange(bucket_count))
    step = count_slice_items(8 * bucket_count, sums)
    for start in range(0, width, step):
        columns = slice(start, min(start + step, width))
        transformed = factor @ xp.reshape(factor @ cube[..., columns], (size, -1))
        transformed = xp.reshape(transformed, (bucket_count, -1))
        transformed = transformed if is_in_order else xp.take(transformed, indices, axis=0)
        if step >= width:
            return transformed
        sums[: len(rows), columns] = transformed
    return sums[: len(rows), :]


def _stack_buckets(
    multiply_buckets: Callable[[slice], Array], buckets: range, shape: tuple[int, int], rows: Array
) -> Array:
    """Return (buckets, entries), computed in slices that fit in the cache."""
    xp, entry_count = get_namespace(rows), shape[0] * shape[1]
    sums = xp.empty((len(buckets), entry_count), dtype=rows.dtype, device=rows.device)
    step = count_slice_items(8 * (rows.shape[0] * rows.shape[1] + entry_count), rows)
    for start in range(0, len(buckets), step):
        part = buckets[start : start + step]
        products = multiply_buckets(slice(part.start, part.stop))
        sums[start : start + len(part), :] = xp.reshape(products, (len(part), entry_count))
    return sums


def sum_weighted_buckets(
    multiply_buckets: Callable[[slice], Array],
    weights: NDArray[Any],
    shape: tuple[int, int],
    bucket_rows: Array,
) -> Array:
    """Return (batch, *shape): the sums of the buckets' products under `weights` (batch, buckets).

    `multiply_buckets` returns (buckets, *shape) for a slice of the buckets. `bucket_rows` has the
    shape, the type and the device of the rows that it copies for one bucket.
    """
    xp, (batch_size, bucket_count) = get_namespace(bucket_rows), weights.shape
    factors = xp.astype(copy_to_device_of(weights, bucket_rows), bucket_rows.dtype)
    step = max(batch_size, _MAX_CHUNK_BYTES // (8 * shape[0] * shape[1]))
    total = None
    for start in range(0, bucket_count, step):
        buckets = range(start, min(start + step, bucket_count))
        sums = _stack_buckets(multiply_buckets, buckets, shape, bucket_rows)
        sums = _multiply_in_place(factors[:, start : buckets.stop], sums)
        if total is None:
            total = sums
        else:
            total += sums
    return xp.reshape(total, (batch_size, *shape))


def _multiply_in_place(factors: Array, sums: Array) -> Array:
    """Return `factors @ sums`. If `factors` is square, it overwrites `sums` in slices.

    That saves the page faults of a second large array.
    """
    (row_count, bucket_count), width = factors.shape, sums.shape[1]
    step = count_slice_items(32 * bucket_count, sums)
    if row_count != bucket_count or step >= width:
        return factors @ sums
    for start in range(0, width, step):
        columns = slice(start, min(start + step, width))
        sums[:, columns] = factors @ sums[:, columns]
    return sums
