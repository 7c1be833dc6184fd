"""The interface of a batch of samples, which is independent of its storage."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from typing import Self

from covary.backend.arrays import Array, get_namespace
from covary.linalg.principal_axes import PrincipalAxes
from covary.linalg.regression import VARIANCE_TOLERANCE

type Block = Hashable
"""The name of a set of columns: a view, its confounds, or its variates."""
type LinearMap = Callable[[Callable[[Block], Array]], Array]
"""New columns as a linear function of blocks, such as `lambda get: get("x") @ weights`."""

_RELATIVE_ROUNDING_ERROR = 8 * 2.0**-52


def compute_squared_magnitudes(means: Array, mean_squares: Array) -> Array:
    """Return the scale against which variances are tested, including the means' rounding error."""
    return get_namespace(means).maximum(
        mean_squares, (_RELATIVE_ROUNDING_ERROR * means) ** 2 / VARIANCE_TOLERANCE
    )


class SampleBatch(ABC):
    """Centred blocks of columns on the same subjects. Covariances divide by n - 1."""

    subject_count: Array
    """(...): the number of subjects."""
    means: Mapping[Block, Array]
    """The means of the original blocks."""
    squared_magnitudes: Mapping[Block, Array]
    """The result of `compute_squared_magnitudes` for each original block."""

    @abstractmethod
    def compute_covariance(self, a: Block, b: Block) -> Array:
        """Return (..., columns of `a`, columns of `b`)."""

    @abstractmethod
    def compute_variances(self, block: Block) -> Array:
        """Return (..., columns)."""

    @abstractmethod
    def select_blocks(self, *blocks: Block) -> Self:
        """Return the sample with only `blocks`, so that later steps skip the others."""

    @abstractmethod
    def map_block(self, block: Block, linear_map: LinearMap) -> Self:
        """Return the sample with `block` set to the result of `linear_map`."""

    @abstractmethod
    def rotate_block(
        self, block: Block, pca: float | None = None, is_regularized: bool = False
    ) -> tuple[Self, PrincipalAxes]:
        """Return the sample with `block` replaced by its principal components, and their axes.

        `pca` is a count, a fraction of the variance, or None for all. If the block
        `is_regularized`, nothing divides by its smallest variances, so they may be imprecise.
        """

    def decorrelate_block(self, block: Block) -> tuple[Self, PrincipalAxes]:
        """Like `rotate_block`, but the uncorrelated columns may be on any basis."""
        return self.rotate_block(block)

    def scale_block(self, block: Block, scale_factors: Array) -> Self:
        """Return the sample with the columns of `block` multiplied by `scale_factors`."""
        return self.map_block(block, lambda get: get(block) * scale_factors[..., None, :])

    def scale_block_in_place(self, block: Block, scale_factors: Array) -> Self:
        """Like `scale_block`, but this sample may be overwritten."""
        return self.scale_block(block, scale_factors)

    def subtract_prediction(self, block: Block, predictors: Block, coefficients: Array) -> Self:
        """Subtract `predictors @ coefficients` from `block`. This sample may be overwritten."""
        return self.map_block(block, lambda get: get(block) - get(predictors) @ coefficients)

    def project_block(self, block: Block, weights: Array, output_block: Block) -> Self:
        """Return the sample with `output_block` set to `block @ weights`."""
        return self.map_block(output_block, lambda get: get(block) @ weights)
