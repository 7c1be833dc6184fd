"""Corrections for a few statistics that each have a null, such as the modes of a model."""

from collections.abc import Sequence

import numpy as np

from covary.backend.arrays import Floats
from covary.nulls.distribution import ALPHA, NullDistribution

_FIRST_HYPOTHESIS_WEIGHT = 0.8


def find_last_significant(p_values: Floats) -> int:
    """Return the number of the last mode whose p is below `ALPHA`, or 0."""
    return int(np.max(np.flatnonzero(p_values < ALPHA), initial=-1)) + 1


def select_largest_p_values(p_values_by_null: Sequence[Floats]) -> Floats:
    """Return the p-values of a test that must reject every null, for the modes of the first.

    A null with fewer modes contributes p = 1 to the others.
    """
    count = len(p_values_by_null[0])
    return np.max([np.concatenate([p, np.ones(count)])[:count] for p in p_values_by_null], axis=0)


def apply_fallback_procedure(p_values: Floats) -> Floats:
    """Return the family-wise p-values of Wiens' fallback procedure for ordered hypotheses.

    Each is tested at its weight times α, plus the level of the previous one if that was rejected.
    """
    hypothesis_count = len(p_values)
    weights = np.full(
        hypothesis_count, (1 - _FIRST_HYPOTHESIS_WEIGHT) / max(1, hypothesis_count - 1)
    )
    weights[0] = _FIRST_HYPOTHESIS_WEIGHT if hypothesis_count > 1 else 1.0
    adjusted_p = np.ones(hypothesis_count)
    for start in range(hypothesis_count):
        levels = np.maximum.accumulate(p_values[start:] / np.cumsum(weights[start:]))
        adjusted_p[start:] = np.minimum(adjusted_p[start:], levels)
    return adjusted_p


def apply_holm_correction(p_values: Floats) -> Floats:
    """Return the family-wise p-values of Holm's procedure for hypotheses that have no order."""
    order = np.argsort(p_values, kind="stable")
    sorted_p = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return np.asarray(np.minimum(sorted_p, 1.0)[np.argsort(order)])


def compute_step_down_p_values(distribution: NullDistribution) -> Floats:
    """Return family-wise p-values from the step-down maximum of the standardised statistics."""
    values = np.vstack([distribution.observed, distribution.values])
    z_scores = (values - values.mean(axis=0)) / (values.std(axis=0) + 1e-300)
    order = np.argsort(z_scores[0])
    maxima = NullDistribution(
        z_scores[0, order], np.maximum.accumulate(z_scores[1:, order], axis=1)
    )
    sorted_p = np.maximum(maxima.compute_p_values(), distribution.compute_p_values()[order])
    return np.asarray(np.maximum.accumulate(sorted_p[::-1])[::-1][np.argsort(order)])
