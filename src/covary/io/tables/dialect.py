"""Split delimited text into rows, and validate their cell counts.

pandas does not count cells when it skips columns, so an extra separator in a row would shift the
values of adjacent columns without an error.
"""

import csv
from collections.abc import Iterator
from dataclasses import dataclass
from io import StringIO
from itertools import chain
from typing import TextIO

import numpy as np
from numpy.typing import NDArray

from covary.core.errors import InputError
from covary.core.formatting import format_list
from covary.io.tables.blocks import EncodedRows, RowBlock, SplitRows, concatenate_ranges
from covary.io.tables.header import Record, get_trimmed_length
from covary.io.tables.raw_table import check_table_size

_BLOCK_LENGTH, _MAX_LINE_LENGTH = 2**20, 2**26


class LineReader:
    """A text stream that counts its lines."""

    def __init__(self, stream: TextIO, name: str) -> None:
        self._stream, self._name = stream, name
        self._pushback: Iterator[str] = iter(())
        self.line_number = self.character_count = 0

    def _read_rest_of_line(self) -> str:
        if len(line := self._stream.readline(_MAX_LINE_LENGTH)) == _MAX_LINE_LENGTH:
            raise InputError(f"{self._name} has a line over the limit of {len(line):,} characters.")
        return line

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        if not (line := next(self._pushback, "") or self._read_rest_of_line()):
            raise StopIteration
        self.count_lines(1)
        return line if self.line_number > 1 else line.removeprefix("\ufeff") or "\n"

    def count_lines(self, line_count: int) -> None:
        """Advance the line number by `line_count` and check the row limit."""
        self.line_number += line_count
        check_table_size(self._name, self.line_number, 0)

    def read_block(self) -> str:
        """Return a block of complete lines, without advancing the line number."""
        block = self._stream.read(_BLOCK_LENGTH) + self._read_rest_of_line()
        self.character_count += len(block)
        block = block if self.line_number else block.removeprefix("\ufeff")
        return block + "\n" if block[-1:] not in "\n" else block

    def unread_block(self, block: str) -> None:
        """Push `block` back, so that iteration yields its lines."""
        self._pushback = StringIO(block)


def is_comment(record: Record, column_count: int) -> bool:
    """Return whether a record among the data rows is a comment."""
    row = record[1]
    if len(row) == 1 and row[0].startswith("```"):  # the end of a table copied from Markdown
        return True
    return (row[0] == "#" or row[0].startswith("# ")) and (
        len(row) != column_count or row[0] == "#"
    )


@dataclass(frozen=True)
class Dialect:
    """The parser that splits one file's lines into cells."""

    name: str
    separator: str

    def parse_record(self, line: str, lines: LineReader) -> Record:
        """Parse the record that starts at `line`. A quoted cell may consume further `lines`."""
        line_number, texts = lines.line_number, iter(chain([line], lines))
        if self.separator == " ":
            texts = chain(text.replace("\t", " ").strip(" \n") + "\n" for text in texts)
        reader = csv.reader(texts, delimiter=self.separator, skipinitialspace=True)
        try:
            row = next(reader)
            # A cell may span lines unless they resemble complete rows. In prose, a space follows
            # the separator.
            if reader.line_num > 1 and any(
                part.count(self.separator) - part.count(f"{self.separator} ")
                >= max(1, len(row) - 1)
                for cell in row
                for part in cell.split("\n")[1:]
            ):
                raise csv.Error("a quoted cell extends into the next rows")
        except csv.Error as error:
            raise InputError(
                f"{self.name}, line {line_number}, cannot be read: {error}. Look for a quote "
                "that is never closed."
            ) from error
        if "\0" in line:
            raise InputError(f"{self.name}, line {line_number}, is not text: the file is damaged.")
        return line_number, row

    def validate_record(self, record: Record, column_count: int) -> list[str]:
        """Check that `record` has `column_count` cells, and return them without trailing empty
        ones.
        """
        line_number, row = record
        if len(row) < column_count or get_trimmed_length(row) > column_count:
            raise InputError(
                f"{self.name}, line {line_number}, has {len(row)} cells but the header has "
                f"{column_count}: it starts {format_list(row, 3)}. Give every row one cell per "
                f"column, and quote cells that contain {self.separator!r}."
            )
        return row[:column_count]

    def iterate_blocks(self, lines: LineReader, column_count: int) -> Iterator[RowBlock]:
        """Yield the remaining rows in non-empty blocks, without blank lines and comments."""
        while block := lines.read_block():
            first_line, encoded = lines.line_number + 1, block.encode()
            if (cell_ends := self._find_cell_ends(encoded, column_count)) is not None:
                lines.count_lines(len(cell_ends))
                yield EncodedRows(
                    self.separator, first_line + np.arange(len(cell_ends)), encoded, cell_ends
                )
                continue
            lines.unread_block(block)
            line_numbers, rows, last_line = [], [], first_line + block.count("\n") - 1
            while lines.line_number < last_line:
                line = next(lines)
                record = self.parse_record(line, lines) if line.strip() else (0, [])
                if get_trimmed_length(record[1]) and not is_comment(record, column_count):
                    line_numbers.append(record[0])
                    rows.append(self.validate_record(record, column_count))
            if rows:
                yield SplitRows(self.separator, np.array(line_numbers), rows)

    def _find_cell_ends(self, block: bytes, column_count: int) -> NDArray[np.intp] | None:
        """Return the end offset of each cell, of shape (line_count, column_count).

        Return None unless every line is exactly one complete row.
        """
        has_irregular_spacing = self.separator == " " and any(
            pattern in block for pattern in (b"  ", b"\t", b" \n")
        )
        if has_irregular_spacing or b"\0" in block:
            return None
        codes = np.frombuffer(block, np.uint8)
        is_delimiter = codes == ord("\n")
        line_count = np.count_nonzero(is_delimiter)
        is_delimiter |= codes == ord(self.separator)
        ends: NDArray[np.intp] = np.flatnonzero(is_delimiter)
        if b'"' in block:
            quotes = np.flatnonzero(codes == ord('"'))
            starts_cell = np.isin(codes[quotes[::2] - 1], list(f'\n"{self.separator}'.encode()))
            if len(quotes) % 2 or not starts_cell.all():
                return None
            quote_cells = np.searchsorted(ends, quotes)
            if (quote_cells[::2] != quote_cells[1::2]).any():
                ends = np.delete(ends, concatenate_ranges(quote_cells[::2], quote_cells[1::2]))
        if (
            len(ends) != line_count * column_count
            or (codes[ends[column_count - 1 :: column_count]] != ord("\n")).any()
        ):
            return None
        ends, blank_bytes = ends.reshape(-1, column_count), f' \t\n"{self.separator}'.encode()
        starts = np.append(0, ends[:-1, -1] + 1)
        first_bytes = codes[starts + (codes[starts] == ord('"'))]
        for row in np.flatnonzero(np.isin(first_bytes, [*blank_bytes, ord("#")])):
            line = block[starts[row] : ends[row, -1]]
            if not line.strip(blank_bytes) or line[:1] in b" #":  # empty, indented, or a comment
                return None
        return ends
