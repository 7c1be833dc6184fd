"""Write files atomically, and encode tables as CSV that is safe from formula injection."""

import re
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pydantic_core import to_json

from covary.backend.arrays import Floats
from covary.core.errors import InputError

_FORMULA = re.compile(r"[\t\r]|\s*([=@]|[-+](?![\d.]+$))")
_RESERVED_CHARACTER = re.compile(r'[",\r\n]')
_CHUNK_CELL_COUNT = 50_000


def _escape_formula(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def _quote_cell(text: str) -> str:
    return '"' + text.replace('"', '""') + '"' if _RESERVED_CHARACTER.search(text) else text


def _format_cells(column: pd.Series) -> NDArray[np.object_]:
    """Return the CSV text of each cell of `column`. Each distinct value is formatted once."""
    kind, codes, values = column.dtype.kind, np.arange(len(column)), column
    if column.dtype != object and kind != "f":  # `factorize` merges 1 with True, and 0 with -0
        codes, values = pd.factorize(column)
    if kind == "O":
        texts = [_quote_cell(str(_escape_formula(value))) for value in values.tolist()]
    else:  # pandas would print single precision with the digits of double precision
        texts = (values.to_numpy() if kind == "f" else values).astype(str).tolist()
    return np.array([*texts, ""], object)[np.where(column.isna(), -1, codes)]


def _format_float_rows(values: Floats) -> list[str]:
    """Return each row as CSV text, in the shortest digits that read back exactly.

    `to_json` is 3 times faster than `repr`, and creates no string for a single cell.
    """
    text = to_json(values.tolist()).decode()[2:-2]
    if not np.isfinite(values).all():
        text = text.replace("NaN", "").replace("Infinity", "inf")
    return text.split("],[")


def encode_csv(table: pd.DataFrame) -> bytes:
    """Return `table` as UTF-8 CSV, with an apostrophe before text that resembles a formula."""
    header = table.head(0).rename(columns=_escape_formula).to_csv(index=False, lineterminator="\n")
    # A segment is a run of adjacent float columns, or the text of one other column.
    segments: list[NDArray[Any]] = []
    for is_float, group in groupby(enumerate(table.dtypes), lambda item: item[1] == np.float64):
        indices = [index for index, _ in group]
        if is_float:
            segments.append(table.iloc[:, indices[0] : indices[-1] + 1].to_numpy())
        else:
            segments += [_format_cells(table.iloc[:, index]) for index in indices]
    parts, step = [header.encode()], 1 + _CHUNK_CELL_COUNT // max(1, table.shape[1])
    for start in range(0, len(table) if segments else 0, step):
        chunks = (segment[start : start + step] for segment in segments)
        cells = [_format_float_rows(x) if x.ndim == 2 else x.tolist() for x in chunks]
        # A reader would skip an empty line, so a single missing cell is quoted.
        lines = [line or '""' for line in map(",".join, zip(*cells, strict=True))]
        parts.append("\n".join([*lines, ""]).encode())
    return b"".join(parts)


def encode_ranking(scores: pd.Series) -> bytes:
    """Return the lines "name, tab, score" of a .rnk file. Names are escaped as in `encode_csv`."""
    names = (_escape_formula(" ".join(str(name).split())) for name in scores.index)
    lines = (f"{name}\t{score!r}\n" for name, score in zip(names, scores.tolist(), strict=True))
    return "".join(lines).encode()


def check_output_directory(directory: Path) -> None:
    """Raise InputError unless files can be created in `directory`, which need not exist yet.

    Permission bits do not reflect read-only mounts or ACLs, so this creates a temporary entry.
    """
    try:
        ancestors = (directory, *directory.absolute().parents)
        parent = next(path for path in ancestors if path.is_symlink() or path.exists())
        if parent.is_file():
            raise InputError(f"{parent} is a file, not a directory. Change --out.")
        with TemporaryDirectory(prefix=".covary-", dir=parent):
            pass
    except OSError as error:
        raise InputError(
            f"The output directory {directory} is not writable: {error.strerror}. Change --out."
        ) from None


def write_atomically(path: Path, content: bytes) -> None:
    """Write `content` to `path`. A failure or interruption leaves an existing file unchanged."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".covary-", dir=path.parent) as staging_directory:
        (staged_path := Path(staging_directory, path.name)).write_bytes(content)
        staged_path.replace(path)


def sanitize_file_stem(name: str) -> str:
    """Return up to 80 characters of `name`, with those unsafe in a file name replaced by "-"."""
    return re.sub(r"[^\w-]+", "-", name)[:80]
