"""Assign the independent units of a large sample to buckets, which are then resampled whole."""

import numpy as np
from numpy.typing import NDArray

from covary.data.views import Views
from covary.resampling.streams import RandomStream, draw_random_orders
from covary.samples.buckets import BucketWeights

_BUCKET_COUNTS = {240_000: 400, 60_000: 200, 2_000: 100}
"""By the minimum number of units, the number of buckets for splits and bootstrap samples."""


def count_buckets(data: Views) -> int:
    """Return the number of buckets for splits and bootstrap samples, or 0 to resample the units.

    It depends on the units alone, so that every estimator and storage gets the same draws.
    """
    if len(data) < min(_BUCKET_COUNTS) or data.is_time_series:
        return 0
    sizes = np.bincount(data.group_codes())
    count = next((count for limit, count in _BUCKET_COUNTS.items() if len(sizes) >= limit), 0)
    return count if count * sizes.max() <= len(data) else 0  # no group may dominate its bucket


def assign_buckets(
    seed: int, stream: RandomStream, assignments: range, classes: NDArray[np.intp], count: int
) -> NDArray[np.int16]:
    """Return (assignments, units): `count` random buckets, each with an even share of each class.

    The units that remain after the even shares of a class go to consecutive buckets.
    """
    orders = draw_random_orders(seed, stream, assignments, classes)
    buckets = np.empty(orders.shape, np.int16)
    np.put_along_axis(buckets, orders, np.arange(len(classes)) % count, axis=1)
    return buckets


def build_bucket_weights(
    seed: int,
    stream: RandomStream,
    batch: range,
    weights: NDArray[np.generic],
    strata: NDArray[np.intp],
    groups: NDArray[np.intp],
) -> BucketWeights:
    """Return the resamples of `batch`, whose buckets have `weights` (batch, buckets).

    `strata` are by group, and `groups` by row. The groups are assigned again after as many
    resamples as there are buckets, so that no result depends on one assignment.
    """
    count = weights.shape[1]
    assignments = range(batch.start // count, (batch.stop - 1) // count + 1)
    group_buckets = assign_buckets(seed, stream, assignments, strata, count)
    indices = np.arange(batch.start, batch.stop) // count - assignments.start
    return BucketWeights(group_buckets.take(groups, axis=1), indices, weights)
