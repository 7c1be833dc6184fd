"""Convert arrays, data frames and MNE objects to continuous segments, and back."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from covary.backend.arrays import Floats
from covary.core.diagnostics import emit_warning
from covary.core.errors import InputError
from covary.core.formatting import format_list, suggest_name
from covary.core.validation import validate_nonnegative
from covary.io.recordings.channels import BRAIN_TYPES, infer_channel_types

_BOUNDARY_PATTERN = re.compile(r"boundary|^edge|^new segment", re.I)
_TARGET_ARTIFACT_PATTERN = re.compile(r"musc|emg|blink|eog|eye|sacc", re.I)


@dataclass(frozen=True)
class Recording:
    """Trials, epochs or the parts between boundary annotations, each as samples x channels."""

    segments: list[Floats]
    channels: pd.Index
    sfreq: float | None
    copy_with_segments: Callable[[list[Floats]], Any]
    """Returns a copy of the input in which the selected channels have new values."""
    bad_slices: Sequence[slice] = ()
    """The samples to exclude from fitting, as slices of the concatenated segments."""

    def drop_bad_samples(self, segments: list[Floats]) -> list[Floats]:
        """Split `segments`, which have this recording's lengths, around its bad samples."""
        if not self.bad_slices:
            return segments
        is_good, good_segments = np.ones(sum(self.lengths), bool), []
        for bad_slice in self.bad_slices:
            is_good[bad_slice] = False
        for segment, mask in zip(
            segments, np.split(is_good, np.cumsum(self.lengths)[:-1]), strict=True
        ):
            edges = np.flatnonzero(np.diff(mask, prepend=False, append=False))
            good_segments += [segment[a:b] for a, b in edges.reshape(-1, 2) if b - a > 1]
        if not good_segments:
            raise InputError("All of the recording is annotated as bad.")
        return good_segments

    @property
    def lengths(self) -> list[int]:
        """The number of samples in each segment."""
        return [len(segment) for segment in self.segments]


def is_mne(source: Any) -> bool:
    """Return whether `source` is a `Raw`, `Epochs` or `Evoked`, without importing MNE."""
    return hasattr(source, "info") and hasattr(source, "apply_function")


def _resolve_picks(
    picks: Any, names: Sequence[Any], channel_types: Sequence[str] = ()
) -> list[int]:
    """Return the channel indices for a mask, or for names, MNE channel types or indices."""
    indices: list[int] = []
    if np.asarray(picks).dtype == bool:
        if np.shape(picks) != (len(names),):
            raise InputError(
                f"A boolean mask of channels must have {len(names)} values, but got "
                f"{np.size(picks)}."
            )
        return np.flatnonzero(picks).tolist()
    for pick in [picks] if np.ndim(picks) == 0 else picks:
        matches = [i for i, name in enumerate(names) if name == pick]
        matches = matches or [
            i for i, channel_type in enumerate(channel_types) if channel_type == pick
        ]
        if not matches and isinstance(pick, int | np.integer) and -len(names) <= pick < len(names):
            matches = [int(pick) % len(names)]
        if not matches:
            raise InputError(f"There is no channel {pick!r}. {suggest_name(pick, names)}")
        indices += matches
    return list(dict.fromkeys(indices))


