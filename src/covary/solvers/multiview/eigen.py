"""The largest eigenvalues of symmetric matrices."""

from contextlib import suppress
from typing import Any

import numpy as np
from scipy.sparse.linalg import ArpackError, eigsh

from covary.backend.arrays import Array, Floats

_MIN_SIZE_PER_VECTOR = 20
_MAX_EIGH_SIZE, _MAX_EIGVALSH_SIZE = 150, 32
"""Up to these sizes, a full decomposition is faster, with and without eigenvectors."""


def compute_leading_eigenpairs(matrix: Floats, count: int) -> tuple[Floats, Floats]:
    """Return up to `count` of the largest eigenvalues, and their eigenvectors as rows.

    `matrix` may have a batch axis.
    """
    is_large = matrix.shape[-1] > max(_MAX_EIGH_SIZE, _MIN_SIZE_PER_VECTOR * count)
    if is_large and matrix.ndim > 2:
        pairs = [compute_leading_eigenpairs(item, count) for item in matrix]
        return np.stack([pair[0] for pair in pairs]), np.stack([pair[1] for pair in pairs])
    if is_large and matrix.any():
        start = np.random.default_rng(0).standard_normal(len(matrix))
        with suppress(ArpackError):  # raised if they extend into a cluster of zero eigenvalues
            values, vectors = eigsh(matrix, count, which="LA", v0=start, tol=1e-11, maxiter=100)
            return values[::-1], vectors.T[::-1]
    spectrum: Any = np.linalg.eigh(matrix)
    leading = slice(None, -count - 1, -1)
    return spectrum.eigenvalues[..., leading], spectrum.eigenvectors.mT[..., leading, :]


def compute_largest_eigenvalues(matrices: Array) -> Floats:
    """Return the largest eigenvalue of each matrix, (batch,), by a batched Lanczos iteration.

    The eigenvalue spacing at the edge of a random matrix's spectrum requires O(size^(1/3)) steps.
    """
    batch_size, size = matrices.shape[:2]
    if size <= _MAX_EIGVALSH_SIZE:
        return np.linalg.eigvalsh(matrices)[:, -1].astype(float)
    step_count = round(6 * size ** (1 / 3))
    start = np.random.default_rng(0).standard_normal(size).astype(matrices.dtype)
    current = np.tile(start / np.linalg.norm(start), (batch_size, 1))
    previous = np.zeros_like(current)
    tridiagonal = np.zeros((batch_size, step_count + 1, step_count))
    for step in range(step_count):
        residual = (matrices @ current[..., None])[..., 0] - previous
        tridiagonal[:, step, step] = alpha = np.vecdot(residual, current)
        residual -= alpha[:, None] * current
        tridiagonal[:, step + 1, step] = beta = np.sqrt(np.vecdot(residual, residual))
        previous, current = current * beta[:, None], residual / (beta[:, None] + 1e-30)
    return np.linalg.eigvalsh(tridiagonal[:, :step_count])[:, -1].astype(float)
