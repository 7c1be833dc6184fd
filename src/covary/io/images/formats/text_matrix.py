"""Parse a square matrix, with optional row and column labels, from delimited text."""

import csv
import re
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from covary.core.errors import InputError
from covary.core.formatting import format_list
from covary.io.columns.numbers import (
    ACCOUNTING_NEGATIVE,
    AMBIGUOUS_NUMBER,
    NUMERAL,
    parse_column,
    resolve_decimal_mark,
)
from covary.io.images.formats.symmetry import (
    has_permuted_columns,
    is_symmetric,
    match_columns_to_rows,
)
from covary.io.subjects.summary_rows import find_summary_rows
from covary.io.tables.decoding import read_text
from covary.io.tables.header import merge_header_rows
from covary.io.tables.raw_table import is_missing_marker

_MAX_TEXT_BYTES = 2**28
_COMMENT = re.compile(r"```|#(?!(?i:N/A)\b|[A-Z/0]+[!?])")
"""A spreadsheet's error value, such as #N/A or #DIV/0!, is a cell and starts no comment."""
_MARGIN_TOLERANCE = 0.05
"""The relative error that rounding may cause in a row of totals or means."""


def read_text_matrix(path: Path) -> tuple[list[str] | None, NDArray[np.float64]]:
    """Return the node names, if the file has row or column labels, and the matrix.

    An empty row is a node whose connections are missing. Titles, units, text columns, and labelled
    totals or means are skipped.
    """
    lines = read_text(path, _MAX_TEXT_BYTES).splitlines()
    lines = [line.rstrip(" ") for line in lines if line.strip(" ")]
    lines = [line for line in lines if not _COMMENT.match(line)]
    delimiter = next((candidate for candidate in "\t;," if lines and candidate in lines[-1]), " ")
    lines = [line.lstrip() if delimiter == " " else line for line in lines]
    rows = [
        [c.strip() for c in row]
        for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    ]
    rows = _collapse_header(_skip_titles(rows), path.name)
    try:
        names, first_column, order, cells = _split_labels(_drop_summaries(rows), path.name)
    except InputError:  # a node's name may resemble a statistic, as "Median cingulate" does
        names, first_column, order, cells = _split_labels(rows, path.name)
    matrix = _parse_cells(cells, path.name)
    if names and order:
        names, matrix = [names[index] for index in order], matrix[:, order]
    if names and (margins := _find_margins(matrix, names, first_column)):
        names = [name for index, name in enumerate(names) if index not in margins]
        matrix = np.delete(np.delete(matrix, margins, axis=0), margins, axis=1)
    if not has_permuted_columns(matrix):
        return names, matrix
    # Rows without names are identified by their values.
    row_sets, column_sets = (np.sort(np.nan_to_num(side)).tolist() for side in (matrix, matrix.T))
    row_order = [row_sets.index(values) for values in column_sets]
    has_column_names_only = names is not None and not order and not _are_labels(first_column)
    if (
        has_column_names_only
        and len(set(row_order)) == len(matrix)
        and is_symmetric(matrix[row_order])
    ):
        return names, matrix[row_order]
    raise InputError(
        f"{path.name} is a symmetric matrix whose columns are in another order than its rows. "
        "List the nodes in one order, or give the matrix row and column labels."
    )


def _split_labels(
    rows: list[list[str]], file_name: str
) -> tuple[list[str] | None, list[str], list[int], list[list[str]]]:
    """Return the node names, the first column, the column order and the square block of cells.

    The order is empty unless the file has both row and column labels.
    """
    rows = _remove_text_columns(rows)
    height = max((row_number for row_number, row in enumerate(rows, 1) if any(row)), default=0)
    first_row, names = list(rows[0]) if height else [], None
    while first_row and not first_row[-1]:
        first_row.pop()
    has_numbered_header = _are_increasing_integers(first_row[1:]) and (
        height > len(first_row) or (height == len(first_row) >= 3 and not _is_number(first_row[0]))
    )
    if _are_labels(first_row[1:]) or has_numbered_header:
        rows, height, names = rows[1:], height - 1, first_row
    first_column = [row[0] for row in rows[:height]]
    order: list[int] = []
    if names and (
        not names[0]
        or _are_labels(first_column)
        or (len(names) == height + 1 and _are_increasing_integers(first_column))
    ):
        names, order = names[-height:], match_columns_to_rows(names[-height:], first_column)
        rows = [row[1:] for row in rows]
    elif (
        names
        and _are_increasing_integers(first_column)
        and len(rows[0]) == height + 1
        and rows[0][-1]
    ):  # as R writes
        rows = [row[1:] for row in rows]
    elif _are_labels(first_column):
        names, rows = first_column, [row[1:] for row in rows]
    width = max((n for row in rows for n, cell in enumerate(row, 1) if cell), default=0)
    node_count = len(names) if names else max(height, width)
    if (
        not node_count
        or max(height, width) > node_count
        or len(rows) < node_count
        or min(map(len, rows[:node_count])) < node_count
    ):
        raise InputError(
            f"{file_name} has {height} rows of up to {width} values"
            + f", and {node_count} names" * bool(names)
            + ". It must hold one square matrix, with optional row and column labels. A row or "
            "column of totals must have a label such as 'Total'."
        )
    return names, first_column, order, [row[:node_count] for row in rows[:node_count]]


