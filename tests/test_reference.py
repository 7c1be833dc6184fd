"""Comparisons with reference results from R, RGCCA, corpcor and PermCCA."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from oracles import load_reference_case

from covary import CCA, PLS, Prepare, RidgeCCA, Views, parametric_test, permutation_test

CLASSICAL = ["cca_lifecyclesavings", "cca_linnerud", "cca_russett"]
PARTIAL = ["partial_nutrimouse", "partial_russett"]
SPEARMAN = ["spearman_cca_lifecyclesavings", "spearman_cca_russett"]


def load_case(name):
    case, tables = load_reference_case(name)
    confounds = tables.pop("Z", None)
    return case, case["outputs"], Views(tables, confounds=confounds)


def assert_matches(actual, expected):
    assert_allclose(actual, expected, rtol=1e-9, atol=1e-9)


def compute_sign_flips(model, weights):
    return np.sign(np.sum(model.weights_["X"].to_numpy() * weights, axis=0))


@pytest.mark.parametrize("name", CLASSICAL + PARTIAL + SPEARMAN)
def test_cca_against_r(name):
    _, outputs, data = load_case(name)
    distribution = "rank" if name in SPEARMAN else None
    model = CCA(prepare=Prepare(distribution=distribution)).fit(data)
    raw = CCA(prepare=Prepare(distribution=distribution, scale=False)).fit(data)
    sign_flips = compute_sign_flips(model, outputs["x_weights_standardised"])
    assert_matches(model.correlations_, outputs["correlations"])
    for view, prefix in (("X", "x"), ("Y", "y")):
        assert_matches(model.weights_[view] * sign_flips, outputs[f"{prefix}_weights_standardised"])
        assert_matches(raw.weights_[view] * sign_flips, outputs[f"{prefix}_weights_raw"])
        assert_matches(model.loadings_[view] * sign_flips, outputs[f"{prefix}_structure_loadings"])
        assert_matches(
            model.cross_loadings_[view] * sign_flips, outputs[f"{prefix}_cross_loadings"]
        )
        assert_matches(model.variance_explained_[view], outputs[f"{prefix}_variance_extracted"])
        assert_matches(model.redundancy_[view], outputs[f"{prefix}_redundancy"])


@pytest.mark.parametrize("name", CLASSICAL + PARTIAL)
def test_parametric_tests_against_r(name):
    _, outputs, data = load_case(name)
    model = CCA(prepare=Prepare(expand_confounds=False)).fit(data)
    assert_matches(parametric_test(model, "wilks").p_values, outputs["tests"]["wilks"]["p"])
    for statistic, expected in outputs["tests"].items():
        table = parametric_test(model, statistic).to_frame()
        if statistic == "roy":
            table["p"] = table["p_lower_bound"]
        for column, values in expected.items():
            assert_matches(table[column], values)


@pytest.mark.parametrize("study", ["nutrimouse", "russett"])
@pytest.mark.parametrize("kind", ["plsc", "plsc_spearman"])
def test_pls_against_r(kind, study):
    _, outputs, data = load_case(f"{kind}_{study}")
    prepare = Prepare(distribution="rank" if "spearman" in kind else None)
    full_model, model = PLS(prepare=prepare).fit(data), PLS(3, prepare=prepare).fit(data)
    assert_matches(full_model.singular_values_, outputs["singular_values"])
    assert_matches(model.explained_share_, outputs["share_explained"][:3])
    assert_matches(model.correlations_, outputs["score_correlations"])
    for view in "XY":
        assert_matches(
            model.weights_[view] * compute_sign_flips(model, outputs["x_weights"]),
            outputs[f"{view.lower()}_weights"],
        )


@pytest.mark.parametrize("name", ["ridge_nutrimouse", "ridge_nutrimouse_standardised"])
def test_ridge_against_r(name):
    case, outputs, data = load_case(name)
    ridge = {view: case["parameters"][f"lambda_{view.lower()}"] for view in "XY"}
    shrinkage = {view: value / (1 + value) for view, value in ridge.items()}
    prepare = Prepare(scale=case["parameters"]["standardise"])
    model = RidgeCCA(3, shrinkage=shrinkage, prepare=prepare).fit(data)
    factors = {view: np.sqrt(1 + value) for view, value in ridge.items()}
    sign_flips = compute_sign_flips(model, outputs["x_weights"])
    assert_matches(model.correlations_, outputs["score_correlations"])
    assert_matches(
        model.singular_values_ / factors["X"] / factors["Y"],
        outputs["regularised_correlations"][:3],
    )
    for view in "XY":
        assert_matches(
            model.weights_[view] * sign_flips / factors[view], outputs[f"{view.lower()}_weights"]
        )
        assert_matches(
            model.loadings_[view] * sign_flips, outputs[f"{view.lower()}_structure_loadings"]
        )


@pytest.mark.parametrize("name", ["shrinkage_nutrimouse", "shrinkage_russett"])
def test_automatic_shrinkage_against_corpcor(name):
    case, tables = load_reference_case(name)
    for view, table in tables.items():
        actual = RidgeCCA(shrinkage="auto").fit(table, np.arange(len(table))).shrinkage_["X"]
        assert_matches(actual, case["outputs"]["lambda_corpcor"][view])


@pytest.mark.parametrize("name", ["permcca_linnerud", "permcca_russett"])
def test_p_values_against_permcca(name):
    _, outputs, data = load_case(name)
    actual = permutation_test(
        CCA(), data, n_resamples=100_000, statistic="wilks", scheme="permute", random_state=0
    ).p_values
    error = np.array(outputs["p_fwer_random_standard_error"])
    assert np.all(np.abs(actual - outputs["p_fwer_random"]) <= 3 * error + 1e-4)


@pytest.mark.parametrize("name", ["permcca_linnerud", "permcca_russett"])
def test_supplied_permutations_give_permccas_first_p_exactly(name):
    _, outputs, data = load_case(name)
    state = np.random.RandomState(0)
    permutations = [np.arange(len(data))] + [state.permutation(len(data)) for _ in range(1999)]
    assert_matches(
        permutation_test(CCA(), data, statistic="wilks", permutations=permutations).p_values[0],
        outputs["p_fwer_fixed"][0],
    )


@pytest.mark.parametrize("name", ["permcca_nutrimouse_nuisance", "permcca_russett_nuisance"])
def test_p_values_with_confounds_are_near_permccas(name):
    _, outputs, data = load_case(name)
    actual = permutation_test(
        CCA(), data, statistic="wilks", scheme="permute", random_state=0
    ).p_values
    assert_allclose(actual, outputs["p_fwer_random"], atol=0.05)  # PermCCA leaves out the intercept
