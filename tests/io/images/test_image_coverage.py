"""Zeros that fill what a scan does not cover are missing, and real zeros are values."""

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.ndimage import gaussian_filter
from scipy.special import expit

import covary
from covary import CovaryWarning, InputError, read_connectivity, read_images

pytestmark = pytest.mark.filterwarnings("ignore::covary.core.errors.CovaryWarning")

SHAPE = (6, 6, 6, 30)
EDGE = np.linspace(-2, 5, 6)[:, None, None, None]
"""A gradient from outside the tissue to inside it."""

COVERED_MAPS = {
    "perfusion": lambda rng: rng.normal(50, 8, SHAPE),
    "anisotropy": lambda rng: rng.uniform(0.3, 0.7, (6, 6, 6, 1)) + rng.normal(0, 0.05, SHAPE),
    "diffusivity": lambda rng: 8e-4 * rng.lognormal(0, 0.1, SHAPE),
    "contrast": lambda rng: rng.normal(0.3, 1, SHAPE),
}
MAPS_WITH_REAL_ZEROS = {
    "lesion masks": lambda rng: 255.0 * (rng.random(SHAPE) < 0.95),
    "lesion intensities": lambda rng: rng.normal(50, 2, SHAPE) * (rng.random(SHAPE) < 0.3),
    "counts": lambda rng: rng.poisson(200, SHAPE) * (rng.random(SHAPE) < 0.97),
    "rates": lambda rng: rng.poisson(4, SHAPE) / 7,
    "grey matter": lambda rng: expit(2 * (EDGE + rng.normal(size=SHAPE))).round(2) * 0.9,
    "thresholded grey matter": lambda rng: (
        (values := 0.3 + EDGE / 12 + rng.normal(0, 0.06, SHAPE)) * (values > 0.2)
    ),
    "grey matter with ringing": lambda rng: (
        (np.clip(EDGE / 6, 0, 1) + rng.normal(0, 0.01, SHAPE)) * (rng.random(SHAPE) < 0.97)
    ),
    "partial volumes": lambda rng: rng.choice([0, 0.1, 0.95, 1], SHAPE, p=[0.03, 0.01, 0.1, 0.86]),
    "thresholded z": lambda rng: (values := rng.normal(0, 30, SHAPE)) * (abs(values) > 3.1),
    "rounded z": lambda rng: rng.normal(size=SHAPE).round(1),
}


def make_series(values):
    return nib.Nifti1Image(np.float32(values), np.eye(4))


def truncate_scans(values, fill_value, scan_count=4):
    values = values.copy()
    values[:, :2, :3, :scan_count] = fill_value
    return make_series(values)


@given(
    kind=st.sampled_from(list(COVERED_MAPS)), seed=st.integers(0, 1000), count=st.integers(1, 15)
)
def test_zero_filled_scans_equal_nan_filled_scans(kind, seed, count):
    values = COVERED_MAPS[kind](np.random.default_rng(seed))
    atlas = make_series(1 + np.indices(SHAPE[:3])[1])
    for options in ({}, {"mask": atlas}, {"atlas": atlas}, {"keep_missing": True}):
        actual, expected = (
            read_images(truncate_scans(values, fill, count), **options) for fill in (0, np.nan)
        )
        pd.testing.assert_frame_equal(actual, expected)


@pytest.mark.parametrize("kind", MAPS_WITH_REAL_ZEROS)
@pytest.mark.parametrize("seed", range(3))
def test_real_zeros_are_retained(kind, seed):
    values = np.float32(MAPS_WITH_REAL_ZEROS[kind](np.random.default_rng(seed)))
    series, rows = make_series(values), values.reshape(-1, SHAPE[3])
    assert (rows[rows.any(axis=1)] == 0).any()
    assert_array_equal(read_images(series), rows[rows.any(axis=1)].T)
    mean = read_images(series, atlas=make_series(np.ones(SHAPE[:3]))).iloc[:, 0]
    assert_allclose(mean, rows.mean(axis=0, dtype=float))


def test_the_meaning_of_zeros_can_be_stated(rng):
    series = truncate_scans(COVERED_MAPS["perfusion"](rng), 0)
    with pytest.warns(CovaryWarning, match="exact zeros .* were read as missing"):
        assert read_images(series).shape == (30, 180)
    assert read_images(series, zeros="real").shape == (30, 216)
    counts = truncate_scans(rng.poisson(200, SHAPE), 0)
    assert read_images(counts, zeros="missing").shape == (30, 180)
    with pytest.raises(InputError, match="zeros must be one of"):
        read_images(series, zeros="none")


