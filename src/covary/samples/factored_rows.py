"""Samples whose wide view is never copied, for solvers that only multiply it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from covary.backend.arrays import Floats
from covary.linalg.column_chunks import split_columns
from covary.samples.draws import Counts
from covary.samples.protocol import Block, compute_squared_magnitudes
from covary.samples.weighted_rows import WeightedRows

_CHUNK_VALUE_COUNT = 2**16


@dataclass(frozen=True)
class FactoredTable:
    """The array `(table - left @ right) * scale_factors`, of shape (..., subjects, columns).

    A product with it is one pass over `table` for a whole batch.
    """

    table: Floats
    """(subjects, columns), shared by a batch."""
    left: Floats
    """(..., subjects, terms): a column of ones, then any confounds."""
    right: Floats
    """(..., terms, columns): the sample's means, then the slopes of those confounds."""
    scale_factors: Floats
    variances: Floats
    """(..., columns), like `scale_factors`."""

    @classmethod
    def from_moments(cls, table: Floats, means: Floats, variances: Floats) -> Self:
        """Return `table` minus its `means`, which are (..., columns) like its `variances`."""
        ones = np.ones((*means.shape[:-1], len(table), 1))
        return cls(table, ones, means[..., None, :], np.ones(means.shape), variances)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.left.shape[:-1], self.table.shape[1])

    def __getitem__(self, key: tuple[slice, slice]) -> Floats:
        """Return the values of a slice of the subjects and a slice of the columns."""
        rows, columns = key
        residuals = self.table[key] - self.left[..., rows, :] @ self.right[..., columns]
        return np.asarray(residuals * self.scale_factors[..., None, columns])

    def __matmul__(self, weights: Floats) -> Floats:
        rows = np.multiply(weights.mT, self.scale_factors[..., None, :], order="C")
        scores = rows.reshape(-1, rows.shape[-1]) @ self.table.T
        corrections = self.left @ (self.right @ rows.mT)
        return np.asarray(scores.reshape(*rows.shape[:-1], -1).mT - corrections)

    def combine_rows(self, weights: Floats) -> Floats:
        """Return `weights` (..., k, subjects) times this array. Each row of `weights` sums to 0."""
        sums = weights.reshape(-1, weights.shape[-1]) @ self.table
        sums = sums.reshape(*weights.shape[:-1], -1)
        if self.left.shape[-1] > 1:
            sums -= weights @ self.left[..., 1:] @ self.right[..., 1:, :]
        sums *= self.scale_factors[..., None, :]
        return np.asarray(sums)

    def scale_columns(self, scale_factors: Floats) -> Self:
        """Return the array with its columns multiplied by `scale_factors`."""
        return replace(
            self,
            scale_factors=self.scale_factors * scale_factors,
            variances=self.variances * scale_factors * scale_factors,
        )

    def __add__(self, offsets: Floats) -> Self:
        """Return the array plus `offsets` (batch, 1, columns), for `@` only. It is unscaled."""
        return replace(
            self, right=np.concatenate([self.right[:, :1] - offsets, self.right[:, 1:]], 1)
        )


@dataclass(frozen=True)
class FactoredRows(WeightedRows):
    """`WeightedRows` in which one block is a `FactoredTable`.

    That block has no covariance with itself, and no principal axes.
    """

    blocks: Mapping[Block, Any]

    @classmethod
    def from_shared_table(
        cls, blocks: Mapping[Block, Floats], counts: Counts, view: str, offsets: Floats
    ) -> Self:
        """Return the resamples of `blocks`, in which `offsets` have centred the block `view`."""
        table = blocks[view]
        sample = cls.from_counts({b: x for b, x in blocks.items() if b != view}, counts)
        sizes = np.maximum(1.0, sample.subject_count)[:, None]
        fractions = counts / sizes
        means, mean_squares = fractions @ table, np.empty((len(counts), table.shape[1]))
        for columns in split_columns(len(table), table.shape[1], _CHUNK_VALUE_COUNT):
            mean_squares[:, columns] = fractions @ table[:, columns] ** 2
        variances = (mean_squares - means**2) * (sizes / np.maximum(1.0, sizes - 1))
        factored = FactoredTable.from_moments(table, means, variances)
        magnitudes = compute_squared_magnitudes(offsets, mean_squares)
        return replace(
            sample,
            blocks={**sample.blocks, view: factored},
            means={**sample.means, view: offsets + means},
            squared_magnitudes={**sample.squared_magnitudes, view: magnitudes},
        )

    def compute_covariance(self, a: Block, b: Block) -> Floats:
        if isinstance(self.blocks[a], FactoredTable):
            return self.compute_covariance(b, a).mT
        if isinstance(table := self.blocks[b], FactoredTable):
            return table.combine_rows(self.blocks[a].mT * self._row_weights[:, None])
        return super().compute_covariance(a, b)

    def compute_variances(self, block: Block) -> Floats:
        table = self.blocks[block]
        return (
            table.variances
            if isinstance(table, FactoredTable)
            else super().compute_variances(block)
        )

    def scale_block(self, block: Block, scale_factors: Floats) -> Self:
        if not isinstance(table := self.blocks[block], FactoredTable):
            return super().scale_block(block, scale_factors)
        return replace(self, blocks={**self.blocks, block: table.scale_columns(scale_factors)})

    def subtract_prediction(self, block: Block, predictors: Block, coefficients: Floats) -> Self:
        """For the factored block, which must be unscaled, `coefficients` are least squares."""
        if not isinstance(table := self.blocks[block], FactoredTable):
            return super().subtract_prediction(block, predictors, coefficients)
        # The triangular factor avoids the cancellation of collinear predictors' covariances.
        weighted = self.blocks[predictors] * np.sqrt(self._row_weights)[..., None]
        explained = np.sum((np.linalg.qr(weighted, "r") @ coefficients) ** 2, axis=1)
        table = replace(
            table,
            left=np.concatenate([table.left, self.blocks[predictors]], axis=2),
            right=np.concatenate([table.right, coefficients], axis=1),
            variances=table.variances - explained,
        )
        return replace(self, blocks={**self.blocks, block: table})
