"""Choose the shrinkage of ridge CCA by cross-validation within each resample.

The search runs on the second moments of five folds, on the resample's principal axes. A wide view
has no more of those than subjects, so every storage can supply them.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Self

import numpy as np
import pandas as pd

from covary.backend.arrays import Floats, compute_inverse_sqrt
from covary.data.views import Views
from covary.preprocessing.confounds.absorption import group_absorbed_levels
from covary.preprocessing.layout import Layout
from covary.preprocessing.pipeline import PreprocessedSample
from covary.samples.draws import Counts
from covary.samples.levels import Codes
from covary.samples.moment_table import MomentTable
from covary.samples.moments import MomentSample
from covary.samples.protocol import Block
from covary.samples.regression import Regression
from covary.samples.rows import RowSample
from covary.solvers.ridge_grid import MAX_GRAM_SIZE, compute_grid_products, solve_ridge_grid
from covary.solvers.spectral import compute_whitening_scales

FOLD_COUNT = 5
RELATIVE_PENALTIES = (np.inf, 6.0, 2.0, 0.6, 0.15, 0.02, 0.001)
"""The candidate ridge penalties, in units of a view's mean non-zero eigenvalue."""
_TIE_TOLERANCE = 1e-4
"""Of the candidates whose correlation is this close to the best, the first is chosen."""
_RANK_TOLERANCE, _OTHER_SET_WEIGHT = 1e-10, 1e-7
_MAX_SLICE_VALUE_COUNT = 2**18
"""The resamples of a batch are searched in slices of this size, which fit in the cache."""


def has_estimated_shrinkage(settings: Mapping[str, Any]) -> bool:
    """Return whether a view's setting is "auto" or "cv", both of which read the rows."""
    return any(isinstance(setting, str) for setting in settings.values())


def _rank_labels(labels: pd.Index | pd.Series) -> Codes:
    """Return codes in an order that is the same for integers and for their text in a file."""
    text = np.array(list(map(str, labels)))
    return np.unique(np.strings.rjust(text, np.strings.str_len(text).max()), return_inverse=True)[1]


def rank_subject_ids(data: Views) -> Codes:
    """Return the position that each row has if the rows are sorted by their ids."""
    return np.argsort(np.argsort(_rank_labels(data.index), kind="stable"))


