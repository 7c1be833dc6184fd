"""Time resamples on the engine's storages against cloning: python -m benchmarks.speed.refits."""

import argparse
import time

import numpy as np
import pandas as pd
from sklearn.pipeline import make_pipeline

import covary

RESAMPLE_COUNT, REPEAT_COUNT = 100, 3
IMPUTED_CCA = covary.CCA(2, prepare=covary.Prepare(missing="impute"))
MAXVAR = covary.MultisetCCA(criterion="maxvar")
WORKLOADS = [
    ("CCA, 5% imputed", IMPUTED_CCA, 200, (20, 10), 0.05),
    ("CCA, 5% imputed", IMPUTED_CCA, 2_000, (68, 11), 0.05),
    ("MAXVAR", MAXVAR, 200, (20, 10, 8), 0),
    ("MAXVAR", MAXVAR, 2_000, (40, 20, 10), 0),
    ("Sparse CCA", covary.SparseCCA(), 200, (20, 10), 0),
    ("Sparse CCA", covary.SparseCCA(), 200, (500, 20), 0),
    ("Sparse CCA", covary.SparseCCA(), 2_000, (68, 11), 0),
    ("Sparse CCA", covary.SparseCCA(), 9_191, (68, 11), 0),
    ("SUMCOR", covary.MultisetCCA(), 200, (20, 10, 8), 0),
    ("SUMCOR, shrinkage 0.5", covary.MultisetCCA(shrinkage=0.5), 200, (500, 20, 8), 0),
    ("SUMCOR", covary.MultisetCCA(), 2_000, (68, 11, 8), 0),
    ("SUMCOR", covary.MultisetCCA(), 9_191, (68, 11, 8), 0),
]


def simulate_study(subject_count, feature_counts, missing_fraction):
    """Return views that share one factor, with a numeric confound and three sites."""
    rng = np.random.default_rng(1)
    factor, views = rng.normal(size=(subject_count, 1)), {}
    for name, count in zip("abc", feature_counts, strict=False):
        values = rng.normal(size=(subject_count, count)) + factor * rng.normal(size=count) / 2
        views[name] = np.where(rng.random(values.shape) < missing_fraction, np.nan, values)
    sites = pd.Categorical(rng.integers(0, 3, subject_count))
    confounds = pd.DataFrame({"age": rng.normal(size=subject_count), "site": sites})
    return covary.Views(views, confounds=confounds)


def measure_milliseconds(function, model, data):
    """Return the best time per resample on one core, set-up included."""
    seconds = []
    for _ in range(REPEAT_COUNT):
        start = time.perf_counter()
        function(model, data, n_resamples=RESAMPLE_COUNT, random_state=0, n_jobs=1)
        seconds.append(time.perf_counter() - start)
    return 1_000 * min(seconds) / RESAMPLE_COUNT


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="", help="time only models whose label has this text")
    label_filter = parser.parse_args().model
    print("| Model | Shape | Split | Speed-up | Bootstrap sample | Speed-up |\n" + "|---" * 6 + "|")
    for label, model, subject_count, feature_counts, missing_fraction in WORKLOADS:
        if label_filter not in label:
            continue
        data = simulate_study(subject_count, feature_counts, missing_fraction)
        cells = [label, " × ".join(f"{count:,}" for count in (subject_count, *feature_counts))]
        for function in (covary.holdout, covary.bootstrap):
            direct, cloned = (
                measure_milliseconds(function, estimator, data)
                for estimator in (model, make_pipeline(model))
            )
            cells += [f"{direct:.2f} ms", f"{cloned / direct:.1f}×"]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
