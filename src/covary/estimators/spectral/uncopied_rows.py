"""One sample whose wide view is centred and scaled inside each product, and never copied."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from covary.backend.arrays import Floats, sum_squares
from covary.linalg.column_chunks import split_columns
from covary.samples.factored_rows import FactoredTable
from covary.samples.protocol import Block, compute_squared_magnitudes
from covary.samples.rows import RowSample

_MAX_UNCENTERED_RATIO = 1e2
"""Up to this ratio of squared mean to variance, the variance is taken from uncentred squares."""
_MAX_PRODUCT_RATIO = 1e8
"""Beyond this ratio, a product with the uncentred column loses too many digits."""


@dataclass(frozen=True)
class UncopiedRows(RowSample):
    """A `RowSample` with a block that has no confounds, principal axes or own covariance."""

    @classmethod
    def from_wide_view(cls, blocks: Mapping[Block, Floats], view: Block) -> Self | None:
        """Return the sample, or None if the means of `view` are too large to stay in it."""
        values, row_count = blocks[view], len(blocks[view])
        means = np.ones(row_count) @ values / row_count
        mean_squares = sum_squares(values, 0) / row_count - means**2
        is_imprecise = ~(means**2 <= _MAX_UNCENTERED_RATIO * mean_squares)
        for columns in split_columns(*values.shape) if is_imprecise.any() else ():
            if is_imprecise[columns].any():
                chunk = RowSample.from_blocks({view: values[:, columns]})
                means[columns] = chunk.means[view]
                mean_squares[columns] = chunk.compute_variances(view) * (1 - 1 / row_count)
        if np.any((means**2 > _MAX_PRODUCT_RATIO * mean_squares) & (mean_squares > 0)):
            return None
        variances = mean_squares * (row_count / (row_count - 1))
        table = FactoredTable.from_moments(values, means, variances)
        sample = cls.from_blocks({block: x for block, x in blocks.items() if block != view})
        magnitudes = compute_squared_magnitudes(means, mean_squares)
        return replace(
            sample,
            blocks={**sample.blocks, view: table},
            means={**sample.means, view: means},
            squared_magnitudes={**sample.squared_magnitudes, view: magnitudes},
        )

    def compute_covariance(self, a: Block, b: Block) -> Floats:
        if isinstance(self.blocks[a], FactoredTable):
            return self.compute_covariance(b, a).T
        if not isinstance(table := self.blocks[b], FactoredTable):
            return super().compute_covariance(a, b)
        # The means multiply any rounding error in the sums of the other block's columns.
        centered = self.blocks[a] - self.blocks[a].mean(axis=0)
        return table.combine_rows(centered.T / self._divisor)

    def compute_variances(self, block: Block) -> Floats:
        if isinstance(table := self.blocks[block], FactoredTable):
            return table.variances
        return super().compute_variances(block)

    def scale_block_in_place(self, block: Block, scale_factors: Floats) -> Self:
        if not isinstance(table := self.blocks[block], FactoredTable):
            return super().scale_block_in_place(block, scale_factors)
        return replace(self, blocks={**self.blocks, block: table.scale_columns(scale_factors)})
