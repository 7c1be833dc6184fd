"""The coordinates of rows that are brain regions: their validation and their geometry."""

from typing import Any

import numpy as np
import pandas as pd
import scipy  # it imports a submodule on first use
from numpy.typing import NDArray

from covary.backend.arrays import Floats
from covary.core.errors import InputError
from covary.core.formatting import format_list
from covary.data.spatial.region_names import HEMISPHERE_CODES, parse_region_name

AXES = ["x", "y", "z"]
HEMISPHERE_COLUMN = "hemisphere"

_MIN_SPHERE_POINT_COUNT = 12
_MAX_RADIUS_VARIATION = 0.06
"""The radii's coefficient of variation. A large parcel's centroid lies below the sphere."""
_MAX_MEAN_DIRECTION = 0.3
"""The norm of the mean unit vector: 0 if regions cover the sphere, and 0.5 if they cover half."""
_FSAVERAGE_ROTATION = (-0.084, 0.233, -0.194)
"""The rotation vector that aligns fsaverage's reflected right sphere with the left one.

It is the Procrustes fit of the vertices that are mirror images on the pial surfaces.
"""


def validate_coordinates(
    coordinates: pd.DataFrame | None, hemispheres: pd.DataFrame | None
) -> tuple[pd.DataFrame | None, pd.DataFrame | None]:
    """Return the table `x, y, z` and the table of "L" and "R", for aligned arguments of `Views`."""
    if coordinates is None:
        if hemispheres is not None:
            raise InputError("hemispheres requires coordinates, a table with the columns x, y, z.")
        return None, None
    table = coordinates.rename(columns=lambda name: str(name).strip().lower())
    if list(coordinates.columns) == [0, 1, 2]:
        table = table.set_axis(AXES, axis=1)
    if not set(AXES) <= set(table.columns) or table.columns.has_duplicates:
        raise InputError(
            "coordinates must have the columns x, y and z, or be an array with 3 columns, but its "
            f"columns are {format_list(coordinates.columns)}."
        )
    points = table[AXES].apply(pd.to_numeric, errors="coerce").astype(float)
    if (is_invalid := ~np.isfinite(points).all(axis=1)).any():
        raise InputError(
            f"coordinates must be finite numbers, but are not for "
            f"{format_list(table.index[is_invalid])}."
        )
    if hemispheres is None and HEMISPHERE_COLUMN in table:
        hemispheres = table[[HEMISPHERE_COLUMN]]
    codes = _infer_hemispheres(points) if hemispheres is None else _encode_hemispheres(hemispheres)
    return points, pd.DataFrame({HEMISPHERE_COLUMN: codes}, table.index)


def _encode_hemispheres(table: pd.DataFrame) -> Any:
    if table.shape[1] != 1:
        raise InputError(f"hemispheres must be one column, but has {table.shape[1]}.")
    labels = table.iloc[:, 0]
    codes = labels.astype(object).map(lambda x: HEMISPHERE_CODES.get(str(x).strip().lower()))
    if codes.isna().any():
        raise InputError(
            "hemispheres must be 'L' or 'R' in each row, but includes "
            f"{format_list(labels[codes.isna()].unique())}."
        )
    return codes.to_numpy()


def _infer_hemispheres(points: pd.DataFrame) -> Any:
    """Return the hemispheres that the ids state, or else those that the sign of x determines."""
    sides = [name and name.hemisphere for name in map(parse_region_name, points.index)]
    if all(sides):
        return sides
    is_right = points["x"].to_numpy() > 0
    if is_right.all() or project_to_sphere(points.to_numpy()) is not None:
        raise InputError(
            "The sign of x does not determine the hemisphere of these coordinates. Pass "
            "hemispheres, with 'L' or 'R' for each row, or add a column 'hemisphere' to them."
        )
    return np.where(is_right, "R", "L")


def project_to_sphere(points: Floats) -> Floats | None:
    """Return the unit vectors from the centre of the sphere that `points` cover, or None."""
    if len(points) < _MIN_SPHERE_POINT_COUNT:
        return None
    centered = points - points.mean(axis=0)
    squares = np.vecdot(centered, centered)
    vectors = centered - np.linalg.lstsq(2 * centered, squares - squares.mean())[0]
    radii = np.linalg.norm(vectors, axis=1)
    is_flat = np.linalg.matrix_rank(centered, rtol=0.1) < 3
    if is_flat or radii.std() >= _MAX_RADIUS_VARIATION * radii.mean() or not radii.all():
        return None
    directions = vectors / radii[:, None]
    return directions if np.linalg.norm(directions.mean(axis=0)) <= _MAX_MEAN_DIRECTION else None


class RegionGeometry:
    """The positions of regions, with the right hemisphere reflected onto the left."""

    def __init__(self, coordinates: Any, hemispheres: Any) -> None:
        points = coordinates.to_numpy(copy=True)
        self.is_right: NDArray[np.bool_] = hemispheres.to_numpy()[:, 0] == "R"
        self.hemisphere_rows = [
            rows for mask in (~self.is_right, self.is_right) if len(rows := np.flatnonzero(mask))
        ]
        spheres = [project_to_sphere(points[rows]) for rows in self.hemisphere_rows]
        self.is_spherical = all(sphere is not None for sphere in spheres)
        """Whether each hemisphere covers a sphere. `points` are then unit vectors."""
        centers = [points[rows, 0].mean() for rows in self.hemisphere_rows]
        if self.is_spherical:
            for rows, sphere in zip(self.hemisphere_rows, spheres, strict=True):
                points[rows] = sphere
        elif centers[0] * centers[-1] > 0:  # as in voxel indices, the midline is not at x = 0
            points[:, 0] -= np.mean(centers)
        points[self.is_right, 0] *= -1
        self.points: Floats = points

    def __len__(self) -> int:
        return len(self.points)

    def build_alternative_points(self) -> Floats:
        """Return a second set of positions, whose distances may describe the maps better.

        Spheres get the alignment of FreeSurfer's hemispheres, which are not mirror images.
        Centroids are inflated to a sphere, on which distances resemble those along the cortex.
        """
        points = self.points.copy()
        if self.is_spherical:
            rotation = scipy.spatial.transform.Rotation.from_rotvec(_FSAVERAGE_ROTATION)
            points[self.is_right] = points[self.is_right] @ rotation.as_matrix().T
            return points
        left, values, _ = np.linalg.svd(points - points.mean(axis=0), full_matrices=False)
        points = left[:, values > 1e-8 * values[0]]
        return points / np.maximum(np.linalg.norm(points, axis=1, keepdims=True), 1e-12)

    def assign_blocks(self, block_count: int) -> NDArray[np.intp]:
        """Return each region's block. Blocks are compact, mirrored and of nearly equal size."""
        blocks = np.empty(len(self), np.intp)

        def bisect_rows(rows: NDArray[np.intp], numbers: range) -> None:
            if len(numbers) == 1:
                blocks[rows] = numbers.start
                return
            centered = self.points[rows] - self.points[rows].mean(axis=0)
            axis = np.linalg.eigh(centered.T @ centered)[1][:, -1]
            positions = centered @ (axis * np.sign(axis[np.abs(axis).argmax()]))
            rows, half = rows[np.argsort(positions, kind="stable")], len(numbers) // 2
            boundary = len(rows) * half // len(numbers)
            bisect_rows(rows[:boundary], numbers[:half])
            bisect_rows(rows[boundary:], numbers[half:])

        bisect_rows(np.arange(len(self)), range(max(1, min(block_count, len(self) // 2))))
        return blocks
