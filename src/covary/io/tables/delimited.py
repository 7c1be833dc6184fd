"""Read delimited text such as CSV and TSV by streaming, retaining only the selected columns."""

from collections.abc import Collection, Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import chain, islice
from pathlib import Path

import numpy as np

from covary.backend.arrays import Floats
from covary.core.errors import InputError
from covary.execution.settings import count_allocated_cores
from covary.io.files import wrap_read_errors
from covary.io.tables.blocks import Indices, RowBlock, find_text_columns, parse_numbers, parse_text
from covary.io.tables.decoding import TextFile
from covary.io.tables.dialect import Dialect, LineReader, is_comment
from covary.io.tables.header import (
    COMMENT_PREFIXES,
    HeaderOption,
    Record,
    detect_header,
    get_trimmed_length,
)
from covary.io.tables.raw_table import (
    MAX_PREVIEW_ROW_COUNT,
    MAX_ROW_COUNT,
    Cells,
    Table,
    check_table_size,
    get_preview_row_count,
)

_SEPARATOR_NAMES = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars", " ": "spaces"}
_SAMPLE_LINE_COUNT, _SAMPLE_CHARACTER_COUNT = 40, 10_000
_MAX_THREAD_COUNT = 4
"""More parsing threads would wait for the one thread that validates the rows."""
_PROBE_CELL_COUNT = 2_000


def sniff_separator(sample: str) -> str:
    """Return the separator of the text `sample`, or a comma if none is detected."""
    candidates = [separator for separator in _SEPARATOR_NAMES if separator in sample]
    if candidates in ([","], ["\t"]):
        return candidates[0]
    from clevercsv import Detector  # slow to import

    dialect = (
        Detector().detect(sample.replace("\0", ""), delimiters=list(_SEPARATOR_NAMES))
        if sample
        else None
    )
    return (dialect and dialect.delimiter) or ","


