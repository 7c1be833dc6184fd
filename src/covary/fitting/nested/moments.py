"""Nested samples as cumulative sums of second moments."""

from collections.abc import Callable, Iterable, Iterator
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, batched, chain, pairwise
from typing import Any

import numpy as np

from covary.backend.arrays import Array, Floats, get_namespace
from covary.backend.devices import copy_to_host
from covary.data.connections import ConnectionGraph
from covary.fitting.engine import FitOptions, Fits, SampleSource
from covary.fitting.linear_outputs import compute_sample_arrays
from covary.fitting.loadings import add_variates
from covary.fitting.members import MemberAverager, round_to_repeats
from covary.fitting.mode_arrays import IS_DEGENERATE, ModeArrays, stack_arrays
from covary.fitting.moments.resamples import ResampleMoments
from covary.fitting.nested.source import NestedDraws, NestedSource
from covary.fitting.protocol import Fit, TrainingBatch
from covary.fitting.scoring import HeldOutVariates
from covary.fitting.sources.layout import get_moment_batch_size
from covary.fitting.sources.layout_fits import find_ill_conditioned
from covary.preprocessing.layout import Layout
from covary.preprocessing.pipeline import PreprocessedSample
from covary.resampling.buckets import count_buckets
from covary.resampling.halves import RowIndices
from covary.samples.draws import DrawBatch, Masks
from covary.samples.levels import center_within, equalize_levels
from covary.samples.moment_table import MomentTable
from covary.samples.protocol import SampleBatch
from covary.samples.regression import Regression

_SLICE_ROW_COUNT, _MAX_BUCKET_SAMPLE_COUNT = 2_000, 32
_MAX_BUCKET_MEMORY_FACTOR = 2
"""The moments of all buckets may take this many times the memory of the rows."""

type _Weights = dict[str, Array]
type _Solved = tuple[list[Fit], list[_Weights], Masks]
"""For the data and the null data, the fits and weights. The mask marks ill-conditioned samples."""


