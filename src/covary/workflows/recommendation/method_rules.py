"""Rules that select the estimator. The declared design takes precedence over the view sizes."""

from math import floor
from typing import Any

from covary.core.formatting import format_list
from covary.estimators.designs.task_pls import BehavioralPLS
from covary.estimators.multiview.multiset import MultisetCCA, ReferenceCCA
from covary.estimators.sparse.sparse import DiscriminantSparseCCA
from covary.estimators.sparse.structured import StructuredSparseCCA
from covary.estimators.spectral.linear import CCA, PLS, RidgeCCA
from covary.estimators.spectral.mean_centered import MeanCenteredPLS
from covary.summary.checks import MIN_SUBJECTS_PER_DIMENSION
from covary.workflows.recommendation.data_profile import DataProfile
from covary.workflows.recommendation.options import ModelOption

_MAX_VIF = 10
"""A shrinkage of 1 / _MAX_VIF is a lower bound on the eigenvalues, so no VIF exceeds _MAX_VIF."""
_LARGE_MODE_COUNT, _REDUCED_MODE_COUNT = 50, 10


def choose_method(profile: DataProfile) -> tuple[ModelOption, list[str]]:
    """Return the estimator with its parameters, and the reasons for selecting it."""
    if profile.has_reference:
        settings, reasons = _choose_shrinkage(profile)
        reason = "There is a reference, so the modes should correlate with it."
        return ModelOption(ReferenceCCA, settings), [reason, *reasons]
    if profile.label_factor_count > 1:
        reason = (
            f"The labels cross {profile.label_factor_count} factors, so the views are related "
            "within each cell, where differences between the cells' means cannot produce a mode."
        )
        return ModelOption(BehavioralPLS), [reason]
    if profile.has_class_labels:
        reason = "There are labels, so the mode should separate their classes."
        settings = _choose_l1_bounds(profile)
        return ModelOption(DiscriminantSparseCCA, settings), [
            reason,
            _describe_sample_size(profile),
        ]
    if profile.feature_structure:
        views = [view for setting in profile.feature_structure.values() for view in setting]
        view_names = format_list(dict.fromkeys(views))
        reason = (
            f"The features of {view_names} have known groups or a graph, which should constrain "
            "the weights."
        )
        settings = profile.feature_structure | _choose_l1_bounds(profile)
        return ModelOption(StructuredSparseCCA, settings), [reason, _describe_sample_size(profile)]
    if len(profile.views) > 2:
        settings, reasons = _choose_shrinkage(profile)
        reason = f"There are {len(profile.views)} views; multiset CCA finds their shared modes."
        return ModelOption(MultisetCCA, settings), [reason, *reasons]
    return _choose_two_view_method(profile)


def _choose_two_view_method(profile: DataProfile) -> tuple[ModelOption, list[str]]:
    _, second_view = profile.views
    if profile.views[second_view].is_design and not (
        profile.is_time_series or profile.has_region_rows
    ):
        return _choose_design_method(profile)
    # With all modes of two large views, the weights would be as large as the data.
    ranks = [view_profile.rank for view_profile in profile.views.values()]
    has_many_modes = min(profile.effective_sample_size - 1, *ranks) > _LARGE_MODE_COUNT
    mode_settings = {"n_components": _REDUCED_MODE_COUNT} if has_many_modes else {}
    if profile.has_region_rows:
        reason = (
            "Smooth maps have far fewer independent values than regions, so CCA would overfit. "
            "PLS inverts no covariance matrix."
        )
        return ModelOption(PLS, mode_settings), [reason]
    if profile.wide_views:
        reason = (
            f"{_describe_sample_size(profile)} With at least as many features as subjects in "
            f"{format_list(profile.wide_views)}, CCA would find a correlation of 1 in any data. "
            "PLS inverts no covariance matrix, and is the fastest method."
        )
        return ModelOption(PLS, mode_settings), [reason]
    settings, reasons = _choose_shrinkage(profile)
    return ModelOption(RidgeCCA if settings else CCA, mode_settings | settings), reasons