def _convert_mne(source: Any, picks: Any, excluded_names: Sequence[Any]) -> Recording:
    names, channel_types = source.ch_names, list(infer_channel_types(source).values())
    if picks is None:
        indices = [i for i, channel_type in enumerate(channel_types) if channel_type in BRAIN_TYPES]
        non_brain_names = [
            name
            for name, stated_type, channel_type in zip(
                names, source.get_channel_types(), channel_types, strict=True
            )
            if stated_type in BRAIN_TYPES
            and channel_type not in BRAIN_TYPES
            and name not in excluded_names
        ]
        if indices and non_brain_names:
            emit_warning(
                f"The channels {format_list(non_brain_names)} are not brain signals according to "
                "their names or units, and are excluded."
            )
        indices = indices or list(range(len(names)))
    else:
        indices = _resolve_picks(picks, names, channel_types)
    picked_names = [] if picks is None else np.atleast_1d(picks).tolist()
    skipped_names = {
        *excluded_names,
        *(name for name in source.info["bads"] if name not in picked_names),
    }
    if not (indices := sorted(i for i in indices if names[i] not in skipped_names)):
        raise InputError("No channel remains after excluding bad channels and references.")
    values, boundaries, bad_slices = source.get_data(picks=indices).mT, set(), []
    if hasattr(source, "first_time"):
        annotations, sfreq = source.annotations, source.info["sfreq"]
        starts = np.round((annotations.onset - source.first_time) * sfreq).astype(int)
        for start, duration, description in zip(
            starts, annotations.duration, annotations.description, strict=True
        ):
            if _BOUNDARY_PATTERN.search(description):
                boundaries |= {int(start)} if 0 < start < len(values) else set()
            elif description.upper().startswith("BAD") and not _TARGET_ARTIFACT_PATTERN.search(
                description
            ):
                bad_slices.append(slice(max(0, start), max(0, start + round(duration * sfreq))))

    def copy_with_segments(segments: list[Floats]) -> Any:
        new_values = (np.array(segments) if values.ndim == 3 else np.vstack(segments)).mT
        copy = source.copy()
        copy = copy.load_data() if not getattr(copy, "preload", True) else copy
        return copy.apply_function(lambda _: new_values, indices, channel_wise=False, verbose=False)

    segments = list(values) if values.ndim == 3 else np.split(values, sorted(boundaries))
    return Recording(
        segments,
        pd.Index(names)[indices],
        float(source.info["sfreq"]),
        copy_with_segments,
        bad_slices,
    )


def _convert_to_matrix(values: Any) -> Any:
    array = np.ma.filled(values.astype(float), np.nan) if np.ma.isMA(values) else np.asarray(values)
    return array[:, None] if array.ndim == 1 else array


def _convert_tables(
    source: Any, picks: Any, excluded_names: Sequence[Any], label: str
) -> Recording:
    is_list = isinstance(source, list | tuple) and len(source) > 0 and hasattr(source[0], "shape")
    is_list = is_list and np.ndim(source[0]) > 0
    try:
        is_stack = not is_list and np.ndim(source) == 3
        trials = list(source) if is_list or is_stack else [source]
        tables = [
            trial if isinstance(trial, pd.DataFrame) else _convert_to_matrix(trial)
            for trial in trials
        ]
    except (ValueError, TypeError):
        tables = []
    if not tables or not all(trial.size and trial.ndim == 2 for trial in tables):
        raise InputError(
            f"{label} must be samples x channels, a list or stack of such trials, or MNE's Raw or "
            "Epochs."
        )
    if is_stack and tables[0].shape[1] > tables[0].shape[0]:
        raise InputError(
            f"{label} must be trials x samples x channels, but its shape is {np.shape(source)}. "
            "For an array in MNE's order, swap the last two axes. If the shape is correct, pass a "
            "list of the trials."
        )
    names, *other_names = (getattr(trial, "columns", range(trial.shape[1])) for trial in tables)
    if any(list(trial_names) != list(names) for trial_names in other_names):
        raise InputError(f"The trials of {label} differ in their channels.")
    all_indices = list(range(len(names)))
    indices = [
        i
        for i in (all_indices if picks is None else _resolve_picks(picks, list(names)))
        if names[i] not in excluded_names
    ]
    if not indices:
        raise InputError(f"No channel of {label} remains after applying picks and references.")

    def extract_values(table: Any) -> Floats:
        if isinstance(table, np.ndarray) and table.dtype.kind in "fiub":
            return np.asarray(table if indices == all_indices else table[:, indices], float)
        selected = pd.DataFrame(table).iloc[:, indices].infer_objects()
        for name, column in selected.items():
            if column.dtype.kind not in "fiub":
                sample = int(np.argmin(np.isfinite(pd.to_numeric(column, errors="coerce"))))
                raise InputError(
                    f"Channel {str(name)!r} of {label} must contain real numbers, but has "
                    f"{str(column.iloc[sample])!r} at sample {sample + 1:,}. Correct the value, or "
                    "select other channels."
                )
        return selected.to_numpy(float, na_value=np.nan)

    def replace_channels(original: Any, table: Any, segment: Floats) -> Any:
        if isinstance(original, pd.DataFrame):
            original = original.copy()
            original.isetitem(indices, segment)
            return original
        values = table.astype(table.dtype if table.dtype.kind == "f" else float)
        values[:, indices] = segment
        reshaped = values.reshape(np.shape(original))
        return (
            pd.Series(reshaped, original.index, name=original.name)
            if isinstance(original, pd.Series)
            else reshaped
        )

    def copy_with_segments(segments: list[Floats]) -> Any:
        copies = list(map(replace_channels, trials, tables, segments))
        return copies if is_list else np.array(copies) if is_stack else copies[0]

    return Recording(
        list(map(extract_values, tables)), pd.Index(names)[indices], None, copy_with_segments
    )


