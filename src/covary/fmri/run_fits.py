"""Build the design matrix of each run, and fit its GLM."""

from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from covary.backend.arrays import Floats
from covary.core.errors import InputError, prefix_errors
from covary.core.memory import check_memory
from covary.fmri import design as designs
from covary.fmri.glm import Glm, fit_run
from covary.fmri.runs import find_events, pair_with_runs
from covary.fmri.series import read_series
from covary.fmri.timing import get_frame_times
from covary.io.images.frames import Frames


@dataclass(frozen=True)
class EventSettings:
    """The parameters of an activation model that turn events into a design matrix."""

    t_r: float | None
    slice_time_ref: float | None
    hrf_model: str
    high_pass: float


@dataclass
class RunDesigns:
    """The design matrices of all runs, with their confounds."""

    matrices: list[pd.DataFrame] = field(default_factory=list)
    conditions: list[str] = field(default_factory=list)
    frame_times: list[Floats] = field(default_factory=list)
    """For each run with events, the time of each volume in seconds."""


def _list_error_prefixes(runs: list[Frames]) -> list[str | None]:
    return [f"Run {i} ({run.name})" if len(runs) > 1 else None for i, run in enumerate(runs, 1)]


def build_run_designs(
    images: list[Any],
    runs: list[Frames],
    design: Any,
    confounds: Any,
    confound_columns: Any,
    settings: EventSettings,
) -> RunDesigns:
    """Read the designs or events, and the confounds, as `ActivationModel.fit` takes them."""
    sources = list(map(find_events, images)) if design is None else design
    confound_tables: list[Any] = [None] * len(runs)
    if confounds is not None:
        tables = [
            designs.read_design_table(source, "the confounds")
            for source in pair_with_runs(confounds, images, "confounds")
        ]
        confound_tables = designs.select_confounds(tables, confound_columns)
    sources, result = pair_with_runs(sources, images, "events or designs"), RunDesigns()
    for prefix, image, run, source, run_confounds in zip(
        _list_error_prefixes(runs), images, runs, sources, confound_tables, strict=True
    ):
        with prefix_errors(prefix):
            table = designs.read_design_table(source, "the design")
            if designs.is_events_table(table):
                times = get_frame_times(image, run, settings.t_r, settings.slice_time_ref)
                result.frame_times.append(times)
                table = designs.build_design_matrix(
                    table, times, settings.hrf_model, settings.high_pass
                )
            matrix, conditions = designs.complete_design(table, run_confounds, run.frame_count)
        result.matrices.append(matrix)
        result.conditions = list(dict.fromkeys([*result.conditions, *conditions]))
    return result


def fit_runs(
    runs: list[Frames], matrices: list[pd.DataFrame], mask: Any, prewhiten: bool, n_jobs: int | None
) -> tuple[Glm, Any]:
    """Return the GLM of all runs, and the mask of the voxels that are usable in all of them."""
    run_fits, volume_count = [], sum(run.frame_count for run in runs)
    for prefix, run, matrix in zip(_list_error_prefixes(runs), runs, matrices, strict=True):
        with prefix_errors(prefix):
            series, series_mask = read_series(run, mask)
            check_memory(8 * len(series) * volume_count, "These runs", "Give a tighter mask.")
            if len(series):
                run_fit, has_residuals = fit_run(series, matrix, prewhiten, n_jobs)
                run_fits.append((run_fit, series, series_mask))
                (mask := series_mask.copy())[series_mask] = has_residuals
            if not (len(series) and mask.any()):
                raise InputError("No voxel has a finite series with non-zero residuals.")
    glm = Glm.from_run_fits(
        [(run_fit, series, mask[series_mask]) for run_fit, series, series_mask in run_fits]
    )
    return glm, mask
