"""Count and validate missing values."""

import math
from collections.abc import Iterable, Mapping

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from covary.core.diagnostics import emit_warning, is_inside_resample
from covary.core.errors import InputError
from covary.core.formatting import format_count, format_list
from covary.execution import memoize_per_batch

CONFOUNDS_TITLE = "The confounds"

_MIN_COMPLETE_COUNT = 10


def has_finite_sum(values: NDArray[np.float64]) -> bool:
    """Return whether the sum of a 2-D array is finite, which rules out NaN and infinite cells.

    It is several times faster than a mask, which is then needed only if the result is False.
    """
    return math.isfinite(np.einsum("ij->", values))


def count_missing_values(
    arrays: Mapping[str, NDArray[np.float64]],
    columns: Mapping[str, pd.Index],
    confounds: Mapping[str, pd.DataFrame],
) -> pd.DataFrame:
    """Return `source, column, n_missing` for each feature and confound. Arguments are by view."""
    rows = [
        (view, name, count)
        for view, values in arrays.items()
        for name, count in zip(columns[view], np.isnan(values).sum(axis=0), strict=True)
    ]
    confound_counts = {
        name: column.isna().sum() for table in confounds.values() for name, column in table.items()
    }
    rows += [("confounds", name, count) for name, count in confound_counts.items()]
    return pd.DataFrame(rows, columns=["source", "column", "n_missing"])


def check_complete_confounds(
    confounds: Mapping[str, pd.DataFrame], is_complete: NDArray[np.bool_]
) -> None:
    """Warn that some subjects lack a confound, or raise InputError if too few are complete."""
    if is_complete.sum() < _MIN_COMPLETE_COUNT and not is_inside_resample():
        table = count_missing_values({}, {}, confounds).query("n_missing > 0")
        incomplete_names = table.sort_values("n_missing", ascending=False)["column"]
        raise InputError(
            f"Only {format_count(int(is_complete.sum()), 'subject')} with all confounds, which is "
            "too few. Leave out the confounds with the most missing values: "
            f"{format_list(incomplete_names)}."
        )
    emit_warning(
        f"A confound is missing for {format_count(int((~is_complete).sum()), 'subject')}. They get "
        "scores, but are excluded from inference, since imputation cannot remove all of its effect."
    )


def check_finite_tables(
    index: pd.Index,
    arrays: Mapping[str, NDArray[np.float64]],
    columns: Mapping[str, pd.Index],
    titled_tables: Iterable[tuple[str, pd.DataFrame]],
    allow_missing: bool,
) -> None:
    """Raise InputError for infinite or missing values, naming their columns and subjects.

    `allow_missing` permits missing values in the features and confounds only.
    """
    for view, values in arrays.items():
        if has_finite_sum(values):
            continue
        if (is_invalid := np.isinf(values) if allow_missing else ~np.isfinite(values)).any():
            _raise_nonfinite_error(
                index, f"View {view!r}", columns[view], is_invalid, is_imputable=not allow_missing
            )
    for title, table in titled_tables:
        is_imputable, (missing, infinite) = title == CONFOUNDS_TITLE, find_nonfinite_cells(table)
        if (is_invalid := infinite if allow_missing and is_imputable else missing | infinite).any():
            _raise_nonfinite_error(
                index, title, table.columns, is_invalid, is_imputable and not allow_missing
            )


@memoize_per_batch
def find_nonfinite_cells(table: pd.DataFrame) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Return the masks of the missing cells and of the infinite cells of `table`."""
    if all(dtype == np.float64 for dtype in table.dtypes):
        values = np.asfortranarray(table.to_numpy(np.float64))
        return np.isnan(values), np.isinf(values)
    missing, infinite = np.zeros((2, *table.shape[::-1]), bool).mT  # columns are contiguous
    for index, (_, column) in enumerate(table.items()):
        missing[:, index] = column.array.isna()
        if column.dtype.kind == "f":
            infinite[:, index] = np.isinf(column.to_numpy(float))
    return missing, infinite


def _raise_nonfinite_error(
    index: pd.Index,
    title: str,
    columns: pd.Index,
    is_invalid: NDArray[np.bool_],
    is_imputable: bool,
) -> None:
    subjects = index[is_invalid.any(axis=1)]
    hint = ", or keep them with Prepare(missing='impute') or 'pairwise'" * is_imputable
    raise InputError(
        f"{title}, column {format_list(columns[is_invalid.any(axis=0)])}: missing (NaN) or "
        f"infinite values for {format_count(len(subjects), 'subject')} "
        f"({format_list(subjects, 3)}). Drop subjects with missing values with data.dropna(), "
        f"leave the column out{hint}. Infinite values must be corrected, or set to NaN."
    )


def warn_of_empty_rows(values: NDArray[np.float64], index: pd.Index, view: str) -> None:
    """Warn about the subjects for whom all `values` of `view` are missing."""
    if not is_inside_resample() and len(empty := index[np.isnan(values).all(axis=1)]):
        emit_warning(
            f"View {view!r} has no value at all for {format_count(len(empty), 'subject')} "
            f"({format_list(empty, 3)}), whose scores are therefore average. It is better to drop "
            "them."
        )
