"""Two-view CCA of stacked joint covariance matrices, whose first columns are the first view."""

from typing import NamedTuple

import numpy as np

from covary.backend.arrays import Floats, compute_inverse_sqrt
from covary.linalg.principal_axes import compute_principal_axes, compute_whitening_axes
from covary.solvers.spectral import compute_whitening_scales

_RANK_TOLERANCE = 1e-11
"""Lagged copies of a smooth series are nearly collinear, so their moments lose precision."""


class CanonicalPairs(NamedTuple):
    """The weights and correlations of a CCA. Modes beyond the rank are zero."""

    first_weights: Floats
    """Weights on the raw columns that give unit-variance variates, (..., columns, modes)."""
    second_weights: Floats
    correlations: Floats


def compute_whitening_matrix(covariance: Floats, shrinkage: float = 0.0) -> Floats:
    """Return the whitening matrix (..., columns, axes). `shrinkage` applies to the correlations."""
    variances = np.linalg.diagonal(covariance)
    scale_factors = compute_inverse_sqrt(variances, variances > 0)[..., None]
    correlation = covariance * scale_factors * scale_factors.mT
    axes = (None if shrinkage else compute_whitening_axes(correlation)) or compute_principal_axes(
        correlation, None
    )
    retained_variances = axes.variances * (
        axes.variances > _RANK_TOLERANCE * axes.variances[..., :1]
    )
    return (
        scale_factors
        * axes.factors[0]
        * compute_whitening_scales(retained_variances, shrinkage)[..., None, :]
    )


def compute_variate_moments(
    covariance: Floats, first_weights: Floats, second_weights: Floats
) -> Floats:
    """Return the covariance and the two variances of each pair of variates, (3, ..., modes)."""
    p = first_weights.shape[-2]
    first_products = covariance[..., :p] @ first_weights
    second_products = covariance[..., p:, p:] @ second_weights
    terms = (
        first_products[..., p:, :] * second_weights,
        first_products[..., :p, :] * first_weights,
        second_products * second_weights,
    )
    return np.array([term.sum(axis=-2) for term in terms])


def compute_moment_correlation(moments: Floats) -> Floats:
    """Return the correlations for the `moments` from `compute_variate_moments`."""
    product = moments[1] * moments[2]
    return np.clip(moments[0] * compute_inverse_sqrt(product, product > 0), -1, 1)


def solve_canonical_pairs(
    covariance: Floats, p: int, shrinkage: float = 0.0, count: int | None = None
) -> CanonicalPairs:
    """Return the first `count` modes between the first `p` columns and the remaining ones.

    Each mode's sign makes the largest loading of the second view positive.
    """
    left = compute_whitening_matrix(covariance[..., :p, :p], shrinkage)
    right = compute_whitening_matrix(covariance[..., p:, p:], shrinkage)
    u, _, vt = np.linalg.svd(left.mT @ covariance[..., :p, p:] @ right, full_matrices=False)
    first, second = left @ u[..., :count], right @ vt.mT[..., :count]
    moments = compute_variate_moments(covariance, first, second)
    second_covariance = covariance[..., p:, p:]
    variances = np.linalg.diagonal(second_covariance)[..., None]
    loadings = second_covariance @ second * compute_inverse_sqrt(variances, variances > 0)
    largest_loadings = np.take_along_axis(
        loadings, np.abs(loadings).argmax(axis=-2, keepdims=True), -2
    )
    scale_factors = compute_inverse_sqrt(moments[1:], moments[1:] > 1e-12)[..., None, :] * np.sign(
        largest_loadings
    )
    is_valid = np.all(moments[1:] > 1e-12, axis=0)
    return CanonicalPairs(
        first * scale_factors[0],
        second * scale_factors[1],
        compute_moment_correlation(moments) * is_valid,
    )
