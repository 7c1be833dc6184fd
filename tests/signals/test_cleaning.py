"""BSS-CCA and reference-based artefact removal."""

import mne
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import compute_canonical_correlations, compute_residuals, get_shared_path
from scipy.signal import lfilter

import covary
from benchmarks.calibration.time_series import detection
from covary.signals import BSSCCA, ReferenceCleaner


def simulate_sources(rng, ar_coefficients=(0.95, 0.8, 0.6, -0.7), n=20_000):
    sources = np.column_stack(
        [lfilter([1], [1, -coefficient], rng.standard_normal(n)) for coefficient in ar_coefficients]
    )
    return sources, rng.standard_normal((len(ar_coefficients),) * 2)


@pytest.fixture
def raw(rng):
    sources, mixing = simulate_sources(rng, (0.95, 0.9, 0.85, 0.0), 5_000)
    values = np.vstack([1e-5 * (sources @ mixing).T, rng.normal(size=(2, 5_000))])
    info = mne.create_info([*"abcd", "broken", "EOG"], 250, ["eeg"] * 5 + ["eog"])
    info["bads"] = ["broken"]
    return mne.io.RawArray(values, info, first_samp=100, verbose=False)


def test_sources_are_recovered_and_ranked_by_their_signed_autocorrelation(rng):
    sources, mixing = simulate_sources(rng)
    model = BSSCCA().fit(x := sources @ mixing + 50)
    np.testing.assert_allclose(model.autocorrelations_, [0.95, 0.8, 0.6, -0.7], atol=0.02)
    np.testing.assert_allclose(
        np.sort(abs(model.autocorrelations_))[::-1],
        compute_canonical_correlations(compute_residuals(x[1:]), compute_residuals(x[:-1])),
        atol=5e-3,
    )
    assert np.abs(np.diag(np.corrcoef(model.sources(x).T, sources.T), 4)).min() > 0.98
    assert np.std(model.clean(x) - 50 - sources[:, :3] @ mixing[:3]) < 0.15 * np.std(
        sources[:, 3:] @ mixing[3:]
    )


@given(st.integers(0, 10**6), st.sampled_from([None, 1.0]), st.sampled_from([(700,), (3, 300)]))
def test_removing_nothing_returns_the_input(seed, window, shape):
    x = np.random.default_rng(seed).normal(1e4, 3, (*shape, 5))
    np.testing.assert_array_equal(BSSCCA(0, window=window, sfreq=100).fit_transform(x), x)


@pytest.mark.parametrize("window", [None, 2])
def test_cleaning_is_invariant_to_average_reference_constant_channels_and_units(rng, window):
    sources, mixing = simulate_sources(rng, n=3_000)
    x = sources @ mixing
    model = BSSCCA(1, sfreq=250, window=window)
    augmented = np.column_stack([x * [1e-6, 1, 1e3, 1], -x.sum(axis=1), np.full(3_000, 0.1)])
    actual, expected = model.fit_transform(augmented), model.fit_transform(x)
    np.testing.assert_allclose(actual[:, :4] / [1e-6, 1, 1e3, 1], expected, atol=1e-6)
    np.testing.assert_allclose(
        actual[:, 4:], np.column_stack([-expected.sum(axis=1), augmented[:, 5]]), atol=1e-6
    )


def test_drift_and_line_noise_are_neither_used_nor_changed(rng):
    sources, mixing = simulate_sources(rng, (0.95, 0.9, 0.0), 10_000)
    t = np.arange(10_000)[:, None] / 250
    nuisance = 300 * np.cos(t * np.pi / 40) * [1, -2, 3] + 100 * np.cos(
        2 * np.pi * 50 * t + [0, 1, 2]
    )
    model = BSSCCA(sfreq=250)
    actual, expected = (
        model.fit_transform(sources @ mixing + offset) - offset for offset in (nuisance, 0)
    )
    assert np.std((actual - expected)[250:-250]) < 0.35 * np.std(sources @ mixing - expected)


@pytest.mark.parametrize(("window", "max_burst_fraction"), [(None, 0.5), (4, 0.25)])
def test_jaw_clenches_are_removed_and_alpha_is_retained(window, max_burst_fraction):
    burst_fraction, alpha_fraction = detection.measure_retained_power(
        get_shared_path("data/eeg_jaw_clench"), window=window
    )
    assert burst_fraction < max_burst_fraction and 0.95 < alpha_fraction < 1.02


@pytest.mark.parametrize("window", [None, 1])
def test_mne_objects_retain_their_type_and_unselected_channels(raw, window):
    epochs = mne.make_fixed_length_epochs(raw, 2, verbose=False)
    for source in (raw, epochs):
        before = source.get_data()
        cleaned = BSSCCA(window=window).fit_transform(source)
        expected = BSSCCA(window=window, sfreq=250).fit_transform(before[..., :4, :].mT).mT
        assert type(cleaned) is type(source) and cleaned.info["bads"] == ["broken"]
        np.testing.assert_allclose(cleaned.get_data()[..., :4, :], expected, atol=1e-14)
        np.testing.assert_array_equal(cleaned.get_data()[..., 4:, :], before[..., 4:, :])
        np.testing.assert_array_equal(source.get_data(), before)
        assert np.std(expected - before[..., :4, :]) > 1e-6


