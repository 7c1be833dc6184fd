"""Imputation on moments gives the outputs of imputing the rows of each resample."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import covary
from covary.fitting.engine import FitOptions, Output, fit_batch
from covary.fitting.sources.imputed import ImputedSource
from covary.fitting.sources.layout import LayoutSource
from covary.fitting.sources.selection import select_source
from covary.resampling.splits import SplitSampler
from covary.samples.draws import DrawBatch

pytestmark = pytest.mark.filterwarnings("ignore::covary.CovaryWarning")
ALL_OUTPUTS = Output.MODES | Output.VARIATES | Output.VARIATE_CORRELATIONS


def build_study(case, subject_count=160):
    rng = np.random.default_rng(3)
    factors, sites = rng.normal(size=(subject_count, 2)) * [2, 1], np.arange(subject_count) % 4
    confounds = pd.DataFrame({"age": rng.normal(50, 9, subject_count), "site": sites.astype(str)})
    views = {}
    for name, width in (("x", 7), ("y", 5)):
        values = factors @ rng.normal(size=(2, width)) + rng.normal(size=(subject_count, width))
        values = (values + sites[:, None]) * rng.uniform(1, 3, width)
        views[name] = np.where(rng.random(values.shape) < 0.1, np.nan, values)
    x, y = views.values()
    match case:
        case "complete_view":
            views["y"] = np.nan_to_num(y)
        case "site_lacks_features":
            x[:, :3] = np.where(sites[:, None] == 1, np.nan, np.nan_to_num(x[:, :3]))
            x[1, 0] = 2.0  # in a test set, the training rows do not determine its prediction
        case "degenerate_features":
            x[:, 0], x[20:, 1], y[:, 0] = np.nan, np.nan, np.arange(subject_count) < 2
            x[:, 2], y[5, 0] = x[:, 2] * 0 + 0.1, np.nan
        case "large_means":
            x += 1e7
        case "rare_site":
            confounds.loc[:1, "site"] = "rare"
        case "collinear_confounds":
            confounds["months"] = 12 * confounds["age"]
        case "confounds_by_view":
            confounds = {"x": confounds, "y": confounds[["age"]] ** 2}
        case "no_confounds":
            confounds = None
    return covary.Views(views, confounds=confounds).with_terms({})


def assert_equals_row_fits(model, data, draws, outputs, tolerance=1e-7):
    source = select_source(model, data)
    assert type(source) is ImputedSource
    rows = LayoutSource(source.model, data, source.model.solve_full_sample(data))
    actual, expected = (fit_batch(s, draws, FitOptions(outputs)) for s in (source, rows))
    assert actual.keys() == expected.keys()
    signs = np.sign(np.sum(actual["loading", "x"] * expected["loading", "x"], 1, keepdims=True))
    for key, values in expected.items():
        has_sign = key[1] and key[0] != "variate_correlation"
        assert_allclose(actual[key] * (signs if has_sign else 1), values, atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    "case",
    [
        "scattered",
        "complete_view",
        "site_lacks_features",
        "degenerate_features",
        "large_means",
        "rare_site",
        "collinear_confounds",
        "confounds_by_view",
        "no_confounds",
    ],
)
def test_splits_and_bootstrap_samples_equal_row_fits(rng, case):
    data, masks = build_study(case), rng.random((6, 160)) < 0.3
    masks[0, :2], masks[1, :2] = True, False
    model = covary.CCA(2, prepare=covary.Prepare("impute"))
    # An undetermined coefficient is rounding error divided by the ridge, in either computation.
    tolerance = 1e-4 if case == "site_lacks_features" else 1e-7
    splits = DrawBatch.from_splits(masks)
    assert_equals_row_fits(model, data, splits, ALL_OUTPUTS | Output.HELD_OUT, tolerance)
    counts = rng.poisson(1, masks.shape) * np.where(np.arange(160) < 2, ~masks, True)
    assert_equals_row_fits(model, data, DrawBatch(counts), Output.MODES)


@pytest.mark.parametrize(
    "parameters", [{"max_missing": 0.11}, {"scale": False}, {"pca": 3}], ids=lambda p: str(*p)
)
def test_filters_scaling_and_pca_are_fitted_in_each_resample(rng, parameters):
    model = covary.PLS(1, prepare=covary.Prepare("impute", **parameters))
    draws = DrawBatch.from_halves(rng.random((3, 160)) < 0.5)
    assert_equals_row_fits(model, build_study("scattered"), draws, Output.MODES)


def test_null_variants_with_other_missing_cells_equal_row_fits(rng):
    data = build_study("scattered")
    variants = [data, data.with_values({"y": data.arrays["y"][::-1]})]
    model = covary.CCA(2, prepare=covary.Prepare("impute"))
    draws = DrawBatch.from_halves(rng.random((2, 160)) < 0.5, variants)
    assert_equals_row_fits(model, data, draws, Output.MODES)


def test_splits_of_buckets_equal_row_fits():
    data = build_study("scattered", 6_000)
    draws = SplitSampler(data, 0.2, 0).draw_splits(range(4))
    assert draws.buckets is not None
    model = covary.CCA(2, prepare=covary.Prepare("impute"))
    assert_equals_row_fits(model, data, draws, Output.MODES | Output.HELD_OUT)
