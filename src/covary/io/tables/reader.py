"""`read_table`, which reads a table file into a data frame."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import compress
from typing import Any, Literal

import numpy as np
import pandas as pd

from covary.core.diagnostics import emit_warning
from covary.core.errors import InputError
from covary.core.formatting import format_count, format_list
from covary.core.validation import validate_choice
from covary.data.alignment.row_ids import record_visits
from covary.io.columns.recoding import CellValue
from covary.io.columns.selection import format_column_suggestion, select_columns
from covary.io.columns.type_inference import AmbiguousColumnError, ColumnParser
from covary.io.files import expand_home_directory, is_path, split_path_fragment
from covary.io.hints import use_python_hints
from covary.io.subjects.namespaces import qualify_ids
from covary.io.subjects.subject_ids import (
    IdNames,
    check_id_pattern_matches,
    find_id_candidates,
    find_namespace_columns,
    get_subject_name,
    is_explicit_key,
    may_have_integer_ids,
    read_displayed_cells,
    read_subject_ids,
    suggest_id_column,
)
from covary.io.subjects.visits import find_visit_columns, normalize_visits, read_visits
from covary.io.tables import vest
from covary.io.tables.delimited import DelimitedTable
from covary.io.tables.formats import open_table
from covary.io.tables.header import NO_HEADER_NOTE, HeaderOption
from covary.io.tables.raw_table import Table, is_missing_marker
from covary.io.tables.typed import format_cell

_LONG_INTEGER, _ZERO_PADDED_INTEGER = re.compile(r"\s*\d{16,}\s*"), re.compile(r"\s*0\d+\s*")
_GROUP_COLUMN_NAME = re.compile(r"id$|fam", re.IGNORECASE)
_MAX_FRAGMENT_COUNT = 50
"""More columns are copied into one array, since pandas warns about a fragmented frame."""


def read_table(
    path: str | os.PathLike[str],
    columns: str | Iterable[str] | None = None,
    *,
    id: str | Sequence[str] | Literal[False] | None = None,
    id_pattern: str | None = None,
    missing: CellValue | Iterable[CellValue] = (),
    replace: Mapping[Any, CellValue] | None = None,
    categorical: str | Iterable[str] = (),
    decimal: Literal[".", ","] | None = None,
    header: HeaderOption = None,
    sheet: str | None = None,
    labels: bool = True,
) -> pd.DataFrame:
    """Read delimited text (gzipped or not), Excel, Parquet, SPSS, Stata, NumPy, MATLAB or FSL.

    The index holds the subject ids, as text, if the file has an unambiguous id column. Numbers are
    floats; missing values are NaN. The index has a level for the visit if `id` lists one, or if
    subjects have several visits and `columns` omits the visit column.

    An ambiguous column, with `89+` among ages or -9999 among scores, raises an error if `columns`
    selects it. Otherwise it is returned unchanged, with a warning, and `Views` raises an error if
    it is used as a numeric column.

    Parameters
    ----------
    columns : names or patterns such as "*_thickness", in any letter case
        By default all. Selecting columns makes a large file much faster to read.
    id : str, list of str or False
        The subject's column, or the columns of the subject and the visit. False for none. A site
        or family before the subject, as in ["site", "subject"], is part of the subject's id.
    id_pattern : str
        A regular expression that extracts the subject's id from longer text.
    missing : values that mean missing
        "age=99" applies to one column.
    replace : dict
        Replacements for cell values, such as {"89+": 89}.
    categorical : names or patterns
        Columns whose numbers are codes.
    decimal, header
        The decimal mark, and whether there is a header or on which line, if they cannot be
        inferred from the file.
    sheet : str
        A workbook's sheet, or a variable of a .mat or .npz file.
    labels : bool
        Whether a fully labelled SPSS or Stata column returns its value labels or its codes.

    Examples
    --------
    >>> import tempfile
    >>> from pathlib import Path
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     _ = Path(directory, "people.csv").write_text("eid;age\\n007;31,5\\n008;89+\\n")
    ...     read_table(Path(directory, "people.csv"), replace={"89+": 89})["age"].to_dict()
    {'007': 31.5, '008': 89.0}
    """
    validate_choice("decimal", decimal, [None, ".", ","])
    if not is_path(path):
        raise InputError(f"read_table takes the path of a file, not {type(path).__name__}.")
    if not isinstance(sheet, str | None):
        raise InputError(f"sheet must be a name, not {sheet!r}.")
    id_names = _validate_id_names(id)
    file, fragment = split_path_fragment(expand_home_directory(path))
    with use_python_hints():
        table = open_table(file, sheet or fragment, header)
        interpreter = ColumnParser(_to_string_list(missing), replace or {}, decimal)
        id_index, id_candidate_columns = (
            (None, [])
            if id is False
            else _resolve_id_column(table, id_names, is_strict=columns is not None)
        )
        visit_columns = find_visit_columns(table, id_index, id_names)
        namespace_columns = find_namespace_columns(table, id_names)
        has_explicit_key = is_explicit_key(id_names)
        selected_columns = [
            column_index
            for column_index in range(len(table.header))
            if column_index not in (id_index, *namespace_columns)
        ]
        if columns is not None:
            selected_columns = _select_columns(_to_string_list(columns), table, id_index)
        if has_explicit_key:
            selected_columns = [
                column for column in selected_columns if column not in visit_columns
            ]
        categorical_columns = set(_select_columns(_to_string_list(categorical), table, id_index))
        verbatim_columns = {
            p for p in selected_columns if p in id_candidate_columns or _is_identifier(table, p)
        }
        text_columns = (
            categorical_columns | verbatim_columns | (set() if id_index is None else {id_index})
        )
        interpreter.load_columns(
            table,
            [column_index for column_index in selected_columns if column_index not in text_columns],
            text_columns | {*visit_columns, *namespace_columns} - {*selected_columns},
        )

        index = _build_index(table, id_index, id_pattern, namespace_columns)
        values, ambiguity_messages = [], {}
        for column_index in selected_columns:
            try:
                values.append(
                    _read_column(
                        interpreter,
                        table,
                        column_index,
                        categorical_columns,
                        verbatim_columns,
                        labels,
                    )
                )
            except AmbiguousColumnError as error:
                if columns is not None:
                    raise
                ambiguity_messages[table.header[column_index]] = str(error)
                parsed_values = error.values
                values.append(
                    _read_verbatim_column(interpreter, table, column_index)
                    if parsed_values is None
                    else parsed_values
                )
    if header is None and NO_HEADER_NOTE in table.notes:
        emit_warning(f"{table.name}: {NO_HEADER_NOTE} To say so, pass header=False.")
    if id_candidate_columns:
        emit_warning(_format_ambiguous_id_message(table, id_candidate_columns))
    if ambiguity_messages:
        first_message = next(iter(ambiguity_messages.values()))
        emit_warning(
            "Ambiguous columns were left unchanged and cannot be analysed: "
            f"{format_list(ambiguity_messages)}. {first_message}"
        )
    for message in interpreter.describe_absent_regions():
        emit_warning(f"{table.name}: {message}")
    names = _deduplicate_names([table.header[column_index] for column_index in selected_columns])
    frame = pd.DataFrame(
        dict(zip(names, values, strict=True)), index, copy=len(names) > _MAX_FRAGMENT_COUNT
    )
    has_id = index.notna()
    if not has_id.all():
        row_count = format_count(int((~has_id).sum()), "row")
        first_row = table.format_location(int(has_id.argmin()))
        emit_warning(f"{table.name}: Skipped {row_count} without a subject's id (see {first_row}).")
        frame = frame[has_id]
    if not visit_columns:
        return frame
    visits = list(compress(normalize_visits(read_visits(table, visit_columns)), has_id))
    is_long = len(set(zip(frame.index, visits, strict=True))) > frame.index.nunique()
    if has_explicit_key or (is_long and set(visit_columns).isdisjoint(selected_columns)):
        levels = [_read_index_level(table, column, labels)[has_id] for column in visit_columns]
        return frame.set_index(levels, append=True)
    record_visits(frame, table.header[visit_columns[0]], visits)
    return frame


def _read_index_level(table: Table, column: int, uses_labels: bool) -> pd.Index:
    has_codes = column in table.value_labels and not uses_labels
    cells = table.read_cells(column).tolist() if has_codes else read_displayed_cells(table, column)
    return pd.Index(cells, name=table.header[column])


def _validate_id_names(names: object) -> IdNames:
    """Return the `id` argument as a name, a list of names or None."""
    if isinstance(names, str):
        return names
    if names is None or isinstance(names, bool):
        return None
    if not (isinstance(names, Sequence) and names and all(isinstance(n, str) for n in names)):
        raise InputError(f"id must be a column name, a list of names or False, not {names!r}.")
    return list(names)


def read_raw_columns(path: str | os.PathLike[str], names: list[str]) -> dict[str, pd.Series]:
    """Return the columns `names` of a text file as strings, without parsing numbers or missing
    values.
    """
    file, fragment = split_path_fragment(expand_home_directory(path))
    if not names or not isinstance(table := open_table(file, fragment), DelimitedTable):
        return {}
    index_by_name = {
        name: index for index, name in enumerate(_deduplicate_names(table.header)) if name in names
    }
    table.load_columns(text_columns=index_by_name.values())
    return {
        name: pd.Series(table.read_cells(i).tolist()).str.strip()
        for name, i in index_by_name.items()
    }


def _resolve_id_column(
    table: Table, names: IdNames, is_strict: bool
) -> tuple[int | None, list[int]]:
    """Return (index of the id column, []), or (None, candidate indices) if it is undetermined.

    Tables without an id column are matched by position, so if `is_strict`, unresolved candidates
    raise InputError.
    """
    for name in _to_string_list(names):
        if table.find_column(name) is None:
            raise InputError(
                f"There is no id column {name!r} in {format_column_suggestion(name, [table])}"
            )
    if (subject_name := get_subject_name(names)) is not None:
        return table.find_column(subject_name), []
    if len(candidates := find_id_candidates(table)) == 1:
        return candidates[0], []
    if (
        not candidates
        and may_have_integer_ids(table)
        and table.format_name not in ("NumPy", "MATLAB", vest.FORMAT_NAME)
    ):
        candidates = [0]
    if candidates and is_strict:
        raise InputError(_format_ambiguous_id_message(table, candidates))
    return None, candidates


def _format_ambiguous_id_message(table: Table, candidates: list[int]) -> str:
    names = [table.header[index] for index in candidates]
    name = suggest_id_column(table, candidates)
    return (
        f"{table.name} could have its subject ids in {format_list(names)}. Pass "
        f"{f'id={name!r} or similar' if name else 'the column of subjects (not rows) as id'} to "
        "index it by them, or id=False to match its rows by position."
    )


def _to_string_list(values: Any) -> list[str]:
    is_scalar = isinstance(values, str) or not isinstance(values, Iterable)
    return [str(value) for value in ([values] if is_scalar else values) if value is not None]


def _select_columns(patterns: list[str], table: Table, id_index: int | None) -> list[int]:
    indices = (
        index for pattern in patterns for _, index in select_columns(pattern, {table: id_index})
    )
    return [index for index in dict.fromkeys(indices) if index != id_index]


def _is_identifier(table: Table, column_index: int) -> bool:
    """Return whether a column has digit strings that are not quantities and that a float would
    alter.
    """
    cells = table.get_preview_cells(column_index)
    if not all(cell.strip().isdecimal() or is_missing_marker(cell) for cell in cells[:1]):
        return False
    distinct_cells, group_match = set(cells), _GROUP_COLUMN_NAME.search(table.header[column_index])
    is_lossy = any(map(_LONG_INTEGER.fullmatch, distinct_cells)) or bool(
        group_match and any(map(_ZERO_PADDED_INTEGER.fullmatch, distinct_cells))
    )
    return is_lossy and all(cell.strip().isdecimal() or is_missing_marker(cell) for cell in cells)


def _read_verbatim_column(interpreter: ColumnParser, table: Table, column_index: int) -> Any:
    cells = [cell.strip() for cell in interpreter.read_cells(table, column_index).tolist()]
    value_labels = {
        format_cell(code): name for code, name in table.value_labels.get(column_index, {}).items()
    }
    return pd.Series(
        [np.nan if is_missing_marker(cell) else value_labels.get(cell, cell) for cell in cells]
    ).array


def _read_column(
    interpreter: ColumnParser,
    table: Table,
    column_index: int,
    categorical_columns: set[int],
    verbatim_columns: set[int],
    uses_labels: bool,
) -> Any:
    if column_index in categorical_columns:
        return interpreter.read_categorical(table, column_index)
    if column_index in verbatim_columns:
        return pd.Series(interpreter.read_categorical(table, column_index).tolist()).array
    values = interpreter.read_inferred(
        table, column_index, requires_numeric=column_index in table.value_labels and not uses_labels
    )
    if (
        isinstance(values, np.ndarray)
        or column_index in table.value_labels
        or column_index in table.categorical_columns
    ):
        return values
    return pd.Series(values.tolist()).array


def _build_index(
    table: Table, id_index: int | None, pattern: str | None, namespace_columns: Sequence[int]
) -> pd.Index:
    if id_index is None:
        if pattern is not None:
            raise InputError(
                f"{table.name} has no recognisable id column for id_pattern. Pass id=."
            )
        return pd.RangeIndex(len(table.line_numbers))
    if pattern is not None:
        check_id_pattern_matches(pattern, [(table, id_index)])
    subjects = read_subject_ids(table, id_index, pattern, skips_summaries=True)
    name = "_".join(table.header[column] for column in (*namespace_columns, id_index))
    return pd.Index(qualify_ids(subjects, read_visits(table, namespace_columns)), name=name or None)


def _deduplicate_names(names: list[str]) -> list[str]:
    """Return `names` with duplicate and empty names made unique, as pandas does."""
    original_names, counts, unique_names = set(names), Counter[str](), []
    for index, name in enumerate(names):
        unique_name = name = name or f"Unnamed: {index}"
        while counts[unique_name] or (unique_name != name and unique_name in original_names):
            unique_name, counts[name] = f"{name}.{counts[name]}", counts[name] + 1
        counts[unique_name] += 1
        unique_names.append(unique_name)
    return unique_names