class NestedMoments(NestedSource):
    """For complete data. Each size adds the products of its new rows to those of the previous one.

    Each permuted view of the null data is an additional block, so that the fixed views are
    preprocessed once for the data and the null data.
    """

    def __init__(
        self, source: SampleSource, model: Any, layout: Layout, permuted_views: list[str]
    ) -> None:
        super().__init__(source)
        self._model, self._layout, views = model, layout, source.data.names
        self._null_blocks = {view: f"{view}\0null" for view in permuted_views}
        self._shrinkages = model.get_shrinkages(views)
        self._joint_layout = replace(
            layout,
            blocks=self._add_null_entries(layout.blocks),
            steps_by_view=self._add_null_entries(layout.steps_by_view),
        )
        self._group_codes, self._level_codes = source.data.group_codes(), layout.level_codes
        for view in layout.absorbed.keys() & self._null_blocks:
            self._level_codes[self._null_blocks[view]] = self._level_codes[view]
        self._batch_size = get_moment_batch_size(self._joint_layout, source.device)
        self._table = MomentTable(self._joint_layout.blocks, source.device)
        row_count, width = self._table.rows.shape
        fits_in_memory = (
            0 < count_buckets(source.data) * width <= _MAX_BUCKET_MEMORY_FACTOR * row_count
        )
        self.uses_bucket_moments = (
            fits_in_memory and source.tags.supports_batch_fit and not layout.absorbed
        )

    def _add_null_entries(self, entries: Any) -> dict[Any, Any]:
        return {**entries, **{block: entries[view] for view, block in self._null_blocks.items()}}

    def _select_variant(self, sample: SampleBatch, is_null: bool) -> SampleBatch:
        """Return the views of the data or of the null data, under the names of the views."""
        for view, block in self._null_blocks.items() if is_null else ():
            sample = sample.map_block(view, partial(_get_block, block))
        return sample.select_blocks(*self._layout.steps_by_view)

    def _name_null_blocks(self, values: dict[str, Floats]) -> dict[Any, Floats]:
        return {block: values[view] for view, block in self._null_blocks.items()}

    def _gather_rows(self, rows: RowIndices, null_values: dict[str, Floats]) -> Array:
        return self._table.gather_rows(rows, self._name_null_blocks(null_values))

    def iterate_fits(self, draws: NestedDraws, options: FitOptions) -> Iterator[Fits]:
        if absorbed := self._layout.absorbed:
            arrays, views = draws.null_data.arrays, absorbed.keys() & self._null_blocks
            equalized = {v: equalize_levels(arrays[v], absorbed[v].codes) for v in views}
            draws = replace(draws, data=draws.null_data.with_values(equalized), buckets=None)
        products, samples = self._iterate_products(draws), draws.list_samples()
        test_product = next(products)
        products = chain(products, [test_product])
        test_sample = self._remove_confounds(self._table.build_moments(test_product))
        test_variants = [self._select_variant(test_sample, is_null) for is_null in (False, True)]
        start = 0
        for fits, weights, is_ill_conditioned in self._solve_products(draws, products):
            batch = samples[start : start + len(is_ill_conditioned)]
            start += len(batch)
            for index, is_null in enumerate((False, True)):
                refits = {
                    int(i): self.fit_samples(draws, [batch[i]], is_null, options)
                    for i in np.flatnonzero(is_ill_conditioned)
                }
                yield _MomentFits(
                    fits[index],
                    weights[index],
                    test_variants[index],
                    self.connections,
                    refits,
                    index,
                )

    def _iterate_products(self, draws: NestedDraws) -> Iterator[Array]:
        """Yield the product of the test half, and then that of each size."""
        multiply_rows = partial(self._multiply_rows, draws)
        if draws.buckets is None or not self.uses_bucket_moments:
            yield multiply_rows(draws.test_rows)
            new_rows = (draws.train_rows[start:stop] for start, stop in pairwise([0, *draws.sizes]))
            sums = accumulate(map(multiply_rows, new_rows))
            recenter = partial(self._recenter_last_group, draws)
            yield from map(recenter, draws.sizes, sums) if self._layout.absorbed else sums
            return
        *train_samples, test_rows = draws.list_samples()
        for samples in batched([test_rows, *train_samples], _MAX_BUCKET_SAMPLE_COUNT):
            masks, remainders = zip(*map(draws.buckets.split_sample, samples), strict=True)
            products = draws.buckets.compute_products(
                np.array(masks), draws.bucket_signs, self._gather_rows
            )
            for index, rows in enumerate(remainders):
                yield products[index, ...] + multiply_rows(rows)

    def _recenter_last_group(self, draws: NestedDraws, size: int, product: Array) -> Array:
        """Return `product` with the last group's absorbed levels centered on their sampled rows.

        The first `size` training rows contain every other group whole.
        """
        groups = self._group_codes[draws.train_rows[:size]]
        rows = draws.train_rows[:size][groups == groups[-1]]
        blocks = self._select_blocks(draws, rows)
        whole_group = self._select_blocks(draws, np.flatnonzero(self._group_codes == groups[-1]))
        for block, codes in self._level_codes.items():
            overall_mean = whole_group[block].mean(axis=0)  # all whole levels have the same mean
            blocks[block] = center_within(blocks[block], codes[rows]) + overall_mean
        centered = self._table.gather_rows(rows, blocks)
        return product - self._multiply_rows(draws, rows) + centered.mT @ centered

    def _select_blocks(self, draws: NestedDraws, rows: RowIndices) -> dict[Any, Floats]:
        """Return `rows` of all blocks of the data and the null data."""
        blocks = {block: values[rows] for block, values in self._layout.blocks.items()}
        null_values = draws.compute_null_values(list(self._null_blocks), rows)
        return blocks | self._name_null_blocks(null_values)

    def _multiply_rows(self, draws: NestedDraws, indices: RowIndices) -> Array:
        total = self._table.total_product * 0
        for start in range(0, len(indices), _SLICE_ROW_COUNT):
            part = indices[start : start + _SLICE_ROW_COUNT]
            rows = self._gather_rows(part, draws.compute_null_values(list(self._null_blocks), part))
            total += rows.mT @ rows
        return total

    def _remove_confounds(self, sample: SampleBatch) -> SampleBatch:
        """Return the residuals of the test half, which serve all sizes."""
        steps_by_view = self._joint_layout.steps_by_view
        for block in dict.fromkeys(steps.confounds for steps in steps_by_view.values()):
            if block is not None:
                regression = Regression.from_sample(sample, block)
                for view in (v for v, steps in steps_by_view.items() if steps.confounds == block):
                    sample = regression.residualize_block(sample, view)[0]
        return sample

    def _solve_products(self, draws: NestedDraws, products: Iterable[Array]) -> Iterator[_Solved]:
        for batch in batched(products, 2 * self._batch_size):
            sample = self._table.build_moments(get_namespace(batch[0]).stack(batch))
            fits, is_ill_conditioned = self._solve_variants(sample, self.source.mode_count)
            yield fits, [fit.compute_weights() for fit in fits], is_ill_conditioned

    def _solve_variants(self, sample: SampleBatch, mode_count: int) -> tuple[list[Fit], Masks]:
        """Return the fits to the data and the null data, and which samples are ill-conditioned."""
        shrinkages = self._add_null_entries(self._shrinkages)
        joint, fits = self._model.preprocess_batch(sample, self._joint_layout, shrinkages), []
        for blocks in ({}, self._null_blocks):
            prepared = PreprocessedSample(
                {view: joint.views[blocks.get(view, view)] for view in self._layout.steps_by_view},
                self._select_variant(joint.features, bool(blocks)),
                self._select_variant(joint.components, bool(blocks)),
                joint.is_ill_conditioned,
            )
            train = TrainingBatch(self._layout, prepared, mode_count, self._shrinkages)
            fits.append(Fit(train, copy(self._model).solve_batch(train)))
        observed_mask, null_mask = (find_ill_conditioned(fit.train) for fit in fits)
        return fits, np.atleast_1d(copy_to_host(observed_mask | null_mask))


