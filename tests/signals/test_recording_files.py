"""Recordings against the EDF+, EEGLAB, FIF and BIDS formats."""

import datetime
from pathlib import Path

import edfio
import mne
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.io import savemat

from covary import CovaryWarning
from covary.io.recordings.channels import infer_channel_types
from covary.io.recordings.reader import read_recording, select_channels, serialize_recording
from covary.signals import BSSCCA
from covary.signals.recordings import convert_to_recording

SFREQ = 100


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with mne.use_log_level("error"):
        yield


@pytest.fixture
def values(rng):
    return rng.normal(0, 10, (8, 4 * SFREQ))


def write_edf(name, values, units_by_label, replacements=(), **fields):
    """Write EDF or BDF, and then replace bytes that edfio would reject."""
    is_bdf = name.endswith(".bdf")
    signal_class, file_class = (
        (edfio.BdfSignal, edfio.Bdf) if is_bdf else (edfio.EdfSignal, edfio.Edf)
    )
    signals = [
        signal_class(row, SFREQ, label=label, physical_dimension=unit)
        for row, (label, unit) in zip(values, units_by_label.items(), strict=False)
    ]
    content = file_class(signals, **fields).to_bytes()
    for old, new in replacements:
        assert len(old) == len(new) and content.count(old) == 1
        content = content.replace(old, new)
    Path(name).write_bytes(content)
    return Path(name)


def save_and_read(raw, path):
    ((name, content),) = serialize_recording(raw, path, []).items()
    Path(name).write_bytes(content)
    return mne.io.read_raw(name)


def test_label_prefixes_give_the_types_that_mne_infers(values):
    labels = ["EEG Cz", "SEEG ACC1", "ECOG G1", "DBS 1", "EOG E1", "ECG II", "EMG L", "Resp nose"]
    path = write_edf("typed.edf", values, dict.fromkeys(labels, "uV"))
    expected = mne.io.read_raw_edf(path, infer_types=True).get_channel_types()
    assert list(infer_channel_types(read_recording(path)).values()) == expected


def test_names_and_units_exclude_channels_in_python_too(values):
    units = {"LACC1": "uV", "Gyrus2": "mV", "E1": "uV", "CO2": "mmHg", "Body": "", "LOC-A2": "uV"}
    raw = mne.io.read_raw(path := write_edf("sleep.bdf", values, units), preload=True)
    with pytest.warns(CovaryWarning, match="'CO2', 'Body', 'LOC-A2' are not brain signals"):
        assert list(BSSCCA().fit(raw).channels_) == ["LACC1", "Gyrus2", "E1"]
    assert select_channels(["eog"], raw) == ["LOC-A2"]
    assert list(convert_to_recording(raw, picks="eog").channels) == ["LOC-A2"]
    assert save_and_read(raw, path).get_channel_types()[3:] == ["misc", "misc", "eog"]


def test_every_spelling_of_a_voltage_is_scaled(values):
    units = {"a": "uV", "b": "uv", "c": "UV", "d": "nV", "e": "mV", "f": "V", "g": "xxV"}
    path = write_edf("units.edf", values, units, [(b"xxV", "µV".encode())])
    scales = np.array([1e-6, 1e-6, 1e-6, 1e-9, 1e-3, 1, 1e-6])[:, None]
    assert_allclose(read_recording(path).get_data() / scales, values[:7], atol=0.01)


@pytest.mark.parametrize("suffix", [".edf", ".bdf"])
@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_labels_and_annotations_keep_their_text(values, suffix, encoding):
    label, text = "Tempé".encode(encoding), "yeux fermés".encode(encoding)
    path = write_edf(
        f"text{suffix}",
        values,
        {"Tempe": "uV", "x" * len(label): "uV"},
        [(b"x" * len(label), label), (b"y" * len(text), text)],
        annotations=[edfio.EdfAnnotation(1, None, "y" * len(text))],
    )
    raw = read_recording(path)
    assert (raw.ch_names[1], raw.annotations.description[0]) == ("Tempé", "yeux fermés")
    with pytest.warns(CovaryWarning, match="'Tempé' became 'Tempe_'"):
        assert save_and_read(raw, path).ch_names == ["Tempe", "Tempe_"]


def test_discontinuous_records_are_separate_segments(values):
    """Records 3 and 4 start at 7 and 8 s, and the annotation lies 0.5 s into record 4."""
    replacements = [(b"+2\x14\x14", b"+7\x14\x14"), (b"+3\x14\x14", b"+8\x14\x14")]
    replacements += [(b"+3.5\x14", b"+8.5\x14"), (b"EDF+C", b"EDF+D")]
    annotations = [edfio.EdfAnnotation(3.5, None, "tone")]
    units = {"Cz": "uV", "Pz": "uV"}
    raw = read_recording(write_edf("d.edf", values, units, replacements, annotations=annotations))
    assert raw.annotations.onset[raw.annotations.description == "tone"].tolist() == [3.5]
    assert convert_to_recording(raw).lengths == [2 * SFREQ, 2 * SFREQ]


def test_a_start_date_before_1902_is_dropped(values):
    raw = mne.io.RawArray(values, mne.create_info(8, SFREQ, "eeg"))
    raw.set_meas_date(datetime.datetime(1900, 1, 1, tzinfo=datetime.UTC))
    raw.set_annotations(mne.Annotations(1.5, 0, "tone"))
    with pytest.warns(CovaryWarning, match="has no start date"):
        saved = save_and_read(raw, Path("anonymised.vhdr"))
    assert saved.annotations.onset.tolist() == [1.5]
    assert_allclose(saved.get_data(), values, rtol=1e-6)


@pytest.mark.filterwarnings("ignore:.*no event information")
def test_epochs_are_recognized_by_their_contents(values):
    epochs = np.float32(values[:2].reshape(2, 4, SFREQ).transpose(1, 0, 2))
    epochs.transpose(0, 2, 1).tofile("trials.fdt")
    dataset = {"data": "trials.fdt", "nbchan": 2, "pnts": SFREQ, "trials": 4, "srate": float(SFREQ)}
    dataset |= {"xmin": 0.0, "xmax": 0.99}
    dataset["chanlocs"] = np.array([("Cz",), ("Pz",)], [("labels", object)])
    savemat("trials.set", dataset, appendmat=False)
    eeglab_epochs = read_recording(Path("trials.set"))
    eeglab_epochs.save("trials.fif", verbose="error")
    for actual in (eeglab_epochs, read_recording(Path("trials.fif"))):
        assert_allclose(1e6 * actual.get_data(), epochs, rtol=1e-6)


@pytest.mark.parametrize("header", ["name\ttype\tunits\tstatus", "Name\tTYPE\tunits\tStatus"])
def test_an_inherited_channels_file_gives_types_and_bad_channels(values, header):
    Path("sub-1/eeg").mkdir(parents=True)
    units = dict.fromkeys(["1", "2", "3", "4"], "uV")
    path = write_edf("sub-1/eeg/sub-1_task-rest_eeg.edf", values, units)
    Path("sub-1/sub-1_channels.tsv").write_text(
        f"{header}\n1\tEEG\tuV\tgood\n2\tEEG\tuV\tbad\n3\tVEOG\tuV\tn/a\n4\tEEG\tuV\tgood\n"
    )
    raw = read_recording(path)
    assert list(convert_to_recording(raw).channels) == ["1", "4"]
    assert select_channels(["eog"], raw) == ["3"]
