"""Bootstrap coverage with tied modes and with few groups.

Run with `python -m benchmarks.calibration.tied_coverage`. Each study draws a new population, with
three factors in each view that span the modes.
"""

import argparse
import warnings

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from scipy.linalg import fractional_matrix_power

import covary

RESAMPLE_COUNT = 200
MODELS = {"CCA": covary.CCA, "PLS": covary.PLS}
# Strengths of the modes, subjects, features and n_components.
TIE_DESIGNS = [
    *(((0.6, second), 500, (8, 6), 3) for second in (0.6, 0.58, 0.5, 0.4, 0.3)),
    ((0.6, 0.58), 500, (8, 6), 1),
    ((0.3, 0.28), 500, (8, 6), 3),
    ((0.3,), 500, (8, 6), 3),
    ((0.5,), 200, (20, 10), 1),
    ((0.0,), 200, (8, 6), 3),
]
GROUP_COUNTS = (5, 8, 15, 30)


def draw_population(method, strengths, feature_counts, rng):
    """Return the joint correlation matrix, and each view's weights.

    The singular values are proportional to `strengths`, and the first canonical correlation is
    `strengths[0]`.
    """
    blocks, weights, patterns, whitened = [], [], [], []
    for count in feature_counts:
        factors = rng.normal(size=(count, 3))
        covariance = factors @ factors.T + 2 * np.eye(count)
        block = covariance / np.sqrt(np.outer(*[np.diag(covariance)] * 2))
        rotation = np.linalg.qr(rng.normal(size=(3, 3)))[0]
        directions = np.linalg.eigh(block)[1][:, -3:] @ rotation[:, : len(strengths)]
        whitener = fractional_matrix_power(block, -0.5)
        blocks.append(block)
        weights.append(whitener @ directions if method == "CCA" else directions)
        patterns.append(block @ weights[-1] if method == "CCA" else directions)
        whitened.append(whitener @ patterns[-1])
    scale = strengths[0] / (np.linalg.norm(whitened[0] * strengths @ whitened[1].T, 2) or 1)
    cross = scale * patterns[0] * strengths @ patterns[1].T
    return np.block([[blocks[0], cross], [cross.T, blocks[1]]]), blocks, weights


def compute_coverage(table, expected):
    return np.mean((table["low"] <= expected) & (expected <= table["high"]))


def run_study(method, strengths, feature_counts, mode_count, group_sizes, seed):
    """Return the coverage of what `bootstrap` reports for mode 1, with NaN for the rest."""
    rng = np.random.default_rng(seed)
    joint, blocks, weights = draw_population(method, strengths, feature_counts, rng)
    groups = np.repeat(np.arange(len(group_sizes)), group_sizes)
    rows, effects = (
        rng.multivariate_normal(np.zeros(len(joint)), joint, count, method="cholesky")
        for count in (len(groups), len(group_sizes))
    )
    rows = np.sqrt(0.7) * rows + np.sqrt(0.3) * effects[groups]
    tables = dict(zip("XY", np.hsplit(rows, feature_counts[:1]), strict=True))
    data = covary.Views(tables, groups=groups if max(group_sizes) > 1 else None)
    try:
        with warnings.catch_warnings(action="ignore", category=covary.CovaryWarning):
            result = covary.bootstrap(
                MODELS[method](mode_count),
                data,
                n_resamples=RESAMPLE_COUNT,
                random_state=rng,
                n_jobs=1,
            )
    except covary.InputError:
        return {}
    first_weights = [view_weights[:, 0] for view_weights in weights]
    variances = [w @ block @ w for w, block in zip(first_weights, blocks, strict=True)]
    loadings = [
        b @ w / np.sqrt(v) for b, w, v in zip(blocks, first_weights, variances, strict=True)
    ]
    correlation = (
        first_weights[0]
        @ joint[: len(first_weights[0]), len(first_weights[0]) :]
        @ first_weights[1]
    )
    low, high = result.correlations.loc[0, ["r_corrected_low", "r_corrected_high"]]
    is_covered = low <= correlation / np.sqrt(np.prod(variances)) <= high
    coverage = {} if np.isnan(low) else {"r": float(is_covered)}
    rows = result.table.query("mode == 1")
    sign = np.sign(rows.query("quantity == 'loading'")["estimate"] @ np.concatenate(loadings))
    for quantity, expected in (("loading", loadings), ("weight", first_weights)):
        if (table := rows[rows["quantity"] == quantity])["low"].notna().all():
            coverage[quantity] = compute_coverage(table, sign * np.concatenate(expected))
    if subspace := result.subspaces.get(tuple(range(1, len(strengths) + 1))):
        by_view = []
        for view, block, w in zip("XY", blocks, weights, strict=True):
            multiple = np.sqrt(np.diag(block @ w @ np.linalg.solve(w.T @ block @ w, w.T @ block)))
            expected = {"loading": multiple, "weight": np.linalg.norm(w, axis=1)}
            by_view.append([compute_coverage(subspace[q, view], expected[q]) for q in expected])
        means = np.average(by_view, axis=0, weights=feature_counts)
        coverage["subspace loading"], coverage["subspace weight"] = means
    return coverage


def print_row(labels, studies, quantities):
    """Print, in percent, how many studies report each quantity and its mean coverage in those."""
    table, cells = pd.DataFrame(studies).reindex(columns=["r", *sum(quantities, ())]), []
    for columns in quantities:
        cells.append(f"{100 * table[columns[0]].notna().mean():.0f}")
        cells += [f"{100 * table[c].mean():.1f}".replace("nan", "–") for c in columns]
    print("|", " | ".join([*map(str, labels), *cells, f"{100 * table['r'].mean():.1f}"]), "|")


def print_ties(study_count, seed, n_jobs):
    print(
        "| Model | Strengths | n | Features | Modes fitted | Mode 1 reported | Loading | Weight ",
        end="",
    )
    print("| Subspace reported | Loading | Weight | Correlation |\n" + "|---" * 12 + "|")
    for method in MODELS:
        for index, (strengths, size, features, mode_count) in enumerate(TIE_DESIGNS):
            studies = Parallel(n_jobs)(
                delayed(run_study)(
                    method, strengths, features, mode_count, [1] * size, [seed, index, study_index]
                )
                for study_index in range(study_count)
            )
            labels = (method, ", ".join(map(str, strengths)), size, "{} x {}".format(*features))
            quantities = [("loading", "weight"), ("subspace loading", "subspace weight")]
            print_row((*labels, mode_count), studies, quantities)


def print_groups(study_count, seed, n_jobs):
    print("| Model | Groups | Sizes | Mode 1 reported | Loading | Weight | Correlation |")
    print("|---" * 7 + "|")
    designs = [(count, "25", [25] * count) for count in GROUP_COUNTS]
    designs.append((15, "5 to 100", np.geomspace(5, 100, 15).round().astype(int)))
    for method in MODELS:
        for count, label, sizes in designs:
            studies = Parallel(n_jobs)(
                delayed(run_study)(method, (0.7,), (4, 3), 1, sizes, [seed, count, study_index])
                for study_index in range(study_count)
            )
            print_row((method, count, label), studies, [("loading", "weight")])


if __name__ == "__main__":
    parts = {"ties": print_ties, "groups": print_groups}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--simulations", type=int, default=300)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--jobs", type=int, default=-1)
    arguments = parser.parse_args()
    for name in arguments.parts:
        parts[name](arguments.simulations, arguments.seed, arguments.jobs)
