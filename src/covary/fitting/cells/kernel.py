"""Standardise a wide view within cells and correlate it, in one pass over each resample's rows."""

import numpy as np
from numpy.typing import NDArray

from covary.linalg.column_chunks import Float32Array
from covary.solvers.compilation import compile_kernel


@compile_kernel
def correlate_tile(
    values: Float32Array,
    start: int,
    rows: NDArray[np.uint64],
    bounds: NDArray[np.intp],
    coefficients: Float32Array,
    min_variance_fraction: np.float32,
    standardized: Float32Array,
    correlations: Float32Array,
    scale_factors: Float32Array,
) -> None:
    """Fill the last three arguments for the columns of `values` from `start`, for one resample.

    Cell c has `rows[bounds[c] : bounds[c + 1]]`. For each of `rows`, `coefficients` has its weight
    in the cell's mean, the ratio n / (n - 1) of its cell, and its weight in each correlation.
    `standardized` is (rows, tile width). `correlations` and `scale_factors` have all columns.
    Indices are unsigned, because a check for negative ones prevents vectorisation.
    """
    offset, width = np.uint64(start), np.uint64(standardized.shape[1])
    score_count = coefficients.shape[1] - 2
    means, sums = np.empty(width, np.float32), np.empty(width, np.float32)
    for cell in range(len(bounds) - 1):
        first, stop = bounds[cell], bounds[cell + 1]
        means[:], sums[:] = 0, 0
        for i in range(first, stop, 2):
            second = min(i + 1, stop - 1)
            r0, w0, r1 = rows[i], coefficients[i, 0], rows[second]
            w1 = coefficients[second, 0] * np.float32(second - i)
            for j in range(width):
                x0, x1 = values[r0, offset + j], values[r1, offset + j]
                means[j] += w0 * x0 + w1 * x1
                sums[j] += w0 * x0 * x0 + w1 * x1 * x1
        ratio = coefficients[first, 1] if stop > first else np.float32(1)
        for j in range(width):
            variance = sums[j] - means[j] * means[j]
            is_variable = np.float32(variance > min_variance_fraction * sums[j])
            sums[j] = np.divide(is_variable, np.sqrt(max(variance * ratio, np.float32(1e-30))))
            scale_factors[cell, offset + j] = sums[j]
        for i in range(first, stop):
            r0 = rows[i]
            for j in range(width):
                standardized[i, j] = (values[r0, offset + j] - means[j]) * sums[j]
        for k in range(score_count):
            sums[:] = 0
            for i0 in range(first, stop, 4):
                i1, i2, i3 = min(i0 + 1, stop - 1), min(i0 + 2, stop - 1), min(i0 + 3, stop - 1)
                w0, w1 = coefficients[i0, 2 + k], coefficients[i1, 2 + k] * np.float32(i1 - i0)
                w2 = coefficients[i2, 2 + k] * np.float32(i2 - i1)
                w3 = coefficients[i3, 2 + k] * np.float32(i3 - i2)
                for j in range(width):
                    sums[j] += (w0 * standardized[i0, j] + w1 * standardized[i1, j]) + (
                        w2 * standardized[i2, j] + w3 * standardized[i3, j]
                    )
            for j in range(width):
                correlations[cell * score_count + k, offset + j] = sums[j]
