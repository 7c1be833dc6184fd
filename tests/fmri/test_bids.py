"""Runs, their timing and their events, against the BIDS specification."""

import json
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import pytest
from bids import BIDSLayout
from nilearn.glm.first_level import make_first_level_design_matrix
from numpy.testing import assert_allclose

from covary import CovaryWarning, InputError
from covary.fmri import AdaptiveKernelCCA, LocalCCA
from covary.fmri.design import select_confounds
from covary.fmri.runs import open_runs
from covary.io.bids import find_sidecars

VOLUME_COUNT = 60
EVENTS = pd.DataFrame({"onset": [8.0, 40, 75], "duration": 10.0, "trial_type": "tap"})
BOLD = "sub-01/ses-a/func/sub-01_ses-a_task-tap_run-01_bold.nii"


@pytest.fixture(autouse=True)
def dataset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_file("dataset_description.json", {"Name": "Test", "BIDSVersion": "1.10.0"})


def write_file(name, content):
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, pd.DataFrame):
        content.to_csv(path, sep="\t", index=False, na_rep="n/a")
    else:
        path.write_text(content if isinstance(content, str) else json.dumps(content))
    return name


def write_bold(name, values=None):
    if values is None:
        values = np.random.default_rng(0).normal(100, 1, (3, 2, 1, VOLUME_COUNT))
    image = nibabel.Nifti1Image(np.float32(values), np.eye(4))
    image.header.set_zooms((1, 1, 1, 2_000))
    image.header.set_xyzt_units("mm", "msec")
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    image.to_filename(name)
    return name


def assert_regressor(model, frame_times, events=EVENTS):
    """Compare with nilearn's design on a grid of 0.1 s."""
    fine_times = np.arange(0, frame_times[-1] + 1, 0.1)
    design = make_first_level_design_matrix(fine_times, events, drift_model=None, oversampling=2)
    expected = np.interp(frame_times, fine_times, design["tap"])
    assert_allclose(model.design_matrices_[0]["tap"], expected, atol=0.03)


def test_sidecars_are_inherited_as_in_pybids(rng):
    entities = {"sub": ["1", "2"], "ses": ["a", "b"], "task": ["x", "y"], "run": ["1", "2"]}
    runs = pd.MultiIndex.from_product(entities.values())
    paths = []
    for sub, ses, task, run in runs:
        stem = f"sub-{sub}/ses-{ses}/func/sub-{sub}_ses-{ses}_task-{task}_run-{run}_bold"
        paths.append(Path(write_file(f"{stem}.nii", "")))
        for name in (
            f"task-{task}_bold",
            f"task-{task}_acq-other_bold",
            f"task-{task}_sbref",
            f"sub-{sub}/sub-{sub}_task-{task}_bold",
            f"sub-{sub}/ses-{ses}/sub-{sub}_ses-{ses}_run-0{run}_bold",
            stem,
        ):
            if rng.random() < 0.3:
                write_file(f"{name}.json", {f"Field{rng.integers(3)}": name})
    layout = BIDSLayout(Path.cwd(), validate=False)
    for path in paths:
        sidecars = [json.loads(file.read_text()) for file in find_sidecars(path)]
        metadata = {key: value for fields in sidecars for key, value in fields.items()}
        assert metadata == dict(layout.get_metadata(str(path.absolute())))
    assert max(len(find_sidecars(path)) for path in paths) > 2


def test_nearest_timing_and_events_files_take_precedence():
    write_file("task-tap_bold.json", {"VolumeTiming": [0, 1], "SliceTimingCorrected": True})
    write_file("sub-01/sub-01_bold.json", {"RepetitionTime": 3, "StartTime": 0.7})
    write_file("task-tap_events.tsv", EVENTS.assign(onset=1))
    write_file("sub-01/ses-a/sub-01_ses-a_run-1_events.tsv", EVENTS)
    write_file(BOLD.replace("run-01_bold.nii", "acq-other_events.tsv"), EVENTS.assign(onset=2))
    bold = write_bold(BOLD.replace("func/", "func/swr"))
    assert_regressor(AdaptiveKernelCCA().fit(bold), 0.7 + 3 * np.arange(VOLUME_COUNT))
    assert_regressor(LocalCCA(t_r=2).fit(bold), 0.7 + 2 * np.arange(VOLUME_COUNT))
    assert_regressor(LocalCCA(slice_time_ref=0).fit(bold), 3 * np.arange(VOLUME_COUNT))


