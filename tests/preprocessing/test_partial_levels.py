"""A sample with only some rows of an absorbed level is adjusted for the mean of those rows."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.pipeline import make_pipeline

import covary
from covary.fitting.arrangement import arrange_data
from covary.preprocessing.confounds import absorption
from covary.resampling.halves import HalfSampler

pytestmark = pytest.mark.filterwarnings("ignore::covary.CovaryWarning")

LEVEL_COUNT, LEVEL_SIZE = 24, 5
SIZES = [22, 30, 53]
"""Only 30 is a whole number of levels."""
PREPARE = covary.Prepare(expand_confounds=False)


@pytest.fixture(autouse=True)
def absorb_few_levels(monkeypatch):
    monkeypatch.setattr(absorption, "MAX_INDICATOR_COUNT", 10)


def simulate_levels(width=4, is_grouped=True):
    rng = np.random.default_rng(0)
    level = rng.permutation(np.arange(LEVEL_COUNT).repeat(LEVEL_SIZE))
    age, latent = rng.normal(size=(2, len(level), 1))
    shared = 3 * rng.normal(size=(LEVEL_COUNT, 1))[level] + age + 0.5 * latent
    views = {
        name: shared + rng.normal(size=(len(level), column_count))
        for name, column_count in (("brain", width), ("behavior", 3))
    }
    confounds = pd.DataFrame({"age": age[:, 0], "family": pd.Categorical(level)})
    return covary.Views(views, confounds=confounds, groups=level if is_grouped else None)


def compute_curve(model, data):
    curve = covary.sample_size_curve(
        model, data, sizes=SIZES, n_resamples=1, random_state=0, n_jobs=1
    )
    return curve.cohorts["all"]


def compute_residuals(data):
    confounds = data.confounds["brain"]
    design = np.column_stack([confounds["age"], pd.get_dummies(confounds["family"])]).astype(float)
    return [x - design @ np.linalg.lstsq(design, x)[0] for x in data.arrays.values()]


def test_curve_equals_least_squares_on_the_rows_of_each_size():
    data, model = simulate_levels(is_grouped=False), covary.CCA(1, prepare=PREPARE)
    curve = compute_curve(model, data)
    train_rows, test_rows = HalfSampler(arrange_data(model, data), 0).draw_split(0)
    test_residuals = compute_residuals(data[test_rows])
    for index, size in enumerate(SIZES):
        (q1, r1), (q2, r2) = map(np.linalg.qr, compute_residuals(data[train_rows[:size]]))
        left, correlations, right = np.linalg.svd(q1.T @ q2)
        weights = np.linalg.solve(r1, left[:, 0]), np.linalg.solve(r2, right[0])
        held_out = np.corrcoef(*map(np.matmul, test_residuals, weights))[0, 1]
        assert_allclose(curve.train_correlations[0, index, 0], correlations[0])
        assert_allclose(curve.test_correlations[0, index, 0], held_out)


@pytest.mark.parametrize(
    ("model", "width"),
    [
        pytest.param(covary.PLS(1, prepare=PREPARE), 4, id="moments"),
        pytest.param(covary.RidgeCCA(1, shrinkage="auto", prepare=PREPARE), 4, id="automatic"),
        pytest.param(covary.EnsembleCCA(1, n_repeats=1, prepare=PREPARE), 2, id="ensemble"),
        pytest.param(covary.PLS(1, prepare=PREPARE), 850, id="wide"),
        pytest.param(covary.SparseCCA(1, prepare=PREPARE), 850, id="row batches"),
        pytest.param(make_pipeline(covary.Prepare(pca=2), covary.CCA(1)), 4, id="pipeline"),
    ],
)
def test_curve_equals_that_with_indicators(monkeypatch, model, width):
    data = simulate_levels(width)
    actual = compute_curve(model, data)
    monkeypatch.setattr(absorption, "MAX_INDICATOR_COUNT", 10**9)
    expected = compute_curve(model, data)
    for name in ("train", "test", "null_train", "null_test"):
        key = f"{name}_correlations"
        assert_allclose(getattr(actual, key), getattr(expected, key), atol=1e-5, err_msg=key)
    assert_allclose(actual.loading_moments["brain"], expected.loading_moments["brain"], atol=1e-5)


@pytest.mark.parametrize("missing", ["error", "impute"])
def test_ensemble_equals_that_with_indicators(monkeypatch, missing):
    data = simulate_levels(is_grouped=False)
    if missing == "impute":
        data.arrays["brain"][:9, 0] = np.nan
    prepare = covary.Prepare(missing, expand_confounds=False)
    model = covary.EnsembleCCA(2, n_repeats=1, prepare=prepare)
    actual = model.fit(data).weights_["brain"]
    monkeypatch.setattr(absorption, "MAX_INDICATOR_COUNT", 10**9)
    assert_allclose(actual, model.fit(data).weights_["brain"], atol=1e-6)
