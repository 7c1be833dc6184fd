"""The largest eigenvalue of each step's Gram matrix, for many resamples at once.

The resamples are on the last axis, so every inner loop is vectorised across them, which LAPACK
cannot do for a small matrix. Only lower triangles are read. The loops divide with `np.divide`,
because the check for zero in the operator prevents vectorisation.
"""

import numpy as np

from covary.backend.arrays import Floats
from covary.solvers.compilation import compile_kernel

_CHUNK_SIZE = 32
_MAX_ITERATION_COUNT = 100
_RELATIVE_TOLERANCE = 1e-12


@compile_kernel
def compute_nested_roots(
    grams: Floats, columns: Floats, factors: Floats, row_scales: Floats
) -> Floats:
    """Return (batch, steps): the largest eigenvalue of a leading block of each Gram matrix.

    Step k adds the outer products of `columns[..., k:]` to `grams` (batch, size, size), omits the
    last k rows and columns, and multiplies the others by `row_scales[..., k]`. Unless `factors` is
    empty, the inverses of these lower triangular matrices first whiten the rows.
    """
    batch_size, size, step_count = columns.shape
    roots = np.empty((batch_size, step_count))
    for start in range(0, batch_size, _CHUNK_SIZE):
        gram, vectors = (
            _transpose_chunk(grams, start, True),
            _transpose_chunk(columns, start, False),
        )
        scales, chunk_size = _transpose_chunk(row_scales, start, False), gram.shape[2]
        if len(factors):
            _whiten_rows(gram, vectors, _transpose_chunk(factors, start, True))
        matrix = np.empty_like(gram)
        for step in range(step_count - 1, -1, -1):
            for i in range(size):
                for j in range(i + 1):
                    for b in range(chunk_size):
                        gram[i, j, b] += vectors[i, step, b] * vectors[j, step, b]
                    for b in range(chunk_size):
                        matrix[i, j, b] = gram[i, j, b] * scales[i, step, b] * scales[j, step, b]
            largest = _find_largest_root(matrix, _tridiagonalize_in_place(matrix, size - step))
            for b in range(chunk_size):
                roots[start + b, step] = largest[b]
    return roots


@compile_kernel
def _transpose_chunk(matrices: Floats, start: int, is_triangular: bool) -> Floats:
    _, row_count, column_count = matrices.shape
    chunk = np.empty((row_count, column_count, min(_CHUNK_SIZE, len(matrices) - start)))
    for i in range(row_count):
        for b in range(chunk.shape[2]):
            for j in range(i + 1 if is_triangular else column_count):
                chunk[i, j, b] = matrices[start + b, i, j]
    return chunk


@compile_kernel
def _whiten_rows(gram: Floats, vectors: Floats, factor: Floats) -> None:
    """Overwrite `gram` with L⁻¹ G L⁻ᵀ and `vectors` with L⁻¹ V, for the triangular `factor` L."""
    size, vector_count, chunk_size = vectors.shape
    inverse, column = np.empty(chunk_size), np.empty((size, chunk_size))
    for k in range(size):
        for b in range(chunk_size):
            inverse[b] = np.divide(1.0, factor[k, k, b])
            gram[k, k, b] *= inverse[b] * inverse[b]
        for j in range(k):
            for b in range(chunk_size):
                gram[k, j, b] *= inverse[b]
        for j in range(vector_count):
            for b in range(chunk_size):
                vectors[k, j, b] *= inverse[b]
        # Subtract multiples of row and column k from the later ones.
        for i in range(k + 1, size):
            for b in range(chunk_size):
                column[i, b] = gram[i, k, b] * inverse[b] - 0.5 * factor[i, k, b] * gram[k, k, b]
                gram[i, k, b] = column[i, b] - 0.5 * factor[i, k, b] * gram[k, k, b]
            for j in range(k):
                for b in range(chunk_size):
                    gram[i, j, b] -= factor[i, k, b] * gram[k, j, b]
            for j in range(k + 1, i + 1):
                for b in range(chunk_size):
                    gram[i, j, b] -= factor[i, k, b] * column[j, b] + column[i, b] * factor[j, k, b]
            for j in range(vector_count):
                for b in range(chunk_size):
                    vectors[i, j, b] -= factor[i, k, b] * vectors[k, j, b]


