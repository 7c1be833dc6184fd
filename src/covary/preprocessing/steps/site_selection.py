"""Resolve `Prepare`'s `harmonize` to the site confound of each view, and validate it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from covary.backend.arrays import Floats
from covary.core.diagnostics import skip_in_resample
from covary.core.errors import InputError
from covary.core.formatting import format_list, suggest_name
from covary.data.columns.labels import find_name_indices
from covary.data.longitudinal.analysis import SUBJECT
from covary.data.row_metadata import STRATUM
from covary.data.views import Views
from covary.preprocessing.confounds.absorption import is_nested
from covary.preprocessing.confounds.coding import AbsorbedLevels, ConfoundCoding
from covary.preprocessing.layout import Layout
from covary.preprocessing.steps.harmonization import find_site_columns
from covary.preprocessing.view_parameters import ViewParameters
from covary.samples.levels import Codes, compute_level_means

_RANK_TOLERANCE = 1e-11


def resolve_site_names(
    data: Views, parameters_by_view: Mapping[str, ViewParameters], harmonize: Any
) -> dict[str, ViewParameters]:
    """Return the parameters with each `site_name` as the view's confounds spell it, or None.

    A single name applies to the views that have that confound. A dict must name only such views.
    """
    resolved = dict(parameters_by_view)
    for view in data.names:
        if (name := resolved[view].site_name) is None:
            continue
        site_name = _find_column(data.confounds.get(view), name)
        if data.is_harmonized:
            site_name = None
        elif site_name is None:
            frames = [f for v, f in data.confounds.items() if v == view or harmonize == name]
            if all(_find_column(frame, name) is None for frame in frames):
                names = list(dict.fromkeys(column for frame in frames for column in frame))
                raise InputError(
                    f"harmonize names {name!r}, which is not a confound of view {view!r}. Add it "
                    f"to the confounds. {suggest_name(name, names) if names else ''}".strip()
                )
        elif data.confounds[view][site_name].dtype != "category":
            raise InputError(
                f"harmonize requires a categorical confound, but {name!r} is numeric. List it in "
                "categorical."
            )
        resolved[view] = replace(resolved[view], site_name=site_name)
    return resolved


def _find_column(frame: pd.DataFrame | None, name: str) -> Any:
    if frame is None:
        return None
    if name in frame:
        return name
    (index,) = find_name_indices(frame.columns, pd.Index([name]))
    return frame.columns[index] if index >= 0 else None


@skip_in_resample
def check_site_identifiability(layout: Layout) -> None:
    """Raise InputError if the other confounds of a harmonized view determine a site contrast."""
    views_by_design = {
        (layout.steps_by_view[view].confounds, parameters.site_name): view
        for view, parameters in layout.row_step_parameters.items()
        if parameters.site_name is not None
    }
    for (block, site_name), view in views_by_design.items():
        coding, absorbed = layout.codings[block], layout.absorbed.get(view)
        coded = absorbed.coded if absorbed else layout.blocks[block]
        sites = coding.find_levels(layout.data.confounds[view], site_name)
        if names := _find_determining_confounds(coding, coded, site_name, sites, absorbed):
            raise InputError(
                f"harmonize cannot separate {site_name!r} from the confounds {format_list(names)}, "
                "which determine the site or a contrast between sites. Remove those confounds, or "
                "do not harmonize."
            )


def _find_determining_confounds(
    coding: ConfoundCoding,
    coded: Floats,
    site_name: Any,
    sites: Codes,
    absorbed: AbsorbedLevels | None,
) -> list[Any]:
    """Return the confounds of which a combination varies only between sites of several rows."""
    rows = np.bincount(sites)[sites] > 1
    if not rows.any() or not np.ptp(sites := sites[rows]):
        return []
    ignored_names = (site_name, STRATUM, SUBJECT)
    is_covariate = coding.absorbed_name not in ignored_names
    if absorbed and is_covariate and is_nested(absorbed.codes[rows], sites):
        return [coding.absorbed_name]
    slices = {name: slice(n, n + 1) for n, name in enumerate(coding.numeric_names)}
    slices |= {n: find_site_columns(coding, n) for n in coding.levels if n != coding.absorbed_name}
    tables = {n: coded[rows, part] for n, part in slices.items() if n not in ignored_names}
    if not (tables and _has_site_contrast(np.hstack([*tables.values()]), sites)):
        return []
    return [name for name, table in tables.items() if _has_site_contrast(table, sites)] or [*tables]


def _has_site_contrast(table: Floats, sites: Codes) -> bool:
    """Return whether `table` has a lower rank within the `sites` than overall."""
    table = table[:, np.ptp(table, axis=0) > 0]
    table = table - table.mean(axis=0)
    table /= np.linalg.norm(table, axis=0)
    within = table - compute_level_means(table, sites)[sites]
    total_rank, within_rank = (
        np.count_nonzero(np.linalg.eigvalsh(x.T @ x) > _RANK_TOLERANCE) for x in (table, within)
    )
    return bool(within_rank < total_rank)
