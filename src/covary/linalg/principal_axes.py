"""Principal axes: the rank of a block, its PCA, and the basis in which whitening is diagonal."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from covary.backend.arrays import (
    Array,
    Floats,
    count_true,
    get_linalg_errors,
    get_namespace,
    sum_squares,
)
from covary.backend.decompositions import decompose_symmetric, invert_lower_triangular

RANK_TOLERANCE = 1e-14
"""An axis below this fraction of the largest variance (1e-7 of its SD) is rounding error."""
CONDITION_TOLERANCE = 1e-6
"""Below this fraction of the largest, a variance computed from moments has lost too many digits."""


@dataclass(frozen=True)
class PrincipalAxes:
    """Directions in a block's feature space along which its scores are uncorrelated."""

    variances: Array
    """(..., axes), in decreasing order. A discarded axis has a variance of exactly zero."""
    factors: tuple[Array, ...]
    """Matrices whose product is (..., features, axes). For a wide block it is not computed."""
    is_ill_conditioned: Array
    """(...): whether the moments were too ill-conditioned to determine these axes."""

    @cached_property
    def rank(self) -> Array:
        """(...): the number of retained axes."""
        return count_true(self.variances > 0)

    def map_to_features(self, coefficients: Array) -> Array:
        """Map `coefficients` (..., axes, k) to weights on the features (..., features, k)."""
        for factor in reversed(self.factors):
            coefficients = factor @ coefficients
        return coefficients

    def compute_vectors(self, count: int | None = None) -> Floats:
        """Return (features, axes) for one NumPy sample, truncated or zero-padded to `count`
        axes.
        """
        return self.map_to_features(np.eye(len(self.variances), count))


def select_leading_axes(variances: Array, vectors: Array, pca: float | None) -> PrincipalAxes:
    """Retain `pca` axes (an int), that fraction of the variance (a float), or all (None)."""
    xp = get_namespace(variances)
    if pca is None:
        is_requested = xp.ones_like(variances, dtype=xp.bool)
    elif isinstance(pca, int):
        is_requested = xp.cumulative_sum(xp.ones_like(variances), axis=-1) <= pca
    else:
        cumulative = xp.cumulative_sum(variances, axis=-1)
        is_requested = cumulative - variances < pca * cumulative[..., -1:]
    largest, magnitudes = variances[..., :1], xp.abs(variances)
    is_ill_conditioned = (magnitudes > RANK_TOLERANCE * largest) & (
        magnitudes < CONDITION_TOLERANCE * largest
    )
    is_retained = is_requested & (variances > RANK_TOLERANCE * largest)
    axis_count = max(1, int(xp.max(count_true(is_retained))))
    variances = xp.where(is_retained, variances, xp.zeros_like(variances))
    return PrincipalAxes(
        variances[..., :axis_count],
        (vectors[..., :axis_count],),
        xp.any(is_ill_conditioned & is_requested, axis=-1),
    )


def compute_principal_axes(covariance: Array, pca: float | None) -> PrincipalAxes:
    """Return the leading eigenvectors of a batch of symmetric matrices."""
    xp = get_namespace(covariance)
    variances, vectors = decompose_symmetric(covariance)
    axes = select_leading_axes(xp.flip(variances, axis=-1), xp.flip(vectors, axis=-1), pca)
    # A copy undoes the reversed strides, which BLAS cannot read.
    return replace(axes, factors=(axes.factors[0] * 1.0,))


def compute_whitening_axes(covariance: Array) -> PrincipalAxes | None:
    """Return oblique axes of variance 1, or None if any matrix is ill-conditioned.

    The Cholesky factorisation costs a quarter as much as an eigendecomposition.
    """
    xp = get_namespace(covariance)
    try:
        axes = invert_lower_triangular(xp.linalg.cholesky(covariance)).mT
    except get_linalg_errors(xp):
        return None
    # An upper bound on the condition number.
    squared_norms = [xp.sum(sum_squares(m, m.ndim - 1), axis=-1) for m in (covariance, axes.mT)]
    condition_bound = xp.sqrt(squared_norms[0]) * squared_norms[1]
    if not bool(xp.all(condition_bound < 1 / CONDITION_TOLERANCE)):
        return None
    return PrincipalAxes(
        xp.ones_like(covariance[..., 0]), (axes,), xp.zeros_like(condition_bound, dtype=xp.bool)
    )
