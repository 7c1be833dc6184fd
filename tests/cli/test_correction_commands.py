"""Corrections, cluster tables and the univariate comparison in `analyze` and its outputs."""

from pathlib import Path

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from nilearn.image import coord_transform
from numpy.testing import assert_allclose, assert_array_equal

import covary as cv

FAST_OPTIONS = [
    "--permutations",
    "99",
    "--splits",
    "10",
    "--bootstraps",
    "0",
    "--split-halves",
    "0",
    "--out",
    "out",
]
FAST_ARGUMENTS = {"n_permutations": 99, "n_splits": 10, "n_bootstraps": 0, "n_split_halves": 0}


def test_clusters_of_both_tests_locate_the_signal(covary, scans):
    nib.Nifti1Image(1.0 + scans.planted, scans.affine).to_filename("atlas.nii.gz")
    Path("names.csv").write_text("index,name\n1,rest\n2,<b>cube\n")
    arguments = [
        "brain=scans/*.nii.gz",
        "people.csv:iq",
        "--mask",
        "mask.nii.gz",
        "--method",
        "pls",
    ]
    arguments += ["--correction", "cluster", "--feature-permutations", "199"]
    arguments += ["--label-atlas", "atlas.nii.gz", "--atlas-names", "names.csv"]
    assert "by cluster mass: 27 of 210 pairs" in covary("analyze", *arguments, *FAST_OPTIONS)
    for name, stem in (("clusters", "mode1_z"), ("univariate_clusters", "univariate_iq_t")):
        values = nib.load(f"out/maps/brain_{stem}_thresholded.nii.gz").get_fdata()
        assert_array_equal(values > 0, scans.planted)
        row = pd.read_csv(f"out/{name}.csv").iloc[0]
        peak = coord_transform(*np.unravel_index(values.argmax(), values.shape), scans.affine)
        assert_allclose(
            row[["x", "y", "z", "statistic"]].astype(float), [*peak, values.max()], 1e-6
        )
        expected = [27, 27 * 512, 0.005, "<b>cube (100%)"]
        assert row[["size", "volume_mm3", "p", "regions"]].tolist() == expected
    html = Path("out/report.html").read_text()
    assert html.count("&lt;b&gt;cube (100%)") == 2
    assert "<b>cube" not in html
    assert "80 scans" in covary("check", "out/study.toml")
    assert '"../atlas.nii.gz"' in Path("out/study.toml").read_text()


def test_tables_get_the_univariate_test_and_wilks_statistic(covary, tables):
    arguments = "analyze", "brain.csv", "people.tsv:iq,memory_*", *FAST_OPTIONS
    assert "requires adjacent" in covary(*arguments, "--correction", "tfce", status=2)
    covary(*arguments, "--correction", "fdr", "--statistic", "wilks")
    pairs, (brain, people) = pd.read_csv("out/univariate.csv"), tables
    expected = [
        brain[a].corr(people[b]) for a, b in zip(pairs["first"], pairs["second"], strict=True)
    ]
    assert_allclose(pairs["r"], expected)
    assert len(pairs) == 12
    assert pairs["p"].is_monotonic_increasing
    html = Path("out/report.html").read_text()
    assert f"Of 12 pairs, <b>{(pairs['p'] < 0.05).sum()}</b>" in html
    assert "largest root" not in html
    assert 'statistic = "wilks"' in Path("out/study.toml").read_text()
    covary(*arguments, "--no-univariate")
    assert not Path("out/univariate.csv").exists()
    assert "largest root" in Path("out/report.html").read_text()


def test_univariate_test_runs_by_default_only_for_two_views(xy):
    data = cv.Views({"x": xy[0], "y": xy[1], "z": xy[0] ** 2})
    assert (
        cv.analyze(cv.MultisetCCA(), data, n_feature_splits=0, **FAST_ARGUMENTS).univariate is None
    )
    with pytest.raises(cv.InputError, match="two views"):
        cv.analyze(cv.MultisetCCA(), data, univariate=True)
