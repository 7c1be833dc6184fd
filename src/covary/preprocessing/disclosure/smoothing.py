"""Smooth order statistics, so that none equals a single subject's value."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from covary.backend.arrays import Floats

MIN_SUBJECT_COUNT = 5
"""A model file holds a value or a level's effect only if this many subjects contribute to it."""


def assign_bins(counts: NDArray[np.intp]) -> NDArray[np.intp]:
    """Return a bin for each sorted distinct value, given how many subjects have it.

    A value that `MIN_SUBJECT_COUNT` subjects share is a bin. Between such values, adjacent ones are
    pooled into bins of about that size. A single subject between them gets -1, meaning no bin.
    """
    is_shared = counts >= MIN_SUBJECT_COUNT
    is_start = np.append(True, is_shared[1:] | is_shared[:-1])
    segments, starts = np.cumsum(is_start) - 1, np.flatnonzero(is_start)
    sizes, offsets = np.add.reduceat(counts, starts), np.cumsum(counts) - counts
    bin_counts = np.where(is_shared[starts], 1, np.maximum(1, sizes // MIN_SUBJECT_COUNT))
    # A bin begins at a multiple of the segment's width, rounded up to the end of any tie.
    bins = (offsets - offsets[starts][segments]) * bin_counts[segments] // sizes[segments]
    bins += (np.cumsum(bin_counts) - bin_counts)[segments]
    return np.where(np.bincount(bins, counts)[bins] > 1, bins, -1)


def pool_knots(counts: NDArray[np.intp], values: Floats, scores: Floats) -> tuple[Floats, Floats]:
    """Return the knots and scores of a mapping that approximates that from `values` to `scores`.

    `values` are sorted and distinct, and `counts` subjects have each. The knots are the means of
    `assign_bins`. The outer segments are extended to the extreme scores, which follow from ranks.
    """
    bins = assign_bins(counts) if len(counts) else counts
    _, first, bins = np.unique(bins[is_binned := bins >= 0], return_index=True, return_inverse=True)
    weights = counts[is_binned]

    def average_bins(column: Floats) -> Floats:
        # Deviations from a member keep a shared value exact, so that it still ties.
        sums = np.bincount(bins, weights * (column - column[first][bins]))
        return column[first] + sums / np.bincount(bins, weights)

    knots, pooled = average_bins(values[is_binned]), average_bins(scores[is_binned])
    if len(knots) == 1 and len(values) > 2 and counts.max() < MIN_SUBJECT_COUNT:
        # One bin would make the mapping constant. A line discloses no more than a mean and an SD.
        line = np.polyval(np.polyfit(scores, values, 1), scores[[0, -1]])
        return line.astype(np.float64), scores[[0, -1]]
    if len(knots) < 2:
        return knots, pooled
    slopes = (np.diff(knots) / np.diff(pooled))[[0, -1]]
    ends = knots[[0, -1]] + slopes * (scores[[0, -1]] - pooled[[0, -1]])
    is_distinct = np.r_[scores[0] < pooled[0], np.ones(len(knots), bool), scores[-1] > pooled[-1]]
    return (
        np.r_[ends[0], knots, ends[1]][is_distinct],
        np.r_[scores[0], pooled, scores[-1]][is_distinct],
    )


def smooth_order_statistics(sorted_values: Floats, repeat_counts: ArrayLike = 1) -> Floats:
    """Return a sorted column that interpolates between the `pool_knots` of `sorted_values`.

    `repeat_counts` has, for each entry, the rows per subject that have its value.
    """
    values, starts, counts = np.unique(sorted_values, return_index=True, return_counts=True)
    rows_per_subject = np.broadcast_to(np.asarray(repeat_counts, float), len(sorted_values))[starts]
    subject_counts = np.maximum(1, np.rint(counts / rows_per_subject)).astype(np.intp)
    knots, centers = pool_knots(subject_counts, values, starts + (counts - 1) / 2)
    if not len(knots):
        return np.zeros_like(sorted_values)
    # The ends of a shared value's run are knots too, so that the run stays tied.
    is_shared = subject_counts >= MIN_SUBJECT_COUNT
    positions = np.concatenate([centers, starts[is_shared], (starts + counts - 1)[is_shared]])
    knots, order = np.append(knots, np.tile(values[is_shared], 2)), np.argsort(positions)
    return np.interp(np.arange(len(sorted_values)), positions[order], knots[order])
