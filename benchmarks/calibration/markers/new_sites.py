"""Markers applied at a site that was not in the derivation sample.

Run with `python -m benchmarks.calibration.markers.new_sites`.
"""

from functools import partial

import numpy as np
import pandas as pd

import covary
from benchmarks.calibration.runner import print_rates
from covary.markers.results import score_cohort

FEATURE_COUNT, TEST_COUNT = 100, 200


def simulate_cohort(rng, disease, is_patient, sites, shifts, tail_dof=None, visit_count=1):
    """Return scans with unit noise, a disease pattern, an age effect and each site's shift."""
    shape = (len(is_patient), FEATURE_COUNT)
    noise = rng.normal(size=shape)
    if tail_dof:
        noise *= np.sqrt((tail_dof - 2) / rng.chisquare(tail_dof, (len(noise), 1)))
    age = rng.normal(size=len(noise))
    scans = 50 + noise + np.outer(is_patient, disease) + np.outer(age, shifts[-1]) + shifts[sites]
    subjects = np.arange(len(noise)).repeat(visit_count)
    scans = scans[subjects] + 0.3 * rng.normal(size=(len(subjects), FEATURE_COUNT))
    confounds = pd.DataFrame({"age": age, "site": sites.astype(str)}).iloc[subjects]
    return scans, confounds.reset_index(drop=True), subjects


def measure_new_site(rng, control_count, shift=1.0, marker=None, **design):
    """Return the specificity and sensitivity without and with recentring, and the reported one."""
    disease = rng.normal(0, 0.35, FEATURE_COUNT)
    shifts = rng.normal(size=(4, FEATURE_COUNT)) * np.array([[shift], [shift], [shift], [0.3]])
    is_patient = np.arange(80) % 2
    scans, confounds, subjects = simulate_cohort(
        rng, disease, is_patient, np.arange(80) // 40, shifts, **design
    )
    marker = marker or covary.PatternMarker(n_bootstraps=0, n_permutations=0, n_jobs=1)
    marker.fit(
        covary.Views(
            {"scans": scans}, labels=is_patient[subjects], confounds=confounds, groups=subjects
        )
    )
    is_patient = np.repeat([0, 0, 1], [control_count, TEST_COUNT, TEST_COUNT])
    scans, confounds, subjects = simulate_cohort(
        rng, disease, is_patient, np.full(len(is_patient), 2), shifts, **design
    )
    is_labeled, truth = subjects < control_count, is_patient[subjects]
    build_views = partial(covary.Views, {"scans": scans}, confounds=confounds, groups=subjects)
    uncentered = marker.predict_from_scores(marker.subject_scores(build_views()).to_numpy())
    scored = score_cohort(marker, build_views(labels=np.where(is_labeled, 0, np.nan)))
    rates = [
        np.mean(predicted[~is_labeled & (truth == label)] == label)
        for predicted in (uncentered, scored.table["predicted"].to_numpy())
        for label in (0, 1)
    ]
    estimate, low, high = scored.measures.set_index("measure").loc["specificity"]
    is_covered = np.nan if np.isnan(low) else low <= rates[2] <= high
    return [
        rates[0],
        rates[0] < 0.8,
        rates[1],
        rates[2],
        rates[2] < 0.8,
        rates[3],
        estimate,
        is_covered,
    ]


ROWS = [
    (label, partial(measure_new_site, **design), 1)
    for label, design in {
        "5 controls": {"control_count": 5},
        "20 controls": {"control_count": 20},
        "20 controls, no site shift": {"control_count": 20, "shift": 0},
        "5 controls, heavy tails": {"control_count": 5, "tail_dof": 3},
        "5 controls, 2 scans of each person": {"control_count": 5, "visit_count": 2},
        "10 controls, best feature": {"control_count": 10, "marker": covary.UnivariateMarker()},
    }.items()
]

if __name__ == "__main__":
    headings = ["Uncentred: specificity", "Sites below 80%", "Sensitivity"]
    headings += ["Recentred: specificity", "Sites below 80%", "Sensitivity"]
    headings += ["Reported specificity", "Coverage"]
    print_rates(__doc__, "benchmarks.calibration.markers.new_sites", headings, 300)
