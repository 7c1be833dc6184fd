"""The largest root of each step of a stepwise test, for a batch of cross-products."""

import numpy as np

from covary.backend.arrays import Array, compute_inverse_sqrt, get_namespace
from covary.solvers.multiview.eigen import compute_largest_eigenvalues

_MIN_SYMMETRIC_SIZE = 10
_MIN_KERNEL_SIZE, _MIN_KERNEL_SUBJECT_COUNT = 16, 1_024
"""From either of these on, the compiled kernel saves more time than importing Numba takes."""
_MAX_DIRECT_SIZE = 128
"""On the host, a larger matrix gets a Lanczos iteration instead of a reduction."""
_SQUARING_COUNT = 32


def compute_gram(rows: Array) -> Array:
    """Return the inner products of `rows` (batch, rows, columns) in float64."""
    xp = get_namespace(rows)
    # With a copy BLAS uses its general kernel, which is faster than the symmetric one if small.
    gram = rows @ (rows.mT * 1 if rows.shape[-2] < _MIN_SYMMETRIC_SIZE else rows.mT)
    return xp.astype(gram, xp.float64, copy=False)


def compute_step_roots(
    cross: Array,
    steps: range,
    subject_count: int,
    row_scales: Array | None = None,
    factors: Array | None = None,
    tail_gram: Array | None = None,
) -> Array:
    """Return (batch, steps.stop): the largest squared singular value of each `cross[:, k:, k:]`.

    The result is 0 before `steps.start`. Step k multiplies the rows by `row_scales[..., k]`.
    With `factors`, they are first whitened: these are the Cholesky factors of the rows' covariance
    in reverse order, whose leading blocks are the factors of all steps.

    `subject_count` only selects the algorithm. `tail_gram` saves time if it is already known: the
    Gram matrix of the rows, without as many leading columns as there are rows.
    """
    xp, (batch_size, row_count, column_count) = get_namespace(cross), cross.shape
    if (
        isinstance(cross, np.ndarray)
        and row_count <= min(column_count, _MAX_DIRECT_SIZE)
        and (row_count >= _MIN_KERNEL_SIZE or subject_count >= _MIN_KERNEL_SUBJECT_COUNT)
    ):
        from covary.solvers.null_statistics import root_kernel  # Numba is slow to import

        rows, size = slice(steps.start, None), row_count - steps.start
        gram = compute_gram(cross[:, rows, steps.stop : None if tail_gram is None else row_count])
        if tail_gram is not None:
            gram += tail_gram[:, rows, rows]
        columns = cross[:, rows, steps.start : steps.stop]
        scales = np.ones(columns.shape) if row_scales is None else row_scales[:, rows, rows]
        arguments = (
            gram[:, ::-1, ::-1],
            columns[:, ::-1],
            np.empty((0, 0, 0)) if factors is None else factors[:, :size, :size],
            scales[:, ::-1, : len(steps)],
        )
        nested_roots = root_kernel.compute_nested_roots(
            *(np.ascontiguousarray(values, float) for values in arguments)
        )
        return np.hstack([np.zeros((batch_size, steps.start)), nested_roots])
    if factors is not None:
        reversed_rows = xp.flip(xp.astype(cross, xp.float64), axis=-2)
        cross = xp.flip(xp.linalg.inv(factors) @ reversed_rows, axis=-2)
    roots = [xp.zeros(batch_size, dtype=xp.float64, device=cross.device)] * steps.start
    for k in steps:
        block = cross[:, k:, k:]
        if row_scales is not None:
            block = block * xp.astype(row_scales[:, k:, k, None], block.dtype)
        gram = compute_gram(block if row_count <= column_count else block.mT)
        roots.append(_compute_spectral_norms(gram))
    return xp.stack(roots, axis=1)


def _compute_spectral_norms(grams: Array) -> Array:
    """Return the largest eigenvalue of each positive semi-definite matrix.

    A GPU decomposes the matrices of a batch one at a time, but multiplies them all at once. The
    Frobenius norm of a high power of a matrix is that power of its largest eigenvalue.
    """
    if isinstance(grams, np.ndarray):
        if grams.shape[-1] > _MAX_DIRECT_SIZE:
            return compute_largest_eigenvalues(grams)
        return np.linalg.eigvalsh(grams)[:, -1]
    xp, roots = get_namespace(grams), 1.0
    for index in range(_SQUARING_COUNT):
        squared_norms = xp.sum(grams * grams, axis=(-2, -1), keepdims=True)
        roots = roots * squared_norms[:, 0, 0] ** (0.5 ** (index + 1))
        grams = (grams @ grams) * compute_inverse_sqrt(squared_norms, squared_norms > 0) ** 2
    return roots
