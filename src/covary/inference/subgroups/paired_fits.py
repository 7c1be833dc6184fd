"""Fit each resample three times: to each group, and to the mean of their correlation matrices."""

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass, replace
from itertools import product
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from covary.backend.arrays import Floats
from covary.execution.settings import choose_batch_size
from covary.fitting.engine import FitOptions, Fits, Output, fit_batch
from covary.fitting.linear_outputs import compute_fit_arrays, compute_sample_arrays
from covary.fitting.loadings import add_variates
from covary.fitting.mode_arrays import (
    CORRELATION,
    IS_DEGENERATE,
    PREPROCESSED_WEIGHT,
    ModeArrays,
)
from covary.fitting.protocol import Fit, TrainingBatch
from covary.fitting.sources.layout import LayoutSource
from covary.fitting.sources.layout_fits import BatchFits, RowFit
from covary.inference.subgroups.samples import GroupSample
from covary.samples.draws import DrawBatch, Masks
from covary.samples.moments import MomentSample
from covary.samples.protocol import Block, SampleBatch
from covary.samples.rows import RowSample
from covary.solvers.mode_matching import match_modes, normalize_columns

_MAX_BATCH_SIZE = 200
FEATURE_COVARIANCE, FEATURE_ROWS = ("feature_covariance", ""), "feature_rows"


def _add_batch_axis(matrices: Floats) -> Floats:
    """Return (batch, rows, columns), also for the single matrix of a fit to rows."""
    return matrices.reshape(-1, *matrices.shape[-2:])


class Modes(NamedTuple):
    """The modes of a batch of fits."""

    weights: list[Floats]
    """For each view, (batch, features, modes), with unit norm."""
    correlations: Floats
    """(batch, groups, modes): the variates' correlation in each group that was fitted."""
    cross_loadings: Sequence[Floats] = ()
    """Of the common fit: for each view, (batch, groups, features, modes)."""

    def match_reference(self, reference: Sequence[Floats]) -> tuple[Self, NDArray[np.intp]]:
        """Return the modes in the order and signs of the weights `reference`, and that order."""
        order, signs = match_modes(self.weights, reference)
        selection = signs[:, None] * (order[:, None] == np.arange(order.shape[1])[:, None])
        weights = [values @ selection for values in self.weights]
        cross_loadings = [values @ selection[:, None] for values in self.cross_loadings]
        return type(self)(weights, self.correlations @ np.abs(selection), cross_loadings), order

    def get_reference(self) -> list[Floats]:
        """Return the weights of the first fit, to which other fits can be matched."""
        return [weights[0] for weights in self.weights]


@dataclass(frozen=True)
class _FitsWithFeatures(Fits):
    """Fits that also return their preprocessed features, as rows or as one covariance matrix."""

    fits: Fits
    as_rows: bool

    def compute_mode_arrays(self, options: FitOptions) -> ModeArrays:
        assert isinstance(self.fits, BatchFits | RowFit)
        arrays, train = self.fits.compute_mode_arrays(options), self.fits.fit.train
        features, views = train.prepared.features, train.view_names
        if self.as_rows:
            assert isinstance(features, RowSample)
            return arrays | {(FEATURE_ROWS, view): features.blocks[view][None] for view in views}
        matrix = np.block([[features.compute_covariance(a, b) for b in views] for a in views])
        return arrays | {FEATURE_COVARIANCE: _add_batch_axis(matrix)}

    def iterate_refits(self) -> Iterator[tuple[int, Fits]]:
        return ((index, replace(self, fits=fits)) for index, fits in self.fits.iterate_refits())


class _GroupSource:
    """A `FitSource` of one group, whose draws cover the rows of both groups."""

    def __init__(self, sample: GroupSample, as_rows: bool) -> None:
        self._sample, self._as_rows, self.connections = sample, as_rows, sample.source.connections

    def iterate_fits(self, draws: DrawBatch, options: FitOptions) -> Iterator[Fits]:
        group_draws = draws.select_subjects(self._sample.row_mask)
        for fits in self._sample.source.iterate_fits(group_draws, options):
            yield _FitsWithFeatures(fits, self._as_rows)


@dataclass(frozen=True)
class _CommonFit(Fits):
    source: LayoutSource
    fit: Fit

    def compute_mode_arrays(self, options: FitOptions) -> ModeArrays:
        source = self.source
        return compute_fit_arrays(
            self.fit, source.connections, source.is_standardized, options.outputs
        )


