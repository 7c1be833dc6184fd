"""Fuse two wide modalities in three ways: python examples/two_modalities.py.

It follows the worked example of "A technical review of canonical correlation analysis for
neuroscience applications", on simulated scans: 2,000 voxels of function and 3,000 of structure in
40 patients and 40 controls. The disease shifts 100 voxels of each.
"""

import numpy as np
import pandas as pd
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression

import covary

SIGNAL_VOXEL_COUNT = 100
METHODS = {
    "PCA + CCA": covary.CCA(1, prepare=covary.Prepare(pca=5)),
    "Sparse PCA + CCA": covary.CCA(1, prepare=covary.Prepare(pca=5, pca_l1_bound=0.2)),
    "Sparse CCA": covary.SparseCCA(l1_bound=0.2),
}


def simulate_scans(seed=0):
    rng, is_patient = np.random.default_rng(seed), np.arange(80) % 2
    severity, views = 2 * is_patient + 0.5 * rng.standard_normal(80), {}
    for name, voxels in (("function", 2_000), ("structure", 3_000)):
        scans = rng.standard_normal((80, voxels))
        scans += rng.standard_normal((80, 3)) @ rng.normal(0, 0.15, (3, voxels))  # private factors
        scans[:, :SIGNAL_VOXEL_COUNT] += 0.4 * (severity + 0.5 * rng.standard_normal(80))[:, None]
        views[name] = scans
    return covary.Views(views, labels=is_patient)


def compute_accuracy(model, data):
    """Return the cross-validated accuracy of a classifier on each modality's variate."""
    labels, correct_counts = data.labels.to_numpy().ravel(), dict.fromkeys(data.names, 0)
    for train, test in data.splitter(10).split():
        for view, scores in clone(model).fit(data[train]).variates(data).items():
            classifier = LogisticRegression().fit(scores.iloc[train], labels[train])
            correct_counts[view] += np.sum(classifier.predict(scores.iloc[test]) == labels[test])
    return {f"accuracy, {view}": count / len(data) for view, count in correct_counts.items()}


def compare_methods(data, n_permutations=999, n_splits=50):
    rows = {}
    for name, model in METHODS.items():
        test = covary.permutation_test(model, data, n_resamples=n_permutations, random_state=0)
        splits = covary.holdout(model, data, n_resamples=n_splits, random_state=0)
        squares = pd.concat(weights[1] ** 2 for weights in model.fit(data).weights_.values())
        rows[name] = {
            "r": model.correlations_[0],
            "held-out r": splits.correlations.mean(),
            "p": test.p_values[0],
            **compute_accuracy(model, data),
            "weight on signal voxels": squares[squares.index < SIGNAL_VOXEL_COUNT].sum()
            / squares.sum(),
        }
    return pd.DataFrame(rows).T


if __name__ == "__main__":
    print(compare_methods(simulate_scans()).round(3).to_string())
