"""The spectral solver: whiten each view, then take the SVD of their cross-covariance."""

from covary.backend.arrays import Array, compute_inverse_sqrt, get_namespace
from covary.backend.decompositions import compute_thin_svd

_MAX_DIRECT_SVD_LENGTH = 10_000


def compute_whitening_scales(variances: Array, shrinkage: float | Array) -> Array:
    """Return the diagonal of ((1 - s)Σ + sI)^(-1/2) in the principal axes, for `shrinkage` s."""
    return compute_inverse_sqrt((1 - shrinkage) * variances + shrinkage, variances > 0)


def solve_whitened_svd(
    cross: Array, left_scales: Array, right_scales: Array, full_matrices: bool = False
) -> tuple[Array, Array, Array]:
    """Return the left weights, singular values and right weights of the whitened `cross`.

    The scales come from `compute_whitening_scales`. With `full_matrices`, the wider view's weights
    continue past the last mode until they span that view.
    """
    whitened = left_scales[..., :, None] * cross * right_scales[..., None, :]
    u, singular_values, vt = (
        get_namespace(cross).linalg.svd(whitened, full_matrices=full_matrices)
        if full_matrices or (whitened.ndim == 2 and max(whitened.shape) <= _MAX_DIRECT_SVD_LENGTH)
        else compute_thin_svd(whitened)
    )
    return left_scales[..., :, None] * u, singular_values, right_scales[..., :, None] * vt.mT
