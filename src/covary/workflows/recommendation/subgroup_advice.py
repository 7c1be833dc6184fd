"""Advice on comparing two groups and on testing scores against outcomes."""

from collections.abc import Iterator

from covary.inference.subgroups.samples import get_unsupported_reason
from covary.study.schema import Study
from covary.workflows.recommendation.data_profile import DataProfile
from covary.workflows.recommendation.options import ModelOption


def can_compare_groups(option: ModelOption) -> bool:
    """Return whether `compare_groups` accepts the model of `option`."""
    return get_unsupported_reason(option.model) is None


def iterate_subgroup_advice(
    profile: DataProfile, recommended: ModelOption, study: Study | None
) -> Iterator[str]:
    """Yield the advice for the tests that `study` requests, or that the labels would allow."""
    if study and study.inference.compare_groups:
        yield (
            "compare_groups fits each group separately, so the smaller group limits its power, and "
            "PLS or ridge CCA may be needed where CCA suits the whole sample. Add the groups to "
            "the confounds, or a difference in their means can form a mode of the whole sample."
            if can_compare_groups(recommended)
            else "compare_groups requires two views and CCA, PLS or ridge CCA, unlike this method."
        )
    elif profile.has_class_labels and len(profile.views) == 2 and not profile.is_time_series:
        yield (
            "To ask instead whether the views relate differently in two classes, use CCA, PLS or "
            "ridge CCA with compare_groups. To ask whether the classes differ in their scores, "
            "pass the labels as outcomes."
        )
    if study and study.outcomes:
        yield (
            "The outcomes are tested against the held-out scores of the significant modes. Choose "
            "the method before you see that test, and list few outcomes, since all are corrected "
            "together."
        )
