"""Pool the correlations of left-out sites into one estimate with a confidence interval."""

import numpy as np
import pandas as pd
from scipy.special import ndtri, stdtrit

from covary.backend.arrays import Floats
from covary.core.results import build_mode_index

_LOWER_INFLATION, _UPPER_INFLATION = 2.0, 3.0
"""The extra variance for weights that are pure noise, in units of the sampling variance.

Every site trains the models that score the other sites, so their correlations covary. The pooled
estimate is then also skewed to the left. benchmarks/calibration/sites.py measures the coverage.
"""
_MAX_CORRELATION, _ITERATION_COUNT = 1 - 1e-9, 20


def pool_site_correlations(
    correlations: Floats, unit_counts: Floats, training_correlations: Floats
) -> pd.DataFrame:
    """Return `mode, r_pooled, r_pooled_low, r_pooled_high` for `correlations` (sites, modes).

    This is a random-effects mean of Fisher's z (DerSimonian-Laird), with the larger of the
    Hartung-Knapp and the normal 95% interval. The interval is widened by the fraction of the
    `training_correlations` that is overfitting. `unit_counts` are each site's independent subjects,
    and a site requires more than 3. With fewer than two such sites the values are NaN.
    """
    is_used, rows = unit_counts > 3, np.full((correlations.shape[1], 3), np.nan)
    if np.count_nonzero(is_used) >= 2:
        for mode, r in enumerate(correlations[is_used].T):
            rows[mode] = _pool_mode(r, unit_counts[is_used], training_correlations[mode])
    columns = ["r_pooled", "r_pooled_low", "r_pooled_high"]
    return pd.DataFrame(rows, build_mode_index(len(rows)), columns).reset_index()


def _pool_mode(r: Floats, counts: Floats, training_correlation: float) -> Floats:
    z = np.arctanh(np.clip(r, -_MAX_CORRELATION, _MAX_CORRELATION)) - r / (2 * (counts - 1))
    precisions, dof = counts - 3.0, len(r) - 1
    total = precisions.sum()
    heterogeneity = precisions @ (z - precisions @ z / total) ** 2
    site_variance = np.maximum(0, (heterogeneity - dof) / (total - precisions @ precisions / total))
    weights = 1 / (1 / precisions + site_variance)
    mean = weights @ z / weights.sum()
    dispersion = weights @ (z - mean) ** 2 / dof
    squared_width = max(stdtrit(dof, 0.975) ** 2 * dispersion, ndtri(0.975) ** 2) / weights.sum()
    return compute_held_out_interval(float(mean), total, training_correlation, squared_width)


def compute_held_out_interval(
    mean: float, precision: float, training_correlation: float, squared_width: float | None = None
) -> Floats:
    """Return a cross-validated correlation and its 95% limits, from its Fisher's z `mean`.

    `precision` is the inverse sampling variance of z for fixed weights. `squared_width` is the
    squared half-width before the allowance for overfitting, if it exceeds that of `precision`.
    """
    sampling_square = ndtri(0.975) ** 2 / precision
    base_square = sampling_square if squared_width is None else squared_width

    def compute_half_width(value: float, inflation: float) -> float:
        noise_fraction = np.clip(1 - np.tanh(value) / max(training_correlation, 1e-9), 0, 1)
        return float(np.sqrt(base_square + sampling_square * inflation * noise_fraction))

    # The overfitting is taken at the lower limit itself, since a high estimate would understate it.
    low = mean
    for _ in range(_ITERATION_COUNT):
        low = mean - compute_half_width(low, _LOWER_INFLATION)
    return np.tanh([mean, low, mean + compute_half_width(mean, _UPPER_INFLATION)])
