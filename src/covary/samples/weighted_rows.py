"""A batch of resamples stored as the rows of all subjects, with a count for each row."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from covary.backend.arrays import Floats, stack_padded
from covary.linalg.principal_axes import PrincipalAxes, compute_principal_axes
from covary.samples.draws import Counts, list_rows
from covary.samples.protocol import Block, LinearMap, SampleBatch, compute_squared_magnitudes
from covary.samples.rows import compute_principal_components


@dataclass(frozen=True)
class WeightedRows(SampleBatch):
    """Blocks of shape (batch, subjects, columns), each centred in its resample.

    A subject with a count of 0 affects no statistic, but every fitted transform applies to it.
    """

    counts: Counts
    """(batch, subjects)."""
    blocks: Mapping[Block, Floats]
    subject_count: Floats
    means: Mapping[Block, Floats]
    squared_magnitudes: Mapping[Block, Floats]

    @classmethod
    def from_counts(cls, blocks: Mapping[Block, Floats], counts: Counts) -> Self:
        """Return a sample of centred copies of `blocks`, which may lack the batch axis."""
        subject_count = counts.sum(axis=1, dtype=float)
        weights = (counts / np.maximum(1.0, subject_count)[:, None])[:, None]
        centered, means, magnitudes = {}, {}, {}
        for block, values in blocks.items():
            initial_means = weights @ values
            centered[block] = values - initial_means
            # A second pass removes the rounding error of a large mean.
            correction = weights @ centered[block]
            centered[block] -= correction
            means[block] = (initial_means + correction)[:, 0]
            magnitudes[block] = compute_squared_magnitudes(
                means[block], (weights @ centered[block] ** 2)[:, 0]
            )
        return cls(counts, centered, subject_count, means, magnitudes)

    def with_blocks(self, blocks: Mapping[Block, Floats]) -> Self:
        """Return the same resamples of other `blocks`, which are already centred."""
        return replace(self, blocks=blocks)

    @property
    def _row_weights(self) -> Floats:
        return np.asarray(self.counts / np.maximum(1.0, self.subject_count - 1)[:, None])

    def compute_covariance(self, a: Block, b: Block) -> Floats:
        if self.blocks[a].shape[2] > self.blocks[b].shape[2]:  # weight the narrower block
            return self.compute_covariance(b, a).mT
        return (self.blocks[a] * self._row_weights[..., None]).mT @ self.blocks[b]

    def compute_variances(self, block: Block) -> Floats:
        return (self._row_weights[:, None] @ self.blocks[block] ** 2)[:, 0]

    def select_blocks(self, *blocks: Block) -> Self:
        return self.with_blocks({block: self.blocks[block] for block in blocks})

    def map_block(self, block: Block, linear_map: LinearMap) -> Self:
        return self.with_blocks({**self.blocks, block: linear_map(self.blocks.__getitem__)})

    def rotate_block(
        self, block: Block, pca: float | None = None, is_regularized: bool = False
    ) -> tuple[Self, PrincipalAxes]:
        _, row_count, column_count = self.blocks[block].shape
        if column_count > row_count or np.any(
            (
                axes := compute_principal_axes(self.compute_covariance(block, block), pca)
            ).is_ill_conditioned
        ):
            axes = self._compute_axes_from_rows(block, pca, is_regularized)
        vectors = axes.factors[0] * (axes.variances > 0)[:, None]
        return self.project_block(block, vectors, output_block=block), axes

    def _compute_axes_from_rows(
        self, block: Block, pca: float | None, is_regularized: bool
    ) -> PrincipalAxes:
        """Decompose each resample separately, without the covariance matrix of `block`."""
        axes = [
            compute_principal_components(table[list_rows(counts)], pca, is_regularized)[1]
            if counts.any()
            else compute_principal_components(0 * table[:1])[1]
            for table, counts in zip(self.blocks[block], self.counts, strict=True)
        ]
        return PrincipalAxes(
            stack_padded([resample.variances[None] for resample in axes])[:, 0],
            (stack_padded([resample.compute_vectors() for resample in axes]),),
            np.zeros(len(axes), bool),
        )
