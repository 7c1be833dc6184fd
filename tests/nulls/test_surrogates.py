"""Surrogates of time series, directly and in the inference functions."""

import numpy as np
import pytest
import pywt
from hypothesis import given
from hypothesis import strategies as st
from oracles import compute_canonical_correlations
from sklearn.pipeline import make_pipeline

import covary
from benchmarks.calibration.nonlinear import build_series_simulator
from benchmarks.calibration.time_series import surrogates as designs
from covary.nulls.prewhitening import prewhiten_series
from covary.resampling.surrogates import SURROGATE_SCHEMES, PhaseScheme, WaveletScheme

every_scheme = pytest.mark.parametrize("scheme", SURROGATE_SCHEMES)


@every_scheme
@given(st.lists(st.integers(1, 70), min_size=1, max_size=3), st.integers(0, 10**6))
def test_surrogates_preserve_each_runs_means_and_cross_products(scheme, lengths, seed):
    rng = np.random.default_rng(seed)
    runs = rng.permutation(np.repeat(range(len(lengths)), lengths))
    x, resampling_scheme = rng.normal(3, 1, (len(runs), 3)), SURROGATE_SCHEMES[scheme](runs, seed)
    surrogates = resampling_scheme.transform_rows(x, range(4))
    np.testing.assert_allclose(resampling_scheme.transform_rows(x, range(2, 4)), surrogates[2:])
    for rows in (runs == run for run in range(len(lengths))):
        np.testing.assert_allclose(surrogates[3, rows].T @ surrogates[3, rows], x[rows].T @ x[rows])
        np.testing.assert_allclose(surrogates[3, rows].mean(axis=0), x[rows].mean(axis=0))


@pytest.mark.parametrize("n", [128, 121])
def test_phase_surrogates_preserve_the_spectrum_and_randomize_the_timing(rng, n):
    x = rng.normal(size=(n, 1))
    surrogates = PhaseScheme(np.zeros(n, int), 0).transform_rows(x, range(400))
    np.testing.assert_allclose(abs(np.fft.rfft(surrogates[0, :, 0])), abs(np.fft.rfft(x[:, 0])))
    assert np.std(surrogates.mean(axis=0)) < 0.1


@pytest.mark.filterwarnings("ignore:Level value")
def test_wavelet_surrogates_preserve_each_levels_energy_and_remove_periodicity():
    x = np.sin(np.arange(128) * np.pi / 8)[:, None]
    surrogates = WaveletScheme(np.zeros(128, int), 0).transform_rows(x, range(200))[..., 0]
    expected, actual = (
        pywt.wavedec(signal, "db4", "periodization", 7) for signal in (x[:, 0], surrogates[0])
    )
    np.testing.assert_allclose([v @ v for v in actual], [v @ v for v in expected], atol=1e-12)
    assert abs(np.mean(surrogates @ x) / 64) < 0.1


@every_scheme
def test_the_batched_null_is_cca_of_each_surrogate(rng, scheme):
    data = covary.as_series(build_series_simulator(0.8, 150, runs=2, drift=True)(rng))
    model = covary.CCA(prepare=covary.Prepare(expand_confounds=False))
    result = covary.permutation_test(
        model, data, n_resamples=3, statistic="wilks", scheme=scheme, random_state=4
    )
    prewhitened = prewhiten_series(covary.CCA(), data)
    basis = np.linalg.svd(np.c_[np.ones(150), prewhitened.confounds["X"]], full_matrices=False)
    basis = basis.U[:, 1e-7 * basis.S[0] < basis.S]
    x, y = (table - basis @ basis.T @ table for table in prewhitened.arrays.values())
    for value, table in zip(
        result.null[:, 0],
        SURROGATE_SCHEMES[scheme](data.runs, 4).transform_rows(y, range(3)),
        strict=True,
    ):
        r = compute_canonical_correlations(x, table - basis @ basis.T @ table)
        assert value == pytest.approx(-np.log1p(-(r**2)).sum(), 1e-3)


