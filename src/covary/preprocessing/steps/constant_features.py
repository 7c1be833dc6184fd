"""Report the features that are constant after preprocessing."""

import numpy as np

from covary.core.diagnostics import emit_warning, skip_in_resample
from covary.core.errors import InputError
from covary.core.formatting import format_count, format_list
from covary.data.columns.missing_values import warn_of_empty_rows
from covary.preprocessing.layout import Layout
from covary.preprocessing.pipeline import PreprocessedSample


@skip_in_resample
def check_constant_features(layout: Layout, prepared: PreprocessedSample) -> None:
    """Warn of constant features, and raise InputError if all features of a view are constant."""
    data = layout.data
    for view, transform in prepared.views.items():
        is_valid = transform.residual_dof >= 1 and transform.scale_factors.all()
        if is_valid and view not in layout.row_steps:
            continue
        is_dropped = np.zeros(len(transform.scale_factors), dtype=bool)
        if view in layout.row_steps:
            is_dropped = layout.row_steps[view].is_dropped
            warn_of_empty_rows(data.arrays[view], data.index, view)
        if is_dropped.all():
            raise InputError(f"max_missing and max_dominant drop every feature of view {view!r}.")
        constant_columns = data.columns[view][(transform.scale_factors == 0) & ~is_dropped]
        regressors = "confounds" if data.strata is None else "strata and any confounds"
        condition = "" if transform.regression is None else f" once the {regressors} are removed"
        if len(constant_columns) and np.isnan(data.arrays[view]).any():
            condition += ", or observed in too few subjects"
        if transform.residual_dof < 1:
            raise InputError(
                f"The confounds of view {view!r} leave no residual degrees of freedom with "
                f"{len(data)} subjects. Remove some confounds; a common cause is a column of ids, "
                "or of numbers that are stored as categories."
            )
        if not transform.scale_factors.any():
            raise InputError(
                f"No column of view {view!r} varies{condition}: {format_list(constant_columns)}."
            )
        if len(constant_columns) and view in data.spaces:
            count_text = format_count(len(constant_columns), "feature")
            emit_warning(f"{count_text} of {view!r} got zero weight: constant{condition}.")
        elif len(constant_columns):
            names = format_list(constant_columns, 20)
            emit_warning(f"Constant in view {view!r}{condition}, so given zero weight: {names}.")
