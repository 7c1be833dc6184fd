"""The steps of an analysis share one source, and their results must equal separate calls."""

from functools import partial
from threading import Lock

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone

import covary
from covary import CCA, PLS, KernelCCA, Prepare, RidgeCCA, SparseCCA
from covary.core.diagnostics import collect_warnings
from covary.execution.progress import report_progress_to
from covary.fitting.arrangement import arrange_data
from covary.fitting.sources.selection import select_source
from covary.fitting.sources.shared_source import find_shared_source, share_solved_source
from covary.fitting.sources.solved import SolvedSource


def simulate_views(shape=(300, 14, 12), missing_fraction=0.0):
    data = covary.simulate(shape[0], shape[1:], [0.8], n_confounds=2, random_state=0).data
    values = data.arrays[data.names[0]].copy()
    values[np.random.default_rng(0).random(values.shape) < missing_fraction] = np.nan
    return data.with_values({data.names[0]: values})


@pytest.mark.parametrize(
    ("model", "missing_fraction"),
    [
        (CCA(), 0),
        (RidgeCCA(), 0),
        (PLS(prepare=Prepare(distribution="rank")), 0),
        (CCA(prepare=Prepare(missing="impute")), 0.03),
    ],
    ids=["CCA", "ridge", "ranks", "imputed"],
)
def test_an_analysis_solves_one_source_and_equals_separate_calls(
    model, missing_fraction, monkeypatch
):
    data = simulate_views(missing_fraction=missing_fraction)
    sources, build_source = [], SolvedSource.__init__
    monkeypatch.setattr(
        SolvedSource, "__init__", lambda *arguments: sources.append(build_source(*arguments))
    )
    analysis = covary.analyze(
        model, data, n_permutations=99, n_splits=5, n_bootstraps=20, n_split_halves=3,
        n_half_permutations=0, random_state=0,
    )  # fmt: skip
    assert len(sources) == 1
    detailed = model.set_params(n_components=analysis.n_detailed)
    expected = covary.split_half(detailed, data, n_resamples=3, n_permutations=0, random_state=0)
    pd.testing.assert_frame_equal(analysis.split_half.to_frame(), expected.to_frame())
    expected = covary.bootstrap(detailed, data, n_resamples=20, random_state=0)
    pd.testing.assert_frame_equal(analysis.bootstrap.to_frame(), expected.to_frame())


@pytest.mark.parametrize("shape", [(300, 14, 12), (100, 1_200, 4)], ids=["tall", "wide"])
def test_a_shared_source_serves_only_its_data_and_model(shape):
    data = arrange_data(PLS(), simulate_views(shape))
    expected = select_source(PLS(1), data).get_full_fit_arrays()
    with share_solved_source():
        select_source(PLS(2), data)
        for key, values in find_shared_source(PLS(1), data).get_full_fit_arrays().items():
            assert_allclose(values, expected[key], atol=1e-12)
        for model in (PLS(3), PLS(), PLS(2, prepare=Prepare(scale=False)), RidgeCCA(2)):
            assert find_shared_source(model, data) is None
        for view, values in data.arrays.items():
            assert find_shared_source(PLS(2), data.with_values({view: -values})) is None
    assert find_shared_source(PLS(2), data) is None


def test_the_source_of_an_iterative_model_does_not_serve_fewer_modes():
    data = arrange_data(SparseCCA(), simulate_views())
    with share_solved_source():
        source = select_source(SparseCCA(2), data)
        assert find_shared_source(SparseCCA(2), data) is source
        assert find_shared_source(SparseCCA(1), data) is None


@pytest.mark.parametrize("model", [CCA(), SparseCCA(2), KernelCCA(2)], ids=repr)
@pytest.mark.parametrize(
    ("options", "is_reused"),
    [({"n_splits": 8}, True), ({"n_splits": 5}, False), ({"n_splits": 8, "test_size": 0.3}, False)],
    ids=["same splits", "too few splits", "other splits"],
)
def test_the_bootstrap_reuses_only_the_splits_that_it_would_draw(model, options, is_reused):
    data, labels = simulate_views((80, 5, 4)), set()
    counts = {"n_permutations": 19, "n_split_halves": 0, "n_feature_splits": 0, "n_bootstraps": 6}
    with report_progress_to(lambda label, *_: labels.add(label)), collect_warnings():
        analysis = covary.analyze(model, data, random_state=0, n_jobs=1, **counts, **options)
    first_check = f"Bootstrap check, {analysis.n_detailed} modes"
    assert (first_check not in labels) == is_reused
    detailed = clone(model).set_params(n_components=analysis.n_detailed)
    expected = covary.bootstrap(detailed, data, n_resamples=6, random_state=0, n_jobs=1)
    pd.testing.assert_frame_equal(analysis.bootstrap.to_frame(), expected.to_frame())
    pd.testing.assert_frame_equal(analysis.bootstrap.correlations, expected.correlations)


def test_reused_splits_do_not_shift_the_checkpoints_of_the_bootstrap(tmp_path):
    """The bootstrap adds a second mode, whose check must not load that of the first."""
    data = covary.simulate(150, correlations=[0.5], random_state=3).data
    model = KernelCCA(1, kernel="linear", shrinkage=0.01)
    counts = {"n_permutations": 24, "n_splits": 20, "n_bootstraps": 20, "n_split_halves": 0}
    run_analysis = partial(
        covary.analyze, model, data, n_feature_splits=0, random_state=0, n_jobs=1, **counts
    )
    expected = run_analysis().bootstrap
    with covary.resources(checkpoints=tmp_path):
        run_analysis(test_size=0.3)
        actual = run_analysis().bootstrap
    pd.testing.assert_frame_equal(actual.to_frame(), expected.to_frame())


def test_an_analysis_fits_a_cloned_model_to_all_subjects_once(monkeypatch):
    data, full_fits, fit = simulate_views((60, 4, 3)), [], KernelCCA._fit_functions

    def record_fit(model, problem, layout, prepared):
        if all(np.array_equal(x, layout.data.arrays[view]) for view, x in data.arrays.items()):
            full_fits.append(model.n_components)
        return fit(model, problem, layout, prepared)

    monkeypatch.setattr(KernelCCA, "_fit_functions", record_fit)
    counts = {"n_permutations": 24, "n_splits": 3, "n_bootstraps": 0, "n_split_halves": 2}
    covary.analyze(KernelCCA(), data, random_state=0, n_jobs=1, **counts)
    assert full_fits == [1]


def test_a_cloned_model_is_shared_only_with_equal_parameters():
    data, lock = arrange_data(KernelCCA(), simulate_views((60, 4, 3))), Lock()
    with share_solved_source():
        source = select_source(KernelCCA(2), data)
        assert select_source(KernelCCA(2), data) is source
        for model in (KernelCCA(1), KernelCCA(2, gamma=0.1)):
            assert find_shared_source(model, data) is None
        unpicklable_model = KernelCCA(kernel=lambda a, b: lock and a @ b.T)
        select_source(unpicklable_model, data)
        assert find_shared_source(unpicklable_model, data) is None
