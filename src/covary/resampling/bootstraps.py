"""Stratified cluster bootstrap samples."""

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit

from covary.data.views import Views
from covary.resampling.buckets import build_bucket_weights, count_buckets
from covary.resampling.streams import RandomStream, draw_random_words
from covary.samples.buckets import BucketWeights
from covary.samples.draws import DrawBatch

_MIN_STRATUM_SIZE = 10
_MIN_DESIGN_GROUP_SIZE = 2
"""The groups of a design are not pooled, because every resample needs all of its cells."""


class BootstrapSampler:
    """An indexed sequence of bootstrap samples of whole groups, drawn within strata."""

    def __init__(self, data: Views, seed: int) -> None:
        strata = data.get_group_strata()
        # Resamples of a very small stratum vary too little, so such strata are pooled.
        is_design = data.cell_codes is not None and data.strata is None
        min_size = _MIN_DESIGN_GROUP_SIZE if is_design else _MIN_STRATUM_SIZE
        is_small = np.bincount(strata)[strata] < min_size
        strata = np.where(is_small, 0, strata + 1)
        order, sizes = np.argsort(strata, kind="stable"), np.bincount(strata)
        group_sizes = np.bincount(data.group_codes()).astype(float)
        self.effective_count = float(group_sizes.sum() ** 2 / np.sum(group_sizes**2))
        """Kish's effective number of groups, which is their number if they have equal sizes."""
        self.dof = self.effective_count * (1 - np.count_nonzero(sizes) / len(strata))
        """The degrees of freedom of a bootstrap variance: one is lost in each stratum."""
        self._seed, self._group_positions = seed, np.argsort(order)[data.group_codes()]
        self._stratum_sizes = sizes[strata[order]].astype(np.uint64)
        self._stratum_starts = (np.cumsum(sizes) - sizes)[strata[order]]
        self._strata, self._groups = strata, data.group_codes()
        self._bucket_count = count_buckets(data)

    def compute_multiplier(self, probability: float, lost_dof: int = 0) -> float:
        """Return the t quantile times the bias correction of a bootstrap standard error.

        `lost_dof` is the number of degrees of freedom that a statistic uses beyond those of a mean.
        """
        dof = max(1.0, self.dof - lost_dof)
        return float(stdtrit(dof, probability) * np.sqrt(self.effective_count / dof))

    def draw_samples(self, batch: range) -> DrawBatch:
        """Return the bootstrap samples of `batch`."""
        drawn = self._draw_buckets(batch) if self._bucket_count else self._draw_groups(batch)
        return DrawBatch.from_counts(drawn)

    def _draw_buckets(self, batch: range) -> BucketWeights:
        """Each bucket is a stratified sample. One draw fewer than buckets unbiases the variance."""
        count = self._bucket_count
        words = draw_random_words(self._seed, RandomStream.BUCKET_WEIGHTS, batch, count - 1)
        weights = count_indices((words % np.uint64(count)).view(np.int64), count)
        return build_bucket_weights(
            self._seed, RandomStream.BOOTSTRAPS, batch, weights, self._strata, self._groups
        )

    def _draw_groups(self, batch: range) -> NDArray[np.int16]:
        group_count = len(self._stratum_sizes)
        words = draw_random_words(self._seed, RandomStream.BOOTSTRAPS, batch, group_count)
        words >>= np.uint64(32)
        words *= self._stratum_sizes
        words >>= np.uint64(32)
        indices = words.view(np.int64)
        indices += self._stratum_starts
        return count_indices(indices, group_count).take(self._group_positions, axis=1)


def count_indices(indices: NDArray[np.int64], width: int) -> NDArray[np.int16]:
    """Return (batch, width): the histogram of each row of `indices`, which is overwritten."""
    indices += width * np.arange(len(indices))[:, None]
    counts = np.bincount(indices.ravel(), minlength=width * len(indices))
    return counts.astype(np.int16).reshape(-1, width)


def bootstrap_within_classes(
    seed: int, batch: range, classes: NDArray[np.intp]
) -> NDArray[np.intp]:
    """Return row indices (batch, subjects), each drawn from the subject's class of any size."""
    members, sizes = np.argsort(classes, kind="stable"), np.bincount(classes)
    words = draw_random_words(seed, RandomStream.BOOTSTRAPS, batch, len(classes))
    offsets = (words % sizes[classes].astype(np.uint64)).astype(np.intp)
    return members[(np.cumsum(sizes) - sizes)[classes] + offsets]
