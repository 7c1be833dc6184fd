"""Preprocess a wide PLS view without its principal axes, of which a fit needs only the number."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from covary.backend.arrays import Array
from covary.estimators.spectral.uncopied_rows import UncopiedRows
from covary.linalg.principal_axes import PrincipalAxes
from covary.preprocessing.layout import Layout
from covary.preprocessing.pipeline import PreprocessedSample, fit_pipeline
from covary.preprocessing.principal_scores import subsample_columns
from covary.samples.rows import RowSample

_MIN_WIDTH_RATIO = 8
"""The wide view's features per subject, and the subjects per feature of the other view."""
_SAMPLED_COLUMNS_PER_ROW = 3
_MIN_EIGENVALUE_FRACTION = 1e-10


@dataclass(frozen=True)
class _FeatureAxes(PrincipalAxes):
    """The features themselves as axes, with the rank of their span."""

    span_rank: Array

    @cached_property
    def rank(self) -> Array:
        return self.span_rank


def find_wide_view(layout: Layout) -> str | None:
    """Return the unreduced view that is far wider than the sample, if the other view is narrow."""
    widths = {view: layout.blocks[view].shape[1] for view in layout.steps_by_view}
    narrow_view, wide_view = sorted(widths, key=widths.__getitem__)
    is_wide = widths[wide_view] >= _MIN_WIDTH_RATIO * len(layout)
    if len(layout) < _MIN_WIDTH_RATIO * widths[narrow_view]:
        return None
    return wide_view if is_wide and wide_view in layout.unreduced_views else None


def preprocess_without_rotation(layout: Layout, view: str) -> PreprocessedSample:
    """Preprocess all rows, and rotate `view` only if a subsample of it does not give its rank.

    Without confounds and missing values, `view` is not copied either.
    """
    blocks = layout.compute_ranked_blocks()
    is_raw = layout.steps_by_view[view].confounds is None and view not in layout.missing_masks
    if is_raw and (sample := UncopiedRows.from_wide_view(blocks, view)):
        prepared = fit_pipeline(sample, layout.steps_by_view, unrotated_views=[view])
        if prepared_with_rank := _add_full_rank(prepared, view):
            return prepared_with_rank
    prepared = fit_pipeline(RowSample.from_blocks(blocks), layout.steps_by_view, [view])
    if prepared_with_rank := _add_full_rank(prepared, view):
        return prepared_with_rank
    components, axes = prepared.components.rotate_block(view, is_regularized=True)
    views = prepared.views | {view: replace(prepared.views[view], axes=axes)}
    return replace(prepared, views=views, components=components)


def _add_full_rank(prepared: PreprocessedSample, view: str) -> PreprocessedSample | None:
    """Return `prepared` with the rank of `view`, or None if a subsample does not determine it.

    The residual degrees of freedom bound the rank from above, and any columns bound it from below.
    """
    assert isinstance(prepared.components, RowSample)
    table, transform = prepared.components.blocks[view], prepared.views[view]
    column_count = _SAMPLED_COLUMNS_PER_ROW * table.shape[0]
    columns = np.ascontiguousarray(subsample_columns(table, column_count))
    eigenvalues, axes = np.linalg.eigvalsh(columns @ columns.T), transform.axes
    if np.sum(eigenvalues > _MIN_EIGENVALUE_FRACTION * eigenvalues[-1]) != transform.residual_dof:
        return None
    axes = _FeatureAxes(axes.variances, (), axes.is_ill_conditioned, transform.residual_dof)
    return replace(prepared, views=prepared.views | {view: replace(transform, axes=axes)})
