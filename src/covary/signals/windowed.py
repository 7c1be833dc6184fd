"""CCA in sliding windows, for intermittent coupling."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter1d

from covary.backend.arrays import Floats
from covary.core.errors import InputError
from covary.core.results import Result
from covary.core.scheme_names import Surrogate
from covary.core.seeds import RandomState, resolve_seed
from covary.core.validation import validate_choice, validate_count
from covary.data.views import Views
from covary.execution import choose_batch_size, resampling_job, run_batches
from covary.fitting.engine import FitOptions, Output, fit_batch
from covary.fitting.mode_arrays import CORRELATION, ModeArrays, concatenate_arrays
from covary.fitting.scoring import HELD_OUT_CORRELATION
from covary.nulls.distribution import sample_null_distribution
from covary.nulls.prewhitening import prewhiten_scores
from covary.resampling.streams import MAX_RESAMPLE_COUNT
from covary.resampling.surrogates import SURROGATE_SCHEMES
from covary.signals.covariance_fits import VIEWS, CovarianceDraws, CovarianceSource
from covary.signals.embedding import center_segment
from covary.signals.lagged import validate_shrinkage
from covary.signals.line_noise import LineNoise, detect_line_noise, format_line_noise
from covary.signals.recordings import align_segments, convert_to_recording
from covary.signals.window_moments import compute_window_covariances
from covary.solvers.mode_matching import normalize_columns

_NOISE_SURROGATE_COUNT, _ENVELOPE_SD_IN_SAMPLES = 20, 3.0


@dataclass(frozen=True, repr=False, eq=False)
class WindowedResult(Result):
    """The result of `windowed_cca`, for the first mode of each window."""

    windows: pd.DataFrame
    """`trial, start, stop, r, r_next, r_noise, p`; `stop` is the first sample after the window.

    `r_next` is the correlation under this window's weights in the next disjoint window.
    `r_noise` is the surrogates' mean `r`. `p` is corrected over all windows.
    """
    loadings: dict[str, pd.DataFrame]
    """For "X" and "Y", windows x channels. Each window's sign is aligned with the previous one."""
    n_resamples: int
    scheme: str
    seed: int
    line_frequencies: tuple[float, ...]
    """The removed line noise: in Hz, or in cycles per sample if `sfreq` is None."""
    sfreq: float | None

    def to_frame(self) -> pd.DataFrame:
        return self.windows

    def _format_title(self) -> str:
        return (
            f"CCA in {len(self.windows):,} windows, against {self.n_resamples:,} surrogates "
            f"(scheme {self.scheme!r}, seed {self.seed})"
        ) + format_line_noise(self.line_frequencies, self.sfreq)


@dataclass(frozen=True)
class _Windows:
    """The windows of a recording whose trials are concatenated."""

    source: CovarianceSource
    starts: NDArray[np.intp]
    next_starts: NDArray[np.intp]
    """Those of the next disjoint windows. A window that has none is its own."""
    length: int
    step: int
    batch_size: int

    def fit_windows(self, tables: list[Floats], outputs: Output, batch: range) -> ModeArrays:
        """Fit the first mode in the windows of `batch`. `HELD_OUT` scores it in the next ones."""
        starts = [self.starts, self.next_starts][: 1 + (Output.HELD_OUT in outputs)]
        covariances = (
            compute_window_covariances(tables, s[batch.start : batch.stop], self.length, self.step)
            for s in starts
        )
        return fit_batch(self.source, CovarianceDraws(*covariances), FitOptions(outputs, 1))

    def compute_correlations(self, x: Floats, surrogates: Floats) -> Floats:
        """Return (surrogates, windows): the first correlations, for a stack of versions of Y."""
        count = len(surrogates)
        tables = [np.tile(x, (count, 1)), surrogates.reshape(count * len(x), -1)]
        stacked = replace(self, starts=(len(x) * np.arange(count)[:, None] + self.starts).ravel())
        fits = [
            stacked.fit_windows(tables, Output.CORRELATIONS, range(start, start + self.batch_size))
            for start in range(0, len(stacked.starts), self.batch_size)
        ]
        return concatenate_arrays(fits)[CORRELATION].reshape(count, -1)


def _normalize_series(x: Floats, y: Floats, trial_indices: NDArray[np.intp]) -> list[Floats]:
    """Return `x` and `y`, prewhitened and divided by their smoothed amplitude envelopes.

    Shared bursts of noise would otherwise produce spurious coupling.
    """
    tables, normalized = {"X": x, "Y": y}, []
    data = Views({name: values[:, :1] for name, values in tables.items()}, groups=trial_indices)
    prewhitened = prewhiten_scores(
        {name: normalize_columns(values) for name, values in tables.items()}, data
    )[0]
    for values in map(normalize_columns, prewhitened.values()):
        power = gaussian_filter1d(np.vecdot(values, values), _ENVELOPE_SD_IN_SAMPLES)
        normalized.append(values / np.sqrt(power + 1e-6 * power.mean() + 1e-300)[:, None])
    return normalized


