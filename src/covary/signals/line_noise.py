"""Remove line noise: sinusoids, such as mains noise, whose amplitude and phase drift slowly."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.interpolate import BSpline
from scipy.sparse.linalg import splu

from covary.backend.arrays import Floats, compute_inverse_sqrt
from covary.core.errors import InputError
from covary.signals.embedding import center_segment
from covary.signals.spectral_lines import (
    find_peaks,
    get_typical_length,
    prewhiten_segments,
    refine_frequency,
)

MAX_LINE_COUNT = 20
_MAX_STIMULUS_NOISE_FRACTION = 0.5
_MIN_SEGMENT_LENGTH, _MIN_SPACING, _MAX_SPACING = 12, 24, 4_096
_MIN_MAINS_HZ, _MIN_MAINS_CYCLES = 40.0, 0.045
"""Lower peaks count only at a resolution that separates a sinusoid from a neural rhythm."""
_FINE_BIN_HZ, _FINE_BIN_CYCLES, _MIN_BIN_INDEX = 0.25, 0.001, 10
_MAX_RHYTHM_CYCLES, _MIN_COHERENT_CYCLE_COUNT = 0.1, 10
_ENVELOPE_PENALTY, _LINE_PENALTY = 3.0, 6.0
"""The required gain in twice the log-likelihood, per parameter."""
_MAX_CANDIDATE_COUNT, _COMPONENT_COUNT = 2, 4
_MAX_DOF_FRACTION, _SIDEBAND_WIDTH = 0.25, 0.01


class Line(NamedTuple):
    """A sinusoid with a smooth envelope."""

    frequency: float
    """In cycles per sample."""
    spacing: int
    """The number of samples per basis function of the envelope."""


@dataclass(frozen=True)
class LineNoise:
    """The lines of one recording."""

    lines: Sequence[Line]
    sfreq: float | None

    @property
    def frequencies(self) -> tuple[float, ...]:
        """In Hz, or in cycles per sample if `sfreq` is None."""
        return tuple(sorted(line.frequency * (self.sfreq or 1) for line in self.lines))

    def subtract_from(self, segments: Sequence[Floats]) -> list[Floats]:
        """Regress the lines out of every channel separately."""
        return _subtract_lines(segments, self.lines)

    def check_removable(self, segments: Sequence[Floats]) -> None:
        """Raise InputError if the removal would distort the recording or leave lines in it."""
        parameter_count = sum(_count_parameters(segments, line.spacing) for line in self.lines)
        fraction = parameter_count / sum(map(len, segments))
        if fraction > _MAX_DOF_FRACTION or len(self.lines) >= MAX_LINE_COUNT:
            raise InputError(
                f"The recording has line noise (mains hum or other sinusoids) at {len(self.lines)} "
                f"frequencies, whose removal requires {fraction:.0%} of its degrees of freedom. "
                f"The limits are {MAX_LINE_COUNT - 1} frequencies and {_MAX_DOF_FRACTION:.0%}. Use "
                "longer trials or a lower sampling rate, or remove the line noise before epoching."
            )


def format_line_noise(frequencies: Sequence[float], sfreq: float | None) -> str:
    """Return the line that a printed result adds for removed frequencies, or "" for none."""
    if not frequencies:
        return ""
    values = ", ".join(f"{frequency:.4g}" for frequency in frequencies)
    return f"\nRemoved line noise at {values} {'Hz' if sfreq else 'cycles per sample'}"


def detect_line_noise(recordings: Sequence[Sequence[Floats]], sfreq: float | None) -> LineNoise:
    """Find the lines in any channel of `recordings`, whose segments must have equal lengths."""
    segments = [center_segment(np.hstack(parts)) for parts in zip(*recordings, strict=True)]
    lines: list[Line] = []
    if get_typical_length(segments) < _MIN_SEGMENT_LENGTH:
        return LineNoise(lines, sfreq)
    residuals, rhythms = segments, list[Line]()
    while max(len(lines), len(rhythms)) < MAX_LINE_COUNT:
        whitening = _compute_whitening(residuals)
        line = _find_next_line(
            [segment @ whitening for segment in residuals], lines + rhythms, sfreq
        )
        if line is None:
            break
        if _is_rhythm(line, get_typical_length(segments), sfreq):
            rhythms.append(line)
        else:
            lines.append(line)
            residuals = _subtract_lines(residuals, [line])
    if 1 < len(lines) < MAX_LINE_COUNT:
        lines = _reselect_envelopes(segments, lines)
    return LineNoise(lines, sfreq)


def _is_rhythm(line: Line, segment_length: int, sfreq: float | None) -> bool:
    """Return whether a slow oscillation changes its envelope within a few cycles, as alpha does."""
    max_frequency = _MIN_MAINS_HZ / sfreq if sfreq else _MAX_RHYTHM_CYCLES
    return line.frequency < max_frequency and line.spacing < min(
        segment_length, _MIN_COHERENT_CYCLE_COUNT / line.frequency
    )


def _reselect_envelopes(segments: list[Floats], lines: list[Line]) -> list[Line]:
    """Select each envelope with the other lines removed, and drop the sidebands that it covers."""
    selected: list[Line] = []
    for frequency, _ in lines:
        if any(abs(frequency - line.frequency) < 1 / line.spacing for line in selected):
            continue
        residuals = segments
        for line in lines:  # one at a time, because a joint fit costs the square of the line count
            if abs(frequency - line.frequency) > _SIDEBAND_WIDTH:
                residuals = _subtract_lines(residuals, [line])
        selected.append(_select_envelope(residuals, frequency))
    return selected


def detect_stimulus_line_noise(segments: Sequence[Floats], sfreq: float | None) -> LineNoise:
    """Find the lines of a stimulus, unless it is periodic, in which case they are its signal."""
    line_noise = detect_line_noise([segments], sfreq)
    variances, residual_variances = (
        np.vstack([center_segment(segment) for segment in series]).var(axis=0)
        for series in (segments, line_noise.subtract_from(segments))
    )
    is_periodic = len(line_noise.lines) >= MAX_LINE_COUNT or np.any(
        variances - residual_variances > _MAX_STIMULUS_NOISE_FRACTION * variances
    )
    return LineNoise([], sfreq) if is_periodic else line_noise


def _compute_whitening(segments: list[Floats]) -> Floats:
    """Return the symmetric whitening matrix, which keeps each output close to its channel."""
    covariance = np.sum([segment.T @ segment for segment in segments], axis=0)
    variances = np.diag(covariance)
    scales = compute_inverse_sqrt(variances, variances > 0)
    values, vectors = np.linalg.eigh(covariance * np.outer(scales, scales))
    return scales[:, None] * vectors * compute_inverse_sqrt(values, values > 1e-10) @ vectors.T


def _find_next_line(segments: list[Floats], lines: list[Line], sfreq: float | None) -> Line | None:
    """Return the highest peak outside `lines` that an autoregression does not explain."""

    def list_candidates(series: list[Floats]) -> list[tuple[float, float]]:
        return [
            (frequency, bin_width)
            for frequency, bin_width in find_peaks(series)
            if _is_resolved(frequency, bin_width, sfreq)
            and all(abs(frequency - f) > 0.5 / spacing + bin_width for f, spacing in lines)
        ]

    # An autoregression absorbs a very strong line, so such a line must show in the likelihood.
    for candidate in list_candidates(segments)[:_MAX_CANDIDATE_COUNT]:
        line = _select_envelope(segments, refine_frequency(segments, *candidate))
        deviance_reductions = _compute_deviance(segments) - _compute_deviance(
            _subtract_lines(segments, [line])
        )
        parameter_count = _count_parameters(segments, line.spacing)
        # A channel adds to the evidence the reduction beyond what a neural rhythm would give.
        excess = np.maximum(deviance_reductions - _LINE_PENALTY * parameter_count, 0)
        if excess.sum() > _LINE_PENALTY * (2 + np.log(len(deviance_reductions))):
            return line
    innovations = prewhiten_segments(segments)
    if candidates := list_candidates(innovations):
        return _select_envelope(segments, refine_frequency(innovations, *candidates[0]))
    return None


def _is_resolved(frequency: float, bin_width: float, sfreq: float | None) -> bool:
    """Return whether a peak is in the range of the mains, or too sharp to be a rhythm."""
    if frequency >= (_MIN_MAINS_HZ / sfreq if sfreq else _MIN_MAINS_CYCLES):
        return frequency > 2 * bin_width
    max_bin_width = _FINE_BIN_HZ / sfreq if sfreq else _FINE_BIN_CYCLES
    return bin_width <= max_bin_width and frequency >= _MIN_BIN_INDEX * bin_width


def _select_envelope(segments: list[Floats], frequency: float) -> Line:
    """Choose the finest spacing that the penalised likelihood of any leading component prefers."""
    length = max(map(len, segments))
    counts = np.unique(np.round(2 ** np.arange(0, np.log2(max(length / _MIN_SPACING, 4.1)), 0.67)))
    lines = [Line(frequency, int(np.ceil(length / count))) for count in counts]
    lines = [line for line in lines if line.spacing <= _MAX_SPACING]
    # Whitening with the line present would hide its residual along with the line.
    residuals = _subtract_lines(segments, lines[-1:])
    whitening = _compute_whitening(residuals)
    fitted = (np.vstack(segments) - np.vstack(residuals)) @ whitening
    weights = whitening @ np.linalg.eigh(fitted.T @ fitted)[1][:, -_COMPONENT_COUNT:]
    components, costs = [segment @ weights for segment in segments], []
    for line in lines:
        penalty = _ENVELOPE_PENALTY * _count_parameters(segments, line.spacing)
        costs.append(_compute_deviance(_subtract_lines(components, [line])) + penalty)
    return lines[np.argmin(costs, axis=0).max()]


def _compute_deviance(segments: list[Floats]) -> Floats:
    """Return -2 times each channel's autoregressive log-likelihood, up to a constant."""
    innovations = np.vstack(prewhiten_segments(segments))
    return len(innovations) * np.log(np.mean(innovations**2, axis=0) + 1e-30)


