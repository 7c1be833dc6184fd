"""Geweke's measure of Granger causality, and its values under sign flips of the forecast errors."""

from itertools import pairwise

import numpy as np

from covary.backend.arrays import Floats
from covary.nulls.leverage import adjust_for_leverage
from covary.nulls.statistics.protocol import NullStatistic
from covary.resampling.permutations import ResamplingScheme


def compute_geweke_measure(correlations: Floats) -> float:
    """Return -Σ ln(1 - r²) for the partial canonical `correlations`."""
    return float(-np.log1p(-np.minimum(correlations**2, 1 - 1e-15)).sum())


class GewekeStatistic(NullStatistic):
    """The measure from one source to each target. One product applies the flips to all targets.

    The bases are orthonormal, and those of the source's past and the targets are orthogonal to
    `nuisance_basis`.
    """

    def __init__(
        self,
        nuisance_basis: Floats,
        source_basis: Floats,
        target_bases: list[Floats],
        sign_flips: ResamplingScheme,
    ) -> None:
        self.resampling_scheme, self._nuisance_rank = sign_flips, nuisance_basis.shape[1]
        self.observed = np.array(
            [compute_geweke_measure(np.linalg.svdvals(source_basis.T @ b)) for b in target_bases]
        )
        rows = np.arange(len(nuisance_basis))
        residuals = [adjust_for_leverage(basis, nuisance_basis, rows) for basis in target_bases]
        self._scatters = [table.T @ table for table in residuals]
        self._bounds = np.cumsum([0, *map(len, self._scatters)])
        predictors = np.hstack([nuisance_basis, source_basis])
        self._multiply = sign_flips.build_cross_products(
            predictors, np.hstack(residuals), np.float32
        )
        product_bytes = 8 * int(self._bounds[-1]) * predictors.shape[1]
        self.batch_size = sign_flips.choose_batch_size(product_bytes, len(rows))

    def compute_batch(self, batch: range) -> Floats:
        products, statistics = self._multiply(self.resampling_scheme.draw_transforms(batch)), []
        for scatter, (start, stop) in zip(self._scatters, pairwise(self._bounds), strict=True):
            nuisance, source = np.split(
                products[:, start:stop].astype(float), [self._nuisance_rank], -1
            )
            restricted_scatter = scatter - nuisance @ nuisance.mT
            full_scatter = restricted_scatter - source @ source.mT
            statistics.append(
                np.linalg.slogdet(restricted_scatter)[1] - np.linalg.slogdet(full_scatter)[1]
            )
        return np.column_stack(statistics)
