"""Fits from chunks and by minibatches, compared with the exact fit in memory."""

import tracemalloc
import zipfile

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.optimize import approx_fprime, minimize

import covary
from covary import CCA, PLS, InputError, MultisetCCA, Prepare, RidgeCCA, StochasticCCA, Views
from covary.solvers.multiview.stochastic import compute_gradients


def simulate_study(rng, n=600, p=8, q=5, has_confounds=True):
    sources, age = rng.standard_normal((n, 3)), rng.normal(50, 10, n)
    site = np.sort(rng.choice(list("cab"), n))[::-1]  # later chunks bring new levels
    views = {}
    for view, width in (("x", p), ("y", q)):
        values = rng.standard_normal((n, width))
        values[:, :3] += sources * [2, 1.2, 0.8]
        values += np.outer(age / 10 + (site == "a"), rng.random(width)) * has_confounds
        views[view] = 1e4 + values @ (
            np.eye(width) + rng.standard_normal((width, width)) / width**0.5 / 2
        )
    confounds = pd.DataFrame({"age": age, "site": site})
    return Views(
        views,
        confounds={"x": confounds, "y": confounds[["site", "age"]]} if has_confounds else None,
    )


def split_into_chunks(data, size):
    return [data[start : start + size] for start in range(0, len(data), size)]


@settings(max_examples=12)
@given(
    st.sampled_from([1, 7, 250, 900]),
    st.sampled_from(
        [
            CCA(),
            PLS(2, prepare=Prepare(scale=False)),
            RidgeCCA(shrinkage=0.3, prepare=Prepare(pca=3)),
        ]
    ),
)
def test_one_pass_equals_the_fit_in_memory(size, model):
    data = simulate_study(np.random.default_rng(size), 60 if size == 1 else 600)
    exact = model.fit(data)
    expected = [
        exact.transform(data),
        exact.predict(data),
        exact.loadings_["x"],
        exact.weights_["y"],
    ]
    model.fit_chunks(iter(split_into_chunks(data, size)))
    actual = [model.transform(data), model.predict(data), model.loadings_["x"], model.weights_["y"]]
    for actual_array, expected_array in zip(actual, expected, strict=True):
        assert_allclose(actual_array, expected_array, atol=1e-8)
    assert model.n_subjects_ == len(data)


def create_memory_mapped_views(path, rng, n, width):
    table = np.lib.format.open_memmap(path, "w+", np.float32, (n, width))
    table[:] = rng.standard_normal(table.shape, np.float32)
    table[:, -1] += table[:, 0]
    return table[:, : width // 2], table[:, width // 2 :]


@pytest.mark.parametrize("model", [CCA(1), StochasticCCA()], ids=repr)
def test_memory_is_flat_for_mapped_files(model, tmp_path, rng, monkeypatch):
    monkeypatch.setattr("covary.data.chunks._CHUNK_VALUE_COUNT", 2**17)
    peaks = []
    for n in (10_000, 100_000):
        x, y = create_memory_mapped_views(tmp_path / f"{n}.npy", rng, n, 24)
        tracemalloc.start()
        model.fit(x, y)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0] + 16 * 100_000  # two copies of an 8-byte digest per row
    assert_allclose(
        model.correlations_, CCA(1).fit(np.array(x), np.array(y)).correlations_, rtol=1e-5
    )


def test_unsupported_chunked_fits_raise_input_error(rng):
    data = simulate_study(rng)
    chunks = split_into_chunks(data, 200)
    for model, input_chunks, message in (
        (RidgeCCA(), chunks, "'cv' needs all rows"),
        (RidgeCCA(shrinkage="auto"), chunks, "'auto' needs all rows"),
        (CCA(prepare=Prepare(distribution="rank")), chunks, "Ranking needs"),
        (covary.EnsembleCCA(), chunks, "EnsembleCCA needs"),
        (CCA(), [chunks[0], Views(chunks[1].arrays)], "'age', 'site' are not as in the first"),
        (CCA(), [], "fewer than 3"),
        (CCA(), [np.ones((5, 2))], "a pair"),
        (CCA(), split_into_chunks(data[:12], 4), "whatever the data"),
        (StochasticCCA(), iter(chunks), "several passes"),
        (StochasticCCA(), split_into_chunks(data[:12], 4), "whatever the data"),
    ):
        with pytest.raises(InputError, match=message):
            model.fit_chunks(input_chunks)


def test_gradient_and_minimum_of_the_stochastic_loss(rng):
    x, y = (
        values - values.mean(axis=0)
        for values in simulate_study(rng, 200, 4, 3, False).arrays.values()
    )

    def compute_loss(flat, s=0.0):
        u, v = np.vsplit(flat.reshape(7, 2), [4])
        metric = sum((1 - s) * (t @ w).T @ (t @ w) / 200 + s * w.T @ w for t, w in ((x, u), (y, v)))
        return np.sum(metric**2) - 4 * np.trace(u.T @ x.T @ y @ v) / 200

    start = rng.standard_normal(14) / 4
    duplicated_views = [
        np.vstack([values, values]) for values in (x, y)
    ]  # so that each half is the full sample
    actual = np.vstack(
        compute_gradients(
            duplicated_views, np.vsplit(start.reshape(7, 2), [4]), [0.3] * 2, [(0, 1)]
        )
    )
    assert_allclose(4 * actual.ravel(), approx_fprime(start, compute_loss, 1e-7, 0.3), atol=1e-4)
    assert_allclose(minimize(compute_loss, start).fun, -np.sum(CCA(2).fit(x, y).correlations_ ** 2))


