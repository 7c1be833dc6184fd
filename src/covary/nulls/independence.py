"""Detect training subjects in a replication cohort, and bound their effect on its correlations."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from covary.backend.arrays import Floats
from covary.core.diagnostics import collect_warnings
from covary.data.alignment.features import align_features
from covary.data.views import Views
from covary.fitting.protocol import BatchModel

_MAX_LEVEL_COUNT = 100


def find_training_rows(model: BatchModel, data: Views) -> NDArray[np.bool_]:
    """Return which rows match a digest of the model, or share a group with one that does."""
    if (digests := model._row_digests) is None:
        return np.zeros(len(data), bool)
    arrays = {
        view: align_features(
            data, view, model.fitted_views_[view].columns, model.fitted_views_[view].space
        )
        for view in digests.columns
    }
    return digests.find_rows(arrays, data.group_codes())


def compute_overlap_bound(
    model: BatchModel, unchecked_count: int, score_norms: Mapping[str, Floats]
) -> Floats:
    """Return (modes,): the correlation that unrecognised training subjects can add to a noise mode.

    `score_norms` are the norms of the cohort's adjusted scores, by view. A noise mode's training
    correlation is at most that of CCA between unrelated views of the same dimensions, which lies
    near the upper edge of Wachter's distribution.
    """
    ranks = getattr(model, "rank_", {})
    widths = np.sort(
        [ranks.get(v, len(fitted_view.columns)) for v, fitted_view in model.fitted_views_.items()]
    )
    residual_dof = max(1, getattr(model, "residual_dof_", model.n_subjects_ - 1))
    angle = np.arcsin(np.sqrt(np.minimum(1, widths[-2:] / residual_dof))).sum() + residual_dof**-0.5
    tags = model.get_tags()
    is_bounded = angle < np.pi / 2 and not (tags.is_nonlinear or tags.is_time_series)
    noise_correlations = np.minimum(np.abs(model.correlations_), np.sin(angle) if is_bounded else 1)
    # Overfitting can also make the training subjects' scores larger than those of new subjects.
    fractions = {
        view: np.minimum(1, unchecked_count * model._variances[view] / (norms**2 + 1e-300))
        for view, norms in score_norms.items()
    }
    return noise_correlations * np.max(list(fractions.values()), axis=0)


def contains_training_sample(model: BatchModel, data: Views) -> bool:
    """Return whether `data`, or one level of a confound, is exactly the training
    sample.

    This check is for models without row digests. Only in the training sample do the residuals of
    the fitted confound regression sum to zero in every feature.
    """
    subsets = [np.ones(len(data), bool)]
    for frame in data.get_distinct_confounds().values():
        for _, column in frame.select_dtypes("category").items():
            codes = column.cat.codes.to_numpy()
            subsets += [
                codes == code for code in column.cat.codes.value_counts().index[:_MAX_LEVEL_COUNT]
            ]
    membership = np.array(subsets, float)
    has_zero_sums, is_informative = np.ones(len(subsets), bool), np.zeros(len(subsets), bool)
    for view, fitted_view in model.fitted_views_.items():
        raw_values = align_features(data, view, fitted_view.columns, fitted_view.space)
        with collect_warnings():  # scoring has already issued these warnings
            preprocessed = np.where(np.isnan(raw_values), 0, fitted_view.transform_features(data))
        has_zero_sums &= np.all(
            np.abs(membership @ preprocessed) <= 1e-7 * (membership @ np.abs(preprocessed)), axis=1
        )
        # Tables that were already standardised have the same means in any cohort.
        raw_values = np.nan_to_num(raw_values)
        is_informative |= np.ptp(membership @ raw_values, axis=1) > 1e-3 * np.max(
            membership @ np.abs(raw_values), axis=1
        )
    return bool(np.any(has_zero_sums & is_informative))
