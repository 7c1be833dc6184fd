"""Find the header among the first rows of a text file or a sheet."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, zip_longest

from covary.core.errors import InputError
from covary.core.formatting import format_count, format_list
from covary.io.columns.numbers import NUMERAL
from covary.io.hints import format_setting_hint
from covary.io.subjects.subject_ids import is_id_name
from covary.io.tables.freesurfer import has_freesurfer_header
from covary.io.tables.raw_table import is_missing_marker

Record = tuple[int, list[str]]
"""The line number and cells of a non-empty row."""
HeaderOption = bool | int | None
"""Whether the file has a header, or its line number, or None to detect it."""

NO_HEADER_NOTE = "It has no header, so its columns are numbered from 1."
COMMENT_PREFIXES = ("#", "%")

_UNNAMED = re.compile(r"^Unnamed: \d+$")
"""The name that pandas gives to the index column of a file that it saved earlier."""
_SAMPLE_SIZE = 40
_IRREGULAR_VALUE = re.compile(r"(?!1/[a-z])\W*\d.*|[-+]?inf(inity)?|#[a-z/0]+[!?]", re.IGNORECASE)
"""Matches a value such as (1.5), inf or #DIV/0!, but not a unit such as mm3 or 1/s."""


@dataclass(frozen=True)
class HeaderLayout:
    """The column names and the position of the first data row."""

    names: list[str]
    data_start: int
    """The number of records before the first data row."""
    notes: list[str]


def get_trimmed_length(row: Sequence[str]) -> int:
    """Return the length of `row` without its trailing blank cells."""
    count = len(row)
    while count and not row[count - 1].strip():
        count -= 1
    return count


def _is_numeral(cell: str) -> bool:
    return NUMERAL.fullmatch(cell.strip()) is not None


def _mask_digits(cell: str) -> str:
    """Replace each run of digits with "0", so that sub-1 and sub-22 are equal."""
    return re.sub(r"\d+", "0", cell.strip())


def _find_id_cell(row: Sequence[str]) -> int | None:
    if has_freesurfer_header(row):
        return 0
    return next((index for index, cell in enumerate(row[:_SAMPLE_SIZE]) if is_id_name(cell)), None)


