"""Derive a study's marker, or apply one to new scans, and write an output directory."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from covary.core.diagnostics import collect_warnings, emit_warning
from covary.core.errors import InputError
from covary.io.images.writing import serialize_maps
from covary.markers.base import Marker
from covary.markers.comparison import compare_markers
from covary.markers.pattern import PatternMarker
from covary.markers.results import MarkerSummary, ScoredCohort, score_cohort
from covary.markers.univariate import UnivariateMarker
from covary.persistence.archive import encode_model
from covary.report.markers import render_marker, render_scored
from covary.study.loading.assembly import InputRequirements
from covary.study.loading.reader import StudyData, read_study
from covary.study.schema import Study
from covary.workflows.outputs import MAX_LISTED_FEATURE_COUNT, StudyOutputWriter

_UNSUPPORTED_SECTIONS = ("model", "inference", "compare", "sensitivity")


@dataclass(frozen=True)
class MarkerRun:
    """The result of `covary marker`, or of `covary apply` with a marker."""

    reading: StudyData
    result: MarkerSummary | ScoredCohort
    notes: list[str]


def build_markers(study: Study, n_jobs: int = -1) -> tuple[PatternMarker, UnivariateMarker]:
    """Return the unfitted markers that the study's [marker] section describes."""
    if study.labels is None or len(study.views) != 1:
        raise InputError(
            "A marker needs one view, and a section [labels] with the `files` and `columns` of "
            "each subject's group or score."
        )
    if study.prepare.model_dump(exclude_defaults=True).keys() - {"missing", "expand_confounds"}:
        raise InputError(
            "Of [prepare], only `missing` and `expand_confounds` apply to a marker; see [marker]."
        )
    for name in _UNSUPPORTED_SECTIONS:
        if getattr(study, name) != Study.model_fields[name].default:
            raise InputError(
                f"[{name}] does not apply to a marker, whose settings are in [marker]."
            )
    parameters = study.marker.model_dump(exclude_none=True)
    parameters |= {"scaling": None} if parameters.get("scaling") == "none" else {}
    parameters |= {
        "n_bootstraps": study.marker.bootstraps,
        "n_permutations": study.marker.permutations,
    }
    parameters |= {
        "missing": study.prepare.missing.replace("drop", "error"),
        "expand_confounds": study.prepare.expand_confounds is not False,
        "random_state": study.seed,
        "n_jobs": n_jobs,
    }

    def configure_marker(marker: Any) -> Any:
        return marker.set_params(
            **{k: v for k, v in parameters.items() if k in marker.get_params()}
        )

    return configure_marker(PatternMarker()), configure_marker(UnivariateMarker())


def run_marker(
    study: Study, output_directory: Path, n_jobs: int, study_file: Path | None
) -> MarkerRun:
    """Compare both markers in split samples, and then fit them to all subjects."""
    writer = StudyOutputWriter("marker", study, output_directory, study_file)
    (pattern, univariate) = build_markers(study, n_jobs)
    with collect_warnings() as notes:
        reading, settings = read_study(study, view_count=1), study.marker
        comparison = compare_markers(
            data := reading.data,
            markers={"pattern": pattern, "best feature": univariate},
            n_derivation=settings.n_derivation,
            n_resamples=settings.simulations,
            random_state=study.seed,
            n_jobs=n_jobs,
        )
        summary = MarkerSummary(pattern.fit(data), univariate.fit(data), comparison, data)
        model_files, note = encode_model(pattern, subject_data=study.subject_data)
        if note:
            emit_warning(note)
    features, files = summary.features, model_files
    tables = {"markers": comparison.to_frame(), "simulations": comparison.simulations}
    tables["scores"] = summary.scores
    if curves := {name: roc.curve for name, roc in summary.roc_curves.items()}:
        tables["roc"] = pd.concat(curves, names=["marker"]).reset_index("marker")
    if pattern.space_ is None or len(features) <= MAX_LISTED_FEATURE_COUNT:
        tables["features"] = features.rename_axis("feature").reset_index()
    if pattern.space_ is not None:
        files |= serialize_maps("marker", dict(features.items()), pattern.space_)
    page = render_marker(summary, writer.build_report_metadata(reading), notes)
    record = {"seed": study.seed, "model": repr(pattern), "n_components": pattern.n_components_}
    record |= {"p": pattern.p_value_, "threshold": pattern.threshold_, "notes": notes}
    record |= {"confound_terms": pattern.confound_terms_, "scaling": pattern.scaling_}
    writer.write_results(reading, page, tables, record, files)
    return MarkerRun(reading, summary, notes)


def apply_marker(marker: Marker, study: Study, writer: StudyOutputWriter) -> MarkerRun:
    """Score the scans and, if the study has their labels, evaluate the marker's accuracy."""
    if len(study.views) != 1:
        raise InputError(f"A marker scores one view, but the study has {len(study.views)}.")
    (view,) = study.views
    categorical_names = pd.Index(
        coding.categorical_names if (coding := marker.confound_coding) else []
    )
    requirements = InputRequirements(
        {view: marker.features_},
        categorical_names,
        marker.missing != "error",
        {view: marker.space_},
    )
    with collect_warnings() as notes:
        reading = read_study(study, requirements=requirements)
        scored = score_cohort(marker, reading.data)
    page = render_scored(scored, writer.build_report_metadata(reading), notes)
    record = {"model": repr(marker), "threshold": marker.threshold_, "notes": notes}
    tables = {"scores": scored.table.rename_axis("subject").reset_index()}
    tables |= {"markers": scored.measures} if len(scored.measures) else {}
    tables |= {"roc": scored.roc.curve} if scored.roc else {}
    writer.write_results(reading, page, tables, record)
    return MarkerRun(reading, scored, notes)
