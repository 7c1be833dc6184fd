"""The array types of the batched engine, and arithmetic that is safe for zero variances."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from array_api_compat import array_namespace
from numpy.typing import NDArray

type Array = Any
"""An array of any array-API library."""
type Floats = NDArray[np.float64]

_NAMESPACES: dict[type, Any] = {np.ndarray: np}
"""NumPy implements the standard itself, and is faster than its wrappers on small arrays."""
_HOST_SLICE_BYTES, _DEVICE_SLICE_BYTES = 2**21, 2**30


def get_namespace(array: Array) -> Any:
    """Return the array-API namespace of `array`."""
    array_type = type(array)
    if array_type not in _NAMESPACES:  # the lookup costs more than most operations on a small fit
        _NAMESPACES[array_type] = np if isinstance(array, np.generic) else array_namespace(array)
    return _NAMESPACES[array_type]


def count_slice_items(item_bytes: int, reference: Array) -> int:
    """Return how many items to process at once: a CPU cache's worth, or many more on a device."""
    is_on_host = isinstance(reference, np.ndarray)
    return max(1, (_HOST_SLICE_BYTES if is_on_host else _DEVICE_SLICE_BYTES) // max(1, item_bytes))


def compute_inverse_sqrt(values: Array, mask: Array) -> Array:
    """Return 1 / sqrt(values) where `mask` is true, and zero elsewhere."""
    if isinstance(values, np.ndarray | np.generic):  # NumPy converts `mask` itself
        return mask / np.sqrt(np.where(mask, values, 1))
    xp = get_namespace(values)
    return xp.astype(mask, values.dtype) / xp.sqrt(xp.where(mask, values, xp.ones_like(values)))


def undo_scaling(values: Floats, scale_factors: Floats) -> Floats:
    """Return `values / scale_factors`, with zero where a scale factor is zero."""
    is_nonzero = scale_factors > 0
    return values * is_nonzero / np.where(is_nonzero, scale_factors, 1)


def get_linalg_errors(xp: Any) -> tuple[type[Exception], ...]:
    """Return the exception classes that a failed factorisation raises in `xp`."""
    return np.linalg.LinAlgError, getattr(xp.linalg, "LinAlgError", np.linalg.LinAlgError)


def sum_squares(values: Array, axis: int) -> Array:
    """Sum the squares along `axis`. NumPy's einsum avoids a copy, and is several times faster."""
    if isinstance(values, np.ndarray):
        axes = list(range(values.ndim))
        return np.einsum(values, axes, values, axes, axes[:axis] + axes[axis + 1 :])
    return get_namespace(values).sum(values * values, axis=axis)


def sum_rows(table: Array) -> Array:
    """Sum a 2-D `table` over its rows. For few columns, NumPy's einsum is several times faster."""
    if isinstance(table, np.ndarray) and table.dtype == np.float64:
        return np.einsum("ij->j", table)
    return get_namespace(table).sum(table, axis=0)


def count_true(mask: Array) -> Array:
    """Return the number of true entries along the last axis."""
    if isinstance(mask, np.ndarray):
        return mask.sum(axis=-1, dtype=np.int64)
    xp = get_namespace(mask)
    return xp.sum(xp.astype(mask, xp.int64), axis=-1)


def concatenate_parts(parts: Sequence[Array], axis: int = 0) -> Array:
    """Concatenate `parts`. A single part is returned without a copy."""
    return parts[0] if len(parts) == 1 else get_namespace(parts[0]).concat(parts, axis=axis)


def pad_modes(values: Array, mode_count: int, fill_value: float = 0) -> Array:
    """Return `values` with the last axis cut, or padded with `fill_value`, to `mode_count`."""
    if (missing_count := mode_count - values.shape[-1]) <= 0:
        return values[..., :mode_count]
    xp, shape = get_namespace(values), (*values.shape[:-1], missing_count)
    padding = xp.full(shape, fill_value, dtype=values.dtype, device=values.device)
    return xp.concat([values, padding], axis=-1)


def stack_padded(tables: Sequence[Array]) -> Array:
    """Stack `tables`, after padding the last axis of each with zeros to that of the widest."""
    width = max(table.shape[-1] for table in tables)
    return get_namespace(tables[0]).stack([pad_modes(table, width) for table in tables])