def test_a_scan_that_covers_little_is_named(rng):
    values = COVERED_MAPS["contrast"](rng)
    values[:4, ..., 7] = 0
    with pytest.raises(InputError, match=r"\(zero or NaN\) .* in '7'. Check that scan's coverage"):
        read_images(make_series(values))


def test_a_saved_model_reads_zeros_as_in_training(rng, tmp_path):
    values = COVERED_MAPS["perfusion"](rng)
    data = covary.Views({"brain": read_images(make_series(values)), "iq": rng.normal(size=30)})
    model = covary.load(covary.save(covary.PLS().fit(data), tmp_path / "model.covary"))
    new_scan = read_images(truncate_scans(values[..., :1], 0), like=model)
    assert new_scan.isna().sum(axis=None) == 36


@pytest.mark.parametrize("fill_value", [0, np.nan])
def test_a_parcel_without_coverage_is_missing(rng, fill_value):
    matrices = rng.normal(0.1, 0.1, (20, 8, 8))
    matrices += matrices.mT
    matrices[2, 0, 1] = matrices[2, 1, 0] = 0  # a single zero is a value
    expected = matrices.copy()
    for stack, value in ((matrices, fill_value), (expected, np.nan)):
        stack[5, 3] = stack[5, :, 3] = value
    edges = expected[:, *np.triu_indices(8, 1)]
    assert_array_equal(read_connectivity(matrices, keep_missing=True), edges)
    assert_array_equal(read_connectivity(matrices), edges[:, ~np.isnan(edges[5])])


def test_an_isolated_node_of_a_sparse_network_is_a_value(rng):
    matrices = np.triu(rng.normal(0.45, 0.02, (20, 8, 8)) * (rng.random((20, 8, 8)) < 0.8), 1)
    matrices[5, 3] = matrices[5, :, 3] = 0
    assert_array_equal(read_connectivity(matrices), matrices[:, *np.triu_indices(8, 1)])


def test_an_element_missing_in_over_half_of_the_scans_is_dropped(rng):
    series = truncate_scans(COVERED_MAPS["contrast"](rng), np.nan, scan_count=16)
    assert read_images(series, keep_missing=True).shape == (30, 180)


def test_zeros_of_perfusion_with_few_negative_values_are_missing(rng):
    series = rng.normal(45, 20, (6, 6, 6, 40))
    series[:, :, 0, :12] = 0
    with pytest.warns(CovaryWarning, match="outside a scan's coverage"):
        scans = read_images(nib.Nifti1Image(series, np.eye(4)), keep_missing=True)
    assert np.isnan(scans.to_numpy()).sum() == 36 * 12


def simulate_smooth_maps(kind, rng):
    """Return 20 scans of a sphere, in which zero is a possible value."""
    noise = gaussian_filter(rng.normal(size=(16, 16, 16, 20)), (1, 1, 1, 0), mode="wrap")
    noise /= noise.std()
    depth = 1 - np.linalg.norm(np.indices((16, 16, 16, 1))[:3] - 7.5, axis=0) / 8
    tissue = np.clip(2 * depth + 0.1 * noise, 0, 1) * (depth > 0)
    activation = rng.normal(8, 3, 20) * depth + noise
    return {
        "integer": (500 + 60 * noise).round() * (depth > 0),
        "grey matter": tissue,
        "absolute z": abs(noise) * (depth > 0),
        "thresholded z": activation * (activation > 3.1),
        "lesion": (50 + 5 * noise) * (depth + 0.1 * noise > rng.uniform(0.2, 0.8, 20)),
    }[kind]


@pytest.mark.parametrize("kind", ["integer", "grey matter", "absolute z"])
@pytest.mark.parametrize("slices", [slice(0, 5), slice(8, 9)])
def test_a_block_of_zero_fill_is_rejected_where_zero_is_a_value(rng, kind, slices):
    values = simulate_smooth_maps(kind, rng)
    clean_scans = read_images(make_series(values))
    values[:, :, slices, 3] = 0
    atlas = make_series(1 + (np.indices((16, 16, 16))[0] > 7))
    for options in ({}, {"atlas": atlas}, {"like": clean_scans}):
        with pytest.raises(InputError, match=r"scan '3' has a block of \d+ zeros around \([78], "):
            read_images(make_series(values), **options)
    assert read_images(make_series(values), zeros="real").shape == clean_scans.shape


@pytest.mark.parametrize("kind", ["grey matter", "thresholded z", "lesion"])
@pytest.mark.parametrize("seed", range(5))
def test_contiguous_real_zeros_are_retained(kind, seed):
    values = np.float32(simulate_smooth_maps(kind, np.random.default_rng(seed)))
    rows = values.reshape(-1, 20)
    assert_array_equal(read_images(make_series(values)), rows[rows.any(axis=1)].T)
