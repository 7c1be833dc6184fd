import tracemalloc

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from oracles import (
    compute_canonical_correlations,
    compute_residuals,
    compute_ridge_weights,
    correlate_paired_columns,
    estimate_shrinkage_naively,
)
from scipy.stats import spearmanr
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression
from sklearn.preprocessing import scale

from covary import CCA, PLS, InputError, Prepare, RidgeCCA, Views, simulate


@given(
    seed=st.integers(0, 2**32 - 1),
    p=st.integers(2, 60),
    q=st.integers(2, 60),
    s=st.one_of(st.floats(0.01, 1), st.just("auto")),
)
def test_tall_and_wide_ridge_equal_the_explicit_solution(seed, p, q, s):
    rng = np.random.default_rng(seed)
    z, factor = rng.normal(size=(30, 2)), rng.normal(size=(30, 1))
    tables = [factor + rng.normal(size=(30, k)) for k in (p, q)]
    model = RidgeCCA(2, shrinkage=s, prepare=Prepare(expand_confounds=False))
    model.fit(Views(dict(zip("xy", tables, strict=True)), confounds=z))
    x, y = (r / r.std(0, ddof=1) for r in (compute_residuals(t, z) for t in tables))
    a, b = compute_ridge_weights(
        x, y, [estimate_shrinkage_naively(v) if s == "auto" else s for v in (x, y)]
    )
    signs = np.sign(np.sum(model.weights_["x"].to_numpy() * a[:, :2], axis=0))
    assert_allclose(model.weights_["x"] * signs, a[:, :2], atol=1e-8)
    assert_allclose(model.weights_["y"] * signs, b[:, :2], atol=1e-8)
    assert_allclose(model.correlations_, correlate_paired_columns(x @ a[:, :2], y @ b[:, :2]))
    assert_allclose(
        model.cross_loadings_["x"] * signs, np.corrcoef(x.T, (y @ b[:, :2]).T)[:p, p:], atol=1e-8
    )


def test_ridge_runs_from_cca_to_pls(xy):
    for s, estimator_class in ((0, CCA), (1, PLS)):
        assert_allclose(
            RidgeCCA(shrinkage=s).fit(*xy).weights_["X"], estimator_class().fit(*xy).weights_["X"]
        )


@pytest.mark.parametrize("views", ["x", "y", "xy"])
def test_confounds_per_view(views, xy, rng):
    z = {view: rng.normal(size=(100, 2)) + xy[0][:, :2] for view in views}
    data = Views({"x": xy[0], "y": xy[1]}, confounds=z)
    expected = compute_canonical_correlations(
        compute_residuals(xy[0], z.get("x")), compute_residuals(xy[1], z.get("y"))
    )
    model = CCA().fit(data)
    assert_allclose(model.correlations_, expected)
    assert_allclose(model.correlate(data), expected)


@pytest.mark.parametrize("p", [12, 150])
@pytest.mark.parametrize("pca", [4, 0.6])
def test_pca_against_scikit_learn(p, pca):
    data = simulate(100, (p, 3), random_state=0).data
    reduced = PCA(pca, svd_solver="full").fit_transform(scale(data["X"]))
    model = CCA(prepare=Prepare(pca={"X": pca})).fit(data)
    assert model.rank_["X"] == reduced.shape[1]
    assert_allclose(
        model.correlations_,
        compute_canonical_correlations(reduced, compute_residuals(data.arrays["Y"])),
    )
    standardized = (data["X"] - data["X"].mean()) / data["X"].std()
    assert_allclose(standardized @ model.weights_["X"], model.variates(data)["X"], atol=1e-10)
    preprocessed = Prepare(pca={"X": pca}).fit_transform(data)["X"]
    assert_allclose(np.abs(correlate_paired_columns(preprocessed.to_numpy(), reduced)), 1)


def test_ranks_give_spearman_and_new_subjects_are_ranked_among_the_old(xy):
    x, y = xy[0][:, :1].round(), xy[1][:, :1]
    model = CCA(prepare=Prepare(distribution="rank")).fit(x, y)
    assert_allclose(model.correlations_, [spearmanr(x, y).statistic])
    assert_allclose(model.transform(x[:1]), model.transform(x)[:1])
    assert_allclose(model.transform([[1e3]]), model.transform([[1e9]]))
    assert x.min() <= model.predict(Views({"Y": y}), "X").min() < x.max()


def test_prediction_with_all_modes_is_least_squares(xy, rng):
    x, y = xy[0], 7 + 3 * xy[1]
    assert_allclose(
        CCA().fit(x[:80], y[:80]).predict(x[80:]),
        LinearRegression().fit(x[:80], y[:80]).predict(x[80:]),
    )
    assert_allclose(PLS().fit(y, x).predict(y), LinearRegression().fit(y, x).predict(y))
    z = rng.normal(size=(100, 2))
    model = CCA().fit(Views({"x": x, "y": y}, confounds=z))
    expected = LinearRegression().fit(np.c_[x, z], y).predict(np.c_[x, z])
    assert_allclose(model.predict(Views({"x": x}, confounds=z)), expected)
    assert CCA().fit(x, y[:, 0]).predict(x).shape == (100,)


def test_wide_views_form_no_covariance_matrix(rng):
    x, y = rng.normal(size=(40, 30_000)), rng.normal(size=(40, 30_000))
    tracemalloc.start()
    RidgeCCA(2).fit(x, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * (x.nbytes + y.nbytes)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (CCA(0), "n_components must be"),
        (CCA(prepare="rank"), "must be a covary.Prepare"),
        (CCA(prepare=Prepare(pca=2.5)), "pca must be"),
        (CCA(prepare=Prepare(pca={"Z": 2})), "not a view"),
        (CCA(prepare=Prepare(distribution="ranks")), "distribution must be"),
        (CCA(prepare=Prepare(scale="yes")), "scale must be"),
        (RidgeCCA(shrinkage=2), "between 0 and 1"),
    ],
)
def test_bad_settings(model, message, xy):
    with pytest.raises(InputError, match=message):
        model.fit(*xy)


def test_bad_data(xy):
    x, y = xy
    with pytest.raises(InputError, match="two views, but got 3"):
        CCA().fit(Views({"a": x, "b": y, "c": y}))
    with pytest.raises(InputError, match="No column of view 'Y' varies"):
        CCA().fit(x, np.ones(100))
    with pytest.raises(InputError, match="no residual degrees of freedom with 100 subjects"):
        PLS().fit(Views({"x": x, "y": y}, confounds=[f"s{i}" for i in range(100)]))
    model = CCA().fit(Views({"x": x, "y": y}, confounds=pd.DataFrame({"age": np.arange(100)})))
    with pytest.raises(InputError, match="removes the confounds 'age'"):
        model.transform(x)