class _BodyProfile:
    """Column statistics of the last preview rows, which follow any titles."""

    def __init__(self, preview_records: list[Record]) -> None:
        rows = [row for _, row in preview_records if not row[0].startswith(COMMENT_PREFIXES)]
        rows = rows or [preview_records[-1][1]]
        self.rows = rows = rows[len(rows) // 2 :][-_SAMPLE_SIZE:]
        self.width = Counter(map(get_trimmed_length, reversed(rows))).most_common(1)[0][0]
        columns = list(zip_longest(*(row[: 25 * _SAMPLE_SIZE] for row in rows), fillvalue=""))
        self.populated_columns = [
            i for i, c in enumerate(columns) if 2 * sum(map(bool, map(str.strip, c))) > len(c)
        ]
        self.numeric_columns = [
            index for index, cells in enumerate(columns) if any(map(_is_numeral, cells))
        ]

    def is_complete_row(self, row: list[str]) -> bool:
        """Return whether `row` has a non-blank cell in nearly every populated column."""
        cell_count = sum(
            bool(row[index].strip()) for index in self.populated_columns if index < len(row)
        )
        return cell_count >= max(
            min(2, len(self.populated_columns)), len(self.populated_columns) - 1, 1
        )

    def is_data_row(self, row: list[str]) -> bool:
        """Return whether `row` could be a data row, regardless of its missing values."""
        id_format = _mask_digits(row[0])
        has_same_format = "0" in id_format and id_format == _mask_digits(self.rows[-1][0])
        return len(row) >= self.width and has_same_format and get_trimmed_length(row) > 1


def detect_header(
    preview_records: list[Record], name: str, unit: str, header: HeaderOption
) -> HeaderLayout:
    """Locate the header, skipping titles and comments above it and descriptions below it."""
    if not preview_records:
        raise InputError(f"{name} is empty.")
    body = _BodyProfile(preview_records)
    if isinstance(header, bool | None):
        record_index = _find_first_record(preview_records, body, name, header is not False)
    elif header in (lines := [line for line, _ in preview_records]):
        record_index = lines.index(header)
    else:
        raise InputError(
            f"header is {header}, but {name} has no such non-empty {unit} near its start."
        )
    line, row = preview_records[record_index]
    remaining_rows = [
        cells for _, cells in preview_records[record_index + 1 :] if not cells[0].startswith("# ")
    ]
    data_rows = [[cell.strip() for cell in cells] for cells in remaining_rows[:_SAMPLE_SIZE]]
    notes = (
        [f"Skipped {format_count(record_index, unit)} of titles or comments."]
        if record_index
        else []
    )
    names = [_UNNAMED.sub("", " ".join(cell.split())) for cell in _strip_comment_prefix(row, body)]
    if header is None:
        header = _is_header(
            names[: get_trimmed_length(names)], data_rows, f"{name}, {unit} {line},"
        )
    if not header:
        width = max(get_trimmed_length(cells) for _, cells in preview_records[record_index:])
        return HeaderLayout(
            [str(index + 1) for index in range(width)], record_index, [*notes, NO_HEADER_NOTE]
        )
    if not data_rows:
        raise InputError(f"{name} has a header but no rows.")
    has_extra_column = all(len(cells) == len(names) + 1 for cells in data_rows)
    if has_extra_column and any(cells[-1] for cells in data_rows):
        names.insert(0, "")  # R writes no column name for its row names
    if any(
        is_annotation(names, data_rows[0], data_rows[1:])
        for is_annotation in (_is_description_row, _is_units_row)
    ):
        record_index += 1
        if any(
            lower and not upper for upper, lower in list(zip(names, data_rows[0], strict=False))[1:]
        ):
            names = merge_header_rows(names, data_rows[0])
            notes.append(f"Its header spans two {unit}s.")
        else:
            notes.append(f"Skipped the descriptions in {unit} {preview_records[record_index][0]}.")
    return HeaderLayout(names[: get_trimmed_length(names)], record_index + 1, notes)


def _strip_comment_prefix(row: list[str], body: _BodyProfile) -> list[str]:
    """Return `row` without a leading "#", because NumPy writes its header as a comment."""
    if row[0].strip() == "#" and get_trimmed_length(row) == body.width + 1:
        return row[1:]
    return [row[0].removeprefix("# "), *row[1:]]


def _find_first_record(
    preview_records: list[Record], body: _BodyProfile, name: str, may_have_header: bool
) -> int:
    """Return the index of the header record, or else of the first data record."""
    candidate = None
    for index, (_, row) in enumerate(preview_records):
        next_row = preview_records[index + 1][1] if index + 1 < len(preview_records) else row
        is_next_row_text = bool(body.numeric_columns) and not any(map(_is_numeral, next_row))
        if row[0].startswith(COMMENT_PREFIXES):
            row = _strip_comment_prefix(row, body)
            if (
                not may_have_header
                or is_next_row_text
                or next_row[0].startswith("# ")
                or get_trimmed_length(row) != body.width
            ):
                continue
        if body.is_data_row(row):
            return index if candidate is None else candidate
        if (
            may_have_header
            and (id_index := _find_id_cell(row)) is not None
            and get_trimmed_length(row) > 1
        ):
            has_two_row_header = (
                is_next_row_text and not "".join(next_row[id_index : id_index + 1]).strip()
            )
            prefers_candidate = (
                candidate is not None
                and get_trimmed_length(preview_records[candidate][1]) >= get_trimmed_length(row) - 1
            )
            prefers_candidate = prefers_candidate and (
                not body.numeric_columns or any(map(_is_numeral, row)) or _has_missing_cells(row)
            )
            if (
                get_trimmed_length(row) >= body.width or has_two_row_header
            ) and not prefers_candidate:
                return index
        is_title = get_trimmed_length(row) < body.width and is_next_row_text
        if candidate is None and body.is_complete_row(row) and not is_title:
            candidate = index
        elif candidate is not None and len(row) >= body.width and any(map(_is_numeral, row)):
            break
    if candidate is None:
        raise InputError(
            f"{name} has no recognisable header row. To give the header's line, "
            f"{format_setting_hint('header', preview_records[0][0])}"
        )
    return candidate


def _has_missing_cells(row: list[str]) -> bool:
    return any(map(is_missing_marker, row[1 : get_trimmed_length(row)])) or get_trimmed_length(
        row
    ) < len(row)


def _is_header(row: list[str], data_rows: list[list[str]], location: str) -> bool:
    """Return whether the cell types of `row` differ from those of `data_rows`."""
    numerals = [cell for cell in row if _is_numeral(cell)]
    if not data_rows or _find_id_cell(row) is not None:
        return True
    if not numerals:
        formats = [list(map(_mask_digits, cells)) for cells in (row, data_rows[0])]
        return not (formats[0] == formats[1] and any("0" in cell for cell in formats[0]))
    text_columns = [
        index
        for index, cell in enumerate(row)
        if not (_is_numeral(cell) or is_missing_marker(cell))
    ]
    mismatch_count = sum(
        any(_is_numeral(cells[i]) for cells in data_rows if i < len(cells)) for i in text_columns
    )
    if mismatch_count >= min(2, len(numerals)):
        return True
    # Columns may be numbered. Some tools append a label column and restart the numbering at 0.
    if (len(numerals) >= 3 or not row[0]) and numerals[0] in ("0", "1"):
        sequence = [str(int(numerals[0]) + step) for step in range(len(numerals))]
        if numerals == sequence or (len(numerals) > 4 and numerals == [*sequence[:-1], "0"]):
            return True
    has_same_format = not _is_numeral(row[0]) and _mask_digits(row[0]) == _mask_digits(
        data_rows[0][0]
    )
    is_increasing = (
        _is_increasing(numerals)
        and not (len(numerals) > 3 and _is_increasing(data_rows[0]))
        and not has_same_format
    )
    if is_increasing and len(numerals) >= 10:  # such as frequencies, or an atlas's labels
        return True
    if is_increasing or mismatch_count or not row[0]:
        raise InputError(
            f"{location} holds numbers ({format_list(numerals, 3)}), which could name the columns "
            "or be the first subject. If they name the columns, "
            f"{format_setting_hint('header', True)} If the file has no header, "
            f"{format_setting_hint('header', False)}"
        )
    return False


def _is_increasing(row: list[str]) -> bool:
    numerals = (cell.replace(",", ".").replace("−", "-") for cell in row if _is_numeral(cell))
    values = [float(match[0]) for cell in numerals if (match := re.search(r"-?\d*\.?\d+", cell))]
    return all(a < b for a, b in pairwise(values))


def _is_description_row(names: list[str], row: list[str], data_rows: list[list[str]]) -> bool:
    """Return whether `row`, below the header, has units or descriptions, as in NDA's files."""
    if not data_rows or any(map(_is_numeral, row)):
        return False
    id_index = _find_id_cell(names) or 0
    id_cell = "".join(row[id_index : id_index + 1])
    ids = ["".join(cells[id_index : id_index + 1]) for cells in data_rows]
    lacks_id = not id_cell or id_cell == names[id_index] or is_id_name(id_cell) or " " in id_cell
    if not lacks_id or id_cell in ids or any(" " in cell for cell in ids):
        return False
    pairs = (pair for other in data_rows for pair in zip(row, other, strict=False))
    is_prose = sum(" " in cell for cell in row) > len(row) / 2
    return is_prose or any(_is_numeral(b) and not is_missing_marker(a) for a, b in pairs)


def _is_units_row(names: list[str], row: list[str], data_rows: list[list[str]]) -> bool:
    """Return whether `row` has no subject id, and text above most of the numeric columns.

    Text that recurs in its column is a value, such as a placeholder for a missing sample.
    """
    if any(map(_IRREGULAR_VALUE.fullmatch, row)):
        return False
    id_index, is_unit = _find_id_cell(names), []
    columns = zip(row, zip_longest(*data_rows, fillvalue=""), strict=False)
    for index, (cell, column) in enumerate(columns):
        is_numeric, is_text = any(map(_is_numeral, column)), not is_missing_marker(cell)
        may_be_id = index == (id_index or 0) and (id_index is not None or not is_numeric)
        if is_text and (cell in column or (may_be_id and any(map(str.isalnum, cell)))):
            return False
        if is_numeric:
            is_unit.append(is_text)
    return 2 * sum(is_unit) > len(is_unit)


def merge_header_rows(upper_row: list[str], lower_row: list[str]) -> list[str]:
    """Join two header rows into names. A merged cell is empty after its first column."""
    names, prefix = [], ""
    for upper, lower in zip_longest(upper_row, lower_row, fillvalue=""):
        prefix = upper or (prefix if lower else "")
        names.append(f"{prefix} {lower}".strip())
    return names