class _CommonSource:
    """A `FitSource` whose draws are preprocessed features. Only PCA and the solver remain."""

    def __init__(self, source: LayoutSource) -> None:
        self._source, self.connections = source, source.connections
        steps_by_view = {
            view: replace(steps, confounds=None, scale=False, axes=None, scale_multipliers=None)
            for view, steps in source.layout.steps_by_view.items()
        }
        self._layout = replace(source.layout, steps_by_view=steps_by_view)

    def iterate_fits(self, draws: SampleBatch, options: FitOptions) -> Iterator[Fits]:
        source = self._source
        prepared = source.model.preprocess_batch(draws, self._layout, source.shrinkages)
        train = TrainingBatch(self._layout, prepared, source.mode_count, source.shrinkages)
        yield _CommonFit(source, Fit(train, copy(source.model).solve_batch(train)))


class PairedFitter:
    """Fits the resamples of two groups: on moments, or on rows if both groups are wide."""

    def __init__(self, samples: Sequence[GroupSample]) -> None:
        self._samples, source = samples, samples[0].source
        self._common_source, self._views = _CommonSource(source), source.data.names
        sizes = np.array([len(sample.source.data) for sample in samples])
        self._fractions = sizes / sizes.sum()
        self._is_wide = all(sample.source.layout.is_wide for sample in samples)
        self.batch_size = choose_batch_size(
            100 * source.layout.column_count**2 + 16 * int(sizes.sum()), _MAX_BATCH_SIZE
        )
        if self._is_wide:
            self.batch_size = 1
        elif any(sample.source.uses_rows for sample in samples):
            self.batch_size = min(self.batch_size, *(s.source.batch_size for s in samples))

    def fit_draws(self, draws: DrawBatch) -> tuple[list[Modes], Masks]:
        """Return the modes of both groups and of the common fit, and the degenerate resamples."""
        options = FitOptions(Output.PREPROCESSED_WEIGHTS | Output.CORRELATIONS)
        fits = [fit_batch(_GroupSource(s, self._is_wide), draws, options) for s in self._samples]
        pool_features = self._pool_rows if self._is_wide else self._pool_covariances
        pooled, *features = pool_features(fits)
        common = fit_batch(self._common_source, pooled, FitOptions(Output.PREPROCESSED_WEIGHTS))
        weights = {view: common[PREPROCESSED_WEIGHT, view] for view in self._views}
        links, outputs = (
            self._common_source.connections,
            Output.CORRELATIONS | Output.CROSS_LOADINGS,
        )
        scored = [
            compute_sample_arrays(add_variates(x, weights), links, outputs, {}) for x in features
        ]
        cross_loadings = [
            np.stack([_add_batch_axis(arrays["cross_loading", view]) for arrays in scored], axis=1)
            for view in self._views
        ]
        modes = [self._build_modes(fit, [fit]) for fit in fits]
        modes.append(self._build_modes(common, scored)._replace(cross_loadings=cross_loadings))
        return modes, fits[0][IS_DEGENERATE] | fits[1][IS_DEGENERATE]

    def _build_modes(self, fit: ModeArrays, correlations: list[ModeArrays]) -> Modes:
        weights = (fit[PREPROCESSED_WEIGHT, view] for view in self._views)
        return Modes(
            [normalize_columns(_add_batch_axis(w)) for w in weights],
            np.stack([np.atleast_2d(arrays[CORRELATION]) for arrays in correlations], axis=1),
        )

    def _pool_covariances(self, fits: list[ModeArrays]) -> list[SampleBatch]:
        """Return the size-weighted mean of the groups' features, then those of each group."""
        matrices = [fit[FEATURE_COVARIANCE] for fit in fits]
        pooled = self._fractions[0] * matrices[0] + self._fractions[1] * matrices[1]
        data = self._samples[0].source.data
        width = len(data.columns[self._views[0]])
        slices = dict(zip(self._views, (slice(width), slice(width, None)), strict=True))
        counts = np.full(len(pooled), float(sum(len(s.source.data) for s in self._samples)))

        def build_sample(matrix: Floats) -> SampleBatch:
            blocks: dict[tuple[Block, Block], Floats] = {
                (a, b): matrix[:, slices[a], slices[b]] for a, b in product(slices, repeat=2)
            }
            variances: dict[Block, Floats] = {v: np.linalg.diagonal(blocks[v, v]) for v in slices}
            return MomentSample(counts, {}, variances, blocks)

        return [build_sample(matrix) for matrix in (pooled, *matrices)]

    def _pool_rows(self, fits: list[ModeArrays]) -> list[SampleBatch]:
        """Like `_pool_covariances`, for one resample: scaled rows have the mean covariance."""
        groups: list[dict[Block, Floats]] = [
            {view: fit[FEATURE_ROWS, view][0] for view in self._views} for fit in fits
        ]
        sizes = np.array([len(group[self._views[0]]) for group in groups])
        factors = np.sqrt(self._fractions * (sizes.sum() - 1) / (sizes - 1))
        pooled: dict[Block, Floats] = {
            view: np.vstack([factors[0] * groups[0][view], factors[1] * groups[1][view]])
            for view in self._views
        }
        return [RowSample.from_blocks(blocks) for blocks in (pooled, *groups)]
