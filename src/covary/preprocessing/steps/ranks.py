"""Ranks among the training subjects, without a new sort for each resample."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covary.backend.arrays import Floats
from covary.linalg.sorted_columns import (
    SortedColumns,
    compute_mean_ranks,
    copy_transposed,
    find_level_bounds,
)

_WORD_BYTE_COUNT = 8


def _select_unsigned_type(max_value: int) -> np.dtype[Any]:
    return np.promote_types(np.min_scalar_type(max_value), np.uint16)


class Ranks:
    """The sort order of each column of a complete table. Equal values form a level."""

    def __init__(self, values: Floats) -> None:
        columns, row_count = SortedColumns.from_table(values), len(values)
        index_type = _select_unsigned_type(row_count)
        self._order = columns.rows.astype(index_type)
        bounds = find_level_bounds(columns.values)
        del columns
        tie_counts, starts = np.diff(bounds), bounds[:-1] % row_count
        levels = np.arange(len(tie_counts)).repeat(tie_counts).reshape(self._order.shape)
        self._sorted_levels = (levels - levels[:, :1]).astype(index_type)
        del levels
        sums = (2 * starts + tie_counts).astype(_select_unsigned_type(2 * row_count))
        self.bound_sums = self._undo_sort(sums.repeat(tie_counts))
        """(columns, rows): the number of smaller values plus that of smaller or equal ones."""

    def _undo_sort(self, sorted_values: NDArray[Any]) -> NDArray[Any]:
        result = np.empty(self._order.shape, sorted_values.dtype)
        np.put_along_axis(result, self._order, sorted_values.reshape(result.shape), axis=1)
        return result

    @cached_property
    def _levels(self) -> NDArray[Any]:
        return self._undo_sort(self._sorted_levels)

    def compute_ranks(self, counts: NDArray[Any] | None = None) -> Floats:
        """Return every row's rank, from 1, among all rows or in a resample with these `counts`.

        Ties get their mean rank. A value that the resample lacks lies halfway between the ranks of
        its neighbours.
        """
        sums = self.bound_sums if counts is None else next(self.iterate_bound_sums(counts[None]))
        return compute_mean_ranks(0.0, copy_transposed(sums))

    def iterate_bound_sums(self, counts: NDArray[Any]) -> Iterator[NDArray[Any]]:
        """Yield the `bound_sums` in each resample of `counts`, which later ones overwrite.

        One pass serves as many resamples as fit in a word.
        """
        from covary.preprocessing.steps.kernels import sum_level_bounds

        dtype = _select_unsigned_type(2 * int(counts.sum(axis=1).max()))
        group_size = min(len(counts), _WORD_BYTE_COUNT // dtype.itemsize)
        shifts = np.arange(group_size, dtype=np.uint64)[:, None] * (8 * dtype.itemsize)
        buffer = np.empty((group_size, *self._order.shape), dtype)
        for start in range(0, len(counts), group_size):
            group = counts[start : start + group_size].astype(np.uint64)
            words, sums = (group << shifts[: len(group)]).sum(axis=0), buffer[: len(group)]
            sum_level_bounds(self._order, self._sorted_levels, self._levels, words, sums)
            yield from sums


def select_sorted_columns(columns: SortedColumns, counts: NDArray[Any]) -> SortedColumns:
    """Return the sorted columns of the table that has each row `counts` times, without a sort."""
    from covary.preprocessing.steps.kernels import select_sorted_rows

    bounds = np.cumulative_sum(counts, dtype=np.uint64, include_initial=True)
    shape = (len(columns.values), int(bounds[-1]) + 1)
    values, rows = np.empty(shape), np.empty(shape, np.int32)
    select_sorted_rows(
        columns.values, columns.rows.view(np.uint32), bounds, values, rows.view(np.uint32)
    )
    values, rows = values[:, :-1], rows[:, :-1]
    return SortedColumns(values, rows, [int(column.searchsorted(np.inf)) for column in values])


def rank_new_values(sorted_values: Floats, values: Floats) -> Floats:
    """Return the ranks of new `values` relative to the columns of `sorted_values`."""
    ranks = np.full(values.shape[::-1], np.nan)
    columns = SortedColumns.from_table(values).iterate_columns()  # sorted keys are found faster
    for target, reference, (keys, rows) in zip(
        ranks, copy_transposed(sorted_values), columns, strict=True
    ):
        target[rows] = compute_mean_ranks(
            reference.searchsorted(keys), reference.searchsorted(keys, "right")
        )
    return copy_transposed(ranks)


def invert_ranks(sorted_values: Floats, ranks: Floats) -> Floats:
    """Return the interpolated values that have these `ranks` in the columns of `sorted_values`."""
    positions = np.arange(1, len(sorted_values) + 1)
    pairs = zip(ranks.T, sorted_values.T, strict=True)
    return np.column_stack([np.interp(rank, positions, column) for rank, column in pairs])
