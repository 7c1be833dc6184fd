"""False-positive rates and power of Granger causality and windowed CCA.

Run with `python -m benchmarks.calibration.time_series.coupling`.
"""

from functools import partial

import numpy as np
from scipy.signal import lfilter

from benchmarks.calibration.runner import print_rates
from covary.signals import canonical_granger, windowed_cca


def simulate_region_chain(
    rng,
    n=300,
    width=3,
    region_count=2,
    link=0.4,
    ar_coefficients=(0.5,),
    bursts=False,
    shared_noise=0.0,
    trials=1,
):
    """Return trials x samples x channels by region. Each region drives the next at a lag of 1."""
    innovations = rng.standard_normal((region_count, trials, n + 100, width))
    innovations += shared_noise * rng.standard_normal((trials, n + 100, 1))
    if bursts:
        innovations *= np.exp(lfilter([0.2], [1, -0.95], rng.standard_normal(n + 100)))[:, None]
    regions = []
    for values in innovations:
        if regions:
            values[:, 1:, 0] += link * regions[-1][:, :-1, 1 % width]
        regions.append(lfilter([1], [1, *np.negative(ar_coefficients)], values, axis=1))
    return {f"region {index}": values[:, 100:] for index, values in enumerate(regions)}


def add_line_noise(
    rng, regions, amplitude=1.0, frequency=0.2, harmonic_count=1, drift=0.0, channel_count=None
):
    """Add line noise at about `frequency` cycles per sample, with per-channel amplitude and phase.

    With a `drift` of 1, the frequency has an SD of 0.1% and the amplitude one of about 30%.
    """
    trial_count, length, total_channel_count = next(iter(regions.values())).shape
    cycles, starts = rng.random((2, 2, trial_count, 1, 4))
    sinusoids = np.sin(2 * np.pi * (cycles * np.arange(length)[:, None] / 1_500 + starts))
    rate_drift, amplitude_drift = drift * sinusoids.sum(axis=-1) / np.sqrt(2)
    rates = frequency * rng.uniform(0.998, 1.002) * (1 + 0.001 * rate_drift)
    phases = 2 * np.pi * (rates.cumsum(axis=1) + rng.random((trial_count, 1)))[..., None]
    envelope = amplitude * np.exp(0.3 * amplitude_drift)[..., None]
    for values in regions.values():
        for harmonic in range(1, harmonic_count + 1):
            scale_factors = rng.uniform(0.5, 1.5, total_channel_count)
            offsets = rng.uniform(0, 2 * np.pi, total_channel_count)
            component = envelope * scale_factors / harmonic * np.sin(harmonic * phases + offsets)
            values[..., :channel_count] += component[..., :channel_count]


def run_granger_study(rng, line_noise=None, evoked=0.0, remove_line_noise=True, **design):
    """Return whether any absent connection is significant, and whether all true ones are."""
    regions = simulate_region_chain(rng, **design)
    if line_noise is not None:
        add_line_noise(rng, regions, **line_noise)
    for index, values in enumerate(regions.values()):  # the response is earlier in later regions
        values += (
            evoked * np.exp(-(((np.arange(values.shape[1]) - 25 + 3 * index) / 4) ** 2))[:, None]
        )
    pairs = canonical_granger(
        regions, remove_line_noise=remove_line_noise, n_resamples=99, random_state=rng, n_jobs=1
    ).pairs
    steps = pairs["target"].str[7:].astype(int) - pairs["source"].str[7:].astype(int)
    is_connected, is_significant = (steps == 1) & (design.get("link") != 0), pairs["p"] <= 0.05
    return [
        is_significant[~is_connected].any(),
        is_significant[is_connected].all() if is_connected.any() else np.nan,
    ]


def run_windowed_study(rng, real=0, line_noise=None, remove_line_noise=True, **design):
    """Return whether any window is significant, as a false positive or, if `real`, a detection."""
    regions = simulate_region_chain(rng, 1_000, link=0, **design)
    x, y = regions.values()
    y[0, 400:500, 0] += real * x[0, 400:500, 1]
    if line_noise is not None:
        add_line_noise(rng, regions, **line_noise)
    windows = windowed_cca(
        x, y, 100, remove_line_noise=remove_line_noise, n_resamples=39, random_state=rng, n_jobs=1
    ).windows
    return [windows["p"].min() <= 0.05, np.nan][:: -1 if real else 1]


ROWS = [
    (f"Granger: {label}", partial(run_granger_study, **design), 1)
    for label, design in {
        "two unrelated regions of 3 channels, 300 samples": {"link": 0},
        "one drives the other": {},
        "the same, AR(0.97)": {"ar_coefficients": (0.97,)},
        "the same, a rhythm": {"ar_coefficients": (1.6, -0.9)},
        "the same, 60 samples": {"n": 60},
        "the same, with shared noise and shared bursts": {"bursts": True, "shared_noise": 1.0},
        "the same, 100 trials of 20, shared noise": {"n": 20, "trials": 100, "shared_noise": 1.0},
        "a chain of 5 regions": {"region_count": 5},
    }.items()
]
ROWS += [
    ("Windows of 100 in 1,000: AR(0.5)", run_windowed_study, 0.6),
    ("Windows: AR(0.97)", partial(run_windowed_study, ar_coefficients=(0.97,)), 0.6),
    ("Windows: a rhythm", partial(run_windowed_study, ar_coefficients=(1.6, -0.9)), 0.6),
    ("Windows: shared bursts", partial(run_windowed_study, bursts=True), 0.6),
    ("Windows: AR(0.5), coupled in one", partial(run_windowed_study, real=1), 0.2),
    (
        "Windows: line noise",
        partial(run_windowed_study, line_noise={"amplitude": 3, "drift": 1}),
        0.5,
    ),
    (
        "Windows: line noise, coupled in one",
        partial(run_windowed_study, real=1, line_noise={"amplitude": 3, "drift": 1}),
        0.2,
    ),
]
ROWS += [
    (
        f"Granger: {label}",
        partial(run_granger_study, **{"n": 1_000, "link": 0.25} | design),
        study_fraction,
    )
    for label, study_fraction, design in [
        ("1,000 samples, no line noise", 0.5, {}),
        ("weak line noise", 0.5, {"line_noise": {"amplitude": 0.3}}),
        (
            "strong drifting line noise with aliased harmonics",
            0.5,
            {"line_noise": {"amplitude": 10, "frequency": 0.24, "harmonic_count": 3, "drift": 1}},
        ),
        (
            "line noise in one channel of each region",
            0.5,
            {"line_noise": {"frequency": 0.05, "channel_count": 1}},
        ),
        ("line noise in 200 samples", 2, {"n": 200, "link": 0.4, "line_noise": {}}),
        (
            "line noise in 40 trials of 50, shared noise",
            0.5,
            {"n": 50, "trials": 40, "shared_noise": 1.0, "line_noise": {}},
        ),
        (
            "a coupled rhythm with poles at 0.98",
            0.5,
            {"link": 0.1, "ar_coefficients": (1.05, -0.96)},
        ),
        ("an evoked response, 20 trials of 50", 0.5, {"n": 50, "trials": 20, "evoked": 3.0}),
    ]
]

if __name__ == "__main__":
    print_rates(
        __doc__,
        "benchmarks.calibration.time_series.coupling",
        ["False positives, %", "Detections, %"],
        1_000,
    )
