"""Open FreeSurfer's `.annot` and `.label` files as masks or atlases."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from covary.core.errors import InputError
from covary.data.spatial.spaces import Grid
from covary.io.files import check_file_exists, is_path, wrap_read_errors
from covary.io.images.frames import RIGHT_LABEL_OFFSET, Frames, format_file_name, import_nibabel
from covary.io.images.hemispheres import get_hemisphere, strip_hemisphere

_BACKGROUND_NAME = re.compile(r"(^|[._ +])(unknown|background|medial.?wall|\?\?\?)$", re.IGNORECASE)


def is_annotation_file(source: Any) -> bool:
    """Return whether `source` is the path of an `.annot` file."""
    return is_path(source) and Path(source).suffix.lower() == ".annot"


def is_label_file(source: Any) -> bool:
    """Return whether `source` is the path of a `.label` file."""
    return is_path(source) and Path(source).suffix.lower() == ".label"


def open_annotation(path: Path) -> Frames:
    """Return each vertex's row in the colour table, or -1 for unlabelled and medial vertices."""
    check_file_exists(path)
    with wrap_read_errors(path, "FreeSurfer annotation"):
        # nibabel's own lookup gives a colour that the table lacks to the next region.
        vertex_colors, table, names = import_nibabel().freesurfer.read_annot(path, orig_ids=True)
        rows = np.arange(len(table))
        if len(names) < len(table):  # unused rows have no colour and no name; nor has "unknown"
            rows = np.flatnonzero(table[:, 4])
            names = names[len(names) == len(rows) + 1 :]
        regions = {
            row: name.decode(errors="replace")
            for row, name in zip(rows.tolist(), names, strict=True)
        }
    row_by_color = {
        table[row, 4]: row
        for row, name in reversed(regions.items())
        if table[row, 4] and not _BACKGROUND_NAME.search(name)
    }
    labels = pd.Series(vertex_colors.astype(np.int64)).map(row_by_color).fillna(-1).to_numpy()
    grid = Grid("surface", (len(labels),), (get_hemisphere(path),))
    return Frames(format_file_name(path), grid, 1, lambda _: labels, regions, background_label=-1)


def open_labels(paths: list[Path], scans: Frames, allows_overlap: bool) -> Frames:
    """Return one region for each `.label` file, on the surface of `scans`."""
    grid = scans.grid
    if grid.kind != "surface":
        raise InputError(f"{paths[0].name} lists surface vertices, but {scans.name} is {grid}.")
    labels, regions = np.zeros(grid.size, np.int64), {}
    for label, path in enumerate(paths, 1):
        check_file_exists(path)
        with wrap_read_errors(path, "FreeSurfer label"):
            vertices = import_nibabel().freesurfer.read_label(path)
        side = get_hemisphere(path)
        if len(grid.names) == 1 and "" in (side, *grid.names):
            side = grid.names[0]
        if side not in grid.names:
            raise InputError(
                f"The hemisphere of {path.name} is {side or 'not in its name (lh or rh)'}, but "
                f"{scans.name} has {grid}."
            )
        side_index = grid.names.index(side)
        is_on_grid = (vertices >= 0) & (vertices < grid.shape[side_index])
        if not (is_on_grid | (grid.is_sparse & (vertices >= 0))).all():
            raise InputError(
                f"{path.name} lists vertex {vertices[~is_on_grid][0]}, but {scans.name} has "
                f"{grid}. Give a label of the same surface."
            )
        indices = sum(grid.shape[:side_index]) + vertices[is_on_grid]
        if not allows_overlap and (other_label := labels[indices].max(initial=0)):
            raise InputError(
                f"{path.name} and {paths[other_label - 1].name} share vertices, but the regions of "
                "an atlas must be disjoint."
            )
        labels[indices] = label
        regions[label + RIGHT_LABEL_OFFSET * side_index] = strip_hemisphere(path.stem)
    return Frames(" with ".join(path.name for path in paths), grid, 1, lambda _: labels, regions)
