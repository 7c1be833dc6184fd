"""Rules that select the preprocessing for missing values and for skewed features."""

from typing import Any

from covary.core.formatting import format_count, format_list
from covary.workflows.recommendation.data_profile import DataProfile
from covary.workflows.recommendation.view_profile import MAX_MISSING_FRACTION

_MIN_SKEWED_FRACTION = 0.1
_MIN_PAIRWISE_R = 0.15
"""The smallest `typical_r` at which a subject's other features predict a missing value."""
_MAX_DROPPED_FRACTION = 0.05


def choose_missing_value_settings(profile: DataProfile) -> tuple[dict[str, Any], list[str]]:
    """Return the `Prepare` parameters that retain incomplete subjects, and the reasons."""
    incomplete_views = {
        view: view_profile
        for view, view_profile in profile.views.items()
        if view_profile.incomplete_fraction
    }
    settings: dict[str, Any] = {}
    reasons = []
    if incomplete_views:
        is_correlated = any(
            view_profile.typical_r >= _MIN_PAIRWISE_R for view_profile in incomplete_views.values()
        )
        has_large_view = any(view_profile.is_streamed for view_profile in profile.views.values())
        settings["missing"] = "pairwise" if is_correlated and not has_large_view else "impute"
        fraction_text = " and ".join(
            f"{_format_percent(view_profile.incomplete_fraction)} in {view!r}"
            for view, view_profile in incomplete_views.items()
        )
        if settings["missing"] == "pairwise":
            predictors = "the subject's other features in that view, which are correlated"
        elif is_correlated:
            predictors = "the confounds or the mean, which is fastest for large views"
        else:
            predictors = "the confounds or the mean, because the features are weakly correlated"
        reasons.append(
            f"Of the subjects, {fraction_text} have missing values. They are retained, and the "
            f"values are imputed from {predictors}. This assumes that missingness does not depend "
            "on the missing value."
        )
        total_count = profile.subject_count + profile.missing_confound_count
        view_fractions = (
            view_profile.incomplete_fraction for view_profile in incomplete_views.values()
        )
        if (
            profile.missing_confound_count / total_count + sum(view_fractions)
            <= _MAX_DROPPED_FRACTION
        ):
            reasons.append(
                "So few subjects are incomplete that dropping them loses little, is faster and "
                "allows more checks: omit `missing` from the study file, or use data.dropna()."
            )
    excluded_features = {
        view: view_profile.mostly_missing_features
        for view, view_profile in incomplete_views.items()
        if len(view_profile.mostly_missing_features)
    }
    if excluded_features:
        settings["max_missing"] = dict.fromkeys(excluded_features, MAX_MISSING_FRACTION)
        names = "; ".join(
            f"{format_list(columns, 3)} in {view!r}" for view, columns in excluded_features.items()
        )
        reasons.append(
            f"Features that are over {MAX_MISSING_FRACTION:.0%} missing get no weight: {names}."
        )
    if profile.missing_confound_count:
        settings.setdefault("missing", "impute")
        reasons.append(
            f"A confound is missing for {format_count(profile.missing_confound_count, 'subject')}. "
            "They get scores, but are excluded from the fit and the tests."
        )
    return settings, reasons


def choose_distribution_settings(profile: DataProfile) -> tuple[dict[str, Any], list[str]]:
    """Return the `Prepare` parameters that rank-transform skewed views, and the reasons."""
    skewed_fractions = {
        view: view_profile.skewed_fraction
        for view, view_profile in profile.views.items()
        if view_profile.skewed_fraction >= _MIN_SKEWED_FRACTION
    }
    if not skewed_fractions:
        return {}, []
    fraction_text = " and ".join(
        f"{_format_percent(fraction)} in {view!r}" for view, fraction in skewed_fractions.items()
    )
    reasons = [
        f"Of the features, {fraction_text} are strongly skewed or zero-inflated, so a few "
        "subjects could determine a mode."
    ]
    ranked_views = [view for view in skewed_fractions if not profile.views[view].is_streamed]
    if large_views := [view for view in skewed_fractions if view not in ranked_views]:
        reasons.append(
            f"Ranking would make every resample of {format_list(large_views)} far slower, so it is "
            "not applied there. Read the report's check of influential subjects."
        )
    if ranked_views:
        reasons[0] += f" Ranking {format_list(ranked_views)} limits their influence."
    return {"distribution": dict.fromkeys(ranked_views, "rank")} if ranked_views else {}, reasons


def _format_percent(fraction: float) -> str:
    return "under 1%" if fraction < 0.01 else f"{fraction:.0%}"
