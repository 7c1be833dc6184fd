"""Decide which modes a sample identifies one by one, and which only as a subspace."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy.special import ndtr

from covary.backend.arrays import Floats, pad_modes
from covary.core.formatting import format_count
from covary.fitting.engine import SampleSource
from covary.fitting.scoring import HELD_OUT_CORRELATION
from covary.inference.holdout import MIN_POSITIVE_FRACTION, run_splits
from covary.resampling.bootstraps import BootstrapSampler
from covary.resampling.splits import SplitSampler
from covary.samples.draws import Masks

SEPARATION_Z = 3.0
"""The minimum spacing of separated singular values, in standard errors.

For two equal population values the spacing is Rayleigh distributed, and exceeds this in 1.1% of
samples.
"""

_MAX_NOISE_FRACTION = 0.8
"""A mode with a smaller fraction of positive held-out correlations is treated as noise."""


def _mark_pairs(is_first_of_pair: Masks) -> Masks:
    return is_first_of_pair | np.append(False, is_first_of_pair[:-1])


@dataclass(frozen=True)
class ModeSeparation:
    """The evidence for ties. Each array has one entry per mode."""

    is_close_to_next: Masks
    """Whether the next singular value, or 0 after the last, is within `SEPARATION_Z`."""
    positive_fractions: Floats
    """The fraction of held-out correlations that are positive."""
    has_next_mode: bool
    """Whether the data have a mode after the last one that is listed."""

    @property
    def is_consistent(self) -> Masks:
        """Whether each mode correlates in held-out subjects."""
        return self.positive_fractions >= MIN_POSITIVE_FRACTION

    @property
    def is_tied_to_next(self) -> Masks:
        """Whether the next mode is close and not noise. An unlisted mode may not be noise.

        Mixing with a noise mode is ordinary sampling error, which the bootstrap reproduces.
        """
        has_signal = self.positive_fractions[1:] >= _MAX_NOISE_FRACTION
        return self.is_close_to_next & np.append(has_signal, self.has_next_mode)

    @property
    def is_tied(self) -> Masks:
        """Whether each mode is tied to the previous or the next."""
        return _mark_pairs(self.is_tied_to_next)

    @property
    def is_identified(self) -> Masks:
        """Whether each mode's own intervals are valid."""
        return ~self.is_tied & (self.is_consistent | ~_mark_pairs(self.is_close_to_next))

    def list_runs(self) -> list[range]:
        """Partition the mode indices into runs of consecutive tied modes."""
        stops = np.flatnonzero(~self.is_tied_to_next[:-1]) + 1
        return [range(*ends) for ends in pairwise([0, *stops, len(self.is_close_to_next)])]

    def needs_next_mode(self, mode_count: int) -> bool:
        """Return whether a consistent run in the first `mode_count` modes may continue unlisted."""
        run = self.list_runs()[-1]
        is_open = self.is_tied_to_next[-1] and run.start < mode_count
        return bool(is_open and self.is_consistent[run].all())

    def list_subspaces(self, mode_count: int) -> list[range]:
        """Return the complete runs of 2 or more consistent modes that start before `mode_count`."""
        return [
            run
            for run in self.list_runs()
            if len(run) > 1
            and run.start < mode_count
            and self.is_consistent[run].all()
            and not self.is_tied_to_next[run[-1]]
        ]


def compute_positive_fractions(
    source: SampleSource, splits: SplitSampler, split_count: int, n_jobs: int | None
) -> Floats:
    """Return (modes,): the fraction of splits with a positive held-out correlation.

    In an analysis, `holdout` has usually scored the same splits with `source`.
    """
    sequence_id, correlations = source.held_out_correlations or (None, np.empty(0))
    if sequence_id != splits.sequence_id or len(correlations) < split_count:
        # The label identifies the checkpoint, whether or not earlier checks were skipped.
        label = f"Bootstrap check, {format_count(source.mode_count, 'mode')}"
        arrays = run_splits(source, splits, split_count, n_jobs, label)
        correlations = arrays[HELD_OUT_CORRELATION]
    return np.asarray(np.mean(correlations[:split_count, : source.mode_count] > 0, axis=0))


def are_correlations(singular_values: Floats, correlations: Floats) -> bool:
    """Return whether the modes' singular values are their correlations, as in CCA."""
    leading = pad_modes(singular_values, len(correlations))
    return bool(np.allclose(leading, correlations, rtol=0.01, atol=1e-6))


def sum_spacing_moments(singular_values: Floats) -> Floats:
    """Return (2, modes): over a batch, the sum of each spacing to the next mode, and of its square.

    The mode after the last is not refitted. If it is close, its error is independent and of the
    same size, so sqrt(2) times the last value has the variance of the last spacing.
    """
    spacings = np.hstack([np.abs(np.diff(singular_values)), np.sqrt(2) * singular_values[:, -1:]])
    return np.asarray(np.sum([spacings, spacings**2], axis=1))


def compute_min_spacings(
    moments: Floats, resample_count: int, resampling_scheme: BootstrapSampler
) -> Floats:
    """Return (modes,): the spacings that separate modes, from the mean of `sum_spacing_moments`."""
    variances = np.maximum(moments[1] - moments[0] ** 2, 0) * resample_count / (resample_count - 1)
    return np.asarray(resampling_scheme.compute_multiplier(ndtr(SEPARATION_Z)) * np.sqrt(variances))


def assess_separation(
    singular_values: Floats, min_spacings: Floats, positive_fractions: Floats
) -> ModeSeparation:
    """Compare the sample's spacings with `min_spacings`, whose last serves any later modes."""
    mode_count = len(positive_fractions)
    spacings = np.abs(np.diff(pad_modes(singular_values, mode_count + 1)))
    is_close = spacings <= np.pad(min_spacings, (0, mode_count - len(min_spacings)), "edge")
    return ModeSeparation(is_close, positive_fractions, len(singular_values) > mode_count)
