"""Select columns by name or glob pattern."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from fnmatch import translate

from covary.core.errors import InputError
from covary.core.formatting import suggest_name
from covary.io.tables.raw_table import Table

ColumnMatches = list[tuple[Table, int]]


def _compile_glob(pattern: str) -> Callable[[str], object]:
    return re.compile(translate(pattern), re.IGNORECASE).match


def match_columns(pattern: str, tables: Mapping[Table, int | None]) -> ColumnMatches:
    """Return the columns that match `pattern` exactly, else ignoring case, else as a glob.

    `tables` maps each table to its id column, which a glob does not match.
    """
    name, matches = " ".join(pattern.split()), []
    for table in tables:
        matches += [(table, index) for index in table.find_columns(name) if name]
    exact_match_tables = {table for table, index in matches if table.header[index] == name}
    if matches := [
        (t, i) for t, i in matches if t not in exact_match_tables or t.header[i] == name
    ]:
        return matches
    return _match_pattern(name, tables) or _match_pattern(name.replace("_", " "), tables)


def _match_pattern(pattern: str, tables: Mapping[Table, int | None]) -> ColumnMatches:
    is_match = _compile_glob(pattern)
    return [
        (table, index)
        for table, id_index in tables.items()
        for index, name in enumerate(table.header)
        if name and index != id_index and is_match(name)
    ]


def select_columns(
    pattern: str, tables: Mapping[Table, int | None], role: str = "column"
) -> ColumnMatches:
    """Return the columns that match `pattern`, and raise InputError if there are none."""
    if not (matches := match_columns(pattern, tables)):
        raise InputError(
            f"No {role} matches {pattern!r} in {format_column_suggestion(pattern, tables)}"
        )
    return matches


def format_column_suggestion(name: str, tables: Collection[Table]) -> str:
    """Return the file names of `tables` and a suggestion of the column closest to `name`."""
    file_names = ", ".join(dict.fromkeys(table.name for table in tables))
    column_names = (column_name for table in tables for column_name in table.header if column_name)
    return f"{file_names}. {suggest_name(name, column_names)}"


def select_names(patterns: Iterable[object], names: Sequence[str], role: str) -> list[str]:
    """Return the `names` that match `patterns`, exactly or as globs. Each pattern must match
    one.
    """
    selected_names: list[str] = []
    for pattern in map(str, patterns):
        matched_names = (
            [pattern] * (pattern in names)
            or list(filter(_compile_glob(pattern), names))
            or list(filter(_compile_glob(pattern.replace("_", " ")), names))
        )
        if not matched_names:
            raise InputError(f"No {role} matches {pattern!r}. {suggest_name(pattern, names)}")
        selected_names += matched_names
    return list(dict.fromkeys(selected_names))
