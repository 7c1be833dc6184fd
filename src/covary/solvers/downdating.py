"""Leave-one-out principal axes, by rank-one downdates of the full sample's eigendecomposition.

In the full sample's principal axes, omitting a subject gives diag(λ) - zz'. Its eigenvalues μ
interlace the λ and solve 1 = Σ z² / (λ - μ), and its eigenvectors are z / (λ - μ). No subject
therefore needs a separate decomposition.
"""

import numpy as np
from numpy.typing import NDArray

from covary.backend.arrays import Floats

_SEPARATION, _MIN_SQUARE = 1e-14, 1e-26
"""Relative to the largest λ. Tied λ are separated and zero z are raised, so all roots exist."""
_LOG_RANGE, _BISECTION_COUNT = 140.0, 42
"""A root's distance from the nearer λ is found by bisection, over this range of its logarithm."""


def downdate_eigenpairs(eigenvalues: Floats, rows: Floats, count: int) -> tuple[Floats, Floats]:
    """Return the leading eigenvalues and eigenvectors after omitting each of `rows`.

    `eigenvalues` (..., axes) are the λ in descending order, and `rows` (..., rows, axes) are the z.
    The results have the shapes (..., rows, count) and (..., rows, count, axes).
    """
    scale, axis_count = np.maximum(eigenvalues[..., :1], 1e-300), eigenvalues.shape[-1]
    poles = (eigenvalues / scale + _SEPARATION * np.arange(axis_count, 0, -1))[..., None, :]
    weights = np.maximum(rows**2 / scale[..., None], _MIN_SQUARE)
    upper = poles[..., :count]
    lower = np.concatenate([poles[..., 1:], 0 * poles[..., :1]], axis=-1)[..., :count]
    half_widths = (upper - lower) / 2

    def is_root_above(distances: Floats) -> NDArray[np.bool_]:
        """Return whether the root is above the point with these `distances` to the poles."""
        return (np.reciprocal(distances, out=distances) @ weights[..., None])[..., 0] < 1

    is_upper_half = is_root_above(poles[..., None, :] - (lower + half_widths)[..., None])
    origins = np.where(is_upper_half, upper, lower)
    signed_widths = np.where(is_upper_half, -half_widths, half_widths)
    distances = poles[..., None, :] - origins[..., None]
    log_offsets = np.full(is_upper_half.shape, -_LOG_RANGE / 2)
    for step in _LOG_RANGE / 2.0 ** np.arange(2, _BISECTION_COUNT + 2):
        is_further = (
            is_root_above(distances - (signed_widths * np.exp(log_offsets))[..., None])
            != is_upper_half
        )
        log_offsets += np.where(is_further, step, -step)
    offsets = signed_widths * np.exp(log_offsets)
    vectors = np.copysign(np.sqrt(weights), rows)[..., None, :] / (distances - offsets[..., None])
    vectors /= np.linalg.norm(vectors, axis=-1, keepdims=True)
    return (origins + offsets) * scale[..., None], vectors
