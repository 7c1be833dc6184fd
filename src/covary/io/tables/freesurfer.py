"""The layouts that FreeSurfer's aparcstats2table and asegstats2table write."""

import re
from collections.abc import Iterable, Sequence

import numpy as np

from covary.core.formatting import format_list
from covary.data.columns.absent_regions import CORTICAL_REGION, SUBCORTICAL_REGION
from covary.io.columns.numbers import NUMERAL
from covary.io.tables.raw_table import Table, check_table_size, is_missing_marker
from covary.io.tables.typed import build_table_from_columns

_MEASURE = "thickness|thicknessstd|area|volume|meancurv|gauscurv|foldind|curvind"
_APARC_TITLE = re.compile(rf"([lr]h)\.\S+\.({_MEASURE})", re.IGNORECASE)
_ASEG_TITLE = re.compile(r"measure:\w+", re.IGNORECASE)
_GLOBAL_MEASURES = ("etiv", "brainsegvolnotvent")
"""The columns that aparcstats2table writes without a hemisphere or a measure."""
_REGION = re.compile(
    rf"[lr]h_\S+_({_MEASURE})|{CORTICAL_REGION}|{SUBCORTICAL_REGION}|wm-[lr]h-\w+|eTIV",
    re.IGNORECASE,
)


def _has_region(names: Iterable[str]) -> bool:
    return any(_REGION.fullmatch(name.strip()) for name in names)


def _is_table_title(name: str) -> bool:
    return bool(_APARC_TITLE.fullmatch(name) or _ASEG_TITLE.fullmatch(name))


def has_freesurfer_header(header: Sequence[str]) -> bool:
    """Return whether the first column name is one that FreeSurfer writes, for any parcellation."""
    matches = list(map(_is_table_title, header[:2]))
    return any(matches[:1]) and not any(matches[1:])


def _is_annotation(cells: Sequence[str]) -> bool:
    """Return whether a column of a transposed table has text and no number."""
    has_number = any(NUMERAL.fullmatch(cell.strip()) for cell in cells)
    return not has_number and not all(map(is_missing_marker, cells))


def orient_freesurfer_table(table: Table) -> Table:
    """Return a table that was written with --transpose with one row per subject, else `table`."""
    region_columns = [i for i, name in enumerate(table.header) if _is_table_title(name)]
    if len(region_columns) != 1:
        return table
    [region_column] = region_columns
    columns = [column for column in range(len(table.header)) if column != region_column]
    if _has_region(table.header[column] for column in columns):
        return table
    if not _has_region(table.get_preview_cells(region_column)):
        return table
    check_table_size(table.name, len(table.line_numbers), len(table.header), 96)
    table.load_columns(text_columns=range(len(table.header)))
    cells = {column: table.read_cells(column).tolist() for column in columns}
    annotations = [column for column in columns if _is_annotation(cells[column])]
    columns = sorted(set(columns) - set(annotations))
    rows = np.array([[table.header[column], *cells[column]] for column in columns], dtype=object)
    header = [table.header[region_column], *table.read_cells(region_column).tolist()]
    transposed = build_table_from_columns(table.name, table.format_name, header, list(rows.T))
    transposed.row_unit = "subject"
    notes = [*table.notes, "Its columns are subjects, so it was transposed."]
    if annotations:
        names = format_list(table.header[column] for column in annotations)
        notes.append(f"Skipped the columns without numbers: {names}.")
    transposed.notes = notes
    return transposed


def get_qualified_name(table: Table, column: int) -> str:
    """Return a column's name in the default layout, for a table written with --parcid-only."""
    name, match = table.header[column], _APARC_TITLE.fullmatch(table.header[0])
    if not match or name.lower() in _GLOBAL_MEASURES or name.startswith(f"{match[1]}_"):
        return name
    return f"{match[1]}_{name}_{match[2]}"
