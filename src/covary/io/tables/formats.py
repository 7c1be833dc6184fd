"""Open a table in any format."""

import zipfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from covary.core.errors import InputError
from covary.core.formatting import format_list, suggest_name
from covary.core.memory import check_memory
from covary.core.validation import import_optional
from covary.io.columns.numbers import NUMERAL
from covary.io.files import SPREADSHEET_SUFFIXES, check_file_exists, wrap_read_errors
from covary.io.subjects.subject_ids import is_id_name
from covary.io.tables.array_files import build_table_from_variables, open_matlab_file
from covary.io.tables.delimited import DelimitedTable
from covary.io.tables.freesurfer import orient_freesurfer_table
from covary.io.tables.header import HeaderOption, detect_header, get_trimmed_length
from covary.io.tables.merged_cells import fill_merged_cells, read_ods_ranges
from covary.io.tables.raw_table import (
    MAX_PREVIEW_ROW_COUNT,
    Table,
    check_table_size,
    get_preview_row_count,
    is_missing_marker,
)
from covary.io.tables.typed import TypedTable, format_cell
from covary.io.tables.vest import is_vest, read_vest

_READSTAT_FORMATS = {
    ".sav": ("SPSS", "read_sav"),
    ".zsav": ("SPSS", "read_sav"),
    ".dta": ("Stata", "read_dta"),
}


def open_table(path: Path, fragment: str | None = None, header: HeaderOption = None) -> Table:
    """Open a table in the format of its suffix; an unrecognised suffix means delimited text.

    `fragment` is the name of a sheet or variable.
    """
    check_file_exists(path)
    suffix, name = path.suffix.lower(), path.name + (f"#{fragment}" if fragment else "")
    if suffix in SPREADSHEET_SUFFIXES:
        return orient_freesurfer_table(_open_spreadsheet(path, name, fragment, header))
    if fragment is None and is_vest(path):
        return read_vest(path)
    if suffix in (".mat", ".npz", ".npy"):
        format_name = "MATLAB" if suffix == ".mat" else "NumPy"
        with wrap_read_errors(path, format_name):
            return build_table_from_variables(
                name, format_name, read_array_variables(path, fragment)
            )
    if fragment is not None:
        raise InputError(f"{path.name} has no sheets or variables to choose {fragment!r} from.")
    if suffix in (".parquet", ".pq"):
        return _open_parquet(path)
    if suffix in _READSTAT_FORMATS:
        return _open_readstat_file(path, *_READSTAT_FORMATS[suffix])
    return orient_freesurfer_table(DelimitedTable(path, header))


def _import_format_library(module: str, path: Path) -> Any:
    return import_optional(module, "formats", f"To read {path.name}")


def _check_decompressed_size(path: Path) -> None:
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            byte_count = sum(member.file_size for member in archive.infolist())
        check_memory(3 * byte_count, f"Reading {path.name}", "Save only what you need.")


def _resolve_fragment(path: Path, fragment: str, valid_names: list[str]) -> str:
    matches = [name for name in valid_names if name == fragment]
    matches = matches or [
        name for name in valid_names if name.strip().lower() == fragment.strip().lower()
    ]
    if not matches:
        raise InputError(
            f"{path.name} has no sheet or variable named {fragment!r}. "
            f"{suggest_name(fragment, valid_names)}"
        )
    return matches[0]


def read_array_variables(path: Path, fragment: str | None) -> dict[str, Any]:
    """Return the variable `fragment` of a NumPy or MATLAB file, or all variables if it is None."""
    if path.suffix.lower() == ".npy":
        return {"": np.lib.format.open_memmap(path, mode="r")}
    if path.suffix.lower() == ".mat":
        names, read_variables = open_matlab_file(
            path, lambda: _import_format_library("mat73", path)
        )
        return read_variables([_resolve_fragment(path, fragment, names)] if fragment else names)
    _check_decompressed_size(path)
    with path.open("rb") as stream, np.load(stream, allow_pickle=False) as archive:
        names = archive.files
        return {
            name: archive[name]
            for name in ([_resolve_fragment(path, fragment, names)] if fragment else names)
        }


