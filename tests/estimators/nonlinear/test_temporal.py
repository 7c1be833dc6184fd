"""Temporal kernel CCA against ridge CCA of stacked lags, and its resampling."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracles import correlate_paired_columns
from scipy.signal import lfilter

import covary
from covary import InputError, RidgeCCA, TemporalKernelCCA, Views
from covary.data.time_series import find_lagged_rows
from covary.resampling.halves import HalfSampler
from covary.resampling.splits import SplitSampler
from covary.resampling.surrogates import CircularShiftScheme


def simulate_delay(rng, delay, n=400, link=lambda x: x, autocorrelation=0.0):
    x, y = lfilter([1], [1, -autocorrelation], rng.standard_normal((2, n, 3)), axis=1)
    y[:, 1] += link(np.roll(x[:, 2], delay))
    return x, y


@pytest.mark.parametrize("shrinkage", [0, 0.3, "auto"])
def test_it_is_ridge_cca_of_lags_that_stay_in_their_runs(shrinkage, rng):
    x, y = simulate_delay(rng, 2, 200, autocorrelation=0.5)
    data, lags = Views({"x": x, "y": y}, groups=np.arange(200) >= 120), [-1, 0, 2, 3]
    model = TemporalKernelCCA(2, lags=lags, shrinkage=shrinkage).fit(data)
    rows = np.r_[3:119, 123:199]
    stack = np.hstack([x[rows - lag] for lag in lags])
    ridge = RidgeCCA(2, shrinkage=shrinkage).fit(stack, y[rows])
    signs = np.sign(
        correlate_paired_columns(model.filters_.to_numpy(), ridge.weights_["X"].to_numpy())
    )
    assert_allclose(model.correlations_, ridge.correlations_)
    assert_allclose(model.filters_ * signs, ridge.weights_["X"], atol=1e-6)
    assert_allclose(model.transform(data)[rows, :2] * signs, ridge.transform(stack), atol=1e-6)
    assert_allclose(model.loadings_["x"][1] * signs[0], ridge.loadings_["X"][1][6:9], atol=1e-6)
    scores = model.variates(data)["y"].to_numpy()[rows, :1]
    for lag in lags:
        part = x[rows - lag] / x[rows - lag].std(axis=0) @ model.filters_.loc[lag, [1]].to_numpy()
        assert_allclose(model.correlogram_.loc[lag, 1], correlate_paired_columns(part, scores))


@pytest.mark.parametrize("delay", [-4, 0, 3])
def test_a_delay_peaks_at_its_lag(delay, rng):
    model = TemporalKernelCCA().fit(*simulate_delay(rng, delay))
    assert model.correlogram_[1].idxmax() == model.peak_lags_[1] == delay
    assert model.loadings_["X"][1].idxmax() == 2
    assert TemporalKernelCCA(lagged="Y").fit(*simulate_delay(rng, delay)).peak_lags_[1] == -delay


def test_a_nonlinear_delay(rng):
    x, y = simulate_delay(rng, 2, 900, lambda source: 2 * source**2)
    model = TemporalKernelCCA(lags=[0, 1, 2], kernel="rbf").fit(x[:600], y[:600])
    assert (model.peak_lags_[1], model.nonlinear_loadings_["X"][1].idxmax()) == (2, 2)
    assert model.score(x[600:], y[600:]) > 0.8
    assert not hasattr(model, "correlogram_")


def test_lags_skip_excluded_rows():
    data = Views({"x": np.arange(8.0)}, groups=[0] * 5 + [1] * 3)
    assert find_lagged_rows(data[[0, 1, 3, 4, 4, 5, 6]], 1).tolist() == [-1, 0, -1, 2, 2, -1, 5]


def test_splits_are_contiguous_and_shifts_circular(rng):
    input_data = Views({"x": np.arange(400.0)}, groups=np.arange(400) >= 150)
    data = TemporalKernelCCA(lags=2).arrange_rows(input_data)
    masks = [*SplitSampler(data, 0.2, 0).draw_batch(range(20))]
    parts = [test for _, test in data.splitter().split()] + list(HalfSampler(data, 0).draw_split(3))
    masks += [np.isin(range(400), rows) for rows in parts]
    assert {np.count_nonzero(rows != np.roll(rows, 1)) for rows in masks} == {2}
    assert len({rows.argmax() for rows in masks[:20]}) > 8
    for order in CircularShiftScheme(data.runs, 0).draw_batch(range(5)):
        for run in (np.arange(150), np.arange(150, 400)):
            assert order[run].tolist() == np.roll(run, run[0] - order[run[0]]).tolist()


def test_autocorrelated_noise_misleads_permutations_but_not_shifts(rng):
    p_by_scheme = {"auto": [], "permute": []}
    for _ in range(40):
        data = Views(dict(zip("xy", simulate_delay(rng, 0, 200, lambda x: 0, 0.9), strict=True)))
        for scheme, p_values in p_by_scheme.items():
            model = TemporalKernelCCA(lags=2) if scheme == "auto" else RidgeCCA(1)
            test = covary.permutation_test(
                model, data, n_resamples=39, scheme=scheme, random_state=rng
            )
            p_values.append(test.p_values[0])
    assert (
        np.mean(np.array(p_by_scheme["auto"]) <= 0.05)
        < 0.15
        < 0.8
        < np.mean(np.array(p_by_scheme["permute"]) <= 0.05)
    )


def test_invalid_parameters_raise(rng):
    x, y = simulate_delay(rng, 0, 50)
    for model, message in (
        (TemporalKernelCCA(lags=30), "have all lags within their run"),
        (TemporalKernelCCA(lags=[0.5]), "must be an integer"),
        (TemporalKernelCCA(lagged="Z"), "lagged must be one of"),
        (TemporalKernelCCA(lags=8, shrinkage=0), "whatever the data"),
        (TemporalKernelCCA(lags=6, shrinkage=0), "whatever the data"),
    ):
        with pytest.raises(InputError, match=message):
            model.fit(x, y)


def test_drift_gives_no_association(rng):
    p_values = []
    model = TemporalKernelCCA(lags=1)
    options = {"n_resamples": 19, "random_state": rng}
    tuned = covary.Tuned(model, {"shrinkage": [0.1, 0.9]}, n_folds=2)
    for _ in range(20):
        drifts = np.linspace(0, 4, 300)[:, None] * rng.standard_normal((2, 1, 3))
        data, new = (
            Views(dict(zip("xy", drifts + rng.standard_normal((2, 300, 3)), strict=True)))
            for _ in range(2)
        )
        tests = [
            covary.permutation_test(estimator, data, **options) for estimator in (model, tuned)
        ]
        p_values.append(
            [
                result.p_values[0]
                for result in (*tests, covary.replicate(model.fit(data), new, **options))
            ]
        )
    assert np.mean(p_values, axis=0).min() > 0.3
    real = Views(dict(zip("xy", simulate_delay(rng, 1), strict=True)))
    assert covary.permutation_test(tuned, real, n_resamples=199, random_state=0).p_values[0] < 0.05


def test_absent_rows_neither_move_the_peak_nor_weaken_the_score(rng):
    x, y = simulate_delay(rng, 30, link=lambda series: 2 * series)
    model = TemporalKernelCCA(lags=[30])
    assert (
        covary.holdout(
            model, Views({"x": x, "y": y}), n_resamples=9, random_state=0
        ).correlations.mean()
        > 0.85
    )
    x, y = (pd.DataFrame(series)[np.arange(400) % 5 > 0] for series in simulate_delay(rng, 3))
    assert TemporalKernelCCA(lags=[2, 3]).fit(x, y).peak_lags_[1] == 3


def test_periodic_signal_does_not_move_the_peak():
    rng = np.random.default_rng(1)
    x = 0.3 * rng.normal(size=3_000) + np.sin(np.arange(3_000) * np.pi / 2)
    y = np.roll(x, 3) + 0.1 * rng.normal(size=3_000)
    assert TemporalKernelCCA(lags=5).fit(Views({"x": x, "y": y})).peak_lags_[1] == 3
