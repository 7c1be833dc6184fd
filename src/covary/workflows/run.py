"""Run a study: read its files, analyse them, and write an output directory."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from covary.core.diagnostics import collect_warnings
from covary.data.views import Views
from covary.estimators.base import LinearModel
from covary.execution.local.background import BackgroundProcess
from covary.io.images.writing import build_unique_stems, serialize_maps
from covary.persistence.archive import MODEL_FILE_NAME, encode_model
from covary.plot.journal.export import encode_format
from covary.report.figures import OVERVIEW_FIGURE_STEM, list_manuscript_modes
from covary.report.journal_figures import encode_summary_figures
from covary.report.page import Report, ReportMetadata, render_analysis
from covary.report.tables.table import list_table_files
from covary.study.loading.atlases import read_figure_atlases
from covary.study.loading.reader import StudyData, read_permutations, read_study
from covary.study.model_builder import build_model
from covary.study.schema import Sensitivity, Study
from covary.summary.results import AnalysisSummary
from covary.workflows.analysis import Analysis, analyze, prefix_sensitivity_errors
from covary.workflows.model_tables import build_model_tables
from covary.workflows.optional_analyses.regression import encode_regression_files
from covary.workflows.optional_analyses.subgroups import build_subgroup_tables, encode_group_maps
from covary.workflows.optional_analyses.univariate import build_pair_table, encode_univariate_maps
from covary.workflows.outputs import (
    CSV_PATH_TEMPLATE,
    MAX_LISTED_FEATURE_COUNT,
    SVG_PATH_TEMPLATE,
    StudyOutputWriter,
)
from covary.workflows.stored_analysis import ANALYSIS_FILE_NAME, encode_analysis_file

_TABLE_PATH_TEMPLATE = "tables/{}"


def run_study(
    study: Study,
    output_directory: Path,
    n_jobs: int = -1,
    study_file: Path | None = None,
    process: BackgroundProcess | None = None,
) -> tuple[Analysis, StudyData]:
    """Analyse a study and write its results to `output_directory`.

    `process` encodes the summary figures and the manuscript's tables meanwhile.
    """
    settings, process = study.inference, process or BackgroundProcess()
    writer = StudyOutputWriter(
        "run", study, output_directory, study_file, known_names=list_known_outputs(study)
    )
    build_model(study)  # validate the parameters before the files are read
    with collect_warnings() as notes:
        reading = read_study(study)
        model = build_model(study, data=reading.data)
        atlases = read_figure_atlases(study, reading.data)
    process.stop_unless_transferable(sum(x.nbytes for x in reading.data.arrays.values()))
    permutations_file = settings.permutations_file
    analysis = analyze(
        model,
        reading.data,
        n_permutations=settings.permutations,
        n_splits=settings.splits,
        test_size=settings.test_size,
        statistic=settings.statistic,
        scheme=settings.scheme,
        permutations=read_permutations(Path(permutations_file), reading.data.index)
        if permutations_file
        else None,
        n_bootstraps=settings.bootstraps,
        n_split_halves=settings.split_halves,
        n_half_permutations=settings.half_permutations,
        n_feature_splits=settings.feature_splits,
        correction=settings.correction,
        n_feature_permutations=settings.feature_permutations,
        univariate=settings.univariate,
        leave_out=settings.leave_out,
        compare_with=study.compare and build_model(study, study.compare, reading.data),
        compare_groups=settings.compare_groups,
        outcomes=reading.outcomes,
        published=settings.published,
        sensitivity={
            other.name: _build_sensitivity_input(study, other, reading)
            for other in study.sensitivity
        },
        excluded=reading.excluded_data,
        random_state=study.seed,
        n_jobs=n_jobs,
    )
    model_files, note = encode_model(analysis.model, subject_data=study.subject_data)
    metadata = writer.build_report_metadata(reading)
    analysis = replace(
        analysis,
        notes=(*notes, *analysis.notes, *filter(None, [note])),
        atlases=atlases,
        table_options=study.tables.model_dump(exclude_none=True),
        metadata=metadata,
    )
    get_manuscript_files = process.submit_task(partial(encode_manuscript_files, analysis))
    page, files = render_report_and_figures(analysis, metadata)
    files |= model_files | _encode_map_files(analysis) | encode_regression_files(analysis)
    files |= encode_analysis_file(study, analysis)
    tables, record = _build_tables(analysis), _build_run_record(study, analysis)
    writer.write_results(reading, page, tables, record, files | get_manuscript_files())
    return analysis, reading


def list_known_outputs(study: Study) -> list[str]:
    """Return the files, besides those of every command, that follow from the settings alone."""
    settings = study.inference.leave_out, study.compare, study.sensitivity
    return [
        *map(CSV_PATH_TEMPLATE.format, _select_table_builders(len(study.views), *settings)),
        *map(_TABLE_PATH_TEMPLATE.format, list_table_files()),
        SVG_PATH_TEMPLATE.format(OVERVIEW_FIGURE_STEM),
        MODEL_FILE_NAME,
        ANALYSIS_FILE_NAME,
    ]


def render_report_and_figures(
    analysis: Analysis, metadata: ReportMetadata
) -> tuple[Report, dict[str, bytes]]:
    """Return the report, and by path the PDF files of its figures."""
    page = render_analysis(analysis, metadata)
    return page, {f"figures/{n}.pdf": encode_format(x, "pdf") for n, x in page.pdf_figures.items()}


def encode_manuscript_files(analysis: Analysis) -> dict[str, bytes]:
    """Return by path the summary figures and the rounded tables."""
    files = encode_summary_figures(analysis, list_manuscript_modes(analysis))
    return files | {_TABLE_PATH_TEMPLATE.format(n): x for n, x in analysis.encode_tables().items()}


def _build_sensitivity_input(
    study: Study, sensitivity: Sensitivity, main_reading: StudyData
) -> tuple[LinearModel, Views]:
    modified_study = study.apply_sensitivity(sensitivity).model_copy(
        update={"sensitivity": study.sensitivity}
    )
    with prefix_sensitivity_errors(sensitivity.name):
        reading = read_study(study, sensitivity) if sensitivity.changes_data else main_reading
        return build_model(modified_study, data=reading.data), reading.data


def _get_listed_views(data: Views) -> list[str]:
    """Return the views for features.csv, which omits large images since they have maps."""
    return [
        v
        for v, columns in data.columns.items()
        if v not in data.spaces or len(columns) <= MAX_LISTED_FEATURE_COUNT
    ]


def _build_feature_table(analysis: AnalysisSummary) -> pd.DataFrame:
    views = _get_listed_views(analysis.data)
    return (
        analysis.features_of(views) if views else pd.DataFrame(columns=["view", "feature", "mode"])
    )


def _encode_map_files(analysis: Analysis) -> dict[str, bytes]:
    """Return the map files of the significant modes and of the first non-significant mode."""
    files, spaces = dict[str, bytes](), analysis.data.spaces
    stems = dict(zip(spaces, build_unique_stems(spaces), strict=True))
    files |= encode_group_maps(analysis, stems)
    if analysis.univariate is not None:
        files |= encode_univariate_maps(analysis.univariate, stems)
    for stem, (view, space) in zip(stems.values(), spaces.items(), strict=True):
        for mode in range(1, min(analysis.n_significant + 1, analysis.model.n_components_) + 1):
            files |= serialize_maps(f"{stem}_mode{mode}", analysis.map_values(view, mode), space)
        for number, values in getattr(analysis.model, "ica_maps_", {}).get(view, {}).items():
            files |= serialize_maps(f"{stem}_component{number}", {"ica": values}, space)
    return files


def _build_mode_table(analysis: Analysis) -> pd.DataFrame:
    if not analysis.sites:
        return analysis.modes
    return analysis.modes.merge(analysis.sites.pooled, how="left", on="mode")


def _build_sensitivity_features(analysis: Analysis) -> pd.DataFrame:
    features = {name: _build_feature_table(other) for name, other in analysis.sensitivity.items()}
    return pd.concat(features, names=["analysis"]).reset_index(0)


def _select_table_builders(
    view_count: int, sites: object, comparison: object, sensitivity: object
) -> dict[str, Callable[[Any], pd.DataFrame]]:
    """Return by file stem the functions of an analysis for the tables that settings determine.

    `sites`, `comparison` and `sensitivity` are settings or results, and false if not requested.
    """
    candidates: dict[str, tuple[object, Callable[[Any], pd.DataFrame]]] = {
        "modes": (True, _build_mode_table),
        "features": (True, _build_feature_table),
        "scores": (True, lambda analysis: analysis.scores),
        "checks": (True, lambda analysis: pd.DataFrame(analysis.checks)),
        "pairs": (view_count > 2, lambda analysis: analysis.pairs),
        "sites": (sites, lambda analysis: analysis.sites.by_site()),
        "comparison": (comparison, lambda analysis: analysis.comparison.to_frame()),
        "sensitivity": (sensitivity, lambda analysis: analysis.side_by_side),
        "sensitivity_features": (sensitivity, _build_sensitivity_features),
    }
    return {stem: build for stem, (is_requested, build) in candidates.items() if is_requested}


def _build_tables(analysis: Analysis) -> dict[str, pd.DataFrame]:
    results = analysis.sites, analysis.comparison, analysis.sensitivity
    builders = _select_table_builders(len(analysis.data.names), *results)
    tables = {stem: build_table(analysis) for stem, build_table in builders.items()}
    tables |= build_model_tables(analysis.model, analysis.data, _get_listed_views(analysis.data))
    if analysis.holdout.guide is not None:
        tables["guide"] = analysis.holdout.guide
    if analysis.cells is not None:
        tables["cells"] = analysis.cells
    if analysis.clusters is not None:
        tables["clusters"] = analysis.clusters
    if analysis.univariate is not None:
        tables["univariate"] = build_pair_table(analysis.univariate)
    if analysis.univariate_clusters is not None:
        tables["univariate_clusters"] = analysis.univariate_clusters
    tables |= build_subgroup_tables(analysis, _get_listed_views(analysis.data))
    if analysis.exclusions is not None:
        tables["excluded_compared"] = analysis.exclusions
    return tables


def _build_run_record(study: Study, analysis: Analysis) -> dict[str, Any]:
    return {
        "seed": analysis.seed,
        "method": study.model.method,
        "permutations": analysis.permutation.n_resamples,
        "scheme": analysis.permutation.scheme,
        "correction": study.inference.correction,
        "confound_terms": analysis.model.confound_terms_,
        "splits": analysis.holdout.n_resamples,
        **({} if (p := analysis.permutation.p_guide) is None else {"p_guide": p}),
        "notes": analysis.notes,
    }