def _collapse_header(rows: list[list[str]], file_name: str) -> list[list[str]]:
    """Replace a header of two rows, such as names and units, with one row of node names.

    The names are those that match the row labels: the upper row, the lower row or both merged.
    """
    if len(body := [row for row in rows[2:] if any(row)]) < 2:
        return rows
    width = min(map(len, body))
    upper, lower = ([""] * (len(row) == width - 1) + row for row in rows[:2])  # R has no corner
    if min(len(upper), len(lower)) < width:
        return rows
    numeric_indices = [i for i in range(width) if any(_is_number(row[i]) for row in body)]
    upper_cells, lower_cells = ([row[i] for i in numeric_indices] for row in (upper, lower))
    has_upper_header = _are_labels(upper_cells) or _are_increasing_integers(upper_cells)
    is_node_row = bool(lower[0]) and lower[0] in upper[1:]
    if is_node_row or not (has_upper_header and _are_labels(lower_cells)):
        return rows

    def is_header_for(header: list[str], row_labels: list[str]) -> bool:
        names = [header[index] for index in numeric_indices]
        column_keys, row_keys, summary_keys = (
            {label.casefold() for label in labels}
            for labels in (names, row_labels, _find_summary_labels(names + row_labels))
        )
        return len(column_keys) == len(names) and column_keys ^ row_keys <= summary_keys

    merged = merge_header_rows(upper, lower)
    text_indices = [index for index in range(width) if index not in numeric_indices]
    for header in (upper, [b or a for a, b in zip(upper, lower, strict=False)], merged):
        if any(is_header_for(header, [row[index] for row in body]) for index in text_indices):
            return [header, *rows[2:]]
    if text_indices[:2] == [0, 1] and is_header_for(merged, [" ".join(row[:2]) for row in body]):
        return [[" ".join(row[:2]).strip(), *row[2:]] for row in (merged, *rows[2:])]
    if 0 in text_indices:
        raise InputError(
            f"{file_name} has two header rows, but neither matches the row labels "
            f"({format_list([row[0] for row in body], 3)}), so the order of its columns is "
            "unknown. Use the same node names in one header row and in the first column."
        )
    has_unique_names = len(set(upper_cells)) == len(upper_cells) and all(upper[1:width])
    return [upper if has_unique_names else merged, *rows[2:]]


def _find_summary_labels(labels: list[str]) -> set[str]:
    """Return the `labels` that name a statistic, such as "Total", "Mean" or pandas's "All"."""
    # A long first id prevents short labels, such as "Sum", from being read as a subject's initials.
    indices = find_summary_rows(["node", *labels])
    return {labels[index - 1] for index in indices} | ({"All"} & set(labels))


def _drop_summaries(rows: list[list[str]]) -> list[list[str]]:
    """Drop the rows and columns that name a statistic which the other axis does not have.

    Equal numbers of them could be nodes, so `_find_margins` decides from their values.
    """
    if not (body := [row for row in rows[1:] if any(row)]):
        return rows
    header, first_column = rows[0], [row[0] for row in body]
    row_labels = _find_summary_labels(first_column) - set(header[1:])
    column_labels = _find_summary_labels(header[1:]) - set(first_column)
    if len(row_labels) == len(column_labels):
        return rows
    offset = int(len(body[0]) == len(header) + 1)  # R omits the corner cell
    dropped_indices = {i + offset for i, name in enumerate(header) if i and name in column_labels}
    return [[name for i, name in enumerate(header) if i + offset not in dropped_indices]] + [
        [cell for index, cell in enumerate(row) if index not in dropped_indices]
        for row in rows[1:]
        if row[0] not in row_labels
    ]


def _find_margins(
    matrix: NDArray[np.float64], names: list[str], first_column: list[str]
) -> list[int]:
    """Return the indices of the nodes whose label and values are a statistic of the other nodes."""
    candidates: set[int] = set()
    for labels in (names, first_column):
        summary_labels = _find_summary_labels(labels)
        candidates.update(index for index, label in enumerate(labels) if label in summary_labels)
    return [
        index
        for index in sorted(candidates)
        if any(
            _is_margin(values, index, excluded_indices)
            for values in (matrix, matrix.T)
            for excluded_indices in ({index}, candidates)
        )
    ]


