"""Reduce a stream of scans to a matrix of subjects x features, with NaN for missing values."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from covary.backend.arrays import Floats
from covary.core.diagnostics import emit_warning
from covary.core.errors import InputError
from covary.core.formatting import format_count, format_list
from covary.core.memory import check_memory
from covary.data.spatial.spaces import Grid, Space
from covary.io.images.regions import build_element_space
from covary.io.images.zeros import DropoutDetector, ZeroProfile, find_fill_candidates

ZeroPolicy = Literal["auto", "missing", "real"]

_MAX_DROPPED_FRACTION = 0.5
"""The fraction of the features that may be dropped because scans lack them."""
_MIN_OBSERVED_FRACTION = 0.5
"""The fraction of the scans that must have an element for its missing values to be retained."""


@dataclass(frozen=True)
class ScanStream:
    """An iterator of flattened scans, each with its row index in the result."""

    frames: Iterator[tuple[int, NDArray[Any]]]
    grid: Grid
    index: pd.Index
    name: str

    def check_memory(self, feature_count: int) -> None:
        """Raise InputError if the matrix would not fit in memory."""
        scan_count = len(self.index)
        description = (
            f"Reading {format_count(scan_count, 'scan')} with {feature_count:,} features from "
        )
        hint = "Use a mask, an atlas or larger voxels."
        check_memory(16 * scan_count * feature_count, description + self.name, hint)


def _warn_of_fill(name: str) -> None:
    emit_warning(
        f"The exact zeros in {name} were read as missing values, outside a scan's coverage."
    )


def _check_dropouts(detector: DropoutDetector, stream: ScanStream) -> None:
    """Raise InputError for zero fill in scans whose zeros would be read as values."""
    if not (dropouts := detector.find_dropouts()) or stream.grid.affine is None:
        return
    ids = [str(stream.index[dropout.row]) for dropout in dropouts]
    center = (stream.grid.affine @ [*dropouts[0].center, 1])[:3]
    raise InputError(
        f"In {stream.name}, scan {ids[0]!r} has a block of {dropouts[0].voxel_count:,} zeros "
        f"around ({', '.join(str(round(coordinate)) for coordinate in center)}) mm, where most "
        "other scans have signal."
        + f" Similar blocks are in {format_list(ids[1:])}."
        * (len(ids) > 1)
        + " Zeros outside a scan's coverage can produce a spurious mode. Exclude such scans, give "
        'a mask of what all scans cover, or set zeros="missing" in the study file\'s view or in '
        'read_images. If these zeros are values, as in a lesion, set zeros="real".'
    )


def average_features(
    stream: ScanStream, space: Space, zeros: ZeroPolicy, is_fitted: bool = False
) -> tuple[Space, Floats]:
    """Return each feature of `space` as the mean of its observed elements.

    If `space` is that of a fitted model, it decides what "auto" `zeros` mean.
    """
    if is_fitted and zeros == "auto" and space.is_zero_missing:
        zeros = "missing"
    feature_count = len(space.features)
    stream.check_memory(feature_count)
    indices = np.flatnonzero(space.assignment >= 0)
    features, profile = space.assignment[indices], ZeroProfile(len(indices))
    detector = DropoutDetector(stream.grid, indices)
    sums = np.empty((len(stream.index), feature_count))
    finite_counts, fill_counts = np.zeros((2, *sums.shape), np.int32)
    for row, frame in stream.frames:
        is_finite = np.isfinite(values := frame[indices])
        sums[row] = np.bincount(features, np.where(is_finite, values, 0), feature_count)
        finite_counts[row] = np.bincount(features, is_finite, feature_count)
        if zeros != "real":
            is_candidate = find_fill_candidates(frame, stream.grid)[indices]
            fill_counts[row] = np.bincount(features, is_candidate, feature_count)
            if zeros == "auto":
                profile.add_scan(values, is_candidate)
                detector.add_scan(row, values)
    is_inferred = zeros == "auto" and not is_fitted
    is_zero_missing = profile.is_zero_missing() if is_inferred else zeros == "missing"
    if not is_zero_missing:
        _check_dropouts(detector, stream)
    if is_zero_missing and fill_counts.any():
        _warn_of_fill(stream.name)
        finite_counts -= fill_counts
    sums[finite_counts == 0] = np.nan
    sums /= finite_counts
    if space.is_zero_missing != is_zero_missing:
        space = replace(space, is_zero_missing=is_zero_missing)
    return space, sums


def select_elements(
    stream: ScanStream,
    is_allowed: NDArray[np.bool_],
    has_mask: bool,
    zeros: ZeroPolicy,
    keep_missing: bool,
) -> tuple[Space, Floats]:
    """Return the allowed elements that enough scans cover; without a mask, the non-zero ones.

    Until the last scan has been read, only the non-zero values of each are stored.
    """
    indices, stored_scans = np.flatnonzero(is_allowed), {}
    profile, is_ever_nonzero = ZeroProfile(len(indices)), np.zeros(len(indices), bool)
    detector = DropoutDetector(stream.grid, indices)
    nan_counts, fill_counts = np.zeros((2, len(indices)), np.int32)
    for row, frame in stream.frames:
        selection = slice(None) if len(indices) == len(frame) else indices
        values, is_candidate = frame[selection], find_fill_candidates(frame, stream.grid)[selection]
        is_nan = ~np.isfinite(values)
        is_nonzero = ~is_nan & (values != 0)
        is_ever_nonzero |= is_nonzero
        nan_counts += is_nan
        fill_counts += is_candidate
        stream.check_memory(len(indices) if has_mask else int(is_ever_nonzero.sum()))
        if zeros == "auto":
            profile.add_scan(values, is_candidate)
            detector.add_scan(row, values)
        flags = np.packbits([is_nonzero, is_nan, is_candidate], axis=1)
        stored_scans[row] = flags, values[is_nonzero]
    is_zero_missing = profile.is_zero_missing() if zeros == "auto" else zeros == "missing"
    if not is_zero_missing:
        _check_dropouts(detector, stream)
    missing_counts = nan_counts + fill_counts * is_zero_missing
    is_background = is_zero_missing & ~is_ever_nonzero & (fill_counts > 0)
    is_feature = ~is_background if has_mask else is_ever_nonzero
    if not is_feature.any():
        raise InputError(f"All values of {stream.name} are zero or missing.")
    has_fill = is_zero_missing and bool(fill_counts[is_feature].any())

    def unpack_flags(row: int) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        flags = np.unpackbits(stored_scans[row][0], axis=1, count=len(indices)).view(bool)
        return flags[0], flags[1] | flags[2] if is_zero_missing else flags[1]

    max_missing_count = keep_missing * (1 - _MIN_OBSERVED_FRACTION) * len(stream.index)
    is_retained = is_feature & (missing_counts <= max_missing_count)
    if has_fill:
        _warn_of_fill(stream.name)
    if (is_dropped := is_feature & ~is_retained).any():
        worst_row = max(stored_scans, key=lambda row: unpack_flags(row)[1][is_dropped].sum())
        message = (
            f"{is_dropped.sum():,} of the {is_feature.sum():,} features of {stream.name} are "
            f"missing ({'zero or ' * has_fill}NaN) in {'most' if keep_missing else 'some'} scans, "
            f"most of all in {str(stream.index[worst_row])!r}"
        )
        if is_dropped.sum() > _MAX_DROPPED_FRACTION * is_feature.sum():
            raise InputError(
                f"{message}. Check that scan's coverage and leave it out, or give a mask of what "
                "all scans cover."
            )
        emit_warning(f"{message}, and were left out.")
    columns = np.flatnonzero(is_retained)
    matrix = np.empty((len(stream.index), len(columns)))
    for row in list(stored_scans):
        is_nonzero, is_missing = unpack_flags(row)
        frame = np.zeros(len(indices))
        frame[is_nonzero], frame[is_missing] = stored_scans.pop(row)[1], np.nan
        frame.take(columns, out=matrix[row])
    space = build_element_space(stream.grid, indices[columns])
    return replace(space, is_zero_missing=is_zero_missing), matrix
