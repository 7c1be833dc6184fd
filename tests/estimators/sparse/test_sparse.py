"""Each penalty: its optimality conditions, its limits, and a planted truth."""

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import LinearConstraint, lsq_linear, nnls
from scipy.stats import zscore
from sklearn.linear_model import Lasso
from sklearn.metrics import roc_auc_score

from covary import (
    CCA,
    PLS,
    ConstrainedCCA,
    CovaryWarning,
    DiscriminantSparseCCA,
    InputError,
    LongitudinalSparseCCA,
    Prepare,
    RidgeCCA,
    SparseCCA,
    StructuredSparseCCA,
    Views,
    read_feature_groups,
    read_images,
)
from covary.data.spatial.feature_structure import build_adjacency_matrix
from covary.solvers.ascent.kernels import apply_soft_threshold


def simulate_sparse(rng, n=120, p=30, q=8, support=6, strength=0.8, neighbor_weight=0.5):
    """Standardised views. Each feature of the first follows its neighbour."""
    factor, x, y = (rng.standard_normal((n, width)) for width in (1, p, q))
    for column in range(1, p):
        x[:, column] += neighbor_weight * x[:, column - 1]
    x[:, :support] += strength * factor
    y[:, :3] += factor
    return zscore(x, ddof=1), zscore(y, ddof=1)


def get_first_mode(model, x, y):
    """Return the first view's weights, and its features' covariances with the second's variate."""
    u, v = (values[1].to_numpy() for values in model.weights_.values())
    return u, x.T @ y @ v / (len(x) - 1)


def compute_l1_fraction(weights):
    return np.abs(weights).sum() / np.linalg.norm(weights) / np.sqrt(len(weights))


def find_threshold_by_sorting(values, bound):
    """Return the soft threshold that meets `bound`, by trying each support size."""
    sizes = np.append(np.sort(np.abs(values))[::-1], 0)
    for k in range(2, len(sizes)):
        top = sizes[:k]
        if (top - sizes[k]).sum() > bound * np.linalg.norm(top - sizes[k]):
            return top.mean() - bound * top.std() / np.sqrt(k - bound**2)
    return 0.0


@given(
    seed=st.integers(0, 999),
    size=st.integers(2, 300),
    fraction=st.floats(0, 1),
    guess=st.floats(0, 9),
)
def test_thresholds_are_those_of_sorting(seed, size, fraction, guess):
    values = np.random.default_rng(seed).standard_t(3, size)
    bound = max(1, fraction * np.sqrt(size))
    actual, threshold = values[None].copy(), find_threshold_by_sorting(values, bound)
    apply_soft_threshold(
        actual, np.empty(0), np.array([bound], float), np.array([guess]), np.ones(1, bool), 1.0
    )
    expected = np.sign(values) * np.maximum(np.abs(values) - threshold, 0)
    assert_allclose(
        actual[0] / np.linalg.norm(actual), expected / np.linalg.norm(expected), atol=1e-9
    )


CHAIN = np.diff(np.eye(30), axis=0)
LABELS = np.arange(120) % 3


