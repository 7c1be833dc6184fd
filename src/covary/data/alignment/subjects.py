"""Align the subjects of several tables: by index where they have one, else by position."""

from collections.abc import Collection, Mapping
from itertools import combinations
from math import prod
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import issparse

from covary.core.errors import InputError
from covary.core.formatting import format_count, format_list
from covary.data.alignment.row_ids import (
    align_levels,
    check_same_visits,
    convert_index,
    respell_visits,
)


def is_indexed(table: object) -> bool:
    """Return whether `table` has an index of subjects."""
    return isinstance(table, pd.DataFrame | pd.Series)


def as_table(value: Any, label: str) -> Any:
    """Return `value` as a data frame or a 2-D array, with one row per subject."""
    if isinstance(value, pd.Series):
        value = value.to_frame()
    if isinstance(value, pd.DataFrame):
        if value.columns.has_duplicates:
            repeated = value.columns[value.columns.duplicated()].unique()
            raise InputError(
                f"{label} has several columns named {format_list(repeated)}. Rename them."
            )
        return _convert_arrow_columns(value)
    if hasattr(value, "to_filename") or isinstance(value, str | PathLike):
        raise InputError(f"{label} is a file or an image. Read it with read_table or read_images.")
    if issparse(value):
        raise InputError(f"{label} is a sparse matrix. Convert it with .toarray().")
    if isinstance(value, np.ma.MaskedArray):
        value = np.ma.filled(value.astype(float), np.nan)
    array = np.asarray(value)
    if array.dtype.kind in "US" and not isinstance(value, np.ndarray):
        array = np.asarray(value, dtype=object)  # NumPy would turn numbers and NaN into text
    if array.ndim not in (1, 2):
        raise InputError(
            f"{label} must be a table with one row per subject, but its shape is {array.shape}."
        )
    return array[:, None] if array.ndim == 1 else array


def _convert_arrow_columns(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with NumPy-backed columns and ids in place of those of `pd.ArrowDtype`."""
    if isinstance(table.index.dtype, pd.ArrowDtype):
        table = table.set_axis(pd.Index(table.index.tolist(), name=table.index.name))
    if not any(isinstance(dtype, pd.ArrowDtype) for dtype in set(table.dtypes)):
        return table
    table = table.copy()
    for number, (_, column) in enumerate(list(table.items())):
        if isinstance(column.dtype, pd.ArrowDtype):
            table.isetitem(number, column.array.__arrow_array__().to_pandas().array)
    return table


def flatten_features(value: Any) -> Any:
    """Reshape an array with more than two axes to (subjects, features). Return others unchanged."""
    if isinstance(value, np.ndarray) and value.ndim > 2:
        return value.reshape(len(value), prod(value.shape[1:]))
    return value


def build_array_columns(raw_value: Any, table: Any) -> pd.Index:
    """Return column labels for the array `table`: a MultiIndex if `raw_value` was flattened."""
    if isinstance(raw_value, np.ndarray) and raw_value.ndim > 2:
        return pd.MultiIndex.from_product([range(length) for length in raw_value.shape[1:]])
    return pd.RangeIndex(table.shape[1])


def infer_positions(index: pd.Index) -> Any:
    """Return each row's position.

    An integer `index` with a median step of 1 is used as it is, so that dropped rows are preserved
    as jumps.
    """
    if index.dtype.kind == "i" and not isinstance(index, pd.RangeIndex) and len(index) > 1:
        steps = np.diff(numbers := index.to_numpy(np.intp))
        if steps.min() >= 1 and np.median(steps) == 1:
            return numbers
    return np.arange(len(index))


def match_subjects(
    tables: Mapping[str, Any], views: Collection[str]
) -> tuple[dict[str, Any], pd.Index]:
    """Reorder `tables` to the first view's subjects. Tables not in `views` may have extra rows."""
    first = next(iter(tables))
    indexed = [label for label, table in tables.items() if is_indexed(table)]
    unindexed = [label for label in tables if label not in indexed]
    index = tables[indexed[0]].index if indexed else pd.RangeIndex(len(tables[first]))
    matched = dict(tables)
    for pair in combinations(indexed, 2):
        check_same_visits(tables[pair[0]], pair[0], tables[pair[1]], pair[1])
    for label in indexed[1:]:
        matched[label] = table = align_levels(tables[label], index)
        if table.index.equals(index):
            continue
        matched[label] = table = respell_visits(table, index)
        is_view = label in views
        table_ids = convert_index(table.index, index, allow_subjects=False)
        expected_ids = convert_index(index, table_ids, allow_subjects=not is_view)
        if not is_view and table_ids.has_duplicates:  # ignore duplicates of unused ids
            is_retained = ~table_ids.duplicated() | table_ids.isin(expected_ids)
            matched[label], table_ids = table[is_retained], table_ids[is_retained]
        # A table of confounds with one row per subject serves each of the subject's visits.
        distinct_ids = expected_ids.unique() if index.is_unique else expected_ids
        _check_same_subjects(distinct_ids, indexed[0], table_ids, label, is_exact=is_view)
        if unindexed:
            raise InputError(
                f"{indexed[0]} and {label} list their subjects differently, and {unindexed[0]} "
                "has no index to align it by. Give it as a data frame or series."
            )
        matched[label] = matched[label].iloc[table_ids.get_indexer(expected_ids)]
    for label, table in matched.items():
        if len(table) != len(matched[first]):
            raise InputError(
                f"{first} has {len(matched[first])} rows but {label} has {len(table)}. Give one "
                "row per subject, or data frames indexed by subject."
            )
    return matched, index


def _check_same_subjects(
    index: pd.Index, index_label: str, table_ids: pd.Index, label: str, is_exact: bool
) -> None:
    for ids, name in ((index, index_label), (table_ids, label)):
        if ids.has_duplicates:
            raise InputError(
                f"{name} repeats the subjects {format_list(ids[ids.duplicated()].unique())}, so "
                "its rows cannot be matched by index. Index the tables by subject and visit, as "
                "read_table(path, id=[subject, visit]) does."
            )
    if index.nlevels != table_ids.nlevels:
        raise InputError(
            f"{index_label} is indexed by {format_list(index.names)}, but {label} by "
            f"{format_list(table_ids.names)}. Give both the same index levels, or select one visit."
        )
    absent_ids = [(index[~index.isin(table_ids)], label)]
    if is_exact:
        absent_ids.append((table_ids[~table_ids.isin(index)], index_label))
    clauses = [
        f"{name} lacks {format_count(len(ids), 'subject')} ({format_list(ids, 3)})"
        for ids, name in absent_ids
        if len(ids)
    ]
    if clauses:
        hint = "Keep the subjects they share, for example with a.align(b, join='inner', axis=0)."
        for ids, name in ((index, index_label), (table_ids, label)):
            if ids.name is None and ids.equals(pd.RangeIndex(len(ids))):
                hint = f"The index of {name} looks like row numbers. Give it the subjects' ids."
        raise InputError(
            f"Data frames are matched by index, and {index_label} ({len(index)} rows) differs from "
            f"{label} ({len(table_ids)} rows): {'; '.join(clauses)}. {hint}"
        )
