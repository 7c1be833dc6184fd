"""Fit resamples of a model for groups and conditions in batches, from the rows of each cell."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from covary.backend.arrays import Floats, pad_modes
from covary.data.views import Views
from covary.execution.settings import choose_batch_size
from covary.fitting.cells.design import CellDesign
from covary.fitting.cells.moments import CellView
from covary.fitting.cells.solution import CellSolution
from covary.fitting.engine import FitOptions, Fits, Output
from covary.fitting.mode_arrays import IS_DEGENERATE, VARIATES, ModeArrays, select_matching_targets
from covary.fitting.scoring import HeldOutVariates
from covary.fitting.sources.clone_adapter import CloneAdapter
from covary.fitting.sources.wide import MIN_STREAMED_CELL_COUNT
from covary.fitting.wrappers import is_built_in
from covary.preprocessing.confounds.absorption import drop_absorption
from covary.preprocessing.layout import code_confounds
from covary.samples.draws import DrawBatch, Masks
from covary.samples.protocol import Block
from covary.samples.weighted_rows import WeightedRows

_MAX_BATCH_SIZE, _MAX_WIDE_BATCH_SIZE = 128, 8
_MATCHING_VARIATES = "matching_variates"
"""The quantity by which a streamed view is matched, since its weights are never complete."""


class CellSource(CloneAdapter):
    """The storage of a model with the tag `has_cells`.

    It uses clones if the preprocessing requires more than the moments of the cells.
    """

    def __init__(self, model: Any, data: Views) -> None:
        super().__init__(model, data)
        self.design: CellDesign = self.model.build_design(data)
        prepare, (first, _) = self.model.get_preprocessing(), data.names
        parameters = prepare.resolve_view_parameters(data.names)
        self._rescales = self.design.has_means and bool(parameters[first].scale)
        self._is_batched = (
            prepare.can_use_moments(data)
            and not any(steps.distribution for steps in parameters.values())
            and not (self._rescales and first in data.confounds)
            and is_built_in(type(model).fit)
        )
        if not self._is_batched:
            return
        blocks, _, coded = code_confounds(drop_absorption(prepare.select_confounds(data)))
        self._confounds = {view: coded[block] for view, block in blocks.items()}
        values, row_count = data.arrays[first], len(self.model.weights_[data.names[1]])
        is_wide = values.shape[1] > len(data) and values.size >= MIN_STREAMED_CELL_COUNT
        self._dtype = np.float32 if is_wide and not self.design.has_means else np.float64
        self._max_mode_count = max(row_count, self.mode_count)
        self._views = self._store_views(data)
        stored_count = row_count + 3 * len(self.design.names) + 2 * len(data) * (first in blocks)
        byte_count = self._dtype().itemsize * stored_count * values.shape[1]
        byte_count += (
            8 * len(data) * (6 * self.mode_count + 2 * data.arrays[data.names[1]].shape[1])
        )
        complete_bytes = byte_count + 24 * self.mode_count * values.shape[1]
        max_size = _MAX_WIDE_BATCH_SIZE if is_wide else _MAX_BATCH_SIZE
        self.batch_size, self.is_costly = choose_batch_size(complete_bytes, max_size), False
        # A wide view may exceed the usual memory of a batch, which shares each pass through it.
        self._streamed_size = choose_batch_size(byte_count // (4 if is_wide else 1), max_size)
        self.is_streamed, self.batches_per_task = True, 8

    @property
    def streaming_batch_size(self) -> int:
        return self._streamed_size if self.is_streamed else self.batch_size

    @cached_property
    def singular_values(self) -> Floats:
        if not self._is_batched:
            return super().singular_values
        counts = np.ones((1, len(self.data)))
        solution = CellSolution(
            self.data.names, self._views, self.design, counts, 1, self._rescales
        )
        values = solution.all_singular_values[0]
        return pad_modes(values, max(self.mode_count, int(np.count_nonzero(values))))

    @cached_property
    def _brain_scores(self) -> Floats:
        scores = self.model.variates(self.data.without(self.data.names[1]))[self.data.names[0]]
        return np.asarray(scores.to_numpy()[self.design.row_order])

    def get_feature_names(self) -> dict[str, Any]:
        return {view: table.index for view, table in self.model.weights_.items()}

    def _store_views(self, data: Views) -> dict[str, CellView]:
        """Return the views of `data`, which are those of `self.data` or a null variant of them."""
        first = data.names[0]
        return {
            view: self._views[view]
            if data is not self.data and data.arrays[view] is self.data.arrays[view]
            else CellView(
                data.arrays[view],
                self.design,
                self._confounds.get(view),
                self._dtype if view == first else np.float64,
            )
            for view in data.names[: 1 + self.design.has_correlations]
        }

    def build_matching_targets(self, reference: ModeArrays) -> ModeArrays:
        targets, (first, second) = select_matching_targets(reference), self.data.names
        if self.design.contrasts is not None:  # they are the same in every resample
            return {("weight", second): targets["weight", second]}
        if not self.is_streamed:
            return targets
        return {
            ("weight", second): targets["weight", second],
            (_MATCHING_VARIATES, first): self._brain_scores,
        }

    def iterate_fits(self, draws: DrawBatch, options: FitOptions) -> Iterator[Fits]:
        if not self._is_batched or Output.SPLIT_VARIATES in options.outputs:
            yield from super().iterate_fits(draws, options)
            return
        scored_masks: Any = Output.VARIATES in options.outputs
        if Output.HELD_OUT in options.outputs:
            scored_masks = draws.test_masks | scored_masks
        for data in [self.data] if draws.variants is None else draws.variants:
            solution = CellSolution(
                self.data.names,
                self._views if data is self.data else self._store_views(data),
                self.design,
                draws.counts,
                min(options.mode_count or self.mode_count, self._max_mode_count),
                self._rescales,
                scored_masks,
            )
            yield _CellFits(self, solution, replace(draws, variants=[data]), options)

    def iterate_clone_fits(self, draws: DrawBatch, options: FitOptions) -> Iterator[Fits]:
        """Fit the resamples of `draws` by clones."""
        return super().iterate_fits(draws, options)

    def get_test_confounds(self) -> dict[str, Floats]:
        """Return by view the confounds to regress out of test variates, sorted by cell."""
        if not self.design.has_means or (first := self.data.names[0]) not in self._confounds:
            return {}
        return dict.fromkeys(self.data.names, self._confounds[first][self.design.row_order])

    def has_unseen_confounds(self, train_mask: Masks) -> bool:
        """Return whether a confound column is constant in `train_mask`, but not in all rows."""
        return any(
            np.any((np.ptp(coded[train_mask], axis=0) == 0) & (np.ptp(coded, axis=0) > 0))
            for coded in self._confounds.values()
        )


@dataclass(frozen=True)
class _CellFits(Fits):
    """The fits to a batch of resamples of one variant of the data."""

    source: CellSource
    solution: CellSolution
    draws: DrawBatch
    options: FitOptions

    def compute_mode_arrays(self, options: FitOptions) -> ModeArrays:
        solution, streams = self.solution, options.allows_streaming
        arrays = solution.compute_mode_arrays(options.outputs, streams)
        if streams and Output.CORRELATIONS in options.outputs:
            first, is_drawn = self.source.data.names[0], solution.weights.counts > 0
            arrays[_MATCHING_VARIATES, first] = solution.variates[first] * is_drawn[..., None]
        if Output.VARIATES in options.outputs:
            order = np.argsort(solution.design.row_order)
            arrays |= {(VARIATES, view): x[:, order] for view, x in solution.variates.items()}
        return arrays | {IS_DEGENERATE: np.zeros(len(self.draws), bool)}

    def iterate_test_variates(self) -> Iterator[HeldOutVariates]:
        assert self.draws.test_masks is not None
        solution, confounds = self.solution, self.source.get_test_confounds()
        names: dict[str, Block] = {view: ("unseen", view) for view in confounds}
        blocks: dict[Block, Floats] = {names[view]: table for view, table in confounds.items()}
        blocks.update(solution.variates.items())
        test_masks = self.draws.test_masks[:, solution.design.row_order]
        row_counts = solution.weights.sizes.sum(axis=1, keepdims=True)
        variances = {view: sums / row_counts for view, sums in solution.sums_of_squares.items()}
        yield HeldOutVariates(WeightedRows.from_counts(blocks, test_masks), variances, names)

    def iterate_refits(self) -> Iterator[tuple[int, Fits]]:
        """Yield clones for the splits whose test rows have a confound level that training lacks."""
        draws = self.draws
        if Output.HELD_OUT not in self.options.outputs or draws.test_masks is None:
            return
        for index, counts in enumerate(draws.counts):
            if self.source.has_unseen_confounds(counts > 0):
                draw = DrawBatch(counts[None], draws.test_masks[index][None], draws.variants)
                yield index, next(self.source.iterate_clone_fits(draw, self.options))
