"""A batch of sparse or multiset fits equals the fits to the rows of each resample."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import covary
from covary.fitting.engine import FitOptions, Output, fit_batch
from covary.fitting.mode_arrays import CORRELATION, IS_DEGENERATE
from covary.fitting.scoring import HELD_OUT_CORRELATION
from covary.fitting.sources.clone_adapter import CloneAdapter
from covary.fitting.sources.layout import LayoutSource
from covary.fitting.sources.row_batches import RowBatchSource
from covary.fitting.sources.selection import select_source
from covary.preprocessing.preprocessed_view import ViewPreprocessor
from covary.samples.draws import DrawBatch

SUBJECT_COUNT = 80


def build_data(widths, subject_count=SUBJECT_COUNT):
    """Return views with three factors, a site and a feature that some resamples make constant."""
    rng = np.random.default_rng(0)
    factors, views = rng.normal(size=(subject_count, 3)) * [2, 1.2, 0.7], {}
    sites = np.arange(subject_count) // 20
    for name, width in zip("xyz", widths, strict=False):
        values = factors @ rng.normal(size=(3, width)) + rng.normal(size=(subject_count, width))
        views[name] = values + sites[:, None] + 100
    views["y"][:, 0] = np.arange(subject_count) < 2
    confounds = pd.DataFrame({"site": pd.Categorical(sites)})
    return covary.Views(views, confounds=confounds).with_terms({})


REDUCED_X = covary.Prepare(pca={"x": 0.9})
MODELS = {
    "sparse": covary.SparseCCA(2),
    "repeated modes": covary.SparseCCA(3, l1_bound=0.35),
    "metric": covary.SparseCCA(2, shrinkage=0.9),
    "automatic metric": covary.SparseCCA(shrinkage={"y": "auto"}),
    "nonnegative": covary.SparseCCA(nonnegative=True),
    "reduced": covary.SparseCCA(2, l1_bound={"y": 0.6}, prepare=REDUCED_X),
    "groups": covary.StructuredSparseCCA(groups={"y": np.arange(8) // 2}, l1_bound=0.8),
    "graph": covary.StructuredSparseCCA(graph={"x": "chain"}, fusion=0.1),
    "visits": covary.LongitudinalSparseCCA(2, visits={"x": 2, "y": 2}),
    "sumcor": covary.MultisetCCA(2, shrinkage={"x": 0.5}),
    "ssqcor": covary.MultisetCCA(2, criterion="ssqcor", shrinkage="auto"),
    "genvar": covary.MultisetCCA(2, criterion="genvar", shrinkage=0.3),
    "minvar": covary.MultisetCCA(criterion="minvar", prepare=REDUCED_X),
    "connected": covary.MultisetCCA(3, connections="y", prepare=REDUCED_X),
}


def assert_batches_equal_clones(model, data, rng):
    sources = select_source(model, data), CloneAdapter(model, data)
    unseen_site = np.arange(len(data)) < 30
    splits = DrawBatch.from_splits(np.vstack([unseen_site, rng.random((3, len(data))) < 0.25]))
    actual, expected = (fit_batch(s, splits, FitOptions(Output.HELD_OUT)) for s in sources)
    assert_allclose(actual[HELD_OUT_CORRELATION], expected[HELD_OUT_CORRELATION], atol=1e-4)
    samples = DrawBatch(rng.multinomial(len(data), np.full(len(data), 1 / len(data)), 4))
    actual, expected = (fit_batch(s, samples, FitOptions(Output.MODES)) for s in sources)
    assert np.array_equal(actual[IS_DEGENERATE], expected[IS_DEGENERATE])
    assert_allclose(actual[CORRELATION], expected[CORRELATION], atol=1e-4)
    for key in ((name, view) for name in ("weight", "loading") for view in data.names):
        assert_allclose(np.abs(actual[key]), np.abs(expected[key]), atol=1e-3)


@pytest.mark.filterwarnings("ignore:.*repeats an earlier")
@pytest.mark.parametrize(("width", "storage"), [(20, LayoutSource), (100, RowBatchSource)])
@pytest.mark.parametrize("name", MODELS)
def test_batches_equal_clones(name, width, storage, rng):
    model = MODELS[name]
    data = build_data((width, 8, 5) if isinstance(model, covary.MultisetCCA) else (width, 8))
    assert type(select_source(model, data)) is storage
    assert_batches_equal_clones(model, data, rng)


@pytest.mark.parametrize(
    ("widths", "subject_count"), [((100, 90), 80), ((100, 8, 5), 80), ((500, 8), 520)]
)
def test_row_batches_of_other_shapes_equal_clones(widths, subject_count, rng):
    model, data = covary.SparseCCA(2), build_data(widths, subject_count)
    assert type(select_source(model, data)) is RowBatchSource
    assert_batches_equal_clones(model, data, rng)


def test_modes_beyond_the_rank_of_a_resample_are_zero():
    data = covary.Views(build_data((5, 3, 4)).arrays)
    draws = DrawBatch(np.arange(SUBJECT_COUNT) >= [[0], [2]])
    arrays = fit_batch(select_source(covary.MultisetCCA(3), data), draws, FitOptions(Output.MODES))
    assert arrays["weight", "x"].any(axis=1).tolist() == [[True] * 3, [True, True, False]]


def test_wide_batches_form_no_feature_covariance(rng):
    source = select_source(covary.SparseCCA(2), build_data((4_000, 8)))
    draws = DrawBatch(rng.integers(0, 3, (2, SUBJECT_COUNT)))
    tracemalloc.start()
    fit_batch(source, draws, FitOptions(Output.MODES))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 8 * 4_000**2 / 4


@pytest.mark.parametrize(
    "preparation",
    [
        covary.Prepare(),
        covary.Prepare(distribution="rank", scale=False),
        covary.Prepare(pca={"y": 3}),
    ],
)
@pytest.mark.parametrize("model_class", [covary.SparseCCA, covary.RidgeCCA, covary.MultisetCCA])
@pytest.mark.filterwarnings("ignore:Not seen in training")
def test_joined_variants_equal_separate_ones(model_class, preparation, rng):
    data, model = build_data((6, 8)), model_class(shrinkage="auto", prepare=preparation)
    variants = [data.with_values({"y": rng.permutation(data.arrays["y"])}) for _ in range(3)]
    fold = np.arange(30, SUBJECT_COUNT), np.arange(30)
    preprocessor = ViewPreprocessor(model, data, fold, caches_views=True)
    for sample, variant in zip(preprocessor.preprocess_variants(variants), variants, strict=True):
        expected = preprocessor(variant)
        assert sample["x"] is expected["x"]
        actual, expected = sample["y"], expected["y"]
        signs = (
            np.sign(np.vecdot(actual.rows.T, expected.rows.T))
            if actual.transform.axes.factors
            else 1
        )
        assert_allclose(actual.rows * signs, expected.rows, atol=1e-10)
        assert_allclose(actual.test_rows * signs, expected.test_rows, atol=1e-10)
        for name in ("unseen_confounds", "automatic_shrinkage"):
            assert_allclose(getattr(actual, name), getattr(expected, name), atol=1e-10)


@pytest.mark.parametrize(
    "model",
    [
        covary.ReferenceCCA(),
        covary.ReferenceCCA(shrinkage="auto", prepare=REDUCED_X),
        covary.TensorCCA(shapes={"x": (3, 2)}),
    ],
    ids=["reference", "reduced reference", "tensor"],
)
def test_null_statistics_of_a_batch_equal_separate_fits(model, rng):
    data = build_data((6, 8))
    data = covary.Views(data.arrays, reference=data.arrays["x"].sum(axis=1)).with_terms({})
    noise_scales = (0.1, 2, 6)  # so that the variants retain different numbers of components
    variants = [
        data.with_values({"x": data.arrays["x"] + rng.normal(0, scale, (SUBJECT_COUNT, 6))})
        for scale in noise_scales
    ]
    samples = ViewPreprocessor(model, data, None, caches_views=True).preprocess_variants(variants)
    expected = [model.fit(variant).correlations_[0] for variant in variants]
    assert_allclose(model.build_objective_solver(data)(samples), expected, atol=1e-3)


@pytest.mark.filterwarnings("ignore:Not seen in training")
@pytest.mark.parametrize("width", [20, 100])
def test_batch_of_folds_equals_separate_folds(width, monkeypatch):
    data = build_data((width, 8))
    data = covary.Views(data.arrays, confounds=data.confounds, groups=np.arange(80) // 20)
    grid = {
        "l1_bound": [0.4, 0.6, 1],
        "nonnegative": [False, True],
        "prepare__scale": [True, False],
    }
    search = covary.Tuned(covary.SparseCCA(), grid, n_folds=4, stability=True).build_search(
        data := data.with_terms({})
    )
    assert search._score_fold_batch(data) is not None
    actual = search([data])
    monkeypatch.setattr("covary.fitting.search._MAX_FOLD_BATCH_VALUE_COUNT", 0)
    for values, expected in zip(actual, search([data]), strict=True):
        assert_allclose(values, expected, atol=2e-3)
