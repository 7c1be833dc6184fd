"""Decide whether the zeros of a set of scans are values, or fill what a scan does not cover."""

from typing import Any, NamedTuple

import numpy as np
import scipy  # it imports a submodule on first use
from numpy.typing import NDArray

from covary.data.spatial.spaces import Grid

_MIN_VALUE_COUNT = 5
"""The number of non-zero values that an element needs for a mean and an SD."""
_COMMON_FRACTION = 0.9
"""An element is common if it is non-zero in this fraction of the scans that measure it."""
_MAX_SATURATED_FRACTION, _MAX_ZERO_FRACTION, _MAX_SMALL_FRACTION = 0.05, 0.01, 0.03
_MIN_SIGN_FRACTION = 0.01
"""Maps are signed if each sign has this fraction of the summed magnitudes."""
_MIN_CROSSING_FRACTION = 0.001
"""Maps that do not fade to zero are also signed if each sign has this fraction of the values."""
_SMALL_RATIO = 0.1
"""A magnitude is small if it is below this fraction of the mean magnitude."""
_MIN_FLOOR_DISTANCE = 2.5
"""In SDs. A normal distribution that a floor truncates by 1% has its mean 2.4 SDs above it."""

_MIN_SCAN_COUNT = 5
_MIN_SIGNAL_FRACTION = 0.6
"""A zero is unexpected in a voxel that has signal in this fraction of the scans."""
_SUPPORT_FRACTION, _MIN_DENSITY = 0.1, 0.6
"""Of the voxels that are non-zero in a tenth of the scans, most are so in most scans. Lesions and
thresholded maps have a lower density."""
_MIN_LEVEL_RATIO = 0.6
"""The ratio of a scan's mean signal to the median scan's. Weaker scans may be thresholded."""
_SIGNAL_RATIO = 0.25
"""A magnitude is signal beyond this fraction of the way from a scan's smallest to its mean."""
_MIN_VOXEL_COUNT, _MIN_VOXEL_FRACTION = 12, 0.002
_MIN_SIZE_RATIO = 10
"""The ratio of a region's size to the lower quartile of the scans' largest regions."""
_MIN_EDGE_RATIO = 0.7
"""The ratio of observed to expected signal voxels around a region. It is low for real zeros."""


def find_fill_candidates(frame: NDArray[Any], grid: Grid) -> NDArray[np.bool_]:
    """Return the zeros that could be fill. In a matrix, those of a node without any connection."""
    if grid.kind != "matrix":
        return frame == 0
    is_connected = (np.isfinite(frame) & (frame != 0)).reshape(grid.shape)
    np.fill_diagonal(is_connected, False)
    is_isolated = ~(is_connected.any(axis=0) | is_connected.any(axis=1))
    return (frame == 0) & (is_isolated[:, None] | is_isolated).ravel()


class ZeroProfile:
    """Running statistics of the non-zero values of each element."""

    def __init__(self, element_count: int) -> None:
        self._counts, self._zero_counts = np.zeros((2, element_count), np.int32)
        self._sums, self._squares = np.zeros((2, element_count))
        self._floor, self._floor_count = np.inf, 0
        self._small_count = self._saturated_count = self._real_zero_count = 0
        self._signed_sum, self._negative_count = 0.0, 0
        self._has_fractions = self._has_integer_scans = False

    def add_scan(self, values: NDArray[Any], is_candidate: NDArray[np.bool_]) -> None:
        """Add one scan's `values`, and those of its zeros that could be fill."""
        self._has_integer_scans |= values.dtype.kind != "f"
        if self._has_integer_scans:
            return
        indices = np.flatnonzero(np.isfinite(values) & (values != 0))
        self._zero_counts += is_candidate
        self._real_zero_count += int(np.count_nonzero((values == 0) & ~is_candidate))
        if not len(indices):
            return
        nonzero_values = values[indices]
        magnitudes = np.abs(nonzero_values, dtype=float)
        self._counts[indices] += 1
        self._sums[indices] += magnitudes
        self._squares[indices] += magnitudes**2
        self._has_fractions = self._has_fractions or bool(np.any(magnitudes % 1))
        self._signed_sum += float(nonzero_values.sum(dtype=float))
        self._negative_count += int(np.count_nonzero(nonzero_values < 0))
        self._small_count += int(np.count_nonzero(magnitudes < _SMALL_RATIO * magnitudes.mean()))
        self._saturated_count += int(np.count_nonzero(magnitudes == magnitudes.max())) - 1
        if (floor := float(magnitudes.min())) < self._floor:
            self._floor, self._floor_count = floor, 0
        self._floor_count += int(np.count_nonzero(magnitudes == self._floor))

    def is_zero_missing(self) -> bool:
        """Return whether an exact zero cannot come from the distribution of the other values."""
        counts, value_count = self._counts, int(self._counts.sum())
        is_estimable = counts >= _MIN_VALUE_COUNT
        if self._has_integer_scans or not (self._has_fractions and is_estimable.any()):
            return False  # masks and counts
        is_common = counts >= _COMMON_FRACTION * (counts + self._zero_counts)
        if (
            counts[is_common].sum() < value_count / 2
            or self._real_zero_count > _MAX_ZERO_FRACTION * value_count
        ):
            return False  # lesions, thresholded networks and other sparse data
        if self._saturated_count > _MAX_SATURATED_FRACTION * value_count:
            return False  # partial volumes, which are often exactly 0 or 1
        is_fading = self._small_count > _MAX_SMALL_FRACTION * value_count
        minority_count = min(self._negative_count, value_count - self._negative_count)
        is_signed = abs(self._signed_sum) < (1 - 2 * _MIN_SIGN_FRACTION) * self._sums.sum()
        if is_signed or (minority_count > _MIN_CROSSING_FRACTION * value_count and not is_fading):
            zero_count = int(self._zero_counts[counts > 0].sum())
            is_rounded = self._floor_count > 2 and zero_count < 5 * self._floor_count
            is_thresholded = self._floor > _SMALL_RATIO * self._sums.sum() / value_count
            return not (is_thresholded or is_rounded)
        if is_fading:
            return False  # tissue maps, which fade to zero
        return self._are_zeros_isolated(is_estimable)

    def _are_zeros_isolated(self, is_estimable: NDArray[np.bool_]) -> bool:
        """Return whether elements with zeros lie far above the floor, unlike thresholded ones."""
        counts = self._counts
        has_zeros = is_estimable & (self._zero_counts > 0)
        selected = has_zeros if has_zeros.any() else is_estimable
        if not has_zeros.any() and self._zero_counts[counts > 0].any():
            return False
        counts, means = counts[selected], self._sums[selected] / counts[selected]
        variances = (self._squares[selected] - counts * means**2) / (counts - 1)
        is_distant = means - self._floor > _MIN_FLOOR_DISTANCE * np.sqrt(np.maximum(variances, 0))
        return bool(is_distant.mean() > 0.5)


