"""False-positive rates and power of the split-sample rank test, and of cross-validated ridge CCA.

Run with `python -m benchmarks.calibration.later_modes`.
"""

from functools import partial

import numpy as np
import pandas as pd

import covary
from benchmarks.calibration.runner import print_rates
from covary.fitting.arrangement import arrange_data
from covary.nulls.distribution import ALPHA
from covary.nulls.statistics.split_rank import run_split_rank_test

SUBJECT_COUNT, FAMILY_SIZE, SITE_COUNT = 150, 3, 5
FEATURE_COUNTS = {"X": 16, "Y": 10, "Z": 8}
LOADINGS = (1.4, 0.9)
"""Of each true mode, on three features of its own in every view."""
PREPARE = covary.Prepare(expand_confounds=False)


def simulate_views(rng, has_families, view_count, mode_count):
    """Return views with `mode_count` true modes, and with one private factor each.

    With `has_families`, relatives share half of all variance, the families are nested in sites, and
    age changes the mean and the noise level of every view.
    """
    families = np.arange(SUBJECT_COUNT) // FAMILY_SIZE

    def draw_values(width):
        values = rng.standard_normal((SUBJECT_COUNT, width))
        if not has_families:
            return values
        return (values + rng.standard_normal((families[-1] + 1, width))[families]) / np.sqrt(2)

    latents, age, tables = draw_values(mode_count), rng.standard_normal((SUBJECT_COUNT, 1)), {}
    for view, width in list(FEATURE_COUNTS.items())[:view_count]:
        table = draw_values(width) + draw_values(1) * rng.normal(0, 0.6, width)
        if has_families:
            table = table * np.exp(0.4 * age) + age * rng.standard_normal(width)
            table += rng.standard_normal((SITE_COUNT, width))[families % SITE_COUNT]
        for mode in range(mode_count):
            table[:, 3 * mode : 3 * mode + 3] += LOADINGS[mode] * latents[:, [mode]]
        tables[view] = table
    if not has_families:
        return covary.Views(tables)
    confounds = pd.DataFrame({"age": age[:, 0], "site": pd.Categorical(families % SITE_COUNT)})
    return covary.Views(tables, confounds=confounds, groups=families)


def run_rank_test(model, view_count, has_families, rng):
    """Return whether mode 3 and mode 2 are significant, without the correction that raises p."""
    data = arrange_data(model, simulate_views(rng, has_families, view_count, 2), "flip")
    p_values = run_split_rank_test(model, data, 3, int(rng.integers(2**32)), 1).p_values
    return p_values[2] < ALPHA, p_values[1] < ALPHA


def run_ridge_test(has_families, mode_count, rng):
    """Return whether the first false mode, and the last true mode, are significant."""
    model = covary.RidgeCCA(mode_count + 1, prepare=PREPARE)
    data, seed = simulate_views(rng, has_families, 2, mode_count), int(rng.integers(2**32))
    test = covary.permutation_test(model, data, n_resamples=99, random_state=seed, n_jobs=1)
    is_significant = test.p_values <= ALPHA
    return is_significant[-1], is_significant[-2] if mode_count else np.nan


DESIGNS = {"independent subjects": False, "unequal noise and families": True}
RANK_MODELS = {
    "SparseCCA": (covary.SparseCCA(3, starts=1, prepare=PREPARE), 2),
    "Shrunk MultisetCCA": (covary.MultisetCCA(3, shrinkage=0.5, starts=1, prepare=PREPARE), 3),
}
ROWS = [
    (
        f"{name}, two modes, {design}",
        partial(run_rank_test, *model, has_families),
        1 if has_families else 0.2,
    )
    for name, model in RANK_MODELS.items()
    for design, has_families in DESIGNS.items()
] + [
    (
        f"RidgeCCA, {label}, {design}",
        partial(run_ridge_test, has_families, count),
        1 if has_families else 0.2,
    )
    for label, count in {"no mode": 0, "two modes": 2}.items()
    for design, has_families in DESIGNS.items()
]

if __name__ == "__main__":
    columns = ["False positives", "Power for mode 2"]
    print_rates(__doc__, "benchmarks.calibration.later_modes", columns, 2_000)
