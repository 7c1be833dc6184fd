"""Batched matrix decompositions, each by the routine that is fast on the array's device."""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

from array_api_compat import is_torch_array

from covary.backend.arrays import Array, compute_inverse_sqrt, get_namespace

_MAX_DIRECT_INVERSE_SIZE = 16
_MIN_GRAM_EIGENVALUE = 1e-8
"""Below this fraction of the largest, an eigenvector of a Gram matrix has lost too many digits."""


@cache
def _import_cupy() -> ModuleType | None:
    return import_module("cupy") if find_spec("cupy") else None


def decompose_symmetric(matrices: Array) -> tuple[Array, Array]:
    """Return the eigenvalues, in increasing order, and the eigenvectors as columns.

    PyTorch decomposes a batch on a GPU one matrix at a time, so CuPy does it if it is installed.
    """
    xp = get_namespace(matrices)
    if matrices.ndim > 2 and getattr(matrices, "is_cuda", False) and (cupy := _import_cupy()):
        with cupy.cuda.Device(matrices.device.index):
            values, vectors = cupy.linalg.eigh(cupy.from_dlpack(matrices))
            return xp.from_dlpack(values), xp.from_dlpack(vectors)
    return tuple(xp.linalg.eigh(matrices))


def invert_lower_triangular(matrices: Array) -> Array:
    """Return the inverses, by blocks where the library has no batched triangular solver."""
    xp, size = get_namespace(matrices), matrices.shape[-1]
    if is_torch_array(matrices):
        identity = xp.eye(size, dtype=matrices.dtype, device=matrices.device)
        return import_module("torch").linalg.solve_triangular(matrices, identity, upper=False)
    if size <= _MAX_DIRECT_INVERSE_SIZE:
        return xp.linalg.inv(matrices)
    half, inverse = size // 2, xp.zeros_like(matrices)
    inverse[..., :half, :half] = first = invert_lower_triangular(matrices[..., :half, :half])
    inverse[..., half:, half:] = second = invert_lower_triangular(matrices[..., half:, half:])
    inverse[..., half:, :half] = second @ (matrices[..., half:, :half] @ -first)
    return inverse


def compute_thin_svd(matrices: Array) -> tuple[Array, Array, Array]:
    """Return U, the singular values and V′ of a batch, from the narrower side's Gram matrices.

    That is twice as fast as an SVD on a CPU, and avoids PyTorch's batched SVD on a GPU. It squares
    the condition number, so an ill-conditioned matrix gets an SVD.
    """
    xp, (row_count, column_count) = get_namespace(matrices), matrices.shape[-2:]
    if row_count < column_count:
        left, values, right = compute_thin_svd(matrices.mT)
        return right.mT, values, left.mT
    stack = xp.reshape(matrices, (-1, row_count, column_count))
    squares, vectors = decompose_symmetric(stack.mT @ stack)
    # The copy undoes the reversed strides, which BLAS cannot read.
    squares, vectors = xp.flip(squares, axis=-1), xp.flip(vectors, axis=-1) * 1.0
    factors = compute_inverse_sqrt(squares, squares > 0)
    results = (stack @ vectors * factors[:, None, :], squares * factors, vectors.mT)
    is_imprecise = squares[:, -1] <= _MIN_GRAM_EIGENVALUE * squares[:, 0]
    if bool(xp.any(is_imprecise)):
        exact_results = xp.linalg.svd(stack[is_imprecise], full_matrices=False)
        for result, exact in zip(results, exact_results, strict=True):
            result[is_imprecise] = exact
    left, values, right = (xp.reshape(r, (*matrices.shape[:-2], *r.shape[1:])) for r in results)
    return left, values, right
