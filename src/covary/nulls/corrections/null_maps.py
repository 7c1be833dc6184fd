"""The interface between a source of null maps and the corrections."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from covary.backend.arrays import Array, Floats
from covary.backend.devices import copy_to_host
from covary.execution import run_resamples
from covary.execution.reducers import Reducer
from covary.nulls.distribution import FLOAT32_TIE_TOLERANCE, NullDistribution

MAX_MAP_COUNT = 100_000
"""The limit on the number of resamples in a test of maps."""


class MapTile(NamedTuple):
    """Some features of some maps of one view."""

    view: str
    maps: slice
    features: slice
    values: Array
    """(resamples, maps, features) of null statistics, or (units, maps, features) of terms."""


class NullMaps(Protocol):
    """An indexed sequence of null maps. It has no side effects, since it may run on a cluster."""

    @property
    def resample_indices(self) -> NDArray[np.intp]:
        """The sorted indices of the test's resamples, as from `select_resamples`."""

    @property
    def batch_size(self) -> int:
        """The largest number of resamples in a batch."""

    @property
    def log_distinct_count(self) -> float:
        """The logarithm of the number of distinct null transforms."""

    def iterate_tiles(self, batch: range) -> Iterator[MapTile]:
        """Yield signed tiles, on any device, that cover each map of each view once."""


@dataclass(frozen=True)
class CorrectedMaps:
    """The outcome of a correction."""

    p_values: dict[str, Floats]
    """By view, (features, maps)."""
    scores: dict[str, Floats]
    """By view, what was compared with the null: |z|, the TFCE score or the cluster's mass."""
    null_maxima: Floats | None = None
    """(resamples,) for "max": the largest absolute statistic of each resample."""


def reduce_null_maps(
    null_maps: NullMaps,
    reduce_tiles: Callable[[Iterator[MapTile], int], Any],
    reducer: Reducer,
    n_jobs: int | None,
    label: str,
    max_batch_size: int | None = None,
) -> Any:
    """Run `reduce_tiles(tiles, resample_count)` on each batch, with float32 tiles on the host."""
    indices = null_maps.resample_indices

    def reduce_batch(batch: range) -> Any:
        first, stop = np.searchsorted(indices, [batch.start, batch.stop])
        rows = slice(None) if stop - first == len(batch) else indices[first:stop] - batch.start
        tiles = (
            tile._replace(values=np.asarray(copy_to_host(tile.values), np.float32)[rows])
            for tile in null_maps.iterate_tiles(batch)
        )
        return reduce_tiles(tiles, int(stop - first))

    batch_size = min(null_maps.batch_size, max_batch_size or null_maps.batch_size)
    return run_resamples(reduce_batch, reducer, int(indices[-1]) + 1, batch_size, n_jobs, label)


def compare_with_maxima(scores: Floats, maxima: Floats, null_maps: NullMaps) -> Floats:
    """Return the p-value of each of `scores` among `maxima`, which come from float32 maps."""
    thresholds = scores * (1 - FLOAT32_TIE_TOLERANCE)
    return NullDistribution(thresholds, maxima, null_maps.log_distinct_count).compute_p_values()


def concatenate_views(maps: Mapping[str, Floats]) -> Floats:
    """Return the values of all views as one vector."""
    return np.concatenate([values.ravel() for values in maps.values()])


def split_views(values: NDArray[Any], like: Mapping[str, Floats]) -> dict[str, NDArray[Any]]:
    """Invert `concatenate_views`, with the shapes of `like`."""
    parts = np.split(values, np.cumsum([maps.size for maps in like.values()])[:-1])
    return {view: part.reshape(like[view].shape) for view, part in zip(like, parts, strict=True)}
