"""Index an image's elements as another grid does. Nothing is interpolated."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from covary.data.spatial.images import parse_cifti_axis
from covary.data.spatial.spaces import Grid
from covary.io.images.frames import Frames, import_nibabel


def align_frames(frames: Frames, grid: Grid) -> Frames:
    """Return `frames` on `grid`, with NaN for elements that they lack.

    Frames of another space are returned unchanged, for `Grid.check_alignment` to report.
    """
    if grid.kind != frames.grid.kind or grid.is_aligned_with(frames.grid):
        return frames
    if grid.kind == "volume":
        return _align_volumes(frames, grid)
    index_elements = {
        "surface": _index_vertices,
        "cifti": _index_grayordinates,
        "matrix": _index_connections,
    }[grid.kind]
    if (indices := index_elements(frames.grid, grid)) is None:
        return frames
    return replace(
        frames,
        grid=grid,
        array=None,
        read_frame=lambda i: np.append(frames.read_flat_frame(i), np.nan)[indices],
    )


def _align_volumes(frames: Frames, grid: Grid) -> Frames:
    source = frames.grid
    assert source.affine is not None and grid.affine is not None
    # Many programs copy an affine in microns or metres to a mask, and omit its unit.
    for scale in (1e-3, 1e3):
        if grid.is_aligned_with(
            replace(source, affine=np.diag([scale, scale, scale, 1]) @ source.affine)
        ):
            return replace(frames, grid=grid)
    if not (
        grid.nifti_space_code and source.nifti_space_code
    ):  # a guessed orientation does not justify a flip
        return frames
    orientations = import_nibabel().orientations
    transform = orientations.ornt_transform(
        orientations.io_orientation(source.affine), orientations.io_orientation(grid.affine)
    )
    shape = tuple(np.array(source.shape)[np.argsort(transform[:, 0])].tolist())
    affine = source.affine @ orientations.inv_ornt_aff(transform, source.shape)
    if not grid.is_aligned_with(replace(source, shape=shape, affine=affine)):
        return frames
    return replace(
        frames,
        grid=grid,
        array=None,
        read_frame=lambda index: orientations.apply_orientation(
            frames.read_frame(index), transform
        ),
    )


def _index_connections(source: Grid, target: Grid) -> NDArray[np.intp] | None:
    """Return each target connection's index in `source`, if both have the same named nodes."""
    if source.is_directed != target.is_directed or sorted(source.names) != sorted(target.names):
        return None
    if not source.names or len(set(source.names)) < len(source.names):
        return None
    nodes = pd.Index(source.names).get_indexer(pd.Index(target.names))
    return (nodes[:, None] * len(nodes) + nodes).ravel()


def _index_vertices(source: Grid, target: Grid) -> NDArray[np.intp] | None:
    """Return each target vertex's index in `source`, or -1. Only a sparse grid may be shorter."""
    if source.names != target.names:
        return None
    indices, start = [], 0
    for source_size, target_size in zip(source.shape, target.shape, strict=True):
        shorter = source if source_size < target_size else target
        if source_size != target_size and not shorter.is_sparse:
            return None
        vertices = np.arange(target_size)
        indices.append(np.where(vertices < source_size, start + vertices, -1))
        start += source_size
    return np.concatenate(indices)


def _index_grayordinates(source: Grid, target: Grid) -> NDArray[np.intp] | None:
    """Return each target grayordinate's index in `source`, or -1, if they share their spaces."""
    axes = source_axis, target_axis = parse_cifti_axis(source), parse_cifti_axis(target)
    if not all(hasattr(axis, "vertex") for axis in axes):
        return None
    for structure, vertex_count in source_axis.nvertices.items():
        if target_axis.nvertices.get(structure, vertex_count) != vertex_count:
            return None
    if all(axis.affine is not None for axis in axes):
        volumes = [Grid("volume", tuple(axis.volume_shape), affine=axis.affine) for axis in axes]
        if not volumes[0].is_aligned_with(volumes[1]):
            return None
    source_keys, target_keys = map(_get_grayordinate_keys, axes)
    if source_keys.has_duplicates:
        return None
    indices = source_keys.get_indexer(target_keys)
    return indices if (indices >= 0).any() else None


def _get_grayordinate_keys(axis: Any) -> pd.MultiIndex:
    """Return keys that identify a vertex by structure and number, and a voxel by its indices."""
    structures = np.where(axis.surface_mask, axis.name, "")
    return pd.MultiIndex.from_arrays([structures, axis.vertex, *axis.voxel.T])
