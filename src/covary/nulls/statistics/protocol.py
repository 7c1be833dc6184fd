"""The interface of a permutation test's statistic."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from math import inf
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from covary.backend.arrays import Floats
from covary.backend.devices import HOST, Device
from covary.core.tags import StatisticKind
from covary.data.views import Views
from covary.fitting.protocol import Fit
from covary.nulls.distribution import (
    DEFAULT_PERMUTATION_COUNT,
    NullDistribution,
    sample_null_distribution,
)
from covary.preprocessing.preprocessed_view import NullSample
from covary.resampling.permutations import ResamplingScheme


class NullStatistic(ABC):
    """A test statistic of a model and its data, which can be evaluated under null transforms."""

    kind: StatisticKind
    name: str
    """The name that `PermutationResult.statistic` reports."""
    resampling_scheme: ResamplingScheme
    observed: Floats
    """(modes,). NaN for a mode that has no valid test."""
    batch_size: int
    default_resample_count, noise_resample_count = DEFAULT_PERMUTATION_COUNT, 200
    """The default number of resamples for the test, and the maximum for the noise level."""
    device: Device = HOST
    """The device of a solver that `compute_batch` runs again."""
    uses_largest_root: bool = False
    """Whether the statistic is the larger of a sum over roots and the rescaled largest root."""
    is_ridge_grid: bool = False
    """Whether mode 1 is tested at several fixed shrinkages instead of the fitted one."""
    as_pls: bool = False
    """Whether the statistic is that of PLS, though the model is another."""
    is_sum_of_squares: bool = False
    """Whether the statistic is the stepwise sum of squares, which has guards on later modes."""

    @abstractmethod
    def compute_batch(self, batch: range) -> Floats:
        """Draw the null transforms of `batch`, and return their statistics: (batch, modes)."""

    def get_observed_statistics(self) -> Floats:
        """Return the observed value of each column of `compute_batch`. The modes come first."""
        return self.observed

    def sample_distribution(
        self, resample_count: int, n_jobs: int | None, label: str, log_distinct_count: float = inf
    ) -> NullDistribution:
        """Evaluate `compute_batch` under `resample_count` null transforms."""
        return sample_null_distribution(
            self.get_observed_statistics(),
            self.compute_batch,
            self.resampling_scheme.select_resamples(resample_count),
            self.batch_size,
            n_jobs,
            label,
            log_distinct_count,
        )

    def correct_p_values(self, p_values: Floats) -> Floats:
        """Return the family-wise p-values of the modes. Steps take their running maximum."""
        return np.maximum.accumulate(p_values)

    def get_noise_statistic(self) -> "NullStatistic":
        """Return the statistic that implements `compute_correlations` for this model."""
        return self

    def compute_correlations(self, batch: range, mode_count: int) -> Floats:
        """Return (batch, modes): the in-sample correlations of fits to the null data."""
        raise NotImplementedError

    def find_single_mode_exceedances(self, batch: range, mode_count: int) -> NDArray[np.bool_]:
        """Return (batch, modes): whether the null exceeds each mode, without the later modes.

        This matters only where noise along a view's strong factor can outrank a real mode.
        """
        return np.zeros((len(batch), mode_count), bool)

    def get_sum_distribution(self, distribution: NullDistribution) -> NullDistribution:
        """Return the sums over each step's roots, given this statistic's `distribution`."""
        return distribution

    def build_rank_statistic(self, mode_count: int) -> "NullStatistic | None":
        """Return a statistic for the rank of the cross-covariance, if this one can overstate it."""
        return None


class SpectralSolver(Protocol):
    """What the stepwise statistic requires of a model."""

    def solve_complete(self, data: Views) -> Fit:
        """Solve all subjects on their rows, with coefficients that span both views."""


class ObjectiveSolver(Protocol):
    """What the objective statistic requires of a model."""

    statistic_name: str
    statistic_score: tuple[str, str] | None
    """The array of `score_batch` that equals the statistic in the training subjects, if any."""

    def get_default_permutation_count(self) -> int:
        """Return the default number of null transforms."""

    def build_objective_solver(self, data: Views) -> Callable[[Sequence[NullSample]], Floats]:
        """Return a function from null samples of `data` to mode 1's objectives, (samples,)."""
