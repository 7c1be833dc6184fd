"""Check files that are joined row by row against the ids and visits that they have."""

from collections.abc import Sequence
from itertools import combinations

from covary.core.errors import InputError
from covary.core.formatting import format_list
from covary.io.subjects.id_checks import extract_id, find_id_pattern
from covary.io.subjects.namespaces import qualify_ids
from covary.io.subjects.subject_ids import read_subject_ids
from covary.io.subjects.visits import normalize_visits, read_visits
from covary.study.loading.column_selection import TableSelection

Ids = list[str | None]


def check_row_order(origins: Sequence[TableSelection]) -> None:
    """Raise InputError if the files' lengths, ids or visits contradict a join by position."""
    if len({len(origin.table.line_numbers) for origin in origins}) > 1:
        counts = ", ".join(
            dict.fromkeys(
                f"{item.table.name} has {len(item.table.line_numbers)}" for item in origins
            )
        )
        raise InputError(f"Files joined by position need the same number of rows: {counts}.")
    ids = _read_ids(origins)
    # R's row names may be numbers.
    unnamed_tables = [origin.table for origin in origins if not origin.table.header[0]]
    row_names = {table.name: read_subject_ids(table, 0) for table in unnamed_tables}
    if len(row_names) > 1 and len(set(map(frozenset, row_names.values()))) == 1:
        ids |= row_names
    for (first, first_ids), (second, second_ids) in combinations(ids.items(), 2):
        if _have_different_order(first_ids, second_ids):
            raise InputError(
                f"{first} and {second} list their ids in different orders, so they cannot be "
                "joined by position. Leave that setting out."
            )
    for pair in combinations([origin for origin in origins if origin.visit_columns], 2):
        _check_visit_order(*pair)


def _read_ids(origins: Sequence[TableSelection]) -> dict[str, Ids]:
    """Return each table's ids, with their namespace if every table has one."""
    origins = [origin for origin in origins if origin.id_column is not None]
    is_qualified = all(origin.namespace_columns for origin in origins)
    return {origin.table.name: _read_subjects(origin, is_qualified) for origin in origins}


def _read_subjects(origin: TableSelection, is_qualified: bool) -> Ids:
    ids = read_subject_ids(origin.table, origin.id_column, origin.id_pattern)
    namespaces = read_visits(origin.table, origin.namespace_columns if is_qualified else ())
    return qualify_ids(ids, namespaces)


def _have_different_order(first: Ids, second: Ids) -> bool:
    """Return whether the lists hold the same subjects, in any spelling, in different rows."""
    first_ids, second_ids = set(filter(None, first)), set(filter(None, second))
    if first == second or first_ids & second_ids:
        return first != second
    pattern = find_id_pattern(first_ids, second_ids, 1)
    return pattern is not None and any(
        extract_id(pattern, a or "") != extract_id(pattern, b or "")
        for a, b in zip(first, second, strict=True)
    )


def _check_visit_order(first: TableSelection, second: TableSelection) -> None:
    first_visits, second_visits = (
        normalize_visits(read_visits(item.table, item.visit_columns)) for item in (first, second)
    )
    if not (set(first_visits) & set(second_visits)) - {""}:
        return
    for row, (a, b) in enumerate(zip(first_visits, second_visits, strict=True)):
        if a and b and a != b:
            names = format_list(first.table.header[column] for column in first.visit_columns)
            raise InputError(
                f"{first.table.name} and {second.table.name} differ in {names} (see "
                f"{first.table.format_location(row)}), so they cannot be joined by position. Leave "
                "that setting out to join them by subject and visit."
            )


def find_repeated_subjects(origins: Sequence[TableSelection]) -> dict[str, str]:
    """Return the subject of each numbered row, if several subjects have several rows."""
    for origin in [item for item in origins if item.namespace_columns] or origins:
        if origin.id_column is None:
            continue
        subjects = _read_subjects(origin, is_qualified=True)
        row_ids = read_subject_ids(origin.table, None)
        pairs = {a: b for a, b in zip(row_ids, subjects, strict=True) if a and b}
        if 1 < len(set(pairs.values())) < len(pairs):
            return pairs
    return {}
