"""Encode the tables of a manuscript as CSV, Excel and Word files with reproducible bytes."""

import re
from codecs import BOM_UTF8
from collections.abc import Mapping, Sequence
from datetime import datetime
from io import BytesIO
from typing import Any
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

import docx
import xlsxwriter
from docx.enum.section import WD_ORIENT
from docx.enum.style import WD_STYLE_TYPE
from docx.enum.text import WD_ALIGN_PARAGRAPH
from docx.oxml import OxmlElement
from docx.oxml.ns import qn
from docx.shared import Inches, Pt

from covary.io.writing import encode_csv
from covary.report.tables.table import ManuscriptTable, list_table_files

_FILE_DATE = datetime(2000, 1, 1)
_MAX_WORD_VALUE_COLUMN_COUNT = 8
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_PARSED_LABEL = re.compile(
    rf"(?![1-9]\d{{0,10}}$|0$)([($€£]?\.?\d[\d .,:/%)+e-]*([ap]m)?|true|false"
    rf"|{_MONTH}[ /-]?\d+|\d+[ /-]?{_MONTH})",
    re.IGNORECASE,
)
"""Text that a spreadsheet would convert to a number or a date, such as 007, 1-2 or SEPT2."""


def encode_table_files(tables: Mapping[str, ManuscriptTable]) -> dict[str, bytes]:
    """Return by file name a CSV file for each of `tables`, and the Excel and Word files of all."""
    tables = {name: table.replace_control_characters() for name, table in tables.items()}
    contents = [*map(_encode_labeled_csv, tables.values())]
    contents += [_encode_workbook(tables), _encode_document(tables)]
    return dict(zip(list_table_files(tables), contents, strict=True))


def _encode_labeled_csv(table: ManuscriptTable) -> bytes:
    """Return the CSV file, with the byte order mark without which Excel misreads UTF-8."""
    frame = table.to_frame()
    for index in range(table.label_count):
        labels = frame.iloc[:, index]
        frame.iloc[:, index] = [f"'{x}" if _PARSED_LABEL.fullmatch(x) else x for x in labels]
    return BOM_UTF8 + encode_csv(frame)


def _measure_columns(rows: Sequence[Sequence[str]]) -> list[int]:
    """Return the width in characters that each column's longest line requires."""
    columns = zip(*rows, strict=True)
    return [min(60, 3 + max(map(len, "\n".join(cells).split("\n")))) for cells in columns]


def _encode_workbook(tables: Mapping[str, ManuscriptTable]) -> bytes:
    output = BytesIO()
    with xlsxwriter.Workbook(output, {"in_memory": True}) as workbook:
        workbook.set_properties({"created": _FILE_DATE})
        for number, (name, table) in enumerate(tables.items(), 1):
            _write_sheet(workbook, name.capitalize(), f"Table {number}. {table.title}", table)
    return output.getvalue()


def _write_sheet(workbook: Any, name: str, title: str, table: ManuscriptTable) -> None:
    sheet, widths = workbook.add_worksheet(name), _measure_columns([table.header, *table.rows])

    def write_text(row: int, column: int, text: str, **style: Any) -> None:
        # XlsxWriter would write "<r>...</r>" as the markup of rich text.
        text += " " * (text.startswith("<r>") and text.endswith("</r>"))
        sheet.write_string(row, column, text, workbook.add_format({"num_format": "@", **style}))

    write_text(0, 0, title, bold=True)
    for row, cells in enumerate([table.header, *table.rows], 1):
        style = {"bold": True, "top": 1} if row == 1 else {}
        style |= {"bottom": 1} if row in (1, len(table.rows) + 1) else {}
        for column, text in enumerate(cells):
            align = "left" if column < table.label_count else "right"
            write_text(row, column, text, align=align, **style)
    for row, note in enumerate(table.notes, len(table.rows) + 3):
        write_text(row, 0, note, num_format="General")
    for column, width in enumerate(widths):
        sheet.set_column(column, column, width)
    sheet.freeze_panes(2, 0)
    sheet.set_landscape()
    sheet.fit_to_pages(1, 0)
    sheet.ignore_errors({"number_stored_as_text": "A1:XFD1048576"})


def _encode_document(tables: Mapping[str, ManuscriptTable]) -> bytes:
    document = docx.Document()
    properties, section = document.core_properties, document.sections[0]
    properties.author = properties.comments = ""
    properties.created = properties.modified = _FILE_DATE
    section.orientation = WD_ORIENT.LANDSCAPE
    section.page_width, section.page_height = section.page_height, section.page_width
    section.left_margin = section.right_margin = Inches(0.8)
    for name in ("Table Label", "Table Value"):
        style: Any = document.styles.add_style(name, WD_STYLE_TYPE.PARAGRAPH)
        style.font.size = Pt(9)
        style.paragraph_format.space_before = style.paragraph_format.space_after = Pt(1.5)
    style.paragraph_format.alignment = WD_ALIGN_PARAGRAPH.RIGHT
    for number, table in enumerate(tables.values(), 1):
        caption = document.add_paragraph()
        caption.add_run(f"Table {number}. ").bold = True
        caption.add_run(table.title)
        caption.paragraph_format.page_break_before = number > 1
        caption.paragraph_format.keep_with_next = True
        value_indices = range(table.label_count, len(table.header))
        for start in range(0, len(value_indices), _MAX_WORD_VALUE_COLUMN_COUNT):
            indices = value_indices[start : start + _MAX_WORD_VALUE_COLUMN_COUNT]
            _add_word_table(document, table, [*range(table.label_count), *indices])
            document.add_paragraph(style="Table Label")
        document.add_paragraph(" ".join(table.notes), style="Table Label")
    document.save(output := BytesIO())
    return _remove_timestamps(output)


def _add_word_table(document: Any, table: ManuscriptTable, indices: list[int]) -> None:
    """Add the columns `indices`, with rules above and below and a header on every page."""
    grid = document.add_table(0, len(indices), "Light Shading")
    grid.autofit = False
    look = grid._tbl.tblPr.find(qn("w:tblLook"))
    for key, value in {"val": "0620", "firstColumn": "0", "noHBand": "1"}.items():
        look.set(qn(f"w:{key}"), value)
    header = ["\n(".join(heading.rsplit(" (", 1)) for heading in table.header]
    rows = [[texts[index] for index in indices] for texts in (header, *table.rows)]
    widths = _measure_columns(rows)
    inches_per_character = min(0.085, 9.4 / sum(widths))
    for column, width in zip(grid.columns, widths, strict=True):
        column.width = Inches(width * inches_per_character)
    for texts in rows:
        for index, text, cell in zip(indices, texts, grid.add_row().cells, strict=True):
            (paragraph,) = cell.paragraphs
            paragraph.add_run(text)
            # Assigning `paragraph.style` would search all styles for each cell.
            paragraph._p.style = "TableLabel" if index < table.label_count else "TableValue"
    grid.rows[0]._tr.get_or_add_trPr().append(OxmlElement("w:tblHeader"))


def _remove_timestamps(content: BytesIO) -> bytes:
    with ZipFile(content) as source, ZipFile(output := BytesIO(), "w") as target:
        for name in source.namelist():
            target.writestr(ZipInfo(name), source.read(name), ZIP_DEFLATED)
    return output.getvalue()