def _open_spreadsheet(path: Path, name: str, fragment: str | None, header: HeaderOption) -> Table:
    from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    with wrap_read_errors(path, "spreadsheet"), path.open("rb") as stream:
        _check_decompressed_size(path)
        workbook = CalamineWorkbook.from_filelike(stream)
        is_ods = path.suffix.lower() == ".ods"
        get_sheet = cache(partial(workbook.get_sheet_by_name, load_merged_cells=not is_ods))
        if fragment is None:
            visible_names = [
                sheet.name
                for sheet in workbook.sheets_metadata
                if sheet.typ == SheetTypeEnum.WorkSheet
                and sheet.visible == SheetVisibleEnum.Visible
            ]
            data_sheet_names = [
                sheet_name
                for sheet_name in visible_names
                if len(visible_names) == 1 or _has_numeric_rows(get_sheet(sheet_name))
            ] or visible_names
            if len(data_sheet_names) > 1:
                raise InputError(
                    f"{name} has several sheets: {format_list(data_sheet_names, 12)}. Name one "
                    f'after the file, as in "{name}#{data_sheet_names[0]}".'
                )
            fragment = next(iter(data_sheet_names), workbook.sheet_names[0])
        sheet = get_sheet(_resolve_fragment(path, fragment, workbook.sheet_names))
        check_table_size(name, sheet.height, sheet.width, 64)
        origin, rows = sheet.start or (0, 0), sheet.to_python()
        ranges = list(read_ods_ranges(path, sheet.name)) if is_ods else sheet.merged_cell_ranges
    records = [
        (origin[0] + number, row)
        for number, row in enumerate(rows, 1)
        if any(not isinstance(cell, str) or cell.strip() for cell in row)
    ]
    preview_row_count = 2 * get_preview_row_count(sheet.width)
    preview_records = [
        (line, [format_cell(cell) for cell in row]) for line, row in records[:preview_row_count]
    ]
    layout = detect_header(preview_records, name, "row", header)
    body, width = records[layout.data_start :], len(layout.names)
    for line, row in body:
        if get_trimmed_length([format_cell(cell) for cell in row[width:]]):
            raise InputError(f"{name}, row {line}, has cells in unnamed columns. Name them.")
    fill_merged_cells(rows, origin, ranges, body[0][0] - 1 if body else 0)
    cells = np.array([row[:width] for _, row in body], dtype=object)
    columns = [_convert_numeric_column(column) for column in cells.T]
    lines = np.array([line for line, _ in body])
    format_name = f"spreadsheet, sheet {sheet.name!r}"
    table = TypedTable(
        name, format_name, layout.names, lines, lambda indices, _: [columns[i] for i in indices]
    )
    table.notes = layout.notes
    table.integer_limits = dict.fromkeys(range(width), 10**15)  # Excel keeps 15 digits
    return table


def _has_numeric_rows(sheet: Any) -> bool:
    """Return whether several leading rows of `sheet` contain numbers, unlike a sheet of notes."""
    rows = sheet.to_python(nrows=MAX_PREVIEW_ROW_COUNT) if sheet.width > 1 else []
    return sum(any(NUMERAL.fullmatch(format_cell(cell)) for cell in row) for row in rows) > 1


def _convert_numeric_column(column: NDArray[Any]) -> NDArray[Any]:
    """Return `column` as floats if it has only numbers and empty cells, and otherwise unchanged."""
    is_empty = column == ""
    if not {type(value) for value in column[~is_empty]} <= {float, int}:
        return column
    return np.where(is_empty, np.nan, column).astype(float)


def _convert_to_array(column: pd.Series) -> NDArray[Any]:
    if column.dtype.kind == "f" or (column.dtype.kind in "iub" and not column.hasnans):
        return column.to_numpy(getattr(column.dtype, "numpy_dtype", None), na_value=np.nan)
    return column.to_numpy(dtype=object)


