"""What MNE's reader of EDF and BDF omits: encodings, some units, and discontinuous records."""

import re
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import chardet
import numpy as np

from covary.backend.arrays import Floats

BYTE_ENCODING = "latin1"
"""MNE reads text in this encoding, which has a character for each byte."""

_HEADER_BYTES = 256
"""The size of the file header, and of each signal's header."""
_VOLTS_PER_UNIT = {"uv": 1e-6, "µv": 1e-6, "μv": 1e-6, "mv": 1e-3, "nv": 1e-9}
_UNITS_SCALED_BY_MNE = (b"uV", b"\xb5V", b"mV")
_RECORD_ONSET = re.compile(rb"[+-]\d+(\.\d*)?")


@dataclass(frozen=True)
class EdfHeader:
    """The fields that MNE does not expose."""

    is_discontinuous: bool
    record_duration: float
    units: list[bytes]
    """The physical unit of each signal other than annotations."""
    data_offset: int
    record_bytes: int
    annotation_slices: list[slice]
    """The bytes of each annotation signal within a record."""


def read_header(path: Path) -> EdfHeader:
    """Parse the header of an EDF or BDF file."""
    with path.open("rb") as stream:
        header = stream.read(_HEADER_BYTES).replace(b"\0", b" ")
        signal_count = int(header[252:256])
        signal_headers = stream.read(_HEADER_BYTES * signal_count).replace(b"\0", b" ")

    def get_field(offset: int, width: int) -> list[bytes]:
        starts = range(offset * signal_count, (offset + width) * signal_count, width)
        return [signal_headers[start : start + width].strip() for start in starts]

    is_annotation = [label[1:] == b"DF Annotations" for label in get_field(0, 16)]
    sample_bytes = 3 if path.suffix.lower() == ".bdf" else 2
    edges = np.cumsum([0, *map(int, get_field(216, 8))]) * sample_bytes
    return EdfHeader(
        is_discontinuous=header[193:197] == b"DF+D",
        record_duration=float(header[244:252]),
        units=[unit for i, unit in enumerate(get_field(96, 8)) if not is_annotation[i]],
        data_offset=_HEADER_BYTES * (1 + signal_count),
        record_bytes=int(edges[-1]),
        annotation_slices=[slice(edges[i], edges[i + 1]) for i in np.flatnonzero(is_annotation)],
    )


def _decode_texts(texts: list[bytes]) -> list[str]:
    """Decode `texts` as UTF-8, which EDF+ prescribes, or as Windows-1252, which is common."""
    detection = chardet.detect(b"\n".join(texts), include_encodings=["utf-8", "cp1252"])
    return [text.decode(detection["encoding"] or BYTE_ENCODING, "replace") for text in texts]


def _map_decoded_texts(texts: Any) -> dict[str, str]:
    texts = [str(text) for text in dict.fromkeys(texts) if not text.isascii()]
    decoded_texts = _decode_texts([text.encode(BYTE_ENCODING) for text in texts])
    return dict(zip(texts, decoded_texts, strict=True))


def _scale_to_volts(raw: Any, header: EdfHeader) -> None:
    for index, unit in enumerate(_decode_texts(header.units)):
        scale = _VOLTS_PER_UNIT.get(unit.lower())
        if scale and header.units[index] not in _UNITS_SCALED_BY_MNE:
            raw[index] = raw.get_data([index]) * scale


def _read_annotation_signals(path: Path, header: EdfHeader) -> list[bytes]:
    """Return the annotation bytes of each complete record."""
    record_count = (path.stat().st_size - header.data_offset) // header.record_bytes
    records = np.memmap(
        path, np.uint8, "r", header.data_offset, (record_count, header.record_bytes)
    )
    return [
        b"".join(record[part].tobytes() for part in header.annotation_slices) for record in records
    ]


def _get_record_onsets(annotation_signals: list[bytes]) -> Floats:
    matches = [_RECORD_ONSET.match(signal) for signal in annotation_signals]
    if not all(matches):
        raise ValueError(f"data record {matches.index(None) + 1} of this EDF+D file has no time")
    onsets = np.array([float(match[0]) for match in matches if match])
    return onsets - onsets[0]


def _annotate_discontinuities(raw: Any, path: Path, header: EdfHeader, mne: Any) -> None:
    """Mark the boundaries of records that MNE concatenated, and shift the annotations to match."""
    signals, duration = _read_annotation_signals(path, header), header.record_duration
    record_onsets = _get_record_onsets(signals)
    with TemporaryDirectory() as directory:
        (annotations_path := Path(directory, "annotations.edf")).write_bytes(b"".join(signals))
        annotations = mne.read_annotations(annotations_path, encoding=BYTE_ENCODING)

    def remove_interruptions(times: Floats) -> Floats:
        records = np.maximum(np.searchsorted(record_onsets, times, "right") - 1, 0)
        return records * duration + np.clip(times - record_onsets[records], 0, duration)

    onsets = remove_interruptions(annotations.onset)
    durations = remove_interruptions(annotations.onset + annotations.duration) - onsets
    annotations = mne.Annotations(onsets, durations, annotations.description)
    is_join = np.abs(np.diff(record_onsets) - duration) > 0.5 / raw.info["sfreq"]
    for record in np.flatnonzero(is_join) + 1:
        annotations.append([record * duration] * 2, 0, ["BAD boundary", "EDGE boundary"])
    raw.set_annotations(annotations)


def complete_edf(raw: Any, path: Path, header: EdfHeader, mne: Any) -> None:
    """Correct a loaded `Raw` in place. MNE must have read it with `BYTE_ENCODING`."""
    _scale_to_volts(raw, header)
    if header.is_discontinuous and header.annotation_slices:
        _annotate_discontinuities(raw, path, header, mne)
    raw.annotations.rename(_map_decoded_texts(raw.annotations.description))
    raw.rename_channels(_map_decoded_texts(raw.ch_names))
