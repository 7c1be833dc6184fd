"""Kernel CCA against kernlab, pyrcca, ridge CCA and its dense eigenproblem."""

from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from oracles import compute_residuals, correlate_paired_columns, load_reference_case
from scipy.linalg import block_diag
from scipy.spatial.distance import cdist
from scipy.stats import zscore
from sklearn.base import clone
from sklearn.gaussian_process.kernels import RBF
from sklearn.metrics.pairwise import pairwise_kernels, rbf_kernel

import covary
from covary import CCA, CovaryWarning, InputError, KernelCCA, Prepare, RidgeCCA, Views
from covary.core.diagnostics import resample_context
from covary.estimators.nonlinear import kernel_embedding
from covary.solvers.kernel.modes import solve_kernel_modes
from covary.solvers.kernel.products import multiply_triangle
from covary.solvers.kernel.views import DualView, MappedFeatureView

UNSCALED = Prepare(scale=False)


def simulate_nonlinear(rng, n=300, p=4, strength=1.0):
    x, y = rng.standard_normal((2, n, p))
    y[:, 0] += 2 * strength * x[:, 1] ** 2
    return x, y


def solve_dense(kernels, shrinkage, count, z=None):
    """Return the eigenvalues and scores, from each kernel's explicit features."""
    tables = []
    for kernel, weight in zip(kernels, np.broadcast_to(shrinkage, len(kernels)), strict=True):
        roots, vectors = np.linalg.eigh(compute_residuals(compute_residuals(kernel, z).T, z))
        roots, vectors = roots[roots > 1e-10] / (len(kernel) - 1), vectors[:, roots > 1e-10]
        tables.append(vectors * np.sqrt(roots / ((1 - weight) * roots + weight)))
    joined = np.hstack(tables)
    values, vectors = np.linalg.eigh(joined.T @ joined - block_diag(*(t.T @ t for t in tables)))
    parts = np.split(vectors[:, ::-1][:, :count], np.cumsum([t.shape[1] for t in tables])[:-1])
    return values[::-1][:count], np.hstack(
        [t @ weights for t, weights in zip(tables, parts, strict=True)]
    )


def test_kernlab():
    case, tables = load_reference_case("kernel_kernlab_centred_lifecyclesavings")
    outputs = case["outputs"]
    model = KernelCCA(3, gamma=0.2, shrinkage=1 / 50).fit(data := Views(tables))
    assert_allclose(model.correlations_, outputs["score_correlations"], atol=1e-4)  # it adds 1e-6 I
    assert_allclose(model.objective_ * 49 / 50, outputs["eigenvalues"], atol=1e-4)
    scores = np.hstack([outputs["x_scores"], outputs["y_scores"]])
    assert_allclose(np.abs(correlate_paired_columns(model.transform(data), scores)), 1, atol=1e-6)


def test_pyrcca():
    """It adds a ridge to K², and not K: the same as a ridge on the features K itself."""
    case, tables = load_reference_case("kernel_pyrcca_linear_lifecyclesavings")
    outputs, kernels = case["outputs"], {}
    for view, table in tables.items():
        gram = (scaled := zscore(table.to_numpy())) @ scaled.T
        kernels[view] = gram @ gram / np.linalg.eigvalsh(gram)[-1] ** 2
    model = KernelCCA(2, kernel="precomputed", shrinkage=0.01 / 49.01).fit(data := Views(kernels))
    assert_allclose(model.correlations_, outputs["score_correlations"], atol=1e-8)
    scores = np.hstack([outputs["x_scores"], outputs["y_scores"]])
    assert_allclose(np.abs(correlate_paired_columns(model.transform(data), scores)), 1, atol=1e-8)


@pytest.mark.parametrize("shrinkage", [0, 0.3, 1, "auto"])
def test_a_linear_kernel_is_ridge_cca(shrinkage, rng):
    x, y = 50 + rng.standard_normal((90, 150 if shrinkage else 6)), rng.standard_normal((90, 4))
    data = Views({"x": x, "y": y + x[:, :4]}, confounds=rng.standard_normal((90, 2)))
    kernel, ridge = (
        model.fit(data[:70])
        for model in (
            KernelCCA(3, kernel="linear", shrinkage=shrinkage),
            RidgeCCA(3, shrinkage=shrinkage),
        )
    )
    assert_allclose(kernel.transform(data[70:]), ridge.transform(data[70:]), atol=1e-6)
    assert_allclose(kernel.weights_["x"], ridge.weights_["x"], atol=1e-6)
    assert_allclose(kernel.singular_values_, ridge.singular_values_)