def test_a_derivative_dataset_inherits_nothing_from_its_source():
    write_file("task-tap_bold.json", {"RepetitionTime": 3})
    write_file("derivatives/prep/dataset_description.json", {})
    assert LocalCCA().fit(write_bold(f"derivatives/prep/{BOLD}"), EVENTS).t_r_ == 2


def test_a_linked_image_has_the_sidecars_of_its_link():
    write_file("task-tap_bold.json", {"RepetitionTime": 3})
    Path(BOLD).parent.mkdir(parents=True)
    Path(BOLD).symlink_to(Path(write_bold(".git/annex/key.nii")).absolute())
    assert LocalCCA().fit(BOLD, EVENTS).t_r_ == 3


def test_clustered_volumes_are_sampled_at_their_times():
    times = (9.0 * np.arange(VOLUME_COUNT // 3)[:, None] + [0, 1.5, 3]).ravel()
    write_file("task-tap_bold.json", {"VolumeTiming": times.tolist()})
    assert_regressor(model := LocalCCA().fit(write_bold(BOLD), EVENTS), times)
    with pytest.raises(InputError, match=r"1\.5 to 6 s between volumes"):
        model.test("tap")


def test_slice_timing_correction_without_a_start_time_refers_to_the_middle():
    write_file("task-tap_bold.json", {"SliceTimingCorrected": True})
    with pytest.warns(CovaryWarning, match="without StartTime"):
        assert_regressor(LocalCCA().fit(write_bold(BOLD), EVENTS), 1 + 2 * np.arange(VOLUME_COUNT))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"RepetitionTime": 2_000}, "must give seconds"),
        ({"RepetitionTime": "2 s"}, "must be a number"),
        ({"VolumeTiming": [0, 2]}, "60 volumes, but VolumeTiming .* 2 times"),
        ({"VolumeTiming": [0] * VOLUME_COUNT}, "must give seconds"),
        ({"StartTime": 12}, "outside the repetition time"),
        ("{RepetitionTime: 2}", "not valid JSON"),
        ([2], "must hold a JSON object"),
    ],
)
def test_invalid_sidecars_are_named(content, message):
    write_file("task-tap_bold.json", content)
    with pytest.raises(InputError, match=message):
        LocalCCA().fit(write_bold(BOLD), EVENTS)


def test_two_events_files_at_one_level_are_ambiguous():
    write_file("task-tap_events.tsv", EVENTS)
    write_file("run-1_events.tsv", EVENTS)
    with pytest.raises(InputError, match="all apply to"):
        LocalCCA().fit(write_bold(BOLD))


@pytest.mark.parametrize(
    "names",
    [
        ("sub-1_part-mag_bold.nii", "sub-1_part-phase_bold.nii"),
        ("sub-1_space-T1w_desc-preproc_bold.nii", "sub-1_desc-preproc_bold.nii.gz"),
        ("sub-1_bold.nii", "wrsub-1_bold.nii"),
        ("echo-1/bold.nii", "echo-2/bold.nii"),
        ("tapping_e1.nii", "tapping_e2.nii"),
        ("tapping_e1.nii", "tapping_e2_ph.nii"),
        ("tapping.nii", "tapping_ph.nii"),
        ("tapping_e1_bold.nii", "tapping_e10_bold.nii.gz"),
        ("sub-1_desc-run1_bold.nii", "sub-1_desc-smoothRun01_bold.nii"),
    ],
)
def test_files_of_one_acquisition_are_not_runs(names):
    with pytest.raises(InputError, match="versions of one run"):
        LocalCCA().fit(list(map(write_bold, names)), [EVENTS] * 2)


@pytest.mark.parametrize(
    "names",
    [
        ("sub-1_desc-run1_bold.nii", "sub-1_desc-run2_bold.nii"),
        ("tapping_5_e1.nii", "tapping_7_e1.nii"),
    ],
)
def test_run_numbers_distinguish_files_with_version_markers(names):
    assert len(open_runs(list(map(write_bold, names)))) == 2