@pytest.mark.parametrize(
    ("model", "metric"),
    [
        (SparseCCA(), lambda x: np.eye(30)),
        (SparseCCA(shrinkage=0), lambda x: np.cov(x.T)),
        (SparseCCA(shrinkage=0.3), lambda x: 0.7 * np.cov(x.T) + 0.3 * np.eye(30)),
        (SparseCCA(nonnegative=True, shrinkage=0), lambda x: np.cov(x.T)),
        (
            StructuredSparseCCA(graph={"X": "chain"}, smoothness=2),
            lambda x: np.eye(30) + 2 * CHAIN.T @ CHAIN,
        ),
        (
            DiscriminantSparseCCA(discrimination=3),
            lambda x: (
                np.eye(30) + 3 * np.cov((x - pd.DataFrame(x).groupby(LABELS).transform("mean")).T)
            ),
        ),
    ],
    ids=["identity", "true", "shrunk", "nonnegative", "graph", "discriminant"],
)
@pytest.mark.parametrize("is_dense", [True, False])
def test_optimality_under_an_l1_bound(model, metric, is_dense, rng, monkeypatch):
    """a - μBu is λ times the sign of u on its support, and at most λ elsewhere."""
    monkeypatch.setattr("covary.solvers.ascent.problem._MAX_DENSE_FEATURE_COUNT", 400 * is_dense)
    x, y = simulate_sparse(rng)
    model.set_params(l1_bound={"X": 0.35, "Y": 0.7}, tol=1e-10)
    u, a = get_first_mode(model.fit(Views({"X": x, "Y": y}, labels=LABELS)), x, y)
    metric_product, support = metric(x) @ u, u != 0
    mu, threshold = np.linalg.lstsq(
        np.column_stack([metric_product, np.sign(u)])[support], a[support]
    )[0]
    residual = a - mu * metric_product
    assert_allclose([u @ metric_product, compute_l1_fraction(u)], [1, 0.35])
    assert_allclose(residual[support], threshold * np.sign(u[support]), atol=1e-7)
    assert 3 < support.sum() < 15
    assert (residual if model.nonnegative else np.abs(residual)).max() < threshold + 1e-7
    assert u.min() >= 0 or not model.nonnegative


@pytest.mark.parametrize("shrinkage", [1, 0.2])
def test_optimality_under_a_group_bound(shrinkage, rng):
    (x, y), groups = simulate_sparse(rng), np.repeat(range(8), [3, 3, 2, 6, 4, 4, 7, 1])
    model = StructuredSparseCCA(groups={"X": groups}, l1_bound=1, shrinkage=shrinkage, tol=1e-10)
    u, a = get_first_mode(model.fit(x, y), x, y)
    metric_product = (1 - shrinkage) * np.cov(x.T) @ u + shrinkage * u
    roots = np.sqrt(np.bincount(groups))
    norms, support = np.sqrt(np.bincount(groups, u**2)), u != 0
    slope = u * (roots / np.maximum(norms, 1e-300))[groups]
    mu, threshold = np.linalg.lstsq(np.column_stack([metric_product, slope])[support], a[support])[
        0
    ]
    assert_allclose((a - mu * metric_product)[support], threshold * slope[support], atol=1e-7)
    assert np.all(
        np.sqrt(np.bincount(groups, (a - mu * metric_product) ** 2)) < threshold * roots + 1e-7
    )
    assert_allclose(roots @ norms, 0.5 * np.sqrt(30) * np.linalg.norm(u))
    assert_array_equal(support, (norms > 0)[groups])


def test_the_fused_step_has_no_duality_gap(rng):
    """Against the dual problem, as bounded least squares."""
    x, y = simulate_sparse(rng)
    model = StructuredSparseCCA(graph={"X": "chain"}, smoothness=0, fusion=0.3, tol=1e-10)
    u, a = get_first_mode(model.fit(x, y), x, y)
    threshold = 0.3 * np.sqrt(np.mean(a**2))
    denoised = a - CHAIN.T @ lsq_linear(CHAIN.T, a, (-threshold, threshold), "bvls").x
    cut = find_threshold_by_sorting(denoised, 0.5 * np.sqrt(30))
    expected = np.sign(denoised) * np.maximum(np.abs(denoised) - cut, 0)
    assert_allclose(u, expected / np.linalg.norm(expected), atol=1e-6)


