"""Count a subject with several rows once, when deciding what a model file may hold.

A value that is constant over a subject's visits, such as the age at baseline, fills several rows
but describes one person. A large group can be one subject's trials or a site's many subjects, so
it counts as one subject for a value that no other group has, and as many otherwise.
"""

import re

import numpy as np
from numpy.typing import NDArray

from covary.backend.arrays import Floats
from covary.data.alignment.visits import GroupOrigin
from covary.data.views import Views
from covary.linalg.column_chunks import split_columns
from covary.preprocessing.disclosure.single_subject import find_private_features
from covary.preprocessing.disclosure.smoothing import MIN_SUBJECT_COUNT
from covary.samples.levels import Codes

MAX_VISIT_COUNT = 20
"""A group of at most this many rows always counts as one subject."""

_SITE_NAME = re.compile(
    r"(?<![a-z])(site|scanner|cent(er|re)|batch|cohort|hospital|school)s?(id)?(?![a-z])", re.I
)


def has_subject_groups(data: Views) -> bool:
    """Return whether `data` has groups that may be subjects, not parts of one recording."""
    if data.groups is None or data.group_origin is GroupOrigin.ROW_BLOCKS:
        return False
    return not data.is_time_series or data.group_origin is GroupOrigin.IDS


def get_group_codes(data: Views) -> Codes | None:
    """Return each row's group, or None unless there are several groups that may be subjects."""
    if not has_subject_groups(data):
        return None
    groups = data.group_codes()
    return groups if 0 < groups.max() < len(data) - 1 else None


def has_site_groups(data: Views, column_name: object = "") -> bool:
    """Return whether the name of the groups, or of a column that equals them, denotes sites."""
    if data.groups is None or data.group_origin is GroupOrigin.IDS:
        return False
    return all(_SITE_NAME.search(str(name)) for name in data.groups) or bool(
        _SITE_NAME.search(str(column_name))
    )


def count_subjects_by_value(column: Floats, groups: Codes) -> tuple[NDArray[np.intp], Codes]:
    """Return the numbers of rows and of subjects that have each observed value, in sorted order."""
    is_observed = ~np.isnan(column)
    is_large = (np.bincount(groups) > MAX_VISIT_COUNT)[groups := groups[is_observed]]
    _, values, row_counts = np.unique(column[is_observed], return_inverse=True, return_counts=True)
    _, first_rows, pair_sizes = np.unique(
        values * len(column) + groups, return_index=True, return_counts=True
    )
    is_varying = pair_sizes < np.bincount(groups)[groups[first_rows]]
    weights = np.where(is_large[first_rows] & is_varying, pair_sizes, 1)
    subject_counts = np.bincount(values[first_rows], weights).astype(np.intp)
    return row_counts, np.where(np.bincount(values[first_rows]) == 1, 1, subject_counts)


def count_rows_per_subject(column: Floats, groups: Codes) -> Floats:
    """Return, for each entry of the sorted `column`, the rows per subject that have its value."""
    row_counts, subject_counts = count_subjects_by_value(column, groups)
    return np.repeat(row_counts / subject_counts, row_counts)


def find_single_subject_features(data: Views, view: str) -> dict[int, float]:
    """Return `find_private_features` of the rows of `view`, and of its subjects."""
    values = data.arrays[view]
    baselines = find_private_features(values, MIN_SUBJECT_COUNT)
    if (groups := get_group_codes(data)) is None:
        return baselines
    order, is_large = np.argsort(groups, kind="stable"), np.bincount(groups) > MAX_VISIT_COUNT
    if is_large.any() and has_site_groups(data):
        return baselines
    starts = np.unique(groups[order], return_index=True)[1]
    factors = np.sqrt(np.pi + np.arange(len(starts)))[:, None]
    may_be_site = is_large & (data.group_origin is not GroupOrigin.IDS)
    for column_slice in split_columns(*values.shape):
        table = values[order, column_slice]
        minima, maxima = (extremum.reduceat(table, starts) for extremum in (np.fmin, np.fmax))
        # A subject whose value varies gets a summary that ties with no other subject's.
        summaries = maxima + factors * (maxima - minima)
        has_many_subjects = (maxima > minima)[may_be_site].any(axis=0)
        for index, baseline in find_private_features(summaries, MIN_SUBJECT_COUNT).items():
            if not has_many_subjects[index]:
                baselines.setdefault(column_slice.start + index, baseline)
    return baselines
