"""The second moments of resamples of a layout. Ranks and row steps are fitted again in each."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from covary.backend.arrays import Array, Floats, concatenate_parts, get_namespace
from covary.backend.devices import HOST, Device
from covary.core.caching import locked_cached_property
from covary.fitting.moments.ranked import RankedProducts
from covary.fitting.moments.shrinkage_search import join_shrinkages, select_moment_shrinkages
from covary.fitting.resample_rows import RowStepProducts
from covary.preprocessing.layout import Layout
from covary.preprocessing.pipeline import PreprocessedSample
from covary.samples.draws import Counts, DrawBatch, DrawKind
from covary.samples.moment_table import MomentTable
from covary.solvers.shrinkage import estimate_batch_shrinkage

_CHUNK_CELL_COUNT = 2**18
_MIN_BUCKET_BATCH_SIZE = 4
"""For fewer resamples, their own rows cost less than a pass over all buckets."""


class ResampleMoments:
    """One layout as a table whose row products add up to the moments of any resample."""

    def __init__(self, layout: Layout, device: Device = HOST) -> None:
        self.layout, self._device = layout, device

    @locked_cached_property
    def table(self) -> MomentTable:
        """The blocks of all subjects."""
        return MomentTable(self.layout.compute_ranked_blocks(), self._device)

    @locked_cached_property
    def _refitted(self) -> RowStepProducts | RankedProducts:
        products_class = RowStepProducts if self.layout.row_step_parameters else RankedProducts
        return products_class(self.layout, self.table)

    def compute_products(self, draws: DrawBatch, has_test: bool) -> tuple[Array, Array | None]:
        """Return (batch, d, d) products of the training rows and, if `has_test`, the test rows."""
        if self.layout.row_step_parameters or self.layout.ranks:
            return self._refitted.compute_products(draws, has_test)
        table, test_masks = self.table, draws.test_masks if has_test else None
        if draws.kind is DrawKind.FOLDS:
            return table.total_product - table.compute_fold_products(
                ~draws.counts, draws.fold_count
            ), None
        if draws.kind is DrawKind.HALVES:
            first = self._compute_drawn_products(draws, draws.counts[: len(draws) // 2])
            return get_namespace(first).concat([first, table.total_product - first]), None
        if draws.kind is DrawKind.SPLITS:
            test = self._compute_drawn_products(draws, draws.test_masks)
            return table.total_product - test, test
        if draws.counts.dtype == bool and draws.counts.all() and np.all(test_masks):
            totals = get_namespace(table.rows).stack([table.total_product] * len(draws))
            return totals, totals
        test = None if test_masks is None else table.compute_products(test_masks)
        return self._compute_drawn_products(draws, draws.counts), test

    def _compute_drawn_products(self, draws: DrawBatch, counts: Any) -> Array:
        """Return the products of the `counts` that `draws.buckets` describes, if there are any."""
        if draws.buckets is not None and len(counts) >= _MIN_BUCKET_BATCH_SIZE:
            return self.table.compute_bucket_products(draws.buckets)
        return self.table.compute_products(counts)

    def iterate_residuals(
        self, view: str, counts: Counts, slopes: Floats | None
    ) -> Iterator[tuple[slice, Floats]]:
        """Yield slices of the batch with (resamples, subjects, features), centred on each one."""
        rows, spans = self.table.rows, self.table.column_slices
        values, confounds = rows[:, spans[view]], self.layout.steps_by_view[view].confounds
        step = max(1, _CHUNK_CELL_COUNT // values.size)
        for start in range(0, len(counts), step):
            part = slice(start, start + step)
            fractions = (counts[part] / counts[part].sum(axis=1, keepdims=True))[:, None, :]
            if slopes is None:
                yield part, values - fractions @ values
            else:
                residuals = rows[:, spans[confounds]] @ -slopes[part]
                residuals += values
                residuals -= fractions @ residuals
                yield part, residuals


def compute_joined_products(
    storages: Sequence[ResampleMoments], draws: DrawBatch, has_test: bool
) -> tuple[Array, Array | None]:
    """Return the training products, and any test products, of `draws` in each storage in turn."""
    train, test = zip(*(s.compute_products(draws, has_test) for s in storages), strict=True)
    return concatenate_parts(train), concatenate_parts(test) if has_test else None


def estimate_resample_shrinkage(
    storages: Sequence[ResampleMoments], counts: Counts, prepared: PreprocessedSample, view: str
) -> Floats:
    """Return (resamples, 1): the Schäfer-Strimmer estimates, which require fourth moments."""
    slopes = prepared.views[view].coefficients
    covariances = prepared.features.compute_covariance(view, view)
    estimates = []
    for index, storage in enumerate(storages):
        batch = slice(index * len(counts), (index + 1) * len(counts))
        batch_slopes = None if slopes is None else slopes[batch]
        for part, rows in storage.iterate_residuals(view, counts, batch_slopes):
            weights = counts[part] * 1.0
            estimates.append(estimate_batch_shrinkage(rows, weights, covariances[batch][part]))
    return np.concatenate(estimates)[:, None]


def search_resample_shrinkages(
    storages: Sequence[ResampleMoments],
    fold_counts: Counts,
    prepared: PreprocessedSample,
    settings: Mapping[str, Any],
) -> dict[str, Floats]:
    """Return (resamples, 1) for each view whose setting is "cv", in each storage in turn."""
    draw_count = fold_counts.shape[1]
    return join_shrinkages(
        [
            select_moment_shrinkages(
                storage.table, storage.layout, fold_counts, prepared, settings, index * draw_count
            )
            for index, storage in enumerate(storages)
        ]
    )
