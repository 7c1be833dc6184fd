"""Sum the bootstrap deviations of a wide view's chunk in one pass, with no temporary array."""

import numpy as np

from covary.linalg.column_chunks import Float32Array
from covary.solvers.compilation import compile_kernel

_ONE, _HALF_LOG_TWO = np.float32(1), np.float32(np.log(2) / 2)
_LIMIT = _ONE - np.finfo(np.float32).eps
_SERIES = tuple(np.float32(1 / power) for power in (9, 7, 5, 3))
_SQRT_HALF_BITS, _MANTISSA_BIT_COUNT = int(np.float32(0.5**0.5).view(np.int32)), 23


@compile_kernel
def compute_atanh(value: np.float32) -> np.float32:
    """Return `transform_fisher(value)` to about 1e-7, by operations that can be vectorised.

    Without AVX-512, NumPy's arctanh is scalar, and takes longer than the bootstrap's fits.
    """
    value = min(max(value, -_LIMIT), _LIMIT)
    # Write (1 + value) / (1 - value) as mantissa * 2**exponent, with a mantissa near 1.
    bits = np.float32(np.divide(_ONE + value, _ONE - value)).view(np.int32)
    exponent = np.int32(np.int32(bits - _SQRT_HALF_BITS) >> _MANTISSA_BIT_COUNT)
    mantissa = np.int32(bits - (exponent << _MANTISSA_BIT_COUNT)).view(np.float32)
    reduced = np.divide(mantissa - _ONE, mantissa + _ONE)
    square, (a, b, c, d) = reduced * reduced, _SERIES
    series = (((a * square + b) * square + c) * square + d) * square + _ONE
    return np.float32(np.float32(exponent) * _HALF_LOG_TWO + reduced * series)


@compile_kernel
def add_chunk_deviations(
    sums: Float32Array, centers: Float32Array, chunk: Float32Array, start: int
) -> None:
    """Add the deviations of `chunk` (batch, modes, columns), whose first column is `start`.

    `centers` is (scales, modes, features) and `sums` is (scales, 2, modes, features). A second
    scale is Fisher's.
    """
    batch_size, mode_count, width = chunk.shape
    offset = np.uint64(start)  # a check for negative indices would prevent vectorisation
    for mode in range(mode_count):
        for b in range(batch_size):
            for j in range(np.uint64(width)):
                deviation = chunk[b, mode, j] - centers[0, mode, offset + j]
                sums[0, 0, mode, offset + j] += deviation
                sums[0, 1, mode, offset + j] += deviation * deviation
            for j in range(np.uint64(width if len(centers) > 1 else 0)):
                deviation = compute_atanh(chunk[b, mode, j]) - centers[1, mode, offset + j]
                sums[1, 0, mode, offset + j] += deviation
                sums[1, 1, mode, offset + j] += deviation * deviation
