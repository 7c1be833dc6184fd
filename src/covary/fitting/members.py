"""Align and average the members of an ensemble."""

from collections.abc import Mapping, Sequence

import numpy as np

from covary.backend.arrays import Floats, compute_inverse_sqrt, pad_modes
from covary.fitting.mode_arrays import VARIATES
from covary.fitting.spectral import Decomposition
from covary.resampling.splits import FoldSampler
from covary.solvers.mode_matching import solve_procrustes


def round_to_repeats(batch_size: int, folds: FoldSampler) -> int:
    """Return a batch size of whole pairs of repeats, which share moments, if memory allows it."""
    pair_size = 2 * folds.fold_count
    if 2 * batch_size < pair_size:
        return batch_size
    return pair_size * max(1, batch_size // pair_size)


class MemberAverager:
    """Rotates the members' weights towards those of a single fit, and averages them."""

    def __init__(self, full_fit: Decomposition) -> None:
        self._features, self.mode_count = full_fit.prepared.features, max(1, int(full_fit.rank))
        self._targets = {}
        for view, coefficients in full_fit.get_leading_coefficients(self.mode_count).items():
            weights = full_fit.prepared.views[view].axes.map_to_features(coefficients)
            block = (view, VARIATES)
            sample = self._features.select_blocks(view).project_block(view, weights, block)
            self._targets[view] = sample.compute_covariance(view, block)

    def sum_aligned(self, member_weights: Mapping[str, Floats]) -> dict[str, Floats]:
        """Return by view the sum of the rotated (members, features, modes) weights.

        Weights stay in each member's standard units. In the original units, a member that left an
        outlier out would weigh that feature far more than the others do.
        """
        return {
            view: np.sum(weights @ solve_procrustes(weights.mT @ self._targets[view]), axis=0)
            for view, weights in member_weights.items()
        }

    def compute_mean_weights(
        self, sums: Sequence[Mapping[str, Floats]], mode_count: int
    ) -> dict[str, Floats]:
        """Return by view the features x `mode_count` weights of variates with variance 1."""
        weights = {}
        for view in self._targets:
            summed_weights = pad_modes(np.sum([part[view] for part in sums], axis=0), mode_count)
            variances = (
                self._features.select_blocks(view)
                .project_block(view, summed_weights, view)
                .compute_variances(view)
            )
            weights[view] = summed_weights * compute_inverse_sqrt(variances, variances > 0)
        return weights
