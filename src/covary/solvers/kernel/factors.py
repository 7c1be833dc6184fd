"""Cholesky factors of kernels and of preconditioners."""

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import lapack

from covary.backend.arrays import Floats
from covary.linalg.column_chunks import Float32Array

_FULL_RANK_TOLERANCE = 1e-7
_PIVOT_TOLERANCE = 1e-13
_JITTER = 1e-5


def factorize_kernel(kernel: Floats) -> tuple[Floats, NDArray[np.intp]]:
    """Return features F with FF' = `kernel`, and the pivot rows. `kernel` is overwritten.

    `kernel` must be positive semi-definite. The pivot rows of F are lower triangular. A smooth
    kernel needs far fewer pivots than subjects, and weights on all subjects would then be dominated
    by rounding error.
    """
    diagonal, n = kernel.diagonal().copy(), len(kernel)
    factor, error_code = lapack.dpotrf(kernel.T, lower=False, clean=False, overwrite_a=True)
    if (
        not error_code and factor.diagonal().min() ** 2 > _FULL_RANK_TOLERANCE * diagonal.max()
    ):  # faster than pivoting
        return np.tril(factor.T), np.arange(n)
    np.fill_diagonal(factor, diagonal)  # the other triangle is unchanged
    min_pivot = _PIVOT_TOLERANCE * n**0.5 * diagonal.max()
    factor, order, rank, _ = lapack.dpstrf(factor, tol=min_pivot, lower=True, overwrite_a=True)
    if not rank:
        return np.eye(len(kernel), 1), np.zeros(1, np.intp)
    return np.tril(factor[:, :rank]).take(np.argsort(order), axis=0), order[:rank] - 1


def factorize_preconditioner(metric: Float32Array) -> Float32Array:
    """Return the Cholesky factor of the lower triangle of `metric`, which is overwritten."""
    np.fill_diagonal(metric, (1 + _JITTER) * metric.diagonal() + 1e-30)
    factor, error_code = lapack.spotrf(metric, lower=True, clean=False, overwrite_a=True)
    return np.eye(len(metric), dtype=np.float32) if error_code else factor


def apply_preconditioner(factor: Float32Array, residuals: Floats) -> Floats:
    """Return the approximate inverse metric times `residuals`, up to each column's scale."""
    scaled = residuals / (np.abs(residuals).max(axis=0) + 1e-300)
    return lapack.spotrs(factor, scaled, lower=True)[0].astype(float)