def convert_to_recording(
    source: Any,
    label: str = "X",
    picks: Any = None,
    sfreq: float | None = None,
    excluded_names: Sequence[Any] = (),
) -> Recording:
    """Validate `source`, and return the channels in `picks` that are not in `excluded_names`.

    The default `picks` are all columns, or MNE's good channels of brain signals. `label` names the
    input in error messages.
    """
    result = (
        _convert_mne(source, picks, excluded_names)
        if is_mne(source)
        else _convert_tables(source, picks, excluded_names, label)
    )
    for trial_number, segment in enumerate(result.segments, 1):
        if not np.isfinite(segment).all():
            sample, channel = np.argwhere(~np.isfinite(segment))[0]
            raise InputError(
                f"Channel {str(result.channels[channel])!r} of {label} has a missing or infinite "
                f"value at sample {sample + 1:,}"
                f"{f' of trial {trial_number}' * (len(result.segments) > 1)}. Interpolate it, or "
                "pass the segments around it as trials."
            )
    if sum(result.lengths) <= len(result.channels):
        raise InputError(
            f"{label} has {max(result.lengths):,} samples of {len(result.channels):,} channels. "
            "Samples must be in the rows, so transpose it."
        )
    if sfreq is not None and not validate_nonnegative("sfreq", sfreq):
        raise InputError(f"sfreq must be above 0, but got {sfreq!r}.")
    if sfreq and result.sfreq and not np.isclose(sfreq, result.sfreq):
        raise InputError(f"sfreq is {sfreq:g}, but the recording has {result.sfreq:g} Hz.")
    return replace(result, sfreq=result.sfreq or sfreq)


def align_segments(first: Recording, second: Recording, labels: tuple[str, str]) -> list[Floats]:
    """Return the segments of `first`, split or repeated to match the lengths of `second`."""
    first_lengths, second_lengths = first.lengths, second.lengths
    if first.sfreq and second.sfreq and not np.isclose(first.sfreq, second.sfreq):
        raise InputError(
            f"{labels[0]} has a sampling rate of {first.sfreq:g} Hz, but {labels[1]} has "
            f"{second.sfreq:g} Hz. Resample one of them."
        )
    if first_lengths == second_lengths:
        return first.segments
    if len(first_lengths) == 1 and set(second_lengths) == set(first_lengths):
        return first.segments * len(second_lengths)
    if first_lengths == [sum(second_lengths)]:
        return np.split(first.segments[0], np.cumsum(second_lengths)[:-1])
    raise InputError(
        f"{labels[0]} has {len(first_lengths)} trial(s) of {format_list(first_lengths, 3)} "
        f"samples, but {labels[1]} has {len(second_lengths)} of {format_list(second_lengths, 3)}. "
        "They must cover the same times."
    )


def check_channels(data: Recording, fitted_channels: pd.Index, label: str) -> None:
    """Raise InputError unless `data` has `fitted_channels`, in the same order."""
    if not data.channels.equals(fitted_channels):
        raise InputError(
            f"{label} has the {len(data.channels)} channels {format_list(data.channels)}, but the "
            f"model was fitted with the {len(fitted_channels)} channels "
            f"{format_list(fitted_channels)}. They must be the same, in the same order."
        )
