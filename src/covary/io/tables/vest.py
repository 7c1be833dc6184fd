"""FSL's VEST text format, as in design.mat, design.con and design.grp."""

import re
from pathlib import Path

import numpy as np

from covary.core.errors import InputError
from covary.io.files import wrap_read_errors
from covary.io.tables.decoding import read_text
from covary.io.tables.raw_table import Table
from covary.io.tables.typed import build_table_from_columns

FORMAT_NAME = "FSL matrix"

_SUFFIXES = (".mat", ".con", ".grp", ".fts")
_PREVIEW_BYTES = 2**14


def is_vest(path: Path) -> bool:
    """Return whether the file is FSL's text, which shares the suffix .mat with MATLAB's files."""
    if path.suffix.lower() not in _SUFFIXES:
        return False
    with path.open("rb") as stream:
        preview = stream.read(_PREVIEW_BYTES)
    return not preview.startswith(b"MATLAB") and b"/NumWaves" in preview


def read_vest(path: Path) -> Table:
    """Return the rows below /Matrix, with the columns numbered from 1."""
    preamble, _, body = read_text(path).partition("/Matrix")
    if not body.strip():
        raise InputError(f"{path.name} is an {FORMAT_NAME} file, but has no rows below /Matrix.")
    with wrap_read_errors(path, "VEST"):
        matrix = np.loadtxt(body.splitlines(), ndmin=2)
    for key, size in re.findall(r"/(NumWaves|NumPoints|NumContrasts)\s+(\d+)", preamble):
        if int(size) != matrix.shape[key == "NumWaves"]:
            raise InputError(
                f"{path.name} declares /{key} {size}, but its matrix has {len(matrix)} rows and "
                f"{matrix.shape[1]} columns. The file is truncated or was edited."
            )
    header = [str(number + 1) for number in range(matrix.shape[1])]
    return build_table_from_columns(path.name, FORMAT_NAME, header, list(matrix.T))
