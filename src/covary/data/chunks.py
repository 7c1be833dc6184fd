"""Iterate over memory-mapped arrays in chunks of rows."""

from collections.abc import Iterator
from mmap import mmap
from typing import Any

import numpy as np

from covary.data.views import Views

_CHUNK_VALUE_COUNT, _MIN_ROW_COUNT = 2**21, 256


class RowChunks:
    """A reusable iterable over chunks of rows of a `Views`, or of two arrays."""

    def __init__(self, X: Any, y: Any, feature_count: int) -> None:
        self._tables = (X, y)
        self._chunk_size = max(_MIN_ROW_COUNT, _CHUNK_VALUE_COUNT // feature_count)

    def __iter__(self) -> Iterator[Any]:
        X, y = self._tables
        for start in range(0, len(X), self._chunk_size):
            rows = slice(start, start + self._chunk_size)
            yield X[rows] if isinstance(X, Views) else (X[rows], y[rows])

    @property
    def first_row(self) -> Views:
        """The first row as a `Views`, which gives the view names and columns."""
        X, y = self._tables
        return X[:1] if isinstance(X, Views) else Views({"X": X[:1], "Y": y[:1]})


def _is_mapped(array: Any) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap)


def split_memory_mapped(X: Any, y: Any, only_tall: bool = False) -> RowChunks | None:
    """Return the chunks of a `Views` or of two arrays if any is memory-mapped, and else None.

    With `only_tall`, data that have more columns than rows also give None.
    """
    tables = list(X.arrays.values()) if isinstance(X, Views) else [X, y]
    if not (
        all(isinstance(table, np.ndarray) for table in tables) and any(map(_is_mapped, tables))
    ):
        return None
    if {table.shape[:1] for table in tables} != {(len(X),)} or not len(X):
        return None  # the in-memory fit raises the appropriate error
    feature_count = sum(table[0].size for table in tables)
    return None if only_tall and feature_count > len(X) else RowChunks(X, y, max(1, feature_count))
