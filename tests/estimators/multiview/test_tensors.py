"""CCA of arrays, and the covariance-tensor method."""

from dataclasses import replace

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracles import compute_canonical_correlations, compute_residuals, correlate_paired_columns
from scipy.optimize import minimize

import covary
from covary import CCA, CovaryWarning, HigherOrderCCA, InputError, Prepare, TensorCCA, Views
from covary.fitting.engine import FitOptions, Output, fit_batch
from covary.fitting.scoring import HELD_OUT_CORRELATION
from covary.fitting.sources.clone_adapter import CloneAdapter
from covary.fitting.sources.layout import LayoutSource
from covary.fitting.sources.selection import select_source
from covary.samples.draws import DrawBatch
from covary.solvers.multiview.higher_order import ProductMoments
from covary.solvers.multiview.separable import _ModeSolver


def simulate_tensors(rng, n, *shapes, strength=3.0):
    source, arrays, truths = rng.standard_normal(n), [], []
    for shape in shapes:
        truths.append([(vector := rng.standard_normal(p)) / np.linalg.norm(vector) for p in shape])
        pattern = np.prod(np.meshgrid(*truths[-1], indexing="ij"), axis=0)
        arrays.append(
            strength * np.multiply.outer(source, pattern) + rng.standard_normal((n, *shape))
        )
    return arrays, truths


def test_singleton_axes_give_cca(xy):
    x, y = xy
    model = TensorCCA(3).fit(x[:, :, None], y[:, None, :, None])
    assert_allclose(
        model.correlations_,
        compute_canonical_correlations(compute_residuals(x), compute_residuals(y)),
    )
    assert_allclose(model.transform(x[:, :, None]), CCA().fit(x, y).transform(x), atol=1e-4)
    with pytest.warns(CovaryWarning, match="has axes"):
        shrunk = TensorCCA(shrinkage=0.3).fit(x, y)
    assert_allclose(
        shrunk.weights_["X"], covary.RidgeCCA(1, shrinkage=0.3).fit(x, y).weights_["X"], atol=1e-5
    )


@pytest.mark.parametrize("shapes", [[(12, 20), (9, 7)], [(6, 5, 4, 3), (4,), (5, 8)]], ids=str)
def test_recovers_a_planted_outer_product(shapes, rng):
    arrays, truths = simulate_tensors(rng, 200, *shapes)
    data = Views(dict(zip("abc", arrays, strict=False)))
    model = TensorCCA(2, prepare=Prepare(scale=False)).fit(data)
    for view, truth in zip(data.names, truths, strict=True):
        if len(truth) > 1:
            actual = [x[1].to_numpy() for x in model.axis_weights_[view]]
            assert min(abs(a @ b) for a, b in zip(actual, truth, strict=True)) > 0.8
            outer_product = np.prod(np.meshgrid(*actual, indexing="ij"), axis=0).ravel()
            weights = model.weights_[view][1]
            assert_allclose(weights / np.linalg.norm(weights), outer_product, atol=1e-9)
        assert_allclose(np.cov(model.variates(data)[view].T), np.eye(2), atol=1e-7)


def test_the_correlation_rises_to_an_optimum_below_flat_cca(rng):
    (x, y), _ = simulate_tensors(rng, 80, (3, 4), (2, 3), strength=1)
    x, y = x - x.mean(axis=0), y - y.mean(axis=0)
    solver = _ModeSolver.from_arrays([x[None], y[None]], np.zeros((2, 1, 1)), [(0, 1)])
    run_cycle, weights = solver.select_cycle(np.arange(1)), rng.standard_normal((1, 5, 12))
    values = []
    for _ in range(20):
        weights, value = run_cycle(weights)
        values.append(value)
    assert np.diff(values, axis=0).min() > -1e-9

    def compute_loss(w):
        return -np.corrcoef(w[:3] @ x @ w[3:7], w[7:9] @ y @ w[9:])[0, 1]

    expected = -min(minimize(compute_loss, rng.standard_normal(12)).fun for _ in range(6))
    (actual,) = TensorCCA(prepare=Prepare(scale=False)).fit(x, y).correlations_
    assert actual == pytest.approx(expected, abs=1e-7)
    assert actual < compute_canonical_correlations(x.reshape(80, -1), y.reshape(80, -1))[0]


