"""The test of a contrast: the model's map and the GLM's map under surrogate regressors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from covary.backend.arrays import Floats
from covary.core.scheme_names import Surrogate
from covary.execution import choose_batch_size, run_resamples
from covary.execution.reducers import ListReducer
from covary.fmri.glm import Glm
from covary.fmri.neighborhoods import VOXEL_CHUNK_SIZE, Neighborhoods
from covary.fmri.significance.nulls import (
    NullBatch,
    TestedMap,
    estimate_scale_error,
    summarize_null_maps,
)
from covary.linalg.column_chunks import Float32Array

NULL_POOL_SIZE = 1_000_000
"""The default number of null values, pooled over voxels, for uncorrected p-values."""
_PILOT_COUNT = 64
"""The number of surrogates that estimate the standard error of the null's scale."""


class ContrastFit(NamedTuple):
    """The solution of an activation model for one contrast."""

    statistic: Floats
    weights: Floats
    """The weight of each series in each voxel's neighbourhood, as (voxels, series)."""
    compute_null: Callable[[Floats, Float32Array, range, int], NullBatch]
    """Compute the null statistics of one batch.

    The arguments are the surrogate regressors, their products with the residuals, the surrogate
    indices, and the sampling stride.
    """


@dataclass(frozen=True)
class SurrogateTest:
    """The surrogates of one contrast's `regressors`, which are by run."""

    glm: Glm
    neighborhoods: Neighborhoods
    regressors: list[Floats]
    scheme: Surrogate
    seed: int

    def compute_maps(
        self, contrast_fit: ContrastFit, surrogate_count: int, pool_size: int, n_jobs: int | None
    ) -> tuple[TestedMap, TestedMap]:
        """Return the model's map and the single-voxel GLM's map, with their p-values."""
        glm = self.glm
        nulls = self._sample_nulls(contrast_fit, surrogate_count, pool_size, n_jobs)
        effects = glm.compute_effects(self.regressors)
        glm_statistics = glm.compute_statistics(effects, in_residual_space=False)[:, 0]
        noise = self._compute_autocorrelations(), glm.residual_dof, self._estimate_scale_error()
        model_map, glm_map = (
            TestedMap.from_null_batches(statistics, batches, *noise, self.seed)
            for statistics, batches in zip(
                (contrast_fit.statistic, glm_statistics), nulls, strict=True
            )
        )
        return model_map, glm_map

    def _sample_nulls(
        self, contrast_fit: ContrastFit, surrogate_count: int, pool_size: int, n_jobs: int | None
    ) -> list[list[NullBatch]]:
        """Return the batches of the model's null, and those of the GLM's."""
        glm, regressors, scheme, seed = self.glm, self.regressors, self.scheme, self.seed
        (voxel_count, volume_count), regressor_count = glm.residuals.shape, regressors[0].shape[1]
        model_stride, glm_stride = (
            max(1, voxel_count * surrogate_count // size) for size in (pool_size, NULL_POOL_SIZE)
        )

        def compute_batch(batch: range) -> list[tuple[Any, ...]]:
            surrogates = glm.generate_surrogates(regressors, scheme, seed, batch)
            products = glm.multiply_residuals(surrogates)
            glm_maps = glm.compute_statistics(products, in_residual_space=True)
            glm_null = summarize_null_maps(glm_maps, batch, glm_stride)
            model_null = contrast_fit.compute_null(surrogates, products, batch, model_stride)
            return [tuple(model_null), tuple(glm_null)]  # a checkpoint stores built-in types

        bytes_per_surrogate = 4 * regressor_count * max(voxel_count, 8 * volume_count)
        batch_size = max(8, choose_batch_size(bytes_per_surrogate, 64))
        outputs = run_resamples(
            compute_batch, ListReducer(), surrogate_count, batch_size, n_jobs, "Surrogates"
        )
        return [
            [NullBatch(*fields) for fields in batches] for batches in zip(*outputs, strict=True)
        ]

    def _estimate_scale_error(self) -> float:
        glm, batch = self.glm, range(_PILOT_COUNT)
        surrogates = glm.generate_surrogates(self.regressors, self.scheme, self.seed, batch)[
            ..., :1
        ]
        maps = glm.compute_statistics(glm.multiply_residuals(surrogates), in_residual_space=True)
        return estimate_scale_error(surrogates[..., 0], maps)

    def _compute_autocorrelations(self) -> Floats:
        """Return (voxels, 2): each voxel's autocorrelation, and its neighbourhood's mean."""
        autocorrelations = self.glm.compute_autocorrelations()

        def average_neighbors(voxels: range) -> Floats:
            neighbor_indices = self.neighborhoods.get_neighbor_indices(voxels)
            return np.mean(autocorrelations[neighbor_indices], axis=1, where=neighbor_indices >= 0)

        means = [
            average_neighbors(range(start, start + VOXEL_CHUNK_SIZE))
            for start in range(0, len(autocorrelations), VOXEL_CHUNK_SIZE)
        ]
        return np.column_stack([autocorrelations, np.concatenate(means)])
