"""The identity of each row of a table: a subject, or a subject and a visit."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from covary.data.alignment.visits import LONGITUDINAL_INFIX, split_longitudinal_id
from covary.io.subjects.visits import has_session_ids, normalize_visits, split_session_id
from covary.io.tables.raw_table import Table

Role = Literal["view", "outcome", "covariate"]


@dataclass(frozen=True, eq=False)
class SubjectIndex:
    """The ids and visits of all rows of a table, and the rows that a study selects."""

    table: Table
    name: str
    """The table's name, with any condition on its rows."""
    id_column: int | None
    ids: list[str | None]
    rows: list[int]
    fallback_rows: list[int]
    """Rows outside the study's subset. One is kept for an id without a selected row."""
    role: Role
    visits: list[tuple[str, ...]]
    """Empty if the table has no visits."""
    visit_names: list[str]
    """The names of the visit columns; none if the visits are part of the ids."""
    is_visit_selected: bool
    """Whether `where` has a condition on a visit column."""
    has_explicit_key: bool
    """Whether `id` states the visit columns."""
    namespaces: list[tuple[str, ...]]
    """Each row's site or family, if `id` lists one before the subject, and else empty."""
    visit_labels: dict[float, str]
    """The value labels of the visit column, by code."""

    @property
    def id_name(self) -> str | None:
        """The name of the id column."""
        return None if self.id_column is None else self.table.header[self.id_column]

    @cached_property
    def subjects(self) -> set[str]:
        """The ids in all rows."""
        return set(filter(None, self.ids))

    @cached_property
    def visit_keys(self) -> list[str]:
        """Each row's normalised visit."""
        return normalize_visits(self.visits)

    @cached_property
    def visits_by_subject(self) -> dict[str, set[str]]:
        """The normalised visits in the selected rows."""
        visits = defaultdict(set)
        for row in self.rows if self.visits else ():
            if subject := self.ids[row]:
                visits[subject].add(self.visit_keys[row])
        return dict(visits)

    def get_visit_keys(self, rows: Sequence[int]) -> set[str]:
        """Return the distinct normalised visits of `rows`."""
        return {self.visit_keys[row] for row in rows} - {""}


def split_session_ids(indexes: Sequence[SubjectIndex]) -> list[SubjectIndex]:
    """Split ids such as "sub-01_ses-2" into subject and visit.

    If all tables have such ids, they already match and are not split, unless all tables are scans.
    """
    indexes = _expand_timepoint_ids(indexes)
    has_sessions = [has_session_ids(index.ids) for index in indexes]
    if all(has_sessions) and any(index.table.format_name != "scans" for index in indexes):
        return list(indexes)
    return [
        _split_index(index) if is_split else index
        for index, is_split in zip(indexes, has_sessions, strict=True)
    ]


def _expand_timepoint_ids(indexes: Sequence[SubjectIndex]) -> list[SubjectIndex]:
    """Replace "S01_MR2" with "S01_MR2.long.S01" if a table has that FreeSurfer id."""
    parts = {
        row_id: split_longitudinal_id(row_id)
        for index in indexes
        for row_id in index.subjects
        if LONGITUDINAL_INFIX in row_id
    }
    long_ids = {timepoint: row_id for row_id, (timepoint, _) in sorted(parts.items())}
    timepoints = long_ids.keys() - {subject for _, subject in parts.values()}
    return [
        replace(
            index,
            ids=[row_id and long_ids.get(row_id, row_id) for row_id in index.ids],
            visits=[],
            visit_names=[],
            visit_labels={},
        )
        if not timepoints.isdisjoint(index.subjects) and index.subjects.isdisjoint(parts)
        else index
        for index in indexes
    ]


def _split_index(index: SubjectIndex) -> SubjectIndex:
    subjects, visits = zip(*map(split_session_id, index.ids), strict=True)
    return replace(index, ids=list(subjects), visits=index.visits or list(visits))


def align_visit_columns(indexes: Sequence[SubjectIndex]) -> list[SubjectIndex]:
    """Give tables that list the same visit columns in different orders the first one's order."""
    order_by_names: dict[frozenset[str], list[str]] = {}
    aligned_indexes = list(indexes)
    for position, index in enumerate(indexes):
        names = [name.casefold() for name in index.visit_names]
        expected_names = order_by_names.setdefault(frozenset(names), names)
        if names != expected_names:
            order = list(map(names.index, expected_names))
            aligned_indexes[position] = replace(
                index,
                visits=[visit and tuple(visit[i] for i in order) for visit in index.visits],
                visit_names=[index.visit_names[i] for i in order],
            )
    return aligned_indexes