@compile_kernel
def _tridiagonalize_in_place(matrix: Floats, size: int) -> Floats:
    """Reduce the leading block of `size` rows by Householder reflections.

    The diagonal stays in `matrix`. Row i of the result is the square of entry (i, i - 1).
    """
    chunk_size = matrix.shape[2]
    squares, weight = np.zeros((size, chunk_size)), np.empty(chunk_size)
    reflector, product = np.empty((size, chunk_size)), np.empty((size, chunk_size))
    overlap = np.empty(chunk_size)
    for k in range(size - 1, 0, -1):
        for i in range(k):
            for b in range(chunk_size):
                reflector[i, b] = matrix[k, i, b]
                squares[k, b] += matrix[k, i, b] * matrix[k, i, b]
        for b in range(chunk_size):
            norm = np.copysign(np.sqrt(squares[k, b]), reflector[k - 1, b])
            reflector[k - 1, b] += norm
            weight[b] = np.divide(1.0, max(norm * reflector[k - 1, b], 1e-290))
            overlap[b] = 0.0
        for i in range(k):
            for b in range(chunk_size):
                product[i, b] = matrix[i, i, b] * reflector[i, b]
            for j in range(i):
                for b in range(chunk_size):
                    product[i, b] += matrix[i, j, b] * reflector[j, b]
                for b in range(chunk_size):
                    product[j, b] += matrix[i, j, b] * reflector[i, b]
        for i in range(k):
            for b in range(chunk_size):
                product[i, b] *= weight[b]
                overlap[b] += product[i, b] * reflector[i, b]
        for i in range(k):
            for b in range(chunk_size):
                product[i, b] -= 0.5 * overlap[b] * weight[b] * reflector[i, b]
            for j in range(i + 1):
                for b in range(chunk_size):
                    matrix[i, j, b] -= (
                        reflector[i, b] * product[j, b] + product[i, b] * reflector[j, b]
                    )
    return squares


@compile_kernel
def _find_largest_root(matrix: Floats, squares: Floats) -> Floats:
    """Apply Laguerre's method to the characteristic polynomial of each tridiagonal matrix.

    It descends from Gershgorin's bound, and never passes the largest root. The polynomial is the
    product of the pivots of xI - T, so its logarithmic derivatives are sums over the pivots.
    """
    size, chunk_size = squares.shape
    roots = np.zeros(chunk_size)
    for i in range(size):
        for b in range(chunk_size):
            radius = np.sqrt(squares[i, b]) + np.sqrt(squares[min(i + 1, size - 1), b])
            roots[b] = max(roots[b], matrix[i, i, b] + radius)
    for _ in range(_MAX_ITERATION_COUNT):
        state = np.zeros((6, chunk_size))
        inverse, slope, curvature = state[0], state[1], state[2]
        slope_sum, curvature_sum, min_pivot = state[3], state[4], state[5]
        for b in range(chunk_size):
            min_pivot[b] = roots[b]
        for i in range(size):
            for b in range(chunk_size):
                ratio = squares[i, b] * inverse[b]
                pivot = roots[b] - matrix[i, i, b] - ratio
                min_pivot[b], inverse[b] = min(min_pivot[b], pivot), np.divide(1.0, pivot)
                curvature[b] = ratio * (curvature[b] - 2 * slope[b] * slope[b]) * inverse[b]
                slope[b] = (1 + ratio * slope[b]) * inverse[b]
                slope_sum[b] += slope[b]
                curvature_sum[b] += slope[b] * slope[b] - curvature[b]
        has_converged = True
        for b in range(chunk_size):
            if min_pivot[b] > _RELATIVE_TOLERANCE * roots[b]:
                spread = (size - 1) * (size * curvature_sum[b] - slope_sum[b] * slope_sum[b])
                step = np.divide(size, slope_sum[b] + np.sqrt(max(spread, 0.0)))
                if step > _RELATIVE_TOLERANCE * roots[b]:
                    roots[b], has_converged = roots[b] - step, False
        if has_converged:
            break
    return roots
