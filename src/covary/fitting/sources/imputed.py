"""Fit resamples of mean-imputed data as a batch of second moments."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from covary.backend.arrays import Floats, compute_inverse_sqrt
from covary.core.caching import locked_cached_property
from covary.data.views import Views
from covary.execution.settings import choose_batch_size
from covary.fitting.engine import FitOptions, Fits, Output
from covary.fitting.linear_outputs import (
    compute_fit_arrays,
    compute_residual_weights,
    project_test_sample,
)
from covary.fitting.loadings import add_variates, compute_loadings
from covary.fitting.mode_arrays import IS_DEGENERATE, VARIATES, ModeArrays
from covary.fitting.moments.imputed import ImputedBatch, ImputedMoments
from covary.fitting.moments.resamples import ResampleMoments
from covary.fitting.protocol import BatchModel, Fit
from covary.fitting.scoring import HeldOutVariates
from covary.fitting.sources.layout import LayoutSource
from covary.fitting.sources.layout_fits import find_ill_conditioned
from covary.samples.draws import DrawBatch

_MAX_BATCH_SIZE, _MAX_ITERATIVE_BATCH_SIZE = 64, 16
_MIN_VARIANT_DRAW_COUNT = 4
"""For fewer draws of a null variant, its table costs more than the rows of each draw."""
_MIN_OBSERVED_FRACTION = 1e-10
"""A variate with a smaller fraction of its variance in a feature's observed rows is constant."""
_LOADING_OUTPUTS = Output.LOADINGS | Output.CROSS_LOADINGS
_MOMENT_OUTPUTS = (
    Output.HELD_OUT
    | Output.MODES
    | Output.PREPROCESSED_WEIGHTS
    | Output.VARIATE_CORRELATIONS
    | Output.VARIATES
)
"""Any other output is computed from the rows of each resample."""


class ImputedSource(LayoutSource):
    """A layout that `has_sparse_imputation`."""

    def __init__(self, model: BatchModel, data: Views, fit: Fit) -> None:
        super().__init__(model, data, fit)
        if self.scores_on_moments:
            self.uses_rows, layout = False, self.layout
            missing_counts = [mask.sum(axis=0).max() for mask in layout.missing_masks.values()]
            predictor_count = 1 + sum(layout.blocks[block].shape[1] for block in layout.codings)
            self.batch_size = choose_batch_size(
                48 * layout.column_count**2
                + 16 * len(layout)
                + 8 * predictor_count * int(max(missing_counts, default=0)),
                _MAX_BATCH_SIZE if self.tags.is_spectral else _MAX_ITERATIVE_BATCH_SIZE,
            )

    @locked_cached_property
    def _imputed_moments(self) -> ImputedMoments:
        return ImputedMoments(self.layout)

    def _fit_moments(
        self, storages: Sequence[ResampleMoments], draws: DrawBatch, options: FitOptions
    ) -> Iterator[Fits]:
        has_test, is_variant = Output.HELD_OUT in options.outputs, draws.variants is not None
        if (
            options.outputs not in _MOMENT_OUTPUTS
            # The effect of drifting confounds must leave each test feature before it is imputed.
            or (has_test and self.data.has_drifting_confounds)
            or (is_variant and len(draws) < _MIN_VARIANT_DRAW_COUNT)
        ):
            if options.outputs == Output.HELD_OUT:
                yield from super()._fit_moments(storages, draws, options)
            else:
                for storage in storages:
                    for index in range(len(draws)):
                        yield self.fit_rows(storage.layout, draws, index, options)
            return
        for storage in storages:
            moments = ImputedMoments(storage.layout) if is_variant else self._imputed_moments
            batch = moments.fit_imputation(draws, has_test)
            sample = moments.table.build_moments(batch.train_products)
            fit = self._preprocess_and_solve(sample, batch.layout, options)
            yield _ImputedFits(self, fit, batch, draws, options)


