"""One PLS fit of tall or very wide data, against the SVD of the standardised residuals."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from covary import PLS, Prepare, Views


def compute_standardized_residuals(values, confounds):
    design = np.column_stack([np.ones(len(values)), confounds])
    centered = values - values.mean(axis=0)
    residuals = centered - design @ np.linalg.lstsq(design, centered)[0]
    return residuals / residuals.std(axis=0, ddof=1)


@pytest.mark.parametrize(
    ("row_count", "column_count", "source_count", "expected_rank"),
    [(40, 11_000, 60, 37), (40, 500, 5, 5), (40, 500, 2, 2), (2_500, 7, 7, 7)],
    ids=["wide", "wide of low rank", "wide of lower rank than the scores", "tall"],
)
@pytest.mark.parametrize("view_order", ["xy", "yx"])
def test_pls_equals_direct_svd(row_count, column_count, source_count, expected_rank, view_order):
    rng = np.random.default_rng(0)
    sources, confounds = (rng.normal(size=(row_count, count)) for count in (source_count, 2))
    tables = {"x": 100 + sources @ rng.normal(size=(source_count, column_count))}
    tables["y"] = 1e4 + sources[:, :1] + confounds[:, :1] + rng.normal(size=(row_count, 4))
    data = Views({view: tables[view] for view in view_order}, confounds=confounds)
    model = PLS(prepare=Prepare(expand_confounds=False)).fit(data)

    x, y = (compute_standardized_residuals(tables[view], confounds) for view in "xy")
    mode_count = min(4, expected_rank)
    left, values, _ = np.linalg.svd(x.T @ y / (row_count - 1), full_matrices=False)
    weights = model.weights_["x"].to_numpy()
    assert model.rank_ == {"x": expected_rank, "y": 4}
    assert_allclose(model.singular_values_, values[:mode_count], rtol=1e-9)
    assert_allclose(np.abs(weights.T @ left[:, :mode_count]), np.eye(mode_count), atol=1e-8)
    variates = x @ weights
    loadings = x.T @ variates / variates.std(axis=0, ddof=1) / (row_count - 1)
    assert_allclose(model.loadings_["x"], loadings, atol=1e-9)


@pytest.mark.filterwarnings("ignore:Constant in view")
@pytest.mark.parametrize("scale", [True, False])
@pytest.mark.parametrize("source_count", [5, 60])
@pytest.mark.parametrize("offset", [0, 3e3, 1e7])
def test_wide_pls_without_confounds_equals_direct_svd(offset, source_count, scale):
    rng = np.random.default_rng(1)
    sources = rng.normal(size=(40, source_count))
    x = sources @ rng.normal(0, source_count**-0.5, (source_count, 7_000))
    x[:, 6_600:] += offset
    x[:, :2] = [0, 0.3]
    y, original = 50 + sources[:, :1] + rng.normal(size=(40, 4)), x.copy()
    model = PLS(2, prepare=Prepare(scale=scale)).fit(x, y)

    assert np.array_equal(x, original)
    x, y = (table - table.mean(axis=0) for table in (x[:, 2:], y))
    if scale:
        x, y = (table / table.std(axis=0, ddof=1) for table in (x, y))
    left, values, _ = np.linalg.svd(x.T @ y / 39, full_matrices=False)
    weights, loadings = model.weights_["X"].to_numpy(), model.loadings_["X"].to_numpy()
    assert not weights[:2].any() and not loadings[:2].any()
    assert_allclose(model.singular_values_, values[:2], rtol=1e-10)
    assert_allclose(
        weights[2:], left[:, :2] * np.sign(np.vecdot(weights[2:], left[:, :2], axis=0)), atol=1e-10
    )
    variates = x @ weights[2:]
    norms = np.outer(np.linalg.norm(x, axis=0), np.linalg.norm(variates, axis=0))
    assert_allclose(loadings[2:], x.T @ variates / norms, atol=1e-10)
    assert model.rank_["X"] == min(39, source_count)
