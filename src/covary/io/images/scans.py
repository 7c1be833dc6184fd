"""Match subject ids to image files, or to the volumes of a series."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from covary.core.errors import InputError
from covary.core.formatting import format_count
from covary.data.spatial.spaces import Grid
from covary.execution import iterate_batches
from covary.io.files import expand_sources, is_glob_pattern, is_path
from covary.io.images.alignment import align_frames
from covary.io.images.file_ids import get_file_ids
from covary.io.images.formats.brain_images import open_image
from covary.io.images.formats.connectivity import open_matrices, resolve_symmetry
from covary.io.images.frames import Frames, join_hemispheres
from covary.io.images.hemispheres import strip_hemisphere
from covary.io.subjects.namespaces import qualify_ids
from covary.io.subjects.subject_ids import (
    IdNames,
    find_id_column,
    find_namespace_columns,
    is_explicit_key,
    is_id_name,
    read_displayed_cells,
    read_subject_ids,
)
from covary.io.subjects.summary_rows import find_summary_rows
from covary.io.subjects.visits import find_visit_columns, normalize_visits, read_visits
from covary.io.tables.decoding import read_text
from covary.io.tables.formats import open_table
from covary.io.tables.raw_table import Table
from covary.io.tables.typed import build_table_from_columns


class Scans:
    """A sequence of scans on one grid. Only the first file is opened until scans are read."""

    def __init__(
        self,
        sources: Any,
        ids: Any,
        id_pattern: str | None,
        matrices: bool,
        id_name: IdNames = None,
        keeps_sessions: bool = False,
    ) -> None:
        if ids is None and isinstance(sources, pd.Series) and not _has_positional_index(sources):
            ids = sources.index
        if not (files := expand_sources(sources)):
            raise InputError("No images were given.")
        self._are_matrices, self._is_directed = matrices, False
        first = self._open_file(files[0])
        self._is_directed = first.grid.is_directed
        self._file_groups = (
            _group_hemispheres(files)
            if first.grid.kind == "surface"
            else [[file] for file in files]
        )
        self.first_frames = join_hemispheres(
            [first, *map(self._open_file, self._file_groups[0][1:])]
        )
        if self.first_frames.grid.is_sparse:  # each file ends at its last vertex
            grids = [self._open_group(index).grid for index in range(len(self._file_groups))]
            shapes = [grid.shape for grid in grids if grid.names == self.first_frames.grid.names]
            shape = tuple(np.max(shapes, axis=0).tolist())
            self.first_frames = align_frames(
                self.first_frames, replace(self.first_frames.grid, shape=shape)
            )
        self.name = self.first_frames.name
        if len(self._file_groups) > 1:
            self.name = f"the {len(files):,} files like {first.name}"
        self._is_series = self.first_frames.frame_count > 1 and (
            len(self._file_groups) == 1 or ids is not None
        )
        self.frame_counts = [1] * len(self._file_groups)
        if self._is_series:
            self.frame_counts = [
                self.first_frames.frame_count,
                *(self._open_group(n).frame_count for n in range(1, len(self._file_groups))),
            ]
        self.ids: Any = None
        if ids is not None:
            source_list = sources if isinstance(sources, list | tuple) else [sources]
            if len(self._file_groups) > 1 and any(
                is_path(s) and is_glob_pattern(str(s)) for s in source_list
            ):
                raise InputError(
                    "`ids` follows the order of the files, which a pattern leaves open. List the "
                    "files, or take the ids from their names with id_pattern."
                )
            self.ids = self._check_ids(
                _read_ids(Path(ids), id_pattern, id_name, keeps_sessions) if is_path(ids) else ids
            )
        elif not self._is_series and all(isinstance(file, str) for file in files):
            names = [group[0] for group in self._file_groups]
            is_surface = first.grid.kind == "surface"
            self.ids = get_file_ids(names, id_pattern, is_surface, keeps_sessions)

    def __len__(self) -> int:
        return sum(self.frame_counts)

    def _check_ids(self, ids: Any) -> Any:
        if len(ids) != len(self):
            raise InputError(
                f"There are {format_count(len(ids), 'id')} for the "
                f"{format_count(len(self), 'scan')} of {self.name}. Give one for each, in their "
                "order."
            )
        return ids

    def _open_file(self, source: Any) -> Frames:
        frames = (open_matrices if self._are_matrices else open_image)(source)
        is_matrix = self._are_matrices or frames.grid.kind == "matrix"
        return resolve_symmetry(frames, self._is_directed) if is_matrix else frames

    def _open_group(self, index: int) -> Frames:
        """Open file group `index`: one file, or a pair of hemispheres."""
        return (
            join_hemispheres(list(map(self._open_file, self._file_groups[index])))
            if index
            else self.first_frames
        )

    def iterate_scans(
        self, indices: Sequence[int], grid: Grid, grid_name: str
    ) -> Iterator[NDArray[Any]]:
        """Yield the flattened scans with the increasing `indices`, each of which must be on `grid`.

        `grid_name` names the source of `grid` in errors.
        """
        group_indices = np.repeat(np.arange(len(self.frame_counts)), self.frame_counts)[indices]
        starts = np.cumsum(self.frame_counts) - self.frame_counts
        open_groups: dict[int, Frames] = {}
        if (
            grid.is_directed and not self._is_directed
        ):  # a directed matrix may happen to be symmetric
            self._is_directed = True
            self.first_frames = self._open_file(self._file_groups[0][0])

        def read_scan(batch: range) -> NDArray[Any]:
            group_index = int(group_indices[batch.start])
            if (frames := open_groups.get(group_index)) is None:
                frames = align_frames(self._open_group(group_index), grid)
                grid.check_alignment(frames.grid, grid_name, frames.name)
                if frames.frame_count != self.frame_counts[group_index]:
                    raise InputError(
                        f"{frames.name} holds {frames.frame_count:,} volumes or maps. Give one for "
                        "each subject, such as a contrast, or give the `ids` of all volumes."
                    )
                open_groups.update({group_index: frames} if self._is_series else {})
            return frames.read_flat_frame(int(indices[batch.start] - starts[group_index]))

        return iterate_batches(
            read_scan, len(indices), 1, 1 if self._is_series else -1, "Reading scans"
        )


def _has_positional_index(files: pd.Series) -> bool:
    """Return whether the index of `files` is an unnamed integer index, which holds no ids."""
    return files.index.name is None and files.index.dtype.kind == "i"


def _group_hemispheres(files: list[Any]) -> list[list[Any]]:
    """Group the surface files whose paths differ only in the hemisphere."""
    groups: dict[Any, list[Any]] = {}
    for index, file in enumerate(files):
        key = map(strip_hemisphere, Path(file).parts) if isinstance(file, str) else [index]
        groups.setdefault(tuple(key), []).append(file)
    return list(groups.values())


def _read_ids(path: Path, pattern: str | None, column: IdNames, keeps_sessions: bool) -> list[str]:
    """Read ids from a file with one per line, or from a table, whose visits become sessions."""
    lines = (
        []
        if path.suffix.lower() not in (".txt", ".csv", ".tsv", "")
        else read_text(path).split("\n")
    )
    lines = [line.strip().strip('"') for line in lines if line.strip()]
    if lines and not (column or is_id_name(lines[0]) or set("".join(lines)) & set(",;\t")):
        table: Table = build_table_from_columns(
            path.name, "a list", ["id"], [np.array(lines, object)]
        )
    else:
        table = open_table(path, header=True)
    if (column_index := find_id_column(table, column)) is None:
        raise InputError(f"{path.name} has no evident column of ids. Name it with `id`.")
    namespaces = read_visits(table, find_namespace_columns(table, column))
    ids = qualify_ids(
        read_subject_ids(table, column_index, pattern, skips_summaries=True), namespaces
    )
    # Summary rows after the last scan do not change the position of any id.
    summary_rows = set(find_summary_rows(read_displayed_cells(table, column_index)))
    while len(ids) - 1 in summary_rows:
        ids.pop()
    if None in ids:
        raise InputError(f"{path.name} has no id on {table.format_location(ids.index(None))}.")
    subjects = list(filter(None, ids))
    has_repeats = len(set(subjects)) < len(subjects)
    if keeps_sessions and (has_repeats or is_explicit_key(column)):
        return _append_sessions(subjects, table, find_visit_columns(table, column_index, column))
    return subjects


def _append_sessions(subjects: list[str], table: Table, columns: Sequence[int]) -> list[str]:
    """Return ids such as `sub-01_ses-2`, which join with a table of subjects and visits."""
    if not columns:
        return subjects
    sessions = normalize_visits(read_visits(table, columns))[: len(subjects)]
    for row, session in enumerate(sessions):
        if not (session.isascii() and session.isalnum()):
            raise InputError(
                f"{table.name}, {table.format_location(row)}, must name the scan's visit in one "
                "column, with letters and digits."
            )
    return [f"{subject}_ses-{session}" for subject, session in zip(subjects, sessions, strict=True)]
