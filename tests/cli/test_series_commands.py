"""covary activation and covary denoise."""

import json
from pathlib import Path

import mne
import nibabel
import numpy as np
import pandas as pd
import pytest

from covary.fmri import LocalCCA
from covary.signals import BSSCCA

RUN_ARGUMENTS = ["sub-1_run-*_bold.nii.gz", "--surrogates", "99"]


def test_activation_matches_python_api(covary, runs):
    output = covary(
        "activation",
        *RUN_ARGUMENTS,
        "--confounds",
        "*_confounds.tsv:trans_?",
        "--contrast",
        "`<b>tap` - rest",
    )
    actual = nibabel.load(next(Path("activation/maps").glob("*_F_significant.nii.gz"))).get_fdata()
    model = LocalCCA().fit(
        RUN_ARGUMENTS[0], confounds="*_confounds.tsv", confound_columns=["trans_x"]
    )
    expected = model.contrast_map({"<b>tap": 1, "rest": -1}).get_fdata()
    np.testing.assert_allclose(actual, expected * runs, 1e-5)
    assert "4 significant voxels" in output
    assert pd.read_csv("activation/clusters.csv")["voxels"].tolist() == [4]
    record = json.loads(Path("activation/run.json").read_text())
    assert record["t_r"] == 2 and len(record["input_sha256"]) == 6
    assert "of 2 contrasts" in covary("activation", *RUN_ARGUMENTS, "--method", "kernel")
    assert len(list(Path("activation/maps").iterdir())) == 14


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            ["--events", "sub-1_run-10_events.tsv", "sub-1_run-2_events.tsv"],
            "would go with another run",
        ),
        (["--events", "sub-1_run-2_events.tsv"], "2 runs, but events"),
        (["--contrast", "rset"], "Did you mean 'rest'"),
        (["--confounds", "*_confounds.tsv"], "'confound dvars' of the confounds needs numbers"),
        (["--tr", "0.2"], "Are onsets in seconds"),
        (["--method", "kernel", "--psi", "2"], "--psi does not apply"),
        (["sub-1_run-2_bold.nii.gz"], "is given twice"),
    ],
)
def test_activation_rejects_invalid_input(covary, runs, options, message):
    assert message in covary("activation", *RUN_ARGUMENTS, *options, status=2)
    assert not Path("activation").exists()


def test_denoise_a_table(covary, eeg):
    assert "needs --sfreq" in covary("denoise", "eeg.csv", status=2)
    covary("denoise", "eeg.csv", "--sfreq", "250", "--channels", "c*")
    actual, channels = pd.read_csv("denoised/cleaned/eeg.csv"), list(eeg.columns[1:-1])
    expected = BSSCCA(window=4, sfreq=250, picks=channels).fit_transform(eeg)
    pd.testing.assert_frame_equal(actual, expected)
    assert not actual.equals(eeg) and Path("denoised/figures/before_after.svg").exists()
    rerun_arguments = ["denoised/cleaned/eeg.csv", "--sfreq", "250", "--channels", "c*"]
    assert "would overwrite" in covary("denoise", *rerun_arguments, status=2)


@pytest.mark.parametrize("name", ["s.edf", "s_raw.fif", "s-epo.fif"])
def test_denoise_recordings(covary, eeg, name):
    info = mne.create_info(["Fz", "Cz", "Pz", "Oz"], 250, "eeg")
    raw = mne.io.RawArray(1e-6 * eeg.iloc[:, 1:-1].T, info, verbose=False)
    source = mne.make_fixed_length_epochs(raw, 2, verbose=False) if "epo" in name else raw
    (source.export if name == "s.edf" else source.save)(name, verbose=False)
    covary("denoise", name)
    read_recording = mne.read_epochs if "epo" in name else mne.io.read_raw
    actual = read_recording(next(Path("denoised/cleaned").iterdir()), verbose=False).get_data()
    np.testing.assert_allclose(actual, BSSCCA(window=4).fit_transform(source).get_data(), atol=1e-7)
    assert "Cleaned 3 channels" in covary("denoise", name, "--reference", "fz", "--remove", "1")
    Path("broken.edf").write_bytes(b"0" * 100)
    assert "cannot be read" in covary("denoise", "broken.edf", status=2)