@pytest.mark.parametrize("shape", [(600, 8, 5), (3000, 700, 40)], ids=str)
@pytest.mark.parametrize("shrinkage", [0, 0.5, 1])
def test_stochastic_fit_converges_to_the_exact_fit(shape, shrinkage, rng):
    data = simulate_study(rng, *shape)
    exact, model = RidgeCCA(3, shrinkage=shrinkage).fit(data), StochasticCCA(3, shrinkage=shrinkage)
    for fitted in (
        model.fit(data).singular_values_,
        model.fit_chunks(split_into_chunks(data, 500)).singular_values_,
    ):
        assert fitted.sum() > 0.999 * exact.singular_values_.sum()
    assert_allclose(model.correlate(data), model.correlations_, atol=1e-4)
    assert_allclose(model.loadings_["y"][1].abs(), exact.loadings_["y"][1].abs(), atol=0.02)


def test_three_views_give_maxvar(rng):
    data = Views(simulate_study(rng).arrays | {"z": rng.standard_normal((600, 4))})
    exact = MultisetCCA(criterion="maxvar").fit(data)
    assert_allclose(StochasticCCA().fit(data).objective_ + 1, exact.objective_, rtol=1e-4)


@pytest.mark.parametrize("size", [50, 2000])
def test_partial_fit_in_one_pass(size, rng, tmp_path):
    data = simulate_study(rng, 20_000 if size > 50 else 10_000, 20, 10)
    data, model = data[rng.permutation(len(data))], StochasticCCA(3)
    for chunk in split_into_chunks(data, size):
        model.partial_fit(chunk)
    exact = CCA(3).fit(data)
    assert model.correlate(data).sum() > 0.99 * exact.correlations_.sum()
    assert_allclose(model.correlations_, exact.correlations_, atol=0.04)
    assert_allclose(model.loadings_["x"][1].abs(), exact.loadings_["x"][1].abs(), atol=0.1)
    assert_allclose(
        covary.load(covary.save(model, tmp_path / "m")).transform(data), model.transform(data)
    )


def test_empty_tiny_and_invalid_chunks_do_not_corrupt_the_state(rng):
    x, y = simulate_study(rng, 1500, 4, 3, False).arrays.values()
    model = StochasticCCA().partial_fit(x[:1], y[:1])
    with pytest.raises(InputError, match="has 2 columns"):
        model.partial_fit(x + 100, y[:, :2])
    for start in range(1, 1500, 10):
        model.partial_fit(x[start : start + 10], y[start : start + 10])
    assert_allclose(model.fitted_views_["X"].means, x.mean(axis=0))
    exact = CCA(1).fit_chunks([(x[:0], y[:0]), (x, y)])
    assert model.score(x, y) > 0.98 * exact.score(x, y)
    named = pd.DataFrame(x, columns=list("abcd"))
    with pytest.raises(InputError, match="the first chunk lacks: 'd'"):
        CCA().fit_chunks([(named.iloc[:, :3], y), (named, y)])


def test_single_precision_limits_are_reported(rng):
    x, y = rng.standard_normal((2, 500, 3))
    with pytest.raises(InputError, match="largest SD"):
        StochasticCCA(shrinkage=1, prepare=Prepare(scale=False)).fit(1e5 * x, y)
    x[:, 1] = x[:, 0] + 2e-5 * y[:, 0]
    with pytest.warns(covary.CovaryWarning, match="nearly collinear"):
        StochasticCCA().fit(x, y)


@pytest.mark.parametrize(
    ("subject_count", "visit_count", "has_groups"),
    [(2, 1, False), (4, 1, False), (5, 1, False), (4, 3, True), (5, 3, True), (1, 25, True)],
)
@pytest.mark.parametrize("model", [PLS(1), StochasticCCA(shrinkage=0.5)], ids=repr)
def test_chunked_fit_names_a_feature_level_from_five_subjects(
    model, subject_count, visit_count, has_groups, rng, tmp_path
):
    subjects = rng.permutation(np.arange(60 * visit_count) // visit_count)
    x = rng.standard_normal((len(subjects), 3))
    jobs = np.where(subjects < subject_count, "astronaut", rng.choice(["cook", "nurse"], len(x)))
    y = pd.DataFrame({"score": x[:, 0] + rng.standard_normal(len(x)), "job": pd.Categorical(jobs)})
    data = Views({"x": x, "y": y}, groups=subjects if has_groups else None)
    path = covary.save(model.fit_chunks(split_into_chunks(data, len(data) // 6)), tmp_path / "m")
    text = zipfile.ZipFile(path).read("model.json").decode()
    assert "nurse" in text
    assert ("astronaut" in text) == (subject_count == 5)


def test_chunked_fit_counts_an_id_that_recurs_in_later_chunks_once(rng, tmp_path):
    ids, jobs = [f"id{row}" for row in range(40)], ["astronaut"] * 2 + ["cook", "nurse"] * 19
    y = pd.DataFrame({"job": pd.Categorical(jobs)}, ids)
    visits = [Views({"x": pd.DataFrame(rng.normal(size=(40, 3)), ids), "y": y}) for _ in range(3)]
    path = covary.save(PLS(1).fit_chunks(visits), tmp_path / "m")
    text = zipfile.ZipFile(path).read("model.json").decode()
    assert "nurse" in text and "astronaut" not in text