@settings(max_examples=20)
@given(
    st.integers(0, 999),
    st.sampled_from(["rbf", "laplacian", "poly", "cosine", "sigmoid"]),
    st.sampled_from([1e-5, 0.01, 0.5, 1]),
    st.integers(2, 3),
    st.booleans(),
)
def test_against_the_dense_eigenproblem(seed, kernel, shrinkage, views, confounded):
    rng = np.random.default_rng(seed)
    tables = [*simulate_nonlinear(rng, 120, 3), rng.standard_normal((120, 2))][:views]
    z = rng.standard_normal((120, 2)) if confounded and kernel != "sigmoid" else None
    data = Views(dict(zip("abc", tables, strict=False)), confounds=z)
    model = KernelCCA(2, kernel=kernel, gamma=0.3, shrinkage=shrinkage).fit(data)
    prepared = [zscore(compute_residuals(item, z), ddof=1) for item in tables]
    kernels = [pairwise_kernels(t, metric=kernel, filter_params=True, gamma=0.3) for t in prepared]
    values, scores = solve_dense(kernels, shrinkage, 2, z)
    assert_allclose(model.objective_, values, rtol=1e-5)
    assert_allclose(
        np.abs(correlate_paired_columns(model.transform(data), scores))[::2], 1, atol=1e-4
    )


@pytest.mark.parametrize(("n", "p"), [(20, 2), (200, 1), (500, 2), (500, 6)])
@pytest.mark.parametrize("shrinkage", [1e-6, 1e-3, 1])
def test_kernels_of_low_and_of_full_rank(n, p, shrinkage, rng):
    """Beyond 300 dimensions the solver iterates."""
    x, y = rng.standard_normal((2, n, p))
    model = KernelCCA(3, gamma=0.2, shrinkage=shrinkage, prepare=UNSCALED).fit(x.round(), y)
    values, _ = solve_dense([rbf_kernel(item, gamma=0.2) for item in (x.round(), y)], shrinkage, 3)
    assert_allclose([model.objective_, model.singular_values_], [values] * 2, rtol=1e-5)
    assert_allclose(model.correlate(x.round(), y), model.correlations_, atol=1e-6)


@pytest.mark.parametrize(
    ("kernels", "shrinkage", "max_iteration_count", "dual_view_count"),
    [
        (["rbf", "rbf"], "auto", 100, 2),
        (["laplacian", "linear", "cosine"], 1e-3, 100, 1),
        (["rbf", "rbf"], 1e-3, 1, 0),
    ],
    ids=["two dual views", "mixed forms", "fallback without convergence"],
)
def test_dual_form_equals_the_dense_eigenproblem(
    kernels, shrinkage, max_iteration_count, dual_view_count, rng, monkeypatch
):
    """The dual form starts at 600 subjects. Repeated subjects make the kernels singular."""
    solved_views = []

    def record_views(views, *arguments):
        solved_views[:] = views
        return solve_kernel_modes(views, *arguments)

    monkeypatch.setattr("covary.estimators.nonlinear.kernel.solve_kernel_modes", record_views)
    monkeypatch.setattr("covary.solvers.kernel.modes._MAX_ITERATION_COUNT", max_iteration_count)
    rows = np.arange(620) % 500
    *tables, z = (x[rows] for x in (*simulate_nonlinear(rng, 500), *rng.normal(size=(2, 500, 3))))
    data = Views(dict(zip("abc", tables[: len(kernels)], strict=False)), confounds=z)
    model = KernelCCA(
        2,
        kernel=dict(zip(data.names, kernels, strict=True)),
        gamma=0.2,
        shrinkage=shrinkage,
        prepare=Prepare(expand_confounds=False),
    ).fit(data)
    assert sum(isinstance(view, DualView) for view in solved_views) == dual_view_count
    matrices = [
        pairwise_kernels(
            zscore(compute_residuals(table, z), ddof=1), metric=name, filter_params=True, gamma=0.2
        )
        for table, name in zip(tables, kernels, strict=False)
    ]
    if shrinkage == "auto":
        traces = [np.trace(compute_residuals(matrix, z)) for matrix in matrices]
        ridges = 0.05 * np.array(traces) / 619 / 620**0.5
        assert_allclose(list(model.shrinkage_.values()), shrinkage := ridges / (1 + ridges))
    values, scores = solve_dense(matrices, shrinkage, 2, z)
    assert_allclose(model.objective_, values, rtol=1e-9)
    assert_allclose(np.abs(correlate_paired_columns(model.transform(data), scores)), 1, atol=1e-7)


