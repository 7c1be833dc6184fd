"""The base class for a file's columns before type inference."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covary.backend.arrays import Floats
from covary.core.errors import InputError
from covary.core.memory import check_memory

Cells = NDArray[Any]
"""One column as text."""

TEXT_DTYPE = np.dtype(object)
MISSING_MARKERS = frozenset(["", "na", "n/a", "nan", ".", "#n/a", "null", "<na>"])
MISSING_SPELLINGS = frozenset(
    "".join(letters)
    for marker in MISSING_MARKERS
    for letters in product(*zip(marker, marker.upper(), strict=True))
)
"""The `MISSING_MARKERS` in every letter case."""
MAX_ROW_COUNT, MAX_COLUMN_COUNT = 20_000_000, 2_000_000
PREVIEW_CELL_COUNT, MIN_PREVIEW_ROW_COUNT, MAX_PREVIEW_ROW_COUNT = 50_000, 20, 2_000


def is_missing_marker(cell: str) -> bool:
    """Return whether `cell` is empty or a conventional missing-value marker such as "NA"."""
    return cell.strip().lower() in MISSING_MARKERS


def get_preview_row_count(column_count: int) -> int:
    """Return how many leading rows determine the header, the id column and the decimal mark."""
    return min(
        MAX_PREVIEW_ROW_COUNT,
        max(MIN_PREVIEW_ROW_COUNT, PREVIEW_CELL_COUNT // max(1, column_count)),
    )


def check_table_size(
    name: str, row_count: float, column_count: int, bytes_per_cell: int = 32
) -> None:
    """Raise InputError if a table exceeds the row limit, the column limit or available memory."""
    if row_count > MAX_ROW_COUNT or column_count > MAX_COLUMN_COUNT:
        raise InputError(
            f"{name} is over the limit of {MAX_ROW_COUNT:,} rows and {MAX_COLUMN_COUNT:,} columns."
        )
    description = f"Reading {column_count:,} columns and about {row_count:,.0f} rows of {name}"
    check_memory(row_count * column_count * bytes_per_cell, description, "Choose fewer columns.")


class Table(ABC):
    """A table whose header and preview rows are read eagerly and whose columns are read on
    demand.
    """

    name: str
    """The file's name in messages."""
    format_name: str
    """The name of the file format."""
    header: list[str]
    notes: Sequence[str] = ()
    """Messages that describe what was skipped or assumed."""
    row_unit = "row"
    """The unit of `line_numbers` in messages, such as "row" or "line"."""

    def __init__(self) -> None:
        self.value_labels: dict[int, dict[float, str]] = {}
        """The file's value labels, by column index and code."""
        self.categorical_columns: set[int] = set()
        """The indices of the columns that the file declares categorical."""
        self.integer_limits: dict[int, int] = {}
        """For columns that are stored as floats, the magnitude above which integers are rounded."""
        self.summary_rows: list[int] = []
        """The rows of totals or means that were found among the ids. Their cells are not parsed."""
        self._line_numbers: NDArray[np.intp] | None = None
        self._numbers: dict[int, Floats | None] = {}
        self._cells: dict[int, Cells] = {}

    @abstractmethod
    def get_preview_cells(self, column_index: int) -> list[str]:
        """Return a column's cells in the preview rows."""

    @abstractmethod
    def get_preview_strings(self) -> Collection[str]:
        """Return the preview cells that are stored as text, which reveal the decimal mark."""

    @abstractmethod
    def _read_columns(
        self, numeric_columns: list[int], text_columns: list[int], decimal: str
    ) -> None:
        """Set `_line_numbers`, and fill `_numbers` and `_cells` for the specified columns."""

    def load_columns(
        self,
        numeric_columns: Collection[int] = (),
        text_columns: Collection[int] = (),
        decimal: str = ".",
    ) -> None:
        """Read columns in one pass, which for a large file is much faster than one at a time."""
        text_columns = set(text_columns) - set(self._cells)
        numeric_columns = (
            set(numeric_columns) - set(self._numbers) - set(self._cells) - text_columns
        )
        if numeric_columns or text_columns or self._line_numbers is None:
            self._read_columns(sorted(numeric_columns), sorted(text_columns), decimal)

    def read_cells(self, column_index: int, decimal: str = ".") -> Cells:
        """Return a column as text, loading it if necessary."""
        self.load_columns(text_columns=[column_index], decimal=decimal)
        return self._cells[column_index]

    def get_numbers(self, column_index: int) -> Floats | None:
        """Return a column loaded as numeric, or None unless it has only numbers and missing
        values.
        """
        return self._numbers.get(column_index)

    def check_integer_precision(self, column: int) -> None:
        """Raise InputError if a loaded column of ids was rounded by its floating-point type."""
        limit, values = self.integer_limits.get(column), self._numbers.get(column)
        if limit and values is not None and np.fmax.reduce(np.abs(values)) >= limit:
            raise InputError(
                f"{self.name}, column {self.header[column]!r}, stores ids such as "
                f"{np.nanmax(values):.0f} as floating-point numbers, which round integers above "
                f"{limit:,}. Digits may be lost, so export the ids again as text or as integers."
            )

    @property
    def line_numbers(self) -> NDArray[np.intp]:
        """The 1-based position of each row in the file."""
        self.load_columns()
        assert self._line_numbers is not None
        return self._line_numbers

    def format_location(self, row: int) -> str:
        """Return the location of `row` in the file, such as "line 12"."""
        return f"{self.row_unit} {self.line_numbers[row]}"

    @cached_property
    def _indices_by_name(self) -> dict[str, list[int]]:
        indices: dict[str, list[int]] = {}
        for column_index, name in enumerate(self.header):
            indices.setdefault(name.casefold(), []).append(column_index)
        return indices

    def find_columns(self, name: str) -> list[int]:
        """Return the indices of the columns called `name`, ignoring case.

        If there are none, spaces and underscores are treated as equal.
        """
        key = name.strip().casefold()
        spellings = (key, key.replace("_", " "), key.replace(" ", "_"))
        return next(filter(None, map(self._indices_by_name.get, spellings)), [])

    def find_column(self, name: str) -> int | None:
        """Return the index of the one column called `name`, preferring an exact match, or None."""
        indices = self.find_columns(name)
        indices = [index for index in indices if self.header[index] == name.strip()] or indices
        if len(indices) > 1:
            raise InputError(f"{self.name} has several columns named {name!r}. Rename them.")
        return indices[0] if indices else None
