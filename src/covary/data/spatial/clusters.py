"""Tabulate the clusters and peaks of thresholded maps."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.sparse import block_array, csr_array
from scipy.sparse.csgraph import connected_components

from covary.backend.arrays import Floats
from covary.data.spatial.adjacency import build_incidence_matrix, find_element_features
from covary.data.spatial.images import parse_cifti_axis
from covary.data.spatial.spaces import Space

type RegionFractions = tuple[tuple[str, float], ...]

_MAX_PEAK_COUNT, _MIN_PEAK_DISTANCE = 3, 16.0
"""A cluster lists this many local maxima, which are at least this many mm apart."""
_MAX_REGION_COUNT = 5
_COLUMNS = {"map": object, "cluster": int, "peak": int, "size": int, "volume_mm3": float}
_COLUMNS |= {"feature": object, "x": float, "y": float, "z": float, "statistic": float, "p": float}
_COLUMNS |= {"region": object, "regions": object}


def _locate_elements(space: Space, elements: NDArray[np.intp]) -> tuple[Floats, Floats]:
    """Return the coordinates (elements, 3) in mm and the volumes in mm³, or NaN if unknown."""
    grid, affine = space.grid, space.grid.affine
    points, voxels = np.full((len(elements), 3), np.nan), np.full((len(elements), 3), -1)
    if space.mesh is not None:
        points = space.mesh.coordinates[elements].astype(float)
    if grid.kind == "volume":
        voxels = np.column_stack(np.unravel_index(elements, grid.shape))
    elif grid.kind == "cifti" and hasattr(axis := parse_cifti_axis(grid), "voxel"):
        voxels, affine = axis.voxel[elements], axis.affine
    if affine is None:
        return points, np.full(len(elements), np.nan)
    is_voxel = voxels[:, 0] >= 0
    points[is_voxel] = voxels[is_voxel] @ affine[:3, :3].T + affine[:3, 3]
    return points, np.where(is_voxel, abs(np.linalg.det(affine[:3, :3])), np.nan)


def _locate_features(space: Space, features: pd.Index) -> tuple[Floats, Floats]:
    """Return each feature's centroid and volume."""
    indices = find_element_features(space, features)
    points, volumes = _locate_elements(space, elements := np.flatnonzero(indices >= 0))
    counts, *sums = (
        np.bincount(indices[elements], weights, len(features))
        for weights in (None, *points.T, volumes)
    )
    return np.column_stack(sums[:3]) / np.maximum(counts, 1)[:, None], np.asarray(sums[3], float)


def _iterate_clusters(
    values: Floats, incidence: csr_array
) -> Iterator[tuple[NDArray[np.intp], NDArray[np.intp]]]:
    """Yield the features of each component of one sign, and its local maxima from the largest."""
    for sign in (1, -1):
        if not len(features := np.flatnonzero(sign * values > 0)):
            continue
        features = features[np.argsort(-sign * values[features], kind="stable")]
        graph = incidence[features]
        graph = graph[:, np.unique(graph.indices)]
        labels = connected_components(block_array([[None, graph], [graph.T, None]]), False)[1]
        # A local maximum is the first feature at each of its junctions.
        entries, first_rows = graph.tocoo(), np.full(graph.shape[1], len(features))
        np.minimum.at(first_rows, entries.col, entries.row)
        is_peak = np.ones(len(features), bool)
        is_peak[entries.row[first_rows[entries.col] < entries.row]] = False
        order = np.argsort(labels := labels[: len(features)], kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(labels[order])) + 1):
            yield features[rows], features[rows[is_peak[rows]]]


def _select_peaks(candidates: NDArray[np.intp], points: Floats) -> Iterator[int]:
    """Yield the first of `candidates` that are not near an earlier one."""
    for _ in range(_MAX_PEAK_COUNT):
        if not len(candidates):
            return
        yield (peak := int(candidates[0]))
        distances = np.linalg.norm(points[candidates[1:]] - points[peak], axis=1)
        candidates = candidates[1:][~(distances < _MIN_PEAK_DISTANCE)]


def _list_regions(labels: pd.Series) -> RegionFractions:
    """Return the largest regions among `labels`, with their fractions of the cluster."""
    fractions = labels.value_counts().head(_MAX_REGION_COUNT) / len(labels)
    return tuple((str(name), part) for name, part in fractions.items() if part > 0.005)


def format_cluster_regions(
    table: pd.DataFrame, get_name: Callable[[str], str] = str
) -> pd.DataFrame:
    """Return a cluster table with its `regions` as text, such as "insula (60%); putamen (40%)"."""

    def format_regions(regions: RegionFractions) -> str:
        return "; ".join(f"{get_name(name)} ({part:.0%})" for name, part in regions)

    if "regions" not in table:
        return table
    return table.assign(regions=table["regions"].map(format_regions, na_action="ignore"))


def build_cluster_table(
    maps: pd.DataFrame, p_values: pd.DataFrame, space: Space, view: str
) -> pd.DataFrame:
    """Return one row per peak of each connected set of non-zero values of one sign in `maps`.

    Both tables are features x maps. Clusters are numbered within each map, from the largest. The
    columns that `space` cannot supply, such as coordinates for connections, are omitted. The column
    `regions` has `RegionFractions`, which `format_cluster_regions` converts to text.
    """
    features, rows = maps.index, list[tuple[Any, ...]]()
    incidence = build_incidence_matrix(space, features, view)
    points, volumes = _locate_features(space, features)
    labels = None if space.region_labels is None else space.region_labels.reindex(features)
    for name, values, p in zip(maps.columns, maps.to_numpy().T, p_values.to_numpy().T, strict=True):
        clusters = list(_iterate_clusters(values, incidence))
        clusters.sort(key=lambda cluster: (-len(cluster[0]), -abs(values[cluster[0][0]])))
        for number, (members, maxima) in enumerate(clusters, 1):
            extent = len(members), volumes[members].sum().round(3)
            regions = None if labels is None else _list_regions(labels.iloc[members])
            for rank, peak in enumerate(_select_peaks(maxima, points), 1):
                location = features[peak], *(points[peak].round(2) + 0.0)
                region = None if labels is None else labels.iloc[peak]
                rows.append(
                    (name, number, rank, *extent, *location, values[peak], p[peak], region, regions)
                )
    omitted = ["x", "y", "z"] * bool(np.isnan(points).all())
    omitted += ["volume_mm3"] * bool(np.isnan(volumes).all())
    omitted += ["region", "regions"] * (labels is None)
    table = pd.DataFrame(rows, columns=list(_COLUMNS)).astype(_COLUMNS).infer_objects()
    return table.drop(columns=omitted)