@cache
def _build_fold_table(size: int) -> Codes:
    """Return `size` or more folds, as random orders of all folds. A larger table extends it."""
    keys = np.random.default_rng(0).random((size // FOLD_COUNT + 1, FOLD_COUNT))
    return keys.argsort(axis=1).ravel()


@dataclass(frozen=True)
class InnerFolds:
    """Folds of whole groups. They depend only on which groups a resample contains."""

    groups: Codes
    """Each row's group, numbered in the order of the labels, so that row order has no effect."""
    are_contiguous: bool

    @classmethod
    def from_data(cls, data: Views) -> Self:
        """Keep the groups of `data` whole, and also the levels of an absorbed confound."""
        if data.is_time_series:
            return cls(data.group_codes(), True)
        if (labels := group_absorbed_levels(data).groups) is None:
            return cls(rank_subject_ids(data), False)
        codes = np.zeros(len(data), np.intp)
        for _, column in labels.items():
            column_codes = _rank_labels(column)
            codes = np.unique(codes * len(data) + column_codes, return_inverse=True)[1]
        return cls(codes, False)

    def split_counts(self, counts: Counts) -> Counts:
        """Return (folds, batch, subjects): the `counts` (batch, subjects) of each fold's rows."""
        is_drawn = np.zeros((len(counts), self.groups.max() + 1), bool)
        resamples, rows = np.nonzero(counts)
        is_drawn[resamples, self.groups[rows]] = True
        ranks = is_drawn.cumsum(axis=1) - 1
        if self.are_contiguous:
            folds = ranks * FOLD_COUNT // np.maximum(1, ranks[:, -1:] + 1)
        else:
            folds = _build_fold_table(2 ** is_drawn.shape[1].bit_length())[ranks]
        row_folds = folds.astype(np.int8).take(self.groups, axis=1)
        return np.asarray(counts * (row_folds == np.arange(FOLD_COUNT)[:, None, None]))


def split_batch(
    fold_counts: Counts, first_index: int, value_count: int
) -> Iterator[tuple[Counts, slice]]:
    """Yield parts of `fold_counts`, with their resamples' indices, which start at `first_index`.

    `value_count` is the size of the arrays of one fold.
    """
    step = max(1, _MAX_SLICE_VALUE_COUNT // (FOLD_COUNT * value_count))
    for start in range(0, fold_counts.shape[1], step):
        counts = fold_counts[:, start : start + step]
        yield counts, slice(first_index + start, first_index + start + counts.shape[1])


def transform_fold_moments(
    sample: MomentSample, prepared: PreprocessedSample, part: slice
) -> MomentSample:
    """Apply the preprocessing of the resamples `part` of `prepared` to their folds."""
    for name, view in prepared.views.items():
        factors, axes = view.scale_factors[part], view.axes
        slopes = None if view.coefficients is None else view.coefficients[part]
        if axes.factors:
            weights = (
                factors[..., None] * axes.factors[0][part] * (axes.variances[part] > 0)[:, None]
            )
            sample = sample.project_block(name, weights, name)
            slopes = None if slopes is None else slopes @ weights
        else:
            sample = sample.scale_block(name, factors)
            slopes = None if slopes is None else slopes * factors[:, None]
        if view.regression is not None:
            sample = sample.subtract_prediction(name, view.regression.predictors, slopes)
    return sample


def select_moment_shrinkages(
    table: MomentTable,
    layout: Layout,
    fold_counts: Counts,
    prepared: PreprocessedSample,
    settings: Mapping[str, Any],
    first_index: int,
) -> dict[str, Floats]:
    """Return (resamples, 1) for each view whose setting is "cv", from the features in `table`.

    `fold_counts` describes consecutive resamples of the batch `prepared`, from `first_index` on.
    Any other setting is a number, or has a row for each resample of `prepared`.
    """
    widths = sorted(view.axes.variances.shape[-1] for view in prepared.views.values())
    grid_size = len(RELATIVE_PENALTIES) ** 2 * widths[0] * min(widths[0], MAX_GRAM_SIZE)
    value_count, parts = max(grid_size // 2, layout.column_count**2), []
    for counts, part in split_batch(fold_counts, first_index, value_count):
        sample = transform_fold_moments(compute_fold_moments(table, counts), prepared, part)
        variances = {name: view.axes.variances[part] for name, view in prepared.views.items()}
        part_settings = {v: s[part] if np.ndim(s) else s for v, s in settings.items()}
        parts.append(_select_shrinkages(sample, layout, variances, part_settings))
    return join_shrinkages(parts)


def join_shrinkages(parts: Sequence[Mapping[str, Floats | float]]) -> dict[str, Floats]:
    """Return (batch, 1) by view, from the shrinkages of consecutive resamples or batches."""
    return {view: np.vstack([part[view] for part in parts]) for view in parts[0]}


def select_row_shrinkages(
    scores: Mapping[str, Floats],
    variances: Mapping[str, Floats],
    layout: Layout,
    fold_counts: Counts,
    settings: Mapping[str, Any],
) -> dict[str, float]:
    """Return the shrinkage of each view whose setting is "cv", for one resample.

    By view, `scores` (rows of `layout`, axes) are its principal components, and `variances` theirs.
    `fold_counts` is (folds, 1, rows).
    """
    blocks: dict[Block, Floats] = {block: layout.blocks[block] for block in layout.codings}
    blocks.update((view, table * (variances[view] > 0)) for view, table in scores.items())
    sample = compute_fold_moments(MomentTable(blocks), fold_counts)
    selected = _select_shrinkages(
        sample, layout, {view: values[None] for view, values in variances.items()}, settings
    )
    return {view: float(values[0, 0]) for view, values in selected.items()}


def select_sample_shrinkages(
    prepared: PreprocessedSample, layout: Layout, fold_counts: Counts, settings: Mapping[str, Any]
) -> dict[str, float]:
    """Return `select_row_shrinkages` for a sample that was preprocessed as rows."""
    assert isinstance(prepared.components, RowSample)
    scores = {view: prepared.components.blocks[view] for view in prepared.views}
    variances = {name: view.axes.variances for name, view in prepared.views.items()}
    return select_row_shrinkages(scores, variances, layout, fold_counts, settings)


def compute_fold_moments(table: MomentTable, fold_counts: Counts) -> MomentSample:
    """Return a sample with the axes (training or test set, folds, batch)."""
    products = table.compute_products(fold_counts.reshape(-1, fold_counts.shape[-1]))
    products = products.reshape(*fold_counts.shape[:2], *products.shape[1:])
    return table.build_moments(np.stack([products.sum(axis=0) - products, products]))


def _select_shrinkages(
    sample: MomentSample,
    layout: Layout,
    variances: Mapping[str, Floats],
    settings: Mapping[str, Any],
) -> dict[str, Floats]:
    """Return (batch, 1) by view: the shrinkages with the largest mean held-out correlation."""
    first, second = views = list(variances)
    sample = refit_confounds(sample, layout, views)
    covariances = {view: sample.compute_covariance(view, view) for view in views}
    train_cross, test_cross = sample.compute_covariance(first, second)
    axes, scales = {}, {}
    for view in views:
        eigenvalues, axes[view] = np.linalg.eigh(covariances[view][0])
        eigenvalues *= eigenvalues > _RANK_TOLERANCE * variances[view].max(axis=1, keepdims=True)
        candidates = _list_candidates(eigenvalues, settings[view])
        scales[view] = compute_whitening_scales(eigenvalues[..., None, :], candidates[..., None])
    grid = solve_ridge_grid(axes[first].mT @ train_cross @ axes[second], *scales.values())
    squares = np.ones(())
    for view, weights in zip(views, grid, strict=True):
        test_covariance = axes[view].mT @ covariances[view][1] @ axes[view]
        variance = compute_grid_products(weights, test_covariance, weights)
        scale = np.vecdot(weights, weights) * variances[view].max(axis=1)[:, None, None]
        squares = squares * variance * (variance > _RANK_TOLERANCE * scale)
    covariance = compute_grid_products(grid[0], axes[first].mT @ test_cross @ axes[second], grid[1])
    correlations = np.mean(covariance * compute_inverse_sqrt(squares, squares > 0), axis=0)
    scores = correlations.reshape(len(correlations), -1)
    best = np.argmax(scores >= scores.max(axis=1, keepdims=True) - _TIE_TOLERANCE, axis=1)
    return {
        view: np.take_along_axis(_list_candidates(variances[view], "cv"), indices[:, None], axis=1)
        for view, indices in zip(views, np.unravel_index(best, correlations.shape[1:]), strict=True)
        if isinstance(settings[view], str)
    }


def refit_confounds(sample: MomentSample, layout: Layout, views: list[str]) -> MomentSample:
    """Regress the confounds out again, with the coefficients of each fold's training set.

    Residuals from all subjects are dependent between the folds, and a wide view would predict that.
    The confounds of a time series cannot be extrapolated, so they are fitted in the test set too.
    """
    blocks = {view: layout.steps_by_view[view].confounds for view in views}
    sets = slice(None if layout.data.is_time_series else 1)
    for view, block in blocks.items():
        if block is not None:
            # A small weight on the other set fixes the slopes of a level that this set lacks, which
            # would otherwise depend on the coding.
            covariance = sample.compute_covariance(block, block)
            covariances = {
                (block, block): (covariance + _OTHER_SET_WEIGHT * covariance[::-1])[sets],
                (block, view): sample.compute_covariance(block, view)[sets],
            }
            fitted = replace(sample, covariances=covariances)
            slopes = Regression.from_sample(fitted, block).compute_coefficients(fitted, view)
            sample = sample.subtract_prediction(view, block, slopes)
    return sample


def _list_candidates(eigenvalues: Floats, setting: Any) -> Floats:
    """Return (..., candidates): the shrinkages to try for `eigenvalues` (..., axes)."""
    if not isinstance(setting, str):
        return np.broadcast_to(setting, (*eigenvalues.shape[:-1], 1))
    rank = np.count_nonzero(eigenvalues, axis=-1)
    means = np.where(rank > 0, eigenvalues.sum(axis=-1) / np.maximum(1, rank), 1.0)[..., None]
    return np.asarray(means / (means + 1 / np.array(RELATIVE_PENALTIES)))
