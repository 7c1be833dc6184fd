"""Find the levels of categorical features that too few subjects have for a model file to name."""

from collections import Counter
from collections.abc import Hashable, Mapping

import numpy as np
from numpy.typing import ArrayLike

from covary.backend.arrays import Floats
from covary.data.alignment.visits import GroupOrigin
from covary.data.columns.categories import get_source_column
from covary.data.views import Views
from covary.preprocessing.disclosure.repeated_rows import (
    MAX_VISIT_COUNT,
    get_group_codes,
    has_site_groups,
    has_subject_groups,
)
from covary.preprocessing.disclosure.smoothing import MIN_SUBJECT_COUNT


def find_rare_levels(data: Views, view: str) -> list[int]:
    """Return the indicator features of levels that fewer than `MIN_SUBJECT_COUNT` subjects have."""
    if not (indicator_features := _list_indicator_features(data, view)):
        return []
    groups = get_group_codes(data)
    groups = np.arange(len(data)) if groups is None else groups
    group_sizes, indices = np.bincount(groups), []
    for index in indicator_features:
        member_counts = np.bincount(groups, data.arrays[view][:, index] == 1)
        if _is_rare_level(data, data.columns[view][index], member_counts, group_sizes):
            indices.append(index)
    return indices


class LevelCounter:
    """Apply `find_rare_levels` to chunks of rows, among which a subject's rows may be spread."""

    def __init__(self, first_chunk: Views) -> None:
        self._template, self._row_count = first_chunk[:1], 0
        self._member_counts = {
            (view, index): Counter[Hashable]()
            for view in first_chunk.names
            for index in _list_indicator_features(first_chunk, view)
        }
        """By indicator feature, the rows of each group that have the level, while it is rare."""
        self._group_sizes = Counter[Hashable]()

    def add_chunk(self, chunk: Views, arrays: Mapping[str, Floats]) -> None:
        """Count the rows of `chunk`, whose features are `arrays` in the first chunk's order."""
        if not self._member_counts:
            return
        labels = self._list_group_labels(chunk)
        self._row_count += len(chunk)
        if chunk.groups is not None and chunk.group_origin is GroupOrigin.ARGUMENT:
            self._group_sizes.update(labels)
        for (view, index), counts in list(self._member_counts.items()):
            counts.update(labels[row] for row in np.flatnonzero(arrays[view][:, index] == 1))
            if len(counts) >= MIN_SUBJECT_COUNT:
                del self._member_counts[view, index]

    def find_rare_levels(self, view: str) -> list[int]:
        """Return the indicator features of the rare levels in all chunks so far."""
        return [
            index
            for (name, index), counts in self._member_counts.items()
            if name == view
            and _is_rare_level(
                self._template,
                self._template.columns[view][index],
                list(counts.values()),
                [self._group_sizes[label] for label in counts],
            )
        ]

    def _list_group_labels(self, chunk: Views) -> list[Hashable]:
        """Return a label for each row that denotes the same group in every chunk."""
        if chunk.groups is not None and has_subject_groups(chunk):
            return list(chunk.groups.itertuples(index=False, name=None))
        if (
            chunk.index.dtype.kind == "O" and not chunk.is_time_series
        ):  # an id can recur in a later chunk
            return [(label,) for label in chunk.index]
        return list(range(self._row_count, self._row_count + len(chunk)))


def _list_indicator_features(data: Views, view: str) -> list[int]:
    if view in data.spaces or data.columns[view].dtype.kind in "iuf":
        return []
    names = data.columns[view].tolist()
    return [index for index, name in enumerate(names) if get_source_column(name) is not None]


def _is_rare_level(
    data: Views, name: object, member_counts: ArrayLike, group_sizes: ArrayLike
) -> bool:
    """Return whether the level `name` is rare, if `member_counts` rows of each group have it."""
    counts, sizes = np.asarray(member_counts), np.asarray(group_sizes)
    is_site = (sizes > MAX_VISIT_COUNT) & (data.group_origin is not GroupOrigin.IDS)
    if not has_site_groups(data, name) and np.count_nonzero(counts) == 1:
        is_site &= counts < sizes
    return bool(0 < np.where(is_site, counts, counts > 0).sum() < MIN_SUBJECT_COUNT)
