"""Inputs that break other CCA tools."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from oracles import compute_canonical_correlations, compute_residuals, correlate_paired_columns

from covary import CCA, PLS, CovaryWarning, InputError, Prepare, RidgeCCA, Views

for_each_estimator = pytest.mark.parametrize("estimator_class", [CCA, PLS, RidgeCCA])


@for_each_estimator
def test_columns_are_matched_by_name(estimator_class, xy):
    x = pd.DataFrame(xy[0], columns=list("abcd"))
    model = estimator_class().fit(x, xy[1])
    assert_allclose(model.transform(x[list("dcba")].assign(extra=1.0)), model.transform(x))
    with pytest.raises(InputError, match="lacks the columns 'c'"):
        model.transform(x[list("abd")])


def test_cca_raises_for_degenerate_correlations(rng):
    x, y = rng.normal(size=(22, 15)), rng.normal(size=(22, 6))
    with pytest.raises(InputError, match=r"ridge.*PCA.*PLS"):
        CCA().fit(x[1:], y[1:])
    with pytest.raises(InputError, match="whatever the data"):
        CCA().fit(Views({"x": x, "y": y}, confounds=rng.normal(size=22)))
    with pytest.raises(InputError, match="whatever the data"):
        RidgeCCA(shrinkage={"X": 0, "Y": 0.5}).fit(rng.normal(size=(22, 40)), y)
    assert CCA().fit(x, y).correlations_[0] < 1
    assert CCA(prepare=Prepare(pca=5)).fit(x[1:], y[1:]).correlations_[0] < 0.99


@for_each_estimator
@pytest.mark.parametrize(
    ("change", "tolerance"),
    [
        (lambda x: x * 1e-13, 1e-12),
        (lambda x: x * [1e-12, 1e-4, 1e4, 1e12], 1e-12),
        (lambda x: x + 1e9, 1e-6),
        (lambda x: x.astype(np.float32), 1e-6),
    ],
)
def test_units_do_not_matter(estimator_class, change, tolerance, xy):
    x, y = xy
    model = estimator_class().fit(change(x), y)
    assert_allclose(model.correlations_, estimator_class().fit(x, y).correlations_, atol=tolerance)
    scores = model.variates(change(x), y)
    assert_allclose(
        correlate_paired_columns(*(s.to_numpy() for s in scores.values())), model.correlations_
    )


def test_unscaled_cca_and_int8(xy):
    x, y = xy
    model = CCA(prepare=Prepare(scale=False)).fit(x * [1e-12, 1e-4, 1e4, 1e12], y)
    assert_allclose(model.correlations_, CCA().fit(x, y).correlations_)
    small = (20 * x).astype(np.int8)
    expected = compute_canonical_correlations(
        compute_residuals(small.astype(float)), compute_residuals(y)
    )
    assert_allclose(CCA().fit(small, y).correlations_, expected)


@for_each_estimator
@pytest.mark.parametrize("value", [0, 5, 0.1, [0.3, 0.1 + 0.2] * 50])
def test_constant_column(estimator_class, value, xy):
    x, y = xy
    with pytest.warns(CovaryWarning, match="'flat'"):
        model = estimator_class().fit(x, pd.DataFrame(y).assign(flat=value))
    assert (model.weights_["Y"].loc["flat"] == 0).all()
    assert_allclose(model.correlations_, estimator_class().fit(x, y).correlations_)


@for_each_estimator
def test_a_feature_that_is_a_confound_gets_no_weight(estimator_class, xy, rng):
    x, y = xy
    age = 50 + 10 * rng.normal(size=100)
    with pytest.warns(CovaryWarning, match="once the confounds are removed"):
        model = estimator_class().fit(Views({"x": np.c_[x, 12 * age], "y": y}, confounds=age))
    expected = estimator_class().fit(Views({"x": x, "y": y}, confounds=age))
    assert_allclose(model.correlations_, expected.correlations_)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_redundant_columns(xy, dtype):
    x, y = (v.astype(dtype) for v in xy)
    model = CCA().fit(np.c_[x, x[:, 0]], np.c_[y, y[:, 0] + y[:, 1]])
    assert_allclose(model.correlations_, CCA().fit(x, y).correlations_, atol=1e-7)


@pytest.mark.parametrize("condition", [1e2, 9e2, 1e4, 1e6])
def test_nearly_collinear_columns(xy, rng, condition):
    x, y = xy
    rotation = np.linalg.qr(rng.normal(size=(4, 4)))[0]
    skewed = np.linalg.qr(compute_residuals(x))[0] * np.geomspace(1, 1 / condition, 4) @ rotation
    actual = CCA().fit(skewed, y).correlations_
    assert_allclose(
        actual,
        compute_canonical_correlations(compute_residuals(x), compute_residuals(y)),
        atol=1e-9,
        rtol=0,
    )
    assert np.all(np.diff(actual) <= 0)


def test_nearly_collinear_confounds(xy, rng):
    x, y = xy
    year = rng.uniform(-10, 10, 100)
    powers = (year[:, None] + 2000) ** [1, 2, 3]
    exact = year[:, None] ** [1, 2, 3]
    expected = compute_canonical_correlations(
        compute_residuals(x, exact), compute_residuals(y, exact)
    )
    assert_allclose(
        CCA().fit(Views({"x": x, "y": y}, confounds=powers)).correlations_, expected, atol=1e-7
    )


def test_one_column(xy):
    x, y = xy[0], xy[1][:, 0]
    multiple = np.sqrt(1 - compute_residuals(y, x).var() / y.var())
    for target in (y, y[:, None]):
        assert_allclose(CCA().fit(x, target).correlations_, [multiple])
    assert_allclose(CCA().fit(x[:, :1], -y).correlations_, [np.corrcoef(x[:, 0], y)[0, 1]])
    model = CCA().fit(x, x[:, 1])
    assert_allclose(model.correlations_, [1])
    assert np.isfinite(model.weights_["X"]).all(axis=None)


@for_each_estimator
def test_too_many_components(estimator_class, xy):
    with pytest.raises(InputError, match="the maximum is 3"):
        estimator_class(4).fit(xy[0], np.c_[xy[1], xy[1].sum(1)])


@for_each_estimator
@given(seed=st.integers(0, 2**32 - 1), p=st.integers(2, 7), q=st.integers(2, 7))
def test_order_of_rows_columns_and_views_does_not_matter(estimator_class, seed, p, q):
    rng = np.random.default_rng(seed)
    x, y, z = (pd.DataFrame(rng.normal(size=(40, k))).add_prefix("c") for k in (p, q, 2))
    model = estimator_class().fit(Views({"x": x, "y": y}, confounds=z))
    other = estimator_class().fit(
        Views({"y": y.iloc[rng.permutation(40), ::-1], "x": x}, confounds=z)
    )
    for view, weights in model.weights_.items():
        assert_allclose(other.weights_[view].loc[weights.index], weights, atol=1e-8)
    joined = np.vstack(list(model.loadings_.values()))
    assert np.all(joined.max(0) >= -joined.min(0) - 1e-9)


def test_unseen_site_is_adjusted_by_the_mean_and_adds_no_correlation(rng):
    site = np.repeat(list("abcde"), 200)
    shift = 5.0 * (site[:, None] == "d") - 5.0 * (site[:, None] == "e")
    x, y = shift + rng.normal(size=(1000, 1)), shift + rng.normal(size=(1000, 1))
    data = Views({"x": x, "y": y}, confounds=pd.DataFrame({"site": site}))
    model = CCA().fit(data[:600])
    with pytest.warns(CovaryWarning, match="'site = d', 'site = e'"):
        scores, score = model.variates(data[600:])["x"], model.score(data[600:])
    expected = (x[600:] - x[:600].mean()) / compute_residuals(
        x[:600], pd.get_dummies(site[:600])
    ).std(ddof=1)
    assert_allclose(scores, expected)
    assert abs(score) < 0.15
