"""Add the [coordinates] of a study to its data."""

from copy import copy

from covary.core.errors import InputError
from covary.data.spatial.coordinates import AXES, validate_coordinates
from covary.data.spatial.region_rows import drop_spatial_blocks
from covary.data.views import Views
from covary.io.images.coordinates import read_coordinates
from covary.study.schema import Study


def attach_coordinates(data: Views, study: Study, file_row_count: int) -> Views:
    """Return `data` with the study's `coordinates` setting.

    `file_row_count` is the number of rows before any exclusion.
    """
    updated, section = copy(data), study.coordinates
    updated.ignores_region_ids = section is False
    if not section:
        return updated
    if study.groups or study.input.relate_visits:
        raise InputError("[coordinates] requires one row per region, without groups or visits.")
    for view, columns in data.columns.items():
        if set(AXES) <= set(columns.astype(str).str.lower()):
            raise InputError(f"The view {view!r} includes the coordinates. Exclude x, y and z.")
    by_position = study.input.by_position
    table = read_coordinates(
        section.files,
        mesh=section.mesh,
        atlas_names=section.atlas_names,
        regions=None if by_position else data.index,
    )
    if by_position and not len(table) == len(data) == file_row_count:
        raise InputError(
            f"With by_position, [coordinates] must have as many rows as the other files, and none "
            f"may be excluded: it has {len(table)}, and {len(data)} of {file_row_count} are used."
        )
    updated.coordinates, updated.hemispheres = validate_coordinates(table, None)
    return drop_spatial_blocks(updated).with_index(data.index)  # no groups from the ids
