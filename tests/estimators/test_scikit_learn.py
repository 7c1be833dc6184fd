import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from covary import (
    CCA,
    PLS,
    EnsembleCCA,
    MultisetCCA,
    PLSRegression,
    Prepare,
    RidgeCCA,
    SparseCCA,
    Tuned,
    simulate,
)


@pytest.fixture
def data():
    return simulate(200, (12, 4), [0.8, 0.6], n_sites=3, family_size=3, random_state=0).data


@pytest.mark.filterwarnings("ignore::covary.core.errors.CovaryWarning", "ignore:Skipping check")
@pytest.mark.parametrize(
    "build_estimator",
    [
        CCA,
        PLS,
        RidgeCCA,
        PLSRegression,
        lambda: EnsembleCCA(n_repeats=1),
        SparseCCA,
        MultisetCCA,
        lambda: Tuned(SparseCCA(), {"l1_bound": [0.7, 1]}, n_folds=2),
    ],
)
def test_check_estimator(build_estimator):
    results = check_estimator(build_estimator())
    assert sum(result["status"] == "passed" for result in results) > 40


def test_grid_search_with_the_default_scorer(data):
    grid = {"shrinkage": [0.0, 0.5], "prepare__pca": [2, 10]}
    search = GridSearchCV(RidgeCCA(2), grid, cv=data.splitter(), error_score="raise").fit(data)
    assert search.best_params_["prepare__pca"] == 10
    model = RidgeCCA(2, shrinkage=search.best_params_["shrinkage"], prepare=Prepare(pca=10))
    expected_scores = [model.fit(data[a]).score(data[b]) for a, b in data.splitter().split()]
    assert_allclose(search.best_score_, np.mean(expected_scores))
    assert search.transform(data).shape == (200, 4)


def test_searches_nest(data):
    search = GridSearchCV(RidgeCCA(1), {"shrinkage": [0, 1]}, cv=data.splitter(3))
    assert cross_val_score(search, data, cv=data.splitter(3), error_score="raise").min() > 0.5


def test_pipelines(data, xy):
    steps = Pipeline([("prepare", Prepare(pca=3)), ("cca", CCA(2))])
    assert_allclose(
        cross_val_score(steps, data, cv=3),
        cross_val_score(CCA(2, prepare=Prepare(pca=3)), data, cv=3),
    )
    scaled = make_pipeline(StandardScaler(), CCA()).fit(*xy)
    assert_allclose(scaled.transform(xy[0]), CCA().fit_transform(*xy), atol=1e-10)


def test_pandas_output_for_tables_views_and_pipelines(data):
    model = CCA(2).set_output(transform="pandas")
    frame = clone(model).fit_transform(data)
    assert list(frame) == ["X_mode1", "X_mode2", "Y_mode1", "Y_mode2"]
    assert_allclose(frame, CCA(2).fit_transform(data))
    x, y = (data[view].add_prefix(view).set_axis(np.arange(200) + 7) for view in data.names)
    pipeline = make_pipeline(StandardScaler(), PLS(1)).set_output(transform="pandas")
    assert pipeline.fit_transform(x, y).index.equals(x.index)
    assert list(pipeline.get_feature_names_out()) == ["X_mode1"]


def test_first_view_may_be_a_vector(xy):
    x, y = xy[0][:, 0], xy[1]
    design = np.column_stack([np.ones(len(y)), y])
    expected = np.corrcoef(x, design @ np.linalg.lstsq(design, x)[0])[0, 1]
    model = CCA().fit(x, y)
    assert_allclose([model.correlations_[0], model.score(x, y)], expected)
