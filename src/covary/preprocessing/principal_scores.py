"""The leading principal components of a view's residuals, on which data diagnostics run."""

import numpy as np

from covary.backend.arrays import Floats


def subsample_columns(values: Floats, max_count: int) -> Floats:
    """Return at most `max_count` evenly spaced columns, without a copy."""
    return values[:, :: -(-values.shape[1] // max_count)]


def decompose_gram(gram: Floats, max_count: int) -> tuple[Floats, Floats]:
    """Return up to `max_count` eigenvectors, largest first, and the roots of their eigenvalues."""
    eigenvalues, vectors = np.linalg.eigh(gram)
    count = min(max_count, int(np.sum(eigenvalues > 1e-10 * max(1.0, eigenvalues.max(initial=0)))))
    return vectors[:, ::-1][:, :count], np.sqrt(eigenvalues[::-1][:count])


def compute_principal_scores(residuals: Floats, max_count: int) -> tuple[Floats, Floats]:
    """Return up to `max_count` orthonormal scores, largest first, and their singular values."""
    is_wide = residuals.shape[1] > len(residuals)
    vectors, singular_values = decompose_gram(
        residuals @ residuals.T if is_wide else residuals.T @ residuals, max_count
    )
    return vectors if is_wide else residuals @ (vectors / singular_values), singular_values
