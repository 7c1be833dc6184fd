"""Solve PLS regression on a sample, and choose its number of components by cross-validation."""

from collections.abc import Iterator

import numpy as np

from covary.backend.arrays import Floats
from covary.fitting.moments.shrinkage_search import (
    FOLD_COUNT,
    compute_fold_moments,
    refit_confounds,
    split_batch,
    transform_fold_moments,
)
from covary.fitting.regression.errors import compute_explained_variances, recenter_sample
from covary.preprocessing.layout import Layout
from covary.preprocessing.pipeline import PreprocessedSample
from covary.samples.draws import Counts
from covary.samples.moment_table import MomentTable
from covary.samples.moments import MomentSample
from covary.samples.protocol import Block, SampleBatch
from covary.samples.rows import RowSample
from covary.solvers.regression.kernel_pls import RegressionComponents, solve_kernel_pls

MAX_COMPONENT_COUNT = 15
"""The largest count that cross-validation considers."""
_TIE_TOLERANCE = 1e-9
"""Errors that differ by less than this fraction of the targets' variance are equal."""
_SCORES = ("regression", "scores")


def solve_regression(sample: SampleBatch, views: list[str], count: int) -> RegressionComponents:
    """Return `count` components that predict the second of `views` from the first."""
    predictors, targets = views

    def multiply_covariance(rotation: Floats) -> Floats:
        scores = sample.project_block(predictors, rotation[..., None], _SCORES)
        return np.asarray(scores.compute_covariance(predictors, _SCORES)[..., 0])

    total_variance = sample.compute_variances(predictors).sum(axis=-1)
    cross = sample.compute_covariance(targets, predictors)
    return solve_kernel_pls(cross, multiply_covariance, total_variance, count)


def _center_on_training_sets(sample: MomentSample) -> MomentSample:
    centered = recenter_sample(sample, {block: x[:1] for block, x in sample.means.items()})
    assert isinstance(centered, MomentSample)
    return centered


def iterate_moment_folds(
    table: MomentTable,
    layout: Layout,
    fold_counts: Counts,
    prepared: PreprocessedSample,
    first_index: int,
) -> Iterator[MomentSample]:
    """Yield the inner folds of slices of a batch. For the arguments, see `split_batch`."""
    for counts, part in split_batch(fold_counts, first_index, layout.column_count**2):
        sample = _center_on_training_sets(compute_fold_moments(table, counts))
        yield transform_fold_moments(sample, prepared, part)


def iterate_row_folds(
    prepared: PreprocessedSample, layout: Layout, fold_counts: Counts
) -> Iterator[MomentSample]:
    """Yield the inner folds of one sample of rows. A wide view is reduced to its row space."""
    blocks: dict[Block, Floats] = {block: layout.blocks[block] for block in layout.codings}
    sample = prepared.components
    assert isinstance(sample, RowSample)
    for view in prepared.views:
        if sample.blocks[view].shape[1] > len(layout):
            sample, _ = sample.rotate_block(view, is_regularized=True)
        blocks[view] = sample.blocks[view]
    yield _center_on_training_sets(compute_fold_moments(MomentTable(blocks), fold_counts))


def select_component_counts(folds: MomentSample, layout: Layout) -> Floats:
    """Return (batch,): the smallest count whose error is within one standard error of the best.

    `folds` has the axes (training or test set, folds, batch). The standard error is that of the
    folds' paired differences from the best count.
    """
    predictors, targets = views = list(layout.steps_by_view)
    folds = refit_confounds(folds, layout, views).select_blocks(*views)
    train, test = (folds.select_resample(index) for index in (0, 1))
    max_count = min(MAX_COMPONENT_COUNT, train.compute_variances(predictors).shape[-1])
    components = solve_regression(train, views, max_count)
    test = test.project_block(predictors, components.rotations, _SCORES)
    explained = compute_explained_variances(test, _SCORES, targets, components.target_loadings)
    counts = test.subject_count[..., None]
    explained *= np.maximum(1, counts - 1) / np.maximum(1, counts)
    best = explained.mean(axis=0, keepdims=True).argmax(axis=-1, keepdims=True)
    excess_errors = np.take_along_axis(explained, best, axis=-1) - explained
    limits = excess_errors.std(axis=0, ddof=1) / np.sqrt(FOLD_COUNT)
    limits += _TIE_TOLERANCE * train.compute_variances(targets).sum(axis=-1).mean(axis=0)[:, None]
    return np.asarray(1 + np.argmax(excess_errors.mean(axis=0) <= limits, axis=-1))
