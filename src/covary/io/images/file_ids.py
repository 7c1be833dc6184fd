"""Take the ids of scans from the paths of their files."""

import os
import re
from pathlib import Path

import pandas as pd

from covary.core.errors import InputError
from covary.core.formatting import format_list
from covary.io.files import split_path_fragment
from covary.io.images.hemispheres import strip_hemisphere
from covary.io.subjects.subject_ids import compile_id_pattern

_SUBJECT = re.compile(r"sub-[A-Za-z0-9+]+")
"""A BIDS subject. It may follow other characters, because SPM prepends letters to names."""
_SESSION = re.compile(r"(?<![A-Za-z0-9])ses-[A-Za-z0-9+]+")
_TISSUE_PREFIX = re.compile(r"^(s\d*)?m0?w[cp][1-3](?=.)")
"""The file name prefix of the modulated tissue maps of SPM and CAT12."""
_EXTENSION = re.compile(
    r"(\.(func|shape|time|[dp](scalar|tseries)|pconn))?\.[a-z]+(\.gz)?$", re.IGNORECASE
)


def _search_path(pattern: re.Pattern[str], parts: tuple[str, ...]) -> str | None:
    """Return the match in the file's name, or else in its directories."""
    match = pattern.search(parts[-1]) or pattern.search("/".join(parts))
    return match[pattern.groups] if match else None


def get_file_ids(
    files: list[str], pattern: str | None, is_surface: bool, keeps_sessions: bool
) -> list[str]:
    """Return ids from `pattern`, BIDS entities, the file's name, or the directory that differs.

    The session is part of a BIDS id if `keeps_sessions`, or if a subject has several scans.
    """
    paths = [split_path_fragment(file)[0].absolute() for file in files]
    # A study's root directory, such as /data/2024, says nothing about its subjects.
    root_length = len(Path(os.path.commonpath([path.parent for path in paths])).parts)
    relative_parts = [path.parts[root_length if len(paths) > 1 else -3 :] for path in paths]
    id_pattern = _SUBJECT if pattern is None else compile_id_pattern(pattern)
    matches = [_search_path(id_pattern, parts) for parts in relative_parts]
    ids = list(filter(None, matches))
    if len(ids) < len(files):
        if pattern is not None:
            file = next(file for file, match in zip(files, matches, strict=True) if not match)
            raise InputError(f"id_pattern {pattern!r} finds no id in {file}.")
        ids = [_TISSUE_PREFIX.sub("", _EXTENSION.sub("", path.name)) for path in paths]
        if is_surface:
            ids = [strip_hemisphere(stem).rstrip("._-") for stem in ids]
        if len(set(ids)) == 1 < len(ids):
            ids = [parts[0] for parts in relative_parts]
    elif pattern is None and (keeps_sessions or len(set(ids)) < len(ids)):
        sessions = [_search_path(_SESSION, parts) for parts in relative_parts]
        ids = ["_".join(filter(None, pair)) for pair in zip(ids, sessions, strict=True)]
    if (is_repeated := pd.Index(ids).duplicated(keep=False)).any():
        repeated_id = ids[int(is_repeated.argmax())]
        names = [
            "/".join(parts)
            for parts, id_ in zip(relative_parts, ids, strict=True)
            if id_ == repeated_id
        ]
        raise InputError(
            f"Several files have the id {repeated_id!r}: {format_list(names, 3)}. Narrow the "
            "pattern of the files, or give an id_pattern that distinguishes them, such as "
            "'sub-[0-9]+_run-[0-9]+'."
        )
    return ids