def _choose_design_method(profile: DataProfile) -> tuple[ModelOption, list[str]]:
    first_view, design_view = profile.views
    cell_count, steps = profile.views[design_view].usable_count, {}
    reasons = [
        f"{design_view!r} assigns the subjects to {cell_count} cells, so the analysis compares the "
        f"cell means of {first_view!r}."
    ]
    if first_view not in profile.image_views:
        steps["scale"] = True
        reasons.append("A table's features may differ in their units, so they are standardised.")
    if cell_count > 2:
        reasons.append("If you planned contrasts between the cells, use ContrastPLS instead.")
    return ModelOption(MeanCenteredPLS, {}, steps), reasons


def requires_regularization(profile: DataProfile) -> bool:
    """Return whether there are too few subjects per feature for an unpenalised fit."""
    min_sample_size = MIN_SUBJECTS_PER_DIMENSION * profile.usable_feature_count
    return profile.effective_sample_size < min_sample_size and profile.usable_feature_count > len(
        profile.views
    )


def find_high_dimensional_views(profile: DataProfile) -> list[str]:
    """Return the views that exceed the per-view dimension limit, if regularisation is required."""
    if not requires_regularization(profile):
        return []
    limit = max(1, compute_view_dimension_limit(profile))
    return [
        view for view, view_profile in profile.views.items() if view_profile.usable_count > limit
    ]


def compute_view_dimension_limit(profile: DataProfile) -> int:
    """Return the number of dimensions that the sample size supports, divided among the views."""
    return profile.effective_sample_size // (MIN_SUBJECTS_PER_DIMENSION * len(profile.views))


def _describe_sample_size(profile: DataProfile) -> str:
    unit = "time point" if profile.is_time_series else "subject"
    unit = (
        "group"
        if profile.effective_sample_size == profile.n_groups != profile.subject_count
        else unit
    )
    ratio = profile.effective_sample_size / profile.usable_feature_count
    confound_clause = " after confounds" * (unit != "group" and profile.has_confounds)
    # Round down, so that 9.99 is not displayed as the threshold of 10.
    ratio_text = f"{floor(10 * ratio) / 10:,.1f}" if ratio >= 1 else f"{ratio:.2g}"
    counts_text = (
        f"{profile.effective_sample_size:,}{confound_clause}, for {profile.usable_feature_count:,}"
    )
    return f"There are {ratio_text} {unit}s per feature ({counts_text})."


def _choose_shrinkage(profile: DataProfile) -> tuple[dict[str, Any], list[str]]:
    if requires_regularization(profile):
        reason = f"Below {MIN_SUBJECTS_PER_DIMENSION}, CCA overfits, so shrinkage is applied."
        if len(profile.views) == 2 and not profile.has_reference:  # only RidgeCCA has "cv"
            reason = f"{reason} Cross-validation chooses how much."
            return {"shrinkage": "cv"}, [f"{_describe_sample_size(profile)} {reason}"]
        return {"shrinkage": "auto"}, [f"{_describe_sample_size(profile)} {reason}"]
    prefix = f"{_describe_sample_size(profile)} That is enough for CCA"
    vif_by_view = {view: view_profile.largest_vif for view, view_profile in profile.views.items()}
    collinear_vifs = {view: vif for view, vif in vif_by_view.items() if vif > _MAX_VIF}
    if not collinear_vifs:
        return {}, [f"{prefix}, and no view is collinear."]
    vif_text = " and ".join(f"{vif:,.0f} in {view!r}" for view, vif in collinear_vifs.items())
    reason = (
        f"{prefix}, but collinear features would make its weights unstable: the largest variance "
        f"inflation factor is {vif_text}. A shrinkage of {1 / _MAX_VIF} limits it to {_MAX_VIF}."
    )
    shrinkage = {view: 1 / _MAX_VIF if view in collinear_vifs else 0.0 for view in profile.views}
    return {"shrinkage": shrinkage}, [reason]


def _choose_l1_bounds(profile: DataProfile) -> dict[str, Any]:
    sparse_views = find_high_dimensional_views(profile)
    return {"l1_bound": {view: 0.5 if view in sparse_views else 1.0 for view in profile.views}}
