"""Detect numbers that studies use for a missing answer, so that they are not analysed as scores."""

import re
from functools import reduce

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from covary.core.errors import InputError
from covary.core.formatting import format_count
from covary.data.columns.absent_regions import count_absent_regions
from covary.data.columns.integer_scales import find_single_digit_codes, is_lower_tail

Values = NDArray[np.float64]

CODES = np.array(
    [-9.0, 99, -99, 555, -818, -99.9, -99.99, 999.9, -999.9, -999.99, 9999.9, -9999.9, -9999.99]
    + [sign * int(digit * k) for sign in (1, -1) for digit in "6789" for k in range(3, 8)]
    + [sign * (10**k - step) for sign in (1, -1) for k in (3, 4, 5) for step in (2, 3, 4, 5)]
)
"""Codes wherever they lie far outside the other values."""
_ITEM_CODES = np.array([55.0, 66, 77, 88, 95, 96, 97, 98, 222, 333, 444])
"""Codes only if the other values form a short scale."""
_NEGATIVE_CODES = np.array([-1.0, -3, -4, -7, -8, -9, -10, -121, -313])
"""Codes only if no other value is negative. ADNI uses -1 and -4, UK Biobank -1, -3, -7 and -10."""
_SIGNED_SCALE_VALUES = np.array([-2.0, -5, -6])
"""Evidence of a signed scale, unless the other values are positive and separate from them."""
_INTERIOR_CODES = np.array([555.0, 777, 888, 999, 9999])
"""Codes even inside the range of the other values, if they are implausibly frequent."""
_OUTLYING_CODES = np.concatenate([CODES, _ITEM_CODES])
_SMALL_CODES = np.concatenate([_NEGATIVE_CODES, _SIGNED_SCALE_VALUES])
_ALL_CODES = np.concatenate([_OUTLYING_CODES, _SMALL_CODES, [9]])
_ALL_CODE_SET = frozenset(_ALL_CODES.tolist())
_MIN_ROW_COUNT = 10
"""Fewer rows, such as a few new subjects, do not show the range."""
_MIN_REPEAT_COUNT = 3

COHORT_ID_NAMES = ("rid", "ptid", "eid")
"""The id columns of ADNI and UK Biobank, whose tables use -1 as a code with any scale."""
_MAX_CODED_FRACTION = 0.2

_BIOBANK_FIELD = re.compile(r"[xX]?\d+[-.]\d\.\d+|f\.\d+\.\d\.\d+|(participant\.)?p\d+_i\d(_a\d+)?")
_SIGNED_NAME = re.compile(r"(?<![a-z])(z|zscore|change|diff|difference|delta)(?![a-z])")
_DURATION_NAME = re.compile(r"(?<![a-z])(m?rt|ms|msec|reaction|latency|response.?time)(?![a-z])")
_HINT = (
    "If that code means missing, name it in read_table's `missing`, or replace it with NaN. If it "
    "is a real value, pass check_codes=False to Views."
)


def find_missing_codes(values: Values, name: str, id_name: object = None) -> list[float]:
    """Return the probable missing codes in the column `name`, in ascending order.

    `id_name` is the heading of the table's ids, which identifies a cohort's conventions.
    """
    minimum, maximum, codes = np.fmin.reduce(values), np.fmax.reduce(values), []
    if minimum in _ALL_CODE_SET or maximum in _ALL_CODE_SET:
        values = values[~np.isnan(values)]
        codes = find_negative_codes(values, name, id_name)
        codes += _find_outlying_codes(values[~np.isin(values, codes)], name)
        codes += find_single_digit_codes(values[~np.isin(values, codes)])
    if maximum >= _INTERIOR_CODES[0] and _count_interior_codes(values) >= _MIN_REPEAT_COUNT:
        codes += _find_interior_codes(values[~np.isin(values, codes) & ~np.isnan(values)])
    return sorted(codes)


def _count_interior_codes(values: Values) -> NDArray[np.intp]:
    is_code = reduce(np.logical_or, (values == code for code in _INTERIOR_CODES))
    return np.sum(is_code, axis=0) if is_code.any() else np.zeros(values.shape[1:], np.intp)


def _matches_name(pattern: re.Pattern[str], name: str) -> bool:
    return pattern.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower()) is not None


def find_negative_codes(
    values: Values, name: str, id_name: object = None, is_categorical: bool = False
) -> list[float]:
    """Return small negative codes, such as -1 and -4, in an otherwise non-negative column."""
    values = values[np.isin(values, _SMALL_CODES) | ~np.isin(values, CODES)]
    codes, scores = np.unique(values[values < 0]), values[values >= 0]
    if not len(codes) or len(scores) < _MIN_ROW_COUNT or not np.isin(codes, _SMALL_CODES).all():
        return []
    levels = np.unique(scores)
    if _BIOBANK_FIELD.fullmatch(name):
        return codes.tolist()
    low, high = levels[[0, -1]]
    coded_count, is_continuous = len(values) - len(scores), np.mean(scores % 1 > 0) > 0.8
    # A name such as "delta_power" or "mean_diff" does not make repeated, isolated values real.
    is_isolated = coded_count >= _MIN_REPEAT_COUNT and (is_continuous or 5 * low > high)
    if len(levels) < 2 or (_matches_name(_SIGNED_NAME, name) and not is_isolated):
        return []
    has_signed_scale = np.isin(codes, _SIGNED_SCALE_VALUES).any()
    is_rare = coded_count < _MAX_CODED_FRACTION * len(values)
    if str(id_name).lower() in COHORT_ID_NAMES and is_rare and not has_signed_scale:
        return codes.tolist()
    if values.sum() == 0 or np.array_equal(-codes[::-1], levels[levels > 0]):
        return []  # a contrast
    if not is_categorical and is_lower_tail(values):
        return []
    if has_signed_scale:
        # A scale has a floor if many scores lie at it, or if it is far from 0.
        is_separate = low >= 1 and np.mean(scores <= low + 1) + low / (high - low) >= 0.2
        is_coded = is_continuous or (is_separate and len(scores) > 30)
    else:
        is_coded = high >= 10 or low >= 1 or codes[0] < -1 or bool(np.any(scores % 1))
    return codes.tolist() if is_coded else []