def test_text_column_of_confounds_is_ignored_unless_selected():
    table = pd.DataFrame({"trans_x": [0.1, 0.3], "rater": "checked", "rot_x": ["0.2", "high"]})
    with pytest.warns(CovaryWarning, match="text in column 'rater'"):
        assert list(select_confounds([table], None)[0]) == ["trans_x", "rot_x"]
    assert list(select_confounds([table], "rater")[0]) == ["rater"]


@pytest.mark.parametrize(
    ("bold_name", "motion_name", "labels", "cause"),
    [
        ("sub-1_dir-{}_bold.nii", "sub-1_dir-{}_desc-confounds_timeseries.tsv", "AP PA", "dir"),
        ("scans/ses-{}/bold.nii", "motion/ses-{}/motion.tsv", "pre post", "ses"),
        ("run{}.feat/bold.nii", "motion_run0{}.tsv", "1 2", "run"),
        ("{}/bold.nii", "{}/motion.tsv", "morning evening", "directory"),
    ],
)
def test_confounds_of_another_run_are_rejected(rng, bold_name, motion_name, labels, cause):
    bold = [write_bold(bold_name.format(label)) for label in labels.split()]
    motion = pd.DataFrame({"trans_x": rng.normal(size=VOLUME_COUNT)})
    confounds = [write_file(motion_name.format(label), motion) for label in labels.split()]
    assert len(LocalCCA().fit(bold, [EVENTS] * 2, confounds=confounds).design_matrices_) == 2
    with pytest.raises(InputError, match=f"they differ in '{cause}'"):
        LocalCCA().fit(bold, [EVENTS] * 2, confounds=confounds[::-1])


def test_events_without_an_onset_or_a_duration():
    rows = "onset\tduration\ttrial_type\nn/a\t5\tmiss\n8\t10\ttap\n40\tn/a\ttap\n"
    with pytest.warns(CovaryWarning, match="1 event without (an onset|a duration)"):
        model = LocalCCA().fit(write_bold(BOLD), write_file("events.tsv", rows))
    complete = pd.DataFrame({"onset": [8, 40], "duration": [10, 0], "trial_type": "tap"})
    expected = LocalCCA().fit(BOLD, complete).design_matrices_[0]
    pd.testing.assert_frame_equal(model.design_matrices_[0], expected)


@pytest.mark.parametrize("mark", ",.")
def test_three_decimals_are_never_thousands(mark):
    rows = f"onset;duration\n1{mark}500;10\n100;2{mark}250\n"
    events = pd.DataFrame({"onset": [1.5, 100], "duration": [10, 2.25]})
    actual, expected = (
        LocalCCA().fit(write_bold(BOLD), source).design_matrices_[0]
        for source in (write_file("events.csv", rows), events)
    )
    pd.testing.assert_frame_equal(actual, expected)


def test_events_as_typed_in_a_spreadsheet():
    rows = "Onset\tDuration\tTrial Type\tRT\n8,5\t10\tcafe\u0301\t0.5\n40\t10\tcaf\u00e9\t0.7\n"
    model = LocalCCA().fit(write_bold(BOLD), write_file("events.tsv", rows))
    events = pd.DataFrame({"onset": [8.5, 40], "duration": 10, "trial_type": "café"})
    expected = LocalCCA().fit(BOLD, events).design_matrices_[0]
    pd.testing.assert_frame_equal(model.design_matrices_[0], expected)
    with pytest.raises(InputError, match="a final period"):
        LocalCCA().fit(BOLD, events.assign(trial_type=["tap", "tap."]))


def test_voxels_that_leave_the_field_of_view_are_excluded(rng):
    values = rng.normal(100, 1, (3, 2, 1, VOLUME_COUNT))
    values[0, 0, 0, 20:30] = values[0, 1, 0, :3] = 0
    values[1, 0, 0] = rng.poisson(2, VOLUME_COUNT)  # real zeros
    statistics = LocalCCA().fit(write_bold(BOLD, values), EVENTS).glm_map("tap").get_fdata()
    assert (statistics.ravel() == 0).tolist() == [True, True, False, False, False, False]