@pytest.mark.parametrize(
    ("landmark_count", "feature_count", "is_resample", "expected_dtype"),
    [
        (120, 15, False, np.float64),
        (120, 15, True, np.float32),
        (120, 2, True, np.float64),
        (200, 15, True, np.float32),
        (250, 15, True, np.float32),
        (80, 15, True, np.float32),
        (80, 4, True, np.float64),
    ],
    ids=[
        "moments",
        "float32 moments",
        "ill-conditioned",
        "float32 rows",
        "float32 dual form",
        "float32 mapped moments",
        "mapped moments",
    ],
)
def test_repeated_subjects_give_the_dense_solution_in_each_precision(
    landmark_count, feature_count, is_resample, expected_dtype, rng, monkeypatch
):
    dtypes = set()

    def record_dtypes(views, *arguments):
        dtypes.update(view.dtype.type for view in views)
        return solve_kernel_modes(views, *arguments)

    monkeypatch.setattr("covary.estimators.nonlinear.kernel.solve_kernel_modes", record_dtypes)
    monkeypatch.setattr("covary.solvers.kernel.modes._MAX_DIRECT_WIDTH", 50)
    monkeypatch.setattr("covary.estimators.nonlinear.kernel._MIN_APPROXIMATED_LANDMARK_COUNT", 80)
    monkeypatch.setattr("covary.estimators.nonlinear.kernel_embedding._MIN_DUAL_ROW_COUNT", 100)
    tables = [x[np.arange(250) % 200] for x in simulate_nonlinear(rng, 200, feature_count)]
    model = KernelCCA(2, gamma=0.05, shrinkage=0.01, n_landmarks=landmark_count, prepare=UNSCALED)
    with resample_context() if is_resample else nullcontext():
        model.fit(data := Views(dict(zip("ab", tables, strict=True))))
    assert dtypes == {expected_dtype}
    matrices = []
    for view, table in zip("ab", tables, strict=True):
        landmarks = model._landmarks[view].rows
        within, cross = (rbf_kernel(x, landmarks, 0.05) for x in (landmarks, table - table.mean(0)))
        cross = compute_residuals(cross.T).T
        within = compute_residuals(compute_residuals(within).T)
        eigenvalues, vectors = np.linalg.eigh(within)
        is_retained = eigenvalues > 1e-11 * eigenvalues[-1]
        features = cross @ vectors[:, is_retained] / np.sqrt(eigenvalues[is_retained])
        matrices.append(features @ features.T)
    if landmark_count == len(data):
        matrices = [rbf_kernel(table, gamma=0.05) for table in tables]
    values, scores = solve_dense(matrices, 0.01, 2)
    assert_allclose(model.objective_, values, rtol=2e-6 if is_resample else 1e-10)
    assert_allclose(np.abs(correlate_paired_columns(model.transform(data), scores)), 1, atol=1e-7)


@pytest.mark.parametrize("kernels", ["rbf", {"a": "laplacian", "b": "linear"}], ids=str)
@pytest.mark.parametrize(("row_count", "landmark_count"), [(700, None), (1_800, 600)])
def test_a_resample_of_unrelated_views_converges_to_the_full_precision_fit(
    kernels, row_count, landmark_count, rng, monkeypatch
):
    """Rounding keeps raising the nearly tied eigenvalues in float32, which must not fail a fit."""
    x, y, z = rng.standard_normal((3, row_count, 20))
    data = Views({"a": x + z[:, :1], "b": y + z[:, :1]}, confounds=z[:, :2])
    model = KernelCCA(kernel=kernels, n_landmarks=landmark_count)
    expected, solutions = clone(model).fit(data), []
    monkeypatch.setattr(
        "covary.estimators.nonlinear.kernel.solve_kernel_modes",
        lambda *arguments: solutions.append(solve_kernel_modes(*arguments)) or solutions[-1],
    )
    with resample_context():
        model.fit(data)
    assert [solution.converged for solution in solutions] == [True]
    assert model.shrinkage_ == pytest.approx(expected.shrinkage_, rel=1e-4)
    assert_allclose(model.objective_, expected.objective_, rtol=1e-5)
    assert_allclose(model.correlate(data), expected.correlations_, atol=1e-4)