def _find_outlying_codes(values: Values, name: str) -> list[float]:
    """Return the codes that lie far outside the other values."""
    scores = values[~np.isin(values, _OUTLYING_CODES)]
    if not len(scores):
        return []
    candidates, counts = np.unique(values[np.isin(values, _OUTLYING_CODES)], return_counts=True)
    low, high, has_range = scores.min(), scores.max(), len(scores) >= _MIN_ROW_COUNT
    # The largest values of a measurement are not both 777 and 999.
    large_codes = candidates[candidates > max(high, 500)]
    has_several_codes = has_range and len(large_codes) > 1 and np.ptp(large_codes) > 100
    codes = []
    for code, count in zip(candidates.tolist(), counts, strict=True):
        distance = max(low - code, code - high)
        is_repeated = count >= _MIN_REPEAT_COUNT
        if code in _ITEM_CODES:
            is_coded = has_range and code > 6 * max(-low, high) and not np.any(scores % 1)
        elif 500 < code < 10 * low and not is_repeated and _matches_name(_DURATION_NAME, name):
            is_coded = False  # one slow response
        elif not has_range:
            is_coded = distance > 3 * max(-low, high)
        else:
            threshold = (high - low) * (0.25 if is_repeated and abs(code) > 500 else 1)
            is_coded = distance > threshold or code < 0 <= low
            is_coded = is_coded or (has_several_codes and code in large_codes)
        if is_coded:
            codes.append(code)
    return codes


def _find_interior_codes(values: Values) -> list[float]:
    """Return codes that break the scale's step, or are far more frequent than their neighbours."""
    is_candidate = np.isin(values, _INTERIOR_CODES)
    levels, level_counts = np.unique(values[~is_candidate], return_counts=True)
    if len(levels) < _MIN_ROW_COUNT:
        return []
    codes = []
    for code, count in zip(*np.unique(values[is_candidate], return_counts=True), strict=True):
        neighbor_counts = level_counts[np.argsort(np.abs(levels - code))[:_MIN_ROW_COUNT]]
        is_ceiling = 0 < code - levels[-1] < 0.05 * np.ptp(levels)
        is_spike = count > 3 + 4 * neighbor_counts.max() and not is_ceiling
        if is_spike or (count >= _MIN_REPEAT_COUNT and code % 5 and not np.any(levels % 5)):
            codes.append(float(code))
    return codes


def describe_codes(values: Values, codes: list[float]) -> str:
    """Return a clause with the row count of each code, and the range of the other values."""
    counts = (
        f"{code:.10g} in {format_count(int(np.sum(values == code)), 'row')}" for code in codes
    )
    scores = values[~np.isin(values, codes)]
    return (
        f"{' and '.join(counts)}, while its other values run from {np.nanmin(scores):g} to "
        f"{np.nanmax(scores):g}"
    )


def check_missing_codes(
    values: Values, columns: pd.Index, title: str, hint: str = _HINT, id_name: object = None
) -> None:
    """Raise InputError if a column of `values` holds a probable missing code.

    `id_name` is the name of the table's index, which identifies FreeSurfer's or a cohort's table.
    """
    if not values.size:
        return
    minima, maxima = np.fmin.reduce(values), np.fmax.reduce(values)
    may_hold_codes = (np.stack([minima, maxima])[..., None] == _ALL_CODES).any(axis=(0, 2))
    if np.any(maxima >= _INTERIOR_CODES[0]):
        may_hold_codes |= _count_interior_codes(values) >= _MIN_REPEAT_COUNT
    for index in np.flatnonzero(may_hold_codes | (minima == 0)):
        column, name = values[:, index], str(columns[index])
        if zero_count := count_absent_regions(column, name, str(id_name)):
            raise InputError(
                f"{title}, column {name!r}, holds 0 in {format_count(zero_count, 'row')}, which "
                f"FreeSurfer writes for a region that it did not measure. {hint}"
            )
        if may_hold_codes[index] and (codes := find_missing_codes(column, name, id_name)):
            raise InputError(
                f"{title}, column {columns[index]!r}, holds {describe_codes(column, codes)}. {hint}"
            )


def check_table_codes(table: pd.DataFrame, title: str, hint: str = _HINT) -> None:
    """Call `check_missing_codes` on the numeric columns of a data frame."""
    numbers = table.select_dtypes("number")
    values = numbers.to_numpy(float, na_value=np.nan)
    check_missing_codes(values, numbers.columns, title, hint, table.index.names[0])
