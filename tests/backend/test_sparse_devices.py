"""The sparse solver gives NumPy's results on other array libraries, with few host transfers."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import covary
from covary.backend.devices import copy_to_host, resolve_device
from covary.execution.settings import resolve_settings, use_settings
from covary.solvers.ascent import loop
from covary.solvers.ascent.kernels import apply_soft_threshold
from covary.solvers.ascent.penalties import apply_sorted_threshold


def simulate_study(subject_count, widths):
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(subject_count, 3)) * [2, 1, 0.5]
    views = {
        name: factors @ rng.normal(size=(3, width)) + rng.normal(size=(subject_count, width))
        for name, width in zip("XYZ", widths, strict=False)
    }
    return covary.Views(views, confounds=factors[:, 2:])


CASES = {
    "tall": (covary.SparseCCA(2), 120, (12, 8)),
    "buckets": (covary.SparseCCA(), 2_100, (12, 8)),
    "metric": (covary.SparseCCA(l1_bound={"X": 0.5}, shrinkage=0.5), 120, (12, 8)),
    "nonnegative": (covary.SparseCCA(nonnegative=True), 120, (12, 8)),
    "three views": (covary.SparseCCA(2, deflation="scores"), 120, (9, 8, 6)),
    "visits": (covary.LongitudinalSparseCCA(visits=2), 120, (12, 10)),
    "wide": (covary.SparseCCA(2), 50, (90, 6)),
    "both wide": (covary.SparseCCA(), 40, (70, 60)),
    "wide metric": (covary.SparseCCA(l1_bound={"X": 0.5}, shrinkage={"X": 0.999}), 40, (420, 6)),
}


def assert_results_equal(actual, expected, tolerance):
    pd.testing.assert_frame_equal(
        actual.to_frame(), expected.to_frame(), rtol=tolerance, atol=tolerance
    )


@pytest.mark.parametrize("function", [covary.holdout, covary.bootstrap])
@pytest.mark.parametrize("case", CASES)
def test_resamples_match_numpy(device, case, function):
    model, data = CASES[case][0], simulate_study(*CASES[case][1:])
    actual, expected = (
        function(model, data, n_resamples=4, random_state=0, device=target)
        for target in (device, "cpu")
    )
    assert_results_equal(actual, expected, 1e-6)


@pytest.mark.parametrize(
    ("model", "subject_count", "widths"),
    [
        (covary.SparseCCA(), 60, (90, 6)),
        (covary.SparseCCA(shrinkage=0.9, starts=2), 80, (12, 8)),
        (
            covary.Tuned(covary.SparseCCA(starts=2), {"l1_bound": [0.4, 0.6, 1]}, n_folds=2),
            80,
            (12, 8),
        ),
    ],
)
def test_permutation_test_matches_numpy(device, model, subject_count, widths):
    data = simulate_study(subject_count, widths)
    actual, expected = (
        covary.permutation_test(model, data, n_resamples=19, random_state=0, device=target)
        for target in (device, "cpu")
    )
    assert_results_equal(actual, expected, 2e-3)


@pytest.mark.parametrize("widths", [(12, 8), (90, 6)])
@pytest.mark.parametrize(
    ("function", "settings"),
    [
        (covary.split_half, {"n_resamples": 3, "n_permutations": 2}),
        (covary.sample_size_curve, {"n_resamples": 2, "sizes": [30]}),
    ],
)
def test_halves_and_curves_match_numpy(device, function, settings, widths):
    data = simulate_study(80, widths)
    actual, expected = (
        function(covary.SparseCCA(starts=2), data, random_state=0, device=target, **settings)
        for target in (device, "cpu")
    )
    assert_results_equal(actual, expected, 1e-6)


def test_tuning_runs_on_the_device(device):
    data = simulate_study(80, (12, 8))
    model = covary.Tuned(covary.SparseCCA(), {"l1_bound": [0.4, 0.6, 1]}, stability=True)
    expected = model.fit(data).tuning_
    with use_settings(resolve_settings(None, device)):
        assert model.build_search(data).device
        pd.testing.assert_frame_equal(model.fit(data).tuning_, expected, atol=2e-3)


def test_structured_model_warns_and_runs_on_the_cpu(device):
    data = simulate_study(60, (12, 8))
    model = covary.StructuredSparseCCA(graph={data.names[0]: "chain"})
    for function in (covary.holdout, covary.permutation_test):
        with pytest.warns(covary.CovaryWarning, match="ran on the CPU"):
            function(model, data, n_resamples=19, device=device)


@pytest.mark.parametrize("bound", [1.0, 1.3, 2.0, 3.5, 6.0])
def test_sorted_threshold_equals_the_kernel(device, rng, bound):
    values = rng.normal(size=(6, 30))
    values[1], values[2], values[3] = 0, values[2].round(), values[3] * 1e-9
    values[4, :3], values[5, 2:] = [9, -9, 9 + 2e-15], 0
    bounds, copy_array = np.full(6, bound), resolve_device(device).copy_to_device
    actual = copy_to_host(apply_sorted_threshold(copy_array(values), copy_array(bounds)))
    expected = values.copy()
    apply_soft_threshold(expected, np.empty(0), bounds, np.zeros(6), np.ones(6, bool), 1.0)
    # Only the direction is determined if tied values exceed the bound.
    actual, expected = (x / (np.abs(x).max(axis=1)[:, None] + 1e-300) for x in (actual, expected))
    assert_allclose(actual, expected, atol=1e-9)
    assert np.array_equal(actual == 0, expected == 0)


def test_host_transfers_do_not_grow_with_the_resamples(monkeypatch):
    torch = pytest.importorskip("torch")
    calls = []

    def record_calls(owner, name):
        function = getattr(owner, name)

        def call_function(*arguments):
            calls.append(name)
            return function(*arguments)

        monkeypatch.setattr(owner, name, call_function)

    for name in ("cpu", "item", "__bool__", "__int__", "__float__"):
        record_calls(torch.Tensor, name)
    record_calls(loop, "_update_view_weights")
    monkeypatch.setattr(torch.linalg, "svd", None)
    data = simulate_study(150, (12, 8))
    covary.holdout(covary.SparseCCA(), data, n_resamples=400, random_state=0, device="torch:cpu")
    iteration_count = calls.count("_update_view_weights") // 2
    assert iteration_count < 400
    assert len(calls) - 2 * iteration_count < iteration_count / 4 + 15


@pytest.mark.parametrize("subject_count", [1_900, 9_000])
def test_categorical_confound_causes_no_refit_on_the_host(device, subject_count, monkeypatch):
    sites = pd.DataFrame({"site": pd.Categorical(np.arange(subject_count) % 7 % 3)})
    data = covary.Views(simulate_study(subject_count, (12, 8)).arrays, confounds=sites)
    monkeypatch.setattr("covary.fitting.sources.layout.ResampleRows", None)
    for function in (covary.holdout, covary.bootstrap):
        function(covary.SparseCCA(starts=1), data, n_resamples=5, random_state=0, device=device)
