"""Markers with confounds, families and missing values.

Run with `python -m benchmarks.calibration.markers.adjusted`.
"""

import argparse
import warnings

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

import covary

FEATURE_COUNT, NEW_CONTROL_COUNT = 100, 200
STUDIES = {
    "Patients 1 SD older, 2 sites": {"sites": 2},
    "The same, 8 sites": {"sites": 8},
    "2 sites, 12 patients 1.5 times as noisy as 50 controls": {
        "sites": 2,
        "sizes": (50, 12),
        "patient_scale": 1.5,
    },
    "1 to 3 scans of each person": {"max_scan_count": 3},
    "Pairs of a patient and a control": {"is_paired": True},
    "10% of values missing": {"missing_fraction": 0.1},
    'The same, with `missing="pairwise"`': {"missing_fraction": 0.1, "missing": "pairwise"},
    "2 sites, 1 to 3 scans, and missing values": {
        "sites": 2,
        "max_scan_count": 3,
        "missing_fraction": 0.1,
    },
}


def simulate_cohort(
    rng,
    patterns,
    sizes,
    effect,
    sites=0,
    max_scan_count=1,
    is_paired=False,
    patient_scale=1.0,
    missing_fraction=0.0,
):
    """Return labelled scans, which are correlated within a person or, if `is_paired`, a pair."""
    label = np.repeat([0, 1], sizes)
    person = np.repeat(np.arange(len(label)), rng.integers(1, max_scan_count + 1, len(label)))
    group, label = person % sizes[0] if is_paired else person, label[person]

    def draw_variation(count):
        return rng.normal(size=(count, 5)) @ patterns[:5] + rng.normal(size=(count, FEATURE_COUNT))

    scans = (draw_variation(sum(sizes))[group] + 0.5 * draw_variation(len(group))) * (
        patient_scale**label
    )[:, None]
    scans += effect * np.outer(label, patterns[0])
    confounds = None
    if sites:
        age, site = rng.normal(size=sum(sizes))[person] + label, rng.integers(0, sites, sum(sizes))
        scans += 2 * np.outer(age, patterns[5]) + 2 * patterns[6 + site[group]]
        confounds = pd.DataFrame({"age": age, "site": site[group].astype(str)})
    scans[rng.random(scans.shape) < missing_fraction] = np.nan
    return covary.Views({"scans": 50 + scans}, labels=label, confounds=confounds, groups=group)


def run_study(name, study_index):
    """Return the test's outcome under the null, and the specificities with a disease effect."""
    rng, design = np.random.default_rng([8, study_index]), {"sizes": (40, 40), **STUDIES[name]}
    missing, patterns = design.pop("missing", "impute"), rng.normal(0, 0.5, (14, FEATURE_COUNT))
    pattern = covary.PatternMarker(missing=missing, n_bootstraps=0, n_permutations=199, n_jobs=1)
    with warnings.catch_warnings(action="ignore"):
        null_data = simulate_cohort(rng, patterns, effect=0, **design)
        outcomes = {"False positives": pattern.fit(null_data).p_value_ <= 0.05}
        settings = {"n_resamples": 2, "random_state": rng, "n_jobs": 1, "missing": missing}
        if min(design["sizes"]) >= 40:
            outcomes["AUC without a disease effect"] = (
                covary.compare_markers(null_data, **settings).simulations["auc"].mean()
            )
        data = simulate_cohort(rng, patterns, effect=1.5, **design)
        new_controls = simulate_cohort(
            rng, patterns, effect=0, **design | {"sizes": (NEW_CONTROL_COUNT, 0)}
        )
        for marker_name, marker in (
            ("pattern", pattern),
            ("best feature", covary.UnivariateMarker(missing=missing)),
        ):
            outcomes[f"Specificity, {marker_name}"] = np.mean(
                marker.fit(data).predict(new_controls) == 0
            )
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulations", type=int, default=1_000)
    study_count = parser.parse_args().simulations
    rows = {
        name: pd.DataFrame(
            Parallel(-1)(delayed(run_study)(name, n) for n in range(study_count))
        ).mean()
        for name in STUDIES
    }
    print(pd.DataFrame(rows).T.round(3).to_string())


if __name__ == "__main__":
    main()
