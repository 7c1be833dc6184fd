"""Coverage of the bootstrap's 95% intervals. `benchmarks.calibration.inference` prints it.

The population has 20 x 10 features and one mode with r = 0.7. Half of each view's features load on
the mode. The other half share a private factor, and have zero weights and loadings.
"""

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from sklearn.base import clone

import covary

FEATURE_COUNTS, RESAMPLE_COUNT = {"X": 20, "Y": 10}, 200
QUANTITIES = ["weight", "loading", "cross_loading"]


def build_joint_correlation(r):
    """Return the joint correlation matrix of both views, with canonical correlation `r`."""
    patterns, blocks = [], []
    for feature_count in FEATURE_COUNTS.values():
        loadings = np.r_[np.linspace(0.75, 0.4, feature_count // 2), np.zeros(feature_count // 2)]
        private_loadings = 0.5 * (loadings == 0)
        block = np.outer(loadings, loadings) + np.outer(private_loadings, private_loadings)
        np.fill_diagonal(block, 1)
        patterns.append(loadings / np.sqrt(loadings @ np.linalg.solve(block, loadings)))
        blocks.append(block)
    cross = r * np.outer(*patterns)
    return np.block([[blocks[0], cross], [cross.T, blocks[1]]])


def compute_population_mode(joint, shrinkage):
    """Return each quantity's population value for every feature, and the mode's correlation."""
    column_slices, weights = (slice(0, FEATURE_COUNTS["X"]), slice(FEATURE_COUNTS["X"], None)), []
    for (view_slice, other_slice), s in zip(
        (column_slices, column_slices[::-1]), shrinkage, strict=True
    ):
        metric = (1 - s) * joint[view_slice, view_slice] + s * np.eye(len(joint[view_slice]))
        direction = np.linalg.solve(
            metric, joint[view_slice, other_slice][:, 0]
        )  # the cross block has rank 1
        weights.append(direction / np.sqrt(direction @ metric @ direction))
    normalized_weights = [
        w / np.sqrt(w @ joint[column_slice, column_slice] @ w)
        for w, column_slice in zip(weights, column_slices, strict=True)
    ]
    x, y = column_slices
    values = {
        "weight": np.concatenate(weights),
        "loading": np.r_[joint[x, x] @ normalized_weights[0], joint[y, y] @ normalized_weights[1]],
        "cross_loading": np.r_[
            joint[x, y] @ normalized_weights[1], joint[y, x] @ normalized_weights[0]
        ],
    }
    return values, normalized_weights[0] @ joint[x, y] @ normalized_weights[1]


def measure_coverage(model, n, study_count, r=0.7):
    """Return the coverage of each kind of interval. Ridge CCA's target uses the fitted
    shrinkage.
    """
    joint, outcomes = build_joint_correlation(r), []
    for study_index in range(study_count):
        rng = np.random.default_rng([n, study_index])
        rows = rng.multivariate_normal(np.zeros(len(joint)), joint, n, method="cholesky")
        data = covary.Views(
            dict(zip(FEATURE_COUNTS, np.hsplit(rows, [FEATURE_COUNTS["X"]]), strict=True))
        )
        one_mode_model = clone(model).set_params(n_components=1)
        result = covary.bootstrap(
            one_mode_model, data, n_resamples=RESAMPLE_COUNT, random_state=rng, n_jobs=1
        )
        values, correlation = compute_population_mode(
            joint, one_mode_model.fit(data).shrinkage_.values()
        )
        if result.correlations.loc[0, "intervals"] != "mode":
            outcomes.append({"reported": 0.0})
            continue
        tables = {q: result.table[result.table["quantity"] == q] for q in QUANTITIES}
        sign, row = np.sign(tables["loading"]["estimate"].to_numpy() @ values["loading"]), {}
        for quantity, table in tables.items():
            expected = sign * values[quantity]
            is_covered = ((table["low"] <= expected) & (expected <= table["high"])).to_numpy()
            is_zero = np.abs(expected) < 1e-12
            row[f"{quantity}, zero"], row[f"{quantity}, non-zero"] = (
                is_covered[is_zero].mean(),
                is_covered[~is_zero].mean(),
            )
        low, high = result.correlations.loc[0, ["r_corrected_low", "r_corrected_high"]]
        outcomes.append(row | {"correlation": float(low <= correlation <= high), "reported": 1.0})
    return pd.DataFrame(outcomes).mean()


def print_coverage(models, study_count):
    """Print the coverage for each model and sample size."""
    cases = [(name, n) for n in (1_000, 200) for name in models]
    columns = Parallel(-1)(
        delayed(measure_coverage)(models[name], n, study_count) for name, n in cases
    )
    print(f"\ncoverage\n\n| Interval | {' | '.join(f'{name}, n = {n:,}' for name, n in cases)} |")
    print("|---" * (1 + len(cases)) + "|")
    for kind in columns[0].index:
        print(f"| {kind} | {' | '.join(f'{100 * column[kind]:.1f}' for column in columns)} |")