@pytest.mark.parametrize(
    ("model", "baseline"),
    [
        (SparseCCA(3, l1_bound=1), PLS(3)),
        (SparseCCA(3, l1_bound=1, shrinkage=0), CCA(3)),
        (SparseCCA(l1_bound=1, shrinkage="auto"), RidgeCCA(1, shrinkage="auto")),
        (
            SparseCCA(2, l1_bound=1, shrinkage=0, prepare=Prepare(pca=4)),
            CCA(2, prepare=Prepare(pca=4)),
        ),
        (StructuredSparseCCA(groups={"X": range(30)}, l1_bound=1), SparseCCA(l1_bound={"X": 0.5})),
        (
            StructuredSparseCCA(
                groups={"X": np.arange(30) // 4}, group_bound=1, l1_bound=1, shrinkage=0
            ),
            CCA(1),
        ),
        (StructuredSparseCCA(graph={"X": "chain"}, smoothness=0, l1_bound=1), PLS(1)),
        (DiscriminantSparseCCA(2, discrimination=0), SparseCCA(2)),
        (ConstrainedCCA(2), CCA(2)),
    ],
    ids=lambda model: type(model).__name__,
)
def test_zero_penalties_give_the_unpenalized_methods(model, baseline, rng):
    data = Views(
        dict(zip("XY", simulate_sparse(rng), strict=True)), confounds=rng.random(120), labels=LABELS
    )
    for view, expected in baseline.fit(data).weights_.items():
        assert_allclose(model.fit(data).weights_[view], expected, atol=2e-4)
    assert_allclose(model.singular_values_, baseline.singular_values_, atol=1e-6)


def test_a_later_mode_does_not_repeat_the_first(rng):
    x, y = simulate_sparse(rng, 300, 12, 6, support=3, strength=1.5)
    with pytest.warns(CovaryWarning, match="Mode 2 largely repeats"):
        SparseCCA(2, deflation="covariance").fit(x, y)
    assert SparseCCA(2).fit(x, y).correlations_[1] < 0.3


@pytest.mark.filterwarnings("ignore:Mode 2 largely")
def test_later_modes_stay_non_negative(rng):
    model = SparseCCA(2, nonnegative=True, shrinkage=0.5).fit(*simulate_sparse(rng))
    assert all((values >= 0).all(axis=None) for values in model.weights_.values())


@pytest.mark.parametrize(("smoothness", "fusion"), [(0, 1), (1, 0.3), (1, 1), (0, 3)])
def test_tight_bound_does_not_split_a_fused_patch(smoothness, fusion, rng):
    x, y = simulate_sparse(rng, 200, 100, support=30, neighbor_weight=0)
    model = StructuredSparseCCA(
        graph={"X": "chain"}, smoothness=smoothness, fusion=fusion, l1_bound={"X": 0.2}
    )
    support = np.flatnonzero(model.fit(x, y).weights_["X"][1])
    assert len(support) > 20
    assert support.max() < 32


def test_named_bounds_and_opposite_signs(rng):
    x, y = (pd.DataFrame(values[:, :3]).add_prefix("f") for values in simulate_sparse(rng))
    upper = pd.Series({"f2": np.inf, "f1": np.inf, "f0": 0})
    assert ConstrainedCCA(bounds={"X": (0, upper)}).fit(x, y).weights_["X"][1]["f0"] == 0
    assert ConstrainedCCA(bounds={"X": (0, None), "Y": (None, 0)}).fit(x, y).correlations_ < 0
    y = pd.DataFrame(
        simulate_sparse(rng)[1][:, :6], columns=[m + v for m in "abc" for v in ("_bl", "_m12")]
    )
    with pytest.raises(InputError, match="alternate"):
        LongitudinalSparseCCA(visits=2).fit(x, y)


def test_numbered_groups_guide_the_lasso(rng):
    x, y = simulate_sparse(rng)
    x[:, 11] += 3 * (LABELS == 1)
    prepare = Prepare(lasso={"X": 4}).fit(Views({"X": x, "Y": y}, labels=LABELS))
    assert 11 in prepare.components_["X"]
    assert prepare.components_["X"].shape[1] <= 4


def test_two_wide_views(rng):
    x, y = simulate_sparse(rng, 40, 450, 420, support=30)
    x, y = (values + x[:, :1] * rng.standard_normal(values.shape[1]) for values in (x, y))
    for shrinkage in (1, 0.5):
        model = SparseCCA(l1_bound=1, shrinkage=shrinkage, tol=1e-5).fit(x, y)
        baseline = RidgeCCA(1, shrinkage=shrinkage).fit(x, y)
        assert_allclose(model.singular_values_, baseline.singular_values_, rtol=1e-4)


def test_limiting_cases(rng):
    x, y = simulate_sparse(rng)
    cross, model = x.T @ y, SparseCCA(l1_bound=1e-3).fit(x, y)
    actual = tuple(np.flatnonzero(values[1]).item() for values in model.weights_.values())
    assert actual == np.unravel_index(np.abs(cross).argmax(), cross.shape)
    duplicate_weights = SparseCCA(l1_bound=1e-3).fit(np.hstack([x, x]), y).weights_["X"][1]
    assert_allclose(duplicate_weights[[actual[0], actual[0] + 30]], 0.5**0.5)
    two_chains = np.eye(30, k=1) * (np.arange(30) != 10)
    for settings in ({"smoothness": 1e5}, {"smoothness": 0, "fusion": 1e3}):
        u = (
            StructuredSparseCCA(graph={"X": two_chains}, l1_bound=1, tol=1e-9, **settings)
            .fit(x, y)
            .weights_["X"][1]
        )
        assert max(np.ptp(u[:10]), np.ptp(u[10:])) < 1e-3 < abs(u[0] - u[29])
    with pytest.warns(CovaryWarning, match="positive covariance in mode 1"):
        empty = SparseCCA(nonnegative=True).fit(x[:, :3], -y[:, :3])
    assert empty.correlations_ == 0
    assert not empty.transform(x[:, :3]).any()


@pytest.mark.parametrize("settings", [{}, {"nonnegative": True}, {"shrinkage": 0.5}], ids=str)
def test_a_planted_support_is_recovered(settings, rng):
    x, y = simulate_sparse(rng, 300, 500, support=8, strength=1.2, neighbor_weight=0)
    model = SparseCCA(l1_bound={"X": 0.12, "Y": 0.58}, **settings).fit(x, y)
    assert [np.flatnonzero(w[1]).tolist() for w in model.weights_.values()] == [
        [*range(8)],
        [0, 1, 2],
    ]


def test_sample_covariance_excludes_correlated_neighbors(rng):
    x, _ = simulate_sparse(rng, 2000, 60, support=0, neighbor_weight=0.9)
    y = x[:, [10]] + x[:, [40]] + 0.5 * rng.standard_normal((2000, 2))
    fractions = []
    for shrinkage in (0, 1):
        squares = (
            SparseCCA(l1_bound={"X": 0.25}, shrinkage=shrinkage).fit(x, y).weights_["X"][1] ** 2
        )
        fractions.append(squares[[10, 40]].sum() / squares.sum())
    assert fractions[0] > 0.98 > 0.92 > fractions[1]


def test_structure_recovers_a_structured_truth_better(rng):
    truth, bound = np.arange(600) // 20 % 10 == 3, {"X": 0.3}
    models = {
        "l1": SparseCCA(l1_bound=bound),
        "group": StructuredSparseCCA(
            groups={"X": np.arange(600) // 20}, group_bound=bound, l1_bound=1
        ),
        "graph": StructuredSparseCCA(graph={"X": "chain"}, smoothness=5, l1_bound=bound),
        "fused": StructuredSparseCCA(graph={"X": "chain"}, smoothness=0, fusion=1, l1_bound=bound),
    }
    cosines = {name: [] for name in models}
    for _ in range(5):
        x, y = simulate_sparse(rng, 100, 600, support=0, neighbor_weight=0)
        x += 0.2 * np.outer(y[:, :3].mean(axis=1), truth)
        for name, model in models.items():
            u = model.fit(x, y).weights_["X"][1]
            cosines[name].append(abs(u @ truth) / np.linalg.norm(u) / np.sqrt(60))
    baseline = np.mean(cosines.pop("l1"))
    assert all(np.mean(values) > baseline + 0.15 for values in cosines.values()), (
        baseline,
        cosines,
    )


def test_grids_and_atlases_of_voxels(rng):
    mask, regions = rng.random((4, 5, 3)) < 0.7, rng.integers(0, 4, (4, 5, 3))
    image = lambda values: nib.Nifti1Image(1.0 * values, np.eye(4))  # noqa: E731
    scans = read_images(image(rng.random((4, 5, 3, 9))), mask=image(mask))
    coordinates, order = np.argwhere(mask), rng.permutation(mask.sum())[5:]
    expected = np.abs(coordinates[:, None] - coordinates).sum(axis=-1) == 1
    actual = build_adjacency_matrix("grid", scans.columns[order], scans.attrs["space"], "")
    assert_array_equal(actual.toarray(), expected[np.ix_(order, order)])
    groups = read_feature_groups(image(regions), scans)
    assert groups.astype(object).fillna("region 0").tolist() == [
        f"region {n}" for n in regions[mask]
    ]


def test_of_two_equal_modes_the_one_that_separates_comes_first(rng):
    label, wins = np.arange(200) % 2, {0: [], 3: []}
    for _ in range(10):
        x, y = rng.standard_normal((2, 200, 10))
        for columns, factor in (
            (slice(3), zscore(label + 0.2 * rng.standard_normal(200))),
            (slice(3, 6), 1.05 * zscore(rng.standard_normal(200))),
        ):
            x[:, columns] += factor[:, None]
            y[:, columns] += factor[:, None]
        for weight, values in wins.items():
            model = DiscriminantSparseCCA(discrimination=weight).fit(
                Views({"x": x, "y": y}, labels=label)
            )
            values.append(roc_auc_score(label, model.transform(x)[:, 0]) > 0.85)
    assert np.mean(wins[3]) == 1 > 0.7 > np.mean(wins[0])


@pytest.fixture
def visits(rng):
    x, y = simulate_sparse(rng, 200)
    tables = [y + noise * rng.standard_normal(y.shape) for noise in (0.5, 1, 1.5)]
    named = [
        pd.DataFrame(values).add_prefix("roi").add_suffix(f"_v{n}")
        for n, values in enumerate(tables)
    ]
    return x, tables, pd.concat(named, axis=1).sample(frac=1, axis=1, random_state=0)


def test_zero_penalty_gives_one_cca_per_visit(visits):
    x, tables, wide = visits
    model = LongitudinalSparseCCA(
        2, visits=["*_v0", "*_v1", "*_v2"], shared_bound=1, shrinkage=0, tol=1e-9
    ).fit(x, wide)
    for number, table in enumerate(tables):
        baseline, visit = CCA(2).fit(x, table), f"*_v{number}"
        assert_allclose(model.visit_correlations_.loc[visit], baseline.correlations_, atol=1e-6)
        assert_allclose(
            model.visit_weights_["Y"][1, visit].sort_index(), baseline.weights_["Y"][1], atol=1e-5
        )
    assert_allclose(model.weights_["X"][1], model.visit_weights_["X"][1].mean(axis=1))
    assert_allclose(
        3 * model.weights_["Y"][1]["roi2_v1"], model.visit_weights_["Y"][1, "*_v1"]["roi2"]
    )


def test_a_shared_bound_gives_all_visits_one_support(visits):
    x, tables, _ = visits
    model = LongitudinalSparseCCA(visits=3, shared_bound={"X": 0.4, "Y": 0.58}, tol=1e-10).fit(
        x, np.hstack(tables)
    )
    u, v = (values[1].to_numpy() for values in model.visit_weights_.values())
    assert_array_equal(u != 0, np.tile(np.arange(30) < 6, (3, 1)).T)
    assert_array_equal(v != 0, np.tile(np.arange(8) < 3, (3, 1)).T)
    # Each visit's unit gradient, shrunk by rows at one level.
    a = np.column_stack(
        [x.T @ zscore(table) @ values for table, values in zip(tables, v.T, strict=True)]
    )
    norms = np.linalg.norm(a := a / np.linalg.norm(a, axis=0), axis=1)
    a *= np.maximum(1 - find_threshold_by_sorting(norms, 0.4 * np.sqrt(30)) / norms, 0)[:, None]
    assert_allclose(u, a / np.linalg.norm(a, axis=0), atol=1e-7)


def test_non_negative_weights_for_one_score_are_those_of_nnls(rng):
    x, y = simulate_sparse(rng, p=12)
    model = ConstrainedCCA(bounds={"X": (0, None), "Y": (0, None)}).fit(x, y[:, :1])
    expected = nnls(x, y[:, 0])[0]
    assert_allclose(model.weights_["X"][1], expected / np.std(x @ expected, ddof=1), atol=1e-5)
    assert (expected == 0).any()


@pytest.mark.parametrize(
    "constraint",
    [
        LinearConstraint([1, -1, *[0] * 11], 0, 0),
        {"type": "eq", "fun": lambda w, k: w[0] - w[k], "args": (1,)},
        {"weights": {"X": {"0": 1, "1": -1}}, "min": 0, "max": 0},
    ],
    ids=["matrix", "function", "names"],
)
def test_two_equal_weights_amount_to_a_sum(constraint, rng):
    x, y = simulate_sparse(rng, p=5, support=3)
    merged = CCA(1).fit(np.column_stack([x[:, :2].sum(axis=1), x[:, 2:]]), y)
    assert_allclose(
        ConstrainedCCA(constraints=constraint).fit(x, y).correlations_, merged.correlations_
    )


def test_constraints_on_the_scale(rng):
    x, y = simulate_sparse(rng, p=5, support=3)
    baseline, sum_constraint = CCA(1).fit(x, y), {"weights": {"X": {"*": 1}}, "min": 1, "max": 1}
    with pytest.warns(CovaryWarning, match="only the scale"):
        model = ConstrainedCCA(constraints=sum_constraint).fit(x, y)
    assert_allclose(
        model.weights_["X"], baseline.weights_["X"] / baseline.weights_["X"].sum(), atol=1e-4
    )
    model = ConstrainedCCA(bounds={"X": (-0.35, 0.35)}, unit_variance=True).fit(x, y)
    assert_allclose([model.weights_["X"][1].abs().max(), model.transform(x).var(ddof=1)], [0.35, 1])
    assert model.correlations_ < baseline.correlations_


def test_lasso_selection_is_that_of_coordinate_descent(rng):
    x, y = simulate_sparse(rng, p=200)
    data = Views({"X": x, "Y": y}, labels=(label := y[:, 0] > 0))
    model = CCA(prepare=Prepare(lasso={"X": 5})).fit(data)
    support = np.flatnonzero(model.weights_["X"][1])
    supports = [
        np.flatnonzero(Lasso(a, tol=1e-9).fit(x, label).coef_).tolist()
        for a in np.linspace(0.04, 0.2, 100)
    ]
    assert len(support) == 5
    assert support.tolist() in supports
    assert_allclose(model.correlations_, CCA().fit(x[:, support], y).correlations_)
    assert list(model.prepare.fit_transform(data).columns["X"]) == support.tolist()


def test_bad_input(rng):
    x, y = simulate_sparse(rng, 25)
    data = Views({"X": x, "Y": y})
    for model, message in (
        (SparseCCA(l1_bound=3), "at most 1"),
        (SparseCCA(l1_bound={"Z": 0.5}), "not a view"),
        (SparseCCA(9), "the maximum is 8"),
        (SparseCCA(l1_bound=1, shrinkage=0), "correlation of 1"),
        (SparseCCA(prepare=Prepare(pca=3)), "cannot be penalised"),
        (SparseCCA(starts={"Y": np.ones(3)}), "8 features x 1 modes"),
        (DiscriminantSparseCCA(), "one column of labels"),
        (StructuredSparseCCA(), "needs groups or a graph"),
        (StructuredSparseCCA(groups={"X": [1, 2]}), "is for 2 features"),
        (StructuredSparseCCA(graph={"X": "grid"}), "not read from volumes"),
        (StructuredSparseCCA(graph={"X": rng.random((30, 30))}), "symmetric"),
        (StructuredSparseCCA(groups={"X": range(30)}, fusion=1), "has `graph`"),
        (ConstrainedCCA(constraints={"weights": {"X": {"0": 1}}, "max": "a"}), "must hold numbers"),
        (LongitudinalSparseCCA(), "visits must be"),
        (LongitudinalSparseCCA(visits=3), "not 3 equal visits"),
        (ConstrainedCCA(bounds={"X": (1, 0)}), "bounds must be"),
        (ConstrainedCCA(bounds={"Y": (0, 0)}), "Do they conflict"),
        (CCA(prepare=Prepare(lasso=3)), "one column of labels"),
        (CCA(prepare=Prepare(pca_l1_bound=0.3)), "requires pca"),
    ):
        with pytest.raises(InputError, match=message):
            model.fit(data)
