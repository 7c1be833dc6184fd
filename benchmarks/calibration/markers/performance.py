"""False-positive rates of markers and mean-centred PLS, and the accuracy of markers.

Run with `python -m benchmarks.calibration.markers.performance`.
"""

import argparse
import warnings

import numpy as np
import pandas as pd
from joblib import Parallel, delayed

import covary
from benchmarks.designs.scans import simulate_marker_study

# For each label, the arguments of the simulator and of `compare_markers`.
STUDIES = {
    "The defaults": ({}, {}),
    "AIC, SSM scaling": ({}, {"n_components": "aic", "scaling": "ssm"}),
    "Heavy tails (t, 3 df)": ({"tail_dof": 3}, {}),
    "No disease effect": ({"effect": 0}, {}),
    "60 + 60 in the derivation sample": ({}, {"n_derivation": 60}),
    "10 + 10 in the derivation sample": ({}, {"n_derivation": 10}),
    "10 + 10, heavy tails": ({"tail_dof": 3}, {"n_derivation": 10}),
    "The published threshold": ({}, {"threshold": "published"}),
}


def run_comparison(name, study_index):
    rng, (scan_settings, settings) = np.random.default_rng([6, study_index]), STUDIES[name]
    with warnings.catch_warnings(action="ignore"):
        study = simulate_marker_study(rng, **scan_settings)
        return covary.compare_markers(
            *study, n_resamples=10, random_state=rng, n_jobs=1, **settings
        ).to_frame()


def compute_pattern_p_value(rng, n_components, sizes=(20, 20), noise_scale=1.0):
    marker = covary.PatternMarker(n_components, n_bootstraps=0, n_permutations=199, n_jobs=1)
    scans, label = simulate_marker_study(rng, *sizes, 300, effect=0, noise_scale=noise_scale)
    return marker.fit(scans, label).p_value_


def compute_design_p_value(
    rng,
    sizes,
    is_repeated=False,
    noise_scale=1.0,
    effect=0.0,
    is_group_removed=False,
    task_effect=0.0,
):
    """Return the smallest p-value after the real modes. `effect` shifts the first group."""
    group = np.repeat(np.arange(len(sizes)), sizes)
    person = np.repeat(np.arange(len(group)), 1 + is_repeated)
    people = pd.DataFrame({"group": group[person].astype(str)})
    if is_repeated:
        people["task"] = np.tile(["go", "rest"], len(group))
    subject_means = rng.standard_normal((len(group), 300)) + rng.standard_normal((len(group), 1))
    scans = subject_means[person] + rng.standard_normal((len(person), 300))
    is_first_group = group[person] == 0
    scans[is_first_group] = noise_scale * scans[is_first_group] + effect * rng.standard_normal(300)
    if task_effect:  # far smaller than the differences between people
        scans += 3 * rng.standard_normal((len(group), 300))[person]
        scans[::2] += task_effect * rng.standard_normal(300)
    data = covary.Views(
        {"scans": scans, "design": covary.cells(people)},
        groups=person if is_repeated else None,
        confounds=people[["group"]] if is_group_removed else None,
    )
    result = covary.permutation_test(
        covary.MeanCenteredPLS(), data, n_resamples=199, random_state=rng, n_jobs=1
    )
    return np.sort(result.p_values)[int(bool(effect or task_effect) and not is_group_removed)]


NULL_DESIGNS = {
    "Pattern marker, 5 components": (compute_pattern_p_value, {"n_components": 5}),
    "Pattern marker, AIC": (compute_pattern_p_value, {"n_components": "aic"}),
    "The same, 12 patients who vary 1.5 times as much as 50 controls": (
        compute_pattern_p_value,
        {"n_components": "aic", "sizes": (50, 12), "noise_scale": 1.5},
    ),
    "Mean-centred PLS, groups of 15, 25 and 40": (compute_design_p_value, {"sizes": [15, 25, 40]}),
    "The same, mode 2 after a real mode": (
        compute_design_p_value,
        {"sizes": [15, 25, 40], "effect": 0.7},
    ),
    "The same, the smallest group 1.5 times as noisy": (
        compute_design_p_value,
        {"sizes": [15, 25, 40], "noise_scale": 1.5},
    ),
    "Groups of 8, 20 and 40, the first 3 times as noisy; mode 2": (
        compute_design_p_value,
        {"sizes": [8, 20, 40], "noise_scale": 3, "effect": 3},
    ),
    "One group of 20, two conditions": (
        compute_design_p_value,
        {"sizes": [20], "is_repeated": True},
    ),
    "Groups of 15 and 25, two conditions": (
        compute_design_p_value,
        {"sizes": [15, 25], "is_repeated": True},
    ),
    "The same, mode 2 after a group effect": (
        compute_design_p_value,
        {"sizes": [15, 25], "is_repeated": True, "effect": 0.7},
    ),
    "The same, mode 2 after a small effect of the conditions": (
        compute_design_p_value,
        {"sizes": [15, 25], "is_repeated": True, "task_effect": 0.8},
    ),
    "The same, with a group effect that is removed": (
        compute_design_p_value,
        {"sizes": [15, 25], "is_repeated": True, "effect": 0.7, "is_group_removed": True},
    ),
}


def measure_false_positive_rate(name, study_count):
    test, options = NULL_DESIGNS[name]
    with warnings.catch_warnings(action="ignore"):
        p_values = [test(np.random.default_rng([7, n]), **options) for n in range(study_count)]
    return np.mean(np.less_equal(p_values, 0.05))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulations", type=int, default=2_000)
    study_count = parser.parse_args().simulations
    print("| Design | False positives, % |\n|---|---|")
    rates = Parallel(-1, return_as="generator")(
        delayed(measure_false_positive_rate)(n, study_count) for n in NULL_DESIGNS
    )
    for name, rate in zip(NULL_DESIGNS, rates, strict=True):
        print(f"| {name} | {100 * rate:.1f} |", flush=True)
    print("\n| Study | AUC | Sensitivity | Specificity | Error rate |\n" + "|---" * 5 + "|")
    for name in STUDIES:
        comparisons = Parallel(-1)(
            delayed(run_comparison)(name, study_index) for study_index in range(study_count // 5)
        )
        means = pd.concat(comparisons).groupby("marker", sort=False).mean()
        cells = (
            "{:.3f} / {:.3f}".format(*means[key])
            for key in ("auc", "sensitivity", "specificity", "error")
        )
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
