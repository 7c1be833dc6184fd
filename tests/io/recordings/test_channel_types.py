"""Auxiliary channels of sleep recordings are not EEG."""

import mne
import numpy as np

from covary.io.recordings.channels import infer_channel_types


def test_polysomnography_labels_give_channel_types():
    expected = {"C3-M2": "eeg", "E1": "eeg", "LAT1": "eeg", "E1-M2": "eog", "E2-M1": "eog"}
    expected |= {"LAT": "emg", "LLeg": "emg", "Leg2": "emg", "Cannula": "resp", "PPG": "misc"}
    info = mne.create_info(list(expected), 100.0, "eeg")
    raw = mne.io.RawArray(np.zeros((len(expected), 5)), info, verbose="error")
    assert infer_channel_types(raw) == expected
