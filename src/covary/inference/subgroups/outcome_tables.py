"""Align outcomes with the subjects of a data set, encode them, and check that they are external."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from covary.backend.arrays import Floats
from covary.core.errors import InputError
from covary.core.formatting import suggest_name
from covary.data.alignment.row_ids import align_levels, convert_index
from covary.data.alignment.subjects import as_table, is_indexed
from covary.data.columns.categories import cells
from covary.data.columns.column_types import as_numbers
from covary.data.columns.missing_codes import check_missing_codes
from covary.data.views import Views
from covary.linalg.column_chunks import split_columns

MAX_LEVEL_COUNT = 20
_TITLE = "The table of outcomes"
_MIN_COPY_CORRELATION, _MIN_COPY_ROW_COUNT = 1 - 1e-6, 10


@dataclass(frozen=True)
class Outcomes:
    """Numeric outcomes, and indicators for the levels of the categorical ones."""

    values: Floats
    """(subjects, columns), with NaN where an outcome is missing."""
    names: list[str]
    """The outcome of each column."""
    levels: list[str | None]
    """The level that each column indicates, or None for a numeric outcome."""


def align_outcomes(outcomes: Any, data: Views) -> pd.DataFrame:
    """Return `outcomes` in the order of `data`, with missing values for the absent subjects."""
    table = as_table(pd.DataFrame(outcomes) if isinstance(outcomes, dict) else outcomes, _TITLE)
    if is_indexed(table) and not table.index.equals(data.index):
        table = align_levels(table, data.index)
        table_ids = convert_index(table.index, data.index, allow_subjects=False)
        expected_ids = convert_index(data.index, table_ids, allow_subjects=True).unique()
        is_comparable = table_ids.is_unique and table_ids.nlevels == expected_ids.nlevels
        has_row_numbers = table.index.name is None and isinstance(outcomes, dict)
        if has_row_numbers and isinstance(table.index, pd.RangeIndex):  # a dict of arrays
            table = table.set_axis(data.index) if len(table) == len(data) else table.to_numpy()
        elif is_comparable and expected_ids.isin(table_ids).any():
            table = table.set_axis(table_ids).reindex(expected_ids)
    return data.align_table(table, _TITLE).infer_objects()


def encode_outcomes(outcomes: Any, data: Views, categorical: Collection[object] | None) -> Outcomes:
    """Return the outcomes as numbers. One with two values has one indicator, for the second."""
    table = align_outcomes(outcomes, data)
    categorical = [categorical] if isinstance(categorical, str) else list(categorical or ())
    for name in (name for name in categorical if name not in table.columns):
        hint = suggest_name(str(name), map(str, table.columns))
        raise InputError(f"categorical names {name!r}, which is not an outcome. {hint}".strip())
    if not table.shape[1]:
        raise InputError(f"{_TITLE} has no columns.")
    columns: list[tuple[Floats, str, str | None]] = []
    for name, column in table.items():
        if (value_count := column.nunique()) < 2:
            raise InputError(f"The outcome {name!r} has fewer than two distinct values.")
        if column.dtype.kind in "fiucmM" and name not in categorical:
            values = as_numbers(column.to_frame(), _TITLE)
            if np.isinf(values).any():
                raise InputError(f"The outcome {name!r} has infinite values.")
            if value_count > 2:
                check_missing_codes(values, pd.Index([name]), _TITLE)
                columns.append((values[:, 0], str(name), None))
                continue
        if value_count > MAX_LEVEL_COUNT:
            raise InputError(
                f"The outcome {name!r} has {value_count:,} levels, over the limit of "
                f"{MAX_LEVEL_COUNT}. Convert it to numbers, or merge levels."
            )
        factor = pd.Categorical(cells(column).iloc[:, 0])
        columns += [
            (np.where(factor.isna(), np.nan, factor == level), str(name), level)
            for level in factor.categories[int(value_count == 2) :]
        ]
    arrays, names, levels = zip(*columns, strict=True)
    return Outcomes(np.column_stack(arrays), list(names), list(levels))


def check_external_outcomes(outcomes: Outcomes, data: Views, uses_labels: bool) -> None:
    """Raise InputError if an outcome, in any units, is a feature, a confound or the fit's guide."""
    for view, values in data.arrays.items():
        if pair := _find_copy(outcomes.values, values):
            raise InputError(
                f"The outcome {outcomes.names[pair[0]]!r} is the feature "
                f"{data.columns[view][pair[1]]!r} of view {view!r}, so the scores correlate with "
                "it by construction. Remove it from the view or from the outcomes."
            )
    tables = [("a confound", frame) for frame in data.get_distinct_confounds().values()]
    tables.append(("the strata", data.strata))
    if uses_labels:
        tables += [("the labels of the fit", data.labels), ("the reference", data.reference)]
    for role, table in tables:
        if table is None:
            continue
        is_numeric = all(dtype.kind in "fiub" for dtype in table.dtypes)
        values = (table if is_numeric else pd.get_dummies(table)).to_numpy(float, na_value=np.nan)
        if pair := _find_copy(outcomes.values, values):
            raise InputError(
                f"The outcome {outcomes.names[pair[0]]!r} equals {role}, or one of its "
                "levels, so it is not external to the fit. Remove it from one of the two."
            )


def _find_copy(outcomes: Floats, table: Floats) -> tuple[int, int] | None:
    """Return the indices of two columns that correlate perfectly on their shared rows, if any."""

    def center_observed(values: Floats) -> tuple[Floats, Floats]:
        is_observed = np.isfinite(values)
        means = np.where(is_observed, values, 0).sum(axis=0) / np.maximum(is_observed.sum(0), 1)
        return np.where(is_observed, values - means, 0), is_observed.astype(float)

    y, y_mask = center_observed(outcomes)
    for columns in split_columns(*table.shape):
        x, x_mask = center_observed(table[:, columns])
        counts, y_sums, x_sums = y_mask.T @ x_mask, y.T @ x_mask, y_mask.T @ x
        y_squares, x_squares = counts * (y.T**2 @ x_mask), counts * (y_mask.T @ x**2)
        variances = (y_squares - y_sums**2) * (x_squares - x_sums**2)
        is_copy = (counts * (y.T @ x) - y_sums * x_sums) ** 2 > _MIN_COPY_CORRELATION * variances
        is_copy &= (variances > 1e-10 * y_squares * x_squares) & (counts >= _MIN_COPY_ROW_COUNT)
        if is_copy.any():
            outcome_index, offset = np.argwhere(is_copy)[0]
            return int(outcome_index), int(columns.start + offset)
    return None
