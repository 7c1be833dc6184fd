"""Stratify subjects by their predicted noise level, for permutation tests of nonlinear methods."""

from copy import copy

import numpy as np
import pandas as pd

from covary.backend.arrays import Floats, compute_inverse_sqrt
from covary.data.views import Views
from covary.linalg.column_chunks import split_columns
from covary.linalg.masked import compute_unit_residuals
from covary.preprocessing.confounds.absorption import remove_absorbed
from covary.preprocessing.confounds.bases import ConfoundBases
from covary.preprocessing.layout import code_confounds
from covary.samples.rows import RowSample
from covary.solvers.mode_matching import normalize_columns

_MIN_STRATUM_SIZE = 4
_F_TO_ENTER = 4.0
"""The F statistic above which forward selection adds a predictor of the noise level."""


def stratify_by_noise(data: Views) -> Views:
    """Return `data` with strata of a few groups that have similar predicted noise levels.

    A nonlinear method also detects noise that grows with age or differs by site in both views.
    Permuting within these strata preserves that dependence. Each stratum is halved recursively,
    along the noise level that varies most in it. The members of groups are matched by the rank of
    their noise levels.
    """
    if not (data.confounds or data.has_missing_values()):
        return data
    noise_levels, group_codes = pd.DataFrame(_predict_noise_levels(data)), data.group_codes()
    main_level = noise_levels.iloc[:, -1].groupby(group_codes)
    levels_by_group = noise_levels.groupby(group_codes)
    group_levels = np.column_stack([levels_by_group.mean(), main_level.std(ddof=0)])
    strata = pd.factorize(data.get_group_strata() * (1 + len(data)) + np.bincount(group_codes))[0]
    pending, stratum_count = [np.flatnonzero(strata == s) for s in range(strata.max() + 1)], 0
    while pending:
        groups = pending.pop()
        if (
            len(groups) >= 2 * _MIN_STRATUM_SIZE
            and (variances := group_levels[groups].var(axis=0)).max() > 1e-20
        ):
            pending += np.array_split(
                groups[np.argsort(group_levels[groups, variances.argmax()], kind="stable")], 2
            )
        else:
            strata[groups], stratum_count = stratum_count, stratum_count + 1
    stratified, ranks = copy(data), main_level.rank(method="first").to_numpy()
    columns = {"similar": strata[group_codes], "given": data.get_stratum_codes(), "rank": ranks}
    stratified.strata = pd.DataFrame(columns, data.index)
    return stratified


def _predict_noise_levels(data: Views) -> Floats:
    """Return (subjects, views): the predicted log norms of residual rows, on their principal axes.

    The predictors are the confounds, their squares, and each view's fraction of missing values.
    """
    has_confounds = data.get_complete_confound_mask()
    confound_columns = [
        table - table.mean(axis=0) for table in code_confounds(data[has_confounds])[2].values()
    ]
    missing_fractions = [
        np.isnan(table[has_confounds]).mean(axis=1, keepdims=True) for table in data.arrays.values()
    ]
    squared = [
        table[:, [len(np.unique(c)) > 2 for c in table.T]] ** 2 for table in confound_columns
    ]
    predictors = RowSample.from_blocks(
        {"": np.hstack([*confound_columns, *squared, *missing_fractions])}
    ).blocks[""]
    adjusted = remove_absorbed(data[has_confounds])
    bases = ConfoundBases(adjusted).compute_bases()
    levels = np.zeros((len(data), len(missing_fractions)))
    for view_index, (view, values) in enumerate(adjusted.arrays.items()):
        chunks = (
            compute_unit_residuals(values[:, columns], bases[view])
            for columns in split_columns(*values.shape)
        )
        squares = sum(np.einsum("ij,ij->i", table, table) for table in chunks)
        log_squares = np.log(squares + 0.05 * np.mean(squares) + 1e-300)
        levels[has_confounds, view_index] = _predict_by_forward_selection(
            log_squares - log_squares.mean(), normalize_columns(predictors)
        )
    return levels @ np.linalg.eigh(levels.T @ levels)[1]


def _predict_by_forward_selection(values: Floats, columns: Floats) -> Floats:
    """Return the fitted `values`. The selection keeps irrelevant `columns` from adding error."""
    residuals, columns = values.copy(), columns.copy()
    for step in range(min(columns.shape[1], len(values) // 4)):
        squared_norms = np.vecdot(columns.T, columns.T)
        projections = (
            residuals @ columns * compute_inverse_sqrt(squared_norms, squared_norms > 1e-9)
        )
        best_index = np.abs(projections).argmax()
        if projections[best_index] ** 2 <= _F_TO_ENTER * (residuals @ residuals) / (
            len(residuals) - step
        ):
            break
        direction = columns[:, best_index] / np.sqrt(squared_norms[best_index])
        residuals -= projections[best_index] * direction
        columns -= np.outer(direction, direction @ columns)
    return values - residuals
