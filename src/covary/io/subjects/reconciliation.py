"""Normalise the subject ids and visits that several tables spell differently."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from covary.core.errors import InputError
from covary.core.formatting import format_list
from covary.data.alignment.row_ids import normalize_visit
from covary.io.subjects.namespaces import qualify_ids
from covary.io.subjects.subject_index import SubjectIndex
from covary.io.tables.typed import format_cell

_SEPARATORS = re.compile(r"[-_\s]+")
_BASELINE = re.compile(r"bl|base(line)?|pre|screening")
_NUMBER = re.compile(r"\d+")


def qualify_subjects(indexes: Sequence[SubjectIndex]) -> list[SubjectIndex]:
    """Prefix the ids with their site or family, unless a table lacks it and ids are unique."""
    qualified = [
        replace(index, ids=qualify_ids(index.ids, index.namespaces)) if index.namespaces else index
        for index in indexes
    ]
    namespaced = [index for index in indexes if index.namespaces]
    if len(namespaced) in (0, len(indexes)):
        return qualified
    subjects = set().union(*(index.subjects for index in namespaced))
    compound_ids = set().union(*(index.subjects for index in qualified if index.namespaces))
    for index in indexes:
        if index.namespaces or not index.subjects & subjects:
            continue
        if len(compound_ids) <= len(subjects):
            return list(indexes)
        raise InputError(
            f"{namespaced[0].name} has the same {namespaced[0].id_name!r} for different people, "
            f"but {index.name} does not say to which site or family its subjects belong. Add that "
            f"column to it and list it in `id`, or write its ids like {min(compound_ids)!r}."
        )
    return qualified


def respell_subjects(indexes: Sequence[SubjectIndex]) -> tuple[list[SubjectIndex], list[str]]:
    """Match a table whose ids all differ from the first table's in case or separators only.

    Return the indexes and a note for each respelled table.
    """
    reference, respelled, notes = indexes[0], list(indexes), []
    for position, index in enumerate(indexes):
        if not index.subjects.isdisjoint(reference.subjects):
            continue
        expected, actual = (
            {_SEPARATORS.sub("_", subject.casefold()): subject for subject in item.subjects}
            for item in (reference, index)
        )
        is_injective = (len(expected), len(actual)) == (
            len(reference.subjects),
            len(index.subjects),
        )
        spellings = {actual[key]: expected[key] for key in actual.keys() & expected.keys()}
        if is_injective and spellings:
            ids = [row_id and spellings.get(row_id, row_id) for row_id in index.ids]
            respelled[position] = replace(index, ids=ids)
            old, new = min(spellings.items())
            notes.append(f"{index.name}: Ids such as {old!r} were read as {new!r}.")
    return respelled, notes


def label_visit_codes(indexes: Sequence[SubjectIndex]) -> tuple[list[SubjectIndex], list[str]]:
    """Replace numeric visits with the labels that an SPSS or Stata table gives to those numbers.

    Return the indexes and a note for each relabelled table.
    """
    relabeled, notes = list(indexes), list[str]()
    if (source := next((index for index in indexes if index.visit_labels), None)) is None:
        return relabeled, notes
    labels = {
        normalize_visit(format_cell(code)): text for code, text in source.visit_labels.items()
    }
    label_keys = set(map(normalize_visit, labels.values()))
    for position, index in enumerate(indexes):
        keys = set(index.visit_keys) - {""}
        if index.visit_labels or keys <= label_keys or not keys <= labels.keys():
            continue
        if keys & label_keys:
            raise InputError(
                f"The visits of {index.name} could be either the codes or the value labels "
                f"({format_list(labels.values(), 3)}) of column {format_list(source.visit_names)} "
                f"in {source.name}. Write the visits the same way in both."
            )
        if _may_be_encoded(source.visit_labels):
            continue
        visits: list[tuple[str, ...]] = [
            (labels[key].strip(),) if key else () for key in index.visit_keys
        ]
        relabeled[position] = replace(index, visits=visits)
        notes.append(
            f"{index.name}: Its visit numbers were read with the value labels of {source.name}, "
            f"so {format_list(index.visits[index.visit_keys.index(min(keys))])} is "
            f"{labels[min(keys)]!r}."
        )
    return relabeled, notes


def _may_be_encoded(labels: dict[float, str]) -> bool:
    """Return whether the codes may be alphabetical ranks that are not in chronological order.

    Stata's `encode` and SPSS's AUTORECODE give "post" the code 1 and "pre" the code 2.
    """
    codes, texts = zip(*sorted(labels.items()), strict=True)
    if codes != tuple(range(1, len(codes) + 1)) or list(texts) != sorted(texts):
        return False
    has_baseline = bool(_BASELINE.fullmatch(normalize_visit(texts[0])))
    follow_ups = texts[has_baseline:]
    if has_baseline and len(follow_ups) == 1:
        return False
    times = [list(map(int, _NUMBER.findall(text))) for text in follow_ups]
    has_one_unit = len({_NUMBER.sub("", text) for text in follow_ups}) == 1
    return not (has_one_unit and all(a < b for a, b in pairwise(times)))
