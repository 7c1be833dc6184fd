"""Infer whether each column is numeric or categorical."""

import re
from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from covary.core.errors import InputError
from covary.core.formatting import format_list

_SITE_NAME = re.compile(
    r"(?<![a-z])(site|scanner|centre|center|batch)(id|n[or]|num|number|code)?(?![a-z])",
    re.IGNORECASE,
)
_MAX_NUMERAL_COUNT = 25
"""A text column with more distinct numerals than this is a measurement, not a code."""

_MAX_MIXED_NUMERAL_COUNT = 9
"""The same limit for a column that mixes numerals with other text."""
_AMOUNT = re.compile(r"[-+]?\d+(?:[.,]\d+)?\s?([a-z%]*)", re.IGNORECASE)


def is_site_name(name: object) -> bool:
    """Return whether integers in the column `name` are site codes and not measurements."""
    return _SITE_NAME.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", str(name))) is not None


def is_measurement_text(spellings: Collection[str]) -> bool:
    """Return whether the distinct cells of a text column are amounts or dates, not categories."""
    amounts = [cell for cell in spellings if re.match(r"[-+$€£<>]?\s?\d", cell)]
    units = [match[1].lower() for match in map(_AMOUNT.fullmatch, spellings) if match]
    has_common_unit = len(units) == len(spellings) > 4 and len(set(units) - {""}) == 1
    is_top_coded = len(amounts) == len(spellings) and "" in units  # as with 89+ among ages
    return (
        len(amounts) > _MAX_NUMERAL_COUNT
        or has_common_unit
        or is_top_coded
        or units.count("") > _MAX_MIXED_NUMERAL_COUNT
    )


def find_copied_columns(original: NDArray[np.float64], other: NDArray[np.float64]) -> list[bool]:
    """Return for each column of `other` whether it equals a non-constant column of `original`."""
    hashes = {
        hash(column.tobytes())
        for column in original.T
        if np.fmax.reduce(column) > np.fmin.reduce(column)
    }
    return [hash(column.tobytes()) in hashes for column in other.T]


def as_numbers(table: Any, label: str) -> NDArray[np.float64]:
    """Return `table` as floats, with NaN for missing values. Text raises InputError."""
    kinds = {dtype.kind for dtype in getattr(table, "dtypes", [])} or {table.dtype.kind}
    if kinds <= set("fiub"):
        if isinstance(table, np.ndarray):
            return table.astype(np.float64, copy=False)
        return table.to_numpy(dtype=np.float64, na_value=np.nan)
    columns = [_convert_column(column, label) for _, column in pd.DataFrame(table).items()]
    return np.column_stack(columns)


def _convert_column(column: pd.Series, label: str) -> NDArray[np.float64]:
    if column.dtype.kind in "cmM":
        raise InputError(
            f"{label}, column {column.name!r}, holds {column.dtype} values. Convert them to real "
            "numbers, or leave the column out."
        )
    if column.dtype.kind in "fiub":
        return column.to_numpy(dtype=np.float64, na_value=np.nan)
    numbers = pd.to_numeric(column.astype(object), errors="coerce")
    text = column[numbers.isna() & column.notna()]
    if len(text):
        raise InputError(
            f"{label}, column {column.name!r}, holds text ({format_list(text.unique(), 3)}) in "
            f"{len(text)} of its rows. Replace it with numbers, leave the column out, or pass "
            f"categorical=[{column.name!r}] if its values are categories."
        )
    return numbers.to_numpy(dtype=np.float64, na_value=np.nan)


def convert_confounds(table: Any, categorical: Collection[object]) -> pd.DataFrame:
    """Return the confounds with every column either float or categorical."""
    frame = pd.DataFrame(table).infer_objects()
    is_all_float = all(dtype == np.float64 for dtype in frame.dtypes)
    if is_all_float and not any(
        name in categorical or is_site_name(name) for name in frame.columns
    ):
        return frame
    columns = {
        name: pd.Categorical(column)
        if name in categorical or _is_categorical(column)
        else _convert_column(column, "The confounds")
        for name, column in frame.items()
    }
    return pd.DataFrame(columns, index=frame.index)


def _is_categorical(column: pd.Series) -> bool:
    if isinstance(column.dtype, pd.CategoricalDtype) or column.dtype.kind == "b":
        return True
    if column.dtype.kind in "fiucmM":
        is_site = column.dtype.kind in "fiu" and is_site_name(column.name)
        return is_site and bool((column.dropna() % 1 == 0).all())
    observed = column.dropna()
    codes, cells = pd.factorize(observed)
    is_numeral = pd.Series(pd.notna(pd.to_numeric(cells, errors="coerce"))[codes], observed.index)
    is_coded = is_numeral.all() and len(cells) <= _MAX_NUMERAL_COUNT
    is_text = is_numeral.mean() <= 0.5 and not is_measurement_text([str(cell) for cell in cells])
    if is_site_name(column.name) or is_coded or is_text:
        return True
    text_cells = observed[~is_numeral] if not is_numeral.all() else observed
    raise InputError(
        f"The confound {column.name!r} looks like numbers but holds text "
        f"({format_list(text_cells.unique(), 3)}) in {len(text_cells)} of its rows. Convert it to "
        f"numbers, or pass categorical=[{column.name!r}] if its values are categories."
    )
