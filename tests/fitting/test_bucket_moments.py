"""Results from bucket sums equal those computed row by row, on the same draws."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import covary
from covary.core.diagnostics import resample_context
from covary.fitting.arrangement import arrange_data
from covary.fitting.engine import FitOptions, Output, fit_batch
from covary.fitting.moments.flipped import FlippedVariants
from covary.fitting.scoring import HELD_OUT_CORRELATION
from covary.fitting.sources.clone_adapter import CloneAdapter
from covary.fitting.sources.selection import select_source
from covary.nulls.null_data import NullDataGenerator
from covary.nulls.statistic_selection import build_statistics
from covary.resampling.bootstraps import BootstrapSampler
from covary.resampling.bucket_flips import use_buckets
from covary.resampling.permutations import ResamplingScheme, SignFlipScheme
from covary.resampling.splits import SplitSampler
from covary.samples.draws import DrawBatch

MODELS = [covary.CCA(2), covary.PLS(2), covary.RidgeCCA(2, shrinkage=0.3)]


def simulate_families(family_count=2_100, widths=(6, 4)):
    """Return skewed views with a rare binary feature, a confound, sites and unequal families."""
    rng = np.random.default_rng(0)
    families = np.repeat(np.arange(family_count), rng.integers(1, 4, family_count))
    age, shared = rng.normal(size=(2, len(families), 1))
    views = {
        f"view{index}": rng.exponential(size=(len(families), width)) + 0.4 * shared + 0.3 * age
        for index, width in enumerate(widths)
    }
    views["view1"][:, 0] = rng.random(len(families)) < 0.03
    return covary.Views(views, confounds=age, groups=families, strata=families % 3)


class ExpandedFlips(ResamplingScheme):
    """The flips of a bucket scheme, as one sign for each row."""

    scheme, description, log_distinct_count = "flip", "", np.inf

    def __init__(self, scheme, view_group_count):
        self._scheme, self._count = scheme, view_group_count

    def draw_batch(self, batch):
        resamples = range(batch.start // self._count, batch.stop // self._count)
        signs = [self._scheme.draw_transforms(resamples, k) for k in range(self._count)]
        return np.stack([s.expand_to_rows() for s in signs], axis=1).reshape(len(batch), -1)


@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_splits_halves_and_bootstraps_equal_clones(model):
    data = arrange_data(model, simulate_families())
    sources, batch = [select_source(model, data), CloneAdapter(model, data)], range(97, 103)
    draws = SplitSampler(data, 0.2, 0).draw_splits(batch)
    assert draws.buckets is not None
    actual, expected = (fit_batch(s, draws, FitOptions(Output.HELD_OUT)) for s in sources)
    assert_allclose(actual[HELD_OUT_CORRELATION], expected[HELD_OUT_CORRELATION], atol=1e-9)
    for draws in (
        SplitSampler(data, 0.5, 0).draw_halves(batch),
        BootstrapSampler(data, 0).draw_samples(batch),
    ):
        actual, expected = (fit_batch(s, draws, FitOptions(Output.MODES)) for s in sources)
        for key in [("weight", "view0"), ("loading", "view1"), ("correlation", "")]:
            assert_allclose(np.abs(actual[key]), np.abs(expected[key]), atol=1e-8)


@pytest.mark.filterwarnings("ignore:A confound is missing")
def test_subjects_without_confounds_leave_their_buckets():
    data, model = simulate_families(), covary.CCA(2, prepare=covary.Prepare(missing="impute"))
    age = np.where(np.arange(len(data)) % 17, data.confounds["view0"].iloc[:, 0], np.nan)
    data = arrange_data(model, covary.Views(data.arrays, confounds=age))
    source, draws = select_source(model, data), SplitSampler(data, 0.2, 0).draw_splits(range(8))
    actual, expected = (
        fit_batch(source, d, FitOptions(Output.HELD_OUT))
        for d in (draws, replace(draws, buckets=None))
    )
    assert_allclose(actual[HELD_OUT_CORRELATION], expected[HELD_OUT_CORRELATION], atol=1e-10)


@pytest.mark.parametrize("batch", [range(256), range(256, 512), range(250, 262), range(100, 400)])
@pytest.mark.parametrize("model", [*MODELS, covary.MultisetCCA(2)], ids=repr)
def test_null_statistics_equal_those_of_row_signs(model, batch):
    is_multiset = isinstance(model, covary.MultisetCCA)
    data = arrange_data(model, simulate_families(1_100, (6, 4, 5, 3) if is_multiset else (6, 4)))
    scheme = use_buckets(SignFlipScheme(data, 0))
    with resample_context():
        (fast,), (expanded,) = (
            build_statistics(model, data, s, "auto", 0)
            for s in (scheme, ExpandedFlips(scheme, len(data.names) - 1))
        )
    assert_allclose(fast.compute_batch(batch), expanded.compute_batch(batch), rtol=1e-4)


@pytest.mark.parametrize("family_count", [60, 1_100])
@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_flipped_halves_equal_fits_to_the_null_data(model, family_count):
    data = arrange_data(model, simulate_families(family_count))
    earlier_variates = {view: x[:, -1:] for view, x in data.arrays.items()}
    null_data = NullDataGenerator(data, use_buckets(SignFlipScheme(data, 0)), earlier_variates)
    variants = null_data.draw_variants(range(3, 7))
    assert isinstance(variants, FlippedVariants)
    source, masks = select_source(model, data), SplitSampler(data, 0.5, 0).draw_batch(range(3))
    actual, expected = (
        fit_batch(source, DrawBatch.from_halves(masks, v), FitOptions(Output.LOADINGS))
        for v in (variants, list(variants))
    )
    for view in data.names:
        assert_allclose(
            np.abs(actual["loading", view]), np.abs(expected["loading", view]), atol=1e-8
        )


@pytest.mark.parametrize(
    ("function", "counts"),
    [
        (covary.permutation_test, {"n_resamples": 600}),
        (covary.holdout, {"n_resamples": 230}),
        (covary.bootstrap, {"n_resamples": 230}),
        (covary.split_half, {"n_resamples": 120, "n_permutations": 9}),
    ],
)
def test_results_do_not_depend_on_cores_memory_or_a_resumed_run(function, counts, tmp_path):
    data, model = simulate_families(), covary.CCA(2)
    expected = function(model, data, random_state=0, n_jobs=1, **counts).to_frame()
    with covary.resources(memory="100MB"):
        actual = function(model, data, random_state=0, n_jobs=2, **counts).to_frame()
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-7)
    with covary.resources(checkpoints=tmp_path):
        function(
            model, data, random_state=0, **counts | {"n_resamples": counts["n_resamples"] // 2}
        )
        resumed = function(model, data, random_state=0, n_jobs=2, **counts).to_frame()
    pd.testing.assert_frame_equal(resumed, expected, rtol=1e-12)