@pytest.mark.parametrize(("feature_count", "maps_moments"), [(40, True), (4, False)])
def test_a_resample_maps_moments_only_if_they_are_precise(
    feature_count, maps_moments, rng, monkeypatch
):
    """The kernel of a few skewed features has large values and small eigenvalues."""
    x, y = np.exp(rng.normal(size=(2, 1_800, feature_count)) + rng.normal(0, 0.5, (1_800, 1)))
    model = KernelCCA(2, kernel="laplacian", n_landmarks=600)
    expected, views = clone(model).fit(x, y), []
    monkeypatch.setattr(
        "covary.estimators.nonlinear.kernel.solve_kernel_modes",
        lambda *arguments: views.extend(arguments[0]) or solve_kernel_modes(*arguments),
    )
    with resample_context():
        model.fit(x, y)
    assert {(view.dtype.type, isinstance(view, MappedFeatureView)) for view in views} == {
        (np.float32, maps_moments)
    }
    assert_allclose(model.objective_, expected.objective_, rtol=1e-5)


@settings(max_examples=10)
@given(st.integers(0, 999), st.integers(1, 300), st.integers(1, 300))
def test_blocked_triangular_product(seed, row_count, width):
    rng = np.random.default_rng(seed)
    matrix, triangle = rng.normal(size=(row_count, width)), np.triu(rng.normal(size=(width, width)))
    expected = matrix @ triangle
    assert_allclose(multiply_triangle(matrix, triangle), expected, atol=1e-12)


def test_new_subjects_are_centered_with_training_means(rng):
    x, y = simulate_nonlinear(rng, 100)
    model = KernelCCA(gamma=0.2, prepare=UNSCALED).fit(x[:80], y[:80])
    kernel = rbf_kernel(x, x[:80], gamma=0.2)
    kernel = kernel - kernel[:80].mean(axis=0)
    kernel -= kernel.mean(axis=1, keepdims=True)
    duals = np.linalg.lstsq(kernel[:80], model.transform(x[:80]), rcond=1e-12)[0]
    assert_allclose(model.transform(x[80:]), kernel[80:] @ duals, atol=1e-6)
    assert_allclose(model.transform(x[99:]), model.transform(x)[99:])
    assert KernelCCA().fit(x, y).gamma_["X"] == pytest.approx(
        1 / cdist(*[zscore(x)] * 2, "sqeuclidean").mean()
    )


def test_every_way_of_giving_a_kernel_agrees(rng, tmp_path):
    x, y = simulate_nonlinear(rng, 60)
    ids, parameters = [f"s{k}" for k in range(60)], {"shrinkage": 0.01, "prepare": UNSCALED}
    expected = np.abs(
        KernelCCA(kernel={"X": "rbf"}, gamma=0.5, **parameters)
        .fit(x[:50], y[:50])
        .transform(x[50:])
    )
    for kernel in (RBF(1.0), lambda a, b: np.exp(-np.sum((a - b) ** 2) / 2)):
        model = KernelCCA(kernel={"X": kernel}, **parameters).fit(x[:50], y[:50])
        assert_allclose(np.abs(model.transform(x[50:])), expected, atol=1e-6)
    with pytest.warns(CovaryWarning, match="values of 50 training subjects"):
        loaded = covary.load(covary.save(model, tmp_path / "m"))
    with pytest.raises(InputError, match="Give it to the model again"):
        loaded.transform(x)
    assert_allclose(loaded.set_params(kernel={"X": kernel}).transform(x), model.transform(x))
    full_kernel = rbf_kernel(x, gamma=0.5)
    model = KernelCCA(kernel={"X": "precomputed"}, **parameters)
    assert_allclose(
        np.abs(model.fit(full_kernel[:50, :50], y[:50]).transform(full_kernel[50:, :50])),
        expected,
        atol=1e-6,
    )
    named = Views({"X": pd.DataFrame(full_kernel, ids, ids).iloc[:, ::-1], "Y": y})
    assert_allclose(np.abs(model.fit(named[:50]).transform(named[50:])[:, :1]), expected, atol=1e-6)


def test_precomputed_kernel_in_inference_functions(rng):
    x, y = simulate_nonlinear(rng, 80)
    kernels = Views({"X": rbf_kernel(x, gamma=0.2), "Y": rbf_kernel(y, gamma=0.2)})
    pairs = [
        (KernelCCA(kernel="precomputed"), kernels),
        (KernelCCA(gamma=0.2, prepare=UNSCALED), Views({"X": x, "Y": y})),
    ]
    options = {"n_bootstraps": 2, "n_split_halves": 2, "n_feature_splits": 0, "random_state": 0}
    first, second = (
        covary.analyze(*item, n_permutations=24, n_splits=3, **options) for item in pairs
    )
    columns = ["r", "p", "r_holdout", "r_noise"]
    assert_allclose(first.modes[columns], second.modes[columns], atol=1e-3)


