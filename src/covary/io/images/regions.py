"""Masks and atlases, which assign the elements of a grid to features."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any
from unicodedata import normalize

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from covary.core.diagnostics import emit_warning
from covary.core.errors import InputError
from covary.core.formatting import format_list
from covary.data.spatial.images import parse_cifti_axis
from covary.data.spatial.spaces import Grid, Space
from covary.io.files import expand_sources, is_path
from covary.io.images.alignment import align_frames
from covary.io.images.formats.brain_images import open_image
from covary.io.images.formats.freesurfer import (
    is_annotation_file,
    is_label_file,
    open_annotation,
    open_labels,
)
from covary.io.images.frames import RIGHT_LABEL_OFFSET, Frames, join_hemispheres
from covary.io.tables.formats import open_table

_UNASSIGNED_NAME = "???"
"""Connectome Workbench's name for the label of no region."""


def _open_label_image(source: Any, role: str, scans: Frames) -> Frames:
    sources = expand_sources(source)
    if sources and all(map(is_label_file, sources)):
        return open_labels(list(map(Path, sources)), scans, allows_overlap=role == "mask")
    return align_frames(open_atlas(sources), scans.grid)


def open_atlas(sources: list[Any]) -> Frames:
    """Open a label image, or the annotations or label files of both hemispheres."""
    return join_hemispheres(
        [
            open_annotation(Path(file)) if is_annotation_file(file) else open_image(file)
            for file in sources
        ]
    )


def _read_labels(source: Any, role: str, scans: Frames) -> tuple[NDArray[np.int64], Frames]:
    frames = _open_label_image(source, role, scans)
    scans.grid.check_alignment(frames.grid, scans.name, f"the {role} {frames.name}")
    if frames.frame_count != 1:
        raise InputError(
            f"The {role} {frames.name} has {frames.frame_count:,} volumes, but needs one."
        )
    values = frames.read_flat_frame(0).astype(float)
    values[~np.isfinite(values)] = frames.background_label
    if np.abs(values - values.round()).max() > 1e-3:
        raise InputError(
            f"The {role} {frames.name} holds fractions, so it is a probability map or was "
            "interpolated. Threshold it, or resample it by nearest neighbour."
        )
    return values.round().astype(np.int64), frames


def read_mask(mask: Any, scans: Frames) -> NDArray[np.bool_]:
    """Return a flat boolean mask of the grid elements that may be features."""
    grid = scans.grid
    if grid.kind == "matrix":
        if mask is not None:
            raise InputError("Connectivity matrices take no mask.")
        node_count = grid.shape[0]
        return ~(
            np.eye(node_count, dtype=bool) if grid.is_directed else np.tri(node_count, dtype=bool)
        ).ravel()
    if mask is None:
        return np.ones(grid.size, bool)
    values, frames = _read_labels(mask, "mask", scans)
    if not (is_inside := values != frames.background_label).any():
        raise InputError(f"The mask {frames.name} is empty.")
    return is_inside


def build_atlas_space(
    atlas: Any, names: Any, is_allowed: NDArray[np.bool_], scans: Frames
) -> Space:
    """Return a space with one feature for each atlas label above the background label."""
    (values, frames), grid = _read_labels(atlas, "atlas", scans), scans.grid
    is_labeled = is_allowed & (values > frames.background_label)
    sides = grid.names if grid.kind == "surface" and len(grid.names) > 1 else ()
    values += RIGHT_LABEL_OFFSET * (np.arange(grid.size) >= grid.shape[0]) * bool(sides)
    unassigned = [label for label, name in frames.region_names.items() if name == _UNASSIGNED_NAME]
    if not (is_labeled := is_labeled & ~np.isin(values, unassigned)).any():
        raise InputError(f"The atlas {frames.name} has no region to use.")
    labels, feature_indices = np.unique(values[is_labeled], return_inverse=True)
    name_by_label, features = _read_atlas_names(names), []
    if names is not None and (
        unnamed_labels := sorted(set((labels % RIGHT_LABEL_OFFSET).tolist()) - set(name_by_label))
    ):
        raise InputError(f"atlas_names has no name for the labels {format_list(unnamed_labels)}.")
    if (
        len(distinct_labels := set((labels % RIGHT_LABEL_OFFSET).tolist()))
        < len(labels)
        <= len(set(name_by_label) - {0})
    ):
        raise InputError(
            f"Both hemispheres of {frames.name} use the same {len(distinct_labels):,} labels, but "
            f"atlas_names has {len(name_by_label):,} names. Give one name for each label, which "
            "applies to both hemispheres."
        )
    for sided_label in labels.tolist():
        side, label_number = divmod(sided_label, RIGHT_LABEL_OFFSET)
        name = (
            name_by_label.get(label_number)
            or frames.region_names.get(sided_label)
            or f"region {label_number}"
        )
        features.append(f"{sides[side]} {name}" if sides else name)
    index, assignment = pd.Index(features), np.full(grid.size, -1, np.int32)
    index = index.where(
        ~index.duplicated(keep=False), index + " " + (labels % RIGHT_LABEL_OFFSET).astype(str)
    )
    assignment[is_labeled] = feature_indices
    return Space(grid, assignment, index, is_regional=True)


