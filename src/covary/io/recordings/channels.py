"""Infer the channel types of a recording whose format labels every channel as EEG."""

import re
from pathlib import Path
from typing import Any

from covary.core.errors import InputError
from covary.core.formatting import format_list
from covary.io.bids import find_inherited_files
from covary.io.tables.reader import read_raw_columns

BRAIN_TYPES = ("eeg", "mag", "grad", "seeg", "ecog", "dbs", "hbo", "hbr", "fnirs_od", "csd")

_NAME_PATTERNS = {
    "seeg": r"^seeg ",
    "ecog": r"^ecog ",
    "dbs": r"^dbs ",
    "eog": r"eog|\b[lr]oc\b|\be[12][-:][ma][12]\b",
    "ecg": r"e[ck]g",
    "emg": r"emg|chin|\b[lr]?leg\d?\b|^[lr]at$",
    "resp": r"resp|flow|nasal|cannula|cpap|\b(thor|abd|chest)",
    "misc": r"mark|trig|status|event|(?<![a-z])acc|accel|gyr(?!us)|gsr|eda\b|pulse|pleth|s[ap]o2"
    r"|\bppg|(?<![a-z])temp\b|photic|snor|\b(hr|erg|mcg|light|sound|position|bio|misc|stim)\b",
}
"""The pattern of channel names for each MNE type, including the type prefixes of EDF+."""
_VOLTAGE_UNIT = re.compile(r"([mµn]|milli|micro|nano)?v", re.IGNORECASE)
_BIDS_TYPES = {name.upper(): name for name in ("eeg", "seeg", "ecog", "dbs", "ecg", "emg", "resp")}
_BIDS_TYPES |= dict.fromkeys(("EOG", "HEOG", "VEOG"), "eog")
_BIDS_RECORDING = re.compile(r"(sub-.+)_(i?eeg|meg|nirs)\.\w+(\.gz)?")


def infer_channel_types(recording: Any) -> dict[str, str]:
    """Return the type of each channel of an MNE object.

    A channel of the type "eeg", which is the default of MNE's readers, gets another type if its
    name states one, or if other EEG channels are voltages and it is not.
    """
    types = dict(zip(recording.ch_names, recording.get_channel_types(), strict=True))
    eeg_names = [name for name, channel_type in types.items() if channel_type == "eeg"]
    units = getattr(recording, "_orig_units", None) or {}  # MNE has no public access to them
    voltage_names = {name for name in eeg_names if _VOLTAGE_UNIT.fullmatch(units.get(name, ""))}
    for name in eeg_names:
        has_other_unit = voltage_names and name in units and name not in voltage_names
        named_types = (
            channel_type
            for channel_type, pattern in _NAME_PATTERNS.items()
            if re.search(pattern, name, re.IGNORECASE)
        )
        types[name] = next(named_types, "misc" if has_other_unit else "eeg")
    return types


def find_channels_file(path: Path) -> Path | None:
    """Return the `channels.tsv` that applies to a BIDS recording."""
    if not (match := _BIDS_RECORDING.fullmatch(path.name)):
        return None
    files = find_inherited_files(path, "channels.tsv", f"{match[1]}_channels.tsv")
    return files[-1] if files else None


def apply_channels_file(recording: Any, path: Path) -> None:
    """Mark the bad channels of a BIDS `channels.tsv`, and give its types to those called EEG."""
    spellings = [
        change_case(name)
        for name in ("name", "type", "status")
        for change_case in (str.lower, str.title, str.upper)
    ]
    columns = {name.lower(): cells for name, cells in read_raw_columns(path, spellings).items()}
    if not {"name", "type"} <= columns.keys():
        raise InputError(f"{path.name} must have the columns 'name' and 'type'.")
    types = dict(zip(recording.ch_names, recording.get_channel_types(), strict=True))
    names = columns["name"]
    if not names.isin(types).any():
        raise InputError(
            f"{path.name} lists {format_list(names, 3)}, but the recording has "
            f"{format_list(types, 3)}."
        )
    stated_types = {
        name: _BIDS_TYPES.get(bids_type, "misc")
        for name, bids_type in zip(names, columns["type"].str.upper(), strict=True)
        if types.get(name) == "eeg" and bids_type not in ("", "N/A")
    }
    recording.set_channel_types(stated_types, on_unit_change="ignore", verbose="error")
    if "status" in columns:
        bad_names = names[(columns["status"].str.lower() == "bad") & names.isin(types)]
        recording.info["bads"] = list(dict.fromkeys([*recording.info["bads"], *bad_names]))
