"""Power spectra, and the high-pass and notch filters that precede artefact detection."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.fft import rfft, rfftfreq
from scipy.ndimage import maximum_filter1d, median_filter

from covary.backend.arrays import Floats
from covary.core.errors import InputError
from covary.core.validation import validate_nonnegative
from covary.linalg.column_chunks import split_columns
from covary.linalg.filters import apply_filter
from covary.linalg.masked import Mask
from covary.signals.embedding import center_segment

_NOTCH_HALF_WIDTH_HZ, _MIN_PEAK_RATIO = 2.0, 5.0
DEFAULT_SFREQ = 250.0
"""The rate in Hz that sets the width of peaks and notches when `sfreq` is unknown."""


def build_hann_window(length: int) -> Floats:
    """Return a Hann window with non-zero ends. Copies that overlap by half sum to 1."""
    return np.sin(np.pi * (np.arange(length) + 0.5) / length) ** 2


def compute_periodograms(frames: Floats, sfreq: float) -> tuple[Floats, Floats]:
    """Return the frequencies, and the power per Hz of `frames` under a Hann window.

    `frames` has shape (..., samples, channels), and the power (..., frequencies, channels).
    """
    n = frames.shape[-2]
    taper = build_hann_window(n)[:, None]
    coefficients = rfft((frames - frames.mean(axis=-2, keepdims=True)) * taper, axis=-2)
    return rfftfreq(n, 1 / sfreq), (coefficients.real**2 + coefficients.imag**2) * (
        2 / sfreq / np.sum(taper**2)
    )


def compute_welch_spectrum(segments: Sequence[Floats], sfreq: float) -> tuple[Floats, Floats]:
    """Return the frequencies and the mean periodogram over disjoint frames of up to 2 seconds."""
    frame_length = max(2, min(round(2 * sfreq), max(map(len, segments))))
    power_sum, frame_count = np.zeros((frame_length // 2 + 1, segments[0].shape[1])), 0
    for segment in (candidate for candidate in segments if len(candidate) >= frame_length):
        frames = segment[: len(segment) // frame_length * frame_length].reshape(
            -1, frame_length, segment.shape[1]
        )
        for frame_slice in split_columns(frames[0].size, len(frames)):
            power_sum += compute_periodograms(frames[frame_slice], sfreq)[1].sum(axis=0)
        frame_count += len(frames)
    return rfftfreq(frame_length, 1 / sfreq), power_sum / frame_count


def find_notch_frequencies(segments: Sequence[Floats], sfreq: float | None) -> list[float]:
    """Return the frequencies of narrow peaks above 40 Hz, such as line noise and its aliases."""
    frequencies, power = compute_welch_spectrum(segments, rate := sfreq or DEFAULT_SFREQ)
    background = median_filter(power, (max(9, round(8 / frequencies[1]) * 2 + 1), 1), mode="mirror")
    ratios = np.max(power / (background + 1e-12 * power.max(axis=0) + 1e-300), axis=1)
    # The spectrum of a few seconds has higher peaks by chance.
    min_ratio = _MIN_PEAK_RATIO * (1 + 4 * (len(frequencies) - 1) * 2 / sum(map(len, segments)))
    is_peak = (ratios > min_ratio) & (ratios == maximum_filter1d(ratios, 5))
    return frequencies[is_peak & (frequencies > (40 if sfreq else rate / 10))].tolist()


def _compute_frequency_response(
    frequencies: Floats, highpass: float | None, notches: Sequence[float]
) -> Floats:
    """Return the amplitude response of the high-pass and notch filters at `frequencies`."""
    response: Any = (
        1 - 1 / (1 + (frequencies / highpass) ** 6) if highpass else 1.0 * (frequencies > 0)
    )
    for notch in notches:
        response *= 1 - 0.5 ** (((frequencies - notch) / _NOTCH_HALF_WIDTH_HZ) ** 4)
    return response


def is_in_passband(frequencies: Floats, highpass: float | None, notches: Sequence[float]) -> Mask:
    """Return a mask of the `frequencies` that retain over 90% of their amplitude."""
    return _compute_frequency_response(frequencies, highpass, notches) > 0.9


def _build_left_padding(segment: Floats, cycles_per_sample: Floats, padding_length: int) -> Floats:
    """Return the reflection of the start of `segment`, with the line noise extrapolated.

    Reflected line noise has a discontinuous slope, which would ring in the notch filter.
    """
    times = np.arange(-padding_length, padding_length)
    sinusoids = np.exp(2j * np.pi * np.outer(times, cycles_per_sample))
    sinusoids = np.hstack(
        [sinusoids, sinusoids * times[:, None] / padding_length]
    )  # amplitude and phase may drift
    design = np.hstack([sinusoids.real, sinusoids.imag])
    trend = np.vander(times[padding_length:] / padding_length, 3)
    coefficients = np.linalg.lstsq(
        np.hstack([design[padding_length:], trend]), segment[:padding_length], rcond=1e-3
    )[0]
    line_noise = design @ coefficients[: design.shape[1]]
    return (
        line_noise[:padding_length] + (segment[:padding_length] - line_noise[padding_length:])[::-1]
    )


def filter_segment(
    segment: Floats, sfreq: float | None, highpass: float | None, notches: Sequence[float]
) -> Floats:
    """Return a copy of `segment` without its mean, its drift and its line noise."""
    output = center_segment(segment)
    rate = sfreq or DEFAULT_SFREQ
    highpass = highpass if sfreq else None
    if not (highpass or notches):
        return output
    padding_length = min(len(segment), round(rate)) * bool(notches)
    cycles_per_sample = np.divide(notches, rate)
    padded_length = len(segment) + 2 * padding_length
    response = _compute_frequency_response(
        np.arange(padded_length) * rate / 2 / padded_length, highpass, notches
    )
    for column_slice in split_columns(*segment.shape):
        chunk = output[:, column_slice]
        if padding_length:
            chunk = np.vstack(
                [
                    _build_left_padding(chunk, cycles_per_sample, padding_length),
                    chunk,
                    _build_left_padding(chunk[::-1], cycles_per_sample, padding_length)[::-1],
                ]
            )
        output[:, column_slice] = apply_filter(chunk, response)[
            padding_length : padding_length + len(segment)
        ]
    return output


def check_highpass(highpass: float | None, sfreq: float | None) -> None:
    """Raise InputError if `highpass` is negative or exceeds an eighth of `sfreq`."""
    if (
        highpass is not None
        and validate_nonnegative("highpass", highpass)
        and sfreq
        and highpass > sfreq / 8
    ):
        raise InputError(
            f"highpass must be at most sfreq / 8 = {sfreq / 8:g} Hz, but got {highpass:g} Hz."
        )
