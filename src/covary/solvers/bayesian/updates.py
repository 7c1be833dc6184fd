"""One compiled iteration of variational Bayes for group factor analysis.

The views' columns are stacked, and view v has those from `offsets[v]` to `offsets[v + 1]`. Row d of
a view's W has the posterior covariance A' diag(axis_variances[d]) A, where A holds the view's axes
as rows. The loops are explicit because Numba compiles array expressions slowly.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from covary.backend.arrays import Floats
from covary.solvers.bayesian.elimination import eliminate_rows, invert_matrix
from covary.solvers.bayesian.rotation import compute_quadratic_forms, optimize_rotation
from covary.solvers.compilation import compile_kernel

_GAMMA_PRIOR = 1e-14
"""Both parameters of the Gamma priors on all precisions."""
_MIN_NOISE_VARIANCE = 1e-6
"""A feature that the factors explain exactly would otherwise have zero noise variance."""
_MAX_ALPHA_RATIO, _MAX_ALPHA = 4.0, 1e8


@compile_kernel
def _add_scaled(target: Floats, source: Floats, factor: float) -> None:
    """Add `factor` times `source` to the matrix `target`."""
    for row in range(target.shape[0]):
        for column in range(target.shape[1]):
            target[row, column] += factor * source[row, column]


@compile_kernel
def _scale_rows(matrix: Floats, factors: Floats) -> Floats:
    scaled = np.zeros(matrix.shape)
    for row in range(matrix.shape[0]):
        for column in range(matrix.shape[1]):
            scaled[row, column] = factors[row] * matrix[row, column]
    return scaled


@compile_kernel
def _compute_expected_gram(
    means: Floats, axes: Floats, axis_variances: Floats, row_weights: Floats, feature_count: float
) -> Floats:
    """Return the expectation of W' diag(`row_weights`) W."""
    variance_sums, features_per_row = np.zeros(len(axes)), feature_count / len(means)
    for row in range(len(means)):
        for k in range(len(axes)):
            variance_sums[k] += features_per_row * row_weights[row] * axis_variances[row, k]
    gram = means.T @ _scale_rows(means, row_weights)
    _add_scaled(gram, axes.T @ _scale_rows(axes, variance_sums), 1.0)
    return gram


@compile_kernel
def _factorize_covariances(
    alpha: Floats, precisions: Floats, score_gram: Floats, has_feature_noise: bool
) -> tuple[Floats, Floats, float]:
    """Return the axes, axis variances and mean log determinant of (diag(alpha) + tau Z'Z)^-1.

    There is one such covariance for each tau in `precisions`.
    """
    size, row_count = len(alpha), len(precisions)
    matrix, axis_variances = np.zeros((size, size)), np.zeros((row_count, size))
    if not has_feature_noise:
        _add_scaled(matrix, score_gram, precisions[0])
        for k in range(size):
            matrix[k, k] += alpha[k]
        axes, log_det = eliminate_rows(matrix)
        for k in range(size):
            variance = 1 / matrix[k, k]
            for row in range(row_count):
                axis_variances[row, k] = variance
        return axes, axis_variances, -log_det
    for i in range(size):
        for j in range(size):
            matrix[i, j] = score_gram[i, j] / np.sqrt(alpha[i] * alpha[j])
    values, vectors = np.linalg.eigh(matrix)  # one decomposition serves every tau
    log_det = 0.0
    for k in range(size):
        log_det -= np.log(alpha[k])
        for j in range(size):
            matrix[k, j] = vectors[j, k] / np.sqrt(alpha[j])
    for row in range(row_count):
        for k in range(size):
            axis_variances[row, k] = 1 / (1 + precisions[row] * max(values[k], 0.0))
            log_det += np.log(axis_variances[row, k]) / row_count
    return matrix, axis_variances, log_det


@compile_kernel
def _extrapolate_alpha(
    alpha: Floats, means: Floats, axes: Floats, axis_variances: Floats, feature_count: float
) -> Floats:
    """Return each ARD precision moved towards its optimum given the others."""
    size, row_weight, feature_weight = len(alpha), 1 / len(means), 1 / feature_count
    mean_variances, mean_squares, result = np.zeros(size), np.zeros(size), np.zeros(size)
    for row in range(len(means)):
        for k in range(size):
            mean_variances[k] += axis_variances[row, k] * row_weight
            mean_squares[k] += means[row, k] ** 2 * feature_weight
    for k in range(size):
        variance = 0.0
        for axis in range(size):
            variance += mean_variances[axis] * axes[axis, k] ** 2
        data_precision = max(1 / variance - alpha[k], 1e-300)
        optimum = data_precision**2 / max(mean_squares[k] / variance**2 - data_precision, 1e-100)
        upper_limit = min(alpha[k] * _MAX_ALPHA_RATIO, _MAX_ALPHA)
        result[k] = min(max(optimum, alpha[k] / _MAX_ALPHA_RATIO), upper_limit)
    return result


