"""Null maps that are products of sign flips with one term for each independent unit."""

from collections.abc import Callable, Iterable, Iterator
from math import log

import numpy as np
from numpy.typing import NDArray

from covary.backend.arrays import Array, count_slice_items, get_namespace
from covary.backend.devices import copy_to_device_of
from covary.execution import choose_batch_size
from covary.nulls.corrections.null_maps import MapTile
from covary.resampling.bucket_flips import BucketFlipScheme, count_flip_buckets
from covary.resampling.streams import RandomStream, draw_random_signs
from covary.samples.buckets import BucketFlips

_MAX_BATCH_SIZE, _MIN_TILE_WIDTH = 256, 512


class UnitFlips:
    """`flip_count` draws of one sign per unit, in buckets if there are enough units."""

    def __init__(self, unit_count: int, seed: int, flip_count: int) -> None:
        self._unit_count, self._seed = unit_count, seed
        self.log_distinct_count = (unit_count - 1) * log(2)
        bucket_count = count_flip_buckets(units := np.arange(unit_count))
        self._buckets = BucketFlipScheme(units, seed) if bucket_count else None
        self.batch_size = bucket_count or choose_batch_size(4 * unit_count, _MAX_BATCH_SIZE)
        self.resample_indices = (
            self._buckets.select_resamples(flip_count) if self._buckets else np.arange(flip_count)
        )

    def draw_signs(self, batch: range) -> NDArray[np.int8] | BucketFlips:
        """Return signs (batch, units), or the flips of buckets."""
        if self._buckets:
            return self._buckets.draw_transforms(batch)
        return draw_random_signs(self._seed, RandomStream.NULL_TRANSFORMS, batch, self._unit_count)


class FlipMaps:
    """The `NullMaps` whose statistics are sums over the units of sign times term.

    `iterate_terms` returns tiles with the values (units, maps, features), on any device. It is
    called once per batch, so it may compute the tiles again instead of storing them. Stored terms
    should be contiguous float32 arrays, which are not copied.
    """

    def __init__(self, flips: UnitFlips, iterate_terms: Callable[[], Iterable[MapTile]]) -> None:
        self._flips, self._iterate_terms = flips, iterate_terms
        self.resample_indices, self.batch_size = flips.resample_indices, flips.batch_size
        self.log_distinct_count = flips.log_distinct_count

    def iterate_tiles(self, batch: range) -> Iterator[MapTile]:
        """Yield the null maps of `batch`, in tiles that fit in the cache."""
        signs: Array = self._flips.draw_signs(batch)
        signs = signs if isinstance(signs, BucketFlips) else signs.astype(np.float32)
        for view, maps, features, terms in self._iterate_terms():
            xp, (unit_count, map_count, width) = get_namespace(terms), terms.shape
            signs = copy_to_device_of(signs, terms)
            step = max(_MIN_TILE_WIDTH, count_slice_items(4 * len(batch) * map_count, terms))
            for start in range(0, width, step):
                stop, offset = min(start + step, width), features.start or 0
                table = xp.astype(terms[..., start:stop], xp.float32, copy=False)
                sums = sum_flipped_rows(signs, xp.reshape(table, (unit_count, -1)))
                values = xp.reshape(sums, (len(batch), map_count, stop - start))
                yield MapTile(view, maps, slice(offset + start, offset + stop), values)


def sum_flipped_rows(signs: Array | BucketFlips, table: Array) -> Array:
    """Return (flips, columns): the sums of the rows of `table` under each flip."""
    if not isinstance(signs, BucketFlips):
        return signs @ table
    rows = signs.layout.gather_rows(table)
    return signs.compute_products(get_namespace(rows).ones_like(rows[..., :1]), rows)[:, 0, :]
