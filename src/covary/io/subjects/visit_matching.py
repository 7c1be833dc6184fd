"""Decide which rows of several tables belong together when the tables have visits.

A view with one row per subject selects that visit in the other tables. If every view with visits
has several per subject, the study is longitudinal and has one row per subject and visit.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from covary.core.errors import InputError
from covary.core.formatting import format_count, format_list
from covary.io.hints import format_setting_hint
from covary.io.subjects.subject_ids import FILE_SECTION_LOCATION
from covary.io.subjects.subject_index import SubjectIndex

Entry = tuple[str, int]
"""The id of a row of the joined data, and the table's row for it."""


@dataclass
class VisitMatch:
    """The rows that each table contributes to the join."""

    entries: dict[SubjectIndex, list[Entry]]
    subject_by_id: dict[str, str] = field(default_factory=dict)
    """The subject of each id that identifies a subject and a visit."""
    notes: list[str] = field(default_factory=list)


def match_visits(indexes: Sequence[SubjectIndex], min_overlap: float) -> VisitMatch:
    """Give the same id to rows of the same subject and, where tables have visits, visit."""
    match = VisitMatch({index: _list_subject_entries(index) for index in indexes})
    views = [index for index in indexes if index.visits and index.role == "view"]
    if not views:
        return match
    subjects = set.intersection(*(index.subjects for index in indexes))
    long_indexes = [index for index in indexes if _count_repeated_subjects(index, subjects)]
    reference = next((view for view in views if view not in long_indexes), views[0])
    matched_indexes = [reference]
    for index in indexes:
        if index is reference or not index.visits:
            continue
        if index in long_indexes or _requires_same_visit(index, reference):
            _check_visit_overlap(reference, index, min_overlap)
            matched_indexes.append(index)
        elif reference not in long_indexes:
            match.notes += _describe_other_visits(reference, index)
    if reference in long_indexes:
        _check_views_have_visits(indexes, matched_indexes, subjects)
        _match_all_visits(match, matched_indexes)
    else:
        for index in matched_indexes[1:]:
            match.entries[index] = _list_same_visit_entries(index, reference)
    return match


def _list_entries(index: SubjectIndex, get_ids: Callable[[str, int], Iterable[str]]) -> list[Entry]:
    """List the selected rows under `get_ids(subject, row)`, and one fallback row for other ids."""

    def expand_rows(rows: list[int]) -> list[Entry]:
        pairs = ((subject, row) for row in rows if (subject := index.ids[row]))
        return [(row_id, row) for subject, row in pairs for row_id in get_ids(subject, row)]

    entries = expand_rows(index.rows)
    selected_ids = {row_id for row_id, _ in entries}
    fallback_entries = dict(reversed(expand_rows(index.fallback_rows))).items()
    return entries + [entry for entry in fallback_entries if entry[0] not in selected_ids]


def _list_subject_entries(index: SubjectIndex) -> list[Entry]:
    return _list_entries(index, lambda subject, _: (subject,))


def _count_repeated_subjects(index: SubjectIndex, subjects: set[str]) -> int:
    return sum(
        len(visits) > 1 and key in subjects for key, visits in index.visits_by_subject.items()
    )


def _requires_same_visit(index: SubjectIndex, reference: SubjectIndex) -> bool:
    """Return whether a table with one row per subject must have the visit of `reference`.

    It need not if it holds covariates of a single visit, such as baseline demographics, or if the
    study evidently relates different visits.
    """
    if (
        index.role == "covariate"
        and len(index.get_visit_keys(index.rows + index.fallback_rows)) < 2
    ):
        return False
    is_longitudinal = any(len(visits) > 1 for visits in reference.visits_by_subject.values())
    if index.is_visit_selected and reference.is_visit_selected and not is_longitudinal:
        return False
    return bool(index.get_visit_keys(index.rows) & reference.get_visit_keys(reference.rows))


def _describe_visits(index: SubjectIndex) -> str:
    labels = sorted({"_".join(index.visits[row]) for row in index.rows} - {""})
    source = f"column {format_list(index.visit_names)}" if index.visit_names else "its ids"
    return f"{index.name} has {format_list(labels, 3) or 'nothing'} in {source}"


