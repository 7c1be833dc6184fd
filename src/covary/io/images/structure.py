"""Read the prior structure of a view's features: their groups and their adjacency."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from covary.core.errors import InputError
from covary.data.columns.labels import normalize_label
from covary.data.spatial.images import get_view_space
from covary.io.files import expand_sources
from covary.io.images.anatomy import label_features
from covary.io.images.formats.connectivity import open_matrices
from covary.io.images.formats.freesurfer import is_annotation_file, is_label_file
from covary.io.images.frames import is_image
from covary.io.tables.formats import open_table
from covary.io.tables.raw_table import is_missing_marker


def read_feature_groups(source: Any, like: Any = None, view: str | None = None) -> pd.Series:
    """Read the group of each feature, for `StructuredSparseCCA`.

    Parameters
    ----------
    source : a table, or an atlas
        The table has a header, and the columns `feature` and `group`, or just two in that order.
    like, view
        For an atlas, the images whose voxels or vertices it groups, as for `to_image`.
    """
    first, *_ = expand_sources(source)
    is_freesurfer_atlas = is_annotation_file(first) or is_label_file(first)
    if isinstance(first, str) and not (is_image(first) or is_freesurfer_atlas):
        return _read_group_table(Path(first))
    space = get_view_space(like, view)[0]
    if space.is_regional or space.grid.kind == "matrix":
        raise InputError("An atlas groups voxels or vertices. For other features, give a table.")
    return label_features(source, None, space)


def _read_group_table(path: Path) -> pd.Series:
    table = open_table(path, header=True)
    column_indices = [index for index, name in enumerate(table.header) if name]
    if len(column_indices) > 2 and (group_index := table.find_column("group")) is not None:
        column_indices = [table.find_column("feature") or column_indices[0], group_index]
    if len(column_indices) != 2 and len(column_indices := list(range(len(table.header)))) != 2:
        raise InputError(
            f"{table.name} must have two columns, the features and their groups, or else columns "
            "that are named 'feature' and 'group'."
        )
    names, groups = (
        [" ".join(cell.split()) for cell in table.read_cells(index).tolist()]
        for index in column_indices
    )
    if len(set(names)) < len(set(groups)) == len(groups):  # the columns are swapped
        names, groups = groups, names
    if all(map(is_missing_marker, names)) or all(map(is_missing_marker, groups)):
        raise InputError(f"A column of {table.name} is empty.")
    return pd.Series(
        [None if is_missing_marker(group) else normalize_label(group) for group in groups],
        names,
        object,
    )


def read_adjacency(source: str) -> Any:
    """Read a square matrix: a data frame if the file names the features, or else an array."""
    frames = open_matrices(source)
    if frames.frame_count != 1 or frames.grid.kind != "matrix":
        raise InputError(f"{frames.name} must hold one adjacency matrix.")
    names = list(frames.grid.names)
    values = np.nan_to_num(frames.read_flat_frame(0).reshape(frames.grid.shape))
    has_default_names = names == [str(index + 1) for index in range(len(names))]
    return values if has_default_names else pd.DataFrame(values, names, names)
