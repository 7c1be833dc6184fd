"""Sort each column of a table independently, and rank its values."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

_STRIP_SIZE = 256
_CHUNK_VALUE_COUNT = 2**14


@dataclass(frozen=True)
class SortedColumns:
    """Sorted `values` and their `rows`, both (columns, subjects), with missing values last."""

    values: NDArray[np.float64]
    rows: NDArray[np.int32]
    counts: list[int]

    @classmethod
    def from_table(cls, table: NDArray[np.float64]) -> Self:
        """Sort each column of `table` (subjects, columns)."""
        values = copy_transposed(np.asarray(table, float))
        missing_mask = np.isnan(values)
        np.putmask(values, missing_mask, np.inf)  # NumPy's vectorised sort does not take NaN
        rows = np.empty(values.shape, np.int32)
        step = max(1, _CHUNK_VALUE_COUNT // max(1, len(table)))
        for start in range(0, len(values), step):
            chunk = values[start : start + step]
            rows[start : start + step] = order = np.argsort(chunk)
            chunk[:] = chunk.take(order + len(table) * np.arange(len(chunk))[:, None])
        return cls(values, rows, (len(table) - np.count_nonzero(missing_mask, axis=1)).tolist())

    def iterate_columns(self) -> Iterator[tuple[NDArray[np.float64], NDArray[np.int32]]]:
        """Yield each column's observed values in ascending order, and their row indices."""
        for values, rows, count in zip(self.values, self.rows, self.counts, strict=True):
            yield values[:count], rows[:count]


def find_level_bounds(sorted_values: NDArray[np.float64]) -> NDArray[np.intp]:
    """Return the flat index at which each run of equal values starts, followed by the size.

    A run does not extend beyond the last axis of `sorted_values`.
    """
    is_start = np.ones(sorted_values.size + 1, bool)
    np.not_equal(
        sorted_values[..., 1:],
        sorted_values[..., :-1],
        out=is_start[:-1].reshape(sorted_values.shape)[..., 1:],
    )
    return np.flatnonzero(is_start)


def compute_mean_ranks(starts: Any, stops: NDArray[Any]) -> NDArray[np.float64]:
    """Return the mean rank, from 1, of the sorted values at the positions `starts` to `stops`."""
    return (starts + stops + 1) / 2


def copy_transposed[T: np.generic](table: NDArray[T]) -> NDArray[T]:
    """Return a C-ordered copy of `table.T`, made in strips that fit in the CPU cache."""
    result, is_tall = np.empty(table.shape[::-1], table.dtype), table.shape[0] > table.shape[1]
    source, target = (table, result.T) if is_tall else (table.T, result)
    for start in range(0, len(source), _STRIP_SIZE):
        target[start : start + _STRIP_SIZE] = source[start : start + _STRIP_SIZE]
    return result
