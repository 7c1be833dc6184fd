"""The second moments of many weighted subsamples of one table."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covary.backend.arrays import Array, Floats, concatenate_parts, get_namespace, sum_rows
from covary.backend.devices import HOST, Device, copy_to_device_of
from covary.samples.buckets import BucketLayout, BucketWeights, sum_weighted_buckets
from covary.samples.moments import MomentSample
from covary.samples.protocol import Block, compute_squared_magnitudes

_MAX_DENSE_TABLE_SIZE = 50_000
"""For a table of up to this many values, a batch is one matrix product instead of cells."""
_MAX_DENSE_PRODUCT_SIZE = 2**26
"""The largest number of values in the weighted operand of such a product."""
_MIN_ROWS_PER_CELL = 200
"""The lower limit on the mean number of rows in a cell."""
_MAX_CELL_BYTES = 2**24
"""The memory limit for the products of all cells."""
_BUFFER_ROW_COUNT = 1_024
_MAX_PAIRED_FOLD_COUNT = 6
"""With up to this many folds, two repeats can share their cells."""
_DEVICE_SUM_ROW_COUNT = 256


def _sum_row_products(columns: Array, rows: Array) -> Array:
    """Return `columns @ rows`. On a device it is summed in slices of rows, as NumPy's BLAS does.

    The rounding error of one long sum exceeds `RANK_TOLERANCE`. The collinear indicators of a
    categorical confound would then count as ill-conditioned, and be fitted again on the host.
    """
    if isinstance(rows, np.ndarray):
        return columns @ rows
    count, step = rows.shape[0], _DEVICE_SUM_ROW_COUNT
    slices = (slice(start, min(start + step, count)) for start in range(0, count, step))
    return sum(columns[:, part] @ rows[part, :] for part in slices)


class MomentTable:
    """Centred blocks, concatenated after a column of ones.

    The product `rows.T @ rows` of any subset holds its count, sums and second moments. Products
    are additive, so that of a training set is the total minus that of the test set.
    """

    def __init__(self, blocks: Mapping[Block, Array], device: Device = HOST) -> None:
        blocks = {block: device.copy_to_device(values) for block, values in blocks.items()}
        first = next(iter(blocks.values()))
        self._xp = xp = get_namespace(first)
        self.column_slices: dict[Block, slice] = {}
        self._offsets: dict[Block, Array] = {}
        width = 1 + sum(values.shape[1] for values in blocks.values())
        self.rows = xp.empty((first.shape[0], width), dtype=first.dtype, device=first.device)
        self.rows[:, 0] = 1.0
        start = 1
        for block, values in blocks.items():
            columns = self.column_slices[block] = slice(start, start + values.shape[1])
            self._offsets[block] = sum_rows(values) / first.shape[0]
            self.rows[:, columns] = values
            start = columns.stop
        self.rows[:, 1:] -= xp.concat(list(self._offsets.values()))
        self.total_product = _sum_row_products(self.rows.mT, self.rows)

    def compute_products(self, counts: NDArray[Any]) -> Array:
        """Return (batch, d, d) for the row multiplicities `counts` (batch, subjects)."""
        xp, (n, d) = self._xp, self.rows.shape
        if len(counts) == 1 and np.all(counts == 1):
            return self.total_product[None, ...] * 1.0
        if n * d <= _MAX_DENSE_TABLE_SIZE or not isinstance(
            self.rows, np.ndarray
        ):  # small products are slow on a GPU
            columns = xp.reshape(xp.reshape(self.rows.mT, (-1,)), (d, n))
            step = max(1, _MAX_DENSE_PRODUCT_SIZE // (n * d))
            weights, parts = xp.astype(copy_to_device_of(counts, self.rows), self.rows.dtype), []
            for start in range(0, len(counts), step):
                weighted_columns = (
                    weights[start : min(start + step, len(counts)), None, :] * columns
                )
                products = _sum_row_products(xp.reshape(weighted_columns, (-1, n)), self.rows)
                parts.append(xp.reshape(products, (-1, d, d)))
            return concatenate_parts(parts)
        max_cell_count = min(n // _MIN_ROWS_PER_CELL, _MAX_CELL_BYTES // (8 * d * d))
        distinct_count = 2 if counts.dtype == bool else 5
        group_size = max(1, int(np.log(max(1, max_cell_count)) / np.log(distinct_count)))
        starts = range(0, len(counts), group_size)
        return xp.concat(
            [self._compute_cell_products(counts[start : start + group_size]) for start in starts]
        )

    def compute_bucket_products(self, buckets: BucketWeights) -> Array:
        """Return (batch, d, d), with one pass over the rows for each assignment to buckets."""
        xp, d, parts = self._xp, self.rows.shape[1], []
        for row_buckets, weights in buckets.iterate_assignments():
            layout = BucketLayout(row_buckets, weights.shape[1])

            def multiply_buckets(selected: slice, layout: BucketLayout = layout) -> Array:
                rows = layout.gather_rows(self.rows, selected)
                start = int(layout.is_row[selected].sum(axis=1).min())
                if start < rows.shape[1]:
                    is_row = copy_to_device_of(layout.is_row[selected, start:, None], rows)
                    rows[:, start:, :] *= xp.astype(is_row, rows.dtype)
                return rows.mT @ rows

            bucket_rows = self.rows[: layout.is_row.shape[1], :]
            parts.append(sum_weighted_buckets(multiply_buckets, weights, (d, d), bucket_rows))
        return concatenate_parts(parts)

    def compute_fold_products(self, masks: NDArray[np.bool_], fold_count: int) -> Array:
        """Return the products of complete repeats of k folds, which form few cells."""
        repeats_per_group = 1 + (
            self.rows.shape[0] >= fold_count**2 * _MIN_ROWS_PER_CELL // 4
            and fold_count <= _MAX_PAIRED_FOLD_COUNT
        )
        step = min(repeats_per_group * fold_count, 2 * _MAX_PAIRED_FOLD_COUNT)
        starts = range(0, len(masks), step)
        return self._xp.concat(
            [self._compute_cell_products(masks[start : start + step]) for start in starts]
        )

    def _compute_cell_products(self, counts: NDArray[Any]) -> Array:
        """Return (batch, d, d). Rows with equal `counts` form a cell, which is multiplied once."""
        xp, d, device = self._xp, self.rows.shape[1], self.rows.device
        if not counts.any():
            return xp.zeros((len(counts), d, d), dtype=self.rows.dtype, device=device)
        keys = (int(counts.max()) + 1) ** np.arange(len(counts)) @ counts
        keys = keys.astype(np.min_scalar_type(keys.max()))  # small integers sort fastest
        order = np.argsort(keys, kind="stable")[np.count_nonzero(keys == 0) :]
        cells = np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)
        products = xp.empty((len(cells), d, d), dtype=self.rows.dtype, device=device)
        for cell_index, rows in enumerate(cells):
            cell_rows = xp.take(self.rows, xp.asarray(rows, device=device), axis=0)
            products[cell_index, ...] = cell_rows.mT @ cell_rows
        weights = xp.asarray(counts[:, [rows[0] for rows in cells]].astype(float), device=device)
        return xp.reshape(weights @ xp.reshape(products, (len(cells), -1)), (-1, d, d))

    def gather_rows(self, indices: NDArray[np.intp], replacements: Mapping[Block, Array]) -> Array:
        """Return a copy of the rows at `indices`, with other NumPy values for some blocks."""
        rows = self._xp.take(self.rows, copy_to_device_of(indices, self.rows), axis=0)
        for block, values in replacements.items():
            rows[:, self.column_slices[block]] = (
                copy_to_device_of(values, rows) - self._offsets[block]
            )
        return rows

    def multiply_blocks(self, blocks: Mapping[Block, Array]) -> Array:
        """Return the (d, d) product of other NumPy rows that have the same blocks."""
        row_count = len(next(iter(blocks.values())))
        buffer = np.ones((min(row_count, _BUFFER_ROW_COUNT), self.rows.shape[1]))
        offsets, total = np.concat([[0.0], *self._offsets.values()]), self.total_product * 0
        for start in range(0, row_count, _BUFFER_ROW_COUNT):
            rows = buffer[: row_count - start]
            for block, columns in self.column_slices.items():
                rows[:, columns] = blocks[block][start : start + _BUFFER_ROW_COUNT]
            rows -= offsets
            total += rows.T @ rows
        return total

    def build_moments(self, products: Array) -> MomentSample:
        """Return the sample, or batch of samples, that has these `products`."""
        xp, slices = self._xp, self.column_slices
        count = products[..., 0, 0]
        centers = products[..., 0, :] / xp.clip(count, min=1.0)[..., None]
        covariance = products[..., :, :1] * -centers[..., None, :]
        covariance += products
        covariance /= xp.clip(count - 1, min=1.0)[..., None, None]
        mean_squares = xp.linalg.diagonal(self.total_product) / self.total_product[0, 0]
        return MomentSample(
            count,
            {b: self._offsets[b] + centers[..., columns] for b, columns in slices.items()},
            {
                b: compute_squared_magnitudes(self._offsets[b], mean_squares[columns])
                for b, columns in slices.items()
            },
            {(a, b): covariance[..., slices[a], slices[b]] for a in slices for b in slices},
        )


def compute_total_moments(blocks: Mapping[Block, Floats]) -> MomentSample:
    """Return the moments of all rows. A tall table is read in slices, and is not copied."""
    step = max(1, 4 * len(next(iter(blocks.values()))) // _BUFFER_ROW_COUNT)
    # The means of a subsample are close enough to centre on, and `build_moments` corrects them.
    table = MomentTable({block: values[::step] for block, values in blocks.items()})
    if step > 1:
        table.total_product = table.multiply_blocks(blocks)
    return table.build_moments(table.total_product)
