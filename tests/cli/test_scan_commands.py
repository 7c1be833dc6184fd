"""Images, markers and designs from the command line."""

import re
from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from nilearn.image import coord_transform, load_img
from numpy.testing import assert_allclose
from oracles import ROOT, SHARED_DIRECTORY, compute_residuals, get_shared_path
from scipy.stats import zscore

from covary import PatternMarker, load, save


def read_table(path):
    return pd.read_csv(path, index_col=0)


def copy_example_study(name):
    text = (ROOT / "examples" / f"{name}.toml").read_text()
    Path("example.toml").write_text(re.sub('"data/', f'"{SHARED_DIRECTORY.as_posix()}/data/', text))
    return Path("example.toml")


FAST_INFERENCE = (
    "\n[inference]\nsplits = 30\nbootstraps = 20\nsplit_halves = 4\nhalf_permutations = 0\n"
)


def test_maps_recover_the_signal_voxels(covary, scans):
    arguments = "brain=scans/*.nii.gz", "people.csv:iq", "--mask", "mask.nii.gz", "--method", "pls"
    assert "replicable" in covary("analyze", *arguments, "--out", "out")
    signal_mask, weights = scans.planted, nib.load("out/maps/brain_mode1_weight.nii.gz")
    assert_allclose(weights.affine, scans.affine)
    x = zscore(scans.values[:, scans.mask].astype(float))
    expected = x.T @ zscore(scans.people["iq"])
    assert_allclose(weights.get_fdata()[scans.mask], expected / np.linalg.norm(expected), atol=1e-6)
    p = nib.load("out/maps/brain_mode1_p.nii.gz").get_fdata()
    assert np.mean(p[signal_mask] < 0.05) > 0.8
    assert (p[~signal_mask] >= 0.05).all()
    assert "80 scans" in covary("check", "out/study.toml")
    covary("apply", "out/model.covary", "scans/sub-07.nii.gz", "--out", "new")
    scores = (
        read_table(f"{out}/scores.csv")["brain_mode1"].filter(like="07") for out in ("out", "new")
    )
    assert_allclose(*scores, atol=1e-5)


def test_4d_image_requires_ids(covary, scans):
    series = np.moveaxis(scans.values[::-1], 0, -1)
    nib.Nifti1Image(series, scans.affine).to_filename("all.nii.gz")
    nib.Nifti1Image(1.0 + scans.planted, scans.affine).to_filename("atlas.nii.gz")
    Path("ids.txt").write_text("\n".join(scans.people.index[::-1]))
    arguments = "all.nii.gz", "people.csv:iq", "--atlas", "atlas.nii.gz", "--out", "out"
    assert "but no subject ids" in covary("analyze", *arguments, status=2)
    assert "replicable" in covary("analyze", *arguments, "--ids", "ids.txt")
    loadings = nib.load("out/maps/all_mode1_loading.nii.gz").get_fdata()
    assert loadings[scans.planted].min() > 0.9


def test_ids_of_a_4d_image_may_have_visits(covary, scans):
    nib.Nifti1Image(np.moveaxis(scans.values, 0, -1), scans.affine).to_filename("all.nii")
    visits = {"participant_id": np.repeat(scans.people.index[:40], 2)}
    visits["eventname"] = ["baseline_year_1", "year_2"] * 40
    pd.DataFrame(visits).to_csv("ids.csv", index=False)
    pd.DataFrame(visits | {"iq": scans.people["iq"].to_numpy()})[::-1].to_csv(
        "long.csv", index=False
    )
    arguments = "all.nii", "long.csv:iq", "--ids", "ids.csv", "--atlas", "atlas.nii", "--out", "out"
    nib.Nifti1Image(1.0 * scans.planted, scans.affine).to_filename("atlas.nii")
    output = covary("analyze", *arguments, "--permutations", 99, "--bootstraps", 0, "--splits", 5)
    assert "80 rows belong to 40 people" in output
    expected = np.corrcoef(scans.values[:, scans.planted].mean(axis=1), scans.people["iq"])[0, 1]
    assert read_table("out/modes.csv")["r"].item() == pytest.approx(expected, abs=1e-4)


