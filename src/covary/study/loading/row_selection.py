"""Select the rows of a study's files by `where` and [subset] conditions."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from covary.core.errors import InputError
from covary.core.formatting import suggest_name
from covary.data.columns.labels import normalize_label
from covary.io.columns.type_inference import ColumnParser
from covary.io.subjects.subject_ids import read_subject_ids
from covary.io.subjects.subject_index import Role, SubjectIndex
from covary.io.subjects.visits import has_session_ids, read_session_entities, read_visits
from covary.io.tables.raw_table import Table
from covary.study.data_sections import Condition, OtherThan, Range
from covary.study.loading.column_selection import Column, TableSelection


def evaluate_condition(
    interpreter: ColumnParser, table: Table, column: int, condition: Condition
) -> NDArray[np.bool_]:
    """Return the mask of the rows of `table` whose value in `column` meets `condition`."""
    if isinstance(condition, Range):
        values = interpreter.read_numeric(table, column)
        return (values >= condition.min) & (values <= condition.max)
    labels = interpreter.read_categorical(
        table, column, check_codes=isinstance(condition, OtherThan)
    )
    if isinstance(condition, OtherThan):
        return ~(
            evaluate_condition(interpreter, table, column, condition.other_than) | labels.isna()
        )
    label_by_key = {
        normalize_label(code): name for code, name in table.value_labels.get(column, {}).items()
    }
    label_by_key |= {normalize_label(label): label for label in labels.categories}
    for value in condition:
        if normalize_label(value) not in label_by_key:
            hint = suggest_name(value, labels.categories) if label_by_key else "It is empty."
            raise InputError(
                f"No row has {value!r} in column {table.header[column]!r} of {table.name}. {hint}"
            )
    return labels.isin([label_by_key[normalize_label(value)] for value in condition])


def _format_condition(name: str, condition: Condition) -> str:
    if isinstance(condition, Range):
        return f"{name} is from {condition.min:g} to {condition.max:g}"
    if isinstance(condition, OtherThan):
        return f"{name} is not {' or '.join(condition.other_than)}"
    return f"{name} is {' or '.join(condition)}"


def build_subject_index(
    origin: TableSelection,
    interpreter: ColumnParser,
    subset: Sequence[tuple[Column, Condition]],
    role: Role,
    by_position: bool,
) -> SubjectIndex:
    """Select the rows that meet the section's `where`, and among those the `subset`."""
    table, id_column = origin.table, None if by_position else origin.id_column
    visit_columns = () if by_position else origin.visit_columns
    ids = read_subject_ids(table, id_column, origin.id_pattern, skips_summaries=True)
    visits = read_visits(table, visit_columns)
    is_extracted = origin.id_pattern and not has_session_ids(ids)
    if id_column is not None and is_extracted and not (visits or origin.has_explicit_key):
        visits = read_session_entities(table, id_column)  # id_pattern removed them from the ids
    is_selected = np.ones(len(ids), dtype=bool)
    for column, condition in origin.where:
        is_selected &= evaluate_condition(interpreter, table, column, condition)
    is_in_subset = np.ones(len(ids), dtype=bool)
    for subset_column, condition in subset:
        if subset_column.table is table:
            is_in_subset &= evaluate_condition(interpreter, table, subset_column.index, condition)
    conditions = " and ".join(
        _format_condition(table.header[column], rule) for column, rule in origin.where
    )
    return SubjectIndex(
        table,
        f"{table.name} where {conditions}" if conditions else table.name,
        id_column,
        ids,
        rows=np.flatnonzero(is_selected & is_in_subset).tolist(),
        fallback_rows=np.flatnonzero(is_selected & ~is_in_subset).tolist(),
        role=role,
        visits=visits,
        visit_names=[table.header[column] for column in visit_columns],
        is_visit_selected=any(column in visit_columns for column, _ in origin.where),
        has_explicit_key=origin.has_explicit_key,
        namespaces=[] if by_position else read_visits(table, origin.namespace_columns),
        visit_labels=table.value_labels.get(visit_columns[0], {})
        if len(visit_columns) == 1
        else {},
    )