def _read_sample(lines: LineReader) -> str:
    """Return the last of the leading lines, which follow any title; fewer if lines are long."""
    rows = (line for line in lines if line.strip() and line[0] not in COMMENT_PREFIXES)
    sample = list(islice(rows, _SAMPLE_LINE_COUNT))
    max_line_length = max(map(len, sample), default=1)
    return "".join(sample[-max(2, _SAMPLE_CHARACTER_COUNT // max_line_length) :])


class DelimitedTable(Table):
    """A table in a delimited text file."""

    row_unit = "line"

    def __init__(self, path: Path, header: HeaderOption = None) -> None:
        super().__init__()
        self.name, self._file = path.name, TextFile(path)
        self._check_line_count()
        with self._file.open_stream() as stream:
            self._dialect = Dialect(
                self.name, sniff_separator(_read_sample(LineReader(stream, self.name)))
            )
        with self._file.open_stream() as stream:
            records = self._read_preview_records(LineReader(stream, self.name))
        layout = detect_header(records, self.name, self.row_unit, header)
        self.header, self.notes, body = layout.names, layout.notes, records[layout.data_start :]
        self.format_name = f"text with {_SEPARATOR_NAMES[self._dialect.separator]}"
        self._first_line = body[0][0]
        self._preview_rows = [
            self._dialect.validate_record(record, len(self.header))
            for record in body
            if not is_comment(record, len(self.header))
        ]
        check_table_size(self.name, 0, len(self.header))

    def _check_line_count(self) -> None:
        """Count the lines of a file that may exceed the row limit, which is faster than parsing."""
        if self._file.estimated_line_count < MAX_ROW_COUNT / 4:
            return
        line_count = 0
        with self._file.open_stream() as stream:
            while block := stream.read(2**20):
                line_count += block.count("\n")
                check_table_size(self.name, line_count, 0)

    def get_preview_cells(self, column_index: int) -> list[str]:
        return [row[column_index] for row in self._preview_rows]

    def get_preview_strings(self) -> Collection[str]:
        return list(chain.from_iterable(self._preview_rows))

    def _read_preview_records(self, lines: LineReader) -> list[Record]:
        """Read enough records to pass titles and comments and to infer the columns' contents."""
        records: list[Record] = []
        for line in filter(str.strip, lines):
            is_comment_line = line[0] in COMMENT_PREFIXES
            record = self._dialect.parse_record(
                line.replace('"', "") if is_comment_line else line, lines
            )
            records += [record] if get_trimmed_length(record[1]) else []
            has_stable_width = (
                not is_comment_line and len({len(row) for _, row in records[-10:]}) == 1
            )
            if len(records) >= (
                get_preview_row_count(len(record[1])) if has_stable_width else MAX_PREVIEW_ROW_COUNT
            ):
                break
        return records

    def _iterate_blocks(self, selected_count: int) -> Generator[RowBlock]:
        """Yield the data rows, while `selected_count` of their columns are expected to fit."""
        with self._file.open_stream() as stream:
            lines, row_count = LineReader(stream, self.name), 0
            for _ in range(1, self._first_line):
                next(lines, None)
            for block in self._dialect.iterate_blocks(lines, len(self.header)):
                row_count += len(block.line_numbers)
                estimate = row_count * max(1, self._file.byte_count / lines.character_count)
                check_table_size(self.name, min(estimate, MAX_ROW_COUNT), selected_count)
                yield block

    def _read_columns(
        self, numeric_columns: list[int], text_columns: list[int], decimal: str
    ) -> None:
        # Reading the evident text columns in this pass saves a second one.
        probe_rows = self._preview_rows[: 1 + _PROBE_CELL_COUNT // max(1, len(numeric_columns))]
        is_text = find_text_columns(
            ([row[index] for row in probe_rows] for index in numeric_columns), decimal
        )
        requested = np.array(numeric_columns, np.intp)
        numeric_indices = requested[~is_text]
        text_indices = np.union1d(requested[is_text], np.array(text_columns, np.intp))

        def parse_block(block: RowBlock) -> tuple[Indices, Cells, Indices, Floats]:
            # `numeric_indices` shrinks as earlier blocks reveal text.
            numbers = parse_numbers(block, numeric_indices, decimal)
            return block.line_numbers, parse_text(block, text_indices), *numbers

        line_blocks, text_blocks, number_blocks = [], [], []
        thread_count = min(_MAX_THREAD_COUNT, count_allocated_cores())
        blocks = self._iterate_blocks(len(numeric_columns) + len(text_columns))
        with (
            ThreadPoolExecutor(thread_count) as pool,
            closing(blocks),
            wrap_read_errors(self._file.path, "delimited text"),
        ):
            for lines, cells, indices, values in pool.map(
                parse_block, blocks, buffersize=2 * thread_count
            ):
                if not np.array_equal(indices, numeric_indices):  # intersecting sorts the columns
                    numeric_indices = np.intersect1d(numeric_indices, indices, assume_unique=True)
                line_blocks.append(lines)
                text_blocks.append(cells)
                number_blocks.append((indices, values))
        if not line_blocks:
            raise InputError(f"{self.name} has a header but no rows.")
        line_numbers = np.concatenate(line_blocks)
        if self._line_numbers is not None and len(line_numbers) != len(self._line_numbers):
            raise InputError(f"{self.name} changed while it was being read.")
        self._line_numbers = line_numbers
        self._cells.update(zip(text_indices.tolist(), np.hstack(text_blocks), strict=True))
        numbers = np.empty((len(numeric_indices), len(line_numbers)))
        value_blocks = [
            values if len(indices) == len(numbers) else values[np.isin(indices, numeric_indices)]
            for indices, values in number_blocks
        ]
        np.concatenate(value_blocks, axis=1, out=numbers)
        self._numbers |= dict.fromkeys(numeric_columns)
        self._numbers.update(zip(numeric_indices.tolist(), numbers, strict=True))
