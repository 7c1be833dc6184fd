"""Find a table's subject ids."""

import re
from collections.abc import Sequence
from decimal import Decimal
from unicodedata import normalize

from covary.core.errors import InputError
from covary.core.formatting import format_list
from covary.io.hints import format_setting_hint
from covary.io.subjects.namespaces import is_namespace_name
from covary.io.subjects.summary_rows import find_summary_rows
from covary.io.tables.freesurfer import has_freesurfer_header
from covary.io.tables.raw_table import MISSING_SPELLINGS, Table, is_missing_marker
from covary.io.tables.typed import format_cell

IdNames = str | Sequence[str] | None
"""The `id` setting: the subject's column, or all columns that identify a row."""

FILE_SECTION_LOCATION = "in the file's section"

_ID_NAME = re.compile(
    r"(src)?(participant|subject|subj|sub|patient|record)(e?id|key|no|nr|num|number|code)?"
    r"|[eirp]?id|feid|ptid|studyid"
)
_PREFERRED_NAMES = ("participantid", "subjectkey", "srcsubjectid")
"""The names that BIDS and NDA prescribe."""
_FREESURFER_NAME = re.compile(r"[lr]h\.(aparc|ba_exvivo)(\.\w+)+|measure:\w+", re.IGNORECASE)
_ADNI_NAMES = frozenset(["id", "rid", "ptid"])
_INTEGER = re.compile(r"(\d+)(?:[.,]0+)?")
_SCIENTIFIC_NUMBER = re.compile(r"\d[.,]\d+e\+\d\d", re.IGNORECASE)


def normalize_column_name(name: str) -> str:
    """Return a column name in lower case, without spaces and punctuation."""
    return re.sub(r"[\W_]", "", name).lower()


def is_id_name(name: str) -> bool:
    """Return whether `name` is a conventional name for a column of subject ids."""
    return bool(_ID_NAME.fullmatch(normalize_column_name(name)) or _FREESURFER_NAME.fullmatch(name))


def find_id_candidates(table: Table) -> list[int]:
    """Return the indices of the columns that could contain the ids. A single one is unambiguous."""
    candidates = [index for index, name in enumerate(table.header) if is_id_name(name)]
    index_by_name = {
        normalize_column_name(table.header[index]): index for index in reversed(candidates)
    }
    if preferred := [index_by_name[name] for name in _PREFERRED_NAMES if name in index_by_name]:
        return preferred[:1]
    if len(index_by_name) > 1 and index_by_name.keys() <= _ADNI_NAMES:  # ADNI's ID is a row number
        return [index_by_name.get("rid", index_by_name.get("ptid", 0))]
    if candidates:
        return candidates
    first_column = [
        cell.strip() for cell in table.get_preview_cells(0) if not is_missing_marker(cell)
    ]
    has_unique_labels = len(set(first_column)) > 0.9 * len(first_column) and all(
        re.search("[a-df-zA-DF-Z]", c) for c in first_column
    )
    return [0] if has_unique_labels or has_freesurfer_header(table.header) else []


def get_subject_name(names: IdNames) -> str | None:
    """Return the subject's column among `names`: one named like an id, or else the first.

    A site or a family is the subject only if `names` has no other column.
    """
    if isinstance(names, str | None):
        return names
    names = [name for name in names if not is_namespace_name(name)] or names
    return next(filter(is_id_name, names), names[0])


def get_namespace_names(names: IdNames) -> list[str]:
    """Return the site or family columns that precede the subject's column in `names`."""
    if isinstance(names, str | None):
        return []
    return list(filter(is_namespace_name, names[: names.index(get_subject_name(names))]))


def find_namespace_columns(table: Table, names: IdNames) -> tuple[int, ...]:
    """Return the columns of `get_namespace_names`, or () if the table lacks one of them."""
    columns = list(map(table.find_column, get_namespace_names(names)))
    return () if None in columns else tuple(column for column in columns if column is not None)


def is_explicit_key(names: IdNames) -> bool:
    """Return whether `names` states which visit columns, if any, identify a row."""
    if isinstance(names, str | None):
        return False
    return len(names) == 1 or len(names) > len(get_namespace_names(names)) + 1


def find_id_column(table: Table, names: IdNames) -> int | None:
    """Return the index of the subject column of `names`, else of the only candidate, else None."""
    if (name := get_subject_name(names)) is not None and (
        column := table.find_column(name)
    ) is not None:
        return column
    if len(columns := find_id_candidates(table)) > 1:
        raise InputError(
            f"{table.name} has several columns that could hold the subject ids: "
            f"{format_list(table.header[column] for column in columns)}. "
            f"{format_id_column_hint(table, columns)}"
        )
    return columns[0] if columns else None


def is_row_counter(table: Table, column: int) -> bool:
    """Return whether a column counts the first rows in steps of 1, from 0 or 1."""
    cells = [cell.strip() for cell in table.get_preview_cells(column)]
    return any(cells == list(map(str, range(start, start + len(cells)))) for start in (0, 1))


