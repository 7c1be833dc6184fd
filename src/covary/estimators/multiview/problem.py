"""The input of a multiview solver, on rows or on second moments."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from covary.backend.arrays import Floats, compute_inverse_sqrt
from covary.data.connections import ConnectionGraph
from covary.linalg.principal_axes import RANK_TOLERANCE
from covary.preprocessing.pipeline import ViewTransform
from covary.samples.moments import MomentSample
from covary.samples.protocol import SampleBatch
from covary.samples.row_batches import RowBatch
from covary.samples.rows import RowSample
from covary.solvers.mode_matching import normalize_columns
from covary.solvers.multiview.deflation import MultiviewSolution
from covary.solvers.multiview.fixed_point import (
    build_block_slices,
    compress_rows,
)


@dataclass(frozen=True)
class MultiviewProblem:
    """One sample, or a batch, as the input of a solver, which identifies views by index."""

    sample: SampleBatch
    views: Mapping[str, ViewTransform]
    shrinkages: list[Any]
    graph: ConnectionGraph
    structures: Any
    mode_count: int
    tolerance: float
    guide_covariances: Sequence[Floats] = ()
    """For each view with a guide, the covariances of its axes with the whitened guide."""

    @property
    def tables(self) -> list[Floats]:
        """For each view, (..., subjects, axes)."""
        assert isinstance(self.sample, RowSample | RowBatch)
        return [self.sample.blocks[view] for view in self.views]

    @property
    def variances(self) -> list[Floats]:
        """For each view, the variances of its axes."""
        return [view.axes.variances for view in self.views.values()]

    def compute_covariances(self) -> dict[tuple[int, int], Floats]:
        """Return the cross-covariance of the axes for each connected pair of view indices."""
        pairs = zip(self.graph.index_pairs, self.graph.pairs, strict=True)
        return {indices: self.sample.compute_covariance(*pair) for indices, pair in pairs}

    def factor_covariance(self) -> list[Floats]:
        """Return for each view (..., rows, axes), whose cross-products are the covariances."""
        if not isinstance(self.sample, MomentSample):
            divisors = np.sqrt(np.maximum(1, self.sample.subject_count - 1))[..., None, None]
            return [table / divisors for table in compress_rows(self.tables)]
        blocks = [[self.sample.compute_covariance(a, b) for b in self.views] for a in self.views]
        covariance = np.block(blocks)
        variances = np.linalg.diagonal(covariance)[..., None, :]
        scales = compute_inverse_sqrt(variances, variances > 0)
        values, vectors = np.linalg.eigh(covariance * scales * scales.mT)
        roots = np.sqrt(np.where(values > RANK_TOLERANCE * values[..., -1:], values, 0))
        factor = roots[..., None] * vectors.mT * (variances * scales)
        return [factor[..., s] for s in build_block_slices([x.shape[-1] for x in blocks[0]])]

    def align_signs(self, modes: MultiviewSolution) -> MultiviewSolution:
        """Flip each view's weights so that connected variates correlate positively, where
        possible.
        """
        sample, weights = self.sample.select_blocks(*self.views), modes.weights
        *batch_shape, _, mode_count = weights[0].shape
        correlations = np.zeros((*batch_shape, mode_count, len(weights), len(weights)))
        if isinstance(sample, RowSample):
            units = [
                normalize_columns(table @ w) for table, w in zip(self.tables, weights, strict=True)
            ]
            for i, j in self.graph.index_pairs:
                correlations[:, j, i] = np.vecdot(units[i].T, units[j].T)
        else:
            pairs = zip(self.variances, weights, strict=True)
            deviations = [np.sqrt(np.vecdot(v[..., None, :], w.mT**2)) for v, w in pairs]
            for (i, j), covariance in self.compute_covariances().items():
                products = np.vecdot(weights[i].mT @ covariance, weights[j].mT)
                correlations[..., j, i] = products / (deviations[i] * deviations[j] + 1e-300)
        signs = np.where(np.linalg.eigh(correlations)[1][..., -1] < 0, -1, 1)
        return modes._replace(weights=[w * signs[..., None, :, i] for i, w in enumerate(weights)])