def test_marker_matches_python_api_and_scores_a_new_scan(covary, scans):
    covary("marker", "marker.toml", "--simulations", 20)
    marker = PatternMarker().fit(scans.values[:, scans.mask], scans.people["diagnosis"].to_numpy())
    for name, expected in (("pattern", marker.pattern_), ("z", marker.z_map_)):
        actual = nib.load(f"marker/maps/marker_{name}.nii.gz").get_fdata()[scans.mask]
        assert_allclose(actual, expected, atol=1e-4)
    assert load("marker/model.covary").threshold_ == pytest.approx(marker.threshold_)
    assert marker.scaling_ is None
    nib.Nifti1Image(3 * scans.values[5], scans.affine).to_filename("other_units.nii")
    assert "without a class" in covary("apply", "marker/model.covary", "other_units.nii")
    nib.Nifti1Image(scans.values[5], scans.affine).to_filename("new.nii")
    assert "Scored 1 scan" in covary("apply", "marker/model.covary", "new.nii", "--out", "one")
    assert_allclose(read_table("one/scores.csv")["score"], marker.scores_[5], atol=1e-4)
    output = covary("apply", "marker/model.covary", "marker.toml", "--out", "all")
    assert "Excluded 80 scans" in output and "Specificity" not in output
    assert_allclose(read_table("all/scores.csv")["score"], marker.scores_, atol=1e-4)


def test_marker_saves_a_rare_level_only_with_subject_data(covary, scans):
    confounds = 'confounds = { files = "people.csv", columns = "site" }\n'
    Path("marker.toml").write_text(Path("marker.toml").read_text() + confounds)
    sites = ["tromso"] * 4 + ["a", "b"] * 38
    scans.people.assign(site=sites).to_csv("people.csv")
    for options in ([], ["--subject-data"]):
        covary("marker", "marker.toml", "--simulations", 2, *options)
        assert (b"tromso" in Path("marker/model.covary").read_bytes()) == bool(options)


def test_apply_recenters_a_new_site_or_predicts_no_class(covary, scans):
    study = Path("marker.toml").read_text()
    confounds = 'confounds = { files = "people.csv", columns = "site" }\n'
    Path("marker.toml").write_text(study + confounds)
    Path("unlabelled.toml").write_text(study.splitlines()[0] + "\n" + confounds)
    scans.people.assign(site=["a", "b"] * 40).to_csv("people.csv")
    covary("marker", "marker.toml", "--simulations", 20)
    scans.people.assign(site=np.repeat(["a", "c", "d"], [36, 40, 4])).to_csv("people.csv")
    save(load("marker/model.covary"), "marker/model.covary", row_digests=False)  # as if new scans

    assert "4 without a class" in covary(
        "apply", "marker/model.covary", "marker.toml", "--out", "new"
    )
    scores = read_table("new/scores.csv")
    expected = ["derivation"] * 36 + ["site = c"] * 40 + [""] * 4
    assert scores["reference"].fillna("").tolist() == expected
    assert scores["predicted"].isna().tolist() == [False] * 76 + [True] * 4
    controls = scores.query("label == 'control' and reference == 'site = c'")
    leave_one_out_scores = read_table("marker/scores.csv").query("label == 'control'")[
        "pattern_left_out"
    ]
    assert controls["score"].mean() == pytest.approx(leave_one_out_scores.mean(), abs=1e-4)
    assert "We did not classify 4 scans" in Path("new/report.html").read_text()

    output = covary("apply", "marker/model.covary", "unlabelled.toml", "--out", "unlabelled")
    assert "44 without a class" in output


def test_mean_centered_pls(covary, tables):
    brain, people = tables
    arguments = "brain.csv", "design=people.tsv:sex,site", "--method", "mean_centered_pls"
    covary("analyze", *arguments, "--permutations", 99, "--out", "out")
    means = brain.groupby([people["sex"], people["site"]]).mean()
    expected = np.linalg.svd(means - means.mean(), compute_uv=False)
    assert_allclose(read_table("out/modes.csv")["singular_value"], expected, atol=1e-5)
    covary("apply", "out/model.covary", "out/study.toml", "--permutations", 99)
    scores = (read_table(f"{out}/scores.csv")["design_mode1"] for out in ("out", "replication"))
    assert_allclose(*scores, atol=1e-5)


