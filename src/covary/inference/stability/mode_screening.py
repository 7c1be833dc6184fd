"""Spare the bootstrap of a wide view the feature-wise sums of modes that will get no intervals."""

from collections.abc import Callable

import numpy as np

from covary.backend.arrays import Floats
from covary.fitting.mode_arrays import ModeArrays
from covary.inference.stability.bootstrap_moments import SPACING
from covary.inference.stability.ties import assess_separation, compute_min_spacings
from covary.resampling.bootstraps import BootstrapSampler
from covary.samples.draws import Masks

MIN_SCREENED_RESAMPLE_COUNT, _PILOT_RESAMPLE_COUNT = 400, 48
_PILOT_SPACING_FACTOR = 0.65
"""The pilot estimates a spacing's standard error to about 10%, so this margin rarely fails."""


def accumulate_screened_moments(
    accumulate_moments: Callable[[int, Masks], tuple[ModeArrays, Masks]],
    resample_count: int,
    resampling_scheme: BootstrapSampler,
    singular_values: Floats,
    positive_fractions: Floats,
) -> tuple[ModeArrays, Masks]:
    """Return `accumulate_moments(resample_count, mask)` for a mask of all identified modes.

    A pilot run predicts the mask. If the full run identifies another mode, it is repeated, so the
    pilot affects only the time.
    """

    def find_candidates(moments: ModeArrays, count: int, spacing_factor: float) -> Masks:
        min_spacings = compute_min_spacings(moments[SPACING], count, resampling_scheme)
        # The last mode is identified most easily if the mode after it is noise.
        fractions = np.append(positive_fractions, 0.0)
        separation = assess_separation(singular_values, spacing_factor * min_spacings, fractions)
        return separation.is_identified[:-1]

    pilot, _ = accumulate_moments(_PILOT_RESAMPLE_COUNT, np.zeros(len(positive_fractions), bool))
    predicted_mask = find_candidates(pilot, _PILOT_RESAMPLE_COUNT, _PILOT_SPACING_FACTOR)
    moments, is_degenerate = accumulate_moments(resample_count, predicted_mask)
    if np.any((mask := find_candidates(moments, resample_count, 1.0)) & ~predicted_mask):
        del moments
        return accumulate_moments(resample_count, mask)
    return moments, is_degenerate