def _read_range_indexes(
    path: Path, index_metadata: list[Any], names: list[str], row_count: int
) -> dict[str, NDArray[Any]]:
    """Return the named indexes that pandas stored as a range and not as a column.

    pyarrow keeps that metadata when it filters or concatenates tables, so it can be stale.
    """
    indexes = {}
    for index in index_metadata:
        if not isinstance(index, dict) or not (name := index["name"]):
            continue
        labels = range(index["start"], index["stop"], index["step"])
        if len(labels) == row_count:
            indexes[name] = np.array(labels)
        elif is_id_name(name) and not any(map(is_id_name, names)):
            raise InputError(
                f"{path.name} has {row_count:,} rows, but its index {name!r} is stored as a range "
                f"of {len(labels):,} ids, so the rows' ids are unknown. Save the ids as a column "
                "(reset_index) before you filter or concatenate the tables."
            )
    return indexes


def _open_parquet(path: Path) -> Table:
    arrow = _import_format_library("pyarrow", path)
    parquet = _import_format_library("pyarrow.parquet", path)
    with wrap_read_errors(path, "Parquet"), parquet.ParquetFile(path) as file:
        schema, row_count = file.schema_arrow, file.metadata.num_rows
    # pandas stores its index last, and under a generated name if it has none.
    index_metadata = (schema.pandas_metadata or {}).get("index_columns", [])
    names = sorted(schema.names, key=lambda name: name not in index_metadata)
    ranges = _read_range_indexes(path, index_metadata, names, row_count)
    names[:0] = ranges

    def fetch_columns(indices: list[int], row_limit: int | None) -> list[NDArray[Any]]:
        selected_names = [names[i] for i in indices if names[i] not in ranges]
        with wrap_read_errors(path, "Parquet"), parquet.ParquetFile(path) as file:
            batch = (
                next(file.iter_batches(row_limit, columns=selected_names))
                if row_limit
                else file.read(selected_names)
            )
            # Integers with missing values remain objects, because a long id loses digits as a
            # float.
            arrays = {
                n: _convert_to_array(batch[n].to_pandas(integer_object_nulls=True))
                for n in selected_names
            }
        arrays |= ranges
        return [arrays[names[i]] for i in indices]

    check_table_size(path.name, row_count, 0)
    header = ["" if name.startswith("__index_level_") else name for name in names]
    table = TypedTable(path.name, "Parquet", header, np.arange(1, row_count + 1), fetch_columns)
    table.categorical_columns = {
        position
        for position, n in enumerate(names)
        if n not in ranges and arrow.types.is_dictionary(schema.field(n).type)
    }
    return table


def _open_readstat_file(path: Path, format_name: str, reader_name: str) -> Table:
    """Open an SPSS or Stata file. Values that the file declares missing are read as NaN."""
    read_file: Callable[..., Any] = getattr(_import_format_library("pyreadstat", path), reader_name)
    with wrap_read_errors(path, format_name):
        metadata = read_file(str(path), metadataonly=True)[1]
        names = list(metadata.column_names)
        row_count = metadata.number_rows or len(read_file(str(path), usecols=names[:1])[0])

    def fetch_columns(indices: list[int], row_limit: int | None) -> list[NDArray[Any]]:
        selected_names = [names[index] for index in indices]
        with wrap_read_errors(path, format_name):
            frame = read_file(str(path), usecols=selected_names, row_limit=row_limit or 0)[0]
        return [_convert_to_array(frame[name].infer_objects()) for name in selected_names]

    check_table_size(path.name, row_count, 0)
    table = TypedTable(path.name, format_name, names, np.arange(1, row_count + 1), fetch_columns)
    for index, name in enumerate(names):
        if metadata.readstat_variable_types[name] == "float":  # pyreadstat converts it to float64
            table.integer_limits[index] = 2**24
        labels = metadata.variable_value_labels.get(name, {}).items()
        if value_labels := {
            float(k): v for k, v in labels if not (isinstance(k, str) or is_missing_marker(str(k)))
        }:
            table.value_labels[index] = value_labels
    return table