def test_a_tuned_design_is_applied(covary, tables):
    Path("tuned.toml").write_text(
        """
        views.brain.files = "brain.csv"
        views.design = { files = "people.tsv", columns = ["sex", "site"] }
        model = { method = "mean_centered_pls", tune = { grid = { pca = [2, 3] }, folds = 2 } }
        """
        + FAST_INFERENCE
    )
    covary("run", "tuned.toml", "--permutations", 9, "--out", "out")
    covary("apply", "out/model.covary", "out/study.toml", "--permutations", 99)
    scores = (read_table(f"{out}/scores.csv")["design_mode1"] for out in ("out", "replication"))
    assert_allclose(*scores, atol=1e-5)


def test_stroke_lesions_voxelwise(covary, tmp_path, monkeypatch):
    data_directory = get_shared_path("data/soop_stroke")
    monkeypatch.chdir(tmp_path)
    (study := copy_example_study("soop_voxelwise")).write_text(
        study.read_text()
        + FAST_INFERENCE
        + "feature_splits = 0\n[prepare]\nexpand_confounds = false"
    )
    assert "replicable" in covary("run", study, "--permutations", 99)
    ids = read_table("results/scores.csv").index
    weights = load_img("results/maps/lesions_mode1_weight.nii.gz")
    lesions = load_img(data_directory / "lesions_5mm.nii.gz")
    people = pd.read_csv(data_directory / "participants.tsv", sep="\t", index_col=0).loc[ids]
    assert_allclose(weights.affine, lesions.affine)
    order = pd.Index((data_directory / "lesions_5mm_ids.txt").read_text().split()).get_indexer(ids)
    z = np.column_stack([people["age"].replace("89+", "89").astype(float), people["sex"] == "M"])
    actual, voxels = weights.get_fdata(), np.asanyarray(lesions.dataobj)
    x, y = (
        compute_residuals(v.astype(float), z)
        for v in (voxels[actual != 0][:, order].T, people["nihss"].to_numpy())
    )
    expected = zscore(x).T @ y
    assert_allclose(actual[actual != 0], expected / np.linalg.norm(expected), atol=1e-6)
    # The territory of the left middle cerebral artery.
    peak = coord_transform(*np.unravel_index(actual.argmax(), actual.shape), weights.affine)
    assert np.linalg.norm(np.subtract(peak, (-40, 0, 10))) < 30


def test_multiple_sclerosis_marker_outperforms_the_best_feature(covary, tmp_path, monkeypatch):
    get_shared_path("data/ms_dti")
    monkeypatch.chdir(tmp_path)
    covary("marker", copy_example_study("ms_dti_marker"), "--simulations", 200)
    measures = read_table("marker/markers.csv")
    assert len(read_table("marker/scores.csv")) == 141
    assert measures["auc"]["pattern"] > measures["auc"]["best feature"] > 0.55
    assert (measures["specificity"] > 0.93).all()


def test_scans_with_sessions_join_a_table_of_subjects(covary, scans):
    for path in Path("scans").iterdir():
        path.rename(path.with_name("smwp1" + path.name.replace(".nii", "_ses-2_T1w.nii")))
    covary("marker", "marker.toml", "--simulations", 20)
    marker = PatternMarker().fit(scans.values[:, scans.mask], scans.people["diagnosis"].to_numpy())
    assert_allclose(read_table("marker/scores.csv")["pattern"], marker.scores_, atol=1e-4)


@pytest.mark.parametrize(
    ("zeros", "missing", "feature_count"),
    [("auto", "drop", 168), ("auto", "impute", 210), ("real", "drop", 210)],
)
def test_zeros_and_missing_settings_control_uncovered_voxels(
    covary, scans, zeros, missing, feature_count
):
    scans.values[0, :, :, 1] = 0
    nib.Nifti1Image(scans.values[0], scans.affine).to_filename("scans/sub-00.nii.gz")
    Path("study.toml").write_text(
        f"""
        views.flow = {{ files = "scans/*.nii.gz", mask = "mask.nii.gz", zeros = "{zeros}" }}
        views.people = {{ files = "people.csv", columns = "iq" }}
        model.method = "pls"
        prepare.missing = "{missing}"
        """
    )
    assert f"{feature_count} of them used" in covary("check", "study.toml")
