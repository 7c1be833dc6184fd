"""Reports withhold private names in every form, keep public ones, and state what was fitted."""

import nibabel as nib
import numpy as np
import pandas as pd
import pytest

import covary
from covary.plot.style import format_label
from covary.report.activation import render_activation
from covary.report.privacy import WITHHELD, Redactor

RARE_DIAGNOSIS = "Creutzfeldt-Jakob disease, familial (E200K)"
COMMON_DIAGNOSIS = "Mild cognitive impairment, amnestic type"


@pytest.fixture(scope="module")
def redactor():
    rng = np.random.default_rng(0)
    index = pd.Index([f"P{number}" for number in range(280, 320)])
    eeg = pd.DataFrame(rng.normal(size=(40, 2)), index, ["P300", "P301_latency"])
    diagnoses = pd.Categorical([RARE_DIAGNOSIS] + [COMMON_DIAGNOSIS] * 39)
    views = {"eeg": eeg, "clinic": pd.DataFrame({"dx": diagnoses}, index)}
    return Redactor([covary.Views(views, groups=["-", "-1", *index[2:]])])


def test_feature_that_resembles_an_id_is_not_redacted(redactor):
    text = "Dropped 'P300' and P301_latency - a z-score of -1 - but not P301."
    assert redactor.redact_note(text) == text.replace("P301.", f"{WITHHELD}.")


def test_rare_level_that_ends_in_punctuation_is_withheld(redactor):
    assert redactor.redact_text(f"High: dx = {RARE_DIAGNOSIS}.") == f"High: {WITHHELD}."


@pytest.mark.parametrize("max_length", [24, 36])
def test_shortened_rare_level_is_withheld_in_figures(redactor, max_length):
    rare_label, common_label = (
        f"<text>{format_label(f'dx = {level}', max_length)}</text>".encode()
        for level in (RARE_DIAGNOSIS, COMMON_DIAGNOSIS)
    )
    assert redactor.redact_svg(rare_label).decode() == f"<text>{WITHHELD}</text>"
    assert redactor.redact_svg(common_label) == common_label


@pytest.mark.filterwarnings("ignore::covary.CovaryWarning")
@pytest.mark.parametrize("prepare", [None, covary.Prepare(max_dominant=0.9)])
def test_curve_marks_dropped_features(prepare):
    views = dict(covary.simulate(200, (4, 3), random_state=0).data.arrays)
    first_view = next(iter(views))
    views[first_view] = pd.DataFrame(views[first_view]).add_prefix("x")
    views[first_view]["seizures"] = 1.0 * (np.arange(200) < 2) if prepare else 0.1
    model, data = covary.CCA(1, prepare=prepare), covary.Views(views)
    curve = covary.sample_size_curve(
        model, data, sizes=[50, 100], n_resamples=3, random_state=0, n_jobs=1
    )
    table = curve.loadings
    assert table["dropped"].equals(table["feature"] == "seizures")
    assert table["dropped"].equals(table["loading"].isna())
    assert not table["significant"][table["dropped"]].any()


def test_activation_report_gives_the_timing_of_all_runs(monkeypatch):
    monkeypatch.setattr("covary.report.activation.render_svg", lambda *arguments: b"")
    rng, images = np.random.default_rng(0), []
    for repetition_time in (1.5, 2):
        image = nib.Nifti1Image(rng.normal(100, 1, (3, 3, 1, 60)), np.diag([3, 3, 3, 1]))
        image.header.set_zooms((3, 3, 3, repetition_time))
        image.header.set_xyzt_units("mm", "sec")
        images.append(image)
    events = pd.DataFrame({"onset": [10, 50], "duration": 15, "trial_type": "tap"})
    model = covary.fmri.LocalCCA(slice_time_ref=0.5).fit(images, [events, events])
    result = model.test("tap", n_resamples=39, random_state=0)
    text = render_activation(model, [result], "bold.nii", []).html
    assert "repetition time of 1.5 s and 2 s" in text
    assert "modelled at 0.75 s and 1 s" in text
