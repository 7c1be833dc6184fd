"""False positives and power of `compare_groups` and `outcome_test`.

Run with `python -m benchmarks.calibration.subgroups`. The last column is the coverage of the
interval of the smaller group's held-out r, or of the outcomes' partial correlations.
"""

from functools import partial

import numpy as np

import covary
from benchmarks.calibration.runner import print_rates
from benchmarks.designs.subgroups import (
    OTHER_WEIGHTS,
    WEIGHTS,
    WIDE_WEIGHTS,
    build_covariance,
    simulate_groups,
    simulate_outcomes,
)

OPTIONS = {"n_resamples": 199, "n_jobs": 1}
PREPARE = covary.Prepare(expand_confounds=False)


def run_comparison(
    model,
    rng,
    correlations=(0.6, 0.6),
    weights=(WEIGHTS, WEIGHTS),
    sizes=(60, 140),
    family_size=1,
    n_splits=0,
):
    """Return whether strength, pattern and any feature differ, and whether the interval covers."""
    covariances = [
        build_covariance(weights[0], correlations[0], 0.4),
        build_covariance(weights[1], correlations[1], 0.0),
    ]
    data = simulate_groups(sizes, covariances, rng, family_size)
    data.is_row_order_checked = True
    result = covary.compare_groups(
        model(1, prepare=PREPARE), data, n_splits=n_splits, random_state=rng, **OPTIONS
    )
    feature_p = min(np.nanmin(p) for p in result.feature_p_values.values())
    p_values = result.p_values["strength"][0], result.p_values["pattern"][0], feature_p
    x, y = (table.to_numpy()[:, 0] for table in result.weights["0"].values())
    projection = np.column_stack([np.append(x, 0 * y), np.append(0 * x, y)])
    variates = projection.T @ covariances[0] @ projection
    expected = variates[0, 1] / np.sqrt(variates[0, 0] * variates[1, 1])
    low, high = result.correlations[["r_holdout_low", "r_holdout_high"]].iloc[0]
    return *(p <= 0.05 for p in p_values), np.nan, low <= expected <= high if n_splits else np.nan


def run_outcome_test(model, family_size, effect, rng):
    """Return whether any score relates to any outcome, and the coverage of a zero correlation."""
    data, outcomes = simulate_outcomes(120, effect, rng, family_size)
    data.is_row_order_checked = True
    table = covary.outcome_test(
        model(1, prepare=PREPARE), data, outcomes, random_state=rng, **OPTIONS
    ).table
    coverage = np.nan if effect else np.mean(table["r_low"] * table["r_high"] < 0)
    return np.nan, np.nan, np.nan, table["p"].min() <= 0.05, coverage


DESIGNS = {
    "equal modes": ({}, 1),
    "only the pattern differs": (
        {"weights": (WEIGHTS, OTHER_WEIGHTS), "correlations": (0.7, 0.7)},
        1,
    ),
    "only the strength differs": ({"correlations": (0.4, 0.7), "n_splits": 20}, 0.05),
    "no mode, 32 features": (
        {
            "weights": [WIDE_WEIGHTS] * 2,
            "correlations": (0, 0),
            "sizes": (100, 200),
            "n_splits": 20,
        },
        0.05,
    ),
    "equal modes, 32 features": (
        {"weights": [WIDE_WEIGHTS] * 2, "correlations": (0.8, 0.8), "sizes": (100, 200)},
        0.05,
    ),
    "equal modes, sibling pairs": ({"family_size": 2}, 0.05),
}
OUTCOME_DESIGNS = {"PLS, sibling pairs": (covary.PLS, 2), "CCA": (covary.CCA, 1)}
ROWS = [
    *(
        (f"{model.__name__}, {label}", partial(run_comparison, model, **settings), fraction)
        for label, (settings, fraction) in DESIGNS.items()
        for model in (covary.PLS, covary.CCA)
    ),
    *(
        (f"{name}, {label}", partial(run_outcome_test, *design, effect), fraction)
        for label, effect, fraction in (
            ("unrelated outcomes", 0, 1),
            ("one related outcome", 0.5, 0.05),
        )
        for name, design in OUTCOME_DESIGNS.items()
    ),
]

if __name__ == "__main__":
    columns = ["Strength", "Pattern", "Any feature", "Any outcome", "Coverage"]
    print_rates(__doc__, "benchmarks.calibration.subgroups", columns, 2_000)