class Dropout(NamedTuple):
    """A connected region of unexpected zeros in one scan."""

    row: int
    voxel_count: int
    center: NDArray[np.float64]
    """In voxel indices."""
    edge_ratio: float


class DropoutDetector:
    """Finds scans with a contiguous region of zero fill, where other zeros may be values.

    It stores two bits for each voxel of each scan: whether it is zero, and whether it is signal.
    """

    def __init__(self, grid: Grid, indices: NDArray[np.intp]) -> None:
        self._grid, self._indices = grid, indices
        self._flags: dict[int, NDArray[np.uint8]] = {}
        self._levels: dict[int, float] = {}
        self._nonzero_counts, self._signal_counts = np.zeros((2, len(indices)), np.int32)

    def add_scan(self, row: int, values: NDArray[Any]) -> None:
        """Record scan `row`, with one value per tracked voxel. Only volumes are checked."""
        if self._grid.kind != "volume":
            return
        is_nonzero = np.isfinite(values) & (values != 0)
        is_signal = np.zeros(len(values), bool)
        if len(magnitudes := np.abs(values[is_nonzero], dtype=float)):
            excess = magnitudes - magnitudes.min()
            is_signal[is_nonzero] = excess > _SIGNAL_RATIO * excess.mean()
            self._levels[row] = float(excess.mean())
        self._nonzero_counts += is_nonzero
        self._signal_counts += is_signal
        self._flags[row] = np.packbits([values == 0, is_signal], axis=1)

    def find_dropouts(self) -> list[Dropout]:
        """Return at most one region for each scan, the largest first."""
        counts, scan_count = self._nonzero_counts, len(self._flags)
        is_expected = self._signal_counts >= _MIN_SIGNAL_FRACTION * scan_count
        support_count = np.count_nonzero(counts >= _SUPPORT_FRACTION * scan_count)
        common_count = np.count_nonzero(counts >= _MIN_SIGNAL_FRACTION * scan_count)
        is_sparse = common_count < _MIN_DENSITY * support_count
        if scan_count < _MIN_SCAN_COUNT or is_sparse or not is_expected.any():
            return []
        min_count = max(_MIN_VOXEL_COUNT, _MIN_VOXEL_FRACTION * np.count_nonzero(is_expected))
        regions = [self._find_largest_region(row, is_expected, min_count) for row in self._flags]
        typical_count = np.quantile([region.voxel_count for region in regions], 0.25)
        min_level = _MIN_LEVEL_RATIO * np.median(list(self._levels.values()))
        dropouts = [
            region
            for region in regions
            if region.voxel_count >= max(min_count, _MIN_SIZE_RATIO * typical_count)
            and region.edge_ratio >= _MIN_EDGE_RATIO
            and self._levels.get(region.row, np.inf) >= min_level
        ]
        return sorted(dropouts, key=lambda region: -region.voxel_count)

    def _build_volume(self, is_set: NDArray[np.bool_]) -> NDArray[np.bool_]:
        volume = np.zeros(self._grid.size, bool)
        volume[self._indices] = is_set
        return volume.reshape(self._grid.shape)

    def _find_largest_region(
        self, row: int, is_expected: NDArray[np.bool_], min_count: float
    ) -> Dropout:
        flags = np.unpackbits(self._flags[row], axis=1, count=len(self._indices))
        is_zero, is_signal = flags.view(bool)
        if np.count_nonzero(is_unexpected := is_zero & is_expected) < min_count / _MIN_SIZE_RATIO:
            return Dropout(row, 0, np.zeros(3), 0.0)
        labels = scipy.ndimage.label(self._build_volume(is_unexpected))[0]
        is_inside = labels == 1 + np.bincount(labels.ravel())[1:].argmax()
        if (voxel_count := int(np.count_nonzero(is_inside))) < min_count:
            return Dropout(row, voxel_count, np.zeros(3), 0.0)
        is_edge = (
            scipy.ndimage.binary_dilation(is_inside).ravel()[self._indices] & is_expected & ~is_zero
        )
        expected_count = self._signal_counts[is_edge].sum() / len(self._flags)
        edge_ratio = np.count_nonzero(is_signal[is_edge]) / expected_count if is_edge.any() else 1.0
        return Dropout(row, voxel_count, np.argwhere(is_inside).mean(axis=0), edge_ratio)
