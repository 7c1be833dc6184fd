"""Samples stored as batches of second moments, which is the fast storage for tall data."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from covary.backend.arrays import Array, get_namespace
from covary.linalg.principal_axes import (
    PrincipalAxes,
    compute_principal_axes,
    compute_whitening_axes,
)
from covary.samples.protocol import Block, LinearMap, SampleBatch

type _Covariances = Mapping[tuple[Block, Block], Array]


class _MappedCovariances(Mapping[tuple[Block, Block], Array]):
    """The covariances after `block` is set to `linear_map`, each computed when it is first read.

    Most are never read: whitening a view, for example, does not require its whitened covariance.
    `compute_block_covariance` replaces applying the map to both sides, where that is slower.
    """

    def __init__(
        self,
        source: _Covariances,
        block: Block,
        linear_map: LinearMap,
        compute_block_covariance: Callable[[], Array] | None = None,
    ) -> None:
        self._source, self._block, self._linear_map = source, block, linear_map
        self._compute_block_covariance = compute_block_covariance
        is_mapped = isinstance(source, _MappedCovariances)
        blocks = source._blocks if is_mapped else (a for a, _ in source)  # type: ignore[attr-defined]
        self._blocks: dict[Block, None] = dict.fromkeys([*blocks, block])
        self._products: dict[Block, Array] = {}
        self._block_covariance: Array = None

    def _multiply(self, other: Block) -> Array:
        """Return the covariances of the source's block `other` with the new block."""
        if other not in self._products:
            self._products[other] = self._linear_map(lambda name: self._source[other, name])
        return self._products[other]

    def __getitem__(self, pair: tuple[Block, Block]) -> Array:
        if self._block not in pair:
            return self._source[pair]
        if pair[0] != pair[1]:
            return self._multiply(pair[0]) if pair[1] == self._block else self._multiply(pair[1]).mT
        if self._block_covariance is None:
            self._block_covariance = (
                self._compute_block_covariance()
                if self._compute_block_covariance
                else self._linear_map(lambda name: self._multiply(name).mT)
            )
        return self._block_covariance

    def __iter__(self) -> Iterator[tuple[Block, Block]]:
        return ((a, b) for a in self._blocks for b in self._blocks)

    def __len__(self) -> int:
        return len(self._blocks) ** 2

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def _scale_covariance(covariance: Array, scale_factors: Array) -> Array:
    scaled = covariance * scale_factors[..., None, :]
    scaled *= scale_factors[..., None]
    return scaled


def _compute_residual_covariance(
    covariance: Array, cross_covariance: Array, predictor_covariance: Array, coefficients: Array
) -> Array:
    """Return C + B′H + H′B by one product, where H is half of the predictors' covariance times B,
    minus `cross_covariance` (predictors, outcomes). An error in B has only a second-order effect.
    """
    xp = get_namespace(covariance)
    halves = predictor_covariance @ coefficients / 2 - cross_covariance
    factors = [xp.broadcast_to(coefficients, halves.shape), halves]
    residual = xp.concat(factors, axis=-2).mT @ xp.concat(factors[::-1], axis=-2)
    residual += covariance
    return residual


@dataclass(frozen=True)
class MomentSample(SampleBatch):
    """The covariances between all pairs of blocks, for one sample or a batch."""

    subject_count: Array
    means: Mapping[Block, Array]
    squared_magnitudes: Mapping[Block, Array]
    covariances: _Covariances

    def compute_covariance(self, a: Block, b: Block) -> Array:
        return self.covariances[a, b]

    def compute_variances(self, block: Block) -> Array:
        covariance = self.covariances[block, block]
        return get_namespace(covariance).linalg.diagonal(covariance)

    def select_blocks(self, *blocks: Block) -> Self:
        return replace(
            self, covariances={(a, b): self.covariances[a, b] for a in blocks for b in blocks}
        )

    def select_resample(self, index: int) -> "MomentSample":
        """Return the covariances of one sample of a batch."""
        pairs = {pair: values[index] for pair, values in self.covariances.items()}
        return MomentSample(self.subject_count[index], {}, {}, pairs)

    def map_block(self, block: Block, linear_map: LinearMap) -> Self:
        return replace(self, covariances=_MappedCovariances(self.covariances, block, linear_map))

    def _evaluate_step[T](self, block: Block, step: Callable[..., T], *arguments: Any) -> T:
        """Return `step(*arguments)`, a pure function of `block` that a subclass may cache."""
        return step(*arguments)

    def scale_block(self, block: Block, scale_factors: Array) -> Self:
        covariances = _MappedCovariances(
            self.covariances,
            block,
            lambda get: get(block) * scale_factors[..., None, :],
            lambda: self._evaluate_step(
                block, _scale_covariance, self.covariances[block, block], scale_factors
            ),
        )
        return replace(self, covariances=covariances)

    def subtract_prediction(self, block: Block, predictors: Block, coefficients: Array) -> Self:
        pairs = ((block, block), (predictors, block), (predictors, predictors))
        covariances = _MappedCovariances(
            self.covariances,
            block,
            lambda get: get(block) - get(predictors) @ coefficients,
            lambda: self._evaluate_step(
                block, _compute_residual_covariance, *map(self.covariances.get, pairs), coefficients
            ),
        )
        return replace(self, covariances=covariances)

    def rotate_block(
        self, block: Block, pca: float | None = None, is_regularized: bool = False
    ) -> tuple[Self, PrincipalAxes]:
        axes = self._evaluate_step(
            block, compute_principal_axes, self.covariances[block, block], pca
        )
        return self.project_block(block, axes.factors[0], output_block=block), axes

    def decorrelate_block(self, block: Block) -> tuple[Self, PrincipalAxes]:
        axes = self._evaluate_step(block, compute_whitening_axes, self.covariances[block, block])
        if axes is None:
            return self.rotate_block(block)
        return self.project_block(block, axes.factors[0], output_block=block), axes
