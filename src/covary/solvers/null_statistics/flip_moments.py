"""The first three moments of Pillai's trace under sign flips, for each step of a sequential test.

With U and V orthonormal, and h the leverages of the confounds, the trace ‖U′SV‖² is the quadratic
form s′As in the signs s, where A[i, j] = (u_i·u_j)(v_i·v_j) / √((1 - h_i)(1 - h_j)). Let B be A
with a zero diagonal. The mean is tr A, the variance 2 tr B², and the third central moment 8 tr B³.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covary.backend.arrays import Floats, compute_inverse_sqrt
from covary.solvers.null_statistics.flip_variance import (
    compute_trailing_squares,
    compute_variance_floor,
    count_trailing_pairs,
)

_BLOCK_ROW_COUNT = 512
_MAX_ROW_COUNT = 128
"""In larger samples, tr B² and tr B³ are estimated from this many rows."""


def compute_flip_moments(get_variates: Callable[[Any], list[Floats]], leverages: Floats) -> Floats:
    """Return (steps, 3): the mean, the variance and the skewness.

    `get_variates` returns some rows of both views' orthonormal canonical variates, completed to
    span the views.
    """
    widths = [table.shape[1] for table in get_variates(slice(1))]
    step_count = min(widths)
    squares = np.empty((2, len(leverages), step_count))
    for start in range(0, len(leverages), _BLOCK_ROW_COUNT):
        block = slice(start, start + _BLOCK_ROW_COUNT)
        squares[:, block] = [compute_trailing_squares(t, step_count) for t in get_variates(block)]
    weights = compute_inverse_sqrt(1 - leverages, leverages < 1 - 1e-8)
    diagonals = squares[0] * squares[1]
    diagonals *= weights[:, None] ** 2
    means = diagonals.sum(axis=0)
    pair_counts = count_trailing_pairs(widths[0], widths[1], step_count)
    floors = compute_variance_floor(squares[0], squares[1], pair_counts)
    rows, probabilities = _select_rows(diagonals @ compute_inverse_sqrt(means, means > 0) ** 2)
    # Dividing by the inclusion probabilities gives Horvitz-Thompson estimates of the traces.
    left, right = get_variates(rows)
    left *= (weights[rows] / np.sqrt(probabilities))[:, None]
    tables = [(table.astype(np.float32), table.T.astype(np.float32)) for table in (left, right)]
    traces = np.empty((step_count, 2))
    for step in range(step_count):
        matrix, right_gram = (table[:, step:] @ transposed[step:] for table, transposed in tables)
        matrix *= right_gram
        np.fill_diagonal(matrix, 0)
        traces[step] = np.vdot(matrix, matrix), np.vdot(matrix @ matrix.T, matrix)
    # The ratio to the same estimate of Σ A[i, i] A[j, j], which is known, has a smaller error.
    estimates = _sum_distinct_products(diagonals[rows] / probabilities[:, None])
    variances = 2 * traces[:, 0] * _sum_distinct_products(diagonals) / np.maximum(estimates, 1e-300)
    skewnesses = 8 * traces[:, 1] / np.maximum(2 * traces[:, 0], 1e-200) ** 1.5
    return np.column_stack([means * floors, variances * floors**2, skewnesses])


def _sum_distinct_products(values: Floats) -> Floats:
    return values.sum(axis=0) ** 2 - np.einsum("ij,ij->j", values, values)


def _select_rows(sizes: Floats) -> tuple[NDArray[np.intp], Floats]:
    """Sample rows systematically in proportion to `sizes`. Return their inclusion probabilities."""
    if len(sizes) <= _MAX_ROW_COUNT:
        return np.arange(len(sizes)), np.ones(len(sizes))
    order = np.argsort(-sizes)
    sizes = sizes[order] + 1e-12 * sizes.max() + 1e-300
    # The largest rows are certain, and the remaining count is divided among the others.
    remaining_sums = np.cumsum(sizes[::-1])[::-1][:_MAX_ROW_COUNT]
    scales = np.arange(_MAX_ROW_COUNT, 0, -1) / remaining_sums
    scale = scales[np.argmax(scales * sizes[:_MAX_ROW_COUNT] <= 1)]
    probabilities = np.minimum(1.0, scale * sizes)
    indices = np.searchsorted(np.cumsum(probabilities), np.arange(_MAX_ROW_COUNT) + 0.5)
    return order[indices], probabilities[indices]
