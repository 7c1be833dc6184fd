"""Detect dependence between adjacent rows that was not declared."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from covary.backend.arrays import Floats
from covary.data.views import Views
from covary.linalg.masked import compute_unit_residuals
from covary.preprocessing.confounds.absorption import remove_absorbed
from covary.preprocessing.confounds.bases import ConfoundBases
from covary.preprocessing.principal_scores import compute_principal_scores, subsample_columns
from covary.samples.basis import build_orthonormal_basis

_MIN_ROW_COUNT, _MAX_COLUMN_COUNT, _MAX_COMPONENT_COUNT = 30, 64, 20
_LAG_COUNT, _SINGLE_LAG_PENALTY = 8, 1.2
_Z_THRESHOLDS = (2.5, 3.3)
"""For the second largest z among the views, and for the largest."""
_MAX_REVERSAL_FRACTION, _MAX_SORT_KEY_COUNT = 0.05, 10
"""A feature is a sort key if at most this fraction of adjacent rows go against its direction."""
_COSINE_COUNT = 3


def has_serial_dependence(data: Views) -> bool:
    """Return whether the residuals of at least two views are autocorrelated.

    Autocorrelation that sorting explains does not count: a sorted feature of another view, or one
    shift in the mean, as when patients are listed after controls.
    """
    if len(data) < _MIN_ROW_COUNT or len(data.names) < 2:
        return False
    bases = ConfoundBases(data := remove_absorbed(data)).compute_bases()
    tables = {view: subsample_columns(data.arrays[view], _MAX_COLUMN_COUNT) for view in data.names}

    def measure_view(view: str, regressors: list[Floats]) -> tuple[float, Floats]:
        basis = bases[view]
        if regressors:
            basis = build_orthonormal_basis([basis[:, 1:], *regressors], len(data))
        count = min(_MAX_COMPONENT_COUNT, max(1, (len(data) - basis.shape[1]) // 5))
        components = compute_principal_scores(compute_unit_residuals(tables[view], basis), count)[0]
        return _compute_lag_z(components, basis), components

    autocorrelated: dict[str, Floats] = {}
    for index, view in enumerate(sorted(tables, key=lambda name: tables[name].shape[1])):
        if len(autocorrelated) + len(tables) - index < 2:
            return False
        z, components = measure_view(view, [])
        if z > _Z_THRESHOLDS[0]:
            autocorrelated[view] = components
    if len(autocorrelated) < 2:
        return False
    mean_shift = _find_mean_shift(np.hstack([scores[:, :1] for scores in autocorrelated.values()]))
    keys = {view: _find_sort_keys(table) for view, table in tables.items()}
    z_values = []
    for view in autocorrelated:
        regressors = [key for other in keys if other != view for key in keys[other]]
        z_values.append(measure_view(view, regressors + mean_shift)[0])
    return bool(np.all(np.sort(z_values)[-2:] > _Z_THRESHOLDS))


def _compute_lag_z(components: Floats, basis: Floats) -> float:
    """Return the largest z of lag 1 and of all lags, in the first component and in all components.

    A rhythm can have no autocorrelation in those, so each single lag counts too, two-sided and less
    `_SINGLE_LAG_PENALTY`.
    """
    if not components.size:
        return 0.0
    row_count, component_count = components.shape
    padded = np.zeros((component_count, row_count + _LAG_COUNT))
    padded[:, :row_count] = components.T
    later = sliding_window_view(padded[:, 1:], row_count, axis=1)
    products = np.empty((_LAG_COUNT, 2, row_count))
    np.multiply(later[0], padded[0, :row_count], out=products[:, 0])
    np.einsum("cln,cn->ln", later, padded[:, :row_count], out=products[:, 1])
    # Regression on `basis` correlates the residuals of independent rows.
    overlaps = [np.vdot(basis[lag:], basis[:-lag]) for lag in range(1, _LAG_COUNT + 1)]
    biases = np.outer(overlaps, [1, component_count]) / (basis.shape[1] - row_count)
    sums, squares = products.sum(axis=-1) - biases, np.vecdot(products, products) + 1e-300
    single_z, pooled_z = sums / np.sqrt(squares), sums.sum(axis=0) / np.sqrt(squares.sum(axis=0))
    return float(
        max(single_z[0].max(), pooled_z.max(), np.abs(single_z).max() - _SINGLE_LAG_PENALTY)
    )


def _find_sort_keys(table: Floats) -> list[Floats]:
    """Return the columns by which the rows are sorted, also within sites."""
    steps = np.diff(table, axis=0)
    reversal_counts = np.minimum(np.sum(steps > 0, axis=0), np.sum(steps < 0, axis=0))
    is_key = (reversal_counts <= _MAX_REVERSAL_FRACTION * len(table)) & ~np.isnan(steps).any(axis=0)
    indices = [index for index in np.argsort(reversal_counts, kind="stable") if is_key[index]]
    return [table[:, [index]] for index in indices[:_MAX_SORT_KEY_COUNT]]


def _find_mean_shift(components: Floats) -> list[Floats]:
    """Return the best step function, if it explains more than the slowest cosines do."""
    row_count = len(components)
    sizes = np.arange(1, row_count)
    partial_sums = components.cumsum(axis=0)[:-1]
    explained = np.vecdot(partial_sums, partial_sums) * row_count / (sizes * (row_count - sizes))
    phases = np.outer(np.arange(row_count) + 0.5, np.arange(1, _COSINE_COUNT + 1)) / row_count
    if explained.max() <= np.sum((np.cos(np.pi * phases).T @ components) ** 2) * 2 / row_count:
        return []
    return [(np.arange(row_count) > explained.argmax()).astype(float)[:, None]]