def _read_atlas_names(names: Any) -> dict[int, str]:
    if names is None or isinstance(names, Mapping | pd.Series):
        return {int(key): str(name) for key, name in ({} if names is None else names).items()}
    if not is_path(names):
        raise InputError("atlas_names is a dict of label -> name, or a table of both.")
    table = open_table(Path(names), header=False)
    if not table.read_cells(0)[0].strip().isdecimal():
        table = open_table(Path(names), header=True)
    columns = [
        [
            " ".join(normalize("NFC", cell).split()).removesuffix(".0")
            for cell in table.read_cells(n).tolist()
        ]
        for n in range(len(table.header))
    ]
    integer_columns = [n for n, cells in enumerate(columns) if all(map(str.isdecimal, cells))]
    text_columns = [n for n in range(len(columns)) if n not in integer_columns]

    def select_column(candidates: list[int], preferred_names: tuple[str, ...]) -> list[str]:
        matches = [
            n for name in preferred_names for n in candidates if table.header[n].lower() == name
        ]
        return columns[(matches or [n for n in candidates if table.header[n]] or candidates)[0]]

    if not (integer_columns and text_columns):
        raise InputError(f"{table.name} must have the labels' numbers, and then their names.")
    labels = list(
        map(int, select_column(integer_columns, ("index", "label", "value", "id", "number")))
    )
    if len(set(labels)) < len(labels):
        raise InputError(f"{table.name} repeats the numbers of some labels.")
    return dict(
        zip(labels, select_column(text_columns, ("name", "label", "region", "roi")), strict=True)
    )


def drop_uncovered_regions(
    space: Space, values: NDArray[np.float64]
) -> tuple[Space, NDArray[np.float64]]:
    """Return `space` and `values` without the regions that are missing in every scan."""
    if (is_covered := ~np.isnan(values).all(axis=0)).all() or not is_covered.any():
        return space, values
    emit_warning(f"No scan covers {format_list(space.features[~is_covered])}, which was left out.")
    new_indices = np.append(np.where(is_covered, np.cumsum(is_covered) - 1, -1), -1).astype(
        np.int32
    )
    space = replace(
        space, assignment=new_indices[space.assignment], features=space.features[is_covered]
    )
    return space, values[:, is_covered]


def build_element_space(grid: Grid, indices: NDArray[np.intp]) -> Space:
    """Return a space with one feature for each element in `indices`, named by its position."""
    assignment = np.full(grid.size, -1, np.int32)
    assignment[indices] = np.arange(len(indices))
    if grid.affine is not None:
        voxels = np.column_stack([*np.unravel_index(indices, grid.shape), np.ones(len(indices))])
        voxel_size = np.linalg.norm(grid.affine[:3, :3], axis=0).min()
        points = (voxels @ grid.affine[:3].T).round(3 if voxel_size >= 0.01 else 6) + 0.0
        names = [f"({x:g}, {y:g}, {z:g})" for x, y, z in points.tolist()]
    elif grid.kind == "matrix":
        separator = " > " if grid.is_directed else " ~ "
        pairs = zip(*np.divmod(indices, grid.shape[0]), strict=True)
        names = [f"{grid.names[a]}{separator}{grid.names[b]}" for a, b in pairs]
    else:
        structure_indices = np.repeat(np.arange(len(grid.shape)), grid.shape)
        element_numbers = (
            np.arange(grid.size) - (np.cumsum(grid.shape) - grid.shape)[structure_indices]
        )
        if grid.kind == "cifti" and hasattr(axis := parse_cifti_axis(grid), "vertex"):
            element_numbers = np.where(axis.vertex >= 0, axis.vertex, element_numbers)
        is_parcellated = grid.size == len(grid.shape)
        pairs = zip(
            structure_indices[indices].tolist(), element_numbers[indices].tolist(), strict=True
        )
        names = [
            f"{grid.names[structure] or 'vertex'}{f' {n}' * (not is_parcellated)}"
            for structure, n in pairs
        ]
    if (index := pd.Index(names)).has_duplicates:
        raise InputError(
            f"The images have several elements named {index[index.duplicated()][0]!r}."
        )
    return Space(grid, assignment, index, is_regional=False)
