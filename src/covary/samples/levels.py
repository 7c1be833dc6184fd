"""Regression on a categorical variable through its level means, without indicator columns."""

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from covary.backend.arrays import Floats
from covary.samples.basis import build_orthonormal_basis

Codes = NDArray[np.intp]

_MIN_VARIANCE_FRACTION = 1e-20
"""A column that retains less of its variance is constant within levels, apart from rounding."""


def compute_level_means(values: Floats, codes: Codes) -> Floats:
    """Return (levels, columns): the means of the values that are not NaN, or 0 without any."""
    indicators = csr_array((np.ones(len(codes)), (codes, np.arange(len(codes)))))
    is_observed = ~np.isnan(values)
    if is_observed.all():
        return indicators @ values / np.maximum(np.bincount(codes), 1)[:, None]
    return indicators @ np.where(is_observed, values, 0) / np.maximum(indicators @ is_observed, 1)


def center_within(values: Floats, codes: Codes) -> Floats:
    """Return `values` less their level's mean. NaN stays NaN."""
    if not values.size:
        return values
    deviations = values - compute_level_means(values, np.zeros_like(codes))
    centered = deviations - compute_level_means(deviations, codes)[codes]
    total_squares, within_squares = (
        np.nansum(np.square(table), axis=0) for table in (deviations, centered)
    )
    centered *= within_squares > _MIN_VARIANCE_FRACTION * total_squares
    return centered


def equalize_levels(values: Floats, codes: Codes) -> Floats:
    """Return complete `values` with the overall mean in place of each level's mean."""
    return center_within(values, codes) + values.mean(axis=0)


def regress_within(values: Floats, predictors: Floats, codes: Codes) -> tuple[Floats, Floats, int]:
    """Regress each column on the levels and `predictors`, using the rows where it is not NaN.

    Return the residuals with NaN in the same cells, the coefficients (predictors, columns), and the
    rank of the predictors within levels.
    """
    residuals, rank = center_within(values, codes), 0
    coefficients = np.zeros((predictors.shape[1], values.shape[1]))
    columns_by_pattern: dict[bytes, list[int]] = {}
    for column, pattern in enumerate(np.packbits(np.isnan(values).T, axis=1)):
        columns_by_pattern.setdefault(pattern.tobytes(), []).append(column)
    for columns in columns_by_pattern.values():
        if len(rows := np.flatnonzero(~np.isnan(values[:, columns[0]]))) < 2:
            continue
        design, cells = center_within(predictors[rows], codes[rows]), np.ix_(rows, columns)
        basis = build_orthonormal_basis([design], len(rows))[:, 1:]
        basis_coefficients = basis.T @ residuals[cells]
        # A predictor that is constant within levels gets the coefficient 0.
        scales = np.where(design.any(axis=0), np.linalg.norm(design, axis=0), np.inf)
        residuals[cells] -= basis @ basis_coefficients
        inverse = np.linalg.pinv(basis.T @ design / scales)
        coefficients[:, columns] = inverse @ basis_coefficients / scales[:, None]
        rank = max(rank, len(basis.T))
    return residuals, coefficients, rank
