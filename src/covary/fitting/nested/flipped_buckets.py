"""Null data whose signs are flipped by bucket, and the products of their nested samples."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from covary.backend.arrays import Array, Floats, get_namespace
from covary.backend.devices import copy_to_device_of
from covary.resampling.halves import RowIndices

type Signs = NDArray[np.int8]


@dataclass
class FlippedBuckets:
    """One assignment of rows to buckets, which several repeats of one task share.

    A row's sign in a repeat is its sign in `row_signs` times that repeat's sign of its bucket.
    """

    rows: Sequence[RowIndices]
    """By bucket."""
    terms: Mapping[str, tuple[Floats, Floats]]
    """By flipped view, its fitted values and its residuals."""
    row_signs: Mapping[str, Signs]
    _moments: tuple[Array, Array] | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        self._sizes = np.array([len(rows) for rows in self.rows])
        self._row_buckets = np.empty(self._sizes.sum(), np.intp)
        self._row_buckets[np.concatenate(self.rows)] = np.arange(len(self.rows)).repeat(self._sizes)

    def compute_values(self, bucket_signs: Mapping[str, Signs], rows: Any) -> dict[str, Floats]:
        """Return by flipped view the null data of `rows`."""
        values = {}
        for view, (fitted_values, residuals) in self.terms.items():
            signs = self.row_signs[view][rows] * bucket_signs[view][self._row_buckets[rows]]
            values[view] = residuals[rows] * signs[:, None]
            values[view] += fitted_values[rows]
        return values

    def split_sample(self, rows: RowIndices) -> tuple[NDArray[np.bool_], RowIndices]:
        """Return a mask of the buckets that lie entirely in `rows`, and the remaining rows."""
        buckets = self._row_buckets[rows]
        is_included = np.bincount(buckets, minlength=len(self.rows)) == self._sizes
        return is_included, rows[~is_included[buckets]]

    def compute_products(
        self,
        masks: NDArray[np.bool_],
        bucket_signs: Mapping[str, Signs],
        gather_rows: Callable[[RowIndices, dict[str, Floats]], Array],
    ) -> Array:
        """Return (samples, d, d): the products of the buckets in `masks` (samples, buckets).

        `gather_rows` returns rows of a table whose last columns hold the values that it is given
        for the flipped views. Let A be a bucket's rows with the fitted values there, and R its
        residuals. Its product under any signs follows from A′A, R′A and R′R, which the first call
        computes.
        """
        if self._moments is None:
            self._moments = self._compute_moments(gather_rows)
        constants, flipped = self._moments
        xp, (bucket_count, d, _) = get_namespace(constants), constants.shape
        widths = [residuals.shape[1] for _, residuals in self.terms.values()]
        signs = np.column_stack([bucket_signs[view] for view in self.terms]).repeat(widths, axis=1)
        signs = copy_to_device_of(signs.astype(float), constants)
        weights = copy_to_device_of(masks.astype(float), constants)

        def sum_buckets(values: Array) -> Array:
            sums = weights @ xp.reshape(values, (bucket_count, -1))
            return xp.reshape(sums, (len(masks), *values.shape[1:]))

        flipped = flipped * signs[..., None]
        flipped[..., d:] *= signs[:, None, :]
        products, sums, columns = (
            sum_buckets(constants),
            sum_buckets(flipped),
            slice(d - sum(widths), d),
        )
        products[:, columns, :] += sums[..., :d]
        products[..., columns] += sums[..., :d].mT
        products[:, columns, columns] += sums[..., d:]
        return products

    def _compute_moments(
        self, gather_rows: Callable[[RowIndices, dict[str, Floats]], Array]
    ) -> tuple[Array, Array]:
        """Return for each bucket A′A, and R′A beside R′R."""
        constants = flipped = None
        for index, rows in enumerate(self.rows):
            table = gather_rows(rows, {view: terms[0][rows] for view, terms in self.terms.items()})
            residuals = np.hstack(
                [terms[1][rows] * self.row_signs[v][rows, None] for v, terms in self.terms.items()]
            )
            xp, residuals = get_namespace(table), copy_to_device_of(residuals, table)
            d, width = table.shape[1], residuals.shape[1]
            if constants is None or flipped is None:
                constants, flipped = (
                    xp.empty((len(self.rows), *shape), dtype=table.dtype, device=table.device)
                    for shape in ((d, d), (width, d + width))
                )
            constants[index, ...] = table.mT @ table
            flipped[index, :, :d] = residuals.mT @ table
            flipped[index, :, d:] = residuals.mT @ residuals
        return constants, flipped
