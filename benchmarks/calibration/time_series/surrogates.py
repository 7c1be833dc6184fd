"""False-positive rates and power of each surrogate scheme.

Run with `python -m benchmarks.calibration.time_series.surrogates`.
"""

import warnings
from functools import partial

import numpy as np
from scipy.signal import lfilter
from sklearn.pipeline import make_pipeline

import covary
from benchmarks.calibration.nonlinear import build_series_simulator, simulate_low_frequency_noise
from benchmarks.calibration.runner import print_rates
from benchmarks.designs.two_views import build_views

SCHEMES = ("shift", "phase", "wavelet")


def simulate_rhythm(rng):
    """Return unrelated views that oscillate at the same frequency."""
    x, y = lfilter([1], [1, -1.8, 0.96], rng.standard_normal((2, 800, 3)), axis=1)[:, 300:]
    return build_views(x + rng.standard_normal(x.shape), y + rng.standard_normal(x.shape))


def simulate_shared_spikes(rng):
    """Return unrelated views that have spikes at the same time points."""
    data, spike_scale = build_series_simulator(0.5)(rng), 4 * (rng.random((300, 1)) < 0.03)
    return build_views(
        *(
            values + spike_scale * rng.standard_normal(values.shape)
            for values in data.arrays.values()
        )
    )


def simulate_amplitude_modulation(rng):
    """Return unrelated views that share an amplitude envelope."""
    envelope = np.exp(lfilter([0.2], [1, -0.95], rng.standard_normal((400, 1)), axis=0))[100:]
    return build_views(
        *(
            envelope * (values - values.mean(axis=0))
            for values in build_series_simulator(0.5)(rng).arrays.values()
        )
    )


def simulate_confounded(rng):
    data, z = build_series_simulator(0.9, 201)(rng), rng.standard_normal((201, 20))
    x, y = (
        values + z @ rng.standard_normal((20, values.shape[1])) for values in data.arrays.values()
    )
    return build_views(x, y, confounds=z)


def simulate_censored(rng):
    data, is_censored = build_series_simulator(0.9)(rng), rng.random((300, 1)) < 0.15
    return build_views(*(np.where(is_censored, np.nan, values) for values in data.arrays.values()))


def run_permutation_tests(model, simulate, mode, rng):
    data = simulate(rng)
    options = {"n_resamples": 39, "random_state": rng, "n_jobs": 1}
    tests = (covary.permutation_test(model, data, scheme=scheme, **options) for scheme in SCHEMES)
    return [test.p_values[mode - 1] <= 0.05 for test in tests]


def run_split_half_tests(simulate, rng):
    data, options = simulate(rng), {"n_resamples": 1, "n_permutations": 19, "n_jobs": 1}
    with warnings.catch_warnings(action="ignore"):
        tests = [
            covary.split_half(covary.CCA(1), data, scheme=scheme, random_state=rng, **options)
            for scheme in SCHEMES
        ]
    return [test.p_values[0] <= 0.05 for test in tests]


def build_row(label, simulate, model=None, mode=1, study_fraction=1.0):
    return (
        label,
        partial(run_permutation_tests, model or covary.CCA(), simulate, mode),
        study_fraction,
    )


ROWS = [
    build_row("AR(0.5), 300 rows", build_series_simulator(0.5)),
    build_row("AR(0.98), 300 rows", build_series_simulator(0.98)),
    build_row("AR(0.9), 61 rows", build_series_simulator(0.9, 61)),
    build_row("AR(0.9), 4 runs of 100 with their own means", build_series_simulator(0.9, 400, 4)),
    build_row("AR(0.99) and white noise, 600 rows", simulate_low_frequency_noise),
    build_row(
        "White noise and a drift that is not removed",
        partial(simulate_low_frequency_noise, drift=True),
    ),
    build_row("A rhythm of the same frequency in both views", simulate_rhythm),
    build_row("AR(0.5), with simultaneous spikes", simulate_shared_spikes),
    build_row("AR(0.5), with shared amplitude modulation", simulate_amplitude_modulation),
    build_row("AR(0.9), 20 confounds, 201 rows", simulate_confounded),
    build_row(
        "AR(0.9), 15% of rows dropped",
        simulate_censored,
        covary.CCA(prepare=covary.Prepare("impute")),
    ),
    build_row("Mode 2 after a real mode 1", build_series_simulator(0.9, delay=0), mode=2),
    build_row("PLS: AR(0.98)", build_series_simulator(0.98), covary.PLS()),
    build_row(
        "Sparse CCA: AR(0.98)",
        build_series_simulator(0.98),
        covary.SparseCCA(l1_bound=0.7),
        study_fraction=0.3,
    ),
    build_row(
        "A pipeline: AR(0.98)",
        build_series_simulator(0.98),
        make_pipeline(covary.CCA(1)),
        study_fraction=0.2,
    ),
    build_row(
        "Temporal kernel CCA: AR(0.98)",
        build_series_simulator(0.98),
        covary.TemporalKernelCCA(),
        study_fraction=0.5,
    ),
    (
        "The split-half test: AR(0.98)",
        partial(run_split_half_tests, build_series_simulator(0.98)),
        0.3,
    ),
    (
        "The split-half test: AR(0.99) and white noise",
        partial(run_split_half_tests, simulate_low_frequency_noise),
        0.3,
    ),
    build_row("Power: AR(0.9), one real mode", build_series_simulator(0.9, 100, delay=0)),
]

if __name__ == "__main__":
    print_rates(__doc__, "benchmarks.calibration.time_series.surrogates", SCHEMES, 1_000)
