"""p-values of a map, from the same fit to surrogate data."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from covary.backend.arrays import Floats
from covary.nulls.distribution import NullDistribution

_SCALE_VARIANCE_FACTOR = 7.0
"""The tail of the null is less precise than its mean. This factor was set by simulation."""


class NullBatch(NamedTuple):
    """The null statistics of one batch of surrogates."""

    max_statistics: Floats
    """(batch,): the maximum |F| of each surrogate map."""
    sampled_statistics: NDArray[np.float32]
    """(voxels, samples): a systematic sample of |F|, padded with NaN."""


def summarize_null_maps(maps: Floats, batch: range, stride: int) -> NullBatch:
    """Reduce `maps` (voxels, batch) to the maxima and the sample that the local solver keeps."""
    magnitudes = np.abs(maps)
    start_indices = -(batch.start + np.arange(len(maps))) % stride
    indices = start_indices[:, None] + np.arange(0, len(batch), stride)
    sample = np.take_along_axis(magnitudes, np.minimum(indices, len(batch) - 1), axis=1)
    return NullBatch(
        magnitudes.max(axis=0), np.where(indices < len(batch), sample, np.nan).astype(np.float32)
    )


def estimate_scale_error(surrogates: Floats, statistics: Floats) -> float:
    """Return the standard error of the logarithm of the null's scale.

    `surrogates` is (count, cosines), with rows of unit length, and `statistics` is (voxels, count):
    their GLM F maps. The surrogates of a block design span only a few dimensions, so the null is
    estimated from that many independent noise maps. The fewer independent voxels those maps have,
    the more their mean F varies, and the further the null's scale can be from the true one.
    """
    squared_cosines = (surrogates @ surrogates.T)[np.triu_indices(len(surrogates), 1)] ** 2
    dimension_count = 1 / squared_cosines.mean()
    map_means = np.abs(statistics).mean(axis=0, dtype=float)
    relative_variance = map_means.var(ddof=1) / (map_means.mean() ** 2 + 1e-300)
    return float(np.sqrt(_SCALE_VARIANCE_FACTOR * relative_variance / max(dimension_count - 1, 1)))


@dataclass(frozen=True, eq=False)
class TestedMap:
    """The statistic and p-values of each voxel, and the null distribution of the maximum."""

    __test__ = False  # prevents collection by pytest

    statistic: Floats
    """F, with the sign of the effect."""
    p: Floats
    """Two-sided, and not corrected."""
    p_fwe: Floats
    """Corrected for all voxels of the mask."""
    null_maxima: Floats

    @classmethod
    def from_null_batches(
        cls,
        statistic: Floats,
        batches: Sequence[NullBatch],
        autocorrelations: Floats,
        residual_dof: int,
        scale_error: float,
        seed: int,
    ) -> "TestedMap":
        """Compute the p-values of `statistic` from the batches of its null distribution.

        `autocorrelations` is (voxels, 2): that of each voxel, and the mean of its neighbourhood.
        Each null value is multiplied by a lognormal factor with the SD `scale_error`, so that the
        p-values allow for the error of the null's scale, as a t-test does for that of a variance.
        """
        maxima = np.concatenate([batch.max_statistics for batch in batches])
        magnitudes = np.abs(statistic)
        values = np.hstack([batch.sampled_statistics for batch in batches])
        scales = _estimate_null_scales(values, autocorrelations, residual_dof)
        pooled_null = (values / scales[:, None])[~np.isnan(values)]
        rng = np.random.default_rng(seed)
        maxima = maxima * rng.lognormal(0, scale_error, len(maxima))
        pooled_null = pooled_null * rng.lognormal(0, scale_error, len(pooled_null))
        corrected = NullDistribution(magnitudes, maxima).compute_p_values()
        uncorrected = NullDistribution(magnitudes / scales, pooled_null).compute_p_values()
        return cls(statistic, np.minimum(uncorrected, corrected), corrected, maxima)

    def compute_threshold(self, alpha: float = 0.05) -> float:
        """Return the |F| above which the corrected p is below `alpha`, or infinity if none is."""
        max_exceedances = int(np.ceil(alpha * (1 + len(self.null_maxima)) - 1e-9)) - 2
        return (
            float(np.sort(self.null_maxima)[::-1][max_exceedances])
            if max_exceedances >= 0
            else np.inf
        )


def _estimate_null_scales(
    values: NDArray[np.float32], autocorrelations: Floats, residual_dof: int
) -> Floats:
    """Return the relative scale of each voxel's null distribution, so that all can be pooled.

    One filter prewhitens all voxels, so those with more autocorrelated noise keep a wider null. A
    voxel's null sample is too noisy to estimate that. Its autocorrelation predicts the scale
    better, to the extent that it differs between voxels by more than sampling error.
    """
    rows, observed_values = np.nonzero(~np.isnan(values))[0], values[~np.isnan(values)]
    centered = autocorrelations - autocorrelations.mean(axis=0)
    reliability = max(0.0, 1 - 1 / (residual_dof * centered[:, 0].var() + 1e-300))
    if not (reliability and len(observed_values) and observed_values.any()):
        return np.ones(len(values))
    coefficients = np.linalg.lstsq(centered[rows], observed_values / observed_values.mean() - 1)[0]
    return np.exp(np.clip(reliability * centered @ coefficients, -2, 2))
