"""The false discovery rate (Benjamini and Hochberg, 1995), with a null pooled over features."""

from collections.abc import Iterator, Mapping
from math import exp
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covary.backend.arrays import Floats
from covary.execution.reducers import Summation
from covary.nulls.corrections.null_maps import (
    CorrectedMaps,
    MapTile,
    NullMaps,
    concatenate_views,
    reduce_null_maps,
    split_views,
)
from covary.nulls.distribution import FLOAT32_TIE_TOLERANCE

_DROPPED_BIT_COUNT, _BIN_COUNT = 11, 2**17
"""The histogram's bins are float32 values without their last bits: 4,096 in each of 32 octaves."""


def correct_by_fdr(
    observed: Mapping[str, Floats], null_maps: NullMaps, n_jobs: int | None, label: str
) -> CorrectedMaps:
    """Return adjusted p-values. A null value in the bin of an observed one counts as a tie."""
    scores = np.abs(concatenate_views(observed))
    is_tested = ~np.isnan(scores)
    tested_by_view = {view: ~np.isnan(maps.T) for view, maps in observed.items()}
    thresholds = (scores[is_tested] * (1 - FLOAT32_TIE_TOLERANCE)).astype(np.float32)
    first_bin = int(thresholds.max().view(np.int32) >> _DROPPED_BIT_COUNT) + 1 - _BIN_COUNT

    def find_bins(values: NDArray[np.float32]) -> NDArray[np.int32]:
        bins = np.abs(values).view(np.int32).ravel()
        bins >>= _DROPPED_BIT_COUNT
        bins -= first_bin
        return np.clip(bins, 0, _BIN_COUNT - 1, out=bins)

    def count_values(tiles: Iterator[MapTile], _: int) -> tuple[dict[str, Any], None]:
        counts = np.zeros(_BIN_COUNT, np.int64)
        for view, maps, features, values in tiles:
            mask = tested_by_view[view][maps, features]
            bins = find_bins(values if mask.all() else values[:, mask])
            counts += np.bincount(bins, minlength=_BIN_COUNT)
        return {"counts": counts}, None

    sums, _ = reduce_null_maps(null_maps, count_values, Summation(), n_jobs, label)
    observed_bins = find_bins(thresholds)
    counts = sums["counts"] + np.bincount(observed_bins, minlength=_BIN_COUNT)
    pooled_p = np.cumsum(counts[::-1])[::-1][observed_bins] / counts.sum()
    order = np.argsort(pooled_p)[::-1]
    adjusted_p = np.minimum.accumulate(pooled_p[order] * len(order) / np.arange(len(order), 0, -1))
    p_values = np.full(len(scores), np.nan)
    p_values[np.flatnonzero(is_tested)[order]] = adjusted_p.clip(exp(-null_maps.log_distinct_count))
    return CorrectedMaps(split_views(p_values, observed), split_views(scores, observed))
