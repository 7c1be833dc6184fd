"""Statistics of each column's sorted values: normal scores, the mode's frequency and the IQR."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtri

from covary.backend.arrays import Floats
from covary.linalg.sorted_columns import (
    SortedColumns,
    compute_mean_ranks,
    copy_transposed,
    find_level_bounds,
)
from covary.preprocessing.disclosure.smoothing import pool_knots

_NORMAL_IQR = 2 * float(ndtri(0.75))
_MAX_CACHED_VALUE_COUNT = 2**16
"""It limits the cached tables of normal scores to 64 MB."""


@dataclass(frozen=True)
class QuantileMap:
    """Maps training values to scores by rank. Other values are interpolated, or clipped at the
    ends.
    """

    knots: Floats
    scores: Floats
    bounds: NDArray[np.intp]
    """The offset of each column in `knots` and `scores`, followed by their length."""
    counts: NDArray[np.intp] | None = None
    """The number of subjects at each knot. Format version 1 did not store it."""
    is_pooled: bool = False

    def list_disclosures(self) -> list[str]:
        """Describe the data of single subjects that the knots contain."""
        return [] if self.is_pooled else ["the sorted values of each column that is ranked"]

    def pool_knots(self) -> "QuantileMap":
        """Return nearly the same mapping, from knots that are no single subject's value."""
        if (counts := self.counts) is None:
            return self
        columns = [
            pool_knots(counts[start:end], self.knots[start:end], self.scores[start:end])
            for start, end in pairwise(self.bounds.tolist())
        ]
        knots, scores = np.hstack([np.empty((2, 0)), *columns])
        return QuantileMap(knots, scores, np.cumsum([0, *(len(c[0]) for c in columns)]), None, True)

    def transform_values(self, sorted_columns: SortedColumns) -> Floats:
        """Return the scores, as (subjects, columns). Missing values remain missing."""
        return self._interpolate_columns(sorted_columns, self.knots, self.scores)

    def inverse_transform(self, scores: Floats) -> Floats:
        """Return the values that have these `scores`."""
        return self._interpolate_columns(SortedColumns.from_table(scores), self.scores, self.knots)

    def _interpolate_columns(
        self, sorted_columns: SortedColumns, source_knots: Floats, target_knots: Floats
    ) -> Floats:
        # With many knots, interpolation is much faster for sorted values.
        result = np.full(sorted_columns.values.shape, np.nan)
        ranges = pairwise(self.bounds.tolist())
        for column, (values, rows), (start, end) in zip(
            result, sorted_columns.iterate_columns(), ranges, strict=True
        ):
            column[rows] = (
                np.interp(values, source_knots[start:end], target_knots[start:end])
                if end > start
                else 0
            )
        return copy_transposed(result)


class QuantileSummary(NamedTuple):
    """Statistics of each column's observed values."""

    quantile_map: QuantileMap | None
    values: Floats
    """The table, converted to scores if a distribution was requested."""
    dominant_fractions: Floats
    """The relative frequency of the most common value."""
    distinct_counts: NDArray[np.intp]
    robust_deviations: Floats
    """The interquartile range of `values`, scaled to equal the SD of normal data."""


def compute_quantiles(
    values: Floats,
    distribution: str | None,
    stores_state: bool = True,
    sorted_columns: SortedColumns | None = None,
) -> QuantileSummary:
    """Summarise each column of `values`, and convert it to scores if `distribution` is set.

    A score is Blom's (rank - 3/8) / (n + 1/4), or its normal quantile. Ties share one score. Unless
    `stores_state` is true, no map for new subjects is built, which saves most of the memory.
    Any `sorted_columns` of `values` are overwritten.
    """
    sorted_columns = sorted_columns or SortedColumns.from_table(values)
    column_count = values.shape[1]
    dominant_fractions = np.zeros(column_count)
    distinct_counts = np.zeros(column_count, np.intp)
    robust_deviations = np.zeros(column_count)
    knots, scores, transformed = [np.empty(0)], [np.empty(0)], sorted_columns.values
    counts = [np.empty(0, np.int32)]
    for index, (column, rows) in enumerate(sorted_columns.iterate_columns()):
        if not (n := len(column)):
            continue
        edges = find_level_bounds(column)
        tie_counts = edges[1:] - edges[:-1]
        dominant_fractions[index], distinct_counts[index] = tie_counts.max() / n, len(tie_counts)
        if distribution:
            column_scores = _compute_scores(edges, distribution)
            if stores_state:
                knots.append(column[edges[:-1]])
                scores.append(column_scores)
                counts.append(tie_counts.astype(np.int32))
            column = column_scores if len(tie_counts) == n else column_scores.repeat(tie_counts)
            transformed[index] = np.nan  # its sorted values are no longer needed
            transformed[index, rows] = column
        robust_deviations[index] = (
            _interpolate_quantile(column, 0.75) - _interpolate_quantile(column, 0.25)
        ) / _NORMAL_IQR
    if not distribution:
        return QuantileSummary(None, values, dominant_fractions, distinct_counts, robust_deviations)
    bounds, quantile_map = np.append(0, distinct_counts.cumsum()), None
    del sorted_columns
    if stores_state:
        quantile_map = QuantileMap(
            np.concatenate(knots), np.concatenate(scores), bounds, np.concatenate(counts)
        )
    del knots, scores, counts
    return QuantileSummary(
        quantile_map,
        copy_transposed(transformed),
        dominant_fractions,
        distinct_counts,
        robust_deviations,
    )


def _compute_scores(level_bounds: NDArray[np.intp], distribution: str) -> Floats:
    """Return the score of each level of a column."""
    starts, stops, n = level_bounds[:-1], level_bounds[1:], int(level_bounds[-1])
    if distribution != "inverse_normal":
        return _compute_blom_fractions(starts, stops, n)
    if n > _MAX_CACHED_VALUE_COUNT or 8 * len(starts) < n:
        return ndtri(_compute_blom_fractions(starts, stops, n))
    return _tabulate_normal_scores(n).take(starts + stops)


def _compute_blom_fractions(starts: Any, stops: NDArray[np.intp], value_count: int) -> Floats:
    return (compute_mean_ranks(starts, stops) - 0.375) / (value_count + 0.25)


@lru_cache(maxsize=64)
def _tabulate_normal_scores(value_count: int) -> Floats:
    """Return the normal score of a level, indexed by the sum of its bounds."""
    lower_half = ndtri(_compute_blom_fractions(0, np.arange(value_count + 1), value_count))
    return np.concatenate([lower_half, -lower_half[-2::-1]])


def _interpolate_quantile(sorted_values: Floats, probability: float) -> float:
    lower_index, remainder = divmod(probability * (len(sorted_values) - 1), 1)
    lower_value = sorted_values[int(lower_index)]
    return lower_value + remainder * (
        sorted_values[int(lower_index) + (remainder > 0)] - lower_value
    )
