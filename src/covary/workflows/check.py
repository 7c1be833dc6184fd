"""Read a study, and check what can be checked without fitting."""

from pathlib import Path

import pandas as pd

from covary.core.diagnostics import collect_warnings
from covary.data.spatial.region_rows import check_undeclared_regions
from covary.study.loading.assembly import InputRequirements
from covary.study.loading.reader import StudyData, read_permutations, read_study
from covary.study.model_builder import build_model
from covary.study.schema import Study
from covary.workflows.analysis import prefix_sensitivity_errors
from covary.workflows.markers import build_markers
from covary.workflows.optional_analyses.subgroups import SubgroupPlan
from covary.workflows.sample_size import read_cohorts


def check_study(study: Study) -> tuple[StudyData, dict[str, StudyData]]:
    """Return the loaded data of the study, and by name those of its sensitivity analyses."""
    if len(study.views) == 1 and study.labels:
        markers, reading = build_markers(study), read_study(study, view_count=1)
        markers[0].validate_inputs(reading.data, None)
        return reading, {}
    if len(study.views) == 1:  # a cohort to be scored
        return read_study(study, requirements=InputRequirements({}, pd.Index([]))), {}
    reading, others = read_study(study, use_cohort_labels=True), {}
    read_cohorts(study, reading)
    if study.inference.scheme == "auto" and not study.inference.permutations_file:
        check_undeclared_regions(reading.data)
    _check_settings(study, reading)
    if study.inference.compare_groups or study.outcomes:
        model = build_model(study, data=reading.data)
        SubgroupPlan.from_inputs(
            model, reading.data, study.inference.compare_groups, reading.outcomes
        )
    if permutations_file := study.inference.permutations_file:
        read_permutations(Path(permutations_file), reading.data.index)
    for other in study.sensitivity:
        with prefix_sensitivity_errors(other.name):
            others[other.name] = read_study(study, other) if other.changes_data else reading
            _check_settings(study.apply_sensitivity(other), others[other.name])
    return reading, others


def _check_settings(study: Study, reading: StudyData) -> None:
    for section in filter(None, (study.model, study.compare)):
        with collect_warnings():
            build_model(study, section, reading.data).build_layout(reading.data)
