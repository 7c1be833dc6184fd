"""Adjust regression residuals for leverage, so that null data have the right variance."""

import numpy as np
from numpy.typing import NDArray

from covary.backend.arrays import Floats, compute_inverse_sqrt, sum_squares

_MIN_FRACTION = 1e-8
"""A direction that retains less of its variance has no residual."""


def adjust_for_leverage(residuals: Floats, basis: Floats, groups: NDArray[np.intp]) -> Floats:
    """Restore to `residuals` the variance that regression on `basis` removed from each group.

    Regressing out site removes much of the variance between families, and none of that within them.
    Regressing it out again after a null transform would remove as much again, and narrow the null
    distribution. So each group's rows are multiplied by (I - H)^(-1/2), where H is the group's
    block of the hat matrix.

    Regression also makes unequal group variances more similar. A second factor reverses that, to
    first order, by comparing each group's variance with that of the groups it was regressed with.
    """
    group_sizes = np.bincount(groups)
    if group_sizes.max() == 1:
        return _adjust_independent_rows(residuals, basis)
    sorted_rows = np.argsort(groups, kind="stable")
    pooled_covariance, parts = np.zeros((basis.shape[1],) * 2), []
    for group_size in np.unique(group_sizes):
        rows = sorted_rows[group_sizes[groups[sorted_rows]] == group_size].reshape(-1, group_size)
        # The directions within a group that the basis spans, and the variance they retain.
        axes = np.ones((len(rows), 1, 1))
        if group_size > 1:
            axes = np.linalg.svd(basis[rows], full_matrices=False)[0]
        projected_basis, coordinates = axes.mT @ basis[rows], axes.mT @ residuals[rows]
        retained_fractions = 1 - np.vecdot(projected_basis, projected_basis)
        scale_factors = compute_inverse_sqrt(retained_fractions, retained_fractions > _MIN_FRACTION)
        products = (
            scale_factors[..., None] * (coordinates @ coordinates.mT) * scale_factors[..., None, :]
        )
        pooled_covariance += np.tensordot(
            projected_basis, products @ projected_basis, axes=([0, 1], [0, 1])
        )
        parts.append(
            (
                rows,
                axes,
                projected_basis,
                coordinates,
                retained_fractions,
                scale_factors,
                np.linalg.diagonal(products),
            )
        )

    adjusted = residuals.copy()
    for (
        rows,
        axes,
        projected_basis,
        coordinates,
        retained_fractions,
        scale_factors,
        variances,
    ) in parts:
        factors = _compute_factors(
            projected_basis, pooled_covariance, retained_fractions, scale_factors, variances
        )
        coordinates *= (factors - 1)[..., None]
        adjusted[rows] += axes @ coordinates
    return adjusted


def _adjust_independent_rows(residuals: Floats, basis: Floats) -> Floats:
    """Return `adjust_for_leverage` for groups of one row, without copying any rows."""
    retained_fractions = 1 - sum_squares(basis, 1)
    scale_factors = compute_inverse_sqrt(retained_fractions, retained_fractions > _MIN_FRACTION)
    variances = scale_factors**2 * sum_squares(residuals, 1)
    pooled_covariance = (basis * variances[:, None]).T @ basis
    factors = _compute_factors(
        basis, pooled_covariance, retained_fractions, scale_factors, variances
    )
    return np.asarray(residuals * factors[:, None])


def _compute_factors(
    basis: Floats,
    pooled_covariance: Floats,
    retained_fractions: Floats,
    scale_factors: Floats,
    variances: Floats,
) -> Floats:
    """Return the product of both factors for each direction, of which `basis` has the row."""
    excess = (1 - retained_fractions) * variances - np.vecdot(
        np.tensordot(basis, pooled_covariance, 1), basis
    )
    variance_ratios = (
        1 + excess * (scale_factors**2 * compute_inverse_sqrt(variances, variances > 0)) ** 2
    )
    return np.asarray(scale_factors * np.sqrt(np.clip(variance_ratios, 0.5, 2.0)))
