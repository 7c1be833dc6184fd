"""The splits of a sample-size curve, whose training halves are ordered."""

import numpy as np
from numpy.typing import NDArray

from covary.core.errors import InputError
from covary.data.views import Views
from covary.resampling.buckets import assign_buckets, count_buckets
from covary.resampling.streams import RandomStream, draw_random_orders, draw_random_words

type RowIndices = NDArray[np.intp]

REPEATS_PER_ASSIGNMENT = 10
"""Repeats that share buckets are slightly dependent: the variance of their mean rises by up to
this number divided by the number of buckets."""


class HalfSampler:
    """Splits into a test set and an ordered training half, whose prefixes are smaller samples.

    A large sample is assigned to buckets, and each repeat orders the buckets. A prefix then
    consists of whole buckets and the first rows of one more.
    """

    def __init__(self, data: Views, seed: int) -> None:
        self.seed, self._groups, self._strata = seed, data.group_codes(), data.get_group_strata()
        self._is_time_series, self.bucket_count = data.is_time_series, count_buckets(data)
        if np.bincount(self._groups).max() > max(1, len(data) // 4):
            raise InputError(
                "One group has over a quarter of the subjects, so they cannot be halved. Groups "
                "should be small units such as families; a site is better given as a confound."
            )

    def draw_buckets(self, index: int) -> list[RowIndices]:
        """Return the ordered rows of each bucket in repeat `index`, or [] for a small sample."""
        if not (count := self.bucket_count):
            return []
        assignment = index // REPEATS_PER_ASSIGNMENT
        batch, stream = range(assignment, assignment + 1), RandomStream.CURVE_BUCKETS
        (buckets,) = assign_buckets(self.seed, stream, batch, self._strata, count).astype(np.intp)
        # A random rotation gives every bucket the same chance of a stratum's remaining groups.
        shift = draw_random_words(self.seed, RandomStream.CURVE_ROTATIONS, batch, 1).item()
        buckets = (buckets + shift % count) % count
        classes = np.unique(self._strata * count + buckets, return_inverse=True)[1]
        sort_keys = buckets + self._draw_sort_keys(assignment, classes)
        rows = np.argsort(sort_keys[self._groups], kind="stable")
        return np.split(rows, np.cumsum(np.bincount(buckets[self._groups]))[:-1])

    def draw_split(
        self, index: int, buckets: list[RowIndices] | None = None
    ) -> tuple[RowIndices, RowIndices]:
        """Return the training rows, ordered by group, and the rows of all other groups.

        `buckets` is the result of `draw_buckets`, if the caller has it.
        """
        if buckets := buckets or self.draw_buckets(index):
            rows = np.concatenate([buckets[bucket] for bucket in self._draw_bucket_order(index)])
        else:
            sort_keys = self._draw_sort_keys(index, self._strata)
            rows = np.argsort(sort_keys[self._groups], kind="stable")
        train_rows, is_test_group = rows[: len(rows) // 2], np.ones(len(self._strata), bool)
        is_test_group[self._groups[train_rows]] = False
        return train_rows, np.flatnonzero(is_test_group[self._groups])

    def _draw_sort_keys(self, index: int, classes: NDArray[np.intp]) -> NDArray[np.float64]:
        """Return a key in [0, 1) for each group. Those of each class are evenly spaced, so that
        every prefix has the classes in proportion.
        """
        batch, counts = range(index, index + 1), np.bincount(classes)
        (order,) = draw_random_orders(self.seed, RandomStream.CURVES, batch, classes)
        if self._is_time_series:
            return np.roll(np.arange(len(order)), -order[0]) / len(order)
        (starts,) = draw_random_words(self.seed, RandomStream.STARTS, batch, len(counts)) / 2.0**64
        sorted_classes, sort_keys = classes[order], np.empty(len(order))
        ranks = np.arange(len(order)) - (np.cumsum(counts) - counts)[sorted_classes]
        sort_keys[order] = (ranks + starts[sorted_classes]) / counts[sorted_classes]
        return sort_keys

    def _draw_bucket_order(self, index: int) -> NDArray[np.intp]:
        """Return one bucket of each consecutive pair, and then the others, in random order.

        The pairs halve even small strata. The repeats of one assignment start at different pairs,
        so that none has the small samples of another.
        """
        batch, stream = range(index, index + 1), RandomStream.CURVE_BUCKET_ORDERS
        keys, bits = draw_random_words(self.seed, stream, batch, self.bucket_count).reshape(2, -1)
        keys[index % REPEATS_PER_ASSIGNMENT] = 0
        first_half = 2 * np.argsort(keys) + (bits % 2).astype(np.intp)
        return np.concatenate([first_half, first_half ^ 1])