def test_detects_a_nonlinear_association(rng):
    (x, y), (a, b) = simulate_nonlinear(rng, 900), simulate_nonlinear(rng, 900, strength=0)
    model = KernelCCA().fit(x[:400], y[:400])
    assert model.score(x[400:], y[400:]) > 0.85
    assert abs(CCA(1).fit(x[:400], y[:400]).score(x[400:], y[400:])) < 0.2
    assert (model.nonlinear_loadings_["X"][1] > 0.3).tolist() == [False, True, False, False]
    assert model.fit(a[:400], b[:400]).correlations_[0] > 0.4
    assert abs(model.score(a[400:], b[400:])) < 0.12


def test_landmarks_approximate_the_exact_fit(rng):
    x, y = simulate_nonlinear(rng, 800)
    exact, approximate = (KernelCCA(n_landmarks=count).fit(x, y) for count in (None, 150))
    assert correlate_paired_columns(exact.transform(x), approximate.transform(x)) > 0.998


def test_site_heteroscedasticity_gives_no_association(rng):
    site = rng.integers(3, size=400)
    x, y = rng.standard_normal((2, 400, 4)) * (1 + 2 * site[:, None])
    data = Views({"x": x, "y": y}, confounds=site.astype(str))
    assert KernelCCA().fit(Views(data.arrays)[:300]).score(Views(data.arrays)[300:]) > 0.5
    assert abs(KernelCCA().fit(data[:300]).score(data[300:])) < 0.2
    test = covary.permutation_test(KernelCCA(), data, n_resamples=99, random_state=0)
    assert (test.scheme, test.p_values[0] > 0.05) == ("permute", True)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"kernel": "gauss"}, "one of 'rbf'"),
        ({"shrinkage": 0}, "whatever the data"),
        ({"gamma": 0}, "above 0"),
        ({"kernel": "precomputed"}, "a column for each subject"),
        ({"kernel": lambda a, b: a[:, :1] * b[:, 1]}, "not symmetric"),
        ({"kernel_params": {"degre": 2}}, "degre"),
        ({"n_landmarks": 1}, "at least 2"),
    ],
)
def test_invalid_parameters_raise(parameters, message, xy):
    with pytest.raises(InputError, match=message):
        KernelCCA(**parameters).fit(*xy)


def test_confound_heteroscedasticity_gives_no_association(rng):
    tests, replications, model = [], [], KernelCCA(prepare=Prepare("impute"))
    for _ in range(15):
        z = rng.standard_normal((400, 5))
        x, y = rng.standard_normal((2, 400, 4)) * np.exp(z[:, -1:] / 2)
        x[-1, 0], options = np.nan, {"n_resamples": 19, "random_state": 0}
        data = Views({"x": x, "y": y}, confounds=z)
        tests.append(covary.permutation_test(model, data[:200], **options).p_values[0])
        replications.append(
            covary.replicate(model.fit(data[:200]), data[200:], **options).p_values[0]
        )
    assert min(np.mean(tests), np.mean(replications)) > 0.3


@pytest.mark.parametrize("kernel", ["rbf", "linear"])
def test_a_batch_reuses_only_the_embeddings_of_unchanged_views(kernel, rng, monkeypatch):
    x, y, other_y, confounds = rng.standard_normal((4, 80, 3))
    cases = [
        (KernelCCA(kernel=kernel), Views({"x": x, "y": y}), "xy"),
        (KernelCCA(kernel=kernel), Views({"x": x, "y": other_y}), "y"),
        (KernelCCA(kernel=kernel, shrinkage={"x": 0.5}), Views({"x": x, "y": other_y}), "x"),
        (KernelCCA(kernel=kernel, n_landmarks=20), Views({"x": x, "y": other_y}), "xy"),
        (
            KernelCCA(kernel=kernel, n_landmarks=20),
            Views({"x": x, "y": y}, confounds=confounds),
            "xy",
        ),
    ]
    expected = [clone(model).fit(data).transform(data) for model, data, _ in cases]
    built_views, build_embedding = [], kernel_embedding._build_embedding
    monkeypatch.setattr(
        kernel_embedding,
        "_build_embedding",
        lambda view, *arguments: built_views.append(view) or build_embedding(view, *arguments),
    )
    with resample_context():
        for (model, data, changed_views), variates in zip(cases, expected, strict=True):
            built_views.clear()
            assert_allclose(model.fit(data).transform(data), variates, atol=1e-9)
            assert built_views == list(changed_views)
