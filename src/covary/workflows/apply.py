"""Apply a model file to the cohort that a study describes, and write an output directory."""

from dataclasses import dataclass
from pathlib import Path
from typing import cast

import pandas as pd

from covary.core.diagnostics import collect_warnings, emit_warning
from covary.core.errors import InputError
from covary.core.formatting import format_list
from covary.core.results import build_score_table
from covary.data.columns.labels import find_name_indices
from covary.estimators.base import LinearModel
from covary.fitting.protocol import is_batch_model
from covary.fitting.wrappers import get_tags
from covary.inference.replication import ReplicationResult, TooFewSubjectsError, replicate
from covary.persistence.archive import load
from covary.report.replication import render_replication
from covary.study.loading.assembly import InputRequirements
from covary.study.loading.reader import StudyData, check_by_position, read_study
from covary.study.schema import Study
from covary.workflows.markers import MarkerRun, apply_marker
from covary.workflows.outputs import StudyOutputWriter


@dataclass(frozen=True)
class ApplyResult:
    """The result of `apply_model` for a model with modes."""

    reading: StudyData
    replication: ReplicationResult | None
    """None if the cohort could only be scored."""
    notes: list[str]


def apply_model(
    model_file: Path,
    study: Study,
    output_directory: Path,
    n_jobs: int = -1,
    study_file: Path | None = None,
    independent: bool = False,
) -> ApplyResult | MarkerRun:
    """Score the study's subjects and, if it has both views, test the replication.

    `independent` is passed to `replicate`.
    """
    writer = StudyOutputWriter("apply", study, output_directory, study_file, [model_file])
    model = load(model_file)
    if get_tags(model).is_marker:
        return apply_marker(model, study, writer)
    if not is_batch_model(model):
        raise InputError(f"{model_file} holds a {type(model).__name__}, which gives no scores.")
    model = cast(LinearModel, model)
    if model.get_tags().is_time_series:
        check_by_position(study)
    renamed_study, result = _match_view_names(study, model), None
    with collect_warnings() as notes:
        reading = read_study(
            renamed_study, requirements=_build_input_requirements(model, list(renamed_study.views))
        )
        scores = model.variates(reading.data)
        if len(scores) < len(model.fitted_views_):
            emit_warning("The study lacks a view, so there are scores but no replication test.")
        elif model.get_tags().has_cells:
            emit_warning(f"{type(model).__name__} has scores but no replication test.")
        else:
            try:
                result = replicate(
                    model,
                    reading.data,
                    n_resamples=study.inference.permutations,
                    scheme=study.inference.scheme,
                    random_state=study.seed,
                    n_jobs=n_jobs,
                    independent=independent or study.inference.independent,
                )
            except TooFewSubjectsError as error:
                emit_warning(f"{error} Only the scores were computed.")
        if study.inference.permutations_file:
            emit_warning("The study's permutations_file is not used to test a replication.")
    parts = {"": scores}
    tables, record = {}, {"model": repr(model), "seed": study.seed, "notes": notes}
    if result is not None:
        modes = next(iter(scores.values())).columns
        adjusted = {v: result.adjusted[v].set_axis(modes, axis=1) for v in scores}
        parts["_adjusted"] = {v: table.reindex(reading.data.index) for v, table in adjusted.items()}
        tables["modes"] = result.to_frame()
        record |= {"permutations": result.n_resamples, "scheme": result.scheme}
        record |= {"confound_terms": result.confound_terms, "overlap": list(result.overlap)}
        record |= {"independent": independent}
    page = render_replication(
        model, reading.data, result, writer.build_report_metadata(reading), notes
    )
    writer.write_results(reading, page, tables | {"scores": build_score_table(parts)}, record)
    return ApplyResult(reading, result, notes)


def _match_view_names(study: Study, model: LinearModel) -> Study:
    """Return `study` with its views renamed to the model's: matched by name, or else in order."""
    model_views, study_views = pd.Index(list(model.fitted_views_)), pd.Index(list(study.views))
    image_views = [name for name, fitted_view in model.fitted_views_.items() if fitted_view.space]
    if (
        len(study_views) == len(image_views) == len(study.scan_views) == 1
        and study_views[0] not in model_views
    ):
        study_views = pd.Index(image_views)
    indices = find_name_indices(model_views, study_views)
    unmatched_views = [name for index, name in enumerate(model_views) if index not in indices]
    if not len(study_views) or (
        (indices < 0).any() and (indices < 0).sum() != len(unmatched_views)
    ):
        raise InputError(
            f"The model has the views {format_list(model_views)}, but the study "
            f"{format_list(study_views) or 'none'}."
        )
    names = [model_views[index] if index >= 0 else unmatched_views.pop(0) for index in indices]
    views = dict(zip(names, study.views.values(), strict=True))
    # Only a fit uses the labels and the reference, unless the labels are the cells of the rows.
    labels = study.labels if model.get_tags().reads_label_cells else None
    return study.model_copy(update={"views": views, "labels": labels, "reference": None})


def _build_input_requirements(model: LinearModel, views: list[str]) -> InputRequirements:
    fitted_views = [model.fitted_views_[view] for view in views]
    codings = (fitted_view.input_coding for fitted_view in fitted_views)
    categorical_names = pd.Index(
        [name for coding in filter(None, codings) for name in coding.categorical_names]
    ).unique()
    allows_missing = model.get_preprocessing().missing != "error"
    design_view = list(model.fitted_views_)[-1] if model.get_tags().has_design else None
    spaces = {fitted_view.name: fitted_view.space for fitted_view in fitted_views}
    return InputRequirements(
        {fitted_view.name: fitted_view.columns for fitted_view in fitted_views},
        categorical_names,
        allows_missing,
        spaces,
        design_view,
        model.get_tags().reads_label_cells,
    )
