"""Coverage of the 95% interval of a pattern marker's AUC.

The true value is the AUC of the fitted marker in 2,000 new subjects. Run with
`python -m benchmarks.calibration.markers.auc_coverage`.
"""

import argparse
import warnings

import numpy as np
from sklearn.metrics import roc_auc_score

import covary

DESIGNS = {
    "No effect": (60, 1, 0.0),
    "Weak effect": (60, 1, 0.2),
    "Strong effect": (60, 1, 0.5),
    "Weak effect, 200 subjects": (200, 1, 0.2),
    "Weak effect, two scans each": (60, 2, 0.2),
}
"""The number of subjects, the scans of each, and the shift of half of the 30 features."""


def simulate_scans(rng, subject_count, scan_count, effect):
    subjects = np.repeat(np.arange(subject_count), scan_count)
    labels = (subjects % 5 < 2).astype(int)
    scans = rng.normal(size=(subject_count, 30))[subjects]
    scans += rng.normal(0, 0.3, scans.shape)
    scans[:, :15] += effect * labels[:, None]
    return covary.Views({"scans": scans}, labels=labels, groups=subjects), labels


def measure_coverage(rng, design):
    """Return the true AUC, and whether the left-out and the new-cohort intervals contain it."""
    marker = covary.PatternMarker(n_bootstraps=0, n_permutations=0, n_jobs=1)
    marker.fit(simulate_scans(rng, *design)[0])
    population, labels = simulate_scans(rng, 2_000, 1, design[2])
    auc = roc_auc_score(labels, marker.subject_scores(population))
    results = marker.roc_, covary.roc_curve(marker, simulate_scans(rng, *design)[0])
    return auc, *(result.low <= auc <= result.high for result in results)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--studies", type=int, default=500)
    study_count = parser.parse_args().studies
    warnings.simplefilter("ignore")
    print("| Design | True AUC | Left-out scores | New cohort |\n|---|---|---|---|")
    for index, (label, design) in enumerate(DESIGNS.items()):
        rngs = np.random.default_rng([24, index]).spawn(study_count)
        auc, left_out, new = np.mean([measure_coverage(rng, design) for rng in rngs], axis=0)
        print(f"| {label} | {auc:.2f} | {left_out:.1%} | {new:.1%} |", flush=True)


if __name__ == "__main__":
    main()
