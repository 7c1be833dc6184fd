"""Give every cell of a spreadsheet's merged range the value that the range displays."""

import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import iterparse

CellRange = tuple[tuple[int, int], tuple[int, int]]
"""The first and last (row, column) of a range, counted from 0 on the sheet."""

_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"


def read_ods_ranges(path: Path, sheet_name: str) -> Iterator[CellRange]:
    """Yield the merged ranges of an OpenDocument sheet, which calamine does not report."""
    row, is_selected = 0, False
    with zipfile.ZipFile(path) as archive, archive.open("content.xml") as stream:
        for event, element in iterparse(stream, ("start", "end")):
            if event == "start" and element.tag == f"{_TABLE}table":
                row, is_selected = 0, element.get(f"{_TABLE}name") == sheet_name
            if event == "start" or element.tag != f"{_TABLE}table-row":
                continue
            column = 0
            for cell in element if is_selected else ():
                height = int(cell.get(f"{_TABLE}number-rows-spanned", 1))
                width = int(cell.get(f"{_TABLE}number-columns-spanned", 1))
                if height * width > 1:
                    yield (row, column), (row + height - 1, column + width - 1)
                column += int(cell.get(f"{_TABLE}number-columns-repeated", 1))
            row += int(element.get(f"{_TABLE}number-rows-repeated", 1))
            element.clear()


def fill_merged_cells(
    rows: list[list[Any]], origin: tuple[int, int], ranges: Iterable[CellRange], first_row: int
) -> None:
    """Fill `rows` in place, for the `ranges` that start at or below the sheet's `first_row`.

    `origin` is the sheet's (row, column) of rows[0][0].
    """
    for start, end in ranges:
        top_row, left_column = start[0] - origin[0], start[1] - origin[1]
        if (
            start[0] < first_row
            or top_row >= len(rows)
            or not 0 <= left_column < len(rows[top_row])
        ):
            continue
        # A range that extends from the first column across others is a subheading.
        stop = min(end[1] - origin[1] + 1, len(rows[top_row])) if left_column else 1
        for row in rows[top_row : end[0] - origin[0] + 1]:
            row[left_column:stop] = [rows[top_row][left_column]] * (stop - left_column)
