"""Detect and remove a response that repeats in every trial."""

from collections.abc import Sequence

import numpy as np
from scipy.stats import f as f_distribution

from covary.backend.arrays import Floats
from covary.signals.embedding import center_segment
from covary.signals.spectral_lines import prewhiten_segments

_SIGNIFICANCE_LEVEL, _MIN_TRIAL_LENGTH = 0.01, 4


def has_evoked_response(trials: Sequence[Floats]) -> bool:
    """Return whether the mean over trials exceeds chance in any prewhitened channel.

    Trials of unequal length are assumed not to be time-locked.
    """
    lengths = {len(trial) for trial in trials}
    if len(trials) < 2 or len(lengths) > 1 or min(lengths) < _MIN_TRIAL_LENGTH:
        return False
    innovations = np.array(prewhiten_segments([center_segment(trial) for trial in trials]))
    trial_count, length, channel_count = innovations.shape
    between_variances = trial_count * np.mean(innovations.mean(axis=0) ** 2, axis=0)
    within_variances = innovations.var(axis=0, ddof=1).mean(axis=0)
    critical_value = f_distribution.isf(
        _SIGNIFICANCE_LEVEL / channel_count, length, length * (trial_count - 1)
    )
    return bool(np.any(between_variances > critical_value * within_variances))


def remove_evoked_response(trials: Sequence[Floats]) -> list[Floats]:
    """Return orthonormal contrasts of the trials, one fewer than there are trials.

    Subtracting the mean trial would make the trials dependent, and the test liberal. These
    contrasts are a Householder reflection, so each stays close to one trial minus the mean.
    """
    deviations = np.array(trials) - np.mean(trials, axis=0)
    return list(deviations[1:] - deviations[0] / (1 + np.sqrt(len(trials))))
