"""A batch of resamples, as the subjects that each one trains and tests on."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from covary.data.views import Views
from covary.samples.buckets import BucketWeights

Masks = NDArray[np.bool_]
Counts = NDArray[Any]
"""How often each subject occurs in a resample: integers, or a mask."""


class DrawKind(Enum):
    """The structure of a batch, which lets moments be computed by subtraction from the total."""

    COUNTS = auto()
    SPLITS = auto()
    HALVES = auto()
    FOLDS = auto()


@dataclass(frozen=True)
class DrawBatch:
    """The training multiplicities of each resample, and any test subjects."""

    counts: Counts
    """(batch, subjects)."""
    test_masks: Masks | None = None
    variants: Iterable[Views] | None = None
    """Null-transformed copies of the data. All draws are fitted on the first, then on the next."""
    kind: DrawKind = DrawKind.COUNTS
    fold_count: int = 0
    row_order: NDArray[np.intp] | None = None
    """The order in which a clone receives the training rows. By default it is that of the data."""
    buckets: BucketWeights | None = None
    """If whole buckets were drawn: the test sets, the first halves, or else the `counts`."""

    @classmethod
    def from_counts(cls, drawn: Counts | BucketWeights) -> Self:
        """Train on each row as often as it was drawn."""
        counts, buckets = _expand_buckets(drawn)
        return cls(counts, buckets=buckets)

    @classmethod
    def from_splits(cls, drawn: Masks | BucketWeights) -> Self:
        """Train on the complement of each test mask."""
        test_masks, buckets = _expand_buckets(drawn)
        return cls(~test_masks, test_masks, kind=DrawKind.SPLITS, buckets=buckets)

    @classmethod
    def from_halves(
        cls, drawn: Masks | BucketWeights, variants: Iterable[Views] | None = None
    ) -> Self:
        """Train on each mask, and then on each complement."""
        masks, buckets = _expand_buckets(drawn)
        return cls(np.vstack([masks, ~masks]), None, variants, DrawKind.HALVES, buckets=buckets)

    @classmethod
    def from_folds(cls, fold_masks: Masks, fold_count: int) -> Self:
        """Train on the complement of each fold, for consecutive repeats of `fold_count` folds."""
        return cls(~fold_masks, kind=DrawKind.FOLDS, fold_count=fold_count)

    @classmethod
    def from_all_subjects(cls, subject_count: int, variants: Iterable[Views] | None = None) -> Self:
        """Train once on all subjects, and test on the same subjects."""
        masks = np.ones((1, subject_count), bool)
        return cls(masks, masks, variants)

    def __len__(self) -> int:
        return len(self.counts)

    def get_test_mask(self, index: int) -> Masks | None:
        """Return the test subjects of one resample, if there are any."""
        return None if self.test_masks is None else self.test_masks[index]

    def select_subjects(self, mask: Masks) -> Self:
        """Return the same draws for the subjects in `mask`."""
        return replace(
            self,
            counts=self.counts[:, mask],
            test_masks=None if self.test_masks is None else self.test_masks[:, mask],
            variants=None if self.variants is None else (data[mask] for data in self.variants),
            buckets=self.buckets and self.buckets.select_subjects(mask),
        )


def _expand_buckets(drawn: Counts | BucketWeights) -> tuple[Counts, BucketWeights | None]:
    return (drawn.expand_to_rows(), drawn) if isinstance(drawn, BucketWeights) else (drawn, None)


def list_rows(counts: Counts) -> NDArray[np.intp]:
    """Return the row indices of one resample, each repeated by its count."""
    return np.repeat(np.arange(len(counts)), counts)
