"""Join tables by subject and, where they have visits, by visit."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from covary.core.errors import InputError
from covary.core.formatting import format_count, format_list
from covary.io.hints import format_setting_hint
from covary.io.subjects.exclusions import ExclusionReason
from covary.io.subjects.id_checks import check_ids
from covary.io.subjects.reconciliation import label_visit_codes, qualify_subjects, respell_subjects
from covary.io.subjects.subject_ids import FILE_SECTION_LOCATION
from covary.io.subjects.subject_index import SubjectIndex, align_visit_columns, split_session_ids
from covary.io.subjects.visit_matching import Entry, match_visits

_VISIT_COLUMN_NAME = re.compile(
    r"visit|viscode|session|event|wave|time_?point|\b(ses|run|time)\b", re.IGNORECASE
)


@dataclass(frozen=True)
class Join:
    """The rows of several tables, aligned by id. An id names a subject, or a subject's visit."""

    common_ids: list[str]
    """The ids in every table, sorted so that the order of rows in the files changes nothing."""
    other_ids: list[str]
    rows: list[NDArray[np.intp]]
    """For each table, its row for each of `common_ids` and then `other_ids`, or -1."""
    excluded: dict[ExclusionReason, list[str]]
    """The other ids, by reason."""
    subject_by_id: dict[str, str]
    """The subject of each id that identifies a visit."""
    notes: list[str]


def join_tables(indexes: Sequence[SubjectIndex], min_overlap: float) -> Join:
    """Align the tables' rows. An id that is in all tables must have one row in each."""
    indexes, id_notes = respell_subjects(split_session_ids(qualify_subjects(indexes)))
    indexes, visit_notes = label_visit_codes(align_visit_columns(indexes))
    check_ids(indexes, min_overlap)
    match = match_visits(indexes, min_overlap)
    id_sets = [{row_id for row_id, _ in match.entries[index]} for index in indexes]
    if not (common_ids := set.intersection(*id_sets)):
        raise InputError(f"No subject is in all of {format_list(index.name for index in indexes)}.")
    row_maps = [_map_rows(index, match.entries[index], common_ids) for index in indexes]
    ids = sorted(common_ids) + sorted(set().union(*row_maps) - common_ids)
    excluded: dict[ExclusionReason, list[str]] = {}
    for index, row_by_id in zip(indexes, row_maps, strict=True):
        for row_id in (row_id for row_id in ids[len(common_ids) :] if row_id not in row_by_id):
            has_other_visit = match.subject_by_id.get(row_id, row_id) in index.visits_by_subject
            suffix = " at the same visit" * has_other_visit
            reason = ExclusionReason("not in {}" + suffix, index.name, "no record of {}" + suffix)
            excluded.setdefault(reason, []).append(row_id)
        table, used_rows = index.table, set(row_by_id.values())
        for row in index.rows:
            lacks_visit = match.subject_by_id and index.visits and not index.visits[row]
            if row not in used_rows and (not index.ids[row] or lacks_visit):
                prefix = f"no {'visit' if index.ids[row] else 'id'} in "
                reason = ExclusionReason(prefix + "{}", table.name, prefix + "the records of {}")
                excluded.setdefault(reason, []).append(f"{table.name} {table.format_location(row)}")
    rows = [np.array([row_by_id.get(row_id, -1) for row_id in ids]) for row_by_id in row_maps]
    excluded = {reason: list(dict.fromkeys(items)) for reason, items in excluded.items()}
    common_count, notes = len(common_ids), id_notes + visit_notes + match.notes
    return Join(ids[:common_count], ids[common_count:], rows, excluded, match.subject_by_id, notes)


def _map_rows(index: SubjectIndex, entries: list[Entry], common_ids: set[str]) -> dict[str, int]:
    """Return each id's row. Rows that share a placeholder such as `no_filename` stay distinct."""
    table, counts = index.table, Counter(row_id for row_id, _ in entries)
    if repeated_ids := [key for key, count in counts.items() if count > 1 and key in common_ids]:
        rows = [row for row_id, row in entries if row_id == repeated_ids[0]]
        raise InputError(
            f"{index.name} has several rows for {format_list(repeated_ids, 3)} in column "
            f"{index.id_name!r} ({format_count(len(repeated_ids), 'id')}; the first on "
            f"{table.row_unit}s {', '.join(map(str, table.line_numbers[rows[:4]]))}). "
            f"{_format_duplicate_id_hint(index, rows)}"
        )
    return {
        row_id
        if counts[row_id] == 1
        else f"{row_id} ({table.name} {table.format_location(row)})": row
        for row_id, row in entries
    }


def _format_duplicate_id_hint(index: SubjectIndex, rows: list[int]) -> str:
    """Return a hint with the settings that distinguish `rows`, which have the same id."""
    table = index.table
    columns = [
        column for column, name in enumerate(table.header) if _VISIT_COLUMN_NAME.search(name)
    ]
    for column in columns[:3]:
        if len(set(cells := table.read_cells(column)[rows].tolist())) == 1:
            continue
        name = table.header[column]
        hint = (
            "To choose one of them, "
            f"{format_setting_hint('where', {name: cells[0].strip()}, FILE_SECTION_LOCATION)}"
        )
        if name in index.visit_names:
            return f"{hint} To use all of them, give the views a visit column too."
        key = [index.id_name, *index.visit_names, name]
        return f"{hint} To use all of them, {format_setting_hint('id', key, FILE_SECTION_LOCATION)}"
    return (
        "Keep one row per id, or choose rows with `where` in the file's section. If the rows are "
        "visits, list the subject's and the visit's column as `id`."
    )
