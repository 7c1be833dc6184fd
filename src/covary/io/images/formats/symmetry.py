"""Test the symmetry of a connectivity matrix, and match its columns to its rows."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def is_symmetric(matrix: NDArray[Any]) -> bool:
    """Return whether the finite values of `matrix` are symmetric up to rounding."""
    values = np.where(np.isfinite(matrix), matrix, 0)
    return bool(np.abs(values - values.T).max() <= 1e-4 * np.abs(values).max())


def mirror_triangle(values: NDArray[Any]) -> NDArray[np.float64]:
    """Return a copy with a zero diagonal, in which an empty triangle or cell mirrors the other."""
    matrix = np.array(values, float)
    np.fill_diagonal(matrix, 0)
    lower = np.tri(len(matrix), dtype=bool)
    for triangle in (lower, lower.T):
        if not np.nan_to_num(matrix[triangle]).any():
            return np.where(triangle, matrix.T, matrix)
    has_reciprocal_pairs = np.isfinite(matrix + matrix.T)[~lower].any()
    return np.where(np.isnan(matrix) & has_reciprocal_pairs, matrix.T, matrix)


def has_permuted_columns(matrix: NDArray[np.float64]) -> bool:
    """Return whether an asymmetric matrix has the same sets of values in its rows and columns."""
    values = np.nan_to_num(matrix)
    if is_symmetric(mirror_triangle(matrix)) or len(np.unique(values)) <= len(values):
        return False  # a directed ring has the same sets too, but few distinct values
    row_sets, column_sets = (np.unique(np.sort(side), axis=0) for side in (values, values.T))
    return np.array_equal(row_sets, column_sets)


def match_columns_to_rows(column_names: list[Any], row_names: list[Any]) -> list[int]:
    """Return the order of the columns that matches the rows, if both name the same nodes."""
    columns, rows = ([str(n).casefold() for n in names] for names in (column_names, row_names))
    is_permutation = sorted(columns) == sorted(rows) and len(set(rows)) == len(rows)
    return list(map(columns.index, rows)) if is_permutation else list(range(len(columns)))
