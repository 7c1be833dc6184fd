"""Resamples that read the labels from the layout equal clones that are given their own labels."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import covary
from covary.fitting.arrangement import arrange_data
from covary.fitting.engine import FitOptions, Output, fit_batch
from covary.fitting.scoring import GUIDE_CORRELATIONS, HELD_OUT_CORRELATION
from covary.fitting.sources.clone_adapter import CloneAdapter
from covary.fitting.sources.layout import LayoutSource
from covary.fitting.sources.selection import select_source
from covary.resampling.splits import SplitSampler
from covary.samples.draws import DrawBatch

HELD_OUT = FitOptions(Output.HELD_OUT)
MODELS = {
    "reference": covary.ReferenceCCA(2),
    "discriminant": covary.DiscriminantSparseCCA(l1_bound=0.8),
}


def build_data(subject_count, site_count=3, confounded_views="xy"):
    rng = np.random.default_rng(1)
    factors, sites = rng.normal(size=(subject_count, 2)), np.arange(subject_count) % site_count
    effects = rng.normal(size=site_count)[sites, None]
    views = {
        name: factors @ rng.normal(size=(2, width)) + rng.normal(size=(subject_count, width))
        for name, width in (("x", 6), ("y", 4))
    }
    scores = factors[:, 1] + effects[:, 0] + rng.normal(size=subject_count)
    confounds = pd.DataFrame({"age": factors[:, 0] + scores, "site": pd.Categorical(sites)})
    return covary.Views(
        {name: values + effects for name, values in views.items()},
        confounds=dict.fromkeys(confounded_views, confounds),
        labels=scores > 0,
        reference=scores,
    )


def assert_scores_equal_clones(model, data, draws):
    source = select_source(model, data)
    assert type(source) is LayoutSource
    actual, expected = (fit_batch(s, draws, HELD_OUT) for s in (source, CloneAdapter(model, data)))
    assert actual.keys() == expected.keys()
    for key in actual.keys() & {HELD_OUT_CORRELATION, GUIDE_CORRELATIONS}:
        assert_allclose(actual[key], expected[key], atol=1e-4)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(
    "arguments",
    [(2_100,), (600, 150), (90, 3, "x")],
    ids=["buckets", "absorbed sites", "confounds of one view"],
)
def test_splits_equal_clones(name, arguments):
    data = arrange_data(MODELS[name], build_data(*arguments))
    assert_scores_equal_clones(MODELS[name], data, SplitSampler(data, 0.2, 0).draw_splits(range(4)))


@pytest.mark.parametrize("model", [covary.MultisetCCA(discrimination=1), MODELS["discriminant"]])
def test_training_subjects_with_a_single_label_equal_clones(model):
    data = build_data(120).with_terms({})
    is_positive = data.labels.to_numpy()[:, 0].astype(bool)
    assert_scores_equal_clones(model, data, DrawBatch.from_splits(np.array([is_positive] * 2)))


def test_held_out_guide_correlation_is_that_of_the_reference():
    data = build_data(150, confounded_views="")
    is_test, model = np.arange(150) < 50, covary.ReferenceCCA()
    draws = DrawBatch.from_splits(is_test[None])
    actual = fit_batch(select_source(model, data), draws, HELD_OUT)[GUIDE_CORRELATIONS]
    reference = data.reference.to_numpy()[:, 0]
    for index, variates in enumerate(model.fit(data[~is_test]).variates(data).values()):
        train, test = (np.corrcoef(variates[1][m], reference[m])[0, 1] for m in (~is_test, is_test))
        assert actual[0, index, 0] == pytest.approx(np.sign(train) * test, abs=1e-5)


@pytest.mark.parametrize(
    "model",
    [
        covary.ReferenceCCA(2),
        covary.ReferenceCCA(prepare=covary.Prepare(distribution="rank")),
        covary.TensorCCA(shapes={"x": (3, 2)}, shrinkage=0.3),
    ],
    ids=["reference", "ranked reference", "tensor"],
)
def test_null_distributions_on_moments_equal_those_on_rows(model, monkeypatch, rng):
    data = build_data(90)
    data = covary.Views(data.arrays, confounds=data.confounds, reference=rng.normal(size=90))

    def run_test():
        return covary.permutation_test(model, data, n_resamples=39, random_state=0)

    actual = run_test()
    monkeypatch.setattr("covary.fitting.sources.layout.requires_row_storage", lambda *_: True)
    expected = run_test()
    assert_allclose(actual.null, expected.null, atol=2e-3)
    assert actual.p_guide == expected.p_guide != 1 / 40  # the reference is noise
