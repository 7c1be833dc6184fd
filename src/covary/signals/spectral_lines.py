"""Find narrow peaks in the spectrum of a recording. Frequencies are in cycles per sample."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy.ndimage import correlate1d, maximum_filter1d, median_filter
from scipy.optimize import minimize_scalar
from scipy.special import gammainccinv

from covary.backend.arrays import Floats
from covary.signals.bands import build_hann_window, compute_periodograms

_FRAME_LENGTHS = (2_048, 16_384)
"""Short frames detect a line whose frequency drifts, and long frames a weak one."""
_MEDIAN_BIN_COUNT, _FALSE_PEAK_RATE, _THRESHOLD_MARGIN = 51, 0.01, 1.3
_FLANK_WEIGHTS = np.array([1, 1, 1, 0, 0, 0, 0, 0, 1, 1, 1]) / 6
"""The bins on both sides of a Hann window's main lobe."""
_MIN_PEAK_TO_FLANK = 4.0
_MAX_AUTOREGRESSIVE_ORDER = 6


def get_typical_length(segments: Sequence[Floats]) -> int:
    """Return the median, over samples, of the length of the sample's segment."""
    lengths = np.sort([len(segment) for segment in segments])
    return int(lengths[np.searchsorted(np.cumsum(lengths), lengths.sum() / 2)])


def prewhiten_segments(segments: Sequence[Floats]) -> list[Floats]:
    """Return the residuals of one low-order autoregression per channel.

    It flattens the peak of a stochastic rhythm, but not that of a sinusoid in noise.
    """
    order = int(np.clip(get_typical_length(segments) // 16, 1, _MAX_AUTOREGRESSIVE_ORDER))
    lengths = np.array([len(segment) for segment in segments])
    positions = np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)
    rows = np.flatnonzero(positions[order:] >= order)
    innovations = np.empty((len(rows), segments[0].shape[1]))
    for index, channel in enumerate(np.vstack(segments).T.copy()):
        lagged = sliding_window_view(channel, order + 1)[rows]
        moments = lagged.T @ lagged
        coefficients = np.linalg.lstsq(moments[:-1, :-1], moments[:-1, -1])[0]
        innovations[:, index] = lagged @ np.append(-coefficients, 1)
    return np.split(innovations, np.cumsum(lengths[lengths > order] - order)[:-1])


def find_peaks(segments: Sequence[Floats]) -> list[tuple[float, float]]:
    """Return the frequency and the bin width of each significant narrow peak, highest first.

    The channels must be uncorrelated. A peak counts in any one channel or in the mean of all.
    """
    typical_length, peaks = get_typical_length(segments), list[tuple[float, float, float]]()
    for length in sorted({typical_length // max(1, typical_length // n) for n in _FRAME_LENGTHS}):
        frames = _split_into_frames(segments, length)
        frequencies, power = compute_periodograms(frames, 1.0)
        # Equal weights keep a burst of noise from dominating the mean over frames.
        power = np.mean(power / (np.median(power, axis=1, keepdims=True) + 1e-300), axis=0)
        frame_count, channel_count = len(frames), power.shape[1]
        window = min(_MEDIAN_BIN_COUNT, len(power) // 2 * 2 + 1)
        background = np.column_stack([median_filter(p, window, mode="mirror") for p in power.T])
        ratios = power / (background + 1e-12 * power.max(axis=0) + 1e-300)
        ratios *= gammainccinv(frame_count, 0.5) / frame_count
        ratios = np.column_stack([ratios, ratios.mean(axis=1)])
        shapes = frame_count * np.append(np.ones(channel_count), channel_count)
        thresholds = gammainccinv(shapes, _FALSE_PEAK_RATE / ratios.size) / shapes
        flanks = correlate1d(ratios, _FLANK_WEIGHTS, axis=0, mode="mirror")
        is_narrow = ratios - 1 > _MIN_PEAK_TO_FLANK * (flanks - 1)
        heights = np.max(is_narrow * ratios / (_THRESHOLD_MARGIN * thresholds), axis=1)
        is_peak = (heights > 1) & (heights == maximum_filter1d(heights, 5))
        peaks += [
            (h, f, 1 / length) for h, f in zip(heights[is_peak], frequencies[is_peak], strict=True)
        ]
    return [(frequency, bin_width) for _, frequency, bin_width in sorted(peaks, reverse=True)]


def refine_frequency(segments: Sequence[Floats], frequency: float, bin_width: float) -> float:
    """Return the frequency with the highest tapered power within one bin of `frequency`."""
    length = round(1 / bin_width)
    frames = _split_into_frames(segments, length)
    tapered = (frames - frames.mean(axis=1, keepdims=True)) * build_hann_window(length)[:, None]

    def compute_negative_power(candidate: float) -> float:
        phases = 2 * np.pi * candidate * np.arange(length)
        return -float(np.sum((np.array([np.cos(phases), np.sin(phases)]) @ tapered) ** 2))

    bounds = (frequency - bin_width, min(frequency + bin_width, 0.5))
    options = {"xatol": 1e-4 * bin_width}
    return float(minimize_scalar(compute_negative_power, bounds=bounds, options=options).x)


def _split_into_frames(segments: Sequence[Floats], length: int) -> Floats:
    """Return disjoint frames, with shape (frames, length, channels)."""
    return np.concatenate(
        [p[: len(p) // length * length].reshape(-1, length, p.shape[1]) for p in segments]
    )
