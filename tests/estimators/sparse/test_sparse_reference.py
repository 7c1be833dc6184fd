"""The sparse family against PMA and RGCCA."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import load_reference_case
from scipy.stats import zscore

from covary import Prepare, SparseCCA, Views
from covary.preprocessing.steps.reduction import compute_sparse_components

pytestmark = pytest.mark.filterwarnings("ignore:Mode . largely repeats")
PMA = {"deflation": "covariance", "tol": 1e-9}


def assert_same_modes(actual, expected, atol=1e-4):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert_allclose(actual * np.sign(np.sum(actual * expected, axis=0)), expected, atol=atol)


@pytest.mark.parametrize("name", ["", "_mild", "_nonnegative"])
def test_pma_cca(name):
    case, tables = load_reference_case(f"pma_cca_nutrimouse{name}")
    parameters, outputs, data = case["parameters"], case["outputs"], Views(tables)
    bounds = {"X": parameters["penalty_x"], "Y": parameters["penalty_y"]}
    model = SparseCCA(3, l1_bound=bounds, nonnegative=parameters["nonnegative"], **PMA)
    assert model.fit(data).objective_[0] * 39 >= outputs["d"][0] - 1e-4
    if not name:  # where PMA's start misses the best solution
        best = case["confirmed"]["best_d_of_12_random_starts_over_reference_d"][0]
        assert model.objective_[0] * 39 / outputs["d"][0] > best - 1e-4
    for starts in (1, {"Y": outputs["y_start"]}):
        model.set_params(starts=starts).fit(data)
        assert_same_modes(model.weights_["X"], outputs["x_weights"])
        assert_same_modes(model.weights_["Y"], outputs["y_weights"])
        assert_allclose(model.objective_ * 39, outputs["d"], rtol=1e-5)
        assert_allclose(model.correlations_, outputs["score_correlations"], atol=1e-5)
        assert (model.weights_["X"] != 0).sum().tolist() == outputs["x_nonzero"]


@pytest.mark.parametrize("name", ["nutrimouse", "russett"])
def test_pma_multicca(name):
    case, tables = load_reference_case(f"pma_multicca_{name}")
    outputs, data = case["outputs"], Views(tables)
    pairs = zip(tables.items(), case["parameters"]["l1_bounds"], strict=True)
    bounds = {view: bound / np.sqrt(table.shape[1]) for (view, table), bound in pairs}
    model = SparseCCA(2, l1_bound=bounds, starts=outputs["start"], **PMA).fit(data)
    assert_same_modes(
        *(
            np.vstack([weights[v] for v in tables])
            for weights in (model.weights_, outputs["weights"])
        )
    )
    assert_allclose(3 * model.correlations_, outputs["sum_of_pairwise_correlations"], atol=1e-4)
    assert SparseCCA(l1_bound=bounds).fit(data).objective_[0] >= model.objective_[0] - 1e-7


def test_rgcca_sgcca():
    """On a tree, signs turn its centroid scheme into a sum of covariances."""
    case, tables = load_reference_case("rgcca_sgcca_russett")
    outputs = case["outputs"]
    bounds = dict(zip(tables, case["parameters"]["sparsity"], strict=True))
    criteria = np.array(outputs["criterion"]) / 4  # two links, each counted twice
    model = SparseCCA(2, l1_bound=bounds, connections="politics", deflation="scores", tol=1e-9)
    for starts in (1, 6):
        model.set_params(starts=starts).fit(Views(tables))
        assert_allclose(model.objective_, criteria, rtol=1e-5)
        for view in tables:
            assert_same_modes(model.weights_[view], outputs["weights_for_undeflated_data"][view])


@pytest.mark.parametrize("orthogonal", [False, True])
def test_pma_spc(orthogonal):
    case, tables = load_reference_case("pma_spc_nutrimouse" + "_orthogonal" * orthogonal)
    fraction, expected = 4 / np.sqrt(120), case["outputs"]["weights"]
    assert_same_modes(
        compute_sparse_components(zscore(tables["X"].to_numpy()), 3, fraction, orthogonal), expected
    )
    if orthogonal:
        prepare = Prepare(pca=3, pca_l1_bound=fraction).fit(Views(tables))
        assert_same_modes(prepare.components_["X"], expected)
