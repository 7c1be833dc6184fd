"""Tables from formats that store the type of each cell."""

from collections.abc import Callable, Collection, Sequence
from datetime import date, datetime, time
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from covary.core.errors import InputError
from covary.io.tables.raw_table import TEXT_DTYPE, Table, check_table_size, get_preview_row_count

ColumnFetcher = Callable[[list[int], int | None], Sequence[NDArray[Any]]]
"""Returns the columns at some indices, with at least the requested row count (None for all
rows).
"""


def format_cell(value: object, decimal: str = ".") -> str:
    """Return `value` as the text that a user would type, so that the id 7 is not "7.0"."""
    if isinstance(value, str):
        return value
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if value is None or value is pd.NA or value is pd.NaT:
        return ""
    if isinstance(value, float | np.floating):
        if float(value).is_integer() and abs(float(value)) < 1e16:
            return str(int(value))
        return "" if value != value else str(value).removesuffix(".0").replace(".", decimal)
    if isinstance(value, datetime) and value.time() == time():
        return date.isoformat(value)
    return str(value)


class TypedTable(Table):
    """A table whose columns are numeric or object arrays."""

    def __init__(
        self,
        name: str,
        kind: str,
        header: Sequence[str],
        lines: NDArray[np.intp],
        fetch_columns: ColumnFetcher,
    ) -> None:
        super().__init__()
        if not len(lines) or not header:
            raise InputError(f"{name} has no rows." if header else f"{name} has no columns.")
        self.name = name
        self.format_name = kind
        self._line_numbers = lines
        self._fetch_columns = fetch_columns
        self.header = [" ".join(column_name.split()) for column_name in header]

    @cached_property
    def _preview_columns(self) -> list[NDArray[Any]]:
        row_count = get_preview_row_count(len(self.header))
        return [
            column[:row_count]
            for column in self._fetch_columns(list(range(len(self.header))), row_count)
        ]

    def get_preview_cells(self, column_index: int) -> list[str]:
        return [format_cell(value) for value in self._preview_columns[column_index].tolist()]

    def get_preview_strings(self) -> Collection[str]:
        text_columns = (
            column.tolist() for column in self._preview_columns if column.dtype.kind in "OUT"
        )
        return {value for column in text_columns for value in column if isinstance(value, str)}

    def _read_columns(
        self, numeric_columns: list[int], text_columns: list[int], decimal: str
    ) -> None:
        check_table_size(self.name, len(self.line_numbers), len(numeric_columns + text_columns))
        columns = self._fetch_columns(numeric_columns + text_columns, None)
        for position, (column_index, column) in enumerate(
            zip(numeric_columns + text_columns, columns, strict=True)
        ):
            if column.dtype.kind == "f":
                self.integer_limits.setdefault(
                    column_index, 2 ** (np.finfo(column.dtype).nmant + 1)
                )
            if column.dtype.kind in "fiub":
                self._numbers[column_index] = np.array(column, dtype=float)
            elif position < len(numeric_columns):
                self._numbers[column_index] = None
            if position >= len(numeric_columns) or column.dtype.kind not in "fiub":
                values = column if column.dtype.kind in "fM" else column.tolist()
                self._cells[column_index] = np.array(
                    [format_cell(v, decimal) for v in values], dtype=TEXT_DTYPE
                )


def build_table_from_columns(
    name: str, kind: str, header: Sequence[str], columns: Sequence[NDArray[Any]]
) -> TypedTable:
    """Return a table of `columns` that are already in memory."""
    lines = np.arange(1, 1 + (len(columns[0]) if len(columns) else 0))
    return TypedTable(name, kind, header, lines, lambda indices, _: [columns[i] for i in indices])
