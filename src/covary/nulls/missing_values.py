"""Keep permutation tests valid for data with missing values."""

from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covary.core.diagnostics import emit_warning
from covary.data.views import Views
from covary.fitting.protocol import is_batch_model
from covary.nulls.distribution import NullDistribution

_MAX_COLUMN_COUNT, _MAX_ROW_COUNT, _PERMUTATION_COUNT = 200, 20_000, 99
_MIN_COMPLETE_SUBJECT_COUNT = 20
_MISSINGNESS_ALPHA = 0.06
"""With 99 permutations, the observed statistic must exceed all but 5 of them."""


def drop_missing_confounds(model: Any, data: Views) -> Views:
    """Return `data` without the subjects who have a missing confound, which tests exclude."""
    if is_batch_model(model) and model.get_preprocessing().missing == "error":
        data.check_finite()
    return data.drop_missing_confounds()


def _compute_missing_masks(data: Views) -> list[NDArray[np.bool_]]:
    """Return each view's mask of missing values, for at most `_MAX_COLUMN_COUNT` of its columns."""
    return [np.isnan(x[:, :: -(-x.shape[1] // _MAX_COLUMN_COUNT)]) for x in data.arrays.values()]


def has_correlated_missingness(data: Views) -> bool:
    """Return whether the missingness patterns of two views are associated.

    If they are, the scores of incomplete subjects depend on other features than those of complete
    subjects, in both views, and that difference produces a spurious second mode.
    """
    if data.imputed_mask is not None and data.imputed_mask[:, 0].any():
        return True  # the pattern of values that were imputed earlier is unknown
    if len(masks := _compute_missing_masks(data)) > 2:
        return sum(bool(mask.any()) for mask in masks) > 1
    if not all(mask.any() for mask in masks):
        return False
    rng, tables = np.random.default_rng(0), []
    rows = rng.permutation(len(data))[:_MAX_ROW_COUNT]
    for mask in masks:
        indicators = mask[rows][:, mask.any(axis=0)].astype(np.float32)
        tables.append(
            (indicators - indicators.mean(axis=0)) / np.maximum(indicators.std(axis=0), 1e-3)
        )
    x, y = sorted(tables, key=lambda table: -table.shape[1])
    null_values = [
        np.sum((x.T @ y[rng.permutation(len(y))]) ** 2) for _ in range(_PERMUTATION_COUNT)
    ]
    distribution = NullDistribution(np.sum((x.T @ y) ** 2), np.array(null_values))
    return bool(distribution.compute_p_values() <= _MISSINGNESS_ALPHA)


def select_complete_cases(data: Views) -> Views | None:
    """Return the subjects who are complete in all views but one, or None if they are too few."""
    is_imputed = data.imputed_mask is not None and data.imputed_mask[:, 0]
    complete_masks = sorted(
        (~(np.isnan(values).any(axis=1) | is_imputed) for values in data.arrays.values()),
        key=lambda mask: -np.count_nonzero(mask),
    )
    mask = np.all(complete_masks[:-1], axis=0)
    has_enough = np.count_nonzero(mask) >= max(_MIN_COMPLETE_SUBJECT_COUNT, len(data) / 4)
    return data[mask] if has_enough else None


def warn_of_correlated_missingness(tested_data: Views | None) -> None:
    """Warn that the later modes are tested only in `tested_data` or, if it is None, not at all."""
    outcome = "are not tested"
    if tested_data is not None:
        views = (
            "one complete view" if len(tested_data.names) == 2 else "at most one incomplete view"
        )
        outcome = f"are tested in the {len(tested_data):,} subjects with {views}"
    emit_warning(
        "The same subjects have missing values in both views, which can produce a spurious second "
        f"mode. So modes after the first {outcome}."
    )


def compute_missingness_factor(data: Views, confound_rank: int) -> float:
    """Return the factor, at least 1, by which missing values inflate a sign-flip variance.

    Regression on R confounds makes residual rows covary, and two columns share that on the rows
    where both are observed. With n_x, n_y and n_xy observed rows and h = R / n, the variance of
    their product is about 1 + R n_xy / (n_x n_y sqrt((1 - h_x)(1 - h_y))) times that of
    sign-flipped rows. The null already allows for the complete case, 1 / (1 - h). Rows are counted
    in groups.
    """
    if len(data.names) > 2:
        pairs = (
            data.without(excluded_views)
            for excluded_views in combinations(data.names, len(data.names) - 2)
        )
        return max(compute_missingness_factor(pair, confound_rank) for pair in pairs)
    groups, observed_fractions = data.group_codes(), []
    if groups.max() + 1 <= 2 * confound_rank:  # the confounds may absorb the groups
        groups = np.arange(len(data))
    group_sizes = np.bincount(groups)
    for mask in _compute_missing_masks(data):
        observed_fractions.append(
            np.array([np.bincount(groups, ~column) / group_sizes for column in mask.T])
        )
    # A column with no more observed rows than the confounds' rank has no residuals.
    observed_fractions = [
        table[table.sum(axis=1) > confound_rank + 1] for table in observed_fractions
    ]
    x_counts, y_counts = (table.sum(axis=1) for table in observed_fractions)
    overlaps = (
        np.sqrt(observed_fractions[0])
        @ np.sqrt(observed_fractions[1]).T
        / np.outer(x_counts, y_counts)
    )
    ratios = 1 + confound_rank * overlaps / np.sqrt(
        np.outer(1 - confound_rank / x_counts, 1 - confound_rank / y_counts)
    )
    # A few pairs with a large ratio lengthen the tail more than they raise the mean.
    mean_ratio = np.sum(overlaps * ratios**2) / max(1e-300, np.sum(overlaps * ratios))
    return max(
        1.0, float(mean_ratio) * (1 - confound_rank / max(len(group_sizes), 2 * confound_rank))
    )
