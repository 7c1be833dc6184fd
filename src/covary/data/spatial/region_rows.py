"""Data whose rows are brain regions: their blocks, and the checks that protect inference."""

from copy import copy
from typing import Any

import pandas as pd

from covary.core.errors import InputError
from covary.data.alignment.visits import GroupOrigin
from covary.data.row_metadata import RowMetadata
from covary.data.spatial.coordinates import RegionGeometry
from covary.data.spatial.region_names import ATLAS_TITLES, Atlas, identify_atlas

SPATIAL_BLOCK_COUNT = 8
_MAX_PARSED_ID_COUNT = 100


def get_geometry(data: RowMetadata) -> RegionGeometry:
    """Return the geometry of `data`, which must have coordinates."""
    return RegionGeometry(data.coordinates, data.hemispheres)


def group_spatial_blocks[Data: RowMetadata](data: Data) -> Data:
    """Return `data` with spatial blocks as its groups."""
    grouped = copy(data)
    blocks = get_geometry(data).assign_blocks(SPATIAL_BLOCK_COUNT)
    grouped.groups = pd.DataFrame({"block": blocks}, data.index)
    grouped.group_origin = GroupOrigin.ROW_BLOCKS
    return grouped


def drop_spatial_blocks[Data: RowMetadata](data: Data) -> Data:
    """Invert `group_spatial_blocks`. A spatial null transforms all regions at once."""
    ungrouped = copy(data)
    ungrouped.groups, ungrouped.group_origin = None, GroupOrigin.ARGUMENT
    return ungrouped


def find_atlas(index: pd.Index) -> Atlas | None:
    """Return the atlas whose regions the ids in `index` are, judged from a sample of them."""
    if index.dtype.kind != "O":
        return None
    ids: Any = index[:: max(1, len(index) // _MAX_PARSED_ID_COUNT)]
    levels = [ids.get_level_values(number) for number in range(ids.nlevels)]
    return next(filter(None, map(identify_atlas, levels)), None)


def find_undeclared_atlas(data: RowMetadata) -> Atlas | None:
    """Return the atlas of the ids, unless `Views` had a `coordinates` argument."""
    is_declared = data.coordinates is not None or data.ignores_region_ids
    return None if is_declared else find_atlas(data.index)


def has_region_rows(data: RowMetadata) -> bool:
    """Return whether the coordinates or the ids show that the rows are brain regions."""
    return data.coordinates is not None or find_undeclared_atlas(data) is not None


def check_undeclared_regions(data: RowMetadata) -> None:
    """Raise InputError if the ids are the regions of an atlas, and there are no coordinates."""
    if atlas := find_undeclared_atlas(data):
        raise InputError(
            f"The row ids are regions of the {ATLAS_TITLES[atlas]} atlas. Neighbouring regions are "
            "not independent, so tests for subjects would find associations between unrelated "
            "maps. Give the regions' coordinates: Views(coordinates=, hemispheres=), `coordinates` "
            "in a study file, or --coordinates. To treat the rows as independent anyway, set "
            "coordinates to False, or use --no-coordinates."
        )


def check_subject_rows(data: RowMetadata, operation: str) -> None:
    """Raise InputError if the rows are regions, which `operation` would treat as independent."""
    if has_region_rows(data):
        raise InputError(
            f"{operation} requires independent subjects, but the rows are brain regions, which are "
            "spatially autocorrelated. With coordinates, use permutation_test, feature_test, "
            "univariate_test, holdout, bootstrap, split_half, compare or analyze."
        )