def test_every_way_of_giving_the_axes_agrees(rng):
    (x, y), _ = simulate_tensors(rng, 60, (3, 4, 2), (3,))
    expected, flat = TensorCCA().fit(x, y).transform(x), x.reshape(60, -1)
    columns = pd.MultiIndex.from_product([list("cab"), [0.1, 0.2, 0.3, 0.4], ["on", "off"]])
    framed = pd.DataFrame(flat, columns=columns).sample(frac=1, axis=1, random_state=0)
    volume = np.pad(np.moveaxis(x, 0, -1), [(1, 2), (0, 0), (0, 1), (0, 0)])
    mask = nib.Nifti1Image(volume.any(axis=-1).astype("u1"), np.eye(4))
    scans = covary.read_images(nib.Nifti1Image(volume, np.eye(4)), mask=mask)
    for table, shapes in ((flat, {"X": (3, 4, 2)}), (framed, None), (scans, None)):
        assert_allclose(
            TensorCCA(shapes=shapes).fit(table, y).transform(table), expected, atol=1e-4
        )


def test_connectivity_edges_form_a_symmetric_matrix(rng):
    pattern, (source, *others) = np.arange(8) < 4, rng.standard_normal((3, 150))
    noise = rng.standard_normal((150, 8, 8))
    matrices = noise + noise.mT + np.multiply.outer(source, np.outer(pattern, pattern))
    data = Views(
        {"fc": covary.read_connectivity(matrices), "y": np.column_stack([source, *others])}
    )
    model = TensorCCA(shrinkage=0.5).fit(data)
    rows, columns = (x[1].to_numpy() for x in model.axis_weights_["fc"])
    outer_product = (np.outer(rows, columns) + np.outer(columns, rows))[np.triu_indices(8, 1)]
    assert correlate_paired_columns(
        outer_product[:, None], model.weights_["fc"].to_numpy()
    ) == pytest.approx(1)
    assert set(np.argsort(-np.abs(rows))[:4]) == {0, 1, 2, 3}


@pytest.mark.parametrize("seed", range(6))
def test_one_edge_is_not_put_on_another_node(seed):
    rng = np.random.default_rng(seed)
    matrices, y = rng.standard_normal((150, 10, 10)), rng.standard_normal((150, 3))
    matrices[:, 2, 3] += 2 * y[:, 0]
    model = TensorCCA().fit(covary.read_connectivity(matrices + matrices.mT), y)
    assert {x[1].abs().argmax() for x in model.axis_weights_["X"]} <= {2, 3}


def test_invalid_input_raises(rng):
    (x, y), _ = simulate_tensors(rng, 30, (20, 15), (3,))
    for model, message in (
        (TensorCCA(), "whatever the data"),
        (TensorCCA(shapes={"X": (7, 7)}), "49 entries, but view 'X' has 300"),
        (TensorCCA(shapes={"X": (15, 20)}), "already"),
        (TensorCCA(shapes=(20, 15)), "by view"),
        (TensorCCA(prepare=Prepare(pca=2)), "undo its axes"),
    ):
        with pytest.raises(InputError, match=message):
            model.fit(x, y)
    with pytest.raises(InputError, match="lacks the columns"):
        TensorCCA(shrinkage=0.5).fit(x, y).transform(x.mT)


def test_higher_order_of_two_views_is_cca(xy):
    assert_allclose(
        HigherOrderCCA(3).fit(*xy).transform(xy[0]), CCA().fit(*xy).transform(xy[0]), atol=1e-7
    )


