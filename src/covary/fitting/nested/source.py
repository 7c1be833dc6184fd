"""The nested training samples of one split, and their fits from any `SampleSource`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import batched

import numpy as np

from covary.backend.arrays import Floats
from covary.data.views import Views
from covary.fitting.engine import FitOptions, Fits, SampleSource
from covary.fitting.nested.flipped_buckets import FlippedBuckets, Signs
from covary.resampling.halves import RowIndices
from covary.samples.draws import DrawBatch


@dataclass(frozen=True)
class NestedDraws:
    """Training samples of growing size with one test half, in the data and in null data.

    `fit_batch` returns the fits to the data at each size, a fit to the test half, whose held-out
    scores have no meaning, and then the fits to the null data at each size. Any further entry is
    to be ignored.
    """

    train_rows: RowIndices
    """The training sample of each size is a prefix of these."""
    test_rows: RowIndices
    sizes: Sequence[int]
    data: Views
    """The null data or, with `buckets`, the data in which those replace the flipped views."""
    buckets: FlippedBuckets | None = None
    bucket_signs: Mapping[str, Signs] = field(default_factory=dict)

    @cached_property
    def null_data(self) -> Views:
        """The null data of all subjects."""
        if self.buckets is None:
            return self.data
        return self.data.with_values(self.buckets.compute_values(self.bucket_signs, slice(None)))

    def compute_null_values(self, views: list[str], rows: RowIndices) -> dict[str, Floats]:
        """Return `rows` of the permuted `views` of the null data, without building other rows."""
        if self.buckets is None:
            return {view: self.data.arrays[view][rows] for view in views}
        return self.buckets.compute_values(self.bucket_signs, rows)

    def list_samples(self) -> list[RowIndices]:
        """Return the rows of each size, and then those of the test half."""
        return [*(self.train_rows[:size] for size in self.sizes), self.test_rows]


class NestedSource:
    """Fits each sample separately. Subclasses share work between the samples."""

    uses_bucket_moments = False
    """Whether the repeats that share `NestedDraws.buckets` are faster in one task."""

    def __init__(self, source: SampleSource) -> None:
        self.source, self.connections = source, source.connections

    def iterate_fits(self, draws: NestedDraws, options: FitOptions) -> Iterator[Fits]:
        """Preprocess and solve all samples of `draws`."""
        samples = draws.list_samples()
        yield from self.fit_samples(draws, samples, False, options)
        yield from self.fit_samples(draws, samples[:-1], True, options)

    def fit_samples(
        self, draws: NestedDraws, samples: list[RowIndices], is_null: bool, options: FitOptions
    ) -> Iterator[Fits]:
        """Yield the fits to `samples`, each of which is tested on the test rows outside it."""
        row_order = np.concatenate([draws.train_rows, draws.test_rows])
        variants = [draws.null_data] if is_null else None
        for batch in batched(samples, self.source.batch_size):
            train_masks, test_masks = np.zeros((2, len(batch), len(self.source.data)), bool)
            for mask, rows in zip(train_masks, batch, strict=True):
                mask[rows] = True
            test_masks[:, draws.test_rows] = ~train_masks[:, draws.test_rows]
            masks = DrawBatch(train_masks, test_masks, variants, row_order=row_order)
            yield from self.source.iterate_fits(masks, options)