@resampling_job()
def windowed_cca(
    X: Any,
    Y: Any,
    window: int,
    *,
    step: int | None = None,
    shrinkage: float = 0.0,
    remove_line_noise: bool = True,
    n_resamples: int = 199,
    scheme: Surrogate = "shift",
    random_state: RandomState = None,
    n_jobs: int | None = -1,
) -> WindowedResult:
    """Compute the first canonical correlation in sliding windows, and test it against surrogates.

    Short windows give high and variable correlations, even in noise. The test identifies windows
    with coupling. It does not test whether the coupling changes over time.

    Parameters
    ----------
    X, Y
        Samples x channels, lists or stacks of such trials, or MNE objects.
    window, step : int
        In samples. The default `step` is half of `window`. Every window lies within one trial.
    shrinkage : float
        As for `RidgeCCA`.
    remove_line_noise : bool
        Regress out line noise and other steady sinusoids, as in `canonical_granger`.
    n_resamples, scheme, random_state, n_jobs
        These control the surrogates of `Y`. `n_resamples=0` skips the test.

    Examples
    --------
    >>> x, y = np.random.default_rng(0).normal(size=(2, 1000, 3))
    >>> y[400:500, 0] += 2 * x[400:500, 1]
    >>> windows = windowed_cca(x, y, 100, step=100, random_state=0).windows
    >>> windows.loc[windows["r"].idxmax(), "start"]
    np.int64(400)
    """
    validate_choice("scheme", scheme, SURROGATE_SCHEMES)
    x_recording = convert_to_recording(X)
    y_recording = convert_to_recording(Y, "Y")
    seed = resolve_seed(random_state)
    recordings = [align_segments(x_recording, y_recording, ("X", "Y")), y_recording.segments]
    line_noise = LineNoise([], x_recording.sfreq or y_recording.sfreq)
    if remove_line_noise:
        line_noise = detect_line_noise(recordings, line_noise.sfreq)
        line_noise.check_removable(y_recording.segments)
    x, y = (
        np.vstack(list(map(center_segment, line_noise.subtract_from(segments))))
        for segments in recordings
    )
    window_length = validate_count("window, in samples,", window, 4)
    p = x.shape[1]
    lengths = y_recording.lengths
    step = validate_count("step, in samples,", window_length // 2 if step is None else step)
    resample_count = validate_count("n_resamples", n_resamples, 0, MAX_RESAMPLE_COUNT)
    shrinkage = validate_shrinkage(shrinkage, window_length, p + y.shape[1])
    positions = [
        (i, offset)
        for i, n in enumerate(lengths)
        for offset in range(0, n - window_length + 1, step)
    ]
    if not positions:
        raise InputError(
            f"window is {window_length:,} samples, but the longest trial has only {max(lengths):,}."
        )
    trials, offsets = np.array(positions).T
    starts = (np.cumsum(lengths) - lengths)[trials] + offsets
    has_next_window = offsets + 2 * window_length <= np.array(lengths)[trials]
    windows_per_batch = choose_batch_size(
        8 * (window_length + 8 * x.shape[1] + 8 * y.shape[1]) * (p + y.shape[1]), 256
    )
    next_starts = starts + window_length * has_next_window
    windows = _Windows(
        CovarianceSource(p, shrinkage), starts, next_starts, window_length, step, windows_per_batch
    )
    fit_windows = partial(windows.fit_windows, [x, y], Output.HELD_OUT | Output.LOADINGS)
    fits = concatenate_arrays(
        run_batches(fit_windows, len(starts), windows_per_batch, n_jobs, "Windows")
    )
    table = pd.DataFrame({"trial": trials + 1, "start": offsets, "stop": offsets + window_length})
    table["r"] = fits[CORRELATION][:, 0]
    table["r_next"] = np.where(has_next_window, fits[HELD_OUT_CORRELATION][:, 0], np.nan)
    loadings = np.hstack([fits["loading", view][..., 0] for view in VIEWS])
    loadings[1:] *= np.cumprod(np.where(np.vecdot(loadings[1:], loadings[:-1]) < 0, -1, 1))[:, None]
    if resample_count:
        trial_indices = np.repeat(np.arange(len(lengths)), lengths)
        surrogates = SURROGATE_SCHEMES[scheme](trial_indices, seed)
        normalized_x, normalized_y = _normalize_series(x, y, trial_indices)

        def compute_null_maximum(batch: range) -> Floats:
            surrogate_y = surrogates.transform_rows(normalized_y, batch)
            return windows.compute_correlations(normalized_x, surrogate_y).max(axis=1)

        def compute_noise_correlations(batch: range) -> Floats:
            return windows.compute_correlations(x, surrogates.transform_rows(y, batch))

        batch_size = choose_batch_size(
            4 * (x.nbytes + y.nbytes), max(1, windows_per_batch // len(starts))
        )
        noise_count = min(resample_count, _NOISE_SURROGATE_COUNT)
        table["r_noise"] = np.vstack(
            run_batches(compute_noise_correlations, noise_count, batch_size, n_jobs, "Noise level")
        ).mean(axis=0)
        (observed,) = windows.compute_correlations(normalized_x, normalized_y[None])
        table["p"] = sample_null_distribution(
            observed,
            compute_null_maximum,
            resample_count,
            batch_size,
            n_jobs,
            "Surrogates",
            surrogates.log_distinct_count,
        ).compute_p_values()
    views = {
        "X": (loadings[:, :p], x_recording.channels),
        "Y": (loadings[:, p:], y_recording.channels),
    }
    loadings_by_view = {
        name: pd.DataFrame(values, columns=channels) for name, (values, channels) in views.items()
    }
    return WindowedResult(
        table,
        loadings_by_view,
        resample_count,
        scheme,
        seed,
        line_noise.frequencies,
        line_noise.sfreq,
    )
