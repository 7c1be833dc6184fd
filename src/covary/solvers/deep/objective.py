"""The objective of deep CCA, and its gradient with respect to the networks' outputs."""

from collections.abc import Sequence

import numpy as np
from scipy.linalg import lapack

from covary.backend.arrays import Floats
from covary.core.errors import InputError
from covary.solvers.links import Link

_RIDGE, _CONFOUND_RIDGE = 1e-3, 1e-5


class ConfoundRegression:
    """The ridge regression on the `confounds` of a minibatch, which include the intercept."""

    def __init__(self, confounds: Floats) -> None:
        row_count = len(confounds)
        self._mean_weights = np.full(row_count, 1 / row_count)
        self._basis = None
        if confounds.shape[1] > 1:
            gram = confounds.T @ confounds
            self._basis = confounds @ _compute_whitening(
                gram, _CONFOUND_RIDGE * gram.diagonal().max()
            )

    def subtract_means(self, values: Floats) -> Floats:
        """Return `values` with centred columns."""
        return values - self._mean_weights @ values

    def subtract_prediction(self, values: Floats) -> Floats:
        """Return `values` minus their regression on the confounds, a symmetric linear map."""
        return values if self._basis is None else values - self._basis @ (self._basis.T @ values)


def _compute_whitening(gram: Floats, ridge: float) -> Floats:
    """Return the inverse upper Cholesky factor of `gram`, after adding `ridge` to its diagonal."""
    gram.flat[:: len(gram) + 1] += ridge
    return lapack.dtrtri(lapack.dpotrf(gram)[0])[0]


def _whiten_outputs(outputs: Floats, regression: ConfoundRegression) -> tuple[Floats, Floats]:
    """Return nearly orthonormal residuals of `outputs`, and the whitening matrix.

    A ridge damps low-variance directions.
    """
    if not np.isfinite(outputs).all():
        raise InputError("The networks' outputs are not finite. Lower the learning_rate.")
    residuals = regression.subtract_prediction(regression.subtract_means(outputs.astype(float)))
    ridge = _RIDGE * np.vdot(residuals, residuals) / residuals.shape[1] + 1e-20
    whitening = _compute_whitening(residuals.T @ residuals, ridge)
    return residuals @ whitening, whitening


def compute_score_gradients(
    outputs: Sequence[Floats], regressions: Sequence[ConfoundRegression], links: Sequence[Link]
) -> tuple[float, list[Floats]]:
    """Return the sum of the squared canonical correlations of `outputs`, averaged over `links`,
    and its gradient for each of them with the ridges held constant.
    """
    whitened, whitenings = zip(*map(_whiten_outputs, outputs, regressions), strict=True)
    score, directions = 0.0, [np.zeros(values.shape) for values in whitened]
    for i, j in links:
        product = whitened[i].T @ whitened[j]
        score += float(np.vdot(product, product)) / len(links)
        directions[i] += (whitened[j] - whitened[i] @ product) @ product.T
        directions[j] += (whitened[i] - whitened[j] @ product.T) @ product
    return score, [
        regression.subtract_means(
            regression.subtract_prediction(direction @ (2 / len(links) * whitening.T))
        )
        for direction, whitening, regression in zip(
            directions, whitenings, regressions, strict=True
        )
    ]