def _is_margin(matrix: NDArray[np.float64], index: int, excluded_indices: set[int]) -> bool:
    """Return whether row `index` is a column statistic of the nodes not in `excluded_indices`."""
    nodes = [node for node in range(len(matrix)) if node not in excluded_indices]
    # A node shares a constant diagonal, such as 0 or 1, where a margin has a grand total.
    if len(nodes) < 2 or np.all(matrix[nodes, nodes] == matrix[index, index]):
        return False
    block = pd.DataFrame(np.where(np.isfinite(matrix), matrix, np.nan)[np.ix_(nodes, nodes)])
    statistics = np.vstack(
        [
            values.agg(["sum", "mean", "median", "std"]).fillna(0)
            for values in (block, block.mask(np.eye(len(nodes), dtype=bool)))
        ]
    )
    errors = np.linalg.norm(
        statistics - np.nan_to_num(matrix[index, nodes], posinf=0, neginf=0), axis=1
    )
    return bool(np.any(errors < _MARGIN_TOLERANCE * np.linalg.norm(statistics, axis=1)))


def _skip_titles(rows: list[list[str]]) -> list[list[str]]:
    """Drop surplus first rows that hold at most one text, such as a title or Excel's `sep=,`."""
    filled_indices = [index for index, row in enumerate(rows) if any(row)]
    if not filled_indices:
        return rows
    surplus = filled_indices[-1] + 1 - len(rows[filled_indices[-1]])
    start = 0
    while start < surplus and not any(rows[start][1:]) and not _is_number(rows[start][0]):
        start += 1
    return rows[start:]


def _remove_text_columns(rows: list[list[str]]) -> list[list[str]]:
    """Drop columns of annotations, and move a column that repeats the header's names first."""
    if len(body := [row for row in rows[1:] if any(row)]) < 2:
        return rows
    width = min(map(len, body))
    columns = {index: [row[index] for row in body] for index in range(width)}
    text_indices = [index for index, cells in columns.items() if _are_labels(cells)]
    if not any(text_indices) or len(text_indices) == width:
        return rows
    if len(rows[0]) == width - 1 and not rows[0][0].isdecimal():  # R omits the corner cell
        rows = [["", *rows[0]], *rows[1:]]
    header = {cell.casefold() for cell in rows[0]}
    label_indices = [i for i in text_indices if {c.casefold() for c in columns[i]} <= header]
    label_indices += [0] * (0 in text_indices)
    return [
        [row[index] for index in label_indices[:1] if index < len(row)]
        + [cell for index, cell in enumerate(row) if index not in text_indices]
        for row in rows
    ]


def _is_number(cell: str) -> bool:
    is_numeral = NUMERAL.fullmatch(cell) or ACCOUNTING_NEGATIVE.fullmatch(cell)
    return bool(is_numeral) or cell.lower().lstrip("-") == "inf"


def _are_labels(cells: list[str]) -> bool:
    return not (any(map(_is_number, cells)) or all(map(is_missing_marker, cells)))


def _are_increasing_integers(cells: list[str]) -> bool:
    """Return whether `cells` are strictly increasing integers, such as node numbers."""
    are_integers = len(cells) > 0 and all(map(str.isdecimal, cells))
    return are_integers and all(int(a) < int(b) for a, b in pairwise(cells))


def _check_thousands(rows: list[list[str]], name: str) -> None:
    """Raise InputError if each mark could separate thousands, as in counts of streamlines."""
    if not all(
        AMBIGUOUS_NUMBER.fullmatch(c) for row in rows for c in row if "." in c[1:] or "," in c
    ):
        return
    cells = [cell for row in rows for cell in row]
    grouped = next(filter(AMBIGUOUS_NUMBER.fullmatch, cells), None)
    if grouped and ("," in grouped or any(cell.isdecimal() and int(cell) > 9 for cell in cells)):
        raise InputError(
            f"{name} holds numbers such as {grouped}, whose mark may separate decimals or "
            "thousands. Save it with decimal points, and without thousands separators."
        )


def _parse_cells(rows: list[list[str]], name: str) -> NDArray[np.float64]:
    _check_thousands(rows, name)
    with suppress(ValueError):
        return np.array(rows, dtype=float)
    distinct_cells = {cell for row in rows for cell in row}
    mark = resolve_decimal_mark(distinct_cells, None)
    is_missing = {
        cell: is_missing_marker(cell) or cell.lower().lstrip("-") == "inf"
        for cell in distinct_cells
    }
    cells = [cell for cell in distinct_cells if not is_missing[cell]]
    numbers: dict[str, float | None] = dict.fromkeys(distinct_cells, np.nan)
    numbers.update(zip(cells, parse_column(cells, mark, True, True), strict=True))
    for row_number, row in enumerate(rows, 1):
        for cell in (cell for cell in row if numbers[cell] is None):
            raise InputError(f"{name} holds the text {cell!r} in row {row_number} of its matrix.")
    return np.array([[numbers[cell] for cell in row] for row in rows], dtype=float)
