"""Parse numbers in locale-specific and accounting notations."""

import re
from collections.abc import Collection, Sequence

import numpy as np

from covary.backend.arrays import Floats
from covary.data.columns.labels import FULL_WIDTH_TO_ASCII, NUMBER

NUMERAL = re.compile(r"[-+−]?[\d.,]*\d(e[-+]?\d+)?", re.IGNORECASE)
"""Matches text that could be a number under any decimal mark."""
COMMA_NUMBER = re.compile(r"[-+]?(\d*|\d{1,3}([.\s]\d{3})+),\d+(e[-+]?\d+)?", re.IGNORECASE)
AMBIGUOUS_NUMBER = re.compile(r"[-+]?[1-9]\d{0,2}[,.]\d{3}")
"""Matches a number such as 1,234, whose mark is either decimal or a thousands separator."""

_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}([,'\s]\d{3})+(\.\d+)?")
_SHORT_INTEGER = re.compile(r"[-+]?\d{1,3}")
ACCOUNTING_NEGATIVE = re.compile(r"\(\s*([.,]?\d[\d.,'\s]*?)\s*\)|([.,]?\d[\d.,'\s]*?)\s?[-−]")
_SWAPPED_MARKS = str.maketrans(",.", ".,")
_BOOLEAN_VALUES = {"true": 1.0, "false": 0.0}


def infer_decimal_mark(cells: Collection[str]) -> str | None:
    """Return the decimal mark of the `cells` that have only one reading, if they agree."""

    def has_mark(mark: str, pattern: re.Pattern[str]) -> bool:
        marked_cells = (cell.strip() for cell in cells if mark in cell)
        return any(
            pattern.fullmatch(cell) and not AMBIGUOUS_NUMBER.fullmatch(cell)
            for cell in marked_cells
        )

    has_commas, has_points = has_mark(",", COMMA_NUMBER), has_mark(".", NUMBER)
    return None if has_commas == has_points else "," if has_commas else "."


def resolve_decimal_mark(cells: Collection[str], specified_mark: str | None) -> str:
    """Return the inferred decimal mark, or else `specified_mark`, or else a point."""
    return infer_decimal_mark(cells) or specified_mark or "."


def parse_number(cell: str, mark: str, is_mark_specified: bool) -> float | None:
    """Return `cell` as a number, or None for text. "1,234" is text unless `is_mark_specified`."""
    text = cell.translate(FULL_WIDTH_TO_ASCII).lower().replace("−", "-")
    if mark == ",":
        text = text.translate(_SWAPPED_MARKS)
    if _THOUSANDS.fullmatch(text) and (is_mark_specified or not AMBIGUOUS_NUMBER.fullmatch(text)):
        text = re.sub(r"[,'\s]", "", text)
    is_finite = NUMBER.fullmatch(text) and np.isfinite(float(text))
    return float(text) if is_finite else _BOOLEAN_VALUES.get(text)


def parse_column(
    cells: Sequence[str], mark: str, is_mark_specified: bool, is_mark_inferred: bool
) -> list[float | None]:
    """Parse a column's distinct `cells`, resolving the notations that depend on the other cells.

    `is_mark_inferred` means that the table has numbers which determine its decimal `mark`.
    """
    matches = [ACCOUNTING_NEGATIVE.fullmatch(cell) for cell in cells]
    magnitudes = [
        (match[1] or match[2]) if match else cell
        for match, cell in zip(matches, cells, strict=True)
    ]
    numbers = [parse_number(cell, mark, is_mark_specified) for cell in magnitudes]
    if None in numbers and _has_thousands_separators(magnitudes, mark, is_mark_inferred):
        numbers = [parse_number(cell, mark, True) for cell in magnitudes]
    if not any(matches):
        return numbers
    values, is_marked = np.array(numbers, dtype=float), np.array(list(map(bool, matches)))
    values[is_marked] *= -1 if _are_negatives(values[is_marked], values[~is_marked]) else np.nan
    return [None if np.isnan(value) else value for value in values.tolist()]


def _has_thousands_separators(cells: Sequence[str], mark: str, is_mark_inferred: bool) -> bool:
    """Return whether a cell such as 4,574 is an integer, given the other cells of its column."""
    texts = [cell.translate(_SWAPPED_MARKS) if mark == "," else cell for cell in cells]
    others = [text for text in texts if not AMBIGUOUS_NUMBER.fullmatch(text) or "." in text]
    if any("," in text and _THOUSANDS.fullmatch(text) for text in others):
        return True
    if not is_mark_inferred or not all(map(_SHORT_INTEGER.fullmatch, others)):
        return False
    # FreeSurfer writes 2.564 in any locale, and such a column may be in a table with decimal
    # commas.
    return mark == "." or any(len(text) >= 3 for text in others)


def _are_negatives(magnitudes: Floats, others: Floats) -> bool:
    """Return whether cells such as (1.5) are negative numbers, and not annotated positive ones.

    The `others` must have no minus sign, and the negatives must adjoin them.
    """
    magnitudes, others = magnitudes[~np.isnan(magnitudes)], others[~np.isnan(others)]
    if not len(magnitudes) or not len(others):
        return bool(np.any(magnitudes % 1))  # (1), (2) and (3) are categories
    distance = others.min() + magnitudes.min()
    return bool(others.min() >= 0 and 2 * distance <= max(np.ptp(others), np.ptp(magnitudes)))
