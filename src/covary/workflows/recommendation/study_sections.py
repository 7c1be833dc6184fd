"""Study-file changes that a model requires outside [model] and [prepare]."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from covary.estimators.sparse.structured import StructuredSparseCCA
from covary.resampling.surrogates import SURROGATE_SCHEMES
from covary.study.model_sections import Model
from covary.study.schema import Study
from covary.workflows.recommendation.data_profile import DataProfile
from covary.workflows.recommendation.options import VIEW_KEY_BY_PARAMETER, ModelOption


def add_study_sections(
    option: ModelOption, profile: DataProfile, study: Study | None
) -> ModelOption:
    """Return `option` with the sections and notes that it requires and `study` lacks."""
    required_sections: dict[str, dict[str, Any]] = {}
    if profile.is_time_series and study is None:
        required_sections = {"input": {"by_position": True}, "inference": {"scheme": "phase"}}
    elif profile.is_time_series and study and study.inference.scheme not in SURROGATE_SCHEMES:
        required_sections = {"inference": {"scheme": "phase"}}
    return replace(
        option, sections=required_sections, notes=tuple(_iter_study_notes(option, profile, study))
    )


def _iter_study_notes(
    option: ModelOption, profile: DataProfile, study: Study | None
) -> Iterator[str]:
    if profile.has_labels and not Model.model_validate({"method": option.method}).uses_labels:
        yield "Remove [labels], which this method does not use."
    if profile.has_reference and option.method != "reference":
        yield "Remove [reference], which this method does not use."
    if profile.feature_structure and option.estimator is not StructuredSparseCCA:
        yield "Remove the views' graph and feature_groups, which this method does not use."
    for name, key in VIEW_KEY_BY_PARAMETER.items():
        for view, value in option.settings.get(name, {}).items():
            if not (study and getattr(study.views[view], key)):
                text = value if isinstance(value, str) else "FILE"
                yield f'The view {view!r} needs: {key} = "{text}"'
