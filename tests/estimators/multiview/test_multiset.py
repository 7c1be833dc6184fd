"""Multiset CCA against RGCCA, a general optimiser, and what it reduces to."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from oracles import (
    compute_canonical_correlations,
    compute_residuals,
    correlate_paired_columns,
    load_reference_case,
)
from scipy.optimize import minimize
from scipy.stats import zscore

from covary import (
    CCA,
    InputError,
    MultisetCCA,
    Prepare,
    ReferenceCCA,
    RidgeCCA,
    Views,
)
from covary.solvers.multiview.eigen import compute_largest_eigenvalues

CRITERIA = {
    "sumcor": lambda phi: np.triu(phi, 1).sum(),
    "ssqcor": lambda phi: np.sum(np.triu(phi, 1) ** 2),
    "maxvar": lambda phi: np.linalg.eigvalsh(phi)[-1],
    "minvar": lambda phi: -np.linalg.eigvalsh(phi)[0],
    "genvar": lambda phi: -np.linalg.det(phi),
}


def simulate_tables(rng, widths=(4, 3, 5, 2), n=80, sources=3):
    shared = rng.standard_normal((n, sources))
    return {
        f"v{k}": shared @ rng.standard_normal((sources, p)) / 2 + rng.standard_normal((n, p))
        for k, p in enumerate(widths)
    }


def correlate_variates(model, data, mode=1):
    return np.corrcoef([x[mode] for x in model.variates(data).values()])


def maximize_with_bfgs(objective, views, rng, starts=6):
    """Return the highest objective(variates) that BFGS finds over the raw weights."""
    ends = np.cumsum([x.shape[1] for x in views.values()])

    def compute_loss(weights):
        parts = zip(views.values(), np.split(weights, ends[:-1]), strict=True)
        return -objective(np.array([table @ x for table, x in parts]))

    return -min(minimize(compute_loss, rng.standard_normal(ends[-1])).fun for _ in range(starts))


def assert_parallel(actual, expected, atol=1e-8):
    assert_allclose(
        np.abs(correlate_paired_columns(np.asarray(actual), np.asarray(expected))), 1, atol=atol
    )


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("sumcor", {"criterion": "sumcor"}),
        ("ssqcor", {"criterion": "ssqcor"}),
        ("tau1", {"criterion": "ssqcor", "shrinkage": 1, "connections": "politics"}),
    ],
)
def test_rgcca(name, parameters):
    case, views = load_reference_case(f"rgcca_{name}_russett")
    outputs, model = case["outputs"], MultisetCCA(2, **parameters).fit(data := Views(views))
    assert_allclose(2 * model.objective_, outputs["criterion"], rtol=1e-7)
    for view, scores in model.variates(data).items():
        assert_parallel(scores, outputs["scores"][view])
        expected = np.array(outputs["weights_for_undeflated_data"][view])
        signs = np.sign(np.sum(expected * model.weights_[view].to_numpy(), axis=0))
        assert_allclose(model.weights_[view] * signs, expected, atol=1e-4)


def test_rgcca_maxvar():
    """RGCCA deflates on the consensus, which no view's own weights give. So the test does that."""
    case, views = load_reference_case("rgcca_maxvar_russett")
    outputs = case["outputs"]
    for mode in range(2):
        model = MultisetCCA(criterion="maxvar").fit(data := Views(views))
        assert_allclose(2 * model.objective_, outputs["criterion"][mode], rtol=1e-7)
        for view, scores in model.variates(data).items():
            assert_parallel(scores, np.array(outputs["scores"][view])[:, [mode]])
        consensus = np.array(outputs["scores"]["superblock"])[:, mode]
        views = {view: compute_residuals(np.asarray(x), consensus) for view, x in views.items()}


