"""The contents of one image file, of any format, as a grid and its frames."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covary.core.errors import InputError
from covary.core.validation import import_optional
from covary.data.spatial.spaces import Grid
from covary.io.files import wrap_read_errors

IMAGE_SUFFIXES = (".nii", ".nii.gz", ".gii", ".gii.gz", ".img", ".hdr", ".mgz", ".mgh")
RIGHT_LABEL_OFFSET = 2**32
"""Added to the label numbers of a right hemisphere, which may repeat those of the left."""


@dataclass(frozen=True)
class Frames:
    """The volumes, maps or matrices of one file."""

    name: str
    grid: Grid
    frame_count: int
    read_frame: Callable[[int], NDArray[Any]]
    """Return the frame with the given index, in the grid's shape or flattened."""
    region_names: Mapping[int, str] = field(default_factory=dict)
    """The region name of each label number, in a label file."""
    spacing: tuple[float, str] = (0.0, "unknown")
    """The interval between the volumes of a series, and its unit."""
    array: NDArray[Any] | None = None
    """All volumes, if they are in memory."""
    background_label: int = 0
    """In a label file, the number of the elements that belong to no region."""

    def read_flat_frame(self, index: int) -> NDArray[Any]:
        """Return frame `index` as a vector of real numbers."""
        with wrap_read_errors(Path(self.name), "brain image"):
            values = np.ravel(self.read_frame(index))
        if values.dtype.kind not in "fiub":
            raise InputError(f"{self.name} holds {values.dtype} values, not real numbers.")
        return values


def import_nibabel() -> Any:
    """Return nibabel, which the extra `images` installs."""
    return import_optional("nibabel", "images", "To read images")


def is_image(name: str) -> bool:
    """Return whether the file `name` has the suffix of an image format."""
    return name.lower().endswith(IMAGE_SUFFIXES)


def format_file_name(path: Path) -> str:
    """Return the file's name for messages, with its directory if the name has no number."""
    has_number = any(character.isdecimal() for character in path.name)
    return path.name if has_number else Path(*path.parts[-2:]).as_posix()


def join_hemispheres(parts: list[Frames]) -> Frames:
    """Return the hemispheres of the same subjects as one surface."""
    if len(parts) == 1:
        return parts[0]
    name = " with ".join(part.name for part in parts)
    parts = sorted(parts, key=lambda part: part.grid.names)
    if [part.grid.names for part in parts] != [("left",), ("right",)]:
        raise InputError(f"{name} must be one file, or the left and the right hemisphere.")
    left, right = parts
    if left.frame_count != right.frame_count:
        raise InputError(f"{name}: the hemispheres differ in their numbers of maps.")
    if left.background_label != right.background_label:
        raise InputError(f"{name}: give both hemispheres in the same format.")
    is_sparse = left.grid.is_sparse or right.grid.is_sparse
    return Frames(
        name,
        Grid("surface", (left.grid.size, right.grid.size), ("left", "right"), is_sparse=is_sparse),
        left.frame_count,
        lambda index: np.concatenate([left.read_flat_frame(index), right.read_flat_frame(index)]),
        {
            **left.region_names,
            **{label + RIGHT_LABEL_OFFSET: region for label, region in right.region_names.items()},
        },
        background_label=left.background_label,
    )