def suggest_id_column(table: Table, columns: Sequence[int]) -> str | None:
    """Return the name of a candidate id column that cannot be a row number, or None."""
    names = [table.header[column] for column in columns if not is_row_counter(table, column)]
    if len(columns) > 1:
        names = [name for name in names if normalize_column_name(name) not in ("id", "recordid")]
    return names[0] if names and names[0] else None


def format_id_column_hint(table: Table, columns: Sequence[int]) -> str:
    """Return a sentence on how to name the id column, given the candidate `columns`."""
    if name := suggest_id_column(table, columns):
        return (
            f"If {name!r} identifies the subject in every file, "
            f"{format_setting_hint('id', name, FILE_SECTION_LOCATION)}"
        )
    return "Name the column that identifies the subject, and not the row, with `id` (or --id)."


def compile_id_pattern(pattern: str) -> re.Pattern[str]:
    """Compile a regular expression whose one group, or else entire match, is the id."""
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise InputError(
            f"id_pattern {pattern!r} is an invalid regular expression: {error}. For ids such as "
            "sub-007, use 'sub-[0-9]+'."
        ) from None
    if compiled.groups > 1:
        raise InputError(f"id_pattern {pattern!r} must have at most one capturing group.")
    return compiled


def read_subject_ids(
    table: Table,
    column_index: int | None,
    pattern: str | None = None,
    skips_summaries: bool = False,
) -> list[str | None]:
    """Return each row's id as text, preserving leading zeros. Without a column, rows are numbered.

    A cell that `pattern` does not match, such as a placeholder, is unchanged. A summary row gets
    the id None if `skips_summaries`, and otherwise raises InputError, as is necessary when rows are
    matched by position.
    """
    if column_index is None:
        return [f"row {number:07d}" for number in range(1, len(table.line_numbers) + 1)]
    cells = read_displayed_cells(table, column_index)
    table.check_integer_precision(column_index)
    ids = [cell or None for cell in cells]
    if not any(ids):
        raise InputError(f"{table.name} has no ids in its column {table.header[column_index]!r}.")
    table.summary_rows = find_summary_rows(ids)
    for row in table.summary_rows:
        if not skips_summaries:
            raise InputError(
                f"{table.name}, {table.format_location(row)}, is a summary ({ids[row]!r}), not a "
                "subject. Delete such rows."
            )
        ids[row] = None
    if pattern is None:
        return ids
    compiled = compile_id_pattern(pattern)
    matches = (compiled.search(row_id or "") for row_id in ids)
    return [(m and m[compiled.groups]) or row_id for m, row_id in zip(matches, ids, strict=True)]


def read_displayed_cells(table: Table, column: int) -> list[str]:
    """Return a column of ids or visits as its program displays it, with "" for a missing cell.

    Value labels replace their codes, because Stata's `encode` numbers the ids anew in each file.
    """
    cells = list(map(str.strip, table.read_cells(column).tolist()))
    if not MISSING_SPELLINGS.isdisjoint(cells):
        cells = ["" if cell in MISSING_SPELLINGS else cell for cell in cells]
    if not (text := "".join(cells)).isascii():
        cells = [normalize("NFC", cell) for cell in cells]
    if "." in text or "," in text:
        cells = [_expand_exponent(cell, table, column) for cell in cells]
        # pandas writes 1001 as 1001.0 once the column has held a NaN.
        matches = list(map(_INTEGER.fullmatch, cells))
        if all(
            match or not cell[:1].isdecimal() for cell, match in zip(cells, matches, strict=True)
        ):
            cells = [
                match[1] if match else cell for cell, match in zip(cells, matches, strict=True)
            ]
    labels = {
        format_cell(code): label.strip()
        for code, label in table.value_labels.get(column, {}).items()
    }
    return [labels.get(cell, cell) for cell in cells] if labels else cells


def _expand_exponent(cell: str, table: Table, column: int) -> str:
    """Return "1001" for "1.001000e+03", and raise InputError if the notation has lost digits."""
    if not _SCIENTIFIC_NUMBER.fullmatch(cell):
        return cell
    number = Decimal(cell.replace(",", "."))
    if int(number.as_tuple().exponent) > 0:
        raise InputError(
            f"{table.name}, column {table.header[column]!r}, has the id {cell}, whose last digits "
            "were lost to rounding. Export the ids again as text."
        )
    return f"{number:f}"


def may_have_integer_ids(table: Table) -> bool:
    """Return whether the first column has unique integers, which may be ids or measurements."""
    cells = [cell.strip() for cell in table.get_preview_cells(0)]
    return len(set(cells)) == len(cells) >= 10 and all(map(str.isdecimal, cells))


def check_id_pattern_matches(pattern: str, columns: list[tuple[Table, int]]) -> None:
    """Raise InputError if `pattern` matches no cell of `columns`."""
    cells = [cell for table, index in columns for cell in table.read_cells(index).tolist()]
    if not any(map(compile_id_pattern(pattern).search, cells)):
        raise InputError(
            f"id_pattern {pattern!r} matches none of the ids, such as {format_list(cells, 3)}."
        )
