"""Line noise and evoked responses must not appear as coupling."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from oracles import get_shared_path
from scipy.signal import welch

from benchmarks.calibration.time_series.coupling import (
    add_line_noise,
    run_granger_study,
    simulate_region_chain,
)
from covary import InputError
from covary.signals import LaggedCCA, canonical_granger, windowed_cca
from covary.signals.causality.evoked import remove_evoked_response
from covary.signals.line_noise import detect_line_noise


@pytest.mark.parametrize(
    ("design", "noise_settings", "expected", "max_error"),
    [
        ({"n": 2_000}, {"amplitude": 0.4}, [0.2], 0.01),
        ({"n": 2_000}, {"frequency": 0.05, "channel_count": 1}, [0.05], 0.03),
        ({"n": 100, "trials": 20}, {"amplitude": 3}, [0.2], 0.04),
        (
            {"n": 4_000},
            {"amplitude": 20, "frequency": 0.24, "harmonic_count": 3, "drift": 1},
            [0.24, 0.28, 0.48],
            0.04,
        ),
    ],
)
def test_removal_recovers_the_signal_without_line_noise(
    design, noise_settings, expected, max_error
):
    rng = np.random.default_rng(0)
    regions = simulate_region_chain(rng, **design)
    signal = regions["region 0"].copy()
    add_line_noise(rng, regions, **noise_settings)
    line_noise = detect_line_noise([list(values) for values in regions.values()], None)
    assert_allclose(line_noise.frequencies, expected, atol=0.002)
    cleaned = np.array(line_noise.subtract_from(list(regions["region 0"])))
    assert np.mean((cleaned - signal) ** 2) < max_error * signal.var()


@pytest.mark.parametrize("design", [{"n": 4_000}, {"n": 100, "trials": 30}])
def test_a_narrow_band_rhythm_is_not_line_noise(design):
    regions = simulate_region_chain(
        np.random.default_rng(0), link=0.15, ar_coefficients=(1.05, -0.96), **design
    )
    result = canonical_granger(regions, n_resamples=99, random_state=0, n_jobs=1)
    assert result.line_frequencies == ()
    assert (result.pairs["p"] <= 0.05).tolist() == [True, False]


def test_granger_reports_line_noise_in_hertz_and_detects_only_the_true_link():
    mne, rng = pytest.importorskip("mne"), np.random.default_rng(1)
    regions = simulate_region_chain(rng, n=2_000)
    add_line_noise(rng, regions, frequency=60 / 500)
    info = mne.create_info(3, 500, "eeg")
    raws = {name: mne.io.RawArray(x[0].T, info, verbose=False) for name, x in regions.items()}
    settings = {"n_resamples": 99, "random_state": 0, "n_jobs": 1}
    result = canonical_granger(raws, **settings)
    assert result.line_frequencies == pytest.approx([60], abs=0.15)
    assert f"Removed line noise at {result.line_frequencies[0]:.4g} Hz" in repr(result)
    assert (result.pairs["p"] <= 0.05).tolist() == [True, False]
    assert (canonical_granger(raws, remove_line_noise=False, **settings).pairs["p"] <= 0.05).all()


def test_too_many_lines_raise_input_error():
    rng = np.random.default_rng(0)
    regions = simulate_region_chain(rng, n=30, trials=60)
    add_line_noise(rng, regions, amplitude=5, frequency=0.1, harmonic_count=4)
    with pytest.raises(InputError, match="mains hum"):
        canonical_granger(regions)


def test_windowed_correlations_match_those_without_line_noise():
    rng = np.random.default_rng(0)
    regions = simulate_region_chain(rng, n=1_000, link=0)
    expected = windowed_cca(*regions.values(), 100, n_resamples=0).windows["r"]
    add_line_noise(rng, regions, amplitude=3)
    result = windowed_cca(*regions.values(), 100, n_resamples=0)
    assert_allclose(result.windows["r"], expected, atol=0.03)
    assert "cycles per sample" in repr(result)


def test_lagged_cca_removes_line_noise_but_retains_a_periodic_stimulus():
    rng = np.random.default_rng(0)
    regions = simulate_region_chain(rng, n=500, trials=10, link=0)
    stimulus, response = regions.values()
    model = LaggedCCA(lags=5, n_jobs=1)
    expected = model.cross_validate(stimulus, response).correlations.mean()
    add_line_noise(rng, regions, amplitude=0.8)
    actual = model.cross_validate(stimulus, response).correlations.mean()
    assert actual == pytest.approx(expected, abs=0.02)
    assert model.fit(stimulus, response).line_frequencies_ == pytest.approx([0.2], abs=0.001)
    uncleaned = LaggedCCA(lags=5, remove_line_noise=False, n_jobs=1)
    assert uncleaned.cross_validate(stimulus, response).correlations.mean() > 0.3

    for flicker in (np.sin(0.9 * np.arange(500)), 1.0 * (np.arange(500) % 50 == 0)):
        driven = rng.normal(size=(10, 500, 2)) + (flicker / flicker.std())[:, None]
        assert model.fit(flicker, driven).line_frequencies_ == ()
        assert model.correlations_[0] > 0.7


@pytest.mark.parametrize("trial_count", [2, 7])
def test_evoked_contrasts_are_orthonormal_and_cancel_the_mean(trial_count):
    contrasts = np.array(remove_evoked_response(list(np.eye(trial_count)[..., None])))[..., 0]
    assert_allclose(contrasts @ contrasts.T, np.eye(trial_count - 1), atol=1e-12)
    assert_allclose(contrasts.sum(axis=1), 0, atol=1e-12)


def test_an_evoked_response_is_not_a_granger_link():
    rng = np.random.default_rng(0)
    false_rate, power = np.mean(
        [run_granger_study(rng, n=50, trials=20, evoked=3) for _ in range(20)], 0
    )
    assert false_rate <= 0.15
    assert power == 1


@pytest.mark.parametrize("sfreq", [250, None])
@pytest.mark.parametrize("trial_count", [1, 20])
def test_line_noise_is_removed_from_real_eeg_and_alpha_is_retained(sfreq, trial_count):
    file = next(get_shared_path("data/eeg_jaw_clench").glob("OpenBCI*"))
    eeg = pd.read_csv(file, comment="%").iloc[5_000:10_000, 1:9].to_numpy()
    trials = np.split(eeg, trial_count)
    cleaned = detect_line_noise([trials], sfreq).subtract_from(trials)
    before, after = (
        welch(np.array(series), 250, nperseg=250, axis=1)[1].sum(axis=(0, 2))
        for series in (trials, cleaned)
    )
    assert after[8:14].sum() > 0.95 * before[8:14].sum()
    assert after[60] < 0.01 * before[60]
