"""False-positive rates and power of kernel, temporal, deep and stochastic CCA.

Run with `python -m benchmarks.calibration.nonlinear`.
"""

from functools import partial

import numpy as np
from scipy.signal import lfilter

import covary
from benchmarks.calibration.runner import print_rates
from benchmarks.designs import missing_values  # noqa: F401 (the import registers its designs)
from benchmarks.designs.two_views import DESIGNS, add_confound_effects, build_views, draw_noise


def simulate_quadratic(rng):
    x, y = draw_noise(rng, 100, 5, 3)
    y[:, 0] += x[:, 0] ** 2
    return build_views(x, y)


def simulate_confounded(rng, n=120, has_mode=False):
    z, (x, y) = rng.standard_normal((n, 20)), draw_noise(rng, n, 5, 3)
    y[:, 0] += has_mode * x[:, 0] ** 2
    return build_views(*add_confound_effects(rng, z, x, y), confounds=z)


def simulate_heteroscedastic(rng, count=5, pairs=False):
    """Return unrelated views whose noise level depends on the last of `count` confounds."""
    z = rng.standard_normal((200, count))
    x, y = rng.standard_normal((2, 200, 4)) * np.exp(z[:, -1:] / 2)
    return build_views(x, y, confounds=z, groups=np.arange(200) // 2 if pairs else None)


def simulate_scanners(rng):
    site, scanner = rng.integers(20, size=200), rng.integers(4, size=200)
    x, y = rng.standard_normal((2, 200, 4)) * (1 + scanner[:, None] / 2)
    return build_views(x, y, confounds=np.column_stack([site, scanner]).astype(str))


def simulate_low_frequency_noise(rng, runs=1, drift=False):
    """Return unrelated views of white noise plus AR(0.99) noise, or plus a linear `drift`."""
    trends = lfilter([1], [1, -0.99], rng.standard_normal((2, 1_000, 4)), axis=1)[:, 400:] / 3
    trends = np.linspace(0, 1, 600)[:, None] * rng.standard_normal((2, 1, 4)) if drift else trends
    x, y = trends + rng.standard_normal((2, 600, 4))
    return build_views(x, y, groups=np.arange(600) * runs // 600 if runs > 1 else None)


def build_series_simulator(ar_coefficient, n=300, runs=1, drift=False, delay=None):
    """Return a function of `rng` that simulates two AR(1) views, related only if `delay` is set."""

    def simulate_series(rng):
        x, y = (
            lfilter([1], [1, -ar_coefficient], innovations, axis=0)[200:]
            for innovations in draw_noise(rng, n + 200, 4, 3)
        )
        run, time = np.arange(n) * runs // n, np.linspace(-1, 1, n)
        y[:, 0] += 0 if delay is None else np.roll(x[:, 0], delay) / 2
        x, y = (
            t + drift * np.outer(5 * time, rng.random(t.shape[1])) + 3 * rng.random((runs, 1))[run]
            for t in (x, y)
        )
        return build_views(
            x, y, groups=run if runs > 1 else None, confounds=time if drift else None
        )

    return simulate_series


KERNEL, TEMPORAL = covary.KernelCCA(prepare=covary.Prepare("impute")), covary.TemporalKernelCCA()
DESIGN_KEYS = ["plain", "many_confounds", "site_variance", "age_variance", "families_in_sites"]
DESIGN_KEYS += ["zero_inflated", "shared_gaps", "one_wide"]
ROWS = [
    (f"Kernel: {DESIGNS[name].label}", KERNEL, DESIGNS[name].simulate, 1) for name in DESIGN_KEYS
]
ROWS += [
    ("Kernel: one of 5 confounds drives the noise, n = 200", KERNEL, simulate_heteroscedastic, 0.5),
    (
        "Kernel: one of 10 confounds drives the noise",
        KERNEL,
        partial(simulate_heteroscedastic, count=10),
        0.5,
    ),
    (
        "Kernel: one confound drives the noise, within groups of 2",
        KERNEL,
        partial(simulate_heteroscedastic, count=1, pairs=True),
        0.5,
    ),
    ("Kernel: 20 sites, and 4 scanners with their own noise", KERNEL, simulate_scanners, 0.5),
    ("Kernel, power: a quadratic association, n = 100", KERNEL, simulate_quadratic, 1),
    (
        "Kernel, power: the same, 20 confounds, n = 120",
        KERNEL,
        partial(simulate_confounded, has_mode=True),
        1,
    ),
    (
        "Deep: 20 confounds, n = 120",
        covary.DeepCCA(hidden=[16], patience=3),
        simulate_confounded,
        0.5,
    ),
    ("Temporal: AR(0.5), 300 rows", TEMPORAL, build_series_simulator(0.5), 1),
    ("Temporal: AR(0.9), 300 rows", TEMPORAL, build_series_simulator(0.9), 1),
    ("Temporal: AR(0.98), 300 rows", TEMPORAL, build_series_simulator(0.98), 1),
    (
        "Temporal: AR(0.9), 4 runs of 100 with their own means",
        TEMPORAL,
        build_series_simulator(0.9, 400, 4),
        1,
    ),
    (
        "Temporal: AR(0.9), a drift that is removed",
        TEMPORAL,
        build_series_simulator(0.9, drift=True),
        1,
    ),
    (
        "Temporal, rbf: AR(0.9), 150 rows",
        covary.TemporalKernelCCA(lags=1, kernel="rbf"),
        build_series_simulator(0.9, 150),
        1,
    ),
    ("Temporal: AR(0.99) and white noise, 600 rows", TEMPORAL, simulate_low_frequency_noise, 1),
    ("Temporal: the same in 4 runs", TEMPORAL, partial(simulate_low_frequency_noise, runs=4), 1),
    (
        "Temporal: white noise and a drift that is not removed",
        TEMPORAL,
        partial(simulate_low_frequency_noise, drift=True),
        1,
    ),
    ("Temporal, power: AR(0.5), a delay of 2", TEMPORAL, build_series_simulator(0.5, delay=2), 1),
    (
        "Stochastic: 20 confounds, n = 60",
        covary.StochasticCCA(),
        DESIGNS["many_confounds"].simulate,
        1,
    ),
    (
        "Deep: sites with unequal noise",
        covary.DeepCCA(hidden=[16], patience=3),
        DESIGNS["site_variance"].simulate,
        0.5,
    ),
]


def is_significant(model, simulate, rng):
    test = covary.permutation_test(model, simulate(rng), n_resamples=39, random_state=rng, n_jobs=1)
    return test.p_values[0] <= 0.05


ROWS = [
    (label, partial(is_significant, model, draw), study_fraction)
    for label, model, draw, study_fraction in ROWS
]

if __name__ == "__main__":
    print_rates(__doc__, "benchmarks.calibration.nonlinear", ["Significant, %"], 600)
