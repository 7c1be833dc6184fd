"""The permutation test after ComBat, and the coverage of the pooled leave-one-site-out interval.

Run with `python -m benchmarks.calibration.sites`.
"""

from functools import partial

import numpy as np

import covary
from benchmarks.calibration.runner import print_rates
from benchmarks.designs.sites import simulate_sites

SMALL_SITES, UNEQUAL_SITES = (8,) * 12, (6, 10, 24, 60)


def run_permutation_test(model, sizes, correlation, rng, harmonize="site", missing_fraction=0):
    """Return whether the first mode is significant."""
    data = simulate_sites(sizes, (10, 4), correlation, rng, missing_fraction=missing_fraction)
    prepare = covary.Prepare("impute" if missing_fraction else "error", harmonize=harmonize)
    options = {"n_resamples": 199, "random_state": rng, "n_jobs": 1}
    return covary.permutation_test(model(1, prepare=prepare), data, **options).p_values[0] <= 0.05


def measure_coverage(model, site_count, widths, correlation, heterogeneity, rng):
    """Return whether the interval contains the full fit's correlation at a typical new site."""
    sizes = rng.integers(10, 60, site_count)
    data = simulate_sites(sizes, widths, correlation, rng, heterogeneity, scale_deviation=0)
    model = model(1, prepare=covary.Prepare(expand_confounds=False))
    pooled = covary.holdout(model, data, leave_out="site", n_jobs=1).pooled.iloc[0]
    # Within a site all features have variance 1, and the mode is spread evenly over them.
    views, expected = model.fit(data).fitted_views_, correlation
    for name, view in views.items():
        weights = model.weights_[name][1].to_numpy() * view.scale_factors
        expected *= weights.sum() / np.sqrt(len(weights) * weights @ weights)
    return pooled["r_pooled_low"] <= expected <= pooled["r_pooled_high"]


def list_test_rows(label, model, sizes, **options):
    """Return the rows of false positives and of power."""
    run_test = partial(run_permutation_test, model, sizes, **options)
    return [(label, partial(run_test, 0), 1), (f"Power: {label}", partial(run_test, 0.55), 0.1)]


ROWS = [
    *list_test_rows("ComBat, CCA, 4 sites of 6 to 60", covary.CCA, UNEQUAL_SITES),
    *list_test_rows(
        "ComBat, PLS, 12 sites of 8, 5% missing", covary.PLS, SMALL_SITES, missing_fraction=0.05
    ),
    list_test_rows("No ComBat, CCA, 4 sites of 6 to 60", covary.CCA, UNEQUAL_SITES, harmonize=None)[
        1
    ],
    *(
        (f"Coverage: {label}", partial(measure_coverage, *design), 0.25)
        for label, design in {
            "CCA, 15 sites, no association": (covary.CCA, 15, (12, 6), 0, 0),
            "PLS, 15 sites, 30 x 8 features, r = 0.3": (covary.PLS, 15, (30, 8), 0.3, 0),
            "CCA, 6 sites, r = 0.5 that differs by site": (covary.CCA, 6, (6, 4), 0.5, 0.2),
        }.items()
    ),
]

if __name__ == "__main__":
    print_rates(__doc__, "benchmarks.calibration.sites", ["Rate"], 2_000)
