"""Process wide tables in chunks of columns, so that temporary arrays stay in the CPU cache."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covary.backend.arrays import Array, Floats, get_namespace
from covary.backend.devices import HOST, Device, copy_to_host
from covary.linalg.regression import residualize_and_normalize

type Float32Array = NDArray[np.float32]
type ColumnChunks = Iterator[tuple[slice, Array]]
"""A lazy (batch, k, columns) array, as pairs of a column slice and its values."""

_CHUNK_VALUE_COUNT = 2**18
_MIN_CHUNK_COLUMN_COUNT = 256
_STORED_CHUNK_VALUE_COUNT = 2**19
"""Stored chunks are larger, because threads contend for the GIL between calls."""
_DEVICE_CHUNK_VALUE_COUNT = 2**23
_CACHE_LINE_VALUE_COUNT = 16
"""Stored rows start at multiples of this, since unaligned vector loads are slower."""
MIN_KERNEL_VALUE_COUNT = 4_000_000
"""On fewer values, a compiled kernel saves less time than importing Numba takes."""
_MIN_VARIANCE_FRACTION = 1e-5
"""A column that retains a smaller fraction of its mean square in a resample is constant there.

In single precision, a smaller fraction cannot be distinguished from rounding error.
"""


def split_columns(
    row_count: int,
    column_count: int,
    value_count: int = _CHUNK_VALUE_COUNT,
    min_width: int = _MIN_CHUNK_COLUMN_COUNT,
) -> list[slice]:
    """Return consecutive column slices that each cover about `value_count` values."""
    step = max(min_width, value_count // max(1, row_count))
    return [slice(start, min(start + step, column_count)) for start in range(0, column_count, step)]


def get_chunk_value_count(device: Device) -> int:
    """Return the size of a chunk that keeps `device` busy, or that fits the CPU's cache."""
    return _DEVICE_CHUNK_VALUE_COUNT if device else _CHUNK_VALUE_COUNT


def compute_inverse_norms(
    residual_squares: NDArray[Any], total_squares: NDArray[Any]
) -> NDArray[Any]:
    """Return 1 / the norm of each column's residuals, or 0 for a column that is constant."""
    xp = get_namespace(residual_squares)
    return xp.astype(
        residual_squares > _MIN_VARIANCE_FRACTION * total_squares, residual_squares.dtype
    ) / xp.sqrt(xp.maximum(residual_squares, xp.full_like(residual_squares[:1, :1], 1e-20)))


class ChunkedResiduals:
    """A table's residuals on an orthonormal basis, as float32 chunks of unit-norm columns."""

    def __init__(self, values: Floats, basis: Floats, device: Device = HOST) -> None:
        self.shape, self.device = values.shape, device
        n, p = values.shape
        step = (_DEVICE_CHUNK_VALUE_COUNT if device else _STORED_CHUNK_VALUE_COUNT) // n
        self._column_slices = split_columns(1, p, step - step % _CACHE_LINE_VALUE_COUNT)
        basis = device.copy_to_device(basis)
        xp = get_namespace(basis)
        buffer = xp.empty(n * p + _CACHE_LINE_VALUE_COUNT, dtype=xp.float32, device=basis.device)
        start = 0 if device else -(buffer.ctypes.data // 4) % _CACHE_LINE_VALUE_COUNT
        self._chunks, norms = [], []
        for columns in self._column_slices:
            chunk = device.copy_to_device(values[:, columns])
            residuals, chunk_norms = residualize_and_normalize(chunk, basis)
            storage = buffer[start + n * columns.start : start + n * columns.stop]
            self._chunks.append(xp.reshape(storage, (n, -1)))
            self._chunks[-1][...] = xp.astype(residuals, xp.float32)
            norms.append(chunk_norms)
        self.norms: Floats = copy_to_host(xp.concat(norms))
        """The norm of each column's residuals, or zero if they are only rounding error."""

    def convert_operand(self, values: NDArray[Any]) -> Array:
        """Return `values` in single precision on the table's device."""
        return self.device.copy_to_device(np.ascontiguousarray(values, np.float32))

    def __iter__(self) -> Iterator[tuple[slice, Array]]:
        return zip(self._column_slices, self._chunks, strict=True)

    def apply_weights(self, weights: Floats) -> Floats:
        """Return the (rows, k) product of the table and `weights` (columns, k)."""
        operand = self.convert_operand(weights)
        products = sum(chunk @ operand[columns, :] for columns, chunk in self)
        return np.asarray(copy_to_host(products), float)


def concatenate_chunks(chunks: ColumnChunks, column_count: int) -> NDArray[Any]:
    """Concatenate `chunks` on their device, and return (batch, columns, k) on the host."""
    concatenated = None
    for columns, chunk in chunks:
        if concatenated is None:
            shape = (*chunk.shape[:2], column_count)
            concatenated = get_namespace(chunk).empty(shape, dtype=chunk.dtype, device=chunk.device)
        concatenated[..., columns] = chunk
    return np.asarray(copy_to_host(concatenated)).mT
