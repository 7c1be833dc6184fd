"""Maximise the correlation of two variates within bounds, one weight at a time."""

# mypy: disable-error-code="untyped-decorator"
from typing import Any

import numpy as np

from covary.solvers.compilation import compile_kernel

_MIN_CORRELATION, _MIN_VARIANCE = 1e-3, 1e-12


@compile_kernel
def _multiply_weights(covariance: Any, weights: Any, view_width: int, products: Any) -> None:
    """Write to `products` (2, features) the covariances of each variate with all features."""
    products[:] = 0.0
    for j in range(len(weights)):
        for k in range(len(weights)):
            products[int(j >= view_width), k] += weights[j] * covariance[j, k]


@compile_kernel
def _compute_moments(weights: Any, view_width: int, products: Any) -> tuple[float, float, float]:
    """Return the variances of the two variates, and their covariance."""
    first = second = cross = 0.0
    for j in range(view_width):
        first += weights[j] * products[0, j]
        cross += weights[j] * products[1, j]
    for j in range(view_width, len(weights)):
        second += weights[j] * products[1, j]
    return first, second, cross


@compile_kernel
def ascend_coordinates(
    covariance: Any,
    view_width: int,
    lower: Any,
    upper: Any,
    weights: Any,
    tolerance: float,
    max_sweep_count: int,
) -> bool:
    """Update `weights` in place. Return whether a sweep changed the correlation by `tolerance` or
    less, while it was positive. The first view has the first `view_width` features.

    Each weight moves to its least-squares value for a multiple of the other variate. With the
    multiple whose projection is the current variate, no step can lower the correlation.
    """
    size, previous = len(weights), -1.0
    products = np.empty((2, size))
    _multiply_weights(covariance, weights, view_width, products)
    for _ in range(max_sweep_count):
        for view in range(2):
            first, second, cross = _compute_moments(weights, view_width, products)
            if min(first, second) <= _MIN_VARIANCE:
                return False
            correlation = cross / np.sqrt(first * second)
            is_positive = correlation > _MIN_CORRELATION
            multiple = np.sqrt(second / first if view else first / second)
            multiple /= correlation if is_positive else 1.0
            for j in range(view * view_width, size if view else view_width):
                if covariance[j, j] <= 0:
                    continue
                step = (multiple * products[1 - view, j] - products[view, j]) / covariance[j, j]
                updated = min(max(weights[j] + step, lower[j]), upper[j])
                step, weights[j] = updated - weights[j], updated
                if step != 0:
                    for k in range(size):
                        products[view, k] += step * covariance[j, k]
        if abs(correlation - previous) <= tolerance:
            return bool(is_positive)
        previous = correlation
    return False
