"""Surrogate time series, which preserve each run's autocorrelation and randomise its timing."""

from abc import abstractmethod
from itertools import pairwise
from math import inf, log
from typing import Any

import numpy as np
import pywt
from numpy.typing import NDArray
from scipy.fft import irfft, rfft

from covary.backend.arrays import Floats
from covary.resampling.permutations import ROW_MIXTURE_DTYPE, ResamplingScheme
from covary.resampling.streams import RandomStream, draw_random_orders, draw_random_words

_WAVELET_OPTIONS = {"wavelet": "db4", "mode": "periodization", "axis": 0}


class _SurrogateScheme(ResamplingScheme):
    """A scheme that transforms each run separately. `runs` holds each row's run index."""

    is_time_series = True

    def __init__(self, runs: NDArray[np.intp], seed: int) -> None:
        self._seed, self._runs = seed, runs
        self._run_lengths, self._members = np.bincount(runs), np.argsort(runs, kind="stable")
        self._run_ends = np.cumsum(self._run_lengths)


class CircularShiftScheme(_SurrogateScheme):
    """Shifts each run circularly by a separate random offset.

    Small shifts are included. They preserve part of a true association, but without them a chance
    association would not be compared with its neighbouring lags, and p-values would be too small.
    """

    scheme = "shift"
    description = "circularly shifting each run"

    def __init__(self, runs: NDArray[np.intp], seed: int) -> None:
        super().__init__(runs, seed)
        self._run_starts = (self._run_ends - self._run_lengths)[runs]
        self._row_offsets = np.argsort(self._members) - self._run_starts
        self.log_distinct_count = float(np.log(self._run_lengths).sum())

    def draw_batch(self, batch: range) -> NDArray[np.int64]:
        words = draw_random_words(
            self._seed, RandomStream.NULL_TRANSFORMS, batch, len(self._run_lengths)
        )
        shifts = (words % self._run_lengths.astype(np.uint64)).astype(np.int64)[:, self._runs]
        return self._members.take(
            self._run_starts + (self._row_offsets + shifts) % self._run_lengths[self._runs]
        )


class _OrthogonalScheme(_SurrogateScheme):
    """Randomises the coefficients of an orthogonal transform, identically in all columns.

    The cross-products of the columns are therefore preserved exactly. Each run's first coefficient
    is its mean, which is also preserved.
    """

    mixes_rows = True

    @abstractmethod
    def _transform_run(self, run: Floats) -> Floats: ...

    @abstractmethod
    def _invert_run(self, run: Floats) -> Floats: ...

    def to_coefficients(self, rows: Floats) -> Floats:
        runs = np.split(rows[self._members], self._run_ends[:-1])
        return np.concatenate([self._transform_run(run) for run in runs])

    def from_coefficients(self, coefficients: Floats) -> Floats:
        rows = np.empty_like(coefficients)
        runs = np.split(coefficients, self._run_ends[:-1])
        rows[self._members] = np.concatenate([self._invert_run(run) for run in runs])
        return rows


