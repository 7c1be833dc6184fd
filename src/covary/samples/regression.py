"""Standardising, regression and correlation between the blocks of a sample."""

from dataclasses import dataclass

import numpy as np

from covary.backend.arrays import Array, compute_inverse_sqrt, get_namespace
from covary.linalg.principal_axes import CONDITION_TOLERANCE
from covary.linalg.regression import VARIANCE_TOLERANCE
from covary.samples.protocol import Block, SampleBatch


def compute_scale_factors(sample: SampleBatch, block: Block) -> tuple[Array, Array]:
    """Return each column's 1 / SD (0 if constant), and whether the block is ill-conditioned."""
    variances, magnitudes = sample.compute_variances(block), sample.squared_magnitudes[block]
    is_nonconstant = variances > VARIANCE_TOLERANCE * magnitudes
    is_ill_conditioned = get_namespace(is_nonconstant).any(
        is_nonconstant & (variances < CONDITION_TOLERANCE * magnitudes), axis=-1
    )
    return compute_inverse_sqrt(variances, is_nonconstant), is_ill_conditioned


@dataclass(frozen=True)
class Regression:
    """Least squares on one block. Collinear predictors get the minimum-norm solution."""

    predictors: Block
    whitener: Array
    """(..., predictors, axes): maps the predictors to uncorrelated columns of variance 1."""
    is_constant: Array
    """(..., predictors): the predictors with zero variance, whose coefficients are zero."""
    rank: Array
    is_ill_conditioned: Array

    @classmethod
    def from_sample(cls, sample: SampleBatch, predictors: Block) -> "Regression":
        """Decompose the predictors once, for any number of outcomes."""
        scale_factors, is_ill_conditioned = compute_scale_factors(sample, predictors)
        _, axes = (
            sample.select_blocks(predictors)
            .scale_block(predictors, scale_factors)
            .decorrelate_block(predictors)
        )
        xp = get_namespace(scale_factors)
        inverse_sds = compute_inverse_sqrt(axes.variances, axes.variances > 0)
        diagonal = xp.eye(inverse_sds.shape[-1], dtype=inverse_sds.dtype, device=inverse_sds.device)
        whitener = scale_factors[..., None] * axes.map_to_features(
            diagonal * inverse_sds[..., None, :]
        )
        return cls(
            predictors,
            whitener,
            scale_factors == 0,
            axes.rank,
            is_ill_conditioned | axes.is_ill_conditioned,
        )

    def compute_coefficients(self, sample: SampleBatch, outcomes: Block) -> Array:
        """Return the coefficients, of shape (..., predictors, outcomes)."""
        return self.whitener @ (
            self.whitener.mT @ sample.compute_covariance(self.predictors, outcomes)
        )

    def residualize_block(self, sample: SampleBatch, outcomes: Block) -> tuple[SampleBatch, Array]:
        """Return `sample` with residuals as `outcomes`, and the coefficients. May overwrite it."""
        coefficients = self.compute_coefficients(sample, outcomes)
        return sample.subtract_prediction(outcomes, self.predictors, coefficients), coefficients


def correlate_blocks(sample: SampleBatch, a: Block, b: Block, a_variances: Array = None) -> Array:
    """Return the correlations (..., columns of `a`, columns of `b`), or 0 for a constant column.

    Pass `a_variances` if they have already been computed.
    """
    variances = sample.compute_variances(a) if a_variances is None else a_variances
    a_factors, b_factors = (
        compute_inverse_sqrt(v, v > 0) for v in (variances, sample.compute_variances(b))
    )
    scaled = a_factors[..., :, None] * sample.compute_covariance(a, b) * b_factors[..., None, :]
    if isinstance(scaled, np.ndarray):  # the standard has no `out`
        return scaled.clip(-1.0, 1.0, out=scaled)
    return get_namespace(scaled).clip(scaled, -1.0, 1.0)
