"""Residualization: remove the span of an orthonormal basis from the columns of a table."""

import numpy as np

from covary.backend.arrays import Array, compute_inverse_sqrt, get_namespace, sum_squares

VARIANCE_TOLERANCE = 1e-13
"""A variance below this fraction of its column's squared magnitude is rounding error."""


def residualize_columns(
    values: Array, basis: Array, row_weights: Array = None, in_place: bool = False
) -> Array:
    """Return the residuals of `values` (..., rows, columns) on `basis` (..., rows, rank).

    `basis` is orthonormal, under the `row_weights` (..., rows) if there are any. A row of weight 0
    does not affect the coefficients, but has a residual.
    """
    weighted_basis = basis if row_weights is None else basis * row_weights[..., None]
    coefficients = weighted_basis.mT @ values
    # For a basis of one column, NumPy's matmul does not use BLAS, but its dot does.
    is_matrix = isinstance(basis, np.ndarray) and basis.ndim == coefficients.ndim == 2
    if is_matrix and values.flags.f_contiguous:  # subtracting across memory orders is slow
        fitted_values = np.dot(coefficients.T, basis.T).T
    else:
        fitted_values = np.dot(basis, coefficients) if is_matrix else basis @ coefficients
    if not in_place:
        return values - fitted_values
    values -= fitted_values
    return values


def residualize_and_normalize(values: Array, basis: Array) -> tuple[Array, Array]:
    """Return residuals of norm 1 (zeros if only rounding error), and their original norms."""
    residuals = values - values[0, :]
    total_squares = sum_squares(residuals, 0)
    residualize_columns(residuals, basis, in_place=True)
    residual_squares = sum_squares(residuals, 0)
    threshold = get_namespace(values).maximum(
        VARIANCE_TOLERANCE * total_squares, values.shape[0] * (2e-15 * values[0, :]) ** 2
    )
    scale_factors = compute_inverse_sqrt(residual_squares, residual_squares > threshold)
    residuals *= scale_factors
    return residuals, residual_squares * scale_factors
