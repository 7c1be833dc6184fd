"""Convert feature values back to the image format that the features were read from."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from covary.core.errors import InputError
from covary.core.formatting import format_list
from covary.core.validation import import_optional, validate_choice
from covary.data.spatial.spaces import Grid, Space, get_table_space
from covary.data.views import Views

STRUCTURES = {"left": "CortexLeft", "right": "CortexRight"}


def get_spaces(source: Any) -> dict[str, tuple[Space, pd.Index]]:
    """Return each view's space and features, for a data frame, a `Views`, a model or an
    analysis.
    """
    source = getattr(source, "data", source) if not isinstance(source, pd.DataFrame) else source
    spaces: Mapping[str, tuple[Space | None, pd.Index]] = {}
    if isinstance(source, Space):
        spaces = {"": (source, source.features)}
    elif isinstance(source, pd.DataFrame):
        spaces = {"": (get_table_space(source), source.columns)}
    elif isinstance(source, Views):
        spaces = {view: (space, source.columns[view]) for view, space in source.spaces.items()}
    elif hasattr(source, "fitted_views_"):
        spaces = {
            view: (fitted_view.space, fitted_view.columns)
            for view, fitted_view in source.fitted_views_.items()
        }
    elif hasattr(source, "space_"):
        spaces = {source.view_: (source.space_, source.features_)}
    return {view: (space, names) for view, (space, names) in spaces.items() if space is not None}


def get_view_space(source: Any, view: str | None = None) -> tuple[Space, pd.Index]:
    """Return one entry of `get_spaces`. `view` is optional if only one view has images."""
    spaces = get_spaces(source)
    return spaces[select_space_view(spaces, view, source)]


def select_space_view(spaces: Mapping[str, Any], view: str | None, source: Any) -> str:
    """Return the key of `spaces` that `view` selects. They are the spaces of `source`."""
    if not spaces:
        raise InputError(
            f"This {type(source).__name__} holds no images. Give the data frame from read_images "
            "or read_connectivity, or a Views or a fitted model that was made from it."
        )
    if view is None and len(spaces) > 1:
        raise InputError(f"Name the view: {format_list(spaces)}.")
    if view is not None and "" not in spaces:
        validate_choice("view", view, spaces)
    return view if view is not None and view in spaces else next(iter(spaces))


def to_image(values: Any, like: Any, view: str | None = None, *, fill: float = 0.0) -> Any:
    """Convert feature values to an image of the kind that the features were read from.

    Parameters
    ----------
    values : series, data frame or array
        Features, or features x maps. Those with an index are matched by it.
    like
        The data frame from `read_images`, or a `Views`, fitted model or analysis that has it.
    view : str
        Needed only where several views have images.
    fill : float
        The value of elements that have no feature value. For p-values, use 1.

    Returns
    -------
    image, data frame or dict
        A NIfTI, GIFTI or CIFTI image, with one map for each column. For two hemispheres, a dict
        of "left" and "right". For connectivity, a nodes x nodes data frame, or a dict of them by
        column.
    """
    space, features = get_view_space(like, view)
    is_multi_map = np.ndim(values) == 2
    if not isinstance(values, pd.Series | pd.DataFrame):
        if np.ndim(values) not in (1, 2) or len(values) != len(features):
            raise InputError(
                f"Expected a value for each of {len(features):,} features, but the shape is "
                f"{np.shape(values)}."
            )
        values = pd.DataFrame(values, features)
    table = pd.DataFrame(values)
    maps = np.array([space.map_to_elements(column, fill) for _, column in table.items()])
    grid = space.grid
    if grid.kind == "matrix" and grid.cifti_header is None:
        matrices = [pd.DataFrame(row.reshape(grid.shape), grid.names, grid.names) for row in maps]
        return dict(zip(table.columns, matrices, strict=True)) if is_multi_map else matrices[0]
    if grid.kind == "matrix" and is_multi_map:
        return {name: to_image(column, space, fill=fill) for name, column in table.items()}
    return build_image(grid, maps, [str(name) for name in table.columns], is_multi_map)


def build_image(grid: Grid, maps: NDArray[np.float32], names: list[str], is_multi_map: bool) -> Any:
    """Return the NIfTI, GIFTI or CIFTI image of `maps`, which are shaped (maps, elements)."""
    nibabel = import_optional("nibabel", "images", "To make images")
    if grid.kind == "volume":
        volumes = np.moveaxis(maps.reshape(-1, *grid.shape), 0, -1)
        image_class = nibabel.Nifti1Image if max(grid.shape) < 2**15 else nibabel.Nifti2Image
        image = image_class(volumes if is_multi_map else volumes[..., 0], grid.affine)
        image.set_sform(grid.affine, grid.nifti_space_code or "aligned")
        image.header.set_xyzt_units("mm")
        return image
    if grid.kind == "surface":
        parts = zip(grid.names, np.hsplit(maps, np.cumsum(grid.shape)[:-1]), strict=True)
        images = {
            side: _build_gifti(nibabel.gifti, side, side_maps, names, grid.is_sparse)
            for side, side_maps in parts
        }
        return images if len(images) > 1 else images[grid.names[0]]
    axis, cifti = parse_cifti_axis(grid), nibabel.cifti2
    if grid.kind == "matrix":
        image, intent = cifti.Cifti2Image(maps.reshape(grid.shape), (axis, axis)), "ConnParcels"
    else:
        image = cifti.Cifti2Image(maps, (cifti.ScalarAxis(names), axis))
        intent = "ConnParcelScalr" if isinstance(axis, cifti.ParcelsAxis) else "ConnDenseScalar"
    image.nifti_header.set_intent(intent)
    return image


def _build_gifti(
    gifti: Any, side: str, maps: NDArray[np.float32], names: list[str], is_sparse: bool
) -> Any:
    arrays = [
        gifti.GiftiDataArray(values.copy(), meta={"Name": name})
        for values, name in zip(maps, names, strict=True)
    ]
    if is_sparse:  # the size of the mesh is unknown
        vertices = np.arange(maps.shape[1], dtype=np.int32)
        arrays.insert(0, gifti.GiftiDataArray(vertices, "node index"))
    meta = {"AnatomicalStructurePrimary": STRUCTURES[side]} if side else {}
    return gifti.GiftiImage(darrays=arrays, meta=gifti.GiftiMetaData(meta))


def parse_cifti_axis(grid: Grid) -> Any:
    """Return the brain-model or parcel axis of the CIFTI header of `grid`."""
    parser = import_optional("nibabel.cifti2.parse_cifti2", "images", "For CIFTI").Cifti2Parser()
    parser.parse(string=(grid.cifti_header or "").encode())
    return parser.header.get_axis(1)
