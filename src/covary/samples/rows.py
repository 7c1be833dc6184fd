"""A sample stored as rows, for views that are wide or too ill-conditioned for second moments."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from covary.backend.arrays import Array, compute_inverse_sqrt, get_namespace, sum_rows, sum_squares
from covary.linalg.column_chunks import split_columns
from covary.linalg.principal_axes import (
    CONDITION_TOLERANCE,
    PrincipalAxes,
    compute_principal_axes,
    select_leading_axes,
)
from covary.samples.protocol import Block, LinearMap, SampleBatch, compute_squared_magnitudes

_MIN_COMPRESSED_RATIO = 10
"""With this many rows per column, compressing the rows is faster than their SVD."""
_MAX_SQUARED_MEAN = 1e3
"""Beyond this multiple of the variance, a second pass removes the mean's rounding error."""


@dataclass(frozen=True)
class RowSample(SampleBatch):
    """Centred blocks, each of shape (subjects, columns)."""

    subject_count: Array
    means: Mapping[Block, Array]
    squared_magnitudes: Mapping[Block, Array]
    blocks: Mapping[Block, Array]
    _square_sums: dict[Block, tuple[Array, Array]] = field(default_factory=dict, repr=False)
    """By original block, its array and its columns' sums of squares. Derived samples share this."""

    @classmethod
    def from_blocks(cls, blocks: Mapping[Block, Array]) -> Self:
        """Return a sample of centred copies of `blocks`."""
        means, sizes, centered, cache = {}, {}, {}, {}
        for block, values in blocks.items():
            xp, row_count = get_namespace(values), values.shape[0]
            means[block] = sum_rows(values) / row_count
            centered[block] = values - means[block]
            squares = sum_squares(centered[block], 0)
            if bool(xp.any(means[block] ** 2 > _MAX_SQUARED_MEAN / row_count * squares)):
                correction = sum_rows(centered[block]) / row_count
                centered[block] -= correction
                means[block], squares = means[block] + correction, sum_squares(centered[block], 0)
            cache[block] = centered[block], squares
            sizes[block] = compute_squared_magnitudes(means[block], squares / row_count)
        subject_count = xp.asarray(float(row_count), device=values.device)
        return cls(subject_count, means, sizes, centered, cache)

    @property
    def _divisor(self) -> float:
        return max(1.0, float(self.subject_count) - 1)

    def compute_covariance(self, a: Block, b: Block) -> Array:
        if self.blocks[a].shape[1] > self.blocks[b].shape[1]:  # BLAS is faster when transposed
            return self.compute_covariance(b, a).mT
        return self.blocks[a].mT @ self.blocks[b] / self._divisor

    def compute_variances(self, block: Block) -> Array:
        values, squares = self._square_sums.get(block, (None, None))
        if values is not self.blocks[block]:
            squares = sum_squares(self.blocks[block], 0)
        return squares / self._divisor

    def select_blocks(self, *blocks: Block) -> Self:
        return replace(self, blocks={block: self.blocks[block] for block in blocks})

    def map_block(self, block: Block, linear_map: LinearMap) -> Self:
        return replace(self, blocks={**self.blocks, block: linear_map(self.blocks.__getitem__)})

    def scale_block_in_place(self, block: Block, scale_factors: Array) -> Self:
        self.blocks[block][...] *= scale_factors
        values, squares = self._square_sums.pop(block, (None, None))
        if values is self.blocks[block]:
            self._square_sums[block] = values, squares * scale_factors * scale_factors
        return self

    def subtract_prediction(self, block: Block, predictors: Block, coefficients: Array) -> Self:
        values = self.blocks[block]
        for columns in split_columns(*values.shape):
            values[:, columns] -= self.blocks[predictors] @ coefficients[:, columns]
        self._square_sums.pop(block, None)
        return self

    def rotate_block(
        self, block: Block, pca: float | None = None, is_regularized: bool = False
    ) -> tuple[Self, PrincipalAxes]:
        values = self.blocks[block]
        xp, is_wide = get_namespace(values), values.shape[1] > values.shape[0]
        gram = values @ values.mT if is_wide else values.mT @ values
        axes = compute_principal_axes(gram / self._divisor, pca)
        median_variance = axes.variances[axes.variances.shape[0] // 2]
        if (
            is_wide
            and is_regularized
            and bool(median_variance > CONDITION_TOLERANCE * axes.variances[0])
        ):
            axes = replace(axes, is_ill_conditioned=xp.zeros_like(axes.is_ill_conditioned))
        if bool(axes.is_ill_conditioned):
            is_tall = values.shape[0] >= _MIN_COMPRESSED_RATIO * values.shape[1]
            factor = _compress_rows(values, gram) if is_tall else values
            _, singular_values, right_vectors = xp.linalg.svd(factor, full_matrices=False)
            axes = select_leading_axes(singular_values**2 / self._divisor, right_vectors.mT, pca)
            axes = replace(axes, is_ill_conditioned=xp.zeros_like(axes.is_ill_conditioned))
            scores = values @ axes.factors[0]
        elif is_wide:
            left_vectors, squares = axes.factors[0], axes.variances * self._divisor
            axes = replace(
                axes, factors=(values.mT, left_vectors * compute_inverse_sqrt(squares, squares > 0))
            )
            scores = left_vectors * xp.sqrt(squares)
        else:
            scores = values @ axes.factors[0]
        return replace(self, blocks={**self.blocks, block: scores}), axes


def _compress_rows(values: Array, gram: Array) -> Array:
    """Return a square matrix with the singular values and right vectors of `values`.

    On the eigenvectors of `gram`, the columns are nearly orthogonal. Their correlations are
    therefore precise, even where `gram` is not, and give a factor as precise as that of QR.
    """
    xp = get_namespace(values)
    rotation = xp.linalg.eigh(gram)[1]
    scores = values @ rotation
    products = scores.mT @ scores
    squares = xp.linalg.diagonal(products)
    inverse_norms = compute_inverse_sqrt(squares, squares > 0)
    eigenvalues, vectors = xp.linalg.eigh(products * inverse_norms * inverse_norms[:, None])
    return (xp.sqrt(xp.abs(eigenvalues))[:, None] * vectors.mT * xp.sqrt(squares)) @ rotation.mT


def compute_principal_components(
    table: Array, pca: float | None = None, is_regularized: bool = False
) -> tuple[Array, PrincipalAxes]:
    """Return the scores and axes of `table`. For the options, see `SampleBatch.rotate_block`."""
    sample, axes = RowSample.from_blocks({"table": table}).rotate_block(
        "table", pca, is_regularized
    )
    return sample.blocks["table"], axes