@dataclass(frozen=True)
class _ImputedFits(Fits):
    """The fits to a batch of imputed moments."""

    source: ImputedSource
    fit: Fit
    batch: ImputedBatch
    draws: DrawBatch
    options: FitOptions

    def compute_mode_arrays(self, options: FitOptions) -> ModeArrays:
        source, fit, outputs = self.source, self.fit, options.outputs
        arrays = compute_fit_arrays(
            fit, source.connections, source.is_standardized, outputs & ~_LOADING_OUTPUTS
        )
        arrays[IS_DEGENERATE] = np.resize(arrays[IS_DEGENERATE], len(self.draws))
        if outputs & _LOADING_OUTPUTS:
            arrays |= compute_loadings(
                add_variates(fit.train.prepared.features, fit.compute_weights()),
                source.connections,
                {},
                Output.CROSS_LOADINGS in outputs,
                self._compute_observed_factors(),
            )
        if Output.VARIATES in outputs:
            variates = self._split_views(np.stack(list(self._iterate_variates())))
            arrays |= {(VARIATES, view): values for view, values in variates.items()}
        return arrays

    def _iterate_variates(self) -> Iterator[Floats]:
        """Yield for each resample (subjects, views x modes), without the effects of confounds."""
        table, parts = self.batch.storage.table, []
        for name, weights in compute_residual_weights(self.fit).items():
            part = np.zeros((len(weights), table.rows.shape[1], weights.shape[-1]))
            part[:, table.column_slices[name]] = weights
            if (view := self.fit.train.prepared.views[name]).regression is not None:
                confounds = table.column_slices[view.regression.predictors]
                part[:, confounds] = -(view.coefficients @ weights)
            parts.append(part)
        return self.batch.iterate_scores(np.concatenate(parts, axis=-1))

    def _split_views(self, values: Floats) -> dict[str, Floats]:
        views = self.fit.compute_weights()
        return dict(zip(views, np.split(values, len(views), axis=-1), strict=True))

    def _compute_observed_factors(self) -> dict[tuple[str, str], Floats]:
        """Return the SD of each variate in all rows, divided by that in a feature's observed rows.

        Both have the divisor of all rows. A feature is zero in the other rows, so its covariances
        need no correction.
        """
        batch, parts = self.batch, []
        cells_by_column = batch.storage.cells.T
        for variates, counts in zip(self._iterate_variates(), batch.counts, strict=True):
            weighted = variates * counts[:, None].astype(float)
            squares = np.multiply(weighted, variates, out=variates)
            totals = np.ones(len(squares)) @ squares
            parts.append((totals, cells_by_column @ weighted, cells_by_column @ squares))
        totals, missing_sums, missing_squares = map(np.stack, zip(*parts, strict=True))
        observed_counts = np.maximum(1, batch.observed_counts)[..., None]
        fractions = 1 - (missing_squares + missing_sums**2 / observed_counts) * (
            compute_inverse_sqrt(totals, totals > 0)[:, None] ** 2
        )
        factors = compute_inverse_sqrt(fractions, fractions > _MIN_OBSERVED_FRACTION)
        return {
            (view, other): values[:, batch.storage.table.column_slices[view]]
            for other, values in self._split_views(factors).items()
            for view in self.source.connections.views
        }

    def iterate_test_variates(self) -> Iterator[HeldOutVariates]:
        sample = self.batch.storage.table.build_moments(self.batch.test_products)
        yield project_test_sample(self.fit, sample)

    def iterate_refits(self) -> Iterator[tuple[int, Fits]]:
        mask, layout = find_ill_conditioned(self.fit.train), self.batch.storage.source_layout
        if self.options.outputs & (Output.HELD_OUT | Output.VARIATES):
            mask = mask | self.batch.lacks_confound  # see `ResampleRows.transform_rows`
        for index in np.flatnonzero(mask).tolist():
            yield index, self.source.fit_rows(layout, self.draws, index, self.options)
