"""Find a model's features among the columns of new data."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from covary.core.errors import InputError
from covary.core.formatting import format_list
from covary.data.columns.categories import build_absent_indicators
from covary.data.columns.labels import find_name_indices
from covary.data.spatial.spaces import Space
from covary.data.views import Views


def align_features(
    data: Views, view: str, expected: pd.Index, space: Space | None
) -> NDArray[np.float64]:
    """Return the values of `view` in the order of `expected`, the model's training columns."""
    if view not in data.arrays:
        raise InputError(f"The model needs view {view!r}; got {format_list(data.names)}.")
    values, columns = data.arrays[view], data.columns[view]
    if space is not None and (view_space := data.spaces.get(view)) is not None:
        space.grid.check_alignment(view_space.grid, "the model's", f"view {view!r}")
        if space.is_regional and view_space != space:
            raise InputError(f"View {view!r} was read with another atlas or mask than the model's.")
    if columns.equals(expected):
        return values
    is_unnamed = isinstance(columns, pd.RangeIndex) or isinstance(expected, pd.RangeIndex)
    if is_unnamed and set(columns) != set(expected):
        if len(columns) != len(expected):
            raise InputError(
                f"View {view!r} has {len(columns)} columns, but the model was fitted "
                f"with {len(expected)}."
            )
        return values
    indices = find_name_indices(columns, expected)
    indices[pd.Index(indices).duplicated(keep=False) & ~expected.isin(columns)] = -1
    if (absent := build_absent_indicators(values, columns, expected[indices < 0])) is not None:
        indices[indices < 0] = len(columns) + np.arange(absent.shape[1])
        values = np.hstack([values, absent])
    if (indices < 0).any():
        hint = " Read new scans with like=model, which gives them its features." if space else ""
        raise InputError(
            f"View {view!r} lacks the columns {format_list(expected[indices < 0])}, which the "
            f"model was fitted with.{hint}"
        )
    return values[:, indices]


def find_kernel_columns(data: Views, view: str) -> NDArray[np.intp]:
    """Return the index of each subject's column in the precomputed kernel `view`."""
    indices = data.columns[view].get_indexer(data.index)
    if (indices < 0).any():
        raise InputError(
            f"A precomputed kernel needs a column for each subject, but {view!r} has none for "
            f"{format_list(data.index[indices < 0], 3)}. Name its columns by the subjects' ids."
        )
    return indices