class NestedEnsembles(NestedMoments):
    """For a model with `build_folds`. Each member, too, shares its fixed view with the null."""

    def _solve_products(self, draws: NestedDraws, products: Iterable[Array]) -> Iterator[_Solved]:
        mode_count = self.source.mode_count
        for rows, product in zip(draws.list_samples(), products, strict=True):
            sample = self._table.build_moments(product)
            fits, is_ill_conditioned = self._solve_variants(sample, mode_count)
            averagers = [MemberAverager(fit.decomposition) for fit in fits]
            sums: tuple[list[_Weights], list[_Weights]] = [], []
            for members in self._iterate_members(draws, rows):
                member_fits, member_mask = self._solve_variants(
                    members, max(averager.mode_count for averager in averagers)
                )
                for parts, averager, fit in zip(sums, averagers, member_fits, strict=True):
                    modes, weights = slice(averager.mode_count), fit.compute_weights()
                    parts.append(
                        averager.sum_aligned({v: w[..., modes] for v, w in weights.items()})
                    )
                if is_ill_conditioned := is_ill_conditioned | member_mask.any():
                    break
            means = [
                a.compute_mean_weights(s, mode_count) for a, s in zip(averagers, sums, strict=True)
            ]
            yield fits, means, is_ill_conditioned

    def _iterate_members(self, draws: NestedDraws, rows: RowIndices) -> Iterator[SampleBatch]:
        """Yield batches of the moments of the members in the training sample `rows`."""
        blocks = self._select_blocks(draws, rows)
        for block, codes in self._level_codes.items():
            blocks[block] = equalize_levels(blocks[block], codes[rows])
        moments = ResampleMoments(replace(self._joint_layout, blocks=blocks))
        folds, member_count = self._model.build_folds(self.source.data[rows])
        batch_size = round_to_repeats(self._batch_size, folds)
        for start in range(0, member_count, batch_size):
            masks = folds.draw_batch(range(start, min(start + batch_size, member_count)))
            members = DrawBatch.from_folds(masks, folds.fold_count)
            yield moments.table.build_moments(moments.compute_products(members, False)[0])


def _get_block(block: str, get: Callable[[str], Array]) -> Array:
    return get(block)


@dataclass(frozen=True)
class _MomentFits(Fits):
    fit: Fit
    weights: _Weights
    test_sample: SampleBatch
    connections: ConnectionGraph
    refits: dict[int, Iterator[Fits]]
    variant_index: int = 0

    def compute_mode_arrays(self, options: FitOptions) -> ModeArrays:
        sample = add_variates(self.fit.train.prepared.features, self.weights)
        arrays = copy_to_host(compute_sample_arrays(sample, self.connections, options.outputs, {}))
        is_degenerate = copy_to_host(self.fit.solution.is_degenerate)
        arrays[IS_DEGENERATE] = np.full(tuple(sample.subject_count.shape), is_degenerate)
        return arrays if sample.subject_count.ndim else stack_arrays([arrays])

    def iterate_test_variates(self) -> Iterator[HeldOutVariates]:
        sample, views, reference_variances = self.test_sample, self.fit.train.prepared.views, {}
        for view, weights in self.weights.items():
            residual_weights = weights * views[view].scale_factors[..., None]
            reference_variances[view] = sample.compute_variances(view) @ residual_weights**2
            sample = sample.project_block(view, residual_weights, output_block=view)
        yield HeldOutVariates(sample, reference_variances, {})

    def iterate_refits(self) -> Iterator[tuple[int, Fits]]:
        return ((index, next(refits)) for index, refits in self.refits.items())
