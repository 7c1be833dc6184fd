"""Check that the ids of two tables identify the same subjects, without suggesting a false match."""

import re
from collections.abc import Collection, Sequence
from itertools import combinations

from covary.core.errors import InputError
from covary.core.formatting import format_count, format_list
from covary.io.hints import format_setting_hint
from covary.io.subjects.subject_ids import (
    FILE_SECTION_LOCATION,
    is_row_counter,
    read_displayed_cells,
)
from covary.io.subjects.subject_index import SubjectIndex

_LABEL_PATTERNS = ("(INV[0-9A-Z]+)", "sub-([0-9A-Za-z]+)")
_NUMBER_PATTERNS = ("0*([0-9]+)", "0*([0-9]+)[^0-9]*$")
_GENERIC_PREFIXES = frozenset(["", "s", "sub", "subj", "subject", "participant", "id"])


def check_ids(indexes: Sequence[SubjectIndex], min_overlap: float) -> None:
    """Raise InputError if the ids of two tables overlap too little, or only by coincidence."""
    for first, second in combinations(indexes, 2):
        _check_record_numbers(first, second)
        _check_record_numbers(second, first)
        _check_spellings(first, second)
        _check_overlap(first, second, min_overlap)


def _check_record_numbers(first: SubjectIndex, second: SubjectIndex) -> None:
    """Raise InputError if `first` is joined by ADNI's `ID`, which numbers a table's rows."""
    if first.id_column is None or (first.id_name or "").lower() != "id":
        return
    if first.table is second.table or not (rid_columns := second.table.find_columns("RID")):
        return
    if first_rid_columns := first.table.find_columns("RID"):
        rids = dict(
            zip(first.ids, read_displayed_cells(first.table, first_rid_columns[0]), strict=True)
        )
        pairs = zip(second.ids, read_displayed_cells(second.table, rid_columns[0]), strict=True)
        if any(rids.get(row_id, rid) != rid for row_id, rid in pairs):
            raise InputError(
                f"Joining {first.table.name} and {second.table.name} by {first.id_name!r} would "
                "pair rows whose 'RID' differs. To join by subject, "
                f"{format_setting_hint('id', 'RID', FILE_SECTION_LOCATION)}"
            )
    elif (
        second.table.find_columns("ID")
        and second.id_column == rid_columns[0]
        and not first.has_explicit_key
        and is_row_counter(first.table, first.id_column)
    ):
        raise InputError(
            f"{second.table.name} has its subjects in 'RID', but {first.table.name} has only "
            f"{first.id_name!r}, which numbers its rows. Add the column 'RID' to it."
        )


def _check_overlap(first: SubjectIndex, second: SubjectIndex, min_overlap: float) -> None:
    shared_count = len(first.subjects & second.subjects)
    smaller_count = min(len(first.subjects), len(second.subjects))
    if shared_count and shared_count >= min_overlap * smaller_count:
        return
    descriptions = (
        f"{a.table.name} (column {a.id_name!r}, {format_count(len(a.subjects), 'id')}) has "
        f"{format_list(sorted(a.subjects - b.subjects)[:3])}"
        for a, b in ((first, second), (second, first))
    )
    amount = f"only {format_count(shared_count, 'subject')}" if shared_count else "no subject"
    message = (
        f"Two files have {amount} in common: {'; '.join(descriptions)}. Name the right column with "
        "`id` in the file's section (or --id)."
    )
    row_counter_indexes = [
        index
        for index in (first, second)
        if index.id_column is not None and is_row_counter(index.table, index.id_column)
    ]
    pattern = find_id_pattern(first.subjects, second.subjects, max(min_overlap, 0.5))
    if pattern and all(index.id_name for index in row_counter_indexes):
        message += (
            f" To extract the id from longer text, {format_setting_hint('id_pattern', pattern)}"
        )
    else:
        message += " To extract the id from longer text, give a regular expression as `id_pattern`."
    # Row numbers overlap with any numeric ids.
    if shared_count and not (row_counter_indexes and first.id_name != second.id_name):
        fraction = int(100 * shared_count / smaller_count) / 100
        message += f" If so few are expected, {format_setting_hint('min_overlap', fraction)}"
    raise InputError(message)


def extract_id(pattern: str, row_id: str) -> str:
    """Return the group of `pattern` in `row_id`, or all of `row_id` if it does not match."""
    return match[1] if (match := re.search(pattern, row_id)) else row_id


def find_id_pattern(first: Collection[str], second: Collection[str], fraction: float) -> str | None:
    """Return a pattern that keeps each table's ids distinct and matches a `fraction` of them."""
    for pattern in (*_LABEL_PATTERNS, *_NUMBER_PATTERNS):
        a, b = ({extract_id(pattern, row_id) for row_id in ids} for ids in (first, second))
        if (len(a), len(b)) != (len(first), len(second)):
            continue
        if pattern in _NUMBER_PATTERNS and _have_different_prefixes(pattern, first, second):
            continue
        if len(a & b) >= fraction * min(len(a), len(b)):
            return pattern
    return None


def _have_different_prefixes(pattern: str, first: Collection[str], second: Collection[str]) -> bool:
    """Return whether `pattern` would make ids such as "patient01" and "control01" equal."""

    def get_prefix(row_id: str) -> str:
        match = re.search(pattern, row_id)
        words = re.findall(r"[^\W_]+", row_id[: match.start()].rpartition("/")[2]) if match else []
        return "".join(word for word in map(str.lower, words) if word not in _GENERIC_PREFIXES)

    prefixes = {extract_id(pattern, row_id): get_prefix(row_id) for row_id in first}
    pairs = ((prefixes.get(extract_id(pattern, row_id)), get_prefix(row_id)) for row_id in second)
    return any(a and b and a != b for a, b in pairs)


def _check_spellings(first: SubjectIndex, second: SubjectIndex) -> None:
    """Raise InputError for ids such as 007 and 7, which may or may not be one person."""

    def normalize_id(subject: str) -> str:
        return re.sub(r"(?<!\d)0+(?=\d)|\.0$", "", subject.lower())

    spellings = {normalize_id(item): item for item in sorted(first.subjects - second.subjects)}
    unmatched_ids = sorted(second.subjects - first.subjects)
    if not (similar_ids := [item for item in unmatched_ids if normalize_id(item) in spellings]):
        return
    hint, pattern = "Write the ids the same way in all files.", "^0*([0-9]+)"
    if all(
        all(item.isdecimal() for item in ids if item[0].isdecimal())
        and len({extract_id(pattern, item) for item in ids}) == len(ids)
        for ids in (first.subjects, second.subjects)
    ) and all(map(str.isdecimal, similar_ids)):
        hint += f" Or, to ignore leading zeros, {format_setting_hint('id_pattern', pattern)}"
    raise InputError(
        f"{first.table.name} has the id {spellings[normalize_id(similar_ids[0])]!r} where "
        f"{second.table.name} has {similar_ids[0]!r} ({len(similar_ids)} such ids). {hint}"
    )
