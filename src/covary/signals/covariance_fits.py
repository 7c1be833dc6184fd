"""The storage of `fit_batch` for time series, whose samples are joint covariance matrices."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from covary.backend.arrays import Floats, pad_modes
from covary.data.connections import ConnectionGraph
from covary.fitting.engine import FitOptions, Fits, Output
from covary.fitting.linear_outputs import compute_sample_arrays
from covary.fitting.loadings import add_variates
from covary.fitting.mode_arrays import CORRELATION, ModeArrays
from covary.fitting.scoring import HeldOutVariates
from covary.samples.moments import MomentSample
from covary.solvers.pairs import CanonicalPairs, solve_canonical_pairs

VIEWS = ("X", "Y")
CONNECTIONS = ConnectionGraph.from_connections(VIEWS)


class CovarianceDraws(NamedTuple):
    """Stacks (batch, columns, columns), whose first columns are those of the first view."""

    train: Floats
    test: Floats | None = None


@dataclass
class CovarianceSource:
    """Ridge CCA of standardised columns. `FitOptions.mode_count` is required."""

    first_width: int
    shrinkage: float
    connections: ConnectionGraph = CONNECTIONS

    def iterate_fits(self, draws: CovarianceDraws, options: FitOptions) -> Iterator[Fits]:
        """Solve all of `draws` together."""
        assert options.mode_count
        pairs = solve_canonical_pairs(
            draws.train, self.first_width, self.shrinkage, options.mode_count
        )
        yield _CovarianceFits(
            draws, CanonicalPairs(*(pad_modes(x, options.mode_count) for x in pairs))
        )


@dataclass(frozen=True)
class _CovarianceFits(Fits):
    draws: CovarianceDraws
    pairs: CanonicalPairs

    def compute_mode_arrays(self, options: FitOptions) -> ModeArrays:
        weights = dict(zip(VIEWS, self.pairs, strict=False))
        arrays = {CORRELATION: self.pairs.correlations}
        if Output.WEIGHTS in options.outputs:
            arrays |= {("weight", view): values for view, values in weights.items()}
        if Output.LOADINGS in options.outputs:
            sample = add_variates(_split_views(self.draws.train, weights["X"].shape[-2]), weights)
            arrays |= compute_sample_arrays(sample, CONNECTIONS, Output.LOADINGS, {})
        return arrays

    def iterate_test_variates(self) -> Iterator[HeldOutVariates]:
        assert self.draws.test is not None
        yield project_covariances(
            self.draws.test, self.pairs.first_weights, self.pairs.second_weights
        )


def _split_views(covariances: Floats, first_width: int) -> MomentSample:
    """Return the sample of two views. No statistic that is computed from it reads its size."""
    columns = dict(zip(VIEWS, (slice(first_width), slice(first_width, None)), strict=True))
    return MomentSample(
        np.ones(covariances.shape[:-2]),
        {},
        {},
        {(a, b): covariances[..., columns[a], columns[b]] for a in VIEWS for b in VIEWS},
    )


def project_covariances(
    covariances: Floats, x_weights: Floats, y_weights: Floats
) -> HeldOutVariates:
    """Return the variates of test samples, for weights that give a variance of 1 in training."""
    sample = _split_views(covariances, x_weights.shape[-2])
    for view, weights in zip(VIEWS, (x_weights, y_weights), strict=True):
        sample = sample.project_block(view, weights, output_block=view)
    return HeldOutVariates(sample, dict.fromkeys(VIEWS, np.ones(x_weights.shape[-1])), {})
