"""The base class of the estimators that remove artefacts."""

from typing import Any

import pandas as pd
from sklearn.base import BaseEstimator

from covary.backend.arrays import Floats
from covary.core.errors import InputError
from covary.core.validation import check_fitted
from covary.signals.bands import check_highpass, filter_segment, find_notch_frequencies
from covary.signals.recordings import Recording, check_channels


class Cleaner(BaseEstimator):
    """Estimates the artefact in a filtered copy, and subtracts it from the original recording.

    Drift and line noise would dominate the sources, so the copy omits them. They remain unchanged
    in the output.
    """

    highpass: Any
    channels_: pd.Index
    sfreq_: float | None
    highpass_: float | None
    method_name: str

    def _fit_filters(self, recording: Recording) -> None:
        default_highpass = 0.5 if recording.sfreq and recording.sfreq >= 50 else None
        self.highpass_ = default_highpass if self.highpass == "auto" else self.highpass
        check_highpass(self.highpass_, recording.sfreq)
        self.channels_, self.sfreq_ = recording.channels, recording.sfreq
        self.notches_ = find_notch_frequencies(recording.segments, recording.sfreq)

    def filter_segments(self, segments: list[Floats]) -> list[Floats]:
        """Return copies of `segments` without drift and line noise."""
        return [
            filter_segment(segment, self.sfreq_, self.highpass_, self.notches_)
            for segment in segments
        ]

    def _check_matches_fit(self, recording: Recording) -> None:
        check_fitted(self, "n_removed_")
        check_channels(recording, self.channels_, "X")
        if recording.sfreq and self.sfreq_ and abs(recording.sfreq / self.sfreq_ - 1) > 1e-5:
            raise InputError(
                f"X has a sampling rate of {recording.sfreq:g} Hz, but the model was fitted at "
                f"{self.sfreq_:g} Hz."
            )

    def _subtract_artifacts(self, recording: Recording, artifacts: list[Floats]) -> Any:
        for segment, artifact in zip(recording.segments, artifacts, strict=True):
            artifact *= -1
            artifact += segment
        return recording.copy_with_segments(artifacts)

    def describe_method(self) -> str:
        """Return the methods sentence on how the fitted model estimates the artefacts."""
        raise NotImplementedError
