"""Remove a categorical confound with many levels through its level means.

The fit equals that with one indicator column for each level. If resampling never splits a level,
the means need not be removed again from a resample.
"""

from collections.abc import Mapping
from copy import copy
from typing import Any

import numpy as np
import pandas as pd
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from covary.data.confound_terms import Factor, Term, get_absorbed_name
from covary.data.views import Views
from covary.preprocessing.confounds.coding import ConfoundCoding
from covary.preprocessing.confounds.formula import is_in_formula
from covary.samples.levels import Codes, center_within, regress_within

MAX_INDICATOR_COUNT = 100
"""A confound with more levels is absorbed."""
MAX_SPLIT_INDICATOR_COUNT = 300
"""If resamples split the levels, indicators are faster than absorbing up to this many anew."""
_MIN_GROUPS_PER_STRATUM = 5
_MAX_GROUP_FRACTION = 0.05
"""With a larger fraction of the rows in one group, resampling whole groups would lose power."""


def build_absorption_terms(level_counts: Mapping[Any, int]) -> tuple[Term, ...]:
    """Return the term that absorbs the confound of the most levels, if it has too many."""
    if max(level_counts.values(), default=0) <= MAX_INDICATOR_COUNT:
        return ()
    return (Term((Factor(max(level_counts, key=level_counts.__getitem__), "absorbed", ()),)),)


def select_absorption(data: Views) -> Views:
    """Return `data` with a term that absorbs each view's confound of the most levels, if any."""
    terms_by_view = dict(drop_absorption(data).terms or {})
    for view, frame in data.confounds.items():
        level_counts = {
            name: column.nunique()
            for name, column in frame.items()
            if column.dtype == "category"
            and len(column.cat.categories) > MAX_INDICATOR_COUNT
            and not is_in_formula(name, data.formulas.get(view))
        }
        if terms := build_absorption_terms(level_counts):
            terms_by_view[view] = (*terms, *terms_by_view.get(view, ()))
    return data.with_terms(terms_by_view)


def drop_absorption(data: Views) -> Views:
    """Return `data` such that every categorical confound is coded by indicator columns."""
    if data.terms is None:
        return data
    return data.with_terms(
        {view: tuple(t for t in terms if not t.is_absorption) for view, terms in data.terms.items()}
    )


def get_level_codes(data: Views, view: str) -> Codes | None:
    """Return each row's level of the view's absorbed confound, numbered from 0, or None."""
    if (name := get_absorbed_name(data.get_terms(view))) is None:
        return None
    return pd.factorize(data.confounds[view][name], sort=True, use_na_sentinel=False)[0]


def count_absorbed_dof(data: Views, view: str) -> int:
    """Return the degrees of freedom of the view's absorbed confound, beyond the intercept."""
    codes = get_level_codes(data, view)
    return 0 if codes is None else int(codes.max(initial=0))


def has_costly_indicators(data: Views) -> bool:
    """Return whether an absorbed confound should stay so, even if resamples split its levels."""
    return any(count_absorbed_dof(data, view) >= MAX_SPLIT_INDICATOR_COUNT for view in data.names)


def is_nested(inner_codes: Codes, outer_codes: Codes) -> bool:
    """Return whether all rows with the same inner code have the same outer code."""
    outer_by_inner = np.empty(inner_codes.max(initial=0) + 1, np.intp)
    outer_by_inner[inner_codes] = outer_codes
    return np.array_equal(outer_by_inner[inner_codes], outer_codes)


def list_level_codes(data: Views) -> list[Codes]:
    """Return the `get_level_codes` of the views that have an absorbed confound."""
    return [codes for view in data.names if (codes := get_level_codes(data, view)) is not None]


def has_split_levels(data: Views) -> bool:
    """Return whether an absorbed level spans several groups, so that resamples may split it."""
    if not (partitions := list_level_codes(data)):
        return False
    groups, rows = data.group_codes(), data.get_complete_confound_mask()
    return not all(is_nested(codes[rows], groups[rows]) for codes in partitions)


def center_scores(data: Views, view: str, scores: np.ndarray) -> np.ndarray:
    """Return `scores` of the rows of `data` minus the means of the view's absorbed levels."""
    codes = get_level_codes(data, view)
    return scores if codes is None else center_within(scores, codes)


def remove_absorbed(data: Views) -> Views:
    """Return equivalent data without an absorbed confound, for code that uses `ConfoundBases`.

    The views that had one hold residuals, and their confounds are coded and centered within levels.
    """
    frames: dict[object, pd.DataFrame] = {}
    arrays = {}
    for view, values in data.arrays.items():
        if (codes := get_level_codes(data, view)) is None:
            continue
        if (key := data.get_confound_key(view)) not in frames:
            frame = data.confounds[view]
            coded = ConfoundCoding.from_confounds(
                frame, data.formulas.get(view), data.get_terms(view)
            ).encode_confounds(frame)
            frames[key] = pd.DataFrame(center_within(coded, codes), data.index)
        arrays[view] = regress_within(values, frames[key].to_numpy(), codes)[0]
    if not arrays:
        return data
    result = data.with_values(arrays)
    result.confounds = data.confounds | {
        view: frames[data.get_confound_key(view)] for view in arrays
    }
    result.formulas = {view: text for view, text in data.formulas.items() if view not in arrays}
    return result.with_terms({**(data.terms or {}), **dict.fromkeys(arrays, ())})


def has_small_strata(data: Views, group_count: int | np.integer) -> bool:
    """Return whether `group_count` independent groups are too few to be split within strata."""
    return bool(group_count < _MIN_GROUPS_PER_STRATUM * (data.get_stratum_codes().max() + 1))


def group_absorbed_levels(data: Views) -> Views:
    """Return `data` with groups such that each absorbed level lies within one group.

    If such groups would be too large, or the rows are time points, the absorption is dropped.
    """
    if not (partitions := list_level_codes(data)):
        return data
    groups, is_complete = data.group_codes(), data.get_complete_confound_mask()
    for codes in partitions:
        # Groups and levels are the nodes of a graph, in which each row is an edge.
        edges = groups[is_complete], len(data) + codes[is_complete]
        graph = coo_array((np.ones(len(edges[0])), edges), (2 * len(data),) * 2)
        groups = connected_components(graph, directed=False)[1][groups]
    sizes = np.bincount(groups)
    is_merged = np.count_nonzero(sizes) < len(data.get_group_strata())
    if data.is_time_series or (is_merged and sizes.max() > _MAX_GROUP_FRACTION * len(data)):
        return drop_absorption(data)
    grouped = copy(data)
    if is_merged:
        grouped.groups = pd.DataFrame({"level": groups}, data.index)
    if has_small_strata(data, np.count_nonzero(sizes)):
        grouped.strata = None  # they are among the confounds, and too small to be split
    return grouped
