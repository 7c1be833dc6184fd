"""Fit resamples of a layout: as a batch of second moments, or one at a time on their rows."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from covary.backend.arrays import Array, Floats
from covary.backend.devices import HOST, Device
from covary.core.caching import get_or_compute
from covary.core.tags import ModelTags
from covary.data.views import Views
from covary.execution.settings import choose_batch_size
from covary.fitting.engine import FitOptions, Fits, Output
from covary.fitting.moments.flipped import FlippedHalves, FlippedVariants
from covary.fitting.moments.resamples import (
    ResampleMoments,
    compute_joined_products,
    estimate_resample_shrinkage,
    search_resample_shrinkages,
)
from covary.fitting.moments.shrinkage_search import (
    has_estimated_shrinkage,
    select_sample_shrinkages,
)
from covary.fitting.protocol import BatchModel, Fit, TrainingBatch
from covary.fitting.regression.components import iterate_moment_folds, iterate_row_folds
from covary.fitting.resample_rows import ResampleRows
from covary.fitting.sources.layout_fits import BatchFits, ResampleRange, RowFit
from covary.fitting.sources.solved import SolvedSource
from covary.linalg.principal_axes import CONDITION_TOLERANCE
from covary.preprocessing.layout import Layout
from covary.preprocessing.pipeline import PreprocessedSample
from covary.resampling.buckets import count_buckets
from covary.samples.draws import Counts, DrawBatch, DrawKind, list_rows
from covary.samples.moments import MomentSample
from covary.samples.protocol import Block, SampleBatch
from covary.samples.rows import RowSample

_MAX_CHEAP_CELL_COUNT = 1_000_000
"""Wide data with more cells than this are costly."""
_ROW_BATCH_SIZE, _MAX_ROW_STEP_BATCH_SIZE, _MAX_MOMENT_BATCH_SIZE = 4, 10, 100
_ITERATIVE_BATCHES_PER_ASSIGNMENT = 4
"""A slow solver gains more from parallel batches than from sharing one pass over the buckets."""
_FLIP_BATCH_SIZE = 50


def is_too_wide_for_moments(tags: ModelTags, layout: Layout) -> bool:
    """Return whether the second moments of a resample would cost more than its rows."""
    feature_count = sum(layout.blocks[view].shape[1] for view in layout.steps_by_view)
    return layout.is_wide or feature_count > (tags.max_moment_feature_count or feature_count)


def requires_row_storage(model: BatchModel, layout: Layout, shrinkages: Any) -> bool:
    """Return whether second moments are insufficient, too large or too inexact for resamples."""
    if (tags := model.get_tags()).requires_rows or is_too_wide_for_moments(tags, layout):
        return True
    has_axes = any(
        layout.steps_by_view[view].axes is not None for view in layout.row_step_parameters
    )
    changes_values = bool(layout.ranks or layout.row_step_parameters)
    is_estimated = has_estimated_shrinkage(shrinkages) or tags.has_inner_folds
    return has_axes or (changes_values and is_estimated) or layout.has_extreme_values


def get_moment_batch_size(layout: Layout, on_device: Device) -> int:
    """Return the number of resamples whose moments are solved together."""
    bytes_per_resample = 40 * layout.column_count**2 + 16 * len(layout)
    return choose_batch_size(bytes_per_resample, _MAX_MOMENT_BATCH_SIZE, bool(on_device))


def _choose_bucket_batch_size(layout: Layout, max_size: int) -> int:
    """Return the largest divisor of `max_size` whose products fit in memory together."""
    limit = choose_batch_size(layout.column_count**2, max_size)
    return max(size for size in range(1, limit + 1) if max_size % size == 0)


class LayoutSource(SolvedSource):
    """The numeric blocks of the subjects who have all confounds. No others are fitted or scored."""

    def __init__(
        self, model: BatchModel, data: Views, fit: Fit, requested_device: Device = HOST
    ) -> None:
        super().__init__(model, data, fit)
        layout, (subject_count, feature_count) = self.layout, data.shape
        self._subjects = None if len(layout) == len(data) else data.get_complete_confound_mask()
        self.scores_on_moments = not requires_row_storage(model, layout, self.shrinkages)
        self.uses_rows = not self.scores_on_moments or bool(layout.row_step_parameters)
        """Whether outputs other than held-out scores need rows, as loadings of imputed data do."""
        has_axes = any(steps.axes is not None for steps in layout.steps_by_view.values())
        reads_rows = self.uses_rows or layout.ranks or has_estimated_shrinkage(self.shrinkages)
        reads_rows = reads_rows or self.tags.has_inner_folds
        if (self.tags.is_spectral or self.tags.supports_device) and not (reads_rows or has_axes):
            self.device = requested_device
        self.batch_size = (
            _ROW_BATCH_SIZE if self.uses_rows else get_moment_batch_size(layout, self.device)
        )
        self._solve_size = self.batch_size
        self._has_additive_moments = not reads_rows
        if self._has_additive_moments:
            self._solve_size = choose_batch_size(
                32 * layout.column_count**2, _MAX_MOMENT_BATCH_SIZE, bool(self.device)
            )
            if not layout.absorbed:
                self.flip_batch_size = choose_batch_size(
                    4 * layout.column_count**2, _FLIP_BATCH_SIZE, bool(self.device)
                )
            if bucket_count := count_buckets(data):
                batch_count = 1 if self.tags.is_spectral else _ITERATIVE_BATCHES_PER_ASSIGNMENT
                self.batch_size = _choose_bucket_batch_size(layout, bucket_count // batch_count)
                if self.device and not self.tags.is_spectral:  # kernel launches dominate its time
                    self.batch_size = max(self.batch_size, self._solve_size)
        is_large = feature_count > subject_count > _MAX_CHEAP_CELL_COUNT / feature_count
        has_row_steps = bool(layout.row_step_parameters) or self._subjects is not None
        self.is_costly = is_large or has_row_steps or not self.tags.is_spectral
        self._moments = ResampleMoments(layout, self.device)
        scoring_layout = _whiten_ill_conditioned_views(fit) if self.tags.is_spectral else layout
        self._scoring_moments = (
            self._moments
            if scoring_layout is layout
            else ResampleMoments(scoring_layout, self.device)
        )

    @property
    def streaming_batch_size(self) -> int:
        if self.uses_rows and self.scores_on_moments:
            return min(_MAX_ROW_STEP_BATCH_SIZE, get_moment_batch_size(self.layout, HOST))
        return self.batch_size

    def iterate_fits(self, draws: DrawBatch, options: FitOptions) -> Iterator[Fits]:
        if self._subjects is not None:
            draws = draws.select_subjects(self._subjects)
        options = replace(options, mode_count=self.resolve_mode_count(options))
        variants, are_halves = draws.variants, draws.kind is DrawKind.HALVES
        if isinstance(variants, FlippedVariants) and are_halves and self.flip_batch_size:
            yield from self._fit_flipped_halves(variants, draws, options)
            return
        storages: Any = [
            self._scoring_moments if options.outputs == Output.HELD_OUT else self._moments
        ]
        if variants is not None:
            storages = map(self._build_variant_moments, variants)
        uses_rows = (
            not self.scores_on_moments if options.outputs == Output.HELD_OUT else self.uses_rows
        )
        # Slow confounds are nearly collinear within the contiguous test block of a time series.
        has_drift = self.data.is_time_series and self.data.has_drifting_confounds
        if self.layout.absorbed and self.layout.has_partial_levels(draws.counts):
            for storage, index in product(storages, range(len(draws))):
                yield self.fit_rows(storage.layout, draws, index, options)
        elif uses_rows or (has_drift and Output.HELD_OUT in options.outputs):
            for storage in storages:
                yield from self._fit_all_rows(storage.layout, draws, options)
        else:
            yield from self._fit_moments(list(storages), draws, options)

    def _build_variant_moments(self, variant: Views) -> ResampleMoments:
        arrays, blocks = variant.arrays, self.layout.blocks
        if all(arrays[view] is blocks[view] for view in arrays):
            return self._moments
        return ResampleMoments(self.layout.with_views(arrays), self.device)

    def _fit_all_rows(
        self, layout: Layout, draws: DrawBatch, options: FitOptions
    ) -> Iterator[Fits]:
        return (self.fit_rows(layout, draws, index, options) for index in range(len(draws)))

    def _wrap_batch_fit(
        self,
        fit: Fit,
        test_sample: SampleBatch | None,
        resamples: ResampleRange,
        options: FitOptions,
    ) -> Fits:
        return BatchFits(self, fit, test_sample, resamples, partial(self.fit_rows, options=options))

    def _preprocess_and_solve(
        self,
        sample: SampleBatch,
        layout: Layout,
        options: FitOptions,
        estimate_shrinkage: Callable[[PreprocessedSample, str], Array] | None = None,
        search_shrinkages: Callable[[PreprocessedSample, Mapping[str, Any]], Any] | None = None,
        iterate_folds: Callable[[PreprocessedSample], Iterator[MomentSample]] | None = None,
    ) -> Fit:
        prepared = self.model.preprocess_batch(sample, layout, self.shrinkages)
        estimate = estimate_shrinkage and partial(estimate_shrinkage, prepared)
        search = search_shrinkages and partial(search_shrinkages, prepared)
        mode_count = options.mode_count or 0
        folds = iterate_folds and partial(iterate_folds, prepared)
        train = TrainingBatch(
            layout, prepared, mode_count, self.shrinkages, estimate, search, folds
        )
        return Fit(train, copy(self.model).solve_batch(train))

    def fit_rows(self, layout: Layout, draws: DrawBatch, index: int, options: FitOptions) -> Fits:
        """Fit the resample `index` of `draws` to its rows of `layout`."""
        has_new_rows = bool(
            options.outputs & (Output.HELD_OUT | Output.VARIATES | Output.SPLIT_VARIATES)
        )
        resample = ResampleRows(layout, draws.counts[index], has_new_rows)

        def split_rows() -> Counts:
            counts = draws.counts[index]
            return self.inner_folds.split_counts(counts[None])[..., list_rows(counts)] > 0

        def search_rows(prepared: PreprocessedSample, settings: Mapping[str, Any]) -> Any:
            return select_sample_shrinkages(prepared, resample.layout, split_rows(), settings)

        def iterate_folds(prepared: PreprocessedSample) -> Iterator[MomentSample]:
            return iterate_row_folds(prepared, resample.layout, split_rows())

        sample = RowSample.from_blocks(resample.layout.blocks)
        fit = self._preprocess_and_solve(
            sample, resample.layout, options, None, search_rows, iterate_folds
        )
        return RowFit(self, fit, resample, draws.get_test_mask(index))

    def _fit_moments(
        self, storages: Sequence[ResampleMoments], draws: DrawBatch, options: FitOptions
    ) -> Iterator[Fits]:
        """Solve the products of all draws in slices that fit in the cache."""
        train, test = compute_joined_products(storages, draws, Output.HELD_OUT in options.outputs)
        table, count = storages[0].table, train.shape[0]
        estimate = partial(estimate_resample_shrinkage, storages, draws.counts)

        def search(prepared: PreprocessedSample, settings: Mapping[str, Any]) -> Any:
            fold_counts = self.inner_folds.split_counts(draws.counts)
            return search_resample_shrinkages(storages, fold_counts, prepared, settings)

        def iterate_folds(prepared: PreprocessedSample) -> Iterator[MomentSample]:
            fold_counts = self.inner_folds.split_counts(draws.counts)
            for index, storage in enumerate(storages):
                yield from iterate_moment_folds(
                    storage.table, storage.layout, fold_counts, prepared, index * len(draws)
                )

        step = self._solve_size if self._has_additive_moments else count
        for start in range(0, count, step):
            part = slice(start, min(start + step, count))
            sample = table.build_moments(train[part, ...])
            fit = self._preprocess_and_solve(
                sample, storages[0].layout, options, estimate, search, iterate_folds
            )
            test_sample = None if test is None else table.build_moments(test[part, ...])
            resamples = ResampleRange(draws, range(count)[part], lambda i: storages[i].layout)
            yield self._wrap_batch_fit(fit, test_sample, resamples, options)

    def _fit_flipped_halves(
        self, variants: FlippedVariants, draws: DrawBatch, options: FitOptions
    ) -> Iterator[Fits]:
        def build_layout(index: int) -> Layout:
            (variant,) = variants.iterate_data(variants.batch[index : index + 1])
            return self.layout.with_views(variant.arrays)

        def build_halves() -> FlippedHalves:
            fitted_layout = self.layout.with_views({variants.view: variants.fitted_values})
            return FlippedHalves(fitted_layout.blocks, self.device, variants, half_masks)

        half_masks = draws.counts[: len(draws) // 2]
        halves = get_or_compute(variants.cache, (self, half_masks.tobytes()), build_halves)
        step, count = max(1, self._solve_size // len(draws)), len(variants.batch)
        samples = halves.iterate_moments(variants.batch, step)
        for start, sample in zip(range(0, count, step), samples, strict=True):
            fit = self._preprocess_and_solve(sample, self.layout, options)
            indices = range(start * len(draws), min(start + step, count) * len(draws))
            resamples = ResampleRange(draws, indices, build_layout)
            yield self._wrap_batch_fit(fit, None, resamples, options)


def _whiten_ill_conditioned_views(fit: Fit) -> Layout:
    """Return the layout with ill-conditioned views whitened once, so that moments are accurate.

    This applies to unregularized views without ranks, row steps or PCA, whose variates do not
    depend on how their columns are mixed.
    """
    layout, prepared = fit.train.layout, fit.train.prepared
    whitened_blocks: dict[Block, Floats] = {}
    for name, view in prepared.views.items():
        variances = view.axes.variances
        is_invariant = fit.train.shrinkages[name] == 0 and layout.steps_by_view[name].pca is None
        is_invariant = (
            is_invariant and name not in layout.ranks and name not in layout.row_step_parameters
        )
        if is_invariant and variances[-1] < 10 * CONDITION_TOLERANCE * variances[0]:
            mixing = view.scale_factors[:, None] * view.axes.map_to_features(
                np.diag(variances**-0.5)
            )
            whitened_blocks[name] = (layout.blocks[name] - prepared.features.means[name]) @ mixing
    return (
        replace(layout, blocks={**layout.blocks, **whitened_blocks}) if whitened_blocks else layout
    )
