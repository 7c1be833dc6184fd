"""Tables from the variables of NumPy and MATLAB files."""

from collections.abc import Callable, Iterator, Mapping
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covary.core.errors import InputError
from covary.core.formatting import format_list
from covary.core.memory import check_memory
from covary.io.subjects.subject_ids import is_id_name
from covary.io.tables.raw_table import Table, check_table_size
from covary.io.tables.typed import build_table_from_columns

VariableReader = Callable[[list[str]], dict[str, Any]]


def open_matlab_file(
    path: Path, import_hdf5_reader: Callable[[], Any]
) -> tuple[list[str], VariableReader]:
    """Return the names of the file's variables, and a function that reads a subset of them."""
    from scipy.io import loadmat, matlab, whosmat

    element_counts: dict[str, int] = {}
    is_hdf5 = matlab.matfile_version(str(path))[0] == 2
    if is_hdf5:
        library = import_hdf5_reader()
        with library.core.h5py.File(path) as file:
            element_counts = {
                n: getattr(dataset, "size", 0) for n, dataset in file.items() if n[0] != "#"
            }
    else:
        variable_info = whosmat(path)
        if any(kind == "opaque" or name == "None" for name, _, kind in variable_info):
            raise InputError(
                f"{path.name} holds a MATLAB table or string array, which only MATLAB can read. "
                "Export it with writetable, or save matrices and cell arrays."
            )
        element_counts = {
            name: prod(shape) for name, shape, _ in variable_info if not name.startswith("__")
        }

    def read_variables(names: list[str]) -> dict[str, Any]:
        required_bytes = 16 * sum(element_counts[name] for name in names)
        check_memory(
            required_bytes, f"Reading {path.name}", f'Name one variable, as in "{path.name}#X".'
        )
        if is_hdf5:
            variables = library.loadmat(path, only_include=names, verbose=False)
        else:
            variables = loadmat(path, variable_names=names, simplify_cells=True)
        return {name: variables[name] for name in names}

    return list(element_counts), read_variables


def _flatten_variables(variables: Mapping[str, Any]) -> Iterator[tuple[str, NDArray[Any]]]:
    """Yield (name, array) pairs, with structs and structured arrays split into their fields."""
    for name, value in variables.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):  # one per subject
            value = {field: [record[field] for record in value] for field in value[0]}
        if getattr(getattr(value, "dtype", None), "names", None):
            value = {field: value[field] for field in value.dtype.names}
        if isinstance(value, Mapping):
            prefix = (
                f"{name}." if sum(isinstance(v, Mapping) for v in variables.values()) > 1 else ""
            )
            yield from (
                (prefix + field_name, array) for field_name, array in _flatten_variables(value)
            )
        elif isinstance(value, list) or getattr(value, "dtype", None) == np.dtype(object):
            cells = np.frompyfunc(_unwrap_cell, 1, 1)(_to_object_array(value))
            if (
                cells.ndim == 2
                and cells.shape[1] > 1
                and _is_text_row(cells[0]) > _is_text_row(cells[-1])
            ):
                yield from zip(cells[0], cells[1:].T, strict=True)  # its first row is a header
            else:
                yield name, cells[:, 0] if cells.ndim == 2 and cells.shape[1] == 1 else cells
        else:
            yield name, np.asarray(value)


def _is_text_row(row: NDArray[Any]) -> bool:
    return all(isinstance(cell, str) for cell in row)


def _to_object_array(value: Any) -> NDArray[Any]:
    return value if isinstance(value, np.ndarray) else np.array(value, dtype=object)


def _unwrap_cell(value: Any) -> Any:
    """Return the value of a MATLAB cell, which is often an array of size 0 or 1."""
    if isinstance(value, np.ndarray | list) and np.size(value) <= 1:
        return np.ravel(value)[0] if np.size(value) else None
    return value


def build_table_from_variables(name: str, format_name: str, variables: Mapping[str, Any]) -> Table:
    """Concatenate the variables with one row per subject. A matrix X gives X_1, X_2 and so on."""
    arrays = [
        (array_name, array) for array_name, array in _flatten_variables(variables) if array.ndim
    ]
    if subject_count := next(
        (len(a) for array_name, a in arrays if is_id_name(array_name) and a.ndim == 1), 0
    ):
        matching_arrays = [
            (array_name, a) for array_name, a in arrays if len(a) == subject_count and a.ndim <= 2
        ]
        arrays = matching_arrays if len(matching_arrays) > 1 else arrays
    if not arrays:
        raise InputError(f"{name} holds no array with one row per subject.")
    if len({len(a) for _, a in arrays}) > 1 or any(a.ndim > 2 for _, a in arrays):
        shapes = (
            f"{array_name} {' x '.join(map(str, a.shape))}".strip() for array_name, a in arrays
        )
        hint = f' Name one after the file, as in "{name}#{next(iter(variables))}".'
        raise InputError(
            f"{name} is not a table with one row per subject: it holds {format_list(shapes, 12)}."
            + hint * (len(variables) > 1)
        )
    header, columns = [], []
    for array_name, array in arrays:
        if array.dtype.kind == "c":
            raise InputError(f"{name} contains complex numbers. Save real-valued arrays.")
        check_table_size(name, len(array), prod(array.shape[1:]), 0)
        if array.ndim == 1:
            header.append(array_name or "1")
            columns.append(array)
        else:
            prefix = f"{array_name}_" if len(arrays) > 1 else ""
            header += [f"{prefix}{index + 1}" for index in range(array.shape[1])]
            columns += list(np.asarray(array).T)
    return build_table_from_columns(name, format_name, header, columns)
