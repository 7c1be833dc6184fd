"""False-positive rates and held-out correlations of the models that `recommend` selects.

Run with `python -m benchmarks.calibration.recommendations`.
"""

import argparse
import warnings

import numpy as np

import covary


def simulate_skewed(rng, strength, is_lognormal):
    """Return unrelated, skewed views. If `is_lognormal`, the confound acts on the log scale."""
    z, views = rng.normal(size=(500, 1)), {}
    for view, feature_count in (("X", 6), ("Y", 4)):
        noise = rng.normal(size=(500, feature_count))
        if is_lognormal[view]:
            views[view] = np.exp(strength * z + noise)
        else:
            views[view] = strength * 5 * z + np.exp(1.3 * noise)
    return covary.Views(views, confounds=z)


SKEWED_DESIGNS = {
    "A weak confound, plus skewed noise": (0.2, {"X": False, "Y": False}),
    "A strong confound, plus skewed noise": (0.7, {"X": False, "Y": False}),
    "Log-normal features, with a confound in their logarithm": (0.7, {"X": True, "Y": True}),
    "One view of each kind": (0.7, {"X": True, "Y": False}),
    "The same, with the kinds swapped": (0.7, {"X": False, "Y": True}),
}
SHAPES = [(1_000, 20, 5), (200, 60, 8), (100, 60, 30), (100, 500, 8)]


def measure_skewed_rates(design, study_count):
    p_values = []
    for seed in range(study_count):
        data = simulate_skewed(rng := np.random.default_rng(seed), *design)
        models = [covary.recommend(data).model] + [
            covary.CCA(prepare=covary.Prepare(distribution=distribution))
            for distribution in (None, "rank", "inverse_normal")
        ]
        options = {"n_resamples": 99, "random_state": rng, "n_jobs": 1}
        p_values.append([covary.permutation_test(m, data, **options).p_values[0] for m in models])
    return 100 * np.mean(np.array(p_values) <= 0.05, axis=0)


def measure_noisy_group_rates(study_count):
    """Return false-positive rates for groups of 12, 40 and 70, the first twice as noisy."""
    p_values, group = [], np.repeat([0, 1, 2], [12, 40, 70])
    for seed in range(study_count):
        rng = np.random.default_rng(seed)
        values = rng.normal(size=(len(group), 8)) * np.where(group == 0, 2, 1)[:, None]
        data = covary.Views({"X": values, "design": covary.cells(group)})
        variants = [
            (covary.recommend(data).model, "auto"),
            (covary.CCA(), "auto"),
            (covary.CCA(), "permute"),
        ]
        options = {"n_resamples": 99, "random_state": rng, "n_jobs": 1}
        p_values.append(
            [covary.permutation_test(m, data, scheme=s, **options).p_values[0] for m, s in variants]
        )
    return 100 * np.mean(np.array(p_values) <= 0.05, axis=0)


def measure_held_out_correlations(n, p, q, study_count):
    correlations = []
    for seed in range(study_count):
        data = covary.simulate(n + 1_000, {"X": p, "Y": q}, [0.6], random_state=seed).data
        recommendation = covary.recommend(train_data := data[:n])
        models = [covary.CCA() if p + q < n else None, covary.RidgeCCA(), covary.PLS()]
        correlations.append(
            [m.fit(train_data).correlate(data[n:])[0] if m else np.nan for m in models]
        )
    return recommendation.method, np.mean(correlations, axis=0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulations", type=int, default=400)
    study_count = parser.parse_args().simulations
    warnings.simplefilter("ignore", covary.CovaryWarning)
    print("| Design | Recommended | No ranks | Both ranked | Normal scores |\n" + "|---" * 5 + "|")
    for name, design in SKEWED_DESIGNS.items():
        rates = " | ".join(f"{value:.1f}" for value in measure_skewed_rates(design, study_count))
        print(f"| {name} | {rates} |", flush=True)
    print('\n| Design | Recommended | CCA | CCA with `scheme="permute"` |\n' + "|---" * 4 + "|")
    rates = " | ".join(f"{value:.1f}" for value in measure_noisy_group_rates(study_count))
    print(f"| A small, noisy group | {rates} |")
    print("\n| Subjects x features | Recommended | CCA | Ridge | PLS |\n" + "|---" * 5 + "|")
    for shape in SHAPES:
        method, means = measure_held_out_correlations(*shape, study_count // 10)
        cells = " | ".join("Error" if np.isnan(r) else f"{r:.2f}" for r in means)
        print(f"| {' x '.join(f'{value:,}' for value in shape)} | {method} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