@pytest.mark.parametrize("name", ["russett", "nutrimouse"])
def test_rgcca_optimal(name):
    """RGCCA estimates the intensity anew for mode 2, so that is fitted to the residuals."""
    case, views = load_reference_case(f"rgcca_optimal_{name}")
    outputs, is_star = case["outputs"], name == "russett"
    views = {v: zscore(t, ddof=1) / np.sqrt(t.shape[1]) ** is_star for v, t in views.items()}
    model = MultisetCCA(shrinkage="auto", prepare=Prepare(scale=False))
    model.set_params(**{"criterion": "ssqcor", "connections": "politics"} if is_star else {})
    for mode in range(2):
        scores = model.fit(data := Views(views)).variates(data)
        assert_allclose(
            list(model.shrinkage_.values()), outputs["tau_by_component"][mode], rtol=1e-5
        )
        assert_allclose(2 * model.objective_, outputs["criterion"][mode], rtol=1e-5)
        for view, x in scores.items():
            assert_parallel(x, np.array(outputs["scores"][view])[:, [mode]])
        views = {
            v: compute_residuals(np.asarray(t), scores[v].to_numpy()) for v, t in views.items()
        }


@pytest.mark.parametrize("criterion", CRITERIA)
def test_two_views_give_cca(criterion, rng):
    x, y = simulate_tables(rng, (5, 3)).values()
    data = Views({"x": x, "y": y}, confounds=(z := rng.standard_normal((80, 2))))
    prepare = Prepare(expand_confounds=False)
    model = MultisetCCA(3, criterion=criterion, prepare=prepare).fit(data)
    assert_allclose(
        model.correlations_,
        compute_canonical_correlations(compute_residuals(x, z), compute_residuals(y, z)),
    )
    assert_allclose(model.transform(data), CCA(prepare=prepare).fit_transform(data), atol=1e-8)
    ridge, shrunk = RidgeCCA(1, shrinkage=0.4), MultisetCCA(criterion=criterion, shrinkage=0.4)
    assert_parallel(shrunk.fit(data).transform(data), ridge.fit(data).transform(data))


@settings(max_examples=25)
@given(
    st.integers(0, 10**6), st.lists(st.integers(1, 6), min_size=3, max_size=6), st.integers(1, 5)
)
def test_each_criterion_optimizes_its_objective(seed, widths, sources):
    data = Views(simulate_tables(np.random.default_rng(seed), widths, 60, sources))
    models = {name: MultisetCCA(criterion=name).fit(data) for name in CRITERIA}
    actual = {name: correlate_variates(model, data) for name, model in models.items()}
    for name, objective in CRITERIA.items():
        assert objective(actual[name]) >= max(map(objective, actual.values())) - 1e-9
        assert_allclose(models[name].objective_, abs(objective(actual[name])), atol=1e-9)


@pytest.mark.parametrize("criterion", CRITERIA)
def test_against_a_general_optimizer(criterion, rng):
    data, objective = Views(views := simulate_tables(rng)), CRITERIA[criterion]
    model = MultisetCCA(2, criterion=criterion).fit(data)
    for mode in (1, 2):
        best = maximize_with_bfgs(lambda scores: objective(np.corrcoef(scores)), views, rng, 3)
        assert best - 1e-7 <= objective(correlate_variates(model, data, mode)) <= best + 1e-4
        scores = model.variates(data)
        assert_allclose(np.cov(scores["v2"].T), np.eye(2), atol=1e-9)
        deflated = {v: compute_residuals(x, scores[v][1].to_numpy()) for v, x in views.items()}
        views = {v: np.linalg.svd(x, full_matrices=False)[0][:, :-1] for v, x in deflated.items()}


def test_sumcor_has_a_multiplier_for_each_view(rng):
    data = Views(views := simulate_tables(rng))
    scores, multipliers = MultisetCCA().fit(data).variates(data), []
    for view, x in scores.items():
        others = sum(scores.values()).to_numpy() - x.to_numpy()
        fitted = (others - compute_residuals(others, views[view]))[:, 0]
        multipliers.append(fitted @ x[1] / 79)
        assert_allclose(fitted, multipliers[-1] * x[1], atol=1e-7)
    assert np.ptp(multipliers) > 0.05


