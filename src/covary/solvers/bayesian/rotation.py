"""The compiled Newton step that rotates the factors to raise the evidence bound.

The likelihood is invariant when W becomes WM and Z becomes ZM^-T, so the standard updates rotate
very slowly.
"""

import numpy as np

from covary.backend.arrays import Floats
from covary.solvers.bayesian.elimination import invert_matrix
from covary.solvers.compilation import compile_kernel


@compile_kernel
def compute_quadratic_forms(vectors: Floats, matrix: Floats) -> Floats:
    """Return v' `matrix` v for each row v of `vectors`."""
    products, forms = vectors @ matrix, np.zeros(len(vectors))
    for row in range(len(vectors)):
        for column in range(len(matrix)):
            forms[row] += products[row, column] * vectors[row, column]
    return forms


@compile_kernel
def _compute_newton_step(
    score_gram: Floats, loading_grams: Floats, feature_counts: Floats, n: float, scales: Floats
) -> Floats:
    """Return the step from the identity, for factors that are divided by `scales`.

    The Hessian is that for diagonal Z'Z and W'W, which couples the entries of M only in pairs.
    """
    size, coupling = len(scales), n + feature_counts.sum()
    gradient, curvature = np.zeros((size, size)), np.zeros((size, size))
    for i in range(size):
        for j in range(size):
            gradient[i, j], curvature[i, j] = score_gram[i, j] / (scales[i] * scales[j]), 1.01 * n
            for view in range(len(feature_counts)):
                precision = feature_counts[view] / (loading_grams[view, j, j] * scales[j] ** 2)
                gradient[i, j] -= loading_grams[view, i, j] * scales[i] * scales[j] * precision
                curvature[i, j] += 1.0001 * loading_grams[view, i, i] * scales[i] ** 2 * precision
    step, divisor = np.zeros((size, size)), 1.0
    for i in range(size):
        row_sum = 0.0
        for j in range(size):
            if i != j:
                step[i, j] = (curvature[j, i] * gradient[i, j] - coupling * gradient[j, i]) / (
                    curvature[i, j] * curvature[j, i] - coupling**2
                )
                row_sum += abs(step[i, j])
        divisor = max(divisor, 2 * row_sum)  # keeps M diagonally dominant
    for i in range(size):
        for j in range(size):
            step[i, j] /= divisor
    return step


@compile_kernel
def optimize_rotation(
    score_gram: Floats, loading_grams: Floats, feature_counts: Floats, n: float
) -> tuple[Floats, Floats, Floats, float]:
    """Return M', M^-1, each view's diagonal of M'W'WM, and the bound's term that depends on M.

    `loading_grams` holds each view's expected W'W. M scales each factor to unit variance, and adds
    the longest trial step that does not lower the bound.
    """
    size, view_count = len(score_gram), len(feature_counts)
    scales, baseline = np.zeros(size), 0.0
    for k in range(size):
        scales[k] = np.sqrt(score_gram[k, k] / n)
        baseline -= n * (np.log(scales[k]) + 0.5)
        for view in range(view_count):
            baseline -= feature_counts[view] * np.log(loading_grams[view, k, k]) / 2
    step = _compute_newton_step(score_gram, loading_grams, feature_counts, n, scales)
    rotation, transpose = np.zeros((size, size)), np.zeros((size, size))
    squared_norms = np.zeros((view_count, size))
    for step_size in (1.0, 0.3, 0.1, 0.0):
        for i in range(size):
            for j in range(size):
                entry = scales[i] * (1.0 if i == j else step_size * step[i, j])
                rotation[i, j] = transpose[j, i] = entry
        inverse, log_det = invert_matrix(rotation)
        bound_term = (feature_counts.sum() - n) * log_det
        bound_term -= compute_quadratic_forms(inverse, score_gram).sum() / 2
        for view in range(view_count):
            forms = compute_quadratic_forms(transpose, loading_grams[view])
            for k in range(size):
                squared_norms[view, k] = forms[k]
                bound_term -= feature_counts[view] * np.log(forms[k]) / 2
        if bound_term >= baseline:
            break
    return transpose, inverse, squared_norms, bound_term