@compile_kernel
def _update_loadings(
    alpha: Floats,
    precisions: Floats,
    products: Floats,
    score_gram: Floats,
    feature_count: float,
    has_feature_noise: bool,
) -> tuple[Floats, Floats, Floats, float]:
    """Return one view's means, axes and axis variances, and the sum of the log determinants.

    The precision of an unused factor would increase slowly for thousands of iterations. A second
    trial therefore extrapolates `alpha`, and is accepted if the evidence increases.
    """
    best_evidence = 0.0
    for trial in range(2):
        axes, axis_variances, log_det = _factorize_covariances(
            alpha, precisions, score_gram, has_feature_noise
        )
        coordinates, evidence = products @ axes.T, feature_count * log_det
        for k in range(len(alpha)):
            evidence += feature_count * np.log(alpha[k])
        for row in range(len(products)):
            for k in range(len(alpha)):
                evidence += (precisions[row] * coordinates[row, k]) ** 2 * axis_variances[row, k]
                coordinates[row, k] *= precisions[row] * axis_variances[row, k]
        if trial == 0 or evidence > best_evidence:
            means, best_evidence = coordinates @ axes, evidence
            best = means, axes, axis_variances, feature_count * log_det
        if trial == 0:
            alpha = _extrapolate_alpha(alpha, means, axes, axis_variances, feature_count)
    return best


@compile_kernel
def _update_noise(
    squares: Floats, dof_per_row: float, has_feature_noise: bool, precisions: Floats
) -> float:
    """Set one view's `precisions` from its residual sums of `squares`. Return twice their bound."""
    mean_square, bound = squares.sum() / len(squares), 0.0
    for row in range(len(squares)):
        variance = (squares[row] if has_feature_noise else mean_square) / dof_per_row
        precisions[row] = 1 / max(variance, _MIN_NOISE_VARIANCE)
        bound += dof_per_row * np.log(precisions[row]) - squares[row] * precisions[row]
    return bound


@compile_kernel
def run_iteration(
    columns: Floats,
    column_squares: Floats,
    offsets: NDArray[np.intp],
    feature_counts: Floats,
    has_feature_noise: bool,
    n: float,
    alphas: Floats,
    precisions: Floats,
    score_gram: Floats,
    products: Floats,
) -> tuple[Any, ...]:
    """Update W, Z, the noise, the rotation and the ARD precisions. Return a `Posterior`'s fields.

    `columns` is Y', and the other arguments are as in `StackedViews` and `Posterior`.
    """
    view_count, size = alphas.shape
    means, axis_variances = np.zeros(products.shape), np.zeros(products.shape)
    axes, informations = np.zeros((view_count, size, size)), np.zeros((view_count, size, size))
    loading_grams, score_precision = np.zeros((view_count, size, size)), np.zeros((size, size))
    bound = size * n
    for view in range(view_count):
        rows, count = slice(offsets[view], offsets[view + 1]), feature_counts[view]
        noise = precisions[rows]
        view_means, view_axes, variances, log_det = _update_loadings(
            alphas[view], noise, products[rows], score_gram, count, has_feature_noise
        )
        gram = _compute_expected_gram(view_means, view_axes, variances, np.ones(len(noise)), count)
        if has_feature_noise:
            information = _compute_expected_gram(view_means, view_axes, variances, noise, count)
        else:
            information = _scale_rows(gram, np.full(size, noise[0]))
        _add_scaled(means[rows], view_means, 1.0)
        _add_scaled(axes[view], view_axes, 1.0)
        _add_scaled(axis_variances[rows], variances, 1.0)
        _add_scaled(loading_grams[view], gram, 1.0)
        _add_scaled(informations[view], information, 1.0)
        _add_scaled(score_precision, information, 1.0)
        bound += log_det + size * count * np.log(count)

    for k in range(size):
        score_precision[k, k] += 1
    score_covariance, log_det = invert_matrix(score_precision)
    scores = columns.T @ _scale_rows(means, precisions) @ score_covariance
    score_gram, products = scores.T @ scores, columns @ scores
    _add_scaled(score_gram, score_covariance, n)
    bound -= n * log_det

    squares, new_precisions = compute_quadratic_forms(means, score_gram), np.zeros(len(means))
    for view in range(view_count):
        start, stop = offsets[view], offsets[view + 1]
        features_per_row = feature_counts[view] / (stop - start)
        axis_squares = compute_quadratic_forms(axes[view], score_gram)
        for row in range(start, stop):
            squares[row] += column_squares[row]
            for k in range(size):
                squares[row] += features_per_row * axis_variances[row, k] * axis_squares[k]
                squares[row] -= 2 * means[row, k] * products[row, k]
        bound += _update_noise(
            squares[start:stop], n * features_per_row, has_feature_noise, new_precisions[start:stop]
        )

    transpose, inverse, squared_norms, bound_term = optimize_rotation(
        score_gram, loading_grams, feature_counts, n
    )
    score_gram = inverse @ score_gram @ inverse.T
    new_alphas, explained_fractions = np.zeros(alphas.shape), np.zeros(size)
    score_variances = compute_quadratic_forms(inverse, score_covariance)
    for k in range(size):
        explained_fractions[k] = score_gram[k, k] / n - score_variances[k]
        for view in range(view_count):
            new_alphas[view, k] = (2 * _GAMMA_PRIOR + feature_counts[view]) / (
                2 * _GAMMA_PRIOR + squared_norms[view, k]
            )
    return (
        bound / 2 + bound_term,
        new_alphas,
        new_precisions,
        score_gram,
        products @ inverse.T,
        explained_fractions,
        transpose,
        (means, axes, axis_variances, precisions, informations),
    )