@pytest.mark.parametrize("criterion", CRITERIA)
def test_wide_views_equal_their_explicit_form(criterion, rng):
    views = simulate_tables(rng, (200, 70, 4), 40)
    model = MultisetCCA(2, criterion=criterion, shrinkage=0.5).fit(data := Views(views))
    for view, weights in model.weights_.items():
        metric = (np.corrcoef(views[view].T) + np.eye(len(weights))) / 2
        assert criterion == "genvar" or weights[1] @ metric @ weights[1] == pytest.approx(1)
    assert np.abs(np.corrcoef(model.variates(data)["v0"].T)[0, 1]) < 1e-9
    assert model.correlations_[0] > 0.3


def test_many_views_take_the_iterative_eigensolver(rng):
    views = simulate_tables(rng, [20] * 12, 400)
    bases = np.hstack([np.linalg.qr(compute_residuals(x))[0] for x in views.values()])
    roots = np.linalg.eigvalsh(bases.T @ bases)
    for criterion, root in (("maxvar", roots[-1]), ("minvar", roots[0])):
        assert_allclose(MultisetCCA(criterion=criterion).fit(Views(views)).objective_, root)


@pytest.mark.parametrize("size", [5, 33, 120, 600])
def test_the_largest_eigenvalue_of_a_batch(size, rng):
    noise = rng.standard_normal((3, size, size))
    noise[1], noise[2] = 0, np.outer(*noise[2, :2])
    stack = noise + noise.mT
    assert_allclose(
        compute_largest_eigenvalues(stack.astype("f4")), np.linalg.eigvalsh(stack)[:, -1], rtol=2e-4
    )


def test_only_connected_pairs_count(rng):
    weak, strong = rng.standard_normal((2, 300, 1))
    a, b, hub = rng.standard_normal((3, 300, 2))
    views = {"a": a + np.hstack([weak, 3 * strong]), "b": b + np.hstack([weak, 3 * strong])}
    data = Views(views | {"hub": hub + weak / 2})
    model = MultisetCCA(connections=[("hub", "a"), ["b", "hub"]]).fit(data)
    assert model.loadings_["a"][1].idxmax() == 0
    phi = correlate_variates(model, data)
    assert_allclose(model.pair_correlations_[1], [phi[pair] for pair in combinations(range(3), 2)])
    assert_allclose([*model.correlations_, model.score(data)], phi[2, :2].mean())
    scores = model.variates(data)["hub"].to_numpy()
    assert_allclose(
        model.cross_loadings_["a"][1],
        correlate_paired_columns(views["a"], scores.repeat(2, axis=1)),
    )
    assert_allclose(
        model.predict(data.without(["b"]), "a"), views["a"] - compute_residuals(views["a"], scores)
    )


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"criterion": "sum"}, "one of 'sumcor'"),
        ({"connections": "v9"}, "'v9', which is not a view"),
        ({"connections": ["v0", "v1"]}, "pairs of two views"),
        ({"connections": [("v0", "v1"), ("v2", "v3")]}, "lead from 'v0' to 'v2', 'v3'"),
        ({"connections": "v0", "criterion": "genvar"}, "takes no connections"),
        ({"n_components": 3}, "maximum is 2"),
        ({"discrimination": 1}, "one column of labels"),
        ({"discrimination": -1}, "at least 0"),
    ],
)
def test_invalid_parameters_raise(parameters, message, rng):
    with pytest.raises(InputError, match=message):
        MultisetCCA(**parameters).fit(Views(simulate_tables(rng)))


def test_degenerate_fits_raise(rng):
    data = Views(simulate_tables(rng, (8, 8, 8), 20))
    assert MultisetCCA().fit(data).correlations_[0] < 1
    for model, subjects in ((MultisetCCA(criterion="minvar"), data), (MultisetCCA(), data[:16])):
        with pytest.raises(InputError, match=r"whatever the data.*shrinkage"):
            model.fit(subjects)


