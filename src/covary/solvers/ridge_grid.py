"""The first mode of ridge CCA for every pair of shrinkages in a grid.

An SVD for each pair would cost 20 times as much. The leading vector of a small Gram matrix comes
from repeated squaring instead, and Lanczos iteration first reduces a large one.
"""

import numpy as np

from covary.backend.arrays import Array, Floats, compute_inverse_sqrt

MAX_GRAM_SIZE = 24
"""A larger Gram matrix is reduced to this size, by as many Lanczos steps."""
_SQUARING_COUNT = 8
_BREAKDOWN_TOLERANCE = 1e-10
"""A smaller Lanczos residual, relative to the product that it remains of, is rounding error."""


def solve_ridge_grid(
    cross: Floats, left_scales: Floats, right_scales: Floats
) -> tuple[Floats, Floats]:
    """Return both views' weights, up to a positive factor, as (..., left, right, axes).

    `cross` is (..., left axes, right axes). The scales are (..., candidates, axes), and come from
    `compute_whitening_scales`.
    """
    if cross.shape[-2] < cross.shape[-1]:
        right, left = solve_ridge_grid(cross.mT, right_scales, left_scales)
        return left.swapaxes(-2, -3), right.swapaxes(-2, -3)
    # One scale for each candidate keeps all products near 1, whatever the units.
    left_scales, right_scales = (_normalize_rows(scales) for scales in (left_scales, right_scales))
    cross = cross / (np.abs(cross).max(axis=(-2, -1), keepdims=True) + np.finfo(float).tiny)
    inverse_metrics, scales = left_scales[..., :, None, :] ** 2, right_scales[..., None, :, :]
    if cross.shape[-1] <= MAX_GRAM_SIZE:
        grams = (cross.mT[..., None, :, :] * inverse_metrics) @ cross[..., None, :, :]
        factors = (scales[..., None] * scales[..., None, :]).astype(np.float32)
        vectors = _find_leading_vectors(grams.astype(np.float32)[..., None, :, :] * factors)
    else:
        vectors = _run_lanczos(cross, inverse_metrics, scales)
    right = vectors * scales
    return _multiply_grid(right, cross.mT) * inverse_metrics, right


def _normalize_rows(rows: Floats) -> Floats:
    squares = np.vecdot(rows, rows)[..., None]
    return np.asarray(rows * compute_inverse_sqrt(squares, squares > 0))


def _multiply_grid(vectors: Floats, matrices: Floats) -> Floats:
    """Return `vectors` (..., left, right, a) times `matrices` (..., a, b), as one product each."""
    rows = vectors.reshape(*vectors.shape[:-3], -1, vectors.shape[-1])
    return (rows @ matrices).reshape(*vectors.shape[:-1], -1)


def compute_grid_products(first: Floats, matrices: Floats, second: Floats) -> Floats:
    """Return (..., left, right): the bilinear forms of weights from `solve_ridge_grid`."""
    return np.asarray(np.vecdot(_multiply_grid(first, matrices), second))


def _find_leading_vectors(matrices: Array) -> Floats:
    """Return (..., size) for positive semidefinite `matrices`, which are overwritten."""
    shape, size = matrices.shape[:-1], matrices.shape[-1]
    powers = matrices.reshape(-1, size, size)
    buffer, tiny = np.empty_like(powers), np.finfo(powers.dtype).tiny
    diagonals = np.einsum("bii->bi", powers)
    powers /= diagonals.sum(axis=1)[:, None, None] + tiny
    # No eigenvalue is below this bound, whose subtraction separates a cluster of eigenvalues.
    spread = np.maximum(np.einsum("bij,bij->b", powers, powers) - 1 / size, 0)
    diagonals -= np.maximum(0, 0.999 / size - np.sqrt(spread * (size - 1) / size))[:, None]
    for _ in range(_SQUARING_COUNT // 4):  # four squarings of a unit trace cannot underflow
        powers /= np.einsum("bii->b", powers)[:, None, None] + tiny
        for _ in range(2):
            np.matmul(powers, powers, out=buffer)
            np.matmul(buffer, buffer, out=powers)
    columns = powers[np.arange(len(powers)), diagonals.argmax(axis=1)]
    return _normalize_rows(columns.astype(float)).reshape(shape)


def _run_lanczos(cross: Floats, inverse_metrics: Floats, scales: Floats) -> Floats:
    """Return (..., left, right, right axes): the leading Ritz vectors of the Gram matrices."""
    diagonals = (inverse_metrics[..., 0, :] @ cross**2)[..., None, :] * scales**2
    vector = (np.arange(cross.shape[-1]) == diagonals.argmax(axis=-1)[..., None]).astype(float)
    basis = np.empty((*vector.shape[:-1], MAX_GRAM_SIZE, vector.shape[-1]))
    projected = np.zeros((*vector.shape[:-1], MAX_GRAM_SIZE, MAX_GRAM_SIZE), np.float32)
    for step in range(MAX_GRAM_SIZE):
        basis[..., step, :] = vector
        left = _multiply_grid(vector * scales, cross.mT) * inverse_metrics
        product = _multiply_grid(left, cross) * scales
        threshold = _BREAKDOWN_TOLERANCE * np.vecdot(product, product)
        # The first pass is Lanczos' recurrence, and the second removes its rounding error.
        for earlier_steps in (slice(max(0, step - 1), step + 1), slice(step + 1)):
            coordinates = np.matvec(basis[..., earlier_steps, :], product)
            projected[..., step, earlier_steps] += coordinates
            product -= np.vecmat(coordinates, basis[..., earlier_steps, :])
        projected[..., step] = projected[..., step, :]
        squares = np.vecdot(product, product)
        vector = product * compute_inverse_sqrt(squares, squares > threshold)[..., None]
    return np.asarray(np.vecmat(_find_leading_vectors(projected), basis))
