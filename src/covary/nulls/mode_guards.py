"""Two further tests that can only raise the p-values of a stepwise permutation test."""

from functools import partial

import numpy as np

from covary.backend.arrays import Floats
from covary.nulls.distribution import ALPHA, NullDistribution, sample_null_distribution
from covary.nulls.statistics.protocol import NullStatistic

_MAX_SINGLE_MODE_RESAMPLES, _MAX_RANK_RESAMPLES = 199, 999
_MAX_BATCH_SIZE = 25
_NOISE_RATIO, _NEXT_NOISE_RATIO = 3.0, 10.0
"""A mode this many times above the null means of its step and the next has accurate weights."""


def apply_single_mode_test(
    p_values: Floats, statistic: NullStatistic, resample_count: int, n_jobs: int | None
) -> Floats:
    """Require each mode before the last significant one to be significant individually.

    A step's statistic includes all later modes, so a real mode can make an earlier noise mode
    significant.
    """
    p_values = p_values.copy()
    if (mode_count := int(np.sum(p_values < ALPHA)) - 1) > 0:
        exceedances = sample_null_distribution(
            np.ones(mode_count),
            partial(statistic.find_single_mode_exceedances, mode_count=mode_count),
            statistic.resampling_scheme.select_resamples(
                min(resample_count, _MAX_SINGLE_MODE_RESAMPLES)
            ),
            min(statistic.batch_size, _MAX_BATCH_SIZE),
            n_jobs,
            "Single modes",
        )
        p_values[:mode_count] = np.maximum(p_values[:mode_count], _compute_secondary_p(exceedances))
    return p_values


def apply_rank_test(
    p_values: Floats,
    distribution: NullDistribution,
    statistic: NullStatistic,
    resample_count: int,
    n_jobs: int | None,
) -> Floats:
    """Require a cross-covariance of rank k for the k-th significant mode.

    `distribution` is the stepwise null that gave `p_values`.
    """
    indices = np.flatnonzero(p_values <= ALPHA)
    sums = statistic.get_sum_distribution(distribution)
    roots, noise_levels = -np.diff(sums.observed), sums.values.mean(axis=0)
    is_uncertain = roots[indices[:-1]] < np.maximum(
        _NEXT_NOISE_RATIO * noise_levels[indices[1:]], _NOISE_RATIO * noise_levels[indices[:-1]]
    )
    # After a mode that is not significant, a step's number overstates the rank that it tests.
    is_uncertain |= indices[1:] > np.arange(1, len(indices))
    if not is_uncertain.any() or not (
        rank_statistic := statistic.build_rank_statistic(len(indices))
    ):
        return p_values
    resample_count = min(resample_count, _MAX_RANK_RESAMPLES)
    rank_p = _compute_secondary_p(
        rank_statistic.sample_distribution(resample_count, n_jobs, "Mode count")
    )
    p_values = p_values.copy()
    p_values[indices[1:]] = np.maximum(p_values[indices[1:]], rank_p[1:] * is_uncertain)
    p_values[indices[1] :] = np.maximum.accumulate(p_values[indices[1] :])
    return p_values


def _compute_secondary_p(distribution: NullDistribution) -> Floats:
    """Return p, or 0 without any exceedance, so that a short guard leaves a smaller p unchanged."""
    return distribution.compute_p_values() * (distribution.count_exceedances() > 0)
