"""The cross-products of a batch of null transforms, computed as one large matrix product."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from covary.backend.arrays import Array, count_slice_items, get_namespace
from covary.backend.devices import copy_to_device_of


class CrossProductBatch:
    """Products of the null-transformed rows of `permuted` with `fixed`, in one precision."""

    def __init__(self, fixed: Array, permuted: Array, dtype: Any) -> None:
        self._xp = xp = get_namespace(fixed)
        dtype = getattr(xp, np.dtype(dtype).name)
        self._fixed = xp.astype(fixed, dtype, copy=False)
        self._permuted = xp.astype(permuted, dtype)
        self._columns = xp.reshape(xp.reshape(self._permuted.mT, (-1,)), self._permuted.mT.shape)

    def _gather_rows(self, row_orders: Array) -> Array:
        """Return (batch, permuted columns, rows), in a memory layout that copies entire rows."""
        xp, (batch_size, row_count) = self._xp, row_orders.shape
        gathered = xp.take(
            self._permuted,
            xp.reshape(copy_to_device_of(row_orders, self._permuted).mT, (-1,)),
            axis=0,
        )
        return xp.permute_dims(xp.reshape(gathered, (row_count, batch_size, -1)), (1, 2, 0))

    def __call__(self, transforms: Array) -> Array:
        """Return (batch, permuted columns, fixed columns) for `transforms` (batch, subjects).

        `transforms` is a NumPy array of row orders, signs (int8), or records that blend two rows.
        The transformed rows are transposed, so that the batch is one matrix product.
        """
        xp, (batch_size, n), q = self._xp, transforms.shape, self._permuted.shape[1]
        step, total = max(256, count_slice_items(4 * batch_size * q, self._permuted)), None

        def scale_rows(factors: NDArray[Any], values: Array) -> Array:
            return xp.astype(copy_to_device_of(factors, values), values.dtype)[:, None, :] * values

        for start in range(0, n, step):
            rows = slice(start, min(n, start + step))
            row_transforms = transforms[:, rows]
            if row_transforms.dtype.names:
                transformed = scale_rows(
                    row_transforms["other_weight"], self._gather_rows(row_transforms["row"])
                )
                transformed += scale_rows(row_transforms["self_weight"], self._columns[:, rows])
            elif row_transforms.dtype == np.int8:
                transformed = scale_rows(row_transforms, self._columns[:, rows])
            else:
                transformed = self._gather_rows(row_transforms)
            transformed = xp.reshape(transformed, (batch_size * q, -1))
            product = transformed @ self._fixed[rows, :]
            if total is None:
                total = product
            else:
                total += product
        return xp.reshape(total, (batch_size, q, -1))
