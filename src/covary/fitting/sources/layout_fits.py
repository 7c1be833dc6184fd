"""The outputs of the fits to resamples of a layout."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from covary.backend.arrays import Array, Floats
from covary.backend.devices import copy_to_host
from covary.fitting.engine import FitOptions, Fits, Output
from covary.fitting.linear_outputs import (
    compute_fit_arrays,
    compute_residual_weights,
    project_split,
    project_test_sample,
)
from covary.fitting.mode_arrays import (
    IS_DEGENERATE,
    QUANTITIES,
    VARIATES,
    ModeArrays,
    stack_arrays,
)
from covary.fitting.protocol import Fit, TrainingBatch
from covary.fitting.regression.errors import score_empty_test_set
from covary.fitting.resample_rows import ResampleRows
from covary.fitting.scoring import HeldOutVariates, SplitVariates
from covary.fitting.sources.solved import SolvedSource
from covary.preprocessing.layout import Layout
from covary.samples.draws import DrawBatch, Masks
from covary.samples.protocol import Block, SampleBatch
from covary.samples.rows import RowSample

_STABILIZING_SHRINKAGE = 1e-4
"""From this shrinkage on, rounding in a view's smallest variances does not affect the fit."""


def find_ill_conditioned(train: TrainingBatch) -> Array:
    """Return a mask of the resamples whose moments have lost too many digits."""
    mask = train.prepared.is_ill_conditioned
    for name, view in train.prepared.views.items():
        if np.min(train.shrinkages[name]) < _STABILIZING_SHRINKAGE:
            mask = mask | view.axes.is_ill_conditioned
    return mask


class ResampleRange(NamedTuple):
    """Some consecutive pairs of a variant and a draw."""

    draws: DrawBatch
    indices: range
    get_layout: Callable[[int], Layout]
    """It returns the layout of a variant."""

    def locate_resample(self, position: int) -> tuple[Layout, int]:
        """Return the layout of one of them, and its index in `draws`."""
        variant_index, draw_index = divmod(self.indices[position], len(self.draws))
        return self.get_layout(variant_index), draw_index


class BatchFits(Fits):
    """The fits to a batch of resamples that were solved together."""

    def __init__(
        self,
        source: SolvedSource,
        fit: Fit,
        test_sample: SampleBatch | None,
        resamples: ResampleRange,
        refit_rows: Callable[[Layout, DrawBatch, int], Fits],
    ) -> None:
        self._source, self.fit, self._test_sample = source, fit, test_sample
        self._resamples, self._refit_rows = resamples, refit_rows

    def compute_mode_arrays(self, options: FitOptions) -> ModeArrays:
        source, fit, resamples = self._source, self.fit, self._resamples
        arrays = compute_fit_arrays(
            fit, source.connections, source.is_standardized, options.outputs
        )
        resident = QUANTITIES if options.allows_streaming else ()
        arrays |= copy_to_host({key: v for key, v in arrays.items() if key[0] not in resident})
        arrays[IS_DEGENERATE] = np.resize(arrays[IS_DEGENERATE], len(resamples.indices))
        if Output.VARIATES in options.outputs:
            located = map(resamples.locate_resample, range(len(resamples.indices)))
            counts = resamples.draws.counts
            blocks = (layout.compute_ranked_blocks(counts[index]) for layout, index in located)
            weights = copy_to_host(compute_residual_weights(fit))
            arrays |= stack_arrays(
                {(VARIATES, view): tables[view] @ weights[view][index] for view in weights}
                for index, tables in enumerate(blocks)
            )
        return arrays

    def iterate_test_variates(self) -> Iterator[HeldOutVariates]:
        assert self._test_sample is not None
        yield project_test_sample(
            self.fit, self._test_sample, self._source.data.has_drifting_confounds
        )

    def iterate_split_variates(self) -> Iterator[SplitVariates]:
        draws, has_drift = self._resamples.draws, self._source.data.has_drifting_confounds
        for position in range(len(self._resamples.indices)):
            layout, index = self._resamples.locate_resample(position)
            blocks = layout.compute_ranked_blocks(counts := draws.counts[index])
            yield project_split(self.fit, position, blocks, ~counts, has_drift)

    def iterate_refits(self) -> Iterator[tuple[int, Fits]]:
        for index in np.flatnonzero(copy_to_host(find_ill_conditioned(self.fit.train))).tolist():
            layout, draw_index = self._resamples.locate_resample(index)
            yield index, self._refit_rows(layout, self._resamples.draws, draw_index)


class RowFit(Fits):
    """The fit to the rows of one resample."""

    def __init__(
        self, source: SolvedSource, fit: Fit, resample: ResampleRows, test_mask: Masks | None
    ) -> None:
        self._source, self.fit, self._resample, self._test_mask = source, fit, resample, test_mask

    def compute_mode_arrays(self, options: FitOptions) -> ModeArrays:
        source, fit = self._source, self.fit
        arrays = compute_fit_arrays(
            fit, source.connections, source.is_standardized, options.outputs
        )
        if Output.VARIATES in options.outputs:
            blocks = self._resample.transform_rows(None, is_test=False)
            weights = compute_residual_weights(fit)
            arrays |= {(VARIATES, view): blocks[view] @ weights[view] for view in weights}
        return {key: np.asarray(values)[None] for key, values in arrays.items()}

    def iterate_test_variates(self) -> Iterator[HeldOutVariates]:
        assert self._test_mask is not None
        if not self._test_mask.any():
            train = self.fit.train
            held_out = HeldOutVariates.from_empty_test_set(
                train.view_names, train.mode_count, bool(train.layout.guide_blocks)
            )
            if self._source.tags.predicts_targets:
                held_out.prediction_scores.update(score_empty_test_set(train.mode_count))
            yield held_out
            return
        sample = RowSample.from_blocks(self._resample.transform_rows(self._test_mask, is_test=True))
        yield project_test_sample(self.fit, sample, self._source.data.has_drifting_confounds)

    def iterate_split_variates(self) -> Iterator[SplitVariates]:
        is_test = self._test_mask
        blocks: dict[Block, Floats] = {}
        assert is_test is not None
        for name, test_rows in self._resample.transform_rows(is_test, is_test=True).items():
            table = blocks[name] = np.empty((len(is_test), test_rows.shape[1]))
            table[~is_test], table[is_test] = self._resample.layout.blocks[name], test_rows
        yield project_split(
            self.fit, ..., blocks, is_test, self._source.data.has_drifting_confounds
        )
