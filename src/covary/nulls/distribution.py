"""Sample a null distribution, and compute its p-values. Every resampling test uses these."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import exp, inf
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from covary.backend.arrays import Floats
from covary.core.memory import check_memory
from covary.execution import run_resamples
from covary.execution.reducers import Concatenation

ALPHA = 0.05
DEFAULT_PERMUTATION_COUNT = 10_000
_BYTES_PER_VALUE = 17
"""Two float64 copies during concatenation, and one boolean of the comparison."""
_TIE_TOLERANCE = 1e-7
"""A null value that is below the observed one by less than this fraction counts as a tie."""
FLOAT32_TIE_TOLERANCE = 2e-5
"""The relative distance within which a null value computed in float32 may be a tie."""


@dataclass(frozen=True)
class NullDistribution:
    """Observed statistics and their values under the null. Larger values are more extreme."""

    observed: Floats
    """NaN marks a statistic that has no valid test."""
    values: Floats
    """(resamples, statistics); or (resamples,) for one null that all of `observed` share."""
    log_distinct_count: float = inf
    """The logarithm of the number of distinct null transforms."""

    def select_statistics(self, columns: slice) -> "NullDistribution":
        """Return the distribution of some of the statistics."""
        return replace(self, observed=self.observed[columns], values=self.values[:, columns])

    def count_exceedances(self) -> Any:
        """Return, for each observed statistic, the number of null values that are as large."""
        thresholds = self.observed - _TIE_TOLERANCE * np.abs(self.observed)
        if self.values.ndim == 1:
            return len(self.values) - np.searchsorted(np.sort(self.values), thresholds)
        return np.sum(self.values >= thresholds, axis=0)

    def compute_p_values(self) -> Floats:
        """Return (1 + exceedances) / (1 + resamples), which counts the observed data as a resample.

        No p is below the probability of drawing the identity transform, whose null value can differ
        slightly from the observed one.
        """
        p_values = (1 + self.count_exceedances()) / (1 + len(self.values))
        p_values = np.maximum(p_values, exp(-self.log_distinct_count))
        return np.where(np.isnan(self.observed), np.nan, p_values)


@dataclass(frozen=True)
class RescaledMaximum:
    """The maximum of several statistics, each with the null mean and variance of the first.

    It orders resamples as the maximum of the z scores does, but keeps the first statistic's units.
    """

    slopes: Floats
    """(statistics, steps). It is 0 for a statistic that is ignored in a step."""
    intercepts: Floats

    @classmethod
    def from_null_values(cls, values: Floats) -> Self:
        """Estimate the moments from `values`, (resamples, statistics, steps)."""
        means, deviations = values.mean(axis=0), values.std(axis=0)
        is_variable = deviations > _TIE_TOLERANCE * np.abs(means)
        # If the first statistic is constant, the others still need a common scale.
        scale = np.where(is_variable[0], deviations[0], np.abs(means[0]))
        slopes = is_variable * scale / np.where(is_variable, deviations, 1)
        slopes[0] = 1
        return cls(slopes, (slopes > 0) * (means[0] - slopes * means))

    def limit_steps(self, steps: range) -> Self:
        """Return the maximum that ignores all but the first statistic outside `steps`."""
        is_used = np.zeros(self.slopes.shape, bool)
        is_used[0] = is_used[:, steps.start : steps.stop] = True
        return replace(self, slopes=self.slopes * is_used, intercepts=self.intercepts * is_used)

    def combine_statistics(self, values: Floats) -> Floats:
        """Return (resamples, steps) for nonnegative `values`, (resamples, statistics, steps)."""
        return np.asarray(np.max(values * self.slopes + self.intercepts, axis=1))


def sample_null_distribution(
    observed: Floats,
    compute_batch: Callable[[range], Any],
    resamples: int | NDArray[np.intp],
    batch_size: int,
    n_jobs: int | None,
    label: str,
    log_distinct_count: float = inf,
) -> NullDistribution:
    """Evaluate a statistic under null transforms.

    `resamples` is their number, or the indices from a scheme's `select_resamples`. `compute_batch`
    takes a range of indices, draws their transforms, and returns one row of statistics for each.
    """
    indices = resamples if isinstance(resamples, np.ndarray) else np.arange(resamples)
    values = run_resamples(
        compute_batch, Concatenation(), int(indices[-1]) + 1, batch_size, n_jobs, label, True
    )
    values = values if len(values) == len(indices) else values[indices]
    return NullDistribution(observed, values, log_distinct_count)


def check_null_memory(resample_count: int, mode_count: int) -> None:
    """Raise InputError if a null distribution of this size does not fit in memory."""
    description = f"{resample_count:,} permutations of {mode_count:,} modes"
    byte_count = _BYTES_PER_VALUE * resample_count * mode_count
    check_memory(byte_count, description, "Use fewer permutations or modes.")
