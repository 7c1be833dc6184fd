"""The time of each volume of a run, from the settings, the BIDS sidecars or the header."""

from pathlib import Path
from typing import Any

import numpy as np

from covary.backend.arrays import Floats
from covary.core.diagnostics import emit_warning
from covary.core.errors import InputError
from covary.io.bids import find_sidecars, read_sidecar
from covary.io.files import is_path
from covary.io.images.frames import Frames

MAX_REPETITION_TIME = 30

_MAX_JITTER = 0.1
_SECONDS_PER_UNIT = {"sec": 1.0, "msec": 1e-3, "usec": 1e-6}
_EXCLUSIVE_FIELDS = ("RepetitionTime", "VolumeTiming")


def _read_metadata(source: Any) -> dict[str, Any]:
    """Merge the sidecars. A more specific timing field replaces both inherited timing fields."""
    metadata: dict[str, Any] = {}
    for path in find_sidecars(Path(source)) if is_path(source) else ():
        fields = read_sidecar(path)
        if not fields.keys().isdisjoint(_EXCLUSIVE_FIELDS):
            metadata = {key: metadata[key] for key in metadata if key not in _EXCLUSIVE_FIELDS}
        metadata |= fields
    return metadata


def _get_seconds(metadata: dict[str, Any], field: str, run: Frames, ndim: int = 0) -> Floats:
    try:
        seconds = np.array(metadata[field], float)
    except (ValueError, TypeError):
        seconds = np.array(np.nan)
    if seconds.ndim != ndim or not np.isfinite(seconds).all():
        raise InputError(
            f"{field} in the sidecar of {run.name} must be {'a list' if ndim else 'a number'} of "
            f"seconds, but is {metadata[field]!r:.60}."
        )
    return seconds


def _get_header_repetition_time(run: Frames) -> float:
    step, unit = run.spacing
    seconds = step * _SECONDS_PER_UNIT.get(unit, np.nan)
    # Many programs write 1 if the repetition time is unknown.
    if step == 1 or not 0.01 < seconds < MAX_REPETITION_TIME:
        raise InputError(
            f"The header of {run.name} has {step:g} ({unit}) between volumes, which cannot be "
            "relied on. Give the repetition time in seconds, as t_r or --tr."
        )
    return seconds


def _get_volume_onsets(metadata: dict[str, Any], run: Frames) -> Floats:
    if "VolumeTiming" in metadata:
        field, onsets = "VolumeTiming", _get_seconds(metadata, "VolumeTiming", run, ndim=1)
        if len(onsets) != run.frame_count:
            raise InputError(
                f"{run.name} has {run.frame_count} volumes, but VolumeTiming in its sidecar has "
                f"{len(onsets)} times."
            )
        if onsets[0]:
            emit_warning(
                f"VolumeTiming of {run.name} starts at {onsets[0]:g} s. The events' onsets count "
                "from that first volume, as BIDS prescribes."
            )
    elif "RepetitionTime" in metadata:
        field = "RepetitionTime"
        onsets = np.arange(run.frame_count) * _get_seconds(metadata, field, run)
    else:
        return np.arange(run.frame_count, dtype=np.float64) * _get_header_repetition_time(run)
    intervals = np.diff(onsets)
    if intervals.min() <= 0 or np.median(intervals) > MAX_REPETITION_TIME:
        raise InputError(
            f"{field} in the sidecar of {run.name} puts {intervals.min():g} or more between "
            f"volumes. It must give seconds, above 0 and up to {MAX_REPETITION_TIME}."
        )
    return onsets - onsets[0]


def _get_start_time(metadata: dict[str, Any], run: Frames, interval: float) -> float:
    """Return the time within a volume to which its slices were interpolated."""
    is_corrected = metadata.get("SliceTimingCorrected")
    if "StartTime" in metadata and is_corrected is not False:
        start_time = float(_get_seconds(metadata, "StartTime", run))
        if not 0 <= start_time <= interval + 1e-6:
            raise InputError(
                f"StartTime in the sidecar of {run.name} is {start_time:g} s, outside the "
                f"repetition time of {interval:g} s. Correct it, or set slice_time_ref."
            )
        return start_time
    if is_corrected is True:
        emit_warning(
            "The sidecars state SliceTimingCorrected without StartTime, so the middle of each "
            "volume is the reference. Set slice_time_ref for another."
        )
        return interval / 2
    return 0.0


def get_frame_times(
    source: Any, run: Frames, t_r: float | None, slice_time_ref: float | None
) -> Floats:
    """Return the time of each volume in seconds, on the clock of the events' onsets."""
    metadata = _read_metadata(source) if t_r is None or slice_time_ref is None else {}
    onsets = _get_volume_onsets(metadata, run) if t_r is None else np.arange(run.frame_count) * t_r
    interval = float(np.diff(onsets).min())
    if slice_time_ref is None:
        return onsets + _get_start_time(metadata, run, interval)
    return onsets + slice_time_ref * interval


def get_repetition_time(frame_times: Floats) -> float:
    """Return the mean interval between volumes."""
    return round(float(np.diff(frame_times).mean()), 9)


def measure_jitter(frame_times: Floats) -> float:
    """Return the range of the intervals between volumes, as a fraction of their mean."""
    return float(np.ptp(np.diff(frame_times))) / get_repetition_time(frame_times)


def check_even_spacing(frame_times: Floats) -> None:
    """Raise InputError if the noise of successive volumes cannot be assumed stationary."""
    if measure_jitter(frame_times) > _MAX_JITTER:
        intervals = np.diff(frame_times)
        raise InputError(
            f"VolumeTiming has {intervals.min():g} to {intervals.max():g} s between volumes, but "
            "the surrogates require evenly spaced volumes, and would give p-values that are too "
            "small. Average each cluster of volumes, or use contrast_map without a test."
        )
