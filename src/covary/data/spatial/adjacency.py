"""The adjacency of a view's features: voxel faces, mesh edges, or the nodes of connections."""

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.sparse import coo_array, csr_array

from covary.core.errors import InputError
from covary.data.spatial.images import parse_cifti_axis
from covary.data.spatial.spaces import Space


def find_element_features(space: Space, features: pd.Index) -> NDArray[np.intp]:
    """Return (elements,): the index of each element's feature in `features`, or -1."""
    is_same = features.equals(space.features)
    indices = np.arange(len(features)) if is_same else features.get_indexer(space.features)
    return np.append(indices, -1)[space.assignment]


def find_adjacent_pairs(volume: NDArray[np.intp]) -> NDArray[np.intp]:
    """Return (2, pairs): the different non-negative values of `volume` that share a face."""
    pairs = []
    for axis in range(volume.ndim):
        slices = np.moveaxis(volume, axis, 0)
        a, b = slices[:-1], slices[1:]
        is_edge = (a >= 0) & (b >= 0) & (a != b)
        pairs.append([a[is_edge], b[is_edge]])
    return np.hstack(pairs)


def describe_missing_adjacency(space: Space) -> str:
    """Return why the adjacency of the features is unknown, as a predicate, or "" if it is known."""
    if space.grid.kind in ("volume", "matrix") or space.mesh is not None:
        return ""
    if space.grid.kind == "cifti":
        if not hasattr(axis := parse_cifti_axis(space.grid), "vertex"):
            return "is parcellated. Read the dense files with an atlas and a mesh."
        if not axis.surface_mask[space.assignment >= 0].any():
            return ""
    return "has no mesh. Give its surfaces, such as .surf.gii files, as `mesh` (or --mesh)."


def _find_feature_pairs(space: Space, indices: NDArray[np.intp]) -> NDArray[np.intp]:
    """Return (2, pairs) of adjacent features, given the feature index of each element."""
    if space.grid.kind == "volume":
        return find_adjacent_pairs(indices.reshape(space.grid.shape))
    edges = [np.zeros((2, 0), np.intp) if space.mesh is None else space.mesh.edges]
    if space.grid.kind == "cifti" and (axis := parse_cifti_axis(space.grid)).volume_mask.any():
        volume = np.full(axis.volume_shape, -1)
        volume[tuple(axis.voxel[axis.volume_mask].T)] = np.flatnonzero(axis.volume_mask)
        voxel_edges = find_adjacent_pairs(volume)
        edges.append(voxel_edges[:, axis.name[voxel_edges[0]] == axis.name[voxel_edges[1]]])
    pairs = indices[np.hstack(edges)]
    return np.asarray(pairs[:, (pairs.min(axis=0) >= 0) & (pairs[0] != pairs[1])])


def build_incidence_matrix(space: Space, features: pd.Index, view: str) -> csr_array:
    """Return (features, junctions), in which features that share a junction are adjacent.

    A junction is a node of a connectivity matrix, or else a pair of adjacent features. Listing the
    pairs of connections instead would take memory that is cubic in the number of nodes.
    """
    grid, indices = space.grid, find_element_features(space, features)
    if grid.kind == "matrix":
        elements = np.flatnonzero(indices >= 0)
        rows, junction_count = np.tile(indices[elements], 2), grid.shape[0]
        junctions = np.concatenate(np.divmod(elements, junction_count))
    else:
        if reason := describe_missing_adjacency(space):
            raise InputError(f"Clusters require adjacent features, but view {view!r} {reason}")
        pairs = _find_feature_pairs(space, indices)
        codes = np.unique(pairs.min(axis=0) * len(features) + pairs.max(axis=0))
        rows, junction_count = np.concatenate(np.divmod(codes, len(features))), len(codes)
        junctions = np.tile(np.arange(junction_count), 2)
    entries = (np.ones(len(rows), bool), (rows.astype(np.int32), junctions.astype(np.int32)))
    return coo_array(entries, (len(features), junction_count)).tocsr()
