"""Solve a batch of resamples from two views that have been reduced to a few columns."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from covary.backend.arrays import Array, Floats
from covary.data.connections import ConnectionGraph
from covary.fitting.engine import Output
from covary.fitting.linear_outputs import compute_sample_arrays
from covary.fitting.mode_arrays import IS_DEGENERATE, VARIATES, ModeArrays, stack_metric_terms
from covary.fitting.moments.shrinkage_search import join_shrinkages, select_row_shrinkages
from covary.fitting.scoring import HeldOutVariates, SplitVariates
from covary.fitting.spectral import decompose_views
from covary.linalg.principal_axes import PrincipalAxes
from covary.preprocessing.layout import Layout
from covary.preprocessing.pipeline import PreprocessedSample, ViewTransform, fit_pipeline
from covary.samples.draws import Counts, Masks, list_rows
from covary.samples.protocol import Block
from covary.samples.regression import Regression
from covary.samples.weighted_rows import WeightedRows
from covary.solvers.shrinkage import estimate_shrinkage


class ResampledConfounds(NamedTuple):
    """One block of confounds in a batch of resamples."""

    bases: Floats
    """(batch, subjects, axes): the intercept and the confounds, orthonormal in each resample."""
    ranks: Array
    """(batch,), including the intercept."""
    unseen_columns: Floats
    """(batch, subjects, columns): the confounds whose effect a resample cannot estimate, or 0."""


def resample_confounds(layout: Layout, block: Block, counts: Counts) -> ResampledConfounds:
    """Return the confounds `block` of `layout`, which may be None, in the resamples `counts`."""
    sizes = counts.sum(axis=1)[:, None, None]
    intercepts = np.ones((*counts.shape, 1)) / np.sqrt(sizes)
    if block is None:
        return ResampledConfounds(intercepts, np.ones(len(counts), int), intercepts[..., :0])
    sample = WeightedRows.from_counts({block: layout.blocks[block]}, counts)
    regression = Regression.from_sample(sample, block)
    whitened = sample.blocks[block] @ regression.whitener / np.sqrt(np.maximum(1, sizes - 1))
    is_unseen = regression.is_constant | layout.data.has_drifting_confounds
    columns = is_unseen.any(axis=0)
    return ResampledConfounds(
        np.concatenate([intercepts, whitened], axis=2),
        1 + regression.rank,
        layout.blocks[block][:, columns] * is_unseen[:, None, columns],
    )


@dataclass(frozen=True)
class ReducedView:
    """One view in a batch of resamples. Its tables have a row for every subject, drawn or not."""

    scores: Floats
    """(batch, subjects, axes)."""
    axes: PrincipalAxes
    shrinkage: Floats | float | str
    """(batch, 1), or one number. It is "cv" until `search_shrinkages` has run."""
    features: Floats | None = None
    """The preprocessed features of a view that is not streamed."""
    weight_factors: Floats | float = 1.0
    """For such a view, the factors that convert its weights to the units of `weights_`."""


def reduce_narrow_view(
    layout: Layout, name: str, counts: Counts, shrinkage: Any, is_standardized: bool
) -> ReducedView:
    """Preprocess the view `name`, which is not streamed, in the resamples `counts`."""
    steps = layout.steps_by_view[name]
    blocks = {block: layout.blocks[block] for block in (name, steps.confounds) if block is not None}
    if name in layout.ranks:
        blocks[name] = np.stack([layout.ranks[name].compute_ranks(row) for row in counts])
    prepared = fit_pipeline(WeightedRows.from_counts(blocks, counts), {name: steps})
    assert isinstance(prepared.features, WeightedRows)
    assert isinstance(prepared.components, WeightedRows)
    view, features = prepared.views[name], prepared.features.blocks[name]
    if shrinkage == "auto":
        pairs = zip(features, map(list_rows, counts), strict=True)
        shrinkage = np.array([[estimate_shrinkage(table[rows])] for table, rows in pairs])
    weight_factors = 1.0 if is_standardized else view.scale_factors[..., None]
    scores = prepared.components.blocks[name]
    return ReducedView(scores, view.axes, shrinkage, features, weight_factors)


def search_shrinkages(
    views: Mapping[str, ReducedView], layout: Layout, fold_counts: Counts
) -> dict[str, ReducedView]:
    """Return `views` with each "cv" resolved, by the folds (folds, batch, subjects)."""
    parts = [
        select_row_shrinkages(
            {name: view.scores[index] for name, view in views.items()},
            {name: view.axes.variances[index] for name, view in views.items()},
            layout,
            fold_counts[:, index : index + 1],
            {
                name: s[index] if isinstance(s := view.shrinkage, np.ndarray) else s
                for name, view in views.items()
            },
        )
        for index in range(fold_counts.shape[1])
    ]
    selected = join_shrinkages(parts)
    return {
        name: replace(view, shrinkage=selected.get(name, view.shrinkage))
        for name, view in views.items()
    }


class WideSolution:
    """The leading `mode_count` modes of `views` in each of the resamples `counts`."""

    def __init__(
        self,
        views: Mapping[str, ReducedView],
        confounds: Mapping[str, ResampledConfounds],
        counts: Counts,
        mode_count: int,
    ) -> None:
        self._views, self._confounds = views, confounds
        sample = WeightedRows.from_counts({}, counts).with_blocks(
            {name: view.scores for name, view in views.items()}
        )
        transforms = {
            name: ViewTransform(
                None, None, None, view.axes, counts.sum(axis=1) - confounds[name].ranks
            )
            for name, view in views.items()
        }
        decomposition = decompose_views(
            PreprocessedSample(transforms, sample, sample, False),
            {name: view.shrinkage for name, view in views.items()},
        )
        self._is_degenerate = decomposition.is_degenerate
        self.coefficients = decomposition.get_leading_coefficients(mode_count)
        """By view, (batch, axes, modes)."""
        self.variates = {name: views[name].scores @ c for name, c in self.coefficients.items()}
        """By view, (batch, subjects, modes)."""
        self._sample = sample.with_blocks({(v, VARIATES): x for v, x in self.variates.items()})

    def compute_mode_arrays(self, links: ConnectionGraph, outputs: Output) -> ModeArrays:
        """Return the training outputs, except the weights and loadings of the streamed views."""
        arrays = {IS_DEGENERATE: self._is_degenerate}
        if Output.VARIATES in outputs:
            arrays |= {(VARIATES, view): scores for view, scores in self.variates.items()}
        if not outputs & ~(Output.HELD_OUT | Output.VARIATES | Output.SPLIT_VARIATES):
            return arrays
        blocks = dict(self._sample.blocks)
        for name, view in self._views.items():
            # A streamed view has no features here, so its loadings are empty until it sets them.
            blocks[name] = view.scores[..., :0] if view.features is None else view.features
            if view.features is not None:
                weights = view.axes.map_to_features(self.coefficients[name])
                arrays["weight", name] = weights * view.weight_factors
        return arrays | compute_sample_arrays(self._sample.with_blocks(blocks), links, outputs, {})

    def compute_metric_terms(self, view: str) -> Floats:
        """Return the `METRIC_TERMS` of `view`."""
        variances = self._sample.compute_variances((view, VARIATES))
        return stack_metric_terms(variances, np.asarray(self._views[view].shrinkage))

    def select_split_variates(self, index: int, is_test: Masks) -> SplitVariates:
        """Return the variates of the resample `index`, which trains on all other subjects."""
        tables = {view: entry.unseen_columns[index] for view, entry in self._confounds.items()}
        return SplitVariates(
            is_test,
            {view: variates[index, ~is_test] for view, variates in self.variates.items()},
            {view: variates[index, is_test] for view, variates in self.variates.items()},
            {view: table[is_test][:, table.any(axis=0)] for view, table in tables.items()},
        )

    def select_test_variates(self, test_masks: Masks) -> HeldOutVariates:
        """Return the variates of each resample's subjects in `test_masks`."""
        unseen_confounds: dict[str, Block] = {
            view: ("unseen", view)
            for view, confounds in self._confounds.items()
            if confounds.unseen_columns.size
        }
        blocks: dict[Block, Floats] = {
            block: self._confounds[view].unseen_columns for view, block in unseen_confounds.items()
        }
        blocks.update(self.variates.items())
        variances = {v: self._sample.compute_variances((v, VARIATES)) for v in self.variates}
        sample = WeightedRows.from_counts(blocks, test_masks)
        return HeldOutVariates(sample, variances, unseen_confounds)
