"""Measure the similarity of the modes of two fits, and match them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.optimize import linear_sum_assignment

from covary.backend.arrays import Floats, compute_inverse_sqrt, pad_modes, sum_squares
from covary.backend.devices import copy_to_device_of, copy_to_host
from covary.linalg.column_chunks import split_columns

_MAX_FEATURES_PER_MODE = 500
"""Taller patterns are compressed before their QR decomposition."""


def _compute_inverse_norms(patterns: Floats) -> Floats:
    squared_norms = sum_squares(patterns, patterns.ndim - 2)
    return compute_inverse_sqrt(squared_norms, squared_norms > 0)


def normalize_columns(patterns: Floats) -> Floats:
    """Scale the columns of `patterns` (..., features, modes) to unit norm. Zero columns stay 0."""
    return patterns * _compute_inverse_norms(patterns)[..., None, :]


def compute_congruence(a: Floats, b: Floats) -> Floats:
    """Return Tucker's congruence of corresponding columns of `a` and `b`, (..., modes)."""
    products = np.einsum("...ij,...ij->...j", a, b).astype(float)
    return np.clip(products * _compute_inverse_norms(a) * _compute_inverse_norms(b), -1, 1)


def compute_subspace_cosines(a: Floats, b: Floats) -> Floats:
    """Return the RMS cosine of the principal angles between the spans of modes 1 to k, for all
    k.
    """
    if a.shape[-2] > _MAX_FEATURES_PER_MODE * a.shape[-1]:
        a, b = _compress_patterns(a, b)
    if (mode_count := a.shape[-1]) > a.shape[-2]:  # a regression with few targets
        a, b = (pad_modes(patterns.mT, mode_count).mT for patterns in (a, b))
    left, right = (np.linalg.qr(v)[0] * v.any(axis=-2, keepdims=True) for v in (a, b))
    squares = (left.mT @ right) ** 2
    sums = np.linalg.diagonal(squares.cumsum(axis=-1).cumsum(axis=-2))
    return np.sqrt(np.minimum(sums / np.arange(1, sums.shape[-1] + 1), 1))


def _compress_patterns(a: Floats, b: Floats) -> list[Floats]:
    """Return patterns with the inner products of `a` and `b`, and one row for each of their
    modes.
    """
    chunks = (
        np.concatenate([a.mT[..., feature_slice], b.mT[..., feature_slice]], axis=-2, dtype=float)
        for feature_slice in split_columns(2 * a.size // a.shape[-2], a.shape[-2])
    )
    return factor_pattern_gram(np.asarray(sum(chunk @ chunk.mT for chunk in chunks)))


def factor_pattern_gram(gram: Floats) -> list[Floats]:
    """Return two patterns whose columns, side by side, have the inner products `gram`."""
    eigenvalues, vectors = np.linalg.eigh(gram)
    compressed = (vectors * np.sqrt(np.maximum(eigenvalues, 0))[..., None, :]).mT
    return np.split(compressed * (np.linalg.diagonal(gram) > 0)[..., None, :], 2, axis=-1)


def match_modes(
    fitted_patterns: Sequence[Floats], reference_patterns: Sequence[Floats]
) -> tuple[NDArray[np.intp], Floats]:
    """Return the index and sign of each reference mode's match in each fit, (batch, modes).

    The assignment maximises the total absolute congruence over all patterns.
    """
    congruences = copy_to_host(
        sum(
            copy_to_device_of(normalize_columns(expected), fitted).mT
            @ fitted
            * _compute_inverse_norms(fitted)[:, None, :]
            for fitted, expected in zip(fitted_patterns, reference_patterns, strict=True)
        )
    )
    scores = np.abs(congruences)
    order = scores.argmax(axis=-1)
    # If the row-wise maxima are in distinct columns, they are already the optimal assignment.
    for fit in np.flatnonzero((np.diff(np.sort(order), axis=-1) == 0).any(axis=-1)):
        order[fit] = linear_sum_assignment(scores[fit], maximize=True)[1]
    matched_congruences = np.take_along_axis(np.asarray(congruences), order[..., None], axis=-1)[
        ..., 0
    ]
    return order, np.where(matched_congruences < 0, -1.0, 1.0)


def solve_procrustes(cross: Floats) -> Floats:
    """Return the orthogonal Q (..., k, k) that minimises ‖FQ - target‖, given `cross` =
    F'target.
    """
    left, _, right = np.linalg.svd(cross)
    return left @ right
