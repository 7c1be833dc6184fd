"""A table of text with its title and notes."""

from collections.abc import Iterable
from dataclasses import dataclass

import pandas as pd

from covary.core.formatting import format_p
from covary.data.columns.descriptions import CONTROL_CHARACTER

INDENT = "\N{EM SPACE}"
"""The prefix of a level's row. Unlike a space, it stops a spreadsheet from parsing the label."""

TABLE_NAMES = ("sample", "modes", "features")


def list_table_files(table_names: Iterable[str] = TABLE_NAMES) -> list[str]:
    """Return the name of each table's CSV file, and then those of the Excel and Word files."""
    return [*(f"{name}.csv" for name in table_names), "tables.xlsx", "tables.docx"]


@dataclass(frozen=True)
class ManuscriptTable:
    """A table whose cells are rounded and formatted."""

    title: str
    header: list[str]
    rows: list[list[str]]
    notes: list[str]
    label_count: int
    """The number of leading columns that identify a row."""

    def to_frame(self) -> pd.DataFrame:
        """Return the cells, with the title and the notes in `attrs`."""
        frame = pd.DataFrame(self.rows, columns=self.header, dtype=str)
        frame.attrs = {"title": self.title, "notes": self.notes}
        return frame

    def replace_control_characters(self) -> "ManuscriptTable":
        """Return a copy with a space for each character that XML or a table cell cannot hold."""
        (title,), header, notes, *rows = (
            [CONTROL_CHARACTER.sub(" ", text) for text in texts]
            for texts in ([self.title], self.header, self.notes, *self.rows)
        )
        return ManuscriptTable(title, header, rows, notes, self.label_count)


def format_table_p(p: float, minimum_p: float) -> str:
    """Return `p` to 3 decimals, or as a bound. More decimals prevent rounding up to 0.050."""
    if p < 0.001:
        return "< 0.001"
    text = format_p(p, minimum_p)
    return f"{p:.3f}" if text[0].isdecimal() and not 0.0495 <= p < 0.05 else text
