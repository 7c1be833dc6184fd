"""Serialise maps as the files of an output directory."""

import gzip
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd

from covary.data.spatial.images import to_image
from covary.data.spatial.spaces import Space
from covary.io.writing import encode_csv, sanitize_file_stem

_CIFTI_SUFFIX_BY_INTENT = {
    "ConnParcels": "pconn",
    "ConnParcelScalr": "pscalar",
    "ConnDenseScalar": "dscalar",
}


def build_unique_stems(names: Iterable[object]) -> list[str]:
    """Return a file stem for each name. All are numbered if two would be equal without case."""
    stems = [sanitize_file_stem(str(name)) for name in names]
    if len({stem.lower() for stem in stems}) == len(stems):
        return stems
    return [f"{stem}-{number}" for number, stem in enumerate(stems, 1)]


def serialize_maps(stem: str, columns: Mapping[str, pd.Series], space: Space) -> dict[str, bytes]:
    """Return the content of `maps/STEM_COLUMN` for each column, in the format of the input images.

    Elements without a value are 1 in maps of p-values, and 0 in other maps.
    """
    content_by_path = {}
    for name, values in columns.items():
        image = to_image(
            values.rename(name), space, fill=float(name.removeprefix("glm_") in ("p", "p_fwe"))
        )
        for suffix, content in _serialize_image(image, space).items():
            content_by_path[f"maps/{stem}_{name}{suffix}"] = content
    return content_by_path


def _serialize_image(image: Any, space: Space) -> dict[str, bytes]:
    if isinstance(image, pd.DataFrame):
        return {".csv": encode_csv(image.reset_index(names="", allow_duplicates=True))}
    if space.grid.kind == "volume":
        return {".nii.gz": gzip.compress(image.to_bytes(), 4, mtime=0)}
    if space.grid.kind == "surface":
        image_by_side = image if isinstance(image, dict) else {space.grid.names[0]: image}
        return {
            f"_hemi-{side[:1].upper()}" * bool(side) + ".func.gii": side_image.to_bytes()
            for side, side_image in image_by_side.items()
        }
    return {f".{_CIFTI_SUFFIX_BY_INTENT[image.nifti_header.get_intent()[0]]}.nii": image.to_bytes()}
