"""Find the weighted sums of two regions' channels that maximise the scalar Granger causality."""

import numpy as np
from scipy.optimize import minimize

from covary.backend.arrays import Floats

_RANDOM_START_COUNT = 6


def _compute_log_residual_variance(covariance: Floats) -> tuple[float, Floats]:
    """Return the log variance of column 0 given the others, and its gradient in `covariance`."""
    residual_weights = np.concatenate(
        [[1.0], -np.linalg.lstsq(covariance[1:, 1:], covariance[1:, 0])[0]]
    )
    variance = max(residual_weights @ covariance @ residual_weights, 1e-300)
    return np.log(variance), np.outer(residual_weights, residual_weights) / variance


def maximize_granger_causality(
    covariance: Floats, order: int, start: tuple[Floats, Floats]
) -> tuple[float, Floats, Floats]:
    """Return the log variance ratio, and the unit-norm weights of the source and the target.

    `covariance` is that of the target at lags 0 to `order`, followed by the source at lags 1 to
    `order`. The problem is not convex, so random starts are tried in addition to `start`.
    """
    q, target_width = len(start[1]), (order + 1) * len(start[1])

    def compute_loss(weights: Floats) -> tuple[float, Floats]:
        mixing = np.zeros((len(covariance), 2 * order + 1))
        mixing[:target_width, : order + 1] = np.kron(np.eye(order + 1), weights[:q, None])
        mixing[target_width:, order + 1 :] = np.kron(np.eye(order), weights[q:, None])
        reduced = mixing.T @ (product := covariance @ mixing)
        (full_variance, gradient), (restricted_variance, restricted_gradient) = map(
            _compute_log_residual_variance, (reduced, reduced[: order + 1, : order + 1])
        )
        gradient[: order + 1, : order + 1] -= restricted_gradient
        mixing_gradient = 2 * product @ gradient
        target = np.einsum(
            "iji->j", mixing_gradient[:target_width, : order + 1].reshape(order + 1, q, -1)
        )
        source = np.einsum(
            "iji->j", mixing_gradient[target_width:, order + 1 :].reshape(order, -1, order)
        )
        return full_variance - restricted_variance, np.concatenate([target, source])

    first_start = np.concatenate(
        [vector / (np.linalg.norm(vector) or 1.0) for vector in start[::-1]]
    )
    starts = [
        first_start,
        *np.random.default_rng(0).standard_normal((_RANDOM_START_COUNT, len(first_start))),
    ]
    best = min(
        (minimize(compute_loss, vector, jac=True, method="BFGS") for vector in starts),
        key=lambda r: r.fun,
    )
    target, source = (vector / np.linalg.norm(vector) for vector in np.split(best.x, [q]))
    return float(-best.fun), source, target
