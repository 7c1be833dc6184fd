"""Arrange a view's features as the entries of a matrix or a tensor."""

from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from covary.core.errors import InputError
from covary.core.memory import check_memory
from covary.core.validation import validate_count
from covary.data.spatial.spaces import Space
from covary.data.views import Views


@dataclass(frozen=True)
class TensorLayout:
    """The feature at each entry of a tensor.

    An entry outside a mask has no feature, and two entries of a symmetric matrix share one.
    """

    column_indices: NDArray[np.intp]
    """Each entry's column, or -1."""
    axes: list[pd.Index]
    feature_count: int
    is_symmetric: bool = False

    def to_tensor(self, table: NDArray[np.float64]) -> NDArray[np.float64]:
        """Reshape the last axis of `table` to the tensor, with zeros where it has no feature."""
        tensor = table.take(self.column_indices, axis=-1)
        tensor[..., self.column_indices < 0] = 0
        return tensor

    def sum_by_feature(self, weights: NDArray[np.float64]) -> NDArray[np.float64]:
        """Sum `weights` (..., entries, modes) over each feature's entries."""
        sums = np.zeros((*weights.shape[:-2], self.feature_count + 1, weights.shape[-1]))
        np.add.at(sums.swapaxes(0, -2), self.column_indices.ravel(), weights.swapaxes(0, -2))
        return sums[..., :-1, :]


def infer_tensor_layout(data: Views, view: str, shape: Any) -> TensorLayout | None:
    """Return the layout from `shape`, the image grid or the column levels, in that order.

    Return None if `view` has only one feature axis.
    """
    columns, space = data.columns[view], data.spaces.get(view)
    if shape is not None:
        if not isinstance(shape, list | tuple):
            raise InputError(f"The shape of {view!r} must be like [64, 256], not {shape!r}.")
        lengths = [validate_count(f"Each length in the shape of {view!r}", n) for n in shape]
        if prod(lengths) != len(columns):
            raise InputError(
                f"The shape {lengths} has {prod(lengths):,} entries, but view {view!r} has "
                f"{len(columns):,} features."
            )
        if isinstance(columns, pd.MultiIndex) and list(columns.levshape) != lengths:
            raise InputError(
                f"View {view!r} has the shape {columns.levshape} already, not {lengths}."
            )
        indices, axes = np.arange(len(columns)).reshape(lengths), [*map(pd.RangeIndex, lengths)]
        return TensorLayout(indices, [*axes], len(columns)) if len(lengths) > 1 else None
    if space is not None:
        return _build_image_layout(space, columns)
    if columns.nlevels == 1:
        return None
    levels = [columns.get_level_values(level) for level in range(columns.nlevels)]
    codes, level_values = zip(
        *(axis.factorize(use_na_sentinel=False) for axis in levels), strict=True
    )
    byte_count = 8 * prod(map(len, level_values))
    check_memory(byte_count, f"The product of the levels of {view!r}", "Use fewer levels.")
    indices = np.full([len(axis) for axis in level_values], -1)
    indices[codes] = np.arange(len(columns))
    named_axes = [axis.rename(name) for axis, name in zip(level_values, columns.names, strict=True)]
    return TensorLayout(indices, named_axes, len(columns))


def _build_image_layout(space: Space, columns: pd.Index) -> TensorLayout | None:
    grid = space.grid
    if space.is_regional or grid.kind not in ("volume", "matrix"):
        return None
    indices = np.append(columns.get_indexer(space.features), -1)[space.assignment]
    indices = indices.reshape(grid.shape)
    if grid.kind == "matrix":
        indices = indices if grid.is_directed else np.maximum(indices, indices.T)
        nodes = pd.Index(grid.names) if grid.names else pd.RangeIndex(len(indices))
        node_axes = [nodes.rename("row"), nodes.rename("column")]
        return TensorLayout(indices, node_axes, len(columns), is_symmetric=not grid.is_directed)
    coordinates = [np.unique(values) for values in np.nonzero(indices >= 0)]
    axes = [pd.Index(values, name=name) for values, name in zip(coordinates, "ijk", strict=True)]
    return TensorLayout(indices[np.ix_(*coordinates)], axes, len(columns))
