"""PLS regression by the kernel algorithm of Dayal and MacGregor (1997), for any batch axes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np

from covary.backend.arrays import Floats, compute_inverse_sqrt

_CROSS_TOLERANCE = 1e-26
"""A deflated cross-covariance with a smaller fraction of its sum of squares is rounding error."""
_VARIANCE_TOLERANCE = 1e-14
"""So is a component with a smaller fraction of the predictors' total variance."""


@dataclass(frozen=True)
class RegressionComponents:
    """The solution of one sample or a batch. A component that the data lack is zero."""

    weights: Floats
    """(..., predictors, components): unit vectors, which apply to the deflated predictors."""
    rotations: Floats
    """(..., predictors, components): they give the same scores from the original predictors."""
    loadings: Floats
    """(..., predictors, components): the slopes of the predictors on the scores."""
    target_loadings: Floats
    """(..., targets, components): the slopes of the targets on the scores."""
    variances: Floats
    """(..., components): the variances of the scores, which are uncorrelated."""
    cross: Floats
    """(..., targets, predictors): the covariances that were decomposed."""

    def truncate_components(self, counts: Floats) -> Self:
        """Return the first `counts` (...) components of each sample, padded with zeros."""
        count = int(np.max(counts))
        mask = np.arange(count) < np.asarray(counts)[..., None]
        return type(self)(
            self.weights[..., :count] * mask[..., None, :],
            self.rotations[..., :count] * mask[..., None, :],
            self.loadings[..., :count] * mask[..., None, :],
            self.target_loadings[..., :count] * mask[..., None, :],
            self.variances[..., :count] * mask,
            self.cross,
        )


def solve_kernel_pls(
    cross: Floats,
    multiply_covariance: Callable[[Floats], Floats],
    total_variance: Floats,
    component_count: int,
) -> RegressionComponents:
    """Return the components of the covariances `cross`, which are (..., targets, predictors).

    `multiply_covariance` multiplies (..., predictors) by the predictors' covariance matrix, whose
    trace is `total_variance`. Only `cross` is deflated, so that matrix need not be formed.
    """
    deflated = np.array(cross, order="C")
    *batch_shape, target_count, predictor_count = cross.shape
    weights, rotations, loadings = np.zeros((3, *batch_shape, component_count, predictor_count))
    target_loadings = np.zeros((*batch_shape, component_count, target_count))
    variances = np.zeros((*batch_shape, component_count))
    min_square = _CROSS_TOLERANCE * np.vecdot(deflated, deflated).sum(axis=-1)
    for index in range(component_count):
        weight = _compute_leading_direction(deflated)
        square = np.vecdot(weight, weight)
        weight = weight * compute_inverse_sqrt(square, square > min_square)[..., None]
        overlaps = np.matvec(loadings[..., :index, :], weight)
        rotation = weight - np.vecmat(overlaps, rotations[..., :index, :])
        product = multiply_covariance(rotation)
        variance = np.vecdot(rotation, product)
        is_present = variance > _VARIANCE_TOLERANCE * total_variance
        inverse_variance = compute_inverse_sqrt(variance, is_present)[..., None] ** 2
        slopes = np.matvec(deflated, rotation) * inverse_variance
        deflated -= slopes[..., :, None] * product[..., None, :]
        mask = 1.0 * is_present[..., None]
        np.multiply(weight, mask, out=weights[..., index, :])
        np.multiply(rotation, mask, out=rotations[..., index, :])
        np.multiply(product, inverse_variance, out=loadings[..., index, :])
        target_loadings[..., index, :], variances[..., index] = slopes, variance * is_present
    return RegressionComponents(
        weights.mT, rotations.mT, loadings.mT, target_loadings.mT, variances, cross
    )


def _compute_leading_direction(cross: Floats) -> Floats:
    """Return (..., predictors): the first right singular vector, times its singular value."""
    if cross.shape[-2] == 1:
        return cross[..., 0, :]
    if cross.shape[-2] <= cross.shape[-1]:
        return np.asarray(np.vecmat(np.linalg.eigh(cross @ cross.mT)[1][..., -1], cross))
    squares, vectors = np.linalg.eigh(cross.mT @ cross)
    return np.asarray(vectors[..., -1] * np.sqrt(np.abs(squares[..., -1:])))


def compute_vip(weights: Floats, components: RegressionComponents) -> Floats:
    """Return the variable importance in projection, from (features, components) unit `weights`."""
    explained = components.variances * np.sum(components.target_loadings**2, axis=0)
    return np.asarray(np.sqrt(len(weights) * (weights**2 @ explained) / (explained.sum() or 1.0)))