def _describe_other_visits(reference: SubjectIndex, index: SubjectIndex) -> list[str]:
    """Return a note if rows of different visits are joined and the study does not specify that."""
    visits, reference_visits = (item.get_visit_keys(item.rows) for item in (index, reference))
    if index.is_visit_selected or not visits or not reference_visits or visits == reference_visits:
        return []
    return [
        f"{_describe_visits(reference)} and {_describe_visits(index)}, so they are joined by "
        "subject alone."
    ]


def _check_visit_overlap(first: SubjectIndex, second: SubjectIndex, min_overlap: float) -> None:
    """Raise InputError if the tables have the same visit for too few of their common subjects."""
    pairs = [
        (visits, second.visits_by_subject[subject])
        for subject, visits in first.visits_by_subject.items()
        if subject in second.visits_by_subject
    ]
    match_count = sum(bool(a & b) or {""} in (a, b) for a, b in pairs)
    if not pairs or (match_count and match_count >= min_overlap * len(pairs)):
        return
    hint = format_setting_hint("min_overlap", int(100 * match_count / len(pairs)) / 100)
    raise InputError(
        f"Two files have the same visit for {match_count:,} of their {len(pairs):,} common "
        f"subjects: {_describe_visits(first)}; {_describe_visits(second)}. Write the visits the "
        "same way in both, or choose each file's visit with `where` in its section."
        + (f" If so few are expected, {hint}" if match_count else "")
    )


def _list_same_visit_entries(index: SubjectIndex, reference: SubjectIndex) -> list[Entry]:
    """List the rows of `index` whose visit is that of the subject in `reference`."""
    expected_visits = {
        subject: reference.visit_keys[row] for subject, row in _list_subject_entries(reference)
    }

    def get_ids(subject: str, row: int) -> list[str]:
        visits = index.visits_by_subject.get(subject, {index.visit_keys[row]})
        expected = expected_visits.get(subject, min(visits))
        is_unspecified = len(visits) == 1 and not (expected and index.visit_keys[row])
        return [subject] if is_unspecified or index.visit_keys[row] == expected else []

    return _list_entries(index, get_ids)


def _check_views_have_visits(
    indexes: Sequence[SubjectIndex], matched_indexes: Sequence[SubjectIndex], subjects: set[str]
) -> None:
    """Raise InputError before a view's single row is paired with every visit by default."""
    long_view = matched_indexes[0]
    for index in indexes:
        if index.role != "view" or index in matched_indexes:
            continue
        if index.has_explicit_key or long_view.has_explicit_key:
            continue
        subject_count = format_count(_count_repeated_subjects(long_view, subjects), "subject")
        selection_hint = "narrow the pattern of its files."
        key = [index.id_name]
        if long_view.visit_names:
            first_visit = next(filter(None, (long_view.visits[row] for row in long_view.rows)))
            selection_hint = format_setting_hint(
                "where", {long_view.visit_names[0]: first_visit[0]}, FILE_SECTION_LOCATION
            )
            key = [long_view.id_name, *long_view.visit_names]
        key_index = long_view if long_view.visit_names else index
        raise InputError(
            f"{long_view.name} has several rows for {subject_count} "
            f"({_describe_visits(long_view)}), but "
            f"{index.name} does not say to which visit its rows belong. To choose one visit, "
            f"{selection_hint} To pair every visit with the subject's one row, "
            f"{format_setting_hint('id', key, f'in the section of {key_index.table.name}')}"
        )


def _match_all_visits(match: VisitMatch, matched_indexes: Sequence[SubjectIndex]) -> None:
    """Give each subject and visit an id, and repeat the rows of the other tables for each visit."""
    labels: dict[str, str] = {}
    for index in matched_indexes:
        for key, visit in sorted(set(zip(index.visit_keys, index.visits, strict=True))):
            labels.setdefault(key, "_".join(visit))
    ids_by_subject = defaultdict(set)
    for index in matched_indexes:

        def get_ids(subject: str, row: int, keys: list[str] = index.visit_keys) -> list[str]:
            return [f"{subject}_{labels[keys[row]]}"] if keys[row] else []

        match.entries[index] = _list_entries(index, get_ids)
        for row_id, row in match.entries[index]:
            match.subject_by_id[row_id] = subject = index.ids[row] or ""
            ids_by_subject[subject].add(row_id)
    for index in [index for index in match.entries if index not in matched_indexes]:
        match.entries[index] = _list_entries(
            index, lambda subject, _: ids_by_subject.get(subject, {subject})
        )
        match.notes.append(f"{index.name}: Each subject's row is used for all of their visits.")
