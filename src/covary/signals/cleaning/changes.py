"""The differences between a recording and its cleaned copy."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from covary.backend.arrays import Floats
from covary.core.errors import InputError
from covary.signals.bands import compute_welch_spectrum, is_in_passband
from covary.signals.cleaning.base import Cleaner
from covary.signals.recordings import convert_to_recording

_BANDS_HZ = {
    "delta": (1, 4),
    "theta": (4, 8),
    "alpha": (8, 13),
    "beta": (13, 30),
    "gamma": (30, 100),
}


@dataclass(frozen=True, eq=False)
class Changes:
    """The cleaned channels before and after cleaning, with drift and line noise filtered out."""

    before: list[Floats]
    after: list[Floats]
    channels: pd.Index
    sfreq: float
    notches: list[float]

    @classmethod
    def of(cls, model: Cleaner, before: Any, after: Any) -> "Changes":
        """Compare the input `before` of a fitted `model` with its output `after`."""
        if not getattr(model, "sfreq_", None):
            raise InputError("Changes.of requires a model that was fitted with a known sfreq.")
        recordings = (
            convert_to_recording(data, picks=list(model.channels_)).segments
            for data in (before, after)
        )
        filtered_before, filtered_after = map(model.filter_segments, recordings)
        return cls(
            filtered_before, filtered_after, model.channels_, model.sfreq_ or 1.0, model.notches_
        )

    @cached_property
    def _spectra(self) -> tuple[Floats, Floats, Floats]:
        (frequencies, power_before), (_, power_after) = (
            compute_welch_spectrum(segments, self.sfreq) for segments in (self.before, self.after)
        )
        is_passed = is_in_passband(frequencies, None, self.notches)
        notch_mask = np.where(is_passed, 1.0, np.nan)[:, None]
        return frequencies, power_before * notch_mask, power_after * notch_mask

    def spectra(self) -> pd.DataFrame:
        """Return the mean spectrum over channels, in the columns `before` and `after`.

        Each channel's spectra are divided by its total power before cleaning.
        """
        frequencies, power_before, power_after = self._spectra
        channel_weights = 1 / (np.nansum(power_before, axis=0) + 1e-300) / len(self.channels)
        return pd.DataFrame(
            {"before": power_before @ channel_weights, "after": power_after @ channel_weights},
            frequencies,
        )

    def kept(self) -> pd.DataFrame:
        """Return the fraction of the power that remains, as channels x frequency bands."""
        frequencies, power_before, power_after = self._spectra
        fractions = {}
        for name, (low, high) in _BANDS_HZ.items():
            if (is_in_band := (frequencies >= low) & (frequencies < high)).any():
                before, after = (
                    np.nansum(power[is_in_band], axis=0) + 1e-300
                    for power in (power_before, power_after)
                )
                fractions[f"{name} ({low}-{high} Hz)"] = after / before
        return pd.DataFrame(fractions, self.channels.rename("channel"))

    @cached_property
    def removed(self) -> Floats:
        """The squared removed signal over each channel's robust variance, as samples x channels."""
        before = np.vstack(self.before)
        robust_sds = np.median(np.abs(before[:: 1 + len(before) // 20_000]), axis=0) / 0.6745
        return (
            (before - np.vstack(self.after)) / np.where(robust_sds > 0, robust_sds, np.inf)
        ) ** 2