def test_reference_against_an_optimizer_and_limiting_cases(rng):
    views, (score, age) = simulate_tables(rng), rng.standard_normal((2, 80))
    data = Views(views, reference=score + 5 * age, confounds=age)
    views = {v: compute_residuals(x, age) for v, x in views.items()}
    score = compute_residuals(score, age)

    def compute_objective(scores):
        phi = np.corrcoef([*scores, score])
        return CRITERIA["ssqcor"](phi[:-1, :-1]) + 0.8 * np.sum(phi[-1, :-1] ** 2)

    def fit_scores(guidance):
        return ReferenceCCA(guidance=guidance).fit(data).transform(data)

    assert compute_objective(fit_scores(0.8).T) == pytest.approx(
        maximize_with_bfgs(compute_objective, views, rng), abs=1e-6
    )
    assert_allclose(
        fit_scores(0), MultisetCCA(criterion="ssqcor").fit(data).transform(data), atol=1e-7
    )
    assert_parallel(
        fit_scores(1e7),
        np.column_stack([score - compute_residuals(score, t) for t in views.values()]),
    )


@pytest.mark.parametrize("criterion", CRITERIA)
def test_labels_lead_to_the_discriminant(criterion, rng):
    from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

    views, labels = simulate_tables(rng, (4, 3, 5)), rng.choice(["a", "b", "c"], 80)
    for x in views.values():
        x[:, 0] += labels == "a"
    data = Views(views, labels=labels, reference=pd.Series(labels))
    model = MultisetCCA(criterion=criterion, discrimination=1e6).fit(data)
    fisher = [LinearDiscriminantAnalysis().fit_transform(t, labels)[:, 0] for t in views.values()]
    similarities = np.abs(
        correlate_paired_columns(model.transform(Views(views)), np.column_stack(fisher))
    )
    # An eigenvector then lies in the best view alone, and the others follow that one.
    assert (
        similarities.max() if criterion in ("maxvar", "minvar") else similarities.min()
    ) > 1 - 1e-6
    model.set_params(discrimination=1).fit(data)
    assert_allclose(
        ReferenceCCA(criterion=criterion).fit(data).transform(data), model.transform(data)
    )


def test_invalid_reference_raises(rng):
    views, age = simulate_tables(rng), rng.standard_normal(80)
    for metadata, message in (
        ({}, "needs a reference"),
        ({"reference": 2 * age, "confounds": age}, "constant once the confounds"),
        ({"reference": [f"s{a}{b}" for a in "abcdefgh" for b in "abcdefghij"]}, "too many"),
        ({"reference": np.where(age > 1, np.nan, age)}, "The reference.*missing"),
    ):
        with pytest.raises(InputError, match=message):
            ReferenceCCA().fit(Views(views, **metadata))
    with pytest.raises(InputError, match=r"The reference.*-999"):
        Views(views, reference=pd.Series(np.where(age > 1, -999, age)))
    with pytest.raises(InputError, match="also a feature of 'v1'"):
        ReferenceCCA().fit(Views(views, reference=views["v1"][:, 2]))


@pytest.mark.parametrize("estimator_class", [MultisetCCA, ReferenceCCA])
def test_joint_ica_finds_planted_maps(estimator_class, rng):
    mixing = rng.standard_normal((150, 3)) @ (np.eye(3) + 0.3)
    maps = {v: rng.standard_normal((3, 400)) * (rng.random((3, 400)) < 0.1) for v in "abc"}
    views = {
        v: k * (mixing @ maps[v] + 0.2 * rng.standard_normal((150, 400)))
        for v, k in zip("abc", (1, 100, 0.1), strict=True)
    }
    data = Views(views, reference=mixing[:, 2])
    model = estimator_class(3, joint_ica=True, prepare=Prepare(scale=False, pca=3)).fit(data)
    for view, actual in model.ica_maps_.items():
        similarities = np.abs(np.corrcoef(actual.T, maps[view])[:3, 3:])
        assert similarities.max(axis=0).min() > 0.98
        assert estimator_class is MultisetCCA or similarities[0].argmax() == 2
        centered, scores = compute_residuals(views[view]), model.variates(data)[view].to_numpy()
        explained = centered - compute_residuals(centered, scores)
        assert_allclose(model.ica_scores(data)[view] @ actual.T, explained, atol=1e-8)
    with pytest.raises(InputError, match="joint_ica=True"):
        model.set_params(joint_ica=False).fit(data).ica_scores(data)