class PhaseScheme(_OrthogonalScheme):
    """Randomises the phase of each frequency, and preserves the amplitude spectrum exactly."""

    scheme = "phase"
    description = "randomising the phases of each run"

    def __init__(self, runs: NDArray[np.intp], seed: int) -> None:
        super().__init__(runs, seed)
        run_starts, rows = self._run_ends - self._run_lengths, np.arange(len(runs))
        offsets = rows - run_starts.repeat(self._run_lengths)
        lengths = self._run_lengths.repeat(self._run_lengths)
        self._cosine_rows = rows[(offsets % 2 == 1) & (offsets + 1 < lengths)]
        self._nyquist_rows = self._run_ends[self._run_lengths % 2 == 0] - 1  # a sign, but no phase
        self._paired_rows = rows
        self._paired_rows[self._cosine_rows] += 1
        self._paired_rows[self._cosine_rows + 1] -= 1
        self.log_distinct_count = (
            inf if len(self._cosine_rows) else len(self._nyquist_rows) * log(2)
        )

    def _transform_run(self, run: Floats) -> Floats:
        spectrum, coefficients = rfft(run, axis=0, norm="ortho"), np.empty_like(run)
        pairs = spectrum[1 : (len(run) + 1) // 2] * 2**0.5
        coefficients[0], coefficients[-1] = spectrum[0].real, spectrum[-1].real
        coefficients[1:-1:2], coefficients[2::2] = pairs.real, pairs.imag
        return coefficients

    def _invert_run(self, run: Floats) -> Floats:
        pairs = (run[1:-1:2] + 1j * run[2::2]) / 2**0.5
        spectrum = np.concatenate([run[:1], pairs, run[-1:]])[: len(run) // 2 + 1]
        return irfft(spectrum, len(run), axis=0, norm="ortho")

    def draw_batch(self, batch: range) -> NDArray[Any]:
        phase_count = len(self._cosine_rows)
        words = draw_random_words(
            self._seed, RandomStream.NULL_TRANSFORMS, batch, phase_count + len(self._nyquist_rows)
        )
        angles = words[:, :phase_count] * (2 * np.pi / 2.0**64)
        mixtures = np.zeros((len(batch), len(self._runs)), ROW_MIXTURE_DTYPE)
        self_weights, other_weights = mixtures["self_weight"], mixtures["other_weight"]
        mixtures["row"], self_weights[:] = self._paired_rows, 1
        self_weights[:, self._cosine_rows] = self_weights[:, self._cosine_rows + 1] = np.cos(angles)
        other_weights[:, self._cosine_rows] = sines = np.sin(angles)
        other_weights[:, self._cosine_rows + 1] = -sines
        self_weights[:, self._nyquist_rows] = _convert_to_signs(words[:, phase_count:])
        return mixtures


class WaveletScheme(_OrthogonalScheme):
    """Permutes and sign-flips the wavelet coefficients within each level, preserving its energy.

    Without sign flips, an oscillation whose period is a power of two would be invariant to every
    permutation.
    """

    scheme = "wavelet"
    description = "resampling the wavelet coefficients of each run"

    def __init__(self, runs: NDArray[np.intp], seed: int) -> None:
        super().__init__(runs, seed)
        # The remainder of each odd-length level is a separate class.
        counts = [
            c
            for n in self._run_lengths.tolist()
            for c in (*[1] * n.bit_count(), *_count_detail_coefficients(n))
        ]
        self._classes = np.repeat(np.arange(len(counts)), counts)
        self.log_distinct_count = (len(runs) - len(self._run_lengths)) * log(2)

    def _transform_run(self, run: Floats) -> Floats:
        length, remainders, details = len(run), [], []
        while len(run) > 1:
            # Padding an odd length would break orthogonality, so the last value is held back.
            remainders += [run[-1:]] * (len(run) % 2)
            run, detail = pywt.dwt(run[: len(run) // 2 * 2], **_WAVELET_OPTIONS)
            details.append(detail)
        return np.concatenate(
            [_reflect_mean_to_first(np.concatenate([*remainders, run]), length), *details]
        )

    def _invert_run(self, run: Floats) -> Floats:
        ends = np.cumsum([len(run).bit_count(), *_count_detail_coefficients(len(run))])
        remainders = list(_reflect_mean_to_first(run[: ends[0]], len(run)))
        series = remainders.pop()[None]
        for level, (start, stop) in reversed(list(enumerate(pairwise(ends)))):
            series = pywt.idwt(series, run[start:stop], **_WAVELET_OPTIONS)
            if len(run) >> level & 1:
                series = np.concatenate([series, remainders.pop()[None]])
        return series

    def draw_batch(self, batch: range) -> NDArray[Any]:
        mixtures = np.zeros((len(batch), len(self._runs)), ROW_MIXTURE_DTYPE)
        mixtures["row"] = draw_random_orders(
            self._seed, RandomStream.NULL_TRANSFORMS, batch, self._classes
        )
        mixtures["other_weight"] = _convert_to_signs(
            draw_random_words(self._seed, RandomStream.SIGNS, batch, len(self._runs))
        )
        mixtures["other_weight"][:, self._run_ends - self._run_lengths] = 1
        return mixtures


def _convert_to_signs(words: NDArray[np.uint64]) -> Floats:
    return 1.0 - 2.0 * (words >> np.uint64(63))


def _count_detail_coefficients(length: int) -> list[int]:
    """Return the number of detail coefficients at each level, from the finest."""
    return [int(length) >> level for level in range(1, int(length).bit_length())]


def _reflect_mean_to_first(smooth: Floats, length: int) -> Floats:
    """Apply the Householder reflection that maps a constant series to the first coefficient."""
    axis = np.sqrt([2**bit / length for bit in range(length.bit_length()) if length >> bit & 1])
    axis[0] += 1
    return smooth - np.multiply.outer(axis, np.tensordot(axis, smooth, 1)) / axis[0]


SURROGATE_SCHEMES: dict[str, type[_SurrogateScheme]] = {
    cls.scheme: cls for cls in (CircularShiftScheme, PhaseScheme, WaveletScheme)
}
