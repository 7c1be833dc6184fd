"""The variance of a cross-product under sign flips, and its lower bound from permutations."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from covary.backend.arrays import Array, Floats, get_namespace

_TOLERANCE_PER_PAIR, _MAX_TOLERANCE = 0.1, 1.5
"""The ratio may exceed 1 by this much. In a sum over many pairs of columns, the pairs that do have
large products dominate both the statistic and its sign-flip null, which keeps the test valid."""


def compute_flip_variance(first: Floats, second: Floats, groups: NDArray[np.intp]) -> float:
    """Return the mean of ‖first′ S second‖², where S gives each of `groups` a random sign."""
    return float(np.trace(compute_flip_covariance(first, second, groups)))


def compute_flip_covariance(first: Floats, second: Floats, groups: NDArray[np.intp]) -> Floats:
    """Return the mean of CC′ for C = first′ S second, with S as in `compute_flip_variance`."""
    sizes, members = np.bincount(groups), np.argsort(groups, kind="stable")
    total = np.zeros((first.shape[1], first.shape[1]))
    for size in np.unique(sizes):
        rows = members[sizes[groups[members]] == size].reshape(-1, size)
        left, right = first[rows], second[rows]
        weighted = right @ right.mT @ left if size < second.shape[1] else right @ (right.mT @ left)
        total += np.tensordot(left, weighted, axes=([0, 1], [0, 1]))
    return total


def compute_variance_floor(
    first_squares: Floats, second_squares: Floats, pair_count: Any = 1
) -> Floats:
    """Return the factor, at least 1, that raises the sign-flip variance to that of permutations.

    The arguments are the squared row norms of two residual tables, shaped (subjects, tests),
    and the product of the tables' widths.
    Sign flips estimate the variance from the observed products. With rare or very skewed features,
    a sample often lacks the few large products that determine it, whereas permutations form them.
    """
    flip_variance = np.einsum("i...,i...->...", first_squares, second_squares) / len(first_squares)
    permutation_variance = first_squares.mean(axis=0) * second_squares.mean(axis=0)
    tolerance = get_tolerance(pair_count)
    return np.asarray(compare_null_variances(flip_variance, permutation_variance, tolerance))


def get_tolerance(pair_count: Any) -> Any:
    """Return the `tolerance` of `compare_null_variances` for a statistic of this many pairs."""
    return np.minimum(_TOLERANCE_PER_PAIR * pair_count, _MAX_TOLERANCE)


def compare_null_variances(
    flip_variance: Array, permutation_variance: Array, tolerance: Any = _TOLERANCE_PER_PAIR
) -> Array:
    """Return `compute_variance_floor` from the two variances, by default for pairs of columns."""
    xp = get_namespace(flip_variance)
    ratio = permutation_variance / xp.maximum(flip_variance, 1e-12 * permutation_variance + 1e-300)
    return xp.where(ratio > 1 + tolerance, ratio, xp.ones_like(ratio))


def count_trailing_pairs(first_width: int, second_width: int, step_count: int) -> NDArray[np.intp]:
    """Return (step_count,): the pairs of columns that remain without the first k of each table."""
    return (first_width - np.arange(step_count)) * (second_width - np.arange(step_count))


def compute_trailing_squares(scores: Floats, step_count: int) -> Floats:
    """Return (subjects, step_count): each row's squared norm without its first k columns."""
    squares = np.square(scores[:, :step_count])
    squares[:, -1] += np.vecdot(scores[:, step_count:], scores[:, step_count:])
    return squares @ np.tri(squares.shape[1], step_count)
