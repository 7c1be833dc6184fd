"""Resolve and expand input paths, and convert read failures to InputError."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from glob import escape, glob
from pathlib import Path
from typing import Any, TypeGuard

import pandas as pd

from covary.core.errors import InputError
from covary.core.formatting import suggest_name

SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def check_file_exists(path: Path) -> None:
    """Raise InputError, with the closest file name as a hint, unless `path` is a file."""
    if path.is_dir():
        raise InputError(f"{path} is a directory. Specify a file in it.")
    if not path.is_file():
        sibling_names = [
            other.name for other in path.parent.glob(f"*{path.suffix}") if other.is_file()
        ]
        hint = f" {suggest_name(path.name, sorted(sibling_names))}" if sibling_names else ""
        raise InputError(f"There is no file {path}.{hint}")


def resolve_parent_directory(path: Path) -> Path:
    """Return an absolute path that keeps a symlink's name, which gives the format and subject."""
    return path.parent.resolve() / path.name


def split_path_fragment(name: str | Path) -> tuple[Path, str | None]:
    """Split `book.xlsx#Visit 1` into the file path and the sheet or variable name, if any."""
    text = str(name)
    for suffix in (*SPREADSHEET_SUFFIXES, ".mat", ".npz"):
        if (end := text.lower().find(f"{suffix}#")) >= 0 and not Path(text).is_file():
            return Path(text[: end + len(suffix)]), text[end + len(suffix) + 1 :]
    return Path(text), None


@contextmanager
def wrap_read_errors(path: Path, format_name: str) -> Iterator[None]:
    """Convert the library-specific exceptions for a corrupt file to InputError."""
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise InputError(f"{path.name} cannot be read as a {format_name} file: {error}") from error


def is_path(source: Any) -> TypeGuard[str | os.PathLike[str]]:
    """Return whether `source` is a string or a path-like object."""
    return isinstance(source, str | os.PathLike)


def is_glob_pattern(name: str) -> bool:
    """Return whether `name` contains wildcards and is not an existing path."""
    return bool(set(name) & set("*?")) and not Path(name).exists()


def expand_glob(name: str) -> list[str]:
    """Return the sorted files that match the * and ? in `name`, or `[name]` without wildcards."""
    if not is_glob_pattern(name := expand_home_directory(name)):
        return [name]
    pattern, fragment = split_path_fragment(name)
    matches = glob(re.sub(r"\[", lambda m: escape(m[0]), str(pattern)), recursive=True)  # noqa: PTH207
    if not (files := sorted(file for file in matches if not Path(file).is_dir())):
        raise InputError(f"No file matches {name}.")
    return [file + f"#{fragment}" * bool(fragment) for file in files]


def list_input_files(name: str) -> list[Path]:
    """Return the files that are read for a path or pattern, including Analyze .img/.hdr pairs."""
    paths = [split_path_fragment(file)[0] for file in expand_glob(name)]
    paired_suffixes = {".img": ".hdr", ".hdr": ".img"}
    return paths + [
        path.with_suffix(paired_suffixes[path.suffix])
        for path in paths
        if path.suffix in paired_suffixes
    ]


def expand_sources(sources: Any) -> list[Any]:
    """Return `sources` as a list of paths and images, with glob patterns expanded."""
    source_list = (
        list(sources) if isinstance(sources, list | tuple | pd.Series | Iterator) else [sources]
    )
    return [
        item
        for source in source_list
        for item in (expand_glob(str(source)) if is_path(source) else [source])
    ]


def expand_home_directory(path: str | os.PathLike[str]) -> str:
    """Expand a leading ~ in `path`. `Path.expanduser` fails on a name such as ~$a.csv."""
    return os.path.expanduser(path)  # noqa: PTH111