@pytest.mark.parametrize("widths", [(4, 3), (3, 6, 4), (3, 4, 5, 3)], ids=str)
def test_iterations_on_the_tensor_equal_those_on_rows(widths, rng, monkeypatch):
    source = rng.exponential(size=(600, 1))
    tables = [source * rng.random(p) + rng.standard_normal((600, p)) for p in widths]
    data, model = Views(dict(zip("abcd", tables, strict=False))), HigherOrderCCA(2, shrinkage=0.2)
    assert ProductMoments(tables)._tensor is not None
    actual = model.fit(data).transform(data)
    monkeypatch.setattr("covary.solvers.multiview.higher_order._MAX_ENTRIES_PER_COLUMN", 0)
    assert_allclose(actual, model.fit(data).transform(data), atol=1e-7)


@pytest.mark.parametrize(("subject_count", "shrinkage"), [(300, 0.0), (30, "auto")])
def test_higher_order_null_batches_equal_single_samples(subject_count, shrinkage, rng, monkeypatch):
    """The larger sample iterates on the tensor, and the smaller one on its rows."""
    widths, model = {"a": 5, "b": 3, "c": 4}, HigherOrderCCA(shrinkage=shrinkage)
    data = Views({v: rng.exponential(size=(subject_count, p)) for v, p in widths.items()})
    actual = covary.permutation_test(model, data, n_resamples=12, random_state=0, n_jobs=1)
    tags = replace(model.get_tags(), is_objective_batched=False)
    monkeypatch.setattr(HigherOrderCCA, "get_tags", lambda _: tags)
    expected = covary.permutation_test(model, data, n_resamples=12, random_state=0, n_jobs=1)
    assert_allclose(actual.null, expected.null, rtol=1e-9)


def test_higher_order_resamples_equal_those_of_clones(rng):
    source, confounds = rng.exponential(size=(200, 1)), rng.standard_normal((200, 2))
    views = {v: 2 * source * rng.random(4) + rng.standard_normal((200, 4)) for v in "abc"}
    data, model = Views(views, confounds=confounds).with_terms({}), HigherOrderCCA()
    storage = select_source(model, data)
    assert isinstance(storage, LayoutSource)
    draws = DrawBatch.from_splits(rng.random((3, 200)) < 0.3)
    actual, expected = (
        fit_batch(item, draws, FitOptions(Output.HELD_OUT))[HELD_OUT_CORRELATION]
        for item in (storage, CloneAdapter(model, data))
    )
    assert_allclose(actual, expected, atol=1e-6)


def test_the_objective_is_that_of_the_explicit_tensor(rng):
    source = rng.exponential(size=(150, 1))
    views = {
        v: source * rng.random(p) + rng.standard_normal((150, p))
        for v, p in zip("abc", (3, 4, 2), strict=True)
    }
    whitened = [np.linalg.qr(compute_residuals(x))[0] * np.sqrt(149) for x in views.values()]
    tensor = np.einsum("ni,nj,nk->ijk", *whitened) / 149

    def compute_loss(w):
        parts = [x / np.linalg.norm(x) for x in np.split(w, [3, 7])]
        return -np.einsum("ijk,i,j,k", tensor, *parts)

    model = HigherOrderCCA().fit(data := Views(views))
    best = -min(minimize(compute_loss, rng.standard_normal(9)).fun for _ in range(6))
    assert_allclose([*model.objective_, abs(model.transform(data).prod(axis=1).sum()) / 149], best)


def test_three_views_detect_only_skewed_sources(rng):
    n = 5000
    sources = np.column_stack(
        [rng.exponential(size=n), rng.gamma(3, 3**-0.5, n), rng.normal(size=n)]
    )
    views = {
        v: 3 * sources @ np.linalg.qr(rng.normal(size=(5, 3)))[0].T + rng.normal(size=(n, 5))
        for v in "abc"
    }
    model = HigherOrderCCA(3).fit(data := Views(views))
    assert (
        np.abs(correlate_paired_columns(model.variates(data)["b"].to_numpy()[:, :2], sources)).min()
        > 0.9
    )
    assert model.objective_[2] < 0.15 < 0.8 < model.objective_[1]