def test_concatenated_recordings_are_filtered_separately(raw):
    concatenated = mne.concatenate_raws(
        [raw.copy(), raw.copy().apply_function(lambda v: v + 1, "eeg")]
    )
    actual, expected = (
        BSSCCA().fit_transform(source).get_data()[:4, :5_000] for source in (concatenated, raw)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-10)


def test_frames_retain_other_columns_and_loaded_models_give_equal_output(rng, tmp_path):
    sources, mixing = simulate_sources(rng, n=2_000)
    frame = pd.DataFrame(sources @ mixing, np.arange(2_000) / 250, [*"abcd"]).assign(note="x")
    for model in (
        BSSCCA(picks=[*"abcd"]),
        ReferenceCleaner("d", lags=2, picks=[*"abc"], n_remove=1),
    ):
        cleaned = model.fit(frame).clean(frame)
        assert cleaned["note"].equals(frame["note"]) and not cleaned["a"].equals(frame["a"])
        assert covary.load(covary.save(model, tmp_path / "m.covary")).clean(frame).equals(cleaned)


def test_removing_all_reference_modes_equals_least_squares(rng):
    x, reference = rng.normal(size=(500, 3)), rng.normal(size=(500, 2))
    columns = np.column_stack(
        [reference[2 - lag : 498 - lag] for lag in range(-2, 3)] + [np.ones(496)]
    )
    model = ReferenceCleaner(lags=2, n_remove=3).fit(x, reference)
    np.testing.assert_allclose(
        model.filters_, np.linalg.lstsq(columns, x[2:498])[0][:-1], atol=1e-10
    )


def test_rare_blinks_are_removed_and_unrelated_references_remove_nothing(raw):
    blinks = np.zeros(5_000)
    blinks[300:360] = blinks[2_500:2_560] = 30 * np.hanning(60)
    values = raw.get_data() + np.outer([3e-5, 2e-5, 1e-5, 0, 0, 1], blinks)
    contaminated = mne.io.RawArray(values, raw.info, verbose=False)
    cleaned = (model := ReferenceCleaner("eog").fit(contaminated)).clean(contaminated).get_data()
    assert model.n_removed_ == 1 and (cleaned[5] == values[5]).all()
    assert np.std((cleaned - raw.get_data())[0, 300:360]) < 0.2 * np.std(3e-5 * blinks[300:360])
    assert ReferenceCleaner("eog", lags=100).fit(raw).n_removed_ == 0


@pytest.mark.parametrize(
    ("model", "transform", "message"),
    [
        (BSSCCA(), np.transpose, "transpose it"),
        (BSSCCA(), lambda x: x[:, :1], "two or more channels"),
        (BSSCCA(), lambda x: np.where(x == x[7, 2], np.nan, x), "'2' of X .* sample 8"),
        (BSSCCA(), lambda x: pd.DataFrame(x).assign(t="a"), "'t' of X"),
        (BSSCCA(4), np.copy, "limit is 3"),
        (BSSCCA(window=2), np.copy, "needs sfreq"),
        (BSSCCA(window=0.01, sfreq=250), np.copy, "longer windows"),
        (BSSCCA(picks="Cz"), np.copy, "no channel 'Cz'"),
        (ReferenceCleaner(), np.copy, "Name the reference"),
        (ReferenceCleaner(0, lags=300), np.copy, "lags span 600"),
    ],
)
def test_invalid_input_raises_input_error(rng, model, transform, message):
    with pytest.raises(covary.InputError, match=message):
        model.fit(transform(rng.normal(size=(500, 4))))


def test_non_brain_channels_are_excluded(raw):
    raw.rename_channels({"d": "EMG chin"})
    with pytest.warns(covary.CovaryWarning, match="'EMG chin' are not brain signals"):
        assert list(BSSCCA().fit(raw).channels_) == [*"abc"]
    evoked = mne.make_fixed_length_epochs(raw, 5, verbose=False).average()
    assert list(BSSCCA(picks=np.arange(5) > 1).fit(evoked).channels_) == ["c", "EMG chin"]
    with pytest.raises(covary.InputError, match="swap the last two axes"):
        BSSCCA().fit(np.ones((200, 8, 100)))


def test_drift_and_annotated_movements_do_not_bias_reference_filters(raw, rng):
    values = raw.get_data()
    values[:4] += 1e-4 * values[5] + 2e-5 * rng.normal(size=(4, 5_000)).cumsum(axis=1)
    values[:, 1_000:1_200] += np.outer(
        [-1, 1, 1, -1, 0, 1e4], 0.01 * rng.normal(size=200) * np.hanning(200)
    )
    contaminated = mne.io.RawArray(values, raw.info, verbose=False)
    contaminated.annotations.append(3, 3, "BAD_movement")
    np.testing.assert_allclose(ReferenceCleaner("eog").fit(contaminated).filters_, 1e-4, 0.1)


def test_muscle_is_detected_in_low_pass_filtered_data(rng):
    sources, mixing = simulate_sources(rng, (0.95, 0.9, 0.85, 0.0), 5_000)
    filtered = mne.filter.filter_data((sources @ mixing).T, 250, None, 35, verbose=False).T
    assert BSSCCA(sfreq=250).fit(filtered).n_removed_ == 1
