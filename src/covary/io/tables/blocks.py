"""Parse the cells of a block of validated rows with pandas. Blocks can be parsed concurrently."""

import csv
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from io import BytesIO, StringIO
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from covary.backend.arrays import Floats
from covary.io.tables.raw_table import MISSING_SPELLINGS, TEXT_DTYPE, Cells

Indices = NDArray[np.intp]

_MAX_UNSTACKED_COLUMN_COUNT = 100
"""pandas has a fixed cost per column, so the cells of more columns are parsed as one column."""
_MAX_SPARSE_FRACTION = 0.1
"""Below this fraction of the columns, indexing their bytes is faster than masking all bytes."""
_MAX_SPLIT_COLUMN_COUNT = 8
"""`str.split` is faster than pandas for ids, but does not share equal strings to save memory."""


@dataclass(frozen=True)
class EncodedRows:
    """Lines of UTF-8 text that are each one complete row."""

    separator: str
    line_numbers: Indices
    text: bytes
    cell_ends: Indices
    """The offset of the delimiter after each cell, of shape (row_count, column_count)."""

    def encode_cells(self, columns: Indices, is_stacked: bool) -> bytes:
        """Return the cells of the ascending `columns`, with one row or one cell on each line."""
        ends, codes = self.cell_ends, np.frombuffer(self.text, np.uint8)
        line_columns = slice(None) if is_stacked else slice(-1, None)  # those that end a line
        if len(columns) < _MAX_SPARSE_FRACTION * ends.shape[1]:
            cells = (np.arange(0, ends.size, ends.shape[1])[:, None] + columns).ravel()
            starts, stops = np.where(cells > 0, ends.take(cells - 1) + 1, 0), ends.take(cells) + 1
            codes = codes[concatenate_ranges(starts, stops)]
            codes[np.cumsum(stops - starts).reshape(len(ends), -1)[:, line_columns] - 1] = ord("\n")
            return codes.tobytes()
        codes = codes.copy()
        codes[ends.take(columns[line_columns], axis=1)] = ord("\n")
        is_selected = np.zeros(ends.shape[1], bool)
        is_selected[columns] = True
        # Adjacent columns are copied or skipped as one run of bytes.
        run_ends = np.flatnonzero(np.append(is_selected[:-1] != is_selected[1:], True))
        run_lengths = np.diff(ends.take(run_ends, axis=1).ravel(), prepend=-1)
        return codes[np.tile(is_selected[run_ends], len(ends)).repeat(run_lengths)].tobytes()


@dataclass(frozen=True)
class SplitRows:
    """Rows that were split into cells one by one, because their lines are irregular."""

    separator: str
    line_numbers: Indices
    rows: list[list[str]]

    def encode_cells(self, columns: Indices, is_stacked: bool) -> bytes:
        """Return the cells of the ascending `columns`, with one row or one cell on each line."""
        buffer, indices = StringIO(), columns.tolist()
        csv.writer(buffer, delimiter=self.separator, quoting=csv.QUOTE_ALL).writerows(
            ([row[index]] for row in self.rows for index in indices)
            if is_stacked
            else (map(row.__getitem__, indices) for row in self.rows)
        )
        return buffer.getvalue().encode()


RowBlock = EncodedRows | SplitRows


def find_text_columns(columns: Iterable[Sequence[str]], decimal: str) -> NDArray[np.bool_]:
    """Return the mask of `columns` with a cell that is neither a standard number nor missing."""
    number = re.compile(rf" *[-+]?(\d+[{decimal}]?\d*|[{decimal}]\d+)([eE][-+]?\d+)? *", re.ASCII)
    is_numeric = (all(map(number.fullmatch, set(cells) - MISSING_SPELLINGS)) for cells in columns)
    return ~np.fromiter(is_numeric, bool)


def parse_text(block: RowBlock, columns: Indices) -> Cells:
    """Return the unchanged cells of `columns`, of shape (column_count, row_count)."""
    if 0 < len(columns) <= _MAX_SPLIT_COLUMN_COUNT:
        text = block.encode_cells(columns, is_stacked=True).decode()
        if '"' not in text:
            return np.array(text.split("\n")[:-1], TEXT_DTYPE).reshape(-1, len(columns)).T
    return _parse_cells(block, columns, dtype=TEXT_DTYPE, na_filter=False)


def parse_numbers(block: RowBlock, columns: Indices, decimal: str) -> tuple[Indices, Floats]:
    """Return the `columns` that have only numbers and missing values, and their values.

    The values have the shape (column_count, row_count).
    """
    options = {"dtype": np.dtype(float), "decimal": decimal, "na_values": MISSING_SPELLINGS}
    with suppress(ValueError):
        return columns, _parse_cells(block, columns, **options)
    columns = columns[~find_text_columns(parse_text(block, columns).tolist(), decimal)]
    return columns, _parse_cells(block, columns, **options)


def _parse_cells(block: RowBlock, columns: Indices, **options: Any) -> NDArray[Any]:
    row_count = len(block.line_numbers)
    if not len(columns):
        return np.empty((0, row_count), options["dtype"])
    is_stacked = len(columns) > _MAX_UNSTACKED_COLUMN_COUNT
    # A first row of zeros fixes the width, and stops pandas from reading True as 1.
    first_row = block.separator.join("0" * (1 if is_stacked else len(columns))) + "\n"
    frame = pd.read_csv(
        BytesIO(first_row.encode() + block.encode_cells(columns, is_stacked)),
        sep=block.separator,
        header=None,
        skip_blank_lines=False,
        keep_default_na=False,
        low_memory=False,
        **options,
    )
    return frame.to_numpy()[1:].reshape(row_count, len(columns)).T


def concatenate_ranges(starts: Indices, stops: Indices) -> Indices:
    """Return the concatenation of `range(start, stop)` for each pair of `starts` and `stops`."""
    cumulative_lengths = np.cumsum(stops - starts)
    return np.repeat(stops - cumulative_lengths, stops - starts) + np.arange(cumulative_lengths[-1])
