"""Cautions about the study design that accompany a recommendation."""

from covary.core.formatting import format_count
from covary.estimators.spectral.mean_centered import MeanCenteredPLS
from covary.workflows.recommendation.data_profile import DataProfile
from covary.workflows.recommendation.options import ModelOption

_SMALL_SAMPLE_SIZE, _MODERATE_SAMPLE_SIZE, _MIN_GROUP_COUNT = 200, 500, 10


def list_cautions(profile: DataProfile, recommended: ModelOption) -> list[str]:
    """Return messages about the labels, view order, sample size, groups, sites and visits."""
    messages = []
    are_classes = profile.has_class_labels or profile.label_factor_count
    if profile.has_labels and not are_classes and not profile.has_reference:
        messages.append("The labels are not classes. Pass a continuous score as the reference.")
    first_view, *other_views = profile.views
    if (
        len(other_views) == 1
        and profile.views[first_view].is_design
        and recommended.estimator is not MeanCenteredPLS
    ):
        messages.append(
            f"{first_view!r} is categorical. To compare its group means, make it the second view."
        )
    if profile.is_time_series:
        messages.append(
            "The rows are time points, so the test uses surrogates and the splits are contiguous. "
            "Adjacent rows are autocorrelated, so the effective sample size is below the row count."
        )
    elif profile.has_region_rows:
        messages.append(
            "The rows are brain regions, so the test uses a spatial null and the splits are by "
            "distance. That requires two views with complete maps, and no labels."
            if profile.has_coordinates
            else "The row ids are the regions of an atlas, which are not independent. Tests "
            "require their coordinates: add [coordinates], or Views(coordinates=)."
        )
    elif profile.subject_count < _MODERATE_SAMPLE_SIZE:
        reliability_clause = (
            "only a strong mode has"
            if profile.subject_count < _SMALL_SAMPLE_SIZE
            else "a weak mode seldom has"
        )
        messages.append(
            f"With {format_count(profile.subject_count, 'subject')}, {reliability_clause} loadings "
            "that replicate, with any method. `covary plan` estimates the sample size for a given "
            "correlation."
        )
    if profile.n_groups is not None and profile.n_groups < _MIN_GROUP_COUNT:
        messages.append(
            "Whole groups are resampled, and with "
            f"{format_count(profile.n_groups, 'group')} the test has low power. Pass sites as "
            "confounds or strata instead."
        )
    if profile.site_names and not profile.is_time_series:
        site_name = profile.site_names[0]
        messages.append(
            f"Removing {site_name!r} equalizes the sites' means only. If "
            f'their scales may differ too, as those of scanners do, add harmonize = "{site_name}" '
            "under [prepare] or to Prepare, and do not run ComBat beforehand. "
            f'leave_out = "{site_name}" estimates the correlation at a new site.'
        )
    if profile.has_mixed_visit_levels:
        messages.append(
            "Subjects have several visits, so a mode can mix stable differences between subjects "
            "with changes within them. To separate the two, set relate_visits under [input] to "
            '"between", "within" or "change", or call Views.relate_visits.'
        )
    return messages
