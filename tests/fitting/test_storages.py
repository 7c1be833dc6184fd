"""Every storage gives the outputs of cloning the estimator and calling its public `fit`."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import covary
from covary.fitting.alignment import align_modes
from covary.fitting.engine import FitOptions, Output, fit_batch
from covary.fitting.mode_arrays import CORRELATION, QUANTITIES, VARIATES, iterate_chunks
from covary.fitting.scoring import GUIDE_CORRELATIONS, HELD_OUT_CORRELATION
from covary.fitting.sources.clone_adapter import CloneAdapter
from covary.fitting.sources.harmonized import HarmonizedSource
from covary.fitting.sources.imputed import ImputedSource
from covary.fitting.sources.layout import LayoutSource
from covary.fitting.sources.row_batches import RowBatchSource
from covary.fitting.sources.selection import select_source
from covary.fitting.sources.wide import WideSource
from covary.samples.draws import DrawBatch

pytestmark = pytest.mark.filterwarnings("ignore:A confound is missing")
SUBJECT_COUNT = 90


def build_data(widths, missing_fraction=0.0, has_missing_confound=False):
    rng = np.random.default_rng(0)
    factors, views = rng.normal(size=(SUBJECT_COUNT, 2)) * [2, 1], {}
    sites = np.arange(SUBJECT_COUNT) // 15
    for name, width in zip("xyz", widths, strict=False):
        values = factors @ rng.normal(size=(2, width)) + rng.normal(size=(SUBJECT_COUNT, width))
        values = (values + sites[:, None]) * rng.uniform(1, 3, width)
        views[name] = np.where(rng.random(values.shape) < missing_fraction, np.nan, values)
    ages = rng.normal(size=SUBJECT_COUNT)
    ages[20:23] = np.nan if has_missing_confound else 0
    confounds = pd.DataFrame({"age": ages, "site": pd.Categorical(sites)})
    scores = factors[:, 1] + rng.normal(size=SUBJECT_COUNT)
    labels = np.where(np.arange(SUBJECT_COUNT) < 12, "rare", np.where(scores > 0, "high", "low"))
    reference = pd.DataFrame({"score": scores + sites, "stage": labels})
    data = covary.Views(views, confounds=confounds, labels=labels, reference=reference)
    return data.with_terms({})


def build_cca(**parameters):
    return covary.CCA(2, prepare=covary.Prepare(**parameters))


UNSCALED_RIDGE = covary.RidgeCCA(
    2, shrinkage={"x": 0.9, "y": 0.0}, prepare=covary.Prepare(scale=False)
)
CASES = {
    "moments": (build_cca(), ((6, 4),), LayoutSource),
    "ranks": (build_cca(distribution="rank"), ((6, 4),), LayoutSource),
    "normal_scores": (build_cca(distribution="inverse_normal"), ((6, 4),), LayoutSource),
    "imputation": (build_cca(missing="impute", scale=False), ((6, 4), 0.1), ImputedSource),
    "pairwise_pca": (build_cca(missing="pairwise", pca=3), ((6, 4), 0.1), LayoutSource),
    "missing_confound": (build_cca(missing="impute"), ((6, 4), 0.05, True), ImputedSource),
    "unscaled_ranks_that_allow_imputation": (
        covary.PLS(2, prepare=covary.Prepare("impute", "rank", scale=False)),
        ((6, 4),),
        LayoutSource,
    ),
    "imputed_maxvar": (
        covary.MultisetCCA(2, criterion="maxvar", prepare=covary.Prepare("impute")),
        ((6, 4, 3), 0.1),
        ImputedSource,
    ),
    "harmonization": (build_cca(harmonize="site"), ((6, 4),), HarmonizedSource),
    "unscaled_harmonization": (
        covary.PLS(2, prepare=covary.Prepare(scale=False, harmonize={"y": "site"})),
        ((6, 4),),
        HarmonizedSource,
    ),
    "imputed_harmonization": (
        build_cca(missing="impute", harmonize={"x": "site"}),
        ((6, 4), 0.05),
        LayoutSource,
    ),
    "auto_shrinkage": (covary.RidgeCCA(2, shrinkage="auto"), ((20, 4),), LayoutSource),
    "cv_shrinkage": (covary.RidgeCCA(2), ((20, 4),), LayoutSource),
    "cv_and_auto_with_pca": (
        covary.RidgeCCA(2, shrinkage={"x": "cv"}, prepare=covary.Prepare(pca=0.95)),
        ((20, 6),),
        LayoutSource,
    ),
    "cv_with_missing_values": (
        covary.RidgeCCA(2, prepare=covary.Prepare("impute")),
        ((20, 4), 0.05, True),
        ImputedSource,
    ),
    "wide_cv": (covary.RidgeCCA(2), ((1_200, 30),), WideSource),
    "wide_pls_and_cv": (
        covary.RidgeCCA(2, shrinkage={"x": 1, "y": "cv"}),
        ((1_200, 4),),
        WideSource,
    ),
    "maxvar": (covary.MultisetCCA(2, criterion="maxvar"), ((6, 4, 3),), LayoutSource),
    "maxvar_auto": (
        covary.MultisetCCA(2, criterion="maxvar", shrinkage="auto"),
        ((6, 4, 3),),
        LayoutSource,
    ),
    "sparse": (covary.SparseCCA(2, l1_bound=0.7), ((12, 6),), LayoutSource),
    "reference": (covary.ReferenceCCA(2), ((6, 4, 3),), LayoutSource),
    "ranked_reference": (
        covary.ReferenceCCA(2, prepare=covary.Prepare(distribution="rank")),
        ((6, 4),),
        LayoutSource,
    ),
    "imputed_reference": (
        covary.ReferenceCCA(2, prepare=covary.Prepare("impute")),
        ((6, 4), 0.05, True),
        ImputedSource,
    ),
    "wide_reference": (covary.ReferenceCCA(2, shrinkage=0.5), ((120, 4),), RowBatchSource),
    "harmonized_labels": (
        covary.MultisetCCA(2, discrimination=1, prepare=covary.Prepare(harmonize="site")),
        ((6, 4),),
        HarmonizedSource,
    ),
    "normal_scores_with_labels": (
        covary.MultisetCCA(
            2, discrimination=1, prepare=covary.Prepare(distribution="inverse_normal")
        ),
        ((6, 4),),
        LayoutSource,
    ),
    "discriminant": (covary.DiscriminantSparseCCA(2, l1_bound=0.7), ((12, 6),), LayoutSource),
    "wide_discriminant": (covary.DiscriminantSparseCCA(2), ((120, 6),), RowBatchSource),
    "supervised_local": (covary.SupervisedLocalCCA(2), ((6, 4),), LayoutSource),
    "tensor": (covary.TensorCCA(2, shapes={"x": (4, 3)}), ((12, 4),), LayoutSource),
    "wide_tensor": (
        covary.TensorCCA(2, shapes={"x": (6, 5, 4)}, shrinkage="auto"),
        ((120, 4),),
        RowBatchSource,
    ),
    "constrained": (covary.ConstrainedCCA(2, bounds={"x": (0, None)}), ((6, 4),), LayoutSource),
    "wide_pls": (covary.PLS(2), ((1_200, 4),), WideSource),
    "wide_unscaled_ridge": (UNSCALED_RIDGE, ((1_200, 4),), WideSource),
}


@pytest.fixture(params=CASES, scope="module")
def sources(request):
    model, arguments, storage = CASES[request.param]
    data = build_data(*arguments)
    source = select_source(model, data)
    assert type(source) is storage
    return source, CloneAdapter(model, data)


def test_held_out_correlations_equal_those_of_clones(sources, rng):
    unseen_site = np.arange(SUBJECT_COUNT) < 25
    draws = DrawBatch.from_splits(np.vstack([unseen_site, rng.random((2, SUBJECT_COUNT)) < 0.3]))
    actual, expected = (fit_batch(s, draws, FitOptions(Output.HELD_OUT)) for s in sources)
    assert_allclose(actual[HELD_OUT_CORRELATION], expected[HELD_OUT_CORRELATION], atol=1e-4)
    assert_allclose(
        actual.get(GUIDE_CORRELATIONS, 0), expected.get(GUIDE_CORRELATIONS, 0), atol=1e-4
    )


def test_aligned_bootstrap_samples_equal_those_of_clones(sources, rng):
    counts = rng.multinomial(SUBJECT_COUNT, np.full(SUBJECT_COUNT, 1 / SUBJECT_COUNT), 3)
    references = [source.get_full_fit_arrays() for source in sources]
    actual, expected = (
        align_modes(source, DrawBatch(counts), source.build_matching_targets(reference)).arrays
        for source, reference in zip(sources, references, strict=True)
    )
    assert_allclose(actual[CORRELATION], expected[CORRELATION], atol=1e-4)
    for key in ((quantity, view) for quantity in QUANTITIES for view in sources[0].data.names):
        assert_allclose(references[0][key], references[1][key], atol=1e-8)
        values = np.concatenate([chunk for _, chunk in iterate_chunks(actual[key])], axis=-1)
        assert_allclose(values.mT, expected[key], atol=1e-3 * np.abs(expected[key]).max())


def test_null_variants_equal_those_of_clones(sources):
    data = sources[0].data
    variant = data.with_values({"y": data.arrays["y"][::-1]})
    draws = DrawBatch.from_all_subjects(SUBJECT_COUNT, [data, variant])
    actual, expected = (fit_batch(s, draws, FitOptions(Output.HELD_OUT)) for s in sources)
    assert_allclose(actual[HELD_OUT_CORRELATION], expected[HELD_OUT_CORRELATION], atol=1e-4)


def test_imputed_variates_at_an_unseen_site_equal_those_of_clones():
    model, data = build_cca(missing="impute"), build_data((6, 4), 0.1)
    draws = DrawBatch((np.arange(SUBJECT_COUNT) >= 25)[None])
    actual, expected = (
        fit_batch(source, draws, FitOptions(Output.VARIATES))[VARIATES, "x"]
        for source in (select_source(model, data), CloneAdapter(model, data))
    )
    assert_allclose(np.abs(actual), np.abs(expected), atol=1e-8)


def test_resamples_call_the_fit_of_a_subclass():
    class FirstFeatureCCA(covary.CCA):
        def fit(self, X, y=None):
            return super().fit(X.with_values({"x": X.arrays["x"] * [1, 0, 0]}))

    data = build_data((3, 4))
    with pytest.warns(covary.CovaryWarning, match="zero weight"):
        actual = covary.holdout(FirstFeatureCCA(1), data, n_resamples=3, random_state=0)
    first_feature = data.with_tables({"x": data["x"].iloc[:, :1]})
    expected = covary.holdout(covary.CCA(1), first_feature, n_resamples=3, random_state=0)
    assert_allclose(actual.correlations, expected.correlations)


def test_variate_correlations_exclude_subjects_with_a_missing_confound(rng):
    model, data = build_cca(missing="impute"), build_data((6, 4), 0.05, True)
    draws = DrawBatch(rng.integers(1, 3, (1, SUBJECT_COUNT)))
    for source in (select_source(model, data), CloneAdapter(model, data)):
        arrays = fit_batch(source, draws, FitOptions(Output.VARIATE_CORRELATIONS))
        # CCA's variates are uncorrelated exactly in the subjects that it was fitted on.
        assert_allclose(arrays["variate_correlation", "x"][0], np.eye(2), atol=1e-8)
