"""Match data frames whose rows are visits: indexed by subject and visit, or by subject alone."""

import re
from collections import Counter
from collections.abc import Sequence
from hashlib import sha256
from typing import Any

import pandas as pd

from covary.core.errors import InputError
from covary.data.alignment.visits import find_subject_levels, split_longitudinal_id
from covary.data.columns.labels import normalize_label

_VISIT_DIGESTS = "visit_digests"
_MAX_LABEL_COUNT = 20
_SEPARATORS = re.compile(r"^ses-|(?<=[a-z])[-_ ]|[-_ ](?=[a-z])")
_NUMBERED_VISIT_PREFIX = re.compile(r"^(visit|session|wave|timepoint|tp)(?=\d+$)")


def normalize_visit(visit: object) -> str:
    """Return a key that is equal for "ses-01", "Visit 1" and "1".

    BIDS labels have no separators, so "ses-baselineYear1" also equals "baseline_year_1".
    """
    return normalize_label(_NUMBERED_VISIT_PREFIX.sub("", _SEPARATORS.sub("", str(visit).lower())))


def _compute_digest(values: Sequence[object]) -> str:
    return sha256("\n".join(map(str, values)).encode()).hexdigest()[:16]


def record_visits(table: pd.DataFrame, visit_name: str, visits: Sequence[str]) -> None:
    """Store digests of each subject's visits in `table.attrs`, which outlive the visit column."""
    pairs = sorted(zip(table.index, visits, strict=True), key=lambda pair: pair[0])
    table.attrs[_VISIT_DIGESTS] = {
        "column": visit_name,
        "subjects": _compute_digest([subject for subject, _ in pairs]),
        "visits": _compute_digest([visit for _, visit in pairs]),
        "is_constant": len(set(visits)) == 1,
        "labels": sorted(set(visits) - {""})[:_MAX_LABEL_COUNT],
    }


def check_same_visits(first: Any, first_label: str, second: Any, second_label: str) -> None:
    """Raise InputError if `read_table` read different visits for rows that have the same id."""
    a, b = (table.attrs.get(_VISIT_DIGESTS) for table in (first, second))
    if not (a and b) or a["visits"] == b["visits"]:
        return
    if a["column"].lower() != b["column"].lower() and set(a["labels"]).isdisjoint(b["labels"]):
        return
    # Two single visits are paired on purpose, and the digests do not describe a selection of rows.
    if (a["is_constant"] and b["is_constant"]) or a["subjects"] != b["subjects"]:
        return
    if all(_compute_digest(sorted(map(str, t.index))) == a["subjects"] for t in (first, second)):
        raise InputError(
            f"{first_label} and {second_label} have the same subjects, but their files differ in "
            f"{a['column']!r}, so rows of different visits would be paired. Pass "
            f"id={[first.index.name, a['column']]} to read_table to match the visits, or "
            f"id={[first.index.name]} to ignore them."
        )


def align_levels(table: Any, target: pd.Index) -> Any:
    """Return `table` with its index levels in the order of `target`, if they have its names."""
    names, target_names = table.index.names, target.names
    if (
        names == target_names
        or len(set(names)) < len(names)
        or Counter(names) != Counter(target_names)
    ):
        return table
    return table.reorder_levels([names.index(name) for name in target_names])


def respell_visits(table: Any, target: pd.Index) -> Any:
    """Return `table` with the visits of a (subject, visit) index spelled as in `target`."""
    index = table.index
    if not index.nlevels == target.nlevels == 2 or get_subjects(target).name != target.names[0]:
        return table
    visits, target_visits = index.levels[1], target.unique(level=1)
    spellings = {normalize_visit(visit): visit for visit in target_visits}
    respelled = pd.Index([spellings.get(normalize_visit(visit), visit) for visit in visits])
    if len(spellings) < len(target_visits) or respelled.has_duplicates:
        return table
    return table.set_axis(index.set_levels(respelled, level=1))


def convert_index(index: pd.Index, target: pd.Index, allow_subjects: bool) -> pd.Index:
    """Return a (subject, visit) `index` in the form of the ids in `target`.

    That is "sub-01_ses-2", or the subject alone if it is unique or `allow_subjects` is set.
    """
    if index.nlevels == 1 or target.nlevels > 1:
        return index
    joined_ids = pd.Index(["_".join(map(str, key)) for key in index])
    id_by_timepoint = {split_longitudinal_id(str(row_id))[0]: row_id for row_id in target}
    joined_ids = pd.Index([id_by_timepoint.get(row_id, row_id) for row_id in joined_ids])
    if joined_ids.isin(target).any():
        return joined_ids
    subjects = get_subjects(index)
    return subjects if allow_subjects or subjects.is_unique else index


def get_subjects(index: pd.Index) -> pd.Index:
    """Return the level of a MultiIndex that identifies the subject, or else its first level."""
    levels = [index.get_level_values(number) for number in range(index.nlevels)]
    return (find_subject_levels(levels) or levels)[0]
