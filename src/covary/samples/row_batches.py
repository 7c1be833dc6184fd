"""A batch of resamples stored as their rows, for views whose moments would be too large."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from covary.backend.arrays import (
    Array,
    Floats,
    compute_inverse_sqrt,
    count_true,
    get_namespace,
    sum_squares,
)
from covary.backend.devices import copy_to_device_of
from covary.linalg.principal_axes import (
    CONDITION_TOLERANCE,
    PrincipalAxes,
    compute_principal_axes,
    compute_whitening_axes,
)
from covary.samples.draws import Counts
from covary.samples.protocol import Block, LinearMap, SampleBatch, compute_squared_magnitudes


@dataclass(frozen=True)
class RowBatch(SampleBatch):
    """Centred blocks of shape (batch, rows, columns), on any device.

    A resample has one row for each distinct subject, multiplied by the square root of its count.
    Rows of zeros pad it to the size of the largest resample.
    """

    subject_count: Array
    means: Mapping[Block, Array]
    squared_magnitudes: Mapping[Block, Array]
    blocks: Mapping[Block, Array]
    row_counts: Counts
    """(batch, rows), on the host."""

    @classmethod
    def from_counts(cls, blocks: Mapping[Block, Array], counts: Counts) -> Self:
        """Return the resamples of `blocks` (subjects, columns) with `counts` (batch, subjects)."""
        reference, row_count = next(iter(blocks.values())), np.count_nonzero(counts, axis=1).max()
        rows = np.argsort(counts == 0, axis=1, kind="stable")[:, : max(1, row_count)]
        row_counts = np.take_along_axis(counts, rows, axis=1).astype(np.intp)
        xp, indices = get_namespace(reference), copy_to_device_of(rows.ravel(), reference)
        weights = copy_to_device_of(row_counts[:, None] * 1.0, reference)
        subject_count = xp.sum(weights, axis=(1, 2))
        divisors = xp.clip(subject_count, min=1.0)[:, None]
        fractions = weights / divisors[..., None]
        means, magnitudes, centered = {}, {}, {}
        for block, table in blocks.items():
            values = xp.reshape(xp.take(table, indices, axis=0), (*rows.shape, table.shape[1]))
            values -= (initial_means := fractions @ values)
            # A second pass removes the rounding error of a large mean.
            values -= (correction := fractions @ values)
            if row_counts.min() < 1 or row_counts.max() > 1:
                values *= xp.sqrt(weights.mT)
            centered[block], means[block] = values, (initial_means + correction)[:, 0, :]
            mean_squares = sum_squares(values, 1) / divisors
            magnitudes[block] = compute_squared_magnitudes(means[block], mean_squares)
        return cls(subject_count, means, magnitudes, centered, row_counts)

    @classmethod
    def from_centered_blocks(cls, blocks: Mapping[Block, Floats]) -> Self:
        """Return preprocessed samples that have each subject once. They cannot be scaled again."""
        shape = next(iter(blocks.values())).shape[:2]
        return cls(np.full(shape[0], float(shape[1])), {}, {}, blocks, np.ones(shape, np.intp))

    @cached_property
    def _divisors(self) -> Array:
        xp, counts = get_namespace(self.subject_count), self.subject_count[:, None]
        return xp.where(counts > 2, counts - 1, 1.0)

    def expand_rows(self, block: Block, index: int) -> Floats:
        """Return the unweighted rows of `block` in one NumPy resample, repeated by their counts."""
        counts = self.row_counts[index]
        values = self.blocks[block][index] / np.sqrt(np.maximum(counts, 1))[:, None]
        return np.repeat(values, counts, axis=0)

    def compute_covariance(self, a: Block, b: Block) -> Array:
        if self.blocks[a].shape[2] > self.blocks[b].shape[2]:  # BLAS is faster when transposed
            return self.compute_covariance(b, a).mT
        return self.blocks[a].mT @ self.blocks[b] / self._divisors[..., None]

    def compute_variances(self, block: Block) -> Array:
        return sum_squares(self.blocks[block], 1) / self._divisors

    def select_blocks(self, *blocks: Block) -> Self:
        return replace(self, blocks={block: self.blocks[block] for block in blocks})

    def map_block(self, block: Block, linear_map: LinearMap) -> Self:
        return replace(self, blocks={**self.blocks, block: linear_map(self.blocks.__getitem__)})

    def scale_block_in_place(self, block: Block, scale_factors: Array) -> Self:
        values = self.blocks[block]
        values *= scale_factors[:, None, :]
        return self

    def subtract_prediction(self, block: Block, predictors: Block, coefficients: Array) -> Self:
        values = self.blocks[block]
        values -= self.blocks[predictors] @ coefficients
        return self

    def rotate_block(
        self, block: Block, pca: float | None = None, is_regularized: bool = False
    ) -> tuple[Self, PrincipalAxes]:
        values = self.blocks[block]
        if values.shape[2] <= values.shape[1]:
            axes = compute_principal_axes(self.compute_covariance(block, block), pca)
            return self.project_block(block, axes.factors[0], output_block=block), axes
        xp = get_namespace(values)
        axes = compute_principal_axes(values @ values.mT / self._divisors[..., None], pca)
        if is_regularized:
            is_precise = axes.variances > CONDITION_TOLERANCE * axes.variances[:, :1]
            is_imprecise = 2 * count_true(is_precise) <= axes.rank
            axes = replace(axes, is_ill_conditioned=axes.is_ill_conditioned & is_imprecise)
        left_vectors, squares = axes.factors[0], (axes.variances * self._divisors)[:, None, :]
        duals = left_vectors * compute_inverse_sqrt(squares, squares > 0)
        sample = replace(self, blocks={**self.blocks, block: left_vectors * xp.sqrt(squares)})
        return sample, replace(axes, factors=(values.mT, duals))

    def decorrelate_block(self, block: Block) -> tuple[Self, PrincipalAxes]:
        _, row_count, column_count = self.blocks[block].shape
        if column_count >= row_count or not (
            axes := compute_whitening_axes(self.compute_covariance(block, block))
        ):
            return self.rotate_block(block)
        return self.project_block(block, axes.factors[0], output_block=block), axes
