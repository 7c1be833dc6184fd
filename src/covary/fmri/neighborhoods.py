"""The series that a voxel may combine: its neighbours, or oriented filters around it."""

from abc import ABC, abstractmethod
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covary.backend.arrays import Floats
from covary.core.errors import InputError
from covary.execution import run_batches
from covary.solvers.local.voxels import assemble_grams, compute_neighbor_products

VOXEL_CHUNK_SIZE = 512
"""The number of voxels that are processed together."""
_MAX_TAP_COUNT, _GOLDEN_RATIO = 1_500, (1 + 5**0.5) / 2


class Neighborhoods(ABC):
    """The neighbourhoods of the voxels in `mask`, in C order."""

    offsets: NDArray[np.intp]
    """(neighbours, 3): the voxel offsets, starting with the centre."""
    series_count: int
    """The number of series in each neighbourhood."""

    def __init__(self, mask: NDArray[np.bool_], offsets: NDArray[np.intp]) -> None:
        self.offsets, margin = offsets, 2 * int(np.abs(offsets).max())
        index_volume = np.full(mask.shape, -1, np.int32)
        index_volume[mask] = np.arange(np.count_nonzero(mask))
        self._index_volume = np.pad(index_volume, margin, constant_values=-1)
        self._flat_indices = np.flatnonzero(self._index_volume >= 0)

    def get_neighbor_indices(self, voxels: range, offsets: Any = None) -> NDArray[np.int32]:
        """Return the neighbours' voxel indices as (voxels, offsets), with -1 outside the mask."""
        _, height, depth = self._index_volume.shape
        flat_offsets = (self.offsets if offsets is None else offsets) @ [height * depth, depth, 1]
        return self._index_volume.ravel()[
            self._flat_indices[voxels.start : voxels.stop, None] + flat_offsets
        ]

    @abstractmethod
    def get_grams(self, voxels: range) -> Floats:
        """Return the Gram matrix of each voxel's residual series, as (voxels, series, series)."""

    @abstractmethod
    def gather_series(self, table: Any, voxels: range) -> tuple[Any, NDArray[np.int32]]:
        """Convert `table`, which has a row per voxel, to a table with a row per series.

        Returns that table, and the row indices of each voxel's series, as (voxels, series).
        """


def _list_box_offsets(radii: Any) -> NDArray[np.intp]:
    offsets = np.array(list(product(*(range(-radius, radius + 1) for radius in radii))))
    return offsets[np.argsort(np.abs(offsets).sum(axis=1), kind="stable")]


def find_spanned_axes(shape: tuple[int, ...], is_planar: bool) -> NDArray[np.bool_]:
    """Return a mask of the axes along which voxels have neighbours.

    If `is_planar`, the last axis is excluded, unless the image is already a single slice.
    """
    is_spanned = np.array(shape) > 1
    is_spanned[2] &= not (is_planar and is_spanned.all())
    return is_spanned


class VoxelNeighborhoods(Neighborhoods):
    """Neighbourhoods of 3 x 3 or 3 x 3 x 3 voxels. Each pair's product is computed once."""

    def __init__(self, mask: Any, is_spanned: Any, residuals: Any, n_jobs: int | None) -> None:
        super().__init__(mask, _list_box_offsets(is_spanned.astype(int)))
        self.series_count = len(self.offsets)
        forward_offsets = [
            offset
            for offset in map(tuple, _list_box_offsets(2 * is_spanned))
            if offset >= (0, 0, 0)
        ]
        index_by_offset = {offset: index for index, offset in enumerate(forward_offsets)}
        self._product_indices = np.array(
            [[index_by_offset.get(tuple(b - a), -1) for b in self.offsets] for a in self.offsets]
        )

        def compute_products(voxels: range) -> Floats:
            return compute_neighbor_products(
                residuals,
                self.get_neighbor_indices(voxels, np.array(forward_offsets)),
                voxels.start,
            )

        self._products = np.vstack(
            run_batches(
                compute_products, len(residuals), 8 * VOXEL_CHUNK_SIZE, n_jobs, "Neighbours"
            )
        )

    def get_grams(self, voxels: range) -> Floats:
        return assemble_grams(
            self._products, self.get_neighbor_indices(voxels), self._product_indices
        )

    def gather_series(self, table: Any, voxels: range) -> tuple[Any, NDArray[np.int32]]:
        return table, self.get_neighbor_indices(voxels)


