"""Open a file of connectivity matrices."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.sparse import issparse

from covary.core.errors import InputError
from covary.core.formatting import format_list
from covary.data.spatial.spaces import Grid
from covary.io.files import check_file_exists, is_path, split_path_fragment, wrap_read_errors
from covary.io.images.formats.brain_images import open_image
from covary.io.images.formats.symmetry import is_symmetric, match_columns_to_rows, mirror_triangle
from covary.io.images.formats.text_matrix import read_text_matrix
from covary.io.images.frames import Frames, is_image
from covary.io.tables.formats import read_array_variables


def open_matrices(source: Any) -> Frames:
    """Open a square matrix or a stack of matrices: text, NumPy, MATLAB, CIFTI or an array."""
    if is_path(source) and is_image(str(source)):
        return open_image(source)
    name, nodes, values = "a matrix", None, source
    if isinstance(source, pd.DataFrame):
        order = match_columns_to_rows(list(source.columns), list(source.index))
        nodes, values = list(source.columns[order]), source.iloc[:, order]
    elif is_path(source):
        path, variable_name = split_path_fragment(str(source))
        check_file_exists(path)
        name = Path(*path.parts[-2:]).as_posix()
        if path.suffix.lower() in (".npy", ".npz", ".mat"):
            values = _read_array_variable(path, variable_name)
        else:
            nodes, values = read_text_matrix(path)
    stack = _convert_to_stack(values.toarray() if issparse(values) else np.asarray(values), name)
    node_count = stack.shape[1]
    has_default_names = nodes is None or list(map(str, nodes)) == list(map(str, range(node_count)))
    names = tuple(
        map(str, range(1, node_count + 1) if nodes is None or has_default_names else nodes)
    )
    if len(set(names)) < node_count:
        raise InputError(f"{name} repeats the names of some nodes.")
    return Frames(
        name, Grid("matrix", (node_count, node_count), names), len(stack), stack.__getitem__
    )


def _read_array_variable(path: Path, variable_name: str | None) -> Any:
    with wrap_read_errors(path, "NumPy or MATLAB"):
        values_by_name = read_array_variables(path, variable_name)
    arrays = {name: value for name, value in values_by_name.items() if np.ndim(value) in (2, 3)}
    if len(arrays) != 1:
        raise InputError(
            f"{path.name} must hold one matrix or one stack of them, but it has "
            f'{format_list(arrays) or "none"}. Name one after the file, as in "{path.name}#X".'
        )
    return next(iter(arrays.values()))


def _convert_to_stack(values: NDArray[Any], name: str) -> NDArray[Any]:
    """Return `values` as (subjects, nodes, nodes). MATLAB files have the subject axis last."""
    values = values[None] if values.ndim == 2 else values
    shape = " x ".join(map(str, values.shape[len(values) == 1 :]))
    if values.dtype.kind not in "fiub":
        raise InputError(f"{name} holds {values.dtype} values, not real numbers.")
    if values.ndim == 3 and len(set(values.shape)) == 1 and len(values) > 1:
        candidates = [
            stack
            for stack in (values, np.moveaxis(values, 2, 0))
            if all(is_symmetric(mirror_triangle(matrix)) for matrix in stack)
        ]
        if len(candidates) != 1:
            raise InputError(
                f"{name} is {shape}, so any axis may be the subjects. Save one file per subject."
            )
        return candidates[0]
    if values.ndim == 3 and values.shape[0] == values.shape[1] > 1:
        values = np.moveaxis(values, 2, 0)
    if values.ndim != 3 or values.shape[1] != values.shape[2] or values.shape[1] < 2:
        raise InputError(f"{name} is {shape}, but a connectivity matrix is square.")
    return values


def resolve_symmetry(frames: Frames, is_directed: bool = False) -> Frames:
    """Set `grid.is_directed` from the first matrix, and mirror undirected triangular matrices."""
    if frames.grid.kind != "matrix":
        raise InputError(f"{frames.name} is an image, not a connectivity matrix.")

    is_directed = is_directed or not is_symmetric(mirror_triangle(frames.read_frame(0)))

    def read_matrix(index: int) -> NDArray[np.float64]:
        if is_directed:
            return frames.read_frame(index)
        if not is_symmetric(matrix := mirror_triangle(frames.read_frame(index))):
            raise InputError(
                f"Matrix {index + 1} of {frames.name} is not symmetric, as the first is."
            )
        return matrix

    return replace(
        frames, grid=replace(frames.grid, is_directed=is_directed), read_frame=read_matrix
    )
