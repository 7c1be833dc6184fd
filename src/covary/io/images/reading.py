"""Read scans as a table of subjects x features that stores the location of each feature."""

from collections.abc import Sequence
from typing import Any, get_args

import numpy as np
import pandas as pd

from covary.core.diagnostics import emit_warning
from covary.core.errors import InputError
from covary.core.validation import validate_choice
from covary.data.spatial.images import get_view_space
from covary.data.spatial.spaces import Space
from covary.io.images.anatomy import attach_anatomy
from covary.io.images.features import ScanStream, ZeroPolicy, average_features, select_elements
from covary.io.images.regions import build_atlas_space, drop_uncovered_regions, read_mask
from covary.io.images.scans import Scans


def read_images(
    images: Any,
    *,
    mask: Any = None,
    atlas: Any = None,
    atlas_names: Any = None,
    label_atlas: Any = None,
    mesh: Any = None,
    ids: Any = None,
    id_pattern: str | None = None,
    like: Any = None,
    zeros: ZeroPolicy = "auto",
    keep_missing: bool = False,
) -> pd.DataFrame:
    """Read NIfTI, GIFTI or CIFTI images as subjects x features. `to_image` is the inverse.

    Parameters
    ----------
    images : path, pattern, nibabel image, or a list of these
        One file with a volume or map for each subject, or one file for each subject. Surface files
        whose names differ only in the hemisphere are joined.
    mask : path or image; for surfaces, one for each hemisphere
        Without one, the features are the elements that are nonzero in any scan. For surfaces, it
        may be FreeSurfer's `.annot` or `.label` files.
    atlas : as for `mask`
        The features are then the means of its regions.
    atlas_names : dict of label -> name, or the path of a table of both
    label_atlas : as for `mask`
        It names the regions in tables of clusters, and the features remain voxels or vertices. A
        volume may have another grid, in the same coordinate space.
    mesh : path or surface, one for each hemisphere
        The geometry of surface or CIFTI data, which clusters and TFCE require: a `.surf.gii` or
        FreeSurfer file, or one of nilearn's meshes.
    ids : list, or the path of a list or a table
        In the order of the scans. Without them, files are named by their sub-label or their name,
        and the volumes of a series are numbered.
    id_pattern : str
        A regular expression that takes the id from each file's name.
    like : a fitted model, or a data frame from this function
        Read new scans with its features.
    zeros : "auto", "missing" or "real"
        Whether an exact zero marks an element outside a scan's coverage. By default the
        distribution of the other values decides, or else `like` does.
    keep_missing : bool
        Retain the elements that at least half of the scans have, with NaN in the other scans, for
        `Prepare(missing=...)`. By default an element that any scan lacks is dropped.
    """
    if like is not None and not (mask is None and atlas is None):
        raise InputError("`like` defines the features, so `mask` and `atlas` must be None.")
    scans = Scans(images, ids, id_pattern, matrices=False)
    space = None if like is None else get_view_space(like)[0]
    rows = range(len(scans))
    return read_feature_table(
        scans,
        rows,
        scans.ids,
        space,
        mask,
        atlas,
        atlas_names,
        zeros,
        keep_missing,
        label_atlas,
        mesh,
    )


def read_connectivity(
    matrices: Any,
    *,
    ids: Any = None,
    id_pattern: str | None = None,
    like: Any = None,
    zeros: ZeroPolicy = "auto",
    keep_missing: bool = False,
) -> pd.DataFrame:
    """Read square matrices as subjects x connections. `to_image` is the inverse.

    The diagonal is left out, and a symmetric matrix gives each connection once.

    Parameters
    ----------
    matrices : path, pattern, array, or a list of these
        Text, NumPy, MATLAB or parcellated CIFTI files: one for each subject, or a stack.
    ids, id_pattern, like, zeros, keep_missing
        As for `read_images`. Only the zeros of a node without any connection can be missing.

    Examples
    --------
    >>> stack = np.random.default_rng(0).normal(size=(5, 3, 3))
    >>> read_connectivity(stack + stack.mT).columns.tolist()
    ['1 ~ 2', '1 ~ 3', '2 ~ 3']
    """
    scans = Scans(matrices, ids, id_pattern, matrices=True)
    rows, space = range(len(scans)), None if like is None else get_view_space(like)[0]
    return read_feature_table(scans, rows, scans.ids, space, zeros=zeros, keep_missing=keep_missing)


def read_feature_table(
    scans: Scans,
    rows: Sequence[int],
    ids: Any,
    space: Space | None = None,
    mask: Any = None,
    atlas: Any = None,
    atlas_names: Any = None,
    zeros: ZeroPolicy = "auto",
    keep_missing: bool = False,
    label_atlas: Any = None,
    mesh: Any = None,
) -> pd.DataFrame:
    """Return the scans with the indices `rows` as a table of features, indexed by `ids`.

    The features are those of `space`, or else are derived from `mask`, `atlas` and the scans.
    """
    index = pd.RangeIndex(len(rows)) if ids is None else pd.Index(ids, name="subject")
    order, first_scan = np.argsort(rows, kind="stable"), scans.first_frames
    grid, grid_name = (
        (first_scan.grid, first_scan.name) if space is None else (space.grid, "the model's")
    )
    frames = zip(
        order.tolist(), scans.iterate_scans(np.sort(rows).tolist(), grid, grid_name), strict=True
    )
    stream = ScanStream(frames, grid, index, scans.name)
    validate_choice("zeros", zeros, get_args(ZeroPolicy))
    if atlas is None and label_atlas is None and atlas_names is not None:
        raise InputError("atlas_names requires an atlas.")
    if space is not None:
        space, values = average_features(stream, space, zeros, is_fitted=True)
    elif atlas is not None:
        space = build_atlas_space(atlas, atlas_names, read_mask(mask, first_scan), first_scan)
        space, values = drop_uncovered_regions(*average_features(stream, space, zeros))
    else:
        has_mask = mask is not None or grid.kind == "matrix"
        space, values = select_elements(
            stream, read_mask(mask, first_scan), has_mask, zeros, keep_missing
        )
    if grid.kind == "volume" and not grid.nifti_space_code:
        emit_warning(
            f"The header of {grid_name} gives no orientation, so left and right may be swapped."
        )
    table = pd.DataFrame(values, index, space.features, copy=False)
    table.attrs["space"] = attach_anatomy(
        space, mesh, label_atlas, atlas_names if atlas is None else None
    )
    return table