@every_scheme
@pytest.mark.parametrize(
    "model",
    [
        covary.PLS(2, prepare=covary.Prepare(distribution="rank")),
        covary.MultisetCCA(),
        covary.KernelCCA(),
        covary.TemporalKernelCCA(lags=1),
        covary.SparseCCA(l1_bound=0.7),
        make_pipeline(covary.CCA(1)),
    ],
    ids=lambda model: type(model).__name__,
)
def test_every_null_statistic_detects_a_real_association(rng, scheme, model):
    data = build_series_simulator(0.6, 400, runs=2, drift=True, delay=0)(rng)
    data.arrays["Y"][:, 1] += data.arrays["X"][:, 0]
    result = covary.permutation_test(model, data, n_resamples=39, scheme=scheme, random_state=0)
    assert result.scheme == scheme and result.p_values[0] <= 0.05


@pytest.mark.parametrize(
    "draw",
    [build_series_simulator(0.98), designs.simulate_rhythm, designs.simulate_amplitude_modulation],
)
def test_false_positives_are_rare(rng, draw):
    assert (
        np.mean([designs.run_permutation_tests(covary.CCA(), draw, 1, rng) for _ in range(50)])
        < 0.12
    )


def test_other_inference_functions_accept_time_series(rng, tmp_path):
    data = build_series_simulator(0.6, 600, delay=0)(rng)
    data.arrays["X"][rng.random((600, 4)) < 0.02] = np.nan
    model = covary.CCA(2, prepare=covary.Prepare("impute"))
    options = {"scheme": "wavelet", "random_state": 0}
    counts = {"n_permutations": 99, "n_splits": 20, "n_bootstraps": 20, "n_split_halves": 5}
    result = covary.analyze(model, data, **counts, n_half_permutations=39, **options)
    assert result.modes["verdict"].tolist() == ["replicable", "not significant"]
    assert result.parametric is None and result.split_half.p_values[0] <= 0.05
    assert "each a contiguous block" in result.save_report(tmp_path / "r.html").read_text()
    replication = covary.replicate(model.fit(data[:300]), data[300:], n_resamples=99, **options)
    assert replication.scheme == "wavelet" and replication.p_uncorrected[0] == 0.01
    curve = covary.sample_size_curve(model, data, sizes=[300], n_resamples=5, **options)
    assert curve.to_frame().query("mode == 1")["r_test"].min() > 0.2


@pytest.mark.parametrize("model", [covary.CCA(1), covary.SparseCCA(l1_bound=0.9)])
def test_slow_confounds_are_not_extrapolated_to_a_held_out_block(rng, model):
    x, y = rng.normal(size=(2, 400, 4)) + rng.normal(size=(400, 1)) * [1, 0, 0, 0]
    drifts = np.cos(np.outer(np.arange(400) + 0.5, range(1, 13)) * np.pi / 400)
    data = covary.as_series(covary.Views({"x": x, "y": y}, confounds=drifts))
    correlations = covary.holdout(model, data, n_resamples=20, random_state=0).correlations
    assert 0.15 < correlations.min() < correlations.max() < 0.75
    tuned = covary.Tuned(covary.SparseCCA(), {"l1_bound": [0.5, 0.9]})
    assert (
        0.35 < covary.permutation_test(tuned, data, n_resamples=1, random_state=0).observed[0] < 0.6
    )


def test_run_means_of_many_short_runs_are_not_significant(rng):
    x, y = (rng.normal(size=(2, 600, 10, 2)) + 5 * rng.normal(size=(600, 1, 1))).reshape(2, -1, 2)
    data = covary.Views({"x": x, "y": y}, groups=np.arange(6_000) // 10)
    assert (
        covary.permutation_test(
            covary.CCA(), data, n_resamples=99, scheme="phase", random_state=0
        ).p_values[0]
        > 0.05
    )
