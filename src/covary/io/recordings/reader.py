"""Recordings in files: MNE's formats, and tables with a column for each channel."""

import re
import unicodedata
import warnings
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd

from covary.core.diagnostics import collect_warnings, emit_warning
from covary.core.formatting import format_list
from covary.core.memory import check_memory
from covary.core.validation import import_optional
from covary.io.columns.selection import select_names
from covary.io.files import check_file_exists, wrap_read_errors
from covary.io.recordings.channels import (
    apply_channels_file,
    find_channels_file,
    infer_channel_types,
)
from covary.io.recordings.edf import BYTE_ENCODING, complete_edf, read_header
from covary.io.tables.reader import read_raw_columns, read_table
from covary.io.writing import encode_csv, sanitize_file_stem

_FIF_SUFFIXES, _EDF_SUFFIXES = (".fif", ".fif.gz"), (".edf", ".bdf")
_MNE_SUFFIXES = (*_FIF_SUFFIXES, *_EDF_SUFFIXES, ".gdf", ".vhdr", ".set", ".cnt", ".snirf")
_FIF_TIME_LIMIT = 2**31
"""FIF stores the start of a recording as a 32-bit count of seconds from 1970."""


def _open_with_mne(path: Path, mne: Any) -> Any:
    """Return `Raw` or `Epochs`, which FIF and EEGLAB store under the same suffix."""
    name = path.name.lower()
    if name.endswith(_FIF_SUFFIXES) and mne.what(path) == "epochs":
        return mne.read_epochs(path, preload=False)
    options = {"encoding": BYTE_ENCODING} if name.endswith(_EDF_SUFFIXES) else {}
    try:
        return mne.io.read_raw(path, preload=False, **options)
    except TypeError as error:  # MNE has no other test for the number of trials
        if "read_epochs_eeglab" not in str(error):
            raise
    return mne.read_epochs_eeglab(path)


def read_recording(path: Path) -> Any:
    """Read `path` as an MNE `Raw` or `Epochs` object, or as a data frame if it is a table."""
    if not path.name.lower().endswith(_MNE_SUFFIXES):
        with (
            collect_warnings()
        ):  # Discard warnings about columns that are only copied to the output.
            return read_table(path, id=False)
    check_file_exists(path)
    mne = import_optional("mne", "signals", f"To read {path.name}")
    with (
        wrap_read_errors(path, "recording"),
        warnings.catch_warnings(record=True, action="always") as caught,
        mne.use_log_level("warning"),
    ):
        warnings.filterwarnings("ignore", "(?s).*naming conventions")
        header = read_header(path) if path.name.lower().endswith(_EDF_SUFFIXES) else None
        if header and header.is_discontinuous:  # `complete_edf` restores these annotations
            warnings.filterwarnings("ignore", r"(Omitted|Limited) \d+ annotation")
        recording = _open_with_mne(path, mne)
        epoch_count = len(getattr(recording, "events", [0]))
        value_count = len(recording.ch_names) * len(recording.times) * epoch_count
        check_memory(
            72 * value_count, f"Cleaning {path.name}", "Cut it into parts, or downsample it."
        )
        recording.load_data()
        if header:
            complete_edf(recording, path, header, mne)
    for warning in caught:
        if warning.category is RuntimeWarning:
            emit_warning(f"{path.name}: {warning.message}")
    if channels_file := find_channels_file(path):
        apply_channels_file(recording, channels_file)
    return recording


def list_source_files(path: Path, source: Any) -> list[Path]:
    """Return all files that the recording `source` was read from."""
    files = [path, *getattr(source, "filenames", ()), find_channels_file(path)]
    return list(dict.fromkeys(Path(file) for file in files if file))


def select_channels(patterns: list[str], source: Any) -> list[str]:
    """Return the channels that match `patterns`: case-insensitive names, globs or MNE types.

    A channel that is marked as bad is included only if `patterns` has its exact name.
    """
    if isinstance(source, pd.DataFrame):
        return select_names(patterns, list(source), "channel")
    channel_types = infer_channel_types(source)
    selected_names: list[str] = []
    for pattern in patterns:
        names_of_type = [
            name
            for name, channel_type in channel_types.items()
            if channel_type == pattern and pattern not in channel_types
        ]
        selected_names += names_of_type or select_names([pattern], list(channel_types), "channel")
    return [
        name
        for name in dict.fromkeys(selected_names)
        if name in patterns or name not in source.info["bads"]
    ]


def _transliterate_name(name: str) -> str:
    letters = (c for c in unicodedata.normalize("NFKD", name) if not unicodedata.combining(c))
    return "".join(letters).encode("ascii", "backslashreplace").decode()


def _adapt_to_fif(recording: Any, cleaned_names: list[Any]) -> None:
    """Change in place what FIF cannot store: the original units, some names, and some dates."""
    inferred_types = {
        name: channel_type
        for name, channel_type in infer_channel_types(recording).items()
        if name not in cleaned_names and recording.get_channel_types([name]) != [channel_type]
    }
    recording.set_channel_types(inferred_types, on_unit_change="ignore", verbose="error")
    new_names: dict[str, str] = {}
    for name in (name for name in recording.ch_names if not name.isascii()):
        new_name = _transliterate_name(name)
        while new_name in (*recording.ch_names, *new_names.values()):
            new_name += "_"
        new_names[name] = new_name
    if new_names:
        recording.rename_channels(new_names, verbose="error")
        emit_warning(
            f"FIF stores ASCII names, so {format_list(new_names)} became "
            f"{format_list(new_names.values())}."
        )
    start = recording.info["meas_date"]
    if start is not None and abs(start.timestamp()) >= _FIF_TIME_LIMIT:
        recording.set_meas_date(None)
        emit_warning("FIF stores dates from 1902 to 2037, so the cleaned file has no start date.")


def serialize_recording(
    source: Any, input_path: Path, cleaned_names: list[Any]
) -> dict[str, bytes]:
    """Return the content of each output file by name: CSV for a table, and otherwise FIF.

    MNE splits FIF files at 2 GB. An MNE object is adapted to that format in place.
    """
    stem = sanitize_file_stem(re.sub(r"([-_](raw|epo))?\.\w+(\.gz)?$", "", input_path.name))
    if isinstance(source, pd.DataFrame):
        for name, cells in read_raw_columns(
            input_path, [column for column in source if column not in cleaned_names]
        ).items():
            if source[name].dtype.kind != "f" or cells.str.match(r"0\d|[Nn]").any():
                source = source.assign(**{name: cells})
        numbers = source.select_dtypes("float")
        integer_columns = [
            n
            for n, values in numbers.items()
            if np.all((values.dropna() % 1 == 0) & (values.dropna().abs() < 2**53))
        ]
        return {f"{stem}.csv": encode_csv(source.astype(dict.fromkeys(integer_columns, "Int64")))}
    _adapt_to_fif(source, cleaned_names)
    with TemporaryDirectory() as directory:
        source.save(
            Path(directory, f"{stem}_{'epo' if hasattr(source, 'events') else 'raw'}.fif"),
            verbose="error",
        )
        return {file.name: file.read_bytes() for file in sorted(Path(directory).iterdir())}
