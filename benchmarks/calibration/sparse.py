"""False-positive rates and power of the sparse models.

Run with `python -m benchmarks.calibration.sparse`.
"""

import argparse
import warnings

import numpy as np
from joblib import Parallel, delayed

import covary
from benchmarks.calibration.seeds import derive_seed
from benchmarks.designs import missing_values  # noqa: F401 (the import registers its designs)
from benchmarks.designs.two_views import (
    DESIGNS,
    add_confound_effects,
    add_private_factors,
    draw_noise,
)

GRID = {"l1_bound": [0.4, 0.7, 1.0]}
MODELS = {
    "SparseCCA": covary.SparseCCA(),
    "Tuned SparseCCA": covary.Tuned(covary.SparseCCA(starts=2), GRID, n_folds=3),
}
DESIGN_KEYS = ["plain", "many_confounds", "site_variance", "families_in_sites"]
DESIGN_KEYS += ["one_wide", "weak_mode"]


def simulate_labeled(rng, related_view=None):
    """Return unrelated views with labels. `related_view` differs between the two classes."""
    views, label = dict(zip("XY", draw_noise(rng, 60, 30, 10), strict=True)), np.arange(60) % 2
    if related_view:
        views[related_view][:, :3] += 1.5 * label[:, None]
    return covary.Views(views, labels=label)


def simulate_confounded(rng, feature_counts=(10, 6)):
    z = rng.standard_normal((80, 5))
    tables = add_confound_effects(
        rng,
        z,
        *add_private_factors(
            rng, *(rng.standard_normal((80, feature_count)) for feature_count in feature_counts)
        ),
    )
    return covary.Views(dict(zip("XYZ", tables, strict=False)), confounds=z)


DISCRIMINANT = covary.DiscriminantSparseCCA(discrimination=5, starts=1)
LASSO = covary.CCA(1, prepare=covary.Prepare(lasso=3))
OTHER_ROWS = {
    "Three views, 5 confounds": (covary.SparseCCA(), simulate_confounded, (10, 6, 4)),
    "`shrinkage=0`, 5 confounds": (covary.SparseCCA(shrinkage=0), simulate_confounded, (20, 6)),
    "Longitudinal, 5 confounds": (
        covary.LongitudinalSparseCCA(visits=2),
        simulate_confounded,
        (10, 6),
    ),
    "Fused, 5 confounds": (
        covary.StructuredSparseCCA(graph={"X": "chain"}, smoothness=0, fusion=0.3),
        simulate_confounded,
        (10, 6),
    ),
    "Sparse PCA and CCA, 5 confounds": (
        covary.CCA(prepare=covary.Prepare(pca=3, pca_l1_bound=0.5)),
        simulate_confounded,
        (30, 20),
    ),
    "Discriminant, labels unrelated": (DISCRIMINANT, simulate_labeled, None),
    "Discriminant, labels related to one view": (DISCRIMINANT, simulate_labeled, "Y"),
    "LASSO and CCA, labels unrelated": (LASSO, simulate_labeled, None),
    "LASSO and CCA, labels related to one view": (LASSO, simulate_labeled, "Y"),
}


def measure_rate(name, model_name, study_count):
    """Return the rejection rate in percent, with 19 resamples: the minimum that allows p = 0.05."""
    rejection_count = 0
    for study_index in range(study_count):
        rng = np.random.default_rng([derive_seed(name), study_index])
        data = (
            DESIGNS[name].simulate(rng)
            if model_name
            else OTHER_ROWS[name][1](rng, OTHER_ROWS[name][2])
        )
        with warnings.catch_warnings(action="ignore"):
            estimator = MODELS[model_name] if model_name else OTHER_ROWS[name][0]
            test = covary.permutation_test(
                estimator, data, n_resamples=19, random_state=rng, n_jobs=1
            )
        rejection_count += test.p_values[0] <= 0.05
    return 100 * rejection_count / study_count


def main():
    from benchmarks.calibration.sparse import measure_rate  # importable by workers

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulations", type=int, default=500)
    study_count = parser.parse_args().simulations
    cells = [(name, model) for name in DESIGN_KEYS for model in MODELS] + [
        (n, None) for n in OTHER_ROWS
    ]
    rates = Parallel(-1, return_as="generator")(
        delayed(measure_rate)(*cell, study_count) for cell in cells
    )
    print(f"| Design | {' | '.join(MODELS)} |\n" + "|---" * (1 + len(MODELS)) + "|")
    for name in DESIGN_KEYS:
        print(
            f"| {DESIGNS[name].label} | {' | '.join(f'{next(rates):.1f}' for _ in MODELS)} |",
            flush=True,
        )
    print("\n| Model and design | False positives |\n|---|---|")
    for name, rate in zip(OTHER_ROWS, rates, strict=True):
        print(f"| {name} | {rate:.1f} |", flush=True)


if __name__ == "__main__":
    main()