def _count_parameters(segments: Sequence[Floats], spacing: int) -> int:
    return sum(2 * -(-len(segment) // spacing) for segment in segments)


def _build_design(length: int, lines: Sequence[Line]) -> sparse.csr_array:
    """Return each line's cosine and sine times its envelope's B-splines, and then a constant."""
    times, column_count = np.arange(length, dtype=float), 0
    values, columns = [], []
    for frequency, spacing in lines:
        basis_count = -(-length // spacing)
        degree = min(3, basis_count - 1)
        knots = np.pad(np.linspace(0, length, basis_count - degree + 1), degree, mode="edge")
        splines = BSpline.design_matrix(times, knots, degree, extrapolate=True)
        for carrier in (np.cos, np.sin):
            wave = carrier(2 * np.pi * frequency * times)
            values.append(splines.data.reshape(length, -1) * wave[:, None])
            columns.append(splines.indices.reshape(length, -1) + column_count)
            column_count += basis_count
    entries = np.column_stack([*values, np.ones(length)])
    indices = np.column_stack([*columns, np.full(length, column_count)])
    row_starts = entries.shape[1] * np.arange(length + 1)
    return sparse.csr_array((entries.ravel(), indices.ravel(), row_starts))


def _subtract_lines(segments: Sequence[Floats], lines: Sequence[Line]) -> list[Floats]:
    """Fit all `lines` and a constant to each segment by least squares, and subtract the lines."""
    residuals, lengths = list(segments), np.array([len(segment) for segment in segments])
    for length in np.unique(lengths) if lines else ():
        indices = np.flatnonzero(lengths == length).tolist()
        values = np.hstack([segments[index] for index in indices])
        design = _build_design(length, lines)
        # The ridge keeps the system regular at the Nyquist frequency, where the sine vanishes.
        gram = design.T @ design + 1e-8 * sparse.eye_array(design.shape[1])
        coefficients = splu(gram.tocsc(), diag_pivot_thresh=0).solve(
            design.T @ (values - values[0])
        )
        coefficients[-1] = 0
        cleaned = values - design @ coefficients
        for index, segment in zip(indices, np.hsplit(cleaned, len(indices)), strict=True):
            residuals[index] = segment
    return residuals