def build_oriented_filters(
    voxel_sizes: Floats, is_spanned: Any, fwhm: float
) -> tuple[NDArray[np.intp], Floats]:
    """Return voxel offsets, and the filter coefficients as (filters, offsets).

    There is one central filter and 3 (2-D) or 6 (3-D) directional ones. They sum to a Gaussian.
    """
    if (dimension_count := np.count_nonzero(is_spanned)) < 2:
        raise InputError("Oriented filters need a slice or a volume, not a line of voxels.")
    radii = np.where(
        is_spanned, np.maximum(1, np.minimum(fwhm / voxel_sizes, _MAX_TAP_COUNT)), 0
    ).astype(int)
    if np.prod(2.0 * radii + 1) > 2 * _MAX_TAP_COUNT:
        raise InputError(f"fwhm is {fwhm:g} mm, too wide for voxels of {voxel_sizes.min():.3g} mm.")
    offsets = _list_box_offsets(radii)
    coordinates = (offsets * voxel_sizes)[:, is_spanned]
    distances = np.linalg.norm(coordinates, axis=1)
    is_in_support = distances <= max(1.1 * fwhm, 1.01 * voxel_sizes[is_spanned].max())
    offsets = offsets[is_in_support]
    coordinates = coordinates[is_in_support]
    distances = distances[is_in_support]
    gaussian, window = (0.5 ** ((2 * distances / width) ** 2) for width in (fwhm, fwhm / 2))
    if dimension_count == 2:
        angles = np.radians([0, 60, 120])
        directions = np.column_stack([np.cos(angles), np.sin(angles)])
        scale = 4 / 3
        baseline = 1 / 4
    else:
        directions = np.array(
            [np.roll([s, 0, _GOLDEN_RATIO], k) for s in (1, -1) for k in range(3)]
        )
        directions, scale, baseline = directions / np.hypot(1, _GOLDEN_RATIO), 1, 1 / 6
    angular_weights = scale * (
        (directions @ coordinates.T / np.maximum(distances, 1e-300)) ** 2 - baseline
    )
    return offsets, np.vstack([window, (1 - window) * angular_weights]) * gaussian


class FilterNeighborhoods(Neighborhoods):
    """The outputs of the oriented filters, which use only voxels inside the mask."""

    def __init__(
        self, mask: Any, filters: tuple[Any, Floats], residuals: Any, n_jobs: int | None
    ) -> None:
        super().__init__(mask, filters[0])
        self._taps, self.series_count = filters[1].astype(np.float32), len(filters[1])

        def compute_grams(voxels: range) -> Floats:
            outputs = self.apply_filters(residuals, voxels).astype(float)
            return outputs @ outputs.mT

        self._grams = np.concatenate(
            run_batches(compute_grams, len(residuals), VOXEL_CHUNK_SIZE, n_jobs, "Filters")
        )

    def apply_filters(self, table: Any, voxels: range) -> Any:
        """Filter `table`, which has a row per voxel, and return (voxels, filters, columns)."""
        neighbor_indices, flat = self.get_neighbor_indices(voxels), table.reshape(len(table), -1)
        taps = self._taps * (neighbor_indices >= 0)[:, None, :]
        outputs = np.empty((len(voxels), self.series_count, flat.shape[1]), np.float32)
        chunk_size = max(
            1, 2**17 // (neighbor_indices.shape[1] * flat.shape[1])
        )  # fits the CPU cache
        for chunk in (
            slice(start, start + chunk_size) for start in range(0, len(voxels), chunk_size)
        ):
            np.matmul(taps[chunk], flat.take(neighbor_indices[chunk], axis=0), out=outputs[chunk])
        return outputs

    def get_grams(self, voxels: range) -> Floats:
        return self._grams[voxels.start : voxels.stop]

    def gather_series(self, table: Any, voxels: range) -> tuple[Any, NDArray[np.int32]]:
        outputs = self.apply_filters(table, voxels).reshape(-1, *table.shape[1:])
        return outputs, np.arange(len(outputs), dtype=np.int32).reshape(len(voxels), -1)
