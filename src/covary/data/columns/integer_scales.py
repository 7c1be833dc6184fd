"""Tests that separate missing codes from real values at the ends of an integer scale."""

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtrc, betainc, ndtr

_MIN_TAIL_LEVEL_COUNT = 7
"""A scale with fewer non-negative levels is a rating scale, which has no tail."""
_MAX_LOG_LIKELIHOOD_RATIO = 5.5
_MAX_EXPECTED_EMPTY_COUNT = 8.0
_SPIKE_ALPHA = 0.01
_SINGLE_DIGIT_CODES = np.array([7.0, 8, 9])
_RATING_ALPHA, _COUNT_ALPHA = 0.02, 0.0005


def is_lower_tail(values: NDArray[np.float64]) -> bool:
    """Return whether the negative integers in `values` continue the distribution of the others.

    A normal distribution is fitted to all values. It must explain the count of each negative
    value, predict few values at the unobserved integers below the lowest score, and fit nearly as
    well as a bounded scale with codes below it.
    """
    levels, counts = np.unique(values, return_counts=True)
    is_negative = levels < 0
    if np.any(levels % 1) or np.sum(~is_negative) < _MIN_TAIL_LEVEL_COUNT:
        return False
    mean, sd = values.mean(), values.std()
    distances = np.abs(levels - mean)
    probabilities = ndtr((0.5 - distances) / sd) - ndtr((-0.5 - distances) / sd)
    spike_p_values = bdtrc(counts - 1, len(values), probabilities)[is_negative]
    lower_probability = ndtr((levels[~is_negative][0] - 0.5 - mean) / sd)
    expected_empty_count = len(values) * (lower_probability - probabilities[is_negative].sum())
    if spike_p_values.min() < _SPIKE_ALPHA or expected_empty_count > _MAX_EXPECTED_EMPTY_COUNT:
        return False
    code_probabilities = counts / len(values)
    code_probabilities[~is_negative] = _fit_bounded_scale(values[values >= 0]) * np.mean(
        values >= 0
    )
    log_likelihoods = np.log(np.maximum([code_probabilities, probabilities], 1e-16)) @ counts
    return bool(log_likelihoods[0] - log_likelihoods[1] < _MAX_LOG_LIKELIHOOD_RATIO)


def _fit_bounded_scale(scores: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return each distinct score's probability under a beta distribution over the scores' range."""
    floor, width = scores.min() - 0.5, np.ptp(scores) + 1
    mean, variance = (scores.mean() - floor) / width, (scores.var() + 1 / 12) / width**2
    concentration = mean * (1 - mean) / variance - 1
    edges = (np.unique(scores) - floor + [[-0.5], [0.5]]) / width
    return np.diff(betainc(mean * concentration, (1 - mean) * concentration, edges), axis=0).ravel()


def find_single_digit_codes(values: NDArray[np.float64]) -> list[float]:
    """Return 9, with any 7 and 8, if they lie above a rating scale that starts at 0 or 1.

    The alternative is a count with a decreasing tail. Such a count is unlikely both to skip the
    level above a frequent one and to repeat 9 without the levels below it.
    """
    levels, counts = np.unique(values, return_counts=True)
    breaks = np.flatnonzero(np.diff(levels) != 1)
    if not len(breaks) or not breaks[0] or levels[0] not in (0, 1) or levels[-1] != 9:
        return []
    top_index = breaks[0]
    top, codes = levels[top_index], levels[top_index + 1 :]
    is_separate = codes[0] - top > 2
    if not np.isin(codes, _SINGLE_DIGIT_CODES).all() or not (is_separate or levels[0] == 1):
        return []
    decay = min(1.0, counts[top_index] / counts[top_index - 1])
    skip_probability = (1 + decay) ** -counts[top_index]
    repeat_probability = (len(codes) / (9 - top)) ** counts[top_index + 1 :].sum()
    is_rating = levels[0] == 1 and counts[0] < 0.4 * len(values) and is_separate
    alpha = _RATING_ALPHA if is_rating else _COUNT_ALPHA
    return codes.tolist() if skip_probability * repeat_probability < alpha else []
